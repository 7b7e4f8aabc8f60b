"""Where the bridge sends a call: to the proxy at `--api`, or else to an engine of its own on the outbox.

What always holds:

- No write goes unprotected. If the proxy is stopped, or `--api` is DuckBrain itself, it is recorded here.
- An address that the bridge has only guessed gets no key and no call until the outbox's own proxy shows
  that it is there. Any program can take a port that is free.
- The engine is imported only then, since that takes longer than all that a session with the proxy needs.
- A client can keep a bridge running for weeks. After an upgrade the bridge loads no new module beside its old
  ones, and leaves an outbox of a newer format alone. It goes on relaying, and asks to be restarted.
"""

import asyncio
import sys
from collections.abc import Callable
from contextlib import AsyncExitStack, aclosing, suppress
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from outbox.entry import OPEN, Headers, Request
from outbox.files import OutboxError, has_server
from outbox.reader import read_only
from proxy import answers
from proxy.duckbrain import bypass, rpc
from proxy.duckbrain.address import Address, is_same_server, outbox_identity, parse_address
from proxy.duckbrain.client import Client
from proxy.duckbrain.replies import NoReply, Reply, TooLarge
from proxy.engine.interface import Policy, WriteOptions
from proxy.mcp import messages
from proxy.mcp.messages import Json
from proxy.reconcile.project import Watch
from proxy.tasks import monotonic

if TYPE_CHECKING:
    from proxy.mcp.calls import Calls

# Longer than the proxy waits for DuckBrain, whose error says more.
_TIMEOUT = Policy().upstream_timeout + 5
# For what is answered at once unless something hangs.
_SHORT_TIMEOUT = 5.0
# With nowhere to send a write, there is no outcome to wait for.
_JUST_TO_RECORD = 0.1
_LOOK_EVERY = 2.0
_LARGEST_REPLY = 256 * 2**20
_PACKAGES = [Path(__file__).parents[2] / name for name in ("outbox", "proxy")]
_UPGRADED = (
    "duckbrain-proxy has been upgraded, and this bridge (`duckbrain-proxy mcp`) must be restarted from its "
    "MCP client; until then it can write only while `serve` runs"
)


class Route(NamedTuple):
    api: Address
    outbox: Path
    credential: Headers = ()
    upstream_host: str | None = None
    secret: bytes | None = None
    # The projects whose keys are checked while no proxy does that.
    watches: tuple[Watch, ...] = ()
    # `api` is only where the outbox's proxy is expected. Nobody has said to trust whatever answers there.
    is_guess: bool = False
    # The one DuckBrain that the credential is for, if that is known.
    upstream: Address | None = None
    # Whether the config has since been changed to give this credential to this other address. It blocks.
    has_moved_to: Callable[[Address], bool] = lambda _: False
    # `api` is not where the outbox's proxy listens, so only its answer can show that it is that proxy.
    is_foreign: bool = False


class Failed(Exception):
    """The call has no answer of DuckBrain's. `fields` are those of the proxy's errors."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(message)
        self.fields = answers.error(502, code, message).json


class Down(Failed):
    """It may get one later."""


class Relay:
    """`on_direct` is called before the outbox is first opened, which brings in the code that logs."""

    def __init__(self, route: Route, on_direct: Callable[[], None] = lambda: None) -> None:
        self._route = route
        self._on_direct = on_direct
        self._client = Client(route.api, timeout=_TIMEOUT)
        # What `--api` has shown itself to be. The proxy may be another one after it has gone unanswered.
        self._is_duckbrain = False
        self._is_proxy = False
        # Whether `--outbox` is known not to be that proxy's, and whether writes are stranded in it.
        self._is_foreign = route.is_foreign
        self._strands = False
        # For the proxy's own routes. They need no key, but a gateway in front of them may.
        self._at_api = () if route.is_guess else route.credential
        # What the outbox's proxy answers, and the DuckBrain that it is in front of.
        self._identity: str | None = None
        self._bound = route.upstream
        self._sources = _sources()
        self._proxy_version = ""
        self._is_outdated = False
        # By the address that each engine was given. With None, DuckBrain is where the outbox says.
        self._calls: dict[Address | None, Calls] = {}
        self._vet = WriteOptions().vet
        self._engines = AsyncExitStack()
        self._opening = asyncio.Lock()
        self._looking: asyncio.Task[None] | None = None

    async def aclose(self) -> None:
        async with aclosing(self._client), self._engines:
            if self._looking:
                async with self._opening:
                    self._looking.cancel()
                await asyncio.wait([self._looking])

    async def ask(self, call: rpc.Message, version: str, call_id: str = "", added: Headers = ()) -> Json:
        """The response to `call`. Raises `Failed`."""
        request = Request("/mcp", (*messages.headers_for(call, version), *added), call.body)
        reply = await self._reply(call, request, call_id)
        match rpc.responses_in(reply.headers, reply.body):
            case [response, *_]:
                if self._strands and messages.is_write(call):
                    response = messages.warned(response, self._about_foreign())
                if self._is_outdated and messages.is_write(call):
                    response = messages.warned(response, _UPGRADED)
                return response | {"id": call.id}
        raise self._failure(reply)

    async def hear(self, call_id: str) -> None:
        """The client has this write's success, so the same call again is no retry of it."""
        for calls in self._calls.values():
            calls.engine.heard(call_id)
        await self._about_call("POST", "/_proxy/heard", call_id)

    async def is_waiting(self, call_id: str) -> bool:
        """Whether this write is known to be recorded, with only its outcome to come."""
        if any(calls.engine.is_waiting(call_id) for calls in self._calls.values()):
            return True
        reply = await self._about_call("GET", "/_proxy/waiting", call_id)
        return reply is not None and reply.member("waiting") is True

    async def _about_call(self, method: str, target: str, call_id: str) -> Reply | None:
        if self._is_proxy:
            headers = (*self._at_api, ("Outbox-Call-Id", call_id))
            with suppress(NoReply, TooLarge):
                return await self._client.request(method, target, headers, within=_SHORT_TIMEOUT)
        return None

    async def namespaces(self) -> Reply:
        """DuckBrain's listing. Raises `Failed`."""
        try:
            try:
                await self._identify()
                client = (await self._open()).engine.client if self._is_duckbrain else self._client
                reply = await self._listing(client)
            except NoReply as error:
                calls = await self._instead_of_proxy(error, is_write=False)
                reply = await self._listing(calls.engine.client)
        except (NoReply, OutboxError, TooLarge) as error:
            raise Down("UPSTREAM_UNAVAILABLE", str(error) or "the listing is too large") from None
        if reply.status != 200:
            raise self._failure(reply)
        return reply

    async def _listing(self, client: Client | None) -> Reply:
        assert client
        return await client.request("GET", "/api/namespaces", self._route.credential, within=_SHORT_TIMEOUT)

    async def _reply(self, call: rpc.Message, request: Request, call_id: str) -> Reply:
        is_write = messages.is_write(call)
        changes = is_write or bypass.in_mcp([call])
        may_have_arrived = False
        try:
            try:
                # Before every change, since DuckBrain can take the proxy's port at any time.
                if changes or not self._is_proxy or self._route.is_guess:
                    await self._identify()
                if not self._is_duckbrain:
                    return await self._post(call, request, call_id)
                calls = await self._open()
            except NoReply as error:
                self._is_proxy, may_have_arrived = False, error.sent
                # A write is safe to send again. So is the handshake, unless it has used up its time.
                is_repeatable = is_write or (messages.is_handshake(call) and error.code == "dropped")
                if may_have_arrived and not is_repeatable:
                    raise Down("UPSTREAM_UNAVAILABLE", self._worded(error)) from None
                calls = await self._instead_of_proxy(error, is_write=is_write)
            return await self._answer_here(calls, call, request, call_id, is_resend=may_have_arrived)
        except (Down, NoReply, OutboxError) as error:
            if may_have_arrived and is_write:
                raise Failed(answers.OUTCOME_UNKNOWN, str(error)) from None
            if isinstance(error, Down):
                raise
            if isinstance(error, OutboxError) and self._is_duckbrain and not changes:
                with suppress(NoReply):  # a read needs no outbox
                    return await self._post(call, request, call_id)
            code = "OUTBOX_UNAVAILABLE" if isinstance(error, OutboxError) else "UPSTREAM_UNAVAILABLE"
            raise Down(code, str(error)) from None

    async def _answer_here(
        self, calls: "Calls", call: rpc.Message, request: Request, call_id: str, *, is_resend: bool
    ) -> Reply:
        from proxy.mcp.calls import Exchange  # loaded with `calls`

        engine, credential = calls.engine, self._route.credential
        async with AsyncExitStack() as until_answered:  # the engine learns from `hear` that the client has it
            exchange = Exchange(
                request,
                (*request.headers, *credential),
                WriteOptions(credential=credential, call_id=call_id, vet=self._vet),
                monotonic() + (engine.policy.deadline if engine.client else _JUST_TO_RECORD),
                until_answered,
                handshake_timeout=_SHORT_TIMEOUT,
                is_resend=is_resend,
            )
            return await calls.answer(rpc.Envelope([call], False, request.body), exchange)

    async def _post(self, call: rpc.Message, request: Request, call_id: str) -> Reply:
        """Raises `NoReply` or `Failed`."""
        is_write = messages.is_write(call)
        headers = (*request.headers, *self._route.credential, *[("Outbox-Call-Id", call_id)] * is_write)
        within = _SHORT_TIMEOUT if messages.is_handshake(call) else None
        try:
            reply = await self._client.request(
                "POST", request.target, headers, request.body, max_bytes=_LARGEST_REPLY, within=within
            )
        except TooLarge:
            raise Failed("UPSTREAM_UNAVAILABLE", "the answer is too large to relay; ask for less") from None
        if is_write and reply.status in messages.DOWN and not reply.member("outbox"):
            raise NoReply(f"a gateway at {self._route.api} answered {reply.status}", sent=True)
        return reply

    async def _identify(self) -> None:
        """Raises `NoReply`."""
        route = self._route
        if self._is_duckbrain:
            return
        try:
            reply = await self._get("/_proxy/health")
            if reply.text("service") != "duckbrain-proxy":
                if reply.status in messages.DOWN:
                    raise NoReply(f"a gateway at {route.api} answered {reply.status}", sent=False)
                if route.is_guess:
                    raise NoReply(f"another program than the proxy answers at {route.api}", sent=False)
                self._is_duckbrain, self._is_foreign = True, False
                return
            is_new = not self._is_proxy or reply.text("version") != self._proxy_version
            identity = (await self._get("/_proxy/outbox")).text("id") if is_new or route.is_guess else ""
            if route.is_guess:
                await self._check_own(identity)
            if is_new and identity and not self._check_for_upgrade():
                self._compare_outbox(identity)
            self._is_proxy, self._proxy_version = True, reply.text("version")
        except (NoReply, TooLarge, OutboxError) as error:  # the call itself has not been sent
            raise NoReply(str(error) or f"{route.api} is no proxy or DuckBrain", sent=False) from None

    async def _get(self, target: str) -> Reply:
        return await self._client.request("GET", target, self._at_api, within=_SHORT_TIMEOUT)

    async def _check_own(self, identity: str) -> None:
        """Raises `NoReply` unless it is the outbox's proxy, or the outbox knows no DuckBrain to go by."""
        if identity != self._identity or self._has_moved():
            await self._read_binding()
        route = self._route
        # Anybody can ask a proxy for its identity and repeat it later, but only `serve` holds the lock.
        if self._bound and (self._has_moved() or identity != self._identity or not has_server(route.outbox)):
            raise NoReply(f"another proxy than that of {route.outbox} answers at {route.api}", sent=False)

    async def _read_binding(self) -> None:
        """The bridge follows its outbox to another address only if the config has gone there too."""
        with suppress(OutboxError), read_only(self._route.outbox) as queries:
            if bound := queries.setting("upstream"):
                self._identity, self._bound = outbox_identity(queries), parse_address(bound)
        if (
            self._bound
            and self._has_moved()
            and await asyncio.to_thread(self._route.has_moved_to, self._bound)
        ):
            self._route = self._route._replace(upstream=self._bound)

    def _has_moved(self) -> bool:
        return not is_same_server(str(self._bound), str(self._route.upstream or self._bound))

    def _compare_outbox(self, identity: str) -> None:
        """While the proxy can be asked. A write left in another outbox would never be delivered."""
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

    async def _instead_of_proxy(self, error: NoReply, *, is_write: bool) -> "Calls":
        """Raises `Down` or `OutboxError`."""
        cause = self._worded(error)
        if self._is_foreign:
            raise Down("UPSTREAM_UNAVAILABLE", f"{cause}; {self._about_foreign()}")
        if is_write or self._route.outbox.exists():
            calls = await self._open()
            if is_write or calls.engine.client:
                return calls
        raise Down("UPSTREAM_UNAVAILABLE", cause)

    def _worded(self, error: NoReply) -> str:
        return str(error) if self._is_duckbrain else str(error).replace("DuckBrain at", "the proxy at", 1)

    async def _open(self) -> "Calls":
        """Raises `OutboxError`."""
        if self._route.upstream:
            await self._read_binding()
        route = self._route
        upstream = route.api if self._is_duckbrain else route.upstream
        async with self._opening:
            if self._check_for_upgrade():
                self._calls.clear()
                await self._engines.aclose()
                raise OutboxError(_UPGRADED)
            if upstream not in self._calls:
                from proxy.engine.engine import open_engine
                from proxy.forward import Forwarder
                from proxy.mcp.calls import Calls
                from proxy.reconcile.misfiled import vet_alone

                self._on_direct()
                engine = await self._engines.enter_async_context(
                    open_engine(
                        route.outbox, upstream, upstream_host=route.upstream_host, secret=route.secret
                    )
                )
                self._calls[upstream] = Calls(engine, Forwarder(engine))
                self._vet = vet_alone(route.watches)
                self._looking = self._looking or asyncio.create_task(self._keep_looking())
            await self._calls[upstream].engine.refresh()
            return self._calls[upstream]

    async def _keep_looking(self) -> None:
        """An open engine delivers by itself, so what concerns it must be noticed between calls too."""
        while self._calls:
            await asyncio.sleep(_LOOK_EVERY)
            # If `--api` turns out to be DuckBrain, no `serve` will come to deliver what has been queued.
            if not (self._is_proxy or any(each.engine.client for each in self._calls.values())):
                with suppress(NoReply):
                    await self._identify()
            with suppress(OutboxError):  # the next write is told of it
                await self._open()

    def _check_for_upgrade(self) -> bool:
        """Whether the outbox is out of reach for good. Once the engine is loaded, new files do no harm."""
        if not self._is_outdated:
            has_new_files = not self._calls and _sources() != self._sources
            self._is_outdated = has_new_files or _has_newer_format(self._route.outbox)
            if self._is_outdated:
                print(_UPGRADED, file=sys.stderr)
        return self._is_outdated

    def _failure(self, reply: Reply) -> Failed:
        """For a reply that holds no response."""
        if reply.member("outbox"):
            message = reply.text("error")
        else:
            message = f"DuckBrain answered {reply.summary(hide=[key for _, key in self._route.credential])}"
        if reply.refuses_credential:
            message += "; check DUCKBRAIN_API_KEY or --api-key-file"
        kind = Down if reply.status in (*messages.DOWN, 429) else Failed
        return kind(reply.text("code") or f"HTTP_{reply.status}", message)


def _sources() -> dict[Path, float]:
    """When each of the program's files was written. Empty while they are being replaced."""
    with suppress(OSError):
        return {file: file.stat().st_mtime for package in _PACKAGES for file in package.rglob("*.py")}
    return {}


def _has_newer_format(outbox: Path) -> bool:
    try:
        with read_only(outbox, as_written=True):
            return False
    except OutboxError as error:
        return "a newer release wrote it" in str(error)
