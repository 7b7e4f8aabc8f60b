"""The proxy's own routes, and its check of `Host`."""

import asyncio

import pytest

from proxy.engine.sweeper import Sweeper
from proxy.server.run import CannotServe, serve
from tests import wire


@pytest.fixture
def kill_sweeper(monkeypatch):
    killed = asyncio.Event()

    async def run(_):
        await killed.wait()
        raise RuntimeError("a defect")

    monkeypatch.setattr(Sweeper, "run", run)
    return killed.set


async def test_loopback_names_and_allowed_hosts_are_served(idle_rig):
    rig = await idle_rig.start(allowed_hosts=("Proxy.Internal:8765", "[fd00::1]"))
    for host in (
        "localhost",
        "LOCALHOST:1",
        "127.0.0.2:8765",
        "[::1]",
        "[::1]:80",
        "proxy.internal",
        "[fd00::1]:9",
    ):
        assert (await wire.exchange(rig.url, wire.request("GET", "/health", host=host))).status == 200, host


async def test_any_other_host_reaches_neither_duckbrain_nor_the_outbox(rig, brain):
    for host in (
        "",
        "rebound.example",
        "localhost.example",
        "127.0.0.1.example",
        "localhost:x",
        "a@localhost",
    ):
        for request in (wire.request(host=host), wire.write_request(host=host)):
            assert (await wire.exchange(rig.url, request)).status == 403, host

    assert brain.requests == []
    assert await rig.entries() == []


@pytest.mark.parametrize(("route", "status"), [("health", "ok"), ("ready", "ready")])
async def test_the_probes_answer_any_host_while_duckbrain_is_down(rig, brain, route, status):
    await brain.stop()
    answer = await rig.request("GET", f"/_proxy/{route}", headers={"Host": "pod.example"})
    assert (answer.status, answer.json["service"], answer.json["status"]) == (200, "duckbrain-proxy", status)


async def test_a_proxy_whose_outbox_takes_no_writes_is_alive_but_not_ready(rig):
    rig.settings.outbox.unlink()
    ready = await rig.request("GET", "/_proxy/ready")

    assert (ready.status, ready.json["code"]) == (503, "OUTBOX_UNAVAILABLE")
    assert (await rig.request("GET", "/_proxy/health")).status == 200


async def test_nothing_under_the_proxys_prefix_is_passed_through(rig, brain):
    for method, target in (("GET", "/_proxy/nothing"), ("POST", "/_proxy"), ("POST", "/_proxy/health")):
        answer = await rig.request(method, target)
        assert (answer.status, answer.json["code"]) == (404, "NOT_FOUND")
    assert brain.requests == []


async def test_both_probes_fail_once_the_sweeper_has_died(idle_rig, kill_sweeper):
    rig = await idle_rig.start()
    assert (await rig.request("GET", "/_proxy/health")).status == 200

    kill_sweeper()
    await rig.proxy.engine.supervisor.failure()

    for route in ("health", "ready"):
        assert (await rig.request("GET", f"/_proxy/{route}")).status == 503


async def test_serving_ends_in_an_error_once_the_sweeper_has_died(idle_rig, kill_sweeper):
    kill_sweeper()
    with pytest.raises(CannotServe, match="task has died"):
        await serve(idle_rig.settings)
