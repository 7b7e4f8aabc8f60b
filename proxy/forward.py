"""What goes to DuckBrain without an entry is carried out once, and is observed on its way.

What always holds:

- A change that the outbox does not protect is counted.
- A removal of a known record is recorded before DuckBrain can act on it, or recovery could take it for a loss
  and undo it. It counts as a deletion only once DuckBrain says that it succeeded, and stays in doubt if there
  is no clear answer.
- A switch of the active namespace is noted, for the queued writes that name no namespace.
"""

import asyncio
import secrets
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import TypeVar

from outbox.edits import Edits
from outbox.entry import Headers
from outbox.files import OutboxError, unusable
from proxy import answers
from proxy.answers import OF_THE_BODY, end_to_end, one_spelling
from proxy.duckbrain import bypass, rpc
from proxy.duckbrain.bypass import Bypass
from proxy.duckbrain.client import Client
from proxy.duckbrain.replies import NoReply, Reply, TooLarge
from proxy.duckbrain.write import JSON_TYPE
from proxy.engine.engine import Engine
from proxy.engine.interface import UNKNOWN_UPSTREAM
from proxy.logs import log

T = TypeVar("T")

_LEAST_PATIENCE = 1.0


class Observation:
    """One request, or one message of a batch."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._patience = max(engine.policy.deadline, _LEAST_PATIENCE)
        # Names this request's removals in the outbox, while it has any.
        self._token: bytes | None = None
        self._removals: set[Bypass] = set()
        self._may_switch = False

    async def begin(self, changes: Sequence[Bypass]) -> None:
        """Raises `OutboxError` if the request must not go on."""
        if removals := {each for each in changes if each.memory_id or each.namespace}:
            await self._record(removals)
        self._may_switch = bypass.SWITCH in changes

    async def fail(self, error: Exception) -> None:
        was_sent = not isinstance(error, NoReply) or error.sent
        if isinstance(error, NoReply) and not was_sent:
            self._engine.upstream.note_unreachable(error)
        await self.end(was_sent=was_sent)

    async def end(
        self, *, status: int | None = None, reply: Reply | None = None, was_sent: bool = True
    ) -> None:
        """Only the first call counts. Should this not reach the disk, the removals stay in doubt."""
        may_switch, self._may_switch = self._may_switch and was_sent, False
        if may_switch and (names := bypass.switched(status, reply)):
            await self._keep(partial(self._engine.note_switch, *names))
        has_succeeded = bypass.has_succeeded(self._removals, status, reply) if was_sent else False
        token, self._token = self._token, None
        if token is None:
            return

        def change(edits: Edits) -> None:
            if has_succeeded is False:
                return edits.audit.withdraw_removals(token)
            edits.audit.end_removals(token, status=status, at=time.time())
            for each in self._removals if has_succeeded else ():
                edits.records.note_removed(each.memory_id, each.namespace, at=time.time())
            return None

        await self._keep(partial(self._engine.outbox.write, change))

    async def _keep(self, write: "Callable[[], asyncio.Future[None]]") -> None:
        with suppress(OutboxError):
            done = write()
            done.add_done_callback(asyncio.Future.exception)
            await asyncio.wait([done], timeout=self._patience)

    async def _record(self, removals: set[Bypass]) -> None:
        outbox, token = self._engine.outbox, secrets.token_bytes(16)

        def change(edits: Edits) -> None:
            for each in removals:
                edits.audit.begin_removal(token, each.memory_id, each.namespace, how=each.how, at=time.time())

        try:
            async with asyncio.timeout(self._patience):
                # Asked first, so that removing an unknown record costs no sync and works on a full disk.
                matters = await outbox.read(
                    lambda queries: any(
                        queries.audit.concerns(each.memory_id, each.namespace) for each in removals
                    )
                )
                if matters:
                    self._token, self._removals = token, removals
                    await outbox.write(change)
        except TimeoutError:
            raise unusable(outbox.path, "it did not take the removal in time; the disk is stalling") from None


class Forwarder:
    """The server gives it a client whose streams cannot starve writes. The bridge uses the engine's."""

    def __init__(self, engine: Engine, client: Client | None = None) -> None:
        self._engine = engine
        self._client = client
        self._unprotected = engine.metrics.counter(
            "unprotected_writes", "Writes that passed through without an entry.", route=bypass.ROUTES
        )

    async def observed(
        self, method: str, changes: Sequence[Bypass], send: Callable[[Observation], Awaitable[T]]
    ) -> T | Reply:
        """What `send` gives, or the error that kept it from being called."""
        observation = Observation(self._engine)
        try:
            await observation.begin(changes)
            for change in changes:
                if change is not bypass.SWITCH:
                    self._unprotected.labels(change.route).inc()
            return await send(observation)
        except OutboxError as error:
            await observation.end(was_sent=False)
            log.error("removal.unrecorded", method=method, cause=str(error))
            return answers.unrecorded(error, "removal")
        finally:
            await observation.end()

    async def post(self, target: str, given: Headers, message: rpc.Message, within: float | None) -> Reply:
        """Send one MCP message alone, with the headers that it came with, and hold its answer."""
        client = self._client or self._engine.client
        if client is None:
            return answers.upstream_unavailable(UNKNOWN_UPSTREAM)
        dropped = ("host", "expect", "accept-encoding", *OF_THE_BODY)
        headers = (*one_spelling(end_to_end(given, without=dropped)), JSON_TYPE)

        async def send(observation: Observation) -> Reply:
            try:
                reply = await client.request("POST", target, headers, message.body, within=within)
            except (NoReply, TooLarge) as error:
                await observation.fail(error)
                too_large = "DuckBrain's answer is too large to hold; if it is in a batch, send it alone"
                cause = str(error) or too_large
                log.warning("passthrough.failed", method="POST", cause=cause)
                return answers.upstream_unavailable(cause)
            await observation.end(status=reply.status, reply=reply)
            return Reply(reply.status, end_to_end(reply.headers, without=("content-length",)), reply.body)

        return await self.observed("POST", bypass.in_mcp([message]), send)
