"""Reads a namespace's confirmed entries back, a batch to a listing.

The order makes it safe beside a running proxy. Entries are read before the listing, so each was confirmed
before it was taken. Removals, owners and the store are read after it, so they cover all that it shows.
"""

import asyncio
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from outbox.audit import Audit
from outbox.entry import Entry, Operation
from outbox.states import Move
from proxy.delivery.steps import CLOCK_SLACK
from proxy.delivery.submission import Parcel
from proxy.delivery.verify import judgement
from proxy.delivery.verify.judgement import Case, Finding, Remedy, Seen
from proxy.duckbrain.reads import ReadFailed, Reads, Unreadable, common_prefix, is_of_earlier_month
from proxy.duckbrain.store import Stored, StoreError, namespace_folder, read_store

# Entries held in memory at once.
BATCH = 50_000


class Scope(NamedTuple):
    # Only entries confirmed since then.
    since: float = 0.0
    store: Path | None = None
    force: bool = False


class Extra(NamedTuple):
    """A second record of what `entry` wrote, or the one that it replaced."""

    entry: Entry
    memory_id: str


class Unverified(NamedTuple):
    # None if the cause is not one namespace's.
    namespace: str | None
    cause: str


@dataclass
class Survey:
    """What has been found so far. Entries whose record is served are only counted."""

    checked: int = 0
    findings: list[Finding] = field(default_factory=list)
    extras: dict[str, Extra] = field(default_factory=dict)
    unverified: list[Unverified] = field(default_factory=list)


@dataclass
class _Listing:
    # The live records of the batch's keys, by key and id.
    live: dict[str, dict[str, Seen]]
    # One served record's id for each partition that has any.
    partitions: dict[str | None, str] = field(default_factory=dict)
    exists: bool = True
    skew: float = 0.0

    def own(self, entry: Entry) -> Seen | None:
        return self.live[entry.key].get(entry.memory_id or "")

    def lacks(self, entry: Entry) -> bool:
        return entry.operation is not Operation.REMOVE and not self.own(entry)

    def has_target(self, entry: Entry) -> bool:
        return entry.target_id in self.live[entry.key]


@dataclass
class Verifier:
    """Verifies one namespace. Its reads of the outbox block, so no courier may share its event loop."""

    audit: Audit
    reads: Reads
    namespace: str
    scope: Scope
    progress: Callable[[str], None] = lambda _: None
    _is_same_store: bool = False

    async def add_to(self, survey: Survey) -> None:
        """Raises what `Reads`, the store and the outbox raise if the evidence is incomplete."""
        after = 0
        while entries := self.audit.confirmed(
            self.namespace, since=self.scope.since, after=after, limit=BATCH
        ):
            self.progress(f"reading {self.namespace} back: {survey.checked:,} entries checked")
            # A listing by prefix shows a record of an earlier month even after its deletion.
            is_old = is_of_earlier_month(min(entry.created_at for entry in entries), time.time())
            listing = await self._list(
                entries, "" if is_old else common_prefix([each.key for each in entries])
            )
            missing = (self._recorded(entry) for entry in entries if listing.lacks(entry))
            findings = [judgement.accounted_for(case) for case in missing]
            if not all(findings) or any(map(listing.has_target, entries)):
                listing, findings = await self._investigate(entries)
            removals = [entry for entry in entries if entry.operation is Operation.REMOVE]
            back = list(self._came_back(removals, entries, listing))
            survey.findings += [*filter(None, findings), *back]
            for extra in self._extras(entries, listing):
                survey.extras.setdefault(extra.memory_id, extra)
            survey.checked += len(entries) - len(removals) + len(back)
            if len(entries) < BATCH:  # asking again would never end beside a busy proxy
                return
            after = entries[-1].id

    async def _list(self, entries: list[Entry], prefix: str) -> _Listing:
        listing = _Listing({entry.key: {} for entry in entries})
        unseen = {entry.memory_id for entry in entries}
        oldest = min(entry.created_at for entry in entries) - CLOCK_SLACK
        async for page in self.reads.pages(prefix):
            listing.exists, listing.skew = not page.reply.lacks_namespace, page.reply.date - page.reply.at
            for record in page.records:
                seen = Seen.of(record)
                listing.partitions[judgement.partition(record.fields.get("domain"), seen.time)] = seen.id
                if record.key in listing.live:
                    listing.live[record.key][seen.id] = seen
                    unseen.discard(seen.id)
            if not unseen and page.has_more and page.reaches_back_to(oldest + listing.skew):
                break
        rebound_at = self.audit.setting("rebound_at") or 0
        self._is_same_store |= any(entry.updated_at < rebound_at and listing.own(entry) for entry in entries)
        return listing

    async def _investigate(self, entries: list[Entry]) -> tuple[_Listing, list[Finding | None]]:
        """Something is missing, so look again: at the whole namespace, its keys and its files."""
        keys: set[str] = set()
        blindness: ReadFailed | None = None
        try:
            # The keys come first, or one that is written between the two reads would pass for deleted.
            keys = set(await self.reads.keys())
        except Unreadable as error:
            blindness = error
        listing = await self._list(entries, "")
        if keys and not listing.partitions:
            try:
                await self.reads.check_readable()
                blindness = ReadFailed("the namespace changed while it was being listed; try again")
            except Unreadable as error:
                blindness = error
        stored = await self._read_store(entries, listing)

        cases = [self._recorded(entry) for entry in entries if listing.lacks(entry)]
        if stored:
            cases = [case._replace(is_tombstoned=case.entry.memory_id in stored.deleted) for case in cases]
        # A namespace whose records have all been deleted cannot be told from an unreadable one.
        if blindness and not all(map(judgement.accounted_for, cases)):
            raise blindness
        tombstoned_keys = set(stored.deleted.values() if stored else ())
        return listing, [
            judgement.accounted_for(case)
            or judgement.judge(
                self._upstream(case, listing, stored)._replace(
                    key_is_listed=case.entry.key in keys, key_has_tombstones=case.entry.key in tombstoned_keys
                ),
                force=self.scope.force,
            )
            for case in cases
        ]

    async def _read_store(self, entries: list[Entry], listing: _Listing) -> Stored | None:
        root = self.scope.store
        if root is None:
            return None
        stored = await asyncio.to_thread(read_store, root, self.namespace, progress=self.progress)
        folder = namespace_folder(root, self.namespace)
        if stored is None:
            if listing.exists:
                raise StoreError(f"the store has no folder {folder}, though DuckBrain has; check --store")
            return None
        # A copy of the store, or another's, would lack the tombstones too.
        served = {*listing.partitions.values(), *(entry.memory_id for entry in entries if listing.own(entry))}
        if served.difference(stored.deleted, (each.id for live in stored.live.values() for each in live)):
            raise StoreError(f"{folder} lacks records that DuckBrain serves; check --store")
        return stored

    def _recorded(self, entry: Entry) -> Case:
        audit = self.audit
        return Case(
            entry,
            removal=audit.removal(entry),
            rewrite=audit.rewrite(entry),
            is_written_off=any(event.action == Remedy.WRITE_OFF for event in audit.history(entry.id)),
        )

    def _upstream(self, case: Case, listing: _Listing, stored: Stored | None) -> Case:
        audit, entry = self.audit, case.entry
        with audit.snapshot():
            if audit.entry(entry.id) is None:
                raise ReadFailed(f"entry {entry.id} was pruned while it was being verified; try again")
            write, at = Parcel.stored(audit, entry).write, entry.stored_at
        twins = judgement.copies(
            judgement.likeness(write.domain, write.content),
            self._earliest_copy(entry, at),
            self._unowned(entry.key, listing),
        )
        on_disk = [Seen.of(record) for record in stored.live.get(entry.key, ())] if stored else []
        parquet = stored.parquet if stored else []
        return case._replace(
            stored_at=at,
            successor=audit.successor(entry),
            predates_upstream=not self._is_same_store
            and entry.updated_at < (audit.setting("rebound_at") or 0),
            live=list(listing.live[entry.key].values()),
            twin=twins[0].id if twins else None,
            namespace_exists=listing.exists,
            partition_is_served=judgement.partition(write.domain, at or entry.updated_at)
            in listing.partitions,
            has_store=stored is not None,
            is_on_disk=any(record.id == entry.memory_id for record in on_disk),
            others_on_disk=on_disk,
            parquet=next((name for name in parquet if judgement.may_hold(name, write.domain, at)), None),
        )

    def _came_back(self, removals: list[Entry], entries: list[Entry], listing: _Listing) -> Iterator[Finding]:
        """A deleted memory is back, too, if the disk is from before a PUT and has an earlier version."""
        replaced = {each.memory_id: each.target_id for each in entries if each.operation is Operation.REPLACE}
        for entry in removals:
            version = entry.target_id
            while version and version not in listing.live[entry.key]:
                version = replaced.pop(version, None)
            if version and not self._recorded(entry).is_written_off:
                yield judgement.came_back(entry, version)

    def _extras(self, entries: list[Entry], listing: _Listing) -> Iterator[Extra]:
        # By key, then likeness: a key can have thousands of entries and of records.
        suspects: dict[str, dict[int | None, list[Seen]]] = {}
        for entry in entries:
            own, live = listing.own(entry), listing.live[entry.key]
            if entry.operation is Operation.REPLACE and entry.target_id in live:
                yield Extra(entry, entry.target_id)
            if own is None or len(live) == 1 or entry.operation is Operation.REMOVE:
                continue
            if entry.restores and (lost := self.audit.entry(entry.restores)) and listing.own(lost):
                yield Extra(lost, own.id)  # the lost record has come back
            if entry.key not in suspects:
                suspects[entry.key] = {}
                for record in self._unowned(entry.key, listing):
                    suspects[entry.key].setdefault(record.likeness, []).append(record)
            if alike := suspects[entry.key].get(own.likeness):
                for copy in judgement.copies(own.likeness, self._earliest_copy(entry, own.time), alike):
                    yield Extra(entry, copy.id)

    def _unowned(self, key: str, listing: _Listing) -> list[Seen]:
        """The key's records that no entry owns, may come to own, or may have owned before it was pruned."""
        audit, live = self.audit, listing.live[key]
        with audit.snapshot():
            if not live or audit.has_record_in_doubt(self.namespace, key):
                return []
            owned, pruned_until = audit.owned(self.namespace, live), audit.setting("pruned_until")
        horizon = pruned_until + listing.skew + CLOCK_SLACK if pruned_until else 0
        return [record for record in live.values() if record.id not in owned and (record.time or 0) > horizon]

    def _earliest_copy(self, entry: Entry, at: float | None) -> float | None:
        sends = [event.at for event in self.audit.history(entry.id) if event.action == Move.SEND]
        return judgement.earliest_copy(entry, at, sends)
