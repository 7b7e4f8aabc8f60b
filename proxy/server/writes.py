"""Writes by HTTP, in REST or in MCP: read the body, submit it to the engine, and send the answer.

The answer is sent before the block of `Engine.submit` ends. If it cannot be expected to arrive, that block
ends with an error, and so the caller's next identical request counts as a retry.
"""

import asyncio
import re
from contextlib import AsyncExitStack, suppress
from functools import partial
from urllib.parse import parse_qsl

from aiohttp import web
from aiohttp.http import HttpProcessingError

from outbox.entry import Operation, Request
from outbox.files import OutboxError
from outbox.records import BACKFILL
from proxy import answers
from proxy.answers import credential_in, recorded_of
from proxy.duckbrain import bypass, rpc
from proxy.duckbrain.parsed import OPERATIONS
from proxy.duckbrain.replies import Reply
from proxy.duckbrain.write import JSON_TYPE, Refusal, Write, is_json, too_large
from proxy.engine.engine import Engine
from proxy.engine.interface import LARGEST_KEPT, Unprotected, WriteOptions
from proxy.mcp import messages
from proxy.mcp.calls import Calls, Exchange, must_be_held, only_call, protocol_error, tool_failure
from proxy.reconcile.watch import Watchers
from proxy.recovery.periodic import Rounds
from proxy.server.connections import as_response, is_listening, leaving, send
from proxy.server.passthrough import Answer, PassThrough
from proxy.tasks import monotonic
from proxy.text import well_formed

_ORIGINS = (BACKFILL, "record")
_LONGEST_UPLOAD = 300.0  # as in DuckBrain
_QUOTED = re.compile(r'"((?:[^"\\]|\\["\\])*+)"')
_UNCHECKED = "a backfill waits until its namespace has been checked for lost records; send it again"
_NO_STREAM = messages.error(messages.SERVER_ERROR, "Method Not Allowed: there is no event stream here")


class Writes:
    def __init__(self, engine: Engine, pass_through: PassThrough, watchers: Watchers, rounds: Rounds) -> None:
        self._engine = engine
        self._pass_through = pass_through
        self._calls = Calls(engine, pass_through.forwarder)
        self._watchers = watchers
        self._rounds = rounds
        self._policy = policy = engine.policy
        # The most bytes of a body that are held. Compressing can lengthen one a little, and the limit is
        # on what it inflates to.
        self._most = max(LARGEST_KEPT, policy.max_body + policy.max_body // 100)

    async def rest(self, request: web.BaseRequest, target: str) -> Answer:
        """`POST /api/memories`, or a PUT or DELETE of a record."""
        try:
            body = await self._read_body(request)
            if len(body) > self._most:
                raise too_large(self._policy.max_body)
        except Refusal as refusal:
            return _and_close(await self._refuse(request, refusal, None, monotonic()))

        deadline = monotonic() + self._policy.deadline
        recorded = Request(target, recorded_of(request.headers.items()), body)
        options = self._options(request, deadline, Operation(OPERATIONS.get(request.method, "create")))
        response = web.StreamResponse()
        try:
            with suppress(ConnectionError):
                async with AsyncExitStack() as until_heard:
                    submitted = self._engine.submit(recorded, options, deadline)
                    response = as_response(await answers.to_write(submitted, until_heard))
                    await send(request, response)
        except OutboxError as error:
            return answers.unrecorded(error)
        except Unprotected as change:
            warning = ("Outbox-Warning", str(change))
            passed = await self._pass_through(request, target, body, added=(warning,))
            await change.answered(passed.status)
            return passed
        return response

    async def mcp(self, request: web.BaseRequest, target: str) -> Answer:
        """Any request to `/mcp`."""
        if request.method != "POST" or not is_json(request.headers.get("Content-Type", "")):
            passed = await self._pass_through(request, target)
            # A client asks for an event stream with GET. It takes 405 for "none", and all else for a fault.
            if request.method in ("GET", "HEAD") and _unsent_failure(passed):
                return Reply(405, (JSON_TYPE, ("Allow", "POST")), rpc.as_body(_NO_STREAM))
            return passed
        try:
            body = await self._read_body(request)
        except Refusal as refusal:
            return _and_close(protocol_error(answers.error(refusal.status, refusal.code, str(refusal))))

        deadline = monotonic() + self._policy.deadline
        recorded = Request(target, recorded_of(request.headers.items()), body)
        try:
            envelope = rpc.open_envelope(recorded.headers, body, limit=self._most)
            is_held = must_be_held(envelope, body)
        except Refusal as refusal:
            # DuckBrain reads some encodings that the proxy does not, so such a body could hide a write.
            # One that is too large to be read here is far over DuckBrain's limit, and cannot.
            if refusal.status != 413:
                return protocol_error(await self._refuse(request, refusal, recorded, deadline))
            return await self._pass_through(request, target, body)
        if is_held:
            return await self._answer_calls(request, recorded, envelope, deadline)
        passed = await self._pass_through(request, target, body, changes=bypass.in_mcp(envelope.messages))
        if failure := _unsent_failure(passed):
            call = only_call(envelope)
            return tool_failure(call, failure, messages.version_of(call, recorded.headers)) or passed
        return passed

    async def _answer_calls(
        self, request: web.BaseRequest, recorded: Request, envelope: rpc.Envelope, deadline: float
    ) -> Answer:
        response = web.StreamResponse(headers=(JSON_TYPE,))

        async def check_client() -> None:
            """Whether a caller that has closed its half has gone, only writing to it tells."""
            if not is_listening(request):
                await response.prepare(request)
                for _ in range(2):  # the first meets the reset that the head drew, and the second reports it
                    await response.write(b" ")

        headers, options = tuple(request.headers.items()), self._options(request, deadline)
        with suppress(ConnectionError):
            async with AsyncExitStack() as until_heard:
                exchange = Exchange(recorded, headers, options, deadline, until_heard, check_client)
                reply = await self._calls.answer(envelope, exchange)
                if response.prepared:
                    await response.write(reply.body)
                else:
                    response = as_response(reply)
                await send(request, response)
        return response

    async def _read_body(self, request: web.BaseRequest) -> bytes:
        """The whole body, or its beginning if that is longer than `_most`. Raises `Refusal`."""
        body, pause = bytearray(), self._policy.deadline
        end = monotonic() + _LONGEST_UPLOAD
        try:
            body += request.content.read_nowait()  # most bodies come with their head, and need no timer
            while len(body) <= self._most and not request.content.at_eof():
                async with asyncio.timeout_at(min(monotonic() + pause, end)):
                    body += await request.content.readany()
        except TimeoutError:
            why = f"paused for {pause:g} s (--deadline)" if monotonic() < end else "took too long"
            raise Refusal(408, "REQUEST_TIMEOUT", f"the body {why}, and is not whole") from None
        except (web.RequestPayloadError, HttpProcessingError):
            raise Refusal(400, "INVALID_JSON", "the body is cut short or wrongly framed") from None
        return bytes(body)

    async def _refuse(
        self, request: web.BaseRequest, refusal: Refusal, recorded: Request | None, deadline: float
    ) -> answers.OwnError:
        options = self._options(request, deadline)
        return answers.refused(await self._engine.refuse(refusal, recorded, options, deadline))

    def _options(
        self, request: web.BaseRequest, deadline: float, operation: Operation = Operation.CREATE
    ) -> WriteOptions:
        headers = request.headers
        origin, tick_keys = headers.get("Outbox-Origin", ""), headers.get("Outbox-Tick-Keys")
        return WriteOptions(
            operation=operation,
            credential=credential_in(headers.items()),
            idempotency_key=_unquoted(headers.get("Idempotency-Key")),
            call_id=headers.get("Outbox-Call-Id"),
            if_absent=operation is Operation.CREATE and headers.get("If-None-Match", "").strip() == "*",
            origin=origin if origin in _ORIGINS else "caller",
            max_attempts=self._max_attempts(headers.get("Outbox-Max-Attempts", "")),
            tick_keys=None if tick_keys is None else [well_formed(each) for _, each in parse_qsl(tick_keys)],
            vet=partial(self._vet, is_backfill=origin == BACKFILL, deadline=deadline),
            caller_gone=leaving(request),
        )

    async def _vet(self, write: Write, *, is_backfill: bool, deadline: float) -> str | None:
        """Gives a warning about a watched project's key. Raises `Refusal` or `Postponed`."""
        if is_backfill:
            try:
                async with asyncio.timeout_at(deadline):
                    # What this finds is in the outbox then, which stops the backfill before it is sent.
                    await self._rounds.has_loss(write.namespace)
            except (TimeoutError, OutboxError):
                raise answers.Postponed(_UNCHECKED) from None
        return await self._watchers.vet(write)

    def _max_attempts(self, asked: str) -> int | None:
        """A caller may ask for fewer attempts than the proxy makes, never for more."""
        is_number = re.fullmatch(r"[1-9][0-9]{0,8}", asked)
        return int(asked) if is_number and int(asked) < self._policy.max_attempts else None


def _unquoted(key: str | None) -> str | None:
    """The draft standard spells an idempotency key as a quoted string, and most callers send it bare."""
    quoted = _QUOTED.fullmatch(key or "")
    return re.sub(r"\\(.)", r"\1", quoted[1]) if quoted else key


def _and_close(reply: Reply) -> Answer:
    """For a body whose rest is not worth reading."""
    response = as_response(reply)
    response.force_close()
    return response


def _unsent_failure(passed: Answer) -> Reply | None:
    """If it says that DuckBrain is down, and something else can still be sent in its place."""
    if passed.status not in messages.DOWN:
        return None
    if isinstance(passed, Reply):
        return passed
    return None if passed.prepared else Reply(passed.status, (), b"")
