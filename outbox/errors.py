"""What can go wrong with an outbox, in words that an operator can act on."""

import errno
import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


class OutboxError(Exception):
    """The outbox cannot be read or written. The message names the cause."""


class Stale(Exception):
    """The entry, or its place in the queue, has changed since it was read."""


_FULL = "the disk is full; free some space"
_READ_ONLY = "it is read-only; check the mount and the permissions of the file and its folder"
_BY_SQLITE_CODE = {
    sqlite3.SQLITE_FULL: _FULL,
    sqlite3.SQLITE_READONLY: _READ_ONLY,
    sqlite3.SQLITE_CANTOPEN: "it cannot be opened; check the permissions of the file and its folder",
    sqlite3.SQLITE_IOERR: "the disk reported an I/O error; it may be full, read-only or failing",
    sqlite3.SQLITE_NOTADB: "this file is not an outbox; give --outbox another path",
    sqlite3.SQLITE_CORRUPT: "the file is damaged; move it aside or restore it from a backup",
    sqlite3.SQLITE_BUSY: "another program has it locked",
}
_BY_ERRNO = {errno.ENOSPC: _FULL, errno.EDQUOT: _FULL, errno.EROFS: _READ_ONLY}


def unusable(path: Path, why: str) -> OutboxError:
    return OutboxError(f"cannot use the outbox {path}: {why}")


@contextmanager
def explained(path: Path) -> Iterator[None]:
    """Turn faults of the disk or the file into `OutboxError`. Faults of the program pass unchanged."""
    try:
        yield
    except (sqlite3.IntegrityError, sqlite3.ProgrammingError):
        raise
    except sqlite3.DatabaseError as error:
        primary_code = getattr(error, "sqlite_errorcode", 0) & 0xFF
        raise unusable(path, _BY_SQLITE_CODE.get(primary_code, str(error))) from error
    except OSError as error:
        plain = f"{error.strerror} ({error.filename or path})"
        raise unusable(path, _BY_ERRNO.get(error.errno or 0, plain)) from error
