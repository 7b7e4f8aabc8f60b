"""Which status a tick gets, and what would be written for it."""

import json

import pytest

from tests.behaviour.reconcile.helpers import both, event, narrate, running, statuses, ticks_of
from tests.harness import Caller


@pytest.fixture
def delete(brain, session):
    async def delete(record):
        answer = await Caller(session, brain.url).request(
            "DELETE", f"/api/memories/{record['id']}?namespace=h3"
        )
        assert answer.status == 204

    return delete


def written(brain):
    return {(body := json.loads(seen.body))["key"]: body for seen in brain.posts}


@both
async def test_each_tick_gets_the_first_status_that_fits(operator, brain, delete):
    operator.ledger(*range(1, 8), ticks_total=7)
    narrate(brain, 1, 1, 2)
    narrate(brain, 2, family="/project/h3/tick/{}")
    await delete(*narrate(brain, 3))
    narrate(brain, 3, 4, 7, family="/project/h3/protocol/tick/{}")
    for family in ("/tick/{}/supplement", "/tick/00{}", "/tick/{}0", "/project/h3/protocol/tick/{}-08-20"):
        narrate(brain, 5, family=family)
    brain.seed("h3", "/project/h3/status", "wrote /tick/6")

    report = await operator.run("check", status=1)

    assert list(statuses(report).values()) == [
        *("duplicated", "present", "deleted", "misfiled", "missing", "missing", "misfiled")
    ]
    assert ticks_of(report, "wrong_key_records_preserved") == [3, 4, 5, 5, 7]
    assert report["key_families"][0] == {
        "family": "/tick/{tick}",
        "accepted": True,
        "count": 3,
        "first": 1,
        "last": 50,
    }


async def test_deleted_and_in_flight_ticks_are_written_only_when_named(operator, brain, delete):
    operator.ledger(1, 2, running(3))
    await delete(narrate(brain, 1, 2)[1])

    assert ((await operator.apply())["verdict"], brain.posts) == ("VERIFIED", [])
    assert ticks_of(await operator.apply("--ticks", "2-3"), "backfilled") == [2, 3]


async def test_the_store_shows_what_is_not_served_and_strict_fails_on_it(operator, brain, tmp_path):
    operator.ledger(1, 2, 3)
    narrate(brain, 1)
    lines = [{"id": "a", "key": "/tick/2"}, {"id": "b", "key": "/tick/3", "action": "tombstone"}]
    (brain.root / "h3" / "unlisted.jsonl").write_text(
        "".join(f"{json.dumps(line)}\n" for line in lines) + '{"id":"6'
    )

    report = await operator.run("check", "--store", tmp_path)

    assert statuses(report) == {1: "present", 2: "store_only", 3: "deleted"}
    assert f"{brain.root}/h3/unlisted.jsonl: line 3 is torn" in report["warnings"][0]
    await operator.run("check", "--store", tmp_path, "--strict", status=1)


@both
async def test_a_misfiled_narration_is_copied_verbatim_and_stays(operator, brain):
    operator.ledger(1, 2, 3, 4)
    brain.seed("h3", "/project/h3/tick/2", " the text,\nas it was 🦆 ")
    narrate(brain, 1, family="/project/h3/tick/{}")
    narrate(brain, 3, family="/tick/{}/chain.bak")
    brain.seed("h3", "/project/h3/h3/tick/4", "older", timestamp="2026-08-01T12:00:00+05:00")
    brain.seed("h3", "/project/h3/h3/tick/4", "newer", timestamp="2026-08-01T08:00:00.000Z")

    await operator.apply("--key-template", "/tick/{tick}", "--accept", "{prefix}{tick}@1-1")

    contents = {key: body["content"] for key, body in written(brain).items()}
    assert "rebuilt from the ledger" in contents.pop("/tick/3")
    assert contents == {"/tick/2": " the text,\nas it was 🦆 ", "/tick/4": "newer"}
    assert len(brain.records("h3")) == 8


async def test_a_key_that_the_event_names_is_accepted_and_written(operator, brain):
    operator.ledger(
        event(1, {"chain_key": "/log/1/a"}),
        event(2, narration_key="/log/2"),
        event(3, {"key": "/log/33", "duckbrain": {"key": "/log/3"}}),
    )
    brain.seed("h3", "/log/1/a", "there")

    assert [gap["key"] for gap in (await operator.apply())["gaps"]] == ["/log/2", "/project/h3/tick/3/chain"]
    assert (await operator.run("check"))["present_ticks"] == [1, 2, 3]


async def test_a_backfill_gets_a_family_that_accepts_its_tick(operator, brain):
    operator.ledger(1, 2, 3, 4)
    narrate(brain, 2, family="/old/{}")
    narrate(brain, 20260820)

    report = await operator.run("reconcile", "--accept", "/old/{tick}@-3")

    assert [gap["key"] for gap in report["gaps"]] == ["/old/1", "/old/3", "/project/h3/tick/4/chain"]


async def test_claims_are_no_evidence_and_false_ones_are_listed(operator, brain):
    [record] = narrate(brain, 1)
    operator.ledger(
        event(1, {"duckbrain": {"key": "/tick/1", "write_id": f"{record['id'][:8]} (verified)"}}),
        event(
            2, {"duckbrain": {"tick_key": "/tick/2", "note": "/tick/9 absent"}, "duckbrain_post_id": "0" * 8}
        ),
    )

    report = await operator.run("check", status=1)

    assert ticks_of(report, "gaps") == [2]
    assert report["false_claims"] == [
        {"tick": 2, "line": 2, "field": "duckbrain_post_id", "claimed": "00000000"},
        {"tick": 2, "line": 2, "field": "duckbrain.tick_key", "claimed": "/tick/2"},
    ]


async def test_content_is_the_events_own_or_else_rebuilt_from_all_its_events(operator, brain):
    narrate(brain, 9)
    operator.ledger(
        event(1, {"embedding_text": "its own", "attributes": {"task": "A"}}),
        event(2, {"content": " "}),
        event(2, task_id="GAP-1", event_type="closed") | {"detail": None, "note": "half \ud83d"},
        event(4, {"log": '"é' * 90_000}),
    )

    await operator.apply("--fill-idle")

    own, rebuilt, stub, long = written(brain).values()
    attributes = {"tick": 1, "namespace": "h3", "source": "duckbrain-proxy reconcile", "task": "A"}
    assert own == {"key": "/tick/1", "domain": "event", "content": "its own", "attributes": attributes}
    assert rebuilt["content"].splitlines() == [
        *("[backfill] Tick 2 of h3, rebuilt from the ledger.", "", "2026-08-07 02:22:36 audit"),
        *(
            '{"summary": "the work of tick 2", "content": " "}',
            "",
            "2026-08-07 02:22:36 closed GAP-1",
            "half \ufffd",
        ),
    ]
    assert stub["content"].startswith("[stub] Tick 3 of h3 never ran")
    assert long["content"].endswith("The ledger has the rest.]")
    assert 100_000 < len(brain.posts[-1].body) <= 102_400


@pytest.mark.parametrize(
    ("generation", "sent"), [("august", ["tick"]), ("november", ["tick", "namespace", "source"])]
)
async def test_a_backfill_does_not_blind_a_namespace_of_many_files(operator, brain, sent):
    operator.ledger(1, 2)
    for month in range(40):
        stamp = f"{2020 + month // 12}-{month % 12 + 1:02}-01T00:00:00.000Z"
        brain.seed("h3", f"/note/{month}", "text", attributes={"tick": month, "source": 1}, timestamp=stamp)

    forced = await operator.run("reconcile", "--all-attributes")
    report = await operator.apply()

    assert [list(body["attributes"]) for body in written(brain).values()] == [sent, sent]
    assert any("'source' (2)" in warning for warning in report["warnings"]) == ("source" not in sent)
    await operator.run("check")
    assert [each["attributes_left_out"] for each in forced["planned"]] == [[], []]


async def test_a_ledger_without_any_board_event_verifies_nothing(operator, brain):
    operator.ledger({"tick": 1, "type": "audit"}, {"tick": 2, "type": "audit"})

    report = await operator.run("check", status=3)

    assert (report["never_ran"], "no tick could be checked" in report["reason"]) == ([1, 2], True)


async def test_a_header_that_cannot_be_read_does_not_excuse_the_last_tick_silently(operator, brain):
    operator.ledger(1, {"tick_number": 2})
    narrate(brain, 1)
    operator.events.with_name("board.jsonl").write_text('{"namespace": "h3", "ticks_total": 9, "goal": "to')

    [warning] = (await operator.run("check"))["warnings"]

    assert "board.jsonl has no ticks_total" in warning


async def test_a_misfiled_line_with_only_its_text_under_payload_is_copied(operator, brain, tmp_path):
    operator.ledger(1, 2)
    narrate(brain, 1)
    line = {"key": "/project/h3/h3/tick/2", "payload": {"embedding_text": "the real one"}}
    (folder := tmp_path / "store/namespaces/h3").mkdir(parents=True)
    (folder / "old.jsonl").write_text(json.dumps(line))

    await operator.apply("--store", tmp_path / "store")

    assert [record["embedding_text"] for record in brain.records("h3", "/tick/2")] == ["the real one"]
