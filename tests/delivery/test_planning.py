"""Which reads confirm a batch."""

import pytest

from proxy.engine import readback
from proxy.engine.readback import Costs
from tests.delivery.helpers import november, reads
from tests.delivery.test_readback import behind_one_read

TWO_FAMILIES = sorted(f"/{family}/{number}" for family in ("status", "tick") for number in range(8))
UNRELATED = [f"/{letter}/1" for letter in "abcdefghijklmnop"]


def measured(scan, rows=None):
    costs = Costs()
    costs.learn(None, 1, scan)
    if rows:
        costs.learn("/", rows, scan + rows * 40e-6)
    return costs


@pytest.mark.parametrize(
    ("keys", "scan", "rows", "expected"),
    [
        (TWO_FAMILIES, 0.34, 50_000, [(8, "/status/"), (8, "/tick/")]),
        (TWO_FAMILIES, 5, 50_000, [(16, "/")]),
        (UNRELATED, 0.34, 50_000, [(16, "/")]),
        (UNRELATED, 0.05, 50_000, [(1, key) for key in UNRELATED]),
        (["/same"] * 3, 0.34, 50_000, [(3, "/same")]),
    ],
    ids=["narrow listings", "scans are dear", "many families", "rows are dear", "one key"],
)
def test_the_plan_follows_the_measured_costs(keys, scan, rows, expected):
    assert [read[:2] for read in measured(scan, rows).plan(keys)] == expected


def test_while_tokens_are_scarce_one_wide_listing_serves_a_large_namespace():
    assert [read[:2] for read in measured(0.05, 50_000).plan(UNRELATED, token=0.6)] == [(16, "/")]


def test_a_listing_of_unknown_size_is_cut_where_it_stops_paying_and_not_tried_again():
    costs = measured(0.4)
    [wide] = costs.plan(TWO_FAMILIES)
    assert (wide.prefix, wide.most_rows) == ("/", pytest.approx(10_000, abs=1))

    costs.learn("/", wide.most_rows, 0.8, is_cut=True)

    assert [read.prefix for read in costs.plan(TWO_FAMILIES)] == ["/status/", "/tick/"]


def test_keys_that_each_extend_the_last_do_not_exhaust_the_stack():
    keys = ["/" + "k" * length for length in range(1, 900)]

    assert sum(read.keys for read in measured(0.1).plan(keys)) == len(keys)


async def test_writes_to_two_families_of_a_crowded_namespace_are_read_narrowly(rig, brain, monkeypatch):
    monkeypatch.setattr(readback, "_FEW_ROWS", 20)
    learn = Costs.learn
    monkeypatch.setattr(
        Costs, "learn", lambda costs, prefix, rows, _, **more: learn(costs, prefix, rows, 1e-6, **more)
    )
    for number in range(50):
        brain.seed("h3", f"/c/{number}", "crowds the listing")
    await rig.post("/measured")
    brain.requests.clear()

    await behind_one_read(rig, brain, TWO_FAMILIES)

    assert [seen.query.get("prefix") for seen in reads(brain)] == [None, "/", "/status/", "/tick/"]
    assert reads(brain)[1].query["limit"] == "20"


@november
async def test_november_is_asked_only_for_what_is_newer_than_the_sends(rig, brain):
    brain.seed("h3", "/tick/old", "text", timestamp="2020-01-01T00:00:00.000Z")
    await rig.post("/dated")
    brain.requests.clear()

    await behind_one_read(rig, brain, ["/tick/1", "/tick/2"])

    [_, listing] = reads(brain)
    assert (
        "2021" < listing.query["after"] < brain.records("h3", "/tick/1")[0]["timestamp"],
        "domain" in listing.query,
    ) == (True, False)


def test_one_slow_listing_does_not_rule_its_prefix_out():
    costs = measured(1)
    costs.learn(None, 1, 1)

    costs.learn("/", 10_000, 5)

    assert [read.prefix for read in costs.plan(TWO_FAMILIES)] == ["/"]


@pytest.mark.parametrize(
    ("first_read", "listing", "expected"),
    [(0.5, 0.45, ["/status/", "/tick/"]), (0.5, 0.3, ["/status/", "/tick/"]), (1.3, 1.7, ["/"])],
    ids=["it had queued", "and rows are cheaper than thought", "scans are dear"],
)
def test_a_wide_listing_shows_whether_the_first_read_was_a_true_scan(first_read, listing, expected):
    costs = measured(first_read)

    costs.learn("/", 10_000, listing)

    assert [read.prefix for read in costs.plan(TWO_FAMILIES)] == expected


def test_rows_that_are_cheaper_than_thought_do_not_lead_to_a_scan_for_each_key():
    costs = measured(1.4)

    costs.learn("/", 50_000, 1.9)

    assert [read.prefix for read in costs.plan(UNRELATED)] == ["/"]


def test_rows_are_found_dear_although_every_read_is_wide():
    costs = measured(0.3)

    for _ in range(3):
        costs.learn("/", 5000, 1.8)

    assert [read.prefix for read in costs.plan(TWO_FAMILIES)] == ["/status/", "/tick/"]


def test_the_first_listing_is_bounded_too():
    [wide] = Costs().plan(TWO_FAMILIES)

    assert (wide.prefix, wide.most_rows) == ("/", 500)


@pytest.mark.parametrize(("slow_reads", "expected"), [(1, ["/status/", "/tick/"]), (10, ["/"])])
def test_slow_reads_make_a_wide_listing_pay_only_once_they_last(slow_reads, expected):
    costs = measured(0.05, 10_000)

    for _ in range(slow_reads):
        costs.learn(None, 1, 2)

    assert [read.prefix for read in costs.plan(TWO_FAMILIES)] == expected
