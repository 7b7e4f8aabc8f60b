"""Numbers of ticks or lines, in few words."""

from collections.abc import Iterable
from itertools import groupby

_MOST_SPANS = 12


def spans(numbers: Iterable[int]) -> str:
    """Rising numbers as `1, 4-6`, cut short if that is long."""
    runs = [
        [number for _, number in run]
        for _, run in groupby(enumerate(numbers), lambda pair: pair[1] - pair[0])
    ]
    shown = ", ".join(f"{run[0]}-{run[-1]}" if run[1:] else str(run[0]) for run in runs[:_MOST_SPANS])
    more = sum(map(len, runs[_MOST_SPANS:]))
    return f"{shown} and {more:,} more" if more else shown
