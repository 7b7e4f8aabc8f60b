"""`outbox backup`, and a proxy started on the copy."""

import sqlite3
import stat
from contextlib import closing

import pytest

from outbox import reader
from outbox.entry import State
from outbox.queries import Queries
from tests.behaviour.engine.helpers import KEY_ONE, abandon, begin_outage, contents, in_state


@pytest.fixture
def copy(tmp_path):
    (tmp_path / "backups").mkdir()
    return tmp_path / "backups" / "a copy?#%41.db"


@pytest.mark.parametrize("is_delivered", [False, True], ids=["undelivered", "delivered since"])
async def test_a_restored_copy_of_a_live_outbox_leaves_each_write_stored_once(
    idle_rig, brain, operator, copy, is_delivered
):
    rig = await idle_rig.start(secret=b"secret")
    brain.api_keys = ["key-one"]
    await rig.post("/tick/0", content="first", headers=KEY_ONE)
    await begin_outage(rig, brain)
    await abandon(rig, content="second", headers=KEY_ONE)
    await abandon(rig, content="third", headers=KEY_ONE)
    await in_state(rig, State.PENDING, 2)

    counts = operator.json("outbox backup", copy)["counts"]
    assert (counts["confirmed"], counts["pending"]) == (1, 2)
    assert list(copy.parent.iterdir()) == [copy]
    assert stat.S_IMODE(copy.stat().st_mode) == 0o600

    if not is_delivered:
        await rig.stop()
    await brain.start()
    if is_delivered:
        await in_state(rig, State.CONFIRMED, 3)
    await rig.start(outbox=copy, secret=b"secret")

    await in_state(rig, State.CONFIRMED, 3)
    assert contents(brain) == ["first", "second", "third"]


@pytest.mark.parametrize("has_room", [True, False], ids=["as usual", "read as it stands"])
async def test_a_stopped_outbox_is_copied_unchanged(rig, operator, copy, monkeypatch, has_room):
    await rig.post()
    await rig.stop()
    before = rig.settings.outbox.read_bytes()
    monkeypatch.setattr(reader, "has_room", lambda _: has_room)

    assert operator.run("outbox backup", copy).stdout.startswith("Copied 1 entry")

    assert rig.settings.outbox.read_bytes() == before
    with closing(sqlite3.connect(copy)) as db:
        assert Queries(db).entry(1).state is State.CONFIRMED
        assert db.execute("PRAGMA auto_vacuum").fetchone() == (2,)  # so it can shrink once restored


async def test_a_backup_overwrites_nothing(rig, operator, copy):
    copy.write_text("precious")

    assert "exists already" in operator.run("outbox backup", copy, exits=1).stderr
    assert copy.read_text() == "precious"


async def test_a_failed_backup_blames_its_own_file_and_leaves_nothing(rig, operator, copy, monkeypatch):
    def on_a_full_disk(*_):
        raise sqlite3.OperationalError("database or disk is full")

    assert "cannot write the backup" in operator.run("outbox backup", copy / "deeper", exits=1).stderr
    monkeypatch.setattr(Queries, "copy_to", on_a_full_disk)
    assert "cannot write the backup" in operator.run("outbox backup", copy, exits=1).stderr
    assert list(copy.parent.iterdir()) == []
