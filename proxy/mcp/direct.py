"""Does the proxy's part in this process, when `serve` is stopped or `--api` is DuckBrain itself."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from aiohttp import web

from outbox.entry import Headers, Operation, Request
from proxy.duckbrain import bypass, results, rpc
from proxy.duckbrain.address import Address
from proxy.duckbrain.client import Client
from proxy.duckbrain.replies import NoReply, Reply
from proxy.duckbrain.write import Refusal
from proxy.engine.engine import Engine, open_engine
from proxy.engine.interface import UNKNOWN_UPSTREAM, NotStarted, Refused, Unprotected, WriteOptions
from proxy.mcp.relay import SHORT_TIMEOUT, Route
from proxy.server import answers
from proxy.server.mcp import Handshake, answer_of_relayed, answer_to, answer_to_refused, operation_of
from proxy.server.passthrough import Observer, PassThrough
from proxy.tasks import monotonic

# With nowhere to send a write, there is no outcome to wait for.
_JUST_TO_RECORD = 0.1


class Direct:
    def __init__(self, route: Route, engine: Engine) -> None:
        self._credential = route.credential
        self.engine = engine
        self._handshake = Handshake(engine.outbox)
        self._observer = Observer(engine)

    async def knows_upstream(self) -> bool:
        await self.engine.refresh()
        return self.engine.client is not None

    async def client(self) -> Client:
        if await self.knows_upstream() and self.engine.client:
            return self.engine.client
        raise NoReply(UNKNOWN_UPSTREAM, sent=False)

    async def ask(self, call: rpc.Message, request: Request, call_id: str) -> Reply:
        """What the proxy would answer. Raises `NoReply` or `OutboxError`."""
        version = results.version_of(call, request.headers)
        headers = (*request.headers, *self._credential)
        if results.is_handshake(call):
            response = await self._handshake.answer(call, headers, self._post_briefly)
        elif operation := operation_of(call):
            try:
                await self._handshake.check([call], headers, self._post_briefly)
                response = answer_to(call, await self._take(request, operation, call_id), version)
            except Refusal as refusal:
                response = answer_to_refused(call, refusal, await self._refuse(refusal, request))
            except Unprotected as change:
                response = answer_of_relayed(call, relayed := await self._post(call, headers), version)
                await change.answered(relayed.status)
        else:
            response = answer_of_relayed(call, await self._post(call, headers), version)
        return Reply(response.status, tuple(response.headers.items()), answers.body_of(response))

    async def _take(self, request: Request, operation: Operation, call_id: str) -> web.Response:
        """Raises `Unprotected`."""
        deadline = None if await self.knows_upstream() else monotonic() + _JUST_TO_RECORD
        options = WriteOptions(operation=operation, credential=self._credential, call_id=call_id)
        try:
            async with self.engine.submit(request, options, deadline) as outcome:
                return answers.about_write(outcome)
        except Refused as refused:
            return answers.refused(refused)
        except NotStarted as error:
            return answers.not_carried_out(str(error), error.cause)

    async def _refuse(self, refusal: Refusal, request: Request) -> answers.OwnError:
        options, deadline = (
            WriteOptions(credential=self._credential),
            monotonic() + self.engine.policy.deadline,
        )
        return answers.refused(await self.engine.refuse(refusal, request, options, deadline))

    async def _post_briefly(self, call: rpc.Message, headers: Headers, within: float | None) -> web.Response:
        if not await self.knows_upstream():
            return answers.error(502, "UPSTREAM_UNAVAILABLE", UNKNOWN_UPSTREAM)
        return await self._post(call, headers, within or SHORT_TIMEOUT)

    async def _post(self, call: rpc.Message, headers: Headers, within: float | None = None) -> web.Response:
        pass_through = PassThrough(await self.client(), self._observer)
        return await pass_through.alone(headers, "/mcp", call.text.encode(), bypass.in_mcp([call]), within)


@asynccontextmanager
async def open_direct(route: Route, upstream: Address | None) -> AsyncIterator[Direct]:
    """Without `upstream`, DuckBrain is where the outbox says. Raises `OutboxError`."""
    opening = open_engine(route.outbox, upstream, upstream_host=route.upstream_host, secret=route.secret)
    async with opening as engine:
        yield Direct(route, engine)
