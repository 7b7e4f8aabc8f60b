"""The judgement, as a table, and what holds for all of its inputs."""

from itertools import product

import pytest

from outbox.records import Expected
from proxy.duckbrain.index import Place
from proxy.recovery import judge
from proxy.recovery.judge import Facts, Fate

PLAIN = Expected(1, "h3", "id", "/k", 1.0)
DELETED = PLAIN._replace(deleted_at=2.0, deleted_by="request")
WITH_NAMESPACE = PLAIN._replace(deleted_at=2.0, deleted_by="namespace")
WRITTEN_OFF = PLAIN._replace(verdict="written_off")
WAS_LOST = PLAIN._replace(verdict="lost", reason="key_unknown")
WAS_IN_DOUBT = PLAIN._replace(verdict="unclear", reason="maybe_deleted")
KEY_WAS_GONE = PLAIN._replace(verdict="unclear", reason="key_gone_since")
REWRITTEN = PLAIN._replace(restored_as="other")

TABLE = [
    (PLAIN, Facts(True), judge.SERVED),
    (PLAIN, Facts(None, Place.LIVE), judge.IN_STORE),
    (PLAIN, Facts(False, Place.COMPACTED), judge.IN_STORE),
    (PLAIN, Facts(False, Place.ABSENT, key_is_known=True), judge.NOT_IN_STORE),
    (PLAIN, Facts(False), judge.KEY_UNKNOWN),
    (PLAIN, Facts(False, key_is_known=True), judge.MAYBE_DELETED),
    (PLAIN, Facts(False, key_is_known=True, is_named=True), judge.NAMED),
    (PLAIN, Facts(False, Place.DELETED, is_named=True), judge.TOMBSTONED),
    (PLAIN, Facts(False, Place.HIDDEN, is_named=True), judge.ON_DISK),
    (PLAIN, Facts(False, Place.ABSENT, has_unanswered_removal=True), judge.UNANSWERED),
    (PLAIN, Facts(False, is_being_removed=True), judge.CHANGING),
    (PLAIN, Facts(False, may_be_elsewhere=judge.MAYBE_COMPACTED), judge.MAYBE_COMPACTED),
    (PLAIN, Facts(False, Place.ABSENT, stand_in="real"), judge.STOOD_IN),
    (DELETED, Facts(False, Place.ABSENT), judge.REMOVED),
    (DELETED, Facts(True), judge.RETURNED),
    (DELETED, Facts(True, is_being_removed=True), judge.CHANGING),
    (WITH_NAMESPACE, Facts(False), judge.NAMESPACE_REMOVED),
    (WITH_NAMESPACE, Facts(True), judge.SERVED),
    (WRITTEN_OFF, Facts(False), judge.WRITTEN_OFF),
    (WRITTEN_OFF, Facts(False, is_named=True), judge.NAMED),
    (WAS_LOST, Facts(False, key_is_known=True, key_has_later=True), judge.STILL_LOST),
    (WAS_LOST, Facts(False, key_is_known=True), judge.MAYBE_DELETED),
    (WAS_IN_DOUBT, Facts(False, Place.ABSENT, key_is_known=True), judge.NOT_IN_STORE),
    (WAS_IN_DOUBT, Facts(False, Place.ABSENT), judge.KEY_GONE_SINCE),
    (KEY_WAS_GONE, Facts(False, Place.ABSENT, key_is_known=True), judge.KEY_GONE_SINCE),
    (KEY_WAS_GONE, Facts(False, Place.ABSENT, is_named=True), judge.NAMED),
    (PLAIN, Facts(False, Place.ABSENT, twin_is_deleted=True), judge.TWIN_DELETED),
    (REWRITTEN, Facts(False), judge.STOOD_IN),
    (REWRITTEN, Facts(True, twin_is_deleted=True), judge.ORIGINAL_RETURNED),
]


@pytest.mark.parametrize(("record", "facts", "reason"), TABLE)
def test_the_verdict(record, facts, reason):
    assert judge.judge(record, facts) == reason


def test_nothing_deleted_is_ever_lost_and_nothing_missing_passes_without_evidence():
    flag, records = (False, True), dict.fromkeys(record for record, _, _ in TABLE)
    elsewhere = (None, judge.MAYBE_UNLISTED)
    members = (
        (True, False, None),
        (None, *Place),
        flag,
        flag,
        (None, "x"),
        flag,
        flag,
        flag,
        elsewhere,
        flag,
        flag,
    )
    for record, facts in product(records, map(Facts._make, product(*members))):
        fate = judge.judge(record, facts).fate
        if record.deleted_at or facts.place in (Place.DELETED, Place.LIVE) or facts.is_served:
            assert fate is not Fate.LOST
        if fate is Fate.DELETED:
            assert record.deleted_at or facts.place is Place.DELETED
        if fate is Fate.WRITTEN_OFF:
            assert record is WRITTEN_OFF
