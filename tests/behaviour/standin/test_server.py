import asyncio
import gzip
import json
import ssl
import tempfile
import time
from datetime import datetime
from email.utils import parsedate_to_datetime
from pathlib import Path

import aiohttp
import pytest
import trustme
from yarl import URL

from proxy.testing import Brain, Request, StandIn
from tests.contract.client import JSON, Client, memory


async def test_requests_are_logged_as_they_arrived(serve):
    brain, client = await serve()
    body = gzip.compress(json.dumps(memory()).encode())
    await client.send("POST", "/API/Memories/?namespace=a%2Db", body, JSON | {"Content-Encoding": "gzip"})
    await client.send("GET", "/health")

    (post,) = brain.posts
    assert (post.target, post.path) == ("/API/Memories/?namespace=a%2Db", "/API/Memories/")
    assert (post.query, post.headers["content-encoding"], post.body) == ({"namespace": "a-b"}, "gzip", body)
    assert [seen.status for seen in brain.requests] == [201, 200]


async def test_an_outage_refuses_connections_and_ends_at_the_same_address(serve):
    brain, client = await serve()
    url, record_id = brain.url, await client.write()

    await brain.stop()
    with pytest.raises(aiohttp.ClientConnectorError):
        await client.listing()
    await brain.start()

    assert (brain.url, await client.ids()) == (url, {record_id})


async def test_a_write_lands_although_its_client_hangs_up_at_once(serve):
    brain, _ = await serve()
    body = json.dumps(memory())
    head = f"Host: localhost\r\nContent-Type: application/json\r\nContent-Length: {len(body)}"
    _, writer = await asyncio.open_connection("127.0.0.1", URL(brain.url).port)
    writer.write(f"POST /api/memories HTTP/1.1\r\n{head}\r\n\r\n{body}".encode())
    writer.close()
    await writer.wait_closed()

    await brain.until(lambda: brain.posts)

    assert len(brain.records("default")) == 1


async def test_a_client_that_waits_for_100_continue_gets_it(serve):
    _, client = await serve()

    assert (await client.post(memory(), headers={"Expect": "100-continue"})).status == 201


async def test_an_event_stream_ends_with_its_client_or_with_an_outage(serve):
    brain, client = await serve()
    async with client.open("GET", "/api/events/demo"):
        assert brain.subscribers == 1
    await brain.until(lambda: brain.subscribers == 0)

    async with client.open("GET", "/api/events/demo") as stream:
        await brain.stop()
        with pytest.raises(aiohttp.ClientError):
            await stream.read()


async def test_it_serves_on_a_unix_socket_across_an_outage(tmp_path):
    # A socket's path is limited to about 100 bytes, which pytest's folders can exceed.
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "brain.sock"
        connector = aiohttp.UnixConnector(str(path))
        async with (
            StandIn(tmp_path, unix_socket=path) as brain,
            Client("http://localhost", connector=connector) as client,
        ):
            await brain.stop()
            with pytest.raises(aiohttp.ClientConnectorError):
                await client.write()
            await brain.start()

            assert {await client.write()} == await client.ids()
            assert brain.url == f"unix:{path}"
        assert not path.exists()


async def test_it_serves_over_tls(tmp_path):
    authority = trustme.CA()
    serving, trusting = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH), ssl.create_default_context()
    authority.issue_cert("127.0.0.1").configure_cert(serving)
    authority.configure_trust(trusting)
    connector = aiohttp.TCPConnector(ssl=trusting)

    async with (
        StandIn(tmp_path, ssl_context=serving) as brain,
        Client(brain.url, connector=connector) as client,
    ):
        assert brain.url.startswith("https://")
        assert {await client.write()} == await client.ids()


async def test_clock_skew_moves_timestamps_and_the_date_header(serve):
    brain, client = await serve()
    brain.clock_skew = -3600
    reply = await client.by_id(await client.write())

    for moment in (
        datetime.fromisoformat(reply.json["timestamp"]),
        parsedate_to_datetime(reply.headers["Date"]),
    ):
        assert moment.timestamp() == pytest.approx(time.time() - 3600, abs=60)


async def test_bad_health_does_not_stop_writes(serve):
    brain, client = await serve(generation="november")
    brain.healthy = False

    assert (await client.send("GET", "/health")).status == 503
    assert (await client.post(memory())).status == 201


def test_without_sockets_a_given_clock_and_ids_decide_the_reply(tmp_path):
    brain = Brain(tmp_path, clock=lambda: 86_400.5, new_id=lambda: "first")
    request = Request("POST", "/api/memories", {"Host": "localhost", **JSON}, json.dumps(memory()).encode())

    response = brain.handle(request)

    assert (response.json()["id"], response.json()["timestamp"]) == ("first", "1970-01-02T00:00:00.500Z")
    assert response.headers["Date"] == "Fri, 02 Jan 1970 00:00:00 GMT"


def test_an_unknown_generation_is_refused(tmp_path):
    with pytest.raises(ValueError, match="october"):
        Brain(tmp_path, generation="october")
