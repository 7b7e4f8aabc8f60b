"""When the last tick may still be running."""

import os
import time
from datetime import UTC, datetime, timedelta, timezone

import pytest

from proxy.reconcile.ledger import parse_ledger, read_ledger
from tests.behaviour.reconcile.helpers import narrate, running, ticks_of, write_ledger

HOUR = 3600
NOW = datetime(2026, 10, 1, 12, tzinfo=UTC)
CHICAGO = timezone(timedelta(hours=-5))


def ago(hours, *, zoned=True):
    return (NOW - timedelta(hours=hours)).replace(tzinfo=UTC if zoned else None).isoformat()


@pytest.mark.parametrize(
    ("times", "ticks_total", "changed", "zone", "is_in_flight"),
    [
        ([ago(0.1)], None, 0, None, True),
        ([ago(0.1)], 2, 0, None, True),
        ([ago(0.1)], 3, 0, None, False),
        ([ago(9), ago(2)], 2, 0, None, True),
        ([ago(4)], 2, 0, None, False),
        # Without a zone it may be local time, unless the file or the operator shows that it is old.
        ([ago(9, zoned=False)], None, 0, None, True),
        ([ago(9, zoned=False)], None, 9, None, False),
        ([ago(16, zoned=False)], 2, 0, None, False),
        ([ago(6, zoned=False)], None, 0, CHICAGO, True),
        ([ago(9, zoned=False)], None, 0, CHICAGO, False),
        # A slip in the year, and a clock that was set back.
        ([ago(-9000)], 2, 0, None, True),
        ([ago(-9000)], 2, 4, None, False),
        ([ago(-48)], 2, -48, None, False),
        (["01/10/2026 12:00"], None, 0, None, True),
        (["01/10/2026 12:00"], None, 4, None, False),
        ([None], 2, 0, None, True),
        ([None], 2, 4, None, False),
        ([None], None, 0, None, False),
    ],
)
def test_the_last_tick_is_in_flight_while_it_is_young(
    tmp_path, times, ticks_total, changed, zone, is_in_flight
):
    path, now = tmp_path / "events.jsonl", NOW.timestamp()
    rows = [1, *({"tick_number": 2, "timestamp": each} for each in times)]
    write_ledger(path, rows, ticks_total and {"ticks_total": ticks_total})
    os.utime(path, (now, now - changed * HOUR))

    assert read_ledger(path).tick_in_flight(now, zone) == (2 if is_in_flight else None)


@pytest.mark.parametrize(("hours", "tick"), [(0, 1), (4, None), (-4, None)])
def test_a_piped_ledger_goes_by_its_events_alone(hours, tick):
    ledger = parse_ledger(b'{"tick_number": 1, "ts": "%s"}' % ago(hours).encode())

    assert ledger.tick_in_flight(NOW.timestamp()) == tick


async def test_a_running_tick_is_left_alone_and_a_stopped_projects_last_gap_is_filled(operator, brain):
    operator.ledger(1, running(2))
    narrate(brain, 1)
    assert (await operator.apply())["backfilled"] == []

    operator.ledger(1, running(2) | {"timestamp": time.time() - 90 * 24 * HOUR}, ticks_total=2)
    assert ticks_of(await operator.apply(), "backfilled") == [2]
