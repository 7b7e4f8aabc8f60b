"""Looks for an entry's record in every namespace where it can be."""

from functools import partial
from typing import NamedTuple

from outbox.queries import Queries
from outbox.store import Outbox
from proxy.delivery import steps
from proxy.delivery.holds import Held
from proxy.delivery.readback import Denied, Readers
from proxy.delivery.trip import Trip
from proxy.duckbrain.reads import Look
from proxy.duckbrain.records import Record

_NO_LANDING = "it names no namespace, and no earlier write shows where DuckBrain puts such writes"
_NO_LIST = "it names no namespace, and DuckBrain does not tell its credential which one is active"


class Nowhere(Exception):
    """There is no telling where the record would be, so its absence cannot be proved."""


class Finding(NamedTuple):
    # Where the entry's record is. Without one, where the entry would be sent now.
    namespace: str
    look: Look
    record: Record | None


class Search:
    def __init__(self, outbox: Outbox, readers: Readers) -> None:
        self._outbox = outbox
        self._readers = readers

    async def __call__(self, trip: Trip) -> Finding:
        """A finding without a record is a miss. Raises `Held`, `Denied` or `Nowhere` if there is neither."""
        entry = trip.entry
        if (await trip.parcel()).write.follows_active:
            return await self._wherever_active(trip)
        namespace = entry.namespace or await self._outbox.read(
            partial(Queries.landing, body_namespace=entry.body_namespace or "")
        )
        if not namespace:
            raise Nowhere(_NO_LANDING)
        return await self._within(trip, namespace)

    async def _wherever_active(self, trip: Trip) -> Finding:
        """Anyone can switch the active namespace, and back again, while a POST is on its way."""
        entry = trip.entry
        known = await self._readers.namespaces(entry.credential_id, trip.credential())
        misses: dict[str, Finding] = {}
        trouble: Held | Denied | None = None
        for namespace in steps.places(entry, known):
            try:
                finding = await self._within(trip, namespace)
            except (Held, Denied) as error:  # that rules out a miss, but the record may be in the next
                trouble = trouble or error
                continue
            if finding.record:
                return finding
            misses[namespace] = finding
        if trouble:
            raise trouble
        if known is None:
            raise Nowhere(_NO_LIST)
        return misses[known.active]

    async def _within(self, trip: Trip, namespace: str) -> Finding:
        entry = trip.entry
        aside = entry.origin == "backfill" and not entry.may_be_upstream
        reader = self._readers.get(namespace, entry.credential_id, trip.credential(), aside=aside)
        look = await reader.look(entry.key, since=steps.look_since(entry))
        write = (await trip.parcel()).write
        recent = [record.id for record in steps.since_send(entry, look)]
        owned, overtaken = await self._outbox.read(
            lambda queries: (queries.owned(namespace, recent), queries.is_overtaken(entry))
        )
        return Finding(
            namespace, look, steps.own_record(entry, write, look, owned=owned, overtaken=overtaken)
        )
