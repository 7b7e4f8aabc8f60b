"""Work that a request begins and that may outlast it: an action, a check, or a look at a tick.

A request waits a moment for its *job*, and then shows how far it has got. The page asks again until the job
has ended. A job has a key, so a form that is sent twice finds the job of its first sending.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable, Hashable
from typing import Generic, Self, TypeVar

import structlog

from outbox.files import OutboxError
from proxy.tasks import cancel

log = structlog.get_logger()

T = TypeVar("T")
# Seconds for which a request waits, before its page says that the job goes on.
PATIENCE = 2.0


class PageError(Exception):
    """Why a request gets a notice in place of its page. The message is that notice's text."""

    status, title = 500, "That has failed"


class BadInput(PageError):
    status, title = 400, "That cannot be done"


class NotFound(PageError):
    status = 404

    def __init__(self, what: str, why: str) -> None:
        super().__init__(why)
        self.title = f"There is no such {what}"


class Job(Generic[T]):
    def __init__(self, value: T, work: Callable[[Self], Awaitable[None]]) -> None:
        # What there is to show so far. `work` changes it.
        self.value = value
        self.error: PageError | OutboxError | None = None
        self.began_at = time.time()
        self.task = asyncio.create_task(self._run(work))

    async def _run(self, work: Callable[[Self], Awaitable[None]]) -> None:
        try:
            await work(self)
        except (PageError, OutboxError) as error:
            self.error = error
        except Exception as defect:
            log.exception("console.failed")
            self.error = PageError(f"It failed with {type(defect).__name__}; see the proxy's log.")

    @property
    def is_running(self) -> bool:
        return not self.task.done()

    async def awaited(self) -> Self:
        await asyncio.wait([self.task], timeout=PATIENCE)
        return self


class Jobs(dict[Hashable, Job[T]]):
    """The latest jobs of one kind, by key."""

    def __init__(self, most: int) -> None:
        self._most = most

    def start(self, key: Hashable, value: T, work: Callable[[Job[T]], Awaitable[None]]) -> Job[T]:
        """In place of any finished job with this key. Raises `BadInput`."""
        self.pop(key, None)
        if len(self) >= self._most:
            if not (idle := [name for name, each in self.items() if not each.is_running]):
                raise BadInput(f"{self._most} requests like this are under way. Wait for one to end.")
            del self[idle[0]]
        self[key] = Job(value, work)
        return self[key]

    async def stop(self) -> None:
        await cancel(*(each.task for each in self.values()))
