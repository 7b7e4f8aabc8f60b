"""A ledger gives the same ticks however it was saved, and what cannot be placed is named."""

import base64
import json
import os

import pytest
from hypothesis import given
from hypothesis import strategies as st

from proxy.duckbrain.files import DEEPEST, LARGEST_OBJECT
from proxy.reconcile.ledger import LedgerError, parse_ledger, read_ledger
from tests.behaviour.reconcile.helpers import event

ROWS = [event(1, {"text": 'é 🦆 "{" \u2028'}), event(2) | {"detail": {"a": [{"tick": 9}, {}]}}, event(3)]
LINES = [json.dumps(row, ensure_ascii=False) for row in ROWS]
CLEAN = "\n".join(LINES) + "\n"
SAVED = {
    **{name: CLEAN.encode(name) for name in ("utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")},
    "crlf": CLEAN.replace("\n", "\r\n").encode(),
    "cr": CLEAN.replace("\n", "\r").encode(),
    "blank lines": CLEAN.replace("\n", " \n\n\t\n").encode(),
    "no final newline": CLEAN.strip().encode(),
    "fused": "".join(LINES).encode(),
    "joined files": b"".join(f"{line}\n".encode("utf-8-sig") for line in LINES),
    "pretty": "\n".join(json.dumps(row, indent=2) for row in ROWS).encode(),
    "array": json.dumps(ROWS).encode(),
    "array by line": ("[\n" + ",\n".join(LINES) + "\n]\n").encode(),
    "pretty array": json.dumps(ROWS, indent=4).replace("\n", "\r\n").encode("utf-16"),
}


def parse(*rows):
    return parse_ledger("\n".join(row if isinstance(row, str) else json.dumps(row) for row in rows).encode())


@pytest.mark.parametrize("form", SAVED)
def test_every_ordinary_way_of_saving_gives_the_same_events(form):
    ledger = parse_ledger(SAVED[form])

    assert [row for tick in ledger.ticks for row in ledger.events(tick)] == ROWS
    assert (ledger.rows, ledger.unreadable) == (3, [])


@pytest.mark.parametrize(
    ("row", "tick"),
    [
        ({"tick_number": 5, "tick": 6}, 5),
        ({"tick_number": "5"}, 5),
        ({"tick_number": 5.0}, 5),
        ({"tick_number": None, "tick": 5, "detail": '{"tick": 6}'}, 5),
        ({"event": "audit", "tick": "h3-2026-08-20-05-01-03", "detail": {"tick": "5"}}, 5),
        ({"action": "audit", "detail": '{"tick_number": 5}'}, 5),
        ({"event_type": "audit", "detail": json.dumps(json.dumps({"tick": 5}))}, 5),
        ({"event_type": "audit", "detail": base64.b64encode(b'{"tick": 5, "a": "???>>>"}').decode()}, 5),
        ({"event_type": "audit", "detail": base64.b64encode(json.dumps('{"tick": 5}').encode()).decode()}, 5),
        ({"tick_number": 5, "score": float("nan"), "note": "\ud83d"}, 5),
        *(({"tick_number": value}, None) for value in (0, -5, True, 5.5, "٥", [5])),  # noqa: RUF001
        ({"event_type": "audit", "detail": "Indeed tick 5"}, None),
    ],
)
def test_the_first_usable_tick_counts(row, tick):
    ledger = parse(event(1), row)

    assert ([*ledger.ticks], ledger.without_tick) == (([1, tick], []) if tick else ([1], [2]))
    assert all(ledger.ticks.values())


@pytest.mark.parametrize(
    ("more", "is_event"),
    [
        *(({name: "Board_move"}, True) for name in ("kind", "type", "category", "board", "board_id", "card")),
        ({"event_type": "anything"}, True),
        ({"kind": "heartbeat"}, False),
        ({}, False),
    ],
)
def test_a_row_of_the_older_shape_must_say_that_it_is_a_board_event(more, is_event):
    assert bool(parse({"tick": 5, **more}).ticks[5]) == is_event


@pytest.mark.parametrize(
    "detail", [{"key": "/a/5"}, '{"key": "/a/5"}', base64.b64encode(b'{"key":"/a/5"}').decode()]
)
def test_a_named_key_is_found_in_any_encoding(detail):
    assert parse({"tick_number": 5, "detail": detail}).named_keys == {5: ["/a/5"]}


WRAPPINGS = [json.dumps, lambda text: base64.b64encode(text.encode()).decode()]


@given(st.sampled_from(["key", r"\u006bey"]), st.lists(st.sampled_from(WRAPPINGS), max_size=3))
def test_a_named_key_is_found_under_any_wrapping_that_its_tick_is(name, wrappings):
    detail = f'{{"tick": 5, "{name}": "/a/5"}}'
    for wrap in wrappings:
        detail = wrap(detail)
    ledger = parse(event(1), {"action": "audit", "detail": detail})

    assert ledger.named_keys == {tick: ["/a/5"] for tick in ledger.ticks if tick == 5}


@pytest.mark.parametrize("torn", LINES)
@pytest.mark.parametrize("glue", ["", "\n"])
def test_a_line_torn_anywhere_hides_no_other_row_and_invents_none(torn, glue):
    for cut in range(1, len(torn)):
        ledger = parse(event(4), torn[:cut] + glue + json.dumps(event(5)) + json.dumps(event(6)), event(7))

        assert (list(ledger.ticks), [flaw.line for flaw in ledger.unreadable]) == ([4, 5, 6, 7], [2]), torn[
            :cut
        ]


@given(st.lists(st.sampled_from([*'{}[]":,\\ \0a1', '{"a":', LINES[1]]), max_size=30).map("".join))
def test_no_damage_on_one_line_touches_the_others(damage):
    ledger = parse(event(4), damage, event(5), event(6))

    assert {4, 5, 6} <= set(ledger.ticks)
    assert {flaw.line for flaw in ledger.unreadable} <= {2}


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b"<<<<<<< HEAD", "is torn or is not a JSON object"),
        (b"42", "is torn or is not a JSON object"),
        (b"\0" * 100, "is torn or is not a JSON object"),
        (b"{'tick_number': 2}", "is not valid JSON"),
        ('{"tick_number": 2, "detail": "é"}'.encode("cp1252"), "is not UTF-8 or UTF-16 text"),
        (b"[", "opens an array that is never closed"),
        (b'{"a":' * 100_000, f"is nested over {DEEPEST} levels deep"),
        (b'{"a":"%s"}' % (b"x" * LARGEST_OBJECT), "holds an object of over 16 MiB"),
        (b'{"tick_number": 20260820}', "has the tick number 20260820, far from all others"),
        (b'{"tick_number": 1e300}', "has a tick number that is too large"),
    ],
    ids=lambda each: each[:30] if isinstance(each, str) else "",
)
def test_what_cannot_be_placed_is_named_by_its_line(line, cause):
    ledger = parse_ledger(b"\n".join([LINES[0].encode(), b"", line, LINES[2].encode()]))

    assert (ledger.unreadable, ledger.stretches) == ([(3, cause)], [range(1, 4)])


def test_lines_are_counted_through_pretty_objects():
    assert parse(json.dumps(event(1), indent=1), "oops", {}).unreadable[0].line == 7


def test_a_jump_between_two_runs_of_ticks_is_not_counted_as_idle():
    assert parse(*map(event, (1, 2, 3, 50_001, 50_002, 50_003))).stretches == [
        range(1, 4),
        range(50_001, 50_004),
    ]


def test_times_in_the_place_of_ticks_are_refused():
    with pytest.raises(LedgerError, match="not numbers of ticks"):
        parse(*(event(1_700_000_000 + hour * 3600) for hour in range(500)))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_the_header_is_read_however_it_was_saved(tmp_path, encoding):
    (tmp_path / "events.jsonl").write_text(CLEAN)
    (tmp_path / "board.jsonl").write_text(
        json.dumps({"namespace": "h3", "ticks_total": "4"}, indent=2), encoding
    )

    assert read_ledger(tmp_path / "events.jsonl").header[:2] == ("h3", 4)


def test_a_ledger_that_is_rewritten_during_the_read_is_read_again(tmp_path, monkeypatch):
    path, fstat = tmp_path / "events.jsonl", os.fstat
    path.write_text(LINES[0])
    versions = [CLEAN, None]

    def rewrite_after_the_read(descriptor):
        if versions and (text := versions.pop()):
            path.write_text(text)
        return fstat(descriptor)

    monkeypatch.setattr(os, "fstat", rewrite_after_the_read)

    assert list(read_ledger(path).ticks) == [1, 2, 3]


@pytest.mark.parametrize("junk", ["junk", "{", "{}", '{"a": 1}', "[1]"])
def test_a_file_of_junk_is_refused_with_the_limit(junk):
    assert list(parse(event(1), *[junk] * 3).ticks) == [1]
    with pytest.raises(LedgerError, match="has over 1,000 lines that are no rows"):
        parse(event(1), *[junk] * 1001)


def test_empty_lines_are_no_junk_and_are_counted():
    assert parse(event(1), *["", " ", "[] []", ",", "[", "]"] * 1000, "oops").unreadable[0].line == 6002


def test_the_zeros_of_a_crash_are_not_taken_for_an_encoding():
    assert list(parse_ledger(bytes(10) + CLEAN.encode()).ticks) == [1, 2, 3]
