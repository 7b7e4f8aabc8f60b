"""Matches records to ticks by when they were written, for keys that carry no tick. No I/O.

A ledger gives most times without a zone, and means UTC in some rows and local time in others. Each such row
is read in the way that best keeps the rows in order and puts ticks beside records. A record then belongs to
the nearest tick alone, so one that was written twice covers for no other.
"""

from bisect import bisect_left
from collections import Counter
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta, timezone, tzinfo
from functools import partial
from itertools import pairwise
from math import inf
from typing import NamedTuple

from outbox.entry import Entry, Operation, State
from proxy.duckbrain.failures import NoVerdict
from proxy.reconcile.evidence import TickEvidence
from proxy.reconcile.keys import KeyPolicy
from proxy.reconcile.ledger import LONGEST_TICK, Ledger
from proxy.reconcile.project import Project

# Seconds by which a tick begins before its first row and ends after its last.
MARGIN = 1800.0

_HOUR = 3600
_ZONES = [timezone(timedelta(minutes=30 * half)) for half in sorted(range(-24, 29), key=abs) if half]
_FURTHEST_ZONE = 14 * _HOUR
_IN_ORDER = 600
_SAMPLE = 1000
# A record is plainly its tick's only if it is this many times as far from a tick that has none.
_CLEARLY_NEARER = 4
# What a reading is worth. A tick beside a record earns 1, or down to half of that at the margin.
_DISORDER, _STRETCH, _SWITCH = 1.0, 0.5, 0.05
# Some zone explains any one stray record, so a zone that the ledger does not state must explain more.
_TO_INFER, _IF_STATED = 1.25, 0.5


class _Row(NamedTuple):
    tick: int
    at: datetime


class _Reading(NamedTuple):
    """One way to read a row's time: as UTC, or as local time."""

    tick: int
    at: float
    is_local: bool
    # The nearest record within the margin, and what it earns.
    record: int | None
    worth: float


class Timeline(NamedTuple):
    """When the ticks ran."""

    # Of all rows, in the order of time.
    times: list[float]
    ticks: list[int]

    def tick_at(self, moment: float) -> int | None:
        after = bisect_left(self.times, moment)
        if 0 < after < len(self.times) and self.ticks[after - 1] == self.ticks[after]:
            return self.ticks[after]
        nearest = _nearest(self.times, moment)
        return None if nearest is None else self.ticks[nearest]


@dataclass
class ByTime:
    """What each tick has, going by time."""

    timeline: Timeline
    # The ticks that ran, and have no time.
    untimed: set[int]
    inferred_zone: tzinfo | None
    # By tick, the key of a record of its own.
    served: dict[int, str] = field(default_factory=dict)
    stored: dict[int, str] = field(default_factory=dict)
    deleted: dict[int, str] = field(default_factory=dict)
    # By tick, an entry of its own that has no record.
    kept: dict[int, Entry] = field(default_factory=dict)
    # The ticks without a record that one may belong to: a spare one, or one that is not much nearer its own.
    unsure: set[int] = field(default_factory=set)


def match_by_time(project: Project, evidence: TickEvidence, policy: KeyPolicy) -> ByTime:
    """Raises `NoVerdict` if the times cannot be read."""
    is_timed, finished = partial(project.is_timed, policy=policy), evidence.finished
    entries = [each for each in (*evidence.unfinished, *finished.standing) if is_timed(each.key)]
    by_id = {entry.id: entry for entry in entries}
    # After an outage or a loss, a record is younger than its write.
    written = {each.memory_id: by_id.get(each.restores or 0, each).created_at for each in entries}
    keys = list(filter(is_timed, evidence.keys))
    served, stored = (
        [
            (at, key, record.id)
            for key in keys
            for record in live.get(key, ())
            if (at := written.get(record.id) or record.time)
        ]
        for live in (evidence.served.live, evidence.on_disk)
    )
    ids = {record_id for _, _, record_id in (*served, *stored)}
    kept = [entry for entry in entries if entry.state is not State.CONFIRMED or entry.memory_id not in ids]
    removed = [
        each for each in finished.removed if is_timed(each.key) and each.operation is not Operation.REMOVE
    ]
    times = {at for at, _, _ in (*served, *stored)} | {entry.created_at for entry in (*kept, *removed)}

    found = place(evidence.ledger, sorted(times), project.timezone)
    tick_at = found.timeline.tick_at
    found.served = {tick: key for at, key, _ in served if (tick := tick_at(at))}
    found.stored = {tick: key for at, key, _ in stored if (tick := tick_at(at))}
    found.kept = {tick: entry for entry in kept if (tick := tick_at(entry.created_at))}
    found.deleted = {tick: entry.key for entry in removed if (tick := tick_at(entry.created_at))}
    return found


def place(ledger: Ledger, records: Sequence[float], zone: tzinfo | None = None) -> ByTime:
    """When the ticks ran, given the rising times of their records. Raises `NoVerdict`."""
    rows = list(_rows(ledger))
    if not rows:
        raise NoVerdict(
            "--match time needs the ledger's times, but no row has a readable `timestamp` or `ts`"
        )
    inferred = None if zone else _infer_zone(rows[:: -(-len(rows) // _SAMPLE)], records)
    zone = zone or inferred
    _, readings = _read(rows, records, zone)
    ordered = sorted((each.at, each.tick) for each in readings)
    timeline = Timeline([at for at, _ in ordered], [tick for _, tick in ordered])
    untimed = ledger.ran.difference(timeline.ticks)
    owners = list(map(timeline.tick_at, records))
    narrated = Counter(filter(None, owners))
    strays = [at for at, tick in zip(records, owners, strict=True) if not tick]
    unsure = {*_between_neighbours(readings, narrated, strays), *_nearly_as_near(timeline, records, narrated)}
    for row in (row for row in rows if row.tick not in narrated):
        near = (each.record for each in _readings(row, records, zone) if each.record is not None)
        if any(narrated[owners[record] or 0] != 1 for record in near):
            unsure.add(row.tick)
    return ByTime(timeline, untimed, inferred, unsure=unsure)


def _nearly_as_near(timeline: Timeline, records: Sequence[float], narrated: Container[int]) -> Iterator[int]:
    """The ticks without a record that have a neighbour's lying well out toward them.

    Where narrations come long after their rows, each is nearest to the next tick, and every gap is misplaced.
    """
    for at in records:
        if 0 < (after := bisect_left(timeline.times, at)) < len(timeline.times):
            (near, _), (far, tick) = sorted(
                (abs(timeline.times[row] - at), timeline.ticks[row]) for row in (after - 1, after)
            )
            if tick not in narrated and near <= MARGIN and far < _CLEARLY_NEARER * near:
                yield tick


def _rows(ledger: Ledger) -> Iterator[_Row]:
    """In the order of the ticks. That of the lines may be the order of the times as they are written."""
    for tick in sorted(ledger.ticks):
        yield from (_Row(tick, at) for at in ledger.times(tick))


def _nearest(times: Sequence[float], moment: float) -> int | None:
    place = bisect_left(times, moment)
    if place == len(times) or (place and moment - times[place - 1] <= times[place] - moment):
        place -= 1
    return place if place >= 0 and abs(times[place] - moment) <= MARGIN else None


def _readings(row: _Row, records: Sequence[float], zone: tzinfo | None) -> Iterator[_Reading]:
    for each in (row.at.tzinfo,) if row.at.tzinfo else (UTC, zone) if zone else (UTC,):
        at = row.at.replace(tzinfo=each).timestamp()
        record = _nearest(records, at)
        worth = 0 if record is None else 1 - abs(records[record] - at) / MARGIN / 2
        yield _Reading(row.tick, at, each is zone, record, worth)


def _step(before: _Reading, after: _Reading) -> float:
    """What `after` adds to a reading of the ledger that ends in `before`."""
    worth = after.worth - _SWITCH * (before.is_local != after.is_local)
    back = before.at - after.at
    if before.tick == after.tick:
        worth -= min(before.worth, after.worth) + _STRETCH * (abs(back) > LONGEST_TICK)
    elif before.record == after.record:  # so that it never pays to move a tick onto its neighbour's record
        worth -= max(before.worth, after.worth)
    # Going back would let later ticks use the same records again, and the further, the more of them.
    if back > (LONGEST_TICK if before.tick == after.tick else _IN_ORDER):
        worth -= _DISORDER * (1 + min(back, _FURTHEST_ZONE) / _HOUR)
    return worth


def _read(
    rows: Sequence[_Row], records: Sequence[float], zone: tzinfo | None
) -> tuple[float, list[_Reading]]:
    """The best reading of all rows and its worth, by Viterbi's algorithm. UTC wins a tie."""
    # For each reading of a row: the worth of the best path to it, and which reading of the last row that has.
    layers = [[(each.worth, 0, each) for each in _readings(rows[0], records, zone)]]
    for row in rows[1:]:
        layer = []
        for each in _readings(row, records, zone):
            worths = [worth + _step(before, each) for worth, _, before in layers[-1]]
            layer.append((max(worths), worths.index(max(worths)), each))
        layers.append(layer)
    worths = [worth for worth, _, _ in layers[-1]]
    place, path = worths.index(max(worths)), []
    for layer in reversed(layers):
        _, place, reading = layer[place]
        path.append(reading)
    return max(worths), path[::-1]


def _infer_zone(rows: Sequence[_Row], records: Sequence[float]) -> tzinfo | None:
    if all(row.at.tzinfo for row in rows) or not records:
        return None
    plain, in_utc = _read(rows, records, None)
    is_in_order = all(after.at >= before.at - _IN_ORDER for before, after in pairwise(in_utc))
    stated = {row.at.utcoffset() for row in rows}
    zone, (worth, path) = max(
        ((each, _read(rows, records, each)) for each in _ZONES), key=lambda each: each[1][0]
    )
    if worth - plain < (_IF_STATED if zone.utcoffset(None) in stated else _TO_INFER):
        return None
    # Ticks that keep a steady beat fit the records nearly as well in any zone, with the gaps elsewhere.
    matched = [(old, new) for old, new in zip(in_utc, path, strict=True) if old.record is not None]
    if is_in_order and plain > 0.75 * worth and 2 * sum(new.is_local for _, new in matched) > len(matched):
        raise NoVerdict(f"the ledger's times fit the records both in UTC and in {zone}; give --timezone")
    return zone


def _between_neighbours(
    readings: Sequence[_Reading], narrated: Container[int], strays: Sequence[float]
) -> Iterator[int]:
    """The ticks without a record that have a stray one between the narrated ticks around them."""
    since, waiting = -inf, list[_Reading]()
    for each in (*readings, None):
        if each and each.tick not in narrated:
            waiting.append(each)
            continue
        until = each.at if each else inf
        for gap in waiting:
            first = bisect_left(strays, max(since, gap.at - _FURTHEST_ZONE))
            if first < len(strays) and strays[first] <= min(until, gap.at + _FURTHEST_ZONE):
                yield gap.tick
        since, waiting = until, []
