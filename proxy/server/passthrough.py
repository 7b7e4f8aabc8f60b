"""A request that is no write is streamed to DuckBrain and back, unchanged, and carried out once.

It waits for a permit under the rate limit, since the proxy may have spent the token that it would have had.
"""

import asyncio
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial

import aiohttp
from aiohttp import web

from outbox.entry import Headers
from proxy import answers
from proxy.answers import credential_in, end_to_end, one_spelling
from proxy.duckbrain import bypass
from proxy.duckbrain.client import Client
from proxy.duckbrain.replies import NoReply, Reply
from proxy.engine.engine import Engine
from proxy.forward import Forwarder, Observation
from proxy.logs import log
from proxy.tasks import monotonic

# DuckBrain's answer, or one that is made in its place.
Answer = web.StreamResponse | Reply

_ADDED_BY_AIOHTTP = ("Content-Type", "Date", "Server")
# The longest that a request waits for a token, in seconds.
_TOKEN_WAIT = 4.0


class Relayed(web.StreamResponse):
    """An answer that has only the headers that DuckBrain gave it, and those that are `added`."""

    def __init__(self, upstream: aiohttp.ClientResponse, added: Headers) -> None:
        headers = (*end_to_end(upstream.headers.items()), *added)
        super().__init__(status=upstream.status, reason=upstream.reason, headers=headers)
        self.absent = [name for name in _ADDED_BY_AIOHTTP if name not in upstream.headers]


class _Whole(Relayed, web.Response):
    """An answer whose body came with its head. It goes out in one write, where a stream takes two."""


async def drop_added_headers(_: web.Request, response: web.StreamResponse) -> None:
    """For `on_response_prepare`, which runs after aiohttp has filled in its defaults."""
    for name in response.absent if isinstance(response, Relayed) else ("Server",):
        response.headers.popall(name, None)


class PassThrough:
    def __init__(self, engine: Engine, client: Client) -> None:
        self.forwarder = Forwarder(engine, client)
        self._engine = engine
        self._client = client
        self._timeout = engine.policy.upstream_timeout

    async def __call__(
        self,
        request: web.BaseRequest,
        target: str,
        begun: bytes = b"",
        *,
        changes: Sequence[bypass.Bypass] = (),
        added: Headers = (),
    ) -> Answer:
        """`begun` is what has been read of the body already, and `changes` is what that asks for.

        `added` are headers for DuckBrain's answer.
        """
        changes = changes or bypass.in_head(request.method, target.partition("?")[0])
        forward = partial(self._forward, request, target, begun, added)
        return await self.forwarder.observed(request.method, changes, forward)

    async def _forward(
        self, request: web.BaseRequest, target: str, begun: bytes, added: Headers, observation: Observation
    ) -> Answer:
        response: Relayed | None = None
        try:
            async with self._paced(request, target, begun) as upstream:
                if upstream.content_length and upstream.content.is_eof():
                    whole = _Whole(upstream, added)
                    whole.body = body = upstream.content.read_nowait()
                    await observation.end(status=upstream.status, reply=Reply(upstream.status, (), body))
                    return whole
                await observation.end(status=upstream.status)
                response = Relayed(upstream, added)
                await _relay(upstream, response, request)
            return response
        except (NoReply, TimeoutError) as error:
            await observation.fail(error)
            cause = str(error if isinstance(error, NoReply) else self._client.timed_out(self._timeout))
        log.warning("passthrough.failed", method=request.method, cause=cause)
        if response is None:
            # Unless its preflight passes, a browser never sends the write that the outbox is there to keep.
            is_preflight = request.method == "OPTIONS" and "Access-Control-Request-Method" in request.headers
            return Reply(200, (), b"") if is_preflight else answers.upstream_unavailable(cause)
        if request.transport:  # ending the answer properly would pass half of it off as the whole
            request.transport.abort()
        return response

    @asynccontextmanager
    async def _paced(
        self, request: web.BaseRequest, target: str, begun: bytes
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        """DuckBrain's answer. A 429 means that nothing was done, so the request may then go again."""
        # The proxy has answered `Expect` itself.
        headers = one_spelling(end_to_end(request.headers.items(), without=("host", "expect")))
        limiter = self._engine.upstream.limiter
        credential_id = self._engine.outbox.sealer.identify(credential_in(headers))
        has_whole_body, until = request.content.at_eof(), monotonic() + _TOKEN_WAIT
        limiter.note_caller(requests=1)
        while True:
            async with AsyncExitStack() as exchange:
                with await limiter.passing_permit(credential_id, until=until) as permit:
                    for_head = await exchange.enter_async_context(asyncio.timeout(self._timeout))
                    body = self._upload(request, begun, for_head) if request.body_exists else None
                    sending = self._client.stream(request.method, target, headers, body)
                    upstream = await exchange.enter_async_context(sending)
                    for_head.reschedule(None)  # an event stream takes as long as it takes
                    head = Reply(upstream.status, tuple(upstream.headers.items()), b"", time.time())
                    permit.used = True  # not sooner, or reads in an outage would wait for tokens
                    permit.observe(head)
                self._engine.upstream.note_passed(head)
                if upstream.status == 429:
                    wait = limiter.bucket(credential_id).wait(monotonic())
                    if has_whole_body and 0 < wait < until - monotonic():
                        continue
                    limiter.note_turned_away(credential_id)
                yield upstream
                return

    async def _upload(
        self, request: web.BaseRequest, begun: bytes, for_head: asyncio.Timeout
    ) -> AsyncIterator[bytes]:
        yield begun  # even if empty, so that the head goes out: DuckBrain may answer without the body
        async for chunk in request.content.iter_any():
            if for_head.when() is not None and not for_head.expired():
                for_head.reschedule(asyncio.get_running_loop().time() + self._timeout)
            yield chunk


async def _relay(upstream: aiohttp.ClientResponse, response: Relayed, request: web.BaseRequest) -> None:
    try:
        await response.prepare(request)
        async for chunk in upstream.content.iter_any():
            await response.write(chunk)
        await response.write_eof()
    except ConnectionError:
        # aiohttp uses one error for both sides, and a caller that has gone is no fault of DuckBrain's.
        if request.transport and not request.transport.is_closing():
            raise
