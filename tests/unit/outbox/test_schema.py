"""The invariants hold against SQL that goes around the code, and only an outbox is taken for one."""

import sqlite3
from contextlib import closing

import pytest

from outbox.entry import State
from outbox.files import OutboxError
from outbox.reader import NoOutbox, read_only
from outbox.store import open_outbox
from tests.entries import REQUEST, add, draft


@pytest.mark.parametrize(
    ("state", "change", "broken"),
    [
        (State.PENDING, "state = 'sent'", "known_state"),
        (State.PENDING, "attempts = -1", "attempts >= 0"),
        (State.PENDING, "attempts = 'many'", "INTEGER column"),
        (State.PENDING, "if_absent = 2", "if_absent IN"),
        (State.UNKNOWN, "state = 'confirmed'", "read_back_has_an_id"),
        (State.POSTED, "memory_id = NULL", "read_back_has_an_id"),
        (State.POSTED, "namespace = ''", "read_back_has_an_id"),
        (State.POSTED, "state = 'pending'", "unposted_has_no_id"),
        (State.UNKNOWN, "first_sent_at = NULL", "sent_has_a_time"),
        (State.PARKED, "parked_from = NULL", "parked_can_resume"),
        (State.PARKED, "state = 'pending'", "parked_can_resume"),
        (State.PARKED, "parked_from = 'confirmed'", "parked_when_open"),
        (State.PARKED, "cause = NULL", "given_up_has_a_cause"),
        (State.REJECTED, "cause = NULL", "given_up_has_a_cause"),
        (State.DISCARDED, "cause = NULL", "given_up_has_a_cause"),
        (State.CONFIRMED, "sealed = x'00'", "finished_has_no_credential"),
        (State.REJECTED, "sealed = x'00'", "finished_has_no_credential"),
        (State.DISCARDED, "sealed = x'00'", "finished_has_no_credential"),
    ],
)
def test_the_schema_refuses_an_impossible_entry(database, edits, state, change, broken):
    add(edits, state)
    with pytest.raises(sqlite3.IntegrityError, match=broken):
        database.connection.execute(f"UPDATE entries SET {change}")


def test_the_schema_refuses_a_send_out_of_turn(database, edits):
    add(edits), add(edits)
    with pytest.raises(sqlite3.IntegrityError, match="earlier entry"):
        database.connection.execute("UPDATE entries SET state = 'unknown', first_sent_at = 1 WHERE id = 2")
    with pytest.raises(sqlite3.IntegrityError, match="earlier entry"):
        edits.record(draft(state=State.UNKNOWN, first_sent_at=1.0), REQUEST)


def test_only_a_finished_entry_can_be_deleted(database, edits):
    for state in (State.PENDING, State.UNKNOWN, State.POSTED, State.PARKED):
        with pytest.raises(sqlite3.IntegrityError, match="only a finished"):
            database.connection.execute("DELETE FROM entries WHERE id = ?", [add(edits, state, state).id])


def test_a_deleted_entry_takes_its_rows_along_but_its_id_is_never_used_again(database, edits):
    edits.add_retry_token(add(edits, State.CONFIRMED), at=1)
    database.connection.execute("DELETE FROM entries")

    for table in ("requests", "history", "credits"):
        assert database.connection.execute(f"SELECT * FROM {table}").fetchall() == []
    assert add(edits).id == 2


def test_a_recorded_request_comes_back_exactly_and_cannot_change(database, edits):
    request = REQUEST._replace(headers=(("User-Agent", "caf\udce9"),), body=bytes(range(256)))
    add(edits, request=request)
    with pytest.raises(sqlite3.IntegrityError, match="cannot change"):
        database.connection.execute("UPDATE requests SET body = x''")
    assert edits.request(1) == request


def test_commits_go_to_a_wal_and_are_fully_synced(database):
    assert database.connection.execute("PRAGMA journal_mode").fetchone() == ("wal",)
    assert database.connection.execute("PRAGMA synchronous").fetchone() == (2,)


@pytest.mark.parametrize("journal", ["delete", "wal"])
async def test_another_programs_database_is_left_as_it_was(tmp_path, journal):
    path = tmp_path / "theirs.db"
    with closing(sqlite3.connect(path)) as db:
        db.executescript(f"PRAGMA journal_mode = {journal}; CREATE TABLE theirs (x)")
    before = path.read_bytes()

    with pytest.raises(OutboxError, match="not an outbox"):
        async with open_outbox(path, lead=True):
            pass

    assert {file: file.read_bytes() for file in tmp_path.iterdir()} == {path: before}


async def test_an_empty_file_is_no_outbox_yet_but_can_become_one(tmp_path):
    path = tmp_path / "what? #1 100%.db"
    path.touch()
    with pytest.raises(NoOutbox), read_only(path):
        pass

    async with open_outbox(path) as outbox:
        entry = await outbox.write(add)

    with read_only(path) as queries:
        assert queries.entry(1) == entry
