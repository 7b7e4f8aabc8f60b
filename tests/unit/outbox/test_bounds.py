"""What is pruned, what is refused, and the sums that both go by."""

from collections import Counter
from contextlib import suppress
from random import Random

import pytest

from outbox.entry import FINISHED, MOVES, Move, Stale, State
from outbox.retention import Bounds, Full, check_room, prune_some, remember
from outbox.rows import Filter
from proxy.duckbrain.lines import line_of
from tests.entries import REQUEST, add, make_move

LARGE = REQUEST._replace(body=b"x" * 20_000)


def prune(edits, bounds, now=5000.0):
    """Gives the ids that are left."""
    while prune_some(edits, bounds, now=now, line_of=line_of):
        pass
    return [entry.id for entry in edits.matching(Filter())]


@pytest.mark.parametrize("bounds", [Bounds(retention=1), Bounds(max_size=1)])
def test_only_finished_entries_are_pruned_and_nothing_of_them_is_left(database, edits, bounds):
    entries = [add(edits, state, f"/{state}") for state in State]
    for entry in entries:
        edits.add_retry_token(entry, at=1000)
    kept = [entry.id for entry in entries if entry.state not in FINISHED]

    assert prune(edits, bounds) == kept
    for table in ("requests", "history", "credits"):
        rows = database.connection.execute(f"SELECT DISTINCT entry_id FROM {table} ORDER BY 1")
        assert [entry_id for (entry_id,) in rows] == kept


def test_retention_runs_from_when_an_entry_finished(edits):
    add(edits, State.CONFIRMED, "/old")
    make_move(edits, add(edits, State.POSTED, "/late"), Move.CONFIRM, at=4950)

    assert prune(edits, Bounds(retention=100)) == [2]


def test_the_oldest_go_first_and_no_more_than_the_size_demands(edits):
    for number in range(50):
        add(edits, State.REJECTED if number % 2 else State.CONFIRMED, f"/{number}", request=LARGE)

    left = prune(edits, Bounds(max_size=500_000))

    assert left == list(range(left[0], 51))
    assert 450_000 < edits.bytes_in_use() <= 500_000


@pytest.mark.parametrize("earlier", [State.PARKED, State.REJECTED])
def test_a_keys_last_confirmed_entry_outlasts_an_earlier_one_that_could_be_retried(edits, earlier):
    stuck = add(edits, earlier, at=4950.0)
    add(edits, State.CONFIRMED)
    add(edits, State.CONFIRMED)

    assert prune(edits, Bounds(retention=100)) == [1, 3]
    assert edits.is_overtaken(stuck)


def test_what_strangers_had_rejected_is_pruned_to_their_tenth(edits):
    add(edits, State.CONFIRMED, credential_id=b"known")
    add(edits, State.REJECTED, credential_id=b"known", request=LARGE)
    for number in range(10):
        add(edits, State.REJECTED, credential_id=b"made up %d" % number, request=LARGE)

    assert prune(edits, Bounds(max_size=1_000_000)) == [1, 2, 9, 10, 11, 12]


def test_a_strangers_first_write_fits_and_acceptance_frees_its_share(edits):
    remember(edits, Bounds(max_size=100_000))
    check_room(edits, LARGE.size, b"new")
    entry = add(edits, State.UNKNOWN, credential_id=b"new", request=LARGE)
    with pytest.raises(Full, match="never accepted"):
        check_room(edits, 1, b"new")

    make_move(edits, entry, Move.ACCEPT)

    check_room(edits, LARGE.size, b"new")
    check_room(edits, LARGE.size, b"another")


def is_accepted(edits, credential_id):
    return edits.is_accepted(credential_id)


def test_a_replaced_credential_is_accepted_by_reading_back(edits):
    entry = add(edits, State.POSTED, credential_id=b"old")
    entry = edits.revise(entry, entry._replace(credential_id=b"new"))
    assert not is_accepted(edits, b"new")

    make_move(edits, entry, Move.CONFIRM)

    assert is_accepted(edits, b"new")


@pytest.mark.parametrize("seed", range(3))
def test_the_sums_equal_a_recount_whatever_is_done(edits, seed):
    random = Random(seed)
    for step in range(300):
        entries, credential = (
            list(edits.matching(Filter())),
            b"%d" % random.randint(step // 20, step // 20 + 3),
        )
        entry, choice = entries and random.choice(entries), random.random()
        if not entry or choice < 0.2:
            request = REQUEST._replace(body=b"x" * random.randrange(99))
            add(edits, random.choice(list(State)), f"/{step}", request=request, credential_id=credential)
        elif choice < 0.35:
            edits.revise(entry, entry._replace(credential_id=credential))
        elif entry.state in FINISHED and choice < 0.7:
            edits.delete([entry.id])
        elif moves := [move for state, move, _ in MOVES if state is entry.state]:
            with suppress(Stale):
                make_move(edits, entry, random.choice(moves))

        entries = list(edits.matching(Filter()))
        strangers = [each for each in entries if not is_accepted(edits, each.credential_id)]
        assert +Counter(edits.counts()) == Counter(each.state for each in entries)
        assert edits.unfinished_bytes() == sum(each.size for each in entries if each.state not in FINISHED)
        assert edits.unverified_bytes() == tuple(
            sum(each.size for each in strangers if (each.state in FINISHED) == done) for done in (False, True)
        )


def test_accepted_credentials_go_with_their_entries_but_for_the_latest(edits):
    add(edits, State.POSTED, "/open", credential_id=b"in use")
    for number in range(100):
        add(edits, State.CONFIRMED, f"/{number}", credential_id=b"%d" % number)

    prune(edits, Bounds(retention=1))

    assert [number for number in range(100) if is_accepted(edits, b"%d" % number)] == list(range(68, 100))
    assert (is_accepted(edits, b"in use"), edits.unverified_bytes()) == (True, (0, 0))


def test_a_history_keeps_the_first_and_the_latest_lines_of_each_action(edits):
    entry = add(edits, State.POSTED)
    for at in range(1, 101):
        edits.note(entry, "repeat", at=at)
        entry = make_move(edits, make_move(edits, entry, Move.PARK, at=at), Move.RETRY, at=at)

    history = edits.history(entry.id)
    assert [event.action for event in history[:3]] == ["record", "send", "accept"]
    for action in ("repeat", "park", "retry"):
        assert [event.at for event in history if event.action == action] == [1, *range(86, 101)]
