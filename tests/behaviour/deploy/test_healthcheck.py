"""The image's health check, asked about this process, in which the rig's proxy runs."""

import asyncio
import socket
from pathlib import Path

import pytest

from docker.healthcheck import addresses, fault
from proxy.inputs import Endpoint
from proxy.testing import StandIn

SELF = Path("/proc/self")


@pytest.fixture
async def brain(tmp_path):
    """On a unix socket, so that the proxy's is the only port here."""
    async with StandIn(tmp_path / "namespaces", unix_socket=tmp_path / "s") as stand_in:
        yield stand_in


async def ask():
    return await asyncio.to_thread(fault, [SELF])


@pytest.mark.parametrize("host", ["127.0.0.1", "127.0.0.2", "::1"])
async def test_it_finds_the_proxy_wherever_it_listens(idle_rig, host):
    try:
        socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET).close()
    except OSError:
        pytest.skip(f"this machine has no address {host}")
    rig = await idle_rig.start(listen=Endpoint(host, 0))

    assert [f"http://{Endpoint(*each)}" for each in addresses(SELF)] == [rig.url]
    assert await ask() is None


async def test_it_fails_when_the_proxy_takes_no_writes(rig):
    await rig.proxy.engine.stop(grace=0)

    assert "answered 503" in await ask()


async def test_it_fails_when_nothing_listens(rig):
    await rig.stop()

    assert await ask() == "the proxy is not listening"


@pytest.mark.parametrize("hosts", [("127.0.0.1", "::1"), ("::1", "127.0.0.1")])
async def test_the_console_is_not_taken_for_the_proxy_even_without_its_note(idle_rig, hosts):
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        pytest.skip("this machine has no address ::1")
    # IPv4 sockets are found first, so each of the two comes first once.
    rig = await idle_rig.start(listen=Endpoint(hosts[0], 0), console_listen=Endpoint(hosts[1], 0))
    rig.settings.outbox.with_suffix(".db.console").unlink()

    assert len(list(addresses(SELF))) == 2
    assert await ask() is None
