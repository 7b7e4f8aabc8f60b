"""Lays out the picture of an hour or a day. Each period is one unit wide, and each panel is 100 high."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from outbox.activity import Activity, Period
from outbox.queries import Queries

# From the bottom of a bar to its top.
SERIES = ("confirmed", "waiting", "rejected", "discarded")
# Of the panel's height. One refusal among thousands of writes must still show.
_THINNEST = 3


class Chart(NamedTuple):
    span: str
    minutes: int
    periods: list[Period]
    total: Period
    # What the top of each panel stands for.
    most_writes: float
    most_seconds: float
    # SVG paths: for each of SERIES, and `mean`, `slowest` and `outage`.
    paths: dict[str, str]


def charts(queries: Queries, *, now: float) -> list[Chart]:
    activity = Activity(queries)
    return [
        _chart(span, minutes, activity.periods(count, minutes, now=now))
        for span, count, minutes in (("hour", 60, 1), ("day", 48, 30))
    ]


def _chart(span: str, minutes: int, periods: list[Period]) -> Chart:
    start, *columns = zip(*periods, strict=True)
    total = Period(start[0], *map(sum, columns))._replace(slowest=max(each.slowest for each in periods))
    most_writes = _round_up(max(sum(getattr(each, name) for name in SERIES) for each in periods) or 1)
    most_seconds = _round_up(total.slowest or 1)

    paths, floors = {}, [0.0] * len(periods)
    for name in SERIES:
        heights = _heights((getattr(each, name) for each in periods), most_writes)
        paths[name] = _bars(heights, floors)
        floors = [floor + height for floor, height in zip(floors, heights, strict=True)]
    floors = [0.0] * len(periods)
    means = (each.seconds / (each.confirmed or 1) for each in periods)
    paths["mean"] = _bars(_heights(means, most_seconds), floors)
    paths["slowest"] = _bars(_heights((each.slowest for each in periods), most_seconds), floors)
    paths["outage"] = "".join(f"M{at} 100h1V-9h-1z" for at, each in enumerate(periods) if each.minutes_down)
    return Chart(span, minutes, periods, total, most_writes, most_seconds, paths)


def _heights(values: Iterable[float], most: float) -> list[float]:
    return [max(100 * value / most, _THINNEST) if value else 0 for value in values]


def _bars(heights: Sequence[float], floors: Sequence[float]) -> str:
    return "".join(
        f"M{at}.1 {100 - floors[at]:.0f}h.8V{100 - floors[at] - height:.0f}h-.8z"
        for at, height in enumerate(heights)
        if height
    )


def _round_up(value: float) -> float:
    power = 10.0 ** math.floor(math.log10(value))
    return next(step * power for step in (1, 1.5, 2, 3, 4, 5, 6, 8, 10) if step * power >= value)
