"""The decisions of a delivery, at the edges that a test through the proxy cannot hit exactly."""

from datetime import UTC, datetime
from random import Random

import pytest

from outbox.entry import Cause, Code, Entry, State
from proxy.duckbrain.reads import Lookup, is_of_earlier_month
from proxy.duckbrain.replies import Record, time_of
from proxy.duckbrain.write import Write
from proxy.engine import protocol
from proxy.engine.interface import Policy

SENT = 1_800_000_000.0
WRITE = Write("/k", "event", "text", "h3", None, b"", "")
UNKNOWN = Entry(State.UNKNOWN, "h3", "/k", SENT, SENT, first_sent_at=SENT)


def record(name, at):
    timestamp = at and datetime.fromtimestamp(at, UTC).isoformat()
    return Record(name, "/k", {"domain": "event", "content": "text", "timestamp": timestamp})


@pytest.mark.parametrize("skew", [-500, 0, 500])
@pytest.mark.parametrize(("age", "adopted"), [(1.9, True), (2.1, False)])
def test_a_record_may_be_two_seconds_older_than_the_first_send(skew, age, adopted):
    look = Lookup([record("a", SENT + skew - age)], skew)

    assert bool(protocol.own_record(UNKNOWN, WRITE, look, owned=(), overtaken=False)) is adopted


def test_the_latest_record_that_nobody_owns_is_adopted():
    look = Lookup([record("a", SENT), record("b", SENT + 1), record("c", SENT + 2), record("d", None)], 0)

    assert protocol.own_record(UNKNOWN, WRITE, look, owned={"c"}, overtaken=True).id == "b"


def test_an_entry_that_was_never_sent_adopts_nothing():
    entry = UNKNOWN._replace(state=State.PENDING, first_sent_at=None)

    assert (
        protocol.own_record(entry, WRITE, Lookup([record("a", SENT)], 0), owned=(), overtaken=False) is None
    )


def test_a_look_reaches_back_as_far_as_adoption_does():
    assert protocol.lookup_since(UNKNOWN) == SENT - 2
    assert protocol.lookup_since(UNKNOWN._replace(if_absent=True)) is None


@pytest.mark.parametrize(("other", "expected"), [(SENT - 1, True), (SENT, False), (None, False)])
def test_a_record_is_the_newest_only_beyond_doubt(other, expected):
    assert bool(protocol.newest(Lookup([record("a", SENT), record("b", other)], 0), "a")) is expected


def test_the_back_off_grows_with_jitter_up_to_ten_minutes():
    random = Random(1)
    pauses = [protocol.pause_before_resend(attempts, random) for attempts in (1, 2, 3, 4, 12, 12, 10_000)]

    assert pauses[0] <= 0.25
    assert pauses[:5] == sorted(pauses[:5])
    assert all(300 <= pause <= 600 for pause in pauses[4:])
    assert pauses[4] != pauses[5]


@pytest.mark.parametrize(("due_in", "wait"), [(-5, 0), (30, 30), (86_400, 0)])
def test_a_clock_that_is_set_back_strands_no_resend(due_in, wait):
    assert protocol.time_until_due(UNKNOWN._replace(due_at=SENT + due_in), SENT) == wait


@pytest.mark.parametrize(
    ("before", "after"),
    [(Code.PAUSED, Code.SETTLING), (Code.UNREADABLE, Code.SETTLING), (Code.DROPPED, Code.DROPPED)],
)
def test_a_miss_replaces_the_cause_of_a_wait_that_is_over(before, after):
    entry = UNKNOWN._replace(cause=Cause(before, "earlier"))

    _, wait = protocol.decide(protocol.View.of(entry, Policy()), protocol.LookedUp("h3", WRITE))

    assert (wait.cause.code, wait.in_full) == (after, True)


@pytest.mark.parametrize(
    ("stored", "now", "is_earlier"),
    [
        ("2026-12-31T10:20:00Z", "2026-12-31T10:20:05Z", False),
        ("2027-01-01T03:05:00Z", "2027-01-01T03:05:05Z", False),
        ("2026-12-31T09:59:58Z", "2026-12-31T10:00:03Z", True),
        ("2026-12-31T18:29:58Z", "2026-12-31T18:30:03Z", True),
        ("2026-11-15T00:00:00Z", "2026-12-15T00:00:00Z", True),
    ],
)
def test_a_record_is_of_an_earlier_month_only_if_some_zone_has_begun_a_new_one(stored, now, is_earlier):
    assert is_of_earlier_month(time_of(stored), time_of(now)) is is_earlier
