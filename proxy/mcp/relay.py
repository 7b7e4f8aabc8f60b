"""Where a call goes: to the proxy at `--api`, or else by way of the outbox. No write goes unprotected."""

import asyncio
import sys
from collections.abc import Callable
from contextlib import AsyncExitStack, suppress
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from outbox.entry import OPEN, Headers, Request
from outbox.errors import OutboxError
from outbox.reader import read_only
from proxy.duckbrain import bypass, results, rpc
from proxy.duckbrain.address import Address
from proxy.duckbrain.binding import outbox_identity
from proxy.duckbrain.client import Client
from proxy.duckbrain.replies import NoReply, Reply, TooLarge
from proxy.duckbrain.results import Json
from proxy.engine.interface import Policy

# What the bridge is told of the way to DuckBrain.

# For what is answered at once unless something hangs.
SHORT_TIMEOUT = 5.0


class Route(NamedTuple):
    api: Address
    outbox: Path
    credential: Headers = ()
    upstream_host: str | None = None
    secret: bytes | None = None


# Where a call goes: to the proxy at `--api`, or else by way of the outbox. No write goes unprotected.

if TYPE_CHECKING:
    from proxy.mcp.direct import Direct

# Longer than the proxy waits for DuckBrain, whose error says more.
_TIMEOUT = Policy().upstream_timeout + 5
_LOOK_FOR_API_EVERY = 2.0
_LARGEST_REPLY = 256 * 2**20
_NAMESPACES = "/api/namespaces"


class Failed(Exception):
    """The call has no answer of DuckBrain's. `fields` are those of the proxy's errors."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(message)
        self.fields = {
            "error": message,
            "code": code,
            "outbox": {"id": None, "state": None, "cause": message},
        }


class Down(Failed):
    """It may get one later."""


class Relay:
    """`on_direct` is called before the outbox is first opened, which brings in the code that logs."""

    def __init__(self, route: Route, on_direct: Callable[[], None] = lambda: None) -> None:
        self._route = route
        self._on_direct = on_direct
        self._client = Client(route.api, timeout=_TIMEOUT)
        self._stack = AsyncExitStack()
        self._stack.push_async_callback(self._client.aclose)
        # What `--api` has shown itself to be. The proxy may be another one after it has gone unanswered.
        self._is_duckbrain = False
        self._is_proxy = False
        # Whether `--outbox` is known not to be that proxy's, and whether writes are stranded in it.
        self._is_foreign = False
        self._strands = False
        self._directs: dict[Address | None, Direct] = {}
        self._opening = asyncio.Lock()
        self._looking: asyncio.Task[None] | None = None

    async def aclose(self) -> None:
        if self._looking:
            async with self._opening:
                self._looking.cancel()
            await asyncio.wait([self._looking])
        await self._stack.aclose()

    async def ask(self, call: rpc.Message, version: str, call_id: str = "", added: Headers = ()) -> Json:
        """The response to `call`. Raises `Failed`."""
        request = Request("/mcp", (*results.headers_for(call, version), *added), call.text.encode())
        reply = await self._reply(call, request, call_id)
        match rpc.responses_in(reply.headers, reply.body):
            case [response, *_]:
                if self._strands and results.is_write(call):
                    response = results.warned(response, self._about_foreign())
                return response | {"id": call.id}
        raise self._failure(reply)

    async def hear(self, call_id: str) -> None:
        """The client has this write's success, so the same call again is no retry of it."""
        for direct in self._directs.values():
            direct.engine.heard(call_id)
        await self._about_call("POST", "/_proxy/heard", call_id)

    async def is_waiting(self, call_id: str) -> bool:
        """Whether this write is known to be recorded, with only its outcome to come."""
        if any(direct.engine.is_waiting(call_id) for direct in self._directs.values()):
            return True
        reply = await self._about_call("GET", "/_proxy/waiting", call_id)
        return reply is not None and reply.member("waiting") is True

    async def _about_call(self, method: str, target: str, call_id: str) -> Reply | None:
        if self._is_proxy:
            headers = (*self._route.credential, ("Outbox-Call-Id", call_id))
            with suppress(NoReply, TooLarge):
                return await self._client.request(method, target, headers, within=SHORT_TIMEOUT)
        return None

    async def namespaces(self) -> Reply:
        """DuckBrain's listing. Raises `Failed`."""
        try:
            try:
                client = await (await self._direct()).client() if self._is_duckbrain else self._client
                reply = await self._get(_NAMESPACES, client)
            except NoReply as error:
                direct = await self._instead_of_proxy(error, is_write=False)
                reply = await self._get(_NAMESPACES, await direct.client())
        except (NoReply, OutboxError, TooLarge) as error:
            raise Down("UPSTREAM_UNAVAILABLE", str(error) or "the listing is too large") from None
        if reply.status != 200:
            raise self._failure(reply)
        return reply

    async def _reply(self, call: rpc.Message, request: Request, call_id: str) -> Reply:
        is_write = results.is_write(call)
        changes = is_write or bypass.in_mcp([call])
        may_have_arrived = False
        try:
            try:
                # Before every change, since DuckBrain can take the proxy's port at any time.
                if not self._is_duckbrain and (changes or not self._is_proxy):
                    await self._identify()
                if self._is_duckbrain:
                    direct = await self._direct()
                else:
                    return await self._post(call, request, call_id)
            except NoReply as error:
                self._is_proxy, may_have_arrived = False, error.sent
                # A write is safe to send again. So is the handshake, unless it has used up its time.
                is_repeatable = is_write or (results.is_handshake(call) and error.code == "dropped")
                if may_have_arrived and not is_repeatable:
                    raise Down("UPSTREAM_UNAVAILABLE", self._worded(error)) from None
                direct = await self._instead_of_proxy(error, is_write=is_write)
            return await direct.ask(call, request, call_id)
        except (Down, NoReply, OutboxError) as error:
            if may_have_arrived and is_write:
                raise Failed(results.OUTCOME_UNKNOWN, str(error)) from None
            if isinstance(error, Down):
                raise
            if isinstance(error, OutboxError) and self._is_duckbrain and not changes:
                with suppress(NoReply):  # a read needs no outbox
                    return await self._post(call, request, call_id)
            code = "OUTBOX_UNAVAILABLE" if isinstance(error, OutboxError) else "UPSTREAM_UNAVAILABLE"
            raise Down(code, str(error)) from None

    async def _post(self, call: rpc.Message, request: Request, call_id: str) -> Reply:
        """Raises `NoReply` or `Failed`."""
        is_write = results.is_write(call)
        headers = (*request.headers, *self._route.credential, *[("Outbox-Call-Id", call_id)] * is_write)
        within = SHORT_TIMEOUT if results.is_handshake(call) else None
        try:
            reply = await self._client.request(
                "POST", request.target, headers, request.body, max_bytes=_LARGEST_REPLY, within=within
            )
        except TooLarge:
            raise Failed("UPSTREAM_UNAVAILABLE", "the answer is too large to relay; ask for less") from None
        if is_write and reply.status in results.DOWN and not reply.member("outbox"):
            raise NoReply(f"a gateway at {self._route.api} answered {reply.status}", sent=True)
        return reply

    async def _identify(self) -> None:
        """Raises `NoReply`."""
        try:
            reply = await self._get("/_proxy/health")
            if reply.text("service") != "duckbrain-proxy":
                if reply.status in results.DOWN:
                    raise NoReply(f"a gateway at {self._route.api} answered {reply.status}", sent=False)
                self._is_duckbrain, self._is_foreign = True, False
            elif not self._is_proxy:
                self._compare_outbox((await self._get("/_proxy/outbox")).text("id"))
                self._is_proxy = True
        except (NoReply, TooLarge) as error:  # the call itself has not been sent
            raise NoReply(str(error) or f"{self._route.api} is no proxy or DuckBrain", sent=False) from None

    async def _get(self, target: str, client: Client | None = None) -> Reply:
        return await (client or self._client).request(
            "GET", target, self._route.credential, within=SHORT_TIMEOUT
        )

    def _compare_outbox(self, identity: str) -> None:
        """While the proxy can be asked. A write left in another outbox would never be delivered."""
        if not identity:
            return
        self._is_foreign, self._strands = True, False
        with suppress(OutboxError), read_only(self._route.outbox) as queries:
            self._is_foreign = outbox_identity(queries) != identity
            self._strands = not queries.setting("upstream") and queries.count(OPEN) > 0
        if self._is_foreign:
            print(f"duckbrain-proxy: {self._about_foreign()}", file=sys.stderr)

    def _about_foreign(self) -> str:
        route = self._route
        said = f"--outbox {route.outbox} is not the outbox of the proxy at {route.api}"
        if self._strands:
            return f"{said}, and holds queued memories; to deliver them, run `duckbrain-proxy serve` on it"
        return f"{said}, so nothing can be queued while that is stopped"

    async def _instead_of_proxy(self, error: NoReply, *, is_write: bool) -> "Direct":
        """Raises `Down` or `OutboxError`."""
        cause = self._worded(error)
        if self._is_foreign:
            raise Down("UPSTREAM_UNAVAILABLE", f"{cause}; {self._about_foreign()}")
        if not (is_write or self._route.outbox.exists()):
            raise Down("UPSTREAM_UNAVAILABLE", cause)
        direct = await self._direct()
        if not await direct.knows_upstream():
            self._looking = self._looking or asyncio.create_task(self._look_for_api())
            if not is_write:
                raise Down("UPSTREAM_UNAVAILABLE", cause)
        return direct

    def _worded(self, error: NoReply) -> str:
        return str(error) if self._is_duckbrain else str(error).replace("DuckBrain at", "the proxy at", 1)

    async def _look_for_api(self) -> None:
        """If it is DuckBrain, no `serve` will come to deliver what has been queued."""
        while not (self._is_duckbrain or self._is_proxy):
            await asyncio.sleep(_LOOK_FOR_API_EVERY)
            with suppress(NoReply):
                await self._identify()
        with suppress(OutboxError):  # the next write is told of it
            await self._direct()

    async def _direct(self) -> "Direct":
        """Raises `OutboxError`."""
        # Only now, since it takes longer to import than all that a session with the proxy needs.
        from proxy.mcp.direct import open_direct

        upstream = self._route.api if self._is_duckbrain else None
        async with self._opening:
            if upstream not in self._directs:
                self._on_direct()
                self._directs[upstream] = await self._stack.enter_async_context(
                    open_direct(self._route, upstream)
                )
            return self._directs[upstream]

    def _failure(self, reply: Reply) -> Failed:
        """For a reply that holds no response."""
        if reply.member("outbox"):
            message = reply.text("error")
        else:
            message = f"DuckBrain answered {reply.summary(hide=[key for _, key in self._route.credential])}"
        if reply.refuses_credential:
            message += "; check DUCKBRAIN_API_KEY or --api-key-file"
        kind = Down if reply.status in (*results.DOWN, 429) else Failed
        return kind(reply.text("code") or f"HTTP_{reply.status}", message)
