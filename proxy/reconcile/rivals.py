"""Keeps a tick from being narrated twice, under two of its accepted keys.

The courier checks only the key that it writes. A narration can land under another one after the census,
and two runs can choose different families if a higher tick is narrated between their censuses.
"""

import asyncio
from collections.abc import AsyncIterator, Callable, Collection
from contextlib import ExitStack, asynccontextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from outbox.entry import Entry
from outbox.errors import unusable
from outbox.locks import named_lock
from proxy.delivery.errands import Errand, Result, Writer
from proxy.delivery.failures import NoVerdict, or_no_verdict
from proxy.delivery.holds import monotonic
from proxy.duckbrain.reads import Reads, common_prefix
from proxy.duckbrain.records import Record

_POLL = 0.02


@dataclass(frozen=True)
class UnlessNarrated:
    """A `Writer` that first looks for the errand's rivals, and takes turns with other commands to do so."""

    writer: Writer
    # Both take a namespace.
    reads: Callable[[str], Reads]
    unfinished: Callable[[str], list[Entry]]
    # The outbox that the commands share, if one is at hand.
    outbox: Path | None
    wait: float

    async def write(self, errand: Errand) -> Result:
        if not errand.rivals:
            return await self.writer.write(errand)
        async with turn_at_tick(errand, self.outbox, wait=self.wait):
            # The outbox first, since a narration moves from there to DuckBrain.
            for entry in await asyncio.to_thread(self.unfinished, errand.namespace):
                if entry.key in errand.rivals:
                    return Result(error=f"entry {entry.id} already has this tick, under {entry.key}")
            try:
                with or_no_verdict():
                    if await served_under(errand.rivals, self.reads(errand.namespace)):
                        return Result()
            except NoVerdict as error:
                return Result(error=f"the tick's other keys could not be checked: {error}")
            return await self.writer.write(errand)

    async def resume(self, entry: Entry) -> Result:
        return await self.writer.resume(entry)


async def served_under(keys: Collection[str], reads: Reads) -> list[Record]:
    """The live records. A namespace that wrongly lists nothing is caught by the courier's own look."""
    asked: tuple[str, ...] = ()
    found: dict[str, Record] = {}
    for prefix in sorted(common_prefix([key]) for key in keys):
        if not prefix.startswith(asked):
            asked += (prefix,)
            async for page in reads.pages(prefix):
                for record in page.records:
                    if record.key in keys and not await reads.is_deleted(record, page.reply.date):
                        found[record.id] = record
    return list(found.values())


@asynccontextmanager
async def turn_at_tick(errand: Errand, outbox: Path | None, *, wait: float) -> AsyncIterator[None]:
    """Keeps out the other processes that share `outbox`. A process may have one turn at a time."""
    with ExitStack() as stack:
        # A caller of the proxy may have no right to its outbox. Any other learns of that when it writes.
        with suppress(OSError):
            if outbox:
                take = stack.enter_context(named_lock(outbox, f"{errand.namespace}/{errand.tick}"))
                give_up = monotonic() + wait
                while not take():
                    if monotonic() >= give_up:
                        raise unusable(outbox, f"another command is still at tick {errand.tick}")
                    await asyncio.sleep(_POLL)
        yield
