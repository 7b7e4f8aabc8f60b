"""A command's dealings with `--api` and the outbox. Slow to import, so commands do that when they run."""

import os
from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager
from functools import partial

import structlog

from outbox.entry import Entry, Headers
from outbox.reader import read_only
from proxy.cli.access import Access, outbox_secret
from proxy.delivery.errands import Errand, ThroughOutbox, Writer
from proxy.delivery.handover import Handover
from proxy.delivery.remote import Api, ThroughProxy
from proxy.duckbrain.client import Client
from proxy.reconcile.evidence import Progress, or_no_verdict, unfinished_entries
from proxy.reconcile.project import Filling, Project
from proxy.reconcile.rivals import UnlessNarrated
from proxy.reconcile.run import Run, reconcile


class Session:
    """Made by `connect`. Nothing is written, and no outbox is made, until a writer is used."""

    def __init__(self, access: Access, api: Api, *, is_proxy: bool, handover: Handover) -> None:
        self.api = api
        self._access = access
        self._is_proxy = is_proxy
        self._handover = handover

    @property
    def writer(self) -> Writer:
        access = self._access
        local = ThroughOutbox(self._handover, access.policy, access.retries, access.wait, self.api.credential)
        writer = ThroughProxy(self.api, local) if self._is_proxy else local
        outbox = None if self._is_proxy and not os.path.exists(access.outbox) else access.outbox  # noqa: PTH110
        return UnlessNarrated(writer, self.api.reads, self.unfinished, outbox, access.wait)

    def unfinished(self, namespace: str) -> list[Entry]:
        # The proxy's outbox is bound to the DuckBrain behind it, whose address is not known here.
        upstream = None if self._is_proxy else self._access.api
        return unfinished_entries(self._access.outbox, namespace, upstream)

    def earlier(self, errand: Errand) -> Entry | None:
        """The unfinished entry of the same errand, if there is one."""
        for entry in self.unfinished(errand.namespace):
            if entry.origin == errand.origin:
                with read_only(self._access.outbox) as queries:
                    if queries.request(entry.id).body == errand.body:
                        return entry
        return None

    async def reconcile(
        self, project: Project, filling: Filling, *, apply: bool, progress: Progress = lambda _: None
    ) -> Run:
        return await reconcile(
            project,
            self.api.reads(project.namespace),
            partial(self.unfinished, project.namespace),
            filling=filling,
            writer=self.writer if apply else None,
            progress=progress,
        )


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


def silence_logs() -> None:
    """The report says what happened, and a log line would break its JSON."""
    structlog.configure(logger_factory=structlog.ReturnLoggerFactory())
