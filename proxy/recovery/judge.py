"""The one judgement of a record that DuckBrain should hold. It has no I/O.

A record that is not served is *deleted* only on evidence about that record: a removal that the proxy saw
succeed, or a tombstone with its id. It is *lost* only on evidence too: the store lacks both it and its
tombstone, DuckBrain has never heard of its key, or an operator says so. All else is *unclear*, which is
never written and never OK.

Without the store, a record that was deleted behind the proxy's back looks just like a lost one whose key has
had another record, because no route shows a tombstone.
"""

from enum import StrEnum
from typing import NamedTuple

from outbox.records import Expected, Verdict
from proxy.duckbrain.index import Place


class Fate(StrEnum):
    """The names of a report's sections and counts."""

    SERVED = "served"
    # The store has it, and DuckBrain could not be asked or does not read Parquet.
    IN_STORE = "in_store"
    LOST = "lost"
    CAME_BACK = "came_back"
    STALE = "stale"
    UNCLEAR = "unclear"
    RESTORED = "restored"
    WRITTEN_OFF = "written_off"
    DELETED = "deleted"
    # A caller is removing it just now, so it is left to the next check.
    CHANGING = "changing"

    @property
    def verdict(self) -> Verdict | None:
        """As the outbox keeps it."""
        return _VERDICTS.get(self)


_VERDICTS = {
    Fate.LOST: Verdict.LOST,
    Fate.UNCLEAR: Verdict.UNCLEAR,
    Fate.CAME_BACK: Verdict.RETURNED,
    Fate.STALE: Verdict.STALE,
    Fate.WRITTEN_OFF: Verdict.WRITTEN_OFF,
}
# Those that are known to be wrong, and all that keep a check from passing.
WRONG = (Fate.LOST, Fate.CAME_BACK, Fate.STALE)
AMISS = (*WRONG, Fate.UNCLEAR)


class Reason(NamedTuple):
    # Stored in the outbox, so it never changes.
    code: str
    fate: Fate
    cause: str


SERVED = Reason("served", Fate.SERVED, "")
IN_STORE = Reason("in_store", Fate.IN_STORE, "")
CHANGING = Reason("changing", Fate.CHANGING, "")
REMOVED = Reason("removed", Fate.DELETED, "a caller removed it through the proxy")
NAMESPACE_REMOVED = Reason(
    "namespace_removed", Fate.DELETED, "a caller removed its namespace through the proxy"
)
TOMBSTONED = Reason("tombstoned", Fate.DELETED, "the store has marked it as deleted")
DELETED_AGAIN = Reason("deleted_again", Fate.DELETED, "the store marks it as deleted again")
WRITTEN_OFF = Reason("written_off", Fate.WRITTEN_OFF, "its loss was accepted")
PUT_BACK = Reason("put_back", Fate.RESTORED, "it is back in the store, as it was")
STOOD_IN = Reason("stood_in", Fate.RESTORED, "another record stands in for it")
RETURNED = Reason("returned", Fate.CAME_BACK, "it was deleted, and is served again")
ORIGINAL_RETURNED = Reason(
    "original_returned", Fate.CAME_BACK, "it is served again, and the record that stood in for it was deleted"
)
OVERTAKEN = Reason("overtaken", Fate.STALE, "an earlier write to its key landed late, on top of it")
COPY_LANDED = Reason("copy_landed", Fate.STALE, "it was deleted, and a copy of it landed late")
NOT_IN_STORE = Reason(
    "not_in_store", Fate.LOST, "it is not in the store, and nothing there says that it was deleted"
)
KEY_UNKNOWN = Reason("key_unknown", Fate.LOST, "DuckBrain has no trace of its key")
STILL_LOST = Reason("still_lost", Fate.LOST, "it was lost before its key's later record was written")
NAMED = Reason("named", Fate.LOST, "an operator has said that it is lost")
ON_DISK = Reason("on_disk", Fate.UNCLEAR, "it is in the store, but DuckBrain does not serve it")
UNANSWERED = Reason("unanswered", Fate.UNCLEAR, "a caller asked to remove it, and got no clear answer")
MAYBE_DELETED = Reason("maybe_deleted", Fate.UNCLEAR, "it is lost, or was deleted directly at DuckBrain")
KEY_GONE_SINCE = Reason(
    "key_gone_since", Fate.UNCLEAR, "it may have been deleted directly, and DuckBrain has lost its key since"
)
TWIN_DELETED = Reason("twin_deleted", Fate.UNCLEAR, "it was written again, and its other record was deleted")
MAYBE_IN_PARQUET = Reason("maybe_in_parquet", Fate.UNCLEAR, "it may be in a Parquet file that can't be read")
MAYBE_COMPACTED = Reason(
    "maybe_compacted", Fate.UNCLEAR, "nothing older of its domain and month is served, as after a compaction"
)
MAYBE_UNLISTED = Reason(
    "maybe_unlisted", Fate.UNCLEAR, "nothing of its domain and month is served, as when a manifest is lost"
)
MAYBE_ELSEWHERE = Reason("maybe_elsewhere", Fate.UNCLEAR, "it was confirmed by an earlier upstream")


class Facts(NamedTuple):
    """What a check has learnt that bears on one record."""

    # None if DuckBrain could not be asked, so that only the store speaks.
    is_served: bool | None
    # None without a store.
    place: Place | None = None
    # The key is in the store or in DuckBrain's list of keys, which has those of deleted records too.
    key_is_known: bool = False
    # The key serves a later record, and nothing shows that a backup has been put back.
    key_has_later: bool = False
    # A served record that makes it needless: another for the same write, or the real text of a backfill.
    stand_in: str | None = None
    # A record for the same write has been deleted: the one that stands in for it, or any if it is missing.
    twin_is_deleted: bool = False
    # A caller's removal of it is under way, or was confirmed only after the listing began.
    is_being_removed: bool = False
    has_unanswered_removal: bool = False
    # Why it may still exist where this check could not look.
    may_be_elsewhere: Reason | None = None
    # An operator has named it, and so vouches that nobody deleted it.
    is_named: bool = False
    # It, or its removal, is its key's last write, and an earlier one has landed since.
    is_overtaken: bool = False


def judge(record: Expected, facts: Facts) -> Reason:
    is_there = facts.place is Place.LIVE if facts.is_served is None else facts.is_served
    if facts.is_being_removed and is_there == (record.deleted_at is not None):
        return CHANGING
    return _of_present(record, facts) if is_there else _explained(record, facts) or _of_missing(record, facts)


def _of_present(record: Expected, facts: Facts) -> Reason:
    # August says that it has deleted a namespace, and goes on serving it.
    if record.deleted_at is not None and record.deleted_by != "namespace":
        return RETURNED
    if facts.place is Place.DELETED:
        return TOMBSTONED
    if facts.twin_is_deleted:
        return ORIGINAL_RETURNED
    if facts.is_overtaken:
        return OVERTAKEN
    if facts.is_served:
        return SERVED
    return ON_DISK if record.reason == ON_DISK.code else IN_STORE


def _explained(record: Expected, facts: Facts) -> Reason | None:
    if record.deleted_at is not None and facts.is_overtaken:
        return COPY_LANDED
    if record.deleted_at is not None:
        return {"request": REMOVED, "namespace": NAMESPACE_REMOVED}.get(str(record.deleted_by), TOMBSTONED)
    if facts.place is Place.DELETED:
        return TOMBSTONED
    if record.restored_as:
        return STOOD_IN
    if record.verdict == Verdict.WRITTEN_OFF and not facts.is_named:
        return WRITTEN_OFF._replace(cause=record.cause or WRITTEN_OFF.cause)
    if facts.place is Place.COMPACTED:
        return IN_STORE
    return STOOD_IN if facts.stand_in else None


def _of_missing(record: Expected, facts: Facts) -> Reason:
    if facts.place in (Place.LIVE, Place.HIDDEN):
        return ON_DISK
    # Only the store can show that nobody has deleted it since an operator named it.
    if facts.is_named or (record.reason == NAMED.code and facts.place is not None):
        return NAMED
    if facts.has_unanswered_removal:
        return UNANSWERED
    # Whoever deleted that one may have removed a second copy, or the only one that was left.
    if facts.twin_is_deleted:
        return TWIN_DELETED
    # If its key has gone, so has any tombstone that would have told. Another record doesn't bring that back.
    if record.reason == KEY_GONE_SINCE.code or (
        record.reason == MAYBE_DELETED.code and not facts.key_is_known
    ):
        return KEY_GONE_SINCE
    was_lost = record.verdict == Verdict.LOST
    if facts.place is None and facts.key_is_known:
        return STILL_LOST if was_lost and facts.key_has_later else MAYBE_DELETED
    if facts.may_be_elsewhere and not (was_lost and facts.place is None):
        return facts.may_be_elsewhere
    return KEY_UNKNOWN if facts.place is None else NOT_IN_STORE
