"""How a delivery is told to come back later, and the back-off that entries with one trouble share."""

import asyncio
from contextlib import suppress

from outbox.causes import Cause, Code

PAUSED = Cause(Code.PAUSED, "delivery is paused; `duckbrain-proxy outbox resume` ends that")


class Held(Exception):
    """The step cannot be taken now. Nothing is known about the record that was not known before."""

    def __init__(self, cause: str, seconds: float) -> None:
        super().__init__(cause)
        self.cause = cause
        self.seconds = seconds


def monotonic() -> float:
    return asyncio.get_running_loop().time()


class Signal:
    """Wakes whoever is waiting at the moment."""

    def __init__(self) -> None:
        self.times_fired = 0
        self._event = asyncio.Event()

    def fire(self) -> None:
        self.times_fired += 1
        self._event.set()
        self._event.clear()

    async def wait(self, seconds: float | None) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self._event.wait()


class Backoff:
    """While a trouble lasts, lets one entry at a time try again, at growing intervals."""

    def __init__(self, cause: str, *, longest: float) -> None:
        self.cause = cause
        self._longest = longest
        self._interval = 0.5
        self.until = monotonic() + self._interval

    def prolong(self, cause: str, retry_after: float | None) -> None:
        self.cause = cause
        self.until = max(self.until, monotonic() + (retry_after or 0))

    def check(self) -> None:
        if (wait := self.until - monotonic()) > 0:
            raise Held(self.cause, wait)

    def claim(self) -> None:
        """Take the next try, or raise `Held`."""
        self.check()
        self._interval = min(self._interval * 2, self._longest)
        self.until = monotonic() + self._interval

    def held(self) -> Held:
        return Held(self.cause, self.until - monotonic())
