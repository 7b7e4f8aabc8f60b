"""A command's dealings with `--api` and the outbox. Slow to import, so commands do that when they run."""

import asyncio
import os
from collections.abc import AsyncIterator, Sequence
from contextlib import aclosing, asynccontextmanager, suppress
from functools import partial
from itertools import chain, groupby
from operator import itemgetter
from pathlib import Path

import structlog

from outbox.entry import Entry, Headers
from outbox.errors import OutboxError
from outbox.narrations import Narrations
from outbox.reader import read_only
from outbox.records import Records
from outbox.store import open_outbox
from proxy.cli.access import Access, outbox_secret
from proxy.delivery.errands import Errand, ThroughOutbox, Writer
from proxy.delivery.failures import NoVerdict, or_no_verdict
from proxy.delivery.handover import Handover
from proxy.delivery.remote import Api, ThroughProxy
from proxy.duckbrain.client import Client
from proxy.duckbrain.reads import Reads
from proxy.reconcile.evidence import LocalOutbox, Progress, Survey, unfinished_entries
from proxy.reconcile.project import Filling, Project
from proxy.reconcile.rivals import UnlessNarrated
from proxy.reconcile.run import Run, reconcile
from proxy.recovery.check import Checker, Source
from proxy.recovery.stores import Stores
from proxy.recovery.survey import Scope

_POLL = 0.05
_STATUS_BYTES = 2**24


class Session:
    """Made by `connect`. Nothing is written, and no outbox is made, until a writer is used."""

    def __init__(self, access: Access, api: Api, *, is_proxy: bool, handover: Handover) -> None:
        self.api = api
        self._access = access
        self.is_proxy = is_proxy
        self._handover = handover
        # The proxy's outbox is bound to the DuckBrain behind it, whose address is not known here.
        self._outbox = LocalOutbox(access.outbox, None if is_proxy else access.api)

    @property
    def writer(self) -> Writer:
        access = self._access
        local = ThroughOutbox(self._handover, access.policy, access.retries, access.wait, self.api.credential)
        writer = ThroughProxy(self.api, local) if self.is_proxy else local
        outbox = None if self.is_proxy and not os.path.exists(access.outbox) else access.outbox  # noqa: PTH110
        return UnlessNarrated(writer, self.reads, self.unfinished, outbox, access.wait)

    def reads(self, namespace: str) -> Reads:
        return self.api.reads(namespace, self._outbox.emptied(namespace))

    async def upstream(self) -> str:
        """DuckBrain's address. Empty if `--api` is a proxy that does not show its status to this caller."""
        if not self.is_proxy:
            return str(self._access.api)
        with suppress(NoVerdict), or_no_verdict():
            return (await self.api.get("/_proxy/status", _STATUS_BYTES)).text("upstream")
        return ""

    def unfinished(self, namespace: str) -> list[Entry]:
        return unfinished_entries(self._outbox.path, namespace, self._outbox.upstream)

    def earlier(self, errand: Errand) -> Entry | None:
        """The unfinished entry of the same errand, if there is one."""
        for entry in self.unfinished(errand.namespace):
            if entry.origin == errand.origin:
                with read_only(self._access.outbox) as queries:
                    if queries.request(entry.id).body == errand.body:
                        return entry
        return None

    async def settle_strangers(self, project: Project) -> None:
        """Lets DuckBrain answer the open narrations of credentials that it has never accepted.

        Each is a caller's first real text or else a write that blocks nothing, and only DuckBrain can say
        which. It goes with its own credential, as it would if a proxy were running.
        """
        policy, doubtful = project.key_policy(), set[int]()

        def any_open(narrations: Narrations) -> bool:
            waiting = [each for each in narrations.unfinished(project.namespace) if each.is_open]
            for entry in waiting:
                _, _, is_accepted = narrations.room_for(entry.credential_id)
                is_narration = policy.locate(entry.key) or project.is_timed(entry.key, policy)
                if entry.origin == "caller" and is_narration and not is_accepted:
                    doubtful.add(entry.id)
            return any(each.id in doubtful for each in waiting) and not narrations.is_paused()

        # The census meets whatever goes wrong here, and reports it.
        with suppress(OutboxError, TimeoutError):
            async with asyncio.timeout(self._access.wait):
                while not self.is_proxy and await asyncio.to_thread(self._outbox.ask, any_open, False):
                    await self._handover.ready()
                    await asyncio.sleep(_POLL)

    async def reconcile(
        self,
        project: Project,
        filling: Filling,
        *,
        apply: bool,
        progress: Progress = lambda _: None,
        survey: Survey | None = None,
        found: Sequence[Path] = (),
    ) -> Run:
        return await reconcile(
            project,
            self.reads(project.namespace),
            partial(self.unfinished, project.namespace),
            filling=filling,
            writer=self.writer if apply else None,
            has_loss=partial(self._has_loss, project),
            progress=progress,
            outbox=self._outbox,
            survey=survey,
            found=found,
        )

    async def _has_loss(self, project: Project) -> bool:
        """A proxy checks for itself, against its own outbox, when the first backfill reaches it."""
        namespace = project.namespace
        source = Source(self.api.get, self.api.credential, project.store)
        with suppress(OutboxError):  # the first write meets that too, and reports it
            if not self.is_proxy and self._outbox.ask(lambda each: Records(each).newest(namespace), None):
                async with open_outbox(self._outbox.path, seals=False) as outbox:
                    await Checker(outbox, lambda _: source).check(namespace, Scope())
                    return await outbox.read(lambda queries: Records(queries).has_missing(namespace))
        return False


@asynccontextmanager
async def connect(access: Access, credential: Headers) -> AsyncIterator[Session]:
    """Raises `NoVerdict` if nothing answers at `--api`: it is then not even known what should."""
    timeout = access.policy.upstream_timeout
    async with aclosing(Client(access.api, timeout=timeout, host=access.upstream_host)) as client:
        api = Api(client, credential, patience=timeout)
        with or_no_verdict():
            is_proxy = await api.is_proxy()
        handover = Handover(
            access.outbox, None if is_proxy else client, access.policy, secret=outbox_secret()
        )
        async with aclosing(handover):
            yield Session(access, api, is_proxy=is_proxy, handover=handover)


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
    surveys = {namespace: Survey([project for project, _ in each]) for namespace, each in sharing.items()}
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
                        survey=surveys[each.namespace],
                        found=found if found and each.namespace in needs_one else (),
                    )
        except NoVerdict as error:
            runs = {each.name: Run(each, no_verdict=str(error)) for each in waiting} | runs
    return [runs[project.name] for project, _ in projects]


def silence_logs() -> None:
    """The report says what happened, and a log line would break its JSON."""
    structlog.configure(logger_factory=structlog.ReturnLoggerFactory())
