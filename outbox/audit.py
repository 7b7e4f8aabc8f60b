"""What has passed through the proxy that a resend or a backfill must respect: removals, and narrations."""

import json
import sqlite3
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from outbox.entry import Entry, Operation, State
from outbox.records import BACKFILL, Records
from outbox.rows import Rows


class Remnant(NamedTuple):
    """All that a namespace served just before a change. Once these records have gone, it is empty."""

    memory_ids: list[str]
    # How many keys it listed. DuckBrain goes on listing those of deleted records, whoever deleted them.
    keys: int


class Audit(Rows):
    """The removals that pass through the proxy, and what they mean for delivery."""

    def concerns(self, memory_id: str | None, namespace: str | None) -> bool:
        """Whether the outbox knows this record, or else this namespace."""
        column = "memory_id" if memory_id else "namespace"
        sql = f"SELECT 1 FROM entries WHERE {column} = ?1 UNION ALL SELECT 1 FROM records WHERE {column} = ?1"
        if self._value(f"{sql} LIMIT 1", [memory_id or namespace]):
            return True
        return not memory_id and namespace in Records(self._db).empty_namespaces()

    def begin_removal(
        self, request: bytes, memory_id: str | None, namespace: str | None, *, how: str, at: float
    ) -> None:
        """`request` names the request that is about to ask for it."""
        column = "memory_id" if memory_id else "namespace"
        self._db.execute(
            f"""INSERT INTO removals (entry_id, {column}, request, how, at)
            SELECT id, {column}, ?, ?, ? FROM entries WHERE {column} = ? ORDER BY id DESC LIMIT 1""",
            (request, how, at, memory_id or namespace),
        )

    def withdraw_removals(self, request: bytes) -> None:
        self._db.execute("DELETE FROM removals WHERE request = ?", (request,))

    def end_removals(self, request: bytes, *, status: int | None, at: float) -> None:
        """They stand, in place of earlier ones of the same thing, so that repeats take no room."""
        for removal, memory_id, namespace in self._rows(
            "SELECT id, memory_id, namespace FROM removals WHERE request = ?", [request]
        ):
            self._db.execute(
                "DELETE FROM removals WHERE memory_id IS ? AND namespace IS ? AND request IS NULL",
                (memory_id, namespace),
            )
            # A namespace's deletion also takes what was sent while it was on its way.
            self._db.execute(
                """UPDATE removals SET request = NULL, status = ?, at = max(at, ?), entry_id = coalesce(
                    (SELECT max(id) FROM entries WHERE namespace = removals.namespace), entry_id)
                WHERE id = ?""",
                (status, at, removal),
            )

    def removal(self, entry: Entry) -> str | None:
        """How the entry's record was removed through the proxy, if it was or may have been."""
        how: str | None = self._value("SELECT how FROM removed WHERE entry_id = ?", [entry.id])
        return how

    def is_target_taken(self, entry: Entry) -> bool:
        """Whether some other request is known to have removed this entry's target, or its namespace."""
        return bool(
            self._value(
                """SELECT 1 FROM removers WHERE target_id = :target_id AND id != :id
                    AND (state = 'confirmed' OR halfway)
                UNION ALL SELECT 1 FROM removals WHERE request IS NULL AND status < 300
                    AND (memory_id = :target_id
                        OR (memory_id IS NULL AND namespace = :namespace AND entry_id >= :id))""",
                {"id": entry.id, "target_id": entry.target_id, "namespace": entry.namespace},
            )
        )

    def keep_remnant(self, entry: Entry, remnant: Remnant) -> None:
        sql = "UPDATE originals SET remnant = ? WHERE entry_id = ?"
        self._db.execute(sql, (json.dumps(remnant), entry.id))

    def saw_emptied(self, namespace: str, keys: Iterable[str]) -> bool:
        """Whether a namespace that lists these keys has had its last records removed through the proxy."""
        keys = list(keys)
        for entry_id, kept in self._rows(
            """SELECT id, remnant FROM entries INDEXED BY entries_by_namespace CROSS JOIN originals
            WHERE entry_id = id AND namespace = ? ORDER BY id DESC LIMIT 1""",
            [namespace],
        ):
            if remnant := kept and Remnant(*json.loads(kept)):
                if not all(map(self._saw_removed, remnant.memory_ids)):
                    return False
                if len(keys) == remnant.keys and not self._has_gained_record(namespace, entry_id):
                    return True
        return self._saw_each_emptied(namespace, keys)

    def _saw_removed(self, memory_id: str) -> bool:
        sql = """SELECT 1 FROM removers WHERE target_id = :id AND state != 'rejected'
            UNION ALL SELECT 1 FROM removals WHERE memory_id = :id"""
        return bool(self._value(sql, {"id": memory_id}))

    def _has_gained_record(self, namespace: str, since_entry: int) -> bool:
        """By the order of the history's lines, which no jump of the clock upsets."""
        sql = """SELECT 1 FROM history AS h CROSS JOIN entries AS e ON e.id = h.entry_id
            WHERE h.id > (SELECT min(id) FROM history WHERE entry_id = ?)
            AND namespace = ? AND memory_id IS NOT NULL AND operation != 'remove'
            AND NOT EXISTS (SELECT 1 FROM removed WHERE entry_id = e.id) LIMIT 1"""
        return bool(self._value(sql, [since_entry, namespace]))

    def _saw_each_emptied(self, namespace: str, keys: Iterable[str]) -> bool:
        """Whether each key has had a record removed through the proxy, and has no other that is known."""
        of_key = (
            "SELECT 1 FROM entries AS e INDEXED BY entries_by_key WHERE key = :key AND namespace = :namespace"
        )
        removed = "SELECT 1 FROM removed WHERE entry_id = e.id"
        sql = f"""SELECT EXISTS ({of_key} AND (
                EXISTS ({removed} AND remover IS NULL)
                OR (state != 'rejected' AND EXISTS (SELECT 1 FROM removers WHERE id = e.id))))
            AND NOT EXISTS ({of_key}
                AND memory_id IS NOT NULL AND operation != 'remove' AND NOT EXISTS ({removed}))"""
        return all(self._value(sql, {"namespace": namespace, "key": key}) for key in keys)

    def withdraw_namespace_removal(self, namespace: str) -> None:
        """For one that has ended, and turns out to have removed nothing."""
        sql = "DELETE FROM removals WHERE memory_id IS NULL AND namespace = ? AND request IS NULL"
        self._db.execute(sql, [namespace])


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
    """For reconcile and the watch: which entries hold a text that no backfill may stand in for."""

    def __init__(self, db: sqlite3.Connection) -> None:
        super().__init__(db)
        self.records = Records(db)

    def unfinished(self, namespace: str) -> list[Entry]:
        """An open entry counts whoever made it, since DuckBrain may take it at any moment."""
        sql = """entries INDEXED BY entries_by_state
            WHERE state IN ('pending', 'unknown', 'posted', 'parked') AND namespace = ? ORDER BY id"""
        return [
            entry
            for entry in self._entries(sql, [namespace])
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
                record = self.records.of_entry(entry)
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
