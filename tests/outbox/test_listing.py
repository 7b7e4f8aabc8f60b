"""Whichever index a listing takes, it gives what a plain scan would."""

from itertools import product
from random import Random

import pytest

from outbox import queries
from outbox.entry import OPEN, Cause, Code, State
from outbox.queries import Filter
from tests.entries import add

FILTERS = [
    Filter(*members)
    for members in product(
        [(), [State.PARKED], [*OPEN, State.CONFIRMED]],
        [None, "rare", "h3"],
        [None, "/a", "/b/1"],
        [None, 1040, 1100.5],
        [None, 1020, 1090],
        [None],
        [None, "other"],
    )
]
FILTERS += [
    each._replace(finding=finding) for each in FILTERS[::12] for finding in [(), ("entries_parked", "other")]
]


@pytest.mark.parametrize("set_back", [0, 30], ids=["steady clock", "clock set back"])
def test_every_filter_finds_what_a_scan_finds(database, edits, monkeypatch, set_back):
    for name, value in {"_PAGE": 3, "_ROUND": 7, "_GLANCE": 5, "_FEW": 20}.items():
        monkeypatch.setattr(queries, name, value)
    random = Random(0)
    for number in range(150):
        if number in (30, 60):  # on to the edge of the next block, and then past an empty one
            database.connection.execute(
                "UPDATE sqlite_sequence SET seq = ? WHERE name = 'entries'", [4090 if number == 30 else 13000]
            )
        add(
            edits,
            random.choice([*State, *[State.CONFIRMED] * 9]),
            f"/{'a' if number < 50 else 'b'}/{number}",
            namespace=random.choice(["rare", *["h3"] * 9]),
            at=1000.0 + number - set_back * (number // 45),
            cause=random.choice([Cause(Code.BUSY, "busy"), "another"]),
        )

    found = 0
    for wanted in FILTERS:
        where, values = wanted.as_sql()
        scan = database.connection.execute(f"SELECT id FROM entries NOT INDEXED WHERE {where}", values)
        ids = [entry_id for (entry_id,) in scan]
        found += bool(ids)
        assert [entry.id for entry in edits.matching(wanted)] == ids, wanted
        assert edits.newest_ids(wanted, 4) == ids[-4:], wanted
        assert edits.newest_ids(wanted, 4, before=4100) == [each for each in ids if each < 4100][-4:], wanted
        assert edits.oldest_ids(wanted, 4, after=4093) == [each for each in ids if each > 4093][:4], wanted
    assert found > 50


def test_the_newest_of_an_old_prefix_cost_the_same_however_many_it_has(database, edits, monkeypatch):
    monkeypatch.setattr(queries, "_GLANCE", 5)
    monkeypatch.setattr(queries, "_FEW", 20)
    for prefix, blocks in (("/few/", 1), ("/many/", 8), ("/live/", 1)):
        for _ in range(blocks):
            for number in range(40):
                last = add(edits, State.CONFIRMED, f"{prefix}{number}")
            database.connection.execute("UPDATE sqlite_sequence SET seq = seq + 4056 WHERE name = 'entries'")

    def steps(prefix):
        taken = []
        database.connection.set_progress_handler(lambda: taken.append(1), 1)
        assert len(edits.newest_ids(Filter(key_prefix=prefix), 4, before=last.id)) == 4
        return len(taken)

    assert steps("/many/") < 1.2 * steps("/few/")


def test_a_prefix_costs_nothing_for_the_entries_that_it_has_in_other_namespaces(database, edits, monkeypatch):
    monkeypatch.setattr(queries, "_FEW", 20)
    for number in range(200):
        add(edits, State.CONFIRMED, f"/own/{number}", namespace="h3")
        add(edits, State.CONFIRMED, f"/other/{number}", namespace="other")

    def steps(prefix):
        taken = []
        database.connection.set_progress_handler(lambda: taken.append(1), 1)
        assert edits.newest_ids(Filter(namespace="h3", key_prefix=prefix), 4) == []
        return len(taken)

    assert steps("/other/") < 1.2 * steps("/none/")


def test_a_key_and_a_part_of_one_are_taken_literally(edits):
    for key in ("/a/1", "/a/10", "/b/100%", "/B/1_0"):
        add(edits, State.CONFIRMED, key)

    def keys(**members):
        return [entry.key for entry in edits.matching(Filter(**members))]

    assert keys(key="/a/1") == ["/a/1"]
    assert keys(key_contains="/10") == ["/a/10", "/b/100%"]
    assert keys(key_contains="%") == keys(key_contains="b") == ["/b/100%"]
    assert keys(key_contains="1_") == ["/B/1_0"]
