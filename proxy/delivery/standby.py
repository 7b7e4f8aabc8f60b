"""Drives an outbox for as long as nobody else does, and yields to a `serve` that starts."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack, suppress

from outbox.errors import OutboxError, explained
from outbox.locks import DriverBusy, has_driver, is_driver_wanted, standby_lock
from outbox.store import Outbox
from proxy.delivery.courier import Courier
from proxy.delivery.driver import Driver, drive
from proxy.delivery.policy import Policy
from proxy.duckbrain.client import Client

_POLL = 0.1
# A send that outlasts this is left to the next driver, which looks for its record as after a crash.
_STOP_GRACE = 2.0


class Standby:
    """`connect` gives what to drive with. It is asked again under the lock, as `serve` can rebind."""

    def __init__(self, outbox: Outbox, connect: Callable[[], Awaitable[tuple[Client, Policy]]]) -> None:
        self._outbox = outbox
        self._connect = connect
        self._driver: Driver | None = None
        self._driving = AsyncExitStack()
        self._changing = asyncio.Lock()
        self._task = asyncio.create_task(self._run())

    @property
    def courier(self) -> Courier | None:
        return self._driver.courier if self._driver and not self._driver.courier.dispatcher.stopped else None

    async def aclose(self) -> None:
        async with self._changing:  # so that no change is cancelled halfway
            self._task.cancel()
        await asyncio.wait([self._task])
        await self._give_up()

    async def take_over(self) -> None:
        """Drive, unless another process does or wants to. Raises `OutboxError`."""
        if self._driver:
            return
        path = self._outbox.path
        async with self._changing, AsyncExitStack() as stack:
            if self._driver or self._task.done() or has_driver(path) or is_driver_wanted(path):
                return
            await self._connect()  # a process that cannot drive must not keep taking the lock
            with suppress(DriverBusy):
                with explained(path):
                    stack.enter_context(standby_lock(path))
                self._driver = await stack.enter_async_context(drive(self._outbox, *await self._connect()))
                self._driving = stack.pop_all()

    async def _run(self) -> None:
        while True:
            await asyncio.sleep(_POLL)
            with suppress(OutboxError):  # the next write is told of it
                if self._driver and (is_driver_wanted(self._outbox.path) or not self._driver.is_alive):
                    await self._give_up()
                await self.take_over()

    async def _give_up(self) -> None:
        async with self._changing, self._driving:
            if self._driver:
                await self._driver.stop(grace=_STOP_GRACE)
                self._driver = None
