"""DuckBrain down or stuck, with and without a write to find it out; and a day on which nothing happens."""

import asyncio
import random
import time

import pytest

from outbox.files import beside, leader_lock
from outbox.retention import Bounds
from proxy.health.findings import Notify
from proxy.recovery.settings import Checking
from proxy.testing import Fault
from tests.behaviour.engine.helpers import KEY_ONE, begin_outage
from tests.behaviour.health.helpers import findings, until_findings
from tests.behaviour.operating.test_metrics import scrape


@pytest.mark.parametrize("how", ["stopped", "stuck", "behind a gateway"])
async def test_an_idle_proxy_warns_then_tells_and_tells_the_end(
    idle_rig, brain, receiver, virtual_clock, how
):
    rig = await idle_rig.start(notify=Notify((receiver.url,), after=0))
    if how == "stopped":
        await brain.stop()
    else:
        fault = Fault.hold() if how == "stuck" else Fault.reply(502, body="Bad Gateway")
        brain.inject(fault, on="any", times=None)
    virtual_clock.leap(10)
    await until_findings(rig, "warning upstream_down")
    virtual_clock.leap(55)
    assert (await findings(rig), (await scrape(rig))["upstream_up"]) == (["warning upstream_down"], 0)
    virtual_clock.leap(5)
    await receiver.told("problem upstream_down")

    await brain.start() if how == "stopped" else brain.clear_faults()
    await receiver.told("resolved upstream_down")
    assert await findings(rig) == []


async def test_a_restart_in_an_outage_is_not_its_end(idle_rig, brain, receiver, virtual_clock):
    rig = await idle_rig.start(notify=Notify((receiver.url,), after=0))
    await brain.stop()
    virtual_clock.leap(10)
    await until_findings(rig, "warning upstream_down")
    virtual_clock.leap(60)
    await receiver.told("problem upstream_down")
    await asyncio.sleep(1)

    await rig.start(notify=Notify((receiver.url,), after=0, heartbeat=receiver.url))
    await asyncio.sleep(3)
    virtual_clock.leap(60)
    await asyncio.sleep(3)
    assert (receiver.events, await findings(rig)) == (["problem upstream_down"], ["problem upstream_down"])
    assert receiver.beats == 0


async def test_status_knows_an_outage_at_once_and_only_while_that_proxy_runs(idle_rig, brain, operator):
    rig = await idle_rig.start(deadline=0.5)
    await begin_outage(rig, brain)
    await rig.post()
    assert [each["code"] for each in operator.json("status")["findings"]] == ["upstream_down"]

    await rig.stop()
    assert operator.json("status")["findings"] == []
    with leader_lock(rig.settings.outbox):
        beside(rig.settings.outbox, ".driver").write_text("4194305")  # as a command that drives it would
        assert operator.json("status")["findings"] == []


async def test_an_outage_in_a_pause_only_warns(rig, brain, operator, virtual_clock):
    await brain.stop()
    virtual_clock.leap(10)
    await until_findings(rig, "warning upstream_down")
    operator.run("outbox pause")
    virtual_clock.leap(600)

    assert await findings(rig) == ["warning upstream_down", "warning paused"]


async def test_a_busy_proxy_sends_no_probe_and_a_slow_probe_holds_no_write(rig, brain):
    brain.inject(Fault.hold(), on=lambda seen: "_probe" in seen.path, times=None)
    for number in range(3):
        await rig.post(f"/tick/{number}")
        await asyncio.sleep(5)
    assert [seen for seen in brain.requests if "_probe" in seen.path] == []

    await until_findings(rig, "warning upstream_down")
    assert ((await rig.post()).status, await findings(rig)) == (201, [])


async def test_a_write_that_could_not_be_recorded_warns_for_a_day(idle_rig, virtual_clock):
    rig = await idle_rig.start(bounds=Bounds(max_size=20_000))
    assert (await rig.post(content="x" * 30_000)).status == 503

    await until_findings(rig, "warning writes_unrecorded")
    virtual_clock.leap(86401)
    await until_findings(rig)


@pytest.mark.slow
async def test_a_healthy_day_sends_nothing(idle_rig, brain, receiver, virtual_clock, logged):
    """With all that is ordinary: repeats, 412s, removals, lost replies, a stranger and a quick restart."""
    checking = Checking(credential=(("X-API-Key", "operator"),), restore=True)
    rig = await idle_rig.start(notify=Notify((receiver.url,), heartbeat=receiver.url), checking=checking)
    brain.api_keys = ["key-one", "operator"]
    chance, end, tick = random.Random(1), time.time() + 86400, 0
    while time.time() < end:
        tick += 1
        own = {"namespace": chance.choice("abc"), "headers": KEY_ONE}
        if tick % 17 == 0:
            await begin_outage(rig, brain)
            writing = asyncio.create_task(rig.post("/meanwhile", f"text {tick}", **own))
            await asyncio.sleep(1)
            await brain.start()
            await writing
        if tick % 11 == 0:
            brain.inject(Fault.lost_reply())
        written = await rig.post(f"/tick/{tick}", f"narration {tick}", **own)
        assert (written.status, (await rig.post("/status", f"at {tick % 2}", **own)).status) == (201, 201)
        target = f"/api/memories/{written.json['id']}?namespace={own['namespace']}"
        match tick % 8:
            case 1:
                await rig.post("/status", "x", **own | {"headers": KEY_ONE | {"If-None-Match": "*"}})
            case 2:
                await rig.request("DELETE", target, headers=KEY_ONE)
            case 3:
                await rig.request("PUT", target, headers=KEY_ONE, json={"content": "corrected"})
            case 4:
                await rig.post(headers={"X-API-Key": "made-up"})
        virtual_clock.leap(1800)
        await asyncio.sleep(0.5)

    checks = [seen for seen in brain.requests if "operator" in seen.headers.values()]
    assert len(checks) > 2 * tick
    assert await findings(rig) == ["warning writes_refused"]
    assert (receiver.messages, [line for line in logged if line["event"] == "problem.began"]) == ([], [])
    assert receiver.beats >= tick


async def test_a_read_that_cannot_connect_makes_the_outage_known(rig, brain):
    await brain.stop()
    assert (await rig.request("GET", "/api/keys")).status == 502
    assert await findings(rig) == ["warning upstream_down"]

    await brain.start()
    await until_findings(rig)
