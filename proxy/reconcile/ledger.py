"""One snapshot of a ledger, sorted into ticks. Blocking code."""

import os
import stat
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from proxy.duckbrain.jsonl import Flaw, Row, TooManyFlaws, as_utf8, loads, objects
from proxy.reconcile import events
from proxy.reconcile.events import Claim

STANDARD_INPUT = Path("-")
LARGEST_LEDGER = 2**30
# Lines that are unreadable, or hold an object that is no ledger's row.
MOST_JUNK = 1000
# Ticks further apart than this do not belong to one run of ticks.
LONGEST_JUMP = 10_000
# A run with fewer ticks than this, beside a longer one, is taken for a mistyped number.
_SHORTEST_RUN = 3
_MOST_IDLE = 1_000_000
_READS = 5
_HEADER_BYTES = 2**20


class LedgerError(Exception):
    """The ledger cannot be read, or yields no tick. The message names the cause."""


class Header(NamedTuple):
    namespace: str | None
    # The ticks that have ended, or 0 if the header does not say.
    ticks_total: int


@dataclass
class Ledger:
    # The board events of each tick, unparsed since few are needed again. A tick with other rows has none.
    ticks: dict[int, list[bytes]] = field(default_factory=dict)
    # From the first tick to the last. More than one only if the numbers jump.
    runs: list[range] = field(default_factory=list)
    named_keys: dict[int, list[str]] = field(default_factory=dict)
    claims: list[Claim] = field(default_factory=list)
    rows: int = 0
    # The lines of the rows that have no tick, or tick 0.
    without_tick: list[int] = field(default_factory=list)
    # Lines that may hide a tick.
    unreadable: list[Flaw] = field(default_factory=list)
    header: Header | None = None

    def events(self, tick: int) -> list[Row]:
        return [loads(raw) for raw in self.ticks.get(tick, ())]

    @property
    def tick_in_flight(self) -> int | None:
        """The last tick, unless the header shows that another has followed it."""
        last = self.runs[-1][-1]
        return last if self.header and self.header.ticks_total <= last else None


def read_ledger(path: Path) -> Ledger:
    """The ledger at `path` or on standard input, and the header beside it. Raises `LedgerError`."""
    try:
        header = None if path == STANDARD_INPUT else _read_header(path.parent / "board.jsonl")
        ledger = parse_ledger(_snapshot(path))
    except OSError as error:
        raise LedgerError(f"cannot read the ledger {error.filename or path}: {error.strerror}") from None
    except LedgerError as error:
        raise LedgerError(
            f"the ledger {'on standard input' if path == STANDARD_INPUT else path} {error}"
        ) from None
    ledger.header = header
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
        rows = objects(as_utf8(file.read(_HEADER_BYTES)), [], is_row=lambda _: False, most_flaws=MOST_JUNK)
    first = None
    with suppress(TooManyFlaws):
        first = next(rows, None)
    row = first[2] if first else {}
    namespace = row.get("namespace")
    return Header(
        namespace if isinstance(namespace, str) else None, events.as_tick(row.get("ticks_total")) or 0
    )


def parse_ledger(data: bytes) -> Ledger:
    """Raises `LedgerError`, whose message completes "the ledger …"."""
    ledger = Ledger()
    try:
        first_lines = _sort_rows(ledger, as_utf8(data))
    except TooManyFlaws:
        first = "; line {} {}".format(*ledger.unreadable[0]) if ledger.unreadable else ""
        raise LedgerError(f"has over {MOST_JUNK:,} lines that are no rows of a ledger{first}") from None
    if not ledger.ticks:
        raise LedgerError(f"yields no tick: {_why_no_tick(ledger)}")
    _find_runs(ledger, first_lines)
    return ledger


def _sort_rows(ledger: Ledger, data: bytes) -> list[int]:
    """Gives the first line of each tick, in the order of `ledger.ticks`."""
    ticks, first_lines, strays = ledger.ticks, [], 0
    for line, raw, row in objects(data, ledger.unreadable, is_row=events.is_row, most_flaws=MOST_JUNK):
        ledger.rows += 1
        tick = row.get("tick_number")
        is_usual = type(tick) is int and tick > 0
        if tick is None or not is_usual:
            tick = events.tick_of(row)
            if tick is None:
                ledger.without_tick.append(line)
                strays += not (events.is_row(row) or "tick" in row)
                if strays > MOST_JUNK:
                    raise TooManyFlaws
                continue
        if (board := ticks.get(tick)) is None:
            board = ticks[tick] = []
            first_lines.append(line)
        if is_usual or events.is_board_event(row):
            board.append(raw)
            if events.may_name_a_record(row, raw):
                levels = events.levels_of(row)
                if named := events.named_keys(levels, tick):
                    ledger.named_keys[tick] = list(dict.fromkeys(ledger.named_keys.get(tick, []) + named))
                ledger.claims += events.claims(levels, tick, line)
    return first_lines


def _why_no_tick(ledger: Ledger) -> str:
    if ledger.unreadable:
        line, cause = ledger.unreadable[0]
        return f"line {line} {cause}"
    if ledger.rows:
        return f"none of its {ledger.rows} rows has a tick_number, tick, detail.tick or detail.tick_number"
    return "it is empty"


def _find_runs(ledger: Ledger, first_lines: list[int]) -> None:
    runs: list[list[int]] = []
    previous = -LONGEST_JUMP
    for tick in sorted(ledger.ticks):
        if tick - previous > LONGEST_JUMP:
            runs.append([])
        runs[-1].append(tick)
        previous = tick
    longest = max(runs, key=len)
    lines = dict(zip(ledger.ticks, first_lines, strict=True)) if len(runs) > 1 or previous >= 2**53 else {}
    for run in runs:
        if run[-1] < 2**53 and (run is longest or len(run) >= _SHORTEST_RUN):
            ledger.runs.append(range(run[0], run[-1] + 1))
            continue
        for tick in run:
            del ledger.ticks[tick]
            cause = (
                f"has the tick number {tick:.20g}, far from all others"
                if tick < 2**53
                else "has an absurd tick"
            )
            ledger.unreadable.append(Flaw(lines[tick], cause))
    ledger.unreadable.sort()
    if not ledger.runs:
        raise LedgerError(f"yields no tick: {_why_no_tick(ledger)}")
    if sum(map(len, ledger.runs)) - len(ledger.ticks) > _MOST_IDLE:
        raise LedgerError(f"skips over {_MOST_IDLE:,} tick numbers, so these are not numbers of ticks")
