"""What DuckBrain has told a credential about MCP, so that the proxy can speak for it while it is down.

Otherwise a session dies at `initialize`, and its `remember` never reaches the outbox. The proxy promises no
more than DuckBrain would: a `remember` that is queued in a version that DuckBrain refuses is never stored.
"""

import asyncio
import json
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress

from outbox.edits import Edits
from outbox.entry import Headers
from outbox.files import OutboxError
from outbox.store import Outbox
from outbox.summary import LARGEST_ANSWER
from proxy.answers import credential_in
from proxy.duckbrain import rpc
from proxy.duckbrain.replies import Reply
from proxy.duckbrain.write import JSON_TYPE, header
from proxy.mcp import messages

# Posts a message with these headers to DuckBrain, and waits for the given seconds or else as long as usual.
Post = Callable[[Headers, rpc.Message, float | None], Awaitable[Reply]]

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

    async def answer(self, message: rpc.Message, headers: Headers, post: Post) -> Reply:
        """DuckBrain's answer to a message of the handshake, or while that is down its last one."""
        kept = await self._kept(headers)
        substitute = _substitute(message, headers, kept)
        response = await post(headers, message, None if substitute is None else _PATIENCE)
        if response.status in (*messages.DOWN, 429):
            return response if substitute is None else substitute
        await self._learn(message, headers, response, kept)
        return response

    async def check_version(self, call: rpc.Message, headers: Headers, post: Post) -> None:
        """Raises `Unsupported` unless DuckBrain speaks the version that `headers` name."""
        version = messages.named_in(headers)
        if version is None or version in messages.ALWAYS_SPOKEN:
            return
        kept = await self._kept(headers)
        if version in _spoken(kept):
            return
        if messages.as_version(version):  # it may be a newer DuckBrain, whose client began with a write
            trial = messages.beside(call, "tools/list")
            trial_headers = (*messages.headers_for(trial, version), *credential_in(headers))
            response = await post(trial_headers, trial, _PATIENCE)
            await self._learn(trial, trial_headers, response, kept)
            if _result_in(response) or response.status in (401, 403):  # the write itself is told of those
                return
        raise messages.Unsupported(version, _spoken(kept))

    async def _kept(self, headers: Headers) -> dict[str, bytes]:
        credential_id = self._identify(headers)
        with suppress(OutboxError, TimeoutError):
            async with asyncio.timeout(_PATIENCE):
                return await self._outbox.read(lambda queries: queries.answers.given_to(credential_id))
        return {}

    async def _learn(
        self, message: rpc.Message, headers: Headers, response: Reply, kept: Mapping[str, bytes]
    ) -> None:
        """DuckBrain has answered, so no trouble of the outbox's may fail the request."""
        credential_id = self._identify(headers)
        is_revoked = response.status == 401 and bool(kept)
        shown = _shown_by(message, headers, response, kept)
        news = {name: each for name, each in shown.items() if each != kept.get(name)}

        def keep(edits: Edits) -> None:
            if is_revoked:
                edits.answers.forget(credential_id)
            for name, each in news.items():
                edits.answers.keep(credential_id, name, each)

        if is_revoked or news:
            with suppress(OutboxError, TimeoutError):
                async with asyncio.timeout(_PATIENCE):
                    await self._outbox.write(keep)

    def _identify(self, headers: Headers) -> bytes:
        return self._outbox.sealer.identify(credential_in(headers))


def _shown_by(
    message: rpc.Message, headers: Headers, response: Reply, kept: Mapping[str, bytes]
) -> dict[str, bytes]:
    """What is to be kept of DuckBrain's answer, by name."""
    result, version = _result_in(response), messages.named_in(headers) or ""
    if not result:
        is_refused = response.status == 400 and b"unsupported protocol version" in response.body.lower()
        return {_SPEAKS + version: _NO} if is_refused and _SPEAKS + version in kept else {}
    if message.method == "initialize":  # DuckBrain ignores its header
        version = json.loads(result).get("protocolVersion")
    is_news = messages.as_version(version) and version not in messages.ALWAYS_SPOKEN
    shown = {_SPEAKS + version: _YES} if is_news else {}
    name = _name_of(message, header(headers, messages.PROFILES_HEADER.lower()))
    if message.method in messages.OPENING and len(name) <= _LONGEST_NAME and len(result) <= LARGEST_ANSWER:
        shown[name] = result
    return shown


def _spoken(kept: Mapping[str, bytes]) -> list[str]:
    agreed = (name.removeprefix(_SPEAKS) for name, each in kept.items() if each == _YES)
    return sorted({*messages.ALWAYS_SPOKEN, *agreed})


def _name_of(message: rpc.Message, selection: str) -> str:
    """What its answer is kept under. Each page and each selection of profiles has its own list of tools."""
    cursor = json.dumps(message.params["cursor"]) if message.params.get("cursor") else ""
    return message.method + cursor + (f" for {json.dumps(selection)}" if selection else "")


def _result_in(response: Reply) -> bytes:
    match rpc.responses_in(response.headers, response.body):
        case [{"result": dict(result)}] if response.status == 200:
            return rpc.as_body(result)
    return b""


def _substitute(message: rpc.Message, headers: Headers, kept: Mapping[str, bytes]) -> Reply | None:
    """None for a credential that DuckBrain has never answered: it might not let that one in."""
    if not kept:
        return None
    if not message.has_id:
        return Reply(202, (), b"")
    own = (JSON_TYPE, ("Outbox-Warning", "DuckBrain does not answer; this is from its last answers"))
    named = messages.named_in(headers)
    if refusal := messages.refusal_of(message, named, _spoken(kept)):
        return Reply(400, own, rpc.as_body(refusal))
    # For a selection that is new, the whole list is better than none.
    selections = (header(headers, messages.PROFILES_HEADER.lower()), messages.NO_PROFILE, "")
    stored = next(filter(None, (kept.get(_name_of(message, each)) for each in selections)), None)
    if message.method == "server/discover" and kept.get(f"{_SPEAKS}{named}") == _NO:
        stored = None  # it is a newer DuckBrain's, which an older one has replaced
    response = messages.from_earlier(message, json.loads(stored) if stored else None)
    if response is None:
        return None
    version = messages.version_of(message, headers)
    return Reply(200, own, rpc.as_body(messages.answering(message, response, version)))
