"""A batch keeps its deadline, whatever is in it."""

import time

import pytest

from proxy.testing import Fault
from tests.behaviour.mcp.calls import output, remember, send, tool_call


def ping(call_id):
    return {"jsonrpc": "2.0", "id": call_id, "method": "ping"}


@pytest.fixture
async def hung(idle_rig, brain):
    brain.inject(Fault.hold(), on=lambda _: True, times=None)
    return await idle_rig.start(deadline=3)


async def test_while_duckbrain_hangs_its_writes_are_recorded_and_the_rest_is_told_apart(hung):
    forget = tool_call("forget", {"id": "00000000-0000-4000-8000-000000000000", "namespace": "h3"}, 4)
    began = time.monotonic()

    sent, write, unsent, removal = (await send(hung, [ping(1), remember(call_id=2), ping(3), forget])).json

    assert time.monotonic() - began < 10  # on the virtual clock; --upstream-timeout is 120 s
    assert "UPSTREAM_UNAVAILABLE" in sent["error"]["message"]
    assert output(write)["code"] == "WRITE_UNCONFIRMED"
    assert "NOT_SENT" in unsent["error"]["message"]
    assert output(removal)["success"] is False


async def test_no_write_is_recorded_for_a_namespace_that_was_not_switched_to(hung):
    batch = [remember("/a"), tool_call("switch_namespace", {"name": "b"}, 2), remember("/b", namespace=None)]

    answer = await send(hung, batch)

    assert "switch_namespace" in answer.json[2]["error"]["message"]
    assert [entry.key for entry in await hung.entries()] == ["/a"]


async def test_a_slow_disk_is_not_waited_for_once_for_each_write(hung, virtual_clock):
    hung.outbox.subscribe(lambda update: update.action == "record" and virtual_clock.leap(0.4))

    answer = await send(hung, [remember(f"/{number}", call_id=number) for number in range(50)])

    recorded = len(await hung.entries())
    assert recorded < 10
    assert ["error" in each for each in answer.json] == [False] * recorded + [True] * (50 - recorded)
