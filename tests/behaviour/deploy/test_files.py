"""The deployment files agree with the program that they start."""

import json
import os
import re
import shlex
import subprocess
import sys
import textwrap
import tomllib
from pathlib import Path

import pytest
import yaml
from packaging.requirements import Requirement

from docker import launch
from proxy.cli import main
from proxy.cli.recover import recover
from proxy.cli.serve import serve
from proxy.cli.status import status
from proxy.duckbrain.address import is_loopback
from proxy.duckbrain.files import USUAL_STORE
from proxy.settings import Settings, on_loopback, variable_of

ROOT = Path(__file__).parents[3]
DOCKERFILE = (ROOT / "docker/Dockerfile").read_text()
UNIT = (ROOT / "docker/duckbrain-proxy.service").read_text()
MANUAL = (ROOT / "docs/deployment.md").read_text()
COMPOSE = re.sub(r"\$\{\w+:-(.*?)\}", r"\1", (ROOT / "docker/compose.yaml").read_text())
SERVICES = yaml.safe_load(COMPOSE)["services"]


def one(pattern, text):
    [found] = re.findall(pattern, text, re.MULTILINE)
    return found


def service(name):
    return one(rf"^  {name}:\n((?:    .*\n)+)", COMPOSE.partition("\nnetworks:")[0])


@pytest.fixture
def settings_of(monkeypatch):
    """What a command makes of the variables of the image and of a service."""

    def parse(command, name):
        for variable, value in re.findall(r"(DUCKBRAIN_\w+)(?:=|: )(\S+)", DOCKERFILE + service(name)):
            monkeypatch.setenv(variable, value)
        return command.make_context(command.name, []).params["config"]

    return parse


def test_every_variable_that_is_named_is_one_that_serve_reads():
    named = set(re.findall(r"DUCKBRAIN_PROXY_[A-Z_]+", DOCKERFILE + COMPOSE + UNIT + MANUAL))

    assert len(named) > 3
    assert named - {variable_of(option.name) for option in serve.params} <= {"DUCKBRAIN_PROXY_SECRET"}


@pytest.mark.parametrize(
    "words",
    [
        json.loads(one(r"^ENTRYPOINT (.*)", DOCKERFILE)) + json.loads(one(r"^CMD (.*)", DOCKERFILE)),
        shlex.split(one(r"^ExecStart=(.*)", UNIT)),
    ],
    ids=["image", "unit"],
)
def test_serve_is_started_directly_and_with_flags_that_it_has(words):
    program, command, *flags = words

    assert Path(program).name in tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["scripts"]
    assert main.commands[command].make_context(command, flags).command is serve


@pytest.mark.parametrize("name", ["proxy", "proxy-on-host"])
def test_serve_and_status_share_an_outbox_on_the_volume(settings_of, name):
    outbox = settings_of(serve, name)["outbox"]

    assert settings_of(status, name)["outbox"] == outbox
    assert (
        {str(outbox.parent)}
        == {one(r"^VOLUME (.*)", DOCKERFILE)}
        == set(re.findall(r"- outbox:(.*)", COMPOSE))
    )


@pytest.mark.parametrize("name", ["proxy", "proxy-on-host"])
def test_the_commands_in_a_container_can_find_its_proxy(settings_of, name):
    assert str(on_loopback(settings_of(serve, name)["listen"])) == "http://127.0.0.1:8765"


def test_on_the_hosts_network_the_proxy_listens_on_loopback(settings_of):
    assert one(r"network_mode: (.*)", COMPOSE) == one(r"network_mode: (.*)", service("proxy-on-host"))
    assert is_loopback(settings_of(serve, "proxy-on-host")["listen"].host)


def test_only_the_proxy_and_its_console_are_published_and_on_loopback(settings_of):
    settings = settings_of(serve, "proxy")
    listen, console = settings["listen"], settings["console_listen"]

    assert (listen.host, console.host) == ("0.0.0.0", "0.0.0.0")
    # The link from `page` has the container's port, so the host's must be the same.
    assert [port for each in SERVICES.values() for port in each.get("ports", ())] == [
        f"127.0.0.1:{each.port}:{each.port}" for each in (listen, console)
    ]


def test_siblings_accept_the_names_that_they_are_called_by(settings_of):
    settings = settings_of(serve, "proxy")
    name, port = settings["upstream"].authority.split(":")

    assert {f"--port={port}", "--bind-all"} <= set(one(r"command: \[(.*)\]", service(name)).split(", "))
    assert {"proxy", one(r"container_name: (.*)", COMPOSE)} <= set(settings["allowed_host"])


def test_the_sibling_may_write_the_folder_that_holds_the_store(settings_of):
    [data] = SERVICES["duckbrain"]["volumes"]
    volume, folder = data.split(":")

    assert f"{volume}:{settings_of(recover, 'proxy')['store']}" in SERVICES["proxy"]["volumes"]
    assert SERVICES["duckbrain"]["environment"]["DUCKBRAIN_NAMESPACES_PATH"] == f"{folder}/namespaces"


def test_on_the_host_the_usual_store_is_mounted_writable_and_is_never_created(settings_of):
    assert {
        "type": "bind",
        "source": USUAL_STORE,
        "target": str(settings_of(recover, "proxy-on-host")["store"]),
        "bind": {"create_host_path": False},
    } in SERVICES["proxy-on-host"]["volumes"]


def test_compose_deletes_no_volume_and_finds_those_that_it_once_made():
    assert yaml.safe_load(COMPOSE)["volumes"] == {
        name: {"external": True, "name": f"${{COMPOSE_PROJECT_NAME}}_{name}"}
        for name in ("outbox", "duckbrain")
    }


@pytest.mark.parametrize("name", ["proxy", "proxy-on-host"])
def test_nothing_runs_before_the_launcher_has_left_root(name):
    assert {"init", "entrypoint", "privileged"}.isdisjoint(SERVICES[name])
    assert f"launch.py {one(r'^ENV PATH=(.*):', DOCKERFILE)}/duckbrain-proxy " in DOCKERFILE
    assert str(launch.VOLUME) == one(r"^VOLUME (.*)", DOCKERFILE)


def test_the_unit_has_no_settings_that_the_commands_lack():
    assert re.findall(r"^Environment.*", UNIT, re.MULTILINE) == []
    assert shlex.split(one(r"^ExecStart=(.*)", UNIT))[1:] == ["serve"]


@pytest.mark.parametrize(
    "seconds",
    [one(r"stop_grace_period: (\d+)s", COMPOSE), one(r"^TimeoutStopSec=(\d+)s", UNIT)],
    ids=["compose", "unit"],
)
def test_a_stop_is_given_well_over_the_time_that_it_takes(seconds):
    assert int(seconds) >= 2 * Settings(Path()).stop_grace


def test_the_build_is_given_all_that_the_package_is_made_from():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    needed = {
        project["project"]["readme"],
        *project["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"],
    }
    copies = re.findall(r"^COPY (?!--from)(.*) \S+$", DOCKERFILE, re.MULTILINE)
    let_in = re.findall(r"^!(.*)", (ROOT / ".dockerignore").read_text(), re.MULTILINE)

    assert needed <= set(" ".join(copies).split()) <= set(let_in)


@pytest.fixture
def start_sibling(tmp_path):
    """Runs the entry point of the service `duckbrain`, with a `node` that prints its folder and arguments."""
    script = textwrap.dedent(one(r"- \|\n((?: {8}.*\n)+)", service("duckbrain")))
    (tmp_path / "node").write_text('#!/bin/sh\necho "$PWD" "$@"\n')
    (tmp_path / "node").chmod(0o700)
    (tmp_path / "data").mkdir()
    script = script.replace("$$", "$").replace("/data", f"{tmp_path}/data")
    usual = dict(re.findall(r"^ {6}(DUCKBRAIN_\w+): ?(.*)", service("duckbrain"), re.MULTILINE))

    def start(**variables):
        env = os.environ | usual | variables | {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
        return subprocess.run(["sh", "-euc", script, "sh", "http"], env=env, capture_output=True, text=True)

    return start


def test_the_sibling_asks_for_a_key_and_has_its_config_beside_the_store(start_sibling, tmp_path):
    keys = tmp_path / "home/.duckbrain/auth.json"
    refused = start_sibling()
    assert (refused.returncode != 0, refused.stdout, "DUCKBRAIN_API_KEY" in refused.stderr) == (
        True,
        "",
        True,
    )
    assert start_sibling(DUCKBRAIN_AUTH="none").stdout.endswith(" --auth=none\n")

    folder, _, *arguments = start_sibling(DUCKBRAIN_API_KEY='a"b\\c').stdout.split()
    assert (folder, arguments) == (f"{tmp_path}/data", ["http", "--auth=apikey"])
    assert keys.stat().st_mode & 0o077 == 0

    assert start_sibling(DUCKBRAIN_API_KEY="beside a file of keys").returncode == 0
    assert [each["key"] for each in json.loads(keys.read_text())["apiKeys"]] == ['a"b\\c']


def test_either_generation_can_be_deployed():
    assert set(one(r"^After=(.*)", UNIT).split()) == {"duckbrain.service", "duckbrain-http.service"}
    assert all("DUCKBRAIN_API_KEY:" in service(name) for name in ("proxy", "proxy-on-host"))


def test_a_plain_install_has_every_library_that_the_package_imports():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    packages = project["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"]
    source = "".join(file.read_text() for each in packages for file in (ROOT / each).rglob("*.py"))
    imported = set(re.findall(r"^ *(?:from|import) (\w+)[\w.]*(?: import |$|  #)", source, re.MULTILINE))
    declared = {Requirement(each).name.replace("-", "_") for each in project["project"]["dependencies"]}

    assert imported - sys.stdlib_module_names - {*packages, "_typeshed"} == declared


def test_the_lock_file_pins_what_pyproject_asks_for_and_names_no_host():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    wanted = [*map(Requirement, project["dependencies"])]
    lock = (ROOT / "docker/requirements.txt").read_text()
    lines = [line for line in lock.splitlines() if not line.startswith("#")]
    direct = dict(re.findall(r"^([\w-]+)==(\S+) .*\(pyproject.toml\)", lock, re.MULTILINE))

    assert [line for line in lines if not re.fullmatch(r"[\w-]+==[^/@]+", line)] == []
    assert set(direct) == {each.name for each in wanted}, "run `make lock`"
    assert [each for each in wanted if direct[each.name] not in each.specifier] == [], "run `make lock`"
