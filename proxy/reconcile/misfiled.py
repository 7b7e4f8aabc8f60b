"""Notices a narration under a key that does not count, as it is written.

`serve`, the bridge and the Python API all give a write to `vet`. It judges a key as a census would judge it
afterwards.
"""

import asyncio
import stat
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from functools import partial
from pathlib import Path

from outbox.entry import Operation
from proxy.duckbrain.write import Refusal, Write
from proxy.logs import log
from proxy.reconcile.child import LedgerKeys, RoundCensus
from proxy.reconcile.keys import Family, Fit
from proxy.reconcile.ledger import LARGEST_LEDGER, LedgerError, parse_ledger
from proxy.reconcile.project import Watch

# The check reads so much of the ledger's end, and waits so long for it.
_TAIL = 128 * 1024
_PATIENCE = 1.0


class KeyCheck:
    """For one project."""

    def __init__(self, watch: Watch, *, has_census: bool = True) -> None:
        self.watch = watch
        # Without a census, only the whole ledger tells which keys its events name.
        self._size = _TAIL if has_census else LARGEST_LEDGER
        self._patience = _PATIENCE if has_census else None
        self._project = watch.project
        self._policy = watch.project.key_policy()
        self._from_census = LedgerKeys()
        self._highest: dict[Family, int] = {}
        self._reading: asyncio.Task[LedgerKeys] | None = None

    def learn(self, census: RoundCensus) -> None:
        self._from_census, self._highest = census.ledger_keys, census.highest

    async def misfiled(self, key: str) -> tuple[int, str] | None:
        """The tick that a misfiled key is meant for, and the right key. No other key ever waits."""
        filing = self._policy.locate(key)
        if not filing or filing.fit is not Fit.MISFILED or not self._project.covers(filing.tick):
            return None
        known = (self._from_census, await self._from_tail())
        highest_tick = max((each.highest_tick for each in known if each.highest_tick), default=filing.tick)
        # A number beyond the ledger's highest tick is probably no tick at all.
        if filing.tick > highest_tick or any(key in each.named for each in known):
            return None
        return filing.tick, self._policy.key_to_write(filing.tick, self._highest)

    async def _from_tail(self) -> LedgerKeys:
        """An event can name its own key, and is usually appended just before the write.

        Writes that wait share a reading, and so go on in the order in which they came.
        """
        if self._project.events is None:
            return LedgerKeys()
        with suppress(TimeoutError):
            async with asyncio.timeout(self._patience):
                if self._reading:  # one that is under way may have begun before the event was appended
                    await asyncio.wait([self._reading])
                if self._reading is None or self._reading.done():  # one thread at most, should the disk hang
                    reading = asyncio.to_thread(_read_tail, self._project.events, self._size)
                    self._reading = asyncio.create_task(reading)
                return await asyncio.shield(self._reading)
        return LedgerKeys()


def _read_tail(path: Path, size: int) -> LedgerKeys:
    with suppress(OSError, LedgerError):
        file = path.stat()
        if stat.S_ISREG(file.st_mode):
            with path.open("rb") as ledger:
                ledger.seek(max(file.st_size - size, 0))
                return LedgerKeys.of(parse_ledger(ledger.read(min(size, file.st_size + _TAIL))))
    return LedgerKeys()


async def vet(
    checks: Iterable[KeyCheck], write: Write, count: Callable[[Watch], None] = lambda _: None
) -> str | None:
    """Gives a warning that names the right key, in ASCII that is fit for a header, or raises `Refusal`."""
    for check in checks if write.operation == Operation.CREATE else ():
        watch, action = check.watch, check.watch.wrong_key
        is_checked = watch.project.namespace == write.namespace and action != "allow"
        if is_checked and (misfiled := await check.misfiled(write.key)):
            tick, right = misfiled
            count(watch)
            log.warning(
                "key.misfiled", **watch.about, key=write.key[:200], right_key=right[:200], action=action
            )
            advice = f"this key does not count for tick {tick}; write it under {ascii(right[:300])[1:-1]}"
            if action == "refuse":
                raise Refusal(400, "WRONG_KEY", advice)
            return advice
    return None


def vet_alone(watches: Iterable[Watch]) -> Callable[[Write], Awaitable[str | None]]:
    """For a process that takes no census."""
    return partial(vet, [KeyCheck(each, has_census=False) for each in watches])
