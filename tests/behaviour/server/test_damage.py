"""An outbox whose files are removed or overwritten under a running proxy."""

import asyncio
import re
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from outbox import files, reader
from outbox.files import beside, noted_damage
from outbox.reader import read_only
from outbox.rows import Filter
from proxy.health import scrubber
from proxy.health.findings import Notify
from tests.behaviour.health.conftest import receiver

__all__ = ["receiver"]


@pytest.fixture
async def outage(idle_rig, brain):
    """A proxy with one recorded write, which DuckBrain does not have."""
    rig = await idle_rig.start(deadline=0.05)
    await brain.stop()
    assert (await rig.post("/before")).json["code"] == "WRITE_UNCONFIRMED"
    return rig


@pytest.fixture
def told(monkeypatch):
    """Set once the proxy has noted damage for other processes."""
    event = asyncio.Event()

    def note(path, damage):
        files.note_damage(path, damage)
        if damage:
            event.set()

    monkeypatch.setattr(scrubber, "note_damage", note)
    return event


def keys_after_a_kill(path, folder):
    for suffix in ("", "-wal"):
        if (file := beside(path, suffix)).exists():
            shutil.copy(file, folder / f"killed{suffix}")
    with read_only(folder / "killed") as queries:
        return [entry.key for entry in queries.matching(Filter())]


def overwrite_a_page(path, table):
    with closing(sqlite3.connect(path)) as db:
        db.execute("PRAGMA wal_checkpoint(TRUNCATE)")
        [(page, size)] = db.execute(
            "SELECT rootpage, page_size FROM sqlite_schema, pragma_page_size WHERE name = ? UNION ALL "
            "SELECT 1, page_size FROM pragma_page_size WHERE ? = 'the header'",
            (table, table),
        )
    with path.open("r+b") as file:
        file.seek((page - 1) * size)
        file.write(b"\xa5" * size)


@pytest.mark.parametrize("suffix", ["-wal", "-shm", ".lock", ".driver", ""])
async def test_a_removed_file_is_noticed_unasked_and_what_was_recorded_is_kept(
    told, outage, tmp_path, suffix
):
    path = outage.settings.outbox
    beside(path, suffix).unlink()
    await told.wait()

    answers = [await outage.post("/after"), await outage.request("GET", "/_proxy/ready")]

    assert [(each.status, each.json["code"]) for each in answers] == [(503, "OUTBOX_UNAVAILABLE")] * 2
    assert f"outbox.db{suffix} was removed or replaced" in answers[1].json["error"]
    kept = path if suffix else Path(re.search(r"restore (\S+)", answers[1].json["error"])[1])
    assert keys_after_a_kill(kept, tmp_path) == ["/before"]


async def test_a_restart_mends_a_removed_wal(told, outage, brain):
    beside(outage.settings.outbox, "-wal").unlink()
    await told.wait()
    assert "restart the proxy" in noted_damage(outage.settings.outbox).why
    await brain.start()

    await outage.start()

    assert [entry.state for entry in await outage.drained()] == ["confirmed"]
    assert (await outage.request("GET", "/_proxy/ready")).status == 200
    assert noted_damage(outage.settings.outbox) is None


async def test_a_wal_that_is_emptied_in_place_takes_no_write(outage):
    beside(outage.settings.outbox, "-wal").write_bytes(b"")
    assert (await outage.post("/after")).json["code"] == "OUTBOX_UNAVAILABLE"


@pytest.mark.parametrize("table", ["requests", "receipts", "the header"])
async def test_an_overwritten_page_makes_the_proxy_not_ready_and_is_named(told, outage, table):
    overwrite_a_page(outage.settings.outbox, table)

    ready = await outage.request("GET", "/_proxy/ready")

    assert ready.status == 503
    assert re.search("the file is damaged; .*restore a backup", ready.json["error"])
    await told.wait()
    assert str(noted_damage(outage.settings.outbox)) == ready.json["error"]


async def test_a_large_outbox_is_read_through_at_the_start(told, rig, monkeypatch):
    await rig.post()
    await rig.stop()
    monkeypatch.setattr(reader, "_SMALL", 0)
    overwrite_a_page(rig.settings.outbox, "receipts")

    await rig.start()

    await told.wait()
    assert (await rig.request("GET", "/_proxy/ready")).status == 503


async def test_a_person_is_told_of_damage_and_after_a_fresh_start_of_its_end(
    virtual_clock, idle_rig, receiver
):
    rig = await idle_rig.start(notify=Notify((receiver.url,), after=0))
    path = rig.settings.outbox
    beside(path, "-wal").unlink()
    assert "-wal was removed" in (await receiver.told("problem outbox_unusable"))["cause"]
    await rig.stop()
    for file in path.parent.glob("outbox.db*"):
        file.unlink()

    await rig.start()

    await receiver.told("resolved outbox_unusable")
