"""Carries out what `protocol.py` decides: it sends, reads and commits, and reports what happened.

There are two clocks. A caller is answered by its deadline, whatever has happened by then. The delivery
is a task of its own, and goes on until the entry is finished or parked.
"""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import ExitStack, asynccontextmanager, contextmanager, suppress
from random import Random

from outbox.causes import Cause, Code
from outbox.entry import Entry, Update
from outbox.errors import OutboxError, Stale
from outbox.sealing import Unsealable
from outbox.states import Move, State
from outbox.store import Outbox
from proxy.delivery import protocol, rewrites, steps
from proxy.delivery.desk import Desk
from proxy.delivery.dispatch import Delivery, Dispatcher, lane_of
from proxy.delivery.holds import Held, Signal, monotonic
from proxy.delivery.janitor import Janitor
from proxy.delivery.link import Link, cause_of
from proxy.delivery.logs import log
from proxy.delivery.pacing import THROTTLED, Turn, key_of
from proxy.delivery.policy import Policy
from proxy.delivery.protocol import Action, Barred, Blocked, Commit, Event, View, Wait
from proxy.delivery.readback import Denied, Reader, Readers
from proxy.delivery.recorder import BY_DESK
from proxy.delivery.repeats import RELEASE, REPLAY, Admitted
from proxy.delivery.search import Nowhere, Search
from proxy.delivery.submission import Outcome, Parcel, Submission, receipt_of
from proxy.delivery.trip import BY_TRIP, OUTBOX_RETRY, Trip, tell_outcome
from proxy.duckbrain.client import NoReply
from proxy.duckbrain.records import Record
from proxy.duckbrain.replies import Meaning, Reply
from proxy.duckbrain.write import DEFAULT_NAMESPACE

_SECRET_LOST = Cause(
    Code.SECRET_LOST,
    "its credential was sealed with another secret; restore DUCKBRAIN_PROXY_SECRET or the key file",
)
_SWITCHED = (
    "it names no namespace, and it is not known which one was active when it was made; "
    "switch DuckBrain to the one where it belongs before a retry"
)


class Courier:
    """Made by `proxy.delivery.driver.drive`. Only the holder of the outbox's driver lock may have one."""

    def __init__(
        self, outbox: Outbox, link: Link, policy: Policy, *, now: Callable[[], float], random: Random
    ) -> None:
        self.link = link
        self.readers = Readers(link, outbox)
        self.dispatcher = Dispatcher(self._deliver)
        self.metrics = link.metrics
        self.janitor = Janitor(outbox, now=now)
        self.desk = Desk(
            outbox, link, self.readers, self.dispatcher, policy, self.metrics, self.janitor, now=now
        )
        # Fires when a POST has ended or a caller has left, for a stop that waits for them.
        self.progressed = Signal()
        self._search = Search(outbox, self.readers)
        self._outbox = outbox
        self._policy = policy
        self._now = now
        self._random = random
        self._subscriptions = [outbox.subscribe(self._follow), outbox.subscribe(self._report)]

    def unsubscribe(self) -> None:
        """For an outbox that stays open after this courier's time."""
        while self._subscriptions:
            self._subscriptions.pop()()

    @asynccontextmanager
    async def submit(
        self, submission: Submission, *, within: float, left: "asyncio.Future[None] | None" = None
    ) -> AsyncIterator[Outcome]:
        """Record a write, and give its outcome once it has one or `within` seconds are over.

        Answer the caller inside the block: if that raises, the request counts as not answered. Raises as
        `Desk.record` does. Once `left` is done the caller may have gone: it still gets its outcome, but
        nothing is decided as if it were waiting.
        """
        deadline, is_told = monotonic() + within, False
        admitted = await self.desk.record(submission, deadline=deadline)
        try:
            with self._waiting(admitted, left) as delivery:
                outcome = await self.desk.outcome(delivery, deadline=deadline)
                if left and left.done() and outcome.entry.state is State.PARKED:
                    outcome = outcome._replace(answer=delivery.unheard)
                yield outcome
                if is_told := outcome.entry.state is State.CONFIRMED:
                    self.desk.settle(admitted)
        finally:
            if not is_told:
                self.desk.leave_credit(admitted)
            self.progressed.fire()

    @contextmanager
    def _waiting(self, admitted: Admitted, left: "asyncio.Future[None] | None") -> Iterator[Delivery]:
        def stop_counting(_: object) -> None:
            counted.close()
            self.progressed.fire()

        with ExitStack() as counted:
            delivery = counted.enter_context(self.desk.waiting(admitted))
            delivery.followers += 1
            if left:
                left.add_done_callback(stop_counting)
            try:
                yield delivery
            finally:
                if left:
                    left.remove_done_callback(stop_counting)
                delivery.followers -= 1
                self.dispatcher.forget_if_idle(delivery)

    # Subscribers

    def _follow(self, update: Update) -> None:
        """Tell waiting callers of a change, and have one that the delivery did not make acted on."""
        entry = update.entry
        if entry is None:
            self.link.set_paused(update.action == "pause")
            return
        if update.by == BY_DESK and entry.origin != REPLAY and update.action != RELEASE:
            return  # the desk starts its callers' entries itself, some with a turn to send
        if delivery := self.dispatcher.deliveries.get(entry.id):
            delivery.see(entry)
        if update.by != BY_TRIP:
            self.dispatcher.enqueue(entry.id, lane_of(entry))

    def _report(self, update: Update) -> None:
        if update.by == BY_TRIP and isinstance(update.action, Move) and (entry := update.entry):
            self.metrics.moved(update.action, entry)
            if not entry.is_open:
                tell_outcome(self.metrics, entry, seconds=round(entry.updated_at - entry.created_at, 3))

    # The loop

    async def _deliver(self, delivery: Delivery) -> None:
        """Take steps until the entry is no longer open or has to wait, then wake the next of its key."""
        trip = Trip(self._outbox, delivery, self.metrics, now=self._now)
        view: View | None = None
        event: Event | None = None
        while True:
            try:
                if event is None:
                    trip.recoveries = self.link.recoveries
                    event = await trip.due()
                    if event is None:  # finished and pruned
                        return await self._hand_over(trip)
                view = view._replace(entry=trip.entry) if view else View.of(trip.entry, self._policy)
                (view, action), event = protocol.decide(view, event), None
                if isinstance(action, protocol.Done):
                    return await self._hand_over(trip)
                event = await self._attempt(trip, action)
                has_rested = isinstance(action, Wait) and action.seconds and not action.in_full
                if has_rested and self.dispatcher.step_aside(delivery):
                    return None
            except Stale:
                view, delivery.again = None, True
            except OutboxError as error:
                view = None  # a wait that is evidence may not have been made
                trip.note_trouble(error)
                await asyncio.sleep(OUTBOX_RETRY)

    async def _hand_over(self, trip: Trip) -> None:
        for head in await trip.next_in_queue():
            self.dispatcher.start(head.id, lane_of(head))

    async def _attempt(self, trip: Trip, action: Action) -> Event | None:
        """What came of the action. None if it was a commit or a wait, after which the entry is due."""
        try:
            if isinstance(action, protocol.Send | protocol.Look) and await self._is_unsettled(trip):
                await self.desk.active.learn(trip.entry.credential_id, trip.credential())
                trip.delivery.again = True
                return None
            match action:
                case protocol.Send(within):
                    return await self._send(trip, within)
                case protocol.ReadBack():
                    return await self._read_back(trip)
                case protocol.Look():
                    await trip.anchor(self.link.date_at)
                    return await self._search.looked(trip)
                case Wait():
                    await trip.anchor(self.link.date_at)  # a restart during the wait would lose the chance
                    await self._wait(trip, action)
                case Commit():
                    await self._commit(trip, action)
            return None
        except Held as held:
            return Blocked(held.cause, held.seconds)
        except Denied as denied:
            return Barred(Cause(Code.READ_DENIED, f"it cannot be read back with its credential: {denied}"))
        except Nowhere as nowhere:
            return Barred(Cause(Code.NOWHERE, str(nowhere)))
        except rewrites.Obsolete as reason:
            return Barred(Cause(Code.OBSOLETE, str(reason)))
        except Unsealable:
            return Barred(_SECRET_LOST)
        except (OutboxError, Stale):
            raise
        except Exception as error:
            if isinstance(action, Commit) and action.moves == (Move.PARK,):
                raise
            # One entry that trips a defect must be seen, and must not stop the others.
            log.exception("delivery.failed", entry=trip.entry.id)
            kind = type(error).__name__
            return Barred(Cause(Code.DEFECT, f"the proxy failed on this entry ({kind}); see its log"))
        finally:
            if trip.delivery.sending and not isinstance(action, protocol.Send):  # its outcome is saved
                trip.delivery.sending = False
                self.progressed.fire()

    async def _send(self, trip: Trip, within: float | None) -> Event | None:
        entry = trip.entry
        turn, trip.delivery.turn = trip.delivery.turn, None
        if turn is None:
            if entry.active_namespace == "" and not (
                trip.delivery.callers or await trip.is_awaited_elsewhere()
            ):
                raise Nowhere(_SWITCHED)
            if (turn := await self._turn(entry, within)) is None:
                return None
        trip.delivery.sending = True
        try:
            with turn:
                if await self.desk.active.withdraw_presumption(entry):
                    trip.delivery.again, trip.delivery.sending = True, False
                    return None
                credential, parcel = trip.credential(), await trip.parcel()
                if target := trip.sealed_target():
                    parcel = parcel._replace(request=parcel.request._replace(target=target))
                parcel = parcel.as_create(entry.namespace) if entry.halfway else parcel
                if entry.state is State.PENDING:
                    await trip.mark_sent(self.link.date_at(monotonic()))
                if entry.active_namespace and not self.desk.active.may_go_as_it_came(entry):
                    parcel = parcel.in_namespace(entry.active_namespace)
                start_by = trip.delivery.start_by if entry.removes else None
                if start_by is not None and monotonic() > start_by:  # that commit has stalled
                    return protocol.Unanswered(Cause(Code.WAITING, "the disk was slow"), was_sent=False)
                trip.note_sending()
                reply = await self.link.post(
                    turn, key_of(entry), parcel.request, credential, parcel.dialect.method, start_by=start_by
                )
        except NoReply as error:
            return protocol.Unanswered(cause_of(error), error.sent)
        except BaseException:
            trip.delivery.sending = False
            self.progressed.fire()
            raise
        replied = self._replied(trip, parcel, reply)
        if replied.meaning is Meaning.REFUSED and await trip.is_awaited_elsewhere():
            return replied._replace(is_heard=True)
        return replied

    async def _turn(self, entry: Entry, within: float | None) -> Turn | None:
        with suppress(TimeoutError):
            async with asyncio.timeout(within):
                return await self.link.send_turn(entry.credential_id, key_of(entry))
        return None

    async def _is_unsettled(self, trip: Trip) -> bool:
        return trip.entry.state is State.PENDING and await self.desk.active.is_unsettled(trip.entry)

    def _replied(self, trip: Trip, parcel: Parcel, reply: Reply) -> protocol.Replied:
        entry, write = trip.entry, parcel.write
        meaning, answer, said, memory_id, named = parcel.dialect.rule_on(reply, write)
        cause = _cause_of_reply(meaning, said, hide=[*trip.secrets(), write.content])
        if meaning is not Meaning.UNWRITTEN:
            self.link.note_taking_writes(key_of(entry)[0])
        elif cause is not THROTTLED:
            self.link.note_busy(key_of(entry)[0], cause, said.retry_after)
        receipt = receipt_of(answer)
        trip.delivery.unheard = receipt if meaning is Meaning.REFUSED and not entry.halfway else None
        return protocol.Replied(
            meaning,
            said.status,
            cause,
            receipt,
            memory_id,
            key_of(entry)[0] or named or entry.active_namespace or DEFAULT_NAMESPACE,
            is_heard=trip.delivery.callers > 0,
            is_final=said.is_from_duckbrain,
            may_be_late=parcel.dialect.may_refuse_late(said),
        )

    def _reader(self, trip: Trip, namespace: str) -> Reader:
        return self.readers.get(namespace, trip.entry.credential_id, trip.credential())

    async def _read_back(self, trip: Trip) -> Event:
        reading, trip.reading = trip.reading, None
        if reading is None:
            reader = self._reader(trip, trip.entry.namespace)
            if trip.entry.cause:  # it has been held before; a write just posted may be the one to show a mend
                await reader.check_mended()
            reading = reader.read_back(trip.entry)
        return protocol.Served(await reading, (await trip.parcel()).write)

    async def _wait(self, trip: Trip, wait: Wait) -> None:
        if wait.seconds and not wait.in_full:
            trip.delivery.parcel = None
        if wait.cause:
            await trip.explain(wait.cause, wait.status)
        if wait.in_full:
            await asyncio.sleep(wait.seconds)
        elif wait.seconds:
            await trip.delivery.rest(self.link.rest(wait.seconds, recoveries=trip.recoveries))

    async def _commit(self, trip: Trip, commit: Commit) -> None:
        entry, reading = trip.entry, None
        namespace = commit.namespace or entry.namespace
        if isinstance(commit.answer, Record):
            parcel = await trip.parcel()
            answer = parcel.dialect.adopted(commit.answer, parcel.write, namespace)
            commit = commit._replace(answer=receipt_of(answer))
        if commit.moves == (Move.ACCEPT,) and not entry.removes:  # begun while the id is being saved
            reading = self._reader(trip, namespace).read_back(entry._replace(memory_id=commit.memory_id))
            # Its failure is of no interest if the move fails.
            reading.add_done_callback(lambda done: done.cancelled() or done.exception())
        due_at = self._now() + steps.backoff(entry.attempts, self._random) if commit.backs_off else None
        await trip.commit(commit, due_at=due_at)
        trip.reading = reading
        if self.link.looped:
            trip.delivery.ended.set()  # no wait can help


def _cause_of_reply(meaning: Meaning, reply: Reply, *, hide: list[str]) -> Cause:
    said = "" if meaning is Meaning.ACCEPTED else reply.summary(hide=hide)
    if meaning is Meaning.UNWRITTEN:
        return (
            THROTTLED if reply.status == 429 else Cause(Code.BUSY, f"DuckBrain is not taking writes: {said}")
        )
    if meaning is Meaning.REFUSED:
        code = Code.CREDENTIAL_REFUSED if reply.refuses_credential else Code.REFUSED
        return Cause(code, f"DuckBrain refused it: {said}")
    return Cause(Code.UNCLEAR_REPLY, f"DuckBrain's reply leaves open whether it stored the write: {said}")
