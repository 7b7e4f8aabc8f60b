"""A real `serve` process: signals, crashes, callers that leave, and TLS."""

import asyncio
import os
import signal
import ssl
from contextlib import AsyncExitStack

import aiohttp
import pytest
import trustme

from outbox.files import beside
from proxy.testing import Fault, StandIn
from tests import wire

KEY = {"X-API-Key": "key-one"}


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
async def test_a_signal_lets_the_post_in_flight_finish_and_exits_0(served, brain, number):
    await served.start()
    post = brain.inject(Fault.hold())
    posting = asyncio.create_task(served.post())
    await post.reached.wait()

    served.process.send_signal(number)
    await served.logged("proxy.stopping")
    post.release()

    assert (await posting).status == 201
    await served.logged("proxy.stopped")
    assert await served.process.wait() == 0
    assert not beside(served.outbox, "-wal").exists()


@pytest.mark.parametrize("landed", [True, False])
async def test_kill_9_with_a_post_in_flight_ends_as_one_record(served, brain, landed):
    brain.api_keys = ["key-one"]
    secret = {"DUCKBRAIN_PROXY_SECRET": "a passphrase"}
    await served.start(env=secret)
    post = brain.inject(Fault.hold(store_first=landed))
    posting = asyncio.create_task(served.post(headers=KEY))
    await post.reached.wait()

    assert await served.stop(signal.SIGKILL) == -signal.SIGKILL
    with pytest.raises(aiohttp.ClientError):
        await posting
    await served.start(env=secret)
    confirmed = await served.logged("write.confirmed")
    repeat = await served.post(headers=KEY)

    assert [record["id"] for record in brain.records("h3")] == [confirmed["memory_id"]] == [repeat.json["id"]]
    assert len(brain.posts) == (1 if landed else 2)
    assert not beside(served.outbox, ".key").exists()


async def test_a_caller_that_hung_up_can_repeat_once_without_a_copy(served, brain):
    await served.start()
    post = brain.inject(Fault.hold())
    async with wire.connected(served.url, wire.write_request()):
        await post.reached.wait()
    await served.request("GET", "/_proxy/ready")  # by its answer the proxy has seen the caller leave
    post.release()
    await served.logged("write.confirmed")

    answers = [await wire.exchange(served.url, wire.write_request()) for _ in range(2)]

    assert [(each.status, *each.values("outbox-id")) for each in answers] == [(201, "1"), (201, "2")]
    assert len(brain.records("h3")) == 2


async def test_writes_land_whose_callers_were_gone_before_the_proxy_read_a_byte(served, brain):
    await served.start()
    served.process.send_signal(signal.SIGSTOP)
    for tick in range(10):
        async with wire.connected(served.url, wire.write_request(key=f"/{tick}", content="x" * 3**tick)):
            pass
    served.process.send_signal(signal.SIGCONT)

    for _ in range(10):
        await served.logged("write.confirmed")
    assert len(brain.records("h3")) == 10


async def test_a_dying_sweeper_ends_the_process_with_status_1(served):
    program = "import proxy.engine.sweeper as s; s.Sweeper._sweep = None; import proxy.__main__"
    await served.start(program=("-c", program))

    assert (await served.logged("sweeper.died"))["error"] == "TypeError"
    _, said = await served.process.communicate()
    assert served.process.returncode == 1
    assert said.startswith(b"Error: a background task has died")


@pytest.fixture
async def secure(tmp_path):
    """A DuckBrain behind TLS, with its authority's certificate in `ca.pem`."""
    authority, context = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    async with StandIn(tmp_path / "secure", ssl_context=context) as stand_in:
        yield stand_in


async def test_an_https_upstream_is_sent_nothing_until_its_authority_is_trusted(served, secure, tmp_path):
    served.upstream = secure.url
    await served.start("--deadline", "0.1")
    passed = await served.request("GET", "/health")
    assert (passed.status, (await served.post(headers=KEY)).status) == (502, 503)
    assert "certificate is not trusted" in passed.json["error"]
    assert "certificate is not trusted" in (await served.logged("upstream.down"))["cause"]
    await served.stop()
    assert secure.requests == []

    await served.start(env={"SSL_CERT_FILE": os.fspath(tmp_path / "ca.pem")})

    await served.logged("write.confirmed")
    assert len(secure.records("h3")) == 1
    assert (await served.request("GET", "/health")).status == 200


async def test_silent_connections_past_the_limit_of_open_files_stop_no_write_and_flood_no_log(served):
    await served.start(under=["sh", "-c", 'ulimit -n 96 && exec "$@"', "sh"])
    async with AsyncExitStack() as silent:
        for _ in range(100):
            await silent.enter_async_context(wire.connected(served.url))

        assert (await served.post()).status == 201

    assert await served.stop() == 0
    assert [line["event"] for line in served.log if line["level"] != "info"] == ["connections.crowded"]


@pytest.mark.parametrize("step", ["outbox.store.Sealer", "proxy.server.run.Rounds.configure"])
async def test_an_unforeseen_failure_at_the_first_or_last_step_of_the_start_ends_the_process(served, step):
    program = f"from unittest.mock import patch; patch({step!r}, None).start(); import proxy.__main__"
    process = await served.spawn(program=("-c", program))

    _, said = await process.communicate()

    assert (process.returncode, b"TypeError" in said) == (1, True)


async def test_sighup_reloads_and_a_write_in_flight_goes_on(served, brain, tmp_path):
    config = tmp_path / "proxy.toml"
    config.write_text("")
    # The first signal comes while it is still starting.
    early = "import signal, proxy.cli; signal.raise_signal(1); import proxy.__main__"
    await served.start("--config", config, program=("-c", early))
    assert (await served.logged("reload.done"))["watched"] == 0
    post = brain.inject(Fault.hold())
    posting = asyncio.create_task(served.post())
    await post.reached.wait()

    config.write_text('[[project]]\nnamespace = "other"\n')
    served.process.send_signal(signal.SIGHUP)

    assert (await served.logged("reload.done"))["watched"] == 1
    post.release()
    assert ((await posting).status, await served.stop()) == (201, 0)
