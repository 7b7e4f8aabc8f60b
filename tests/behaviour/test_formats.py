"""An outbox of every format there has been opens whole, and drains."""

import json
import shutil
import time

import pytest

from outbox import reader
from outbox.entry import State
from outbox.reader import read_only
from outbox.retention import Bounds
from outbox.store import open_outbox
from proxy.engine.actions import Retry, retry_entry
from tests.unit.outbox.make_fixture import API_KEY, FOLDER, SECRET, contents, schema_digest


@pytest.fixture
def path(tmp_path):
    return tmp_path / "state" / "outbox.db"


def about(number):
    return json.loads((FOLDER / f"{number}.json").read_text())


@pytest.fixture(params=range(1, reader.FORMAT + 1))
def kept(request, path):
    """Puts the fixture at `path`, and gives what was noted of it when it was made."""
    path.parent.mkdir()
    shutil.copyfile(FOLDER / f"{request.param}.sqlite", path)
    return about(request.param)


def test_the_schema_changes_only_with_its_format_number():
    assert about(reader.FORMAT)["schema"] == schema_digest(), (
        "schema.sql has changed: raise FORMAT, migrate older outboxes, and run tests.unit.outbox.make_fixture"
    )


async def test_an_outbox_of_any_format_opens_whole(path, kept):
    assert {entry["state"] for entry in kept["entries"]} == set(State)
    assert API_KEY.encode() not in path.read_bytes()

    async with open_outbox(path, secret=SECRET) as outbox:
        assert await outbox.read(contents) == kept["entries"]
    with read_only(path) as queries:
        assert contents(queries) == kept["entries"]
        assert queries.integrity_faults() == []


async def test_an_outbox_of_any_format_drains_with_its_credential_and_no_copy(path, kept, idle_rig, brain):
    for name, text in kept["upstream"].items():
        (brain.root / name).parent.mkdir(parents=True, exist_ok=True)
        (brain.root / name).write_text(text)
    brain.api_keys = [API_KEY]
    [parked] = (entry["id"] for entry in kept["entries"] if entry["state"] == "parked")
    async with open_outbox(path, secret=SECRET) as outbox:
        await outbox.write(lambda edits: retry_entry(edits, edits.entry(parked), Retry(), at=time.time()))

    rig = await idle_rig.start(outbox=path, secret=SECRET, rebind=True, bounds=Bounds(retention=1e12))
    entries = await rig.drained()

    wanted = [entry for entry in kept["entries"] if entry["state"] not in ("rejected", "discarded")]
    records = {record["id"]: record for record in brain.records("h3")}
    confirmed = [records[entry.memory_id] for entry in entries if entry.state is State.CONFIRMED]
    assert [each["embedding_text"] for each in confirmed] == [
        json.loads(each["body"])["content"] for each in wanted
    ]
    assert len(records) == len(wanted)
    assert [each["embedding_text"] for each in brain.records("h3", "/unknown/lost")] == ["A", "B"]

    headers = {"X-API-Key": API_KEY, "Idempotency-Key": "/pending to be sent"}
    repeat = await rig.post("/pending", "to be sent", headers=headers)
    assert (repeat.status, len(brain.records("h3"))) == (201, len(wanted))
