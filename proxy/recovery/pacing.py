"""Keeps the checks to their share of DuckBrain, and of the proxy's own time."""

import asyncio
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

from outbox.edits import Edits
from outbox.store import Outbox
from proxy.delivery.holds import monotonic
from proxy.duckbrain.reads import Get
from proxy.duckbrain.replies import Reply

T = TypeVar("T")
Breathe = Callable[[], None]

# Just under a quarter, so that no minute has more than that.
_SHARE = 0.24
# While the callers have used up half the limit, there is next to nothing to spare.
_SHARE_WHEN_SCARCE = 0.02
_LONGEST_REST = 60.0
# Seconds of work between two rests. Python runs one thread at a time, so a live write may wait that long.
_SPELL = 0.001


class Throttle:
    def __init__(self) -> None:
        # Seconds between two requests, from the rate limit that DuckBrain last announced.
        self._gap = 0.0
        self._free_at = 0.0

    async def take(self, requests: int = 1) -> None:
        await asyncio.sleep(self._free_at - monotonic())
        self._free_at = monotonic() + requests * self._gap

    async def get(self, get: Get, target: str, max_bytes: int) -> Reply:
        await self.take()
        began = monotonic()
        try:
            reply = await get(target, max_bytes)
            if limit := reply.number("x-ratelimit-limit"):
                self._gap = 60 / (limit * (_SHARE_WHEN_SCARCE if reply.is_limit_half_used else _SHARE))
            return reply
        finally:
            # DuckBrain is one process, and each read is a scan. So the share holds for its time as well.
            rest = min((monotonic() - began) * (1 / _SHARE - 1), _LONGEST_REST)
            self._free_at = monotonic() + max(self._gap, rest)


class _Cancelled(Exception):
    pass


class Pace:
    """Runs the work on files and on the outbox. `rest` is its pause for each second of that work."""

    def __init__(self, *, rest: float = 0.0, batch: int = 5000) -> None:
        self._rest = rest
        # Rows to a transaction, so that live writes never wait long for the lock.
        self.batch = batch

    async def run(self, work: Callable[[Breathe], T]) -> T:
        """On a thread. `work` calls its argument often, which rests, and ends it if this is cancelled."""
        cancelled, since = threading.Event(), [0.0]

        def breathe() -> None:
            if self._rest and (worked := time.thread_time() - since[0]) >= _SPELL:
                cancelled.wait(worked * self._rest)
                since[0] = time.thread_time()
            if cancelled.is_set():
                raise _Cancelled

        def begin() -> T:
            since[0] = time.thread_time()
            return work(breathe)

        thread = asyncio.ensure_future(asyncio.to_thread(begin))
        try:
            return await asyncio.shield(thread)
        finally:
            cancelled.set()
            # Its connection must be closed before the outbox is.
            with suppress(Exception):
                await thread

    async def write(self, outbox: Outbox, change: Callable[[Edits], T]) -> T:
        """One of many transactions. The caller syncs them with a later one."""
        began = monotonic()
        result = await outbox.write(change, synced=False)
        await asyncio.sleep(min((monotonic() - began) * self._rest, 1))
        return result
