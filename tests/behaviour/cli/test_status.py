"""`status`."""

import json
import shlex
import time

import pytest

from outbox.entry import Cause, Code, State
from outbox.files import leader_lock
from outbox.queries import Queries
from outbox.watched import Watched
from proxy.duckbrain.address import parse_address
from proxy.health import diagnosis
from tests import wire
from tests.entries import add


def ago(seconds):
    return time.time() - seconds


def test_an_empty_outbox_is_fine(run, edits):
    result = run("status")
    assert result.exit_code == 0
    assert result.stdout.startswith("OK: nothing is open or parked.")
    assert "never" in result.stdout


@pytest.mark.parametrize(
    ("state", "age", "status"),
    [
        (State.PENDING, 1, 0),
        (State.PENDING, 61, 1),
        (State.UNKNOWN, 61, 1),
        (State.POSTED, 61, 1),
        (State.PARKED, 1, 1),
        (State.CONFIRMED, 61, 0),
        (State.REJECTED, 61, 0),
        (State.DISCARDED, 61, 0),
    ],
)
def test_only_a_parked_or_overdue_entry_exits_1(run, edits, state, age, status):
    add(edits, state, at=ago(age))
    text, as_json = run("status"), run("status", "--json")

    assert (text.exit_code, as_json.exit_code) == (status, status)
    assert text.stdout.startswith("NOT OK" if status else "OK")
    assert json.loads(as_json.stdout)["ok"] is not bool(status)


def test_json_has_every_count_the_oldest_open_entry_and_the_last_confirmation(run, edits):
    edits.keep_setting("upstream", "unix:/brain.sock")
    add(edits, State.CONFIRMED, at=86400.0)
    add(edits, State.POSTED, "/oldest")
    add(edits, State.PENDING), add(edits, State.PENDING)

    report = json.loads(run("status", "--json").stdout)

    assert report["counts"] == dict.fromkeys(State, 0) | {"confirmed": 1, "posted": 1, "pending": 2}
    assert (report["oldest_open"]["key"], report["upstream"]) == ("/oldest", "unix:/brain.sock")
    assert report["last_confirmed_at"] == "1970-01-02T00:00:00.000Z"


def test_the_advice_depends_on_whether_the_proxy_runs(run, edits, path):
    add(edits, State.UNKNOWN, at=ago(600), cause="an odd cause")
    stopped = run("status").stdout
    with leader_lock(path):
        running = run("status").stdout
        assert json.loads(run("status", "--json").stdout)["running"]

    assert "1 entry is open, the oldest for 10m" in stopped
    assert "or run `duckbrain-proxy serve" in stopped
    assert "Why: an odd cause" in running
    assert "outbox show 1" in running
    assert "not running" not in running


def test_overdue_and_parked_entries_are_both_reported(run, edits):
    add(edits, State.PARKED, cause="DuckBrain refused it"), add(edits, State.PARKED), add(edits)
    overdue, parked = json.loads(run("status", "--json").stdout)["problems"]

    assert overdue["what"].startswith("1 entry is open")
    assert (parked["what"], parked["cause"]) == ("2 entries are parked", "entry 1: DuckBrain refused it")


def test_a_full_disk_is_warned_of_and_not_called_ok(run, edits, monkeypatch):
    monkeypatch.setattr(diagnosis, "has_room", lambda _: False)
    result = run("status")

    assert result.stdout.startswith("Warning: the outbox's disk is full")
    assert (result.exit_code, "OK" in result.stdout) == (0, False)


@pytest.mark.parametrize(
    ("reply", "advice"),
    [
        (None, "Start DuckBrain"),
        (
            b"HTTP/1.1 429 Slow\r\nRetry-After: 60\r\nContent-Length: 0\r\n\r\n",
            "raise DuckBrain's --rate-limit",
        ),
    ],
    ids=["down", "throttled"],
)
async def test_the_advice_fits_the_causes_that_a_proxy_records(
    run, idle_rig, brain, monkeypatch, reply, advice
):
    monkeypatch.setattr(diagnosis, "_OVERDUE", 0)
    await brain.stop()
    async with wire.Scripted() as upstream:
        upstream.replies = [reply]
        rig = await idle_rig.start(
            upstream=parse_address(upstream.url if reply else brain.url), deadline=0.05
        )
        await rig.post()
        await rig.until(lambda entries: entries and entries[0].cause)

        assert advice in run("status", "--outbox", rig.settings.outbox).stdout


@pytest.mark.parametrize(
    ("project", "words"),
    [
        (Watched("h3", 300, 600, False), "has not been compared with DuckBrain yet"),
        (Watched("h3", 300, 600, False, census_at=1, gaps=2), "0 overdue (a gap is overdue 10m"),
    ],
)
def test_a_watch_is_described_in_plain_words(run, edits, monkeypatch, project, words):
    monkeypatch.setattr(Queries, "watched", lambda _: [project])

    assert words in run("status").stdout


@pytest.mark.parametrize("last", [Code.ATTEMPTS_SPENT, Code.REMOVED, Code.FROM_BACKUP, Code.NOWHERE])
def test_advice_for_many_parked_entries_sends_none_that_needs_a_look_first(run, edits, last):
    for number, code in enumerate([Code.ATTEMPTS_SPENT] * 20 + [last]):
        add(edits, State.PARKED, f"/tick/{number}", cause=Cause(code, "a cause"))
    [problem] = json.loads(run("status", "--json").stdout)["problems"]
    retry = next(each for each in problem["advice"].split("`") if "outbox retry" in each)

    assert run(*shlex.split(retry)[1:]).exit_code == 0

    assert edits.entry(20).is_open
    assert edits.entry(21).is_open is (last is Code.ATTEMPTS_SPENT)
