"""Which reads confirm a batch."""

import asyncio

import pytest

from outbox.entry import State
from proxy.engine import readback
from proxy.engine.readback import Costs
from proxy.testing import Fault
from tests.behaviour.engine.helpers import both, in_state, november, reads
from tests.behaviour.engine.test_readback import behind_one_read

TWO_FAMILIES = sorted(f"/{family}/{number}" for family in ("status", "tick") for number in range(8))
UNRELATED = [f"/{letter}/1" for letter in "abcdefghijklmnop"]


def measured(scan, rows=None):
    costs = Costs()
    costs.learn("", 1, scan)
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
        Costs, "learn", lambda costs, prefix, rows, _, **more: learn(costs, prefix, rows, rows * 1e-7, **more)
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
    assert "2021" < listing.query["after"] < brain.records("h3", "/tick/1")[0]["timestamp"]


@both
async def test_only_november_is_spared_the_files_of_other_domains(rig, brain, generation):
    await rig.post("/dated")
    brain.requests.clear()

    await behind_one_read(rig, brain, ["/tick/1", "/tick/2"])

    domain = "event" if generation == "november" else None
    assert [seen.query.get("domain") for seen in reads(brain)] == [domain, domain]


@november
async def test_writes_to_two_domains_share_a_listing_of_both(rig, brain):
    await rig.post("/dated")
    read = brain.inject(Fault.hold(), on="read")
    postings = [asyncio.create_task(rig.post("/first"))]
    await read.reached.wait()
    postings += [asyncio.create_task(rig.post(f"/a/{each}", domain=each)) for each in ("event", "person")]
    await in_state(rig, State.POSTED, 3)
    read.release()

    assert {answer.status for answer in await asyncio.gather(*postings)} == {201}
    assert (reads(brain)[-1].query["prefix"], reads(brain)[-1].query.get("domain")) == ("/a/", None)


def test_rows_that_are_cheaper_than_thought_do_not_lead_to_a_scan_for_each_key():
    costs = measured(1.4)

    costs.learn("/", 50_000, 1.9)

    assert [read.prefix for read in costs.plan(UNRELATED)] == ["/"]


@pytest.mark.parametrize(
    ("scan", "wide", "first_scan", "first_wide"),
    [(0.035, 0.255, 0.035, 0.255), (0.035, 0.255, 0.5, 0.255), (1, 1.4, 1, 5), (1, 1.4, 0.1, 1.4)],
    ids=["rows are dear", "the first scan had queued", "the first listing had", "scans have become dear"],
)
def test_the_quicker_plan_wins_whatever_was_measured_first(scan, wide, first_scan, first_wide):
    costs, seconds = measured(first_scan), []
    costs.learn("/", 2000, first_wide)

    for _ in range(300):
        plan = costs.plan(TWO_FAMILIES)
        for read in plan:
            costs.learn(read.prefix, *((2000, wide) if read.prefix == "/" else (8, scan)))
        seconds.append(wide if len(plan) == 1 else 2 * scan)

    assert sum(seconds[-100:]) / 100 < 1.1 * min(wide, 2 * scan)


def test_the_first_listing_is_bounded_too():
    [wide] = Costs().plan(TWO_FAMILIES)

    assert (wide.prefix, wide.most_rows) == ("/", 500)


@pytest.mark.parametrize(("slow_reads", "expected"), [(1, ["/status/", "/tick/"]), (10, ["/"])])
def test_slow_reads_make_a_wide_listing_pay_only_once_they_last(slow_reads, expected):
    costs = measured(0.05, 10_000)

    for _ in range(slow_reads):
        costs.learn("", 1, 2)

    assert [read.prefix for read in costs.plan(TWO_FAMILIES)] == expected
