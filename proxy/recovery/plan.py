"""What to do about each verdict, and what to call a loss of the whole store. It has no I/O.

A record goes back into the store where that is writable, since it then keeps its id and its place among its
key's values. Over HTTP it would become its key's newest, so that way is taken only where it buries nothing.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from outbox.checks import GONE, Loss
from proxy.health.words import timestamp
from proxy.recovery import judge
from proxy.recovery.judge import Fate
from proxy.recovery.survey import Finding, Remedy, Scope, Survey

NEEDS_NAMING = "its namespace no longer exists, which somebody may have meant"
NEEDS_STORE = "over HTTP it would bury a later value of its key, so it needs DuckBrain's store, writable"
NEEDS_EITHER = "DuckBrain can't be reached, and its store can't be written"
NOT_AS_SHOWN = "it can no longer be restored in the way that the preview showed"
NEEDS_REMOVAL = "the proxy deletes nothing, so send a DELETE for the key's newest record"
NEEDS_DELETE = "its deletion needs DuckBrain's store, writable, or else a DELETE"


def plan(survey: Survey, scope: Scope, *, loss: str | None, is_writable: bool) -> list[Finding]:
    """The survey's findings, each with its remedy or with what stands in the way of one."""
    is_meant = loss not in GONE or bool(scope.namespaces or scope.named or scope.force)
    newest_unclear: dict[str, float] = {}
    for each in survey.having(Fate.UNCLEAR):
        newest_unclear[each.record.key] = max(each.record.written_at, newest_unclear.get(each.record.key, 0))

    lost: dict[str, list[tuple[float, float]]] = {}
    rewritten = {each.record.key for each in survey.having(Fate.LOST) if each.record.first_at}
    for record in (each.record for each in survey.having(Fate.LOST) if each.record.key in rewritten):
        lost.setdefault(record.key, []).append((record.written_at, record.stored_at))

    def for_lost(finding: Finding) -> Finding:
        record, at = finding.record, finding.record.written_at
        values = survey.values.get(record.key, ())
        if not is_meant:
            return finding._replace(obstacle=NEEDS_NAMING)
        # An earlier value that was written again over HTTP would stay on top of it.
        is_below_rewrite = any(place < at and record.stored_at < time for place, time in values)
        buries = newest_unclear.get(record.key, 0) >= at or any(place >= at for place, _ in values)
        is_begun = record.id in survey.being_rewritten
        if is_writable and not is_begun and (buries or not is_below_rewrite):
            # A record that was written again has a late time. Its first one goes back if that would bury.
            others = (*values, *lost.get(record.key, ()))
            is_too_new = any(place > at and time < record.stored_at for place, time in others)
            first_id = record.first_id if is_too_new else None
            return Finding(record, finding.reason, finding.seen, first_id, Remedy.RESTORE)
        if survey.unverified:
            return finding._replace(obstacle=NEEDS_EITHER)
        if buries and not is_begun:
            return finding._replace(obstacle=NEEDS_STORE)
        return finding._replace(remedy=Remedy.REWRITE)

    def for_any(finding: Finding) -> Finding:
        if scope.named and finding.record.id not in scope.named:
            return finding
        if finding.fate is Fate.LOST:
            return for_lost(finding)
        if finding.reason is judge.COPY_LANDED:
            return finding._replace(obstacle=NEEDS_REMOVAL)
        if finding.reason is judge.OVERTAKEN and not survey.unverified:
            return finding._replace(remedy=Remedy.REWRITE)
        if finding.reason is judge.RETURNED:
            return (
                finding._replace(remedy=Remedy.RESTORE)
                if is_writable
                else finding._replace(obstacle=NEEDS_DELETE)
            )
        return finding

    planned = list(map(for_any, survey.findings))
    # A deleted record goes back with its tombstone, so that no backup revives it and its key stays listed.
    # But only along with a loss: if it alone is missing, somebody may have scrubbed it from the files.
    if not scope.named and any(each.remedy is Remedy.RESTORE for each in planned):
        planned = [each._replace(remedy=Remedy.RESTORE) if _is_erased(each) else each for each in planned]
    return planned if scope.only is None else [_if_shown(each, scope.only) for each in planned]


def _if_shown(finding: Finding, shown: Mapping[int, str]) -> Finding:
    if finding.remedy in (None, shown.get(finding.record.id)):
        return finding
    return finding._replace(remedy=None, obstacle=NOT_AS_SHOWN)


def _is_erased(finding: Finding) -> bool:
    return finding.seen is None and finding.reason in (judge.REMOVED, judge.TOMBSTONED)


class Span(NamedTuple):
    """All that is missing, in all namespaces."""

    records: int
    first: float
    last: float
    # Whether any of those namespaces still exists.
    hits_existing: bool
    # Whether DuckBrain still has a record from before the first, from between the two, and from any time.
    has_earlier: bool
    has_between: bool
    has_any: bool


def name_loss(span: Span) -> tuple[Loss, str] | None:
    """What has happened to the store as a whole, and in words, if that is what the missing records show."""
    if not span.has_any:
        return Loss.EMPTIED, "DuckBrain's store is empty"
    if span.has_between or span.records == 1 or not span.hits_existing:
        return None
    if span.has_earlier:
        times = f"from {timestamp(span.first)} to {timestamp(span.last)}"
        return Loss.ROLLED_BACK, f"DuckBrain's store looks rolled back: it lacks every record {times}"
    return (
        Loss.EMPTIED,
        f"DuckBrain's store looks emptied: it lacks every record up to {timestamp(span.last)}",
    )


def oldest_first(findings: Sequence[Finding], remedy: Remedy) -> list[Finding]:
    return sorted(
        (each for each in findings if each.remedy is remedy), key=lambda each: each.record.written_at
    )
