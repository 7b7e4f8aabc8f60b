"""Tells an outbox that was put back from a copy, and keeps track of the entries that this leaves in doubt.

After a copy is made, the original goes on to deliver its entries, and callers may delete or replace their
records. So in a copy, no state proves that an entry has not landed. Every entry that can still be sent is
*in doubt*, from the first time that the copy is opened for writing until the entry is sent or forced.

The witness is the lock file beside the outbox. The outbox names that file, and the file holds the number
of the last synced commit. A restart, a crash and a power cut leave both true. So does a snapshot of the
whole disk, which therefore cannot be told.
"""

import sqlite3
import time

from outbox.entry import Entry
from outbox.locks import WriteLock
from outbox.queries import Topic
from outbox.records import STANDING

# The line of an entry's history that puts it in doubt.
_DOUBTED = "from_backup"
_CAN_BE_SENT = "state IN ('pending', 'unknown', 'posted', 'parked', 'rejected')"


def disown_if_copy(db: sqlite3.Connection, lock: WriteLock) -> None:
    """For the copies that earlier releases made. Call it before the switch to WAL, which erases a sign."""
    if db.execute("PRAGMA journal_mode").fetchone() != ("wal",):  # as `outbox backup` leaves its file
        db.execute("REPLACE INTO settings VALUES ('home', '')")
    elif lock.is_new:
        db.execute("INSERT OR IGNORE INTO settings VALUES ('home', '')")


def settle_in(db: sqlite3.Connection, lock: WriteLock) -> None:
    """Tie the outbox to its lock file, and doubt its entries if it is not the one that was last written."""
    kept = dict(db.execute("SELECT name, value FROM settings WHERE name IN ('home', 'commits')"))
    home, witnessed = lock.identity(), lock.last_commit()
    is_copy = kept.get("home", home) != home or kept.get("commits", 0) < witnessed
    if "home" in kept and not is_copy:
        return
    with db:
        db.execute("BEGIN IMMEDIATE")
        if is_copy:
            db.execute(
                f"""INSERT INTO history (entry_id, at, action, state)
                SELECT id, ?, '{_DOUBTED}', state FROM entries WHERE {_CAN_BE_SENT}""",
                (time.time(),),
            )
            # So that they are looked for before they are sent.
            db.execute(
                """UPDATE entries SET first_sent_at = updated_at, version = version + 1
                WHERE state IN ('pending', 'parked') AND first_sent_at IS NULL"""
            )
        commits = max(kept.get("commits", 0), witnessed)
        db.execute("REPLACE INTO settings VALUES ('home', ?), ('commits', ?)", (home, commits))


class Doubts(Topic):
    def _line(self, entry: Entry) -> int | None:
        """The line of its history since which the entry has been in doubt."""
        for line, action in self._rows(
            f"""SELECT id, action FROM history WHERE entry_id = ?
            AND action IN ('{_DOUBTED}', 'send', 'force') ORDER BY id DESC LIMIT 1""",
            [entry.id],
        ):
            return int(line) if action == _DOUBTED else None
        return None

    def holds(self, entry: Entry) -> bool:
        return self._line(entry) is not None

    def was_key_cleared(self, entry: Entry, namespace: str) -> bool:
        """Whether an earlier create of its key, in doubt like this one, has been sent without force since.

        That proves that the key was unused after the restore, which DuckBrain can no longer show.
        """
        return bool(
            self._value(
                f"""SELECT 1 FROM entries AS e INDEXED BY entries_by_key
                WHERE key = :key AND position < :position AND namespace = :namespace AND operation = 'create'
                AND EXISTS (SELECT 1 FROM history WHERE entry_id = e.id AND action = 'send' AND id > :line)
                AND (SELECT action FROM history WHERE entry_id = e.id AND action IN ('{_DOUBTED}', 'force')
                    ORDER BY id DESC LIMIT 1) = '{_DOUBTED}'
                ORDER BY position DESC LIMIT 1""",
                {
                    "key": entry.key,
                    "position": entry.position,
                    "namespace": namespace,
                    "line": self._line(entry),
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
