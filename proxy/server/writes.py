"""A write, by REST or by MCP: read its body, submit it to the engine, and answer with what became of it."""

import asyncio
import re
from contextlib import AsyncExitStack, suppress
from dataclasses import replace
from functools import partial
from urllib.parse import parse_qsl

from aiohttp import web
from aiohttp.http import HttpProcessingError

from outbox.entry import Headers, Operation, Request
from outbox.errors import OutboxError
from outbox.records import BACKFILL
from proxy.duckbrain.changes import OPERATIONS
from proxy.duckbrain.write import Refusal, Write, too_large, well_formed
from proxy.engine.engine import Engine
from proxy.engine.interface import (
    LARGEST_KEPT,
    NotStarted,
    Refused,
    Unprotected,
    WriteOptions,
)
from proxy.reconcile.watch import Watchers
from proxy.recovery.periodic import Rounds
from proxy.server import answers
from proxy.server.answers import credential_in, idempotency_key, recorded_of
from proxy.server.connections import is_listening, leaving
from proxy.tasks import monotonic

_ORIGINS = (BACKFILL, "record")
_LONGEST_UPLOAD = 300.0  # as in DuckBrain


async def send(request: web.BaseRequest, response: web.StreamResponse) -> None:
    """Raises `ConnectionError` unless the answer can be expected to arrive."""
    # Asked first, since a caller that has its answer may leave at once.
    was_listening = is_listening(request)
    await response.prepare(request)
    await response.write_eof()
    transport = request.transport
    if not (was_listening and transport) or transport.is_closing() or transport.get_write_buffer_size():
        raise ConnectionError


class _Unchecked(Exception):
    """A backfill came before its namespace was checked for lost records."""


class Unread(Exception):
    """A change whose record the proxy cannot read. It is to pass through, with `added` on its answer."""

    def __init__(self, body: bytes, warning: Unprotected) -> None:
        super().__init__()
        self.body = body
        self.added: Headers = (("Outbox-Warning", str(warning)),)
        self.answered = warning.answered


class Intercept:
    def __init__(self, engine: Engine, watchers: Watchers, rounds: Rounds) -> None:
        self._rounds = rounds
        self._engine = engine
        self._watchers = watchers
        self._policy = policy = engine.policy
        # The most bytes of a body that are held. Compressing can lengthen one a little, and the limit is
        # on what it inflates to.
        self.most = max(LARGEST_KEPT, policy.max_body + policy.max_body // 100)

    async def __call__(self, request: web.BaseRequest, target: str) -> web.StreamResponse:
        """`POST /api/memories`, or a PUT or DELETE of a record. Raises `Unread`."""
        try:
            body = await self.read_body(request)
            if len(body) > self.most:
                raise too_large(self._policy.max_body)
        except Refusal as refusal:
            refused = await self.refuse(request, refusal, None, monotonic())
            refused.force_close()  # the rest of the body is not worth reading
            return refused

        deadline = monotonic() + self._policy.deadline
        recorded = Request(target, recorded_of(request.headers.items()), body)
        with suppress(ConnectionError):  # the caller may have gone, so its credit stays
            async with AsyncExitStack() as until_answered:
                operation = Operation(OPERATIONS.get(request.method, Operation.CREATE))
                response = await self.take(request, recorded, deadline, until_answered, operation=operation)
                await send(request, response)
        return response

    async def take(
        self,
        request: web.BaseRequest,
        recorded: Request,
        deadline: float,
        until_answered: AsyncExitStack,
        *,
        part: int | None = None,
        operation: Operation = Operation.CREATE,
    ) -> web.Response:
        """A write's answer, to be sent before `until_answered` ends. `part` is its place in a batch.

        Raises `Unread`.
        """
        options = self._options(request, operation, part)
        vet = partial(self._vet, is_backfill=options.origin == BACKFILL, deadline=deadline)
        submitting = self._engine.submit(recorded, replace(options, vet=vet, left=leaving(request)), deadline)
        try:
            return answers.about_write(await until_answered.enter_async_context(submitting))
        except Refused as refused:
            return answers.refused(refused)
        except NotStarted as error:
            return answers.not_carried_out(str(error), error.cause)
        except Unprotected as warning:
            raise Unread(recorded.body, warning) from None
        except _Unchecked:
            why = "a backfill waits until its namespace has been checked for lost records; send it again"
            return answers.outbox_unavailable(why)
        except OutboxError as error:
            return answers.outbox_unavailable(
                f"the write could not be recorded, so it was not forwarded: {error}"
            )

    def _options(self, request: web.BaseRequest, operation: Operation, part: int | None) -> WriteOptions:
        headers = request.headers
        key, tick_keys = idempotency_key(headers.get("Idempotency-Key")), headers.get("Outbox-Tick-Keys")
        return WriteOptions(
            operation=operation,
            credential=credential_in(headers.items()),
            idempotency_key=f"{key}\n{part}" if key and part is not None else key,
            call_id=headers.get("Outbox-Call-Id") if part is None else None,
            if_absent=operation is Operation.CREATE and headers.get("If-None-Match", "").strip() == "*",
            origin=origin if (origin := headers.get("Outbox-Origin")) in _ORIGINS else "caller",
            max_attempts=self._max_attempts(headers.get("Outbox-Max-Attempts", "")),
            tick_keys=None if tick_keys is None else [well_formed(each) for _, each in parse_qsl(tick_keys)],
        )

    async def _vet(self, write: Write, *, is_backfill: bool, deadline: float) -> str | None:
        """Gives a warning about a watched project's key. Raises `Refusal` or `_Unchecked`."""
        if is_backfill:
            try:
                async with asyncio.timeout_at(deadline):
                    # What this finds is in the outbox then, which stops the backfill before it is sent.
                    await self._rounds.has_loss(write.namespace)
            except (TimeoutError, OutboxError):
                raise _Unchecked from None
        wrong_key = await self._watchers.check_key(write) if write.operation == Operation.CREATE else None
        if wrong_key and wrong_key.is_refused:
            raise wrong_key.refusal()
        return wrong_key.advice if wrong_key else None

    def _max_attempts(self, asked: str) -> int | None:
        """A caller may ask for fewer attempts than the proxy makes, never for more."""
        is_number = re.fullmatch(r"[1-9][0-9]{0,8}", asked)
        return int(asked) if is_number and int(asked) < self._policy.max_attempts else None

    async def read_body(self, request: web.BaseRequest, deadline: float | None = None) -> bytes:
        """The whole body, or its beginning if that is longer than `most`. Raises `Refusal`.

        It must have come by `deadline`, and no pause in it may outlast the policy's.
        """
        body, pause = bytearray(), self._policy.deadline
        end = deadline or monotonic() + _LONGEST_UPLOAD
        try:
            body += request.content.read_nowait()  # most bodies come with their head, and need no timer
            while len(body) <= self.most and not request.content.at_eof():
                async with asyncio.timeout_at(min(monotonic() + pause, end)):
                    body += await request.content.readany()
        except TimeoutError:
            why = f"paused for {pause:g} s (--deadline)" if monotonic() < end else "took too long"
            raise Refusal(408, "REQUEST_TIMEOUT", f"the body {why}, and is not whole") from None
        except (web.RequestPayloadError, HttpProcessingError):
            raise Refusal(400, "INVALID_JSON", "the body is cut short or wrongly framed") from None
        return bytes(body)

    async def refuse(
        self, request: web.BaseRequest, refusal: Refusal, recorded: Request | None, deadline: float
    ) -> answers.OwnError:
        options = self._options(request, Operation.CREATE, None)
        return answers.refused(await self._engine.refuse(refusal, recorded, options, deadline))
