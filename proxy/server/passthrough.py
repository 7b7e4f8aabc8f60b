"""Every other request: streamed to DuckBrain and back, unchanged, and carried out once.

It takes its turn under the rate limit, since the proxy may have spent the token that it would have had.
"""

import asyncio
import secrets
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from functools import partial
from typing import TypeVar

import aiohttp
import structlog
from aiohttp import web

from outbox.edits import Edits
from outbox.entry import Headers
from outbox.errors import OutboxError, unusable
from outbox.records import Audit, Records
from proxy.duckbrain import bypass
from proxy.duckbrain.bypass import Bypass, in_head
from proxy.duckbrain.client import Client
from proxy.duckbrain.replies import NoReply, Reply, TooLarge
from proxy.duckbrain.write import JSON_TYPE
from proxy.engine.engine import Engine
from proxy.server import answers
from proxy.server.answers import OF_THE_BODY, credential_in, end_to_end, one_spelling
from proxy.tasks import monotonic

# Observes what passes through, for the changes that the outbox does not protect.
#
# All are counted. One that removes a known record is also recorded, before DuckBrain can act on it, or
# recovery could take the removal for a loss and undo it. It counts as a deletion only once DuckBrain says
# that it succeeded, and stays in doubt if there is no clear answer.
#
# A switch of the active namespace is noted too, for the queued writes that name no namespace.

_LEAST_PATIENCE = 1.0


class Observer:
    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self.outbox = engine.outbox
        self.patience = max(engine.policy.deadline, _LEAST_PATIENCE)
        self.unprotected = engine.metrics.counter(
            "unprotected_writes", "Writes that passed through without an entry.", route=bypass.ROUTES
        )


class Observation:
    """One request, or one message of a batch."""

    def __init__(self, observer: Observer) -> None:
        self._observer = observer
        # Names this request's removals in the outbox, while it has any.
        self._token: bytes | None = None
        self._removals: set[Bypass] = set()
        self._may_switch = False

    async def see(self, changes: Sequence[Bypass]) -> None:
        """Call it before the request goes on. Raises `OutboxError` if it must not."""
        if removals := {each for each in changes if each.memory_id or each.namespace}:
            await self._record(removals)
        self._may_switch = bypass.SWITCH in changes
        for change in changes:
            if change is not bypass.SWITCH:
                self._observer.unprotected.labels(change.route).inc()

    async def end(
        self, *, status: int | None = None, reply: Reply | None = None, was_sent: bool = True
    ) -> None:
        """Only the first call counts. Should this not reach the disk, the removals stay in doubt."""
        may_switch, self._may_switch = self._may_switch and was_sent, False
        if may_switch and (names := bypass.switched(status, reply)):
            await self._keep(partial(self._observer.engine.note_switch, *names))
        has_succeeded = bypass.has_succeeded(self._removals, status, reply) if was_sent else False
        token, self._token = self._token, None
        if token is None:
            return

        def change(edits: Edits) -> None:
            if has_succeeded is False:
                return Audit(edits).withdraw_removals(token)
            Audit(edits).end_removals(token, status=status, at=time.time())
            for each in self._removals if has_succeeded else ():
                Records(edits).note_removed(each.memory_id, each.namespace, at=time.time())
            return None

        await self._keep(partial(self._observer.outbox.write, change))

    async def _keep(self, write: "Callable[[], asyncio.Future[None]]") -> None:
        with suppress(OutboxError):
            done = write()
            done.add_done_callback(asyncio.Future.exception)
            await asyncio.wait([done], timeout=self._observer.patience)

    async def _record(self, removals: set[Bypass]) -> None:
        outbox, token = self._observer.outbox, secrets.token_bytes(16)

        def change(edits: Edits) -> None:
            for each in removals:
                Audit(edits).begin_removal(
                    token, each.memory_id, each.namespace, how=each.how, at=time.time()
                )

        try:
            async with asyncio.timeout(self._observer.patience):
                # Asked first, so that removing an unknown record costs no sync and works on a full disk.
                matters = await outbox.read(
                    lambda queries: any(
                        Audit(queries).concerns(each.memory_id, each.namespace) for each in removals
                    )
                )
                if matters:
                    self._token, self._removals = token, removals
                    await outbox.write(change)
        except TimeoutError:
            raise unusable(outbox.path, "it did not take the removal in time; the disk is stalling") from None


# Every other request: streamed to DuckBrain and back, unchanged, and carried out once.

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
        response.headers.update(answers.missing_from(response, request))


class PassThrough:
    def __init__(self, client: Client, observer: Observer) -> None:
        self._client = client
        self._upstream = observer.engine.upstream
        self._observer = observer
        self._timeout = observer.engine.policy.upstream_timeout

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
        if response is None and answers.is_preflight(request):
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
        limiter, credential_id = (
            self._upstream.limiter,
            self._observer.outbox.sealer.identify(credential_in(headers)),
        )
        has_whole_body, until = request.content.at_eof(), monotonic() + _TOKEN_WAIT
        limiter.note_caller(requests=1)
        while True:
            async with AsyncExitStack() as exchange:
                with await limiter.passing_permit(credential_id, until=until) as turn:
                    for_head = await exchange.enter_async_context(asyncio.timeout(self._timeout))
                    body = self._upload(request, begun, for_head) if request.body_exists else None
                    sending = self._client.stream(request.method, target, headers, body)
                    upstream = await exchange.enter_async_context(sending)
                    for_head.reschedule(None)  # an event stream takes as long as it takes
                    head = Reply(upstream.status, tuple(upstream.headers.items()), b"", time.time())
                    turn.used = True  # not sooner, or reads in an outage would wait for tokens
                    turn.observe(head)
                self._upstream.note_passed(head)
                if upstream.status == 429:
                    wait = limiter.bucket(credential_id).wait(monotonic())
                    if has_whole_body and 0 < wait < until - monotonic():
                        continue
                    limiter.note_turned_away(credential_id)
                yield upstream
                return

    async def _note_failure(self, error: Exception, observation: Observation) -> None:
        if isinstance(error, NoReply) and not error.sent:
            self._upstream.note_unreachable(error)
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
