"""The table of moves, and what a move does to an entry and its history."""

from collections import Counter
from contextlib import suppress
from itertools import product
from random import Random

import pytest

from outbox.entry import FINISHED, INITIAL, MOVES, OPEN, IllegalMove, Move, Stale, State
from outbox.rows import Filter
from tests.entries import REQUEST, add, draft, make_move


def test_the_moves_of_the_table_are_made_and_any_other_changes_nothing(database, edits):
    made = set()
    for state, move in product(State, Move):
        entry = add(edits, state, f"/{state}/{move}")
        changes = database.connection.total_changes
        try:
            moved = make_move(edits, entry, move)
        except IllegalMove:
            assert database.connection.total_changes == changes
        else:
            assert edits.entry(entry.id) == moved
            made.add((state, move, moved.state))

    # These entries were all parked from `pending`.
    assert set(MOVES) - made == {(State.PARKED, Move.RETRY, state) for state in (State.UNKNOWN, State.POSTED)}
    assert made <= set(MOVES)


def test_only_a_pending_entry_can_be_sent():
    assert [source for source, move, _ in MOVES if move is Move.SEND] == [State.PENDING]


def test_nothing_leads_out_of_confirmed_or_discarded():
    assert set(State) - {source for source, _, _ in MOVES} == {State.CONFIRMED, State.DISCARDED}


@pytest.mark.parametrize("state", OPEN)
def test_a_retry_resumes_the_state_that_the_entry_was_parked_from(edits, state):
    entry = add(edits, state)
    resumed = make_move(edits, make_move(edits, entry, Move.PARK), Move.RETRY)
    assert (resumed.state, resumed.memory_id, resumed.parked_from) == (state, entry.memory_id, None)


def test_an_entry_is_recorded_only_in_an_initial_state(edits):
    for state in set(State) - set(INITIAL):
        with pytest.raises(IllegalMove):
            edits.record(draft(state=state), REQUEST)
    assert edits.entry(1) is None


def test_a_post_that_wrote_nothing_is_no_attempt_and_a_lost_one_is(edits):
    turned_back = make_move(edits, add(edits, State.UNKNOWN, "/a"), Move.TURN_BACK)
    lost = make_move(edits, add(edits, State.POSTED, "/b"), Move.MISS)

    assert (turned_back.attempts, turned_back.first_sent_at) == (0, None)
    assert (lost.attempts, lost.first_sent_at, lost.memory_id) == (1, 1000, None)


def test_a_move_from_a_stale_version_is_refused(edits):
    seen = add(edits)
    current = edits.explain(seen, "an outage", at=1500)

    with pytest.raises(Stale):
        make_move(edits, seen, Move.DISCARD)

    assert edits.entry(seen.id) == current
    assert [event.action for event in edits.history(seen.id)] == ["record", "wait"]


def test_the_history_has_each_step_with_its_time_status_and_cause(edits):
    entry = edits.record(draft(state=State.UNKNOWN, first_sent_at=1000.0), REQUEST)
    entry = edits.explain(entry, "no reply", at=1001, status=502)
    edits.move(entry, Move.ADOPT, at=1002, memory_id="m")

    assert edits.history(entry.id) == [
        (1000, "record", State.PENDING, None, None),
        (1000, "send", State.UNKNOWN, None, None),
        (1001, "wait", State.UNKNOWN, 502, "no reply"),
        (1002, "adopt", State.CONFIRMED, None, None),
    ]


@pytest.mark.parametrize("earlier", State)
def test_only_an_open_entry_holds_up_its_key(edits, earlier):
    add(edits, earlier)
    later = add(edits)
    if earlier in OPEN:
        with pytest.raises(Stale):
            make_move(edits, later, Move.SEND)
    else:
        assert make_move(edits, later, Move.SEND).state is State.UNKNOWN


@pytest.mark.parametrize(
    ("first", "second", "free"), [("h3", "other", True), ("", "h3", False), ("h3", "", False)]
)
def test_a_key_queues_by_namespace_and_an_unknown_namespace_queues_with_all(edits, first, second, free):
    add(edits, namespace=first)
    assert edits.is_head(add(edits, namespace=second)) is free


def test_a_requeued_entry_lets_the_next_go_first(edits):
    first, second = add(edits), add(edits)
    edits.requeue(first, at=2000)
    assert edits.heads("h3", "/tick/1") == [second]


def test_counts_stay_true_through_moves_and_deletions(database, edits):
    random = Random(1)
    for _ in range(600):
        entries = list(edits.matching(Filter()))
        assert Counter(edits.counts()) == Counter(entry.state for entry in entries)
        entry = random.choice(entries) if entries else None
        if entry is None or random.random() < 0.1:
            add(edits, key=f"/{random.randrange(30)}")
        elif entry.state in FINISHED and random.random() < 0.1:
            database.connection.execute("DELETE FROM entries WHERE id = ?", [entry.id])
        else:
            with suppress(Stale):
                legal = [move for source, move, _ in MOVES if source is entry.state]
                if legal:
                    make_move(edits, entry, random.choice(legal))

    assert all(edits.last_time(state) for state in State)
