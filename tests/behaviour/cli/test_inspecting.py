"""What holds for every command that only looks."""

import os
import subprocess
import sys

import pytest

from outbox.entry import State
from outbox.store import Database
from tests.entries import REQUEST, add
from tests.harness import ROOT

pytestmark = pytest.mark.parametrize("command", ["status", "outbox list", "outbox show 1"])


def as_process(command, *, python=(), stdout=subprocess.PIPE, **env):
    return subprocess.run(
        [sys.executable, *python, "-m", "proxy", *command.split()],
        cwd=ROOT,
        env=os.environ | {"PYTHONUNBUFFERED": "", **env},
        stdout=stdout,
        stderr=subprocess.PIPE,
        encoding="latin-1",
    )


def test_no_outbox_is_created(run, command, tmp_path):
    result = run(*command.split())

    assert (result.exit_code, result.stdout) == (3, "")
    assert "there is no outbox at" in result.stderr
    assert list(tmp_path.iterdir()) == []


def test_a_stopped_outbox_is_read_and_not_changed(run, command, path):
    database = Database(path, secret=None, lead=True, lock_wait=5)
    database.commit([lambda edits: add(edits, State.CONFIRMED)])
    database.close()
    before = path.read_bytes()

    result = run(*command.split())

    assert result.exit_code == 0
    assert "confirmed" in result.stdout
    assert path.read_bytes() == before


def test_a_damaged_outbox_gives_one_message_and_exits_3(run, command, path):
    Database(path, secret=None, lead=False, lock_wait=5).close()
    path.write_bytes(path.read_bytes()[:5000])
    result = run(*command.split())

    assert result.exit_code == 3
    assert result.stderr.startswith(f"Error: cannot use the outbox {path}: the file is damaged")


@pytest.mark.parametrize("form", [[], ["--json"]])
def test_control_characters_are_escaped_and_the_credential_is_not_shown(run, edits, command, form):
    text = "a\x1b[2J\x9b\r\x07\0\u202eb"
    request = REQUEST._replace(target=text, body=text.encode())
    add(edits, State.PARKED, text, namespace=text, cause=text, request=request, sealed=b"sealed-bytes")

    output = run(*command.split(), *form).stdout

    assert output.replace("\n", "").isprintable()
    assert (r"a\u001b[2J" if form else r"a\x1b[2J\x9b\r\x07\x00\u202eb") in output
    assert "sealed" not in output


def test_the_slow_libraries_are_not_imported(edits, command):
    add(edits, State.CONFIRMED)
    result = as_process(command, python=["-X", "importtime"])
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}

    assert result.returncode == 0
    assert "sqlite3" in imported
    assert not imported & {"aiohttp", "aiosqlite", "asyncio", "cryptography", "rich", "structlog"}
    if command == "status":
        assert not imported & {"email", "hashlib", "orjson", "tempfile"}


def test_what_the_locale_cannot_show_is_escaped(edits, command):
    add(edits, State.PARKED, cause="🦆")
    result = as_process(command, PYTHONIOENCODING="latin-1")
    assert result.stderr == ""
    assert r"\U0001f986" in result.stdout


def test_a_closed_pipe_ends_the_command_quietly(edits, command):
    add(edits, State.CONFIRMED)
    reading, writing = os.pipe()
    os.close(reading)
    with os.fdopen(writing) as pipe:
        result = as_process(command, stdout=pipe)
    assert (result.returncode, result.stderr) == (1, "")


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has /dev/full")
def test_output_to_a_full_disk_is_not_blamed_on_the_outbox(edits, command):
    add(edits, State.CONFIRMED)
    with open("/dev/full", "w") as full:  # noqa: PTH123
        result = as_process(command, stdout=full)
    assert result.returncode == 3
    assert result.stderr == "Error: cannot write the output: No space left on device\n"
