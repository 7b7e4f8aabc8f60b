"""Filters, names and the read-only connection."""

import sqlite3

import pytest

from outbox import reader
from outbox.entry import State
from outbox.files import OutboxError, beside
from outbox.reader import read_only
from outbox.rows import Filter
from outbox.store import open_outbox
from tests.entries import add

KEYS = [
    "/a",
    "/A",
    "/a%",
    "/a%b",
    "/a_b",
    "/aXb",
    "/a\0",
    "/a\0b",
    "/a'",
    "/é",
    "/é/1",
    "/ê",
    "/\U0010ffff/1",
]


def test_a_key_prefix_is_taken_literally(edits):
    for key in KEYS:
        add(edits, key=key)
    for prefix in {key[:length] for key in [*KEYS, "/none", "%"] for length in range(len(key) + 1)}:
        found = [entry.key for entry in edits.matching(Filter(key_prefix=prefix))]
        assert found == [key for key in KEYS if key.startswith(prefix)], prefix


@pytest.mark.parametrize(
    ("wanted", "ids"),
    [
        (Filter(states=[State.PARKED, State.CONFIRMED]), [1, 2]),
        (Filter(namespace="h3"), [1, 3]),
        (Filter(created_before=20), [1]),
        (Filter(created_after=20), [2, 3]),
        (Filter([State.PENDING, State.PARKED], "h3", "/tick", created_after=15), [3]),
    ],
)
def test_filters_narrow_the_listing(edits, wanted, ids):
    add(edits, State.CONFIRMED, at=10.0)
    add(edits, State.PARKED, at=20.0, namespace="h33")
    add(edits, State.PENDING, at=30.0)
    assert [entry.id for entry in edits.matching(wanted)] == ids


def test_a_slow_reader_holds_no_snapshot_and_misses_nothing(database, edits, path):
    database.commit([add] * 1100)
    with read_only(path) as queries:
        listing = queries.matching(Filter())
        next(listing)
        add(edits)

        busy, _, _ = database.connection.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()

        assert not busy
        assert [entry.id for entry in listing] == list(range(2, 1102))


def test_a_snapshot_shows_one_moment(edits, path):
    with read_only(path) as queries:
        with queries.snapshot():
            before = queries.counts()
            add(edits)
            assert queries.counts() == before
        assert queries.counts()[State.PENDING] == 1


def test_a_reader_cannot_write(edits, path):
    with pytest.raises(OutboxError, match="read-only"), read_only(path) as queries:
        queries._db.execute("DELETE FROM settings")


@pytest.mark.parametrize("error", [BrokenPipeError, sqlite3.ProgrammingError])
def test_a_fault_of_the_reading_program_is_not_blamed_on_the_outbox(edits, path, error):
    with pytest.raises(error), read_only(path):
        raise error


@pytest.mark.parametrize("leftovers", [[], ["-wal"]])
async def test_on_a_full_disk_a_stopped_outbox_is_read_without_making_a_file(path, monkeypatch, leftovers):
    async with open_outbox(path) as outbox:
        entry = await outbox.write(add)
    for ending in leftovers:  # of a start that failed
        beside(path, ending).touch()
    files = set(path.parent.iterdir())
    monkeypatch.setattr(reader, "has_room", lambda _: False)

    with read_only(path) as queries:
        assert queries.entry(1) == entry
        assert set(path.parent.iterdir()) == files


def test_on_a_full_disk_what_is_still_in_the_wal_is_read(edits, path, monkeypatch):
    entry = add(edits)
    monkeypatch.setattr(reader, "has_room", lambda _: False)
    with read_only(path) as queries:
        assert queries.entry(1) == entry
