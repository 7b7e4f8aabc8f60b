"""The one writable connection, and the transaction that a batch of changes shares. Blocking code."""

import os
import sqlite3
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing, suppress
from pathlib import Path

from outbox import schema
from outbox.edits import Edits
from outbox.errors import OutboxError, explained, unusable
from outbox.locks import WriteLock, driver_lock
from outbox.reader import NoOutbox, read_only
from outbox.sealing import Sealer, file_secret

Change = Callable[[Edits], object]


def _prepare(path: Path) -> None:
    """Make sure that `path` is an outbox or may become one, before any file is put beside it."""
    with explained(path):
        with suppress(NoOutbox), read_only(path):
            return
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        # Only if it is missing: closing any descriptor of an open database drops the process's locks on it.
        if not path.exists():
            path.touch(mode=0o600)  # SQLite gives its own files the same mode


class Database:
    def __init__(self, path: Path, *, secret: bytes | None, drive: bool, lock_wait: float) -> None:
        _prepare(path)
        self._path = path
        with explained(path), ExitStack() as opened:
            if drive:
                opened.enter_context(driver_lock(path))
            self._lock = opened.enter_context(closing(WriteLock(path, wait=lock_wait)))
            # Opened on one thread and then used on aiosqlite's alone.
            self.connection = sqlite3.connect(
                path, timeout=lock_wait, isolation_level=None, check_same_thread=False
            )
            opened.callback(self._disconnect)
            self.edits = Edits(self.connection)
            with self._lock.held():
                self._configure()
                secret = secret or file_secret(path)
            self.sealer = Sealer(secret, salt=self.edits.setting("salt"))
            self._file = path.stat()
            self.close = opened.pop_all().close

    def _configure(self) -> None:
        db = self.connection
        if db.execute("PRAGMA journal_mode = WAL").fetchone() != ("wal",):
            raise unusable(self._path, "its file system cannot hold a SQLite WAL; use a local disk")
        db.execute("PRAGMA synchronous = FULL")
        db.execute("PRAGMA fullfsync = ON")  # on macOS a plain fsync stops at the drive's cache
        db.execute("PRAGMA foreign_keys = ON")
        db.execute("PRAGMA secure_delete = FAST")  # an erased credential is overwritten, not just unlinked
        db.execute("PRAGMA temp_store = MEMORY")
        db.execute("PRAGMA journal_size_limit = 16777216")
        if schema.is_blank(db, self._path):
            schema.create(db)

    def commit(self, changes: Sequence[Change]) -> list[object]:
        """Apply all the changes with one sync. Gives each one's result, or the exception that it raised."""
        with explained(self._path), self._lock.held():
            self._check_in_place()
            self.connection.execute("BEGIN IMMEDIATE")
            try:
                results = [self._apply(change) for change in changes]
                self.connection.execute("COMMIT")
            finally:
                if self.connection.in_transaction:
                    self.connection.execute("ROLLBACK")
        return results

    def _apply(self, change: Change) -> object:
        """A change that fails is undone alone. A disk that fails takes the whole batch with it."""
        self.connection.execute("SAVEPOINT change")
        try:
            result = change(self.edits)
        except Exception as error:
            if type(error) in (sqlite3.OperationalError, sqlite3.DatabaseError):
                raise
            self.connection.execute("ROLLBACK TO change")
            result = error
        self.connection.execute("RELEASE change")
        return result

    def _check_in_place(self) -> None:
        """SQLite would go on committing to a deleted file, and a restart would find nothing of it."""
        with suppress(FileNotFoundError):
            if os.path.samestat(self._file, self._path.stat()):
                return
        raise unusable(self._path, "the file was removed or replaced while in use; restart the proxy")

    def _disconnect(self) -> None:
        with ExitStack() as stack:
            # A writer that keeps the lock has the file open, and then closing makes no checkpoint.
            with suppress(OutboxError):
                stack.enter_context(self._lock.held())
            self.connection.close()
