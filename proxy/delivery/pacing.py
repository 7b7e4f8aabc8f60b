"""Decides whose request goes next, within the rate limit and the bound on POSTs in flight.

When the limit binds, reads go first, since they finish what is already sent. Then come the keys that
callers wait on. The backlog still gets one request in four, or steady traffic would starve it. A read
*aside* finishes nothing and has no caller: a census, or a backfill's first look. It is part of the backlog.
"""

import asyncio
from collections import Counter, OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Self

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
_BACKLOG_SHARE = 4
# A send that has waited this long comes back to have its cause recorded, and may step aside.
_PATIENCE = 30.0
# Four requests' time at DuckBrain's default rate.
_COURTESY = 2.4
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
        self._budget.observe(reply, monotonic())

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


_Tickets = OrderedDict["asyncio.Future[Turn]", Key | None]


@dataclass
class _Queue:
    """The requests of one credential that wait for a turn."""

    budget: Budget
    reads: _Tickets = field(default_factory=OrderedDict)
    sends: _Tickets = field(default_factory=OrderedDict)
    asides: _Tickets = field(default_factory=OrderedDict)
    since_backlog: int = 0


class Pacer:
    def __init__(self) -> None:
        self.posts_in_flight = 0
        # How many callers wait on each key.
        self.wanted: Counter[Key] = Counter()
        self._posts_by_namespace: Counter[str | None] = Counter()
        self._budgets: dict[bytes, Budget] = {}
        self._queues: dict[bytes, _Queue] = {}
        self._timer: asyncio.TimerHandle | None = None
        self._sending = True

    def send_now(self, credential_id: bytes, namespace: str | None = None) -> Turn | None:
        """A turn to POST, if one can be had without waiting or passing anyone."""
        budget = self._budget(credential_id)
        if not self._has_slot(namespace) or credential_id in self._queues or budget.wait(monotonic()):
            return None
        return Turn(self, budget, is_post=True, namespace=namespace)

    async def send_turn(self, credential_id: bytes, key: Key) -> Turn:
        """Raises `Held` after a long wait."""
        try:
            async with asyncio.timeout(_PATIENCE):
                return await self._wait(credential_id, key)
        except TimeoutError:
            busy = Cause(Code.WAITING, "waiting behind other writes; DuckBrain is slow to answer")
            raise Held(THROTTLED if self.throttle(credential_id) else busy, 0) from None

    async def read_turn(self, credential_id: bytes) -> Turn:
        return await self._wait(credential_id, None)

    async def aside_turn(self, credential_id: bytes) -> Turn:
        # August has one bucket for all credentials, so callers may be waiting for it in another queue.
        until = monotonic() + _COURTESY
        while self._has_throttled_callers(beside=credential_id) and monotonic() < until:  # noqa: ASYNC110
            await asyncio.sleep(0.1)
        return await self._wait(credential_id, None, aside=True)

    def _has_throttled_callers(self, *, beside: bytes) -> bool:
        return bool(self.wanted) and any(self.throttle(each) for each in self._queues if each != beside)

    def throttle(self, credential_id: bytes) -> float:
        """How long the rate limit keeps this credential's next request waiting."""
        budget = self._budgets.get(credential_id)
        return budget.wait(monotonic()) if budget else 0.0

    def has_throttled_sends(self, credential_id: bytes) -> bool:
        queue = self._queues.get(credential_id)
        return bool(queue and queue.sends and self.throttle(credential_id))

    def stop_sending(self) -> None:
        self._sending = False

    def forget_idle(self) -> None:
        """Any caller can make up credentials, so their budgets must not pile up."""
        now = monotonic()
        for credential_id, budget in list(self._budgets.items()):
            in_use = budget.in_flight or credential_id in self._queues
            if not in_use and not budget.wait(now) and (not budget.limit or budget.tokens >= budget.limit):
                del self._budgets[credential_id]

    def _budget(self, credential_id: bytes) -> Budget:
        return self._budgets.setdefault(credential_id, Budget())

    def count_post(self, namespace: str | None, change: int) -> None:
        self.posts_in_flight += change
        self._posts_by_namespace[namespace] += change
        if not self._posts_by_namespace[namespace]:
            del self._posts_by_namespace[namespace]

    def _has_slot(self, namespace: str | None) -> bool:
        # A turn that was taken for no namespace in particular counts against each.
        has_few = self._posts_by_namespace[namespace] + self._posts_by_namespace[None] < _FEW_POSTS
        return self._sending and self.posts_in_flight < (_MOST_POSTS if has_few else MAX_POSTS_IN_FLIGHT)

    async def _wait(self, credential_id: bytes, key: Key | None, *, aside: bool = False) -> Turn:
        queue = self._queues.setdefault(credential_id, _Queue(self._budget(credential_id)))
        tickets = queue.sends if key else queue.asides if aside else queue.reads
        ticket: asyncio.Future[Turn] = asyncio.get_running_loop().create_future()
        tickets[ticket] = key
        self.dispatch()
        try:
            return await ticket
        except asyncio.CancelledError:
            tickets.pop(ticket, None)
            if not ticket.cancelled():
                ticket.result().release()
            raise

    def dispatch(self) -> None:
        """Hand out every turn that can be had now, and come back when the next token is due."""
        if self._timer:
            self._timer.cancel()
        now = monotonic()
        waits = []
        for credential_id, queue in list(self._queues.items()):
            while not (wait := queue.budget.wait(now)) and self._grant(queue):
                # To the back, so that credentials take turns at the slots.
                self._queues[credential_id] = self._queues.pop(credential_id)
            if not (queue.reads or queue.sends or queue.asides):
                del self._queues[credential_id]
            elif wait:
                waits.append(wait)
        self._timer = asyncio.get_running_loop().call_later(min(waits), self.dispatch) if waits else None

    def _grant(self, queue: _Queue) -> bool:
        def sends(*, wanted: bool) -> Iterator[asyncio.Future[Turn]]:
            for ticket, key in queue.sends.items():
                if key and (key in self.wanted) is wanted and self._has_slot(key[0]):
                    yield ticket

        read, aside = next(iter(queue.reads), None), next(iter(queue.asides), None)
        backlog = aside or next(sends(wanted=False), None)
        if backlog and queue.since_backlog >= _BACKLOG_SHARE - 1:
            ticket: asyncio.Future[Turn] | None = backlog
        else:
            ticket = read or (next(sends(wanted=True), None) if self.wanted else None) or backlog
        if ticket is None:
            return False
        key = (queue.reads if ticket is read else queue.asides if ticket is aside else queue.sends).pop(
            ticket
        )
        if not ticket.cancelled():
            queue.since_backlog = 0 if ticket is backlog else queue.since_backlog + 1
            ticket.set_result(Turn(self, queue.budget, is_post=bool(key), namespace=key and key[0]))
        return True
