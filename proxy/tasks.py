"""What concurrent code shares: a clock, a wake-up, the one back-off, and the owners of background tasks."""

import asyncio
from collections.abc import Coroutine
from contextlib import suppress
from typing import Any, Self, TypeVar

T = TypeVar("T")


class RetryLater(Exception):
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


def backoff(failures: int, *, first: float, longest: float, factor: float = 2) -> float:
    """The seconds to wait after so many failures in a row."""
    return min(first * factor ** min(failures - 1, 30), longest)


class Breaker:
    """An open circuit: while some trouble lasts, one request at a time may try, at growing intervals."""

    def __init__(self, cause: str, *, longest: float) -> None:
        self.cause = cause
        self._longest = longest
        self._tries = 0
        self._open()

    def _open(self) -> None:
        self._tries += 1
        self._until = monotonic() + backoff(self._tries, first=0.5, longest=self._longest)

    def prolong(self, cause: str, retry_after: float | None) -> None:
        self.cause = cause
        self._until = max(self._until, monotonic() + (retry_after or 0))

    def check(self) -> None:
        if self._until > monotonic():
            raise self.retry_later()

    def claim(self) -> None:
        """Take the next try, or raise `RetryLater`."""
        self.check()
        self._open()

    def retry_later(self) -> RetryLater:
        return RetryLater(self.cause, self._until - monotonic())


async def cancel(*tasks: "asyncio.Task[Any] | None") -> None:
    """Cancel the tasks, and wait until they have ended."""
    running = [task for task in tasks if task]
    for task in running:
        task.cancel()
    await asyncio.gather(*running, return_exceptions=True)


async def shielded(work: "asyncio.Future[T]") -> T:
    """As `asyncio.shield`, which from Python 3.14 on logs a traceback if the work fails after a cancel."""
    await asyncio.wait([work])
    return work.result()


class Supervisor:
    """Owns the background loops. If one fails they all end, so a process never runs with a part missing."""

    async def __aenter__(self) -> Self:
        self._group, is_open = asyncio.TaskGroup(), asyncio.Event()
        self._error: BaseException | None = None
        # A task of its own holds the group, since a failure cancels whichever task that is.
        self._task = asyncio.create_task(self._hold(is_open))
        await is_open.wait()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.stop()

    async def _hold(self, is_open: asyncio.Event) -> None:
        try:
            async with self._group:
                is_open.set()
                await asyncio.Future()
        except ExceptionGroup as failures:
            self._error = failures.exceptions[0]

    def start(self, loop: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        """Its owner may cancel the task, which the other loops outlast."""
        try:
            return self._group.create_task(loop)
        except RuntimeError:  # the loops have ended, as `failure` tells
            loop.close()
            return self._task

    @property
    def is_alive(self) -> bool:
        return not self._task.done()

    async def failure(self) -> BaseException | None:
        """Waits until the loops have ended, and gives the error that ended them."""
        await asyncio.wait([self._task])
        return self._error

    async def stop(self) -> None:
        await cancel(self._task)


class Detached:
    """Short work that must go on when whoever began it has left. A stop waits for it."""

    def __init__(self) -> None:
        self._pending: set[asyncio.Future[Any]] = set()

    def add(self, work: "asyncio.Future[T] | Coroutine[Any, Any, T]") -> "asyncio.Future[T]":
        future = asyncio.ensure_future(work)
        self._pending.add(future)
        future.add_done_callback(self._forget)
        return future

    def _forget(self, future: "asyncio.Future[Any]") -> None:
        self._pending.discard(future)
        if not future.cancelled():
            future.exception()  # whoever began it reports it, if they are still there

    async def finish(self) -> None:
        await asyncio.gather(*self._pending, return_exceptions=True)
