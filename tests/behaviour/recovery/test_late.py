"""A write that lands after its key's next one is noticed, and the right value goes back on top."""

import asyncio

import pytest

from proxy.recovery.restore import Rewriter
from proxy.testing import Fault
from tests.behaviour.engine.helpers import both, contents
from tests.behaviour.health.helpers import findings
from tests.behaviour.recovery.helpers import back_up, behind, delete, keys, listing, write


async def hanging(rig, brain, content="A"):
    """Gives the id that its resend got, and the first send, which lands when it is released."""
    late = brain.inject(Fault.late_landing())
    [memory_id] = await write(rig, "/k", content=content)
    return memory_id, late


@both
@pytest.mark.parametrize("has_store", [False, True])
async def test_the_right_value_goes_back_on_top_of_a_late_post(rig, brain, recover, has_store):
    brain.reported_root = str(brain.root) if has_store else "elsewhere"
    _, late = await hanging(rig, brain)
    [right] = await write(rig, "/k", content="B")
    late.release()

    plan = await recover()
    assert (plan["exit"], [each["memory_id"] for each in plan["stale"]]) == (1, [right])
    assert await findings(rig) == ["problem records_stale"]

    assert [(await recover("--apply"))["exit"] for _ in range(2)] == [0, 0]
    assert (contents(brain), await findings(rig)) == (["A", "B", "A", "B"], [])


async def test_the_right_value_goes_back_on_top_of_a_late_put(rig, brain, recover, store):
    [old] = await write(rig, "/k", content="old")
    await rig.start(deadline=1, settle=5)
    late = brain.inject(Fault.late_landing(), on=lambda seen: seen.method == "PUT")
    await rig.request("PUT", f"/api/memories/{old}?namespace=h3", json={"content": "A"})
    await rig.start()
    assert (await rig.drained())[-1].state == "rejected"
    await write(rig, "/k", content="B")
    late.release()

    assert ((await recover("--apply"))["exit"], contents(brain)) == (0, ["B", "A", "B"])


async def test_the_repaired_key_comes_back_as_it_was_after_a_loss(rig, brain, recover, store):
    empty_it = back_up(brain)
    _, late = await hanging(rig, brain)
    await write(rig, "/k", content="B")
    late.release()
    await recover("--apply")
    before = await listing(rig)
    empty_it()

    assert ((await recover("--apply"))["exit"], await listing(rig)) == (0, before)


async def test_a_late_copy_of_a_deleted_record_is_reported_and_not_removed(rig, brain, recover):
    memory_id, late = await hanging(rig, brain)
    await write(rig, "/other")
    await delete(rig, memory_id)
    late.release()

    report = await recover("--apply")
    assert (report["exit"], keys(report, "stale"), len(brain.records("h3", "/k"))) == (1, ["/k"], 1)

    await delete(rig, brain.records("h3", "/k")[0]["id"])
    assert ((await recover())["exit"], await findings(rig)) == (0, [])


async def test_an_operator_can_keep_the_late_value(rig, brain, recover):
    _, late = await hanging(rig, brain)
    [right] = await write(rig, "/k", content="B")
    late.release()
    await recover()

    assert (await recover("--write-off", right))["exit"] == 0
    assert ((await recover("--apply"))["exit"], contents(brain)) == (0, ["A", "B", "A"])


@pytest.mark.parametrize(
    ("before", "after", "directly"),
    [("", "", ""), ("", "BA", ""), ("B", "", ""), ("", "B", "C")],
    ids=["no next write", "asked for again", "only an earlier write", "a later direct write"],
)
async def test_a_late_post_that_leaves_the_right_value_is_no_problem(
    rig, brain, recover, before, after, directly
):
    for content in before:
        await write(rig, "/k", content=content)
    _, late = await hanging(rig, brain)
    for content in after:
        await write(rig, "/k", content=content)
    late.release()
    for content in directly:
        await write(behind(rig, brain), "/k", content=content)
    served = contents(brain)

    assert ((await recover("--apply"))["exit"], contents(brain)) == (0, served)


async def test_a_direct_write_of_an_earlier_value_is_no_late_landing(rig, brain, recover):
    for content in "AB":
        await write(rig, "/k", content=content)
    await write(behind(rig, brain), "/k", content="A")

    assert ((await recover("--apply"))["exit"], contents(brain)) == (0, ["A", "B", "A"])


async def test_a_direct_write_after_the_plan_is_not_buried(rig, brain, recover, monkeypatch):
    _, late = await hanging(rig, brain)
    await write(rig, "/k", content="B")
    late.release()
    rewrite = Rewriter.rewrite

    async def overtaken(*arguments):
        await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(direct, loop))
        return await rewrite(*arguments)

    loop, direct = asyncio.get_running_loop(), write(behind(rig, brain), "/k", content="C")
    monkeypatch.setattr(Rewriter, "rewrite", overtaken)
    await recover("--apply")

    assert contents(brain) == ["A", "B", "A", "C"]


@pytest.mark.parametrize("is_before", [True, False])
async def test_a_late_copy_undoes_a_direct_deletion_only_if_it_came_after_it(
    rig, brain, recover, store, is_before
):
    memory_id, late = await hanging(rig, brain)
    await write(rig, "/other")
    if not is_before:
        late.release()
    await asyncio.sleep(1)  # on the virtual clock, so that their timestamps differ
    await delete(behind(rig, brain), memory_id)
    late.release()

    assert keys(await recover("--apply"), "stale") == ["/k"] * is_before


async def test_one_run_puts_a_direct_write_back_on_top(rig, brain, recover, store):
    _, late = await hanging(rig, brain)
    await write(behind(rig, brain), "/k", content="B")
    late.release()

    assert ((await recover("--apply"))["exit"], contents(brain)) == (0, ["A", "B", "A", "B"])
