"""Delivers entries. Each has a `Worker`: a loop that asks `protocol.decide` what to do, and does it.

What always holds:

- An entry has one worker at most, and only that one sends it. An operator may change the entry meanwhile.
  The worker's next commit then raises `Stale`, and it starts over from what the outbox says.
- An entry is marked as sent, and that is synced, before its request goes out. After a crash it is therefore
  looked for, and not sent again blindly. Usually admission has marked it, and hands over the permit to send.
- Saving DuckBrain's answer is retried until the disk takes it, since nothing else holds that answer.
- A key's entries go one at a time. When one ends, its worker starts the next.

`Workers` decides which entries have a worker at the moment. A `Delivery` is what waiting callers can see of
one. Only this file changes it.
"""

import asyncio
import math
from collections import Counter, OrderedDict
from collections.abc import Awaitable, Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from random import Random
from typing import TypeVar

from outbox import clock
from outbox.edits import Edits
from outbox.entry import (
    Cause,
    Code,
    Entry,
    Headers,
    Move,
    Receipt,
    Stale,
    State,
    Update,
    harmless,
    secrets_of,
)
from outbox.files import OutboxError
from outbox.queries import Queries
from outbox.records import BACKFILL
from outbox.sealing import Unsealable
from outbox.store import Outbox
from proxy.duckbrain.address import IS_NOVEMBER
from proxy.duckbrain.parsed import ParsedWrite
from proxy.duckbrain.replies import Meaning, NoReply, Record, Reply, secrets_in
from proxy.duckbrain.write import DEFAULT_NAMESPACE, header
from proxy.engine import protocol, repeats, rewrites
from proxy.engine.active import Active
from proxy.engine.admission import BY_ADMISSION, Recorded
from proxy.engine.interface import PAUSED, THROTTLED, Obsolete, Policy
from proxy.engine.lookup import Lookups, Nowhere
from proxy.engine.protocol import Action, Blocked, Commit, Due, Event, PermanentFailure, View, Wait
from proxy.engine.ratelimit import Key, Permit, key_of
from proxy.engine.readback import Denied, Reader, Readers, Reading
from proxy.engine.upstream import LONGEST_REST, Upstream, cause_of
from proxy.logs import log
from proxy.tasks import RetryLater, Signal, cancel, monotonic

T = TypeVar("T")

# A namespace and a credential's id. One partition's trouble does not hold up the others.
Partition = tuple[str, bytes]

_BY_WORKER = "worker"
_OUTBOX_RETRY = 0.5
# How many entries of the backlog have a worker at once: in all partitions together, and in each.
_ALL_WINDOWS = 2048
_WIDEST_WINDOW = 256
_NARROWEST_WINDOW = 4

_SECRET_LOST = Cause(
    Code.SECRET_LOST,
    "its credential was sealed with another secret; restore DUCKBRAIN_PROXY_SECRET or the key file",
)
_SWITCHED = (
    "it names no namespace, and it is not known which one was active when it was made; "
    "switch DuckBrain to the one where it belongs before a retry"
)


@dataclass
class Delivery:
    """An entry that has a worker, or callers that wait for it."""

    entry_id: int
    partition: Partition
    # The latest version that anyone in this process has seen.
    entry: Entry | None = None
    # Set when there is nothing more for callers to wait for.
    ended: asyncio.Event = field(default_factory=asyncio.Event)
    # DuckBrain's answer to a write that it accepted, and to one that it refused while a caller waited.
    answer: Receipt | None = None
    refusal: Receipt | None = None
    # Its refusal of the latest send, for a caller that may have gone. The entry is then parked.
    unheard_refusal: Receipt | None = None
    # Why the entry cannot be saved, while it cannot.
    trouble: str | None = None
    # The callers that wait, and all who are owed an outcome, which takes in callers that may have gone.
    callers: int = 0
    owed: int = 0
    task: asyncio.Task[None] | None = None
    # It has just been recorded at the head of its key's queue, so the worker need not read it again.
    fresh: Recorded | None = None
    # From before the entry is marked as sent until the reply is stored.
    is_sending: bool = False
    # The entry or its queue may have changed since the worker read them.
    is_outdated: bool = False
    # Until when, on the event loop's clock, a PUT or DELETE may be sent. A restart forgets it.
    start_by: float = -math.inf
    _rest: asyncio.Timeout | None = None

    async def rest(self, wait: Awaitable[None]) -> None:
        """Wait, unless or until the entry is to be read again."""
        with suppress(TimeoutError):
            try:
                async with asyncio.timeout(0 if self.is_outdated else None) as self._rest:
                    await wait
            finally:
                self._rest = None

    def wake(self) -> None:
        self.is_outdated = True
        if self._rest and not self._rest.expired():
            self._rest.reschedule(0)

    def see(self, entry: Entry) -> None:
        if self.entry is None or entry.version >= self.entry.version:
            self.entry = entry
            (self.ended.clear if entry.is_open else self.ended.set)()


class Worker:
    """Takes one entry's steps, until it has ended or has to wait for its turn."""

    # The version that the steps are based on.
    entry: Entry

    def __init__(self, workers: "Workers", delivery: Delivery) -> None:
        self._workers = workers
        self._outbox = workers.outbox
        self._upstream = workers.upstream
        self._now = workers.now
        self._delivery = delivery
        # Kept between steps, and dropped for a long wait.
        self._parsed: ParsedWrite | None = None
        # Set for an entry that was recorded as sent, until that send is made.
        self._permit: Permit | None = None
        # The read-back that was begun while the record's id was being saved.
        self._reading: Reading | None = None
        # An operator's retry can give the entry another credential.
        self._sealed: bytes | None = None
        self._unsealed: tuple[Headers, str] = (), ""
        self._is_head: bool | None = None
        self._version = -1
        self._clock_offset = clock.offset()
        # Read before each step, since some trouble can end while its cause is being saved.
        self._recoveries = 0
        # The entries whose turn it is after this one, if its last commit has found that out.
        self._next: list[Entry] | None = None
        # When this worker made the entry's first send, on the event loop's clock.
        self._first_sent: float | None = None

    async def run(self) -> None:
        view: View | None = None
        event: Event | None = None
        while True:
            try:
                if event is None:
                    self._recoveries = self._upstream.recoveries
                    event = await self._due()
                    if event is None:  # finished and pruned
                        return await self._start_next()
                view = view._replace(entry=self.entry) if view else View.of(self.entry, self._workers.policy)
                (view, action), event = protocol.decide(view, event), None
                if isinstance(action, protocol.Done):
                    return await self._start_next()
                event = await self._attempt(action)
                has_rested = isinstance(action, Wait) and action.seconds and not action.in_full
                if has_rested and self._workers.make_room(self._delivery):
                    return None
            except Stale:
                view, self._delivery.is_outdated = None, True
            except OutboxError as error:
                view = None  # a wait that is evidence may not have been made
                await self._wait_for_disk(error)

    async def _attempt(self, action: Action) -> Event | None:
        """What came of the action. None if it was a commit or a wait, after which the entry is due."""
        active, entry = self._workers.active, self.entry
        try:
            is_first_step = entry.state is State.PENDING and isinstance(
                action, protocol.Send | protocol.LookUp
            )
            if is_first_step and await active.is_unsettled(entry):  # it names no namespace
                await active.learn(entry.credential_id, self._credential())
                self._delivery.is_outdated = True
                return None
            match action:
                case protocol.Send(within):
                    return await self._send(within)
                case protocol.ReadBack():
                    return await self._read_back()
                case protocol.LookUp():
                    await self._date_first_send()
                    write = (await self._load_request()).write
                    return await self._workers.search.look_up(self.entry, write, self._credential())
                case Wait():
                    await self._date_first_send()  # a restart during the wait would lose the chance
                    await self._wait(action)
                case Commit():
                    await self._commit(action)
            return None
        except RetryLater as later:
            return Blocked(later.cause, later.seconds)
        except Denied as denied:
            why = f"it cannot be read back with its credential: {denied}"
            return PermanentFailure(Cause(Code.READ_DENIED, why))
        except Nowhere as nowhere:
            return PermanentFailure(Cause(Code.NOWHERE, str(nowhere)))
        except Obsolete as reason:
            return PermanentFailure(Cause(Code.OBSOLETE, str(reason)))
        except Unsealable:
            return PermanentFailure(_SECRET_LOST)
        except (OutboxError, Stale):
            raise
        except Exception as error:
            if isinstance(action, Commit) and action.moves == (Move.PARK,):
                raise
            # One entry that trips a defect must be seen, and must not stop the others.
            log.exception("delivery.failed", entry=entry.id)
            why = f"the proxy failed on this entry ({type(error).__name__}); see its log"
            return PermanentFailure(Cause(Code.DEFECT, why))
        finally:
            if not isinstance(action, protocol.Send):  # a send's outcome is saved by the step after it
                self._end_send()

    # Due

    async def _due(self) -> Due | None:
        """The entry as it stands, read again only if it may have changed. None if it has been pruned."""
        delivery, version = self._delivery, self._version
        while True:
            if delivery.fresh:
                self._take_fresh(delivery.fresh)
            elif (delivery.is_outdated or not self._is_head) and not await self._reload():
                return None
            # If the system's clock has been set, the entry's due time must be read again.
            if abs(clock.offset() - self._clock_offset) >= clock.LEAST_STEP:
                self._clock_offset, delivery.is_outdated = clock.offset(), True
            elif not delivery.fresh:  # which admission may have handed over during the read
                break
        if is_changed := version != self._version:
            self._reading = None
        time_to_start = delivery.start_by - monotonic()
        return Due(
            self.entry, self._now(), bool(self._is_head), is_changed, bool(self._permit), time_to_start
        )

    def _take_fresh(self, fresh: Recorded) -> None:
        """What admission has at hand need not be read from the outbox, parsed or unsealed again."""
        entry, target = fresh.admitted.entry, fresh.parsed.request.target
        self._delivery.fresh, self._is_head = None, True
        self._parsed, self._permit = fresh.parsed, fresh.permit
        if entry.sealed:
            self._sealed = entry.sealed
            self._unsealed = fresh.credential, "" if harmless(target) == target else target
        self._see(self._delivery.entry or entry)

    async def _reload(self) -> bool:
        """Gives whether the entry still exists."""
        delivery = self._delivery
        delivery.is_outdated, self._is_head = False, None
        entry, is_head = await self._outbox.read(self._load)
        if entry is None:
            return False
        asked = monotonic()  # or a slow read would move `start_by` past the timer that is set for it
        if entry.is_change and (seconds := await self._outbox.read(self._time_left)):
            delivery.start_by = max(delivery.start_by, asked + seconds)
        self._is_head = is_head
        self._see(entry)
        return True

    def _load(self, queries: Queries) -> tuple[Entry | None, bool]:
        entry = queries.entry(self._delivery.entry_id)
        return entry, entry is not None and (entry.state is not State.PENDING or queries.is_head(entry))

    async def _load_request(self) -> ParsedWrite:
        if self._parsed is None:
            self._parsed = await self._outbox.read(partial(ParsedWrite.stored, entry=self.entry))
        return self._parsed

    def _time_left(self, queries: Queries) -> float:
        """For how long a caller in another process will wait."""
        return queries.time_left(self._delivery.entry_id, at=self._now())

    async def _is_awaited(self) -> bool:
        """Whether a caller waits for the entry, in this process or in another."""
        if not self._delivery.callers:
            with suppress(OutboxError):  # a reply must not be lost over it
                if await self._outbox.read(self._time_left) > 0:
                    return True
        return self._delivery.callers > 0

    def _see(self, entry: Entry) -> None:
        self.entry, self._version = entry, entry.version
        self._delivery.trouble = None
        self._delivery.see(entry)

    async def _start_next(self) -> None:
        if self._next is None and (entry := self._delivery.entry):
            self._next = await self._outbox.read(lambda queries: queries.heads(*key_of(entry)))
        for head in self._next or ():
            self._workers.start(head)

    # Send

    async def _send(self, within: float | None) -> Event | None:
        entry, active, delivery = self.entry, self._workers.active, self._delivery
        permit, self._permit = self._permit, None
        if permit is None:
            if entry.active_namespace == "" and not await self._is_awaited():
                raise Nowhere(_SWITCHED)
            with suppress(TimeoutError):
                async with asyncio.timeout(within):
                    permit = await self._upstream.send_permit(entry.credential_id, key_of(entry))
            if permit is None:
                return None
        delivery.is_sending = True
        try:
            with permit:
                if await active.withdraw_presumption(entry):
                    delivery.is_outdated = True
                    self._end_send()
                    return None
                credential, parsed = self._credential(), await self._load_request()
                if target := self._sealed_target():
                    parsed = parsed._replace(request=parsed.request._replace(target=target))
                parsed = parsed.as_create(entry.namespace) if entry.halfway else parsed
                if entry.state is State.PENDING:
                    await self._mark_sent()
                if entry.active_namespace and not active.may_go_as_it_came(entry):
                    parsed = parsed.in_namespace(entry.active_namespace)
                start_by = delivery.start_by if entry.is_change else None
                if start_by is not None and monotonic() > start_by:  # that commit has stalled
                    return protocol.Unanswered(Cause(Code.WAITING, "the disk was slow"), was_sent=False)
                if self.entry.first_sent_at == self.entry.updated_at and self.entry.attempts == 1:
                    self._first_sent = monotonic()
                reply = await self._upstream.post(
                    permit,
                    key_of(entry),
                    parsed.request,
                    credential,
                    parsed.dialect.method,
                    start_by=start_by,
                )
        except NoReply as error:
            return protocol.Unanswered(cause_of(error), error.sent)
        except BaseException:
            self._end_send()
            raise
        return await self._replied(parsed, reply)

    async def _mark_sent(self) -> None:
        """Unlike other moves it is not tried again, since its permit is worth more to another entry.

        What can stop a send at the last moment is asked in the same transaction.
        """
        before = self.entry
        sent_date = self._upstream.date_at(monotonic()) if before.first_sent_at is None else before.sent_date

        def change(edits: Edits) -> Entry:
            if edits.is_paused():  # so that no POST starts once `pause` has returned
                raise RetryLater(PAUSED, LONGEST_REST)
            rewrites.check_before_send(edits, before)
            dated = before._replace(sent_date=sent_date)
            return edits.move(
                before if dated == before else edits.revise(before, dated), Move.SEND, at=self._now()
            )

        self._see(await self._outbox.write(change, by=_BY_WORKER))

    async def _replied(self, parsed: ParsedWrite, reply: Reply) -> protocol.Replied:
        entry, namespace = self.entry, key_of(self.entry)[0]
        meaning, answer, said, memory_id, named = parsed.dialect.rule_on(reply, parsed.write)
        hidden = [] if meaning is Meaning.ACCEPTED else [*self._secrets(), parsed.write.content]
        cause, receipt = _cause_of_reply(meaning, said, hide=hidden), _receipt_of(answer)
        if meaning is not Meaning.UNWRITTEN:
            self._upstream.note_taking_writes(namespace)
        elif cause is not THROTTLED:
            self._upstream.note_busy(namespace, cause, said.retry_after)
        is_refused = meaning is Meaning.REFUSED
        self._delivery.unheard_refusal = receipt if is_refused and not entry.halfway else None
        return protocol.Replied(
            meaning,
            said.status,
            cause,
            receipt,
            memory_id,
            namespace or named or entry.active_namespace or DEFAULT_NAMESPACE,
            is_heard=is_refused and await self._is_awaited(),
            is_final=said.is_from_duckbrain,
            may_be_late=parsed.dialect.may_refuse_late(said),
        )

    def release_permit(self) -> None:
        """It is still unused if the worker was cancelled, or found its entry discarded."""
        fresh, self._delivery.fresh = self._delivery.fresh, None
        if permit := fresh.permit if fresh else self._permit:
            permit.release()

    def _end_send(self) -> None:
        if self._delivery.is_sending:
            self._delivery.is_sending = False
            self._workers.progressed.fire()

    async def _date_first_send(self) -> None:
        """A lookup goes by DuckBrain's clock. Date a send that was made before that was known."""
        entry = self.entry
        if entry.first_sent_at is None or entry.sent_date is not None or self._first_sent is None:
            return
        if date := self._upstream.date_at(self._first_sent):
            # The monotonic clock stands still while the host is suspended, and DuckBrain's does not.
            date -= max(self._now() - entry.first_sent_at - (monotonic() - self._first_sent), 0)
            change = partial(Edits.revise, entry=entry, revised=entry._replace(sent_date=date))
            self._see(await self._outbox.write(change, by=_BY_WORKER))

    def _credential(self) -> Headers:
        return self._unseal()[0]

    def _sealed_target(self) -> str:
        """The caller's target, if its query had more than the outbox keeps in the clear."""
        return self._unseal()[1]

    def _unseal(self) -> tuple[Headers, str]:
        """Raises `Unsealable`."""
        sealed, context, sealer = self.entry.sealed, self.entry.fingerprint, self._outbox.sealer
        if sealed != self._sealed:
            self._unsealed = (
                sealer.unseal(sealed, context=context),
                sealer.unseal_target(sealed, context=context),
            )
            self._sealed = sealed
        return self._unsealed

    def _secrets(self) -> list[str]:
        """What DuckBrain's answer might echo, and must not reach the disk or the log."""
        return [*secrets_of(self._sealed_target()), *secrets_in(self._credential())]

    # Read back

    def _reader(self, namespace: str) -> Reader:
        return self._workers.readers.get(namespace, self.entry.credential_id, self._credential())

    def _begin_read_back(self, namespace: str, memory_id: str | None, answer: Receipt | None) -> Reading:
        """It runs while the record's id is being saved, before the protocol asks for it."""
        is_november = answer and header(answer.headers, "x-durability")
        domain = self._parsed.write.domain if is_november and self._parsed else ""
        reading = self._reader(namespace).read_back(self.entry._replace(memory_id=memory_id), domain)
        # Its failure is of no interest if the id can't be saved.
        reading.add_done_callback(lambda done: done.cancelled() or done.exception())
        return reading

    async def _read_back(self) -> Event:
        reading, self._reading = self._reading, None
        if reading is None:
            reader = self._reader(self.entry.namespace)
            # Only if it has had to wait before. A write just posted may be the one to show a repair.
            if self.entry.cause:
                await reader.check_recovered()
            reading = reader.read_back(self.entry)
        return protocol.Served(await reading, (await self._load_request()).write)

    # Wait

    async def _wait(self, wait: Wait) -> None:
        if wait.seconds and not wait.in_full:
            self._parsed = None
        if wait.cause and wait.cause != self.entry.cause:
            change = partial(Edits.explain, entry=self.entry, cause=wait.cause, status=wait.status)
            self._see(await self._outbox.write(partial(change, at=self._now()), by=_BY_WORKER))
        if wait.in_full:
            await asyncio.sleep(wait.seconds)
        elif wait.seconds:
            await self._delivery.rest(self._upstream.rest(wait.seconds, recoveries=self._recoveries))

    async def _wait_for_disk(self, error: OutboxError) -> None:
        if self._delivery.trouble is None:
            log.error("delivery.held", entry=self._delivery.entry_id, cause=str(error))
        self._delivery.trouble = Cause(Code.OUTBOX_FAILED, str(error))
        await asyncio.sleep(_OUTBOX_RETRY)

    # Commit

    async def _commit(self, commit: Commit) -> None:
        """Make the moves, and keep the answer for callers. Raises `Stale`."""
        entry, delivery, reading = self.entry, self._delivery, None
        namespace, answer = commit.namespace or entry.namespace, commit.answer
        if isinstance(answer, Record):  # DuckBrain's own answer never arrived
            parsed = await self._load_request()
            answer = _receipt_of(parsed.dialect.adopted(answer, parsed.write, namespace))
        if commit.moves == (Move.ACCEPT,) and not entry.is_change:
            reading = self._begin_read_back(namespace, commit.memory_id, answer)
        # Before the commit, since the deadline can fall during it, and `rejected` means that it was told.
        if Move.REJECT in commit.moves:
            delivery.refusal = answer
        elif answer:
            delivery.answer = answer
        pause = (
            protocol.pause_before_resend(entry.attempts, self._workers.random) if commit.backs_off else None
        )
        save = partial(self._save, commit, answer, None if pause is None else self._now() + pause)
        synced = self._must_sync(commit)
        # The replies to other POSTs are about to come, and their ids can be saved in the same commit.
        lazily = bool(reading and not synced and self._upstream.limiter.posts_in_flight)
        try:
            saved, self._next = await self._insist(save, synced=synced, lazily=lazily)
        except Stale:
            # An operator got in between, and the history must still show what DuckBrain did.
            if commit.memory_id:
                await self._insist(partial(self._note_late_reply, commit.memory_id, commit.status))
            raise
        self._see(saved)
        self._reading = reading
        delivery.is_outdated |= commit.requeues  # it may no longer be its turn
        if self._upstream.looped:
            delivery.ended.set()  # no wait can help

    def _must_sync(self, commit: Commit) -> bool:
        """The usual two commits after a send need not: if a power cut undoes them, a lookup finds the record.

        They are synced with the next change, which is usually the drop of the caller's retry token. No lookup
        finds a record that is served with other content, which gives the commit a cause. Nor is a PUT or
        DELETE sent again if the same power cut took its effect from DuckBrain.
        """
        is_usual = commit.moves in ((Move.ACCEPT,), (Move.CONFIRM,)) and not commit.cause
        can_be_found = is_usual and self.entry.names_namespace and not self.entry.is_change
        return not (can_be_found and self._delivery.callers)

    def _save(
        self, commit: Commit, answer: Receipt | None, due_at: float | None, edits: Edits
    ) -> tuple[Entry, list[Entry] | None]:
        """In the outbox's thread. For a confirmed entry it also gives those whose turn it is now."""
        at, entry, is_refusal = self._now(), self.entry, Move.REJECT in commit.moves
        if commit.requeues:
            entry = edits.requeue(entry, at=at)
        if commit.is_halfway:
            entry = edits.revise(entry, entry._replace(halfway=True))
            if commit.cause and not commit.moves:
                entry = edits.explain(entry, commit.cause, at=at)
        for move in commit.moves[:1]:
            entry = edits.move(
                entry,
                move,
                at=at,
                cause=commit.cause,
                status=commit.status,
                memory_id=commit.memory_id,
                namespace=commit.namespace,
                due_at=due_at,
                stored_at=commit.stored_at,
            )
        for move in commit.moves[1:]:
            entry = edits.move(entry, move, at=at, cause=commit.cause)
        if answer and not is_refusal:
            edits.keep_receipt(entry, answer)
        elif answer and self._time_left(edits):  # its caller can learn it only from the outbox
            edits.keep_receipt(entry, _without(self._secrets(), answer))
        elif is_refusal:  # that of an earlier attempt must not pass for the refusal
            edits.drop_receipt(entry)
        # Where MCP put a write says nothing of where August's REST routes do.
        is_unnamed = Move.ACCEPT in commit.moves and entry.body_namespace is not None
        if is_unnamed and (entry.active_namespace is None or edits.setting(IS_NOVEMBER)):
            edits.keep_landing(entry.body_namespace or "", entry.namespace)
        if entry.cause_code is Code.READ_DENIED:
            entry = repeats.resume_with_repeat(edits, entry, at=at)
        if entry.state is not State.CONFIRMED:
            return entry, None
        if heads := edits.heads(*key_of(entry)):
            repeats.defer_rest(edits, entry, at=at)
            heads = edits.heads(*key_of(entry))
        return entry, heads

    def _note_late_reply(self, memory_id: str, status: int | None, edits: Edits) -> None:
        entry = edits.entry(self.entry.id)
        if entry is None:  # discarded and pruned
            return
        # So that no other entry adopts the record, and `show` finds it. One may have done so already.
        if entry.state is State.DISCARDED and not edits.owned(entry.namespace, [memory_id]):
            entry = edits.revise(entry, entry._replace(memory_id=memory_id))
        edits.note(
            entry, "late_reply", at=self._now(), status=status, cause=f"DuckBrain gave the id {memory_id}"
        )

    async def _insist(self, change: Callable[[Edits], T], *, synced: bool = True, lazily: bool = False) -> T:
        while True:
            try:
                return await self._outbox.write(change, by=_BY_WORKER, synced=synced, lazily=lazily)
            except OutboxError as error:
                await self._wait_for_disk(error)


def _cause_of_reply(meaning: Meaning, reply: Reply, *, hide: list[str]) -> Cause:
    said = "" if meaning is Meaning.ACCEPTED else reply.summary(hide=hide)
    if meaning is Meaning.UNWRITTEN:
        busy = Cause(Code.BUSY, f"DuckBrain is not taking writes: {said}")
        return THROTTLED if reply.status == 429 else busy
    if meaning is Meaning.REFUSED:
        code = Code.CREDENTIAL_REFUSED if reply.refuses_credential else Code.REFUSED
        return Cause(code, f"DuckBrain refused it: {said}")
    return Cause(Code.UNCLEAR_REPLY, f"DuckBrain's reply leaves open whether it stored the write: {said}")


def _receipt_of(reply: Reply) -> Receipt:
    """DuckBrain's answer, less the headers that would be untrue later or are a credential."""
    kept = tuple(pair for pair in reply.headers if pair[0].lower() not in ("date", "set-cookie"))
    return Receipt(reply.status, kept, reply.body)


def _without(secrets: list[str], refusal: Receipt) -> Receipt:
    """A refusal can quote the credential, which must not reach the disk in the clear."""
    body = refusal.body
    for secret in secrets:
        body = body.replace(secret.encode(errors="surrogateescape"), b"***")
    kept = tuple(pair for pair in refusal.headers if pair[0].lower() == "content-type")
    return Receipt(refusal.status, kept, body)


class Workers:
    """Which entries have a worker at the moment, and what all workers share.

    An entry that a caller waits on always has one. Of the backlog, only a window in each partition does. The
    rest waits as bare ids, so that its size costs little memory.
    """

    def __init__(
        self,
        outbox: Outbox,
        upstream: Upstream,
        readers: Readers,
        active: Active,
        policy: Policy,
        *,
        now: Callable[[], float],
        random: Random,
    ) -> None:
        self.outbox = outbox
        self.upstream = upstream
        self.readers = readers
        self.search = Lookups(outbox, readers)
        self.active = active
        self.policy = policy
        self.now = now
        self.random = random
        self.deliveries: dict[int, Delivery] = {}
        # Fires when a send has ended or a caller has left.
        self.progressed = Signal()
        self.is_stopped = False
        self._running: Counter[Partition] = Counter()
        self._backlog: dict[Partition, OrderedDict[int, None]] = {}

    @contextmanager
    def running(self) -> Iterator[None]:
        unsubscribe = self.outbox.subscribe(self._follow)
        self.upstream.limiter.is_sending = True
        try:
            yield
        finally:
            unsubscribe()

    # Starting

    def take(self, recorded: Recorded) -> None:
        """Start the entry that a request has just made or joined."""
        admitted, entry, permit = recorded.admitted, recorded.admitted.entry, recorded.permit
        # If the sweeper has got to it first, it is looked for like any other entry that may have been sent.
        is_seen = entry.id in self.deliveries and self.deliveries[entry.id].entry is not None
        is_fresh = admitted.is_head and not admitted.is_repeat and not is_seen
        if permit and (self.is_stopped or not (is_fresh and entry.state is State.UNKNOWN)):
            permit.release()
            recorded = recorded._replace(permit=None)
        if self.is_stopped or not entry.is_open:
            return
        self.upstream.set_paused(admitted.paused)
        delivery = self._delivery_of(entry.id, _partition_of(entry))
        delivery.see(entry)
        if recorded.start_by is not None:
            delivery.start_by = max(delivery.start_by, recorded.start_by)
            # It must be given up then, although it may be waiting for its key without a worker.
            asyncio.get_running_loop().call_at(recorded.start_by + 0.001, self.start, entry)
        if is_fresh:
            delivery.fresh = recorded
        self.start(entry)

    def start(self, entry: Entry) -> None:
        """Give the entry a worker now, whatever the window."""
        self._start(entry.id, _partition_of(entry))

    def enqueue(self, entry_id: int, partition: Partition) -> None:
        """Give the entry a worker when its partition has room."""
        if entry_id in self.deliveries:
            self._start(entry_id, partition)
        else:
            self._backlog.setdefault(partition, OrderedDict())[entry_id] = None
            self._fill(partition)

    def refresh(self) -> None:
        """Have every worker read its entry again."""
        for delivery in list(self.deliveries.values()):
            self._start(delivery.entry_id, delivery.partition)

    def _start(self, entry_id: int, partition: Partition) -> None:
        if self.is_stopped:
            return
        delivery = self._delivery_of(entry_id, partition)
        if delivery.task:
            delivery.wake()
            return
        delivery.is_outdated = False
        self._backlog.get(partition, OrderedDict()).pop(entry_id, None)
        self._running[delivery.partition] += 1
        worker = Worker(self, delivery)
        delivery.task = asyncio.create_task(worker.run())
        delivery.task.add_done_callback(lambda _: self._finished(delivery, worker))

    def _follow(self, update: Update) -> None:
        """Hears of each commit of this process. It acts on those that no worker made."""
        entry = update.entry
        if entry is None:
            self.upstream.set_paused(update.action == "pause")
            return
        if update.by == BY_ADMISSION and entry.origin != repeats.REPLAY and update.action != repeats.RELEASE:
            return  # a caller's own entry comes by way of `take`
        if delivery := self.deliveries.get(entry.id):
            delivery.see(entry)
        if update.by != _BY_WORKER:
            self.enqueue(entry.id, _partition_of(entry))
        elif isinstance(update.action, Move):
            self.upstream.metrics.moved(update.action, entry)

    # Waiting callers

    @contextmanager
    def awaited(self, entry: Entry, caller_gone: "asyncio.Future[None] | None") -> Iterator[Delivery]:
        """Count a caller as waiting on the entry, until the block ends or `caller_gone` is done."""
        delivery = self._delivery_of(entry.id, _partition_of(entry))
        delivery.see(entry)
        if entry.is_open and delivery.task is None:
            self.start(entry)
        with ExitStack() as owing, ExitStack() as counting:

            def stop_counting(_: object) -> None:
                counting.close()

            delivery.owed += 1
            owing.callback(self._end_owing, delivery)
            counting.enter_context(self._counted(delivery, entry))
            if caller_gone:
                caller_gone.add_done_callback(stop_counting)
                owing.callback(caller_gone.remove_done_callback, stop_counting)
            yield delivery

    @contextmanager
    def _counted(self, delivery: Delivery, entry: Entry) -> Iterator[None]:
        # A backfill is late already, so whoever waits on it does not move it ahead of the backlog.
        wanted = Counter[Key]() if entry.origin == BACKFILL else self.upstream.limiter.wanted
        key = key_of(entry)
        delivery.callers += 1
        wanted[key] += 1
        try:
            yield
        finally:
            delivery.callers -= 1
            wanted[key] -= 1
            if not wanted[key]:
                del wanted[key]
            self.progressed.fire()

    def _end_owing(self, delivery: Delivery) -> None:
        delivery.owed -= 1
        self._forget_if_idle(delivery)

    # The backlog

    def make_room(self, delivery: Delivery) -> bool:
        """Whether the worker of an entry that has to wait should end. If so, the entry goes to the back."""
        partition = delivery.partition
        if delivery.callers or not (
            self._backlog.get(partition) or self._running[partition] > self._window()
        ):
            return False
        self._backlog.setdefault(partition, OrderedDict())[delivery.entry_id] = None
        delivery.is_outdated = False
        return True

    def _window(self) -> int:
        return max(min(_ALL_WINDOWS // (len(self._running) or 1), _WIDEST_WINDOW), _NARROWEST_WINDOW)

    def _fill(self, partition: Partition) -> None:
        waiting = self._backlog.get(partition)
        while waiting and self._running[partition] < self._window():
            self._start(waiting.popitem(last=False)[0], partition)
        if not waiting:
            self._backlog.pop(partition, None)

    def _delivery_of(self, entry_id: int, partition: Partition) -> Delivery:
        if entry_id not in self.deliveries:
            self.deliveries[entry_id] = Delivery(entry_id, partition)
        return self.deliveries[entry_id]

    def _finished(self, delivery: Delivery, worker: Worker) -> None:
        worker.release_permit()
        delivery.task = None
        self._running[delivery.partition] -= 1
        if not self._running[delivery.partition]:
            del self._running[delivery.partition]
        if delivery.is_outdated:
            self._start(delivery.entry_id, delivery.partition)
        self._forget_if_idle(delivery)
        self._fill(delivery.partition)

    def _forget_if_idle(self, delivery: Delivery) -> None:
        if not delivery.owed and delivery.task is None:
            self.deliveries.pop(delivery.entry_id, None)

    # Stopping

    async def drain(self, seconds: float) -> None:
        """Send nothing more. Wait for the sends in flight, and for the read-backs that callers wait for."""
        limiter, until = self.upstream.limiter, monotonic() + seconds
        limiter.is_sending = False
        while (left := until - monotonic()) > 0 and (
            limiter.posts_in_flight
            or any(
                each.is_sending or (each.callers and each.entry and each.entry.state is State.POSTED)
                for each in self.deliveries.values()
            )
        ):
            await self.progressed.wait(left)

    async def stop(self) -> None:
        self.is_stopped = True
        for delivery in self.deliveries.values():
            delivery.ended.set()
        await cancel(*(delivery.task for delivery in self.deliveries.values()))
        await self.readers.close()


def _partition_of(entry: Entry) -> Partition:
    return (entry.namespace, entry.credential_id)
