"""Observes what passes through, for the changes that the outbox does not protect.

All are counted. One that removes a known record is also recorded, before DuckBrain can act on it, or
recovery could take the removal for a loss and undo it. It counts as a deletion only once DuckBrain says
that it succeeded, and stays in doubt if there is no clear answer.

A switch of the active namespace is noted too, for the queued writes that name no namespace.
"""

import asyncio
import secrets
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial

from outbox.audit import Audit
from outbox.edits import Edits
from outbox.errors import OutboxError, unusable
from outbox.records import Records
from outbox.store import Outbox
from proxy.delivery.active import note_switch
from proxy.delivery.metrics import Metrics
from proxy.delivery.policy import Policy
from proxy.duckbrain import bypass
from proxy.duckbrain.bypass import Bypass
from proxy.duckbrain.replies import Reply

_LEAST_PATIENCE = 1.0


class Observer:
    def __init__(self, outbox: Outbox, metrics: Metrics, policy: Policy) -> None:
        self.outbox = outbox
        self.patience = max(policy.deadline, _LEAST_PATIENCE)
        self.unprotected = metrics.counter(
            "unprotected_writes", "Writes that passed through without an entry.", route=bypass.ROUTES
        )


class Observation:
    """One request, or one message of a batch."""

    def __init__(self, observer: Observer) -> None:
        self._observer = observer
        # Names this request's removals in the outbox, while it has any.
        self._token: bytes | None = None
        self._removals: set[Bypass] = set()
        self._may_switch = False

    async def see(self, changes: Sequence[Bypass]) -> None:
        """Call it before the request goes on. Raises `OutboxError` if it must not."""
        if removals := {each for each in changes if each.memory_id or each.namespace}:
            await self._record(removals)
        self._may_switch = bypass.SWITCH in changes
        for change in changes:
            if change is not bypass.SWITCH:
                self._observer.unprotected.labels(change.route).inc()

    async def end(
        self, *, status: int | None = None, reply: Reply | None = None, was_sent: bool = True
    ) -> None:
        """Only the first call counts. Should this not reach the disk, the removals stay in doubt."""
        may_switch, self._may_switch = self._may_switch and was_sent, False
        if may_switch and (names := bypass.switched(status, reply)):
            await self._keep(partial(note_switch, previous=names[0], current=names[1]))
        has_succeeded = bypass.has_succeeded(self._removals, status, reply) if was_sent else False
        token, self._token = self._token, None
        if token is None:
            return

        def change(edits: Edits) -> None:
            if has_succeeded is False:
                return Audit(edits).withdraw_removals(token)
            Audit(edits).end_removals(token, status=status, at=time.time())
            for each in self._removals if has_succeeded else ():
                Records(edits).note_removed(each.memory_id, each.namespace, at=time.time())
            return None

        await self._keep(change)

    async def _keep(self, change: Callable[[Edits], None]) -> None:
        with suppress(OutboxError):
            done = self._observer.outbox.write(change)
            done.add_done_callback(asyncio.Future.exception)
            await asyncio.wait([done], timeout=self._observer.patience)

    async def _record(self, removals: set[Bypass]) -> None:
        outbox, token = self._observer.outbox, secrets.token_bytes(16)

        def change(edits: Edits) -> None:
            for each in removals:
                Audit(edits).begin_removal(
                    token, each.memory_id, each.namespace, how=each.how, at=time.time()
                )

        try:
            async with asyncio.timeout(self._observer.patience):
                # Asked first, so that removing an unknown record costs no sync and works on a full disk.
                matters = await outbox.read(
                    lambda queries: any(
                        Audit(queries).concerns(each.memory_id, each.namespace) for each in removals
                    )
                )
                if matters:
                    self._token, self._removals = token, removals
                    await outbox.write(change)
        except TimeoutError:
            raise unusable(outbox.path, "it did not take the removal in time; the disk is stalling") from None
