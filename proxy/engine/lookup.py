"""Looks for an entry's record in every namespace where it can be, and gathers what else bears on a resend.

A read-back asks for one id, and can only confirm. A *lookup* lists the entry's whole key, in a namespace that
is shown to be readable. So it finds a record whose id was never learnt, and a miss is evidence.
"""

import asyncio
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

from outbox.entry import FINISHED, Code, Entry, Headers, Operation, code_of
from outbox.queries import Queries
from outbox.records import BACKFILL
from outbox.store import Outbox
from proxy.duckbrain.address import REMEMBERED
from proxy.duckbrain.files import is_namespace
from proxy.duckbrain.index import deleted_under
from proxy.duckbrain.reads import Lookup, is_of_earlier_month
from proxy.duckbrain.replies import Record
from proxy.duckbrain.write import DEFAULT_NAMESPACE, Write
from proxy.engine import protocol, rewrites
from proxy.engine.interface import Obsolete
from proxy.engine.protocol import LookedUp, Unseen
from proxy.engine.readback import Denied, Reader, Readers
from proxy.engine.repeats import REPLAY
from proxy.tasks import RetryLater

_NO_LIST = (
    "it names no namespace, and DuckBrain does not tell its credential which one is active; "
    "retry it with a key that may list the namespaces"
)


class Nowhere(Exception):
    """There is no telling where the record would be, so its absence cannot be proved."""


class Found(NamedTuple):
    # Where the entry's record is. Without one, where the entry would be sent now.
    namespace: str
    lookup: Lookup
    record: Record | None
    may_have_landed: bool = False
    is_deleted: bool = False


class _Sought(NamedTuple):
    entry: Entry
    write: Write
    credential: Headers


class Lookups:
    def __init__(self, outbox: Outbox, readers: Readers) -> None:
        self._outbox = outbox
        self._readers = readers
        self._reading_store = asyncio.Lock()

    async def look_up(self, entry: Entry, write: Write, credential: Headers) -> LookedUp | Unseen:
        """Raises `RetryLater`, `Denied` or `Nowhere` if there is neither a record nor a miss."""
        try:
            found = await self._anywhere(_Sought(entry, write, credential))
        except RetryLater as later:
            is_unreadable = code_of(later.cause) is Code.UNREADABLE
            if is_unreadable and await self._outbox.read(lambda queries: queries.is_in_doubt(entry)):
                return Unseen(later.cause)
            raise
        return await self._outbox.read(partial(_looked_up, entry, write, found))

    async def _anywhere(self, sought: _Sought) -> Found:
        entry = sought.entry
        if sought.write.follows_active:
            return await self._wherever_active(sought)
        if entry.namespace:
            return await self._within(sought, entry.namespace)
        if entry.active_namespace:
            return await self._wherever_active(sought)
        # The generations differ in where it goes, and any lookup shows which one this is.
        landing = await self._outbox.read(partial(Queries.landing, body_namespace=entry.body_namespace or ""))
        found = await self._within(sought, landing or entry.body_namespace or DEFAULT_NAMESPACE)
        if not found.lookup.is_november:
            home = landing or DEFAULT_NAMESPACE
            return found if found.namespace == home else await self._within(sought, home)
        if entry.body_namespace:
            is_there = found.namespace == entry.body_namespace
            return found if is_there else await self._within(sought, entry.body_namespace)
        return found if found.record else await self._wherever_active(sought)

    async def _wherever_active(self, sought: _Sought) -> Found:
        """Anyone can switch the active namespace, and back again, while a POST is on its way."""
        entry = sought.entry
        known = await self._readers.namespaces(entry.credential_id, sought.credential)
        misses: list[Found] = []
        trouble: RetryLater | Denied | None = None
        for namespace in protocol.places(entry, known):
            try:
                found = await self._within(sought, namespace)
            except (RetryLater, Denied) as error:  # that rules out a miss, but the record may be in the next
                # A credential that can read some namespaces can't write to the others.
                if not (misses and isinstance(error, Denied)):
                    trouble = trouble or error
                continue
            if found.record:
                return found
            misses.append(found)
        if trouble:
            raise trouble
        if known is None:
            raise Nowhere(_NO_LIST)
        return misses[0]._replace(
            may_have_landed=any(each.may_have_landed for each in misses),
            is_deleted=any(each.is_deleted for each in misses),
        )

    async def _within(self, sought: _Sought, namespace: str) -> Found:
        entry = sought.entry
        if entry.first_sent_at is not None and entry.sent_date is None:
            # Only our own clock has dated its send. Set back since, it would make the record seem too old.
            clock = await self._outbox.read(Queries.clock)
            entry = entry._replace(first_sent_at=clock.at_the_earliest(entry, entry.first_sent_at))
        background = entry.origin == BACKFILL and not entry.may_be_upstream
        reader = self._readers.get(namespace, entry.credential_id, sought.credential, background=background)
        write = sought.write
        original = Record(write.target_id, entry.key, write.original) if write.original else None
        lookup = await reader.look_up(
            entry.key,
            since=protocol.lookup_since(entry),
            after=protocol.lookup_after(entry, original),
            about=entry.target_id if entry.is_change else None,
        )
        recent = [record.id for record in protocol.since_send(entry, lookup)]
        owned, overtaken, in_doubt, after = await self._outbox.read(
            lambda queries: (
                queries.owned(namespace, recent),
                queries.is_overtaken(entry),
                queries.is_in_doubt(entry),
                queries.stored_before(entry, namespace),
            )
        )
        own = protocol.own_record(
            entry, write, lookup, owned=owned, overtaken=overtaken, in_doubt=in_doubt, after=after
        )
        if own:
            return Found(namespace, lookup, own)
        may_have_landed = in_doubt and not await self._never_landed(entry, namespace, lookup, reader)
        is_deleted = await self._has_tombstone(entry, write, namespace, lookup)
        return Found(namespace, lookup, None, may_have_landed, is_deleted)

    async def _has_tombstone(self, entry: Entry, write: Write, namespace: str, lookup: Lookup) -> bool:
        """Whether the store shows its record as deleted. An operator's retry overrules that."""
        if entry.is_change or not (entry.attempts and entry.first_sent_at and is_namespace(namespace)):
            return False
        if not (store := await self._outbox.read(partial(Queries.setting, name=REMEMBERED))):
            return False
        seconds = max(lookup.date - (entry.sent_date or entry.first_sent_at + lookup.skew), 0)
        deleted: list[Record] = []
        with suppress(OSError):  # as without a store
            async with self._reading_store:
                deleted = await asyncio.to_thread(
                    deleted_under, Path(store, namespace), entry.key, seconds=seconds
                )
        owned = await self._outbox.read(
            lambda queries: queries.owned(namespace, [each.id for each in deleted])
        )
        own = protocol.own_record(entry, write, lookup._replace(records=deleted), owned=owned, overtaken=True)
        return own is not None

    async def _never_landed(self, entry: Entry, namespace: str, lookup: Lookup, reader: Reader) -> bool:
        """Whether DuckBrain shows that an entry from a backup was never stored, nor any later write."""
        if entry.operation is not Operation.CREATE or entry.memory_id:
            return False
        was_cleared, known, owned = await self._outbox.read(
            lambda queries: (
                queries.was_key_cleared(entry, namespace),
                queries.known_key(entry, namespace),
                queries.owned(namespace, [record.id for record in lookup.records]),
            )
        )
        if any(record.id not in owned for record in lookup.records):
            return False
        return was_cleared or await reader.is_unused(entry.key, known=known)


def _looked_up(entry: Entry, write: Write, found: Found, queries: Queries) -> LookedUp:
    audit, (namespace, lookup, own, may_have_landed, is_deleted) = queries.audit, found
    earlier = queries.entry(entry.repeat_of) if entry.repeat_of else None
    target = lookup.with_id(entry.target_id)
    obsolete = None
    if rewrites.is_rewrite(entry):
        try:
            rewrites.check(queries, queries.records.rewritten_by(entry.id), lookup)
        except Obsolete as reason:
            obsolete = str(reason)
    elif (
        entry.origin == REPLAY
        and earlier
        and earlier.state in FINISHED
        and not lookup.with_id(earlier.memory_id)
    ):
        obsolete = f"the record of entry {earlier.id}, which it would write again, is not served"
    elif earlier and not earlier.memory_id:  # it stored nothing, but the write before it may be the one meant
        earlier = queries.confirmed_with_retry_token(entry.fingerprint)
    return LookedUp(
        namespace,
        write,
        own,
        repeated=earlier and protocol.newest_alike(lookup, earlier.memory_id),
        taken_by=lookup.records[0].id if lookup.records and not rewrites.is_rewrite(entry) else None,
        obsolete=obsolete,
        is_overtaken=queries.is_overtaken(entry),
        target=target,
        is_target_old=target is not None
        and not lookup.is_november
        and is_of_earlier_month(target.time, lookup.date),
        is_removed=audit.is_target_taken(entry) if entry.is_change else audit.removal(entry) is not None,
        is_deleted=audit.removal(entry) is not None if entry.is_change else is_deleted,
        may_have_landed=may_have_landed,
        may_be_blind=lookup.is_blank and not lookup.is_november,
    )
