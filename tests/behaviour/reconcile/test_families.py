"""Families of keys are learnt, and no backfill lands beside a narration in one that does not count."""

import shlex

import pytest

from proxy.cli.findings import render
from tests.behaviour.reconcile.helpers import event, narrate, repo, ticks_of

TICKS = range(31, 41)


def family(report, name):
    [found] = (each for each in report["key_families"] if each["family"] == name)
    return found


@pytest.mark.parametrize(
    ("keys", "template"),
    [
        ("/ticks/{}", "/ticks/{tick}"),
        ("/log/t{}/summary", "/log/t{tick}/summary"),
        ("/{}", "/{tick}"),
        ("/tick/{:03d}", "/tick/{tick:03d}"),
        ("/project/h3/audit-{:04d}.md", "/project/h3/audit-{tick:04d}.md"),
        ("/project/h3/v2/tick/{}", "/project/h3/v2/tick/{tick}"),
    ],
)
async def test_another_family_is_named_with_its_flag_and_nothing_is_written(operator, brain, keys, template):
    operator.ledger(*TICKS, ticks_total=41)
    narrate(brain, *TICKS[1:], family=keys)

    report = await operator.apply(status=3)

    assert (report["verdict"], report["gaps"], brain.posts) == ("UNVERIFIED", [], [])
    assert (family(report, template)["covers"], report["coverage"]["ticks"]) == (9, 10)
    assert "not taken for narrations; covers 9 of 10 ticks" in render(report, "check")
    flags = shlex.split(report["reason"].partition(", give ")[2].partition(", and if not")[0])
    assert flags == ["--key-template", template]
    assert [each["key"] for each in (await operator.apply(*flags))["backfilled"]] == [keys.format(31)]


@pytest.mark.parametrize(
    "key", [lambda tick: f"/log/2026-08-{tick - 30:02}/tick-{tick}", lambda tick: f"/log/{tick}-{'x' * tick}"]
)
async def test_keys_that_no_template_can_spell_are_pointed_to_matching_by_time(operator, brain, key):
    operator.ledger(*TICKS)
    for tick in TICKS:
        brain.seed("h3", key(tick), "a narration")

    assert "give --match time --key-prefix /log/" in (await operator.apply(status=3))["reason"]


async def test_a_family_that_only_the_ledger_names_is_shown_and_blocks(operator, brain):
    operator.ledger(
        *(event(tick, {"summary": f"wrote /ticks/{tick}, see /tmp/tick{tick}"}) for tick in TICKS)
    )
    brain.seed("h3", "/other", "text")

    report = await operator.apply(status=3)

    assert [(each["family"], each["count"], each["named"]) for each in report["key_families"]] == [
        ("/ticks/{tick}", 0, 10)
    ]


@pytest.mark.parametrize("way_out", [("--accept", "/ticks/{tick}"), ("--ignore-prefix", "/ticks/")])
async def test_a_template_is_no_evidence_that_the_narrations_are_nowhere_else(operator, brain, way_out):
    operator.ledger(*range(1, 21), ticks_total=21)
    narrate(brain, *range(1, 15))
    narrate(brain, *range(15, 21), family="/ticks/{}")

    report = await operator.apply("--key-template", "/tick/{tick}", status=3)
    assert (report["verdict"], family(report, "/ticks/{tick}")["covers"], brain.posts) == (
        "UNVERIFIED",
        6,
        [],
    )
    assert shlex.join(way_out) in report["reason"]

    report = await operator.apply("--key-template", "/tick/{tick}", *way_out)
    assert (report["verdict"], len(brain.posts)) == ("VERIFIED", 0 if "--accept" in way_out else 6)


@pytest.mark.parametrize("keys", ["/project/h3-shim/tick/{}", "/shim/{}"])
async def test_a_siblings_family_beside_a_well_covered_project_blocks_nothing(operator, brain, keys):
    operator.ledger(*TICKS)
    narrate(brain, *TICKS[3:])
    narrate(brain, *TICKS, family=keys)

    report = await operator.apply()

    assert (ticks_of(report, "backfilled"), report["warnings"]) == ([31, 32, 33], [])
    assert report["coverage"]["families"] == {"/tick/{tick}": 7, keys.format("{tick}"): 10}


@pytest.mark.parametrize(
    "others",
    [
        *({keys: TICKS[:4]} for keys in ("/ticks/{}", "/tick/{:03d}", "/tick/{}-done")),
        {"/a/{}": TICKS[:4], "/b/{}": TICKS[4:7]},
    ],
)
async def test_a_project_that_changed_its_keys_is_not_narrated_again(operator, brain, others):
    operator.ledger(*TICKS)
    for keys, ticks in others.items():
        narrate(brain, *ticks, family=keys)
    narrate(brain, *range(ticks.stop, 41))

    assert "give --accept" in (await operator.apply(status=3))["reason"]


async def test_a_family_that_has_scattered_gaps_is_warned_of(operator, brain):
    operator.ledger(*TICKS)
    narrate(brain, *(tick for tick in TICKS if tick % 3))
    narrate(brain, 33, 36, 39, family="/notes/{}")

    assert (
        "/notes/{tick}, but these keys do not count" in (await operator.run("check", status=1))["warnings"][0]
    )


async def test_a_family_of_ticks_that_has_scattered_gaps_is_not_written_beside(operator, brain):
    operator.ledger(*TICKS)
    narrate(brain, *(tick for tick in TICKS if tick % 3))
    narrate(brain, 33, 36, 39, family="/ticks/{}")

    assert "--accept '/ticks/{tick}'" in (await operator.apply(status=3))["reason"]
    assert brain.posts == []


@pytest.mark.parametrize("host_has", [TICKS[:4], TICKS])
async def test_a_guests_ticks_are_not_written_under_its_hosts_keys(operator, brain, host_has):
    operator.ledger(*TICKS, 41)
    operator.events.with_name("board.jsonl").write_text('{"project": "H3 Shim", "ticks_total": 42}')
    narrate(brain, *host_has)
    narrate(brain, *TICKS, family="/project/h3-shim/tick/{}")

    report = await operator.apply(status=3)

    assert ("--key-template '/project/h3-shim/tick/{tick}'" in report["reason"], brain.posts) == (True, [])


@pytest.mark.parametrize(
    ("folder", "narrated", "says", "status"),
    [
        ("shim", TICKS, "", 3),
        ("shim", TICKS[:3], "", 3),
        ("checkout", TICKS, "wrote /project/h3-shim/tick/{}", 3),
        ("h3", TICKS, "read /project/h3-shim/tick/{}", 0),
    ],
)
async def test_a_guest_is_known_by_its_folder_or_by_the_keys_that_it_names(
    operator, brain, tmp_path, folder, narrated, says, status
):
    repo(tmp_path / folder, *(event(tick, {"summary": says.format(tick)}) for tick in TICKS))
    operator.events = tmp_path / folder / ".coding-hermes/board/events.jsonl"
    narrate(brain, *TICKS[:-2])
    narrate(brain, *narrated, family="/project/h3-shim/tick/{}")

    await operator.apply(status=status)

    assert len(brain.posts) == (0 if status else 2)


async def test_two_narrations_are_enough_where_the_keys_say_tick_and_no_others_count(operator, brain):
    operator.ledger(*TICKS)
    narrate(brain, 31, 32, family="/ticks/{}")
    assert "--key-template '/ticks/{tick}'" in (await operator.apply(status=3))["reason"]

    narrate(brain, *TICKS[2:])
    assert (
        "/ticks/{tick}, but these keys do not count" in (await operator.run("check", status=1))["warnings"][0]
    )


async def test_dates_and_digits_in_names_are_no_ticks(operator, brain):
    operator.ledger(1, 2, 3)
    for day in (1, 2, 3):
        brain.seed("h3", f"/project/h3/status/2026-08-{day:02}", "text")

    report = await operator.apply()

    assert (report["key_families"], ticks_of(report, "backfilled")) == ([], [1, 2, 3])


@pytest.mark.parametrize(("keys", "prefix"), [("/tick/{:03d}", "/tick/0"), ("/tick/{}-done", None)])
async def test_no_prefix_is_advised_that_covers_keys_which_count(operator, brain, keys, prefix):
    operator.ledger(*TICKS)
    narrate(brain, *TICKS[:4], family=keys)
    narrate(brain, *TICKS[4:])

    reason = (await operator.run("check", status=3))["reason"]

    assert (reason.partition("--ignore-prefix ")[2] or None) == prefix
    if prefix:
        assert len((await operator.run("check", "--ignore-prefix", prefix, status=1))["gaps"]) == 4
