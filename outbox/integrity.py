"""Whether an outbox's files are whole, and still the ones that a restart would find. Blocking code."""

import os
import sqlite3
import time
from collections.abc import Callable
from contextlib import closing, suppress
from pathlib import Path

from outbox.errors import CORRUPT, Damaged, OutboxError
from outbox.locks import beside, has_server
from outbox.reader import read_only

# One of this size is read through in a few hundredths of a second.
_SMALL = 16 * 2**20
_WAL_MAGIC = b"\x37\x7f\x06"


def find_damage(
    path: Path, *, whatever_its_size: bool = False, give_up: Callable[[], bool] = bool
) -> Damaged | None:
    """Read the file through, on a connection of its own, since another's cache could hide what is on disk."""
    try:
        if whatever_its_size or path.stat().st_size <= _SMALL:
            with read_only(path, as_written=True) as queries:
                return None if queries.has_whole_pages(give_up=give_up) else Damaged(path, CORRUPT)
    except (
        OutboxError,
        OSError,
    ) as error:  # a lock or a full disk is no damage, and whoever meets it says so
        if (
            isinstance(error, Damaged)
            or getattr(error.__cause__, "sqlite_errorcode", 0) == sqlite3.SQLITE_NOTADB
        ):
            return Damaged(path, CORRUPT)
    return None


def note_damage(path: Path, damage: Damaged | None) -> None:
    """For the driver, to tell other processes. The note is a file apart, as the outbox may take no write."""
    note = beside(path, ".damaged")
    with suppress(OSError):
        if damage:
            note.touch(mode=0o600)
            note.write_text(damage.why, errors="backslashreplace")
        else:
            note.unlink()


def noted_damage(path: Path) -> Damaged | None:
    """What the running driver has found. Once it has stopped, the files may have been replaced."""
    with suppress(OSError):
        if (why := beside(path, ".damaged").read_text(errors="replace")) and has_server(path):
            return Damaged(path, why)
    return None


class OpenFiles:
    """The files behind a writable connection. SQLite would go on committing to one that was removed."""

    def __init__(self, path: Path, connection: sqlite3.Connection, *, drives: bool) -> None:
        self._path = path
        self._connection = connection
        self._drives = drives
        suffixes = ["-wal", "-shm", ".lock", *[".driver"] * drives]
        self._files = {file: file.stat() for file in [path, *(beside(path, each) for each in suffixes)]}
        # Unlike the other two of SQLite's files, this one has no locks for a close to drop.
        self._wal = os.open(beside(path, "-wal"), os.O_RDONLY)
        self._damage: Damaged | None = None

    def close(self) -> None:
        os.close(self._wal)

    def displaced(self) -> Path | None:
        for file, opened in self._files.items():
            try:
                if not os.path.samestat(opened, file.stat()):
                    return file
            except FileNotFoundError:
                return file
        return None

    def check_in_place(self) -> None:
        """Raises `Damaged`, and from then on always. Call it with the write lock."""
        if not self._damage and (file := self.displaced()):
            advice = self._rescue(file) if self._drives else "run this again"
            self._damage = Damaged(self._path, f"{file.name} was removed or replaced while in use; {advice}")
        if self._damage:
            raise Damaged(self._path, self._damage.why)

    def check_committed(self) -> None:
        """A WAL that was emptied in place takes commits, but without its header none is ever recovered."""
        if os.pread(self._wal, len(_WAL_MAGIC), 0) not in (_WAL_MAGIC, b""):
            self._damage = Damaged(self._path, CORRUPT)
            raise self._damage

    def _rescue(self, file: Path) -> str:
        """What was recorded can still be read through the open descriptors. Gives the advice."""
        try:
            if file != self._path:
                [(busy, _, _)] = self._connection.execute("PRAGMA wal_checkpoint(FULL)")
                if not busy:
                    return "all that it held is kept, so restart the proxy"
            copy = beside(self._path, f".rescued-{time.time():.0f}")
            copy.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            copy.touch(mode=0o600)
            with closing(sqlite3.connect(copy)) as target:
                self._connection.backup(target)
        except (OSError, sqlite3.Error):
            return "its latest entries may be lost; restart the proxy, and run `duckbrain-proxy reconcile`"
        return f"stop the proxy, and restore {copy} as a backup: it has all that was recorded"
