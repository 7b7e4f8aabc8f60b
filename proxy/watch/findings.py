"""Boils a census down to what the proxy keeps of it and acts on. No I/O."""

from collections.abc import Container, Sequence
from dataclasses import replace
from typing import NamedTuple

from outbox.clock import LEAST_STEP
from outbox.states import State
from outbox.watched import Cell, Gap, Lasting, Watched
from proxy.reconcile.census import GAPS, Census, Status, Tick
from proxy.reconcile.keys import Family, highest_narrated
from proxy.reconcile.ledger import LONGEST_JUMP, Ledger
from proxy.reconcile.moments import Moment
from proxy.reconcile.plan import Left, make_plan, why_left
from proxy.reconcile.project import Filling
from proxy.reconcile.run import blind_spot
from proxy.reconcile.spans import spans
from proxy.watch.tally import Tally, groups_of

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
