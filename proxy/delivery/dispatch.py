"""Which entries have a task at the moment.

An entry that a caller waits on always has one. The backlog gets a window of tasks in each *lane* (a
namespace and a credential) and waits beyond that as bare ids, so that its size costs little memory
and one lane's trouble does not hold up the others.
"""

import asyncio
import math
from collections import Counter, OrderedDict
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress
from dataclasses import dataclass, field

from outbox.entry import Entry, Receipt
from proxy.delivery.pacing import Turn
from proxy.delivery.submission import Parcel

Lane = tuple[str, bytes]

_ALL_WINDOWS = 2048
_WIDEST_WINDOW = 256
_NARROWEST_WINDOW = 4


@dataclass
class Delivery:
    """What an entry's task and its waiting callers share. Only the event loop touches it."""

    entry_id: int
    lane: Lane
    # The entry as last seen.
    entry: Entry | None = None
    # The task's own, once `hand` has passed it a new entry.
    # It has just been recorded at the head of its queue, so its task need not read it back.
    is_fresh: bool = False
    # Set for an entry that was recorded as sent, until its POST is made.
    turn: Turn | None = None
    # Kept between steps, and dropped for a long wait.
    parcel: Parcel | None = None
    # From before the entry is marked as sent until the reply is stored.
    sending: bool = False
    # The desk's.
    callers: int = 0
    # The courier's: all who are owed an outcome, which takes in callers that may have gone.
    followers: int = field(default=0, init=False)
    # The task's, for callers to read. `ended` is set when there is nothing more for them to wait for.
    ended: asyncio.Event = field(default_factory=asyncio.Event)
    # DuckBrain's answer to a write that it accepted, and to one that it refused while a caller waited.
    answer: Receipt | None = None
    refusal: Receipt | None = None
    # Its refusal of the latest send, for a caller that may have gone: the entry is then parked.
    unheard: Receipt | None = field(default=None, init=False)
    # Why the entry cannot be saved, while it cannot.
    trouble: str | None = None
    # The dispatcher's.
    task: asyncio.Task[None] | None = None
    # The entry or its queue may have changed since the task read them.
    again: bool = False
    # Until when, on the event loop's clock, a replace or a remove may be sent. A restart forgets it.
    start_by: float = -math.inf
    _rest: asyncio.Timeout | None = field(default=None, init=False)

    def hand(self, parcel: Parcel, turn: Turn | None) -> None:
        """Before its task starts."""
        self.is_fresh, self.parcel, self.turn = True, parcel, turn

    async def rest(self, wait: Awaitable[None]) -> None:
        """Wait, unless or until the entry is to be read again."""
        with suppress(TimeoutError):
            try:
                async with asyncio.timeout(0 if self.again else None) as self._rest:
                    await wait
            finally:
                self._rest = None

    def wake(self) -> None:
        self.again = True
        if self._rest and not self._rest.expired():
            self._rest.reschedule(0)

    def see(self, entry: Entry) -> None:
        if self.entry is None or entry.version >= self.entry.version:
            self.entry = entry
            (self.ended.clear if entry.is_open else self.ended.set)()


def lane_of(entry: Entry) -> Lane:
    return (entry.namespace, entry.credential_id)


class Dispatcher:
    def __init__(self, deliver: Callable[[Delivery], Coroutine[None, None, None]]) -> None:
        self.deliveries: dict[int, Delivery] = {}
        self._deliver = deliver
        self._running: Counter[Lane] = Counter()
        self._backlog: dict[Lane, OrderedDict[int, None]] = {}
        self.stopped = False

    def get(self, entry_id: int, lane: Lane) -> Delivery:
        if entry_id not in self.deliveries:
            self.deliveries[entry_id] = Delivery(entry_id, lane)
        return self.deliveries[entry_id]

    def start(self, entry_id: int, lane: Lane) -> None:
        """Give the entry a task now, whatever the window."""
        if self.stopped:
            return
        delivery = self.get(entry_id, lane)
        if delivery.task:
            delivery.wake()
        else:
            delivery.again = False
            self._backlog.get(lane, OrderedDict()).pop(entry_id, None)
            self._running[delivery.lane] += 1
            delivery.task = asyncio.create_task(self._deliver(delivery))
            delivery.task.add_done_callback(lambda _: self._finished(delivery))

    def enqueue(self, entry_id: int, lane: Lane) -> None:
        """Give the entry a task when its lane has room."""
        if entry_id in self.deliveries:
            self.start(entry_id, lane)
        else:
            self._backlog.setdefault(lane, OrderedDict())[entry_id] = None
            self._fill(lane)

    def refresh(self) -> None:
        """Have every delivery read its entry again."""
        for delivery in list(self.deliveries.values()):
            self.start(delivery.entry_id, delivery.lane)

    def step_aside(self, delivery: Delivery) -> bool:
        """Whether a held entry's task should end to make room. If so, the entry goes to the back."""
        lane = delivery.lane
        if delivery.callers or not (self._backlog.get(lane) or self._running[lane] > self._window()):
            return False
        self._backlog.setdefault(lane, OrderedDict())[delivery.entry_id] = None
        delivery.again = False
        return True

    def forget_if_idle(self, delivery: Delivery) -> None:
        if not (delivery.callers or delivery.followers) and delivery.task is None:
            self.deliveries.pop(delivery.entry_id, None)

    async def stop(self) -> None:
        self.stopped = True
        tasks = [delivery.task for delivery in self.deliveries.values() if delivery.task]
        for delivery in self.deliveries.values():
            delivery.ended.set()
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    def _window(self) -> int:
        return max(min(_ALL_WINDOWS // (len(self._running) or 1), _WIDEST_WINDOW), _NARROWEST_WINDOW)

    def _fill(self, lane: Lane) -> None:
        waiting = self._backlog.get(lane)
        while waiting and self._running[lane] < self._window():
            self.start(waiting.popitem(last=False)[0], lane)
        if not waiting:
            self._backlog.pop(lane, None)

    def _finished(self, delivery: Delivery) -> None:
        delivery.task = None
        self._running[delivery.lane] -= 1
        if not self._running[delivery.lane]:
            del self._running[delivery.lane]
        if delivery.again:
            self.start(delivery.entry_id, delivery.lane)
        self.forget_if_idle(delivery)
        self._fill(delivery.lane)
