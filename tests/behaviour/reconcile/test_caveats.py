"""A verdict says what it does not cover, and a backfill keeps all that its events say."""

import base64
import json
import sys

import pytest

from tests.behaviour.reconcile.helpers import event, narrate, run, statuses, write_ledger

NO_TICK = {"event_type": "task_completed", "detail": "raked the path"}
WRAPPED = base64.b64encode(b'{"tick": 9}').decode()


@pytest.mark.parametrize(
    ("rows", "header", "said"),
    [
        (
            [1, {"tick": 2, "type": "audit"}, 3],
            {},
            "tick 2 counts as never run, since its rows have no event_type",
        ),
        ([1, 2, 3, NO_TICK], {}, "not judged: 1 row with no tick and no run id (line 4)"),
        ([1, 2, NO_TICK | {"tick_number": "T-4"}, 3], {}, "1 row with no tick and no run id (line 3)"),
        ([run(1), 1, 2, 3], {}, "not judged: 1 run with no tick number"),
        ([1, 2, 3], {"ticks_total": 9}, "board.jsonl counts 9 ticks, so the ledger lacks the last 6"),
        ([1, 2, 3], {"ticks_total": 1}, "board.jsonl counts 1 tick, but the ledger goes on to tick 3"),
        ([2, 3], {"ticks_total": 3}, "not judged: ticks before 2"),
        ([1, 2, 3], {"ticks_total": 3, "last_tick": "2026-09-01 10:00:00"}, "a tick on 2026-09-01, later"),
        ([1, event(2, {"tick": 9}), 3], {}, "line 2 gives two tick numbers"),
        ([1, event(2) | {"tick": "9"}, 3], {}, "line 2 gives two tick numbers"),
        ([1, event(2) | {"detail": WRAPPED}, 3], {}, "line 2 gives two tick numbers"),
        ([1, run(1, tick_number=2), run(1, tick_number=3)], {}, "tick 2-3 shares its run id"),
        ([1, 2, 3, event(1, timestamp="2026-09-01 10:00:00")], {}, "tick 1 has rows that lie days apart"),
        (
            [1, 2, event(3, {"duckbrain": {"key": "/tick/2"}})],
            {},
            "tick 3 is said in the ledger to be narrated under another tick's key",
        ),
    ],
)
async def test_work_that_is_not_covered_or_is_told_two_ways_is_warned_of(operator, brain, rows, header, said):
    write_ledger(operator.events, rows, header)
    narrate(brain, 1, 3, *[2] * ("never run" not in said))

    [warning] = (await operator.run("check"))["warnings"]

    assert said in warning


async def test_a_sound_ledger_gets_no_warning(operator, brain):
    bootstrap = [event(0), {"tick": 0, "type": "setup"}, {"event_type": "board_migration", "detail": "moved"}]
    operator.ledger(*bootstrap, event(1, {"tick": "1"}), 2, 1, run(1, tick_number=3), run(1), ticks_total=3)
    narrate(brain, 1, 2, 3)

    assert (await operator.run("check"))["warnings"] == []


async def test_a_typed_row_about_a_task_is_a_board_event(operator, brain):
    operator.ledger(1, {"tick": 2, "type": "task_completed", "task_id": "G-2", "detail": "raked the path"}, 3)
    narrate(brain, 1, 3)

    assert statuses(await operator.run("check", status=1))[2] == "missing"


@pytest.mark.parametrize("name", ["worker_summary", "note", "title", "action", "a_name_of_its_own"])
@pytest.mark.parametrize(
    "detail", ['{"status": "complete"}', {"content": "its own text"}, "plain text", None]
)
async def test_a_backfill_keeps_the_prose_beside_the_detail(operator, brain, name, detail):
    operator.ledger(1, event(2) | {"detail": detail, name: "replaced the gate latch"})
    narrate(brain, 1)

    await operator.apply()

    content = json.loads(brain.posts[0].body)["content"]
    assert "replaced the gate latch" in content
    assert (detail["content"] if isinstance(detail, dict) else detail or "") in content


async def test_a_given_narration_keeps_the_prose_of_the_ticks_other_events(operator, brain):
    operator.ledger(1, event(2, {"content": "its own text"}, notes=["the pump leaks"]), event(2))
    narrate(brain, 1)

    await operator.apply()

    content = json.loads(brain.posts[0].body)["content"]
    assert content.split("\n\n") == ["its own text", "the pump leaks", "the work of tick 2"]


async def test_a_detail_that_is_nested_to_the_limit_gets_a_backfill_or_a_reason(operator, brain):
    detail = '{"content": "its own text", "attributes": {"deep": %s}}' % ("[" * 1020 + "]" * 1020)
    operator.ledger(1, event(2) | {"detail": detail})
    narrate(brain, 1)

    if sys.version_info < (3, 12):  # later ones can write it as JSON
        assert "too deeply" in (await operator.apply("--all-attributes", status=3))["reason"]
    await operator.apply()

    assert [json.loads(each.body)["content"] for each in brain.posts] == ["its own text"]
