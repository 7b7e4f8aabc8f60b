"""Reads a ledger: the JSON lines in which a project logs the events of its ticks. Blocking code.

Agents write these files freely, and no two agree. A row may give its tick under several names, as a number
or a run id, and within a `detail` that is wrapped in JSON or base64. The first half of this file reads one
row, and the second sorts the rows into ticks.

What always holds:

- A line that cannot be read is listed as unreadable, since it may hide a tick. It costs no other row.
- What a ledger says that it has written to DuckBrain is only a `Claim`, and never proof of a record.
"""

import base64
import math
import os
import re
import stat
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime, tzinfo
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from proxy.duckbrain.failures import NoVerdict
from proxy.duckbrain.files import Flaw, Row, TooManyFlaws, as_utf8, loads, objects
from proxy.reconcile.keys import identity, is_run_id, run_number, run_time, without_suffix

STANDARD_INPUT = Path("-")
LARGEST_LEDGER = 2**30
# Lines that are unreadable, or hold an object that is no ledger's row.
MOST_JUNK = 1000
# Ticks further apart than this do not belong to one stretch of ticks.
LONGEST_JUMP = 10_000
_HOUR = 3600
# Seconds. A tick that has been silent for longer has ended.
LONGEST_TICK = 3 * _HOUR
# A stretch with fewer ticks than this, beside a longer one, is taken for a mistyped number.
_SHORTEST_STRETCH = 3
_MOST_IDLE = 1_000_000
_READS = 5
_NAMES = ("namespace", "project")
_HEADER_BYTES = 2**20

_TYPED = ("event_type", "tick_number", "event", "action")
_ONLY_IN_A_ROW = ("event_type", "tick_number", "detail", "timestamp", "ts", "kind", "board", "board_id")
_TICK_FIELDS = ("tick_number", "tick")
_RUN_FIELDS = (*_TICK_FIELDS, "tick_id", "tick_name", "scheduler_tick")
_KEY_FIELDS = ("key", "chain_key", "narration_key")
_CLAIMED_KEYS = ("key", "tick_key", "key_written", "canonical_key")
_CLAIMED_IDS = ("id", "write_id", "tick_write_id", "post_id")
_MOST_WRAPPINGS = 4
_SHORTEST_NAME = 7

_DIGITS = re.compile(r"\s*(\d{1,100})\s*", re.ASCII)
_BASE64 = re.compile(r"(?:ey|ew|In)[A-Za-z0-9+/_\s-]{6,}={0,2}\s*")
# The value of a member with `tick` in its name, or else the end of `key` or the middle of `duckbrain`, also
# inside a JSON string. Starting with one literal byte makes the search quick.
_TICK_OR_RECORD = re.compile(rb'k(?:(?<=tick)\w*+\\*+": *+[\\"]*+([\w.-]++)|ey["\\]|brain)')
_ESCAPED_LETTER = re.compile(rb"u00[67]")
# A claim may go on in prose, and may give only the start of an id.
_CLAIMED_KEY = re.compile(r"\s*(/[^\s,;()]+)")
_CLAIMED_ID = re.compile(r"\s*([0-9a-f]{8}(?:-[0-9a-f]{4}){0,3}(?:-[0-9a-f]{12})?)\b", re.IGNORECASE)


class LedgerError(NoVerdict):
    """The ledger cannot be read, or yields no tick. The message names the cause."""


# One row


class Claim(NamedTuple):
    """A ledger's word that a write landed. It gives a key or an id."""

    tick: int
    line: int
    field: str
    value: str
    is_id: bool


def _is_row(row: Row) -> bool:
    return any(name in row for name in _ONLY_IN_A_ROW)


def detail_of(row: Row) -> Any:
    """The detail without its layers of JSON and base64: an object, text, or whatever else it holds."""
    detail = row.get("detail")
    for _ in range(_MOST_WRAPPINGS):
        if not isinstance(detail, str) or (inner := _unwrapped(detail)) is None:
            break
        detail = inner
    return detail


def _unwrapped(text: str) -> Any:
    with suppress(ValueError):
        if text.lstrip().startswith(("{", '"')):
            return loads(text)
        if _BASE64.fullmatch(text):
            return loads(base64.urlsafe_b64decode(f"{text}==").decode())
    return None


def _as_tick(value: object) -> int | None:
    """Tick 0 marks bootstrap rows, and a run id is no tick."""
    if isinstance(value, str):
        value = (digits := _DIGITS.fullmatch(value)) and int(digits[1])
    elif isinstance(value, float) and value.is_integer():
        value = int(value)
    return value if type(value) is int and value > 0 else None


def tick_of(row: Row) -> int | None:
    tick = _as_tick(row.get("tick_number")) or _as_tick(row.get("tick"))
    if tick is None and isinstance(detail := detail_of(row), dict):
        return _as_tick(detail.get("tick")) or _as_tick(detail.get("tick_number"))
    return tick


def _numbers_of(levels: tuple[Row, ...]) -> set[int]:
    return {tick for level in levels for name in _TICK_FIELDS if (tick := _as_tick(level.get(name)))}


def _run_of(levels: tuple[Row, ...]) -> str | None:
    values = [each[name] for name in _RUN_FIELDS for each in levels[::-1] if type(each.get(name)) is str]
    return next(filter(is_run_id, values), None)


def run_names(row: Row) -> list[str]:
    """What it gives in a run id's place, in a shape that is neither that of one nor of a word or a number."""
    values = (each.get(name) for each in levels_of(row) for name in _RUN_FIELDS)
    texts = (each for each in values if isinstance(each, str) and len(each) >= _SHORTEST_NAME)
    return [each for each in texts if not (each.isalpha() or is_run_id(each))]


def _is_bootstrap(row: Row) -> bool:
    """Whether it is about the board itself, and so belongs to no tick."""
    is_tick_zero = any(row.get(name) in (0, "0") for name in _TICK_FIELDS)
    return is_tick_zero or str(row.get("event_type")).startswith("board_")


def _stated_time(row: Row) -> object:
    return row.get("timestamp") or row.get("ts")


def time_of(row: Row) -> datetime | None:
    return _as_time(_stated_time(row))


def _as_time(value: object) -> datetime | None:
    """Without a zone if it is given without: ledgers then mean UTC or local time, from row to row."""
    with suppress(ValueError, OverflowError, OSError):
        if isinstance(value, str):
            moment = datetime.fromisoformat(value.strip().upper().replace("/", "-").replace(" UTC", "Z"))
            return moment if 1970 < moment.year < 9999 else None
        # Since the epoch, in seconds or thousandths.
        if isinstance(value, int | float) and 1e9 < value < 1e13:
            return datetime.fromtimestamp(value / 1000 if value > 1e11 else value, UTC)
    return None


def seconds(moment: datetime) -> float:
    """Since the epoch, with UTC for a missing zone."""
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()


def _is_board_event(row: Row) -> bool:
    """Every row of h3's shape is one. The older shape, with only `tick`, has to show that it is."""
    if "tick" not in row or any(name in row for name in _TYPED) or row.get("task_id"):
        return True
    kinds = (row.get(name) for name in ("kind", "type", "category"))
    return any(isinstance(kind, str) and "board" in kind.lower() for kind in kinds) or any(
        row.get(name) is not None for name in ("board", "board_id", "card")
    )


def _may_name_a_record(row: Row, raw: bytes) -> bool:
    """False only if the row has no named key, no claim and one tick, which spares parsing most details."""
    found = _TICK_OR_RECORD.findall(raw)
    if not found or not found[0] or found.count(found[0]) < len(found) or _ESCAPED_LETTER.search(raw):
        return True
    detail = row.get("detail")
    # Base64 hides the names, also from inside a JSON string.
    return type(detail) is str and detail.lstrip().startswith(("ey", "ew", "In", '"'))


def levels_of(row: Row) -> tuple[Row, ...]:
    """The places where an event's fields may stand, the nearer first."""
    detail = detail_of(row)
    return (detail, row) if isinstance(detail, dict) else (row,)


def keys_named_in(levels: tuple[Row, ...], tick: int | str) -> list[str]:
    """The keys that the event gives as its tick's own."""
    values = (level.get(name) for level in levels for name in _KEY_FIELDS)
    return [key for key in values if isinstance(key, str) and key[:1] == "/" and str(tick) in key.split("/")]


def claims_in(levels: tuple[Row, ...], tick: int, line: int) -> Iterator[Claim]:
    """Only dedicated fields count: prose often names a key to say that it is absent."""
    for level in levels:
        fields = [("duckbrain_tick_key", False), ("duckbrain_post_id", True)]
        found = [(name, level[name], is_id) for name, is_id in fields if name in level]
        if isinstance(inner := level.get("duckbrain"), dict):
            found += [
                (f"duckbrain.{name}", value, name in _CLAIMED_IDS)
                for name, value in inner.items()
                if name in _CLAIMED_KEYS or name in _CLAIMED_IDS
            ]
        for name, value, is_id in found:
            if isinstance(value, str) and (said := (_CLAIMED_ID if is_id else _CLAIMED_KEY).match(value)):
                yield Claim(tick, line, name, said[1], is_id)


# The whole ledger


class Header(NamedTuple):
    namespace: str | None
    # The ticks that have ended, or 0 if the header does not say.
    ticks_total: int
    # The project's name, and when its latest tick ran.
    title: str | None
    last_tick_at: datetime | None


class RunRow(NamedTuple):
    line: int
    raw: bytes
    run_id: str
    # The number that this row, or another of its run, gives.
    tick: int | None


@dataclass
class Ledger:
    # The board events of each tick, unparsed since few are needed again. A tick with other rows has none.
    ticks: dict[int, list[bytes]] = field(default_factory=dict)
    # From the first tick to the last. More than one only if the numbers jump.
    stretches: list[range] = field(default_factory=list)
    named_keys: dict[int, list[str]] = field(default_factory=dict)
    claims: list[Claim] = field(default_factory=list)
    rows: int = 0
    # The lines of the rows that have no tick, or tick 0.
    without_tick: list[int] = field(default_factory=list)
    # Lines that may hide a tick.
    unreadable: list[Flaw] = field(default_factory=list)
    header: Header | None = None
    # The rows that have a run id.
    run_rows: list[RunRow] = field(default_factory=list)
    # The tick of each run id. Empty unless run ids are ticks, as in `with_runs`.
    run_ids: dict[str, int] = field(default_factory=dict)
    # The lines of the rows that show work, and have neither a number nor a run id.
    unplaced: list[int] = field(default_factory=list)
    # The lines of the rows that give two numbers.
    disputed: list[int] = field(default_factory=list)
    # The ticks that have another tick's row between two of their own.
    interrupted: set[int] = field(default_factory=set)
    # The line on which the last numbered tick begins.
    last_begun: int = 0
    # When its file was last written, if it has one.
    changed_at: float | None = field(default=None, compare=False)

    def events(self, tick: int) -> list[Row]:
        return [loads(raw) for raw in self.ticks.get(tick, ())]

    def times(self, tick: int) -> list[datetime]:
        """Those of its events, or else that of its run id."""
        times = list(filter(None, map(time_of, self.events(tick))))
        run_id = None if times else self.first_run_ids.get(tick)
        return list(filter(None, [run_time(run_id)])) if run_id else times

    def tick_in_flight(self, now: float, zone: tzinfo | None = None) -> int | None:
        """The last tick, unless another has followed it or it has long been silent.

        A time far ahead of `now` is a slip, or shows a clock that was set back. It keeps no tick in flight.
        """
        later = self.later_runs
        tick = self.run_ids.get(later[-1].run_id) if later else self.last_number
        if not tick or (self.header and self.header.ticks_total > tick and not later):
            return None
        if self.changed_at and abs(now - self.changed_at) > LONGEST_TICK:
            return None
        if not (ages := [_ages(at, now, zone) for at in self.times(tick)]):
            # A time that cannot be read, such as 01/02/2026, leaves only the file's.
            is_dated = self.changed_at and any(map(_stated_time, self.events(tick)))
            return tick if self.header or is_dated else None
        # The file's own time vouches for an event that is dated ahead.
        earliest = -math.inf if self.changed_at else -LONGEST_TICK
        return tick if any(least <= LONGEST_TICK and most >= earliest for least, most in ages) else None

    @cached_property
    def ran(self) -> set[int]:
        """The ticks that have a board event."""
        return set(filter(self.ticks.get, self.ticks))

    @cached_property
    def later_runs(self) -> list[RunRow]:
        """The rows of runs that have no number to themselves, and follow the last numbered tick."""
        return [
            row
            for row in self.run_rows
            if row.line > self.last_begun
            and (row.tick is None or self.run_ids.get(row.run_id) == run_number(row.run_id))
        ]

    @cached_property
    def numbered(self) -> list[range]:
        """`stretches`, less the ticks that have only a run id."""
        unnumbered = {tick for run_id, tick in self.run_ids.items() if tick == run_number(run_id)}
        return [each for each in self.stretches if each[0] not in unnumbered]

    @property
    def bounds(self) -> tuple[int, int]:
        """The first tick and the last."""
        return self.stretches[0][0], self.stretches[-1][-1]

    @property
    def last_number(self) -> int:
        return self.numbered[-1][-1] if self.numbered else 0

    @cached_property
    def first_run_ids(self) -> dict[int, str]:
        return {tick: run_id for run_id, tick in reversed(self.run_ids.items())}

    @cached_property
    def with_runs(self) -> "Ledger":
        """With each run as one tick, under the first number that it has to itself, or its time."""
        if self.run_ids or not self.run_rows:
            return self
        numbers: dict[tuple[int, str], int] = {}
        taken: set[int] = set()
        for _, _, run_id, tick in self.run_rows:
            if tick in self.ticks and tick not in taken and identity(run_id) not in numbers:
                numbers[identity(run_id)] = tick
                taken.add(tick)
        number_of = _number_of_run(numbers)
        ticks = {tick: list(rows) for tick, rows in self.ticks.items()}
        view = replace(
            self, ticks=ticks, named_keys=dict(self.named_keys), claims=list(self.claims), run_ids={}
        )
        for line, raw, run_id, number in self.run_rows:
            tick = view.run_ids[run_id] = number_of(run_id) or run_number(run_id)
            before = number if number in self.ticks else None  # a stray number is no tick
            if tick != before:
                if before:
                    ticks[before].remove(raw)
                ticks.setdefault(tick, []).append(raw)
            levels = levels_of(loads(raw))
            view.note_keys(tick, keys_named_in(levels, run_id))
            view.claims += claims_in(levels, tick, line) if number is None else ()
        # A run that was started again may narrate under the id that it first had.
        for run_id, tick in list(view.run_ids.items()):
            view.run_ids.setdefault(without_suffix(run_id), tick)
        view.stretches = self.stretches + [
            range(tick, tick + 1) for tick in sorted(ticks.keys() - self.ticks.keys())
        ]
        placed = {row.line for row in self.run_rows}
        view.without_tick = [line for line in self.without_tick if line not in placed]
        return view

    def note_keys(self, tick: int, named: list[str]) -> None:
        if named:
            self.named_keys[tick] = list(dict.fromkeys(self.named_keys.get(tick, []) + named))


def _ages(at: datetime, now: float, zone: tzinfo | None) -> tuple[float, float]:
    """The least and the most. A time without a zone means UTC or local time, which may be any."""
    age = now - seconds(at)
    if at.tzinfo is None and zone is None:
        return age - 12 * _HOUR, age + 14 * _HOUR
    local = now - at.replace(tzinfo=at.tzinfo or zone).timestamp()
    return min(age, local), max(age, local)


def read_ledger(path: Path) -> Ledger:
    """The ledger at `path` or on standard input, and the header beside it. Raises `LedgerError`."""
    try:
        header = None if path == STANDARD_INPUT else _read_header(path.parent / "board.jsonl")
        ledger = parse_ledger(_snapshot(path))
        ledger.header = header
        ledger.changed_at = path.stat().st_mtime if path != STANDARD_INPUT and path.is_file() else None
    except OSError as error:
        raise LedgerError(f"cannot read the ledger {error.filename or path}: {error.strerror}") from None
    except LedgerError as error:
        raise LedgerError(
            f"the ledger {'on standard input' if path == STANDARD_INPUT else path} {error}"
        ) from None
    return ledger


def _snapshot(path: Path) -> bytes:
    """Ledgers are rewritten in place, so a read counts only if the file stood still during it."""
    source = 0 if path == STANDARD_INPUT else path
    for _ in range(_READS):
        with open(source, "rb", closefd=source is path) as file:
            before = os.fstat(file.fileno())
            data = b"" if before.st_size > LARGEST_LEDGER else file.read(LARGEST_LEDGER + 1)
            after = os.fstat(file.fileno())
        if max(before.st_size, len(data)) > LARGEST_LEDGER:
            raise LedgerError(f"is over {LARGEST_LEDGER // 2**30} GiB")
        can_read_again = source is path and stat.S_ISREG(before.st_mode)
        if not can_read_again or (before.st_size, before.st_mtime_ns) == (after.st_size, after.st_mtime_ns):
            return data
    raise LedgerError("kept changing while it was read; try again")


def _read_header(path: Path) -> Header | None:
    if not path.is_file():
        return None
    with path.open("rb") as file:
        data = as_utf8(file.read(_HEADER_BYTES))
    row: Row = {}
    with suppress(TooManyFlaws, StopIteration):
        _, _, row = next(objects(data, [], is_row=lambda _: False, most_flaws=MOST_JUNK))
    namespace, title = (each if isinstance(each, str) else None for each in map(row.get, _NAMES))
    return Header(namespace, _as_tick(row.get("ticks_total")) or 0, title, _as_time(row.get("last_tick")))


def parse_ledger(data: bytes) -> Ledger:
    """Raises `LedgerError`, whose message completes "the ledger …"."""
    ledger = Ledger()
    try:
        first_lines = _sort_rows(ledger, as_utf8(data))
    except TooManyFlaws:
        first = "; line {} {}".format(*ledger.unreadable[0]) if ledger.unreadable else ""
        raise LedgerError(f"has over {MOST_JUNK:,} lines that are no rows of a ledger{first}") from None
    if ledger.ticks:
        _find_stretches(ledger, first_lines)
        _number_run_rows(ledger)
        return ledger
    if ledger.run_rows:
        return ledger.with_runs
    raise LedgerError(f"yields no tick: {_why_no_tick(ledger)}")


def _sort_rows(ledger: Ledger, data: bytes) -> list[int]:
    """Gives the first line of each tick, in the order of `ledger.ticks`."""
    ticks, first_lines, strays, previous = ledger.ticks, [], 0, None
    for line, raw, row in objects(data, ledger.unreadable, is_row=_is_row, most_flaws=MOST_JUNK):
        ledger.rows += 1
        tick = row.get("tick_number")
        is_usual = type(tick) is int and tick > 0
        if tick is None or not is_usual:
            tick = tick_of(row)
            if tick is None:
                _note_unnumbered(ledger, line, raw, row)
                strays += not (_is_row(row) or "tick" in row)
                if strays > MOST_JUNK:
                    raise TooManyFlaws
                continue
        if (board := ticks.get(tick)) is None:
            board = ticks[tick] = []
            first_lines.append(line)
        elif tick != previous:
            ledger.interrupted.add(tick)
        previous = tick
        if is_usual or _is_board_event(row):
            board.append(raw)
            if _may_name_a_record(row, raw):
                levels = levels_of(row)
                ledger.note_keys(tick, keys_named_in(levels, tick))
                ledger.claims += claims_in(levels, tick, line)
                if len(_numbers_of(levels)) > 1:
                    ledger.disputed.append(line)
                if run_id := _run_of(levels):
                    ledger.run_rows.append(RunRow(line, raw, run_id, tick))
    ledger.last_begun = first_lines[-1] if first_lines else 0
    return first_lines


def _note_unnumbered(ledger: Ledger, line: int, raw: bytes, row: Row) -> None:
    ledger.without_tick.append(line)
    if run_id := _run_of(levels_of(row)):
        ledger.run_rows.append(RunRow(line, raw, run_id, None))
    elif not _is_bootstrap(row):
        ledger.unplaced.append(line)


def _number_run_rows(ledger: Ledger) -> None:
    """A row with only a run id is an event of the tick that another row gives for that run."""
    numbers: dict[tuple[int, str], int] = {}
    for _, _, run_id, tick in ledger.run_rows:
        if tick in ledger.ticks:
            numbers.setdefault(identity(run_id), tick)
    number_of = _number_of_run(numbers)
    for place, row in enumerate(ledger.run_rows):
        if row.tick is None and (tick := number_of(row.run_id)):
            ledger.ticks[tick].append(row.raw)
            ledger.run_rows[place] = row._replace(tick=tick)


def _number_of_run(numbers: dict[tuple[int, str], int]) -> Callable[[str], int | None]:
    """A run with no number of its own has that of the first run which differs from it only by a suffix."""
    by_time = {time: tick for (time, _), tick in reversed(numbers.items())}
    return lambda run_id: numbers.get(identity(run_id)) or by_time.get(run_number(run_id))


def _why_no_tick(ledger: Ledger) -> str:
    if ledger.unreadable:
        line, cause = ledger.unreadable[0]
        return f"line {line} {cause}"
    if ledger.rows:
        return f"none of its {ledger.rows} rows has a tick_number, tick, detail.tick or detail.tick_number"
    return "it is empty"


def _find_stretches(ledger: Ledger, first_lines: list[int]) -> None:
    stretches: list[list[int]] = []
    previous = -LONGEST_JUMP
    for tick in sorted(ledger.ticks):
        if tick - previous > LONGEST_JUMP:
            stretches.append([])
        stretches[-1].append(tick)
        previous = tick
    longest = max(stretches, key=len)
    lines = (
        dict(zip(ledger.ticks, first_lines, strict=True)) if len(stretches) > 1 or previous >= 2**53 else {}
    )
    for stretch in stretches:
        if stretch[-1] < 2**53 and (stretch is longest or len(stretch) >= _SHORTEST_STRETCH):
            ledger.stretches.append(range(stretch[0], stretch[-1] + 1))
            continue
        for tick in stretch:
            del ledger.ticks[tick]
            cause = (
                f"has the tick number {tick:.20g}, far from all others"
                if tick < 2**53
                else "has a tick number that is too large"
            )
            ledger.unreadable.append(Flaw(lines[tick], cause))
    ledger.unreadable.sort()
    if not ledger.stretches:
        raise LedgerError(f"yields no tick: {_why_no_tick(ledger)}")
    if sum(map(len, ledger.stretches)) - len(ledger.ticks) > _MOST_IDLE:
        raise LedgerError(f"skips over {_MOST_IDLE:,} tick numbers, so these are not numbers of ticks")
