"""Flags, variables, `[[project]]` tables and the terminal report."""

import asyncio
import json
import os
import re
import shlex
import sys
from asyncio.subprocess import PIPE
from contextlib import suppress

import pytest

from proxy.cli.findings import render
from tests.behaviour.reconcile.helpers import event, narrate, statuses, ticks_of
from tests.harness import ROOT

FLEET = """
[[project]]
namespace = "h3"
events = "board/events.jsonl"
store = "."
key_template = "/tick/{tick}"
accept = ["{prefix}{tick}@1-2"]
from_tick = 2
api_key_file = "h3.key"

[[project]]
namespace = "hilo"
events = "hilo.jsonl"
"""


async def test_the_scripts_variables_work(operator, brain, tmp_path):
    operator.ledger(1, 2)
    narrate(brain, 1)
    env = {"DUCKBRAIN_API": brain.url, "DUCKBRAIN_STORE": str(tmp_path), "H3_EVENTS": str(operator.events)}

    report = (await operator.bare("reconcile", "--namespace", "h3", env=env)).report

    assert (ticks_of(report, "gaps"), report["store_count"]) == ([2], 1)
    assert "DUCKBRAIN_API (--api)" in (await operator.bare("check", env={"DUCKBRAIN_API": "nowhere"})).stderr


async def test_the_scripts_ledger_is_used_where_it_exists(operator, brain, tmp_path):
    narrate(brain, 1)
    arguments = ("check", "-n", "h3", "--api", brain.url)
    assert "give --events" in (await operator.bare(*arguments)).report["reason"]
    (tmp_path / "home/h3").mkdir(parents=True)
    (tmp_path / "home/h3/events.jsonl").write_text(json.dumps(event(1)))

    result = await operator.bare(*arguments)

    assert (result.exit_code, result.stderr) == (0, "VERDICT: VERIFIED\n")


async def test_repo_finds_the_ledger_and_its_header(operator, brain, tmp_path):
    operator.ledger({"tick_number": 1}, ticks_total=1)
    (tmp_path / ".coding-hermes").mkdir()
    operator.events.parent.rename(tmp_path / ".coding-hermes" / "board")

    arguments = ("check", "-n", "h4", "--api", brain.url, "--repo", tmp_path)
    report = (await operator.bare(*arguments, env={"H3_EVENTS": "elsewhere"})).report

    assert statuses(report) == {1: "in_flight"}
    assert "board.jsonl names another namespace, 'h3'" in report["warnings"][0]


async def test_a_ledger_can_be_piped_in(operator):
    process = await operator.spawn("check", "--events", "-", stdin=PIPE)
    printed, said = await process.communicate(json.dumps([event(1), event(2)]).encode("utf-16"))

    assert (ticks_of(json.loads(printed), "gaps"), said, process.returncode) == (
        [1, 2],
        b"h3: 2 gaps in 2 ticks; no narration of tick 1-2\nVERDICT: FAILED\n",
        1,
    )


@pytest.mark.parametrize(
    ("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")]
)
async def test_one_check_covers_a_fleet(operator, brain, tmp_path, encoding, newline):
    brain.api_keys = ["key-one", "key-two"]
    operator.ledger(1, 2, 3)
    narrate(brain, 2, 3, family="/project/h3/tick/{}")
    brain.seed("hilo", "/tick/7", "there")
    (tmp_path / "hilo.jsonl").write_text(json.dumps(event(7)))
    (tmp_path / "h3.key").write_text("key-one\n")
    (tmp_path / "fleet.toml").write_text(f'api = "{brain.url}"\n{FLEET}', encoding, newline=newline)
    check = ("check", "--config", tmp_path / "fleet.toml")
    env = {"H3_EVENTS": str(operator.events), "DUCKBRAIN_API_KEY": "key-two"}

    result = await operator.bare(*check, env=env)

    assert (result.exit_code, result.report["verdict"]) == (1, "FAILED")
    assert list(map(statuses, result.report["projects"])) == [{2: "present", 3: "misfiled"}, {7: "present"}]
    keys = {(seen.query["namespace"], seen.headers["X-API-Key"]) for seen in brain.requests if seen.is_read}
    assert keys == {("h3", "key-one"), ("hilo", "key-two")}
    assert (await operator.bare(*check, "-n", "h3", "--accept", "{prefix}{tick}")).exit_code == 0


async def test_the_example_has_h3s_policy(operator, brain):
    operator.ledger(427, 428)
    narrate(brain, 427, 428, family="/project/h3/tick/{}")

    report = await operator.run("check", "--config", ROOT / "examples" / "fleet.toml", status=1)

    assert report["gaps"] == [{"tick": 428, "key": "/tick/428", "wrong_key_for_tick": "/project/h3/tick/428"}]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "give -n NAMESPACE"),
        ('[project]\nnamespace = "h3"', "in double brackets"),
        ('[[project]]\nevents = "e"', "needs a namespace"),
        ('[[project]]\nnamespace = "a"\n' * 2, "[[project]] 2 of"),
        ('[[project]]\nnamespace = "a"\n[[project]]\nnamespace = "b"', "'a' needs `events`"),
        ('[[project]]\nnamespace = "../a"', "not a plain folder name"),
        ('[[project]]\nnamespace = "a"\nevent = "e"', "no such setting"),
        ('[[project]]\nnamespace = "a"\nkey_template = "/tick/N"', "must have {tick}"),
        ('[[project]]\nnamespace = "a"\nfrom_tick = true', "a string or a number"),
        ('[[project]]\nnamespace = "a"\napi_key_file = "none"', "cannot read the key file"),
        ('[[project]]\nnamespace = "a"\napi_key_file = "fleet.toml"', "must hold the API key alone"),
    ],
)
async def test_a_faulty_config_file_gets_a_message(operator, tmp_path, text, cause):
    (tmp_path / "fleet.toml").write_text(text)
    result = await operator.bare("check", "--api", operator.api, "--config", tmp_path / "fleet.toml")

    assert (result.exit_code, cause in result.stderr) == (2, True), result.stderr


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        *((["--ticks", text], "not a tick or a range") for text in ("9-1", "1,,2", "x", "0", "1" * 30)),
        (["--key-template", "tick/{tick}"], "must start with /"),
        (["--key-template", "/{name}/{tick}"], "other than"),
        (["--accept", "/t/{tick}@x"], "not a tick or a range"),
        (["--repo", "."], "not both"),
        (["-n", ""], "is empty"),
    ],
)
async def test_a_faulty_flag_gets_a_message(operator, brain, flags, cause):
    assert cause in await operator.run("reconcile", *flags, status=2)
    assert brain.requests == []


async def test_closed_output_leaves_the_exit_status_as_it_is(operator, brain):
    operator.ledger(1)
    narrate(brain, 1)
    command = (sys.executable, "-m", "proxy", *operator.arguments("check"))
    process = await asyncio.create_subprocess_exec("sh", "-c", 'exec "$@" >&- 2>&-', "sh", *command, cwd=ROOT)

    assert await process.wait() == 0


def read_to_the_end(terminal):
    shown = b""
    with suppress(OSError):  # how Linux ends a terminal's output
        while chunk := os.read(terminal, 65536):
            shown += chunk
    os.close(terminal)
    return shown.decode()


async def test_a_terminal_gets_the_verdict_first_and_last_and_a_next_command_that_works(operator, brain):
    operator.ledger(1, event(2, {"content": "[red]\x1b[2J it", "duckbrain_tick_key": "/tick/2"}), 4)
    narrate(brain, 1, 4)
    narrate(brain, 2, family="/tick/{}/\x1b[2J")
    terminal, device = os.openpty()
    await operator.spawn("check", "--max-writes", "0", stdout=device)
    os.close(device)

    shown = await asyncio.to_thread(read_to_the_end, terminal)

    lines = [" ".join(line.split()) for line in re.sub(r"\x1b\[\d+m", "", shown).splitlines()]
    assert (lines[0], lines[-1], "\x1b" in "".join(lines)) == (
        "FAILED h3: 1 gap in 4 ticks",
        "VERDICT: FAILED",
        False,
    )
    for line in (
        "1 #X.#",
        "/tick/{tick} 2 ticks 1-4",
        r"[red]\x1b[2J it",
        "2 line 2 duckbrain_tick_key /tick/2",
    ):
        assert line in lines
    result = await operator.bare(*shlex.split(lines[lines.index("Next") + 1])[1:])
    assert ticks_of(result.report, "backfilled") == [2]


async def test_a_long_ledger_gives_a_short_report_that_still_shows_a_lone_gap(operator, brain, monkeypatch):
    monkeypatch.setenv("NO_COLOR", "1")
    operator.ledger(1, 5000, 9000)
    narrate(brain, 1, 9000)

    lines = render(await operator.run("check", status=1), "check").splitlines()

    assert len(lines) < 30
    assert "".join(lines).count("X") == 2  # in the strip and in its legend


async def test_a_path_that_the_locale_cannot_spell_gets_a_message(operator, tmp_path):
    (tmp_path / "fleet.toml").write_text('[[project]]\nnamespace = "h3"\nstore = "café"', "utf-8")
    ascii_only = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}

    process = await operator.spawn("check", "--config", tmp_path / "fleet.toml", env=ascii_only)

    assert b"this locale cannot spell" in (await process.communicate())[1]


async def test_a_dry_run_ends_with_the_count_and_a_command_that_fills_the_gaps(operator, brain, monkeypatch):
    operator.ledger(1, 2, 3)
    narrate(brain, 1)

    result = await operator.bare(*operator.arguments("reconcile", "--max-writes", "1"))

    said, command = result.stderr.splitlines()
    assert (result.exit_code, result.report["verdict"]) == (0, "FAILED")
    assert said == "Found 2 gaps. Nothing was written. To fill them, run:"
    with monkeypatch.context() as terminal:
        terminal.setattr(sys.modules["proxy.cli.reconcile"], "_wants_json", lambda _: False)
        text = (await operator.bare(*operator.arguments("reconcile", "--max-writes", "1"))).stdout
    assert ("FAILED" in text, text.splitlines()[-2:]) == (False, [said, command])
    assert ticks_of((await operator.bare(*shlex.split(command)[1:])).report, "backfilled") == [2, 3]


async def test_a_dry_run_offers_no_command_for_gaps_that_it_would_leave(operator, brain):
    operator.ledger(1, 2, 3)
    narrate(brain, 1, 2)
    narrate(brain, 3, family="/ticks/{}")

    result = await operator.bare(*operator.arguments("reconcile"))

    assert result.stderr.endswith("Found 1 gap. --apply would not fill it; the report says why.\n")
