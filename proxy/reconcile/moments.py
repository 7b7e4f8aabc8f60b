"""A moment that can be held against times of day, although the wall clock may be set in between."""

import time
from typing import NamedTuple, Self


class Moment(NamedTuple):
    time: float
    monotonic: float

    @classmethod
    def now(cls) -> Self:
        return cls(time.time(), time.monotonic())

    @property
    def offset(self) -> float:
        """It changes only when the wall clock is set, or the host is suspended or started anew."""
        return self.time - self.monotonic

    def elapsed(self) -> float:
        return time.monotonic() - self.monotonic

    def earliest(self) -> float:
        """Whatever has been dated since this moment has this time of day or a later one."""
        return min(self.time, time.time() - self.elapsed())
