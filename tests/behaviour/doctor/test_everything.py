"""`doctor` without `-n`, and its trial message."""

import asyncio
import shutil

import pytest

from outbox.files import beside, noted_damage
from proxy.duckbrain.address import parse_address
from proxy.health.doctor import SetUp, run_checks
from proxy.reconcile.project import Project
from proxy.recovery.settings import Checking
from proxy.testing import Grant
from tests.behaviour.doctor.conftest import Report
from tests.behaviour.engine.helpers import eventually
from tests.behaviour.health.helpers import Receiver


def namespaces(result):
    return {each["namespace"]: each["status"] for each in Report(result).all("namespace")}


async def test_every_namespace_of_the_outbox_and_the_store_is_checked(command, rig, brain):
    for name in ("fine", "gone", "torn"):
        await rig.post(namespace=name)
    brain.seed("unwritten", "/key", "text")
    brain.tear("torn")
    shutil.rmtree(brain.root / "gone")
    result = await command("--json", "--store", brain.root)

    assert (
        namespaces(result).items()
        >= {"fine": "ok", "gone": "fault", "torn": "fault", "unwritten": "ok"}.items()
    )
    assert [each["namespace"] for each in Report(result).all("store") if each["cause"] == "torn"] == ["torn"]
    assert len(Report(result).all("server")) == 1


async def test_a_namespace_that_only_duckbrain_lists_is_checked(command, brain, session):
    await session.post(f"{brain.url}/api/namespaces", json={"name": "listed"})
    brain.seed("listed", "/key", "text")

    assert namespaces(await command("--json"))["listed"] == "ok"


@pytest.mark.parametrize("generation", ["november"])
async def test_a_namespace_beyond_the_key_is_a_warning(command, rig, brain):
    await rig.post(namespace="a"), await rig.post(namespace="b")
    brain.api_keys = {"scoped": Grant(namespaces=["a"])}
    found = namespaces(await command("--json", key="scoped"))

    assert (found["a"], found["b"]) == ("ok", "warning")


async def test_a_dead_duckbrain_is_asked_once_and_a_ledger_needs_its_namespace(command, rig, brain):
    await rig.post(namespace="a"), await rig.post(namespace="b")
    await brain.stop()

    assert namespaces(await command("--json")) == {"a": "skipped", "b": "skipped"}
    assert (await command("--events", "events.jsonl")).exit_code == 2


async def test_a_namespace_that_callers_have_emptied_is_no_fault(doctor, rig):
    await rig.request("DELETE", f"/api/memories/{(await rig.post()).json['id']}?namespace=h3")

    assert (await doctor()).says("namespace", "ok", "emptied")


async def test_damage_that_only_the_running_proxy_can_see_is_a_fault(doctor, rig, path):
    await rig.post()
    beside(path, "-wal").unlink()
    await eventually(lambda: noted_damage(path))

    assert (await doctor()).says("integrity", "fault", "outbox.db-wal was removed")


async def test_each_protection_that_serve_runs_without_is_named(doctor, idle_rig):
    await idle_rig.start(guard=False, checking=Checking(interval=0, copy=False))
    named = [each["what"].partition(" off")[0] for each in (await doctor()).all("protection")]
    assert named == [
        *("the guard is", "the checks are", "the copy is", "messages are", "the heartbeat is"),
        *("the watch is", "the optional `restore` is"),
    ]

    await idle_rig.start(guard=True, checking=Checking(restore=True))
    assert len((await doctor()).all("protection")) == 3


async def test_progress_counts_the_namespaces(rig, brain, path):
    for name in "abcd":
        await rig.post(namespace=name)
    steps, set_up = [], SetUp(parse_address(brain.url), None, 20, path, [], [], (Project(""), ()))
    await asyncio.to_thread(run_checks, set_up, steps.append)

    assert steps[0] == "0 of 4 namespaces"
    assert (steps[3].done, steps[3].total) == (3, 5)  # DuckBrain's own list adds `default`


async def test_a_trial_message_goes_to_each_url_and_a_failure_is_a_fault(
    command, aiohttp_raw_server, tmp_path
):
    good, bad = Receiver(), Receiver()
    bad.status = 404
    urls = [str((await aiohttp_raw_server(each.handle)).make_url("/s3cret")) for each in (good, bad)]
    (tmp_path / "config.toml").write_text(f"notify = {urls}\n")
    report = Report(await command("--notify-test", "--json", "--config", tmp_path / "config.toml"))

    assert [each["status"] for each in report.json["findings"]] == ["ok", "fault"]
    assert (good.events, "s3cret" in report.text, "404" in report.text) == (["test test"], False, True)
    assert (await command("--notify-test")).exit_code == 2
