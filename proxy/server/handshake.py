"""Lets an MCP session begin while DuckBrain is down, from the last answers that its credential was given.

Otherwise the session dies at `initialize`, and its `remember` never reaches the outbox.
"""

import asyncio
import json
from collections.abc import Awaitable, Callable
from contextlib import suppress

from aiohttp import web

from outbox.answers import LARGEST_ANSWER, Answers
from outbox.edits import Edits
from outbox.entry import Headers
from outbox.errors import OutboxError
from outbox.store import Outbox
from proxy.duckbrain import results, rpc
from proxy.server.answers import body_of
from proxy.server.headers import JSON_TYPE

# With an answer at hand, a DuckBrain that hangs is not waited for longer than this. Nor is a slow disk.
_PATIENCE = 2.0
_LONGEST_CURSOR = 1024


class Handshake:
    def __init__(self, outbox: Outbox) -> None:
        self._outbox = outbox

    async def answer(
        self,
        message: rpc.Message,
        version: str,
        credential: Headers,
        ask: Callable[[float | None], Awaitable[web.Response]],
    ) -> web.Response:
        """`ask` sends the message to DuckBrain, and waits for the given seconds or else as long as usual."""
        credential_id, kept = self._outbox.sealer.identify(credential), {}
        with suppress(OutboxError, TimeoutError):
            async with asyncio.timeout(_PATIENCE):
                kept = await self._outbox.read(lambda queries: Answers(queries).given_to(credential_id))
        substitute = _substitute(message, version, kept)
        response = await ask(None if substitute is None else _PATIENCE)
        if response.status in (*results.DOWN, 429):
            return response if substitute is None else substitute
        if response.status == 401 and kept:  # the key has been revoked
            await self._change(lambda edits: Answers(edits).forget(credential_id))
        elif response.status == 200 and (name := _name_of(message)):
            result = _result_in(response)
            if result != kept.get(name) and 0 < len(result) <= LARGEST_ANSWER:
                await self._change(lambda edits: Answers(edits).keep(credential_id, name, result))
        return response

    async def _change(self, change: Callable[[Edits], None]) -> None:
        """DuckBrain has answered, so no trouble of the outbox's may fail the request."""
        with suppress(OutboxError, TimeoutError):
            async with asyncio.timeout(_PATIENCE):
                await self._outbox.write(change)


def _name_of(message: rpc.Message) -> str:
    """What its answer is kept under. Empty if it is not kept."""
    cursor = json.dumps(message.params["cursor"]) if message.params.get("cursor") else ""
    return (
        message.method + cursor
        if message.method in results.OPENING and len(cursor) <= _LONGEST_CURSOR
        else ""
    )


def _result_in(response: web.Response) -> bytes:
    match rpc.responses_in(response.headers.items(), body_of(response)):
        case [{"result": dict(result)}]:
            return rpc.as_body(result)
    return b""


def _substitute(message: rpc.Message, version: str, kept: dict[str, bytes]) -> web.Response | None:
    """None for a credential that DuckBrain has never answered: it might not let that one in."""
    if not kept:
        return None
    if not message.has_id:
        return web.Response(status=202)
    stored = kept.get(_name_of(message))
    response = results.from_earlier(message, json.loads(stored) if stored else None)
    if response is None:
        return None
    headers = (JSON_TYPE, ("Outbox-Warning", "DuckBrain does not answer; this is from its last answers"))
    return web.Response(headers=headers, body=rpc.as_body(results.answering(message, response, version)))
