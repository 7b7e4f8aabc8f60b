"""What became of each minute's writes."""

from contextlib import closing

import pytest

from outbox.entry import Move, State
from outbox.store import Database
from outbox.summary import Period
from tests.entries import add, make_move


@pytest.fixture
def edits(tmp_path):
    with closing(Database(tmp_path / "outbox.db")) as database:
        database.connection.execute("PRAGMA synchronous = OFF")
        yield database.edits


def test_a_write_counts_in_the_minute_of_its_recording_as_what_it_has_become(edits):
    slow, quick = (add(edits, State.POSTED, key, at=600) for key in ("/slow", "/quick"))
    refused = add(edits, State.REJECTED, "/refused", at=659)
    for state in (State.PARKED, State.PENDING, State.DISCARDED, State.REJECTED):
        add(edits, state, f"/{state}", at=660)
    assert edits.activity.periods(1, 1, now=600) == [Period(600, waiting=2, rejected=1)]

    make_move(edits, slow, Move.CONFIRM, at=700)
    make_move(edits, quick, Move.CONFIRM, at=602)
    make_move(edits, refused, Move.RETRY)
    edits.activity.note_outage(730)
    edits.delete([slow.id])

    assert edits.activity.periods(4, 1, now=779) == [
        Period(540),
        Period(600, confirmed=2, waiting=1, seconds=102, slowest=100),
        Period(660, waiting=2, rejected=1, discarded=1),
        Period(720, minutes_down=1),
    ]
    assert edits.activity.periods(1, 30, now=779) == [Period(0, 2, 3, 1, 1, 102, 100, 1)]


def test_little_more_than_a_day_is_kept(edits):
    for hour in range(50):
        add(edits, key=f"/{hour}", at=hour * 3600)

    assert sum(each.waiting for each in edits.activity.periods(50, 60, now=49 * 3600)) == 26
