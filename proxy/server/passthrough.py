"""Every other request: streamed to DuckBrain and back, unchanged, and carried out once.

It takes its turn under the rate limit, since the proxy may have spent the token that it would have had.
"""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from typing import TypeVar

import aiohttp
import structlog
from aiohttp import web

from outbox.entry import Headers
from outbox.errors import OutboxError
from proxy.delivery.holds import monotonic
from proxy.delivery.link import Link
from proxy.duckbrain.bypass import Bypass, in_head
from proxy.duckbrain.client import Client, NoReply, TooLarge
from proxy.duckbrain.replies import Reply
from proxy.server import answers, cors
from proxy.server.headers import JSON_TYPE, OF_THE_BODY, credential_in, end_to_end, one_spelling
from proxy.server.observer import Observation, Observer

log = structlog.get_logger()

_Answer = TypeVar("_Answer", bound=web.StreamResponse)

_ADDED_BY_AIOHTTP = ("Content-Type", "Date", "Server")
# The longest that a request waits for a token, in seconds.
_TOKEN_WAIT = 4.0


class Relayed(web.StreamResponse):
    """An answer that has only the headers that DuckBrain gave it, and those that are `added`."""

    def __init__(self, upstream: aiohttp.ClientResponse, added: Headers = ()) -> None:
        headers = (*end_to_end(upstream.headers.items()), *added)
        super().__init__(status=upstream.status, reason=upstream.reason, headers=headers)
        self.absent = [name for name in _ADDED_BY_AIOHTTP if name not in upstream.headers]


class _Whole(Relayed, web.Response):
    """An answer whose body came with its head. It goes out in one write, where a stream takes two."""

    def __init__(self, upstream: aiohttp.ClientResponse, added: Headers) -> None:
        super().__init__(upstream, added)
        self.body = upstream.content.read_nowait()


async def drop_added_headers(_: web.Request, response: web.StreamResponse) -> None:
    """For `on_response_prepare`, which runs after aiohttp has filled in its defaults."""
    for name in response.absent if isinstance(response, Relayed) else ("Server",):
        response.headers.popall(name, None)


async def allow_pages(request: web.Request, response: web.StreamResponse) -> None:
    """For `on_response_prepare`."""
    if not isinstance(response, Relayed):
        response.headers.update(cors.missing_from(response, request))


class PassThrough:
    def __init__(
        self,
        client: Client,
        observer: Observer,
        *,
        timeout: float,
        link: Link | None = None,
    ) -> None:
        self._client = client
        self._link = link or Link(client)
        self._observer = observer
        self._timeout = timeout

    async def __call__(
        self,
        request: web.BaseRequest,
        target: str,
        begun: bytes = b"",
        changes: Sequence[Bypass] = (),
        added: Headers = (),
    ) -> web.StreamResponse:
        """`begun` is what has been read of the body already, and `changes` is what that asks for.

        `added` are headers for DuckBrain's answer.
        """
        forward = partial(self._forward, request, target, begun, added)
        changes = changes or in_head(request.method, target.partition("?")[0])
        if not changes:
            return await forward(Observation(self._observer))
        return await self._observing(request.method, changes, forward)

    async def part(
        self,
        request: web.BaseRequest,
        target: str,
        body: bytes,
        changes: Sequence[Bypass],
        within: float | None = None,
    ) -> web.Response:
        """Send one JSON message of a batch alone, with the batch's headers, and hold its answer."""
        return await self.alone(request.headers.items(), target, body, changes, within)

    async def alone(
        self,
        given: Iterable[tuple[str, str]],
        target: str,
        body: bytes,
        changes: Sequence[Bypass],
        within: float | None = None,
    ) -> web.Response:
        """Post one JSON message, with the `given` headers, and hold its answer."""
        dropped = ("host", "expect", "accept-encoding", *OF_THE_BODY)
        headers = (*one_spelling(end_to_end(given, without=dropped)), JSON_TYPE)

        async def forward(observation: Observation) -> web.Response:
            try:
                reply = await self._client.request("POST", target, headers, body, within=within)
            except (NoReply, TooLarge) as error:
                await self._note_failure(error, observation)
                cause = (
                    str(error)
                    or "DuckBrain's answer is too large to hold; if it is in a batch, send it alone"
                )
                log.warning("passthrough.failed", method="POST", cause=cause)
                return answers.error(502, "UPSTREAM_UNAVAILABLE", cause)
            await observation.end(status=reply.status, reply=reply)
            kept = end_to_end(reply.headers, without=("content-length",))
            return web.Response(status=reply.status, headers=kept, body=reply.body)

        return await self._observing("POST", changes, forward)

    async def _observing(
        self,
        method: str,
        changes: Sequence[Bypass],
        forward: Callable[[Observation], Awaitable[_Answer]],
    ) -> _Answer | web.Response:
        observation = Observation(self._observer)
        try:
            await observation.see(changes)
            return await forward(observation)
        except OutboxError as error:
            await observation.end(was_sent=False)
            log.error("removal.unrecorded", method=method, cause=str(error))
            return answers.outbox_unavailable(
                f"the removal could not be recorded, so it was not forwarded: {error}"
            )
        finally:
            await observation.end()

    async def _forward(
        self, request: web.BaseRequest, target: str, begun: bytes, added: Headers, observation: Observation
    ) -> web.StreamResponse:
        response: Relayed | None = None
        try:
            async with self._paced(request, target, begun) as upstream:
                if upstream.content_length and upstream.content.is_eof():
                    whole = _Whole(upstream, added)
                    reply = Reply(upstream.status, (), answers.body_of(whole))
                    await observation.end(status=upstream.status, reply=reply)
                    return whole
                await observation.end(status=upstream.status)
                response = Relayed(upstream, added)
                await _relay(upstream, response, request)
            return response
        except (NoReply, TimeoutError) as error:
            await self._note_failure(error, observation)
            cause = str(error if isinstance(error, NoReply) else self._client.timed_out(self._timeout))
        log.warning("passthrough.failed", method=request.method, cause=cause)
        if response is None and cors.is_preflight(request):
            return web.Response()  # or a browser would never send the write that the outbox is there to keep
        if response is None:
            return answers.error(502, "UPSTREAM_UNAVAILABLE", cause)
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
        pacer, credential_id = self._link.pacer, self._observer.outbox.sealer.identify(credential_in(headers))
        has_whole_body, until = request.content.at_eof(), monotonic() + _TOKEN_WAIT
        pacer.note_caller(requests=1)
        while True:
            async with AsyncExitStack() as exchange:
                with await pacer.passing_turn(credential_id, until=until) as turn:
                    for_head = await exchange.enter_async_context(asyncio.timeout(self._timeout))
                    body = self._upload(request, begun, for_head) if request.body_exists else None
                    sending = self._client.stream(request.method, target, headers, body)
                    upstream = await exchange.enter_async_context(sending)
                    for_head.reschedule(None)  # an event stream takes as long as it takes
                    head = Reply(upstream.status, tuple(upstream.headers.items()), b"", time.time())
                    turn.used = True  # not sooner, or reads in an outage would wait for tokens
                    turn.observe(head)
                self._link.note_passed(head)
                if upstream.status == 429:
                    wait = pacer.budget(credential_id).wait(monotonic())
                    if has_whole_body and 0 < wait < until - monotonic():
                        continue
                    pacer.note_turned_away(credential_id)
                yield upstream
                return

    async def _note_failure(self, error: Exception, observation: Observation) -> None:
        if isinstance(error, NoReply) and not error.sent:
            self._link.note_unreachable(error)
            await observation.end(was_sent=False)
        else:
            await observation.end()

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
