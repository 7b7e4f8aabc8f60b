"""Looks for damage to the outbox before a write has to find it.

Damage is noted in a file beside the outbox, since other processes can't be told of it through the outbox.
"""

import asyncio
import itertools
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from outbox.files import OutboxError, note_damage
from outbox.store import Outbox
from proxy.logs import log
from proxy.tasks import Supervisor, cancel

# What a removed file held can be saved only while the process lives, so this look is frequent.
_FILES_EVERY = 0.1
_PAGES_EVERY = 60.0
_ROUNDS_FOR_A_LARGE_ONE = 60


@asynccontextmanager
async def scrubbing(outbox: Outbox, supervisor: Supervisor) -> AsyncIterator[None]:
    """Only for the leader."""
    note_damage(outbox.path, None)
    tasks = [supervisor.start(_watch_files(outbox)), supervisor.start(_read_pages(outbox))]
    try:
        yield
    finally:
        await cancel(*tasks)
        with suppress(OutboxError):
            await outbox.check_in_place()


async def _watch_files(outbox: Outbox) -> None:
    told = None
    while True:
        await asyncio.sleep(_FILES_EVERY)
        with suppress(OutboxError):
            await outbox.check_in_place()
        if outbox.damage and not told:
            told = outbox.damage
            note_damage(outbox.path, told)
            log.critical("outbox.damaged", cause=str(told))


async def _read_pages(outbox: Outbox) -> None:
    for number in itertools.count():
        with suppress(OutboxError):
            await outbox.check_intact(whatever_its_size=number % _ROUNDS_FOR_A_LARGE_ONE == 0)
        await asyncio.sleep(_PAGES_EVERY)
