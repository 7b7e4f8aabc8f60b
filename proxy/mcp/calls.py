"""Answers an MCP request, whether it came to the server by HTTP or to the bridge by standard input.

What always holds:

- `remember` and `forget` are writes like any other, and go through `Engine.submit`. All else is forwarded.
- Each message of a batch goes alone, as a resend must not repeat the others, and in order, as in DuckBrain.
- A tool that DuckBrain did not answer has failed, but the session has not: the client gets a tool error.
"""

from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from outbox.entry import Headers, Operation, Request
from outbox.files import OutboxError
from proxy import answers
from proxy.answers import OF_THE_BODY, OwnError, end_to_end
from proxy.duckbrain import bypass, rpc
from proxy.duckbrain.parsed import REMEMBER, name_refused
from proxy.duckbrain.replies import Reply
from proxy.duckbrain.write import JSON_TYPE, Refusal, header, invalid
from proxy.engine.engine import Engine
from proxy.engine.interface import Unprotected, WriteOptions
from proxy.forward import Forwarder
from proxy.mcp import messages
from proxy.mcp.handshake import Handshake
from proxy.tasks import monotonic

_LONGEST_BATCH = 100  # DuckBrain's own limit
_TIME_TO_RECORD_THE_REST = 1.0


class Exchange(NamedTuple):
    """One request, and what its transport knows of it."""

    # As it is recorded.
    request: Request
    # All that it came with, the credential included.
    headers: Headers
    options: WriteOptions
    deadline: float
    # It ends without an error once the client has the answer.
    until_heard: AsyncExitStack
    # Awaited between the messages of a batch whose status is settled. It raises if the client has gone.
    check_client: Callable[[], Awaitable[None]] | None = None
    # How long DuckBrain is given for the handshake, if not as long as for anything else.
    handshake_timeout: float | None = None
    # A proxy may have recorded it already, so an `OutboxError` is raised and not answered as "not stored".
    is_resend: bool = False


def must_be_held(envelope: rpc.Envelope, body: bytes) -> bool:
    """Whether it is for `Calls.answer`, or else may be streamed to DuckBrain and back.

    Raises `Refusal` for a batch that DuckBrain would refuse whole, if it has a memory to keep.
    """
    batch, call = envelope.messages, only_call(envelope)
    if messages.is_handshake(call):
        return body == call.body  # what is held goes on as plain UTF-8
    # Taken apart, an array within the array would be a batch of its own.
    if len(batch) <= _LONGEST_BATCH and all(each.fields for each in batch):
        # The answer to a removal has to be read.
        return any(map(messages.is_write, batch)) or bool(bypass.in_mcp(batch))
    if any(each.calls(REMEMBER) for each in batch):
        invalid(f"a batch must hold only JSON-RPC messages, and at most {_LONGEST_BATCH}")
    return False


def only_call(envelope: rpc.Envelope) -> rpc.Message:
    """Empty for a batch."""
    return envelope.messages[0] if envelope.messages and not envelope.is_batch else rpc.Message({}, "")


class Calls:
    def __init__(self, engine: Engine, forwarder: Forwarder) -> None:
        self.engine = engine
        self._forwarder = forwarder
        self._handshake = Handshake(engine.outbox)

    async def answer(self, envelope: rpc.Envelope, exchange: Exchange) -> Reply:
        call, headers = only_call(envelope), exchange.headers
        post = partial(self._post_handshake, exchange)
        if messages.is_handshake(call):
            return await self._handshake.answer(call, headers, post)
        if write := next((each for each in envelope.messages if each.calls(REMEMBER)), None):
            try:  # nothing is queued that DuckBrain would refuse before reading it
                messages.check_request(envelope.messages, headers)
                await self._handshake.check_version(write, headers, post)
            except Refusal as refusal:
                return await self._refuse(call, refusal, exchange)
        if envelope.is_batch:
            return await self._batch(envelope.messages, exchange)
        return await self._one(call, exchange, is_in_batch=False)

    async def _post_handshake(
        self, exchange: Exchange, headers: Headers, message: rpc.Message, within: float | None
    ) -> Reply:
        target, timeout = exchange.request.target, within or exchange.handshake_timeout
        return await self._forwarder.post(target, headers, message, timeout)

    async def _refuse(self, call: rpc.Message, refusal: Refusal, exchange: Exchange) -> Reply:
        """The answer has the status that DuckBrain would give."""
        name_refused(refusal, exchange.request)
        kept = await self.engine.refuse(refusal, exchange.request, exchange.options, exchange.deadline)
        refused = answers.refused(kept)
        code, data = messages.INVALID_REQUEST, refused.json
        if isinstance(refusal, messages.Unsupported):
            code, data = messages.UNSUPPORTED, data | refusal.data
        error = messages.error(code, f"The memory is not stored. Cause: {refusal}", data)
        return _instead_of(refused, refused.status, error | {"id": call.id})

    async def _batch(self, batch: list[rpc.Message], exchange: Exchange) -> Reply:
        whole, key = exchange.request, exchange.options.idempotency_key
        headers = (*end_to_end(whole.headers, without=OF_THE_BODY), JSON_TYPE)
        replies: list[Reply] = []
        for index, message in enumerate(batch):
            if exchange.check_client and any(each.status < 400 for each in replies):
                await exchange.check_client()
            options = replace(exchange.options, idempotency_key=key and f"{key}\n{index}", call_id=None)
            alone = exchange._replace(request=Request(whole.target, headers, message.body), options=options)
            replies.append(await self._one(message, alone, is_in_batch=True))
            if message.calls("switch_namespace") and replies[-1].status >= 400:
                # What follows was meant for that namespace, and could land in another.
                skipped = answers.error(424, "NOT_SENT", "an earlier switch_namespace of the batch failed")
                replies += [skipped] * (len(batch) - len(replies))
                break
        return _together(batch, replies)

    async def _one(self, call: rpc.Message, exchange: Exchange, *, is_in_batch: bool) -> Reply:
        request, deadline, unprotected = exchange.request, exchange.deadline, None
        version = messages.version_of(call, request.headers)
        # A write is worth keeping past the deadline, but a slow disk must not be waited for a hundred times.
        is_too_late = is_in_batch and monotonic() > deadline + _TIME_TO_RECORD_THE_REST
        if (operation := messages.operation_of(call)) and not is_too_late:
            try:
                return _of_write(call, await self._submit(operation, exchange), version)
            except Unprotected as change:
                unprotected = change
        within = round(deadline - monotonic(), 2) if is_in_batch else None
        if within is not None and within <= 0:
            return answers.error(504, "NOT_SENT", "the batch's deadline passed before this was sent")
        reply = await self._forwarder.post(request.target, exchange.headers, call, within)
        if unprotected:
            reply = answers.with_header(reply, "Outbox-Warning", str(unprotected))
            await unprotected.answered(reply.status)
        return reply if is_in_batch else (tool_failure(call, reply, version) or reply)

    async def _submit(self, operation: Operation, exchange: Exchange) -> Reply:
        if_absent = exchange.options.if_absent and operation is Operation.CREATE
        options = replace(exchange.options, operation=operation, if_absent=if_absent)
        try:
            submitted = self.engine.submit(exchange.request, options, exchange.deadline)
            return await answers.to_write(submitted, exchange.until_heard)
        except OutboxError as error:
            if exchange.is_resend:
                raise
            return answers.unrecorded(error)


def _of_write(call: rpc.Message, reply: Reply, version: str) -> Reply:
    """A write's answer in MCP's shape. It gets this call's id, since it may stem from an earlier call."""
    if isinstance(reply, OwnError):
        if not call.has_id:
            return protocol_error(reply)
        response = messages.failure(call, reply.json, version)
    elif reply.status == 200:
        [response] = rpc.responses_in(reply.headers, reply.body)
    else:
        return reply  # DuckBrain refused the request itself: its credential, its headers, its envelope
    # It is about the key. A call that names no namespace is advised to name one, which is no fault of it.
    if (warning := header(reply.headers, "outbox-warning")) and call.arguments.get("namespace"):
        response = messages.warned(response, warning)
    return _instead_of(reply, 200, messages.answering(call, response, version))


def tool_failure(call: rpc.Message, reply: Reply, version: str) -> Reply | None:
    """What stands in for `reply`, if that says that DuckBrain did not answer the call of a tool."""
    if not (reply.status in messages.DOWN and call.method == "tools/call" and call.has_id):
        return None
    if not isinstance(reply, OwnError):
        cause = f"DuckBrain, or a gateway before it, answered {reply.status}"
        reply = answers.upstream_unavailable(cause, reply.status)
    elif reply.text("code") != "UPSTREAM_UNAVAILABLE":
        return None
    doubt = {"code": answers.OUTCOME_UNKNOWN} if messages.is_write(call) else {}
    return _instead_of(reply, 200, messages.failure(call, reply.json | doubt, version))


def protocol_error(own: OwnError) -> Reply:
    """For a request that has no call to answer."""
    return _instead_of(own, own.status, messages.error(messages.INVALID_REQUEST, own.json["error"], own.json))


def _together(batch: list[rpc.Message], replies: list[Reply]) -> Reply:
    if all(reply.status >= 400 for reply in replies):
        return replies[0]  # a wrong credential, say, which a client knows by the status
    responses = []
    for message, reply in zip(batch, replies, strict=True):
        if found := rpc.responses_in(reply.headers, reply.body):
            responses.append(found[0] | {"id": message.id})
        elif reply.status != 202:
            said = f"HTTP {reply.status}: {reply.body.decode(errors='replace')[:500]}"
            responses.append(messages.error(messages.SERVER_ERROR, said) | {"id": message.id})
    # DuckBrain, too, gives a lone response bare.
    body = rpc.as_body(responses[0] if len(responses) == 1 else responses)
    warnings = {text for reply in replies for name, text in reply.headers if name.lower() == "outbox-warning"}
    return Reply(200, (JSON_TYPE, *(("Outbox-Warning", each) for each in sorted(warnings))), body)


def _instead_of(reply: Reply, status: int, response: object) -> Reply:
    return Reply(status, (*end_to_end(reply.headers, without=OF_THE_BODY), JSON_TYPE), rpc.as_body(response))
