"""What it means that a confirmed entry's record is not served, and which records are extra copies. No I/O."""

import re
from collections.abc import Iterable, Sequence
from datetime import UTC, datetime
from enum import StrEnum
from typing import NamedTuple

from outbox.entry import Entry
from outbox.states import State
from proxy.delivery.rewrites import is_newer
from proxy.duckbrain.records import Record

_MONTH = re.compile(r"([^/]+)/(\d{4}-\d\d)/[^/]+")
_DAY = 86400


class Fate(StrEnum):
    LOST = "lost"
    UNCLEAR = "unclear"
    RESTORED = "restored"
    WRITTEN_OFF = "written_off"
    DELETED = "deleted"
    # Served again, although the entry had removed it.
    CAME_BACK = "came_back"


class Remedy(StrEnum):
    REWRITE = "rewrite"
    WRITE_OFF = "write_off"


class Finding(NamedTuple):
    entry: Entry
    fate: Fate
    cause: str
    # What `--apply` does about a loss.
    remedy: Remedy | None = None
    # The record that stands in for a lost one.
    restored_as: str | None = None


class Seen(NamedTuple):
    """A record without its text, so that a listing takes little memory."""

    id: str
    time: float | None
    # Equal for an equal domain and content. None if DuckBrain does not serve the content as text.
    likeness: int | None

    @classmethod
    def of(cls, record: Record) -> "Seen":
        return cls(
            record.id, record.time, likeness(record.fields.get("domain"), record.fields.get("content"))
        )


def likeness(domain: object, content: object) -> int | None:
    return hash((str(domain), content)) if isinstance(content, str) else None


class Case(NamedTuple):
    """All that is known about an entry whose record a listing did not show."""

    entry: Entry
    # From the outbox. Times are on DuckBrain's clock.
    stored_at: float | None = None
    removal: str | None = None
    rewrite: Entry | None = None
    successor: Entry | None = None
    is_written_off: bool = False
    # It was confirmed before `serve` took another upstream, and nothing shows that to be the same store.
    predates_upstream: bool = False
    # From DuckBrain.
    live: Sequence[Seen] = ()
    # A copy of the write that no entry owns.
    twin: str | None = None
    key_is_listed: bool = False
    namespace_exists: bool = True
    # Whether its partition (domain and month) serves any record, which shows that it is being read.
    partition_is_served: bool = True
    # From the store.
    has_store: bool = False
    is_tombstoned: bool = False
    is_on_disk: bool = False
    others_on_disk: Sequence[Seen] = ()
    key_has_tombstones: bool = False
    parquet: str | None = None


def accounted_for(case: Case) -> Finding | None:
    """The findings that hold even if the listing proves nothing."""
    entry = case.entry
    if case.rewrite and case.rewrite.state is State.CONFIRMED:
        cause = f"written again as entry {case.rewrite.id}"
        return Finding(entry, Fate.RESTORED, cause, restored_as=case.rewrite.memory_id)
    if case.removal:
        return Finding(entry, Fate.DELETED, f"{case.removal} passed through the proxy")
    if case.is_tombstoned:
        return Finding(entry, Fate.DELETED, "the store has its tombstone")
    if case.is_written_off:
        return Finding(
            entry, Fate.WRITTEN_OFF, "it was superseded, or its loss accepted; its body is in the outbox"
        )
    return None


def judge(case: Case, *, force: bool = False) -> Finding:
    """For a complete listing of a readable namespace. `force` takes that for all there is."""
    entry = case.entry
    if finding := accounted_for(case):
        return finding
    if case.is_on_disk:
        cause = "it is on disk but not served; check manifest.json, and its file for a torn line"
        return Finding(entry, Fate.UNCLEAR, cause)
    if case.twin:
        return Finding(entry, Fate.RESTORED, "a copy of it is served", restored_as=case.twin)
    if case.key_is_listed and not (case.live or case.others_on_disk or case.key_has_tombstones):
        if not entry.target_id:
            return Finding(entry, Fate.DELETED, "DuckBrain still lists its key, as it does after a delete")
        if not force:  # the key of a replace is listed for its old record's sake
            return Finding(
                entry, Fate.UNCLEAR, "it is lost, or was deleted directly; give --store, or --force"
            )
    if case.parquet:
        return Finding(entry, Fate.UNCLEAR, f"it may be in {case.parquet}, which DuckBrain does not read")
    if case.predates_upstream and not force:
        cause = "it was confirmed under an earlier upstream; add --force if this is the same DuckBrain"
        return Finding(entry, Fate.UNCLEAR, cause)
    return Finding(entry, Fate.LOST, *_loss(case, force))


def came_back(entry: Entry, memory_id: str) -> Finding:
    which = "which it deleted" if memory_id == entry.target_id else "an earlier version of what it deleted"
    return Finding(entry, Fate.CAME_BACK, f"the record {memory_id}, {which}, is served again")


def _loss(case: Case, force: bool) -> tuple[str, Remedy | None]:
    if not (force or case.namespace_exists):
        return "its namespace is gone; add --force unless that was meant", None
    if not (force or case.has_store or case.partition_is_served):
        return (
            "nothing of its domain and month is served, so it may be on disk; give --store, or --force",
            None,
        )
    if case.successor and case.successor.state is State.CONFIRMED:
        return f"superseded by entry {case.successor.id}", Remedy.WRITE_OFF
    if case.rewrite:  # the courier knows whether a newer record is that entry's own
        return f"entry {case.rewrite.id}, which writes it again, is {case.rewrite.state}", Remedy.REWRITE
    if case.successor:
        return f"entry {case.successor.id}, a later write to its key, is {case.successor.state}", None
    for record in (*case.live, *case.others_on_disk):
        if is_newer(record.time, case.stored_at):
            return f"superseded by the record {record.id}", Remedy.WRITE_OFF
    return "DuckBrain no longer has it", Remedy.REWRITE


def earliest_copy(entry: Entry, stored_at: float | None, sends: Sequence[float]) -> float | None:
    """The time, on DuckBrain's clock, before which no POST of this entry can have stored a record."""
    if stored_at is None or len(sends) < 2:
        return stored_at
    # Its own record was stored before it was confirmed, so this needs no agreement between the clocks.
    return stored_at - (entry.updated_at - sends[0])


def copies(like: int | None, earliest: float | None, unowned: Iterable[Seen]) -> list[Seen]:
    """Those of a key's records without an entry that repeat a write and do not predate it."""
    if like is None or earliest is None:
        return []
    return [each for each in unowned if each.likeness == like and (each.time or 0) >= earliest]


def partition(domain: object, time: float | None) -> str | None:
    """The folder that DuckBrain keeps such a record in."""
    try:
        return None if time is None else f"{domain}/{datetime.fromtimestamp(time, UTC):%Y-%m}"
    except (ValueError, OverflowError):
        return None


def may_hold(parquet: str, domain: str, time: float | None) -> bool:
    """Whether compaction may have moved such a record into this file. A month can be a local one."""
    folder = _MONTH.fullmatch(parquet)
    if folder is None or time is None:
        return True
    return f"{folder[1]}/{folder[2]}" in (partition(domain, time - _DAY), partition(domain, time + _DAY))
