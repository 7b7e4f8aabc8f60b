"""Marks the minutes in which DuckBrain was down, for the picture of the last hour and day."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from outbox.activity import Activity
from outbox.errors import OutboxError
from outbox.store import Outbox
from proxy.delivery.link import Link


@asynccontextmanager
async def marking_outages(outbox: Outbox, link: Link) -> AsyncIterator[None]:
    async def mark() -> None:
        while True:
            changes = link.changed.times_fired
            if link.silence:
                with suppress(OutboxError):  # the diagnosis tells of that
                    await outbox.write(lambda edits: Activity(edits).note_outage(time.time()), lazily=True)
            if changes == link.changed.times_fired:
                await link.changed.wait(60.01 - time.time() % 60 if link.silence else None)

    marking = asyncio.create_task(mark())
    try:
        yield
    finally:
        marking.cancel()
        await asyncio.wait([marking])
