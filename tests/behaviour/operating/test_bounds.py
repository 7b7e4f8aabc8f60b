"""A running proxy within its bounds, and `outbox prune`."""

import sqlite3
from contextlib import closing

import pytest
from structlog.testing import capture_logs

from outbox.entry import State
from outbox.files import OutboxError
from outbox.retention import Bounds, remembered
from proxy.duckbrain.address import parse_address
from tests.behaviour.engine.helpers import KEY_ONE, begin_outage, contents, eventually

TEXT = "x" * 20_000
SMALL = Bounds(max_size=110_000)  # five such writes


async def outage_with_backlog(rig, brain, count, **options):
    """After one confirmed write, so that the credential is no stranger."""
    await rig.post("/first", **options)
    await begin_outage(rig, brain)
    await rig.start(deadline=0.01)
    answers = [await rig.post(f"/tick/{number}", TEXT, **options) for number in range(count)]
    return [answer.json["code"] for answer in answers]


async def nothing_open(rig):
    await rig.until(lambda entries: not any(entry.is_open for entry in entries))


async def test_a_full_outbox_refuses_and_then_drains(idle_rig, brain, operator):
    rig = await idle_rig.start(bounds=SMALL)

    assert await outage_with_backlog(rig, brain, 6) == ["WRITE_UNCONFIRMED"] * 5 + ["OUTBOX_UNAVAILABLE"]
    assert (await rig.request("GET", "/_proxy/ready")).status == 503
    assert "fill the outbox" in operator.run("status", exits=1).stdout  # the copy has given way
    assert (await rig.post("/tick/0", TEXT)).json["code"] == "WRITE_UNCONFIRMED"  # a repeat needs no room

    await brain.start()
    await rig.start(deadline=20)
    await nothing_open(rig)

    assert (await rig.request("GET", "/_proxy/ready")).status == 200
    assert sorted(each["key"] for each in brain.records("h3")) == [
        "/first",
        *(f"/tick/{n}" for n in range(5)),
    ]
    assert (await rig.post("/tick/5", TEXT)).status == 201


async def test_a_restart_with_a_bound_below_the_backlog_starts_and_drains(rig, brain):
    await outage_with_backlog(rig, brain, 8)

    await rig.start(bounds=Bounds(max_size=30_000))
    assert (await rig.post("/more")).json["code"] == "OUTBOX_UNAVAILABLE"
    await brain.start()
    await nothing_open(rig)

    assert contents(brain) == ["a narration", *[TEXT] * 8]


async def test_made_up_credentials_cannot_crowd_out_an_accepted_one(idle_rig, brain, operator):
    rig = await idle_rig.start(bounds=Bounds(max_size=440_000))
    await outage_with_backlog(rig, brain, 0, headers=KEY_ONE)

    strangers = [await rig.post(f"/{n}", TEXT, headers={"X-API-Key": f"made-up-{n}"}) for n in range(3)]
    known = [await rig.post(f"/known/{n}", TEXT, headers=KEY_ONE) for n in range(3)]

    assert [each.json["code"] for each in strangers] == ["WRITE_UNCONFIRMED"] * 2 + ["OUTBOX_UNAVAILABLE"]
    assert [each.json["code"] for each in known] == ["WRITE_UNCONFIRMED"] * 3
    assert "never accepted" in operator.run("status").stdout


async def test_the_proxy_prunes_for_age_by_itself(idle_rig):
    rig = await idle_rig.start(bounds=Bounds(retention=0.01))
    assert (await rig.post()).status == 201

    assert await rig.until(lambda entries: not entries) == []


async def test_the_proxy_prunes_for_size_by_itself_and_the_file_shrinks(rig, monkeypatch):
    monkeypatch.setattr("proxy.engine.sweeper._LONGEST_PAUSE", 1)
    for number in range(20):
        await rig.post(f"/tick/{number}", TEXT)
    await rig.stop()
    before = rig.settings.outbox.stat().st_size

    await rig.start(bounds=Bounds(max_size=200_000))

    await eventually(lambda: rig.settings.outbox.stat().st_size < before / 2)
    assert (await rig.entries())[-1].key == "/tick/19"


async def test_the_file_shrinks_once_a_reader_of_the_pruned_entries_has_gone(rig, monkeypatch):
    monkeypatch.setattr("proxy.engine.sweeper._LONGEST_PAUSE", 1)
    for number in range(20):
        await rig.post(f"/tick/{number}", TEXT)
    await rig.stop()
    before = rig.settings.outbox.stat().st_size

    with closing(sqlite3.connect(rig.settings.outbox)) as reader, capture_logs() as logs:
        reader.execute("BEGIN")
        reader.execute("SELECT count(*) FROM entries").fetchall()
        await rig.start(bounds=Bounds(max_size=200_000))
        await eventually(lambda: any(each["event"] == "outbox.pruned" for each in logs))
        assert rig.settings.outbox.stat().st_size >= before

    await eventually(lambda: rig.settings.outbox.stat().st_size < before / 2)


async def test_prune_beside_an_idle_proxy_shrinks_the_file_and_keeps_what_is_open(rig, operator):
    for number in range(20):
        await rig.post(f"/tick/{number}", TEXT)
    await rig.start()
    operator.run("outbox pause")
    await rig.post("/open")
    before = rig.settings.outbox.stat().st_size

    assert operator.json("outbox prune")["pruned"] == 0
    report = operator.json("outbox prune --max-size 1")

    assert (report["pruned"], report["kept"]) == (20, 1)
    assert [entry.state for entry in await rig.entries()] == [State.PENDING]
    assert rig.settings.outbox.stat().st_size < before / 3
    assert await rig.outbox.read(remembered) == Bounds()


async def test_a_start_that_is_refused_leaves_the_bounds_for_prune_as_they_were(rig, brain, operator):
    await outage_with_backlog(rig, brain, 1)
    elsewhere = parse_address(f"unix:{rig.settings.outbox.parent}/none.sock")

    with pytest.raises(OutboxError, match="--rebind"):
        await rig.start(upstream=elsewhere, bounds=Bounds(max_size=1))

    assert operator.json("outbox prune")["pruned"] == 0


async def test_a_size_that_sqlite_cannot_hold_is_bad_usage(operator):
    assert "more than any disk" in operator.run("outbox prune --max-size 99999999999GiB", exits=2).stderr
