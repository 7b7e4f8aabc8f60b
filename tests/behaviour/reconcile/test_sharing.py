"""`name`, `repo` and `--project`, and projects that share a namespace."""

import json
import shlex

import pytest

from proxy.reconcile.project import ledger_of
from proxy.settings import LARGEST_CONFIG
from tests.behaviour.reconcile.helpers import copies, event, narrate, repo, statuses, ticks_of, write_ledger

SHIM = "/project/h3-shim/tick/{}"
FLEET = """
[[project]]
namespace = "h3"
repo = "h3"

[[project]]
name = "shim"
namespace = "h3"
repo = "shim"
key_template = "/project/h3-shim/tick/{tick}"
"""


@pytest.fixture
def fleet(operator, brain, tmp_path):
    """h3 lacks tick 2 and the shim tick 3, and each has the other's."""
    repo(tmp_path / "h3", 1, 2, 3)
    repo(tmp_path / "shim", 1, 2, event(3, {"summary": "the shim's work"}))
    narrate(brain, 1, 3)
    narrate(brain, 1, 2, family=SHIM)
    return operator.fleet(FLEET)


async def test_each_project_is_filled_under_its_own_keys_with_its_own_text(fleet, brain):
    narrate(brain, 3, family="/project/h3/protocol/tick/{}")

    report = (await fleet("reconcile", "--apply")).report

    assert [[each["key"] for each in project["backfilled"]] for project in report["projects"]] == [
        ["/tick/2"],
        [SHIM.format(3)],
    ]
    assert "the shim's work" in brain.records("h3", SHIM.format(3))[0]["embedding_text"]
    assert set(copies(brain).values()) == {1}


async def test_a_project_is_picked_by_its_name_or_its_ledger(fleet, tmp_path):
    by_name = await fleet("check", "--project", "shim")
    by_ledger = await fleet("check", "-n", "h3", "--repo", tmp_path / "shim")

    assert (
        statuses(by_name.report) == statuses(by_ledger.report) == {1: "present", 2: "present", 3: "missing"}
    )
    assert len((await fleet("check", "-n", "h3")).report["projects"]) == 2
    assert (await fleet("record", "4", "--project", "shim", input="text")).report["key"] == SHIM.format(4)


async def test_a_guest_without_a_config_does_not_take_its_hosts_narration_for_a_misfile(operator, brain):
    operator.ledger(1, 2)
    narrate(brain, 1, 2)
    narrate(brain, 1, family=SHIM)

    report = await operator.run("reconcile", "--key-template", SHIM.format("{tick}"))

    assert [(each["tick"], each["made_from"]) for each in report["planned"]] == [(2, "ledger")]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["reconcile", "--project", "shin"], "there are h3, shim"),
        (["reconcile", "-n", "shim"], "use --project"),
        (["reconcile", "--project", "shim", "-n", "hilo"], "not in the namespace"),
        (["reconcile", "--project", "shim", "--project", "h3"], "give --project once"),
        (["reconcile", "--repo", "a", "--repo", "b"], "give --repo once"),
        (["reconcile", "--project", "h3", "--repo", "shim"], "is that of --project shim"),
        (
            ["reconcile", "--project", "shim", "--key-template", "/tick/{tick:02d}"],
            "both use the keys /tick/{tick}",
        ),
        (["record", "4", "-n", "h3"], "choose one with --project"),
    ],
)
async def test_an_unclear_choice_is_a_usage_error(fleet, brain, tmp_path, monkeypatch, arguments, cause):
    monkeypatch.chdir(tmp_path)
    result = await fleet(*arguments)

    assert (result.exit_code, cause in result.stderr, brain.requests) == (2, True, []), result.stderr


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (FLEET.replace('name = "shim"', ""), "needs a `name` of its own"),
        (FLEET.rpartition("key_template")[0], "'h3' and 'shim' are in one namespace, and both use"),
        (f'{FLEET}events = "e"', "has `events` and `repo`"),
        (FLEET.replace('"shim"', json.dumps("\x1b[2J"), 1), "is no name"),
        ("#" * (LARGEST_CONFIG + 1), "over the limit of 4 MiB"),
    ],
    ids=["no name", "same keys", "two ledgers", "bad name", "huge"],
)
async def test_a_faulty_fleet_file_is_refused(operator, text, cause):
    result = await operator.fleet(text)("check")

    assert (result.exit_code, cause in result.stderr) == (2, True), result.stderr


@pytest.mark.parametrize(
    ("command", "gaps", "verdict"),
    [(["check"], "1", "FAILED"), (["reconcile", "--apply"], "0 (1 filled)", "VERIFIED")],
)
async def test_a_fleet_ends_with_one_table_and_its_namespace_is_listed_once(
    fleet, brain, command, gaps, verdict
):
    result = await fleet(*command)

    lines = [" ".join(line.split()) for line in result.stderr.splitlines() if not line.startswith("VERDICT")]
    assert lines[-3:] == ["project ticks gaps verdict", f"h3 3 {gaps} {verdict}", f"shim 3 {gaps} {verdict}"]
    whole = [
        seen.path
        for seen in brain.requests
        if "prefix" not in seen.query and int(seen.query.get("limit", 1)) > 10**6
    ]
    # The second project looks for a loss of what the first has just written.
    assert whole == ["/api/keys/flat", "/api/memories", *["/api/memories"] * ("--apply" in command)]


async def test_a_key_that_a_ledger_names_is_not_written_if_it_is_anothers(fleet, brain, tmp_path):
    write_ledger(ledger_of(tmp_path / "shim"), [1, 2, event(3, key="/tick/3"), event(4, key="/tick/4")])

    report = (await fleet("reconcile", "--apply", "--project", "shim")).report

    assert (ticks_of(report, "gaps"), brain.posts) == ([3, 4], [])
    assert report["warnings"] == ["tick 3-4 is not backfilled: its key belongs to another project"]


async def test_a_dry_run_of_a_fleet_ends_with_one_command_for_all(fleet, operator):
    *table, said, command = (await fleet("reconcile")).stderr.splitlines()

    assert said == "Found 2 gaps in 2 of 2 projects. Nothing was written. To fill them, run:"
    assert [line.split()[-1] for line in table] == ["verdict", "GAPS", "GAPS"]
    assert (await operator.bare(*shlex.split(command)[1:])).report["verdict"] == "VERIFIED"
