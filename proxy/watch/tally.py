"""A census in the little that the proxy keeps of it, from which a gap can be struck off. No I/O."""

from array import array
from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import NamedTuple

from outbox.entry import Entry
from outbox.watched import Cell, Gap, Lasting, Watched
from proxy.reconcile.backfill import Written
from proxy.reconcile.census import WORST_FIRST, Census, Status, Tick
from proxy.reconcile.kept import arguments_for
from proxy.reconcile.run import Run, Verdict, gaps_in
from proxy.reconcile.spans import spans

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
