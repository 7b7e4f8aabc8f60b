"""Which upstream a proxy starts with, and how it stops."""

import asyncio
import tempfile
from pathlib import Path

import pytest

from outbox.entry import State
from outbox.files import beside
from outbox.reader import read_only
from proxy.duckbrain.address import WrongUpstream, parse_address
from proxy.testing import Fault, StandIn
from tests import wire


@pytest.fixture
async def other(tmp_path):
    async with StandIn(tmp_path / "other") as stand_in:
        yield stand_in


async def leave_a_pending_entry(rig, brain, **options):
    await rig.start(deadline=0.05)
    await brain.stop()
    await rig.post(**options)
    await rig.until(lambda entries: entries and entries[0].state is State.PENDING)
    await rig.stop()
    await brain.start()


async def test_duckbrain_can_be_on_a_unix_socket(idle_rig, tmp_path):
    with tempfile.TemporaryDirectory() as short:  # a socket's path has room for about 100 bytes
        async with StandIn(tmp_path / "other", unix_socket=Path(short, "brain.sock")) as brain:
            rig = await idle_rig.start(upstream=parse_address(brain.url))

            assert (await rig.post()).status == 201
            assert (await rig.request("GET", "/health")).status == 200
            assert len(brain.records("h3")) == 1


async def test_upstream_host_is_sent_with_writes_reads_and_the_rest(idle_rig, brain):
    rig = await idle_rig.start(upstream_host="localhost:1234")
    assert (await rig.post()).status == 201
    await rig.request("GET", "/health")
    assert [seen.headers["Host"] for seen in brain.requests] == ["localhost:1234"] * 3


async def test_the_path_of_the_upstream_url_stands_before_every_target(idle_rig):
    async with wire.Scripted() as gateway:
        rig = await idle_rig.start(upstream=parse_address(f"{gateway.url}/brain/"))
        await rig.request("GET", "/health?x")
        assert gateway.requests[0].first_line == "GET /brain/health?x HTTP/1.1"


async def test_the_upstream_may_change_when_nothing_is_unfinished(rig, other):
    await rig.post("/tick/1")
    await rig.start(upstream=parse_address(other.url))
    await rig.post("/tick/2")
    assert [record["key"] for record in other.records("h3")] == ["/tick/2"]


async def test_an_open_entry_goes_to_another_upstream_only_with_rebind(idle_rig, brain, other):
    await leave_a_pending_entry(idle_rig, brain)

    with pytest.raises(WrongUpstream, match=f"for {brain.url};.*--rebind"):
        await idle_rig.start(upstream=parse_address(other.url))
    assert other.requests == []

    await idle_rig.start(rebind=True)
    await idle_rig.drained()
    assert (len(brain.records("h3")), len(other.records("h3"))) == (0, 1)


async def test_a_lost_key_parks_the_entry_which_still_binds_the_upstream(idle_rig, brain, other):
    await leave_a_pending_entry(idle_rig, brain, headers={"X-API-Key": "key-one"})
    beside(idle_rig.settings.outbox, ".key").unlink()

    await idle_rig.start()
    [entry] = await idle_rig.drained()

    assert entry.state is State.PARKED
    assert "DUCKBRAIN_PROXY_SECRET" in entry.cause
    assert brain.posts == []
    with pytest.raises(WrongUpstream):
        await idle_rig.start(upstream=parse_address(other.url))


async def test_a_stop_takes_no_new_write_and_sees_a_post_in_flight_through(idle_rig, brain, monkeypatch):
    rig = await idle_rig.start(stop_grace=60)
    post = brain.inject(Fault.hold())
    posting = asyncio.create_task(rig.post())
    await post.reached.wait()
    waiting, stop = asyncio.Event(), rig.proxy.engine.stop
    monkeypatch.setattr(rig.proxy.engine, "stop", lambda grace: waiting.set() or stop(grace=grace))

    stopping = asyncio.create_task(rig.stop())
    await waiting.wait()
    with pytest.raises(ConnectionRefusedError):
        await wire.exchange(rig.url, wire.write_request())
    post.release()
    await stopping

    assert (await posting).status == 201


async def test_a_post_that_outlasts_the_stop_is_left_open_and_its_caller_told(rig, brain):
    post = brain.inject(Fault.hold())
    posting = asyncio.create_task(rig.post())
    await post.reached.wait()

    await rig.stop()

    answer = await posting
    assert (answer.status, answer.json["code"]) == (503, "WRITE_UNCONFIRMED")
    with read_only(rig.settings.outbox) as queries:
        assert queries.entry(1).state is State.UNKNOWN

    post.release()
    await rig.start()
    assert (await rig.post()).status == 201
    assert len(brain.records("h3")) == 1


async def test_an_event_stream_does_not_hold_up_a_stop(rig, brain):
    async with wire.connected(rig.url, wire.request("GET", "/api/events/h3")) as (reader, _):
        await reader.readuntil(b"connected")
        async with asyncio.timeout(30):
            await rig.stop()
        await brain.until(lambda: brain.subscribers == 0)
