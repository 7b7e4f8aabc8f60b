"""Carries out a plan: one write at a time, oldest first, and no further once DuckBrain is in trouble."""

import asyncio
import json
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, asynccontextmanager, suppress
from dataclasses import dataclass
from enum import StrEnum
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

from outbox.entry import Entry
from outbox.errors import OutboxError, unusable
from outbox.locks import named_lock
from outbox.records import BACKFILL, REBUILT_BY, Narrations
from proxy.duckbrain.failures import NoVerdict, or_no_verdict
from proxy.duckbrain.files import Row
from proxy.duckbrain.reads import Columns, Reads, Unreadable, common_prefix
from proxy.duckbrain.replies import Record
from proxy.duckbrain.write import well_formed
from proxy.engine.rewrites import UNSETTLED
from proxy.reconcile import events
from proxy.reconcile.census import GAPS, MARK, Census, Status, Tick, is_backfill, require_full_sight
from proxy.reconcile.evidence import LocalOutbox, Progress
from proxy.reconcile.families import advice
from proxy.reconcile.keys import KeyPolicy, highest_narrated
from proxy.reconcile.ledger import LONGEST_JUMP
from proxy.reconcile.project import Filling
from proxy.reconcile.writers import Errand, Result, Writer
from proxy.tasks import monotonic
from proxy.text import counted

# What `--apply` would write. No I/O.

_HEADING = (("timestamp", "ts"), ("event_type", "event", "action", "kind", "type"), ("task_id",))
_GIVEN = ("content", "embedding_text")
# The members of a row that say nothing of its work, or that a backfill has already.
_BOOKKEEPING = {"id", "actor", "detail", "tick", "tick_number", "attributes", "timestamp", "ts"}
_CUT = "\n[Cut to fit DuckBrain's limit. The ledger has the rest.]"


class Backfill(NamedTuple):
    tick: int
    key: str
    content: str
    # Where the content comes from: `event`, `ledger`, `stub`, or the key that it is copied from.
    made_from: str
    attributes: dict[str, Any]
    # The attributes that are not sent, each with the reason.
    left_out: dict[str, str]
    # The tick's other accepted keys.
    rivals: frozenset[str] = frozenset()

    @property
    def body(self) -> bytes:
        return body_of(self.key, self.content, self.attributes)


class Left(StrEnum):
    """Why a tick is not written. Each completes "tick 7 is not backfilled: …"."""

    KEPT = "the outbox has its real narration"
    NO_KEY = "no key_template gives it a key"
    FOREIGN_KEY = "its key is another project's"
    UNSURE = (
        "a record that is not plainly another tick's was written near it, and may be its narration; "
        "set --timezone if the ledger has local times, or else add --force"
    )


class Plan(NamedTuple):
    # Oldest first.
    backfills: list[Backfill]
    # The entries that an earlier run left unfinished, by tick.
    resumed: dict[int, Entry]
    # The ticks that want a backfill and get none, each with the reason.
    left: Mapping[int, str] = {}


def body_of(key: str, content: str, attributes: dict[str, Any]) -> bytes:
    fields = {"key": key, "domain": "event", "content": content, "attributes": attributes}
    # A lone surrogate becomes its JSON escape, for the guard to name.
    return json.dumps(fields, ensure_ascii=False, separators=(",", ":")).encode(errors="backslashreplace")


def make_plan(census: Census, filling: Filling) -> Plan:
    """Raises `NoVerdict` if the evidence is not enough to write on."""
    resumed = _resumed(census, filling)
    queued = {entry.key for entry in census.evidence.unfinished}
    wanted = [
        tick
        for tick in census.having(*GAPS, Status.DELETED, Status.IN_FLIGHT, Status.NEVER_RAN)
        if _is_wanted(tick, census, filling) and tick.key not in queued
    ]
    left = {tick.number: why for tick in wanted if (why := why_left(tick, census, filling))}
    ticks = [tick for tick in wanted if tick.number not in left]
    if not ticks:
        return Plan([], resumed, left)
    evidence = census.evidence
    require_full_sight(evidence)
    columns = None
    if not filling.all_attributes:
        columns = evidence.columns() if evidence.columns else Columns(evidence.served)
    try:
        return Plan([_backfill(tick, census, columns, filling.max_body) for tick in ticks], resumed, left)
    except RecursionError:
        raise NoVerdict("an event's attributes are nested too deeply for --all-attributes") from None


def why_left(tick: Tick, census: Census, filling: Filling) -> str | None:
    entry = census.kept.get(tick.number)
    if entry and entry.origin != BACKFILL and not filling.force:
        return Left.KEPT
    if not (census.policy.keys(tick.number) if census.by_time else tick.key):
        return Left.NO_KEY
    if census.policy.is_foreign(tick.key):
        return Left.FOREIGN_KEY
    if (family := census.elsewhere.get(tick.number)) and not filling.force:
        return f"the key family {family} may hold its narration; {advice(family)}"
    if census.by_time and tick.number in census.by_time.unsure and not filling.force:
        return Left.UNSURE
    return None


def _is_wanted(tick: Tick, census: Census, filling: Filling) -> bool:
    if tick.status is Status.NEVER_RAN:
        may_have_run = bool(census.evidence.ledger.unreadable)
        was_deleted = tick.number in census.deleted and not census.project.names(tick.number)
        return filling.fill_idle and not may_have_run and not was_deleted
    return tick.status in GAPS or census.project.names(tick.number)


def _resumed(census: Census, filling: Filling) -> dict[int, Entry]:
    """A caller's entry is left to the server and the operator.

    The tick need not be `queued`: after a crash its record may be there, and the entry has yet to find it.
    """
    entries = census.evidence.unfinished
    own = {entry.key: entry for entry in entries if entry.if_absent and entry.origin != "caller"}
    ticks = census.ticks if own else []
    found = {n: own[key] for n, status, key in ticks if key in own and status is not Status.STORE_ONLY}
    # A real text that has come since goes first.
    return {
        n: entry
        for n, entry in found.items()
        if entry.origin != BACKFILL or census.kept.get(n, entry).origin == BACKFILL or filling.force
    }


def _backfill(tick: Tick, census: Census, columns: Columns | None, max_body: int) -> Backfill:
    namespace, ledger = census.project.namespace, census.evidence.ledger
    rows = ledger.events(tick.number)
    subject = f"Tick {ledger.first_run_ids.get(tick.number, tick.number)} of {census.project.name}"
    attributes: dict[str, Any] = {"tick": tick.number, "namespace": namespace, "source": REBUILT_BY}
    for level in chain(*map(events.levels_of, rows)):
        if isinstance(own := level.get("attributes"), dict):
            attributes |= {name: value for name, value in own.items() if name not in attributes}
    attributes, left_out = columns.admit(attributes) if columns else (attributes, {})

    room = max_body - len(body_of(tick.key, "", attributes))
    if rows:
        content, made_from = (
            _copied(tick.number, census) or _given(rows, room) or _rebuilt(subject, rows, room)
        )
    else:
        content, made_from = f"[stub] {subject} never ran: the ledger has no board event for it.", "stub"
    rivals = frozenset(census.keys_of(tick.number)) - {tick.key}
    return Backfill(tick.number, tick.key, content, made_from, attributes, left_out, rivals)


def _copied(number: int, census: Census) -> tuple[str, str] | None:
    """The newest misfiled narration. The disk comes first: DuckBrain can distort what it serves."""
    evidence = census.evidence
    sources = [evidence.on_disk, evidence.served.live]
    records = [
        record
        for live in sources
        for key in census.misfiled_keys(number)
        for record in live.get(key, ())
        if events.is_narration(record.fields.get("content"))
    ]
    newest = max(records, key=lambda record: record.time or 0, default=None)
    return (newest.fields["content"], newest.key) if newest else None


def _given(rows: list[Row], room: int) -> tuple[str, str] | None:
    """The narration that an event gives, and what the events say beside it. A single word is a label."""
    details = list(map(events.detail_of, rows))
    levels = (each for each in chain(*zip(details, rows, strict=True)) if isinstance(each, dict))
    giver = next((each for each in levels if any(map(events.is_narration, map(each.get, _GIVEN)))), None)
    if giver is None:
        return None
    values: list[Any] = [giver.get(name) for name in _GIVEN]
    content = well_formed(next(filter(events.is_narration, values)))
    for row, detail in zip(rows, details, strict=True):
        # The other members of the detail that gives the narration are its data. `==` could recurse too deep.
        values += [None if _as_text(detail) == _as_text(giver) else detail, *dict(_beside(row)).values()]
    prose = (well_formed(text) for text in _texts_in(values) if len(text.split()) > 1)
    if more := [text for text in dict.fromkeys(prose) if text not in content]:
        content = _cut_to_fit("\n\n".join([content, *more]), room=room)
    return content, "event"


def _rebuilt(subject: str, rows: list[Row], room: int) -> tuple[str, str]:
    parts = [f"{MARK} {subject}, rebuilt from the ledger.", *map(_described, rows)]
    return _cut_to_fit(well_formed("\n\n".join(parts)), room=room), "ledger"


def _texts_in(values: list[Any]) -> Iterator[str]:
    """Without recursion, since a row may be nested a thousand deep."""
    waiting = values[::-1]
    while waiting:
        if isinstance(value := waiting.pop(), str):
            yield value
        elif isinstance(value, dict):
            waiting += [each for name, each in reversed(value.items()) if name != "attributes"]
        elif isinstance(value, list):
            waiting += reversed(value)


def _beside(row: Row) -> Iterator[tuple[str, Any]]:
    """Ledgers keep prose under names of their own, so all that is not known to be something else is kept."""
    known = _BOOKKEEPING.union(_heading(row))
    return ((name, value) for name, value in row.items() if name not in known and value not in (None, ""))


def _heading(row: Row) -> list[str]:
    """The members that give its time, type and task. An `action` beside an `event_type` may be prose."""
    given = ([name for name in names if row.get(name) and isinstance(row[name], str)] for names in _HEADING)
    return [names[0] for names in given if names]


def _described(row: Row) -> str:
    lines = [" ".join(row[name] for name in _heading(row)), _as_text(events.detail_of(row) or "")]
    for name, value in _beside(row):
        lines.append(_as_text(value) if name in ("title", "note") else f"{name}: {_as_text(value)}")
    return "\n".join(filter(None, lines)) or _as_text(row)


def _as_text(value: object) -> str:
    try:
        return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    except RecursionError:
        return "[nested too deeply to show]"


def _cut_to_fit(content: str, *, room: int) -> str:
    def size(text: str) -> int:
        return len(json.dumps(text, ensure_ascii=False).encode()) - 2

    if size(content) <= room:
        return content
    room = max(room - size(_CUT), 0)
    while (taken := size(content)) > room:
        content = content[: len(content) * room // taken]
    return content + _CUT


# Keeps a tick from being narrated twice, under two of its accepted keys.
#
# The courier checks only the key that it writes. A narration can land under another one after the census,
# and two runs can choose different families if a higher tick is narrated between their censuses.

_POLL = 0.02


@dataclass(frozen=True)
class UnlessNarrated:
    """A `Writer` that first looks for the errand's rivals, and takes turns with other commands to do so."""

    writer: Writer
    # Both take a namespace.
    reads: Callable[[str], Reads]
    unfinished: Callable[[str], list[Entry]]
    # The outbox that the commands share, if one is at hand.
    outbox: Path | None
    wait: float

    async def write(self, errand: Errand) -> Result:
        if not errand.rivals:
            return await self.writer.write(errand)
        async with turn_at_tick(errand, self.outbox, wait=self.wait):
            # The outbox first, since a narration moves from there to DuckBrain.
            for entry in await asyncio.to_thread(self.unfinished, errand.namespace):
                if entry.key in errand.rivals:
                    return Result(error=f"entry {entry.id} already has this tick, under {entry.key}")
            try:
                with or_no_verdict():
                    if await served_under(errand.rivals, self.reads(errand.namespace)):
                        return Result()
            except NoVerdict as error:
                return Result(error=f"the tick's other keys could not be checked: {error}")
            return await self.writer.write(errand)

    async def resume(self, entry: Entry) -> Result:
        return await self.writer.resume(entry)


async def served_under(keys: Collection[str], reads: Reads) -> list[Record]:
    """The live records. A namespace that wrongly lists nothing is caught by the courier's own look."""
    asked: tuple[str, ...] = ()
    found: dict[str, Record] = {}
    for prefix in sorted(common_prefix([key]) for key in keys):
        if not prefix.startswith(asked):
            asked += (prefix,)
            async for page in reads.pages(prefix):
                for record in page.records:
                    if record.key in keys and not await reads.is_deleted(record, page.reply.date):
                        found[record.id] = record
    return list(found.values())


@asynccontextmanager
async def turn_at_tick(errand: Errand, outbox: Path | None, *, wait: float) -> AsyncIterator[None]:
    """Keeps out the other processes that share `outbox`. A process may have one turn at a time."""
    with ExitStack() as stack:
        # A caller of the proxy may have no right to its outbox. Any other learns of that when it writes.
        with suppress(OSError):
            if outbox:
                take = stack.enter_context(named_lock(outbox, f"{errand.namespace}/{errand.tick}"))
                give_up = monotonic() + wait
                while not take():
                    if monotonic() >= give_up:
                        raise unusable(outbox, f"another command is still at tick {errand.tick}")
                    await asyncio.sleep(_POLL)
        yield


# Carries out a plan: one write at a time, oldest first, and no further once DuckBrain is in trouble.

_FIRST_CHECK = 2.0


class Written(NamedTuple):
    tick: int
    key: str
    # The confirmed record. Without it and without `error`, another writer got there first.
    memory_id: str | None = None
    error: str | None = None
    # Whether the tick had a second record afterwards.
    is_doubled: bool = False


def refusal(census: Census, plan: Plan, filling: Filling) -> str | None:
    """Why the plan must not be carried out as it is, if it must not."""
    writes = len(plan.backfills)
    if writes and not census.evidence.served.exists and not filling.create_namespace:
        return (
            f"the namespace {census.project.namespace!r} does not exist; "
            "check its spelling, or add --create-namespace"
        )
    if filling.max_writes is not None and writes > filling.max_writes:
        return f"the plan has {counted(writes, 'write')}, more than --max-writes {filling.max_writes}"
    return None


async def fill(
    census: Census,
    plan: Plan,
    writer: Writer,
    reads: Reads,
    *,
    outbox: LocalOutbox | None,
    force: bool,
    progress: Progress,
) -> list[Written]:
    """What became of each write of the plan.

    The writer looks at the tick just before each POST. DuckBrain has no conditional write, so a run that
    shares no outbox with this one can still get in between, and would go on doing so tick after tick.
    """
    namespace = census.project.namespace
    steps = [(tick, entry.key, partial(writer.resume, entry)) for tick, entry in plan.resumed.items()]
    for each in plan.backfills:
        tick_keys = () if force else (each.key, *sorted(each.rivals))
        errand = Errand(namespace, each.body, "backfill", each.tick, each.rivals, tick_keys)
        steps.append((each.tick, each.key, partial(writer.write, errand)))

    async def is_shared(keys: list[str]) -> bool:
        """Whether the tick was written through this run's outbox, whose writers take turns."""
        since = census.evidence.began.earliest()
        question = partial(Narrations.has_narrated, namespace=namespace, keys=keys, since=since)
        return outbox is not None and await asyncio.to_thread(outbox.ask, question, False)

    written: list[Written] = []
    trouble = None
    for tick, key, step in sorted(steps, key=lambda step: step[0]):
        if trouble:
            written.append(Written(tick, key, error=f"not tried: {trouble}"))
            continue
        progress(f"backfilling tick {tick}: {len(written):,} of {len(steps):,} done")
        done = Written(tick, key)
        try:
            done = Written(tick, key, *await _while_readable(step(), reads))
            if done.error:
                trouble = UNSETTLED if UNSETTLED in done.error else await _trouble(reads)
            else:
                keys = [key, *census.keys_of(tick)]
                done, records = await look_after(done, keys, reads)
                trouble = done.error
                if not done.memory_id and any(map(is_backfill, records)) and not await is_shared(keys):
                    trouble = trouble or f"another run has just backfilled tick {tick}; let it finish"
        except (OutboxError, Unreadable) as error:
            done = done._replace(error=(trouble := str(error)))
        written.append(done)
    return written


async def look_after(done: Written, keys: Collection[str], reads: Reads) -> tuple[Written, list[Record]]:
    """With an error unless the write is known to stand alone, and with the records under the tick's keys."""
    try:
        with or_no_verdict():
            records = await served_under(keys, reads)
    except NoVerdict as error:
        return done._replace(error=f"tick {done.tick} could not be checked for a second record: {error}"), []
    other = next((each for each in records if each.id != done.memory_id), None)
    if done.memory_id and other:
        cause = (
            f"another writer narrated tick {done.tick} at the same time, "
            f"so the backfill {done.memory_id} stands beside {other.id} under {other.key}"
        )
        return done._replace(error=cause, is_doubled=True), records
    return done, records


async def _trouble(reads: Reads) -> str | None:
    """Whether a write has failed for a reason that the next one would meet too."""
    try:
        with or_no_verdict():
            await reads.check_readable()
    except NoVerdict as error:
        return str(error)
    return None


async def _while_readable(write: Awaitable[Result], reads: Reads) -> Result:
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


# Writes one tick's narration, under the key that a census will look for.


class NotRecorded(Exception):
    """The content is not confirmed under the tick's key. The message names the cause."""


class Narrated(NamedTuple):
    record: Record
    # False if it was there before.
    is_new: bool


async def narrate(
    tick: int,
    content: str,
    policy: KeyPolicy,
    reads: Reads,
    writer: Writer,
    *,
    earlier: Callable[[Errand], Entry | None] = lambda _: None,
) -> Narrated:
    """Raises `NotRecorded`, `OutboxError`, or `NoVerdict` if DuckBrain cannot tell what it has.

    `earlier` gives the unfinished entry of an earlier try at the same write, if there is one.
    """
    keys = policy.keys(tick)
    try:
        with or_no_verdict():
            records = await _survey(keys, policy, reads)
    except NoVerdict as error:
        # With one possible key there is nothing to decide, so the outbox can keep the write for later.
        if len(keys) > 1 or error.is_denied:
            raise
        records = []
    if there := [record for record in records if record.key in keys]:
        return Narrated(_holding(content, there), is_new=False)

    filings = filter(None, (policy.locate(record.key) for record in records))
    key = policy.key_to_write(tick, highest_narrated(filings, up_to=tick + LONGEST_JUMP))
    errands = {
        each: Errand(policy.namespace, body_of(each, content, {}), "record", tick, frozenset(keys) - {each})
        for each in keys
    }
    with or_no_verdict():  # the earlier try may have chosen another family
        entry = next(filter(None, map(earlier, errands.values())), None)
    key = entry.key if entry else key
    result = await (writer.resume(entry) if entry else writer.write(errands[key]))
    if result.error:
        raise NotRecorded(f"{key} is not confirmed: {result.error}")
    # A confirmation covers id and key. The content is compared here, whoever wrote it.
    with or_no_verdict():
        looks = [await reads.look_up(each) for each in ([key] if result.memory_id else keys)]
    record = _holding(content, [record for look in looks for record in look.records])
    return Narrated(record, is_new=record.id == result.memory_id)


async def _survey(keys: list[str], policy: KeyPolicy, reads: Reads) -> list[Record]:
    """At least the records under `keys`, and if they are to choose the family, those of every tick."""
    heads = keys if policy.fixed else [family.head for family in policy.accepted]
    records = []
    for prefix in dict.fromkeys(common_prefix([head]) for head in heads):
        async for page in reads.pages(prefix):
            records += [
                record
                for record in page.records
                if not (record.key in keys and await reads.is_deleted(record, page.reply.date))
            ]
    if not records:
        await reads.check_readable()
    return records


def _holding(content: str, records: list[Record]) -> Record:
    for record in records:
        if record.has_content(content):
            return record
    if not records:
        raise NotRecorded("the record was deleted as soon as it was written")
    raise NotRecorded(
        f"{records[0].key} already has a record ({records[0].id}) with other content, which stays"
    )
