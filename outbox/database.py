"""The one writable connection, and the transaction that a batch of changes shares. Blocking code."""

import sqlite3
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing, suppress
from functools import cached_property
from pathlib import Path
from typing import TypeVar, cast

from outbox import doubt, reader
from outbox.edits import Edits
from outbox.errors import OutboxError, explained, unusable
from outbox.locks import POLL, WriteLock, driver_lock, has_driver
from outbox.reader import NoOutbox, OpenFiles, read_only
from outbox.sealing import Sealer, file_secret

T = TypeVar("T")
Change = Callable[[Edits], object]


def _prepare(path: Path) -> None:
    """Make sure that `path` is an outbox or may become one, before any file is put beside it."""
    with explained(path):
        with suppress(NoOutbox), read_only(path, as_written=True):
            return
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        # Only if it is missing: closing any descriptor of an open database drops the process's locks on it.
        if not path.exists():
            path.touch(mode=0o600)  # SQLite gives its own files the same mode


class Database:
    def __init__(
        self, path: Path, *, secret: bytes | None = None, drive: bool = False, lock_wait: float = 5
    ) -> None:
        _prepare(path)
        self._path = path
        self._secret = secret
        self._drives = drive
        self._is_synced = True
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
            self.clock = self.edits.clock()
            self._files = opened.enter_context(closing(OpenFiles(path, self.connection, drives=drive)))
            self.close = opened.pop_all().close

    @cached_property
    def sealer(self) -> Sealer:
        """Made on demand, since most commands seal nothing and so need no secret."""
        with explained(self._path), self._lock.held():
            source = "environment" if self._secret else "file"
            served_source = self.edits.setting("secret_source")
            if not self._drives and (source, served_source) == ("file", "environment"):
                raise unusable(
                    self._path, "its proxy takes its secret from DUCKBRAIN_PROXY_SECRET; set that too"
                )
            sealer = Sealer(self._secret or file_secret(self._path), salt=self.edits.setting("salt"))
            secret_id, served_id = sealer.identify((("secret", ""),)), self.edits.setting("secret_id")
            if self._drives and (source, secret_id) != (served_source, served_id):
                self.edits.keep_setting("secret_source", source)
                self.edits.keep_setting("secret_id", secret_id)
        # What this process sealed, the driver would have to park.
        if not self._drives and served_id not in (None, secret_id) and has_driver(self._path):
            raise unusable(self._path, "its running proxy has another secret; check DUCKBRAIN_PROXY_SECRET")
        return sealer

    def _configure(self) -> None:
        db = self.connection
        is_blank = reader.is_blank(db, self._path)
        if is_blank:  # it can be chosen only before the first page is written
            db.execute("PRAGMA auto_vacuum = INCREMENTAL")
        else:
            doubt.disown_if_copy(db, self._lock)
        if db.execute("PRAGMA journal_mode = WAL").fetchone() != ("wal",):
            raise unusable(self._path, "its file system cannot hold a SQLite WAL; use a local disk")
        db.execute("PRAGMA synchronous = FULL")
        db.execute("PRAGMA fullfsync = ON")  # on macOS a plain fsync stops at the drive's cache
        db.execute("PRAGMA temp_store = MEMORY")
        db.execute("PRAGMA journal_size_limit = 16777216")
        if is_blank:
            reader.create(db)
        elif reader.format_of(db) < reader.FORMAT:
            # It would take a PUT's entry for a POST's, and write causes without their codes.
            if not self._drives and has_driver(self._path):
                raise unusable(self._path, "an older release is serving it; restart the proxy with this one")
            reader.upgrade(db)
        db.execute("PRAGMA foreign_keys = ON")
        db.execute("PRAGMA secure_delete = FAST")  # an erased credential is overwritten, not just unlinked
        doubt.settle_in(db, self._lock)

    def set_synced(self, is_synced: bool) -> None:
        """Whether the commits that follow wait for the disk. One that does takes all before it along."""
        if is_synced != self._is_synced:
            self.connection.execute(f"PRAGMA synchronous = {'FULL' if is_synced else 'NORMAL'}")
            self._is_synced = is_synced

    def commit(self, changes: Sequence[Change]) -> list[object]:
        """Apply all the changes with one sync. Gives each one's result, or the exception that it raised."""
        with explained(self._path), self._lock.held():
            self._files.check_in_place()
            failed: dict[int, Exception] = {}
            while True:
                self.edits.updates = []
                self.connection.execute("BEGIN IMMEDIATE")
                rows_changed = self.connection.total_changes
                try:
                    self.clock = self.edits.note_clock()
                    if (results := self._apply(changes, failed)) is not None:
                        # Only a synced commit is counted, since only that may be told to the lock file.
                        is_counted = self._is_synced and self.connection.total_changes != rows_changed
                        number = self.edits.count_up("commits") if is_counted else None
                        self.connection.execute("COMMIT")
                        self._files.check_committed()
                        if number:
                            self._note_synced(number)
                        return results
                finally:
                    if self.connection.in_transaction:
                        self.connection.execute("ROLLBACK")

    def _note_synced(self, number: int) -> None:
        self._lock.note_commit(number)

    def commit_one(self, change: Callable[[Edits], T]) -> T:
        [result] = self.commit([change])
        if isinstance(result, Exception):
            raise result
        return cast(T, result)

    def check_in_place(self) -> None:
        """Raises `Damaged` if a file of the outbox has been removed or replaced."""
        with explained(self._path):
            if self._files.displaced():
                with self._lock.held():
                    self._files.check_in_place()

    def give_way(self) -> None:
        """Call between the transactions of a long job. The write lock has no queue, and a server polls it."""
        time.sleep(5 * POLL)

    def shrink(self) -> bool:
        """Pruned pages leave the file only at a checkpoint, and an idle outbox would not come to one.

        Gives False if a reader held it up.
        """
        with explained(self._path), self._lock.held():
            [(busy, logged, moved)] = self.connection.execute("PRAGMA wal_checkpoint(PASSIVE)")
        return not busy and moved == logged

    def _apply(self, changes: Sequence[Change], failed: dict[int, Exception]) -> list[object] | None:
        """A change that fails is undone alone. A disk that fails takes the whole batch with it.

        A savepoint for each change would copy every page that it touches. So when one fails half done,
        which is rare, it goes into `failed` and this gives None: roll back, and apply the others again.
        """
        results: list[object] = []
        for index, change in enumerate(changes):
            rows_changed = self.connection.total_changes
            try:
                results.append(failed[index] if index in failed else change(self.edits))
            except Exception as error:
                if type(error) in (sqlite3.OperationalError, sqlite3.DatabaseError):
                    raise
                if self.connection.total_changes != rows_changed:
                    failed[index] = error
                    return None
                results.append(error)
        return results

    def _disconnect(self) -> None:
        with ExitStack() as stack:
            # A writer that keeps the lock has the file open, and then closing makes no checkpoint.
            with suppress(OutboxError):
                stack.enter_context(self._lock.held())
            self.connection.close()
