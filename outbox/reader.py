"""Opens an outbox for looking, whether or not a server is running. It never creates or changes one."""

import os
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from outbox import schema
from outbox.errors import OutboxError, explained, unusable
from outbox.locks import beside
from outbox.queries import Queries


class NoOutbox(OutboxError):
    """Nothing has been written at this path yet."""


@contextmanager
def read_only(path: Path) -> Iterator[Queries]:
    missing = NoOutbox(f"there is no outbox at {path}; `serve` makes one, and --outbox names another")
    with explained(path):
        if not path.exists():
            raise missing
        if not path.is_file():
            raise unusable(path, "it is not a file; --outbox takes a file's path, such as state/outbox.db")
        with closing(_connect(path)) as db:
            if schema.is_blank(db, path):
                raise missing
            yield Queries(db)


def has_room(path: Path) -> bool:
    """Whether the outbox's disk has space for a few more pages."""
    disk = os.statvfs(beside(path, "").parent)
    return not disk.f_blocks or disk.f_bavail * disk.f_frsize >= 128 * 1024


def _connect(path: Path) -> sqlite3.Connection:
    # Even a reader makes SQLite create two files beside a WAL database, which a read-only or full disk
    # refuses. No server can be writing there, so without a WAL the main file can be read as it stands.
    wal = beside(path, "-wal")
    frozen = not (os.access(wal.parent, os.W_OK) and has_room(path)) and not wal.exists()
    return sqlite3.connect(f"{path.absolute().as_uri()}?mode=ro&immutable={frozen:d}", uri=True)
