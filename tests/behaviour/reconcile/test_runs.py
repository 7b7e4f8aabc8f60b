"""Run ids as ticks."""

import time

import pytest

from tests.behaviour.reconcile.helpers import copies, event, narrate, run, run_id, statuses, ticks_of

RUNS = ("--key-template", "/tick/{run}")


async def test_runs_after_the_last_number_are_no_clean_pass_until_a_template_counts_them(operator, brain):
    operator.ledger(1, 2, 3, *map(run, range(1, 13)))
    narrate(brain, 1, 2, 3)

    report = await operator.run("check", status=3)
    assert "12 later runs not judged" in report["reason"]
    assert "not judged: 12 runs with no tick number" in report["warnings"][0]

    narrate(brain, *map(run_id, range(2, 13)))
    assert "give --accept '/tick/{run}'" in (await operator.apply(status=3))["reason"]
    report = await operator.apply(*RUNS)
    assert [(each["tick"], each["run"], each["key"]) for each in report["backfilled"]] == [
        (20261001093000, run_id(1), f"/tick/{run_id(1)}")
    ]
    assert f"Tick {run_id(1)} of h3" in brain.records("h3")[-1]["embedding_text"]
    report = await operator.run("check", *RUNS)
    assert (len(report["present_ticks"]), report["warnings"], len(brain.posts)) == (15, [], 1)


@pytest.mark.parametrize("flags", [(), ("--key-template", "/tick/{tick}")])
async def test_a_ledger_of_run_ids_alone_asks_for_a_template(operator, brain, flags):
    operator.ledger(run(1), run(2))
    narrate(brain, 7)

    assert "--key-template with {run}" in (await operator.apply(*flags, status=3))["reason"]


async def test_each_kind_of_tick_is_written_in_its_own_family(operator, brain):
    operator.ledger(1, 2, run(1), run(2))
    narrate(brain, 1)
    narrate(brain, run_id(1), family="/runs/{}")
    narrate(brain, run_id(2).replace("garden", "sibling"), family="/runs/{}")

    report = await operator.apply("--key-template", "/runs/{run}", "--accept", "/tick/{tick}")

    assert [each["key"] for each in report["backfilled"]] == ["/tick/2", f"/runs/{run_id(2)}"]


async def test_a_tick_with_a_number_and_a_run_id_is_one_tick(operator, brain):
    operator.ledger(run(1, tick_number=1), run(1), run(2, tick_number=2), run(3, tick_number=3), run(3))
    narrate(brain, 1, run_id(2))

    report = await operator.apply(*RUNS)

    assert statuses(report) == {1: "present", 2: "present", 3: "missing"}
    assert brain.records("h3", f"/tick/{run_id(3)}")[0]["embedding_text"].count("the run of day 3") == 2
    assert (await operator.run("check", *RUNS))["warnings"] == []


async def test_a_number_that_stands_still_hides_no_run(operator, brain):
    operator.ledger(*(run(day, tick_number=5) for day in (1, 2, 3)))
    narrate(brain, run_id(1), run_id(3))

    report = await operator.run("check", *RUNS, status=1)

    assert ([each["run"] for each in report["gaps"]], report["warnings"]) == (
        [run_id(2)],
        ["tick 5 has several run ids"],
    )


async def test_the_last_run_is_the_one_in_flight(operator, brain):
    operator.ledger(1, run(1), run(2, timestamp=time.time()))
    brain.seed("h3", "/other", "text")

    assert list(statuses(await operator.run("reconcile", *RUNS)).values()) == [
        "missing",
        "missing",
        "in_flight",
    ]
    assert ticks_of(await operator.apply(*RUNS, "--ticks", run_id(2)), "backfilled") == [20261002093000]


async def test_where_the_number_stands_still_the_last_run_is_in_flight_and_not_the_first(operator, brain):
    operator.ledger(*(run(day, tick_number=5, timestamp=time.time()) for day in (1, 2, 3)), ticks_total=5)
    narrate(brain, run_id(2))

    assert list(statuses(await operator.apply(*RUNS)).values()) == ["missing", "present", "in_flight"]
    assert copies(brain).keys() == {f"/tick/{run_id(day)}" for day in (1, 2)}


async def test_a_stray_number_that_is_a_runs_time_hides_no_run(operator, brain):
    operator.ledger(1, 2, 3, *(run(day, tick_number=20261001093000) for day in (1, 2)))
    narrate(brain, 1, 2, 3)

    report = await operator.run("check", *RUNS, status=1)

    assert [each["run"] for each in report["gaps"]] == [run_id(1), run_id(2)]


async def test_a_run_is_recorded_by_its_id(operator, brain):
    assert "with {run}" in await operator.run("record", run_id(1), input="text", status=2)
    for _ in range(2):
        await operator.run("record", run_id(1), *RUNS, input="text")

    assert copies(brain) == {f"/tick/{run_id(1)}": 1}


@pytest.mark.parametrize("suffix", ["-nudge1", "-2", "_retry", ".b", "Z", "+1"])
async def test_a_run_id_with_a_suffix_is_a_run_id(operator, brain, suffix):
    ids = [run_id(1), run_id(2) + suffix, run_id(3) + suffix, run_id(4) + suffix]
    operator.ledger(*(event(tick, {"tick_id": each}) for tick, each in enumerate(ids, start=1)))
    narrate(brain, *ids[:2], run_id(3))

    report = await operator.apply(*RUNS)

    assert statuses(report) == {1: "present", 2: "present", 3: "present", 4: "missing"}
    assert [each["key"] for each in report["backfilled"]] == [f"/tick/{ids[3]}"]


@pytest.mark.parametrize(
    ("numbers", "gaps"), [((1, 2), [1]), ((1, 1), []), ((1, None), []), ((None, None), [])]
)
async def test_a_run_that_was_started_again_is_one_tick_unless_it_has_a_number_of_its_own(
    operator, brain, numbers, gaps
):
    ids = [run_id(1), f"{run_id(1)}-nudge1"]
    operator.ledger(*(event(tick, {"tick_id": each}) for tick, each in zip(numbers, ids, strict=True)))
    narrate(brain, ids[1])

    report = await operator.run("reconcile", *RUNS)

    assert (ticks_of(report, "planned"), len(report["present_ticks"])) == (gaps, 1)
    assert [each["family"] for each in report["key_families"]] == ["/tick/{run}"]
