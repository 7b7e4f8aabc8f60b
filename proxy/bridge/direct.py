"""Does the proxy's part in this process, when `serve` is stopped or `--api` is DuckBrain itself."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from aiohttp import web

from outbox.entry import Headers, Operation, Request
from outbox.errors import OutboxError
from outbox.store import Outbox
from proxy.bridge.route import SHORT_TIMEOUT, Route
from proxy.delivery.handover import UNKNOWN_UPSTREAM
from proxy.delivery.metrics import Metrics
from proxy.delivery.refusals import keep_refusal
from proxy.delivery.resident import RefusedHere, Resident, open_resident
from proxy.delivery.submission import NotStarted, Unprotected
from proxy.duckbrain import bypass, results, rpc
from proxy.duckbrain.address import Address
from proxy.duckbrain.body import Refusal
from proxy.duckbrain.client import Client, NoReply
from proxy.duckbrain.replies import Reply
from proxy.server import answers
from proxy.server.handshake import Handshake
from proxy.server.mcp import answer_of_relayed, answer_to, answer_to_refused, operation_of
from proxy.server.observer import Observer
from proxy.server.passthrough import PassThrough

# With nowhere to send a write, there is no outcome to wait for.
_JUST_TO_RECORD = 0.1


class Direct:
    def __init__(self, route: Route, resident: Resident, outbox: Outbox) -> None:
        self._credential = route.credential
        self._resident = resident
        self._handshake = Handshake(outbox)
        self._observer = Observer(outbox, Metrics(), resident.policy)

    async def knows_upstream(self) -> bool:
        return await self._resident.client() is not None

    async def client(self) -> Client:
        if client := await self._resident.client():
            return client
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

    def hear(self, call_id: str) -> None:
        for desk in self._resident.desks:
            desk.hear(call_id)

    def is_waiting(self, call_id: str) -> bool:
        return any(desk.is_waiting(call_id) for desk in self._resident.desks)

    async def _take(self, request: Request, operation: Operation, call_id: str) -> web.Response:
        """Raises `Unprotected`."""
        within = None if await self.knows_upstream() else _JUST_TO_RECORD
        taking = self._resident.take(
            request, credential=self._credential, operation=operation, within=within, call_id=call_id
        )
        try:
            async with taking as outcome:
                return answers.about_write(outcome)
        except RefusedHere as refusal:
            return answers.error(refusal.status, refusal.code, str(refusal), entry=refusal.entry)
        except NotStarted as error:
            return answers.not_carried_out(str(error), error.cause)

    async def _refuse(self, refusal: Refusal, request: Request) -> answers.OwnError:
        entry, desk = None, self._resident.desks[0]
        with suppress(OutboxError):  # the refusal stands, whether or not the body is kept
            entry = await keep_refusal(
                desk, refusal, request, self._credential, if_absent=False, operation=Operation.CREATE
            )
        return answers.error(refusal.status, refusal.code, str(refusal), entry=entry)

    async def _post_briefly(self, call: rpc.Message, headers: Headers, within: float | None) -> web.Response:
        if not await self.knows_upstream():
            return answers.error(502, "UPSTREAM_UNAVAILABLE", UNKNOWN_UPSTREAM)
        return await self._post(call, headers, within or SHORT_TIMEOUT)

    async def _post(self, call: rpc.Message, headers: Headers, within: float | None = None) -> web.Response:
        timeout = self._resident.policy.upstream_timeout
        pass_through = PassThrough(await self.client(), self._observer, timeout=timeout)
        return await pass_through.alone(headers, "/mcp", call.text.encode(), bypass.in_mcp([call]), within)


@asynccontextmanager
async def open_direct(route: Route, upstream: Address | None) -> AsyncIterator[Direct]:
    """Without `upstream`, DuckBrain is where the outbox says. Raises `OutboxError`."""
    opening = open_resident(route.outbox, upstream, upstream_host=route.upstream_host, secret=route.secret)
    async with opening as resident:
        yield Direct(route, resident, await resident.ready())
