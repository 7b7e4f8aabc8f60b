"""Does the proxy's part in this process, when `serve` is stopped or `--api` is DuckBrain itself."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial

from aiohttp import web

from outbox.entry import Operation, Request
from outbox.store import Outbox
from proxy.bridge.route import SHORT_TIMEOUT, Route
from proxy.delivery.handover import UNKNOWN_UPSTREAM
from proxy.delivery.metrics import Metrics
from proxy.delivery.resident import RefusedHere, Resident, open_resident
from proxy.delivery.submission import NotStarted, Unprotected
from proxy.duckbrain import bypass, results, rpc
from proxy.duckbrain.address import Address
from proxy.duckbrain.client import Client, NoReply
from proxy.duckbrain.replies import Reply
from proxy.server import answers
from proxy.server.handshake import Handshake
from proxy.server.mcp import answer_of_relayed, answer_to, operation_of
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
        forward = partial(self._forward, call, request)
        if results.is_handshake(call):
            response = await self._handshake.answer(
                call, version, self._credential, lambda within: forward(within or SHORT_TIMEOUT)
            )
        elif operation := operation_of(call):
            try:
                response = answer_to(call, await self._take(request, operation, call_id), version)
            except Unprotected as change:
                response = answer_of_relayed(call, relayed := await forward(None), version)
                await change.answered(relayed.status)
        else:
            response = answer_of_relayed(call, await forward(None), version)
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

    async def _forward(self, call: rpc.Message, request: Request, within: float | None) -> web.Response:
        timeout = self._resident.policy.upstream_timeout
        pass_through = PassThrough(await self.client(), self._observer, timeout=timeout)
        headers = (*request.headers, *self._credential)
        return await pass_through.alone(headers, request.target, request.body, bypass.in_mcp([call]), within)


@asynccontextmanager
async def open_direct(route: Route, upstream: Address | None) -> AsyncIterator[Direct]:
    """Without `upstream`, DuckBrain is where the outbox says. Raises `OutboxError`."""
    opening = open_resident(route.outbox, upstream, upstream_host=route.upstream_host, secret=route.secret)
    async with opening as resident:
        yield Direct(route, resident, await resident.ready())
