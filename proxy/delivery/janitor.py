"""Prunes the outbox in the background: now and then for age, and at once when it has grown."""

import asyncio
from collections.abc import Callable
from contextlib import suppress

from outbox.bounds import Bounds, prune_some, remembered
from outbox.errors import OutboxError
from outbox.store import Outbox
from proxy.delivery.logs import log

_LONGEST_PAUSE = 60.0
# The file can pass its bound by about this fraction before it is pruned.
_SLACK = 1 / 32


class Janitor:
    def __init__(self, outbox: Outbox, *, now: Callable[[], float]) -> None:
        self._outbox = outbox
        self._bounds = Bounds()
        self._now = now
        self._grown = 0
        self._due = asyncio.Event()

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
                self._bounds = await self._outbox.read(remembered)
                while some := await self._outbox.write(
                    lambda edits: prune_some(edits, self._bounds, now=self._now())
                ):
                    pruned += some
                if pruned or not is_shrunk:
                    is_shrunk = await self._outbox.shrink()
            if pruned:
                log.info("outbox.pruned", entries=pruned)
            with suppress(TimeoutError):
                async with asyncio.timeout(min(max(self._bounds.retention / 2, 1), _LONGEST_PAUSE)):
                    await self._due.wait()
