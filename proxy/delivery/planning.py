"""Chooses the reads that confirm a batch of keys soonest, by what reads have cost so far. No I/O.

Any read costs DuckBrain one scan of the namespace, and a listing costs some more for each row. So one wide
listing is best while it has few rows, and otherwise a few narrow ones, or a read by id for a key that has
no neighbour.
"""

import math
from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple

from proxy.duckbrain.reads import common_prefix

# A listing with fewer rows costs about a scan, and so says nothing of what a row costs.
_FEW_ROWS = 500
_MOST_PREFIXES = 256
_FASTEST_RISE = 1.5


class Read(NamedTuple):
    # How many of the keys it is for, in their order. One alone is read by id.
    keys: int
    prefix: str
    # The rows beyond which narrower reads would have been quicker. None for a read by id.
    most_rows: int | None = None


class Costs:
    """Of one namespace, in seconds. A wait for the rate limit counts too, and so favours fewer reads."""

    def __init__(self) -> None:
        self._scan: float | None = None
        self._reads = 0
        self._row = 40e-6  # August's, until one has been measured
        # A prefix that has not been listed is taken for narrow. `most_rows` bounds what that can cost.
        self._rows: dict[str, float] = {}

    def learn(self, prefix: str | None, rows: int, seconds: float, *, is_cut: bool = False) -> None:
        """`prefix` is None for a read by id. `is_cut` if the listing was left unfinished at `rows`."""
        self._reads += 1
        if rows < _FEW_ROWS:
            # A read that queued behind writes took their time too, so only a lasting rise counts.
            self._scan = min(seconds, _FASTEST_RISE * (self._scan or seconds))
        elif self._scan and self._reads == 2:
            # The first read often queues so. Taken at its word, it would make rows seem cheap for good.
            self._scan = min(self._scan, max(seconds - rows * self._row, seconds / 2))
        elif self._scan is not None and seconds > self._scan:
            # One slow scan must not pass for dear rows: a listing that is avoided is never measured again.
            self._row = min((self._row + (seconds - self._scan) / rows) / 2, _FASTEST_RISE * self._row)
        if prefix is not None and (is_cut or rows >= _FEW_ROWS):
            if len(self._rows) >= _MOST_PREFIXES:
                self._rows.clear()
            self._rows[prefix] = 2 * rows if is_cut else rows

    def rule_out(self, prefix: str) -> None:
        """It has more rows than one listing may hold."""
        self._rows[prefix] = math.inf

    def plan(self, keys: Sequence[str], *, token: float = 0) -> list[Read]:
        """`keys` are sorted. While tokens are scarce, each read also costs the seconds that one takes."""
        return self._best(keys, max(((self._scan or 0) + token) / self._row, _FEW_ROWS))[1]

    def _best(self, keys: Sequence[str], rows_in_a_scan: float, depth: int = 0) -> tuple[float, list[Read]]:
        """With their cost, in scans."""
        prefix = common_prefix(keys)
        if len(keys) == 1:
            return 1, [Read(1, prefix)]
        groups = [list(group) for _, group in groupby(keys, lambda key: key[len(prefix) : len(prefix) + 1])]
        if len(groups) == 1 or depth > _MOST_PREFIXES:  # no prefix tells them apart
            groups = [[key] for key in keys]
        parts = [self._best(group, rows_in_a_scan, depth + 1) for group in groups]
        apart, rows = sum(cost for cost, _ in parts), self._rows.get(prefix, 0)
        if (together := 1 + rows / rows_in_a_scan) > apart:
            return apart, [read for _, reads in parts for read in reads]
        # A listing whose size is known is read to its end, even if it has grown a little.
        most_rows = math.ceil(max((apart - 1) * rows_in_a_scan, 1.5 * rows))
        return together, [Read(len(keys), prefix, most_rows)]
