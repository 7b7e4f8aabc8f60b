"""Recognises a POST or PUT that landed after the proxy had proved it absent, or had stopped waiting for it.

Nothing can stop such a landing. If it comes after the key's next write, the key ends at a stale value.
"""

from collections.abc import Iterable
from contextlib import suppress

from outbox.entry import Entry, State
from outbox.records import Expected, Records
from proxy.duckbrain.files import loads
from proxy.duckbrain.index import Sighting, likeness
from proxy.duckbrain.parsed import ParsedWrite
from proxy.duckbrain.replies import CLOCK_SLACK, time_of
from proxy.duckbrain.rpc import as_object
from proxy.duckbrain.write import Refusal

# No request stays under way for so many seconds. After them, the same text is somebody else's write.
_LATEST = 3600.0


def sender(records: Records, given_up: Iterable[Entry], memory_id: str, seen: Sighting) -> Entry | None:
    """The latest of its key's entries, each with a send that was given up, which this record is a copy of."""
    for entry in sorted(given_up, key=lambda each: -each.position):
        # DuckBrain's late reply may have named it.
        if entry.state is State.DISCARDED and entry.memory_id == memory_id:
            return entry
        if seen.time < entry.updated_at + _LATEST and not records.owned(entry.namespace, [memory_id]):
            with suppress(Refusal):
                write = ParsedWrite.stored(records, entry).write
                if seen.likeness is not None and seen.likeness == likeness(write.domain, write.content):
                    return entry
    return None


def stale_record(records: Records, given_up: list[Entry], live: dict[str, Sighting]) -> Expected | None:
    """The record of a key's last write, if only late copies lie above it. `live` is what the key serves."""
    namespace, below = given_up[0].namespace, sorted(live, key=lambda each: live[each].time)
    if not below or not (late := sender(records, given_up, below[-1], top := live[below[-1]])):
        return None
    while below and sender(records, given_up, below[-1], live[below[-1]]):
        below.pop()
    last = records.with_memory_id(namespace, below[-1]) if below else None
    if last and _is_later(records, last, late):
        same_text = live[last.memory_id].likeness == top.likeness
        entry = records.entry(last.entry_id or 0)
        # A real narration belongs on top of a backfill, however late it comes.
        if last.tick_keys or (same_text and (entry is None or entry.fingerprint == late.fingerprint)):
            return None
    else:  # the last write may have been the removal of the entry's own record
        last = records.of_entry(late)
        if not (last and last.deleted_at and _was_deleted_before(records, last, top.time)):
            return None
    is_overtaken = records.has_later(namespace, last.key, top.time) or records.unfinished_after(last)
    return None if is_overtaken else last


def _was_deleted_before(records: Records, record: Expected, landed_at: float) -> bool:
    """Or else somebody may have removed one of two copies."""
    if record.deleted_by == "request":
        return (record.deleted_at or 0) < landed_at + CLOCK_SLACK
    tombstone = records.bodies([record.id])[record.id].tombstone
    deleted_at = time_of(as_object(loads(tombstone)).get("timestamp")) if tombstone else None
    return record.deleted_by == "tombstone" and (deleted_at or 0) <= landed_at


def _is_later(records: Records, record: Expected, than: Entry) -> bool:
    # A record that was written again has the place of its first write, and not that of its entry.
    if not record.first_at and (entry := records.entry(record.entry_id or 0)):
        return entry.position > than.position
    return record.written_at > (than.stored_at or than.updated_at + CLOCK_SLACK)
