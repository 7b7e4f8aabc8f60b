"""Where DuckBrain asks for a key, someone who has not signed in gets only counts and codes."""

import pytest

from proxy.engine import upstream
from proxy.page.routes import Page
from proxy.testing import Fault
from tests.harness import Caller

pytestmark = pytest.mark.asyncio(loop_scope="module")

KEY = {"X-API-Key": "key-one"}
OF_THE_CONSOLE = ("preview?action=ack&pick=2", "restore?record=1", "write-off?record=1", "recovery?job=x")


async def write(rig):
    assert (await rig.post("/salary/ann", namespace="payroll", headers=KEY)).status == 201
    assert (await rig.post("salary/bob", namespace="payroll", headers=KEY)).status == 400


async def routes_with_names(rig, **options):
    found = set()
    views = Page(rig.proxy.engine, None, rig.proxy.watchers, None, ()).routes
    for route in (
        *views,
        "entries/1",
        *OF_THE_CONSOLE,
        "status",
        "metrics",
        "outbox",
        "health",
        "ready",
        "waiting",
    ):
        body = (await rig.request("GET", f"/_proxy/{route}", **options)).body
        if b"salary" in body or b"payroll" in body:
            found.add(route)
    return found


async def start_watching(h3, **settings):
    h3.namespace = "payroll"
    await h3.start_with(watches=(h3.watch(project={"events": None}),), **settings)
    await write(h3.rig)
    await h3.rounds()
    return h3.rig


async def test_with_keys_no_route_names_a_namespace_or_a_key(h3, brain):
    brain.api_keys = ["key-one"]
    rig = await start_watching(h3)

    assert await routes_with_names(rig) == set()
    status = (await rig.request("GET", "/_proxy/status")).json
    assert (status["counts"]["confirmed"], status["upstream"], status["restricted"]) == (1, brain.url, True)
    assert {"code": "writes_refused", "severity": "warning"} in status["findings"]
    page = await rig.request("GET", "/_proxy/")
    assert (page.status, b"1 confirmed" in page.body, b"writes_refused" in page.body) == (200, True, True)
    assert b'watch_gaps{project="' in (await rig.request("GET", "/_proxy/metrics")).body


async def test_the_console_asks_everyone_to_sign_in(rig, session):
    await write(rig)
    console = Caller(session, rig.proxy.console_url)

    for route in (
        *Page(rig.proxy.engine, None, rig.proxy.watchers, None, ()).routes,
        "entries/1",
        *OF_THE_CONSOLE,
        "status",
        "check",
    ):
        for method in ("GET", "POST"):
            answer = await console.request(method, f"/_proxy/{route}")
            assert (answer.status, b"payroll" in answer.body) == (401, False)


async def test_without_keys_the_names_are_shown(h3):
    assert await routes_with_names(await start_watching(h3)) >= {"", "entries", "status", "metrics"}


async def test_with_keys_only_the_admin_token_shows_the_names(h3, brain):
    brain.api_keys = ["key-one"]
    rig = await start_watching(h3, admin_token="the-token")

    assert await routes_with_names(rig) == set()
    shown = await routes_with_names(rig, headers={"Authorization": "Bearer the-token"})
    assert shown >= {"", "entries", "status", "metrics"}


@pytest.mark.parametrize("fault", [Fault.reset(), Fault.reply(429, {}), Fault.reply(404, body="<html>")])
async def test_no_name_is_shown_until_duckbrain_has_shown_that_it_has_no_keys(rig, brain, fault):
    await write(rig)
    brain.inject(fault, on="any", times=None)
    assert await routes_with_names(rig) == set()

    brain.clear_faults()
    await rig.post()
    assert "entries" in await routes_with_names(rig)


async def test_keys_that_are_turned_on_later_are_noticed_and_an_outage_changes_nothing(
    rig, brain, monkeypatch
):
    monkeypatch.setattr(upstream, "_KEYS_LAST", 0)
    await write(rig)
    assert "entries" in await routes_with_names(rig)
    brain.api_keys = ["key-one"]
    assert await routes_with_names(rig) == set()
    await brain.stop()
    assert await routes_with_names(rig) == set()
