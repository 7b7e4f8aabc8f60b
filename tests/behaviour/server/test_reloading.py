"""A reload, from the files on disk to the receiver."""

import asyncio
import os

import click
import pytest

from proxy.cli import main
from proxy.cli.serve import serve
from tests.behaviour.health.conftest import logged, receiver
from tests.behaviour.health.helpers import Receiver, findings, status
from tests.watching import row

__all__ = ["logged", "receiver"]


class Files:
    def __init__(self, folder, receiver):
        self.config, self.key, self.url = folder / "proxy.toml", folder / "api.key", receiver.url
        self.key.write_text("key-one\n")
        (folder / "events.jsonl").write_text(row(1))

    def write(self, *namespaces, top=""):
        head = f'notify = ["{self.url}"]\nnotify_after = 0\napi_key_file = "api.key"\n{top}\n'
        tables = [f'[[project]]\nnamespace = "{each}"\nevents = "events.jsonl"\n' for each in namespaces]
        self.config.write_text(head + "".join(tables))


@pytest.fixture
async def files(idle_rig, brain, tmp_path, receiver, monkeypatch):
    """Of a running proxy that watches `a` and `b`."""
    monkeypatch.setattr("proxy.reconcile.watch.Watcher.run", lambda _: asyncio.Event().wait())
    files = Files(tmp_path, receiver)
    files.write("a", "b")
    flags = ["--config", files.config, "--listen", "127.0.0.1:0", "--upstream", brain.url]
    with serve.make_context("serve", list(map(str, flags)), click.Context(main)) as ctx:
        idle_rig.settings = ctx.params["config"].for_server()
    await idle_rig.start()
    return files


def watched(rig):
    return {name: each.watch.credential[0][1] for name, each in rig.proxy.watchers.by_name.items()}


async def test_projects_come_and_go_and_an_unchanged_one_runs_on(files, idle_rig):
    before = idle_rig.proxy.watchers.by_name["a"]
    files.write("a", "c")

    await idle_rig.proxy.reloader.reload()

    assert [each["namespace"] for each in (await status(idle_rig))["projects"]] == ["a", "c"]
    assert idle_rig.proxy.watchers.by_name["a"] is before
    assert await findings(idle_rig) == []


async def test_a_rotated_key_is_taken_up_by_the_watch_and_the_checks(files, idle_rig, brain):
    await idle_rig.post()
    files.key.write_text("key-two\n")
    brain.requests.clear()

    await idle_rig.proxy.reloader.reload()
    await idle_rig.proxy.rounds.round()

    assert watched(idle_rig) == {"a": "key-two", "b": "key-two"}
    assert {seen.headers["X-API-Key"] for seen in brain.requests if "h3" in seen.target} == {"key-two"}


async def test_a_bad_file_changes_nothing_and_is_told_until_a_reload_succeeds(files, idle_rig, receiver):
    files.write("c")
    files.key.write_text("s3cret\nand more\n")

    await idle_rig.proxy.reloader.reload()

    told = await receiver.told("problem reload_refused")
    assert f"the key file {files.key}" in told["cause"]
    assert "s3cret" not in str(told)
    assert watched(idle_rig) == {"a": "key-one", "b": "key-one"}

    files.key.write_text("key-two\n")
    await idle_rig.proxy.reloader.reload()
    await receiver.told("resolved reload_refused")
    assert watched(idle_rig) == {"c": "key-two"}


async def test_each_way_in_which_the_config_can_be_bad_is_named(files, idle_rig):
    for spoil, cause in (
        (lambda: files.config.write_text("[[project"), "is not valid TOML"),
        (lambda: files.write("a", top='deadline = "soon"'), "'deadline' in"),
        (lambda: files.config.write_text("# nothing\n"), "is empty"),
        (files.write, "write `project = []`"),
        (lambda: files.config.write_text('[[project]]\nnamespace = "c"'), "write `notify = []`"),
        (files.config.unlink, "cannot read the config file"),
        (lambda: os.mkfifo(files.config), "is a pipe"),
    ):
        spoil()
        await idle_rig.proxy.reloader.reload()

        [problem] = (await status(idle_rig))["problems"]
        assert cause in problem["cause"]
        assert list(watched(idle_rig)) == ["a", "b"]


async def test_all_projects_and_targets_can_be_dropped_by_name(files, idle_rig):
    files.config.write_text("project = []\nnotify = []\n")
    await idle_rig.proxy.reloader.reload()

    assert (watched(idle_rig), await findings(idle_rig)) == ({}, [])


async def test_messages_go_to_the_new_target_alone(files, idle_rig, receiver, aiohttp_raw_server):
    new = Receiver()
    files.url = str((await aiohttp_raw_server(new.handle)).make_url("/"))
    files.write("a", "b")
    await idle_rig.proxy.reloader.reload()

    files.config.unlink()
    await idle_rig.proxy.reloader.reload()

    await new.told("problem reload_refused")
    assert receiver.messages == []


async def test_a_setting_that_needs_a_restart_warns_for_as_long_as_it_differs(files, idle_rig):
    files.write("a", top='deadline = "1s"')
    for _ in range(2):
        await idle_rig.proxy.reloader.reload()
        assert (await status(idle_rig))["warnings"] == ["a reload cannot change deadline"]
    assert list(watched(idle_rig)) == ["a"]

    files.write("a")
    await idle_rig.proxy.reloader.reload()
    assert await findings(idle_rig) == []
