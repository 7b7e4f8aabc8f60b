"""Gathers what DuckBrain serves of one namespace, and what its store holds.

DuckBrain is read first and its files afterwards, so the files must hold every record that was served. A
folder that doesn't is a copy or another server's, and would lack the tombstones too.

With the store, one bounded listing is enough. If that is not the whole namespace, the files say what
DuckBrain serves, once reads of the newest records have shown that it reads these very files.
"""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from proxy.delivery.failures import NoVerdict, or_no_verdict
from proxy.duckbrain.index import Index, Place, Seen, read_index, seen_of
from proxy.duckbrain.lines import has_expired, partition_of
from proxy.duckbrain.reads import Page, ReadFailed, Reads
from proxy.duckbrain.records import Record
from proxy.duckbrain.store import StoreError
from proxy.recovery.pacing import Breathe, Pace


@dataclass
class Evidence:
    index: Index | None = None
    # The live records that DuckBrain has listed. None if its files stand for them.
    listed: dict[str, Seen] | None = None
    # Why DuckBrain itself could not be read. Only with a store is there any evidence then.
    unread: NoVerdict | None = None
    exists: bool = True
    is_november: bool | None = None
    # DuckBrain has served a record that the store holds.
    proves_store: bool = False
    expired: set[str] = field(default_factory=set)
    # The rest is only without a store: the records as they were served, and each partition's earliest time.
    records: list[Record] = field(default_factory=list)
    partitions: dict[str, float] = field(default_factory=dict)
    # The listing stopped before the records that are older than was asked for.
    is_partial: bool = False

    def live(self) -> dict[str, Seen]:
        if self.listed is not None or self.index is None:
            return self.listed or {}
        return {name: seen for name, seen in self.index.records.items() if seen.place is Place.LIVE}

    def note(self, page: Page, breathe: Breathe) -> None:
        self.exists, self.listed = not page.reply.lacks_namespace, self.listed or {}
        self.is_november = page.is_november if self.exists else page.reply.status == 404
        for record in page.records:
            breathe()
            seen = self.listed[record.id] = seen_of(record)
            if has_expired(record.fields, at=page.reply.date):
                self.expired.add(record.id)
            if self.index is None:
                partition = partition_of(record.fields.get("domain"), seen.time)
                self.partitions[partition] = min(seen.time, self.partitions.get(partition, seen.time))
        if self.index is None:
            self.records += page.records


@dataclass
class Gatherer:
    namespace: str
    reads: Reads
    pace: Pace
    # The record that the outbox got last, which a stale copy of the store is the likeliest to lack.
    newest_id: str | None
    # When DuckBrain's address last changed. Files without a later record may be the folder that it left.
    rebound_at: float = 0.0

    async def gather(self, roots: AsyncGenerator[Path, None], *, is_given: bool, since: float) -> Evidence:
        """Raises `NoVerdict`. With `since`, on the proxy's clock, older records may be left out."""
        with or_no_verdict():
            async with aclosing(roots):
                async for root in roots:
                    try:
                        return await self._with_store(root / self.namespace)
                    except StoreError:
                        if is_given:
                            raise
            evidence = Evidence()
            await self._list(evidence, since)
            if evidence.exists and not evidence.listed and await self.reads.check_readable():
                raise ReadFailed("the namespace changed while it was being listed; try again")
            return evidence

    async def _with_store(self, folder: Path) -> Evidence:
        """Raises `StoreError` if the folder can't be read, or is not the one that DuckBrain reads."""
        read = partial(self.pace.run, partial(read_index, folder))
        try:
            with or_no_verdict():
                sample = await self.reads.sample()
        except NoVerdict as error:
            index = await read()
            return Evidence(index, unread=error, exists=index.exists)
        index = await read()
        evidence = Evidence(index, proves_store=bool(sample.records))
        evidence.note(sample, lambda: None)
        if evidence.exists and not index.exists:
            raise StoreError(f"the store has no folder {folder}, though DuckBrain has; check --store")
        served = [each.id for each in sample.records]
        try:
            with or_no_verdict():
                served += await self._complete(evidence, index, sample)
        except NoVerdict as error:
            evidence.listed, evidence.unread = None, error
        if any(each not in index.records for each in served):
            raise StoreError(f"{folder} lacks records that DuckBrain serves; check --store")
        return evidence

    async def _complete(self, evidence: Evidence, index: Index, sample: Page) -> list[str]:
        """Goes on where the sample is not enough. Gives more served ids that the store must hold."""
        evidence.listed, listed = None, evidence.listed
        if sample.has_more is False or not sample.rows:
            has_lines = index.has_flaws or any(each.place is Place.LIVE for each in index.records.values())
            if evidence.exists and has_lines and not sample.rows:
                await self.reads.check_readable()
            evidence.listed = listed
            return []
        live = await asyncio.to_thread(evidence.live)
        newest = await asyncio.to_thread(max, live, key=lambda name: live[name].time, default=None)
        if self.rebound_at and not (newest and live[newest].time > self.rebound_at):
            await self._list(evidence, 0)
            return list(evidence.listed or ())
        for memory_id in {newest, self.newest_id} - {None}:
            is_served = await self.reads.by_id(str(memory_id)) is not None
            if is_served != (memory_id in live):
                await self._list(evidence, 0)
                return [str(memory_id)] * is_served
        return []

    async def _list(self, evidence: Evidence, since: float) -> None:
        async with aclosing(self.reads.pages("")) as pages:
            async for page in pages:
                await self.pace.run(partial(evidence.note, page))
                skew = page.reply.date - page.reply.at
                if since and page.has_more and page.reaches_back_to(since + skew):
                    evidence.is_partial = True
                    return
