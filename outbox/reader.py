"""Opens an outbox for looking, whether or not a server is running. It never creates or changes one."""

import os
import sqlite3
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

from outbox import schema
from outbox.errors import OutboxError, explained, has_room, sqlite_explained, unusable
from outbox.locks import beside
from outbox.queries import Queries


class NoOutbox(OutboxError):
    """Nothing has been written at this path yet."""


@contextmanager
def read_only(path: Path, *, as_written: bool = False) -> Iterator[Queries]:
    """An outbox of an older format is read through a migrated copy, unless it is wanted `as_written`."""
    with explained(path):
        db = _open(path)
        if not as_written and schema.format_of(db) < schema.FORMAT:
            db = _migrated_copy(db)
    # The block prints as it reads, and a closed pipe or a full disk there is no fault of the outbox.
    with sqlite_explained(path), closing(db):
        yield Queries(db)


def _migrated_copy(db: sqlite3.Connection) -> sqlite3.Connection:
    copy = sqlite3.connect("", isolation_level=None)  # SQLite's private file, which has no name on the disk
    with closing(db), ExitStack() as unless_whole:
        unless_whole.callback(copy.close)
        db.backup(copy)
        schema.upgrade(copy)
        copy.execute("PRAGMA query_only = ON")
        unless_whole.pop_all()
    return copy


def _open(path: Path) -> sqlite3.Connection:
    if not path.exists():
        raise _missing(path)
    if not path.is_file():
        raise unusable(path, "it is not a file; --outbox takes a file's path, such as state/outbox.db")
    # Even a reader makes SQLite create two files beside a WAL database. While the WAL holds nothing, the
    # main file can be read as it stands. That leaves nothing beside another program's database, and is
    # the only way on a read-only or full disk, where no server can be writing.
    wal = beside(path, "-wal")
    if not _size(wal):
        db = _connect(path, as_it_stands=True)
        if not (os.access(wal.parent, os.W_OK) and has_room(path)):
            return db
        db.close()
    return _connect(path, as_it_stands=False)


def _connect(path: Path, *, as_it_stands: bool) -> sqlite3.Connection:
    db = sqlite3.connect(f"{path.absolute().as_uri()}?mode=ro&immutable={as_it_stands:d}", uri=True)
    try:
        if schema.is_blank(db, path):
            raise _missing(path)
    except BaseException:
        db.close()
        raise
    return db


def _size(path: Path) -> int:
    try:
        return path.stat().st_size
    except FileNotFoundError:
        return 0


def _missing(path: Path) -> NoOutbox:
    return NoOutbox(f"there is no outbox at {path}; `serve` makes one, and --outbox names another")
