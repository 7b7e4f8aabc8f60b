"""Watches what passes through, for the changes that the outbox does not protect.

All are counted. One that removes an entry's record is also recorded, before DuckBrain can act on it, or
`verify` could take the removal for a loss and undo it.
"""

import asyncio
import secrets
import time
from collections.abc import Sequence
from contextlib import suppress

from aiohttp import web

from outbox.audit import Audit
from outbox.edits import Edits
from outbox.errors import OutboxError, unusable
from outbox.store import Outbox
from proxy.delivery.metrics import Metrics
from proxy.delivery.policy import Policy
from proxy.duckbrain import bypass
from proxy.duckbrain.bypass import Bypass

# Ten times what DuckBrain takes.
_LARGEST_INSPECTED = 2**20
_LEAST_PATIENCE = 1.0


class Watcher:
    def __init__(self, outbox: Outbox, metrics: Metrics, policy: Policy) -> None:
        self.outbox = outbox
        self.patience = max(policy.deadline, _LEAST_PATIENCE)
        self.limit = max(policy.max_body, _LARGEST_INSPECTED)
        self.unprotected = metrics.counter(
            "unprotected_writes", "Writes that passed through without an entry.", route=bypass.ROUTES
        )


class Watch:
    """One request. `see_head` and `see_chunk` raise `OutboxError` if it must not go on."""

    def __init__(self, watcher: Watcher, request: web.BaseRequest, target: str) -> None:
        self._watcher = watcher
        self._request = request
        self._path = target.partition("?")[0]
        self._body = bytearray() if bypass.is_mcp(request.method, self._path) else None
        # Names this request's removals in the outbox, while it has any.
        self._token: bytes | None = None
        self._is_refused = False
        # For an error that is raised into an upload, where aiohttp hides it behind one of its own.
        self.failure: OutboxError | None = None

    async def see_head(self) -> None:
        await self._see(bypass.in_head(self._request.method, self._path))

    async def see_chunk(self, chunk: bytes) -> None:
        """Call it before the chunk goes on, and with an empty one at the end.

        DuckBrain acts only on a whole body, so nothing has to wait but its last bytes.
        """
        if self._body is None:
            return
        self._body += chunk
        if len(self._body) > self._watcher.limit:
            self._body = None
        elif not chunk or len(self._body) == self._request.content_length:
            body, self._body = bytes(self._body), None
            headers = tuple(self._request.headers.items())
            await self._see(bypass.in_mcp_body(headers, body, limit=self._watcher.limit))

    async def end(self, *, status: int | None = None, was_sent: bool = True) -> None:
        """Only the first call counts. Should this not reach the disk, the removals stand: the safe side."""
        self._is_refused |= not was_sent or 400 <= (status or 0) < 500
        token, self._token = self._token, None
        if token is None:
            return

        def change(edits: Edits) -> None:
            if self._is_refused:
                Audit(edits).withdraw_removals(token)
            else:
                Audit(edits).end_removals(token, status=status, at=time.time())

        with suppress(OutboxError):
            done = self._watcher.outbox.write(change)
            done.add_done_callback(asyncio.Future.exception)
            await asyncio.wait([done], timeout=self._watcher.patience)

    async def _see(self, changes: Sequence[Bypass]) -> None:
        if removals := {each for each in changes if each.memory_id or each.namespace}:
            try:
                await self._record(removals)
            except OutboxError as error:
                self.failure = error
                raise
        for change in changes:
            self._watcher.unprotected.labels(change.route).inc()

    async def _record(self, removals: set[Bypass]) -> None:
        outbox, token = self._watcher.outbox, secrets.token_bytes(16)

        def change(edits: Edits) -> None:
            for each in removals:
                Audit(edits).begin_removal(
                    token, each.memory_id, each.namespace, how=each.how, at=time.time()
                )

        try:
            async with asyncio.timeout(self._watcher.patience):
                # Asked first, so that removing what no entry wrote costs no sync and works on a full disk.
                matters = await outbox.read(
                    lambda queries: any(
                        Audit(queries).concerns(each.memory_id, each.namespace) for each in removals
                    )
                )
                if matters and not self._is_refused:  # a 401 does not wait for the body
                    self._token = token
                    await outbox.write(change)
        except TimeoutError:
            raise unusable(outbox.path, "it did not take the removal in time; the disk is stalling") from None
