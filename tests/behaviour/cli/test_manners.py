"""What holds for the commands as programs in a shell."""

import json
import os
import shutil
import subprocess
import sys
from importlib.metadata import version

import pytest

from outbox.entry import State
from outbox.files import OutboxError, beside
from outbox.store import Database
from tests.behaviour.cli.test_inspecting import as_process
from tests.entries import add
from tests.harness import ROOT

MENDING = ["retry --all", "discard --all --reason x", "pause", "resume", "prune", "backup {}", "export"]


def test_the_version_is_the_packages(run):
    assert run("--version").stdout == f"duckbrain-proxy {version('duckbrain-proxy')}\n"


@pytest.mark.parametrize("command", MENDING)
def test_no_command_makes_an_outbox(run, tmp_path, command):
    result = run("outbox", *command.format(tmp_path / "copy").split())

    assert result.exit_code == 3
    assert "there is no outbox at" in result.stderr
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("command", [*(f"outbox {each}" for each in MENDING), "--version", "--help", ""])
def test_a_closed_pipe_ends_the_command_quietly(edits, tmp_path, command):
    add(edits, State.PARKED)
    completing = {} if command else {"_DUCKBRAIN_PROXY_COMPLETE": "zsh_source"}
    reading, writing = os.pipe()
    os.close(reading)
    with os.fdopen(writing) as pipe:
        result = as_process(command.format(tmp_path / "copy"), stdout=pipe, **completing)
    assert (result.returncode, result.stderr) == (1, "")


@pytest.mark.parametrize(
    "command",
    ["retry --all", "discard --all --reason {}", "export", "backup /{}/copy", "show {}x", "pause {}"],
)
def test_control_characters_are_escaped(run, edits, command):
    text = "a\x1b[2J\x9b\x07\u202eb"
    add(edits, State.PARKED, text, namespace=text, cause=text)

    output = run("outbox", *(word.format(text) for word in command.split())).output

    assert "[2J" in output
    assert output.replace("\n", "").isprintable()


@pytest.mark.parametrize("command", ["list --all", "list --json", "export"])
def test_a_command_blocked_on_a_pipe_does_not_let_the_wal_grow(edits, path, command):
    edits._db.execute("BEGIN")
    for number in range(1200):
        add(edits, key=f"/{number}/{'k' * 1000}")
    edits._db.execute("COMMIT")
    arguments = [sys.executable, "-m", "proxy", "outbox", *command.split()]
    with subprocess.Popen(arguments, cwd=ROOT, stdout=subprocess.PIPE) as process:
        first = process.stdout.read(1)  # the rest is far more than a pipe holds
        add(edits, key="/meanwhile")

        # It waits for readers, and empties the WAL only if none holds on to an earlier moment.
        edits._db.execute("PRAGMA busy_timeout = 30000")
        edits._db.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchall()

        assert process.poll() is None
        assert beside(path, "-wal").stat().st_size == 0
        assert (first + process.stdout.read()).count(b"k" * 1000) == 1200


def test_a_command_that_fails_halfway_says_what_it_did(run, edits, monkeypatch):
    for number in range(60):
        add(edits, State.PARKED, f"/{number}")

    def fail(*_):
        raise OutboxError("the disk is full")

    monkeypatch.setattr(Database, "give_way", lambda _: monkeypatch.setattr(Database, "commit", fail))
    result = run("outbox", "discard", "--all", "--reason", "x", "--json")

    report, counts = json.loads(result.stdout), edits.counts()
    assert result.exit_code == 1
    assert len(report["discarded"]) == counts[State.DISCARDED] > 0
    assert [each["why"] for each in report["left"]] == ["the disk is full"] * counts[State.PARKED]


@pytest.mark.skipif(not shutil.which("bash"), reason="bash is not installed")
def test_bash_completes_commands_flags_states_and_files(tmp_path):
    program = tmp_path / "duckbrain-proxy"
    program.write_text(f'#!/bin/sh\nexec "{sys.executable}" -m proxy "$@"\n')
    program.chmod(0o755)
    script = """
        eval "$(_DUCKBRAIN_PROXY_COMPLETE=bash_source duckbrain-proxy)"
        compopt() { COMPREPLY=("$@"); }  # the real one works only at a prompt
        tab() {
            COMP_WORDS=(duckbrain-proxy "$@") COMP_CWORD=$# COMPREPLY=()
            _duckbrain_proxy_completion duckbrain-proxy
            echo "${COMPREPLY[*]}"
        }
        tab outbox re; tab outbox retry --f; tab outbox list --state pa; tab status --outbox ""
    """
    env = os.environ | {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    done = subprocess.run(["bash", "-c", script], cwd=ROOT, env=env, capture_output=True, text=True)
    if "not supported for Bash versions" in done.stderr:
        pytest.skip("completion needs bash 4.4")

    assert done.stdout.splitlines() == ["resume retry", "--force", "parked", "-o default"], done.stderr
