"""The conditions of the writes that the proxy makes on its own account.

A *rewrite* posts a lost or stale record again, and must bury no later value. A *backfill* posts a rebuilt
narration, and must not stand in for a real one that can still be had. Whoever plans such a write has checked
that, but callers go on writing and deleting. So the outbox's half is checked again in the transaction that
sends the write, and DuckBrain's half in the lookup before each send.
"""

import json

from outbox.entry import Entry
from outbox.queries import Queries
from outbox.records import BACKFILL, Expected, Records, Verdict
from proxy.duckbrain.files import has_expired
from proxy.duckbrain.index import seen_of
from proxy.duckbrain.late import stale_record
from proxy.duckbrain.reads import Lookup
from proxy.engine.interface import UNSETTLED, Obsolete

# The origin of a rewrite.
ORIGIN = "verify"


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
    """Raises `Obsolete` unless the record may be written again. `lookup` is what its key has just served."""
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
