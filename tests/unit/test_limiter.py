"""Whose request goes next, on a clock that the test moves."""

import asyncio

import pytest

from proxy.duckbrain.replies import Reply
from proxy.engine import ratelimit
from proxy.engine.ratelimit import MAX_POSTS_IN_FLIGHT, Bucket, Limiter, Priority


def limited(remaining, *, status=200, limit=60):
    return Reply(status, (("X-RateLimit-Limit", str(limit)), ("X-RateLimit-Remaining", str(remaining))), b"")


class Bench:
    """A limiter whose bucket, of 60 a minute, is empty. Callers wait on the keys `w` and `l`."""

    def __init__(self):
        self.now, self.order, self.tasks = 0.0, [], []

    async def start(self):
        self.limiter = Limiter()
        self.limiter.wanted.update([("h3", "w"), ("h3", "l")])
        with await self.limiter.permit(b"", Priority.BACKGROUND) as turn:
            turn.used = True
            turn.observe(limited(0))
        self.limiter.note_caller(requests=1)

    async def ask(self, kinds):
        """For each letter: a delivery's read, a passing request, a check, or else a send to that key."""

        async def one(kind):
            priority = {"r": Priority.DELIVERY_READ, "p": Priority.PASSING, "c": Priority.BACKGROUND}.get(
                kind
            )
            asking = (Priority.SEND, ("h3", kind)) if priority is None else (priority,)
            with await self.limiter.permit(b"", *asking) as turn:
                turn.used = True
                self.order.append(kind)

        self.tasks += [asyncio.create_task(one(kind)) for kind in kinds]
        await asyncio.sleep(0)

    async def run(self, seconds):
        """Who had each second's token. A dot is for nobody."""
        for _ in range(seconds):
            self.now += 1
            before = len(self.order)
            self.limiter.dispatch()
            await asyncio.sleep(0)
            self.order += "." * (len(self.order) == before)
        order, self.order = self.order, []
        return "".join(order)


@pytest.fixture
async def bench(monkeypatch):
    bench = Bench()
    monkeypatch.setattr(ratelimit, "monotonic", lambda: bench.now)
    await bench.start()
    yield bench
    for task in bench.tasks:
        task.cancel()


async def test_callers_go_first_and_background_work_leaves_them_a_quarter_of_the_bucket(bench):
    await bench.ask("bcwpr")

    assert await bench.run(20) == "rpw" + "." * 15 + "cb"


async def test_without_callers_background_work_has_every_token(bench):
    bench.now += 60
    with await bench.limiter.permit(b"", Priority.BACKGROUND) as turn:
        turn.used = True
        turn.observe(limited(0))
    await bench.ask("bbb")

    assert await bench.run(3) == "bbb"


async def test_callers_who_take_every_token_leave_the_backlog_one_a_minute(bench):
    await bench.ask("bb" + "w" * 120)

    assert await bench.run(120) == ("w" * 59 + "b") * 2


async def test_reads_that_take_every_token_still_let_a_send_go(bench):
    await bench.ask("b" + "r" * 20)

    assert await bench.run(6) == "rrrrrb"


async def test_a_write_that_is_late_already_does_not_make_the_next_ones_late(bench):
    await bench.ask("rrrrl")
    await bench.run(4)
    await bench.ask("ww")

    assert await bench.run(3) == "wwl"


@pytest.mark.parametrize("granted", [False, True])
async def test_a_waiter_that_is_cancelled_takes_no_turn_with_it(granted):
    limiter = Limiter()
    turns = [limiter.send_now(b"") for _ in range(MAX_POSTS_IN_FLIGHT)]
    assert limiter.send_now(b"") is None
    waiter = asyncio.create_task(limiter.send_permit(b"", ("h3", "/k")))
    await asyncio.wait([waiter], timeout=0)
    if granted:
        turns[0].release()
    waiter.cancel()
    await asyncio.wait([waiter])
    for turn in turns:
        turn.release()

    assert limiter.posts_in_flight == 0


async def test_credentials_take_turns_at_the_slots():
    limiter, order = Limiter(), []
    turns = [limiter.send_now(b"") for _ in range(MAX_POSTS_IN_FLIGHT)]

    async def send(credential):
        with await limiter.send_permit(credential.encode(), ("h3", "/k")):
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
    budget = Bucket()
    for _ in range(500):
        budget.take()

    assert budget.wait(0) == 0


def test_a_spent_budget_refills_at_duckbrains_rate():
    budget = Bucket()
    spend(budget, limited(0, limit=100))

    assert [budget.wait(now) for now in (0, 0.3, 0.6)] == pytest.approx([0.6, 0.3, 0])


def test_a_budget_follows_what_other_clients_of_the_bucket_have_spent():
    budget = Bucket()
    spend(budget, limited(50))
    spend(budget, limited(0))

    assert budget.wait(0) > 0


def test_a_budget_that_counted_too_high_waits_for_a_whole_token():
    budget = Bucket(limit=60, tokens=5)
    budget.take()
    budget.observe(limited(0), now=0)

    assert budget.wait(0) == 1


def test_a_budget_that_counted_too_high_leaves_the_tokens_to_the_requests_in_flight():
    budget = Bucket(limit=60, tokens=20)
    for _ in range(4):
        budget.take()
    budget.observe(limited(3), now=0)

    assert budget.wait(0) == 1


def test_a_route_that_is_exempt_from_the_limit_costs_nothing_and_does_not_lift_it():
    budget = Bucket(limit=60, tokens=1)
    spend(budget, Reply(200, (), b""))

    assert (budget.limit, budget.tokens) == (60, 1)


def test_requests_that_went_without_a_token_leave_no_debt():
    budget = Bucket(limit=60)
    for _ in range(100):
        spend(budget, Reply(502, (), b""))

    assert budget.wait(0) == 1


def test_a_429_without_retry_after_pauses_for_a_second():
    budget = Bucket()
    spend(budget, Reply(429, (), b""))

    assert budget.wait(0) == 1
