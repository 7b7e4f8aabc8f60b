"""Every question that can be asked of an outbox, by the process that delivers or by one that only looks.

Those about entries are methods of `Queries`. The other tables each have a member of it, such as `records`.
"""

import json
import sqlite3
from collections.abc import Callable, Sequence
from pathlib import Path

from outbox.audit import Audit, Narrations
from outbox.entry import Entry, State
from outbox.records import STANDING, Checks, Records
from outbox.rows import IS_FINISHED, IS_OPEN, Rows
from outbox.summary import Activity, Answers, Troubles
from outbox.watched import Cell, Lasting, Watched

# The line of an entry's history that puts it in doubt, as `backup.py` explains.
DOUBTED = "from_backup"
_FINISHED = "('confirmed', 'rejected', 'discarded')"
_ACCEPTED = "(SELECT credential_id FROM accepted)"
_SAME_KEY = "SELECT 1 FROM entries INDEXED BY entries_by_key WHERE key = e.key"
# A key's last confirmed entry stays while an earlier one could still be retried: it is what keeps that
# one from replacing the newer value. And a removal stays while its record's entry does, or `reconcile`
# would take that record for lost.
_MAY_GO = f"""(target_id IS NULL OR NOT EXISTS (
    SELECT 1 FROM entries INDEXED BY entries_by_memory_id
    WHERE memory_id = e.target_id AND operation != 'remove' AND e.state != 'rejected'))
AND (state != 'confirmed'
    OR EXISTS ({_SAME_KEY} AND namespace = e.namespace AND position > e.position AND state = 'confirmed')
    OR NOT EXISTS ({_SAME_KEY} AND namespace IN (e.namespace, '') AND position < e.position
        AND state NOT IN ('confirmed', 'discarded')))"""


SHARES_QUEUE = "key = :key AND (namespace IN (:namespace, '') OR :namespace = '')"
# How far along its key's entries a write's twin is looked for. A key can have very many.
_NEAR = 200
_OTHERS = f"entries AS e INDEXED BY queues WHERE {IS_OPEN} AND {SHARES_QUEUE} AND id != :id"


def _of(entry: Entry, **more: object) -> dict[str, object]:
    return {"id": entry.id, "key": entry.key, "namespace": entry.namespace, **more}


class Queries(Rows):
    def __init__(self, db: sqlite3.Connection) -> None:
        super().__init__(db)
        self.records = Records(db)
        self.checks = Checks(db)
        self.audit = Audit(db)
        self.narrations = Narrations(db)
        self.troubles = Troubles(db)
        self.activity = Activity(db)
        self.answers = Answers(db)

    # The queue of a key

    def is_head(self, entry: Entry) -> bool:
        """Whether the entry is open and no earlier open entry of its key holds it up."""
        return bool(self._value("SELECT 1 FROM heads WHERE id = ?", [entry.id]))

    def heads(self, namespace: str, key: str) -> list[Entry]:
        """The entries whose turn it is, among those that queue with this key and namespace."""
        found = (self._first("heads WHERE id = ?", [each]) for each in self._first_open_ids(namespace, key))
        return [entry for entry in found if entry]

    def is_latest(self, entry: Entry) -> bool:
        """Whether no later entry of its key is, or may yet be, upstream."""
        return not self._value(
            f"""SELECT 1 FROM entries INDEXED BY entries_by_key
            WHERE {SHARES_QUEUE} AND position > :position
            AND state NOT IN ('rejected', 'discarded') LIMIT 1""",
            {"key": entry.key, "namespace": entry.namespace, "position": entry.position},
        )

    def is_overtaken(self, entry: Entry) -> bool:
        """Whether a later entry of its key is, or may be, upstream already."""
        return bool(
            self._value(
                f"""SELECT 1 FROM entries INDEXED BY entries_by_key
                WHERE {SHARES_QUEUE} AND position > :position
                AND coalesce(parked_from, state) IN ('unknown', 'posted', 'confirmed') LIMIT 1""",
                {"key": entry.key, "namespace": entry.namespace, "position": entry.position},
            )
        )

    def drivable(self, state: State, *, after: int, limit: int) -> list[tuple[int, str, bytes]]:
        """Id, namespace and credential id of the entries in `state` that need not wait for another."""
        source = "heads" if state is State.PENDING else "entries"
        return self._rows(
            f"""SELECT id, namespace, credential_id FROM {source}
            WHERE state = ? AND id > ? ORDER BY id LIMIT ?""",
            [state, after, limit],
        )

    def last_repeated(self, entry: Entry) -> float | None:
        """When a request that has had no success last asked for the entry, if it was asked for twice."""
        at: float | None = self._value(
            """SELECT max(at) FROM credits WHERE entry_id = :id AND (
                :repeat_of OR EXISTS (SELECT 1 FROM history WHERE entry_id = :id AND action = 'repeat'))""",
            {"id": entry.id, "repeat_of": entry.repeat_of},
        )
        return self._time_of_day(at)

    def others_can_wait(self, entry: Entry, *, since: float) -> bool:
        """Whether the key's other open entries are all unsent POSTs of its credential that nobody waits for.

        A request from before `since` is not waiting, whatever a crash has left of it.
        """
        return not self._value(
            f"""SELECT 1 FROM {_OTHERS} AND (
                first_sent_at IS NOT NULL OR operation != 'create' OR credential_id != :credential_id
                OR EXISTS (SELECT 1 FROM credits WHERE entry_id = e.id AND is_waiting AND at > :since))
            LIMIT 1""",
            _of(entry, credential_id=entry.credential_id, since=self._steady(since)),
        )

    def unsent(self, entry: Entry, *, origin: str) -> list[Entry]:
        """The key's other open entries of that origin that have not gone out, in their order."""
        return self._entries(
            f"{_OTHERS} AND origin = :origin AND first_sent_at IS NULL ORDER BY position",
            _of(entry, origin=origin),
        )

    def rewrite_of(self, entry: Entry, *, origin: str) -> Entry | None:
        """The latest entry of that origin which repeats this one, and was not given up."""
        return self._first(
            """entries INDEXED BY entries_by_key WHERE key = ? AND position > ? AND repeat_of = ?
            AND origin = ? AND state NOT IN ('rejected', 'discarded') ORDER BY position DESC""",
            [entry.key, entry.position, entry.id, origin],
        )

    def is_awaited(self, entry: Entry, *, since: float) -> bool:
        """Whether a request that came after `since` is waiting for it."""
        sql = "SELECT 1 FROM credits WHERE entry_id = ? AND is_waiting AND at > ?"
        return bool(self._value(sql, [entry.id, self._steady(since)]))

    def stored_before(self, entry: Entry, namespace: str) -> float:
        """The timestamp of the record of its key's previous entry, or 0."""
        sql = """SELECT stored_at FROM entries INDEXED BY entries_by_key
            WHERE key = ? AND position < ? AND namespace = ? AND state = 'confirmed' AND stored_at NOTNULL
            ORDER BY position DESC LIMIT 1"""
        return float(self._value(sql, [entry.key, entry.position, namespace]) or 0)

    def without_namespace(self, *, until_id: int) -> list[Entry]:
        """The pending entries whose namespace is yet to be seen."""
        return self._entries(
            "entries INDEXED BY entries_by_namespace WHERE namespace = '' AND id <= ? AND state = 'pending'",
            [until_id],
        )

    def latest(self, namespace: str, key: str) -> Entry | None:
        """The key's last entry that was not given up."""
        return self._first(
            f"""entries INDEXED BY entries_by_key WHERE {SHARES_QUEUE}
            AND state NOT IN ('rejected', 'discarded') ORDER BY position DESC""",
            {"namespace": namespace, "key": key},
        )

    def of_record(self, memory_id: str) -> tuple[str, str] | None:
        """The namespace and key of this record, if the outbox knows it."""
        sql = """SELECT namespace, key FROM entries WHERE memory_id = ?1
            UNION ALL SELECT namespace, key FROM records WHERE memory_id = ?1 LIMIT 1"""
        return next(((namespace, key) for namespace, key in self._rows(sql, [memory_id])), None)

    def time_left(self, entry_id: int, *, at: float) -> float:
        """For how many more seconds somebody waits on this entry."""
        until = self._value("SELECT max(until) FROM waiters WHERE entry_id = ?", [entry_id])
        return max((self._time_of_day(until) or at) - at, 0.0)

    # Repeats and adoption

    def with_idempotency(self, idempotency: bytes, credential_id: bytes) -> Entry | None:
        return self._first(
            "entries WHERE idempotency = ? AND credential_id = ? AND state != 'rejected' ORDER BY id DESC",
            [idempotency, credential_id],
        )

    def with_call_id(self, call_id: bytes) -> Entry | None:
        return self._first(
            "entries WHERE call_id = ? AND state NOT IN ('rejected', 'discarded') ORDER BY id DESC", [call_id]
        )

    def with_retry_token(self, fingerprint: bytes, *, since: float) -> Entry | None:
        """The latest entry for this write that has a retry token and was not given up.

        One that is parked with nothing upstream comes last, or it would hide an earlier entry's record.
        """
        return self._first(
            """(SELECT entry_id FROM credits WHERE fingerprint = ? AND at > ?)
            CROSS JOIN entries ON id = entry_id WHERE state NOT IN ('rejected', 'discarded')
            ORDER BY parked_from IS 'pending' AND repeat_of IS NULL, position DESC""",
            [fingerprint, self._steady(since)],
        )

    def confirmed_with_retry_token(self, fingerprint: bytes) -> Entry | None:
        """The latest confirmed entry for this write whose caller may not have heard of that."""
        return self._first(
            """entries WHERE id IN (SELECT entry_id FROM credits WHERE fingerprint = ?)
            AND +state = 'confirmed' ORDER BY position DESC""",
            [fingerprint],
        )

    def twins(self, entry: Entry) -> tuple[Entry | None, Entry | None]:
        """The same write's nearest entries before and after this one, of those that were not given up.

        A confirmed one counts only if its caller may never have heard so: else the two are separate writes.
        """

        def nearest(side: str, order: str) -> Entry | None:
            return self._first(
                f"""(SELECT * FROM entries INDEXED BY entries_by_key WHERE key = ? AND position {side} ?
                    ORDER BY position {order} LIMIT {_NEAR}) AS e
                WHERE fingerprint = ? AND idempotency IS ? AND state NOT IN ('rejected', 'discarded') AND (
                    state != 'confirmed'
                    OR EXISTS (SELECT 1 FROM credits WHERE entry_id = e.id)
                    OR EXISTS (SELECT 1 FROM history WHERE entry_id = e.id AND action IN ('retry', 'force')))
                ORDER BY position {order}""",
                [entry.key, entry.position, entry.fingerprint, entry.idempotency],
            )

        return nearest("<", "DESC"), nearest(">", "ASC")

    def landing(self, body_namespace: str) -> str:
        """Where the last write went that named this namespace in its body and none in its query, if any."""
        return self._value("SELECT namespace FROM landings WHERE body_namespace = ?", [body_namespace]) or ""

    # Entries that were put back from a backup

    def _doubted_since(self, entry: Entry) -> int | None:
        """The line of its history since which the entry has been in doubt."""
        for line, action in self._rows(
            f"""SELECT id, action FROM history WHERE entry_id = ?
            AND action IN ('{DOUBTED}', 'send', 'force') ORDER BY id DESC LIMIT 1""",
            [entry.id],
        ):
            return int(line) if action == DOUBTED else None
        return None

    def is_in_doubt(self, entry: Entry) -> bool:
        return self._doubted_since(entry) is not None

    def was_key_cleared(self, entry: Entry, namespace: str) -> bool:
        """Whether an earlier create of its key, in doubt like this one, has been sent without force since.

        That proves that the key was unused after the restore, which DuckBrain can no longer show.
        """
        return bool(
            self._value(
                f"""SELECT 1 FROM entries AS e INDEXED BY entries_by_key
                WHERE key = :key AND position < :position AND namespace = :namespace AND operation = 'create'
                AND EXISTS (SELECT 1 FROM history WHERE entry_id = e.id AND action = 'send' AND id > :line)
                AND (SELECT action FROM history WHERE entry_id = e.id AND action IN ('{DOUBTED}', 'force')
                    ORDER BY id DESC LIMIT 1) = '{DOUBTED}'
                ORDER BY position DESC LIMIT 1""",
                {
                    "key": entry.key,
                    "position": entry.position,
                    "namespace": namespace,
                    "line": self._doubted_since(entry),
                },
            )
        )

    def known_key(self, entry: Entry, namespace: str) -> str | None:
        """The key of a record that was stored in this namespace before the entry, and not removed."""
        key: str | None = self._value(
            f"""SELECT key FROM records INDEXED BY records_by_key
            WHERE namespace = ? AND coalesce(entry_id < ?, known_at < ?) AND {STANDING} LIMIT 1""",
            [namespace, entry.id, entry.created_at],
        )
        return key

    # What adds lines to a namespace. An entry that names none could land in any, so it always counts.

    def last_id(self) -> int:
        """Of any entry, even a pruned one."""
        return int(self._value("SELECT seq FROM sqlite_sequence WHERE name = 'entries'") or 0)

    def open_ids(self, namespace: str, limit: int) -> list[int]:
        sql = f"""SELECT id FROM entries INDEXED BY entries_by_state
            WHERE {IS_OPEN} AND namespace IN (?, '') LIMIT ?"""
        return [each for (each,) in self._rows(sql, [namespace, limit])]

    def ids_since(self, namespace: str, entry_id: int, limit: int) -> list[int]:
        sql = """SELECT id FROM entries INDEXED BY entries_by_namespace
            WHERE namespace IN (?, '') AND id > ? LIMIT ?"""
        return [each for (each,) in self._rows(sql, [namespace, entry_id, limit])]

    def going_ahead(self, ids: Sequence[int]) -> list[Entry]:
        """Those that have been carried out or are going to be, in the order of their ids."""
        sql = """SELECT id FROM entries WHERE id IN (SELECT value FROM json_each(?))
            AND state NOT IN ('rejected', 'discarded', 'parked') ORDER BY id"""
        return [entry for (each,) in self._rows(sql, [json.dumps(ids)]) if (entry := self.entry(each))]

    def record_ids(self, namespace: str, limit: int) -> list[int]:
        """The rows of `records` that DuckBrain is thought to have a line for, from the oldest on."""
        sql = """SELECT id FROM records WHERE namespace = ? AND restored_as IS NULL
            AND coalesce(verdict, 'returned') IN ('returned', 'stale') AND deleted_by IS NOT 'namespace'
            AND stored_at > (SELECT coalesce(max(stored_at), -1e308) FROM records
                WHERE namespace = ?1 AND deleted_by = 'namespace')
            ORDER BY stored_at LIMIT ?"""
        return [each for (each,) in self._rows(sql, [namespace, limit])]

    # Room

    def unfinished_bytes(self) -> int:
        return int(self._value(f"SELECT sum(bytes) FROM counts WHERE NOT {IS_FINISHED}"))

    def unverified_bytes(self) -> tuple[int, int]:
        """What the credentials that DuckBrain has never accepted hold: unfinished, and finished."""
        sums = dict(self._rows("SELECT finished, sum(bytes) FROM strangers GROUP BY finished"))
        return sums.get(0, 0), sums.get(1, 0)

    def expired(self, limit: int, *, finished_before: float) -> list[int]:
        """An entry that a problem names stays, or the problem would end with nothing mended."""
        rows = self._rows(
            f"""SELECT id FROM entries AS e INDEXED BY entries_by_finish
            WHERE {IS_FINISHED} AND updated_at < :before AND created_at < :before
            AND NOT EXISTS (SELECT 1 FROM records WHERE entry_id = e.id AND verdict != 'written_off')
            AND NOT EXISTS (SELECT 1 FROM troubles WHERE entry_id = e.id AND code != 'writes_refused')
            AND {_MAY_GO}
            ORDER BY updated_at LIMIT :limit""",
            {"before": finished_before, "limit": limit},
        )
        return [entry_id for (entry_id,) in rows]

    def prunable(self, limit: int, *, of_unverified: bool = False) -> list[tuple[int, int]]:
        """Id and size of the oldest finished entries. By state, so that a backlog is not walked through."""
        unverified = f"state IN ('rejected', 'discarded') AND credential_id NOT IN {_ACCEPTED}"
        return self._rows(
            f"""SELECT id, size FROM entries AS e INDEXED BY entries_by_state
            WHERE {unverified if of_unverified else f"state IN {_FINISHED}"} AND {_MAY_GO}
            ORDER BY id LIMIT ?""",
            [limit],
        )

    # Watched projects

    def watched(self) -> list[Watched]:
        rows = self._rows("SELECT watched FROM projects ORDER BY namespace")
        return [Watched.from_json(text) for (text,) in rows]

    def strip(self, namespace: str) -> list[Cell]:
        text = self._value("SELECT strip FROM projects WHERE namespace = ?", [namespace])
        return [Cell(*each) for each in json.loads(text or "[]")]

    def lasting(self, namespace: str) -> list[Lasting]:
        text = self._value("SELECT lasting FROM projects WHERE namespace = ?", [namespace])
        return [Lasting(*each) for each in json.loads(text or "[]")]

    # The whole outbox

    def has_whole_pages(self, *, give_up: Callable[[], bool]) -> bool:
        """Several times quicker than `integrity_faults`, as it does not compare indexes with their tables."""
        self._db.set_progress_handler(give_up, 100_000)
        try:
            return list(self._rows("PRAGMA quick_check(1)")) == [("ok",)]
        finally:
            self._db.set_progress_handler(None, 0)

    def integrity_faults(self) -> list[str]:
        """What SQLite's own check finds wrong. It reads the whole file."""
        return [fault for (fault,) in self._rows("PRAGMA integrity_check(5)") if fault != "ok"]

    def copy_to(self, path: Path) -> None:
        """Write one moment of the outbox into an empty file."""
        self._db.execute("VACUUM INTO ?", (f"{path.absolute().as_uri()}?immutable=0",))

    def outside_version(self) -> int:
        """A number that changes whenever another connection has committed."""
        return int(self._value("PRAGMA data_version"))

    def last_time(self, state: State) -> float | None:
        """When an entry last came into this state."""
        at: float | None = self._value("SELECT last_at FROM counts WHERE state = ?", [state])
        return at

    def some(self, state: State, limit: int, *, newest: bool = False) -> list[Entry]:
        """The oldest or the newest entries of one state, at a cost that does not grow with the outbox."""
        order = "DESC" if newest else "ASC"
        return self._entries(f"entries WHERE state = ? ORDER BY id {order} LIMIT ?", [state, limit])
