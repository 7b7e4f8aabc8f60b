"""A step of the wall clock, which is also how a suspend looks, hides no problem and uses up no wait."""

import asyncio
import re
import time

import pytest

from outbox import clock
from outbox.entry import Code, State
from outbox.store import open_outbox
from proxy.engine.repeats import REPLAY_WAIT
from proxy.health.findings import Notify
from tests.behaviour.engine.helpers import begin_outage, contents, plant
from tests.behaviour.engine.test_replays import ask, recover
from tests.behaviour.health.helpers import findings, until_findings
from tests.behaviour.health.test_checking import check
from tests.behaviour.operating.test_metrics import scrape
from tests.behaviour.recovery.helpers import back_up

DAY = 86400
either_way = pytest.mark.parametrize("step", [-3600, 2 * DAY])


def codes(operator, **options):
    return [each["code"] for each in operator.json("status", **options)["findings"]]


@either_way
@pytest.mark.parametrize("restarts", [False, True])
async def test_an_outage_is_told_on_time(idle_rig, brain, receiver, operator, virtual_clock, step, restarts):
    notify = Notify((receiver.url,), after=30)
    rig = await idle_rig.start(deadline=0.5, notify=notify)
    await begin_outage(rig, brain)
    await rig.post()
    virtual_clock.leap(40)
    virtual_clock.step(step)
    if restarts:
        await rig.start(notify=notify)
    await until_findings(rig, "warning upstream_down")
    assert codes(operator) == ["upstream_down"]
    assert 40 < (await scrape(rig))["oldest_open_seconds"] < 60

    virtual_clock.leap(21)
    await asyncio.sleep(3)
    assert codes(operator, exits=1) == ["upstream_down", "entries_overdue"]
    virtual_clock.step(step)
    await asyncio.sleep(3)
    assert receiver.events == []
    virtual_clock.leap(30)
    message = await receiver.told("problem upstream_down")
    assert message["at"][:10] == time.strftime("%F", time.gmtime())

    virtual_clock.step(2 * DAY if step > 0 else -2 * DAY)
    await asyncio.sleep(3)
    assert len(receiver.events) == 1
    virtual_clock.leap(DAY)
    await receiver.until(lambda: len(receiver.events) == 2)


@either_way
async def test_status_needs_no_proxy_to_see_a_step(idle_rig, brain, operator, virtual_clock, step):
    rig = await idle_rig.start(deadline=0.5)
    await brain.stop()
    await rig.post()
    await rig.stop()
    virtual_clock.step(step)

    assert codes(operator) == []
    virtual_clock.leap(61)
    assert re.search(r"the oldest for 6\ds", operator.run("status", exits=1).stdout)


@pytest.mark.parametrize("downtime", [-3600, 3600])
async def test_a_restart_of_the_host_is_no_step_and_hides_no_entry(
    idle_rig, brain, operator, virtual_clock, monkeypatch, downtime
):
    rig = await idle_rig.start(deadline=0.5)
    await brain.stop()
    await rig.post()
    await rig.stop()
    virtual_clock.step(downtime)
    monkeypatch.setattr(clock, "boot_id", lambda: "the next")

    assert codes(operator, exits=1) == ["entries_overdue"]


@either_way
async def test_a_credit_and_a_deferral_last_their_time(idle_rig, brain, virtual_clock, step):
    rig = await idle_rig.start(deadline=0.5)
    await begin_outage(rig, brain)
    await ask(rig, ["v1", "v2"])
    virtual_clock.step(step)
    await ask(rig, ["v1", "v2"])
    await recover(rig, brain)
    virtual_clock.step(step)
    rig.proxy.engine.upstream.recovered()
    virtual_clock.leap(REPLAY_WAIT / 2)
    await asyncio.sleep(3)

    assert (contents(brain, "/status"), (await rig.entries())[-1].cause_code) == (["v1"], Code.DEFERRED)
    assert await findings(rig) == ["warning entries_overdue"]
    virtual_clock.leap(REPLAY_WAIT / 2)
    await rig.drained()
    assert contents(brain, "/status") == ["v1", "v2"]


async def test_an_undated_send_is_found_after_the_clock_was_set_back(rig, brain, virtual_clock):
    await rig.stop()
    async with open_outbox(rig.settings.outbox) as outbox:
        await plant(outbox, "/k", state=State.UNKNOWN)
    brain.seed("h3", "/k", "a narration")
    virtual_clock.step(-3600)
    brain.clock_skew += 3600
    await (await rig.start()).drained()

    assert (contents(brain, "/k"), await rig.actions()) == (["a narration"], ["record", "send", "adopt"])


@either_way
async def test_a_waiter_keeps_the_time_that_it_had_left(rig, virtual_clock, step):
    entry = await plant(rig.outbox, "/k")
    await rig.outbox.write(lambda edits: edits.add_waiter(entry, 1, at=time.time(), until=time.time() + 99))
    virtual_clock.step(step)

    assert 90 < await rig.outbox.read(lambda each: each.time_left(entry.id, at=time.time())) <= 99


async def test_a_warning_stands_for_its_day(rig, virtual_clock):
    await rig.post(domain="no such domain")
    virtual_clock.step(2 * DAY)

    assert await findings(rig) == ["warning writes_refused"]
    await rig.outbox.check_writable()
    virtual_clock.leap(DAY + 1)
    assert await findings(rig) == []


async def test_a_record_that_is_dated_before_the_last_check_is_checked(
    rig, brain, virtual_clock, monkeypatch
):
    monkeypatch.setattr("proxy.recovery.periodic.SAMPLE_ROWS", 0)  # a small namespace is always read in full
    brain.reported_root = "elsewhere"
    # Both records must be of one month. If nothing of a month is served, its records are only unclear.
    virtual_clock.step((15 - time.gmtime().tm_mday) % 28 * DAY)
    await rig.post("/old")
    await check(rig)
    virtual_clock.step(-3600)
    await check(rig)
    restore = back_up(brain)
    await rig.post("/new")
    restore()
    await rig.post("/newest")  # or the look at the newest record would find the loss

    assert await check(rig) == ["problem records_lost"]


@pytest.mark.parametrize("step", [-2 * DAY, 2 * DAY])
@pytest.mark.parametrize("during", ["the write", "a sweep", "the retry"])
async def test_a_step_while_a_commit_waits_makes_no_retry_a_new_write(
    idle_rig, brain, virtual_clock, step, during
):
    rig = await idle_rig.start(deadline=0.5)
    await begin_outage(rig, brain)
    write, steps = rig.outbox.write, 0

    def step_and_write(change, **options):
        nonlocal steps
        if phase == during:
            steps += 1
            virtual_clock.step(step)
        return write(change, **options)

    rig.outbox.write, phase = step_and_write, "the write"
    first = await rig.post()
    phase = "a sweep"
    await asyncio.sleep(31)
    phase = "the retry"
    second = await rig.post()

    assert (steps > 0, second.entry_id) == (True, first.entry_id)
    assert await rig.outbox.read(lambda each: each.clock().age(each.entry(first.entry_id), time.time())) < 60
