"""Writes a tick's narration, and keeps it from being written twice.

DuckBrain has no conditional write. The engine sends a narration only while its own key is free, but a tick
has several keys that count. `TickGuard` looks after the others, for `reconcile --apply`, `record`, the watch
and the page alike.

What always holds:

- No backfill is sent while the namespace has lost records, since one of them may be the real narration.
- No backfill is sent if the tick has been narrated since the census began, even if that record is gone again.
- Writers that share an outbox take turns at a tick. One with another outbox can still get in between. The
  guard sees that afterwards, and stops the run.
"""

import asyncio
import secrets
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple
from urllib.parse import urlencode

from outbox.audit import Narrations
from outbox.entry import OPEN, Code, Entry, Headers, Request, State
from outbox.files import named_lock, unusable
from outbox.records import BACKFILL
from proxy.duckbrain.failures import NoVerdict, or_no_verdict
from proxy.duckbrain.reads import Reads, Unreadable, common_prefix
from proxy.duckbrain.replies import NoReply, Record, TooLarge, as_id, secrets_in
from proxy.duckbrain.write import JSON_TYPE, header, write_target
from proxy.engine.api import Api
from proxy.engine.engine import Engine
from proxy.engine.interface import UNSETTLED, Refused, WriteOptions, standing
from proxy.reconcile.census import Census, is_backfill
from proxy.reconcile.evidence import LocalOutbox, Moment, Progress
from proxy.reconcile.keys import KeyPolicy, highest_narrated
from proxy.reconcile.ledger import LONGEST_JUMP
from proxy.reconcile.plan import Backfill, Narration, Plan, body_of
from proxy.tasks import monotonic
from proxy.text import well_formed

# The origin of the entries that `record` makes.
_RECORD = "record"
_LOCK_POLL = 0.02
_RETRY_PAUSE = 0.5
_FIRST_CHECK = 2.0


class NotRecorded(Exception):
    """The narration is not confirmed under the tick's key. The message names the cause."""


class Overtaken(NotRecorded):
    """The outbox has another narration of the tick, which DuckBrain does not serve."""


class Written(NamedTuple):
    """What became of one backfill."""

    tick: int
    key: str
    # The confirmed record. Without it and without `error`, another writer got there first.
    memory_id: str | None = None
    error: str | None = None
    # Whether `error` says only that another narration reached the outbox first.
    is_overtaken: bool = False
    # Whether the tick had a second record afterwards.
    is_doubled: bool = False
    # Why no further backfill should follow this one.
    stop: str | None = None


@dataclass(frozen=True)
class Sender:
    """Sends a narration if its key is free, through this process's engine or through a running proxy.

    Both methods give the id of the confirmed record, or None if the key already had one. They raise
    `NotRecorded`, or `OutboxError` if the outbox cannot be used.
    """

    # A command opens its engine, and so makes an outbox, only when it first writes.
    engine: Callable[[], Awaitable[Engine]]
    attempts: int
    wait: float
    credential: Headers = field(repr=False)
    # The running proxy, if the command talks to one.
    proxy: Api | None = None

    async def send(
        self, namespace: str, body: bytes, origin: str, tick_keys: Sequence[str] | None
    ) -> str | None:
        """A backfill is dropped if the outbox has a real narration under one of `tick_keys`."""
        request = Request(write_target(namespace), (JSON_TYPE,), body)
        options = WriteOptions(
            credential=self.credential,
            if_absent=True,
            origin=origin,
            max_attempts=self.attempts,
            tick_keys=tick_keys,
            is_own=True,
        )
        if self.proxy:
            return await self._post(self.proxy, request, options)
        try:
            async with (await self.engine()).submit(request, options, monotonic() + self.wait) as outcome:
                entry = outcome.entry
        except Refused as refused:
            raise NotRecorded(f"it cannot be sent: {refused}") from None
        return _record_of(entry)

    async def resume(self, entry: Entry) -> str | None:
        """Finish the open or parked entry of an earlier run."""
        engine = await self.engine()
        memory_id = _record_of(
            await engine.resume(entry, attempts=self.attempts, deadline=monotonic() + self.wait)
        )
        if self.proxy:
            # The outbox at hand need not be this proxy's. It may have delivered to another DuckBrain.
            try:
                with or_no_verdict():
                    found = await self.proxy.reads(entry.namespace).look_up(entry.key)
            except NoVerdict as error:
                raise NotRecorded(
                    f"entry {entry.id} has finished, but could not be read back: {error}"
                ) from None
            if not any(memory_id in (None, record.id) for record in found.records):
                raise NotRecorded(
                    f"entry {entry.id} has finished, but --api does not serve it; is --outbox that proxy's?"
                )
        return memory_id

    async def _post(self, proxy: Api, request: Request, options: WriteOptions) -> str | None:
        """Posts as any caller does, and asks again until the write has an outcome."""
        target, headers, body = request
        headers += (
            *self.credential,
            ("If-None-Match", "*"),
            # Ties the repeats to one entry. A later run must not get that entry: its record may be gone.
            ("Idempotency-Key", secrets.token_hex(16)),
            ("Outbox-Origin", options.origin),
            ("Outbox-Max-Attempts", str(self.attempts)),
        )
        if options.tick_keys is not None:
            headers += (("Outbox-Tick-Keys", urlencode({"key": options.tick_keys}, doseq=True)),)
        deadline, said = monotonic() + self.wait, None
        while (left := deadline - monotonic()) > 0:
            try:
                reply = await proxy.client.request("POST", target, headers, body, within=left)
            except (NoReply, TooLarge) as error:
                said, pause = said or str(error), _RETRY_PAUSE
            else:
                if reply.status == 412 and header(reply.headers, "outbox-cause-code") != Code.OBSOLETE:
                    return None
                state, memory_id = header(reply.headers, "outbox-state"), as_id(reply.member("id"))
                if 200 <= reply.status < 300 and state == "confirmed" and memory_id:
                    return memory_id
                said = f"the proxy answered {reply.summary(hide=secrets_in(self.credential))}"
                if reply.status not in (429, 502, 503, 504) or (state and state not in OPEN):
                    raise NotRecorded(said)
                pause = reply.retry_after or _RETRY_PAUSE
            await asyncio.sleep(min(pause, deadline - monotonic()))
        raise NotRecorded(f"not confirmed within {self.wait:g} s (--wait): {said}")


def _record_of(entry: Entry) -> str | None:
    if entry.state is State.CONFIRMED:
        return entry.memory_id
    if entry.state is State.REJECTED and entry.cause_code is Code.KEY_TAKEN:
        return None
    raise NotRecorded(standing(entry))


@dataclass
class TickGuard:
    """The one way to write a backfill into a namespace.

    `backfill` checks for losses, rivals and a narration that came meanwhile, writes, and looks for a second
    record. It reports every failure in `Written.error`, and raises none. Its `began` is the `Moment` before
    the census read the outbox.
    """

    namespace: str
    sender: Sender
    reads: Reads
    outbox: LocalOutbox
    # Checks a namespace, and gives whether it has lost records.
    has_loss: Callable[[str], Awaitable[bool]]
    # Guards that run side by side must share this, since a process may lock only one tick at a time.
    turns: asyncio.Lock = field(default_factory=asyncio.Lock)
    _whole_at: Moment | None = field(default=None, init=False)

    async def is_whole(self, began: Moment) -> bool:
        """Whether the namespace has lost no record. That check is slow, so one serves for a whole census."""
        if self._whole_at != began and not await self.has_loss(self.namespace):
            self._whole_at = began
        return self._whole_at == began

    async def backfill(self, narration: Narration, began: Moment, *, force: bool = False) -> Written:
        """With `force`, a real narration that the outbox had before the census does not hold it back."""
        keys = [narration.key, *sorted(narration.rivals)]

        async def write() -> str | None:
            if not await self.is_whole(began):
                raise NotRecorded(UNSETTLED)
            async with self._turn_at(narration.tick):
                if await self._is_narrated(narration.rivals, keys, began):
                    return None
                sending = self.sender.send(self.namespace, narration.body, BACKFILL, () if force else keys)
                return await _while_readable(sending, self.reads)

        return await self._see_through(write(), narration.tick, keys, began)

    async def resume(self, entry: Entry, tick: int, keys: Sequence[str], began: Moment) -> Written:
        """Finish an earlier run's backfill. `keys` are all that count for the tick."""
        resuming = _while_readable(self.sender.resume(entry), self.reads)
        return await self._see_through(resuming, tick, [entry.key, *keys], began)

    async def record(self, narration: Narration) -> str | None:
        """Write a real narration. It gives and raises what `Sender.send` does."""
        rivals = narration.rivals
        async with self._turn_at(narration.tick) if rivals else nullcontext():
            if rivals and await self._is_narrated(rivals, rivals, Moment.now()):
                return None
            return await self.sender.send(self.namespace, narration.body, _RECORD, None)

    @asynccontextmanager
    async def _turn_at(self, tick: int) -> AsyncIterator[None]:
        """Keeps out the other writers that share the outbox."""
        path, give_up = self.outbox.path, self.sender.wait
        async with self.turns, AsyncExitStack() as stack:
            # A caller of the proxy may have no right to its outbox. Any other learns of that when it writes.
            with suppress(OSError):
                if not self.sender.proxy or await asyncio.to_thread(path.exists):
                    take = stack.enter_context(named_lock(path, f"{self.namespace}/{tick}"))
                    give_up += monotonic()
                    while not take():
                        if monotonic() >= give_up:
                            raise unusable(path, f"another command is still at tick {tick}")
                        await asyncio.sleep(_LOCK_POLL)
            yield

    async def _is_narrated(self, rivals: Collection[str], keys: Collection[str], since: Moment) -> bool:
        """Whether DuckBrain serves a narration of the tick. Raises `Overtaken` if only the outbox has one."""
        try:
            with or_no_verdict():
                if await _served_under(rivals, self.reads):
                    return True
                # The outbox is asked last, since it also knows what has reached DuckBrain during that read.
                if not await self._outbox_has(keys, since):
                    return False
                waiting = await asyncio.to_thread(self.outbox.unfinished, self.namespace)
                if await _served_under(keys, self.reads):
                    return True
        except NoVerdict as error:
            raise NotRecorded(f"the tick's other keys could not be checked: {error}") from None
        for entry in waiting:
            if entry.key in keys:
                raise Overtaken(f"entry {entry.id} already has this tick, under {entry.key}")
        raise Overtaken("another narration of this tick has just been refused or deleted; run this again")

    async def _outbox_has(self, keys: Collection[str], since: Moment) -> bool:
        question = partial(
            Narrations.has_narrated, namespace=self.namespace, keys=keys, since=since.earliest()
        )
        return await asyncio.to_thread(self.outbox.ask, question, False)

    async def _see_through(
        self, write: Awaitable[str | None], tick: int, keys: Sequence[str], began: Moment
    ) -> Written:
        """Awaits the write to the first of `keys`, and then makes sure that its record stands alone."""
        done = Written(tick, keys[0])
        try:
            with or_no_verdict():
                done = done._replace(memory_id=await write)
        except NotRecorded as error:
            cause = well_formed(str(error))
            stop = UNSETTLED if UNSETTLED in cause else None
            return done._replace(error=cause, is_overtaken=isinstance(error, Overtaken), stop=stop)
        except NoVerdict as error:
            return _stopping(done, str(error))
        try:
            with or_no_verdict():
                others = [each for each in await _served_under(keys, self.reads) if each.id != done.memory_id]
                # Two runs with different outboxes would race for every tick that follows.
                if (
                    not done.memory_id
                    and any(map(is_backfill, others))
                    and not await self._outbox_has(keys, began)
                ):
                    return done._replace(stop=f"another run has just backfilled tick {tick}; let it finish")
        except NoVerdict as error:
            return _stopping(done, f"tick {tick} could not be checked for a second record: {error}")
        if done.memory_id and others:
            return _stopping(
                done._replace(is_doubled=True),
                f"another writer narrated tick {tick} at the same time, "
                f"so the backfill {done.memory_id} stands beside {others[0].id} under {others[0].key}",
            )
        return done


def _stopping(done: Written, cause: str) -> Written:
    return done._replace(error=well_formed(cause), stop=well_formed(cause))


async def _served_under(keys: Collection[str], reads: Reads) -> list[Record]:
    """The live records. A namespace that wrongly lists nothing is caught by the engine's own lookup."""
    return [record for record in await _listed(keys, keys, reads) if record.key in keys]


async def _listed(heads: Collection[str], keys: Collection[str], reads: Reads) -> list[Record]:
    """At least the records whose keys begin with one of `heads`. Those under `keys` are not deleted."""
    asked: tuple[str, ...] = ()
    found: dict[str, Record] = {}
    for prefix in sorted(common_prefix([head]) for head in heads):
        if not prefix.startswith(asked):
            asked += (prefix,)
            async for page in reads.pages(prefix):
                for record in page.records:
                    if not (record.key in keys and await reads.is_deleted(record, page.reply.date)):
                        found[record.id] = record
    return list(found.values())


async def _while_readable(write: Awaitable[str | None], reads: Reads) -> str | None:
    """Raises `Unreadable`, since no wait confirms a write to such a namespace. Its entry stays."""
    writing = asyncio.ensure_future(write)
    watching = asyncio.create_task(_until_unreadable(reads))
    try:
        await asyncio.wait([writing, watching], return_when=asyncio.FIRST_COMPLETED)
        if not writing.done():
            raise watching.result()
        return writing.result()
    finally:
        writing.cancel()
        watching.cancel()
        await asyncio.wait([writing, watching])


async def _until_unreadable(reads: Reads) -> Unreadable:
    pause = _FIRST_CHECK
    while True:
        await asyncio.sleep(pause)
        pause *= 2
        with suppress(NoVerdict), or_no_verdict():
            with suppress(Unreadable):  # the first record of a namespace, landing mid-check, looks the same
                await reads.check_readable()
                continue
            try:
                await reads.check_readable()
            except Unreadable as error:
                return error


async def fill(
    census: Census, plan: Plan, guard: TickGuard, *, force: bool, progress: Progress
) -> list[Written]:
    """Carries out a plan: one write at a time, oldest first, and no further once DuckBrain is in trouble."""
    began, written, stop = census.evidence.began, list[Written](), None
    steps: list[tuple[int, Entry | Backfill]] = [
        *plan.resumed.items(),
        *((each.tick, each) for each in plan.backfills),
    ]
    for tick, step in sorted(steps, key=lambda step: step[0]):
        if stop:
            written.append(Written(tick, step.key, error=f"not tried: {stop}"))
            continue
        progress(f"backfilling tick {tick}: {len(written):,} of {len(steps):,} done")
        if isinstance(step, Backfill):
            done = await guard.backfill(step.narration, began, force=force)
        else:
            done = await guard.resume(step, tick, census.keys_of(tick), began)
        written.append(done)
        stop = done.stop or (await _trouble(guard.reads) if done.error else None)
    return written


async def _trouble(reads: Reads) -> str | None:
    """Whether a write has failed for a reason that the next one would meet too."""
    try:
        with or_no_verdict():
            await reads.check_readable()
    except NoVerdict as error:
        return str(error)
    return None


class Narrated(NamedTuple):
    record: Record
    # False if it was there before.
    is_new: bool


async def narrate(tick: int, content: str, policy: KeyPolicy, guard: TickGuard) -> Narrated:
    """`record`: writes one tick's narration, under the key that a census will look for.

    Raises `NotRecorded`, `OutboxError`, or `NoVerdict` if DuckBrain cannot tell what it has.
    """
    keys, reads = policy.keys(tick), guard.reads
    # Unless the family is fixed, the records of all other ticks choose it.
    heads = keys if policy.fixed else [family.head for family in policy.accepted]
    try:
        with or_no_verdict():
            if not (records := await _listed(heads, keys, reads)):
                await reads.check_readable()
    except NoVerdict as error:
        # With one possible key there is nothing to decide, so the outbox can keep the write for later.
        if len(keys) > 1 or error.is_denied:
            raise
        records = []
    if there := [record for record in records if record.key in keys]:
        return Narrated(_holding(content, there), is_new=False)

    filings = filter(None, (policy.locate(record.key) for record in records))
    key = policy.key_to_write(tick, highest_narrated(filings, up_to=tick + LONGEST_JUMP))
    bodies = {each: body_of(each, content, {}) for each in keys}
    with or_no_verdict():  # an earlier try may have chosen another family
        earlier = await asyncio.to_thread(
            guard.outbox.ask, partial(_earlier_try, guard.namespace, bodies), None
        )
    try:
        if earlier:
            key = earlier.key
            memory_id = await guard.sender.resume(earlier)
        else:
            memory_id = await guard.record(Narration(tick, key, bodies[key], frozenset(keys) - {key}))
    except NotRecorded as error:
        raise NotRecorded(f"{key} is not confirmed: {error}") from None
    # A confirmation covers id and key. The content is compared here, whoever wrote it.
    with or_no_verdict():
        found = [await reads.look_up(each) for each in ([key] if memory_id else keys)]
    record = _holding(content, [record for each in found for record in each.records])
    return Narrated(record, is_new=record.id == memory_id)


def _earlier_try(namespace: str, bodies: dict[str, bytes], outbox: Narrations) -> Entry | None:
    """The unfinished entry of an earlier `record` with the same content."""
    own = (each for each in outbox.unfinished(namespace) if each.origin == _RECORD)
    return next((each for each in own if outbox.request(each.id).body == bodies.get(each.key)), None)


def _holding(content: str, records: list[Record]) -> Record:
    for record in records:
        if record.has_content(content):
            return record
    if not records:
        raise NotRecorded("the record was deleted as soon as it was written")
    raise NotRecorded(
        f"{records[0].key} already has a record ({records[0].id}) with other content, which stays"
    )
