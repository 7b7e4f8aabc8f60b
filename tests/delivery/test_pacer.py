"""Whose request goes next, on a clock that the test moves."""

import asyncio

import pytest

from proxy.delivery import pacing
from proxy.delivery.budget import Budget
from proxy.delivery.pacing import MAX_POSTS_IN_FLIGHT, Pacer
from proxy.duckbrain.replies import Reply


def limited(remaining, *, status=200, limit=60):
    return Reply(status, (("X-RateLimit-Limit", str(limit)), ("X-RateLimit-Remaining", str(remaining))), b"")


@pytest.fixture
def order_of(monkeypatch):
    """Queues a request for each letter (read, wanted, backlog, aside) and hands out a token at a time."""
    now = 0.0
    monkeypatch.setattr(pacing, "monotonic", lambda: now)

    async def run(kinds):
        nonlocal now
        pacer, order = Pacer(), []
        pacer.wanted["h3", "w"] = 1
        with await pacer.read_turn(b"") as turn:
            turn.used = True
            turn.observe(limited(0))

        async def ask(kind):
            read = {"r": pacer.read_turn, "a": pacer.aside_turn}.get(kind)
            with await (read(b"") if read else pacer.send_turn(b"", ("h3", kind))) as turn:
                turn.used = True
                order.append(kind)

        asking = {asyncio.create_task(ask(kind)) for kind in kinds}
        await asyncio.wait(asking, timeout=0)
        while asking:
            now += 1
            pacer.dispatch()
            done, asking = await asyncio.wait(asking, return_when=asyncio.FIRST_COMPLETED)
            assert len(done) == 1
        return "".join(order)

    return run


async def test_reads_go_before_wanted_keys_and_those_before_the_backlog(order_of):
    assert await order_of("bwr") == "rwb"


async def test_the_backlog_gets_one_request_in_four(order_of):
    assert await order_of("bbb" + "w" * 6 + "r" * 4) == "rrrb" + "rwwb" + "wwwb" + "w"


async def test_reads_aside_yield_to_callers_and_share_the_backlogs_turn(order_of):
    assert await order_of("aab" + "w" * 4 + "r" * 3) == "rrra" + "wwwa" + "wb"


async def test_a_read_aside_waits_for_a_throttled_caller_with_another_credential(monkeypatch):
    now = 0.0
    monkeypatch.setattr(pacing, "monotonic", lambda: now)
    pacer = Pacer()
    with await pacer.read_turn(b"caller") as turn:
        turn.used = True
        turn.observe(limited(0))
    pacer.wanted["h3", "/k"] = 1
    caller = asyncio.create_task(pacer.send_turn(b"caller", ("h3", "/k")))
    aside = asyncio.create_task(pacer.aside_turn(b"watch"))
    await asyncio.wait([caller, aside], timeout=0)
    assert not aside.done()

    now += 1
    pacer.dispatch()
    for turn in await asyncio.gather(caller, aside):
        turn.release()


@pytest.mark.parametrize("granted", [False, True])
async def test_a_waiter_that_is_cancelled_takes_no_turn_with_it(granted):
    pacer = Pacer()
    turns = [pacer.send_now(b"") for _ in range(MAX_POSTS_IN_FLIGHT)]
    assert pacer.send_now(b"") is None
    waiter = asyncio.create_task(pacer.send_turn(b"", ("h3", "/k")))
    await asyncio.wait([waiter], timeout=0)
    if granted:
        turns[0].release()
    waiter.cancel()
    await asyncio.wait([waiter])
    for turn in turns:
        turn.release()

    assert pacer.posts_in_flight == 0


async def test_credentials_take_turns_at_the_slots():
    pacer, order = Pacer(), []
    turns = [pacer.send_now(b"") for _ in range(MAX_POSTS_IN_FLIGHT)]

    async def send(credential):
        with await pacer.send_turn(credential.encode(), ("h3", "/k")):
            order.append(credential)

    sending = [asyncio.create_task(send(credential)) for credential in "aaabb"]
    await asyncio.wait(sending, timeout=0)
    turns[0].release()
    await asyncio.gather(*sending)

    assert "".join(order) == "ababa"


def spend(budget, reply, now=0):
    budget.take()
    budget.observe(reply, now)
    budget.give_back(used=True)


def test_a_budget_holds_nothing_back_until_duckbrain_names_a_limit():
    budget = Budget()
    for _ in range(500):
        budget.take()

    assert budget.wait(0) == 0


def test_a_spent_budget_refills_at_duckbrains_rate():
    budget = Budget()
    spend(budget, limited(0, limit=100))

    assert [budget.wait(now) for now in (0, 0.3, 0.6)] == pytest.approx([0.6, 0.3, 0])


def test_a_budget_follows_what_other_clients_of_the_bucket_have_spent():
    budget = Budget()
    spend(budget, limited(50))
    spend(budget, limited(0))

    assert budget.wait(0) > 0


def test_a_budget_that_counted_too_high_waits_for_a_whole_token():
    budget = Budget(limit=60, tokens=5)
    budget.take()
    budget.observe(limited(0), now=0)

    assert budget.wait(0) == 1


def test_a_budget_that_counted_too_high_leaves_the_tokens_to_the_requests_in_flight():
    budget = Budget(limit=60, tokens=20)
    for _ in range(4):
        budget.take()
    budget.observe(limited(3), now=0)

    assert budget.wait(0) == 1


def test_a_429_without_retry_after_pauses_for_a_second():
    budget = Budget()
    spend(budget, Reply(429, (), b""))

    assert budget.wait(0) == 1
