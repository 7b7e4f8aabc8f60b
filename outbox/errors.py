"""What can go wrong with an outbox, in words that an operator can act on."""

import errno
import os
import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


class OutboxError(Exception):
    """The outbox cannot be read or written. The message names the cause."""


class Damaged(OutboxError):
    """It stays so until an operator acts. `why` is the cause and, after a semicolon, what to do."""

    def __init__(self, path: Path, why: str) -> None:
        super().__init__(*unusable(path, why).args)
        self.why = why


class Stale(Exception):
    """The entry, or its place in the queue, has changed since it was read."""


CORRUPT = (
    "the file is damaged; let the proxy deliver what it can, stop it, move the outbox's files aside, "
    "and restore a backup or start afresh"
)
_FULL = "the disk is full; free some space"
_READ_ONLY = "it is read-only; check the mount and the permissions of the file and its folder"
_BY_SQLITE_CODE = {
    sqlite3.SQLITE_FULL: _FULL,
    sqlite3.SQLITE_READONLY: _READ_ONLY,
    sqlite3.SQLITE_CANTOPEN: "it cannot be opened; check the permissions of the file and its folder",
    sqlite3.SQLITE_IOERR: "the disk reported an I/O error; it may be full, read-only or failing",
    sqlite3.SQLITE_NOTADB: "this file is not an outbox; give --outbox another path",
    sqlite3.SQLITE_BUSY: "another program has it locked",
}
_BY_ERRNO = {errno.ENOSPC: _FULL, errno.EDQUOT: _FULL, errno.EROFS: _READ_ONLY}


def unusable(path: Path, why: str) -> OutboxError:
    return OutboxError(f"cannot use the outbox {path}: {why}")


def has_room(path: Path) -> bool:
    """Whether the outbox's disk has space for a few more pages, as far as it will say."""
    try:
        disk = os.statvfs(Path(os.path.realpath(path)).parent)
    except OSError:
        return True
    return not disk.f_blocks or disk.f_bavail * disk.f_frsize >= 128 * 1024


@contextmanager
def sqlite_explained(path: Path) -> Iterator[None]:
    """Turn what SQLite says of the disk or the file into `OutboxError`. Faults of the program pass."""
    try:
        yield
    except (sqlite3.IntegrityError, sqlite3.ProgrammingError):
        raise
    except sqlite3.DatabaseError as error:
        code = getattr(error, "sqlite_errorcode", 0) & 0xFF
        if code == sqlite3.SQLITE_CORRUPT:
            raise Damaged(path, CORRUPT) from error
        if code == sqlite3.SQLITE_IOERR and not has_room(path):  # all it says when its index cannot grow
            code = sqlite3.SQLITE_FULL
        raise unusable(path, _BY_SQLITE_CODE.get(code, str(error))) from error


@contextmanager
def explained(path: Path) -> Iterator[None]:
    """The same, and the system's errors too: for a block that touches no files but the outbox's."""
    try:
        with sqlite_explained(path):
            yield
    except OSError as error:
        plain = f"{error.strerror} ({error.filename or path})"
        raise unusable(path, _BY_ERRNO.get(error.errno or 0, plain)) from error
