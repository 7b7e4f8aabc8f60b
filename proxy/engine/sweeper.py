"""The leader's two rounds of the outbox. The sweeper starts open entries, and the pruner removes old ones.

The sweeper finds the entries that have no worker: after a start, and after another process's change.
"""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from outbox.edits import Edits
from outbox.entry import State, Update
from outbox.files import OutboxError
from outbox.queries import Queries
from outbox.retention import Bounds, prune_some, remembered
from outbox.store import Outbox
from proxy.duckbrain.lines import line_of
from proxy.engine.repeats import RETRY_TOKEN_LIFE
from proxy.engine.worker import Workers
from proxy.logs import log
from proxy.tasks import monotonic

# A command that writes beside the server waits this long for each of its entries to be noticed.
_POLL = 0.1
# A worker starts the next of its key, so the full round only catches what a fault has stranded.
_ROUND = 30.0
_PAGE = 1000
_LONGEST_PAUSE = 60.0
# The file can pass its bound by about this fraction before it is pruned.
_SLACK = 1 / 32
# A clock that has jumped ahead is believed once it has stayed there for so many seconds.
_JUMP_LASTS = 300.0


class Sweeper:
    def __init__(self, workers: Workers, pruner: "Pruner") -> None:
        # Set to have it sweep at its next poll.
        self.is_due = False
        self._outbox = workers.outbox
        self._workers = workers
        self._pruner = pruner

    async def run(self) -> None:
        """Runs for ever. It outlasts a failing disk; any other error is a defect and ends it."""
        seen, next_round, failing = None, 0.0, False
        while True:
            try:
                version, paused = await self._outbox.read(
                    lambda each: (each.outside_version(), each.is_paused())
                )
                self._workers.upstream.set_paused(paused)
                is_round = monotonic() >= next_round
                if seen not in (None, version):
                    self._workers.refresh()
                    self._workers.upstream.recovered()
                if is_round or version != seen or self.is_due:
                    self.is_due = False
                    await self._sweep()
                    seen = version
                if is_round:
                    next_round = monotonic() + _ROUND
                    self._workers.readers.forget_idle()
                    self._workers.upstream.limiter.forget_idle()
                    await self._outbox.write(partial(self._expire_tokens, self._pruner.believed_time()))
                failing = False
            except OutboxError as error:
                if not failing:
                    log.error("sweeper.held", cause=str(error))
                failing = True
            await asyncio.sleep(_POLL)

    def _expire_tokens(self, believed: float, edits: Edits) -> None:
        edits.expire_retry_tokens(before=min(believed, self._workers.now()) - RETRY_TOKEN_LIFE)

    async def _sweep(self) -> None:
        # Sent entries first: they cost only reads, and hold up their keys.
        for state in (State.POSTED, State.UNKNOWN, State.PENDING):
            after = 0
            while page := await self._outbox.read(
                partial(Queries.drivable, state=state, after=after, limit=_PAGE)
            ):
                for entry_id, namespace, credential_id in page:
                    self._workers.enqueue(entry_id, (namespace, credential_id))
                after = page[-1][0]


class Pruner:
    """Prunes now and then for age, and at once when the outbox has grown."""

    def __init__(self, outbox: Outbox, *, now: Callable[[], float]) -> None:
        self._outbox = outbox
        self._bounds = Bounds()
        self._now = now
        # The believed time of day less the monotonic clock, and since when the wall clock has been ahead.
        self._offset: float | None = None
        self._ahead_since: float | None = None
        self._grown = 0
        self._due = asyncio.Event()

    def believed_time(self) -> float:
        """The time to measure ages by, so that a clock which is briefly ahead makes nothing expire."""
        if self._offset is None:
            return 0.0
        at = monotonic()
        offset = self._now() - at
        if self._ahead_since is None:
            self._ahead_since = at
        if offset <= self._offset + 1 or at - self._ahead_since >= _JUMP_LASTS:
            self._offset, self._ahead_since = offset, None
        return at + self._offset

    def _note_growth(self, update: Update) -> None:
        if update.entry and update.action == "record":
            self._grown += update.entry.size
            if self._grown > self._bounds.max_size * _SLACK:
                self._due.set()

    async def run(self) -> None:
        """Runs for ever."""
        unsubscribe = self._outbox.subscribe(self._note_growth)
        try:
            await self._prune()
        finally:
            unsubscribe()

    async def _prune(self) -> None:
        is_shrunk = True
        while True:
            self._grown = 0
            self._due.clear()
            pruned = 0
            with suppress(OutboxError):  # the sweeper reports a failing disk
                self._bounds, last_used = await self._outbox.read(_bounds_and_last_use)
                if self._offset is None:  # the clock may be ahead at the start too
                    self._offset = min(self._now(), last_used or self._now()) - monotonic()
                prune = partial(prune_some, bounds=self._bounds, now=self.believed_time(), line_of=line_of)
                while some := await self._outbox.write(prune):
                    pruned += some
                if pruned or not is_shrunk:
                    is_shrunk = await self._outbox.shrink()
            if pruned:
                log.info("outbox.pruned", entries=pruned)
            with suppress(TimeoutError):
                async with asyncio.timeout(min(max(self._bounds.history / 2, 1), _LONGEST_PAUSE)):
                    await self._due.wait()


def _bounds_and_last_use(queries: Queries) -> tuple[Bounds, float]:
    return remembered(queries), max(queries.last_time(state) or 0 for state in State)
