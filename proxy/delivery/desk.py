"""The courier's dealings with callers once their writes are recorded: their wait, and their credits."""

import asyncio
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from functools import partial

from outbox.causes import Cause, Code
from outbox.edits import Edits
from outbox.entry import Entry
from outbox.errors import OutboxError
from outbox.narrations import BACKFILL
from outbox.queries import Queries
from outbox.states import State
from outbox.store import Outbox
from proxy.delivery.dispatch import Delivery, Dispatcher, lane_of
from proxy.delivery.holds import PAUSED
from proxy.delivery.janitor import Janitor
from proxy.delivery.link import Link
from proxy.delivery.metrics import Metrics
from proxy.delivery.pacing import THROTTLED, Key, key_of
from proxy.delivery.policy import Policy
from proxy.delivery.readback import Readers
from proxy.delivery.recorder import BY_DESK, Recorder
from proxy.delivery.repeats import CREDIT_LIFE, Admitted
from proxy.delivery.submission import Outcome
from proxy.delivery.trip import tell_outcome

_MOST_UNHEARD = 1000


class Desk(Recorder):
    def __init__(
        self,
        outbox: Outbox,
        link: Link,
        readers: Readers,
        dispatcher: Dispatcher,
        policy: Policy,
        metrics: Metrics,
        janitor: Janitor,
        *,
        now: Callable[[], float],
    ) -> None:
        super().__init__(outbox, link, readers, dispatcher, policy, metrics, janitor, now=now)
        # The credits of callers that are still waiting, which no repeat may spend, with their call ids.
        self._held_credits: dict[int, str | None] = {}
        self._unheard: dict[str, Admitted] = {}

    @contextmanager
    def waiting(self, admitted: Admitted) -> Iterator[Delivery]:
        """Count a caller as waiting on its entry."""
        entry = admitted.entry
        # A backfill is late already, so whoever waits on it does not move it ahead of the backlog.
        wanted = Counter[Key]() if entry.origin == BACKFILL else self._link.pacer.wanted
        delivery = self._dispatcher.get(entry.id, lane_of(entry))
        delivery.see(entry)
        if entry.is_open and delivery.task is None:
            self._dispatcher.start(entry.id, delivery.lane)
        delivery.callers += 1
        wanted[key_of(entry)] += 1
        self._held_credits[admitted.credit] = admitted.call_id
        try:
            yield delivery
        finally:
            self._held_credits.pop(admitted.credit, None)
            wanted[key_of(entry)] -= 1
            if not wanted[key_of(entry)]:
                del wanted[key_of(entry)]
            delivery.callers -= 1
            self._dispatcher.forget_if_idle(delivery)

    async def outcome(self, delivery: Delivery, *, deadline: float) -> Outcome:
        """Wait for the entry to end, but not past the deadline, nor at all in an outage that outlasts it."""
        link = self._link
        hopeless = link.down_for() > self._policy.deadline or link.looped or link.paused
        may_yet_start = delivery.entry and delivery.entry.removes and delivery.entry.state is State.PENDING
        if (may_yet_start or not hopeless) and not self._dispatcher.stopped:
            assert delivery.entry
            is_caller = delivery.entry.origin != BACKFILL
            with (
                suppress(TimeoutError),
                link.pacer.awaited(delivery.entry, deadline) if is_caller else nullcontext(),
            ):
                async with asyncio.timeout_at(deadline):
                    await delivery.ended.wait()
        entry = delivery.entry
        assert entry is not None
        if delivery.refusal and entry.state is not State.CONFIRMED:
            # The deadline can fall while a refusal is being saved, and `rejected` means that it was told.
            return Outcome(entry._replace(state=State.REJECTED), delivery.refusal)
        if entry.state is State.CONFIRMED:
            return Outcome(
                entry, delivery.answer or await self._outbox.read(partial(Queries.receipt, entry_id=entry.id))
            )
        if not entry.is_open:
            return Outcome(entry, throttled=bool(link.pacer.throttle(entry.credential_id)) and entry.removes)

        standstill = PAUSED if link.paused else link.outage
        throttle = 0.0 if standstill else link.pacer.throttle(entry.credential_id)
        if throttle and entry.origin != BACKFILL:
            link.pacer.note_turned_away(entry.credential_id)
        cause = delivery.trouble or standstill or (THROTTLED if throttle else entry.cause)
        entry = entry._replace(cause=cause or _plain_wait(entry, delivery))
        tell_outcome(self._metrics, entry, "unconfirmed", state=entry.state.value)
        outcome = Outcome(entry, throttled=bool(throttle), looped=link.looped)
        return outcome._replace(retry_after=throttle) if throttle else outcome

    def settle(self, admitted: Admitted) -> None:
        """The caller has had its success. Should this not reach the disk, a credit merely lasts its day."""
        if admitted.call_id:  # it may yet die with the answer, and its own caller try again
            self._unheard[admitted.call_id] = admitted._replace(call_id=None, receipt=None)
            if len(self._unheard) > _MOST_UNHEARD:
                del self._unheard[next(iter(self._unheard))]
            return
        spare, since = frozenset(self._held_credits if admitted.is_repeat else ()), self._now() - CREDIT_LIFE

        def change(edits: Edits) -> None:
            edits.drop_credit(admitted.credit)
            if admitted.is_repeat:
                edits.spend_credit(admitted.entry, since=since, spare=spare)

        self.write_lazily(change)

    def is_waiting(self, call_id: str) -> bool:
        """Whether this call's write is recorded, and its caller is waiting for the outcome."""
        return call_id in self._held_credits.values()

    def hear(self, call_id: str) -> None:
        """The success of this call has been passed on."""
        if admitted := self._unheard.pop(call_id, None):
            self.settle(admitted)

    def leave_credit(self, admitted: Admitted) -> None:
        """The caller has had no success."""
        self.write_lazily(partial(Edits.fold_credit, credit=admitted.credit))

    def write_lazily(self, change: Callable[[Edits], None]) -> None:
        with suppress(OutboxError):
            self.see_through(self._outbox.write(change, lazily=True, by=BY_DESK))


def _plain_wait(entry: Entry, delivery: Delivery) -> Cause:
    if entry.state is State.PENDING:
        what = "its turn" if delivery.task else "an earlier write to its key"
    else:
        what = "the read-back" if entry.state is State.POSTED else "DuckBrain's reply"
    return Cause(Code.WAITING, f"waiting for {what}")
