"""The default config file describes one DuckBrain, `ours`. None of that may reach the `other`."""

import asyncio
import json
import shutil
import tomllib
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path

import pytest
from aiohttp import web

import duckbrain_proxy
from proxy.cli.serve import bridge_route
from proxy.duckbrain.address import parse_address
from proxy.inputs import Endpoint
from proxy.recovery.settings import Checking
from proxy.server.run import running
from proxy.settings import BadSettings, default_config, load
from proxy.testing import StandIn
from tests.behaviour.mcp.calls import output, refusal, remember, tool_call
from tests.behaviour.mcp.conftest import Bridge
from tests.behaviour.reconcile.helpers import repo

pytestmark = pytest.mark.usefixtures("virtual_clock")
OUR_KEY = (("X-API-Key", "ours"),)


@pytest.fixture
async def other(tmp_path):
    async with StandIn(tmp_path / "other" / "namespaces") as brain:
        yield brain


@pytest.fixture
async def ours(tmp_path, unused_tcp_port):
    async with StandIn(tmp_path / "ours" / "namespaces") as brain:
        brain.seed("h3", "/tick/1", "a narration")
        repo(tmp_path / "h3", 1, 2)
        default_config().parent.mkdir(parents=True)
        default_config().with_name("key").write_text("ours")
        default_config().write_text(f"""
            upstream = "{brain.url}"
            listen = "127.0.0.1:{unused_tcp_port}"
            api_key_file = "key"
            store = "{brain.root}"
            max_size = "2GiB"
            [[project]]
            namespace = "h3"
            repo = "{tmp_path}/h3"
            store = "{brain.root}"
        """)
        yield brain


def edit(old, new):
    default_config().write_text(default_config().read_text().replace(old, new, 1))


def add(line):
    edit("max_size", f"{line}\nmax_size")


def serving(**changes):
    return running(load({}, "serve").for_server()._replace(watches=(), **changes))


def keys_seen_by(brain):
    return {each.headers.get("X-API-Key") for each in brain.requests}


def write(**more):
    return asyncio.to_thread(duckbrain_proxy.write, namespace="notes", key="/a", content="text", **more)


async def test_a_named_duckbrain_is_not_swapped_for_the_running_proxys(
    command, ours, other, tmp_path, monkeypatch
):
    named = tmp_path / "other.toml"
    named.write_text(f'upstream = "{other.url}"\nstore = "{other.root}"')
    async with serving():
        await write()
        shutil.rmtree(ours.root / "notes")
        for words in (
            ("reconcile", "-n", "h3", "--repo", tmp_path / "h3", "--apply"),
            ("recover", "-n", "notes", "--apply"),
            ("mcp",),
        ):
            said = await command(*words, "--config", named, exits=2)
            assert f"belongs to {ours.url}, but `upstream` is {other.url}" in said
        monkeypatch.setenv("DUCKBRAIN_PROXY_UPSTREAM", other.url)
        with pytest.raises(duckbrain_proxy.OutboxUnavailable, match=f"{ours.url}, not to {other.url}"):
            await write()
    assert (len(ours.posts), other.posts, list(other.root.glob("notes"))) == (1, [], [])


async def test_another_duckbrain_is_judged_without_our_key_store_and_projects(command, ours, other, tmp_path):
    ours.seed("h3", "/tick/2", "a narration")
    other.seed("h3", "/tick/1", "a narration")
    said = await command("check", "--api", other.url, "-n", "h3", "--repo", tmp_path / "h3", exits=1)

    assert (str(ours.root) in said, keys_seen_by(other)) == (False, {None})
    assert f"about {ours.url}, not {other.url}" in await command("check", "--api", other.url, exits=2)


async def test_a_program_for_another_duckbrain_runs_as_without_the_file(ours, other, tmp_path, path):
    add('outbox = "ours.db"\nupstream_host = "ours.example"')
    await write(upstream=other.url)

    assert keys_seen_by(other) == {None}
    assert (path.exists(), default_config().with_name("ours.db").exists()) == (True, False)


async def test_a_second_serve_has_nothing_of_the_first_unless_the_file_is_named(ours, other, tmp_path):
    add('heartbeat = "http://127.0.0.1:1/"\nnotify = ["http://127.0.0.1:1/"]\nrestore = true')
    flags = {"upstream": parse_address(other.url), "outbox": tmp_path / "other.db"}
    second = load(flags, "serve").for_server()
    bare = load(flags | {"config": Path("/dev/null")}, "serve").for_server()
    assert second._replace(invocation=bare.invocation, bounds=bare.bounds) == bare
    assert second.source.read() == second

    named = load(flags | {"config": default_config()}, "serve").for_server()
    assert (named.checking.credential, len(named.watches)) == (OUR_KEY, 1)


async def test_a_reload_does_not_take_a_file_that_is_now_about_another(ours, other):
    settings = load({"upstream": parse_address(ours.url)}, "serve").for_server()
    edit(ours.url, other.url)
    with pytest.raises(BadSettings, match="now about another DuckBrain"):
        settings.source.read()


async def test_a_file_without_upstream_is_about_the_default_address(ours, other):
    edit(f'upstream = "{ours.url}"', "")
    assert load({})["store"] == ours.root
    assert load({"api": parse_address(other.url)}).of_namespace("h3")["store"] is None


async def test_our_own_proxy_is_known_at_any_address_and_a_stranger_is_asked_without_a_key(
    ours, other, tmp_path
):
    async def key_for(url):
        return (await asyncio.to_thread(load, {"api": parse_address(url)})).credential()

    usual = f"http://{load({})['listen']}"
    assert await key_for(usual) == OUR_KEY  # it is stopped
    async with serving() as proxy:
        assert await key_for(proxy.url) == OUR_KEY
        assert (await key_for(other.url), keys_seen_by(other)) == ((), {None})
    async with serving(listen=Endpoint("127.0.0.2", 0)) as proxy:
        assert await key_for(proxy.url) == OUR_KEY
    async with serving(upstream=parse_address(other.url), outbox=tmp_path / "other.db"):
        assert await key_for(usual) == ()


async def test_a_bridge_for_another_duckbrain_is_not_given_the_file(command, ours, other):
    said = await command("mcp", "--print-config", "--api", other.url)
    arguments = json.JSONDecoder().raw_decode(said)[0]["mcpServers"]["duckbrain"]["args"]
    assert arguments[arguments.index("--config") + 1] == "/dev/null"


async def test_a_bridge_does_not_write_through_the_outbox_of_another(ours, other, monkeypatch):
    await write()
    monkeypatch.setenv("DUCKBRAIN_PROXY_UPSTREAM", other.url)
    with pytest.raises(BadSettings, match=f"belongs to {ours.url}"):
        bridge_route(load({}))


async def test_a_named_file_without_upstream_is_only_for_the_proxy_that_was_given_it(
    command, ours, tmp_path, monkeypatch
):
    (tmp_path / "key").write_text("another's")
    named = tmp_path / "named.toml"
    named.write_text(f'api_key_file = "key"\n[[project]]\nnamespace = "h3"\nrepo = "{tmp_path}/h3"')

    async def is_refused():
        for words in (("reconcile", "--apply"), ("recover", "--apply"), ("mcp",)):
            assert f'add `upstream = "{ours.url}"`' in await command(*words, "--config", named, exits=2)
        with monkeypatch.context() as patch:
            patch.setenv("DUCKBRAIN_PROXY_CONFIG", str(named))
            with pytest.raises(ValueError, match="has no `upstream`"):
                await write()

    async with serving():
        await is_refused()
    await is_refused()
    assert "another's" not in keys_seen_by(ours)

    flags = {"config": named, "upstream": parse_address(ours.url), "listen": load({})["listen"]}
    async with running(load(flags, "serve").for_server()._replace(watches=())) as proxy:
        assert str(load({"config": named}).access().api) == proxy.url


@asynccontextmanager
async def bridging(**flags):
    bridge = Bridge(await asyncio.to_thread(lambda: bridge_route(load(flags))), "h3")
    try:
        yield bridge
    finally:
        await bridge.end()


async def reaches_ours(bridge, ours):
    assert output(await bridge.ask(tool_call("recall", {"key": "/tick/1"})))["count"] == 1
    assert output(await bridge.ask(tool_call("switch_namespace", {"name": "default"})))["success"]
    assert output(await bridge.ask(remember()))["id"] == ours.records("h3")[-1]["id"]


@pytest.mark.parametrize("names_port", [False, True])
@pytest.mark.parametrize("taker", ["a program", "an impostor", "another proxy"])
async def test_what_takes_the_stopped_proxys_port_gets_no_key_and_no_call(
    ours, other, tmp_path, session, aiohttp_raw_server, taker, names_port
):
    seen, port = set(), load({})["listen"].port

    async def answer(request):
        seen.add((request.method, request.headers.get("X-API-Key")))
        return web.json_response(said if taker == "an impostor" else {})

    async with serving() as proxy:
        said = {}
        for route in ("health", "outbox"):
            async with session.get(f"{proxy.url}/_proxy/{route}") as response:
                said |= await response.json()
    async with bridging(**{"api": parse_address(proxy.url)} if names_port else {}) as bridge:
        async with serving():
            await bridge.ask(tool_call("recall", {"key": "/tick/1"}))
        if taker == "another proxy":
            async with serving(
                upstream=parse_address(other.url), outbox=tmp_path / "other.db", checking=Checking()
            ):
                await reaches_ours(bridge, ours)
            assert "ours" not in keys_seen_by(other)
        else:
            await aiohttp_raw_server(answer, port=port)
            await reaches_ours(bridge, ours)
            assert seen == {("GET", None)}


@pytest.mark.parametrize("is_served", [False, True])
async def test_a_bridge_follows_its_outbox_to_another_duckbrain_only_with_the_file(ours, other, is_served):
    async with serving():
        pass
    async with bridging() as bridge, AsyncExitStack() as moved:
        await moved.enter_async_context(serving(upstream=parse_address(other.url), checking=Checking()))
        if not is_served:
            await moved.aclose()
        assert f"belongs to {other.url}" in refusal(await bridge.ask(remember()))
        assert "ours" not in keys_seen_by(other)

        edit(ours.url, other.url)
        assert output(await bridge.ask(remember()))["id"] == other.records("h3")[0]["id"]


async def test_a_bridge_that_is_older_than_the_outbox_keeps_to_the_files_duckbrain(ours, other):
    await ours.stop()
    async with bridging() as bridge, serving(upstream=parse_address(other.url), checking=Checking()):
        assert f"belongs to {other.url}" in refusal(await bridge.ask(remember()))
    assert "ours" not in keys_seen_by(other)


@pytest.mark.parametrize("table", ["", '[[project]]\nnamespace = "h3"'])
def test_a_file_with_a_key_and_no_upstream_is_for_the_default_address(ours, table):
    default_config().write_text(f'{table}\napi_key_file = "key"')
    config = load({})
    assert bridge_route(config).upstream == config["upstream"]


async def test_a_write_for_a_duckbrain_that_is_down_is_not_queued_for_another(ours, other):
    async with serving():
        pass
    await other.stop()
    async with bridging(api=parse_address(other.url)) as bridge:
        assert refusal(await bridge.ask(remember())).startswith("The memory is not stored.")
    assert len(ours.records("h3")) == 1


async def test_init_keeps_an_edit_and_says_what_a_new_address_drops(command, ours, other):
    async with serving():
        edit(ours.url, other.url)
        edited = default_config().read_text()
        said = await command("init", "--save", "--force", exits=2)
        assert (ours.url in said, other.url in said, default_config().read_text()) == (True, True, edited)

    edit(other.url, ours.url)
    assert "dropped: api_key_file, store, project." in await command(
        "init", "--save", "--force", "--api", other.url
    )
    saved = tomllib.loads(default_config().read_text())
    assert (saved["upstream"], saved.keys()) == (other.url, {"upstream", "listen", "max_size"})
    assert keys_seen_by(other) == {None}
