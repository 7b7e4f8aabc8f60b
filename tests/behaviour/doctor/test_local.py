"""The checks of the outbox, its disk and the ledger."""

import json
import os
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import pytest

from outbox import retention
from outbox.entry import State
from outbox.files import beside
from outbox.store import Database
from proxy.health import disk
from tests.entries import add


@pytest.fixture
def make_outbox(path, brain):
    def make_outbox(*states, upstream=None, change=lambda _: None):
        with closing(Database(path, lead=True)) as database:
            assert database.sealer
            database.edits.keep_setting("upstream", upstream or brain.url)
            for number, state in enumerate(states):
                add(database.edits, state, f"/tick/{number}")
            change(database.edits)

    return make_outbox


async def test_a_sound_outbox_passes_and_is_left_as_it_was(doctor, make_outbox, path):
    make_outbox(State.PENDING)
    before = path.read_bytes()

    report = await doctor()

    assert set(report.statuses("integrity", "upstream", "delivery", "permissions", "file-system")) == {"ok"}
    assert path.read_bytes() == before


async def test_without_an_outbox_its_contents_are_skipped_and_its_place_is_checked(doctor):
    report = await doctor()

    assert report.statuses("integrity", "upstream", "file-system") == ["warning", "skipped", "ok"]


@pytest.mark.parametrize("damage", ["index", "cut", "other file"])
async def test_a_damaged_outbox_is_a_fault(doctor, make_outbox, path, damage):
    make_outbox(State.PENDING)
    with closing(sqlite3.connect(path)) as db:
        [(page, size)] = db.execute(
            "SELECT rootpage, page_size FROM sqlite_schema, pragma_page_size WHERE name = 'entries_by_key'"
        )
    data = path.read_bytes()
    start, end = (page - 1) * size, page * size
    index = data[:start] + data[start:end].replace(b"/tick/0", b"/tick/9") + data[end:]
    path.write_bytes({"index": index, "cut": data[:start], "other file": b"text\n" * 200}[damage])

    assert (await doctor()).statuses("integrity", "upstream", "delivery") == ["fault", "skipped", "skipped"]


@pytest.mark.parametrize(("state", "status"), [(State.PENDING, "fault"), (State.CONFIRMED, "warning")])
async def test_an_outbox_of_another_upstream_is_named(doctor, make_outbox, state, status):
    make_outbox(state, upstream="unix:/another.sock")

    report = await doctor()

    assert report.says("upstream", status, "belongs to unix:/another.sock")
    assert report["namespace"]["status"] == "warning"


async def test_an_outbox_that_the_proxy_is_not_using_is_named(doctor, rig, tmp_path):
    with closing(Database(tmp_path / "other.db")) as database:
        database.edits.keep_setting("upstream", "unix:/another.sock")

    report = await doctor("--outbox", tmp_path / "other.db", api=rig.url)

    assert report.says("upstream", "fault", "not that of the proxy")


async def test_a_namespace_that_had_confirmed_writes_and_is_gone_is_a_fault(doctor, make_outbox):
    make_outbox(State.CONFIRMED)

    assert (await doctor()).says("namespace", "fault", "writes to it were confirmed")


@pytest.mark.parametrize(
    ("state", "change", "status", "words"),
    [
        (State.PARKED, lambda _: None, "fault", "parked"),
        (State.PENDING, lambda edits: edits.set_paused(True), "warning", "outbox resume"),
        (
            State.PENDING,
            lambda edits: retention.remember(edits, retention.Bounds(max_size=10)),
            "fault",
            "max_size",
        ),
    ],
)
async def test_what_holds_up_delivery_is_named(doctor, make_outbox, state, change, status, words):
    make_outbox(change=lambda edits: (add(edits, state, size=1000), change(edits)))

    first, *others = (await doctor()).all("delivery")

    assert (first["status"], words in f"{first['what']} {first['fix']}") == (status, True)
    assert {each["cause"] for each in others} <= {first["cause"]}


async def test_a_lost_key_file_is_a_fault(doctor, make_outbox, path):
    make_outbox(State.PENDING)
    beside(path, ".key").unlink()

    assert (await doctor()).says("delivery", "fault", "outbox.db.key is gone")
    assert not beside(path, ".key").exists()


@pytest.mark.parametrize("suffix", ["", ".key"])
async def test_a_file_that_others_can_read_is_a_fault(doctor, make_outbox, path, suffix):
    make_outbox()
    beside(path, suffix).chmod(0o644)

    faults = [each["fix"] for each in (await doctor()).all("permissions") if each["status"] == "fault"]

    assert f"Run `chmod 600 {beside(path, suffix)}`." in faults


async def test_an_api_key_file_that_others_can_read_is_a_warning(doctor, tmp_path):
    (tmp_path / "key").write_text("key")
    (tmp_path / "key").chmod(0o640)

    assert (await doctor("--api-key-file", tmp_path / "key")).says("permissions", "warning", "mode 640")


async def test_a_folder_that_cannot_be_written_is_a_fault(doctor, path, monkeypatch):
    path.parent.mkdir()
    monkeypatch.setattr(os, "access", lambda folder, _: folder != path.parent)  # root may write anywhere

    assert (await doctor()).says("permissions", "fault", "cannot write to")


async def test_a_file_in_place_of_the_folder_is_a_fault(doctor, path):
    path.parent.touch()

    assert (await doctor()).says("permissions", "fault", "is not a folder")


@pytest.mark.parametrize(("free", "status"), [(4096, "fault"), (2**20, "warning"), (2**31, "ok")])
async def test_free_space_is_held_against_what_the_outbox_may_take(doctor, monkeypatch, free, status):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(total=2**40, free=free))
    monkeypatch.setattr(os, "statvfs", lambda _: SimpleNamespace(f_blocks=2**40, f_bavail=free, f_frsize=1))

    assert (await doctor())["space"]["status"] == status


@pytest.mark.parametrize(
    ("kind", "status"),
    [("nfs4", "fault"), ("fuse.sshfs", "fault"), ("tmpfs", "fault"), ("overlay", "warning"), ("xfs", "ok")],
)
async def test_the_file_system_is_that_of_the_deepest_mount_behind_any_link(
    doctor, mounts, path, tmp_path, kind, status
):
    (tmp_path / "my disk").mkdir()
    path.parent.symlink_to(tmp_path / "my disk")
    mounted = (
        f"30 21 0:9 / {tmp_path}/my\\040disk rw - {kind} x rw\n31 21 0:8 / {tmp_path}/my rw - cifs x rw\n"
    )
    mounts.write_text(mounted + mounts.read_text())

    assert (await doctor()).says("file-system", status, kind)


async def test_an_unknown_file_system_is_skipped(doctor, mounts):
    mounts.unlink()

    assert (await doctor())["file-system"]["status"] == "skipped"


@pytest.mark.parametrize(
    ("rows", "namespace", "status", "words"),
    [
        ('{"tick_number": 4}\n{"tick_number": 6}\n', "h3", "ok", "ticks 4 to 6"),
        ('{"tick_number": 4}\n{"tick_nu\n', "h3", "fault", "line 2 is torn"),
        ('{"note": "private"}\n', "h3", "fault", "yields no tick"),
        ('{"tick_number": 4}\n', "hilo", "warning", "names the namespace 'hilo'"),
    ],
)
async def test_the_ledger_is_read(doctor, tmp_path, rows, namespace, status, words):
    board = tmp_path / "repo/.coding-hermes/board"
    board.mkdir(parents=True)
    (board / "events.jsonl").write_text(rows)
    (board / "board.jsonl").write_text(f'{{"namespace": "{namespace}"}}\n')

    assert (await doctor("--repo", tmp_path / "repo")).says("ledger", status, words)


async def test_a_ledger_that_is_not_there_is_a_fault_and_none_given_is_skipped(doctor, tmp_path):
    assert (await doctor("--events", tmp_path / "none")).says("ledger", "fault", "No such file")
    assert (await doctor())["ledger"]["status"] == "skipped"


async def test_a_project_of_a_fleet_needs_no_ledger_and_is_given_no_others(command, tmp_path, monkeypatch):
    monkeypatch.setenv("H3_EVENTS", str(tmp_path / "of-another-project.jsonl"))
    config = tmp_path / "fleet.toml"
    config.write_text('[[project]]\nnamespace = "h3"\n[[project]]\nnamespace = "h4"\n')

    findings = json.loads((await command("--config", config, "--json")).stdout)["findings"]

    assert [each["status"] for each in findings if each["check"] == "ledger"] == ["skipped"] * 2


async def test_a_store_on_the_outboxs_disk_is_a_warning(doctor, brain):
    brain.root.mkdir(exist_ok=True)

    assert (await doctor("--store", brain.root)).says("disk", "warning", "on one disk")
    assert (await doctor())["disk"]["status"] == "skipped"


@pytest.mark.parametrize(("volume_on", "status"), [("sda/sda2", "warning"), ("sdb/sdb1", "ok")])
def test_partitions_and_logical_volumes_count_as_their_disk(tmp_path, monkeypatch, volume_on, status):
    store = Path("/dev")  # any folder of another device
    for partition in ("sda/sda1", volume_on):
        (tmp_path / partition).mkdir(parents=True)
        (tmp_path / partition / "partition").touch()
    (tmp_path / "dm-0/slaves").mkdir(parents=True)
    (tmp_path / "dm-0/slaves/part").symlink_to(tmp_path / volume_on)
    for folder, device in ((tmp_path, "sda/sda1"), (store, "dm-0")):
        number = folder.stat().st_dev
        (tmp_path / f"{os.major(number)}:{os.minor(number)}").symlink_to(tmp_path / device)
    monkeypatch.setattr(disk, "DEVICES", tmp_path)

    assert disk.check_apart(tmp_path / "outbox.db", [store]).status == status
