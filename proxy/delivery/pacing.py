"""The limiter: whose request goes next, within DuckBrain's rate limit and the bound on POSTs in flight.

Every request takes a token from its credential's bucket, in the order of `Priority`. Without the proxy a
write costs one token, so whatever the proxy adds must come out of what callers leave:

- While callers are about, the last quarter of a bucket is their reserve. Background work gets only the
  tokens above it, and one a minute, so that it never stops altogether.
- A read-back that would dip into the reserve is put off for as long as its callers' deadlines allow, so
  that many writes share it. `readback.py` does the sharing.

Where callers are turned away all the same, `shortage` says which limit would do.
"""

import asyncio
import math
from collections import Counter, deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple, Self

from outbox.causes import Cause, Code
from outbox.entry import Entry
from proxy.delivery.budget import Budget
from proxy.delivery.holds import Held, monotonic
from proxy.duckbrain.replies import Reply

MAX_POSTS_IN_FLIGHT = 32
# POSTs that hang in one namespace must not stop the others. So one with only a few in flight may go past
# that bound, up to this one.
_FEW_POSTS = 4
_MOST_POSTS = 4 * MAX_POSTS_IN_FLIGHT
# A send that has waited this long comes back to have its cause recorded, and may step aside.
_PATIENCE = 30.0
_RESERVE = 0.25
# The reserve is kept for this long after the last caller. Background work also gets a token this often.
_RESERVE_LASTS = 60.0
# A caller's write that has waited this long for a token leaves no time to share its read-back. If such
# writes went first, each would need a read of its own, and a slight overload would fail every caller.
_LATE = 4.5
# With no caller for this long, no more are expected to share a read-back.
_LULL = 3.0
# A send that waits too long needs a new look, so reads that always went first could keep it out for ever.
_READS_IN_A_ROW = 5
_SHORTAGE_LASTS = 600.0
THROTTLED = Cause(Code.THROTTLED, "waiting for DuckBrain's rate limit")

Key = tuple[str, str]


def key_of(entry: Entry) -> Key:
    return (entry.namespace if entry.names_namespace else "", entry.key)


class Turn:
    """Leave to make one request. It must be released, whether or not the request was made."""

    def __init__(
        self, pacer: "Pacer", budget: Budget, *, is_post: bool, namespace: str | None = None
    ) -> None:
        self._pacer = pacer
        self._budget = budget
        self._is_post = is_post
        self._namespace = namespace
        self._released = False
        self.used = False
        budget.take()
        pacer.count_post(namespace, is_post)

    def observe(self, reply: Reply) -> None:
        self._budget.observe(reply, monotonic(), is_post=self._is_post)

    def release(self) -> None:
        if not self._released:
            self._released = True
            self._budget.give_back(used=self.used)
            self._pacer.count_post(self._namespace, -self._is_post)
            self._pacer.dispatch()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()


class Priority(IntEnum):
    # The reads of a delivery, which finish what is already sent.
    DELIVERY_READ = 0
    # A caller's request that passes through.
    PASSING = 1
    # A write. It counts as background unless a caller waits on its key.
    SEND = 2
    # The reads of a check, a census or a backfill.
    BACKGROUND = 3


class Shortage(NamedTuple):
    """Callers have been turned away for want of tokens."""

    callers: int
    # Requests a minute: DuckBrain's limit, and one that would have done.
    limit: int
    needed: int
    last_at: float


@dataclass(eq=False)
class _Ticket:
    turn: "asyncio.Future[Turn]"
    priority: Priority
    since: float
    # Only a send has one.
    key: Key | None


# The tickets of one credential, by priority, and each priority in the order of arrival.
_Queue = list[dict[_Ticket, None]]


class Pacer:
    def __init__(self) -> None:
        self.posts_in_flight = 0
        # How many callers wait on each key.
        self.wanted: Counter[Key] = Counter()
        # The entry and the deadline of each of them, in the order of arrival.
        self._deadlines: dict[Key, list[tuple[int, float]]] = {}
        # Of any credential, since August has one bucket for all.
        self._last_caller_at = -math.inf
        # The requests that callers have caused in each of the last 60 seconds, with no read-back shared.
        self._demand: deque[list[int]] = deque(maxlen=60)
        self._shortage: Shortage | None = None
        self._posts_by_namespace: Counter[str | None] = Counter()
        self._budgets: dict[bytes, Budget] = {}
        self._queues: dict[bytes, _Queue] = {}
        self._timer: asyncio.TimerHandle | None = None
        self._sending = True

    # Turns

    def send_now(self, credential_id: bytes, namespace: str | None = None) -> Turn | None:
        """A turn to POST, if one can be had without waiting or passing anyone."""
        budget = self.budget(credential_id)
        if not self._has_slot(namespace) or credential_id in self._queues or budget.wait(monotonic()):
            return None
        return Turn(self, budget, is_post=True, namespace=namespace)

    async def send_turn(self, credential_id: bytes, key: Key) -> Turn:
        """Raises `Held` after a long wait."""
        try:
            async with asyncio.timeout(_PATIENCE):
                return await self.turn(credential_id, Priority.SEND, key)
        except TimeoutError:
            busy = Cause(Code.WAITING, "waiting behind other writes; DuckBrain is slow to answer")
            is_throttled = self._background_wait(self.budget(credential_id), monotonic())
            raise Held(THROTTLED if is_throttled else busy, 0) from None

    async def passing_turn(self, credential_id: bytes, *, until: float) -> Turn:
        """If no token comes in time, the request goes all the same: it is for DuckBrain to refuse it."""
        budget, now = self.budget(credential_id), monotonic()
        if 0 < budget.wait(now) < until - now:
            with suppress(TimeoutError):
                async with asyncio.timeout_at(until):
                    return await self.turn(credential_id, Priority.PASSING)
        return Turn(self, budget, is_post=False)

    async def turn(self, credential_id: bytes, priority: Priority, key: Key | None = None) -> Turn:
        ticket = _Ticket(asyncio.get_running_loop().create_future(), priority, monotonic(), key)
        tickets = self._queues.setdefault(credential_id, [{} for _ in Priority])[priority]
        tickets[ticket] = None
        self.dispatch()
        try:
            return await ticket.turn
        except asyncio.CancelledError:
            tickets.pop(ticket, None)
            if not ticket.turn.cancelled():
                ticket.turn.result().release()
            raise

    def stop_sending(self) -> None:
        self._sending = False

    # Callers

    @contextmanager
    def awaited(self, entry: Entry, deadline: float) -> Iterator[None]:
        """Around a caller's wait for its write, which must already count in `wanted`."""
        key, waiter = key_of(entry), (entry.id, deadline)
        self.note_caller(requests=2)
        self._deadlines.setdefault(key, []).append(waiter)
        if entry.credential_id in self._queues:  # a send of its key may be waiting as background
            self.dispatch()
        try:
            yield
        finally:
            self._deadlines[key].remove(waiter)
            if not self._deadlines[key]:
                del self._deadlines[key]

    def is_awaited(self, entry: Entry) -> bool:
        return any(entry_id == entry.id for entry_id, _ in self._deadlines.get(key_of(entry), ()))

    def note_caller(self, *, requests: int) -> None:
        self._last_caller_at = now = monotonic()
        if not self._demand or self._demand[-1][0] != int(now):
            self._demand.append([int(now), 0])
        self._demand[-1][1] += requests

    def note_turned_away(self, credential_id: bytes) -> None:
        """A caller has been answered with 429."""
        if limit := self.budget(credential_id).limit:
            now, before = monotonic(), self.shortage
            demand = sum(requests for second, requests in self._demand if now - second < 60)
            # The checks take up to a quarter.
            needed = 50 * math.ceil(max(demand, limit) * 4 / 3 / 50)
            callers, most = (before.callers, before.needed) if before else (0, 0)
            self._shortage = Shortage(callers + 1, int(limit), max(needed, most), now)

    @property
    def shortage(self) -> Shortage | None:
        """It ends ten minutes after the last caller was turned away, or once the limit has been raised."""
        if found := self._shortage:
            is_raised = any((each.limit or 0) >= found.needed for each in self._budgets.values())
            if is_raised or monotonic() - found.last_at > _SHORTAGE_LASTS:
                self._shortage = None
        return self._shortage

    def read_back_by(self, entry: Entry, *, takes: float) -> float | None:
        """The last moment to start its read-back, if that `takes` so long. None if no caller waits for it."""
        key = key_of(entry)
        if key not in self.wanted:
            return None
        waiters = self._deadlines.get(key, [])
        entries = list(dict.fromkeys(entry_id for entry_id, _ in waiters))
        if entries[:1] != [entry.id]:  # any number of entries may stand before that caller's
            return -math.inf
        # Each later write of its key needs a send and a read-back of its own.
        return min(deadline - takes * (1 + 2 * entries.index(each)) for each, deadline in waiters)

    # Buckets

    def budget(self, credential_id: bytes) -> Budget:
        return self._budgets.setdefault(credential_id, Budget())

    def throttle(self, credential_id: bytes) -> float:
        """How long the rate limit keeps this credential's next request waiting, or else its backlog."""
        budget, now = self._budgets.get(credential_id), monotonic()
        if budget is None:
            return 0.0
        return budget.wait(now) or (
            self._background_wait(budget, now) if self._has_sends(credential_id) else 0
        )

    def has_throttled_sends(self, credential_id: bytes) -> bool:
        return self._has_sends(credential_id) and self.throttle(credential_id) > 0

    def is_scarce(self, credential_id: bytes) -> bool:
        budget = self.budget(credential_id)
        # One more than background work needs, so that a read-back does not snatch every spare token.
        return budget.wait(monotonic(), reserve=(budget.limit or 0) * _RESERVE + 1) > 0

    def is_worth_sharing(self, credential_id: bytes, *, since: float) -> bool:
        """Whether a read-back that callers have waited for `since` then should wait for more of them."""
        # Background work and read-backs take turns at the spare tokens.
        has_had_turn = self.budget(credential_id).spared_at > since
        return (
            self.is_scarce(credential_id) and not has_had_turn and monotonic() - self._last_caller_at < _LULL
        )

    def forget_idle(self) -> None:
        """Any caller can make up credentials, so their budgets must not pile up."""
        now = monotonic()
        for credential_id, budget in list(self._budgets.items()):
            in_use = budget.in_flight or credential_id in self._queues
            if not in_use and not budget.wait(now) and (not budget.limit or budget.tokens >= budget.limit):
                del self._budgets[credential_id]

    def _has_sends(self, credential_id: bytes) -> bool:
        return credential_id in self._queues and bool(self._queues[credential_id][Priority.SEND])

    def _background_wait(self, budget: Budget, now: float) -> float:
        for_spare = budget.wait(now, reserve=(budget.limit or 0) * _RESERVE)
        reserve_ends = min(self._last_caller_at, budget.spared_at) + _RESERVE_LASTS
        return max(min(for_spare, reserve_ends - now), budget.wait(now))

    # Slots

    def count_post(self, namespace: str | None, change: int) -> None:
        self.posts_in_flight += change
        self._posts_by_namespace[namespace] += change
        if not self._posts_by_namespace[namespace]:
            del self._posts_by_namespace[namespace]

    def _has_slot(self, namespace: str | None) -> bool:
        # A turn that was taken for no namespace in particular counts against each.
        has_few = self._posts_by_namespace[namespace] + self._posts_by_namespace[None] < _FEW_POSTS
        return self._sending and self.posts_in_flight < (_MOST_POSTS if has_few else MAX_POSTS_IN_FLIGHT)

    # Granting

    def dispatch(self) -> None:
        """Hand out every turn that can be had now, and come back when the next token is due."""
        if self._timer:
            self._timer.cancel()
        now = monotonic()
        waits = []
        for credential_id, queue in list(self._queues.items()):
            budget = self.budget(credential_id)
            while not budget.wait(now) and self._grant(credential_id, now):
                # To the back, so that credentials take turns at the slots.
                self._queues[credential_id] = self._queues.pop(credential_id)
            if not any(queue):
                del self._queues[credential_id]
            elif wait := budget.wait(now) or self._background_wait(budget, now):
                waits.append(wait)
        self._timer = asyncio.get_running_loop().call_later(min(waits), self.dispatch) if waits else None

    def _grant(self, credential_id: bytes, now: float) -> bool:
        queue, budget = self._queues[credential_id], self.budget(credential_id)
        ticket = next(self._in_order(credential_id, now), None)
        if ticket is None:
            return False
        del queue[ticket.priority][ticket]
        if not ticket.turn.cancelled():
            if ticket.key in self.wanted:
                self._last_caller_at = now
            elif ticket.priority >= Priority.SEND:
                budget.spared_at = now
            is_passing_a_send = ticket.priority is Priority.DELIVERY_READ and queue[Priority.SEND]
            budget.reads_in_a_row = budget.reads_in_a_row + 1 if is_passing_a_send else 0
            key = ticket.key
            ticket.turn.set_result(Turn(self, budget, is_post=bool(key), namespace=key and key[0]))
        return True

    def _in_order(self, credential_id: bytes, now: float) -> Iterator[_Ticket]:
        """The tickets that may have the next token, the best first."""
        reads, passing, sends, background = self._queues[credential_id]
        budget = self.budget(credential_id)

        def sendable(*, wanted: bool) -> Iterator[_Ticket]:
            for each in sends if self.wanted or not wanted else ():
                if each.key and (each.key in self.wanted) is wanted and self._has_slot(each.key[0]):
                    yield each

        if budget.reads_in_a_row >= _READS_IN_A_ROW and self.is_scarce(credential_id):
            yield from sendable(wanted=True)
            yield from sendable(wanted=False)
        yield from reads
        if now - budget.spared_at >= _RESERVE_LASTS and self.is_scarce(credential_id):
            yield from background
            yield from sendable(wanted=False)
        yield from passing
        if self.is_scarce(credential_id):
            yield from (each for each in sendable(wanted=True) if now - each.since < _LATE)
        yield from sendable(wanted=True)
        if not self._background_wait(budget, now):
            yield from background
            yield from sendable(wanted=False)
