"""Connects a command or the Python API to DuckBrain and the outbox, for a census, a backfill or a recovery.

The address may be DuckBrain's or a running proxy's. Either way every write is recorded in an outbox first,
and no outbox is made until there is something to write. It is slow to import, so commands do that when they
run.
"""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import AsyncExitStack, aclosing, asynccontextmanager, suppress
from functools import cache, partial
from itertools import chain, groupby
from operator import itemgetter
from pathlib import Path

from outbox.audit import Narrations
from outbox.entry import Code, Headers
from outbox.files import OutboxError, explained, has_server, unusable
from outbox.queries import Queries
from outbox.store import Outbox, open_outbox
from proxy.duckbrain.address import is_same_server, outbox_identity, parse_address
from proxy.duckbrain.client import Client
from proxy.duckbrain.failures import NoVerdict, or_no_verdict
from proxy.duckbrain.reads import Reads
from proxy.duckbrain.replies import NoReply, TooLarge
from proxy.engine.api import Api
from proxy.engine.engine import Engine, Role, open_engine
from proxy.reconcile.backfill import Sender, TickGuard
from proxy.reconcile.evidence import LocalOutbox, NamespaceReader, Progress
from proxy.reconcile.project import Filling, Project
from proxy.reconcile.run import Run, reconcile
from proxy.recovery.check import Checker, NamespaceAccess
from proxy.recovery.evidence import Stores
from proxy.recovery.repair import Repairer
from proxy.recovery.restore import Rewriter
from proxy.recovery.run import Recovery
from proxy.recovery.survey import Scope
from proxy.settings import Access, outbox_secret

_POLL = 0.05
_STATUS_BYTES = 2**24


class ApiSession:
    """Made by `connect`. Nothing is written, and no outbox is made, until a guard is used."""

    def __init__(
        self, access: Access, api: Api, *, is_proxy: bool, engine: Callable[[], Awaitable[Engine]]
    ) -> None:
        self.api = api
        self._access = access
        self.is_proxy = is_proxy
        self._engine = engine
        # The proxy's outbox is bound to the DuckBrain behind it, whose address is not known here.
        self._outbox = LocalOutbox(access.outbox, None if is_proxy else access.api)

    def guard(self, project: Project) -> TickGuard:
        """What the project's narrations are written through."""
        access, namespace, proxy = self._access, project.namespace, self.api if self.is_proxy else None
        sender = Sender(self._engine, access.retries, access.wait, self.api.credential, proxy)
        return TickGuard(
            namespace, sender, self.reads(namespace), self._outbox, lambda _: self._has_loss(project)
        )

    def reads(self, namespace: str) -> Reads:
        return self.api.reads(namespace, self._outbox.emptied(namespace))

    async def upstream(self) -> str:
        """DuckBrain's address. Empty if `--api` is a proxy that does not show its status to this caller."""
        if not self.is_proxy:
            return str(self._access.api)
        with suppress(NoVerdict), or_no_verdict():
            return (await self.api.get("/_proxy/status", _STATUS_BYTES)).text("upstream")
        return ""

    async def settle_strangers(self, project: Project) -> None:
        """Lets DuckBrain answer the open narrations of credentials that it has never accepted.

        Each is a caller's first real text or else a write that blocks nothing, and only DuckBrain can say
        which. It goes with its own credential, as it would if a proxy were running.
        """
        policy, doubtful = project.key_policy(), set[int]()

        def any_open(narrations: Narrations) -> bool:
            waiting = [each for each in narrations.unfinished(project.namespace) if each.is_open]
            for entry in waiting:
                is_accepted = narrations.is_accepted(entry.credential_id)
                is_narration = policy.locate(entry.key) or project.is_timed(entry.key, policy)
                if entry.origin == "caller" and is_narration and not is_accepted:
                    doubtful.add(entry.id)
            return any(each.id in doubtful for each in waiting) and not narrations.is_paused()

        # The census meets whatever goes wrong here, and reports it.
        with suppress(OutboxError, TimeoutError):
            async with asyncio.timeout(self._access.wait):
                while not self.is_proxy and await asyncio.to_thread(self._outbox.ask, any_open, False):
                    await (await self._engine()).refresh()
                    await asyncio.sleep(_POLL)

    async def reconcile(
        self,
        project: Project,
        filling: Filling,
        *,
        apply: bool,
        progress: Progress = lambda _: None,
        reader: NamespaceReader | None = None,
        found: Sequence[Path] = (),
    ) -> Run:
        reader = reader or NamespaceReader([project])
        evidence = reader.evidence(project, self.reads(project.namespace), self._outbox, found, progress)
        return await reconcile(project, evidence, filling, self.guard(project) if apply else None, progress)

    async def _has_loss(self, project: Project) -> bool:
        """A proxy checks for itself, against its own outbox, when the first backfill reaches it."""
        namespace = project.namespace
        source = NamespaceAccess(self.api.get, self.api.credential, project.store)
        with suppress(OutboxError):  # the first write meets that too, and reports it
            if not self.is_proxy and self._outbox.ask(lambda each: each.records.newest(namespace), None):
                async with open_outbox(self._outbox.path, seals=False) as outbox:
                    await Checker(outbox, lambda _: source).check(namespace, Scope())
                    return await outbox.read(lambda queries: queries.records.has_missing(namespace))
        return False


@asynccontextmanager
async def _engine_on_demand(
    access: Access, *, is_proxy: bool
) -> AsyncIterator[Callable[[], Awaitable[Engine]]]:
    """The outbox is opened, or made, only when the first write needs it."""
    opened, opening = list[Engine](), asyncio.Lock()

    async def engine() -> Engine:
        async with opening:
            if not opened:
                opener = open_engine(
                    access.outbox,
                    None if is_proxy else access.api,
                    role=Role.FOLLOWER if is_proxy else Role.STANDBY,
                    policy=access.policy,
                    upstream_host=access.upstream_host,
                    secret=secret,
                )
                opened.append(await stack.enter_async_context(opener))
        return opened[0]

    secret = outbox_secret()
    async with AsyncExitStack() as stack:
        yield engine


@asynccontextmanager
async def connect(access: Access, credential: Headers) -> AsyncIterator[ApiSession]:
    """Raises `NoVerdict` if nothing answers at `--api`: it is then not even known what should."""
    timeout = access.policy.upstream_timeout
    async with aclosing(Client(access.api, timeout=timeout, host=access.upstream_host)) as client:
        api = Api(client, credential, patience=timeout)
        with or_no_verdict():
            is_proxy = await api.is_proxy()
        async with _engine_on_demand(access, is_proxy=is_proxy) as engine:
            yield ApiSession(access, api, is_proxy=is_proxy, engine=engine)


async def reconcile_fleet(
    projects: Sequence[tuple[Project, Headers]],
    access: Access,
    filling: Filling,
    *,
    apply: bool,
    progress: Progress = lambda _: None,
) -> list[Run]:
    """A run for each project, in their order. Each comes with its credential. A namespace is listed once."""
    sharing: dict[str, list[tuple[Project, Headers]]] = {}
    for project, credential in projects:
        sharing.setdefault(project.namespace, []).append((project, credential))
    readers = {
        namespace: NamespaceReader([project for project, _ in each]) for namespace, each in sharing.items()
    }
    runs: dict[str, Run] = {}
    # Looked for once, with the first key that needs it.
    found: list[Path] | None = None
    needs_one = {project.namespace for project, _ in projects if not project.store}

    def tell(name: str, step: str) -> None:
        progress(f"{len(runs) + 1:,} of {len(projects):,}, {name}: {step}" if projects[1:] else step)

    for credential, alike in groupby(chain(*sharing.values()), key=itemgetter(1)):
        waiting = [project for project, _ in alike]
        try:
            async with connect(access, credential) as session:
                for each in waiting if apply else ():
                    await session.settle_strangers(each)
                for each in waiting:
                    if found is None and each.namespace in needs_one:
                        found = await Stores.beside(access.outbox, session.api.reads).found(each.namespace)
                    runs[each.name] = await session.reconcile(
                        each,
                        filling,
                        apply=apply,
                        progress=partial(tell, each.name),
                        reader=readers[each.namespace],
                        found=found if found and each.namespace in needs_one else (),
                    )
        except NoVerdict as error:
            runs = {each.name: Run(each, no_verdict=str(error)) for each in waiting} | runs
    return [runs[project.name] for project, _ in projects]


@asynccontextmanager
async def recovering(
    access: Access,
    settings_of: Callable[[str], tuple[Headers, Path | None]],
    progress: Callable[[str], None],
    *,
    repairs: bool,
) -> AsyncIterator[Recovery]:
    """`settings_of` gives a namespace's key and store. Raises what `or_no_verdict` takes."""
    timeout = access.policy.upstream_timeout
    async with (
        open_outbox(access.outbox, seals=False) as outbox,
        aclosing(Client(access.api, timeout=timeout, host=access.upstream_host)) as client,
    ):
        api_for = cache(lambda credential: Api(client, credential, patience=timeout))
        upstream = await outbox.read(partial(Queries.setting, name="upstream"))
        is_proxy = not (upstream and is_same_server(upstream, str(access.api)))
        if is_proxy:
            await _check_proxy(outbox, api_for(()), upstream)

        def source_of(namespace: str) -> NamespaceAccess:
            credential, store = settings_of(namespace)
            return NamespaceAccess(api_for(credential).get, credential, store)

        def rewriter_of(namespace: str) -> Rewriter:
            credential, _ = settings_of(namespace)
            return Rewriter(engine, access.retries, access.wait, credential)

        async def is_silent() -> bool:
            async with aclosing(Client(parse_address(upstream), timeout=timeout)) as direct:
                return await _is_silent(direct) and await _is_silent(client)

        async with _engine_on_demand(access, is_proxy=is_proxy) as engine:
            repairer = Repairer(outbox, is_silent, progress) if repairs else None
            yield Recovery(Checker(outbox, source_of, progress=progress), rewriter_of, repairer)


async def _check_proxy(outbox: Outbox, api: Api, upstream: str | None) -> None:
    """Another DuckBrain would show every record as lost, and with --apply be given them all."""
    address, advice = api.client.address, "leave --api out, or give --outbox another path"
    if not await api.is_proxy():
        raise OutboxError(f"the outbox {outbox.path} belongs to {upstream}, not to {address}; {advice}")
    if (await api.get("/_proxy/outbox", 2**16)).text("id") != await outbox.read(outbox_identity):
        raise OutboxError(f"the proxy at {address} does not serve the outbox {outbox.path}; {advice}")
    with explained(outbox.path):
        if not has_server(outbox.path):
            raise unusable(outbox.path, f"it is only a copy of the one that {address} serves")


async def _is_silent(client: Client) -> bool:
    """Whether nothing takes a connection at DuckBrain's address, asked directly or through the proxy."""
    with suppress(TooLarge):
        try:
            return (await client.request("GET", "/health")).text("code") == "UPSTREAM_UNAVAILABLE"
        except NoReply as error:
            return error.code == Code.UNREACHABLE
    return False
