"""The checks that `serve` makes of what DuckBrain still holds."""

import asyncio
import shutil
import time
from itertools import pairwise

import pytest

from outbox.entry import State
from proxy.duckbrain.replies import Reply
from proxy.health.findings import Notify
from proxy.recovery import periodic
from proxy.recovery.settings import Checking
from proxy.testing import Fault, StandIn
from tests.behaviour.engine.helpers import KEY_ONE, arrival_times, both, contents, in_state, reads
from tests.behaviour.health.helpers import findings, follow, status, until_findings
from tests.behaviour.recovery.helpers import back_up
from tests.harness import Rig
from tests.watching import Watching


async def lose(rig, brain, count):
    await rig.post("/kept")
    restore = back_up(brain)
    for number in range(count):
        await rig.post(f"/tick/{number}", f"text {number}")
    restore()


async def check(rig):
    """Without the notice of a restore, which the monitor adds in its own time."""
    await rig.proxy.rounds.round()
    return [each for each in await findings(rig) if each != "warning restored"]


@both
async def test_a_restored_disk_is_told_and_the_advice_ends_it(idle_rig, brain, receiver, generation):
    rig = await idle_rig.start(notify=Notify((receiver.url,), after=0))
    await lose(rig, brain, 11)
    message = await receiver.told("problem records_lost")
    assert len(brain.posts) == 12
    report = await follow(message, "--apply")
    await receiver.told("resolved records_lost")

    assert (message["summary"], len(report["restored"])) == (
        "DuckBrain has lost 11 records of h3",
        11,
    )
    assert await check(rig) == []


@pytest.mark.parametrize("has_store", [False, True])
async def test_a_round_in_which_nothing_is_new_is_one_read_and_any_loss_shows_in_the_next(
    rig, brain, has_store
):
    brain.reported_root = str(brain.root) if has_store else "elsewhere"
    await rig.post("/old", namespace="default")
    await rig.post("/new", namespace="default")
    await check(rig)
    brain.requests.clear()

    assert await check(rig) == []
    by_id = f"/api/memories/{(await rig.entry(2)).memory_id}"
    assert [seen.path for seen in brain.requests] == [by_id if has_store else "/api/memories"]
    [file] = brain.root.glob("default/*/*/*.jsonl")
    file.write_text(file.read_text().splitlines(keepends=True)[1])
    assert await check(rig) == ["problem records_lost"]


async def test_a_large_namespace_without_the_store_is_one_read_and_a_day_brings_a_full_check(
    rig, brain, virtual_clock, monkeypatch
):
    monkeypatch.setattr(periodic, "SAMPLE_ROWS", 2)
    await rig.post("/old")
    await rig.post("/new")
    await check(rig)
    [file] = brain.root.glob("h3/*/*/*.jsonl")
    file.write_text(file.read_text().splitlines(keepends=True)[1])
    brain.requests.clear()

    assert await check(rig) == []
    assert [seen.path for seen in reads(brain) if seen.query["namespace"] == "h3"] == [
        f"/api/memories/{(await rig.entry(2)).memory_id}"
    ]
    virtual_clock.leap(86400)
    assert await check(rig) == ["problem records_lost"]


async def test_a_write_after_the_restore_does_not_hide_the_loss(rig, brain):
    await rig.post("/first")
    await check(rig)
    await lose(rig, brain, 2)
    await rig.post("/afterwards")

    assert await check(rig) == ["problem records_lost"]


async def test_a_loss_outlasts_the_proxy_and_ack_writes_it_off(rig, brain, operator):
    await lose(rig, brain, 2)
    await check(rig)
    await rig.stop()
    assert operator.json("outbox ack --all")["acknowledged"] == []
    [problem] = operator.json("status", exits=1)["problems"]
    assert len(operator.json("outbox ack --named-by", problem["id"])["acknowledged"]) == 2

    assert len((await follow(problem, "recover"))["written_off"]) == 2
    assert await check(await rig.start()) == []


async def test_records_that_come_back_end_the_problem_before_the_next_round(rig, brain, virtual_clock):
    await rig.post("/kept")
    older = back_up(brain)
    await rig.post("/lost")
    newer = back_up(brain)
    older()
    virtual_clock.leap(30)
    await until_findings(rig, "problem records_lost")
    newer()
    virtual_clock.leap(30)

    await until_findings(rig)


async def test_an_unreadable_namespace_is_told_with_its_end(
    idle_rig, brain, receiver, operator, virtual_clock
):
    rig = await idle_rig.start(notify=Notify((receiver.url,), after=0), checking=Checking(restore=True))
    await rig.post()
    brain.tear("h3")
    assert await check(rig) == ["problem namespace_unreadable"]
    message = await receiver.told("problem namespace_unreadable")
    assert (await follow(message, "recover", exits=3))["unverified"][0]["namespace"] == "h3"
    brain.inject(Fault.reply(403, {"error": "Forbidden"}), on=lambda seen: "h3" in seen.target)
    assert await check(rig) == ["problem namespace_unreadable"]
    await rig.stop()
    assert "was unreadable when it was last read" in operator.run("status", exits=1).stdout

    await rig.start()
    brain.mend("h3")
    virtual_clock.leap(30)
    await receiver.told("resolved namespace_unreadable")
    assert len(brain.posts) == 1


async def test_without_a_key_that_may_read_it_says_so_and_never_borrows_a_callers(rig, brain):
    brain.api_keys = ["key-one", "operator"]
    for namespace in "abc":
        await rig.post(namespace=namespace, headers=KEY_ONE)
    brain.requests.clear()

    assert await check(rig) == ["problem cannot_check"]
    assert [each["what"] for each in (await status(rig))["problems"]] == [
        "the proxy can't check what DuckBrain holds of a or 2 other namespaces"
    ]
    assert [seen.status for seen in reads(brain)] == [401]
    await rig.proxy.rounds.configure(Checking(credential=(("X-API-Key", "operator"),)))
    assert await check(rig) == []


async def test_a_missing_key_is_a_problem_before_the_first_write(rig, brain):
    brain.api_keys = ["operator"]
    assert await check(rig) == ["problem cannot_check"]

    await rig.proxy.rounds.configure(Checking(credential=(("X-API-Key", "operator"),)))
    assert await check(rig) == []


async def test_a_check_that_keeps_failing_comes_to_be_a_problem_until_it_is_turned_off(
    rig, brain, operator, virtual_clock
):
    await rig.post()
    brain.inject(Fault.reply(400, {"error": "no"}), on="read", times=None)
    assert await check(rig) == ["warning cannot_check"]
    await asyncio.sleep(5)
    virtual_clock.leap(1200)
    await asyncio.sleep(5)
    assert [each["code"] for each in operator.json("status", exits=1)["problems"]] == ["cannot_check"]

    await until_findings(await rig.start(checking=Checking(interval=0)))


async def test_a_project_is_checked_with_its_own_key(idle_rig, brain, tmp_path):
    brain.api_keys = ["key-one", "own"]
    h3 = await Watching(idle_rig, brain, tmp_path / "events.jsonl").start(credential=(("X-API-Key", "own"),))
    await h3.rig.post(headers=KEY_ONE)

    assert (await check(h3.rig), reads(brain)[-1].status) == ([], 200)


async def test_restore_keeps_to_max_writes_and_to_the_rules_of_verify(idle_rig, brain):
    rig = await idle_rig.start(checking=Checking(restore=True, max_writes=2))
    await lose(rig, brain, 4)
    await rig.post("/tick/0", "a later value")

    assert await check(rig) == ["problem records_lost"]
    assert len(contents(brain)) == 4
    assert await check(rig) == ["problem records_unclear"]
    assert contents(brain) == ["a narration", "a later value", "text 1", "text 2", "text 3"]


async def test_restore_leaves_a_namespace_that_is_gone_while_it_lacks_the_store(idle_rig, brain):
    rig = await idle_rig.start(checking=Checking(restore=True))
    await rig.post()
    shutil.rmtree(brain.root / "h3")

    assert (await check(rig), len(brain.posts)) == (["problem records_lost"], 1)
    await follow((await status(rig))["problems"][0], "--apply")
    assert (await check(rig), contents(brain)) == ([], ["a narration"])


async def test_restore_leaves_what_is_unclear(idle_rig, brain):
    rig = await idle_rig.start(checking=Checking(restore=True, store=brain.root.parent))
    await rig.post("/kept")
    manifest = (brain.root / "h3/manifest.json").read_text()
    await rig.post("/unlisted", domain="concept")
    (brain.root / "h3/manifest.json").write_text(manifest)

    assert (await check(rig), len(brain.posts)) == (["problem records_unclear"], 2)


async def test_a_record_that_was_deleted_on_purpose_is_no_loss(rig, brain):
    brain.reported_root = str(brain.root)
    ids = [(await rig.post(f"/tick/{number}")).json["id"] for number in range(3)]
    assert (await rig.request("DELETE", f"/api/memories/{ids[2]}?namespace=h3")).status == 204
    await rig.session.delete(f"{brain.url}/api/memories/{ids[1]}?namespace=h3")

    assert await check(rig) == []


@pytest.mark.parametrize("way_out", ["ack", "delete"])
async def test_a_deleted_record_that_came_back_is_a_problem(rig, brain, operator, way_out):
    await rig.post("/kept")
    target = f"/api/memories/{(await rig.post()).json['id']}?namespace=h3"
    restore = back_up(brain)
    await rig.request("DELETE", target)
    assert await check(rig) == []
    restore()
    assert await check(rig) == ["problem records_returned"]

    [problem] = (await status(rig))["problems"]
    await (follow(problem, "--write-off") if way_out == "ack" else rig.request("DELETE", target))
    assert (await findings(rig), await check(rig)) == ([], [])
    assert (await follow(problem, "--apply"))["verdict"] == "VERIFIED"


async def test_with_the_proxy_stopped_the_advice_ends_a_loss_that_is_over(rig, brain, operator):
    await rig.post("/kept")
    older = back_up(brain)
    await rig.post("/lost")
    newer = back_up(brain)
    older()
    await check(rig)
    await rig.stop()
    newer()
    await follow(operator.json("status", exits=1)["problems"][0], "--apply")

    assert (operator.json("status")["findings"], len(brain.posts)) == ([], 2)


async def test_one_failed_read_does_not_stay_a_problem_for_a_long_round(idle_rig, brain, monkeypatch):
    monkeypatch.setattr(periodic, "_SOON", 0)
    rig = await idle_rig.start(checking=Checking(interval=0, copy=False))
    for namespace in "abc":
        await rig.post(namespace=namespace)
    brain.inject(Fault.reply(500, {"error": "the connection was closed"}), on="read")

    assert await check(rig) == []
    assert [seen.status for seen in brain.requests].count(500) == 1


async def test_a_pause_holds_the_checks_and_a_stop_does_not_wait_for_them(rig, brain, operator):
    await rig.post()
    operator.run("outbox pause")
    await asyncio.sleep(1)
    brain.requests.clear()
    checking = asyncio.create_task(rig.proxy.rounds.round())
    await asyncio.sleep(6)
    assert (reads(brain), checking.done()) == ([], False)

    held = brain.inject(Fault.hold(), on="read")
    operator.run("outbox resume")
    await brain.until(lambda: reads(brain))
    checking.cancel()
    await asyncio.wait([checking])
    assert reads(brain)[0].status is None
    held.release()


async def test_an_interval_of_zero_reads_nothing(idle_rig, brain, virtual_clock):
    rig = await idle_rig.start(checking=Checking(interval=0))
    await rig.post()
    brain.requests.clear()
    virtual_clock.leap(86400)
    await asyncio.sleep(2)

    assert reads(brain) == []


@pytest.fixture
async def limited(tmp_path, session):
    async with StandIn(tmp_path / "limited", rate_limit=600) as brain:
        rig = Rig(session, tmp_path / "limited.db", brain.url)
        yield await rig.start(), brain
        await rig.stop()


async def test_a_round_stretches_to_a_quarter_of_the_rate_limit(limited):
    rig, brain = limited
    for number in range(8):
        await rig.post(namespace=f"space{number}")
    await in_state(rig, State.CONFIRMED, 8)
    times = arrival_times(brain, lambda seen: seen.is_read)

    assert await check(rig) == []
    assert len(times) >= 8
    assert min(later - earlier for earlier, later in pairwise(times)) >= 4 * 60 / 600


async def test_checks_leave_a_scarce_limit_to_the_callers():
    async def get(*_):
        return Reply(200, (("X-RateLimit-Limit", "6000"), ("X-RateLimit-Remaining", "2999")), b"")

    throttle, began = periodic.Throttle(), time.monotonic()
    for _ in range(3):
        await throttle.get(get, "/", 1)

    assert time.monotonic() - began >= 2 * 50 * 60 / 6000


async def test_the_newest_record_is_the_one_confirmed_last(rig, brain, key_file):
    await rig.post("/before", headers=KEY_ONE)
    brain.api_keys = ["key-two"]
    await rig.post("/refused", headers=KEY_ONE)
    brain.api_keys = None
    await rig.post("/later")
    await check(rig)
    restore = back_up(brain)
    await follow((await status(rig))["problems"][0], "retry", FILE=key_file)
    await in_state(rig, State.CONFIRMED, 3)
    restore()

    assert await check(rig) == ["problem records_lost"]


async def test_a_lost_record_that_a_caller_has_deleted_is_not_restored(idle_rig, brain):
    rig = await idle_rig.start(checking=Checking(restore=True))
    await lose(rig, brain, 2)
    for entry_id, namespace in ((2, "h3"), (3, "elsewhere")):
        target = f"/api/memories/{(await rig.entry(entry_id)).memory_id}?namespace={namespace}"
        assert (await rig.request("DELETE", target)).status == 404

    assert (await check(rig), contents(brain, "/tick/0"), contents(brain, "/tick/1")) == ([], [], ["text 1"])


async def test_a_parked_rewrite_is_left_to_the_operator(idle_rig, brain):
    rig = await idle_rig.start(checking=Checking(restore=True))
    await lose(rig, brain, 1)
    brain.inject(Fault.reply(403, {"error": "may not write"}), times=None)
    for _ in range(2):
        assert await check(rig) == ["problem records_lost", "problem entries_parked"]

    assert len(brain.posts) == 3
