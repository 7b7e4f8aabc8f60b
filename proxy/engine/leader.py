"""Which process delivers. One at a time holds the outbox's lock, and only that one has workers.

`serve` holds the lock for as long as it runs. Any other process that has a write takes it while it is free,
and gives it up when a `serve` asks for it. A change of leader is as safe as a crash: the next one looks for
the records of whatever was in flight.
"""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager, suppress
from pathlib import Path

from outbox.files import LeaderBusy, OutboxError, explained, has_leader, is_lead_wanted, yielding_lock
from proxy.engine.sweeper import Pruner, Sweeper
from proxy.engine.worker import Workers
from proxy.tasks import Supervisor

_POLL = 0.1
# A send that outlasts this is left to the next leader.
_STOP_GRACE = 2.0


class Leader:
    """What runs only in the leading process. The server adds its own loops to `supervisor`."""

    def __init__(self, workers: Workers, supervisor: Supervisor) -> None:
        self.workers = workers
        self.supervisor = supervisor
        pruner = Pruner(workers.outbox, now=workers.now)
        self.sweeper = Sweeper(workers, pruner)
        for loop in (self.sweeper.run(), pruner.run(), workers.upstream.probe_while_down()):
            supervisor.start(loop)

    async def stop(self, *, grace: float) -> None:
        """Send nothing more, give what is in flight `grace` seconds, and leave the rest open."""
        await self.workers.drain(grace)
        await self.supervisor.stop()
        await self.workers.stop()


@asynccontextmanager
async def leading(workers: Workers) -> AsyncIterator[Leader]:
    async with Supervisor() as supervisor:
        leader = Leader(workers, supervisor)
        with workers.running():
            try:
                yield leader
            finally:
                await leader.stop(grace=0)


class Standby:
    """Leads for as long as nobody else does or wants to."""

    def __init__(
        self,
        path: Path,
        may_lead: Callable[[], Awaitable[bool]],
        lead: Callable[[], AbstractAsyncContextManager[Leader]],
    ) -> None:
        self._path = path
        self._may_lead = may_lead
        self._lead = lead
        self._leader: Leader | None = None
        self._leading = AsyncExitStack()
        self._changing = asyncio.Lock()
        self._task = asyncio.create_task(self._run())

    async def aclose(self) -> None:
        async with self._changing:  # so that no change is cancelled halfway
            self._task.cancel()
        await asyncio.wait([self._task])
        await self._give_up()

    async def take_over(self) -> None:
        """Raises `OutboxError`."""
        if self._leader:
            return
        async with self._changing, AsyncExitStack() as stack:
            if self._leader or self._task.done() or has_leader(self._path) or is_lead_wanted(self._path):
                return
            if not await self._may_lead():  # such a process must not keep taking the lock
                return
            with suppress(LeaderBusy):
                with explained(self._path):
                    stack.enter_context(yielding_lock(self._path))
                # Asked again under the lock, since a `serve` may have changed the settings just now.
                if await self._may_lead():
                    self._leader = await stack.enter_async_context(self._lead())
                    self._leading = stack.pop_all()

    async def _run(self) -> None:
        while True:
            await asyncio.sleep(_POLL)
            with suppress(OutboxError):  # the next write is told of it
                if self._leader and (is_lead_wanted(self._path) or not self._leader.supervisor.is_alive):
                    await self._give_up()
                await self.take_over()

    async def _give_up(self) -> None:
        async with self._changing, self._leading:
            if self._leader:
                await self._leader.stop(grace=_STOP_GRACE)
                self._leader = None
