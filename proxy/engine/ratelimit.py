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
from typing import Self

from outbox.entry import Cause, Code, Entry
from proxy.duckbrain.replies import Reply
from proxy.engine.interface import THROTTLED, Shortage
from proxy.tasks import RetryLater, monotonic

MAX_POSTS_IN_FLIGHT = 32
# POSTs that hang in one namespace must not stop the others. So one with only a few in flight may go past
# that bound, up to this one.
_FEW_POSTS = 4
_MOST_POSTS = 4 * MAX_POSTS_IN_FLIGHT
# A send that has waited this long comes back to have its cause recorded, and may make room for another.
_PATIENCE = 30.0
_RESERVE = 0.25
# The reserve is kept for this long after the last caller. Background work also gets a token this often.
_RESERVE_LASTS = 60.0
# A caller's write that has waited this long for a token leaves no time to share its read-back. If such
# writes went first, each would need a read of its own, and a slight overload would fail every caller.
_LATE = 4.5
# With no caller for this long, no more are expected to share a read-back.
_LULL = 3.0
# A send that waits too long needs a new lookup, so reads that always went first could keep it out for ever.
_READS_IN_A_ROW = 5
_SHORTAGE_LASTS = 600.0

Key = tuple[str, str]


def key_of(entry: Entry) -> Key:
    return (entry.namespace if entry.names_namespace else "", entry.key)


@dataclass
class Bucket:
    """A copy of DuckBrain's token bucket for one credential, kept true by its headers."""

    # Requests a minute. None until DuckBrain has said, and then nothing but a 429 holds requests back.
    limit: float | None = None
    tokens: float = 0.0
    counted_at: float = 0.0
    paused_until: float = 0.0
    in_flight: int = 0
    # When background work last had a token.
    spared_at: float = -math.inf
    # How many reads have gone ahead of a waiting send.
    reads_in_a_row: int = 0

    def wait(self, now: float, *, reserve: float = 0) -> float:
        """How long until a request may go, and leave `reserve` tokens."""
        self._refill(now)
        # Just short of a whole token counts, or rounding would set a timer for no time at all.
        lacking = 1 + reserve - self.tokens
        for_token = lacking * 60 / self.limit if self.limit and lacking > 0.001 else 0
        return max(for_token, self.paused_until - now, 0)

    def take(self) -> None:
        self.tokens -= 1
        self.in_flight += 1

    def give_back(self, *, used: bool) -> None:
        self.in_flight -= 1
        # A request may pass through without a token, and DuckBrain's bucket knows no debt.
        self.tokens = max(self.tokens + (not used), -self.in_flight)

    def observe(self, reply: Reply, now: float, *, is_post: bool = False) -> None:
        """Learn from the reply to a request that is still counted as in flight."""
        self._refill(now)
        limit, remaining = reply.number("x-ratelimit-limit"), reply.number("x-ratelimit-remaining")
        if limit and remaining is not None:
            others = self.in_flight - 1
            # Requests in flight may not be in DuckBrain's count yet, and the header drops the fraction.
            least = remaining - others
            # A count that has proved too high starts again from the least. If it kept a fraction, a resend
            # could meet a 429 for ever, after its look had spent the last whole token.
            counted = self.tokens if self.tokens < remaining + 1 else least
            self.tokens = max(counted, least) if limit == self.limit else least
            self.limit = limit
        elif 200 <= reply.status < 300:
            # November exempts some routes, such as `/health`. A write shows that there is no limit at all.
            self.tokens += 1
            self.limit = None if is_post else self.limit
        if reply.status == 429:
            # DuckBrain rounds its wait up to a second, and the count of tokens is more exact than that.
            rounding = 1 if limit and remaining == 0 else 0
            self.paused_until = max(self.paused_until, now + (reply.retry_after or 1) - rounding)

    def _refill(self, now: float) -> None:
        if self.limit:
            self.tokens = min(self.tokens + (now - self.counted_at) * self.limit / 60, max(self.limit, 1))
        self.counted_at = now


class Permit:
    """Leave to make one request. It must be released, whether or not the request was made."""

    def __init__(
        self, limiter: "Limiter", bucket: Bucket, *, is_post: bool, namespace: str | None = None
    ) -> None:
        self._limiter = limiter
        self._bucket = bucket
        self._is_post = is_post
        self._namespace = namespace
        self._released = False
        self.used = False
        bucket.take()
        limiter.count_post(namespace, is_post)

    def observe(self, reply: Reply) -> None:
        self._bucket.observe(reply, monotonic(), is_post=self._is_post)

    def release(self) -> None:
        if not self._released:
            self._released = True
            self._bucket.give_back(used=self.used)
            self._limiter.count_post(self._namespace, -self._is_post)
            self._limiter.dispatch()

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


@dataclass(eq=False)
class _Ticket:
    permit: "asyncio.Future[Permit]"
    priority: Priority
    since: float
    # Only a send has one.
    key: Key | None


# The tickets of one credential, by priority, and each priority in the order of arrival.
_Queue = list[dict[_Ticket, None]]


class Limiter:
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
        self._buckets: dict[bytes, Bucket] = {}
        self._queues: dict[bytes, _Queue] = {}
        self._timer: asyncio.TimerHandle | None = None
        # False in a process that doesn't lead, and from the start of a stop.
        self.is_sending = True

    # Permits

    def send_now(self, credential_id: bytes, namespace: str | None = None) -> Permit | None:
        """A permit to POST, if one can be had without waiting or passing anyone."""
        bucket = self.bucket(credential_id)
        if not self._has_slot(namespace) or credential_id in self._queues or bucket.wait(monotonic()):
            return None
        return Permit(self, bucket, is_post=True, namespace=namespace)

    async def send_permit(self, credential_id: bytes, key: Key) -> Permit:
        """Raises `RetryLater` after a long wait."""
        try:
            async with asyncio.timeout(_PATIENCE):
                return await self.permit(credential_id, Priority.SEND, key)
        except TimeoutError:
            busy = Cause(Code.WAITING, "waiting behind other writes; DuckBrain is slow to answer")
            is_throttled = self._background_wait(self.bucket(credential_id), monotonic())
            raise RetryLater(THROTTLED if is_throttled else busy, 0) from None

    async def passing_permit(self, credential_id: bytes, *, until: float) -> Permit:
        """If no token comes in time, the request goes all the same: it is for DuckBrain to refuse it."""
        bucket, now = self.bucket(credential_id), monotonic()
        if 0 < bucket.wait(now) < until - now:
            with suppress(TimeoutError):
                async with asyncio.timeout_at(until):
                    return await self.permit(credential_id, Priority.PASSING)
        return Permit(self, bucket, is_post=False)

    async def permit(self, credential_id: bytes, priority: Priority, key: Key | None = None) -> Permit:
        ticket = _Ticket(asyncio.get_running_loop().create_future(), priority, monotonic(), key)
        tickets = self._queues.setdefault(credential_id, [{} for _ in Priority])[priority]
        tickets[ticket] = None
        self.dispatch()
        try:
            return await ticket.permit
        except asyncio.CancelledError:
            tickets.pop(ticket, None)
            if not ticket.permit.cancelled():
                ticket.permit.result().release()
            raise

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
        if limit := self.bucket(credential_id).limit:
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
            is_raised = any((each.limit or 0) >= found.needed for each in self._buckets.values())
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

    def bucket(self, credential_id: bytes) -> Bucket:
        return self._buckets.setdefault(credential_id, Bucket())

    def throttle(self, credential_id: bytes) -> float:
        """How long the rate limit keeps this credential's next request waiting, or else its backlog."""
        bucket, now = self._buckets.get(credential_id), monotonic()
        if bucket is None:
            return 0.0
        return bucket.wait(now) or (
            self._background_wait(bucket, now) if self._has_sends(credential_id) else 0
        )

    def has_throttled_sends(self, credential_id: bytes) -> bool:
        return self._has_sends(credential_id) and self.throttle(credential_id) > 0

    def is_scarce(self, credential_id: bytes) -> bool:
        bucket = self.bucket(credential_id)
        # One more than background work needs, so that a read-back does not snatch every spare token.
        return bucket.wait(monotonic(), reserve=(bucket.limit or 0) * _RESERVE + 1) > 0

    def is_worth_sharing(self, credential_id: bytes, *, since: float) -> bool:
        """Whether a read-back that callers have waited for `since` then should wait for more of them."""
        # Background work and read-backs take turns at the spare tokens.
        has_had_turn = self.bucket(credential_id).spared_at > since
        return (
            self.is_scarce(credential_id) and not has_had_turn and monotonic() - self._last_caller_at < _LULL
        )

    def forget_idle(self) -> None:
        """Any caller can make up credentials, so their buckets must not pile up."""
        now = monotonic()
        for credential_id, bucket in list(self._buckets.items()):
            in_use = bucket.in_flight or credential_id in self._queues
            if not in_use and not bucket.wait(now) and (not bucket.limit or bucket.tokens >= bucket.limit):
                del self._buckets[credential_id]

    def _has_sends(self, credential_id: bytes) -> bool:
        return credential_id in self._queues and bool(self._queues[credential_id][Priority.SEND])

    def _background_wait(self, bucket: Bucket, now: float) -> float:
        for_spare = bucket.wait(now, reserve=(bucket.limit or 0) * _RESERVE)
        reserve_ends = min(self._last_caller_at, bucket.spared_at) + _RESERVE_LASTS
        return max(min(for_spare, reserve_ends - now), bucket.wait(now))

    # Slots

    def count_post(self, namespace: str | None, change: int) -> None:
        self.posts_in_flight += change
        self._posts_by_namespace[namespace] += change
        if not self._posts_by_namespace[namespace]:
            del self._posts_by_namespace[namespace]

    def _has_slot(self, namespace: str | None) -> bool:
        # A permit that was taken for no namespace in particular counts against each.
        has_few = self._posts_by_namespace[namespace] + self._posts_by_namespace[None] < _FEW_POSTS
        return self.is_sending and self.posts_in_flight < (_MOST_POSTS if has_few else MAX_POSTS_IN_FLIGHT)

    # Granting

    def dispatch(self) -> None:
        """Hand out every permit that can be had now, and come back when the next token is due."""
        if self._timer:
            self._timer.cancel()
        now = monotonic()
        waits = []
        for credential_id, queue in list(self._queues.items()):
            bucket = self.bucket(credential_id)
            while not bucket.wait(now) and self._grant(credential_id, now):
                # To the back, so that credentials take turns at the slots.
                self._queues[credential_id] = self._queues.pop(credential_id)
            if not any(queue):
                del self._queues[credential_id]
            elif wait := bucket.wait(now) or self._background_wait(bucket, now):
                waits.append(wait)
        self._timer = asyncio.get_running_loop().call_later(min(waits), self.dispatch) if waits else None

    def _grant(self, credential_id: bytes, now: float) -> bool:
        queue, bucket = self._queues[credential_id], self.bucket(credential_id)
        ticket = next(self._in_order(credential_id, now), None)
        if ticket is None:
            return False
        del queue[ticket.priority][ticket]
        if not ticket.permit.cancelled():
            if ticket.key in self.wanted:
                self._last_caller_at = now
            elif ticket.priority >= Priority.SEND:
                bucket.spared_at = now
            is_passing_a_send = ticket.priority is Priority.DELIVERY_READ and queue[Priority.SEND]
            bucket.reads_in_a_row = bucket.reads_in_a_row + 1 if is_passing_a_send else 0
            key = ticket.key
            ticket.permit.set_result(Permit(self, bucket, is_post=bool(key), namespace=key and key[0]))
        return True

    def _in_order(self, credential_id: bytes, now: float) -> Iterator[_Ticket]:
        """The tickets that may have the next token, the best first."""
        reads, passing, sends, background = self._queues[credential_id]
        bucket = self.bucket(credential_id)

        def sendable(*, wanted: bool) -> Iterator[_Ticket]:
            for each in sends if self.wanted or not wanted else ():
                if each.key and (each.key in self.wanted) is wanted and self._has_slot(each.key[0]):
                    yield each

        if bucket.reads_in_a_row >= _READS_IN_A_ROW and self.is_scarce(credential_id):
            yield from sendable(wanted=True)
            yield from sendable(wanted=False)
        yield from reads
        if now - bucket.spared_at >= _RESERVE_LASTS and self.is_scarce(credential_id):
            yield from background
            yield from sendable(wanted=False)
        yield from passing
        if self.is_scarce(credential_id):
            yield from (each for each in sendable(wanted=True) if now - each.since < _LATE)
        yield from sendable(wanted=True)
        if not self._background_wait(bucket, now):
            yield from background
            yield from sendable(wanted=False)
