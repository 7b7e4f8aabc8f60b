"""The cases that the script and h3's own history set."""

import json

import pytest

from proxy.testing import Fault
from tests.behaviour.reconcile.helpers import (
    both,
    copies,
    narrate,
    post_of,
    running,
    simple_server,
    statuses,
    ticks_of,
)
from tests.harness import ROOT

CHAIN = "/project/h3/tick/{}/chain"
WRONG = {4: "/project/h3/tick/4/chain.bak", 5: "/project/h3/tick/5/summary"}
SERVED = [CHAIN.format(1), CHAIN.format(3), *WRONG.values()]


async def the_scripts_test(operator, store, keys_by_id):
    rows = [
        {"tick": tick, "kind": "board", "detail": {"content": f"tick {tick}"}}
        for tick in (1, 2, 3, 4, 5, 7, 8)
    ]
    operator.ledger(*rows, {"tick": 6, "kind": "heartbeat"})
    lines = [{"payload": {"key": CHAIN.format(tick), "embedding_text": f"tick {tick}"}} for tick in (2, 3)]
    (store / "namespaces/h3/a").mkdir(parents=True)
    (store / "namespaces/h3/a/b.jsonl").write_text("\n".join(map(json.dumps, lines)))
    before = keys_by_id()

    dry = await operator.run("reconcile", "--store", store)
    assert dry["gaps"] == [
        {"tick": tick, "key": CHAIN.format(tick), "wrong_key_for_tick": WRONG.get(tick)}
        for tick in (4, 5, 7, 8)
    ]
    assert dry["wrong_key_records_preserved"] == [{"tick": tick, "key": key} for tick, key in WRONG.items()]
    assert (dry["never_ran"], dry["present_ticks"], dry["events_ticks"]) == (
        [6],
        [1, 2, 3],
        [1, 2, 3, 4, 5, 7, 8],
    )
    assert (dry["http_count"], dry["store_count"], dry["union_count"]) == (4, 2, 5)
    assert (dry["backfilled"], keys_by_id(), operator.outbox.parent.exists()) == ([], before, False)

    applied = await operator.apply("--store", store, "--retries", "3")
    assert (ticks_of(applied, "backfilled"), applied["failed"]) == ([4, 5, 7, 8], [])
    after = before | {each["id"]: each["key"] for each in applied["backfilled"]}
    assert keys_by_id() == after

    again = await operator.apply("--store", store)
    assert (again["gaps"], again["backfilled"], again["verdict"], keys_by_id()) == ([], [], "VERIFIED", after)


@both
async def test_the_scripts_own_test_passes(operator, brain, tmp_path):
    for key in SERVED:
        brain.seed("h3", key, "older")
    fault = brain.inject(Fault.reply(500, {"error": "try again"}), on=post_of(CHAIN.format(5)))

    await the_scripts_test(
        operator, tmp_path / "store", lambda: {r["id"]: r["key"] for r in brain.records("h3")}
    )
    assert fault.reached.is_set()


@pytest.mark.parametrize("shape", [list, lambda records: {"results": records}], ids=["bare", "results"])
async def test_the_scripts_own_test_passes_with_only_the_listing_and_the_post(operator, tmp_path, shape):
    records = [{"id": number, "key": key, "content": "older"} for number, key in enumerate(SERVED, start=1)]
    async with simple_server(records, shape, failing=[CHAIN.format(5)]) as operator.api:
        await the_scripts_test(
            operator, tmp_path / "store", lambda: {str(r["id"]): r["key"] for r in records}
        )


@both
async def test_tick_414_fills_the_three_true_gaps_and_no_other(operator, brain, route):
    operator.ledger(*range(398, 403), *range(405, 410), *range(411, 414), running(414), ticks_total=414)
    narrate(brain, 399, 402, 406, 407, 408, 410, 411, 412, 413)
    narrate(brain, 398, 401, family="/project/h3/tick/{}")
    narrate(brain, 400, 405, family="/project/h3-shim/tick/{}")

    report = await operator.apply()

    assert {tick: status for tick, status in statuses(report).items() if status != "present"} == {
        **dict.fromkeys((400, 405, 409), "missing"),
        **dict.fromkeys((403, 404), "never_ran"),
        410: "orphan",
        414: "in_flight",
    }
    assert (await operator.apply())["backfilled"] == []
    assert [json.loads(seen.body)["key"] for seen in brain.posts] == ["/tick/400", "/tick/405", "/tick/409"]
    assert set(copies(brain).values()) == {1}
    assert (await operator.run("check"))["verdict"] == "VERIFIED"


@both
async def test_2500_ticks_with_one_gap_give_that_gap(operator, brain):
    operator.ledger(*range(1, 2501))
    narrate(brain, *range(1, 1234), *range(1235, 2501))

    report = await operator.apply()

    assert (report["http_count"], ticks_of(report, "gaps"), len(brain.posts)) == (2499, [1234], 1)
    assert (await operator.run("check"))["http_count"] == 2500


@pytest.mark.parametrize(
    ("name", "rows", "ticks", "first", "last", "without"),
    [
        ("h3", 106, 69, 261, 329, 5),
        ("hilo", 188, 92, 39, 130, 1),
        ("off-by-one", 138, 87, 264, 350, 2),
        ("bunker", 282, 269, 123, 391, 4),
    ],
)
async def test_the_public_ledgers_give_their_known_counts(operator, name, rows, ticks, first, last, without):
    operator.events = ROOT.parent / "shared" / "ledgers" / f"{name}.jsonl"
    if not operator.events.exists():
        pytest.skip("the public ledgers are not part of the repository")

    report = await operator.run("reconcile")

    ledger = report["ledger"]
    assert (ledger["rows"], ledger["first_tick"], ledger["last_tick"]) == (rows, first, last)
    assert (len(report["events_ticks"]), len(ledger["lines_without_tick"])) == (ticks, without)
    assert ledger["unreadable_lines"] == []
