"""A caller that spools what fails and replays it in order, and one that really returns to an old value."""

import shutil
from collections import defaultdict

import pytest

from outbox.entry import Code
from proxy.engine.repeats import REPLAY_WAIT
from proxy.recovery.settings import Checking
from proxy.testing import Fault
from tests.behaviour.engine.helpers import KEY_TWO, begin_outage, both, contents, waiting_caller
from tests.behaviour.recovery.helpers import behind, delete

CLOSE = {"Connection": "close"}  # an idle connection would not outlast a leap of the clock


@pytest.fixture
async def down(idle_rig, brain):
    # No checks: a read of theirs that is in flight when the clock leaps would time out, and so be an outage.
    rig = await idle_rig.start(deadline=0.5, checking=Checking(interval=0))
    await begin_outage(rig, brain)
    return rig


async def ask(rig, values):
    return [await rig.post("/status", value, headers=CLOSE) for value in values]


async def at_rest(rig):
    """Until each key has nothing open, or waits for its caller."""

    def holds(entries):
        deferred = {entry.key for entry in entries if entry.cause_code is Code.DEFERRED}
        return all(entry.key in deferred for entry in entries if entry.is_open)

    return await rig.until(holds)


async def recover(rig, brain):
    await brain.start()
    await at_rest(rig)


async def after_the_wait(rig, virtual_clock):
    virtual_clock.leap(REPLAY_WAIT + 1)
    return await rig.drained()


@pytest.mark.parametrize(
    ("cycles", "keys"),
    [(1, 20), (2, 3), (3, 3), (11, 3), *(pytest.param(n, 20, marks=pytest.mark.slow) for n in (2, 3, 11))],
)
async def test_a_spooling_caller_stores_what_it_would_without_the_proxy(
    down, brain, virtual_clock, cycles, keys
):
    spool, stored = [], defaultdict(list)
    for cycle in range(cycles + 1):
        if cycle == cycles:
            await recover(down, brain)
        virtual_clock.leap(280 if cycle else 0)
        writes, spool = [*spool, *((f"/key/{key}", f"v{cycle}") for key in range(keys))], []
        for key, value in writes:
            if (await down.post(key, value, headers=CLOSE)).status >= 400:
                spool.append((key, value))
            else:
                stored[key].append(value)
                assert contents(brain, key) == stored[key]

    entries = await down.drained()

    assert (spool, len(brain.records("h3"))) == ([], keys * (cycles + 1))
    assert [entry.state for entry in entries] == ["confirmed"] * keys * (cycles + 1)


@both
async def test_a_value_that_comes_back_is_the_newest_at_each_success(down, brain):
    await ask(down, ["busy", "idle"] * 2)
    await recover(down, brain)

    for value in ["busy", "idle"] * 3:
        [answer] = await ask(down, [value])
        newest = brain.records("h3")[-1]
        assert (answer.json["id"], value) == (newest["id"], newest["embedding_text"])

    await down.drained()
    assert contents(brain) == ["busy", "idle"] * 3


async def test_a_spool_with_unchanged_values_adds_no_record(down, brain):
    await ask(down, "A" + "AA" + "AAB" + "AABB" + "AABBC")
    await recover(down, brain)

    await ask(down, "AABBCD")

    await down.drained()
    assert contents(brain) == list("ABCD")


async def test_a_replay_that_comes_while_the_first_value_is_on_its_way_adds_no_record(down, brain):
    await ask(down, "AABABC")
    post = brain.inject(Fault.hold())
    await brain.start()
    await post.reached.wait()
    await ask(down, "ABC")
    post.release()
    await at_rest(down)

    assert {answer.status for answer in await ask(down, "ABCD")} == {201}
    await down.drained()
    assert contents(brain) == list("ABCD")


@pytest.mark.parametrize("replayed", ["ABC", "ABCABC"])
async def test_a_second_outage_before_the_replay_adds_no_record(down, brain, replayed):
    await ask(down, "AAB")
    await recover(down, brain)
    await begin_outage(down, brain)
    await ask(down, replayed)
    await recover(down, brain)

    answers = await ask(down, "ABC")

    await down.drained()
    assert ({answer.status for answer in answers}, contents(brain)) == ({201}, list("ABC"))


@pytest.mark.parametrize(
    ("asked", "expected"), [("ABA", "BA"), ("ABABA", "BA"), ("ABCAB", "CAB"), ("ABCABCA", "BCA")]
)
async def test_a_replay_that_stops_in_the_outage_ends_at_the_last_value_asked_for(
    down, brain, virtual_clock, asked, expected
):
    await ask(down, asked)
    await recover(down, brain)
    await after_the_wait(down, virtual_clock)

    assert contents(brain) == list(expected)


@pytest.mark.parametrize("asked", ["ABC", "ABA"])
async def test_nothing_waits_behind_a_value_that_was_not_repeated(down, brain, asked):
    await ask(down, asked)
    await brain.start()

    await down.drained()

    assert contents(brain)[-1] == asked[-1]


async def test_a_replay_that_stops_afterwards_ends_at_the_last_value_despite_a_restart(
    down, brain, virtual_clock
):
    await ask(down, "ABCDABCD")
    await recover(down, brain)
    await ask(down, "AB")
    await down.start()
    assert contents(brain) == list("AB")

    await after_the_wait(down, virtual_clock)

    assert contents(brain) == list("ABCDB")


async def test_a_replay_may_take_several_cycles(down, brain, virtual_clock):
    await ask(down, "ABCABC")
    await recover(down, brain)
    for value in "ABC":
        virtual_clock.leap(300)
        await ask(down, value)
    await down.drained()

    assert contents(brain) == list("ABC")


async def test_a_value_that_is_posted_on_every_cycle_does_not_defer_the_rest_for_ever(
    down, brain, virtual_clock
):
    await ask(down, "AB" * 3)
    await recover(down, brain)
    for _ in range(2):
        await ask(down, "A")
        virtual_clock.leap(300)

    await down.drained()

    assert contents(brain) == list("ABA")


@pytest.mark.parametrize(
    ("options", "status", "expected"),
    [
        ({}, 201, "ABAX"),
        ({"headers": {"If-None-Match": "*"}}, 412, "ABA"),
        ({"domain": "no such domain"}, 400, "ABA"),
        ({"headers": KEY_TWO}, 201, "ABAX"),
    ],
    ids=["a new value", "a write that is not made", "a refused write", "another credential"],
)
async def test_the_keys_next_write_ends_the_wait(down, brain, options, status, expected):
    await ask(down, "ABAB")
    await recover(down, brain)
    await ask(down, "A")

    assert ((await down.post("/status", "X", **options)).status, contents(brain)) == (status, list(expected))


async def test_a_replayed_value_that_is_refused_leaves_the_one_before_it_on_top(down, brain, virtual_clock):
    await ask(down, "ABCABC")
    await recover(down, brain)
    await ask(down, "A")
    brain.inject(Fault.reply(400, {"error": "no", "code": "VALIDATION_ERROR"}))

    [answer] = await ask(down, "B")

    await after_the_wait(down, virtual_clock)
    assert (answer.status, contents(brain)) == (400, list("ACA"))


async def test_nothing_is_deferred_ahead_of_a_caller_that_waits(down, brain):
    await ask(down, "ABCABC")
    post = brain.inject(Fault.hold())
    await brain.start()
    await post.reached.wait()
    await down.outbox.check_writable()
    waiting = await waiting_caller(down, "/status", "X")
    post.release()

    assert ((await waiting).status, contents(brain)) == (201, list("ABCX"))


async def test_deleting_the_replayed_record_stops_its_rewrite(down, brain):
    await ask(down, "ABAB")
    await recover(down, brain)
    [answer] = await ask(down, "A")

    assert (await delete(down, answer.json["id"])).status == 204
    await down.drained()
    assert contents(brain) == ["B"]


@pytest.mark.parametrize("deleted", ["record", "namespace"])
async def test_a_rewrite_undoes_no_deletion_that_was_made_without_an_entry(
    down, brain, virtual_clock, deleted
):
    await ask(down, "ABAB")
    await recover(down, brain)
    [answer] = await ask(down, "A")
    if deleted == "record":
        await delete(behind(down, brain), answer.json["id"])
    else:
        shutil.rmtree(brain.root / "h3")

    entries = await after_the_wait(down, virtual_clock)

    assert (contents(brain), entries[-1].cause_code) == (["B"], Code.OBSOLETE)


@pytest.mark.parametrize(("meanwhile", "expected"), [("deleted", "BA"), ("overwritten", "AXBA")])
async def test_a_replayed_value_that_no_longer_stands_is_written(down, brain, meanwhile, expected):
    await ask(down, "ABAB")
    await recover(down, brain)
    brain.seed("h3", "/other", "keeps the namespace readable")
    if meanwhile == "deleted":
        await delete(behind(down, brain), brain.records("h3")[0]["id"])
    else:
        await behind(down, brain).post("/status", "X")

    [answer] = await ask(down, "A")

    assert contents(brain, "/status") == list(expected)
    assert answer.json["id"] == brain.records("h3", "/status")[-1]["id"]


async def test_a_fresh_idempotency_key_is_always_a_new_write(down, brain):
    await ask(down, "ABAB")
    await recover(down, brain)

    await down.post("/status", "A", headers={"Idempotency-Key": "fresh"})

    assert contents(brain) == list("ABA")
