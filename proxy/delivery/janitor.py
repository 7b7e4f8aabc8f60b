"""Prunes the outbox in the background: now and then for age, and at once when it has grown."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from outbox.bounds import Bounds, remembered
from outbox.errors import OutboxError
from outbox.pruning import prune_some
from outbox.queries import Queries
from outbox.states import State
from outbox.store import Outbox
from proxy.delivery.holds import monotonic
from proxy.delivery.lines import line_of
from proxy.delivery.logs import log

_LONGEST_PAUSE = 60.0
# The file can pass its bound by about this fraction before it is pruned.
_SLACK = 1 / 32
# A clock that has jumped ahead is believed once it has stayed there for so many seconds.
_JUMP_LASTS = 300.0


class Janitor:
    def __init__(self, outbox: Outbox, *, now: Callable[[], float]) -> None:
        self._outbox = outbox
        self._bounds = Bounds()
        self._now = now
        # The believed time of day less the monotonic clock, and since when the wall clock has been ahead.
        self._offset: float | None = None
        self._ahead_since: float | None = None
        self._grown = 0
        self._due = asyncio.Event()

    def believed_time(self) -> float:
        """The time to measure ages by, so that a clock which is briefly ahead makes nothing expire."""
        if self._offset is None:
            return 0.0
        at = monotonic()
        offset = self._now() - at
        if self._ahead_since is None:
            self._ahead_since = at
        if offset <= self._offset + 1 or at - self._ahead_since >= _JUMP_LASTS:
            self._offset, self._ahead_since = offset, None
        return at + self._offset

    def note_growth(self, size: int) -> None:
        self._grown += size
        if self._grown > self._bounds.max_size * _SLACK:
            self._due.set()

    async def run(self) -> None:
        """Runs for ever."""
        is_shrunk = True
        while True:
            self._grown = 0
            self._due.clear()
            pruned = 0
            with suppress(OutboxError):  # the sweeper reports a failing disk
                self._bounds, last_used = await self._outbox.read(_bounds_and_last_use)
                if self._offset is None:  # the clock may be ahead at the start too
                    self._offset = min(self._now(), last_used or self._now()) - monotonic()
                prune = partial(prune_some, bounds=self._bounds, now=self.believed_time(), line_of=line_of)
                while some := await self._outbox.write(prune):
                    pruned += some
                if pruned or not is_shrunk:
                    is_shrunk = await self._outbox.shrink()
            if pruned:
                log.info("outbox.pruned", entries=pruned)
            with suppress(TimeoutError):
                async with asyncio.timeout(min(max(self._bounds.history / 2, 1), _LONGEST_PAUSE)):
                    await self._due.wait()


def _bounds_and_last_use(queries: Queries) -> tuple[Bounds, float]:
    return remembered(queries), max(queries.last_time(state) or 0 for state in State)
