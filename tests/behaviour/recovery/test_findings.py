"""What `verify` reports, and when it gives no verdict."""

import asyncio
import shutil
import time

import pytest

from proxy.duckbrain.address import parse_address
from proxy.recovery import survey
from proxy.testing import Fault, StandIn
from tests.behaviour.engine.helpers import both, contents, november, reads, waiting_caller
from tests.behaviour.recovery.helpers import delete, keys, lose, lose_one, write
from tests.harness import Rig


@both
async def test_a_sound_namespace_costs_one_listing(rig, brain, verify):
    await write(rig, "/tick/1", "/tick/2", "/tick/2")
    await write(rig, "/other", namespace="two")
    brain.requests.clear()

    report = await verify()

    assert (report["exit"], report["verdict"], report["checked"], report["served"]) == (0, "VERIFIED", 4, 4)
    assert report["extra"] == []
    assert [seen.query["namespace"] for seen in reads(brain)] == ["default", "h3", "two"]


@both
async def test_a_loss_is_named_and_nothing_is_written_without_apply(rig, brain, verify):
    lost = await lose_one(rig, brain)

    report = await verify()

    assert (report["exit"], report["verdict"], len(brain.posts)) == (1, "FAILED", 2)
    assert [(each["entry"], each["memory_id"], each["remedy"]) for each in report["lost"]] == [
        (2, lost, "rewrite")
    ]


async def test_the_readable_report_escapes_keys(rig, brain, verify):
    lose(brain, (await write(rig, "/kept", "/a\x1b[2J"))[1])

    text = (await verify(as_json=False))["text"]

    assert "/a\\x1b[2J" in text
    assert text.endswith("` writes 1 record again over HTTP, with a new id and time.\nVERDICT: FAILED")


async def test_since_and_namespace_narrow_the_run(rig, brain, verify):
    await lose_one(rig, brain)
    await write(rig, "/other", namespace="two")
    await rig.outbox.write(lambda edits: edits._db.execute("UPDATE records SET known_at = 1 WHERE id = 2"))

    runs = [await verify(*each) for each in (("-n", "two"), ("--since", "1h"), ("-n", "h3"), ("-n", "none"))]

    assert [(each["exit"], each["checked"]) for each in runs] == [(0, 1), (0, 2), (1, 2), (3, 0)]


@both
async def test_entries_are_judged_a_batch_at_a_time(rig, brain, verify, monkeypatch):
    monkeypatch.setattr(survey, "_PAGE", 2)
    ids = await write(rig, *(f"/k/{n}" for n in range(5)))
    lose(brain, ids[1], ids[4])

    report = await verify()

    assert (report["checked"], keys(report, "lost")) == (5, ["/k/1", "/k/4"])


@november
async def test_paging_stops_at_the_time_given_and_otherwise_goes_on(rig, brain, verify):
    for n in range(1100):
        brain.seed("h3", f"/k/old{n}", "old", timestamp=time.time() - 600 - n)
    _, second = await write(rig, "/k/a", "/k/b")
    brain.requests.clear()

    assert ((await verify("--since", "1m", "-n", "h3"))["exit"], len(reads(brain))) == (0, 1)
    lose(brain, second)
    assert keys(await verify(), "lost") == ["/k/b"]
    assert any("offset" in seen.query for seen in reads(brain))


@both
async def test_a_write_confirmed_after_the_listing_is_not_lost(rig, brain, verify):
    await write(rig, "/k/1")
    stale = brain.inject(Fault.hold(store_first=True), on="read")
    running = asyncio.create_task(verify("-n", "h3"))
    await stale.reached.wait()
    await write(rig, "/k/1", "/k/2")
    stale.release()

    report = await running

    assert (report["exit"], report["checked"]) == (0, 1)


async def test_a_429_is_waited_out(rig, brain, verify):
    await write(rig, "/k")
    brain.inject(Fault.reply(429, {"error": "Rate limit exceeded"}, headers={"Retry-After": "1"}), on="read")

    assert (await verify())["verdict"] == "VERIFIED"


@both
async def test_only_an_unowned_later_copy_is_extra(rig, brain, verify):
    brain.seed("h3", "/k", "same", timestamp=time.time() - 0.1)
    await write(rig, "/k", "/k", content="same")
    copy = brain.seed("h3", "/k", "same")
    brain.seed("h3", "/k", "other")
    brain.seed("h3", "/k", "same", domain="concept")
    brain.seed("h3", "/k2", "same")

    report = await verify()

    assert (report["exit"], [each["copy"] for each in report["extra"]]) == (0, [copy["id"]])


async def test_a_post_that_lands_after_its_resend_is_extra(rig, brain, verify):
    late = brain.inject(Fault.late_landing())
    await write(rig, "/k")
    late.release()

    assert keys(await verify(), "extra") == ["/k"]


async def test_a_record_that_an_open_entry_may_own_is_not_extra(rig, brain, verify):
    await write(rig, "/k", content="same")
    slow = brain.inject(Fault.hold(store_first=True))
    posting = await waiting_caller(rig, "/k", "same")
    await slow.reached.wait()

    assert (await verify())["extra"] == []
    slow.release()
    await posting


async def test_a_pruned_entrys_record_is_not_extra(rig, verify):
    await write(rig, "/k", "/k", content="same")
    await rig.outbox.write(lambda edits: edits._db.execute("UPDATE entries SET created_at = 1 WHERE id = 2"))
    await rig.outbox.write(lambda edits: edits.delete([2]))

    report = await verify()

    assert (report["checked"], report["extra"]) == (2, [])


async def test_an_unreadable_namespace_has_no_verdict_and_others_are_still_judged(rig, brain, verify):
    await write(rig, "/k")
    await write(rig, "/k", namespace="two")
    brain.tear("h3")

    report = await verify("--apply", "--force")

    assert (report["exit"], report["lost"], report["served"], len(brain.posts)) == (3, [], 1, 2)
    assert [(each["namespace"], "unreadable" in each["cause"]) for each in report["unverified"]] == [
        ("h3", True)
    ]


@pytest.mark.parametrize("failing", ["/api/memories", "/api/keys/flat"])
async def test_a_failed_read_is_no_loss(rig, brain, verify, failing):
    await lose_one(rig, brain)
    brain.inject(Fault.reply(502), on=lambda seen: seen.path == failing, times=None)

    report = await verify("--apply")

    assert (report["exit"], report["lost"], len(brain.posts)) == (3, [], 2)


async def test_an_outage_has_no_verdict(rig, brain, verify):
    await write(rig, "/k")
    await brain.stop()

    report = await verify()

    assert (report["exit"], "cannot be reached" in report["unverified"][0]["cause"]) == (3, True)


async def test_another_duckbrain_is_not_judged_directly_or_through_its_proxy(rig, verify, tmp_path):
    await write(rig, "/k")
    async with StandIn(tmp_path / "other") as other:
        stranger = await Rig(rig.session, tmp_path / "other.db", other.url).start()
        reports = [await verify("--api", url, "--apply", "--force") for url in (other.url, stranger.url)]
        await stranger.stop()

    assert [(each["exit"], each["checked"]) for each in reports] == [(3, 0), (3, 0)]
    assert reads(other) == other.posts == []


async def test_entries_of_an_earlier_upstream_are_not_lost_by_the_present_one(rig, verify, tmp_path):
    await write(rig, "/old")
    async with StandIn(tmp_path / "other") as other:
        await rig.start(upstream=parse_address(other.url))
        await write(rig, "/new")
        report = await verify("--apply")

    assert (report["exit"], keys(report, "unclear"), len(other.posts)) == (3, ["/old"], 1)


async def test_the_same_store_at_a_new_address_is_judged(rig, brain, verify):
    await lose_one(rig, brain)
    async with StandIn(brain.root) as moved:
        await rig.start(upstream=parse_address(moved.url))
        assert keys(await verify(), "lost") == ["/lost"]


@both
async def test_a_record_that_the_manifest_hides_is_not_written_again(rig, brain, verify):
    await write(rig, "/hidden")
    (brain.root / "h3" / "manifest.json").write_text('{"partitions": []}')
    await write(rig, "/served", domain="concept")

    blind, sighted = await verify("--apply"), await verify("--apply", "--force", "--store", brain.root)

    assert (blind["exit"], keys(blind, "unclear")) == (3, ["/hidden"])
    assert (sighted["exit"], keys(sighted, "unclear")) == (3, ["/hidden"])
    assert contents(brain, "/hidden") == ["about /hidden"]


@pytest.mark.parametrize(("month", "status", "left"), [(None, 3, 1), ("2001-01", 0, 2)])
async def test_unreadable_parquet_hides_only_its_own_partition(rig, brain, verify, month, status, left):
    await lose_one(rig, brain)
    [partition] = (brain.root / "h3" / "event").iterdir()
    folder = partition.with_name(month or partition.name)
    folder.mkdir(exist_ok=True)
    (folder / "data-1.parquet").touch()

    report = await verify("--apply", "--store", brain.root)

    assert (report["exit"], len(contents(brain))) == (status, left)


@pytest.mark.parametrize("store", ["stale", "nowhere"])
async def test_a_store_that_is_not_duckbrains_has_no_verdict(rig, brain, verify, tmp_path, store):
    await write(rig, "/first")
    shutil.copytree(brain.root, tmp_path / "stale" / "namespaces")
    await lose_one(rig, brain)

    report = await verify("--apply", "--store", tmp_path / store)

    assert (report["exit"], "check --store" in report["unverified"][0]["cause"]) == (3, True)
    assert len(brain.posts) == 3


async def test_a_whole_loss_is_told_in_plain_words(rig, brain, store, recover):
    [memory_id] = await write(rig, "/one")
    await recover()
    shutil.rmtree(brain.root)

    text = (await recover(as_json=False))["text"]

    assert [memory_id, "1", "h3", "/one"] in [line.split()[:4] for line in text.splitlines()]
    assert ("copy of the 1 lost record" in text, "covers" in text, "tombstone" in text) == (
        True,
        False,
        False,
    )


@pytest.mark.parametrize("gone", ["the store", "one namespace"])
async def test_the_first_namespace_found_missing_is_not_blamed_for_an_empty_store(
    rig, brain, store, recover, command, gone
):
    await write(rig, "/one")
    await write(rig, "/two", namespace="other")
    await recover()
    shutil.rmtree(brain.root if gone == "the store" else brain.root / "h3")
    assert await rig.proxy.rounds.has_loss("h3")

    [problem] = (await command("status"))["problems"]

    is_whole, advice = gone == "the store", problem["advice"]
    assert (problem["cause"] == "DuckBrain's store is empty") == is_whole
    assert ("recover --apply" in advice, "recover -n h3 --write-off" in advice) == (is_whole, not is_whole)


@pytest.mark.parametrize("has_store", [False, True])
@pytest.mark.parametrize("narrowing", [(), ("-n", "other")])
async def test_a_namespace_whose_records_were_all_deleted_is_no_sign_of_an_emptied_store(
    rig, brain, recover, has_store, narrowing
):
    brain.reported_root = str(brain.root) if has_store else "elsewhere"
    await write(rig, "/unwanted", namespace="other")
    await delete(rig, *await write(rig, "/one"))
    await recover()
    shutil.rmtree(brain.root / "other")
    await recover(*narrowing)

    report = await recover("--apply")

    assert (report["whole_loss"], keys(report, "lost"), brain.records("other")) == (None, ["/unwanted"], [])
