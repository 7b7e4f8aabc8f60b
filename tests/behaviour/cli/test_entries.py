"""`outbox list` and `outbox show`."""

import base64
import gzip
import json
import time

import pytest

from outbox.entry import State
from outbox.records import Verdict
from tests.entries import REQUEST, add


@pytest.fixture
def listed(run):
    return lambda *flags: [each["id"] for each in json.loads(run("outbox", "list", "--json", *flags).stdout)]


@pytest.fixture
def shown(run):
    return lambda *arguments: json.loads(run("outbox", "show", "--json", *arguments).stdout)


def test_an_empty_listing_says_so(run, listed, edits):
    assert run("outbox", "list").stdout == "No entry matches.\n"
    assert listed() == []


def test_a_listing_has_the_facts_of_each_entry(run, edits):
    add(edits, State.CONFIRMED, at=time.time() - 7300, cause=None)
    [entry] = json.loads(run("outbox", "list", "--json").stdout)
    facts = {"id": 1, "state": "confirmed", "namespace": "h3", "key": "/tick/1"}

    assert entry.items() >= {**facts, "memory_id": "memory-1", "attempts": 1, "cause": None}.items()
    assert run("outbox", "list").stdout.splitlines()[1].split() == ["1", "confirmed", "2h", "h3", "/tick/1"]


@pytest.mark.parametrize(
    ("flags", "ids"),
    [
        ("--state parked", [2]),
        ("--state open", [3, 4]),
        ("--state CONFIRMED --state posted", [1, 4]),
        ("-n other", [2]),
        ("--prefix /a_", [3]),
        ("--older-than 90m", [1, 2]),
        ("--since 90m", [3, 4]),
        ("--older-than 30m --since 1d -n h3", [3]),
        ("--limit 2 -n h3", [3, 4]),
    ],
)
def test_flags_narrow_the_listing(listed, edits, flags, ids):
    add(edits, State.CONFIRMED, "/ab", at=time.time() - 200_000)
    add(edits, State.PARKED, "/b", at=time.time() - 7200, namespace="other")
    add(edits, State.PENDING, "/a_b", at=time.time() - 3600)
    add(edits, State.POSTED, "/c", at=time.time())
    assert listed(*flags.split()) == ids


def test_a_listing_is_never_cut_silently(run, listed, edits):
    for _ in range(1100):
        add(edits)
    table, limited = run("outbox", "list"), run("outbox", "list", "--json", "--limit", 5)

    assert listed() == list(range(1, 1101))
    assert len(run("outbox", "list", "--all").stdout.splitlines()) == 1101
    assert [line.split()[0] for line in table.stdout.splitlines()[1:]] == list(map(str, range(1051, 1101)))
    assert "Only the newest 50" in table.stderr
    assert "Only the newest 5 " in limited.stderr
    assert run("outbox", "list", "--limit", 1100).stderr == ""


@pytest.mark.parametrize("flags", ["--state lost", "--limit 0", "--limit 1 --all", "--since x", "-n \udcff"])
def test_bad_usage_exits_2(run, edits, flags):
    assert run("outbox", "list", *flags.split()).exit_code == 2


@pytest.mark.parametrize("name", ["2", "memory-2", "/tick/2"])
def test_show_finds_an_entry_by_id_memory_id_or_key(run, shown, edits, name):
    for tick in (1, 2, 20):
        add(edits, State.CONFIRMED, f"/tick/{tick}", cause=None)

    entry, text = shown(name), run("outbox", "show", name).stdout

    assert (entry["id"], entry["body"], entry["target"]) == (2, REQUEST.body.decode(), REQUEST.target)
    assert [event["action"] for event in entry["history"]] == ["record", "send", "accept", "confirm"]
    assert REQUEST.body.decode() in text
    assert text.splitlines()[-1].split() == ["1970-01-01T00:16:40.000Z", "confirm", "confirmed"]


def test_a_key_shows_its_latest_entry_and_names_the_earlier(run, shown, edits):
    add(edits, State.REJECTED), add(edits, namespace="other"), add(edits)

    assert (shown("/tick/1")["id"], shown("/tick/1")["earlier"]) == (3, [2, 1])
    assert shown("/tick/1", "-n", "other")["id"] == 2
    assert run("outbox", "show", "/tick/1").stdout.endswith("2 (pending, other), 1 (rejected, h3)\n")


@pytest.mark.parametrize(("count", "more"), [(11, False), (12, True)])
def test_show_says_when_there_are_more_earlier_entries_than_it_names(run, shown, edits, count, more):
    for _ in range(count):
        add(edits)
    assert (len(shown("/tick/1")["earlier"]), shown("/tick/1")["has_more_earlier"]) == (10, more)
    assert run("outbox", "show", "/tick/1").stdout.endswith("...\n") is more


@pytest.mark.parametrize("name", ["2", "9" * 30, "/tick", "\N{SUPERSCRIPT ONE}"])
def test_show_exits_1_for_a_name_that_nothing_has(run, edits, name):
    add(edits)
    result = run("outbox", "show", name)
    assert (result.exit_code, result.stdout) == (1, "")
    assert f"no entry has the id, memory id or key '{name}'" in result.stderr


@pytest.mark.parametrize(
    ("headers", "body", "text"),
    [
        ({"Content-Encoding": "gzip"}, gzip.compress("café".encode()), "café"),
        ({"Content-Type": "application/json; charset=utf-16"}, "café".encode("utf-16"), "café"),
        ({"Content-Encoding": "gzip"}, b"caf\xe9", "caf\ufffd"),
    ],
    ids=["gzip", "utf-16", "broken"],
)
def test_show_gives_the_body_as_text_and_as_its_exact_bytes(shown, edits, headers, body, text):
    add(edits, request=REQUEST._replace(headers=(*headers.items(), *REQUEST.headers), body=body))
    assert (shown(1)["body"], base64.b64decode(shown(1)["body_base64"])) == (text, body)


def test_joiners_and_spaces_are_text_and_are_not_escaped(run, edits):
    text = "\U0001f469\u200d\U0001f4bb 10\u00a0km \u0645\u06cc\u200c\u0631\u0648\u0645"
    add(edits, key=f"/{text}\u200f\u2066\u2028")

    assert rf"/{text}\u200f\u2066\u2028" in run("outbox", "list").stdout


def test_content_that_its_json_escapes_is_shown_as_text(run, edits):
    content = "\U0001f469\u200d\U0001f4bb 10\u00a0km\n\x1b[2J"
    add(edits, request=REQUEST._replace(body=json.dumps({"content": content}).encode()))
    add(edits)

    assert f"\nContent\n{content[:-4]}\\x1b[2J\n\nBody\n" in run("outbox", "show", 1).stdout
    assert "Content" not in run("outbox", "show", 2).stdout


def test_an_entry_says_what_has_befallen_its_record(run, shown, edits):
    records = edits.records
    for number, verdict in enumerate(
        [Verdict.LOST, Verdict.UNCLEAR, Verdict.WRITTEN_OFF, None, None], start=1
    ):
        add(edits, State.CONFIRMED, f"/tick/{number}")
        records.keep_verdict([number], verdict, "a_reason", "a cause")
    records.note_restored([4], at=time.time())

    listed = json.loads(run("outbox", "list", "--json").stdout)

    assert [each["record"] for each in listed] == ["lost", "unclear", "written_off", "restored", None]
    assert run("outbox", "list").stdout.splitlines()[3].endswith("/tick/3  record written off; a cause")
    assert shown("1")["record"] == "lost"
    assert ["record", "restored"] in map(str.split, run("outbox", "show", "4").stdout.splitlines())
