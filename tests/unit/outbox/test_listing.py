"""A listing gives the entries that its filter describes, in pages that fit together."""

import asyncio
from itertools import product
from random import Random

from outbox import rows
from outbox.entry import OPEN, Cause, Code, State
from outbox.rows import Filter
from tests.entries import add

FILTERS = [
    Filter(*members)
    for members in product(
        [(), [State.PARKED], [*OPEN, State.CONFIRMED]],
        [None, "rare"],
        [None, "/a", "/b/1"],
        [None, 1070.5],
        [None, 1020],
        [None, ("entries_parked", "other")],
        [None, "other"],
    )
]


def fits(entry, wanted):
    return (
        entry.state in (wanted.states or State)
        and wanted.namespace in (None, entry.namespace)
        and entry.key.startswith(wanted.key_prefix or "")
        and (wanted.created_after or 0) <= entry.created_at < (wanted.created_before or 9000)
        and (not wanted.finding or entry.state is State.PARKED)
        and wanted.cause_code in (None, entry.cause_code)
    )


def test_every_filter_finds_its_entries_though_the_clock_was_set_back(edits, monkeypatch):
    monkeypatch.setattr(rows, "_PAGE", 7)
    random = Random(0)
    entries = [
        add(
            edits,
            random.choice([*State, *[State.CONFIRMED] * 3]),
            f"/{'a' if number < 50 else 'b'}/{number}",
            namespace=random.choice(["rare", *["h3"] * 3]),
            at=1000.0 + number - 30 * (number // 45),
            cause=random.choice([Cause(Code.BUSY, "busy"), "another"]),
        )
        for number in range(150)
    ]

    found = 0
    for wanted in FILTERS:
        ids = [entry.id for entry in entries if fits(entry, wanted)]
        found += bool(ids)
        assert [entry.id for entry in edits.matching(wanted)] == ids, wanted
        assert edits.newest_ids(wanted, 4) == ids[-4:], wanted
        assert edits.newest_ids(wanted, 4, before=70) == [each for each in ids if each < 70][-4:], wanted
        assert edits.oldest_ids(wanted, 4, after=63) == [each for each in ids if each > 63][:4], wanted
    assert found > 100


async def test_a_scan_holds_up_no_write(outbox):
    loop = asyncio.get_running_loop()

    async def write():
        return await outbox.write(add)

    def scan(queries):
        written = asyncio.run_coroutine_threadsafe(write(), loop).result(timeout=30)
        return list(queries.matching(Filter())) == [written]

    assert await outbox.scan(scan)


def test_a_key_and_a_part_of_one_are_taken_literally(edits):
    for key in ("/a/1", "/a/10", "/b/100%", "/B/1_0"):
        add(edits, State.CONFIRMED, key)

    def keys(**members):
        return [entry.key for entry in edits.matching(Filter(**members))]

    assert keys(key="/a/1") == ["/a/1"]
    assert keys(key_contains="/10") == ["/a/10", "/b/100%"]
    assert keys(key_contains="%") == keys(key_contains="b") == ["/b/100%"]
    assert keys(key_contains="1_") == ["/B/1_0"]
