"""`/mcp`: `remember` and `forget` are writes like any other, and every other message passes through."""

import asyncio
import json
from collections.abc import Awaitable, Callable, Mapping
from contextlib import AsyncExitStack, suppress
from functools import partial
from typing import Any

from aiohttp import web

from outbox.edits import Edits
from outbox.entry import Headers, Operation, Request
from outbox.errors import OutboxError
from outbox.store import Outbox
from outbox.summary import LARGEST_ANSWER, Answers
from proxy.duckbrain import bypass, changes, remember, results, rpc
from proxy.duckbrain.write import JSON_TYPE, Refusal, header, is_json, well_formed
from proxy.engine.interface import Policy
from proxy.server import answers
from proxy.server.answers import OF_THE_BODY, body_of, credential_in, end_to_end, recorded_of
from proxy.server.connections import is_listening
from proxy.server.passthrough import PassThrough
from proxy.server.writes import Intercept, Unread, send
from proxy.tasks import monotonic

# What DuckBrain has told a credential about MCP, so that the proxy can speak for it while it is down.
#
# Otherwise a session dies at `initialize`, and its `remember` never reaches the outbox. The proxy promises no
# more than DuckBrain would: a `remember` that is queued in a version that DuckBrain refuses is never stored.

# Posts a message with these headers to DuckBrain, and waits for the given seconds or else as long as usual.
Post = Callable[[rpc.Message, Headers, float | None], Awaitable[web.Response]]

# With an answer at hand, a DuckBrain that hangs is not waited for longer than this. Nor is a slow disk.
_PATIENCE = 2.0
_LONGEST_NAME = 1024
# Among the kept answers, this and a version name whether DuckBrain last took a request in that version.
_SPEAKS = "speaks "
_YES, _NO = b"true", b"false"


class Handshake:
    """Each `headers` includes the credential."""

    def __init__(self, outbox: Outbox) -> None:
        self._outbox = outbox

    async def answer(self, message: rpc.Message, headers: Headers, post: Post) -> web.Response:
        """DuckBrain's answer to a message of the handshake, or while that is down its last one."""
        kept = await self._kept(headers)
        substitute = _substitute(message, headers, kept)
        response = await post(message, headers, None if substitute is None else _PATIENCE)
        if response.status in (*results.DOWN, 429):
            return response if substitute is None else substitute
        await self._learn(message, headers, response, kept)
        return response

    async def check(self, messages: list[rpc.Message], headers: Headers, post: Post) -> None:
        """Raises `Refusal` for a request with a `remember` that DuckBrain would refuse before reading it."""
        if call := next((each for each in messages if each.calls(remember.TOOL)), None):
            try:
                rpc.check_request(messages, headers)
                await self._check_version(call, headers, post)
            except Refusal as refusal:
                key, namespace = (call.arguments.get(name) for name in ("key", "namespace"))
                refusal.key = well_formed(key) if isinstance(key, str) else ""
                refusal.namespace = well_formed(namespace) if isinstance(namespace, str) else ""
                raise

    async def _check_version(self, call: rpc.Message, headers: Headers, post: Post) -> None:
        version = results.named_in(headers)
        if version is None or version in results.ALWAYS_SPOKEN:
            return
        kept = await self._kept(headers)
        if version in _spoken(kept):
            return
        if results.as_version(version):  # it may be a newer DuckBrain, whose client began with a write
            trial = rpc.beside(call, "tools/list")
            trial_headers = (*results.headers_for(trial, version), *credential_in(headers))
            response = await post(trial, trial_headers, _PATIENCE)
            await self._learn(trial, trial_headers, response, kept)
            if _result_in(response) or response.status in (401, 403):  # the write itself is told of those
                return
        raise results.Unsupported(version, _spoken(kept))

    async def _kept(self, headers: Headers) -> dict[str, bytes]:
        credential_id = self._identify(headers)
        with suppress(OutboxError, TimeoutError):
            async with asyncio.timeout(_PATIENCE):
                return await self._outbox.read(lambda queries: Answers(queries).given_to(credential_id))
        return {}

    async def _learn(
        self, message: rpc.Message, headers: Headers, response: web.Response, kept: Mapping[str, bytes]
    ) -> None:
        """DuckBrain has answered, so no trouble of the outbox's may fail the request."""
        credential_id = self._identify(headers)
        is_revoked = response.status == 401 and bool(kept)
        shown = _shown_by(message, headers, response, kept)
        news = {name: each for name, each in shown.items() if each != kept.get(name)}
        if is_revoked or news:
            with suppress(OutboxError, TimeoutError):
                async with asyncio.timeout(_PATIENCE):
                    await self._outbox.write(partial(_keep, credential_id, news, is_revoked))

    def _identify(self, headers: Headers) -> bytes:
        return self._outbox.sealer.identify(credential_in(headers))


def _keep(credential_id: bytes, news: Mapping[str, bytes], is_revoked: bool, edits: Edits) -> None:
    if is_revoked:
        Answers(edits).forget(credential_id)
    for name, each in news.items():
        Answers(edits).keep(credential_id, name, each)


def _shown_by(
    message: rpc.Message, headers: Headers, response: web.Response, kept: Mapping[str, bytes]
) -> dict[str, bytes]:
    """What is to be kept of DuckBrain's answer, by name."""
    result, version = _result_in(response), results.named_in(headers) or ""
    if not result:
        is_refused = response.status == 400 and b"unsupported protocol version" in body_of(response).lower()
        return {_SPEAKS + version: _NO} if is_refused and _SPEAKS + version in kept else {}
    if message.method == "initialize":  # DuckBrain ignores its header
        version = json.loads(result).get("protocolVersion")
    is_news = results.as_version(version) and version not in results.ALWAYS_SPOKEN
    shown = {_SPEAKS + version: _YES} if is_news else {}
    name = _name_of(message, header(headers, rpc.HEADER.lower()))
    if message.method in results.OPENING and len(name) <= _LONGEST_NAME and len(result) <= LARGEST_ANSWER:
        shown[name] = result
    return shown


def _spoken(kept: Mapping[str, bytes]) -> list[str]:
    agreed = (name.removeprefix(_SPEAKS) for name, each in kept.items() if each == _YES)
    return sorted({*results.ALWAYS_SPOKEN, *agreed})


def _name_of(message: rpc.Message, selection: str) -> str:
    """What its answer is kept under. Each page and each selection of profiles has its own list of tools."""
    cursor = json.dumps(message.params["cursor"]) if message.params.get("cursor") else ""
    return message.method + cursor + (f" for {json.dumps(selection)}" if selection else "")


def _result_in(response: web.Response) -> bytes:
    match rpc.responses_in(response.headers.items(), body_of(response)):
        case [{"result": dict(result)}] if response.status == 200:
            return rpc.as_body(result)
    return b""


def _substitute(message: rpc.Message, headers: Headers, kept: Mapping[str, bytes]) -> web.Response | None:
    """None for a credential that DuckBrain has never answered: it might not let that one in."""
    if not kept:
        return None
    if not message.has_id:
        return web.Response(status=202)
    own = (JSON_TYPE, ("Outbox-Warning", "DuckBrain does not answer; this is from its last answers"))
    named = results.named_in(headers)
    if refusal := results.refusal_of(message, named, _spoken(kept)):
        return web.Response(status=400, headers=own, body=rpc.as_body(refusal))
    # For a selection that is new, the whole list is better than none.
    selections = (header(headers, rpc.HEADER.lower()), rpc.NONE, "")
    stored = next(filter(None, (kept.get(_name_of(message, each)) for each in selections)), None)
    if message.method == "server/discover" and kept.get(f"{_SPEAKS}{named}") == _NO:
        stored = None  # it is a newer DuckBrain's, which an older one has replaced
    response = results.from_earlier(message, json.loads(stored) if stored else None)
    if response is None:
        return None
    version = results.version_of(message, headers)
    return web.Response(headers=own, body=rpc.as_body(results.answering(message, response, version)))


# `/mcp`: `remember` and `forget` are writes like any other, and every other message passes through.

_LONGEST_BATCH = 100  # DuckBrain's own limit
_TIME_TO_RECORD_THE_REST = 1.0
_WRITES = {remember.TOOL: Operation.CREATE, changes.FORGET: Operation.REMOVE}


class Mcp:
    def __init__(
        self, intercept: Intercept, pass_through: PassThrough, policy: Policy, handshake: Handshake
    ) -> None:
        self._handshake = handshake
        self._intercept = intercept
        self._pass_through = pass_through
        self._policy = policy

    async def __call__(self, request: web.BaseRequest, target: str) -> web.StreamResponse:
        if request.method != "POST":
            return await self._other_method(request, target)
        if not is_json(request.headers.get("Content-Type", "")):
            return await self._pass_through(request, target)  # for DuckBrain to refuse
        try:
            body = await self._intercept.read_body(request)
        except Refusal as refusal:
            refused = _protocol_error(answers.error(refusal.status, refusal.code, str(refusal)))
            refused.force_close()
            return refused

        deadline = monotonic() + self._policy.deadline
        recorded = Request(target, recorded_of(request.headers.items()), body)
        try:
            envelope = rpc.open_envelope(recorded.headers, body, limit=self._intercept.most)
            has_write = _has_write(envelope.messages)
        except Refusal as refusal:
            # DuckBrain reads some encodings that the proxy does not, so such a body could hide a write.
            # One that is too large to be read here is far over DuckBrain's limit, and cannot.
            if refusal.status != 413:
                return _protocol_error(await self._intercept.refuse(request, refusal, recorded, deadline))
            return await self._pass_through(request, target, body)
        if not has_write:
            return await self._without_write(request, recorded, envelope)
        try:
            given = tuple(request.headers.items())
            await self._handshake.check(envelope.messages, given, partial(self._post, target))
        except Refusal as refusal:
            refused = await self._intercept.refuse(request, refusal, recorded, deadline)
            return answer_to_refused(_only_message(envelope), refusal, refused)

        response = web.StreamResponse()
        with suppress(ConnectionError):  # the caller may have gone, so its credits stay
            async with AsyncExitStack() as until_answered:
                if envelope.is_batch:
                    response = await self._batch(request, recorded, envelope, deadline, until_answered)
                else:
                    response = await self._alone(
                        request, recorded, envelope.messages[0], deadline, until_answered
                    )
                await send(request, response)
        return response

    async def _other_method(self, request: web.BaseRequest, target: str) -> web.StreamResponse:
        """A client asks for an event stream with GET. It takes 405 for "none", and all else for a fault."""
        response = await self._pass_through(request, target)
        is_down = response.status in results.DOWN and not response.prepared
        return _no_stream() if is_down and request.method in ("GET", "HEAD") else response

    async def _post(
        self, target: str, message: rpc.Message, headers: Headers, within: float | None
    ) -> web.Response:
        return await self._pass_through.alone(headers, target, message.text.encode(), (), within)

    async def _without_write(
        self, request: web.BaseRequest, recorded: Request, envelope: rpc.Envelope
    ) -> web.StreamResponse:
        """DuckBrain's own answer, or while that is down one that lets the session go on."""
        target, headers, body = recorded
        message = _only_message(envelope)
        version = results.version_of(message, headers)
        # Its answer is held, not streamed, and that way takes only plain UTF-8.
        if results.is_handshake(message) and body == message.text.encode(errors="replace"):
            given = tuple(request.headers.items())
            return await self._handshake.answer(message, given, partial(self._post, target))
        response = await self._pass_through(request, target, body, bypass.in_mcp(envelope.messages))
        if isinstance(response, web.Response) and not response.prepared:
            return answer_of_relayed(message, response, version)
        return response

    async def _batch(
        self,
        request: web.BaseRequest,
        whole: Request,
        envelope: rpc.Envelope,
        deadline: float,
        until_answered: AsyncExitStack,
    ) -> web.StreamResponse:
        """Each message goes alone, as a resend must not repeat the others, and in order, as in DuckBrain."""
        headers = (*end_to_end(whole.headers, without=OF_THE_BODY), JSON_TYPE)
        parts: list[web.Response] = []
        begun = web.StreamResponse(headers=(JSON_TYPE,))
        for index, message in enumerate(envelope.messages):
            # The status is known by then.
            if any(part.status < 400 for part in parts) and not is_listening(request):
                await _probe(request, begun)
            alone = Request(whole.target, headers, message.text.encode(errors="backslashreplace"))
            parts.append(await self._alone(request, alone, message, deadline, until_answered, part=index))
            if message.calls("switch_namespace") and parts[-1].status >= 400:
                # What follows was meant for that namespace, and could land in another.
                skipped = answers.error(424, "NOT_SENT", "an earlier switch_namespace of the batch failed")
                parts += [skipped] * (len(envelope.messages) - len(parts))
                break
        answer = _together(envelope.messages, parts)
        if not begun.prepared:
            return answer
        await begun.write(answers.body_of(answer))
        return begun

    async def _alone(
        self,
        request: web.BaseRequest,
        alone: Request,
        message: rpc.Message,
        deadline: float,
        until_answered: AsyncExitStack,
        *,
        part: int | None = None,
    ) -> web.Response:
        unread: Unread | None = None
        version = results.version_of(message, alone.headers)
        # A write is worth keeping past the deadline, but a slow disk must not be waited for a hundred times.
        is_too_late = part is not None and monotonic() > deadline + _TIME_TO_RECORD_THE_REST
        if (operation := operation_of(message)) and not is_too_late:
            try:
                taking = self._intercept.take(
                    request, alone, deadline, until_answered, part=part, operation=operation
                )
                return answer_to(message, await taking, version)
            except Unread as error:
                unread = error
        within = None if part is None else round(deadline - monotonic(), 2)
        if within is not None and within <= 0:
            return answers.error(504, "NOT_SENT", "the batch's deadline passed before this was sent")
        text, changed = message.text.encode(errors="backslashreplace"), bypass.in_mcp([message])
        response = await self._pass_through.part(request, alone.target, text, changed, within)
        if unread:
            response.headers.extend(unread.added)
            await unread.answered(response.status)
        return answer_of_relayed(message, response, version) if part is None else response


async def _probe(request: web.BaseRequest, answer: web.StreamResponse) -> None:
    """Raises `ConnectionError` if a caller that has closed its half has gone: only writing to it tells."""
    await answer.prepare(request)
    for _ in range(2):  # the first meets the reset that the head drew, and the second reports it
        await answer.write(b" ")


def _only_message(envelope: rpc.Envelope) -> rpc.Message:
    """Empty for a batch."""
    return envelope.messages[0] if envelope.messages and not envelope.is_batch else rpc.Message({}, "")


def operation_of(message: rpc.Message) -> Operation | None:
    return next((operation for tool, operation in _WRITES.items() if message.calls(tool)), None)


def _has_write(messages: list[rpc.Message]) -> bool:
    """Raises `Refusal` for a batch that DuckBrain would refuse whole, if it has a memory to keep."""
    # Taken apart, an array within the array would be a batch of its own.
    if len(messages) <= _LONGEST_BATCH and all(message.fields for message in messages):
        # The answer to a removal has to be read, so that one too goes alone.
        return any(map(operation_of, messages)) or bool(bypass.in_mcp(messages))
    if any(message.calls(remember.TOOL) for message in messages):
        rule = f"a batch must hold only JSON-RPC messages, and at most {_LONGEST_BATCH}"
        raise Refusal(400, "VALIDATION_ERROR", rule)
    return False


def answer_to(call: rpc.Message, taken: web.Response, version: str) -> web.Response:
    """What the intercept says of a write, in MCP's shape and with this caller's id."""
    if isinstance(taken, answers.OwnError):
        if not call.has_id:
            return _protocol_error(taken)
        response = results.failure(call, taken.fields, version)
    elif taken.status == 200:
        [response] = _responses(taken)
    else:
        return taken  # DuckBrain refused the request itself: its credential, its headers, its envelope
    # It is about the key. A call that names no namespace is advised to name one, which is no fault of it.
    if (warning := taken.headers.get("Outbox-Warning")) and call.arguments.get("namespace"):
        response = results.warned(response, warning)
    return _instead_of(taken, 200, results.answering(call, response, version))


def answer_to_refused(call: rpc.Message, refusal: Refusal, refused: answers.OwnError) -> web.Response:
    """For a request that `Handshake.check` has refused. It has the status that DuckBrain would give."""
    code, data = results.INVALID_REQUEST, dict(refused.fields)
    if isinstance(refusal, results.Unsupported):
        code, data = results.UNSUPPORTED, data | refusal.data
    error = results.error(code, f"The memory is not stored. Cause: {refusal}", data)
    return _instead_of(refused, refused.status, error | {"id": call.id})


def answer_of_relayed(call: rpc.Message, relayed: web.Response, version: str) -> web.Response:
    """A tool that DuckBrain did not answer has failed, but the session has not."""
    if not (relayed.status in results.DOWN and call.method == "tools/call" and call.has_id):
        return relayed
    if not isinstance(relayed, answers.OwnError):
        cause = f"DuckBrain, or a gateway before it, answered {relayed.status}"
        relayed = answers.error(relayed.status, "UPSTREAM_UNAVAILABLE", cause)
    elif relayed.fields["code"] != "UPSTREAM_UNAVAILABLE":
        return relayed
    doubt = {"code": results.OUTCOME_UNKNOWN} if results.is_write(call) else {}
    return _instead_of(relayed, 200, results.failure(call, {**relayed.fields, **doubt}, version))


def refusal_of_origin(origin: str) -> web.Response:
    message = f"the Origin {origin[:100]!r} is not allowed; start the proxy with --allowed-host for its host"
    return _protocol_error(answers.error(403, "ORIGIN_NOT_ALLOWED", message))


def _no_stream() -> web.Response:
    error = results.error(results.SERVER_ERROR, "Method Not Allowed: there is no event stream here")
    return web.Response(status=405, headers=(JSON_TYPE, ("Allow", "POST")), body=rpc.as_body(error))


def _protocol_error(taken: answers.OwnError) -> web.Response:
    """For a request that has no call to answer."""
    error = results.error(results.INVALID_REQUEST, str(taken.fields["error"]), taken.fields)
    return _instead_of(taken, taken.status, error)


def _together(messages: list[rpc.Message], parts: list[web.Response]) -> web.Response:
    if all(part.status >= 400 for part in parts):
        return parts[0]  # a wrong credential, say, which a client knows by the status
    responses = []
    for message, part in zip(messages, parts, strict=True):
        if found := _responses(part):
            responses.append(found[0] | {"id": message.id})
        elif part.status != 202:
            said = answers.body_of(part).decode(errors="replace")[:500]
            error = results.error(results.SERVER_ERROR, f"HTTP {part.status}: {said}")
            responses.append(error | {"id": message.id})
    # DuckBrain, too, gives a lone response bare.
    body = rpc.as_body(responses[0] if len(responses) == 1 else responses)
    warnings = {each for part in parts for each in part.headers.getall("Outbox-Warning", ())}
    return web.Response(
        headers=(JSON_TYPE, *(("Outbox-Warning", each) for each in sorted(warnings))), body=body
    )


def _responses(response: web.Response) -> list[dict[str, Any]]:
    return rpc.responses_in(response.headers.items(), answers.body_of(response))


def _instead_of(taken: web.Response, status: int, body: object) -> web.Response:
    headers = (*end_to_end(taken.headers.items(), without=OF_THE_BODY), JSON_TYPE)
    return web.Response(status=status, headers=headers, body=rpc.as_body(body))
