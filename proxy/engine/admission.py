"""From a caller's request to its entry in the outbox: parse it, guard it, deduplicate it, record it.

What always holds:

- An entry is synced to disk before `admit` returns, and so before a byte of it goes to DuckBrain.
- Writes to one key are recorded in the order of their arrival, although one may need a read first.
- Whether a request repeats an earlier one (`repeats.py`), and whether it would harm its namespace
  (`guard.py`), is decided in the transaction that records it. So two processes cannot both be first.
- The body of a refused write is kept as a rejected entry, since callers drop what fails.

A *create* is a POST. A *change* is a PUT or DELETE, which names a record by its id.
"""

import asyncio
import json
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, TypeVar
from weakref import WeakValueDictionary

from outbox.audit import Remnant
from outbox.edits import Edits
from outbox.entry import Cause, Code, Entry, Headers, Operation, Request, State, harmless
from outbox.files import OutboxError, unusable
from outbox.queries import Queries
from outbox.store import Outbox
from proxy.duckbrain.address import IS_NOVEMBER
from proxy.duckbrain.parsed import ParsedWrite
from proxy.duckbrain.replies import Record
from proxy.duckbrain.write import DEFAULT_NAMESPACE, Refusal, query_namespaces
from proxy.engine import protocol, repeats
from proxy.engine.active import Active, may_follow
from proxy.engine.guard import Check, Guard
from proxy.engine.interface import (
    LARGEST_KEPT,
    THROTTLED,
    NotStarted,
    Policy,
    Refused,
    Unprotected,
    WriteOptions,
)
from proxy.engine.ratelimit import Key, Permit
from proxy.engine.readback import Denied, Readers
from proxy.engine.repeats import Admitted, Checked, Doubt, draft_of, enter, join_change
from proxy.engine.upstream import Upstream
from proxy.logs import log
from proxy.tasks import Detached, RetryLater, monotonic, shielded
from proxy.text import well_formed

T = TypeVar("T")

BY_ADMISSION = "admission"
_LEAST_TIME_TO_RECORD = 1.0
# A change that has not started is given up this long before its deadline, so that its caller learns of it.
_TIME_TO_GIVE_UP = 0.25
_CAUSE_CODES = {"WRONG_KEY": Code.WRONG_KEY, "IDEMPOTENCY_KEY_REUSED": Code.IDEMPOTENCY_KEY_REUSED}
_UNPROTECTED = "passed through without an entry or a read-back, since"


class Stalled(OutboxError):
    """The commit took too long. It may yet be made, with nobody to start its entry."""


class Recorded(NamedTuple):
    """An entry, and what spares its worker a read of the outbox and a commit."""

    admitted: Admitted
    parsed: ParsedWrite
    credential: Headers
    # For an entry that was recorded as sent: the limiter's permit for that send, which must be released.
    permit: Permit | None = None
    # For a change: until when it may be sent, on the event loop's clock.
    start_by: float | None = None
    warning: str | None = None


@dataclass(frozen=True)
class _Arrival:
    """One request on its way in."""

    parsed: ParsedWrite
    options: WriteOptions
    deadline: float
    # The time of day until which its caller waits, if a leader in another process is to know that.
    waits_until: float | None


class Admission:
    def __init__(
        self,
        outbox: Outbox,
        upstream: Upstream,
        readers: Readers,
        policy: Policy,
        detached: Detached,
        *,
        now: Callable[[], float],
    ) -> None:
        self.guard = Guard(outbox, upstream, is_on=policy.guard, now=now)
        self.active = Active(outbox, readers, upstream.limiter, deadline=policy.deadline, now=now)
        self._outbox = outbox
        self._upstream = upstream
        self._readers = readers
        self._policy = policy
        self._detached = detached
        self._now = now
        self._key_locks: WeakValueDictionary[Key, asyncio.Lock] = WeakValueDictionary()
        # Held while a change learns its key from the outbox, so that no write takes that key's lock first.
        self._finding_key = asyncio.Lock()

    async def admit(
        self, request: Request, options: WriteOptions, deadline: float, waits_until: float | None
    ) -> Recorded:
        """Raises as `Engine.submit` does."""
        parse = partial(
            ParsedWrite.guarded, request, max_body=self._policy.max_body, operation=options.operation
        )
        try:
            parsed = await self.guard.parse(parse, options.credential)
        except Refusal as refusal:
            raise await self.refuse(refusal, request, options, deadline) from None
        write, arrival = parsed.write, _Arrival(parsed, options, deadline, waits_until)
        try:
            warning = await options.vet(write) if options.vet else None
            is_create = options.operation is Operation.CREATE
            recorded = await (self._record_create if is_create else self._record_change)(arrival)
        except Refusal as refusal:
            if refusal.namespace is None:
                refusal.key, refusal.namespace = write.key, write.namespace
            raise await self.refuse(refusal, request, options, deadline) from None
        except NotStarted as error:
            log.warning("write.not_started", operation=options.operation.value, cause=error.cause)
            raise
        except (OutboxError, TimeoutError) as error:
            stalled = unusable(self._outbox.path, "it did not take the write in time; the disk is stalling")
            failure = error if isinstance(error, OutboxError) else Stalled(*stalled.args)
            if not options.is_own:
                self._upstream.metrics.writes.labels("unrecorded").inc()
            about = {"namespace": write.namespace or None, "key": write.key[:200], "cause": str(failure)}
            log.error("write.unrecorded", **about)
            raise failure from None
        if not write.namespace:
            warning = parsed.dialect.advice
            log.warning("namespace.missing", entry=recorded.admitted.entry.id, advice=warning)
        return recorded._replace(warning=warning)

    @asynccontextmanager
    async def _in_order(self, key: Key | None, *, until: float) -> AsyncIterator[None]:
        """Wait for the key's earlier writes to be recorded. Past `until`, go on without them."""
        lock = self._key_locks.setdefault(key, asyncio.Lock()) if key else asyncio.Lock()
        is_held = False
        with suppress(TimeoutError):
            async with asyncio.timeout_at(until):
                is_held = await lock.acquire()
        try:
            yield
        finally:
            if is_held:
                lock.release()

    def _transact(
        self, arrival: _Arrival, draft: Entry, record: Callable[[Edits, Entry], T], guard_check: Check
    ) -> "asyncio.Future[T]":
        """One transaction has the guard's check, the entry, and the note that its caller waits."""

        def change(edits: Edits) -> T:
            at = self._now()  # only now, since the clock may be set while a change waits for the disk
            with guard_check(edits):
                result = record(edits, draft._replace(created_at=at, updated_at=at))
            if arrival.waits_until and isinstance(result, Admitted):
                edits.add_waiter(result.entry, result.retry_token, at=at, until=arrival.waits_until)
            return result

        return self._outbox.write(change, by=BY_ADMISSION)

    # A create

    async def _record_create(self, arrival: _Arrival) -> Recorded:
        parsed, credential, deadline = arrival.parsed, arrival.options.credential, arrival.deadline
        halfway, checked = (monotonic() + deadline) / 2, None
        # Wait for any PUT or DELETE that came first and is finding its key. Each has a time limit of its own.
        async with self._finding_key:
            pass
        key = (parsed.write.namespace, parsed.write.key)
        async with self._in_order(key, until=deadline), _time_to_record(deadline):
            while True:
                attempt = partial(self._try_create, arrival, checked)
                result = await self.guard.admit(parsed, credential, attempt, deadline)
                if isinstance(result, Recorded):
                    return result
                # It may repeat a confirmed entry, which only a read of DuckBrain can settle.
                checked = await self._check_repeat(result.entry, arrival, until=halfway)

    async def _try_create(
        self, arrival: _Arrival, checked: Checked | None, guard_check: Check
    ) -> Recorded | Doubt:
        """If it can be sent at once it is recorded as sent, which saves a commit."""
        upstream, parsed, options = self._upstream, arrival.parsed, arrival.options
        draft = draft_of(parsed, options, self._outbox.sealer, at=self._now())
        # One that names no namespace is sent only once it is known where it will land.
        needs_active = parsed.write.follows_active or (
            may_follow(draft) and await self._outbox.read(partial(Queries.setting, name=IS_NOVEMBER))
        )
        permit = None if needs_active else upstream.send_now(draft.credential_id, draft.namespace)
        record = partial(
            repeats.admit,
            request=parsed.request,
            may_send=bool(permit),
            checked=checked,
            is_down=bool(upstream.outage or upstream.paused),
        )
        if permit:
            draft = draft._replace(sent_date=upstream.date_at(monotonic()))
        try:
            result = await self._transact(arrival, draft, record, guard_check)
            if isinstance(result, Doubt):
                return result
            if needs_active and not (result.is_head or result.is_repeat):
                # Its turn may come long after its caller has gone.
                learning = self.active.learn(draft.credential_id, options.credential)
                self._detached.add(asyncio.wait_for(learning, self._policy.deadline))
            recorded, permit = Recorded(result, parsed, options.credential, permit), None
            return recorded
        finally:
            if permit:
                permit.release()

    async def _check_repeat(self, earlier: Entry, arrival: _Arrival, *, until: float) -> Checked:
        """A repeat may be given a confirmed entry's answer only if that record is still its key's newest."""
        credential = arrival.options.credential
        reader = self._readers.get(earlier.namespace, earlier.credential_id, credential)
        with suppress(RetryLater, Denied, TimeoutError):
            async with asyncio.timeout_at(until):
                if arrival.parsed.write.follows_active:
                    known = await self._readers.namespaces(earlier.credential_id, credential)
                    if known and known.active != earlier.namespace:
                        return Checked(earlier, False, False)  # the same words now ask for another write
                found = await reader.look_up(
                    earlier.key,
                    since=protocol.lookup_since(earlier),
                    after=protocol.lookup_after(earlier, None),
                    about=earlier.memory_id,
                )
            is_served = found.with_id(earlier.memory_id) is not None
            alike = protocol.newest_alike(found, earlier.memory_id)
            if alike and alike.id != earlier.memory_id:
                return Checked(earlier, None, is_served)  # an entry of its own can adopt that one
            return Checked(earlier, alike is not None, is_served)
        return Checked(earlier, None)

    # A change

    async def _record_change(self, arrival: _Arrival) -> Recorded:
        """Where the outbox knows its record's key, no later write to that key passes it during its read."""
        target_id = arrival.parsed.write.target_id.lower()
        async with _time_to_record(arrival.deadline), self._finding_key:
            place = await self._outbox.read(lambda queries: queries.of_record(target_id))
        async with self._in_order(place, until=last_start(arrival.deadline)):
            return await self._enter_change(arrival, place[1] if place else None)

    async def _enter_change(self, arrival: _Arrival, key: str | None) -> Recorded:
        """Its record is read first: for its key, and since a PUT that fails halfway must be finished."""
        parsed, credential, deadline = arrival.parsed, arrival.options.credential, arrival.deadline
        draft = draft_of(parsed, arrival.options, self._outbox.sealer, at=self._now())
        start_by, namespace = last_start(deadline), None

        async def commit(record: Callable[[Edits, Entry], Admitted | None]) -> Recorded | None:
            attempt = partial(self._transact, arrival, draft, record)
            async with _time_to_record(deadline):
                admitted = await self.guard.admit(parsed, credential, attempt, deadline, namespace)
            return admitted and Recorded(admitted, parsed, credential, start_by=start_by)

        if joined := await commit(partial(join_change, even_confirmed=False)):
            return joined
        try:
            namespace, original, remnant = await self._read_original(arrival, draft, key, until=start_by)
        except (NotStarted, Unprotected):
            if joined := await commit(partial(join_change, even_confirmed=True)):
                return joined
            raise
        try:
            parsed = await self.guard.parse(partial(parsed.completed, original), credential)
        except Refusal as refusal:
            refusal.key, refusal.namespace = original.key, namespace
            raise
        draft = draft._replace(
            namespace=namespace, body_namespace=None, key=original.key, target_id=original.id
        )

        def record(edits: Edits, draft: Entry) -> Admitted:
            if joined := join_change(edits, draft, even_confirmed=False):
                return joined
            entered = enter(edits, draft, parsed.request, original=json.dumps(original.fields).encode())
            if remnant:
                edits.audit.keep_remnant(entered.entry, remnant)
            return entered

        recorded = await commit(record)
        assert recorded
        return recorded

    async def _read_original(
        self, arrival: _Arrival, draft: Entry, key: str | None, *, until: float
    ) -> tuple[str, Record, Remnant | None]:
        """The namespace, the record, and what will later tell an emptied namespace from an unreadable one.

        Raises `NotStarted` or `Unprotected`.
        """
        write, credential, limiter = arrival.parsed.write, arrival.options.credential, self._upstream.limiter
        places = [write.namespace] if write.target_id else []
        try:
            async with asyncio.timeout_at(until):
                if places and self._upstream.outage:  # it may be over, and this caller would get through
                    await self._upstream.probe()
                if places == [""]:
                    # The generations differ in where it goes. An id is in one namespace at most, and
                    # DuckBrain refuses the change if that is not the one.
                    known = await self._readers.namespaces(draft.credential_id, credential)
                    places = [write.body_namespace or "", known.active if known else "", DEFAULT_NAMESPACE]
                for namespace in dict.fromkeys(filter(None, places)):
                    reader = self._readers.get(namespace, draft.credential_id, credential)
                    if record := await reader.find(write.target_id, key):
                        return namespace, record, await reader.remnant()
        except Denied:
            answered = partial(self._note_passed, arrival, ())
            raise Unprotected(f"{_UNPROTECTED} this credential may not read", answered) from None
        except RetryLater as later:
            raise NotStarted(later.cause) from None
        except TimeoutError:
            slow = Cause(Code.NO_REPLY, "DuckBrain did not serve its record within the deadline")
            if is_throttled := limiter.throttle(draft.credential_id):
                limiter.note_turned_away(draft.credential_id)
            raise NotStarted(THROTTLED if is_throttled else slow) from None
        answered = partial(self._note_passed, arrival, places)
        raise Unprotected(f"{_UNPROTECTED} DuckBrain serves no record with this id", answered)

    async def _note_passed(self, arrival: _Arrival, missing_in: Sequence[str], status: int) -> None:
        """For the answer to a change without an entry. `missing_in` are namespaces that lack its record."""
        request, write = arrival.parsed
        with suppress(OutboxError, TimeoutError):  # the answer stands, whether or not this is kept
            async with asyncio.timeout(_LEAST_TIME_TO_RECORD):
                if status in (401, 403) and len(request.body) <= LARGEST_KEPT:
                    cause = Cause(Code.CREDENTIAL_REFUSED, f"DuckBrain refused it: {status}")
                    await self._keep(request, arrival.options, write.namespace, "", cause, write.target_id)
                elif status in (200, 404) and write.operation == Operation.REMOVE and missing_in:
                    unwanted = partial(_write_off, memory_id=write.target_id, missing_in=missing_in)
                    await self._outbox.write(partial(unwanted, at=self._now()), by=BY_ADMISSION)

    # A refusal

    async def refuse(
        self, refusal: Refusal, request: Request | None, options: WriteOptions, deadline: float
    ) -> Refused:
        message, entry = well_formed(str(refusal)), None
        if request and len(request.body) <= LARGEST_KEPT and not options.is_own:
            namespace = refusal.namespace
            if namespace is None:
                namespace = well_formed(next(iter(query_namespaces(harmless(request.target))), ""))
            said = f"the proxy refused it: {refusal.status} {refusal.code}: {message}"
            cause = Cause(_CAUSE_CODES.get(refusal.code, Code.GUARD), said)
            with suppress(OutboxError, TimeoutError):  # the refusal stands, whether or not the body is kept
                async with _time_to_record(deadline):
                    entry = await self._keep(request, options, namespace, refusal.key, cause)
        if entry is None:
            self._upstream.metrics.writes.labels("rejected").inc()
            log.warning("write.rejected", entry=None, cause=f"{message}; the body is not kept")
        return Refused(refusal.status, refusal.code, message, entry)

    async def _keep(
        self,
        request: Request,
        options: WriteOptions,
        namespace: str,
        key: str,
        cause: str,
        target_id: str = "",
    ) -> Entry:
        at = self._now()
        draft = Entry(
            State.REJECTED,
            namespace,
            key,
            created_at=at,
            updated_at=at,
            cause=cause,
            operation=options.operation,
            credential_id=self._outbox.sealer.identify(options.credential),
            if_absent=options.if_absent,
            target_id=target_id or None,
        )
        recording = self._outbox.write(partial(Edits.record, draft=draft, request=request), by=BY_ADMISSION)
        entry = await shielded(self._detached.add(recording))
        self._upstream.metrics.tell_outcome(entry)
        return entry


def _write_off(edits: Edits, *, memory_id: str, missing_in: Sequence[str], at: float) -> None:
    """A caller takes "not found" for the end of what it wanted deleted, so no restore may bring that back."""
    records, cause = edits.records, "a caller deleted it while DuckBrain did not have it"
    for namespace in missing_in:
        if (record := records.with_memory_id(namespace, memory_id.lower())) and record.is_standing:
            records.write_off(record, cause)
            if entry := edits.entry(record.entry_id or 0):
                edits.note(entry, "write_off", at=at, cause=cause)


def last_start(deadline: float) -> float:
    """When a change that has not started is given up."""
    return deadline - min(_TIME_TO_GIVE_UP, (deadline - monotonic()) / 4)


def _time_to_record(deadline: float) -> asyncio.Timeout:
    """Even past the deadline, which the messages of an MCP batch share, there is time for one sync."""
    return asyncio.timeout_at(max(deadline, monotonic() + _LEAST_TIME_TO_RECORD))
