"""A proxy that starts on an earlier state of its outbox, whose open entries have had a future since."""

import re
import shlex
import shutil
import sqlite3
from contextlib import closing

import pytest

from outbox.entry import Code, Move, State
from outbox.files import beside
from tests.behaviour.engine.helpers import abandon, begin_outage, both, contents, in_state, plant
from tests.harness import Caller


class Past:
    """Copies the rig's outbox, and later puts the copy back."""

    def __init__(self, rig, operator, folder):
        self.rig, self.operator, self.file = rig, operator, folder / "copy.db"
        self.path, self.way = rig.settings.outbox, "backup"

    async def keep(self):
        """The proxy then goes on, with whatever was open."""
        await self.rig.stop()
        if self.way == "backup":
            self.operator.run("outbox backup", self.file)
        elif self.way == "earlier release":
            with closing(sqlite3.connect(self.path)) as db:
                db.execute("VACUUM INTO ?", [str(self.file)])
            with closing(sqlite3.connect(self.file)) as db, db:
                db.execute("DELETE FROM settings WHERE name IN ('home', 'commits')")
        elif self.way == "folder":
            shutil.copytree(self.path.parent, self.file)
        else:
            shutil.copyfile(self.path, self.file)
        await self.rig.start()
        self.operator.run("outbox resume")

    async def put_back(self):
        await self.rig.stop()
        if self.way == "folder":
            shutil.rmtree(self.path.parent)
            shutil.copytree(self.file, self.path.parent)
        else:
            shutil.copyfile(self.file, self.path)
        if self.way == "earlier release":  # which left it empty
            beside(self.path, ".lock").write_bytes(b"")
        self.operator.run("outbox resume")
        await self.rig.start()


@pytest.fixture
async def past(rig, operator, tmp_path):
    await rig.post("/other")
    operator.run("outbox pause")
    return Past(rig, operator, tmp_path)


@pytest.fixture
def direct(session, brain):
    return Caller(session, brain.url)


async def delete(caller, entry):
    answer = await caller.request("DELETE", f"/api/memories/{entry.memory_id}?namespace={entry.namespace}")
    assert answer.status == 204


async def served(caller, key, namespace="h3"):
    answer = await caller.request("GET", f"/api/memories?namespace={namespace}&prefix={key}")
    return [each["content"] for each in sorted(answer.json["items"], key=lambda each: each["timestamp"])]


def ends(entries):
    return [each.cause_code if each.state is State.PARKED else each.state for each in entries]


@pytest.mark.parametrize(
    ("way", "generation"),
    [("backup", "november"), *((way, "august") for way in ("backup", "earlier release", "file", "folder"))],
)
async def test_what_was_deleted_or_replaced_since_stays_so(rig, past, way):
    past.way = way
    for key in ("/deleted", "/edited", "/kept"):
        await plant(rig.outbox, key, "old")
    await past.keep()
    _, deleted, edited, _ = await rig.drained()
    await delete(rig, deleted)
    await rig.request("PUT", f"/api/memories/{edited.memory_id}?namespace=h3", json={"content": "new"})

    await past.put_back()

    assert ends(await rig.drained())[1:] == [Code.FROM_BACKUP, Code.FROM_BACKUP, State.CONFIRMED]
    assert [await served(rig, key) for key in ("/deleted", "/edited", "/kept")] == [[], ["new"], ["old"]]


@both
@pytest.mark.parametrize("state", [State.UNKNOWN, State.POSTED])
async def test_a_sent_entry_is_not_sent_again_after_its_record_was_deleted(rig, past, direct, state):
    past.way = "file"
    await rig.proxy.engine.stop(grace=0)
    memory_id = (await direct.post("/k")).json["id"]
    await plant(rig.outbox, "/k", state=state, memory_id=memory_id if state is State.POSTED else None)
    await past.keep()
    await delete(direct, (await rig.drained())[1])

    await past.put_back()

    assert (ends(await rig.drained())[1], await served(rig, "/k")) == (Code.FROM_BACKUP, [])


@pytest.mark.parametrize("move", [Move.PARK, Move.REJECT])
async def test_an_entry_that_is_retried_after_the_restore_is_in_doubt_too(rig, past, operator, move):
    entry = await plant(rig.outbox, "/k")
    await rig.outbox.write(lambda edits: edits.move(edits.entry(2), move, at=entry.created_at, cause="no"))
    await past.keep()
    operator.run("outbox retry", 2)
    await delete(rig, (await in_state(rig, State.CONFIRMED, 2))[1])
    await past.put_back()

    operator.run("outbox retry", 2)

    assert (ends(await rig.drained())[1], await served(rig, "/k")) == (Code.FROM_BACKUP, [])


@pytest.mark.parametrize("is_delivered", [False, True])
async def test_the_entries_of_one_key_are_stored_once_each_in_order(rig, past, brain, is_delivered):
    for content in "ABA":
        await plant(rig.outbox, "/k", content)
    past.operator.run("outbox backup", past.file)
    if is_delivered:
        past.operator.run("outbox resume")
        await rig.drained()

    await past.put_back()

    assert ends(await rig.drained()) == [State.CONFIRMED] * 4
    assert contents(brain, "/k") == ["A", "B", "A"]


async def test_an_entry_that_never_landed_does_not_replace_a_later_value(rig, past, direct, operator):
    await plant(rig.outbox, "/k", "old")
    operator.run("outbox backup", past.file)
    await direct.post("/k", "new")
    await past.put_back()
    await rig.drained()
    assert await served(rig, "/k") == ["new"]

    [finding] = operator.json("status", exits=1)["problems"]
    [force] = (shlex.split(each) for each in re.findall("`(.*?)`", finding["advice"]) if "--force" in each)
    operator.run(*force[1 : force.index("--outbox")])

    assert ends(await rig.drained())[1] is State.CONFIRMED
    assert await served(rig, "/k") == ["new", "old"]


async def test_a_put_that_was_carried_out_and_then_deleted_is_not_finished_again(rig, past, brain, operator):
    operator.run("outbox resume")
    memory_id = (await rig.post("/k", "old")).json["id"]

    def keep(seen):
        if seen.method == "PUT":
            operator.run("outbox backup", past.file)

    brain.inject(None, on=keep, times=None)
    await rig.request("PUT", f"/api/memories/{memory_id}?namespace=h3", json={"content": "new"})
    await delete(rig, await rig.entry(3))

    await past.put_back()

    assert (ends(await rig.drained())[2], await served(rig, "/k")) == (Code.FROM_BACKUP, [])
    operator.run("outbox retry", 3, "--force")
    await in_state(rig, State.CONFIRMED, 3)
    assert await served(rig, "/k") == ["new"]


@pytest.mark.parametrize("how", ["rest", "mcp"])
@both
async def test_a_write_without_a_namespace_is_judged_where_it_would_have_gone(rig, past, brain, how):
    past.operator.run("outbox resume")
    await (rig.post("/first", namespace=None) if how == "rest" else _Remembering(rig).post("/first"))
    await begin_outage(rig, brain)
    for key in ("/deleted", "/kept"):
        if how == "rest":
            await abandon(rig, key, namespace=None)
        else:
            await abandon(_Remembering(rig), key)
    await past.keep()
    await brain.start()
    deleted = (await rig.drained())[2]
    await delete(rig, deleted)

    await past.put_back()

    assert ends(await rig.drained())[2:] == [Code.FROM_BACKUP, State.CONFIRMED]
    assert await served(rig, "/deleted", deleted.namespace) == []


class _Remembering:
    def __init__(self, rig):
        self.proxy, self._rig = rig.proxy, rig

    def post(self, key):
        arguments = {"key": key, "domain": "event", "embedding_text": "text", "attributes": {}}
        call = {"method": "tools/call", "params": {"name": "remember", "arguments": arguments}}
        headers = {"Accept": "application/json, text/event-stream"}
        return self._rig.request("POST", "/mcp", json={"jsonrpc": "2.0", "id": key, **call}, headers=headers)


@pytest.mark.parametrize("gone", ["every record", "the folder"])
async def test_a_namespace_that_was_emptied_or_deleted_since_is_not_filled_again(rig, past, brain, gone):
    await plant(rig.outbox, "/k")
    await past.keep()
    for entry in await rig.drained():
        await delete(rig, entry)
    if gone == "the folder":
        shutil.rmtree(brain.root / "h3")

    await past.put_back()

    assert ends(await rig.drained())[1] is Code.FROM_BACKUP


async def test_a_callers_repeat_is_a_write_of_its_own(rig, past, brain):
    past.operator.run("outbox resume")
    await begin_outage(rig, brain)
    await abandon(rig, "/k", "A")
    await past.keep()
    await brain.start()
    await rig.drained()
    await rig.post("/k", "B")
    await begin_outage(rig, brain)
    await past.put_back()

    await abandon(rig, "/k", "A")
    await brain.start()

    await rig.drained()
    assert await served(rig, "/k") == ["A", "B", "A"]


async def test_a_restart_puts_nothing_in_doubt_even_in_a_folder_that_was_renamed(rig, past, tmp_path):
    await plant(rig.outbox, "/other", "second")
    past.operator.run("outbox backup", past.file)
    await rig.stop()
    past.operator.run("outbox resume")
    moved = past.path.parent.rename(tmp_path / "mounted elsewhere") / past.path.name
    beside(moved, ".lock").chmod(0o660)

    await rig.start(outbox=moved)

    assert ends(await rig.drained()) == [State.CONFIRMED] * 2
    assert await rig.actions(2) == ["record", "send", "accept", "confirm"]
