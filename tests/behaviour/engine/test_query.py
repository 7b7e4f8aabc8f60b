"""A query string can hold a credential, so all of it but the namespace is sealed."""

import json
import shutil
import sqlite3
from contextlib import closing

import pytest
from structlog.testing import capture_logs

from outbox.backup import back_up
from outbox.entry import State
from outbox.reader import read_only
from outbox.store import open_outbox
from proxy.testing import Fault
from tests.behaviour.engine.helpers import begin_outage
from tests.harness import narration
from tests.unit.outbox.make_fixture import FOLDER, SECRET, contents

TOKEN = "tok-5e1f09c7"
TARGET = f"/api/memories?api_key={TOKEN}&namespace=h3&{TOKEN}"


def files_with_the_token(folder):
    return [each.name for each in folder.iterdir() if each.is_file() and TOKEN.encode() in each.read_bytes()]


async def test_a_query_goes_upstream_whole_after_a_restart_and_is_in_no_file(idle_rig, brain):
    rig = await idle_rig.start(deadline=0.1)
    await begin_outage(rig, brain)
    assert (await rig.request("POST", TARGET, json=narration())).status == 503
    await rig.stop()
    assert files_with_the_token(rig.settings.outbox.parent) == []

    await brain.start()
    [entry] = await (await rig.start()).drained()

    assert (entry.state, [each.target for each in brain.posts]) == (State.CONFIRMED, [TARGET])
    assert (await rig.outbox.read(lambda queries: queries.request(1))).target == "/api/memories?namespace=h3"


async def test_no_kind_of_write_leaves_its_query_in_a_file_or_the_log(rig, brain):
    call = {"name": "remember", "arguments": {"key": "/mcp", "domain": "event", "embedding_text": "text"}}
    call["arguments"] |= {"namespace": "h3", "attributes": {}}
    message = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": call}
    accept = {"Accept": "application/json, text/event-stream"}
    with capture_logs() as log:
        created = await rig.request("POST", TARGET, json=narration())
        one = f"/api/memories/{created.json['id']}?namespace=h3&token={TOKEN}"
        answers = [
            created,
            await rig.request("POST", f"/mcp?token={TOKEN}", json=message, headers=accept),
            await rig.request("PUT", one, data="{", headers={"Content-Type": "application/json"}),
            await rig.request("DELETE", one),
            await rig.request("POST", TARGET, json=narration("no slash")),
            await rig.request("POST", f"/api/memories?namespace=h3?token={TOKEN}", json=narration()),
        ]
        brain.inject(Fault.reply(401, {"error": f"{TOKEN} may not POST {TARGET}"}))
        answers.append(await rig.request("POST", TARGET, json=narration("/echoed")))
    back_up(rig.outbox.path, rig.outbox.path.with_name("backup.db"))
    entries = await rig.entries()
    await rig.stop()

    assert [each.status for each in answers] == [201, 200, 400, 204, 400, 400, 401]
    assert len(entries) == len(answers)
    assert files_with_the_token(rig.settings.outbox.parent) == []
    assert TOKEN not in str(log)


async def test_a_repeat_joins_its_entry_whatever_else_its_query_says(idle_rig, brain):
    rig = await idle_rig.start(deadline=0.1)
    await begin_outage(rig, brain)
    for attempt in range(2):
        await rig.request("POST", f"/api/memories?namespace=h3&attempt={attempt}", json=narration())

    assert len(await rig.entries()) == 1


@pytest.mark.parametrize("number", [1, 2, 3, 4])
async def test_what_an_older_outbox_holds_is_not_read_backed_up_or_kept(tmp_path, number):
    old, backups = tmp_path / "old" / "outbox.db", tmp_path / "backups"
    old.parent.mkdir(), backups.mkdir()
    shutil.copyfile(FOLDER / f"{number}.sqlite", old)
    with closing(sqlite3.connect(old, isolation_level=None)) as db:
        [(trigger,)] = db.execute("SELECT sql FROM sqlite_schema WHERE name = 'requests_never_change'")
        db.execute("DROP TRIGGER requests_never_change")
        db.execute("UPDATE requests SET head = json_replace(head, '$[0]', ?)", [TARGET + "&x" * 3000])
        db.execute(trigger)
        db.execute("UPDATE history SET cause = cause || ?", [f": bad token {TOKEN}"])
    entries = json.loads((FOLDER / f"{number}.json").read_text())["entries"]

    with read_only(old) as queries:
        shown = [(queries.request(each["id"]), queries.history(each["id"])) for each in entries]
    assert {request.target for request, _ in shown} == {"/api/memories?namespace=h3"}
    assert TOKEN not in str(shown)

    back_up(old, backups / "outbox.db")
    assert (files_with_the_token(old.parent), files_with_the_token(backups)) == (["outbox.db"], [])
    with closing(sqlite3.connect(backups / "outbox.db")) as db:
        assert db.execute("PRAGMA user_version").fetchone() == (number,)

    for path in (old, backups / "outbox.db"):
        async with open_outbox(path, secret=SECRET) as outbox:
            assert [each["body"] for each in await outbox.read(contents)] == [e["body"] for e in entries]
        assert files_with_the_token(path.parent) == []
