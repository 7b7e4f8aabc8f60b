"""Boils a census down to what the proxy keeps of it and acts on. No I/O."""

from collections import Counter
from collections.abc import Container, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

from outbox.watched import Cell, Gap, Lasting, Watched
from proxy.reconcile.census import GAPS, Census, Status, Tick
from proxy.reconcile.keys import Family, highest_narrated
from proxy.reconcile.ledger import LONGEST_JUMP, Ledger
from proxy.reconcile.plan import make_plan
from proxy.reconcile.project import Filling
from proxy.reconcile.report import spans
from proxy.reconcile.run import Run

_FIRST_GAPS = 5
_GAPS_LOGGED = 100
_CELLS = 100
# What a cell of several ticks shows: the first of these that it has.
_WORST_FIRST = (
    *(Status.MISSING, Status.MISFILED, Status.STORE_ONLY, Status.DUPLICATED, Status.QUEUED),
    *(Status.DELETED, Status.ORPHAN, Status.IN_FLIGHT, Status.NEVER_RAN, Status.PRESENT),
)


class Order(NamedTuple):
    """What a round asks for, beside its census."""

    watched: Watched
    lasting: list[Lasting]
    started_at: float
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
        return cls(named, ledger.runs[-1][-1] + LONGEST_JUMP)


class Findings(NamedTuple):
    watched: Watched
    strip: list[Cell]
    lasting: list[Lasting]
    # The gaps that have become overdue in this round: the first of them, and the number of all.
    newly_overdue: list[Gap]
    newly_overdue_count: int
    # Each planned backfill, and whether its gap is overdue.
    planned: dict[Planned, bool]
    # In words, the overdue gaps that are not planned since the outbox has their narration.
    vanished: str
    namespace_exists: bool
    ledger_keys: LedgerKeys
    highest: dict[Family, int]


def find(census: Census, order: Order, vanished: Container[int], *, now: float) -> Findings:
    """`vanished` has the gaps that were once narrated. Raises `NoVerdict` if it cannot plan."""
    before = {tick: each for each in order.lasting for tick in range(each.first, each.last + 1)}
    gaps = [_aged(tick, before.get(tick.number), order, now) for tick in census.having(*GAPS)]
    overdue = [gap for gap in gaps if gap.is_overdue]
    newly = [gap for gap in overdue if not (gap.tick in before and before[gap.tick].is_overdue)]
    verdict, reason = Run(census.project, census).verdict()
    watched = order.watched._replace(
        round_at=now,
        no_verdict=None,
        census_at=now,
        verdict=verdict.value,
        reason=reason,
        statuses=tuple((each.value, len(ticks)) for each in Status if (ticks := census.having(each))),
        gaps=len(gaps),
        overdue=len(overdue),
        overdue_ticks=spans(gap.tick for gap in overdue),
        first_gaps=tuple(sorted(gaps, key=lambda gap: not gap.is_overdue)[:_FIRST_GAPS]),
        not_filled=order.watched.not_filled if overdue else None,
    )
    keys = LedgerKeys.of(census.evidence.ledger)
    return Findings(
        watched,
        strip_of(census.ticks),
        _lasting(gaps),
        newly[:_GAPS_LOGGED],
        len(newly),
        _planned(census, [gap for gap in gaps if gap.tick not in vanished], order),
        spans(gap.tick for gap in overdue if gap.tick in vanished),
        census.evidence.served.exists,
        keys,
        highest_narrated(census.filings.values(), up_to=keys.highest_tick or 0),
    )


def _aged(tick: Tick, before: Lasting | None, order: Order, now: float) -> Gap:
    """The grace runs from the end of one round to the start of another, so no slow round can shorten it."""
    if before is None:
        return Gap(tick.number, tick.status.value, tick.key, now, False)
    since = min(before.since, now)  # the clock may have been set back
    is_overdue = before.is_overdue or order.started_at - since >= order.watched.grace
    return Gap(tick.number, tick.status.value, tick.key, since, is_overdue)


def _lasting(gaps: list[Gap]) -> list[Lasting]:
    runs: list[Lasting] = []
    for tick, _, _, since, is_overdue in gaps:
        if runs and runs[-1][1:] == (tick - 1, since, is_overdue):
            runs[-1] = runs[-1]._replace(last=tick)
        else:
            runs.append(Lasting(tick, tick, since, is_overdue))
    return runs


def _planned(census: Census, gaps: list[Gap], order: Order) -> dict[Planned, bool]:
    turn = {tick: place for place, tick in enumerate(order.failed, start=1)}
    chosen = sorted(gaps, key=lambda gap: (turn.get(gap.tick, 0), gap.since, gap.tick))[: order.plans]
    narrowed = replace(census, ticks=[Tick(gap.tick, Status(gap.status), gap.key) for gap in chosen])
    backfills = {each.tick: each for each in make_plan(narrowed, order.filling).backfills}
    return {
        Planned(gap.tick, each.key, each.body, each.rivals): gap.is_overdue
        for gap in chosen
        if (each := backfills.get(gap.tick))
    }


def strip_of(ticks: Sequence[Tick]) -> list[Cell]:
    """The latest ticks one by one, after the earlier ones in groups, so that any ledger fits a page."""
    earlier = len(ticks) - _CELLS if len(ticks) > 2 * _CELLS else 0
    groups = min(_CELLS, earlier // 2)
    bounds = [*(earlier * group // groups for group in range(groups)), *range(earlier, len(ticks) + 1)]
    return [_cell(ticks[start:end]) for start, end in pairwise(bounds)]


def _cell(ticks: Sequence[Tick]) -> Cell:
    counts = Counter(tick.status for tick in ticks)
    worst = min(counts, key=_WORST_FIRST.index)
    return Cell(ticks[0].number, ticks[-1].number, worst.value, counts[worst])
