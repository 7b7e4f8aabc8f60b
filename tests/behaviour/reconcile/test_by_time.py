"""`--match time`, for keys that carry no tick."""

from datetime import UTC, datetime, timedelta
from random import Random

import pytest

from tests.behaviour.reconcile.helpers import event, statuses, ticks_of

STATUS = "/project/h3/status"
BY_TIME = ("--match", "time", "--key-prefix", STATUS)
START = datetime(2026, 8, 1, tzinfo=UTC)


def at(hours):
    return START + timedelta(hours=hours)


def row(tick, hours, *, behind=0):
    return event(tick, timestamp=f"{at(hours - behind):%Y-%m-%d %H:%M:%S}")


def rewrite(brain, *hours, key=STATUS):
    for each in hours:
        brain.seed("h3", key, "the status", timestamp=f"{at(each):%Y-%m-%dT%H:%M:%S}.000Z")


async def test_a_tick_needs_a_record_of_its_own_from_its_own_time(operator, brain):
    operator.ledger(row(1, 0), row(2, 0.4), row(3, 24), row(3, 26), row(4, 48), row(5, 72))
    rewrite(brain, 0.05, 0.1, 25, 51)
    rewrite(brain, 48, key="/project/h3-shim/status")
    rewrite(brain, 72, key=f"{STATUS}/2026-08-04")
    brain.seed("h3", "/tick/4", "a default key does not count")

    report = await operator.apply(*BY_TIME)

    assert statuses(report) == {1: "present", 2: "missing", 3: "present", 4: "missing", 5: "present"}
    assert (report["verdict"], brain.posts) == ("FAILED", [])
    assert any("tick 2, 4 is not backfilled: it has no key" in each for each in report["warnings"])


@pytest.mark.parametrize(
    "stamp",
    ["2026-08-01T12:00:00Z", "2026-08-01T07:00:00.12345-05:00", "2026-08-01 12:00:00 UTC", 1785585600],
)
async def test_a_time_is_read_in_any_spelling(operator, brain, stamp):
    operator.ledger({"tick_number": 1, "ts": stamp})
    rewrite(brain, 12.1)

    assert statuses(await operator.run("check", *BY_TIME)) == {1: "present"}


@pytest.mark.parametrize(("behind", "local_share"), [(5, 0.5), (5, 1), (-5.5, 0.3), (0, 0)])
async def test_utc_and_local_time_are_told_apart_row_by_row(operator, brain, behind, local_share):
    random, hours, rows, gaps = Random(1), 0, [], [3, 17, 18, 40]
    for tick in range(1, 41):
        hours += random.uniform(0.6, 3)
        rows.append(row(tick, hours, behind=behind * (random.random() < local_share)))
        rewrite(brain, *[hours + random.uniform(-0.03, 0.08)] * (tick not in gaps))
    operator.ledger(*sorted(rows, key=lambda each: each["timestamp"]))

    report = await operator.run("check", *BY_TIME, status=1)

    assert ticks_of(report, "gaps") == gaps
    assert any("times were read as" in each for each in report["warnings"]) == bool(behind)


async def test_a_steady_beat_that_fits_two_zones_gets_no_verdict_until_the_zone_is_given(operator, brain):
    operator.ledger(*(row(tick, tick) for tick in range(1, 31)))
    rewrite(brain, *range(-5, 28))

    assert "give --timezone" in (await operator.run("check", *BY_TIME, status=3))["reason"]
    assert ticks_of(await operator.run("check", *BY_TIME, "--timezone", "UTC", status=1), "gaps") == [
        28,
        29,
        30,
    ]


async def test_a_template_fills_the_gaps_once_and_a_backfill_counts_for_no_other_tick(operator, brain):
    now = (datetime.now(UTC) - START) / timedelta(hours=1)
    operator.ledger(row(1, 0), row(2, 24), row(3, now), ticks_total=4)
    rewrite(brain, 0)
    flags = (*BY_TIME, "--key-template", f"{STATUS}/{{tick}}")

    assert ticks_of(await operator.apply(*flags, "--ticks", "2"), "backfilled") == [2]
    assert statuses(await operator.run("reconcile", *flags)) == {1: "present", 2: "present", 3: "missing"}


async def test_nothing_is_written_beside_a_record_that_may_be_the_narration(operator, brain):
    operator.ledger(row(1, 0), row(2, 24, behind=5), row(3, 48))
    rewrite(brain, 0, 24, 48)
    flags = (*BY_TIME, "--key-template", "/tick/{tick}")

    assert "may be its narration" in (await operator.apply(*flags))["warnings"][0]
    assert (await operator.apply(*flags, "--timezone", "America/Chicago"))["verdict"] == "VERIFIED"
    assert brain.posts == []
    assert ticks_of(await operator.apply(*flags, "--force"), "backfilled") == [2]


async def test_nor_beside_the_second_record_of_a_close_neighbour(operator, brain):
    operator.ledger(row(1, 0), row(2, 0.4))
    rewrite(brain, 0, 0.1)

    report = await operator.apply(*BY_TIME, "--key-template", "/tick/{tick}")

    assert (ticks_of(report, "gaps"), brain.posts) == ([2], [])


@pytest.mark.parametrize(("beat", "lag", "filled"), [(0.5, 0.33, []), (1, 0.75, []), (0.25, 0.02, [5])])
async def test_nor_where_narrations_come_so_late_that_each_is_nearer_the_next_tick(
    operator, brain, beat, lag, filled
):
    operator.ledger(*(event(tick, timestamp=at(beat * tick).isoformat()) for tick in range(1, 9)))
    rewrite(brain, *(beat * tick + lag for tick in range(1, 9) if tick != 5))

    assert ticks_of(await operator.apply(*BY_TIME, "--key-template", "/t/{tick}"), "backfilled") == filled


async def test_a_tick_without_a_time_is_said_not_to_be_judged(operator, brain):
    operator.ledger(row(1, 0), event(2, timestamp="yesterday"))
    rewrite(brain, 0)

    report = await operator.run("check", *BY_TIME)

    assert (statuses(report), "not judged: tick 2" in report["warnings"][0]) == ({1: "present"}, True)
    operator.ledger(event(2, timestamp=None))
    assert "no row has a readable `timestamp`" in (await operator.run("check", *BY_TIME, status=3))["reason"]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (BY_TIME[:2], "together"),
        (BY_TIME[2:], "together"),
        ((*BY_TIME[:3], "status"), "not the start of a key"),
        *(
            ((*BY_TIME, "--timezone", zone), "not a time zone")
            for zone in ("Mars", "../x", "+99:00", "America")
        ),
    ],
)
async def test_a_faulty_flag_gets_a_message(operator, flags, cause):
    assert cause in await operator.run("check", *flags, status=2)
