"""Starts and stops the one process-wide driver of an outbox: its courier, sweeper, janitor and probe."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from functools import partial
from random import Random

import structlog

from outbox.bounds import Bounds, remember
from outbox.states import State
from outbox.store import Outbox
from proxy.delivery.binding import bind_for_serve
from proxy.delivery.courier import Courier
from proxy.delivery.holds import monotonic
from proxy.delivery.link import Link
from proxy.delivery.policy import Policy
from proxy.delivery.sweeper import Sweeper
from proxy.duckbrain.client import Client

log = structlog.get_logger()


class Driver:
    """Made by `drive`."""

    def __init__(self, courier: Courier, sweeper: Sweeper) -> None:
        self.courier = courier
        self._tasks = [
            asyncio.create_task(sweeper.run()),
            asyncio.create_task(courier.janitor.run()),
            asyncio.create_task(courier.link.probe_while_down()),
        ]

    @property
    def is_alive(self) -> bool:
        return not any(task.done() for task in self._tasks)

    async def died(self) -> BaseException | None:
        """Waits for a background task to fail, and gives its error."""
        done, _ = await asyncio.wait(self._tasks, return_when=asyncio.FIRST_COMPLETED)
        return next((task.exception() for task in done if not task.cancelled()), None)

    async def stop(self, *, grace: float) -> None:
        """Send nothing more, give what is in flight `grace` seconds, and leave the rest open."""
        courier, until = self.courier, monotonic() + grace
        courier.link.pacer.stop_sending()
        while self._has_work_in_flight() and (left := until - monotonic()) > 0:
            await courier.progressed.wait(left)
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        await courier.dispatcher.stop()
        await courier.desk.finish()
        await courier.readers.close()

    def _has_work_in_flight(self) -> bool:
        return self.courier.link.pacer.posts_in_flight > 0 or any(
            each.sending or (each.callers and each.entry and each.entry.state is State.POSTED)
            for each in self.courier.dispatcher.deliveries.values()
        )


@asynccontextmanager
async def drive(
    outbox: Outbox,
    client: Client,
    policy: Policy,
    *,
    rebind: bool = False,
    bounds: Bounds | None = None,
    now: Callable[[], float] = time.time,
    random: Random | None = None,
) -> AsyncIterator[Driver]:
    """Deliver the entries of `outbox`, which must have been opened with `drive=True`."""
    await outbox.write(partial(bind_for_serve, upstream=str(client.address), rebind=rebind))
    if bounds:  # only now, so that a start that is refused leaves the bounds as they were
        await outbox.write(partial(remember, bounds=bounds))
    courier = Courier(outbox, Link(client), policy, now=now, random=random or Random())
    driver = Driver(courier, Sweeper(outbox, courier))
    try:
        yield driver
    finally:
        await driver.stop(grace=0)
        courier.unsubscribe()
