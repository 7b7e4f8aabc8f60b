"""What a round finds, tells and keeps."""

import asyncio
import json
import os
import time
from datetime import UTC, datetime
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
from click.testing import CliRunner

from outbox.edits import Edits
from outbox.entry import State
from outbox.files import OutboxError
from outbox.queries import Queries
from proxy.cli import main
from proxy.reconcile import child
from proxy.reconcile.keys import parse_template
from proxy.reconcile.run import Run
from proxy.testing import Fault
from tests.entries import add
from tests.watching import LONG, without_children


def status(h3, *flags):
    return CliRunner().invoke(
        main, ["status", "--outbox", h3.rig.settings.outbox, *flags], catch_exceptions=False
    )


async def test_a_gap_within_its_grace_is_shown_but_is_no_problem(h3, logged):
    h3.append(3)
    await h3.start(grace=LONG, backfill=True)
    watched = await h3.rounds(2)

    assert (watched.gaps, watched.overdue, logged("watch.gap"), h3.posted) == (1, 0, [], [])
    assert status(h3).exit_code == 0
    assert "1 gap in 3 ticks" in status(h3).stdout


async def test_an_overdue_gap_is_logged_and_counted_once_even_across_a_restart(h3, logged):
    h3.append(3)
    await h3.start()
    await h3.rounds(3)
    assert (h3.metric("watch_gaps_found_total"), h3.metric("watch_overdue_gaps")) == (1, 1)
    await h3.start()
    await h3.rounds()

    assert [(line["tick"], line["status"], line["key"]) for line in logged("watch.gap")] == [
        (3, "missing", "/tick/3")
    ]
    assert (h3.metric("watch_gaps_found_total"), h3.metric("watch_overdue_gaps"), h3.posted) == (0, 1, [])


async def test_the_grace_goes_on_across_a_restart_and_status_names_the_gap_with_the_proxy_stopped(h3):
    h3.append(3)
    await (await h3.start()).rounds()
    await (await h3.start()).rounds()
    await h3.rig.stop()

    text, report = status(h3), json.loads(status(h3, "--json").stdout)
    assert text.exit_code == 1
    assert (
        "NOT OK: h3 has an overdue gap.\n  Why: no narration under an accepted key for tick 3" in text.stdout
    )
    [project] = report["projects"]
    assert (project["verdict"], project["statuses"]) == ("FAILED", {"present": 2, "missing": 1})
    assert [(gap["tick"], gap["key"], gap["overdue"]) for gap in project["first_gaps"]] == [
        (3, "/tick/3", True)
    ]


async def test_a_project_that_leaves_the_config_is_forgotten(h3):
    await (await h3.start()).rounds()
    await h3.start_with(watches=())

    assert await h3.rig.outbox.read(Queries.watched) == []


async def test_no_verdict_is_logged_once_and_keeps_the_last_census(h3, logged):
    h3.append(3)
    await h3.start(grace=LONG)
    first = await h3.rounds()
    away = h3.ledger.rename(h3.ledger.with_name("away"))
    await h3.rounds()
    said = status(h3)
    await h3.rounds()

    assert (said.exit_code, len(logged("watch.no_verdict")), h3.metric("watch_has_verdict")) == (0, 1, 0)
    assert "Warning: the watch of h3 has no verdict: cannot read the ledger" in said.stdout
    assert json.loads(status(h3, "--json").stdout)["projects"][0]["verdict"] == "UNVERIFIED"

    away.rename(h3.ledger)
    assert (await h3.rounds()).first_gaps == first.first_gaps
    assert (len(logged("watch.recovered")), h3.metric("watch_has_verdict")) == (1, 1)


@pytest.mark.parametrize(
    ("events", "cause"), [(None, "has no `events`"), ("pipe", "is not a plain file")], ids=["none", "a pipe"]
)
async def test_a_ledger_that_cannot_be_watched_is_named(h3, tmp_path, events, cause):
    os.mkfifo(tmp_path / "pipe")
    await h3.start(project={"events": events and tmp_path / events})

    assert cause in (await h3.rounds()).no_verdict


@pytest.mark.usefixtures("in_a_child")
async def test_a_census_reads_with_its_projects_key_and_never_repeats_it(h3):
    await h3.start(credential=(("X-API-Key", "the-operators-key"),))
    h3.brain.inject(Fault.reply(403, {"error": "the-operators-key may not read"}), on="read", times=None)

    cause = (await h3.rounds()).no_verdict

    assert {seen.headers["X-API-Key"] for seen in h3.brain.requests} == {"the-operators-key"}
    assert "may not read" in cause
    assert "the-operators-key" not in cause


@pytest.mark.usefixtures("in_a_child")
async def test_a_census_inherits_none_of_the_proxys_secrets(h3, monkeypatch):
    for name in ("DUCKBRAIN_PROXY_SECRET", "DUCKBRAIN_PROXY_ADMIN_TOKEN", "DUCKBRAIN_API_KEY"):
        monkeypatch.setenv(name, "a-secret-of-the-proxy")
    monkeypatch.setattr(
        asyncio, "create_subprocess_exec", start := Mock(wraps=asyncio.create_subprocess_exec)
    )

    assert (await (await h3.start()).rounds()).verdict == "VERIFIED"
    assert "a-secret-of-the-proxy" not in start.call_args.kwargs["env"].values()


@pytest.mark.parametrize(
    ("target", "name", "value", "cause"),
    [
        (child.sys, "executable", "/nowhere/python", "cannot be started"),
        (child.sys, "executable", "false", "has died"),
        (child, "_LONGEST_SILENCE", 0, "is stuck"),
        (child, "take", None, "the round failed (TypeError)"),
    ],
    ids=["no process", "a dead process", "a stuck process", "a defect"],
)
@pytest.mark.usefixtures("in_a_child")
async def test_a_round_that_fails_does_not_end_the_watch(h3, monkeypatch, target, name, value, cause):
    await h3.start()
    with monkeypatch.context() as broken:
        broken.setattr(target, name, value)
        assert cause in (await h3.rounds()).no_verdict

    without_children(monkeypatch)
    assert (await h3.rounds()).verdict == "VERIFIED"


async def test_an_outbox_that_takes_no_census_does_not_have_a_gap_logged_twice(h3, logged, monkeypatch):
    def full(*_, **__):
        raise OutboxError("the disk is full")

    monkeypatch.setattr(Edits, "keep_census", full)
    h3.append(3)
    await (await h3.start()).rounds(3)

    assert (len(logged("watch.gap")), len(logged("watch.unsaved"))) == (1, 3)


@pytest.mark.usefixtures("in_a_child")
async def test_writes_are_confirmed_and_the_proxy_stops_while_a_census_hangs(h3):
    held = h3.brain.inject(Fault.hold(), on="read")
    await h3.rig.start(watches=(h3.watch(),))
    await held.reached.wait()

    assert (await h3.rig.post("/tick/3")).status == 201
    await h3.rig.stop()


@pytest.mark.usefixtures("in_a_child")
async def test_a_census_that_loses_its_connection_makes_no_outage(h3, logged):
    h3.brain.inject(Fault.reset(), on="read", times=None)
    await h3.start()

    assert "dropped the connection" in (await h3.rounds()).no_verdict
    assert logged("upstream.down") == []


async def test_a_write_is_confirmed_while_a_backfill_waits_for_its_look(h3):
    h3.append(3)
    await (await h3.start(backfill=True)).rounds()
    look = h3.brain.inject(Fault.hold(), on=lambda seen: seen.query.get("prefix") == "/tick/3")
    filling = asyncio.create_task(h3.rounds())
    await look.reached.wait()

    assert not h3.rig.proxy.engine.upstream.limiter.wanted
    assert (await h3.rig.post("/status")).status == 201
    look.release()
    await filling
    assert h3.posted == ["/status", "/tick/3"]


async def test_a_gap_that_is_written_through_the_proxy_closes_at_once(h3):
    h3.append(3, 4)
    await (await h3.start()).rounds(2)
    await h3.rig.post("/tick/3/supplement")
    await h3.rig.post("/project/h3/tick/4")

    [watched] = await h3.rig.outbox.read(Queries.watched)
    assert (watched.overdue_ticks, watched.reason, h3.metric("watch_gaps")) == ("3", "1 gap in 4 ticks", 1)
    await h3.rig.post("/tick/3")
    [watched] = await h3.rig.outbox.read(Queries.watched)
    strip = await h3.rig.outbox.read(lambda queries: queries.strip("h3"))
    assert (status(h3).exit_code, {cell.status for cell in strip}) == (0, {"present"})
    assert watched[6:] == (await h3.rounds())._replace(census_at=watched.census_at)[6:]


@pytest.mark.parametrize("flaw", ["none", "a gap", "a parked narration", "a torn line"])
async def test_the_watch_gives_the_verdict_that_reconcile_gives(h3, monkeypatch, flaw):
    monkeypatch.setattr(child, "Tally", tally := Mock(wraps=child.Tally))
    h3.append(*[3] * (flaw in ("a gap", "a parked narration")))
    h3.ledger.write_text(h3.ledger.read_text() + '{"tick_nu' * (flaw == "a torn line"))
    await h3.start()
    if flaw == "a parked narration":
        await h3.rig.outbox.write(lambda edits: add(edits, State.PARKED, "/tick/3", origin="record"))

    watched, census = await h3.rounds(), tally.call_args.args[0]

    assert (watched.verdict, watched.reason) == Run(census.project, census).verdict()
    assert (watched.verdict == "VERIFIED") is (flaw == "none")


async def test_a_census_that_is_older_than_the_write_does_not_open_the_gap_again(h3):
    h3.append(3)
    await (await h3.start()).rounds()
    listing = h3.brain.inject(Fault.hold(store_first=True), on=lambda seen: seen.path == "/api/memories")
    running = asyncio.create_task(h3.rounds())
    await listing.reached.wait()
    await h3.rig.post("/tick/3")
    listing.release()

    assert (await running).verdict == "VERIFIED"


@pytest.mark.usefixtures("in_a_child")
@pytest.mark.parametrize(
    ("project", "key"),
    [
        ({"key_template": parse_template("/runs/{run}")}, "/runs/h3-2026-10-01-09-30-00"),
        ({"key_prefix": "/status"}, "/status"),
    ],
)
async def test_so_does_the_gap_of_a_run_and_one_that_goes_by_time(h3, project, key):
    row = {"tick": "h3-2026-10-01-09-30-00", "timestamp": datetime.now(UTC).isoformat()}
    h3.ledger.write_text(json.dumps(row))
    os.utime(h3.ledger, (1, 1))  # or the run would be in flight
    assert (await (await h3.start(project=project)).rounds()).gaps == 1

    await h3.rig.post(key)

    assert h3.metric("watch_gaps") == 0


async def test_a_namespace_that_was_emptied_through_the_proxy_has_a_verdict(h3):
    await h3.start()
    for record in h3.brain.records("h3"):
        await h3.rig.request("DELETE", f"/api/memories/{record['id']}?namespace=h3")

    assert (await h3.rounds()).statuses == (("deleted", 2),)


@pytest.mark.parametrize("flaw", ["no key", "a torn line", "runs without a number"])
async def test_a_watch_that_stays_unable_to_look_is_blind_until_it_is_mended(h3, flaw):
    whole = h3.ledger.read_text()
    h3.brain.api_keys = ["needed"] if flaw == "no key" else None
    rest = {"a torn line": '{"tick_nu', "runs without a number": '{"tick": "h3-2026-10-01-09-30-00"}'}
    h3.ledger.write_text(whole + rest.get(flaw, ""))

    assert not (await (await h3.start()).rounds()).is_blind
    await (await h3.start()).rounds()
    said = status(h3)
    assert (said.exit_code, "NOT OK: the watch of h3" in said.stdout) == (1, True)
    assert "interval = 0" in said.stdout

    h3.brain.api_keys = None
    h3.ledger.write_text(whole)
    await h3.rounds()
    assert status(h3).exit_code == 0


async def test_a_pause_makes_no_watch_blind(h3):
    await h3.start()
    await h3.rig.outbox.write(lambda edits: edits.set_paused(True))

    watched = await h3.rounds(3)

    assert ("paused" in watched.no_verdict, watched.is_blind) == (True, False)


async def test_a_blind_round_is_repeated_long_before_its_interval(h3, monkeypatch):
    h3.ledger.unlink()
    watcher, pauses = (await h3.start(interval=150)).rig.proxy.watchers.by_name["h3"], []

    async def sleep(seconds):
        pauses.append(seconds)
        if len(pauses) == 3:
            raise EOFError

    monkeypatch.setattr("proxy.reconcile.watch.asyncio", SimpleNamespace(**vars(asyncio) | {"sleep": sleep}))
    with pytest.raises(EOFError):
        await watcher.run()

    assert pauses == [60, 120, 150]


async def test_a_census_that_never_gets_its_turn_has_no_verdict(h3, monkeypatch):
    await h3.start()
    monkeypatch.setattr("proxy.reconcile.watch._LONGEST_READ", 1)
    held = h3.brain.inject(Fault.hold(), on="read", times=None)

    assert "a read got no turn and no answer" in (await h3.rounds()).no_verdict
    held.release()


@pytest.mark.parametrize("restarts", [False, True], ids=["running", "across a restart"])
@pytest.mark.parametrize("step", [-24 * LONG, -LONG / 2, 24 * LONG])
async def test_a_step_of_the_wall_clock_neither_uses_up_a_grace_nor_prolongs_it(
    h3, virtual_clock, monkeypatch, step, restarts
):
    h3.append(3)
    await (await h3.start(grace=LONG)).rounds()
    virtual_clock.leap(LONG - 60)
    monkeypatch.setattr(time, "time", lambda now=time.time: now() + step)
    if restarts:
        await h3.start(grace=LONG)

    assert (await h3.rounds()).overdue == 0
    virtual_clock.leap(60)
    assert (await h3.rounds()).overdue == 1
