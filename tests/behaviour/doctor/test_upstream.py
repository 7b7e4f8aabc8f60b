"""What `doctor` makes of whatever is at `--api`."""

import asyncio
import json

import pytest
from aiohttp import web

from proxy.testing import Fault, Grant, StandIn

both = pytest.mark.parametrize("generation", ["august", "november"])
AFTER_KEY = ("generation", "namespace", "rate-limit")
AFTER_SERVER = ("host", "key", *AFTER_KEY)


@both
async def test_a_sound_set_up_passes_and_nothing_is_written(doctor, brain, generation, path):
    brain.api_keys = ["the-secret-key"]
    brain.seed("h3", "/tick/1", "a private narration")

    report = await doctor("--store", brain.root, key="the-secret-key")

    assert report.exit_code == 0
    assert set(report.statuses("server", *AFTER_SERVER, "store")) == {"ok"}
    assert (report.json["generation"], report.json["through_proxy"]) == (generation, False)
    assert {seen.method for seen in brain.requests} == {"GET"}
    assert not path.parent.exists()
    assert "the-secret-key" not in report.text
    assert "private" not in report.text


@both
async def test_it_sees_duckbrain_through_the_proxy(doctor, rig, generation):
    await rig.post()

    report = await doctor(api=rig.url)

    assert (report.exit_code, report.json["generation"], report.json["through_proxy"]) == (
        0,
        generation,
        True,
    )
    assert report.statuses("namespace", "integrity", "upstream") == ["ok", "ok", "ok"]


async def test_a_proxy_whose_duckbrain_is_down_is_a_fault(doctor, rig, brain):
    await brain.stop()

    assert (await doctor(api=rig.url)).says("server", "fault", "the proxy answers, but DuckBrain at")


async def test_a_closed_port_is_named_and_what_depends_on_it_is_skipped(doctor, brain):
    await brain.stop()

    report = await doctor()

    assert report.says("server", "fault", "connection refused")
    assert set(report.statuses(*AFTER_SERVER)) == {"skipped"}
    assert report["permissions"]["status"] == "ok"


@pytest.mark.parametrize(
    "answer",
    [
        lambda: web.Response(text="<html>", content_type="text/html"),
        lambda: web.json_response({"error": "log in"}, status=401),
        lambda: web.json_response({"status": "healthy"}),
        lambda: web.json_response([]),
        lambda: web.Response(status=302, headers={"Location": "/login"}),
    ],
    ids=["page", "login", "another healthy service", "array", "redirect"],
)
async def test_another_kind_of_server_is_named_and_never_gets_the_key(doctor, aiohttp_raw_server, answer):
    keys = set()

    async def handle(request):
        keys.add(request.headers.get("X-API-Key"))
        return answer()

    server = await aiohttp_raw_server(handle)

    report = await doctor(api=str(server.make_url("")), key="the-secret-key")

    assert report.says("server", "fault", "is not DuckBrain")
    assert keys == {None}


@pytest.mark.parametrize(
    ("greeting", "seconds", "words"),
    [
        (b"", "0.3", "gave no reply within 0.3 s"),
        (b"SSH-2.0-OpenSSH\r\n\r\n", "60", "did not answer in HTTP"),
    ],
)
async def test_a_port_that_speaks_no_http_does_not_hang_it(doctor, greeting, seconds, words):
    ended = asyncio.Event()

    async def handle(reader, writer):
        await reader.readuntil(b"\r\n\r\n")
        writer.write(greeting)
        await reader.read()
        writer.close()
        ended.set()

    async with await asyncio.start_server(handle, "127.0.0.1", 0) as server:
        port = server.sockets[0].getsockname()[1]
        report = await doctor("--timeout", seconds, api=f"http://127.0.0.1:{port}")
        await ended.wait()

    assert report.says("server", "fault", words)


@both
async def test_a_refused_host_is_named(doctor):
    report = await doctor("--upstream-host", "brain.internal")

    assert report.says("host", "fault", "--upstream-host localhost")
    assert report.statuses("key", "namespace") == ["skipped", "skipped"]


async def test_a_host_that_the_proxy_refuses_is_told_from_one_that_duckbrain_does(doctor, rig):
    by_proxy = await doctor("--upstream-host", "proxy.internal", api=rig.url)
    await rig.start(upstream_host="brain.internal")
    by_duckbrain = await doctor(api=rig.url)

    assert by_proxy.says("host", "fault", "--allowed-host")
    assert by_duckbrain.says("host", "fault", "Start the proxy with --upstream-host")


@both
@pytest.mark.parametrize(("key", "words"), [(None, "none was given"), ("a-stale-key", "refuses the key")])
async def test_a_missing_or_wrong_key_is_named(doctor, brain, key, words):
    brain.api_keys = ["right"]

    report = await doctor(key=key)

    assert report.says("key", "fault", words)
    assert report.statuses("server", "host", *AFTER_KEY) == ["ok", "ok", "skipped", "skipped", "skipped"]
    assert "a-stale-key" not in report.text


@pytest.mark.parametrize("generation", ["november"])
@pytest.mark.parametrize("grant", [Grant(read=False), Grant(namespaces=["other"])])
async def test_a_key_that_may_not_read_is_a_fault(doctor, brain, grant):
    brain.api_keys = {"key": grant}

    assert (await doctor(key="key")).says("key", "fault", "does not let it read")


@pytest.mark.parametrize("generation", ["november"])
async def test_a_degraded_duckbrain_passes(doctor, brain):
    brain.healthy = False

    assert (await doctor()).exit_code == 0


@both
async def test_a_missing_namespace_is_not_called_unreadable(doctor, generation):
    report = await doctor()

    assert report.says("namespace", "warning", "does not exist")
    assert (report.exit_code, report.json["generation"]) == (0, generation)


@both
async def test_the_rate_limit_is_reported(doctor, tmp_path, generation):
    async with StandIn(tmp_path / "limited", generation=generation, rate_limit=600) as limited:
        roomy = await doctor(api=limited.url)
    async with StandIn(tmp_path / "limited", generation=generation, rate_limit=60, burst=4) as limited:
        tight = await doctor(api=limited.url)

    assert roomy.says("rate-limit", "ok", "600 requests a minute")
    assert tight.says("rate-limit", "warning", "--rate-limit")


async def test_a_passing_429_is_waited_out_and_a_lasting_one_is_a_fault(doctor, brain):
    brain.seed("h3", "/tick/1", "text")
    brain.inject(Fault.reply(429, {}, headers={"Retry-After": "0.1"}), on="read")
    passing = await doctor()
    brain.inject(Fault.reply(429, {}, headers={"Retry-After": "500"}), on="read")
    lasting = await doctor("--timeout", "0.5")

    assert passing.statuses("namespace", "rate-limit") == ["ok", "warning"]
    assert lasting.statuses("namespace", "rate-limit") == ["skipped", "fault"]


async def test_each_project_of_a_config_file_is_checked_with_its_own_key(command, brain, tmp_path):
    brain.api_keys = ["right"]
    (tmp_path / "events.jsonl").write_text('{"tick_number": 1}\n')
    for name in ("right", "wrong"):
        (tmp_path / name).write_text(name)
    table = '[[project]]\nnamespace = "{0}"\napi_key_file = "{0}"\nevents = "events.jsonl"\n'
    (tmp_path / "config.toml").write_text(table.format("right") + table.format("wrong"))

    result = await command("--config", tmp_path / "config.toml", "--json")

    found = {
        (each["namespace"], each["check"]): each["status"] for each in json.loads(result.stdout)["findings"]
    }
    assert (found["right", "key"], found["wrong", "key"], found["wrong", "ledger"]) == ("ok", "fault", "ok")


async def test_the_readable_report_has_each_fix_and_no_control_character(command, brain):
    brain.api_keys = ["right"]

    result = await command("-n", "h3", "--events", "no\x1b[2Jledger")

    assert result.exit_code == 1
    assert "FAULT    key" in result.stdout
    assert "Fix:  Give one in --api-key-file" in result.stdout
    assert r"no\x1b[2Jledger" in result.stdout
    assert result.stdout.splitlines()[-1].startswith("NOT OK: 2 faults")
