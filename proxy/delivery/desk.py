"""The courier's dealings with callers: it records their writes, has them wait, and settles their credits."""

import asyncio
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

from outbox.edits import Edits
from outbox.entry import Entry, Headers, Request
from outbox.errors import OutboxError, unusable
from outbox.states import State
from outbox.store import Outbox
from proxy.delivery import steps
from proxy.delivery.dispatch import Delivery, Dispatcher, lane_of
from proxy.delivery.holds import PAUSED, Held, monotonic
from proxy.delivery.janitor import Janitor
from proxy.delivery.link import Link
from proxy.delivery.metrics import Metrics
from proxy.delivery.pacing import THROTTLED, Key, key_of
from proxy.delivery.policy import Policy
from proxy.delivery.readback import Denied, Readers
from proxy.delivery.repeats import CREDIT_LIFE, Admitted, Checked, Doubt, admit
from proxy.delivery.submission import Outcome, Submission
from proxy.delivery.trip import tell_outcome

# However short the deadline, one sync must fit.
_LEAST_TIME_TO_RECORD = 1.0


class Desk:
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
        self._outbox = outbox
        self._link = link
        self._readers = readers
        self._dispatcher = dispatcher
        self._policy = policy
        self._metrics = metrics
        self._janitor = janitor
        self._now = now
        # The credits of callers that are still waiting, which no repeat may spend.
        self._held_credits: set[int] = set()
        # Writes to one key are recorded in the order of their arrival, though one may need a read first.
        self._doors: WeakValueDictionary[Key, asyncio.Lock] = WeakValueDictionary()
        self._chores: set[asyncio.Future[Any]] = set()

    async def record(self, submission: Submission, *, deadline: float) -> Admitted:
        """Record the write and start its delivery, even if the caller hangs up meanwhile."""
        recording = asyncio.create_task(self._record(submission, deadline))
        self.see_through(recording)
        return await asyncio.shield(recording)

    async def keep_refused(
        self, request: Request, credential: Headers, *, namespace: str, key: str, cause: str, if_absent: bool
    ) -> Entry:
        """Keep the body of a write that will not be sent, since callers drop what fails."""
        at = self._now()
        draft = Entry(State.REJECTED, namespace, key, created_at=at, updated_at=at, cause=cause)
        draft = draft._replace(credential_id=self._outbox.sealer.identify(credential), if_absent=if_absent)
        self._janitor.note_growth(request.size)
        recording = self._outbox.write(partial(Edits.record, draft=draft, request=request))
        self.see_through(recording)
        entry = await asyncio.shield(recording)
        tell_outcome(self._metrics, entry)
        return entry

    async def finish(self) -> None:
        await asyncio.gather(*self._chores, return_exceptions=True)

    def see_through(self, chore: "asyncio.Future[Any]") -> None:
        """Let `chore` outlive its caller. A stop waits for it."""

        def forget(_: object) -> None:
            self._chores.discard(chore)
            if not chore.cancelled():
                chore.exception()  # its caller, if that is still there, reports it

        self._chores.add(chore)
        chore.add_done_callback(forget)

    async def _record(self, submission: Submission, deadline: float) -> Admitted:
        start, write = monotonic(), submission.parcel.write
        door = self._doors.setdefault((write.namespace, write.key), asyncio.Lock())
        try:
            async with asyncio.timeout_at(max(deadline, start + _LEAST_TIME_TO_RECORD)), door:
                result = await self._admit(submission, None)
                while isinstance(result, Doubt):
                    checked = await self._check(result.entry, submission, until=(start + deadline) / 2)
                    result = await self._admit(submission, checked)
                return result
        except TimeoutError:
            raise unusable(
                self._outbox.path, "it did not take the write in time; the disk is stalling"
            ) from None

    async def _admit(self, submission: Submission, checked: Checked | None) -> Admitted | Doubt:
        draft = submission.draft(self._outbox.sealer, at=self._now())
        asks_first = submission.parcel.write.follows_active
        turn = None if asks_first else self._link.send_now(draft.credential_id, draft.namespace)
        try:
            result = await self._outbox.write(
                partial(
                    admit,
                    draft=draft,
                    request=submission.parcel.request,
                    may_send=bool(turn),
                    checked=checked,
                )
            )
            if isinstance(result, Admitted) and result.entry.is_open:
                self._link.set_paused(result.paused)
                self._janitor.note_growth(result.entry.size)
                delivery = self._dispatcher.get(result.entry.id, lane_of(result.entry))
                # If the sweeper has got to it first, it is looked for like any other `unknown` entry.
                if result.is_head and not result.is_repeat and delivery.entry is None:
                    delivery.parcel, delivery.is_fresh = submission.parcel, True
                    if result.entry.state is State.UNKNOWN:
                        delivery.turn, turn = turn, None
                delivery.see(result.entry)
                self._dispatcher.start(delivery.entry_id, delivery.lane)
            return result
        finally:
            if turn:
                turn.release()

    async def _check(self, earlier: Entry, submission: Submission, *, until: float) -> Checked:
        reader = self._readers.get(earlier.namespace, earlier.credential_id, submission.credential)
        with suppress(Held, Denied, TimeoutError):
            async with asyncio.timeout_at(until):
                if submission.parcel.write.follows_active:
                    known = await self._readers.namespaces(earlier.credential_id, submission.credential)
                    if known and known.active != earlier.namespace:
                        return Checked(earlier, False)  # the same words now ask for another write
                look = await reader.look(earlier.key, since=steps.look_since(earlier))
            return Checked(earlier, steps.newest(look, earlier.memory_id) is not None)
        return Checked(earlier, None)

    @contextmanager
    def waiting(self, admitted: Admitted) -> Iterator[Delivery]:
        """Count a caller as waiting on its entry."""
        entry = admitted.entry
        # A backfill is late already, so whoever waits on it does not move it ahead of the backlog.
        wanted = Counter[Key]() if entry.origin == "backfill" else self._link.pacer.wanted
        delivery = self._dispatcher.get(entry.id, lane_of(entry))
        if entry.state is State.CONFIRMED:
            delivery.answer = admitted.receipt
        delivery.see(entry)
        if entry.is_open and delivery.task is None:
            self._dispatcher.start(entry.id, delivery.lane)
        delivery.callers += 1
        wanted[key_of(entry)] += 1
        self._held_credits.add(admitted.credit)
        try:
            yield delivery
        finally:
            self._held_credits.discard(admitted.credit)
            wanted[key_of(entry)] -= 1
            if not wanted[key_of(entry)]:
                del wanted[key_of(entry)]
            delivery.callers -= 1
            self._dispatcher.forget_if_idle(delivery)

    async def outcome(self, delivery: Delivery, *, deadline: float) -> Outcome:
        """Wait for the entry to end, but not past the deadline, nor at all in an outage that outlasts it."""
        link = self._link
        hopeless = link.down_for() > self._policy.deadline or link.looped or link.paused
        if not hopeless and not self._dispatcher.stopped:
            with suppress(TimeoutError):
                async with asyncio.timeout_at(deadline):
                    await delivery.ended.wait()
        entry = delivery.entry
        assert entry is not None
        if delivery.refusal and entry.state is not State.CONFIRMED:
            # The deadline can fall while a refusal is being saved, and `rejected` means that it was told.
            return Outcome(entry._replace(state=State.REJECTED), delivery.refusal)
        if not entry.is_open:
            return Outcome(entry, delivery.answer if entry.state is State.CONFIRMED else None)

        standstill = PAUSED if link.paused else link.outage
        throttle = 0.0 if standstill else link.pacer.throttle(entry.credential_id)
        cause = delivery.trouble or standstill or (THROTTLED if throttle else entry.cause)
        entry = entry._replace(cause=cause or _plain_wait(entry, delivery))
        tell_outcome(self._metrics, entry, "unconfirmed", state=entry.state.value)
        outcome = Outcome(entry, throttled=bool(throttle), looped=link.looped)
        return outcome._replace(retry_after=throttle) if throttle else outcome

    def settle(self, admitted: Admitted) -> None:
        """The caller has had its success. Should this not reach the disk, a credit merely lasts its day."""
        spare, since = frozenset(self._held_credits if admitted.is_repeat else ()), self._now() - CREDIT_LIFE

        def change(edits: Edits) -> None:
            edits.drop_credit(admitted.credit)
            if admitted.is_repeat:
                edits.spend_credit(admitted.entry, since=since, spare=spare)

        with suppress(OutboxError):
            self.see_through(self._outbox.write(change, lazily=True))


def _plain_wait(entry: Entry, delivery: Delivery) -> str:
    if entry.state is State.PENDING:
        return "waiting for its turn" if delivery.task else "waiting for an earlier write to its key"
    return "waiting for the read-back" if entry.state is State.POSTED else "waiting for DuckBrain's reply"
