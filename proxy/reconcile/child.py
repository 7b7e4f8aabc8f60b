"""Takes a census in a process of its own.

On a thread, parsing a large ledger or listing would hold Python's lock, and live writes would wait for it.
A process also gives its memory back, and can be ended at any moment. It talks to nobody but the proxy,
which makes its reads for it, so that they keep to the rate limit.
"""

import asyncio
import hashlib
import os
import pickle
import stat
import sys
import traceback
from array import array
from asyncio.subprocess import DEVNULL, PIPE
from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Container, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple, TypeVar

from outbox.clock import LEAST_STEP
from outbox.entry import Entry, State
from outbox.watched import Cell, Gap, Lasting, Watched
from proxy.duckbrain.failures import NoVerdict, or_no_verdict
from proxy.duckbrain.files import Row
from proxy.duckbrain.reads import Get, Reads
from proxy.duckbrain.replies import Record, Reply
from proxy.duckbrain.write import well_formed
from proxy.reconcile.backfill import Backfill, Left, Written, make_plan, refusal, why_left
from proxy.reconcile.census import GAPS, WORST_FIRST, Census, Status, Tick, take_census
from proxy.reconcile.events import detail_of
from proxy.reconcile.evidence import LocalOutbox, Moment, gather, ledger_for
from proxy.reconcile.keys import Family, highest_narrated
from proxy.reconcile.ledger import LONGEST_JUMP, STANDARD_INPUT, Ledger
from proxy.reconcile.project import Filling, Project
from proxy.reconcile.report import arguments_for, spans
from proxy.reconcile.run import Run, Verdict, blind_spot, gaps_in

# A census in the little that the proxy keeps of it, from which a gap can be struck off. No I/O.

_FIRST_GAPS = 5
_CELLS = 100
_MOST_RETRIED = 20
_RANKS = {status: rank for rank, status in enumerate(WORST_FIRST)}


class Group(NamedTuple):
    first: int
    last: int
    statuses: Counter[Status]

    def cell(self) -> Cell:
        worst = min(+self.statuses, key=_RANKS.__getitem__)
        return Cell(self.first, self.last, worst.value, self.statuses[worst])


def groups_of(ticks: Sequence[Tick]) -> list[Group]:
    """The latest ticks one by one, after the earlier ones in groups, so that any ledger fits a page."""
    earlier = len(ticks) - _CELLS if len(ticks) > 2 * _CELLS else 0
    groups = min(_CELLS, earlier // 2)
    bounds = [*(earlier * group // groups for group in range(groups)), *range(earlier, len(ticks) + 1)]
    return [
        Group(ticks[start].number, ticks[end - 1].number, Counter(tick.status for tick in ticks[start:end]))
        for start, end in pairwise(bounds)
    ]


class Tally:
    def __init__(self, census: Census, gaps: list[Gap]) -> None:
        self._gaps = {gap.tick: gap for gap in gaps}
        self._groups = groups_of(census.ticks)
        # Nine bytes a tick, so that the page can show any stretch of a long ledger.
        self._numbers = array("q", (tick.number for tick in census.ticks))
        self._ranks = bytearray(_RANKS[tick.status] for tick in census.ticks)
        self._tick_of = {key: tick for tick in self._gaps for key in census.keys_of(tick)}
        self._project = census.project
        self._timeline = census.by_time.timeline if census.by_time and gaps else None
        # By gap, the entry with its real narration, if that waits for an operator.
        self.kept = {
            tick: each for tick, each in census.kept.items() if tick in self._gaps and not each.is_open
        }
        filled = [Written(gap.tick, gap.key) for gap in gaps]
        self._without_gaps = Run(census.project, census, written=filled).verdict()

    def close(self, confirmed: Entry) -> bool:
        """Gives whether the entry narrates a gap."""
        gap = self._gaps.pop(self._tick_of.get(confirmed.key) or self._tick_by_time(confirmed) or 0, None)
        if gap:
            group = self._groups[bisect_right(self._groups, gap.tick, key=lambda each: each.first) - 1]
            group.statuses.update({Status(gap.status): -1, Status.PRESENT: 1})
            self._ranks[bisect_left(self._numbers, gap.tick)] = _RANKS[Status.PRESENT]
        return gap is not None

    def _tick_by_time(self, entry: Entry) -> int | None:
        if not self._timeline or not self._project.is_timed(entry.key, self._project.key_policy()):
            return None
        restored = (tick for tick, each in self.kept.items() if each.id == entry.restores)
        return next(restored, None) if entry.restores else self._timeline.tick_at(entry.created_at)

    def watched(self, earlier: Watched) -> Watched:
        gaps = list(self._gaps.values())
        overdue = [gap.tick for gap in gaps if gap.is_overdue]
        statuses = sum((group.statuses for group in self._groups), Counter[Status]())
        verdict, reason = (
            (Verdict.FAILED, gaps_in(len(gaps), statuses.total())) if gaps else self._without_gaps
        )
        kept = [self.kept[tick] for tick in overdue if tick in self.kept][:_MOST_RETRIED]
        return earlier._replace(
            verdict=verdict.value,
            reason=reason,
            statuses=tuple((each.value, statuses[each]) for each in Status if statuses[each]),
            gaps=len(gaps),
            overdue=len(overdue),
            overdue_ticks=spans(overdue),
            first_gaps=tuple(sorted(gaps, key=lambda gap: not gap.is_overdue)[:_FIRST_GAPS]),
            not_filled=earlier.not_filled if overdue else None,
            first_run=arguments_for(kept) if kept else (),
        )

    def strip(self) -> list[Cell]:
        return [group.cell() for group in self._groups]

    def gaps(self) -> Iterable[Gap]:
        return self._gaps.values()

    def cells(self, first: int, count: int) -> list[Cell]:
        """One for each of so many ticks, from `first` on."""
        start = bisect_left(self._numbers, first)
        ticks = zip(self._numbers[start : start + count], self._ranks[start : start + count], strict=True)
        return [Cell(number, number, WORST_FIRST[rank].value, 1) for number, rank in ticks]

    def beside(self, number: int, steps: int) -> int | None:
        """The tick that is so many places later or earlier, or as far as there is one."""
        place = min(max(bisect_left(self._numbers, number) + steps, 0), len(self._numbers) - 1)
        return self._numbers[place] if self._numbers[place] != number else None

    def lasting(self) -> list[Lasting]:
        runs: list[Lasting] = []
        for tick, _, _, since, is_overdue in self._gaps.values():
            if runs and runs[-1][1:] == (tick - 1, since, is_overdue):
                runs[-1] = runs[-1]._replace(last=tick)
            else:
                runs.append(Lasting(tick, tick, since, is_overdue))
        return runs


# Boils a census down to what the proxy keeps of it and acts on. No I/O.

_GAPS_LOGGED = 100


class Order(NamedTuple):
    """What a round asks for, beside its census."""

    watched: Watched
    lasting: list[Lasting]
    began: Moment
    filling: Filling
    # How many backfills to plan, and the ticks to put last since theirs failed, the latest failure last.
    plans: int = 0
    failed: tuple[int, ...] = ()


class Planned(NamedTuple):
    tick: int
    key: str
    body: bytes
    # The tick's other accepted keys.
    rivals: frozenset[str]


class LedgerKeys(NamedTuple):
    """What a ledger adds to the judgement of a key."""

    named: frozenset[str] = frozenset()
    # A higher number in a tick's place is a date or the like.
    highest_tick: int | None = None

    @classmethod
    def of(cls, ledger: Ledger) -> "LedgerKeys":
        named = frozenset(key for keys in ledger.named_keys.values() for key in keys)
        return cls(named, ledger.last_number + LONGEST_JUMP)


class Findings(NamedTuple):
    watched: Watched
    strip: list[Cell]
    lasting: list[Lasting]
    # The gaps that have become overdue in this round: the first of them, and the number of all.
    newly_overdue: list[Gap]
    newly_overdue_count: int
    # Each planned backfill, and whether its gap is overdue.
    planned: dict[Planned, bool]
    # In words, the overdue gaps whose narration the outbox had confirmed.
    vanished: str
    namespace_exists: bool
    ledger_keys: LedgerKeys
    highest: dict[Family, int]
    tally: Tally | None = None
    # Why some overdue gaps are not planned.
    left: str | None = None
    # Why the project's key policy looks wrong.
    doubt: str | None = None


def find(census: Census, order: Order, vanished: Container[int], *, now: Moment) -> Findings:
    """`vanished` has the gaps whose narration the outbox has. Raises `NoVerdict` if it cannot plan.

    A backfill would supersede such a narration, which could then not be sent, or else undo its removal.
    """
    offset, lasting = _on_the_clock_of(order)
    before = {tick: each for each in lasting for tick in range(each.first, each.last + 1)}
    began, ended = order.began.monotonic + offset, now.monotonic + offset
    gaps = [
        _aged(tick, before.get(tick.number), order.watched.grace, began, ended)
        for tick in census.having(*GAPS)
    ]
    overdue = [gap for gap in gaps if gap.is_overdue]
    newly = [gap for gap in overdue if not (gap.tick in before and before[gap.tick].is_overdue)]
    tally = Tally(census, gaps)
    reasons = {
        gap.tick: Left.KEPT if gap.tick in vanished else why_left(_tick(gap), census, order.filling)
        for gap in (gaps if order.plans else ())
    }
    lost = spans(
        gap.tick
        for gap in overdue
        if gap.tick in tally.kept and tally.kept[gap.tick].state is State.CONFIRMED
    )
    keys = LedgerKeys.of(census.evidence.ledger)
    watched = order.watched._replace(
        round_at=now.time, no_verdict=None, census_at=now.time, offset=offset, blind_spot=blind_spot(census)
    )
    return Findings(
        tally.watched(watched),
        tally.strip(),
        tally.lasting(),
        newly[:_GAPS_LOGGED],
        len(newly),
        _planned(census, [gap for gap in gaps if not reasons.get(gap.tick)], order),
        lost,
        census.evidence.served.exists,
        keys,
        highest_narrated(census.filings.values(), up_to=keys.highest_tick or 0),
        tally,
        _why_left({gap.tick: why for gap in overdue if (why := reasons.get(gap.tick))}, lost),
        census.doubt.message if census.doubt else None,
    )


def _tick(gap: Gap) -> Tick:
    return Tick(gap.tick, Status(gap.status), gap.key)


def _why_left(reasons: dict[int, str], lost: str) -> str | None:
    if not reasons:
        return None
    if lost:
        return (
            f"the outbox has confirmed narrations that DuckBrain no longer has ({lost}), "
            "so the watch leaves them; `recover --apply` restores those that were not removed on purpose"
        )
    first = next(iter(reasons.values()))
    said = f"tick {spans(tick for tick, why in reasons.items() if why == first)} is not backfilled: {first}"
    return f"{said}, which `outbox retry` sends" if first is Left.KEPT else said


def _on_the_clock_of(order: Order) -> tuple[float, list[Lasting]]:
    """Moves the start of each running grace along with the wall clock, so that only monotonic time counts.

    That time goes on while the proxy is stopped. After the host's own restart, a grace begins again.
    """
    offset, earlier = order.began.offset, order.watched.offset
    if earlier is None or abs(offset - earlier) < LEAST_STEP:
        return earlier or offset, order.lasting
    return offset, [
        each if each.is_overdue else each._replace(since=each.since + offset - earlier)
        for each in order.lasting
    ]


def _aged(tick: Tick, before: Lasting | None, grace: float, began: float, ended: float) -> Gap:
    """The grace runs from the end of one round to the start of another, so no slow round can shorten it."""
    since = min(before.since, ended) if before else ended
    is_overdue = before is not None and (before.is_overdue or began - since >= grace)
    return Gap(tick.number, tick.status.value, tick.key, since, is_overdue)


def _planned(census: Census, gaps: list[Gap], order: Order) -> dict[Planned, bool]:
    turn = {tick: place for place, tick in enumerate(order.failed, start=1)}
    chosen = sorted(gaps, key=lambda gap: (turn.get(gap.tick, 0), gap.since, gap.tick))[: order.plans]
    narrowed = replace(census, ticks=list(map(_tick, chosen)))
    backfills = {each.tick: each for each in make_plan(narrowed, order.filling).backfills}
    return {
        Planned(gap.tick, each.key, each.body, each.rivals): gap.is_overdue
        for gap in chosen
        if (each := backfills.get(gap.tick))
    }


def strip_of(ticks: Sequence[Tick]) -> list[Cell]:
    return [group.cell() for group in groups_of(ticks)]


# All that a census knows of one tick, with the backfill that `reconcile --apply` would write. No I/O.

_EVENTS = 50
_RECORDS = 10


class Inspection(NamedTuple):
    number: int
    # The first of its board events, each with its detail unwrapped, and the number of all.
    events: Sequence[Row] = ()
    event_count: int | None = None
    run_id: str | None = None
    # With one, all that follows is unknown.
    no_verdict: str | None = None
    # None if the census has no such tick.
    status: str | None = None
    key: str | None = None
    # The keys that can have its narration and no other tick's, and those of them that are not accepted.
    own_keys: Sequence[str] = ()
    wrong_keys: Sequence[str] = ()
    records: Sequence[Record] = ()
    # The id of the entry with its real narration, which DuckBrain lacks.
    kept: int | None = None
    backfill: Backfill | None = None
    # Why no backfill may be written, though it wants one.
    not_filled: str | None = None

    @property
    def digest(self) -> str:
        """Tells whether a backfill is still the one that an operator has read."""
        return hashlib.sha256(self.backfill.body).hexdigest() if self.backfill else ""


def from_ledger(ledger: Ledger, number: int) -> Inspection:
    rows = ledger.events(number)
    return Inspection(
        number, list(map(_unwrapped, rows[:_EVENTS])), len(rows), ledger.first_run_ids.get(number)
    )


def _unwrapped(row: Row) -> Row:
    if not isinstance(detail := detail_of(row), dict):
        return row | {"detail": detail} if "detail" in row else row
    others = {name: value for name, value in row.items() if name != "detail"}
    return others | {f"detail.{name}": value for name, value in detail.items()}


def from_census(census: Census, number: int, filling: Filling) -> Inspection:
    found = from_ledger(census.evidence.ledger, number)
    tick = next((each for each in census.ticks if each.number == number), None)
    if tick is None:
        return found
    wrong_keys = census.wrong_keys.get(number, [])
    own_keys = [
        *dict.fromkeys([*([] if census.by_time else [tick.key]), *census.keys_of(number), *wrong_keys])
    ]
    found = found._replace(
        status=tick.status.value,
        key=tick.key,
        own_keys=own_keys,
        wrong_keys=wrong_keys,
        records=_records(census, number, own_keys, tick.key)[-_RECORDS:],
        kept=census.kept[number].id if number in census.kept else None,
    )
    try:
        plan = make_plan(replace(census, ticks=[tick]), filling)
    except NoVerdict as error:
        return found._replace(not_filled=str(error))
    why = plan.left.get(number) or refusal(census, plan, filling)
    return found._replace(backfill=next(iter(plan.backfills), None), not_filled=why and str(why))


def _records(census: Census, number: int, own_keys: list[str], key: str) -> list[Record]:
    served, stored = census.evidence.served.live, census.evidence.on_disk

    def under(key: str) -> list[Record]:
        return served.get(key) or stored.get(key, [])

    records = [record for each in own_keys for record in under(each)]
    if census.by_time and key not in own_keys:  # it may have a record of every tick
        records += (each for each in under(key) if census.by_time.timeline.tick_at(each.time or 0) == number)
    return records


# Takes a census in a process of its own.

T = TypeVar("T")
# Equal for a file that has not been touched in between. None for one that is not there.
Stamp = tuple[int, ...] | None

_HEAD = 8
_LONGEST_SILENCE = 300.0


class Job(NamedTuple):
    project: Project
    outbox: Path
    order: Order
    # What no message may repeat.
    hide: list[str]
    # The folders that may be the store, if the project is given none.
    found: Sequence[Path] = ()


class Taken(NamedTuple):
    findings: Findings
    # The ledger's, from before it was read.
    stamp: Stamp


class Inquiry(NamedTuple):
    """A job about one tick."""

    job: Job
    tick: int
    # Why there is no census, if only the ledger is to be read.
    no_verdict: str | None = None


class _Read(NamedTuple):
    target: str
    max_bytes: int


def stamp_of(path: Path) -> Stamp:
    with suppress(OSError):
        file = path.stat()
        return (file.st_mode, file.st_ino, file.st_size, file.st_mtime_ns, file.st_ctime_ns)
    return None


def _framed(message: object) -> bytes:
    data = pickle.dumps(message)
    return len(data).to_bytes(_HEAD) + data


# In the proxy


def _environment() -> dict[str, str]:
    """The proxy's own code, wherever it was started from, and none of its settings, since some are secret."""
    kept = {name: value for name, value in os.environ.items() if not name.startswith("DUCKBRAIN_")}
    return kept | {"PYTHONPATH": os.pathsep.join(sys.path)}


async def take(job: Job, get: Get) -> Taken:
    """Raises `NoVerdict`."""
    return await _in_child(job, get, Taken)


async def inspect(inquiry: Inquiry, get: Get) -> Inspection:
    """Without a verdict it has what the ledger says, if that can be read."""
    try:
        return await _in_child(inquiry, get, Inspection)
    except NoVerdict as error:
        cause = well_formed(str(error))
    with suppress(NoVerdict):
        return await _in_child(inquiry._replace(no_verdict=cause), get, Inspection)
    return Inspection(inquiry.tick, no_verdict=cause)


async def _in_child(job: Job | Inquiry, get: Get, result: type[T]) -> T:
    try:
        child = await asyncio.create_subprocess_exec(
            *(sys.executable, "-P", "-c", f"from {__name__} import main; main()"),
            env=_environment(),
            stdin=PIPE,
            stdout=PIPE,
            stderr=DEVNULL,
            process_group=0,  # Ctrl-C is for the proxy, which then ends this
        )
    except OSError as error:
        raise NoVerdict(f"the process that takes the census cannot be started: {error.strerror}") from None
    assert child.stdin is not None
    assert child.stdout is not None
    try:
        message: object = job
        while True:
            async with asyncio.timeout(_LONGEST_SILENCE):
                child.stdin.write(_framed(message))
                size = int.from_bytes(await child.stdout.readexactly(_HEAD))
                answer = pickle.loads(await child.stdout.readexactly(size))
            if isinstance(answer, str):
                raise NoVerdict(answer)
            if isinstance(answer, result):
                return answer
            with or_no_verdict():
                reply = await get(*answer)
            message = Reply(reply.status, reply.headers, reply.body, reply.at)
    except asyncio.IncompleteReadError:
        raise NoVerdict("the process that takes the census has died; it may be out of memory") from None
    except TimeoutError:
        raise NoVerdict("the census is stuck; check the disks of the ledger and the store") from None
    finally:
        with suppress(ProcessLookupError):
            child.kill()
        child.stdin.close()
        await child.communicate()


# In the child


def _send(message: object) -> None:
    sys.stdout.buffer.write(_framed(message))
    sys.stdout.buffer.flush()


def _receive() -> object:
    return pickle.loads(sys.stdin.buffer.read(int.from_bytes(sys.stdin.buffer.read(_HEAD))))


async def _get(target: str, max_bytes: int) -> Reply:
    _send(_Read(target, max_bytes))
    reply = _receive()
    assert isinstance(reply, Reply)
    return reply


async def take_here(job: Job, get: Get) -> Taken:
    stamp = _ledger_stamp(job.project)
    census = await _census(job, get)
    return Taken(find(census, job.order, census.kept, now=Moment.now()), stamp)


async def _inspect_here(inquiry: Inquiry, get: Get) -> Inspection:
    job, tick, no_verdict = inquiry
    _ledger_stamp(job.project)
    if not no_verdict:
        return from_census(await _census(job, get), tick, job.order.filling)
    with or_no_verdict():
        return from_ledger(ledger_for(job.project), tick)._replace(no_verdict=no_verdict)


def _ledger_stamp(project: Project) -> Stamp:
    """Raises `NoVerdict` for a ledger that cannot be read again and again."""
    if project.events is None:
        raise NoVerdict("its [[project]] has no `events`, the path of its ledger")
    stamp = stamp_of(project.events)
    if project.events == STANDARD_INPUT or (stamp and not stat.S_ISREG(stamp[0])):
        raise NoVerdict(f"the ledger {project.events} is not a plain file, so it cannot be watched")
    return stamp


async def _census(job: Job, get: Get) -> Census:
    project, outbox = job.project, LocalOutbox(job.outbox)
    reads = Reads(get, project.namespace, hide=job.hide, emptied=outbox.emptied(project.namespace))
    unfinished = partial(outbox.unfinished, project.namespace)
    return take_census(project, await gather(project, reads, unfinished, outbox=outbox, found=job.found))


def main() -> None:
    with suppress(OSError):
        os.nice(10)  # on a busy machine, live writes get the processor first
    job = _receive()
    assert isinstance(job, Job | Inquiry)
    try:
        _send(asyncio.run(take_here(job, _get) if isinstance(job, Job) else _inspect_here(job, _get)))
    except NoVerdict as error:
        _send(str(error))
    except Exception as error:  # its type and place only, since its message can quote a record
        place = traceback.extract_tb(error.__traceback__)[-1]
        _send(f"the census failed with {type(error).__name__} at {place.filename}:{place.lineno}")
    sys.stdin.buffer.read()  # the proxy ends this process, and so never signals one that has gone
