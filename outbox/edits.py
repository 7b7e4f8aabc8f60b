"""Every change that is made to an outbox. `Outbox.write` runs these inside a transaction."""

import json
import sqlite3
from collections.abc import Container, Iterable, Sequence

from outbox.clock import SETTING, Clock
from outbox.entry import INITIAL, Entry, IllegalMove, Move, Receipt, Request, State, Update, code_of
from outbox.errors import Stale
from outbox.queries import COLUMNS, Queries
from outbox.targets import harmless
from outbox.watched import Cell, Lasting, Watched

_INSERT = f"INSERT INTO entries ({COLUMNS}, cause_code) VALUES ({'?, ' * len(Entry._fields)}?)"
_ID = Entry._fields.index("id")
# Of each action, an entry's history keeps the first line and this many of the latest.
_LINES_KEPT = 15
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
        entry = draft._replace(position=self._next_position(), size=request.size + len(original))
        inserted = self._db.execute(_INSERT, (*entry[:_ID], None, *entry[_ID + 1 :], entry.cause_code))
        entry = entry._replace(id=inserted.lastrowid or 0)
        # The standard library's JSON, since a header's bytes need not be UTF-8 and orjson insists.
        head = json.dumps([harmless(request.target), request.headers])
        self._db.execute("INSERT INTO requests VALUES (?, ?, ?)", (entry.id, head, request.body))
        if original:
            self._db.execute("INSERT INTO originals VALUES (?, ?, NULL)", (entry.id, original))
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
        moved = moved._replace(
            memory_id=memory_id or moved.memory_id,
            namespace=namespace or moved.namespace,
            due_at=due_at,
            stored_at=stored_at,
        )
        moved = self._save(entry, moved)
        self.note(moved, move, at=at, status=status, cause=cause)
        return moved

    def explain(self, entry: Entry, cause: str, *, at: float, status: int | None = None) -> Entry:
        """Say why an entry is not getting on, without moving it."""
        explained = self._save(entry, entry._replace(cause=cause, updated_at=at))
        self.note(explained, "wait", at=at, status=status, cause=cause)
        return explained

    def allow(self, entry: Entry, *, attempts: int) -> Entry:
        """Bound the entry to this many attempts beyond those that it has made."""
        return self._save(entry, entry._replace(max_attempts=entry.attempts + attempts))

    def requeue(self, entry: Entry, *, at: float) -> Entry:
        """Put a pending entry at the back of its key's queue."""
        # Its earlier sends are forgotten: a record of theirs would stand before the entries it lets pass.
        behind = entry._replace(position=self._next_position(), first_sent_at=None, updated_at=at)
        behind = self._save(entry, behind)
        self.note(behind, "requeue", at=at)
        return behind

    def revise(self, entry: Entry, revised: Entry) -> Entry:
        """Save a change that is no move. The entry's credits follow its fingerprint."""
        if (revised.state, revised.position) != (entry.state, entry.position):
            raise IllegalMove("a revision cannot move an entry")
        if revised.fingerprint != entry.fingerprint:
            self._db.execute(
                "UPDATE credits SET fingerprint = ? WHERE entry_id = ?", (revised.fingerprint, entry.id)
            )
        return self._save(entry, revised)

    def delete(self, entry_ids: Iterable[int]) -> None:
        """Remove finished entries with all that belongs to them, and give the room back to the disk."""
        self._db.executemany("DELETE FROM entries WHERE id = ?", ((each,) for each in entry_ids))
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
        if (clock := self.clock()) != Clock.from_json(self.setting(SETTING)):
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
        clock = self.clock()
        # Its request may have been dated before a step that came while the commit was waiting.
        steady = max([clock.steady(at), *(step.at for step in clock.steps[-1:])])
        added = self._db.execute(
            "INSERT INTO credits (entry_id, fingerprint, at, is_waiting) VALUES (?, ?, ?, 1)",
            (entry.id, entry.fingerprint, steady),
        )
        return added.lastrowid or 0

    def drop_retry_token(self, credit: int) -> None:
        if not self._db.execute("DELETE FROM credits WHERE id = ? AND times = 1", (credit,)).rowcount:
            self._db.execute("UPDATE credits SET times = times - 1 WHERE id = ?", (credit,))

    def fold_retry_token(self, credit: int) -> None:
        """Add a failed request's credit to its entry's first row, so that retries take no more room."""
        folded = self._db.execute(
            """UPDATE credits SET times = credits.times + own.times, at = max(credits.at, own.at),
                is_waiting = 0
            FROM (SELECT * FROM credits WHERE id = ?) AS own
            WHERE credits.id = (SELECT min(id) FROM credits WHERE entry_id = own.entry_id)
            AND credits.id != own.id""",
            (credit,),
        )
        if folded.rowcount:
            self._db.execute("DELETE FROM credits WHERE id = ?", (credit,))
        else:
            self._db.execute("UPDATE credits SET is_waiting = 0 WHERE id = ?", (credit,))

    def spend_retry_token(self, entry: Entry, *, since: float, spare: Container[int]) -> None:
        """Drop the oldest credit on this entry, or on the one it repeats, that is not in `spare`."""
        rows = self._rows(
            "SELECT id, times FROM credits WHERE entry_id IN (?, ?) AND at > ? ORDER BY id",
            [entry.id, entry.repeat_of, self._steady(since)],
        )
        for credit, times in rows:
            if times > 1 or credit not in spare:
                self.drop_retry_token(credit)
                return

    def expire_retry_tokens(self, *, before: float) -> None:
        self._db.execute("DELETE FROM credits WHERE at <= ?", (self._steady(before),))

    def _next_position(self) -> int:
        return int(
            self._value(
                """INSERT INTO settings VALUES ('position', 1)
                ON CONFLICT DO UPDATE SET value = value + 1 RETURNING value"""
            )
        )

    def _save(self, before: Entry, after: Entry) -> Entry:
        after = after._replace(version=before.version + 1)
        # Only the columns that differ, since naming an indexed column rewrites its index.
        changed = {
            name: new for name, old, new in zip(Entry._fields, before, after, strict=True) if old != new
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
