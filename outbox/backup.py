"""Copies an outbox that may be in use, and tells one that was put back from a copy.

After a copy is made, the original goes on to deliver its entries, and callers may delete or replace their
records. So in a copy, no state proves that an entry has not landed. Every entry that can still be sent is
*in doubt*, from the first time that the copy is opened for writing until the entry is sent or forced.

The witness is the lock file beside the outbox. The outbox names that file, and the file holds the number
of the last synced commit. A restart, a crash and a power cut leave both true. So does a snapshot of the
whole disk, which therefore cannot be told.
"""

import os
import sqlite3
import tempfile
import time
from contextlib import closing
from pathlib import Path

from outbox.entry import State
from outbox.files import OutboxError, WriteLock, sync_folder
from outbox.migrations import erase_queries
from outbox.queries import DOUBTED, Queries
from outbox.reader import format_of, read_only


def back_up(path: Path, target: Path) -> dict[State, int]:
    """Copy the outbox to the new file `target`, whole or not at all. Gives the copy's counts."""
    with read_only(path, as_written=True) as queries:  # so that it is a way back from an upgrade
        if os.path.lexists(target):
            raise OutboxError(f"{target} exists already; a backup never overwrites a file")
        try:
            with tempfile.TemporaryDirectory(dir=target.parent, prefix=".backup.") as folder:
                draft, began = Path(folder, "copy"), time.time()
                draft.touch(mode=0o600)
                queries.copy_to(draft)
                counts = _finish(draft, began=began)
                with draft.open("rb") as file:
                    os.fsync(file.fileno())
                draft.rename(target)
            sync_folder(target.parent)
        except (OSError, sqlite3.OperationalError) as error:  # damage to the outbox is neither
            why = error.strerror if isinstance(error, OSError) else error
            raise OutboxError(f"cannot write the backup {target}: {why}") from error
    return counts


def _finish(copy: Path, *, began: float) -> dict[State, int]:
    with closing(sqlite3.connect(copy, isolation_level=None)) as db:
        # The outbox goes on to deliver these, so their records are looked for from this time on.
        db.execute(
            """UPDATE entries SET first_sent_at = ?
            WHERE state IN ('pending', 'parked') AND first_sent_at IS NULL""",
            (began,),
        )
        if format_of(db) < 5:
            erase_queries(db)
            db.execute("VACUUM")  # the unused space may have those of pruned entries, too
        queries = Queries(db)
        if faults := queries.integrity_faults():
            raise OutboxError(f"the copy fails SQLite's integrity check, so it is not kept: {faults[0]}")
        return queries.counts()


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
                SELECT id, ?, '{DOUBTED}', state FROM entries
                WHERE state NOT IN ('confirmed', 'discarded')""",
                (time.time(),),
            )
            # So that they are looked for before they are sent.
            db.execute(
                """UPDATE entries SET first_sent_at = updated_at, version = version + 1
                WHERE state IN ('pending', 'parked') AND first_sent_at IS NULL"""
            )
        commits = max(kept.get("commits", 0), witnessed)
        db.execute("REPLACE INTO settings VALUES ('home', ?), ('commits', ?)", (home, commits))
