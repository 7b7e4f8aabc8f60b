"""From format 1 to today's: equal to a fresh outbox, whole after a crash, and with a code for each cause."""

import re
import shutil
import sqlite3
from contextlib import closing, suppress

import pytest

from outbox import reader
from outbox.backup import back_up
from outbox.entry import Code
from outbox.files import OutboxError, beside, leader_lock
from outbox.reader import read_only
from outbox.store import Database
from tests.behaviour.test_formats import about
from tests.entries import add
from tests.unit.outbox.make_fixture import FOLDER, contents


@pytest.fixture
def old(tmp_path):
    return shutil.copyfile(FOLDER / "1.sqlite", tmp_path / "old.db")


def format_of(path):
    with closing(sqlite3.connect(path)) as db:
        return reader.format_of(db)


def definitions(path):
    with closing(Database(path)) as database:
        rows = database.connection.execute("SELECT name, sql FROM sqlite_schema WHERE sql IS NOT NULL")
        return {name: re.sub(r"--.*|\s", "", sql) for name, sql in rows}


@pytest.mark.parametrize("number", range(1, reader.FORMAT))
def test_a_migrated_outbox_has_the_schema_of_a_fresh_one(number, tmp_path):
    old = shutil.copyfile(FOLDER / f"{number}.sqlite", tmp_path / "old.db")
    assert definitions(old) == definitions(tmp_path / "fresh.db")


def test_the_id_of_a_pruned_entry_is_not_used_again_after_a_migration(old):
    with closing(sqlite3.connect(old)) as db, db:
        db.execute("UPDATE sqlite_sequence SET seq = 70 WHERE name = 'entries'")

    with closing(Database(old)) as database:
        assert database.commit_one(add).id == 71
        assert database.connection.execute("PRAGMA foreign_keys").fetchall() == [(1,)]
        assert database.connection.execute("PRAGMA foreign_key_check").fetchall() == []


@pytest.mark.slow
def test_a_crash_at_any_point_leaves_a_whole_outbox(old, tmp_path):
    """The files are copied at each statement, and then the WAL is cut at each frame of the commit."""
    crashes = []
    with closing(sqlite3.connect(old, isolation_level=None)) as db:
        db.executescript("PRAGMA cache_size = 1; PRAGMA wal_autocheckpoint = 0")  # it spills as it goes
        reader.format_of(db)
        db.set_trace_callback(lambda _: crashes.append((old.read_bytes(), beside(old, "-wal").read_bytes())))
        reader.upgrade(db)
        main, wal = old.read_bytes(), beside(old, "-wal").read_bytes()
    crashes += [(main, wal[:end]) for end in (*range(0, len(wal), 4000), len(wal))]

    formats = set()
    for number, (main, wal) in enumerate(dict.fromkeys(crashes)):
        (path := tmp_path / f"{number}.db").write_bytes(main)
        beside(path, "-wal").write_bytes(wal)
        formats.add(format_of(path))
        with closing(Database(path)) as database:
            assert contents(database.edits) == about(1)["entries"]
            assert database.edits.integrity_faults() == []
    assert formats == {1, reader.FORMAT}


def test_looking_at_an_older_outbox_or_copying_it_leaves_it_in_its_format(old, tmp_path):
    with read_only(old) as queries:
        assert contents(queries) == about(1)["entries"]
    back_up(old, tmp_path / "copy.db")

    assert (format_of(old), format_of(tmp_path / "copy.db")) == (1, 1)


def test_an_outbox_that_an_older_release_serves_is_not_migrated_under_it(old):
    with leader_lock(old), pytest.raises(OutboxError, match="older release"):
        Database(old)

    assert format_of(old) == 1


def test_a_migration_that_fails_changes_nothing(old):
    with closing(sqlite3.connect(old)) as db:
        db.execute("CREATE TABLE earlier_history (in_the_way)")
    with suppress(OutboxError):
        Database(old)

    with closing(sqlite3.connect(old)) as db:
        assert "cause_code" not in [row[1] for row in db.execute("PRAGMA table_info(entries)")]
    assert format_of(old) == 1


WORDED = {
    "delivery is paused; `duckbrain-proxy outbox resume` ends that": Code.PAUSED,
    "waiting for DuckBrain's rate limit": Code.THROTTLED,
    "waiting behind other writes; DuckBrain is slow to answer": Code.WAITING,
    "DuckBrain at https://b cannot be reached: its certificate is not trusted (expired)": Code.UNTRUSTED,
    "DuckBrain at unix:/a b.sock cannot be reached: connection refused": Code.UNREACHABLE,
    "DuckBrain at http://b dropped the connection": Code.DROPPED,
    "DuckBrain at http://b gave no reply within 120 s": Code.NO_REPLY,
    "DuckBrain is not taking writes: 503 SERIALIZER_LOCKED": Code.BUSY,
    "namespace 'h3' is unreadable in DuckBrain: its query fails": Code.UNREADABLE,
    "DuckBrain answered a read with 500 rate limit": Code.READ_FAILED,
    "DuckBrain's listing is incomplete: it has more records than it will serve": Code.READ_FAILED,
    "DuckBrain's reply leaves open whether it stored the write: 500": Code.UNCLEAR_REPLY,
    "its record was not found; looking again before a resend": Code.SETTLING,
    "the record of attempt 2 is not in DuckBrain; it will be sent again": Code.ABSENT,
    "the record of attempt 2 is not in DuckBrain, and that was the last (--retries)": Code.ATTEMPTS_SPENT,
    "the record of attempt 1 is not in DuckBrain, but a later write to its key has gone out": Code.OVERTAKEN,
    "DuckBrain refused it: 401 Unauthorized": Code.CREDENTIAL_REFUSED,
    "DuckBrain refused it: 400 VALIDATION_ERROR: Invalid domain '403'": Code.REFUSED,
    "the proxy refused it: 422 WRONG_KEY: use /tick/1": Code.WRONG_KEY,
    "the proxy refused it: 422 IDEMPOTENCY_KEY_REUSED: it was": Code.IDEMPOTENCY_KEY_REUSED,
    "the proxy refused it: 400 VALIDATION_ERROR: 422 WRONG_KEY:": Code.GUARD,
    "the key already has a record (an-id)": Code.KEY_TAKEN,
    "entry 7 is a later write to its key": Code.OBSOLETE,
    "it cannot be read back with its credential: DuckBrain answered a read with 403": Code.READ_DENIED,
    "its credential was sealed with another secret; restore it": Code.SECRET_LOST,
    "it names no namespace, and no earlier write shows where DuckBrain puts such writes": Code.NOWHERE,
    "the proxy failed on this entry (KeyError); see its log": Code.DEFECT,
    "DuckBrain serves other content than was sent": Code.ALTERED,
    "with another credential": Code.OTHER,
}


def test_old_causes_get_their_codes_and_keep_their_text(old):
    with closing(sqlite3.connect(old)) as db, db:
        lines = "INSERT INTO history (entry_id, at, action, state, cause) VALUES (1, 0, 'wait', 'pending', ?)"
        db.executemany(lines, [(text,) for text in WORDED])
        db.execute("UPDATE entries SET cause = 'DuckBrain refused it: 401' WHERE id IN (8, 9)")

    with closing(Database(old)) as database:
        edits = database.edits
        assert {event.cause: event.cause_code for event in edits.history(1) if event.cause} == WORDED
        codes = [edits.entry(each).cause_code for each in (1, 8, 9)]
        assert codes == [None, Code.CREDENTIAL_REFUSED, Code.DISCARDED]
