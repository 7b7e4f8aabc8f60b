"""Every change that is made to an entry. `Outbox.write` runs these inside a transaction.

An entry changes state only in `move`, by the table in `entry.py`, and only if nobody has changed it since it
was read. The same transaction writes its history, and whatever follows for records and troubles.
"""

import json
import sqlite3
from collections.abc import Container, Iterable, Sequence
from itertools import compress
from operator import ne
from typing import Any

from outbox.clock import SETTING, Clock
from outbox.entry import (
    INITIAL,
    Entry,
    IllegalMove,
    Move,
    Operation,
    Receipt,
    Request,
    Stale,
    State,
    Update,
    code_of,
    harmless,
)
from outbox.queries import Queries
from outbox.records import KEEP_LATE, Expected, Verdict
from outbox.rows import COLUMNS
from outbox.watched import Cell, Lasting, Watched

_INSERT = f"INSERT INTO entries ({COLUMNS}, cause_code) VALUES ({'?, ' * len(Entry._fields)}?)"
_ID = Entry._fields.index("id")
# Of each action, an entry's history keeps the first line and this many of the latest.
_LINES_KEPT = 15
# Of the accepted credentials that have no entry left, so many are remembered.
_IDLE_CREDENTIALS_KEPT = 32
_TROUBLED = (State.PARKED, State.REJECTED)
_NOTED_ONCE_A_VERSION = ("record", Move.SEND, Move.ACCEPT, Move.CONFIRM)


class Edits(Queries):
    def __init__(self, db: sqlite3.Connection) -> None:
        super().__init__(db)
        # What the open transaction has done, to be published if it is committed.
        self.updates: list[Update] = []
        # Who is making the change under way.
        self.by: str | None = None

    def record(self, draft: Entry, request: Request, original: bytes = b"") -> Entry:
        """Add an entry at the back of its key's queue."""
        if draft.state not in INITIAL:
            raise IllegalMove(f"an entry cannot be recorded as {draft.state}")
        entry = draft._replace(position=self.count_up("position"), size=request.size + len(original))
        inserted = self._db.execute(_INSERT, (*entry[:_ID], None, *entry[_ID + 1 :], entry.cause_code))
        entry = entry._replace(id=inserted.lastrowid or 0)
        # The standard library's JSON, since a header's bytes need not be UTF-8 and orjson insists.
        head = json.dumps([harmless(request.target), request.headers])
        self._db.execute("INSERT INTO requests VALUES (?, ?, ?)", (entry.id, head, request.body))
        if original:
            self._db.execute("INSERT INTO originals VALUES (?, ?, NULL)", (entry.id, original))
        if entry.state is State.REJECTED:
            self.troubles.note(entry)
        if entry.state is State.UNKNOWN:  # two steps in one commit, and the history shows both
            self.note(entry._replace(state=State.PENDING), "record", at=entry.created_at)
            self.note(entry, Move.SEND, at=entry.created_at)
        else:
            self.note(entry, "record", at=entry.created_at, cause=entry.cause)
        return entry

    def move(
        self,
        entry: Entry,
        move: Move,
        *,
        at: float,
        cause: str | None = None,
        status: int | None = None,
        memory_id: str | None = None,
        namespace: str | None = None,
        due_at: float | None = None,
        stored_at: float | None = None,
    ) -> Entry:
        """Make a legal move and add it to the history.

        Raises `Stale` if the entry has changed since it was read, or is to be sent out of turn.
        """
        moved = entry.after(move, at=at, cause=cause)
        if move is Move.SEND and not self.is_head(entry):
            raise Stale
        moved = self._save(
            entry,
            moved,
            memory_id=memory_id or moved.memory_id,
            namespace=namespace or moved.namespace,
            due_at=due_at,
            stored_at=stored_at,
        )
        self._follow_move(entry, moved)
        self.note(moved, move, at=at, status=status, cause=cause)
        return moved

    def _follow_move(self, before: Entry, after: Entry) -> None:
        """Bring the other tables in line with an entry's new state."""
        if before.state in _TROUBLED:
            self.troubles.forget([after.id])
        if after.state in _TROUBLED:
            self.troubles.note(after)
        if after.state is State.CONFIRMED or (before.state, after.state) == (State.UNKNOWN, State.POSTED):
            self._accept_credential(after.credential_id)
        if after.state is State.CONFIRMED:
            if after.is_change:
                self.records.note_target_removed(after)
            if after.operation is not Operation.REMOVE:
                self.records.note_confirmed(after)
            self.troubles.end_those_mended_by(after)

    def _accept_credential(self, credential_id: bytes) -> None:
        if not self.is_accepted(credential_id):
            self._db.execute(
                """INSERT INTO accepted (credential_id, bytes)
                SELECT :id, coalesce(sum(bytes), 0) FROM strangers WHERE credential_id = :id""",
                {"id": credential_id},
            )
            self._db.execute("DELETE FROM strangers WHERE credential_id = ?", [credential_id])

    def explain(self, entry: Entry, cause: str, *, at: float, status: int | None = None) -> Entry:
        """Say why an entry is not getting on, without moving it."""
        explained = self._save(entry, entry, cause=cause, updated_at=at)
        self.note(explained, "wait", at=at, status=status, cause=cause)
        return explained

    def allow(self, entry: Entry, *, attempts: int) -> Entry:
        """Bound the entry to this many attempts beyond those that it has made."""
        return self._save(entry, entry, max_attempts=entry.attempts + attempts)

    def requeue(self, entry: Entry, *, at: float) -> Entry:
        """Put a pending entry at the back of its key's queue."""
        # A create's earlier sends are forgotten: a record of theirs would stand before the entries it lets
        # pass. Those of a change still count, since one of them may yet remove its target.
        sent_at = entry.first_sent_at if entry.is_change else None
        behind = self._save(
            entry, entry, position=self.count_up("position"), first_sent_at=sent_at, updated_at=at
        )
        self.note(behind, "requeue", at=at)
        return behind

    def revise(self, entry: Entry, revised: Entry) -> Entry:
        """Save a change that is no move. The entry's retry tokens follow its fingerprint."""
        if (revised.state, revised.position) != (entry.state, entry.position):
            raise IllegalMove("a revision cannot move an entry")
        if revised.fingerprint != entry.fingerprint:
            self._db.execute(
                "UPDATE credits SET fingerprint = ? WHERE entry_id = ?", (revised.fingerprint, entry.id)
            )
        revised = self._save(entry, revised)
        if revised.halfway and not entry.halfway:
            self.records.note_target_removed(revised)
        return revised

    def acknowledge(self, entry: Entry, *, at: float) -> bool:
        """Accept that a write was refused, or that its record is amiss. False if neither is so."""
        if entry.state is State.CONFIRMED:
            record = self.records.of_entry(entry)
            return record is not None and self.accept(record, at=at)
        if entry.state is State.PARKED or not self.troubles.forget([entry.id]):
            return False
        self.note(entry, "ack", at=at)
        return True

    def accept(self, record: Expected, *, at: float) -> bool:
        """A person accepts what is amiss with the record. False if nothing is."""
        if not record.is_amiss:
            return False
        if record.verdict == Verdict.STALE:
            for late in self.records.given_up(record.namespace).get(record.key, ()):
                self.note(late, KEEP_LATE, at=at)
            self.records.keep_verdict([record.id], None, "", "")
            return True
        if record.verdict == Verdict.RETURNED:
            self.records.reinstate([record.id])
        else:
            self.records.write_off(record, "its loss was accepted")
        if entry := self.entry(record.entry_id or 0):
            self.note(entry, "ack" if record.verdict == Verdict.RETURNED else "write_off", at=at)
        return True

    def delete(self, entry_ids: Iterable[int]) -> None:
        """Remove finished entries with all that belongs to them, and give the room back to the disk."""
        ids = [(each,) for each in entry_ids]
        # A record from before this time that no entry owns may have been a pruned one's.
        self._db.executemany(
            """INSERT INTO settings SELECT 'pruned_until', updated_at FROM entries
            WHERE id = ? AND (memory_id IS NOT NULL OR first_sent_at IS NOT NULL)
            ON CONFLICT DO UPDATE SET value = max(value, excluded.value)""",
            ids,
        )
        for entry_id in ids:
            # A removal stays until the last entry that it concerns has gone, and they go in any order.
            self._db.execute(
                """UPDATE removals AS r SET entry_id = coalesce(
                    (SELECT max(id) FROM entries WHERE memory_id = r.memory_id AND id < r.entry_id),
                    (SELECT max(id) FROM entries WHERE namespace = r.namespace AND id < r.entry_id),
                    entry_id)
                WHERE entry_id = ?""",
                entry_id,
            )
            self._db.execute("DELETE FROM entries WHERE id = ?", entry_id)
        if ids:
            self._db.execute(
                """DELETE FROM accepted WHERE credential_id IN (SELECT credential_id FROM accepted
                    WHERE bytes = 0 ORDER BY last_pruned DESC LIMIT -1 OFFSET ?)""",
                [_IDLE_CREDENTIALS_KEPT],
            )
        self.vacuum()

    def vacuum(self) -> None:
        for _ in range(self._value("PRAGMA freelist_count")):
            self._db.execute("PRAGMA incremental_vacuum(1)").close()  # Python takes only its first step

    def set_paused(self, paused: bool) -> bool:
        """Gives whether that was a change."""
        was_paused = self.is_paused()
        self.keep_setting("paused", paused)
        if was_paused != paused:
            self.updates.append(Update("pause" if paused else "resume", by=self.by))
        return was_paused != paused

    def forget_cause(self, cause: str) -> None:
        """Take a cause that is over off the open entries. No move depends on it, so versions stay."""
        self._db.execute(
            """UPDATE entries SET cause = NULL, cause_code = NULL
            WHERE state IN ('pending', 'unknown', 'posted') AND cause_code = ?
            AND (cause_code != 'other' OR cause = ?)""",
            (code_of(cause), cause),
        )

    def note(
        self, entry: Entry, action: str, *, at: float, status: int | None = None, cause: str | None = None
    ) -> None:
        self._db.execute(
            "INSERT INTO history VALUES (NULL, ?, ?, ?, ?, ?, ?, ?)",
            (entry.id, at, action, entry.state, status, cause, code_of(cause)),
        )
        self.updates.append(Update(action, entry, self.by))
        # A caller can retry without end. Each move raises the version, so a plain delivery is spared this.
        if entry.version > _LINES_KEPT or action not in _NOTED_ONCE_A_VERSION:
            self._db.execute(
                """DELETE FROM history WHERE id IN (
                    SELECT id FROM history WHERE entry_id = :id AND action = :action
                    AND id > (SELECT min(id) FROM history WHERE entry_id = :id AND action = :action)
                    ORDER BY id DESC LIMIT -1 OFFSET :kept)""",
                {"id": entry.id, "action": action, "kept": _LINES_KEPT},
            )

    def keep_receipt(self, entry: Entry, receipt: Receipt) -> None:
        head = json.dumps([receipt.status, receipt.headers])
        self._db.execute("REPLACE INTO receipts VALUES (?, ?, ?)", (entry.id, head, receipt.body))

    def drop_receipt(self, entry: Entry) -> None:
        self._db.execute("DELETE FROM receipts WHERE entry_id = ?", (entry.id,))

    def keep_landing(self, body_namespace: str, namespace: str) -> None:
        self._db.execute("REPLACE INTO landings VALUES (?, ?)", (body_namespace, namespace))

    def keep_setting(self, name: str, value: str | float | bytes) -> None:
        self._db.execute("REPLACE INTO settings VALUES (?, ?)", (name, value))

    def note_clock(self) -> Clock:
        clock = Clock.from_json(self.setting(SETTING))
        if not clock.is_current():
            clock = self.clock()
            self.keep_setting(SETTING, clock.to_json())
        return clock

    def drop_setting(self, name: str) -> None:
        self._db.execute("DELETE FROM settings WHERE name = ?", [name])

    def keep_watched(self, watched: Watched) -> None:
        self._db.execute(
            """INSERT INTO projects (namespace, watched) VALUES (?, ?)
            ON CONFLICT DO UPDATE SET watched = excluded.watched""",
            (watched.name, watched.to_json()),
        )

    def keep_census(self, watched: Watched, strip: Sequence[Cell], lasting: Sequence[Lasting]) -> None:
        row = (watched.name, watched.to_json(), json.dumps(strip), json.dumps(lasting))
        self._db.execute("REPLACE INTO projects VALUES (?, ?, ?, ?)", row)

    def forget_watched(self, namespace: str) -> None:
        self._db.execute("DELETE FROM projects WHERE namespace = ?", (namespace,))

    def touch(self, size: int) -> None:
        """A change that means nothing, but has to bring `size` bytes to the disk."""
        self._db.execute("REPLACE INTO settings VALUES ('touch', randomblob(?))", (size,))

    def add_retry_token(self, entry: Entry, *, at: float) -> int:
        added = self._db.execute(
            "INSERT INTO credits (entry_id, fingerprint, at, is_waiting) VALUES (?, ?, ?, 1)",
            (entry.id, entry.fingerprint, self._steady(at)),
        )
        return added.lastrowid or 0

    def drop_retry_token(self, token: int) -> None:
        if not self._db.execute("DELETE FROM credits WHERE id = ? AND times = 1", (token,)).rowcount:
            self._db.execute("UPDATE credits SET times = times - 1 WHERE id = ?", (token,))

    def fold_retry_token(self, token: int) -> None:
        """Add a failed request's token to its entry's first row, so that retries take no more room."""
        folded = self._db.execute(
            """UPDATE credits SET times = credits.times + own.times, at = max(credits.at, own.at),
                is_waiting = 0
            FROM (SELECT * FROM credits WHERE id = ?) AS own
            WHERE credits.id = (SELECT min(id) FROM credits WHERE entry_id = own.entry_id)
            AND credits.id != own.id""",
            (token,),
        )
        if folded.rowcount:
            self._db.execute("DELETE FROM credits WHERE id = ?", (token,))
        else:
            self._db.execute("UPDATE credits SET is_waiting = 0 WHERE id = ?", (token,))

    def spend_retry_token(self, entry: Entry, *, since: float, spare: Container[int]) -> None:
        """Drop the oldest token on this entry, or on the one it repeats, that is not in `spare`."""
        rows = self._rows(
            "SELECT id, times FROM credits WHERE entry_id IN (?, ?) AND at > ? ORDER BY id",
            [entry.id, entry.repeat_of, self._steady(since)],
        )
        for token, times in rows:
            if times > 1 or token not in spare:
                self.drop_retry_token(token)
                return

    def expire_retry_tokens(self, *, before: float) -> None:
        self._db.execute("DELETE FROM credits WHERE at <= ?", (self._steady(before),))

    def add_waiter(self, entry: Entry, token: int, *, at: float, until: float) -> None:
        at, until = self._steady(at), self._steady(until)
        self._db.execute("DELETE FROM waiters WHERE until <= ?", (at,))  # those whose process died
        self._db.execute("INSERT INTO waiters VALUES (?, ?, ?)", (token, entry.id, until))

    def remove_waiter(self, token: int) -> None:
        self._db.execute("DELETE FROM waiters WHERE credit = ?", (token,))

    def count_up(self, setting: str) -> int:
        number: int = (self.setting(setting) or 0) + 1
        self.keep_setting(setting, number)
        return number

    def _save(self, before: Entry, after: Entry, **changes: Any) -> Entry:
        after = after._replace(version=before.version + 1, **changes)
        # Only the columns that differ, since naming an indexed column rewrites its index.
        changed: dict[str, object] = {
            name: getattr(after, name) for name in compress(Entry._fields, map(ne, before, after))
        }
        if after.due_at and "due_at" in changed:
            changed["due_at"] = self._steady(after.due_at)
        if after.cause_code != before.cause_code:
            changed["cause_code"] = after.cause_code
        updated = self._db.execute(
            f"UPDATE entries SET {' = ?, '.join(changed)} = ? WHERE id = ? AND version = ?",
            (*changed.values(), before.id, before.version),
        )
        if not updated.rowcount:
            raise Stale
        return after
