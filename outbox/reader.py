"""Tells an outbox from any other file, and opens one for looking, whether or not a server is running.

Looking never creates or changes an outbox, and leaves nothing beside another program's database. An older
format is read through a private copy. `create` and `upgrade` are for a connection that may write.
"""

import os
import sqlite3
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

from outbox.files import (
    CORRUPT,
    Damaged,
    OutboxError,
    beside,
    explained,
    has_room,
    sqlite_explained,
    unusable,
)
from outbox.queries import Queries

APPLICATION_ID = int.from_bytes(b"DBPX")
FORMAT = 6
_OLDEST_SQLITE = (3, 37)  # STRICT tables
# An outbox of this size is read through in a few hundredths of a second.
_SMALL = 16 * 2**20


def is_blank(db: sqlite3.Connection, path: Path) -> bool:
    """Whether the file has nothing in it yet. Raises `OutboxError` unless it is that or a usable outbox."""
    if sqlite3.sqlite_version_info < _OLDEST_SQLITE:
        raise unusable(path, f"this Python has SQLite {sqlite3.sqlite_version}; 3.37 or later is needed")
    application_id, version, tables = db.execute(
        "SELECT *, (SELECT count(*) FROM sqlite_schema) FROM pragma_application_id, pragma_user_version"
    ).fetchone()
    if not (application_id or version or tables):
        return True
    if application_id != APPLICATION_ID:
        raise unusable(path, "this SQLite database is not an outbox; give --outbox another path")
    if version > FORMAT:
        raise unusable(
            path,
            f"a newer release wrote it (format {version}; this one reads up to {FORMAT}); "
            "upgrade duckbrain-proxy",
        )
    return False


def _schema() -> str:
    return Path(__file__).with_name("schema.sql").read_text(encoding="utf-8")


def create(db: sqlite3.Connection) -> None:
    """Make the tables in one transaction, so that a crash leaves a blank file or a whole outbox."""
    db.executescript(
        f"""BEGIN IMMEDIATE;
        {_schema()}
        INSERT INTO settings VALUES ('salt', x'{os.urandom(16).hex()}');
        PRAGMA application_id = {APPLICATION_ID};
        PRAGMA user_version = {FORMAT};
        COMMIT;"""
    )


def format_of(db: sqlite3.Connection) -> int:
    return int(db.execute("PRAGMA user_version").fetchone()[0])


def upgrade(db: sqlite3.Connection) -> None:
    from outbox.migrations import migrate  # seldom needed, and the quick commands import this module

    migrate(db, source=format_of(db), target=FORMAT, schema=_schema())


class NoOutbox(OutboxError):
    """Nothing has been written at this path yet."""


@contextmanager
def read_only(path: Path, *, as_written: bool = False) -> Iterator[Queries]:
    """An outbox of an older format is read through a migrated copy, unless it is wanted `as_written`."""
    with explained(path):
        db = _open(path)
        if not as_written and format_of(db) < FORMAT:
            db = _migrated_copy(db)
    # The block prints as it reads, and a closed pipe or a full disk there is no fault of the outbox.
    with sqlite_explained(path), closing(db):
        yield Queries(db)


def _migrated_copy(db: sqlite3.Connection) -> sqlite3.Connection:
    copy = sqlite3.connect("", isolation_level=None)  # SQLite's private file, which has no name on the disk
    with closing(db), ExitStack() as unless_whole:
        unless_whole.callback(copy.close)
        db.backup(copy)
        upgrade(copy)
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
        if is_blank(db, path):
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


def find_damage(
    path: Path, *, whatever_its_size: bool = False, give_up: Callable[[], bool] = bool
) -> Damaged | None:
    """Read the file through, on a connection of its own, since another's cache could hide what is on disk."""
    try:
        if whatever_its_size or path.stat().st_size <= _SMALL:
            with read_only(path, as_written=True) as queries:
                return None if queries.has_whole_pages(give_up=give_up) else Damaged(path, CORRUPT)
    # A lock or a full disk is no damage, and whoever meets it says so.
    except (OutboxError, OSError) as error:
        if (
            isinstance(error, Damaged)
            or getattr(error.__cause__, "sqlite_errorcode", 0) == sqlite3.SQLITE_NOTADB
        ):
            return Damaged(path, CORRUPT)
    return None
