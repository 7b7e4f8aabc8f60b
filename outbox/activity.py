"""What became of the writes of each recent minute, and when DuckBrain was down. Triggers keep the counts."""

from typing import NamedTuple

from outbox.queries import Topic


class Period(NamedTuple):
    """The writes that were recorded from `start` on, by what they have become since."""

    start: int
    confirmed: int = 0
    # Open or parked.
    waiting: int = 0
    rejected: int = 0
    discarded: int = 0
    # From recording to confirming, in seconds: for all of the confirmed together, and for the slowest.
    seconds: float = 0.0
    slowest: float = 0.0
    # The minutes in which DuckBrain was seen to be down.
    minutes_down: int = 0


class Activity(Topic):
    def periods(self, count: int, minutes: int, *, now: float) -> list[Period]:
        """The last `count` of so many `minutes` each, oldest first. The last one is under way."""
        first = int(now // 60 // minutes) - count + 1
        starts = [place * minutes for place in range(first, first + count)]
        sql = """SELECT sum(confirmed), max(sum(recorded - confirmed - rejected - discarded), 0),
            sum(rejected), sum(discarded), sum(seconds), max(slowest), sum(is_down)
            FROM activity WHERE minute >= ? AND minute < ?"""
        sums = (self._rows(sql, [start, start + minutes])[0] for start in starts)
        return [
            Period(start * 60, *(each or 0 for each in row)) for start, row in zip(starts, sums, strict=True)
        ]

    def note_outage(self, at: float) -> None:
        self._db.execute(
            "INSERT INTO activity (minute, is_down) VALUES (?, 1) ON CONFLICT DO UPDATE SET is_down = 1",
            [int(at // 60)],
        )
