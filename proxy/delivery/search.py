"""Looks for an entry's record in every namespace where it can be, and gathers what bears on the look."""

from functools import partial
from typing import NamedTuple

from outbox.audit import Audit
from outbox.causes import Code, code_of
from outbox.doubt import Doubts
from outbox.entry import Entry, Operation
from outbox.narrations import BACKFILL
from outbox.queries import Queries
from outbox.records import Records
from outbox.states import FINISHED
from outbox.store import Outbox
from proxy.delivery import rewrites, steps
from proxy.delivery.holds import Held
from proxy.delivery.protocol import Looked, Unseen
from proxy.delivery.readback import Denied, Reader, Readers
from proxy.delivery.repeats import REPLAY
from proxy.delivery.trip import Trip
from proxy.duckbrain.reads import Look, is_of_earlier_month
from proxy.duckbrain.records import Record
from proxy.duckbrain.write import Write

_NO_LANDING = "it names no namespace, and no earlier write shows where DuckBrain puts such writes"
_NO_LIST = "it names no namespace, and DuckBrain does not tell its credential which one is active"


class Nowhere(Exception):
    """There is no telling where the record would be, so its absence cannot be proved."""


class Finding(NamedTuple):
    # Where the entry's record is. Without one, where the entry would be sent now.
    namespace: str
    look: Look
    record: Record | None
    may_have_landed: bool = False


class Search:
    def __init__(self, outbox: Outbox, readers: Readers) -> None:
        self._outbox = outbox
        self._readers = readers

    async def looked(self, trip: Trip) -> Looked | Unseen:
        """Raises as a call does."""
        try:
            finding, write = await self(trip), (await trip.parcel()).write
        except Held as held:
            is_unreadable = code_of(held.cause) is Code.UNREADABLE
            if is_unreadable and await self._outbox.read(lambda queries: Doubts(queries).holds(trip.entry)):
                return Unseen(held.cause)
            raise
        return await self._outbox.read(partial(_looked, trip.entry, write, finding))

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
        return misses[known.active]._replace(
            may_have_landed=any(each.may_have_landed for each in misses.values())
        )

    async def _within(self, trip: Trip, namespace: str) -> Finding:
        entry = trip.entry
        aside = entry.origin == BACKFILL and not entry.may_be_upstream
        reader = self._readers.get(namespace, entry.credential_id, trip.credential(), aside=aside)
        write = (await trip.parcel()).write
        original = Record(write.target_id, entry.key, write.original) if write.original else None
        look = await reader.look(
            entry.key,
            since=steps.look_since(entry),
            after=steps.look_after(entry, original),
            about=entry.target_id if entry.removes else None,
        )
        recent = [record.id for record in steps.since_send(entry, look)]
        owned, overtaken, in_doubt = await self._outbox.read(
            lambda queries: (
                queries.owned(namespace, recent),
                queries.is_overtaken(entry),
                Doubts(queries).holds(entry),
            )
        )
        own = steps.own_record(entry, write, look, owned=owned, overtaken=overtaken, in_doubt=in_doubt)
        if own or not in_doubt:
            return Finding(namespace, look, own)
        return Finding(namespace, look, None, not await self._never_landed(entry, namespace, look, reader))

    async def _never_landed(self, entry: Entry, namespace: str, look: Look, reader: Reader) -> bool:
        """Whether DuckBrain shows that an entry from a backup was never stored, nor any later write."""
        if entry.operation is not Operation.CREATE or entry.memory_id:
            return False
        was_cleared, known, owned = await self._outbox.read(
            lambda queries: (
                Doubts(queries).was_key_cleared(entry, namespace),
                Doubts(queries).known_key(entry, namespace),
                queries.owned(namespace, [record.id for record in look.records]),
            )
        )
        if any(record.id not in owned for record in look.records):
            return False
        return was_cleared or await reader.is_unused(entry.key, known=known)


def _looked(entry: Entry, write: Write, finding: Finding, queries: Queries) -> Looked:
    audit, (namespace, look, own, may_have_landed) = Audit(queries), finding
    earlier = queries.entry(entry.repeat_of) if entry.repeat_of else None
    target = look.with_id(entry.target_id)
    obsolete = None
    if rewrites.is_rewrite(entry):
        try:
            rewrites.check(queries, Records(queries).rewritten_by(entry.id), look)
        except rewrites.Obsolete as reason:
            obsolete = str(reason)
    elif (
        entry.origin == REPLAY
        and earlier
        and earlier.state in FINISHED
        and not look.with_id(earlier.memory_id)
    ):
        obsolete = f"the record of entry {earlier.id}, which it would write again, is not served"
    return Looked(
        namespace,
        write,
        own,
        repeated=earlier and steps.newest_alike(look, earlier.memory_id),
        taken_by=look.records[0].id if look.records and not rewrites.is_rewrite(entry) else None,
        obsolete=obsolete,
        is_overtaken=queries.is_overtaken(entry),
        target=target,
        is_target_old=target is not None and is_of_earlier_month(target.time, look.date),
        is_removed=audit.is_target_taken(entry) if entry.removes else audit.removal(entry) is not None,
        may_have_landed=may_have_landed,
        may_be_blind=look.is_blank and not look.is_november,
    )
