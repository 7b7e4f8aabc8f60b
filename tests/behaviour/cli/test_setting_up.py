"""`init --save`, after which no command needs a flag."""

import asyncio
import json
import os
import shutil
import sys
import tomllib

import pytest

import duckbrain_proxy
from proxy.cli.serve import bridge_route
from proxy.inputs import Endpoint
from proxy.server.run import running
from proxy.settings import default_config, load
from proxy.testing import StandIn
from tests.behaviour.reconcile.helpers import repo

pytestmark = pytest.mark.usefixtures("virtual_clock")
KEY = {"DUCKBRAIN_API_KEY": "sesame"}


@pytest.fixture
async def brain(tmp_path):
    async with StandIn(tmp_path / "duckbrain" / "namespaces", api_keys=["sesame"]) as brain:
        brain.reported_root = str(brain.root)
        for tick in range(1, 6):
            brain.seed("h3", f"/tick/{tick}", "a narration")
        yield brain


@pytest.fixture
def save(command, brain):
    return lambda *more, **options: command("init", "--save", "--upstream", brain.url, *more, **options)


def saved():
    return tomllib.loads(default_config().read_text())


async def test_after_it_plain_commands_have_the_key_the_store_and_the_projects(
    save, command, run, brain, tmp_path, unused_tcp_port
):
    repo(tmp_path / "src/h3", *range(1, 6))
    said = await save(tmp_path / "src", "--listen", f"127.0.0.1:{unused_tcp_port}", env=KEY)

    protected, exposed = said.split("Not protected:")
    assert all(each in protected for each in (str(brain.root.parent), "1 project watched"))
    assert "nobody is told of a problem" in exposed
    assert "Next: run `duckbrain-proxy serve`" in exposed
    assert "sesame" not in said + default_config().read_text()
    folder = default_config().parent
    assert {each.name: each.stat().st_mode & 0o777 for each in (folder, *folder.iterdir())} == {
        "duckbrain-proxy": 0o700,
        "config.toml": 0o600,
        "api.key": 0o600,
    }

    settings = load({}).for_server()
    assert settings.checking.credential == settings.watches[0].credential == (("X-API-Key", "sesame"),)
    async with running(settings) as proxy:
        assert str(load({}).access().api) == str(bridge_route(load({})).api) == proxy.url
        record = await asyncio.to_thread(duckbrain_proxy.write, namespace="h3", key="/note", content="text")
        await proxy.rounds.round()
        assert "VERDICT: VERIFIED" in await command("check")
        assert f"Config: {default_config()}" in (await asyncio.to_thread(run, "doctor")).stdout
    assert (str(load({}).access().api), str(bridge_route(load({})).api)) == (brain.url, proxy.url)

    shutil.rmtree(brain.root / "h3")
    assert "`duckbrain-proxy recover --apply`" in await command("recover", exits=1)
    await command("recover", "--apply")
    assert (len(brain.records("h3")), brain.records("h3", "/note")[0]["id"]) == (6, record.id)
    assert json.loads(await command("status", "--json"))["ok"]


async def test_it_needs_no_project_and_names_a_key_file_that_others_can_read(save, brain, tmp_path):
    (key := tmp_path / "key").write_text("sesame\n")
    key.chmod(0o644)
    exposed = (await save("--api-key-file", key)).split("Not protected:")[1]

    assert saved() == {"upstream": brain.url, "api_key_file": str(key), "store": str(brain.root.parent)}
    assert all(each in exposed for each in (f"chmod 600 {key}", "no project's ledger is watched"))
    assert str(bridge_route(load({})).api) == brain.url


async def test_nothing_is_saved_that_does_not_work(save, brain, tmp_path):
    assert "DUCKBRAIN_API_KEY or --api-key-file" in await save(exits=3)
    await save(exits=3, env={"DUCKBRAIN_API_KEY": "wrong"})
    assert "there is no folder" in await save("--store", tmp_path / "typo", exits=3, env=KEY)
    await brain.stop()
    await save(exits=3, env=KEY)

    assert not default_config().parent.exists()


async def test_it_replaces_nothing_unasked_and_force_keeps_what_was_edited(save, brain, tmp_path):
    repo(tmp_path / "h3", *range(1, 6))
    default_config().parent.mkdir(parents=True)
    default_config().with_name("api.key").write_text("older")
    assert "api.key exists" in await save(exits=2, env=KEY)
    before = f'upstream = "{brain.url}"\nmax-size = "2GiB"\n' + (
        f'''[[project]]\nnamespace = "h3"\nrepo = "{tmp_path}/h3"\nbackfill = true\n'''
    )
    default_config().write_text(before)
    assert "add --force" in await save(exits=2, env=KEY)
    assert default_config().read_text() == before

    said = await save("--force", tmp_path / "h3", "--notify", "http://127.0.0.1:1/s3cret", env=KEY)

    assert (saved()["max-size"], saved()["notify"]) == ("2GiB", ["http://127.0.0.1:1/s3cret"])
    assert saved()["project"] == tomllib.loads(before)["project"]
    assert "s3cret" not in said
    old = {each.name: each.read_text() for each in default_config().parent.glob("*.old")}
    assert old == {"config.toml.old": before, "api.key.old": "older"}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
async def test_force_keeps_comments_and_the_projects_that_are_not_settled(save, brain, tmp_path, encoding):
    repo(tmp_path / "unheard-of", *range(1, 6))
    await save(tmp_path / "unheard-of", exits=3, env=KEY)
    head, blank, unsettled = default_config().read_text().partition("\n\n")
    own = f'# by night\nnotify = ["http://127.0.0.1:1/old"]  # the pager{blank}{unsettled}'
    default_config().write_text(f"{head}\n{own}", encoding=encoding)

    urls = ("--notify", "http://127.0.0.1:1/new", "--heartbeat", "http://127.0.0.1:1/beat")
    await save("--force", tmp_path / "unheard-of", *urls, exits=3, env=KEY)

    assert "# [[project]]" in unsettled
    assert default_config().read_text().endswith(own.replace("/old", "/new"))
    assert saved()["heartbeat"] == "http://127.0.0.1:1/beat"


@pytest.mark.parametrize("others", [[], ["other"]])
async def test_force_adds_a_project_to_an_inline_array(save, brain, tmp_path, others):
    repo(tmp_path / "h3", *range(1, 6))
    inline = ", ".join(f'{{namespace = "{name}"}}' for name in others)
    default_config().parent.mkdir(parents=True)
    default_config().write_text(f'project = [{inline}]\nupstream = "{brain.url}"')

    await save("--force", tmp_path / "h3", env=KEY)

    assert [each["namespace"] for each in saved()["project"]] == [*others, "h3"]
    assert saved()["upstream"] == brain.url


async def test_a_link_stays_a_link_and_a_pipe_is_not_replaced(save, brain, tmp_path):
    default_config().parent.mkdir(parents=True)
    (target := tmp_path / "dotfile").touch()
    default_config().symlink_to(target)
    os.mkfifo(pipe := default_config().with_name("api.key"))
    assert "not an ordinary file" in await save("--force", exits=2, env=KEY)

    pipe.unlink()
    await save("--force", env=KEY)
    assert default_config().is_symlink()
    assert brain.url in target.read_text()


async def test_projects_that_clash_with_the_files_own_are_not_saved(save, brain, tmp_path):
    repo(tmp_path / "h3", *range(1, 6))
    default_config().parent.mkdir(parents=True)
    before = f'upstream = "{brain.url}"\n[[project]]\nnamespace = "h3"\nname = "first"\n'
    default_config().write_text(before)

    assert "'first'" in await save("--force", tmp_path / "h3", exits=2, env=KEY)
    assert [each.read_text() for each in default_config().parent.iterdir()] == [before]


async def test_a_command_does_not_send_duckbrains_host_to_the_proxy(idle_rig, unused_tcp_port):
    await idle_rig.start(listen=Endpoint("127.0.0.1", unused_tcp_port), upstream_host="localhost")
    config = load({"outbox": idle_rig.settings.outbox})
    assert (str(config.access().api), config.access().upstream_host) == (idle_rig.url, None)

    await idle_rig.stop()
    assert (config.access().api, config.access().upstream_host) == (idle_rig.settings.upstream, "localhost")


async def test_a_closed_pipe_is_not_taken_for_a_failure_to_save(brain):
    reading, writing = os.pipe()
    os.close(reading)
    arguments = "-m", "proxy", "init", "--save", "--upstream", brain.url
    process = await asyncio.create_subprocess_exec(
        sys.executable, *arguments, stdout=writing, stderr=asyncio.subprocess.PIPE, env=os.environ | KEY
    )
    os.close(writing)

    assert (await process.communicate())[1] == b""
    assert (process.returncode, saved()["upstream"]) == (1, brain.url)
