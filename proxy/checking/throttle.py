"""Keeps the checks to their share of DuckBrain."""

import asyncio

from proxy.delivery.holds import monotonic
from proxy.duckbrain.reads import Get
from proxy.duckbrain.replies import Reply

# Just under a quarter, so that no minute has more than that.
_SHARE = 0.24
# While the callers have used up half the limit, there is next to nothing to spare.
_SHARE_WHEN_SCARCE = 0.02
_LONGEST_REST = 60.0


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
