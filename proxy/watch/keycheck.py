"""Judges the key of a write as a census would judge it afterwards."""

import asyncio
import stat
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import structlog

from proxy.duckbrain.body import Refusal
from proxy.reconcile.keys import Family, Fit
from proxy.reconcile.ledger import LedgerError, parse_ledger
from proxy.watch.findings import Findings, LedgerKeys
from proxy.watch.metrics import ProjectMetrics
from proxy.watch.settings import Watch

log = structlog.get_logger()

_TAIL = 128 * 1024
_PATIENCE = 1.0


class WrongKey(NamedTuple):
    # Printable ASCII of a bounded length, and so fit for a header.
    advice: str
    is_refused: bool

    def refusal(self) -> Refusal:
        return Refusal(400, "WRONG_KEY", self.advice)


class KeyCheck:
    def __init__(self, watch: Watch, metrics: ProjectMetrics) -> None:
        self._project = watch.project
        self._about = watch.about
        self._action = watch.wrong_key
        self._policy = watch.project.key_policy()
        self._metrics = metrics
        self._from_census = LedgerKeys()
        self._highest: dict[Family, int] = {}
        self._reading: asyncio.Task[LedgerKeys] | None = None

    def learn(self, findings: Findings) -> None:
        self._from_census, self._highest = findings.ledger_keys, findings.highest

    async def __call__(self, key: str) -> WrongKey | None:
        """None for a key that is to be left alone. Only one that looks misfiled ever waits."""
        filing = None if self._action == "allow" else self._policy.locate(key)
        if not filing or filing.fit is not Fit.MISFILED or not self._project.covers(filing.tick):
            return None
        known = (self._from_census, await self._from_tail())
        highest_tick = max((each.highest_tick for each in known if each.highest_tick), default=filing.tick)
        if filing.tick > highest_tick or any(key in each.named for each in known):
            return None

        right = self._policy.key_to_write(filing.tick, self._highest)
        self._metrics.wrong_keys[self._action].inc()
        log.warning(
            "key.misfiled",
            **self._about,
            key=key[:200],
            right_key=right[:200],
            action=self._action,
        )
        advice = f"this key does not count for tick {filing.tick}; write it under {ascii(right[:300])[1:-1]}"
        return WrongKey(advice, is_refused=self._action == "refuse")

    async def _from_tail(self) -> LedgerKeys:
        """An event can name its own key, and is usually appended just before the write."""
        if self._project.events is None:
            return LedgerKeys()
        with suppress(TimeoutError):
            async with asyncio.timeout(_PATIENCE):
                if self._reading:  # one that is under way may have begun before the event was appended
                    await asyncio.wait([self._reading])
                if self._reading is None or self._reading.done():  # one thread at most, should the disk hang
                    self._reading = asyncio.create_task(asyncio.to_thread(_read_tail, self._project.events))
                return await asyncio.shield(self._reading)
        return LedgerKeys()


def _read_tail(path: Path) -> LedgerKeys:
    with suppress(OSError, LedgerError):
        file = path.stat()
        if stat.S_ISREG(file.st_mode):
            with path.open("rb") as ledger:
                ledger.seek(max(file.st_size - _TAIL, 0))
                return LedgerKeys.of(parse_ledger(ledger.read(_TAIL)))
    return LedgerKeys()
