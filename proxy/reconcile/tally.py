"""What the proxy keeps of a project's census until the next one. No I/O.

A census holds the whole ledger and listing. A *tally* has nine bytes for each tick, and a note for each tick
that is out of the ordinary. The watch tells it of every finished entry. It takes in a narration that closes a
gap, and says when only a new census can tell what an entry has changed.
"""

from array import array
from bisect import bisect_left
from collections import Counter
from collections.abc import Sequence
from enum import Enum, auto
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

from outbox.clock import LEAST_STEP
from outbox.entry import Entry, Operation, State
from outbox.watched import Cell, Gap, Lasting, Watched
from proxy.reconcile.census import GAPS, WORST_FIRST, Census, Tick, TickStatus, verdict_on
from proxy.reconcile.evidence import Moment
from proxy.reconcile.keys import Fit, KeyPolicy, spans
from proxy.reconcile.plan import arguments_for, why_left
from proxy.reconcile.project import Filling

_FIRST_GAPS = 5
_CELLS = 100
_MOST_RETRIED = 20
_RANKS = {status: rank for rank, status in enumerate(WORST_FIRST)}
# A confirmed narration makes such a tick `present`.
_UNNARRATED = (*GAPS, TickStatus.QUEUED, TickStatus.IN_FLIGHT, TickStatus.DELETED)
_NOTED = (*_UNNARRATED, TickStatus.DUPLICATED, TickStatus.STORE_ONLY, TickStatus.ORPHAN)


class Effect(Enum):
    """What a finished entry means for a tally."""

    NONE = auto()
    ABSORBED = auto()
    OUTDATES = auto()
    # It outdates the tally, unless an event that is newer than the census names its key.
    MAY_BE_MISFILED = auto()


class TickNote(NamedTuple):
    tick: int
    status: TickStatus
    # The key that earned the status, or the one that its narration belongs under.
    key: str
    # The keys that do not count, and that have a record which may be its narration.
    other_keys: tuple[str, ...] = ()
    # Why it gets no backfill, if a whole family of such keys may hold its narration.
    advice: str | None = None


def note_of(census: Census, tick: Tick) -> TickNote:
    keys, family = tuple(census.wrong_keys.get(tick.number, ())), census.elsewhere.get(tick.number)
    if not family:
        return TickNote(*tick, keys)
    key = family.key(
        census.evidence.ledger.first_run_ids.get(tick.number, "") if family.is_run else tick.number
    )
    found = [key] if key in census.evidence.keys and key not in keys else []
    return TickNote(*tick, (*keys, *found), why_left(tick, census, Filling()))


class Strip:
    """The status of every tick."""

    def __init__(self, ticks: Sequence[Tick]) -> None:
        self._numbers = array("q", (tick.number for tick in ticks))
        self._ranks = bytearray(_RANKS[tick.status] for tick in ticks)

    def __getitem__(self, tick: int) -> TickStatus | None:
        place = bisect_left(self._numbers, tick)
        return WORST_FIRST[self._ranks[place]] if tick in self._numbers[place : place + 1] else None

    def __setitem__(self, tick: int, status: TickStatus) -> None:
        self._ranks[bisect_left(self._numbers, tick)] = _RANKS[status]

    def counts(self) -> Counter[TickStatus]:
        return +Counter({status: self._ranks.count(_RANKS[status]) for status in TickStatus})

    def whole(self) -> list[Cell]:
        """The latest ticks one by one, after the earlier ones in groups, so that any ledger fits a page."""
        total = len(self._numbers)
        earlier = total - _CELLS if total > 2 * _CELLS else 0
        groups = min(_CELLS, earlier // 2)
        bounds = [*(earlier * group // groups for group in range(groups)), *range(earlier, total + 1)]
        return [self._cell(start, end) for start, end in pairwise(bounds)]

    def stretch(self, first: int, count: int) -> list[Cell]:
        """One cell for each of so many ticks, from `first` on."""
        start = bisect_left(self._numbers, first)
        return [self._cell(at, at + 1) for at in range(start, min(start + count, len(self._numbers)))]

    def beside(self, tick: int, steps: int) -> int | None:
        """The tick that is so many places later or earlier, or as far as there is one."""
        place = min(max(bisect_left(self._numbers, tick) + steps, 0), len(self._numbers) - 1)
        return self._numbers[place] if self._numbers[place] != tick else None

    def _cell(self, start: int, end: int) -> Cell:
        ranks = self._ranks[start:end]
        worst = next(rank for rank in _RANKS.values() if rank in ranks)
        return Cell(
            self._numbers[start], self._numbers[end - 1], WORST_FIRST[worst].value, ranks.count(worst)
        )


class Tally:
    def __init__(self, census: Census, earlier: Watched, lasting: list[Lasting], began: Moment) -> None:
        """`earlier` and `lasting` are from the round before, and `began` is from before this census."""
        self.strip = Strip(census.ticks)
        self.notes = {tick.number: note_of(census, tick) for tick in census.having(*_NOTED)}
        # Why the project's key policy looks wrong.
        self.doubt = census.doubt.message if census.doubt else None
        self._blind_spot = census.blind_spot
        self._project = census.project
        self._run_ids = census.evidence.ledger.run_ids if census.project.counts_runs else None
        self._timeline = census.by_time.timeline if census.by_time else None
        self._tick_of = {
            key: tick.number for tick in census.having(*_UNNARRATED) for key in census.keys_of(tick.number)
        }
        # The keys that the ledger's events name, which count whatever the policy says.
        self._named = {key: tick for tick, keys in census.evidence.ledger.named_keys.items() for key in keys}
        # The keys under which ticks that the census lacks have been narrated since.
        self._newer: set[str] = set()
        self._offset, lasting = _on_todays_clock(earlier.offset, lasting, began)
        self.gaps = self._aged(census.having(*GAPS), lasting, earlier.grace, began)
        # By tick, the entry with its real narration, which DuckBrain refused or lost, or has yet to get.
        self.kept = {tick: entry for tick, entry in census.kept.items() if tick in self.notes}

    def _aged(self, ticks: list[Tick], lasting: list[Lasting], grace: float, began: Moment) -> dict[int, Gap]:
        """A grace runs from the end of one round to the start of another, so no slow round can shorten it."""
        before = {tick: each for each in lasting for tick in range(each.first, each.last + 1)}
        start, end, gaps = began.monotonic + self._offset, Moment.now().monotonic + self._offset, {}
        for tick, status, key in ticks:
            known = before.get(tick)
            since = min(known.since, end) if known else end
            is_overdue = known is not None and (known.is_overdue or start - since >= grace)
            gaps[tick] = Gap(tick, status.value, key, since, is_overdue)
        return gaps

    @cached_property
    def _policy(self) -> KeyPolicy:
        return self._project.key_policy(self._run_ids)

    def note_finished(self, entry: Entry) -> Effect:
        is_confirmed, is_removal = entry.state is State.CONFIRMED, entry.operation is Operation.REMOVE
        if is_confirmed and not is_removal and self._absorb(entry):
            return Effect.ABSORBED
        filing, named = self._policy.locate(entry.key), self._named.get(entry.key)
        tick = named or (filing.tick if filing and filing.fit is not Fit.WRONG else None)
        if tick is None:
            is_news = (is_removal or not is_confirmed) and self._project.is_timed(entry.key, self._policy)
            return Effect.OUTDATES if is_news else Effect.NONE
        if not self._project.covers(tick):
            return Effect.NONE
        status, counts = self.strip[tick], named or (filing and filing.fit is Fit.ACCEPTED)
        if is_removal:
            is_news = True
        elif not is_confirmed:
            is_news = status is not TickStatus.PRESENT and entry.key not in self._newer
        elif entry.operation is Operation.REPLACE:
            is_news = False
        elif not counts:
            return Effect.NONE if status is TickStatus.PRESENT else Effect.MAY_BE_MISFILED
        elif status in (None, TickStatus.NEVER_RAN):  # a first narration of a new tick is what should happen
            is_news = entry.key in self._newer
            self._newer.add(entry.key)
        else:
            is_news = status is not TickStatus.DUPLICATED
        return Effect.OUTDATES if is_news else Effect.NONE

    def _absorb(self, entry: Entry) -> bool:
        """Gives whether the confirmed write changes what is known of a tick."""
        note = self.notes.get(self._tick_of.get(entry.key) or self._tick_by_time(entry) or 0)
        if note and note.status in _UNNARRATED:
            self.strip[note.tick] = TickStatus.PRESENT
            self.gaps.pop(note.tick, None)
            del self.notes[note.tick]
            return True
        filing = self._policy.locate(entry.key) if self.notes else None
        if not filing or filing.fit is Fit.ACCEPTED or not (note := self.notes.get(filing.tick)):
            return False
        note = note._replace(other_keys=tuple(sorted({*note.other_keys, entry.key})))
        if filing.fit is Fit.MISFILED and note.status in (TickStatus.MISSING, TickStatus.IN_FLIGHT):
            note = note._replace(status=TickStatus.MISFILED)
            self.strip[note.tick] = note.status
            new = Gap(note.tick, "", note.key, Moment.now().monotonic + self._offset, is_overdue=False)
            # A tick in flight is the last one, so the gaps stay in order.
            self.gaps[note.tick] = self.gaps.get(note.tick, new)._replace(status=note.status.value)
        self.notes[note.tick] = note
        return True

    def _tick_by_time(self, entry: Entry) -> int | None:
        if not self._timeline or not self._project.is_timed(entry.key, self._policy):
            return None
        restored = (tick for tick, each in self.kept.items() if each.id == entry.restores)
        return next(restored, None) if entry.restores else self._timeline.tick_at(entry.created_at)

    def summed_up(self, watched: Watched) -> Watched:
        """`watched`, with all that comes from a census brought up to date."""
        gaps, counts = self.gaps.values(), self.strip.counts()
        overdue = [gap.tick for gap in gaps if gap.is_overdue]
        kept = [self.kept[tick] for tick in overdue if tick in self.kept and not self.kept[tick].is_open]
        verdict, reason = verdict_on(counts, self._blind_spot)
        return watched._replace(
            verdict=verdict.value,
            reason=reason,
            statuses=tuple((status.value, count) for status, count in counts.items()),
            gaps=len(gaps),
            overdue=len(overdue),
            overdue_ticks=spans(overdue),
            first_gaps=tuple(sorted(gaps, key=lambda gap: not gap.is_overdue)[:_FIRST_GAPS]),
            not_filled=watched.not_filled if overdue else None,
            first_run=arguments_for(kept[:_MOST_RETRIED]) if kept else (),
            blind_spot=self._blind_spot,
            offset=self._offset,
        )

    def lasting(self) -> list[Lasting]:
        """The gaps' ages in few rows, for the outbox to keep."""
        runs: list[Lasting] = []
        for tick, _, _, since, is_overdue in self.gaps.values():
            if runs and runs[-1][1:] == (tick - 1, since, is_overdue):
                runs[-1] = runs[-1]._replace(last=tick)
            else:
                runs.append(Lasting(tick, tick, since, is_overdue))
        return runs


def _on_todays_clock(
    offset: float | None, lasting: list[Lasting], now: Moment
) -> tuple[float, list[Lasting]]:
    """Moves the start of each running grace along with the wall clock, so that only monotonic time counts.

    That time goes on while the proxy is stopped. After the host's own restart, a grace begins again.
    """
    if offset is None or abs(now.offset - offset) < LEAST_STEP:
        return offset or now.offset, lasting
    step = now.offset - offset
    return now.offset, [
        each if each.is_overdue else each._replace(since=each.since + step) for each in lasting
    ]
