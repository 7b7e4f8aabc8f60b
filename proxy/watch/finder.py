"""Finds DuckBrain's store once for all the watched projects."""

from collections.abc import Hashable
from contextlib import suppress
from functools import partial
from pathlib import Path

from outbox.entry import Headers
from outbox.errors import OutboxError
from outbox.store import Outbox
from proxy.delivery.holds import monotonic
from proxy.delivery.link import Link
from proxy.recovery.check import Checker, Source
from proxy.watch.settings import Watch

_HOUR = 3600


class Finder:
    """It looks anew when DuckBrain has come or gone, when a check has found another store, and hourly."""

    def __init__(self, outbox: Outbox, link: Link) -> None:
        self._outbox = outbox
        self._link = link
        self._began = monotonic()
        self._checker = Checker(outbox, self._source)
        self._credentials: dict[str, Headers] = {}
        self._looked_in: Hashable = None

    async def roots_for(self, watch: Watch) -> list[Path]:
        if watch.project.store:
            return []
        self._credentials |= {"": watch.credential, watch.project.namespace: watch.credential}
        period = self._link.changed.times_fired, (monotonic() - self._began) // _HOUR
        is_new, self._looked_in = period != self._looked_in, period
        with suppress(OutboxError):  # the census meets that too, and reports it
            return await (await self._checker.stores(anew=is_new)).found(watch.project.namespace)
        return []

    def _source(self, namespace: str) -> Source:
        credential = self._credentials.get(namespace, self._credentials[""])
        return Source(
            partial(self._link.get_aside, self._outbox.sealer.identify(credential), credential), credential
        )
