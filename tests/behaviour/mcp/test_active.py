"""A call without a namespace goes to the active one, which can change at any moment."""

import asyncio
import time

import pytest

from outbox.entry import Code, State
from proxy.duckbrain.address import IS_NOVEMBER
from proxy.engine import actions
from proxy.recovery.settings import Checking
from proxy.testing import Fault
from tests.behaviour.engine.helpers import (
    KEY_ONE,
    KEY_TWO,
    abandon,
    begin_outage,
    both,
    callers,
    eventually,
    held_for,
    in_state,
    november,
)
from tests.behaviour.mcp.calls import everywhere, failed, output, remember, send, sends, stored, tool_call
from tests.harness import QUICK

CALL = remember(namespace=None)


def asks(seen):
    return seen.method == "GET" and seen.path == "/api/namespaces"


async def register(rig, *names):
    for name in names:
        assert (await rig.request("POST", "/api/namespaces", json={"name": name})).status == 201


async def queue(rig, brain):
    """Leaves the call queued in an outage, and the proxy stopped."""
    await rig.start(deadline=0.5)
    await begin_outage(rig, brain)
    failed(await send(rig, CALL))
    await rig.stop()
    rig.settings = rig.settings._replace(policy=QUICK)


def switch(rig, name):
    return send(rig, tool_call("switch_namespace", {"name": name}))


def switch_by_rest(rig, name):
    return rig.request("POST", "/api/namespaces/switch", json={"name": name})


def retry(rig, entry_id, **how):
    return rig.outbox.write(
        lambda edits: actions.retry_entry(edits, edits.entry(entry_id), actions.Retry(**how), at=time.time())
    )


def switching(brain, fault, *, during, after):
    """`fault`, with one namespace active while DuckBrain handles the call and another from then on."""

    def effect(_, brain, request):
        brain.default_namespace = during
        outcome = fault.strike(brain, request) if fault else brain.handle(request)
        brain.default_namespace = after
        return outcome

    brain.inject(Fault(effect), on="remember")


@both
async def test_it_is_read_back_in_the_active_namespace(rig, brain):
    brain.default_namespace = "a"

    answer = await send(rig, CALL)

    assert stored(answer) == brain.records("a")[0]["id"]
    assert ((await rig.entry()).namespace, b"namespace" in sends(brain)[0].body) == ("a", False)
    assert "active" in answer.headers["Outbox-Warning"]
    assert len(brain.requests) == 3


@both
@pytest.mark.parametrize("fault", [lambda: None, Fault.lost_reply])
@pytest.mark.parametrize(("during", "after"), [("unlisted", "b"), ("b", "b"), ("b", "unlisted"), ("b", "c")])
async def test_no_switch_around_the_send_makes_a_second_record(rig, brain, fault, during, after):
    await register(rig, "b", "c")
    brain.default_namespace = "unlisted"
    switching(brain, fault(), during=during, after=after)

    stored(await send(rig, CALL))

    assert (everywhere(brain), (await rig.entry()).namespace) == ({during: ["a memory"]}, during)


async def test_the_namespace_of_the_send_is_remembered_across_a_restart(idle_rig, brain):
    rig = await idle_rig.start(deadline=0.2)
    brain.default_namespace = "unlisted"
    held = brain.inject(Fault.hold(store_first=True), on="remember")
    failed(await send(rig, CALL))
    await held.reached.wait()
    await rig.stop()
    brain.default_namespace = "other"

    [entry] = await (await rig.start()).drained()

    assert (entry.state, everywhere(brain)) == (State.CONFIRMED, {"unlisted": ["a memory"]})


async def test_a_resend_goes_where_the_call_was_made(rig, brain):
    await rig.start(settle=2)
    switching(brain, Fault.reset(), during="default", after="b")

    stored(await send(rig, CALL))

    assert (everywhere(brain), (await rig.entry()).namespace) == ({"default": ["a memory"]}, "default")


async def test_an_unreadable_namespace_that_could_hold_it_prevents_a_resend(rig, brain):
    await register(rig, "b")
    brain.seed("b", "/old", "old")
    brain.tear("b")
    switching(brain, Fault.lost_reply(), during="b", after="default")
    calling = asyncio.create_task(send(rig, CALL))
    await held_for(rig, "'b' is unreadable")

    brain.mend("b")

    assert output((await calling).json)["namespace"] == "b"
    assert (everywhere(brain), len(sends(brain))) == ({"b": ["old", "a memory"]}, 1)


async def test_an_unreadable_namespace_does_not_hide_the_record_in_the_next(rig, brain):
    await register(rig, "b")
    brain.seed("default", "/old", "old")
    brain.tear("default")
    switching(brain, Fault.lost_reply(), during="b", after="default")

    assert stored(await send(rig, CALL)) == brain.records("b")[0]["id"]


@pytest.mark.parametrize("status", [403, 404])
async def test_it_is_parked_and_not_resent_if_duckbrain_will_not_say_which_is_active(rig, brain, status):
    brain.inject(Fault.reply(status, {"error": "no"}), on=asks, times=None)
    brain.default_namespace = "a"

    said = failed(await send(rig, CALL))

    assert (said["outbox"]["state"], everywhere(brain)) == ("parked", {"a": ["a memory"]})
    assert "which one is active" in said["error"]


async def test_rest_does_not_look_where_mcp_landed(rig, brain):
    brain.default_namespace = "a"
    await rig.post("/rest", "one", namespace=None)
    stored(await send(rig, CALL))
    brain.inject(Fault.lost_reply())

    await rig.post("/rest", "two", namespace=None)

    assert everywhere(brain) == {"a": ["a memory"], "default": ["one", "two"]}


async def test_the_same_call_under_another_active_namespace_is_another_write(idle_rig, brain):
    rig = await idle_rig.start()
    stored(await send(rig, remember("/first", namespace=None)))
    await queue(rig, brain)
    await brain.start()
    await rig.start()
    await in_state(rig, State.CONFIRMED, 2)
    brain.default_namespace = "b"

    assert stored(await send(rig, CALL)) == brain.records("b")[0]["id"]


async def test_a_condition_is_judged_in_the_active_namespace_alone(rig, brain):
    await register(rig, "b")
    brain.seed("b", "/k", "elsewhere")

    stored(await send(rig, CALL, headers={"If-None-Match": "*"}))

    assert failed(await send(rig, CALL, headers={"If-None-Match": "*"}))["code"] == "PRECONDITION_FAILED"


async def test_calls_that_queue_together_share_the_question(rig, brain):
    held = brain.inject(Fault.hold(), on=asks)
    calls = [asyncio.create_task(send(rig, remember(f"/{n}", namespace=None))) for n in range(20)]
    await eventually(lambda: callers(rig) == len(calls))
    held.release()

    assert len({stored(await call) for call in calls}) == len(calls)
    assert sum(map(asks, brain.requests)) < len(calls) / 2


# A call that waits belongs where it was made


async def test_a_call_that_waits_for_its_key_stays_in_its_namespace_after_a_switch(idle_rig, brain):
    rig = await idle_rig.start(deadline=1)
    brain.default_namespace = "private"
    held = brain.inject(Fault.hold())
    await abandon(rig, "/k", "earlier")
    failed(await send(rig, CALL))
    brain.default_namespace = "shared"
    held.release()

    await rig.drained()

    assert everywhere(brain) == {"h3": ["earlier"], "private": ["a memory"]}


@both
@pytest.mark.parametrize("switch", [switch, switch_by_rest])
async def test_a_queued_call_stays_in_its_namespace_after_a_switch_that_the_proxy_saw(rig, brain, switch):
    await register(rig, "private", "shared")
    await switch(rig, "private")
    await rig.outbox.write(lambda edits: edits.set_paused(True))
    failed(await send(rig, CALL))
    await switch(rig, "no such namespace")
    await switch(rig, "shared")
    await rig.outbox.write(lambda edits: edits.set_paused(False))

    await rig.drained()

    assert everywhere(brain) == {"private": ["a memory"]}


@pytest.mark.parametrize("before", ["private", "a switch by REST", "not known"])
async def test_a_queued_call_parks_if_a_switch_may_have_come_after_it_and_a_retry_places_it(
    rig, brain, before
):
    await register(rig, "private", "shared")
    if before != "not known":
        await switch(rig, "private" if before == "private" else "shared")
    if before == "a switch by REST":
        await switch_by_rest(rig, "private")
    await queue(rig, brain)
    brain.default_namespace = "shared"
    await brain.start()

    [entry] = await (await rig.start()).drained()

    assert (entry.state, entry.cause_code, sends(brain)) == (State.PARKED, Code.NOWHERE, [])
    with pytest.raises(actions.Declined, match="give its id"):
        await retry(rig, entry.id, is_named=False)
    await switch(rig, "private")
    await retry(rig, entry.id)
    await in_state(rig, State.CONFIRMED)
    assert everywhere(brain) == {"private": ["a memory"]}


async def test_a_credential_that_is_told_nothing_parks_no_other_callers_write(idle_rig, brain):
    brain.api_keys = ["key-one"]
    rig = await idle_rig.start(deadline=0.5)
    stored(await send(rig, remember("/first", namespace=None), headers=KEY_ONE))
    await begin_outage(rig, brain)
    for headers in (KEY_TWO, KEY_ONE):
        failed(await send(rig, CALL, headers=headers))
    await brain.start()

    assert [entry.state for entry in await rig.drained()] == ["confirmed", "parked", "confirmed"]


@november
async def test_on_november_a_queued_post_stays_in_its_namespace_too(rig, brain):
    await rig.outbox.write(lambda edits: edits.keep_setting(IS_NOVEMBER, True))
    brain.default_namespace = "private"
    held = brain.inject(Fault.hold())
    await abandon(rig, "/k", "earlier")
    await abandon(rig, "/k", namespace=None)
    await rig.until(lambda entries: entries[-1].active_namespace)
    brain.default_namespace = "shared"
    await asyncio.sleep(2)  # on the virtual clock, so that DuckBrain's last answer is stale
    held.release()

    await rig.drained()

    assert everywhere(brain) == {"h3": ["earlier"], "private": ["a narration"]}


async def test_the_checks_learn_the_active_namespace_before_an_outage(idle_rig, brain):
    brain.seed("h3", "/old", "text")
    rig = await idle_rig.start(deadline=0.5, checking=Checking(interval=1))
    await asyncio.sleep(5)  # on the virtual clock, until a round has run
    await begin_outage(rig, brain)
    failed(await send(rig, CALL))
    await brain.start()

    assert (await rig.drained())[-1].state == "confirmed"
