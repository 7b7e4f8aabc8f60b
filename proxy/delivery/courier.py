"""The protocol: record, send, read back, answer.

There are two clocks. A caller is answered by its deadline, whatever has happened by then. The delivery
is a task of its own, and goes on until the entry is finished or parked.
"""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from functools import partial
from random import Random

import structlog

from outbox.causes import Cause, Code
from outbox.errors import OutboxError, Stale
from outbox.queries import Queries
from outbox.sealing import Unsealable
from outbox.states import Move, State
from outbox.store import Outbox
from proxy.delivery import rewrites, steps
from proxy.delivery.desk import Desk
from proxy.delivery.dispatch import Delivery, Dispatcher, lane_of
from proxy.delivery.holds import Held, Signal, monotonic
from proxy.delivery.janitor import Janitor
from proxy.delivery.link import Link, cause_of
from proxy.delivery.pacing import THROTTLED, Turn, key_of
from proxy.delivery.policy import Policy
from proxy.delivery.readback import Denied, Readers, Reading, secrets_in
from proxy.delivery.search import Nowhere, Search
from proxy.delivery.submission import KEY_TAKEN, OVERTAKEN, Outcome, Submission, receipt_of
from proxy.delivery.trip import OUTBOX_RETRY, Trip
from proxy.duckbrain.client import NoReply
from proxy.duckbrain.reads import Look
from proxy.duckbrain.records import Record
from proxy.duckbrain.replies import Meaning, Reply
from proxy.duckbrain.write import DEFAULT_NAMESPACE

log = structlog.get_logger()

_SECRET_LOST = "its credential was sealed with another secret; restore DUCKBRAIN_PROXY_SECRET or the key file"


class Courier:
    """Made by `proxy.delivery.driver.drive`. Only the holder of the outbox's driver lock may have one."""

    def __init__(
        self, outbox: Outbox, link: Link, policy: Policy, *, now: Callable[[], float], random: Random
    ) -> None:
        self.link = link
        self.readers = Readers(link)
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

    @asynccontextmanager
    async def submit(self, submission: Submission, *, within: float) -> AsyncIterator[Outcome]:
        """Record a write, and give its outcome once it has one or `within` seconds are over.

        Answer the caller inside the block: if that raises, the request counts as not answered. Raises
        `OutboxError` if the write cannot be recorded, and `KeyReused` for another write's idempotency key.
        """
        deadline = monotonic() + within
        admitted = await self.desk.record(submission, deadline=deadline)
        try:
            with self.desk.waiting(admitted) as delivery:
                outcome = await self.desk.outcome(delivery, deadline=deadline)
                yield outcome
                if outcome.entry.state is State.CONFIRMED:
                    self.desk.settle(admitted)
        finally:
            self.progressed.fire()

    async def _deliver(self, delivery: Delivery) -> None:
        """Take steps until the entry is no longer open or has to wait, then wake the next of its key."""
        trip = Trip(self._outbox, delivery, self.metrics, now=self._now)
        while True:
            try:
                while await trip.goes_on():
                    # Read first, since the trouble can end while its cause is being saved.
                    recoveries = self.link.recoveries
                    try:
                        await self._step(trip)
                    except Held as held:
                        delivery.parcel = None
                        await trip.explain(held.cause)
                        await self.link.rest(held.seconds, recoveries=recoveries)
                        if self.dispatcher.step_aside(delivery):
                            return
                for head in await trip.next_in_queue():
                    self.dispatcher.start(head.id, lane_of(head))
                return
            except Stale:
                delivery.again = True
            except OutboxError as error:
                trip.note_trouble(error)
                await asyncio.sleep(OUTBOX_RETRY)

    async def _step(self, trip: Trip) -> None:
        try:
            if turn := trip.delivery.turn:
                trip.delivery.turn = None
                return await self._send(trip, turn)
            if wait := steps.time_until_due(trip.entry, self._now()):
                raise Held(trip.entry.cause or "backing off", wait)
            match steps.next_step(trip.entry, trip.progress):
                case steps.Step.SEND:
                    active = await self._active_namespace(trip)
                    turn = await self.link.send_turn(trip.entry.credential_id, key_of(trip.entry))
                    await self._send(trip, turn, active)
                case steps.Step.READ_BACK:
                    await self._read_back(trip)
                case steps.Step.LOOK:
                    await self._look(trip)
        except Held:
            # Two misses with a failed read between them are no proof, and the record may be there by now.
            trip.progress = steps.Progress(answered=trip.progress.answered)
            raise
        except Denied as denied:
            await trip.move(
                Move.PARK, Cause(Code.READ_DENIED, f"it cannot be read back with its credential: {denied}")
            )
        except Nowhere as nowhere:
            await trip.move(Move.PARK, Cause(Code.NOWHERE, str(nowhere)))
        except rewrites.Obsolete as reason:
            await trip.move(Move.REJECT, Cause(Code.OBSOLETE, str(reason)), status=412)
        except Unsealable:
            await trip.move(Move.PARK, Cause(Code.SECRET_LOST, _SECRET_LOST))
        except (OutboxError, Stale):
            raise
        except Exception as error:
            # One entry that trips a defect must be seen, and must not stop the others.
            log.exception("delivery.failed", entry=trip.entry.id)
            await trip.move(
                Move.PARK,
                Cause(Code.DEFECT, f"the proxy failed on this entry ({type(error).__name__}); see its log"),
            )

    # Send

    async def _active_namespace(self, trip: Trip) -> str | None:
        """Asked before the send, since the reply may not say and it may be another one by then."""
        if trip.entry.names_namespace or not (await trip.parcel()).write.follows_active:
            return None
        known = await self.readers.namespaces(trip.entry.credential_id, trip.credential())
        return known.active if known else ""

    async def _send(self, trip: Trip, turn: Turn, active_namespace: str | None = None) -> None:
        trip.delivery.sending, reading = True, None
        try:
            with turn:
                credential, parcel = trip.credential(), await trip.parcel()
                if trip.entry.state is State.PENDING:
                    await trip.mark_sent(active_namespace)
                reply = await self.link.post(turn, key_of(trip.entry), parcel.request, credential)
        except NoReply as error:
            await (
                trip.explain(cause_of(error)) if error.sent else trip.move(Move.TURN_BACK, cause_of(error))
            )
        else:
            reading = await self._take_reply(trip, reply)
        finally:
            trip.delivery.sending = False
            self.progressed.fire()
        if reading:
            await self._take_reading(trip, reading)

    async def _take_reply(self, trip: Trip, reply: Reply) -> Reading | None:
        """Gives the read-back of a write that DuckBrain accepted, which is begun while the id is saved."""
        delivery, parcel = trip.delivery, await trip.parcel()
        write = parcel.write
        meaning, answer, reply, memory_id, named = parcel.dialect.rule_on(reply, write)
        if meaning is not Meaning.UNWRITTEN:
            self.link.note_taking_writes(write.namespace)
        if meaning is Meaning.ACCEPTED:
            namespace = write.namespace or named or trip.entry.active_namespace or DEFAULT_NAMESPACE
            reader = self.readers.get(namespace, trip.entry.credential_id, trip.credential())
            reading = reader.read_back(trip.entry._replace(memory_id=memory_id))
            # Its failure is of no interest if the move fails.
            reading.add_done_callback(lambda done: done.cancelled() or done.exception())
            receipt = receipt_of(answer)
            await trip.move(
                Move.ACCEPT, status=reply.status, memory_id=memory_id, namespace=namespace, receipt=receipt
            )
            return reading

        said = reply.summary(hide=[*secrets_in(trip.credential()), write.content])
        if meaning is Meaning.UNWRITTEN:
            cause = (
                THROTTLED
                if reply.status == 429
                else Cause(Code.BUSY, f"DuckBrain is not taking writes: {said}")
            )
            if reply.status != 429:
                self.link.note_busy(write.namespace, cause, reply.retry_after)
            await trip.move(Move.TURN_BACK, cause, status=reply.status)
            if reply.is_loop:
                delivery.ended.set()  # no wait can help
        elif meaning is Meaning.REFUSED:
            # `rejected` needs no operator, so it is only for a write whose caller learns of it.
            delivery.refusal = receipt_of(answer) if delivery.callers else None
            cause = Cause(
                Code.CREDENTIAL_REFUSED if reply.status in (401, 403) else Code.REFUSED,
                f"DuckBrain refused it: {said}",
            )
            if delivery.callers:
                await trip.move(Move.REJECT, cause, status=reply.status)
            else:
                await trip.move(Move.TURN_BACK, cause, status=reply.status, then_park=True)
        else:
            await trip.explain(
                f"DuckBrain's reply leaves open whether it stored the write: {said}", reply.status
            )
            trip.progress.answered = reply.is_from_duckbrain
        return None

    # Read back

    async def _read_back(self, trip: Trip) -> None:
        reader = self.readers.get(trip.entry.namespace, trip.entry.credential_id, trip.credential())
        if trip.entry.cause:  # it has been held before; a write just posted may be the one to show a mend
            await reader.check_mended()
        await self._take_reading(trip, reader.read_back(trip.entry))

    async def _take_reading(self, trip: Trip, reading: Reading) -> None:
        if record := await reading:
            await self._confirm(trip, record)
        else:
            trip.progress.unseen = True

    async def _confirm(self, trip: Trip, record: Record, namespace: str | None = None) -> None:
        same = record.has_content((await trip.parcel()).write.content)
        cause = None if same else "DuckBrain serves other content than was sent"
        await trip.move(Move.CONFIRM, cause, namespace=namespace, stored_at=record.time)

    # Look

    async def _look(self, trip: Trip) -> None:
        entry = trip.entry
        namespace, look, record = await self._search(trip)
        if record and entry.state is State.POSTED:
            await self._confirm(trip, record, namespace)
        elif record := record or await self._repeated_record(trip, look):
            parcel = await trip.parcel()
            receipt = receipt_of(parcel.dialect.adopted(record, parcel.write, namespace))
            await trip.move(
                Move.ADOPT, memory_id=record.id, namespace=namespace, stored_at=record.time, receipt=receipt
            )
        elif entry.state is not State.PENDING:
            await self._miss(trip)
        elif rewrites.is_conditional(entry):
            check = partial(rewrites.check, lost_id=entry.restores, rewrite_id=entry.id)
            await self._outbox.read(partial(check, live=look.records))
            trip.progress.cleared = True
        elif entry.if_absent and look.records:
            await trip.move(
                Move.REJECT, Cause(Code.KEY_TAKEN, f"{KEY_TAKEN} ({look.records[0].id})"), status=412
            )
        else:
            trip.progress.cleared = True

    async def _repeated_record(self, trip: Trip, look: Look) -> Record | None:
        """The record of the confirmed entry that this one repeats, if that is still the key's newest."""
        if trip.entry.repeat_of is None or trip.entry.state is not State.PENDING:
            return None
        earlier = await self._outbox.read(partial(Queries.entry, entry_id=trip.entry.repeat_of))
        return earlier and steps.newest(look, earlier.memory_id)

    async def _miss(self, trip: Trip) -> None:
        """One miss proves nothing, since the POST may still be queued inside DuckBrain. Two do."""
        entry = trip.entry
        if not trip.progress.missed:
            answered = trip.progress.answered or entry.state is State.POSTED
            await trip.explain(entry.cause or "its record was not found; looking again before a resend")
            await asyncio.sleep(steps.settle_time(answered=answered, settle=self._policy.settle))
            trip.progress.missed = True
            return
        absent = f"the record of attempt {entry.attempts} is not in DuckBrain"
        if await self._outbox.read(partial(Queries.is_overtaken, entry=entry)):  # while it was parked
            await trip.move(Move.MISS, Cause(Code.OVERTAKEN, f"{absent}, but {OVERTAKEN}"), then_park=True)
        elif entry.attempts >= (entry.max_attempts or self._policy.max_attempts):
            flag = "--retries" if entry.max_attempts else "--max-attempts"
            await trip.move(
                Move.MISS,
                Cause(Code.ATTEMPTS_SPENT, f"{absent}, and that was the last ({flag})"),
                then_park=True,
            )
        else:
            due_at = self._now() + steps.backoff(entry.attempts, self._random)
            await trip.move(Move.MISS, f"{absent}; it will be sent again", due_at=due_at)
