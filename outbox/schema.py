"""Tells an outbox from any other file, gives a new one its tables, and brings an old one up to date."""

import os
import sqlite3
from pathlib import Path

from outbox.errors import unusable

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


def create(db: sqlite3.Connection) -> None:
    """Make the tables in one transaction, so that a crash leaves a blank file or a whole outbox."""
    tables = Path(__file__).with_name("schema.sql").read_text(encoding="utf-8")
    db.executescript(
        f"""BEGIN IMMEDIATE;
        {tables}
        INSERT INTO settings VALUES ('salt', x'{os.urandom(16).hex()}');
        PRAGMA application_id = {APPLICATION_ID};
        PRAGMA user_version = {FORMAT};
        COMMIT;"""
    )


def format_of(db: sqlite3.Connection) -> int:
    return int(db.execute("PRAGMA user_version").fetchone()[0])


def upgrade(db: sqlite3.Connection) -> None:
    from outbox.migrations import migrate  # seldom needed, and the quick commands import this module

    migrate(db, source=format_of(db), target=FORMAT)
