"""Flags, the environment and the config file, up to the point where `serve` would start."""

import json
import re
from pathlib import Path

import pytest
from structlog.testing import capture_logs

from proxy.cli import logs, main
from proxy.engine.interface import Policy
from proxy.inputs import Endpoint
from proxy.server import run as server
from proxy.settings import SETTINGS, Settings, default_config, load
from tests.entries import add

SAMPLE = '# für h3\ndeadline = "2m"\nmax-attempts = 3\nno_guard = true\nallowed-host = ["a", "b"]\n'


@pytest.fixture(autouse=True)
def started(monkeypatch):
    """What each `serve` was started with. None of them listens or connects."""
    calls = []

    async def serve(settings, *, secret):
        calls.append((settings, secret))

    monkeypatch.setattr(server, "serve", serve)
    monkeypatch.setattr(logs, "configure_logs", lambda: None)
    return calls


@pytest.fixture
def settings(run, started):
    def settings(*flags, env=None):
        result = run("serve", *flags, env=env)
        assert result.exit_code == 0, result.output
        return started[-1][0]

    return settings


@pytest.fixture
def config(tmp_path):
    return tmp_path / "proxy.toml"


def the_error(result):
    assert result.exit_code == 2
    [line] = [line for line in result.stderr.splitlines() if line.startswith("Error: ")]
    return line


def test_the_defaults_are_the_documented_ones(settings, path):
    given = settings()
    assert given._replace(invocation=given.invocation._replace(implied={})) == Settings(path)
    assert (str(given.upstream), str(given.listen)) == ("http://127.0.0.1:3000", "127.0.0.1:8765")
    assert given.policy == Policy(
        deadline=8, upstream_timeout=120, settle=10, max_attempts=12, max_body=102400
    )


@pytest.mark.parametrize("xdg", [None, "", "relative"])
def test_without_a_usable_state_folder_the_outbox_is_under_home(settings, tmp_path, xdg):
    given = settings(env={"XDG_STATE_HOME": xdg, "HOME": str(tmp_path)})
    assert given.outbox == tmp_path / ".local/state/duckbrain-proxy/outbox.db"


def test_a_flag_beats_the_environment_which_beats_the_file(settings, config):
    config.write_text("deadline = 1\nsettle = 1\nupstream_timeout = 1\n")
    env = {
        "DUCKBRAIN_PROXY_DEADLINE": "2",
        "DUCKBRAIN_PROXY_SETTLE": "2",
        "DUCKBRAIN_PROXY_CONFIG": str(config),
    }
    policy = settings("--deadline", "3", env=env).policy
    assert (policy.deadline, policy.settle, policy.upstream_timeout) == (3, 2, 1)


def test_switches_lists_and_the_secret_come_from_the_environment(settings, started):
    env = {"NO_GUARD": "1", "REBIND": "false", "ALLOWED_HOST": "a, b c", "SETTLE": "", "SECRET": "phrase\n"}
    given = settings(env={f"DUCKBRAIN_PROXY_{name}": value for name, value in env.items()})

    assert (given.policy.guard, given.rebind, given.allowed_hosts) == (False, False, ("a", "b", "c"))
    assert (given.policy.settle, started[-1][1]) == (10, b"phrase")


def test_values_take_units(settings):
    for text, seconds in {"1.5": 1.5, "250ms": 0.25, "2 m": 120, "1H": 3600, "30d": 2592000}.items():
        assert settings("--settle", text).policy.settle == seconds
    for text, size in {"512": 512, "100KiB": 102400, "100kb": 100_000, "1.5M": 1572864}.items():
        assert settings("--max-body", text).policy.max_body == size
    assert settings("--listen", "[::1]:0").listen == Endpoint("::1", 0)


@pytest.mark.parametrize(
    ("name", "value", "why"),
    [
        ("deadline", "soon", "not a duration"),
        ("deadline", "nan", "not a duration"),
        ("settle", "-1", "not a duration"),
        ("upstream-timeout", "0", "more than zero"),
        ("max-attempts", "0", "from 1 up"),
        ("max-attempts", "1.5", "whole number"),
        ("max-body", "1,5MB", "not a size"),
        ("max-body", "0", "less than one byte"),
        ("listen", "8765", "HOST:PORT"),
        ("listen", "localhost:65536", "HOST:PORT"),
        ("listen", "::1:80", "HOST:PORT"),
        ("upstream", "localhost:3000", "not a URL"),
        ("upstream", "http://localhost:port", "not valid"),
        ("upstream", "http://localhost/api/memories", "base URL"),
        ("upstream", "http://me:hunter2@localhost", "password"),
        ("upstream", "unix:", "socket's path"),
        ("upstream-host", "a/b", "not a host name"),
        ("allowed-host", "http://a", "not a host name"),
        ("outbox", "~no-such-user/x", "home folder"),
    ],
)
def test_a_bad_value_is_named_with_the_place_where_it_stands(run, started, config, name, value, why):
    variable = "DUCKBRAIN_PROXY_" + name.upper().replace("-", "_")
    config.write_text(f'{name} = "{value}"')

    for place, result in {
        f"--{name}": run("serve", f"--{name}", value),
        variable: run("serve", env={variable: value}),
        f"'{name}' in {config}": run("serve", "--config", config),
    }.items():
        assert place in the_error(result)
        assert why in the_error(result)
        assert "hunter2" not in result.output
    assert started == []


@pytest.mark.parametrize(
    "saved",
    [
        SAMPLE.encode(),
        SAMPLE.encode("utf-8-sig"),
        SAMPLE.replace("\n", "\r\n").encode("utf-16"),
        SAMPLE.replace("\n", "\r").rstrip().encode(),
    ],
    ids=["plain", "bom", "windows utf-16", "cr"],
)
def test_a_config_file_is_read_however_it_was_saved(settings, config, saved):
    config.write_bytes(saved)
    given = settings("--config", config)
    assert (given.policy, given.allowed_hosts) == (Policy(120, max_attempts=3, guard=False), ("a", "b"))


@pytest.mark.parametrize(
    ("saved", "why"),
    [
        (None, "No such file"),
        (SAMPLE.encode("latin-1"), "save it as UTF-8"),
        (b"\ndeadline = 8s", "line 2"),
        (b"dedline = 8", "no such setting"),
        (b'secret = "hunter2"', "no such setting"),
        (b"[serve]\ndeadline = 8", "no such setting"),
        (b"max-body = 1\nmax_body = 2", "given twice"),
        (b'rebind = "false"', "true or false"),
        (b"deadline = true", "a string or a number"),
        (b"deadline = [8]", "a string or a number"),
    ],
)
def test_a_bad_config_file_gives_its_name_and_the_cause(run, config, saved, why):
    if saved:
        config.write_bytes(saved)
    said = the_error(run("serve", "--config", config))
    assert str(config) in said
    assert why in said
    assert "hunter2" not in said


def test_one_config_file_leads_every_command_to_the_outbox_beside_it(run, settings, edits, path):
    add(edits, key="/found")
    config = Path(path.parent, "proxy.toml")
    config.write_text('outbox = "outbox.db"\ndeadline = 1\n')
    elsewhere = {"XDG_STATE_HOME": str(path.parent / "elsewhere")}

    assert settings("--config", config, env=elsewhere).outbox == path
    assert "/found" in run("outbox", "list", "--config", config, env=elsewhere).stdout


@pytest.mark.parametrize("xdg", ["config", "", "relative"])
def test_the_default_config_file_is_read_and_named(run, settings, edits, tmp_path, xdg):
    env = {"XDG_CONFIG_HOME": str(tmp_path / xdg) if xdg == "config" else xdg}
    config = tmp_path / ("config" if xdg == "config" else "home/.config") / "duckbrain-proxy/config.toml"
    assert f"none; `duckbrain-proxy init --save` writes {config}" in run("status", env=env).stdout
    config.parent.mkdir(parents=True)
    config.write_text("deadline = 1")

    assert settings(env=env).policy.deadline == 1
    assert settings("--config", "/dev/null", env=env).policy.deadline == 8
    assert re.search(rf"^Config +{config}$", run("status", env=env).stdout, re.MULTILINE)
    assert json.loads(run("status", "--json", env=env).stdout)["config"] == str(config)


def test_a_program_with_its_own_key_is_not_given_the_default_configs(monkeypatch, config):
    default_config().parent.mkdir(parents=True)
    for file in (default_config(), config):
        file.write_text('api_key_file = "key"')
        file.with_name("key").write_text("operator")
    assert load({}).credential() == (("X-API-Key", "operator"),)

    monkeypatch.setenv("DUCKBRAIN_API_KEY", "own")
    assert load({}).credential() == (("X-API-Key", "own"),)
    assert load({"config": config}).credential() == (("X-API-Key", "operator"),)


def test_the_default_configs_store_is_not_taken_for_another_duckbrains(settings, edits, path):
    default_config().parent.mkdir(parents=True)
    default_config().write_text('upstream = "http://127.0.0.1:1"\nstore = "/one"')
    assert settings().checking.store == load({"outbox": path})["store"] == Path("/one")

    edits.keep_setting("upstream", "http://127.0.0.1:2")
    assert settings("--upstream", "http://127.0.0.1:2").checking.store is None
    assert load({"outbox": path})["store"] is None


def test_a_serve_that_follows_duckbrain_keeps_its_outbox_and_says_what_it_leaves_out(settings):
    default_config().parent.mkdir(parents=True)
    default_config().write_text(
        'upstream = "http://127.0.0.1:1"\noutbox = "/one.db"\nlisten = "127.0.0.1:9"\nstore = "/one"'
    )
    with capture_logs() as logged:
        moved = settings("--upstream", "http://127.0.0.1:2", "--rebind")

    assert (moved.outbox, moved.listen.port, moved.checking.store) == (Path("/one.db"), 9, None)
    assert [each["cause"] for each in logged] == [
        f"{default_config()} is about http://127.0.0.1:1, not http://127.0.0.1:2, "
        "so these are left out: upstream, store."
    ]


def test_help_is_short_and_help_all_has_every_setting(run):
    def flags(*words):
        return re.findall(r"^  (?:-\w, )?(--[\w-]+)", run(*words).stdout.split("Options:")[1], re.MULTILINE)

    everything = set()
    for words in [
        *map(str.split, main.commands),
        *(["outbox", each] for each in main.commands["outbox"].commands),
    ]:
        short = flags(*words, "--help")
        assert 0 < len(short) <= 20, words
        everything.update(flags(*words, "--help-all") if "--help-all" in short else short)
    assert "--settle" not in flags("serve", "--help")
    assert {f"--{name.replace('_', '-')}" for name in SETTINGS} <= everything


def test_an_api_that_ends_in_mcp_gets_a_hint(run):
    said = the_error(run("mcp", "--print-config", "--api", "http://127.0.0.1:1/mcp/"))
    assert said.endswith("is for an MCP client; give http://127.0.0.1:1")
