"""The conditions of the writes that the proxy makes on its own account.

A *rewrite* posts a lost or stale record again, and must bury no later value. A *backfill* posts a rebuilt
narration, and must not stand in for a real one that can still be had. Whoever plans such a write has checked
that, but callers go on writing and deleting. So the outbox's half is checked again in the transaction that
sends the write, and DuckBrain's half in the lookup before each send.
"""

import json
from collections.abc import Iterable
from contextlib import suppress

from outbox.entry import Entry, State
from outbox.queries import Queries
from outbox.records import BACKFILL, Expected, Records, Verdict
from proxy.duckbrain.files import has_expired, loads
from proxy.duckbrain.index import Sighting, likeness, seen_of
from proxy.duckbrain.parsed import ParsedWrite
from proxy.duckbrain.reads import Lookup
from proxy.duckbrain.replies import CLOCK_SLACK, time_of
from proxy.duckbrain.rpc import as_object
from proxy.duckbrain.write import Refusal

# Recognises a POST or PUT that landed after the proxy had proved it absent, or had stopped waiting for it.
#
# Nothing can stop such a landing. If it comes after the key's next write, the key ends at a stale value.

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


# Rewrites and backfills

# The origin of a rewrite.
ORIGIN = "verify"
UNSETTLED = "its namespace has lost records; run `duckbrain-proxy recover` to restore or write off those"


class Obsolete(Exception):
    """The write must not be made. The message says why."""


def is_rewrite(entry: Entry) -> bool:
    """Whether it is a rewrite whose condition holds for it. `retry --force` lifts that."""
    return entry.origin == ORIGIN and entry.if_absent


def check_before_send(queries: Queries, entry: Entry) -> None:
    """Raises `Obsolete`."""
    if is_rewrite(entry):
        check(queries, queries.records.rewritten_by(entry.id))
    elif entry.origin == BACKFILL and entry.if_absent:
        _check_backfill(queries, entry)


def check(queries: Queries, lost: Expected | None, lookup: Lookup | None = None) -> None:
    """Raises `Obsolete` unless the record may be written again. `look_up` is what its key has just served."""
    records = queries.records
    if lost is None or not lost.is_standing:
        raise Obsolete("its record has been deleted, restored or written off meanwhile")
    if later := records.unfinished_after(lost):
        raise Obsolete(f"entry {later.id} is a later write to its key, and is {later.state}")
    if lost.verdict == Verdict.STALE:
        if lookup and not _is_still_stale(records, lost, lookup):
            raise Obsolete("the write that landed late is no longer on top of it")
        return
    for record in lookup.records if lookup else ():
        if record.id in (lost.memory_id, lost.first_id):
            raise Obsolete("its record is served again")
        known = records.with_memory_id(lost.namespace, record.id)
        written_at = known.first_at if known and known.first_at else record.time
        # A tie or an unknown time counts as newer, since the mistake to avoid is replacing a later value.
        is_newer = written_at is None or written_at >= lost.written_at
        if is_newer and lookup and not has_expired(record.fields, at=lookup.date):
            raise Obsolete(f"its key has a newer record ({record.id})")


def _is_still_stale(records: Records, record: Expected, lookup: Lookup) -> bool:
    given_up = records.given_up(record.namespace).get(record.key)
    live = {each.id: seen_of(each) for each in lookup.records if not has_expired(each.fields, at=lookup.date)}
    stale = given_up and stale_record(records, given_up, live)
    return bool(stale and stale.id == record.id)


def _check_backfill(queries: Queries, entry: Entry) -> None:
    records, keys = queries.records, json.loads(entry.tick_keys or "[]")
    if records.has_missing(entry.namespace):
        raise Obsolete(UNSETTLED)
    for key in {entry.key, *keys}:
        if any(each.tick_keys is None for each in records.standing_under(entry.namespace, key)):
            raise Obsolete(f"the outbox has the tick's narration, as {key}; run `duckbrain-proxy recover`")
    if real := queries.narrations.undelivered(entry.namespace, keys):
        raise Obsolete(f"entry {real.id} is the tick's narration, and is {real.state}")
