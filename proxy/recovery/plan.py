"""The one plan: how each record that is amiss is restored, or what stands in the way. It has no I/O.

A record goes back into the store where that is writable, since it then keeps its id and its place among its
key's values. Over HTTP it would become its key's newest, so that way is taken only where it buries nothing.
An unclear record is never written, and the proxy deletes nothing.
"""

from collections.abc import Mapping, Sequence

from proxy.recovery import judge
from proxy.recovery.judge import Fate
from proxy.recovery.survey import Loss, Remedy, Scope, Survey, Value

NEEDS_NAMING = "its namespace no longer exists, and was perhaps deleted on purpose"
NEEDS_STORE = "over HTTP it would bury a later value of its key, so it needs DuckBrain's store, writable"
NEEDS_EITHER = "DuckBrain can't be reached, and its store can't be written"
NOT_AS_SHOWN = "it can no longer be restored in the way that the preview showed"
NEEDS_REMOVAL = "the proxy deletes nothing, so send a DELETE for the key's newest record"
NEEDS_DELETE = "its deletion needs DuckBrain's store, writable, or else a DELETE"


def plan(survey: Survey, scope: Scope, *, is_gone: bool, is_writable: bool) -> list[Loss]:
    """Each record with its remedy or its obstacle. `is_gone` is for a namespace that has vanished alone."""
    needs_naming = is_gone and not (scope.namespaces or scope.named or scope.force)
    newest_unclear: dict[str, float] = {}
    for record in (each.record for each in survey.having(Fate.UNCLEAR)):
        newest_unclear[record.key] = max(record.written_at, newest_unclear.get(record.key, 0))
    # Only where a record was written again can a key's values be stored in another order than they came in.
    lost_values: dict[str, list[Value]] = {
        each.record.key: [] for each in survey.having(Fate.LOST) if each.record.first_at
    }
    for record in (each.record for each in survey.having(Fate.LOST) if each.record.key in lost_values):
        lost_values[record.key].append(Value(record.written_at, record.stored_at))

    def for_lost(loss: Loss) -> Loss:
        record, at = loss.record, loss.record.written_at
        values = survey.values.get(record.key, ())
        # An earlier value that was written again over HTTP would stay on top of it.
        is_below_rewrite = any(each.written_at < at and each.stored_at > record.stored_at for each in values)
        buries = newest_unclear.get(record.key, 0) >= at or any(each.written_at >= at for each in values)
        is_begun = record.id in survey.being_rewritten
        if is_writable and not is_begun and (buries or not is_below_rewrite):
            # A record that was written again has a late time. Its first one goes back if that would bury.
            others = (*values, *lost_values.get(record.key, ()))
            is_too_new = any(each.written_at > at and each.stored_at < record.stored_at for each in others)
            first_id = record.first_id if is_too_new else None
            return Loss(record, loss.reason, loss.seen, first_id, Remedy.RESTORE)
        if survey.unverified:
            return loss._replace(obstacle=NEEDS_EITHER)
        if buries and not is_begun:
            return loss._replace(obstacle=NEEDS_STORE)
        return loss._replace(remedy=Remedy.REWRITE)

    def for_any(loss: Loss) -> Loss:
        if scope.named and loss.record.id not in scope.named:
            return loss
        if loss.fate is Fate.LOST:
            return loss._replace(obstacle=NEEDS_NAMING) if needs_naming else for_lost(loss)
        if loss.reason is judge.COPY_LANDED:
            return loss._replace(obstacle=NEEDS_REMOVAL)
        if loss.reason is judge.OVERTAKEN and not survey.unverified:
            return loss._replace(remedy=Remedy.REWRITE)
        if loss.reason is judge.RETURNED and is_writable:
            return loss._replace(remedy=Remedy.RESTORE)
        return loss._replace(obstacle=NEEDS_DELETE) if loss.reason is judge.RETURNED else loss

    planned = list(map(for_any, survey.losses))
    # A deleted record goes back with its tombstone, so that no backup revives it and its key stays listed.
    # But only along with a loss: if it alone is missing, somebody may have scrubbed it from the files.
    if not scope.named and any(each.remedy is Remedy.RESTORE for each in planned):
        planned = [each._replace(remedy=Remedy.RESTORE) if _is_erased(each) else each for each in planned]
    return planned if scope.only is None else [_if_shown(each, scope.only) for each in planned]


def _if_shown(loss: Loss, shown: Mapping[int, str]) -> Loss:
    if loss.remedy in (None, shown.get(loss.record.id)):
        return loss
    return loss._replace(remedy=None, obstacle=NOT_AS_SHOWN)


def _is_erased(loss: Loss) -> bool:
    return loss.seen is None and loss.reason in (judge.REMOVED, judge.TOMBSTONED)


def oldest_first(losses: Sequence[Loss], remedy: Remedy) -> list[Loss]:
    due = (each for each in losses if each.remedy is remedy)
    return sorted(due, key=lambda each: each.record.written_at)
