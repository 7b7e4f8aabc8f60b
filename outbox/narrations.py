"""The questions of reconcile and the watch: which entries hold a text that no backfill may stand in for."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from outbox.audit import Audit
from outbox.entry import Entry, Operation
from outbox.listing import Filter
from outbox.records import Records
from outbox.states import UNFINISHED, State

# The origin of an entry whose text was rebuilt.
BACKFILL = "backfill"
# The `source` among the attributes of such a record.
REBUILT_BY = "duckbrain-proxy reconcile"

# Anyone who can reach the proxy can have a write refused, and must not hold up a backfill by that.
_IS_TRUSTED = "credential_id IN (SELECT credential_id FROM accepted)"
_IS_REFUSED = f"state = 'rejected' AND operation = 'create' AND origin != '{BACKFILL}' AND {_IS_TRUSTED}"
_OF_KEY = "entries INDEXED BY entries_by_key WHERE key = :key"


@dataclass
class Finished:
    # Those that were rejected, or confirmed and neither removed, written again nor written off.
    standing: list[Entry] = field(default_factory=list)
    # Those whose record was removed, and the removals themselves.
    removed: list[Entry] = field(default_factory=list)

    @property
    def removed_keys(self) -> set[str]:
        """A PUT removes one record and writes another, so a key counts only if no write came later."""
        written = {
            each.key: each.id
            for each in sorted(self.standing, key=lambda each: each.id)
            if each.state is State.CONFIRMED
        }
        return {each.key for each in self.removed if each.id > written.get(each.key, 0)}


class Narrations(Audit):
    def unfinished(self, namespace: str) -> list[Entry]:
        """An open entry counts whoever made it, since DuckBrain may take it at any moment."""
        return [
            entry
            for entry in self.matching(Filter(UNFINISHED, namespace))
            if entry.operation is not Operation.REMOVE
            and (entry.is_open or entry.origin != "caller" or self.is_accepted(entry.credential_id))
        ]

    def finished(self, namespace: str, is_wanted: Callable[[str], bool], *, before: float) -> Finished:
        """One that was confirmed after `before` is left out: a listing from then need not have its record."""
        found = Finished()
        keys = self._rows(
            "SELECT DISTINCT key FROM entries INDEXED BY entries_by_namespace WHERE namespace = ?",
            [namespace],
        )
        for key in filter(is_wanted, (key for (key,) in keys)):
            for entry in self._entries(
                f"""{_OF_KEY} AND namespace = :namespace
                AND ({_IS_REFUSED} OR state = 'confirmed' AND updated_at < :before)""",
                {"key": key, "namespace": namespace, "before": before},
            ):
                record = Records(self).of_entry(entry)
                if entry.operation is Operation.REMOVE or (record and record.deleted_at):
                    found.removed.append(entry)
                elif not record or record.is_standing:
                    found.standing.append(entry)
        return found

    def undelivered(self, namespace: str, keys: Iterable[str]) -> Entry | None:
        """A real narration under one of these keys that is on its way, parked, or was refused."""
        sql = f"""{_OF_KEY} AND namespace IN (:namespace, '') AND operation = 'create'
            AND origin != '{BACKFILL}' AND (state IN ('pending', 'unknown', 'posted')
                OR state IN ('parked', 'rejected') AND cause_code NOT IN ('key_taken', 'obsolete')
                    AND {_IS_TRUSTED})"""
        found = (self._first(sql, {"key": key, "namespace": namespace}) for key in keys)
        return next(filter(None, found), None)

    def has_narrated(self, namespace: str, keys: Iterable[str], *, since: float) -> bool:
        """Whether a census that began at `since` may have missed a write to one of these keys."""
        sql = f"""SELECT 1 FROM {_OF_KEY} AND namespace IN (:namespace, '') AND operation != 'remove' AND (
            state IN ('pending', 'unknown', 'posted')
            OR state = 'parked' AND (origin != 'caller' OR {_IS_TRUSTED})
            OR updated_at >= :since AND (state = 'confirmed' OR {_IS_REFUSED})) LIMIT 1"""
        return any(self._value(sql, {"key": key, "namespace": namespace, "since": since}) for key in keys)
