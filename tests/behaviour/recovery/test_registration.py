"""What `recover` puts back into DuckBrain's config."""

import json
import shutil

import pytest

from proxy.recovery import registration
from proxy.recovery import store as store_files
from proxy.testing import Fault
from tests.behaviour.recovery.helpers import keys, lose, write

REGISTERED = {"defaultNamespace": "h3", "namespaceMappings": {"h3": "namespaces/h3"}}


@pytest.fixture
async def config(rig, brain, store):
    """It registers h3 and not `plain`, and `serve` has seen it."""
    path = brain.root.parent / "duckbrain.config.json"
    path.write_text(json.dumps(REGISTERED | {"embedding": {"apiKey": "a secret"}}))
    for name in ("h3", "plain"):
        await write(rig, "/k", namespace=name)
    await rig.proxy.rounds.round()
    return path


async def test_a_lost_config_gets_its_namespaces_back_and_nothing_else(rig, brain, recover, config):
    config.unlink()
    shutil.rmtree(brain.root)
    await rig.proxy.rounds.round()
    assert ((await recover())["registrations"], config.exists()) == ([], False)

    report = await recover("--apply", as_json=False)

    assert (report["exit"], "Registered with DuckBrain again: h3." in report["text"]) == (0, True)
    assert json.loads(config.read_text()) == REGISTERED | {"namespacesPath": "./namespaces"}


@pytest.mark.parametrize(("active", "then"), [("default", "h3"), ("unused", "h3"), ("plain", "plain")])
async def test_a_new_config_keeps_what_it_says(rig, brain, recover, config, active, then):
    new = {"defaultNamespace": active, "namespaceMappings": {active: "there"}, "authorEmail": "a@example.com"}
    config.write_text(json.dumps(new))
    config.chmod(0o600)
    shutil.rmtree(brain.root)
    await write(rig, "/since", namespace="plain")
    await rig.proxy.rounds.round()

    await recover("--apply")

    paths = {active: "there", "h3": "namespaces/h3"}
    assert json.loads(config.read_text()) == new | {"defaultNamespace": then, "namespaceMappings": paths}
    assert config.stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize("loses_all", [False, True])
async def test_a_namespace_that_somebody_unregistered_stays_so(rig, brain, recover, config, loses_all):
    config.write_text("{}")
    if loses_all:
        await rig.proxy.rounds.round()
        shutil.rmtree(brain.root)
    else:
        lose(brain, *await write(rig, "/k"))

    assert ("/k" in keys(await recover("--apply"), "restored"), config.read_text()) == (True, "{}")


@pytest.mark.parametrize("text", ["{torn", "\ufeff{}"], ids=["torn", "with a BOM"])
async def test_a_config_that_duckbrain_ignores_is_left_and_holds_up_no_record(brain, recover, config, text):
    config.write_text(text)
    shutil.rmtree(brain.root)

    report = await recover("--apply", as_json=False)

    assert (report["exit"], config.read_text()) == (0, text)
    assert f"h3 could not be registered again: {config} is not a JSON object." in report["text"]


async def test_a_config_that_is_a_link_to_itself_holds_up_no_record(brain, recover, config):
    config.unlink()
    config.symlink_to(config.name)
    shutil.rmtree(brain.root)

    report = await recover("--apply")

    assert (report["exit"], [bool(each["obstacle"]) for each in report["registrations"]]) == (0, [True])


async def test_a_config_points_at_the_restored_store_and_not_where_it_once_was(rig, brain, recover, config):
    once = {"namespacesPath": "/old/namespaces", "namespaceMappings": {"h3": "/old/namespaces/h3"}}
    config.write_text(json.dumps(REGISTERED | once))
    await rig.proxy.rounds.round()
    config.unlink()
    shutil.rmtree(brain.root)

    await recover("--apply")

    assert json.loads(config.read_text()) == REGISTERED | {"namespacesPath": "./namespaces"}


@pytest.mark.parametrize("is_written_off", [False, True])
@pytest.mark.parametrize("active", ["default", "plain"])
async def test_a_purged_namespace_does_not_come_back_as_the_default(
    rig, brain, recover, config, active, is_written_off
):
    new = {"defaultNamespace": active, "namespaceMappings": {"plain": "namespaces/plain"}}
    config.write_text(json.dumps(new))
    shutil.rmtree(brain.root / "h3")
    await rig.proxy.rounds.round()
    if is_written_off:
        await recover("--write-off", "-n", "h3", as_json=False)
        await rig.proxy.rounds.round()
    config.unlink()
    shutil.rmtree(brain.root)

    await recover("--apply")

    assert json.loads(config.read_text()) == new | {"namespacesPath": "./namespaces"}


async def test_what_duckbrain_writes_to_its_config_meanwhile_stays(brain, recover, config, monkeypatch):
    config.write_text("{}")
    shutil.rmtree(brain.root)
    write_file, theirs = store_files.write, {"namespaceMappings": {"new": "namespaces/new"}}

    def write_beside_duckbrain(path, *rest):
        if path.name == config.name:
            config.write_text(json.dumps(theirs))
        return write_file(path, *rest)

    monkeypatch.setattr(store_files, "write", write_beside_duckbrain)
    await recover("--apply")

    assert json.loads(config.read_text())["namespaceMappings"].keys() == {"new", "h3"}


def test_the_configs_folder_is_no_more_open_than_the_namespace_was(tmp_path):
    tmp_path.chmod(0o755)
    root = tmp_path / "duckbrain/namespaces"
    kept = json.dumps(REGISTERED)

    registration.put_back(root / "h3", kept, 0o700)

    assert root.parent.stat().st_mode & 0o777 == 0o700


@pytest.fixture
async def empty(rig, brain, config):
    """A registered namespace without a record, which `serve` has seen."""
    await rig.request("POST", "/api/namespaces", json={"name": "empty"})
    config.write_text(json.dumps({"namespaceMappings": {"h3": "namespaces/h3", "empty": "namespaces/empty"}}))
    await rig.proxy.rounds.round()
    return brain.root / "empty"


@pytest.mark.parametrize("loses_config", [False, True])
async def test_an_empty_namespace_comes_back_with_the_store(rig, brain, recover, config, empty, loses_config):
    if loses_config:
        config.write_text("{}")
    shutil.rmtree(brain.root)
    await write(rig, "/since", namespace="plain")
    await rig.proxy.rounds.round()

    report = await recover("--apply")

    assert (await rig.request("GET", "/api/memories?namespace=empty")).json["items"] == []
    assert json.loads(config.read_text())["namespaceMappings"].keys() == {"h3", "empty"}
    assert {"namespace": "empty", "obstacle": None} in report["registrations"]


@pytest.mark.parametrize("how", ["directly", "through the proxy"])
async def test_an_empty_namespace_that_was_deleted_stays_so(rig, brain, recover, config, empty, how):
    shutil.rmtree(empty)
    if how == "directly":
        await rig.proxy.rounds.round()
    else:
        brain.inject(Fault.reply(200, {"success": True}), on=lambda seen: seen.method == "DELETE")
        await rig.request("DELETE", "/api/namespaces/empty")
    config.unlink()
    shutil.rmtree(brain.root)

    await recover("--apply")

    assert (empty.exists(), list(json.loads(config.read_text())["namespaceMappings"])) == (False, ["h3"])
