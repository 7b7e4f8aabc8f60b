"""The way from a caller's write to its entry: recorded in order, or joined to an earlier one, and started."""

import asyncio
import json
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar
from weakref import WeakValueDictionary

from outbox.audit import Audit
from outbox.causes import Cause, Code
from outbox.edits import Edits
from outbox.entry import Entry, Headers, Operation, Request
from outbox.errors import OutboxError, unusable
from outbox.queries import Queries
from outbox.queues import Queues
from outbox.states import State
from outbox.store import Outbox
from outbox.waiters import Waiters
from proxy.delivery import steps
from proxy.delivery.active import Active, may_follow
from proxy.delivery.dispatch import Dispatcher, lane_of
from proxy.delivery.guard import Guard
from proxy.delivery.holds import Held, monotonic
from proxy.delivery.janitor import Janitor
from proxy.delivery.lines import IS_NOVEMBER
from proxy.delivery.link import Link
from proxy.delivery.metrics import Metrics
from proxy.delivery.originals import read_original, write_off_unwanted
from proxy.delivery.pacing import Key, Turn
from proxy.delivery.policy import Policy
from proxy.delivery.readback import Denied, Readers
from proxy.delivery.repeats import Admitted, Checked, Doubt, admit, enter, join_change
from proxy.delivery.submission import NotStarted, Parcel, Submission, Unprotected
from proxy.delivery.trip import tell_outcome
from proxy.duckbrain.body import Refusal

T = TypeVar("T")

BY_DESK = "desk"
_LEAST_TIME_TO_RECORD = 1.0
# A change that has not started is given up this long before its deadline, so that its caller learns of it.
_TIME_TO_GIVE_UP = 0.25
LARGEST_KEPT = 2**20


class Recorder:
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
        self.guard = Guard(outbox, link, is_on=policy.guard, now=now)
        self.active = Active(outbox, readers, link.pacer, deadline=policy.deadline, now=now)
        # Set when a recording outlasts its time. It may be committed all the same, with nobody to start it.
        self.needs_sweep = False
        # Writes to one key are recorded in the order of their arrival, though one may need a read first.
        self._doors: WeakValueDictionary[Key, asyncio.Lock] = WeakValueDictionary()
        # Held while a change learns its key from the outbox, so that no write reaches that door before it.
        self._placing = asyncio.Lock()
        self._chores: set[asyncio.Future[Any]] = set()

    async def record(self, submission: Submission, *, deadline: float) -> Admitted:
        """Record the write and start its delivery, even if the caller hangs up meanwhile.

        Raises `OutboxError` if it cannot be recorded, `KeyReused` for another write's idempotency key,
        or `Refusal`. A replace or a remove can also raise `NotStarted` and `Unprotected`.
        """
        recording = asyncio.create_task(self._record(submission, deadline))
        self.see_through(recording)
        return await asyncio.shield(recording)

    async def keep_refused(
        self,
        request: Request,
        credential: Headers,
        *,
        namespace: str,
        key: str,
        cause: str,
        if_absent: bool,
        operation: Operation = Operation.CREATE,
        target_id: str | None = None,
    ) -> Entry:
        """Keep the body of a write that will not be sent, since callers drop what fails."""
        at = self._now()
        draft = Entry(
            State.REJECTED, namespace, key, created_at=at, updated_at=at, cause=cause, operation=operation
        )
        credential_id = self._outbox.sealer.identify(credential)
        draft = draft._replace(credential_id=credential_id, if_absent=if_absent, target_id=target_id)
        self._janitor.note_growth(request.size)
        recording = self._outbox.write(partial(Edits.record, draft=draft, request=request), by=BY_DESK)
        self.see_through(recording)
        entry = await asyncio.shield(recording)
        tell_outcome(self._metrics, entry)
        return entry

    async def finish(self) -> None:
        await asyncio.gather(*self._chores, return_exceptions=True)
        await self.guard.close()

    def see_through(self, chore: "asyncio.Future[Any]") -> None:
        """Let `chore` outlive its caller. A stop waits for it."""

        def forget(_: object) -> None:
            self._chores.discard(chore)
            if not chore.cancelled():
                chore.exception()  # its caller, if that is still there, reports it

        self._chores.add(chore)
        chore.add_done_callback(forget)

    async def _record(self, submission: Submission, deadline: float) -> Admitted:
        try:
            is_create = submission.parcel.write.operation == Operation.CREATE
            admitted = await (self._record_create if is_create else self._record_change)(submission, deadline)
            return admitted._replace(call_id=submission.call_id)
        except TimeoutError:
            self.needs_sweep = True
            raise unusable(
                self._outbox.path, "it did not take the write in time; the disk is stalling"
            ) from None

    async def _record_create(self, submission: Submission, deadline: float) -> Admitted:
        start, write = monotonic(), submission.parcel.write
        async with time_to_record(deadline), self._placing:
            pass
        async with self._in_order((write.namespace, write.key), until=deadline), time_to_record(deadline):
            result = await self.guard.admit(submission, partial(self._admit, checked=None), deadline)
            while isinstance(result, Doubt):
                checked = await self._check(result.entry, submission, until=(start + deadline) / 2)
                result = await self.guard.admit(submission, partial(self._admit, checked=checked), deadline)
            return result

    @asynccontextmanager
    async def _in_order(self, key: Key | None, *, until: float) -> AsyncIterator[None]:
        """Wait for the key's earlier writes to be recorded. Past `until`, go on without them."""
        async with AsyncExitStack() as door:
            with suppress(TimeoutError):
                async with asyncio.timeout_at(until):
                    if key:
                        await door.enter_async_context(self._doors.setdefault(key, asyncio.Lock()))
            yield

    async def _admit(self, submission: Submission, checked: Checked | None) -> Admitted | Doubt:
        link, draft = self._link, submission.draft(self._outbox.sealer, at=self._now())
        asks_first = submission.parcel.write.follows_active or (
            may_follow(draft) and await self._outbox.read(partial(Queries.setting, name=IS_NOVEMBER))
        )
        turn = None if asks_first else link.send_now(draft.credential_id, draft.namespace)
        try:
            result = await self._commit(
                submission,
                partial(
                    admit,
                    draft=draft._replace(sent_date=link.date_at(monotonic())) if turn else draft,
                    request=submission.parcel.request,
                    may_send=bool(turn),
                    checked=checked,
                    is_down=bool(link.outage or link.paused),
                ),
            )
            if isinstance(result, Admitted) and self._start(result, submission.parcel, turn):
                turn = None
            if asks_first and isinstance(result, Admitted) and not (result.is_head or result.is_repeat):
                # Its turn may come long after its caller has gone.
                learning = self.active.learn(draft.credential_id, submission.credential)
                self.see_through(asyncio.create_task(asyncio.wait_for(learning, self._policy.deadline)))
            return result
        finally:
            if turn:
                turn.release()

    def _commit(self, submission: Submission, admission: Callable[[Edits], T]) -> "asyncio.Future[T]":
        """A driver in another process must see the entry and its waiter together."""

        def change(edits: Edits) -> T:
            with submission.check(edits):
                result = admission(edits)
            if submission.awaited_until and isinstance(result, Admitted):
                Waiters(edits).add(
                    result.entry, result.credit, at=self._now(), until=submission.awaited_until
                )
            return result

        return self._outbox.write(change, by=BY_DESK)

    async def _record_change(self, submission: Submission, deadline: float) -> Admitted:
        """Where the outbox knows its record's key, no later write to that key passes it during its read."""
        target_id = submission.parcel.write.target_id.lower()
        async with time_to_record(deadline), self._placing:
            place = await self._outbox.read(lambda queries: Queues(queries).of_record(target_id))
        async with self._in_order(place, until=last_start(deadline)):
            return await self._enter_change(submission, place[1] if place else None, deadline)

    async def _enter_change(self, submission: Submission, key: str | None, deadline: float) -> Admitted:
        """Its record is read first: for its key, and since a replace that fails halfway must be finished."""
        parcel, draft = submission.parcel, submission.draft(self._outbox.sealer, at=self._now())
        start_by, place = last_start(deadline), None

        async def commit(change: Callable[[Edits], Admitted | None]) -> Admitted | None:
            async with time_to_record(deadline):
                attempt = partial(self._commit, admission=change)
                admitted = await self.guard.admit(
                    replace(submission, parcel=parcel), attempt, deadline, place
                )
            if admitted and admitted.entry.is_open:
                self._allow_start(admitted.entry, until=start_by)
                self._start(admitted, parcel)
            return admitted

        if joined := await commit(partial(join_change, draft=draft, even_confirmed=False)):
            return joined
        try:
            namespace, original, remnant = await read_original(
                self._link, self._readers, submission, draft.credential_id, key=key, until=start_by
            )
        except (NotStarted, Unprotected) as error:
            if joined := await commit(partial(join_change, draft=draft, even_confirmed=True)):
                return joined
            if isinstance(error, Unprotected):
                error.answered = partial(self._note_passed, submission, error.missing_in)
            raise
        try:
            parcel = await self.guard.parse(partial(parcel.completed, original), submission.credential)
        except Refusal as refusal:
            refusal.key, refusal.namespace = original.key, namespace
            raise
        at = self._now()
        draft = draft._replace(
            namespace=namespace,
            body_namespace=None,
            key=original.key,
            target_id=original.id,
            created_at=at,
            updated_at=at,
        )
        kept, place = json.dumps(original.fields).encode(), namespace

        def record(edits: Edits) -> Admitted:
            if joined := join_change(edits, draft, even_confirmed=False):
                return joined
            entered = enter(edits, draft, parcel.request, original=kept)
            if remnant:
                Audit(edits).keep_remnant(entered.entry, remnant)
            return entered

        admitted = await commit(record)
        assert admitted
        return admitted

    async def _note_passed(self, submission: Submission, missing_in: Sequence[str], status: int) -> None:
        """What the answer to a change that had no entry means for the diagnosis, and for a restore."""
        request, write = submission.parcel
        # The answer stands, whether or not this is kept.
        with suppress(OutboxError, TimeoutError):
            async with asyncio.timeout(_LEAST_TIME_TO_RECORD):
                if status in (401, 403) and len(request.body) <= LARGEST_KEPT:
                    await self.keep_refused(
                        request,
                        submission.credential,
                        namespace=write.namespace,
                        key="",
                        cause=Cause(Code.CREDENTIAL_REFUSED, f"DuckBrain refused it: {status}"),
                        if_absent=False,
                        operation=Operation(write.operation),
                        target_id=write.target_id or None,
                    )
                elif status in (200, 404) and write.operation == Operation.REMOVE and missing_in:
                    unwanted = partial(write_off_unwanted, memory_id=write.target_id, missing_in=missing_in)
                    await self._outbox.write(partial(unwanted, at=self._now()), by=BY_DESK)

    def _allow_start(self, entry: Entry, *, until: float) -> None:
        delivery = self._dispatcher.get(entry.id, lane_of(entry))
        delivery.start_by = max(delivery.start_by, until)
        # It may be waiting for its key then, without a task.
        asyncio.get_running_loop().call_at(until + 0.001, self._dispatcher.start, entry.id, delivery.lane)

    def _start(self, admitted: Admitted, parcel: Parcel, turn: Turn | None = None) -> bool:
        """Gives whether the delivery has taken `turn`."""
        entry = admitted.entry
        if not entry.is_open:
            return False
        self._link.set_paused(admitted.paused)
        self._janitor.note_growth(entry.size)
        delivery = self._dispatcher.get(entry.id, lane_of(entry))
        # If the sweeper has got to it first, it is looked for like any other `unknown` entry.
        is_fresh = admitted.is_head and not admitted.is_repeat and delivery.entry is None
        takes_turn = is_fresh and entry.state is State.UNKNOWN
        if is_fresh:
            delivery.hand(parcel, turn if takes_turn else None)
        delivery.see(entry)
        self._dispatcher.start(entry.id, delivery.lane)
        return takes_turn

    async def _check(self, earlier: Entry, submission: Submission, *, until: float) -> Checked:
        reader = self._readers.get(earlier.namespace, earlier.credential_id, submission.credential)
        with suppress(Held, Denied, TimeoutError):
            async with asyncio.timeout_at(until):
                if submission.parcel.write.follows_active:
                    known = await self._readers.namespaces(earlier.credential_id, submission.credential)
                    if known and known.active != earlier.namespace:
                        return Checked(earlier, False, False)  # the same words now ask for another write
                look = await reader.look(
                    earlier.key,
                    since=steps.look_since(earlier),
                    after=steps.look_after(earlier, None),
                    about=earlier.memory_id,
                )
            is_served = look.with_id(earlier.memory_id) is not None
            alike = steps.newest_alike(look, earlier.memory_id)
            if alike and alike.id != earlier.memory_id:
                return Checked(earlier, None, is_served)  # an entry of its own can adopt that one
            return Checked(earlier, alike is not None, is_served)
        return Checked(earlier, None)


def last_start(deadline: float) -> float:
    """When a change that has not started is given up."""
    return deadline - min(_TIME_TO_GIVE_UP, (deadline - monotonic()) / 4)


def time_to_record(deadline: float) -> asyncio.Timeout:
    """Even past the deadline, which a batch shares, there is time for one sync."""
    return asyncio.timeout_at(max(deadline, monotonic() + _LEAST_TIME_TO_RECORD))
