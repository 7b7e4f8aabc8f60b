"""Finds the open entries that nobody is delivering: after a start, and after another process's change."""

import asyncio
from functools import partial

from outbox.edits import Edits
from outbox.errors import OutboxError
from outbox.queries import Queries
from outbox.states import State
from outbox.store import Outbox
from proxy.delivery.courier import Courier
from proxy.delivery.holds import monotonic
from proxy.delivery.logs import log
from proxy.delivery.repeats import CREDIT_LIFE

# A command that writes beside the server waits this long for each of its entries to be noticed.
_POLL = 0.1
# A delivery hands over to the next of its key, so the full round only catches what a fault has stranded.
_ROUND = 30.0
_PAGE = 1000


class Sweeper:
    def __init__(self, outbox: Outbox, courier: Courier) -> None:
        self._outbox = outbox
        self._courier = courier

    async def run(self) -> None:
        """Runs for ever. It outlasts a failing disk; any other error is a defect and ends it."""
        seen, next_round, failing = None, 0.0, False
        while True:
            try:
                version, paused = await self._outbox.read(
                    lambda each: (each.outside_version(), each.is_paused())
                )
                self._courier.link.set_paused(paused)
                is_round = monotonic() >= next_round
                if seen not in (None, version):
                    self._courier.dispatcher.refresh()
                    self._courier.link.recovered()
                if is_round or version != seen or self._courier.desk.needs_sweep:
                    self._courier.desk.needs_sweep = False
                    await self._sweep()
                    seen = version
                if is_round:
                    next_round = monotonic() + _ROUND
                    self._courier.readers.forget_idle()
                    self._courier.link.pacer.forget_idle()
                    before = self._courier.janitor.believed_time() - CREDIT_LIFE
                    await self._outbox.write(partial(Edits.expire_credits, before=before))
                failing = False
            except OutboxError as error:
                if not failing:
                    log.error("sweeper.held", cause=str(error))
                failing = True
            await asyncio.sleep(_POLL)

    async def _sweep(self) -> None:
        # Sent entries first: they cost only reads, and hold up their keys.
        for state in (State.POSTED, State.UNKNOWN, State.PENDING):
            after = 0
            while page := await self._outbox.read(
                partial(Queries.drivable, state=state, after=after, limit=_PAGE)
            ):
                for entry_id, namespace, credential_id in page:
                    self._courier.dispatcher.enqueue(entry_id, (namespace, credential_id))
                after = page[-1][0]
