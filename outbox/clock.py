"""Measures durations across processes and restarts, although the wall clock can be set.

A *step* is a change of the wall clock that the monotonic one does not share: the clock was set, or the host
was suspended. *Steady time* is the time of day less all steps so far, and so passes like the monotonic clock.

Dates are stored as the wall clock gave them. Timers (an entry's due time, a retry token, a waiter) are stored
in steady time, and queries take and give them as times of day by the clock of the moment. Each commit begins
by noting a step that is new. A reader sees the same step without that, so nothing depends on a running proxy.
A time that meets a timer must be taken in the same transaction, since a step may come while that waits.

The monotonic clock starts anew with the host, so a step across the host's own restart cannot be seen.
"""

import json
import time
from contextlib import suppress
from functools import cache, lru_cache
from pathlib import Path
from typing import NamedTuple, Self

from outbox.entry import Entry

SETTING = "clock"
# Seconds. The two clocks are never read at quite the same moment.
LEAST_STEP = 1.0
_STEPS_KEPT = 100


def uptime() -> float:
    return time.monotonic()


def offset() -> float:
    """The wall clock less the monotonic one."""
    return time.time() - time.monotonic()


@cache
def boot_id() -> str:
    """Only Linux tells. Elsewhere a restart of the host counts as a step, if the uptime doesn't show it."""
    with suppress(OSError):
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return ""


class Step(NamedTuple):
    # When it was noted, in steady time, and the id of the last entry that was recorded before that.
    at: float
    last_id: int
    # `Clock.lead` before it.
    lead: float


class Clock(NamedTuple):
    """Each `now` is the time of day."""

    boot_id: str | None = None
    # The monotonic clock and `offset()` when this was noted.
    uptime: float = 0.0
    offset: float = 0.0
    # By how much the wall clock is ahead of steady time: the sum of all steps.
    lead: float = 0.0
    steps: tuple[Step, ...] = ()

    def to_json(self) -> str:
        return json.dumps(self)

    @staticmethod
    @lru_cache(maxsize=4)
    def from_json(text: str | None) -> "Clock":
        if text is None:
            return Clock()
        *rest, steps = json.loads(text)
        return Clock(*rest)._replace(steps=tuple(Step(*each) for each in steps))

    def is_current(self) -> bool:
        return self._is_of_this_boot() and abs(offset() - self.offset) < LEAST_STEP

    def _is_of_this_boot(self) -> bool:
        return self.boot_id == boot_id() and bool(self.boot_id or self.uptime <= uptime())

    def updated(self, *, last_id: int) -> Self:
        """With the step or the restart of the host that has come since."""
        fresh = self._replace(boot_id=boot_id(), uptime=uptime(), offset=offset())
        if not self._is_of_this_boot():
            return fresh
        step = Step(fresh.uptime + self.offset - self.lead, last_id, self.lead)
        return fresh._replace(
            lead=self.lead + fresh.offset - self.offset, steps=(*self.steps, step)[-_STEPS_KEPT:]
        )

    def steady(self, at: float) -> float:
        """For a time by the wall clock as it is set now."""
        return at - self.lead

    def age(self, entry: Entry, now: float) -> float:
        """One that is dated in the future is from before a step that was not seen, and is no new one."""
        lead = next((each.lead for each in self.steps if entry.id <= each.last_id), self.lead)
        return abs(self.steady(now) - (entry.created_at - lead))

    def at_the_earliest(self, entry: Entry, at: float) -> float:
        """One of the entry's times by the clock as it is set now, which may have been set back since."""
        return at + min([0, *(self.lead - each.lead for each in self.steps if entry.id <= each.last_id)])

    def earliest(self, seconds: float, now: float) -> float:
        """Whatever was dated in the last so many seconds has this time of day or a later one."""
        since = self.steady(now) - seconds
        return since + min([self.lead, *(each.lead for each in self.steps if each.at > since)])
