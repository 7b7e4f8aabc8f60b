"""What DuckBrain should hold: the outbox's copy of its records, and the verdicts on them.

A record is added when its entry is confirmed, and marked as deleted when a caller's removal is. Recovery
adds the records and deletions that did not pass the proxy. A row that is amiss is never pruned.
"""

import json
from collections.abc import Iterable, Sequence
from enum import StrEnum
from typing import NamedTuple

from outbox.entry import OPEN, Entry, State
from outbox.rows import IS_OPEN, Rows, as_id

# The origin of an entry whose text was rebuilt.
BACKFILL = "backfill"
# The `source` among the attributes of such a record.
REBUILT_BY = "duckbrain-proxy reconcile"

# The record is one that DuckBrain should serve.
STANDING = "deleted_at IS NULL AND restored_as IS NULL AND verdict IS NOT 'written_off'"
_MISSING = "verdict IN ('lost', 'unclear')"
_NO_VERDICT = "verdict = NULL, reason = NULL, cause = NULL"
_AMONG = "id IN (SELECT value FROM json_each(?))"
# In an entry's history: a person wants its late copy to stay on top.
KEEP_LATE = "keep_late"


class Verdict(StrEnum):
    LOST = "lost"
    UNCLEAR = "unclear"
    # It was deleted, and is served again.
    RETURNED = "returned"
    # It is its key's last write, and an earlier one has landed on top of it.
    STALE = "stale"
    WRITTEN_OFF = "written_off"


class Expected(NamedTuple):
    """A row of `records`, which `schema.sql` explains."""

    id: int
    namespace: str
    memory_id: str
    key: str
    stored_at: float
    known_at: float = 0.0
    entry_id: int | None = None
    tick_keys: str | None = None
    is_exact: bool = True
    deleted_at: float | None = None
    deleted_by: str | None = None
    verdict: str | None = None
    reason: str | None = None
    cause: str | None = None
    restored_at: float | None = None
    rewrite_id: int | None = None
    restored_as: str | None = None
    first_id: str | None = None
    first_at: float | None = None

    @property
    def written_at(self) -> float:
        """Its place among its key's values. A record that was written again keeps that of the first."""
        return self.first_at or self.stored_at

    @property
    def is_amiss(self) -> bool:
        return self.verdict not in (None, Verdict.WRITTEN_OFF)

    @property
    def is_standing(self) -> bool:
        return self.deleted_at is None and not self.restored_as and self.verdict != Verdict.WRITTEN_OFF

    @property
    def condition(self) -> str | None:
        """What has befallen it, in the words of `recover`. None if nothing has, or it was deleted."""
        if self.verdict:
            return "came_back" if self.verdict == Verdict.RETURNED else self.verdict
        return "restored" if (self.restored_at or self.restored_as) and self.deleted_at is None else None

    @property
    def keys_of_tick(self) -> set[str]:
        """Empty unless it is a backfill."""
        return {self.key, *json.loads(self.tick_keys)} if self.tick_keys else set()


class Copy(NamedTuple):
    """A record as DuckBrain has it. The two lines of a deleted one may come apart."""

    memory_id: str
    key: str
    stored_at: float
    line: bytes | None
    tombstone: bytes | None = None
    is_deleted: bool = False
    is_exact: bool = True
    is_backfill: bool = False


class Body(NamedTuple):
    line: bytes | None
    tombstone: bytes | None
    # What the caller of its entry was answered.
    answer: bytes | None


class OpenRemovals(NamedTuple):
    """The removals in one namespace that are not known to have succeeded or failed."""

    # Of records: those that are still being carried out, and those that ended without a clear answer.
    under_way: frozenset[str] = frozenset()
    unanswered: frozenset[str] = frozenset()
    # When such a removal of the whole namespace was asked for.
    namespace_at: float | None = None


_COLUMNS = ", ".join(Expected._fields)


class Records(Rows):
    def _records(self, rest: str, values: Sequence[object] = ()) -> list[Expected]:
        return list(map(Expected._make, self._rows(f"SELECT {_COLUMNS} FROM records {rest}", values)))

    def _record(self, rest: str, values: Sequence[object]) -> Expected | None:
        return next(iter(self._records(f"{rest} LIMIT 1", values)), None)

    # Finding records

    def with_ids(self, ids: Sequence[int]) -> list[Expected]:
        return self._records(f"WHERE {_AMONG}", [json.dumps(ids)])

    def with_memory_id(self, namespace: str, memory_id: str | None) -> Expected | None:
        return self._record("WHERE memory_id = ? AND namespace = ?", [memory_id, namespace])

    def of_entry(self, entry: Entry) -> Expected | None:
        """The record that a confirmed entry wrote or removed."""
        return self.with_memory_id(entry.namespace, entry.memory_id)

    def of_entries(self, entry_ids: Sequence[int]) -> list[Expected]:
        return self._records("WHERE entry_id IN (SELECT value FROM json_each(?))", [json.dumps(entry_ids)])

    def conditions(self, entries: Iterable[Entry]) -> dict[int, str]:
        """By entry id, for those of the entries whose record has one."""
        records = self.of_entries([each.id for each in entries])
        return {each.entry_id: each.condition for each in records if each.entry_id and each.condition}

    def called(self, name: str) -> Expected | None:
        """The record that an entry's id or a memory id names."""
        entry = self.entry(as_id(name) or 0)
        return self.of_entry(entry) if entry else self._record("WHERE memory_id = ?", [name.lower()])

    def rewritten_by(self, entry_id: int) -> Expected | None:
        return self._record("WHERE rewrite_id = ?", [entry_id])

    def failed_rewrite(self, record: Expected) -> Entry | None:
        """The entry that was to write it again, if that is parked and is known to have stored nothing."""
        entry = self.entry(record.rewrite_id or 0)
        return entry if entry and entry.state is State.PARKED and not entry.may_be_upstream else None

    def standing_under(self, namespace: str, key: str) -> list[Expected]:
        return self._records(f"WHERE namespace = ? AND key = ? AND {STANDING}", [namespace, key])

    def newest(self, namespace: str) -> Expected | None:
        """Of the records that DuckBrain should serve, the one that was confirmed or copied last."""
        return self._record(f"WHERE namespace = ? AND {STANDING} ORDER BY id DESC", [namespace])

    def some_ids(self, namespace: str, limit: int) -> set[str]:
        sql = "SELECT memory_id FROM records WHERE namespace = ? AND verdict IS NULL LIMIT ?"
        return {each for (each,) in self._rows(sql, [namespace, limit])}

    def count_known(self, namespace: str, memory_ids: Sequence[str]) -> int:
        sql = """SELECT count(*) FROM json_each(?)
            WHERE EXISTS (SELECT 1 FROM records WHERE memory_id = value AND namespace = ?)"""
        return int(self._value(sql, [json.dumps(memory_ids), namespace]))

    def having(self, verdict: str, namespace: str, limit: int = -1) -> list[Expected]:
        return self._records("WHERE verdict = ? AND namespace = ? LIMIT ?", [verdict, namespace, limit])

    def amiss(self, namespace: str) -> list[Expected]:
        return self._records(
            "WHERE verdict IN ('lost', 'unclear', 'returned', 'stale') AND namespace = ?", [namespace]
        )

    def has_missing(self, namespace: str) -> bool:
        """Whether the namespace has a loss that is neither restored nor written off."""
        sql = f"SELECT 1 FROM records WHERE {_MISSING} AND namespace = ? LIMIT 1"
        return bool(self._value(sql, [namespace]))

    def namespaces(self) -> list[str]:
        """It leaps from one to the next, and walks through none."""
        rows = self._rows(
            """WITH RECURSIVE names (name) AS (
                SELECT '' UNION ALL
                SELECT (SELECT min(namespace) FROM records WHERE namespace > name)
                FROM names WHERE name NOTNULL)
            SELECT name FROM names WHERE name != ''"""
        )
        return [name for (name,) in rows]

    def last_id(self) -> int:
        return int(self._value("SELECT max(id) FROM records") or 0)

    def page(self, namespace: str, after: Expected | None, limit: int) -> list[Expected]:
        """The namespace's records by key, and within a key from the oldest on."""
        return self._records(
            """INDEXED BY records_by_key WHERE namespace = ? AND (key, stored_at, id) > (?, ?, ?)
            ORDER BY key, stored_at, id LIMIT ?""",
            [namespace, *((after.key, after.stored_at, after.id) if after else ("", -1e308, 0)), limit],
        )

    def bodies(self, ids: Sequence[int]) -> dict[int, Body]:
        rows = self._rows(
            """SELECT r.id, line, tombstone, body FROM records AS r
            LEFT JOIN lines ON record_id = r.id LEFT JOIN receipts USING (entry_id)
            WHERE r.id IN (SELECT value FROM json_each(?))""",
            [json.dumps(ids)],
        )
        return {row[0]: Body(*row[1:]) for row in rows}

    def no_longer_standing(self, ids: Sequence[int]) -> set[int]:
        """Those that have been deleted or written off, or that an entry is writing again."""
        sql = f"""SELECT id FROM records WHERE {_AMONG}
            AND (NOT ({STANDING}) OR rewrite_id IS NOT NULL AND EXISTS (
                SELECT 1 FROM entries WHERE id = rewrite_id AND state NOT IN ('rejected', 'discarded')))"""
        return {each for (each,) in self._rows(sql, [json.dumps(ids)])}

    def rewritten_since(self, namespace: str, last_id: int) -> dict[str, float]:
        """By key, the place of the earliest value whose rewrite is open, or has a row after `last_id`."""
        sql = f"""SELECT key, min(coalesce(first_at, stored_at)) FROM records INDEXED BY records_by_rewrite
            WHERE rewrite_id IN (SELECT id FROM entries WHERE {IS_OPEN}
                UNION ALL SELECT entry_id FROM records WHERE id > ?)
            AND rewrite_id IS NOT NULL AND namespace = ? GROUP BY key"""
        return dict(self._rows(sql, [last_id, namespace]))

    def remover(self, record: Expected) -> Entry | None:
        return self._first(
            "entries WHERE target_id = ? AND (state = 'confirmed' OR halfway)", [record.memory_id]
        )

    def unfinished_after(self, record: Expected) -> Entry | None:
        """An open or parked write to its key that is later than the record, and ahead of its rewrite."""
        return self._first(
            f"""entries INDEXED BY entries_by_key
            WHERE key = :key AND namespace IN (:namespace, '') AND ({IS_OPEN} OR state = 'parked')
            AND operation != 'remove' AND origin != 'verify'
            AND position > coalesce((SELECT position FROM entries WHERE id = :entry_id), 0)
            AND position < coalesce((SELECT position FROM entries WHERE id = :rewrite_id
                AND state NOT IN ('rejected', 'discarded')), 9e18)""",
            record._asdict(),
        )

    def given_up(self, namespace: str) -> dict[str, list[Entry]]:
        """By key, the finished POSTs and PUTs with a send that was given up, unless that is accepted."""
        entries = self._entries(
            """entries WHERE id IN (
                SELECT entry_id FROM history INDEXED BY history_of_given_up
                WHERE action = 'miss' OR action = 'force' OR action = 'discard')
            AND +namespace = ? AND operation != 'remove' AND first_sent_at IS NOT NULL
            AND +state IN ('confirmed', 'rejected', 'discarded')
            AND NOT EXISTS (SELECT 1 FROM history WHERE entry_id = entries.id AND action = ?)""",
            [namespace, KEEP_LATE],
        )
        by_key: dict[str, list[Entry]] = {}
        for entry in entries:
            by_key.setdefault(entry.key, []).append(entry)
        return by_key

    def open_removals(self, namespace: str) -> OpenRemovals:
        """A rejected change is none: a read showed its record untouched, or else it would be parked."""
        sent = self._rows(
            f"""SELECT target_id, {IS_OPEN} FROM entries INDEXED BY entries_by_target
            WHERE target_id IS NOT NULL AND namespace = ? AND first_sent_at IS NOT NULL
            AND state NOT IN ('confirmed', 'rejected') AND NOT halfway""",
            [namespace],
        )
        passed = self._rows("SELECT memory_id FROM removals WHERE memory_id IS NOT NULL")
        return OpenRemovals(
            frozenset(memory_id for memory_id, is_open in sent if is_open),
            frozenset(row[0] for row in (*sent, *passed)),
            self._value("SELECT max(at) FROM removals WHERE namespace = ?", [namespace]),
        )

    def losses(self) -> list[tuple[str, int, float, float]]:
        """Each namespace with missing records: their number, and the times of the first and the last."""
        return self._rows(
            f"""SELECT namespace, count(*), min(stored_at), max(stored_at) FROM records WHERE {_MISSING}
            GROUP BY namespace"""
        )

    def has_sound(
        self, since: float = -1e308, until: float = 1e308, *, but: Sequence[int], outside: Sequence[str] = ()
    ) -> bool:
        """Whether DuckBrain is thought to serve any record that it stored between these times."""
        sql = f"""SELECT 1 FROM records WHERE stored_at > ? AND stored_at < ? AND NOT {_AMONG}
            AND namespace NOT IN (SELECT value FROM json_each(?))
            AND verdict IS NULL AND {STANDING} LIMIT 1"""
        return bool(self._value(sql, [since, until, json.dumps(but), json.dumps(outside)]))

    def keys_in_doubt(self, namespace: str) -> set[str]:
        """Those with an unfinished entry that has been sent, and so may yet own a record."""
        sql = """SELECT key FROM entries INDEXED BY entries_by_state
            WHERE state IN ('pending', 'unknown', 'posted', 'parked') AND namespace IN (?, '')
            AND first_sent_at IS NOT NULL"""
        return {key for (key,) in self._rows(sql, [namespace])}

    # Changing records

    def note_confirmed(self, entry: Entry) -> None:
        """For an entry that has written a record."""
        sql = "UPDATE records SET entry_id = coalesce(entry_id, ?) WHERE memory_id = ? AND namespace = ?"
        if self._db.execute(sql, (entry.id, entry.memory_id, entry.namespace)).rowcount:
            return  # a check has copied it already
        stored_at = entry.updated_at if entry.stored_at is None else entry.stored_at
        row = self._add(
            entry.namespace,
            entry.key,
            stored_at,
            memory_id=entry.memory_id,
            known_at=entry.updated_at,
            entry_id=entry.id,
            tick_keys=(entry.tick_keys or "[]") if entry.origin == BACKFILL else None,
        )
        for lost in self._records("WHERE rewrite_id = ?", [entry.id]):
            self._note_rewritten(lost, entry, row)

    def _note_rewritten(self, lost: Expected, rewrite: Entry, row: int) -> None:
        if lost.verdict == Verdict.STALE:
            # A value that is put back on top of a late one is a record of its own, and stands in for none.
            self._db.execute(f"UPDATE records SET rewrite_id = NULL, {_NO_VERDICT} WHERE id = ?", [lost.id])
            return
        # A caller that repeats a write asks for it now, so its record is as new as its timestamp says.
        first_at = lost.written_at if rewrite.origin == "verify" else None
        self._db.execute(
            "UPDATE records SET first_id = ?, first_at = ?, tick_keys = ? WHERE id = ?",
            (lost.first_id or lost.memory_id, first_at, lost.tick_keys, row),
        )
        sql = f"UPDATE records SET restored_as = ?, {_NO_VERDICT} WHERE id = ?"
        self._db.execute(sql, (rewrite.memory_id, lost.id))

    def note_target_removed(self, entry: Entry) -> None:
        """For a PUT or DELETE whose target has gone. The deletion gets a row even if the record had none."""
        at, namespace, target = entry.updated_at, entry.namespace, entry.target_id
        if not self.with_memory_id(namespace, target):
            self._add(namespace, entry.key, entry.created_at, memory_id=target, known_at=at, is_exact=False)
        self._set_deleted("memory_id = ? AND namespace = ?", [target, namespace], by="request", at=at)

    def _add(self, namespace: str, key: str, stored_at: float, **columns: object) -> int:
        """Gives the id of the new row. Of it and its key's newest so far, the older one becomes spare."""
        sql = """SELECT id, stored_at FROM records WHERE namespace = ? AND key = ?
            ORDER BY stored_at DESC LIMIT 1"""
        for newest, its_time in self._rows(sql, (namespace, key)):
            if its_time > stored_at:
                columns["is_spare"] = True
            else:
                self._db.execute("UPDATE records SET is_spare = 1 WHERE id = ?", (newest,))
        sql = f"""INSERT INTO records (namespace, key, stored_at, {", ".join(columns)})
            VALUES (?, ?, ?{", ?" * len(columns)})"""
        return self._db.execute(sql, (namespace, key, stored_at, *columns.values())).lastrowid or 0

    def _set_deleted(self, which: str, values: Sequence[object], *, by: str | None, at: float | None) -> None:
        """With None they are no longer deleted. Either way, a verdict on them is out of date."""
        sql = f"UPDATE lines SET deleted_at = ? WHERE record_id IN (SELECT id FROM records WHERE {which})"
        self._db.execute(sql, (at, *values))
        sql = f"UPDATE records SET deleted_at = ?, deleted_by = ?, is_spare = 1, {_NO_VERDICT} WHERE {which}"
        self._db.execute(sql, (at, by, *values))

    def take_in(self, namespace: str, copies: Iterable[Copy], *, at: float) -> int:
        """Add records that have no row, and complete those that have. Gives how many live ones are new.

        A record is left for later while its key has an open entry, which may turn out to have written it.
        """
        superseded_until, is_busy = self.setting("superseded_evicted_until") or -1e308, self.count(OPEN)
        rows: dict[str, tuple[int, float | None]] = {}
        new: dict[str, Copy] = {}
        taken = []
        for copy in copies:
            memory_id, key, stored_at = copy[:3]
            sql = "SELECT id, deleted_at FROM records WHERE memory_id = ? AND namespace = ?"
            if known := self._rows(sql, (memory_id, namespace)):
                if copy.line and not copy.is_exact:  # its entry has been confirmed since the listing
                    continue
                [rows[memory_id]] = known
                if copy.line:
                    sql = "UPDATE records SET is_exact = ?, stored_at = ? WHERE id = ?"
                    self._db.execute(sql, (copy.is_exact, stored_at, rows[memory_id][0]))
            elif (is_busy and self.has_open(namespace, key)) or (
                stored_at <= superseded_until
                and (copy.is_deleted or self.has_later(namespace, key, stored_at))
            ):
                continue
            elif copy.line or memory_id not in new:
                new[memory_id] = copy
            taken.append(copy)
        for copy in new.values():
            row = self._add(
                namespace,
                copy.key,
                copy.stored_at,
                memory_id=copy.memory_id,
                known_at=at,
                tick_keys="[]" if copy.is_backfill else None,
                is_exact=copy.is_exact,
                **(
                    {"is_spare": True, "deleted_at": at, "deleted_by": "tombstone"} if copy.is_deleted else {}
                ),
            )
            rows[copy.memory_id] = row, at if copy.is_deleted else None
        self.keep_lines([(*rows[each.memory_id], each.line, each.tombstone) for each in taken])
        live = sum(not copy.is_deleted for copy in new.values())
        self._db.execute(
            "UPDATE checks SET uncovered = max(uncovered - ?, 0) WHERE namespace = ?", (live, namespace)
        )
        return live

    def has_later(self, namespace: str, key: str, stored_at: float) -> bool:
        sql = (
            f"SELECT 1 FROM records WHERE namespace = ? AND key = ? AND stored_at > ? AND {STANDING} LIMIT 1"
        )
        return bool(self._value(sql, [namespace, key, stored_at]))

    def keep_lines(self, lines: Sequence[tuple[int, float | None, bytes | None, bytes | None]]) -> None:
        """Each is a record's row, when it was deleted, its line and its tombstone."""
        self._db.executemany(
            """INSERT INTO lines (record_id, deleted_at, line, tombstone) VALUES (?, ?, ?, ?)
            ON CONFLICT DO UPDATE
            SET line = coalesce(excluded.line, line), tombstone = coalesce(excluded.tombstone, tombstone)""",
            lines,
        )

    def keep_verdict(
        self, ids: Sequence[int], verdict: Verdict | None, reason: str, cause: str, *, is_named: bool = False
    ) -> None:
        """A record that has been deleted, written again or written off since it was judged stays so.

        Only an operator who names a record undoes its write-off.
        """
        still = {
            None: "1",
            Verdict.STALE: "1",
            Verdict.RETURNED: "(deleted_at IS NOT NULL OR restored_as IS NOT NULL)",
            Verdict.LOST: "deleted_at IS NULL AND restored_as IS NULL" if is_named else STANDING,
        }
        self._db.execute(
            f"""UPDATE records SET verdict = ?, reason = ?, cause = ?
            WHERE {_AMONG} AND {still.get(verdict, STANDING)}""",
            (verdict, verdict and reason, verdict and cause, json.dumps(ids)),
        )

    def note_deleted(self, ids: Sequence[int], *, by: str, at: float) -> None:
        self._set_deleted(f"{_AMONG} AND deleted_at IS NULL", [json.dumps(ids)], by=by, at=at)

    def note_removed(self, memory_id: str | None, namespace: str | None, *, at: float) -> None:
        """A request that passed through has removed this record, or else this namespace."""
        if memory_id:
            self._set_deleted("memory_id = ?", [memory_id], by="request", at=at)
        else:
            self._set_deleted(f"namespace = ? AND {STANDING}", [namespace], by="namespace", at=at)
            self.keep_empty_namespaces(self.empty_namespaces() - {namespace})

    def empty_namespaces(self) -> set[str]:
        """Those that DuckBrain should have although no record says so."""
        return set(json.loads(self.setting(EMPTY) or "[]"))

    def keep_empty_namespaces(self, names: Iterable[str]) -> None:
        self._db.execute("REPLACE INTO settings VALUES (?, ?)", (EMPTY, json.dumps(sorted(names))))

    def reinstate(self, ids: Sequence[int]) -> None:
        """From now on DuckBrain should hold these records. One without its text is left to be copied anew."""
        values = [json.dumps(ids)]
        self._set_deleted(_AMONG, values, by=None, at=None)
        self._db.execute(f"UPDATE records SET restored_as = NULL, rewrite_id = NULL WHERE {_AMONG}", values)
        self._db.execute(
            f"""DELETE FROM records WHERE {_AMONG} AND entry_id IS NULL
            AND NOT EXISTS (SELECT 1 FROM lines WHERE record_id = id AND line IS NOT NULL)""",
            values,
        )

    def note_restored(self, ids: Sequence[int], *, at: float) -> None:
        sql = f"UPDATE records SET restored_at = ?, {_NO_VERDICT} WHERE {_AMONG}"
        self._db.execute(sql, (at, json.dumps(ids)))

    def note_stand_in(self, ids: Sequence[int], *, memory_id: str) -> None:
        """The stand-in answers for itself from now on, or two records could stand in for each other."""
        self._db.execute(
            """UPDATE records SET restored_as = NULL, rewrite_id = NULL WHERE memory_id = ?
            AND restored_as IS NOT NULL AND namespace = (SELECT namespace FROM records WHERE id = ?)""",
            (memory_id, ids[0]),
        )
        sql = f"UPDATE records SET restored_as = ?, {_NO_VERDICT} WHERE {_AMONG}"
        self._db.execute(sql, (memory_id, json.dumps(ids)))

    def link_rewrite(self, record: Expected, entry: Entry) -> None:
        self._db.execute("UPDATE records SET rewrite_id = ? WHERE id = ?", (entry.id, record.id))

    def write_off(self, record: Expected, cause: str) -> None:
        sql = "UPDATE records SET verdict = 'written_off', reason = NULL, cause = ? WHERE id = ?"
        self._db.execute(sql, (cause, record.id))


class StoreLoss(StrEnum):
    EMPTIED = "emptied"
    ROLLED_BACK = "rolled_back"
    # The namespace does not exist while others stand, so somebody may have meant that.
    GONE = "gone"
    # All the others were then seen to stand, so no later loss of the store explains it.
    ALONE = "alone"


GONE = (StoreLoss.GONE, StoreLoss.ALONE)
WHOLE = (StoreLoss.EMPTIED, StoreLoss.ROLLED_BACK)
# What a check's `code` can be.
UNREADABLE, UNCHECKED = "namespace_unreadable", "cannot_check"
# The outbox's settings: whether `serve` copies the records that didn't pass it, whether it has yet to learn
# DuckBrain's namespaces, what has happened to the store as a whole, in words, and its empty namespaces.
COPIES, AWAITS_COPY, WHOLE_LOSS, EMPTY = "copies", "awaits_copy", "whole_loss", "empty_namespaces"


class Check(NamedTuple):
    """A row of `checks`, which `schema.sql` explains."""

    namespace: str
    checked_until: float = 0.0
    surveyed_at: float = 0.0
    code: str | None = None
    cause: str | None = None
    revision: int = 0
    stamp: bytes | None = None
    records: int | None = None
    uncovered: int | None = None
    evicted_bytes: int = 0
    loss: str | None = None
    uncopied_lost: int = 0
    mode: int | None = None


class Checks(Rows):
    """What the latest checks found of each namespace as a whole."""

    def of(self, namespace: str) -> Check:
        rows = self._rows("SELECT * FROM checks WHERE namespace = ?", [namespace])
        return Check(*rows[0]) if rows else Check(namespace)

    def all(self) -> list[Check]:
        return [Check(*row) for row in self._rows("SELECT * FROM checks")]

    def noteworthy(self) -> list[Check]:
        """Those that the diagnosis may have something to say about."""
        sql = """SELECT * FROM checks
            WHERE code NOTNULL OR loss NOTNULL OR evicted_bytes OR uncopied_lost OR uncovered IS NOT 0"""
        return [Check(*row) for row in self._rows(sql)]

    def update(self, namespace: str, **members: object) -> None:
        """One that changes nothing costs no sync."""
        check = self.of(namespace)
        if (changed := tuple((check._asdict() | members).values())) != check:
            self._db.execute(f"REPLACE INTO checks VALUES ({', '.join('?' * len(changed))})", changed)

    def keep_only(self, namespaces: Iterable[str]) -> None:
        """Have a row for each of these, and for no other that has not lost something."""
        wanted, known = set(namespaces), {each.namespace for each in self.all()}
        sql = "DELETE FROM checks WHERE namespace = ? AND loss IS NULL AND NOT uncopied_lost"
        self._db.executemany(sql, ((each,) for each in known - wanted))
        self._db.executemany(
            "INSERT INTO checks (namespace) VALUES (?)", ((each,) for each in wanted - known)
        )

    def last_confirmed_at(self, namespace: str) -> float:
        """By time, as a retried entry is confirmed after later ones. It walks through the namespace."""
        sql = """SELECT max(updated_at) FROM entries INDEXED BY entries_by_namespace
            WHERE namespace = ? AND state = 'confirmed'"""
        return self._value(sql, [namespace]) or 0.0
