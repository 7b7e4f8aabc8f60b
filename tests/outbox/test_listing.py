"""Whichever index a listing takes, it gives what a plain scan would."""

from itertools import product
from random import Random

import pytest

from outbox import listing
from outbox.causes import Cause, Code
from outbox.listing import Filter
from outbox.states import OPEN, State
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
        monkeypatch.setattr(listing, name, value)
    random = Random(0)
    for number in range(150):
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
        assert edits.newest_ids(wanted, 4, before=70) == [each for each in ids if each < 70][-4:], wanted
        assert edits.oldest_ids(wanted, 4, after=70) == [each for each in ids if each > 70][:4], wanted
    assert found > 50
