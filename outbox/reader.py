"""Opens an outbox for looking, whether or not a server is running. It never creates or changes one."""

import os
import sqlite3
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path

from outbox.errors import CORRUPT, Damaged, OutboxError, explained, has_room, sqlite_explained, unusable
from outbox.locks import beside, has_server
from outbox.queries import Queries

# Tells an outbox from any other file, gives a new one its tables, and brings an old one up to date.

APPLICATION_ID = int.from_bytes(b"DBPX")
FORMAT = 5
_OLDEST_SQLITE = (3, 37)  # STRICT tables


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


# Opens an outbox for looking, whether or not a server is running. It never creates or changes one.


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


# Whether an outbox's files are whole, and still the ones that a restart would find. Blocking code.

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
        files = [path, *(beside(path, each) for each in suffixes)]
        self._files = {file: file.stat() for file in files}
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
