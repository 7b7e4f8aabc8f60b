"""The outbox's copy of DuckBrain: what it takes in, what it keeps, and what it gives up for room."""

import asyncio
import json
import re
import shutil

import pytest

from outbox.files import OutboxError
from outbox.retention import Bounds
from proxy.recovery import check
from proxy.recovery.settings import Checking
from proxy.testing import Fault
from tests.behaviour.engine.helpers import both, contents, waiting_caller
from tests.behaviour.engine.test_changes import LONG_AGO, put
from tests.behaviour.health.helpers import findings, status, until_findings
from tests.behaviour.recovery.helpers import behind, delete, keys, listing, write
from tests.unit.outbox.make_fixture import FOLDER, SECRET

DAY = 86400


async def bypass_the_proxy(rig, brain):
    direct = behind(rig, brain)
    brain.seed("h3", "/ancient", "text", timestamp=LONG_AGO)
    old, gone = await write(direct, "/put", "/gone", attributes={"day": "2026-08-07"})
    await write(direct, "/other", namespace="two")
    await put(direct, old)
    await delete(direct, gone)


def lines(brain):
    return sorted(line for file in brain.root.rglob("*.jsonl") for line in file.read_text().splitlines())


async def held(rig):
    """The texts of the records that the outbox has lines for, as it has once their entries are pruned."""
    rows = await rig.outbox.read(lambda queries: queries._rows("SELECT line FROM lines WHERE line NOTNULL"))
    return sorted(json.loads(line)["embedding_text"] for (line,) in rows)


@both
@pytest.mark.parametrize("by", ["serve", "recover"])
async def test_what_did_not_pass_the_proxy_comes_back_too(rig, brain, recover, store, by):
    await bypass_the_proxy(rig, brain)
    await (rig.proxy.rounds.round() if by == "serve" else recover("--apply"))
    await delete(behind(rig, brain), *await write(behind(rig, brain), "/brief"))
    await (rig.proxy.rounds.round() if by == "serve" else recover("--apply"))
    before = [await listing(rig, each) for each in ("h3", "two")]
    shutil.rmtree(brain.root)

    assert (await recover("--apply"))["exit"] == 0
    assert [await listing(rig, each) for each in ("h3", "two")] == before
    assert (await rig.entries(), sum((await status(rig))["counts"].values())) == ([], 0)


async def test_a_copy_over_http_is_marked_until_the_store_replaces_it(rig, brain, recover):
    await write(behind(rig, brain), "/k", attributes={"day": "2026-08-07"})
    before = lines(brain)
    assert (await recover("--apply", "-n", "h3"))["copied"] == 1
    record = await rig.outbox.read(lambda queries: queries.records.newest("h3"))
    assert not record.is_exact

    await recover("--apply", "--store", brain.root)
    shutil.rmtree(brain.root)

    assert ((await recover("--apply"))["restored"][0]["exact"], lines(brain)) == (True, before)


async def test_a_copy_is_written_again_over_http_with_no_store(rig, brain, recover):
    await write(rig, "/kept")
    [file], _ = brain.root.rglob("*.jsonl"), await write(behind(rig, brain), "/direct")
    await recover("--apply")
    file.write_text(file.read_text().splitlines(keepends=True)[0])

    assert ((await recover("--apply"))["exit"], contents(brain)) == (0, ["about /kept", "about /direct"])


async def test_verify_says_what_the_copy_covers_and_cannot_tell_without_any(
    idle_rig, brain, verify, recover, store
):
    rig = await idle_rig.start(checking=Checking(copy=False))
    await bypass_the_proxy(rig, brain)
    await rig.proxy.rounds.round()

    report = await recover("--apply")
    assert (report["exit"], report["covered"], report["records"]) == (3, 0, 3)
    await write(rig, "/k")
    assert "copy covers 1 of DuckBrain's 4 records" in (await verify(as_json=False))["text"]


async def test_a_store_that_is_another_servers_is_not_copied(rig, brain, recover, tmp_path):
    brain.seed("theirs", "/k", "text")
    other = brain.root.rename(tmp_path / "other")

    assert (await recover("--apply", "--store", other))["copied"] == 0


async def test_the_record_of_an_open_entry_is_no_copy(rig, brain, recover, store):
    await write(rig, "/kept")
    slow = brain.inject(Fault.hold(store_first=True))
    posting = await waiting_caller(rig, "/k")
    await slow.reached.wait()

    assert (await recover("--apply"))["copied"] == 0
    slow.release()
    await posting


async def test_a_new_outbox_says_so_until_its_copy_is_complete(rig, brain, store):
    brain.seed("h3", "/k", "text")
    slow = brain.inject(Fault.hold(), on=lambda seen: seen.query.get("limit") == "1000")
    rig.proxy.rounds.begin_round()

    await until_findings(rig, "warning copy_incomplete")
    slow.release()
    await until_findings(rig)


@pytest.mark.parametrize(("retention", "left"), [(None, ["live"]), (30 * DAY, [])])
async def test_a_live_record_outlasts_its_history_unless_a_retention_is_given(
    idle_rig, brain, recover, store, virtual_clock, retention, left
):
    rig = await idle_rig.start(bounds=Bounds(retention), checking=Checking(interval=0))
    await write(rig, "/live", content="live")
    [gone] = await write(rig, "/gone", content="deleted")
    await recover()
    backup = lines(brain)
    await delete(rig, gone)
    virtual_clock.leap(31 * DAY)
    await rig.until(lambda entries: not entries)
    await recover("--apply")

    assert await held(rig) == left
    [file] = brain.root.rglob("*.jsonl")
    file.write_text("".join(f"{line}\n" for line in backup if gone in line))
    await recover("--apply")
    assert contents(brain) == (left or ["deleted"])


async def test_a_clock_that_is_ahead_for_a_minute_prunes_nothing(idle_rig, virtual_clock):
    rig = await idle_rig.start(bounds=Bounds(retention=DAY), checking=Checking(interval=0))
    await write(rig, "/k")
    for is_restarted in (False, True):
        virtual_clock._traveller.shift(400 * DAY)
        if is_restarted:
            await rig.start()
        virtual_clock.leap(61)
        await asyncio.sleep(1)
        virtual_clock._traveller.shift(-400 * DAY)
        virtual_clock.leap(61)
        await asyncio.sleep(1)

    assert len(await rig.entries()) == 1


async def test_superseded_versions_go_first_and_a_lost_newest_value_is_a_finding(
    idle_rig, brain, recover, store
):
    rig = await idle_rig.start(bounds=Bounds(max_size=300_000))
    brain.seed("h3", "/oldest", "oldest", timestamp=LONG_AGO)
    for number in range(60):
        brain.seed("h3", "/status", f"{number} {'x' * 10_000}")
    await rig.proxy.rounds.round()
    texts = await held(rig)
    assert ("oldest" in texts, 10 < len(texts) < 31, await findings(rig)) == (True, True, [])
    assert ((await recover("--apply"))["copied"], await held(rig)) == (0, texts)

    for number in range(60):
        brain.seed("h3", f"/tick/{number}", "x" * 10_000)
    await rig.proxy.rounds.round()
    await rig.proxy.rounds.round()
    [problem] = (await status(rig))["problems"]
    assert (problem["code"], "oldest" in await held(rig)) == ("copy_cut_short", False)

    await rig.start(bounds=Bounds(max_size=int(re.search(r"(\d+)MiB", problem["advice"])[1]) * 2**20))
    await until_findings(rig)
    await rig.proxy.rounds.round()
    assert ((await recover())["covered"], await findings(rig)) == (121, [])


async def test_the_loss_of_records_that_the_copy_had_no_room_for_is_a_problem(
    idle_rig, brain, recover, store
):
    rig = await idle_rig.start(bounds=Bounds(max_size=300_000))
    for number in range(60):
        brain.seed("h3", f"/tick/{number}", "x" * 10_000, timestamp=f"2026-01-01T00:00:{number:02}.000Z")
    covered = (await recover("--apply"))["covered"]
    assert 0 < covered == len(await held(rig)) < 60
    shutil.rmtree(brain.root)

    await recover("--apply")
    report = await recover()

    assert (report["exit"], report["uncopied_lost"]) == (1, 60 - covered)
    assert "problem uncopied_lost" in await findings(rig)
    await recover("--write-off", "-n", "h3")
    assert ((await recover())["exit"], await findings(rig)) == (0, [])


async def test_a_loss_during_the_first_copy_is_counted(rig, brain, recover, store, monkeypatch):
    await write(behind(rig, brain), "/1", "/2", "/3")
    with monkeypatch.context() as patch:
        take_in = check.take_in
        patch.setattr(check, "take_in", lambda *a, **k: shutil.rmtree(brain.root) or take_in(*a, **k))
        await recover("--apply")

    assert (await recover())["uncopied_lost"] == 3


async def test_a_write_that_was_in_flight_at_a_check_is_not_taken_for_uncopied(rig, brain, recover, store):
    await write(rig, "/first")
    held_up = brain.inject(Fault.hold(store_first=True))
    posting = asyncio.create_task(write(rig, "/k"))
    await held_up.reached.wait()
    await recover("--apply")
    held_up.release()
    await posting
    shutil.rmtree(brain.root)

    assert ((await recover("--apply"))["exit"], await findings(rig)) == (0, [])


async def test_a_deleted_record_does_not_count_toward_the_coverage(rig, brain, recover, store):
    await delete(behind(rig, brain), (await write(behind(rig, brain), "/kept", "/gone"))[1])

    report = await recover("--apply")

    assert (report["copied"], report["covered"], report["records"]) == (1, 1, 1)


async def test_a_new_outbox_says_that_it_has_no_copy_before_duckbrain_has_answered(rig, brain):
    held_up = brain.inject(Fault.hold(), on=lambda _: True, times=None)
    await rig.proxy.rounds.begin_first_round()
    assert await findings(rig) == ["warning copy_incomplete"]

    held_up.release()
    await until_findings(rig)


async def test_a_restart_copies_at_once(rig, brain, store, monkeypatch):
    await rig.proxy.rounds.round()
    brain.seed("h3", "/k", "written meanwhile")
    monkeypatch.setattr("proxy.recovery.periodic._SOON", 900)
    await rig.start()

    await rig.proxy.rounds.begin_first_round()
    await asyncio.sleep(5)

    assert await held(rig) == ["written meanwhile"]


async def test_a_failing_outbox_does_not_make_the_checks_spin(rig, monkeypatch):
    tries = []

    async def fail():
        tries.append(await asyncio.sleep(0))
        raise OutboxError("the disk fails")

    monkeypatch.setattr(rig.proxy.rounds, "_look_around", fail)
    rig.proxy.rounds.begin_round()
    await asyncio.sleep(1)

    assert len(tries) == 1


@pytest.mark.parametrize("number", [1, 2, 3, 4])
async def test_what_an_older_outbox_holds_can_be_restored(idle_rig, brain, recover, number):
    path = idle_rig.settings.outbox
    path.parent.mkdir()
    shutil.copyfile(FOLDER / f"{number}.sqlite", path)
    [entry] = (
        each for each in json.loads((FOLDER / f"{number}.json").read_text())["entries"] if each["id"] == 1
    )
    await idle_rig.start(secret=SECRET, rebind=True, checking=Checking(interval=0))
    await idle_rig.drained()

    assert keys(await recover("--apply", "--force", "--store", brain.root), "restored") == ["/confirmed"]
    assert [(each["id"], each["embedding_text"]) for each in brain.records("h3", "/confirmed")] == [
        (entry["memory_id"], "naïve 🦆")
    ]


async def test_a_proven_store_is_copied_before_duckbrain_is_asked_for_the_rest(rig, brain, store):
    for name in ("a", "b", "c"):
        brain.seed(name, "/k", name)
    read = brain.inject(Fault.hold(), on=lambda seen: seen.query.get("namespace") == "b")
    checking = asyncio.create_task(rig.proxy.rounds.round())
    await read.reached.wait()

    assert await held(rig) == ["a", "b", "c"]
    assert "copy_incomplete" not in json.dumps(await status(rig))
    read.release()
    await checking
