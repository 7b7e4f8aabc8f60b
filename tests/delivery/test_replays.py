"""A caller that spools what fails, and replays it in order."""

import shutil

import pytest

from outbox.causes import Code
from proxy.delivery.replays import QUIET
from tests.delivery.helpers import KEY_TWO, begin_outage, both, contents, eventually
from tests.recovery.helpers import behind, delete


class Scheduler:
    """Each cycle replays the spool, and then posts the live value."""

    def __init__(self, rig):
        self.rig, self.spool = rig, []

    async def cycle(self, *live):
        values, self.spool = [*self.spool, *live], []
        for value in values:
            if (await self.rig.post("/status", value)).status >= 400:
                self.spool.append(value)


@pytest.fixture
async def down(idle_rig, brain):
    rig = await idle_rig.start(deadline=0.5)
    await begin_outage(rig, brain)
    return rig


async def ask(rig, values):
    """A connection each, since an idle one would not outlast a leap of the clock."""
    return [await rig.post("/status", value, headers={"Connection": "close"}) for value in values]


async def recover(rig, brain):
    await brain.start()
    await rig.drained()


async def after_the_quiet(rig, virtual_clock):
    virtual_clock.leap(QUIET + 1)
    await rig.drained()


@both
@pytest.mark.parametrize("waits_for_the_drain", [True, False])
@pytest.mark.parametrize("live", ["ABCDEF", "AABBCC"])
async def test_a_replayed_spool_adds_no_record(down, brain, live, waits_for_the_drain):
    scheduler = Scheduler(down)
    for value in live:
        await scheduler.cycle(value)
    await (recover(down, brain) if waits_for_the_drain else brain.start())
    later = []
    while scheduler.spool:  # the proxy may notice only in mid-replay that DuckBrain is back
        later.append(f"later {len(later)}")
        await scheduler.cycle(later[-1])

    entries = await down.drained()

    assert contents(brain) == [*sorted(set(live)), *later]
    assert {entry.state for entry in entries} == {"confirmed"}


async def test_each_replayed_value_is_answered_with_its_own_record(down, brain):
    await ask(down, "ABCABC")
    await recover(down, brain)

    answers = await ask(down, "ABC")

    assert [answer.json["id"] for answer in answers] == [record["id"] for record in brain.records("h3")]


async def test_an_outage_that_ends_in_the_middle_of_a_replay_adds_no_record(down, brain):
    await ask(down, "ABCDABCDA")
    await ask(down, "B")
    await brain.start()
    await eventually(lambda: not down.proxy.driver.courier.link.outage)
    await ask(down, "CD")
    await down.drained()

    assert (len(contents(brain)), contents(brain)[-1]) == (4, "D")


@pytest.mark.parametrize("replayed", ["AB", "ABC", "ABCABC"])
async def test_a_replay_of_values_that_were_delivered_between_two_outages_adds_no_record(
    down, brain, replayed
):
    await ask(down, "AAB")
    await recover(down, brain)
    await begin_outage(down, brain)
    await ask(down, replayed)
    await recover(down, brain)

    answers = await ask(down, "ABC")

    await down.drained()
    assert ({answer.status for answer in answers}, contents(brain)) == ({201}, list("ABC"))


@pytest.mark.parametrize(
    ("asked", "expected"), [("ABA", "BA"), ("ABABA", "BA"), ("ABCAB", "ACB"), ("ABCABCA", "BCA")]
)
async def test_a_replay_that_stops_in_the_outage_ends_at_the_last_value_asked_for(
    down, brain, asked, expected
):
    await ask(down, asked)
    await recover(down, brain)

    assert contents(brain) == list(expected)


async def test_a_replay_that_stops_afterwards_ends_at_the_last_value_once_it_is_quiet(
    down, brain, virtual_clock
):
    await ask(down, "ABCABC")
    await recover(down, brain)
    await ask(down, "AB")
    await down.start()
    assert (contents(brain), (await down.entries())[-1].cause_code) == (list("ABC"), Code.DEFERRED)

    await after_the_quiet(down, virtual_clock)

    assert contents(brain) == list("ABCB")


async def test_a_replay_may_take_several_cycles(down, brain, virtual_clock):
    await ask(down, "ABCABC")
    await recover(down, brain)
    for value in "ABC":
        await ask(down, value)
        virtual_clock.leap(300)
    await after_the_quiet(down, virtual_clock)

    assert contents(brain) == list("ABC")


async def test_a_value_that_is_posted_on_every_cycle_does_not_put_its_rewrite_off(down, brain, virtual_clock):
    await ask(down, "AB" * 3)
    await recover(down, brain)
    for _ in range(2):
        await ask(down, "A")
        virtual_clock.leap(300)

    await down.drained()

    assert contents(brain) == list("ABA")


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, "ABX"),
        ({"headers": {"If-None-Match": "*"}}, "ABA"),
        ({"headers": KEY_TWO, "domain": "no such domain"}, "ABA"),
    ],
    ids=["a new value", "a write that is not made", "a stranger"],
)
async def test_the_keys_next_write_replaces_the_rewrite_or_sends_it_first(down, brain, options, expected):
    await ask(down, "ABAB")
    await recover(down, brain)
    await ask(down, "A")

    await down.post("/status", "X", **options)

    await down.drained()
    assert contents(brain) == list(expected)


async def test_deleting_the_replayed_record_withdraws_its_rewrite(down, brain):
    await ask(down, "ABAB")
    await recover(down, brain)
    [answer] = await ask(down, "A")

    assert (await delete(down, answer.json["id"])).status == 204
    await down.drained()
    assert contents(brain) == ["B"]


@pytest.mark.parametrize(
    ("meanwhile", "expected"), [("record deleted", "B"), ("namespace deleted", ""), ("written", "ABX")]
)
async def test_a_rewrite_undoes_nothing_that_was_done_without_an_entry(
    down, brain, virtual_clock, meanwhile, expected
):
    await ask(down, "ABAB")
    await recover(down, brain)
    [answer] = await ask(down, "A")
    virtual_clock.leap(2)
    if meanwhile == "record deleted":
        await delete(behind(down, brain), answer.json["id"])
    elif meanwhile == "namespace deleted":
        shutil.rmtree(brain.root / "h3")
    else:
        await behind(down, brain).post("/status", "X")

    await after_the_quiet(down, virtual_clock)

    assert (contents(brain), (await down.entries())[-1].cause_code) == (list(expected), Code.OBSOLETE)


async def test_a_replayed_value_is_not_answered_with_a_record_that_a_caller_has_deleted(down, brain):
    await ask(down, "ABAB")
    await recover(down, brain)
    await delete(down, brain.records("h3")[0]["id"])
    await begin_outage(down, brain)

    [answer] = await ask(down, "A")

    await recover(down, brain)
    assert (answer.status, contents(brain)) == (503, ["B", "A"])


async def test_a_replayed_value_whose_record_has_gone_is_written(down, brain):
    await ask(down, "ABAB")
    await recover(down, brain)
    await delete(behind(down, brain), brain.records("h3")[0]["id"])

    [answer] = await ask(down, "A")

    assert (contents(brain), answer.json["id"]) == (["B", "A"], brain.records("h3")[-1]["id"])


async def test_a_fresh_idempotency_key_is_always_a_new_write(down, brain):
    await ask(down, "ABAB")
    await recover(down, brain)

    await down.post("/status", "A", headers={"Idempotency-Key": "fresh"})

    assert contents(brain) == list("ABA")


async def test_long_after_the_replay_an_old_value_is_written_at_once(down, brain, virtual_clock):
    await ask(down, "ABAB")
    await recover(down, brain)
    await ask(down, "AB")
    await down.outbox.check_writable()
    virtual_clock.leap(3600)

    await ask(down, "A")

    assert contents(brain) == list("ABA")


async def test_two_programs_that_retry_by_turns_are_not_one_replay(down, brain):
    for value in "ABAB":
        await down.post("/status", value, headers={"User-Agent": value})
    await recover(down, brain)

    await down.post("/status", "A", headers={"User-Agent": "A"})

    assert contents(brain) == list("ABA")


async def test_a_value_that_is_retried_between_conditional_writes_is_written_once(down, brain):
    await ask(down, "ABAB")
    for _ in range(3):
        await ask(down, "A")
        await down.post("/status", "C", headers={"If-None-Match": "*"})
    await ask(down, "A")

    await recover(down, brain)

    assert contents(brain) == list("BA")
