"""`check`, `reconcile`, `init`, `doctor` and the watch find the store, and take no stale copy for it."""

import asyncio
import json
import shutil

import pytest
from click.testing import CliRunner

from proxy.cli import main
from tests.watching import Watching, without_children


@pytest.fixture
def h3(idle_rig, brain, tmp_path, monkeypatch):
    without_children(monkeypatch)
    watching = Watching(idle_rig, brain, tmp_path / "events.jsonl")
    watching.narrated(1, 3)
    watching.append(2)
    return watching


@pytest.fixture
def check(command, brain, h3):
    return lambda *flags: command("check", "-n", "h3", "--api", brain.url, "--events", h3.ledger, *flags)


def write_unserved(root, partition):
    """Tick 2's record, in a partition that the manifest does not list, or else in one that it does."""
    file = next((root / "h3").glob("*/*/*.jsonl"))
    line = json.loads(file.read_text().splitlines()[0]) | {"id": "2" * 8, "key": "/tick/2"}
    folder = file.parent if partition == "listed" else file.parent.with_name("2001-01")
    folder.mkdir(exist_ok=True)
    (folder / "more.jsonl").write_text(json.dumps(line) + "\n")


def asked_for_namespaces(brain):
    return sum(each.path == "/api/namespaces" for each in brain.requests)


@pytest.mark.parametrize("way", ["reported", "usual"])
async def test_a_census_finds_the_store(check, h3, brain, tmp_path, way):
    write_unserved(brain.root, "unlisted")
    assert (await check())["exit"] == 1
    if way == "reported":
        brain.reported_root = str(brain.root)
    else:
        (tmp_path / "home/duckbrain").mkdir(parents=True)
        (tmp_path / "home/duckbrain/namespaces").symlink_to(brain.root)

    report = await check()

    assert (report["exit"], report["store_count"]) == (0, 3)
    assert (await (await h3.start()).rounds()).gaps == 0


@pytest.mark.parametrize("copy", ["has more", "lacks one", "is another server's"])
async def test_a_copy_that_was_merely_found_hides_no_gap(check, h3, brain, tmp_path, copy):
    brain.seed("other", "/a", "a record that the copy has too")
    root = shutil.copytree(brain.root, tmp_path / "home/duckbrain/namespaces")
    write_unserved(root, "listed" if copy == "has more" else "unlisted")
    if copy == "lacks one":
        h3.narrated(4)
    elif copy == "is another server's":
        for file in root.rglob("*.jsonl"):
            rows = map(json.loads, file.read_text().splitlines())
            file.write_text("".join(json.dumps(row | {"id": row["id"][::-1] + "0"}) + "\n" for row in rows))

    report = await check()

    assert report["exit"] == 1
    assert any("was not used" in each for each in report["warnings"]) == (copy != "is another server's")
    assert (await (await h3.start()).rounds()).gaps == 1
    assert (await check("--store", root))["exit"] == 0


@pytest.mark.usefixtures("store")
async def test_a_fleet_looks_for_the_store_once(command, idle_rig, h3, brain, tmp_path):
    fleet = [Watching(idle_rig, brain, tmp_path / f"{name}.jsonl", name) for name in "abc"]
    for each in fleet:
        each.narrated(1)
    config = tmp_path / "fleet.toml"
    config.write_text(
        "".join(f'[[project]]\nnamespace="{e.namespace}"\nevents="{e.ledger}"\n' for e in fleet)
    )

    assert (await command("check", "--api", brain.url, "--config", config))["exit"] == 0
    assert asked_for_namespaces(brain) == 1
    await h3.start_with(watches=tuple(each.watch() for each in fleet))
    before = asked_for_namespaces(brain)
    for each in fleet:
        assert (await each.rounds(2)).verdict == "VERIFIED"
    assert asked_for_namespaces(brain) - before == 1


async def test_doctor_finds_the_store_and_not_a_stale_copy(command, brain, tmp_path):
    async def said():
        findings = (await command("doctor", "--api", brain.url))["findings"]
        return {(each["check"], each["namespace"]): each for each in findings}

    brain.seed("other", "/a", "a record")
    shutil.copytree(brain.root, tmp_path / "home/duckbrain/namespaces")
    brain.seed("default", "/a", "a record")
    assert [(await said())[each]["status"] for each in [("store", "default"), ("disk", None)]] == [
        "skipped"
    ] * 2

    brain.seed("torn", "/a", "a record")
    brain.tear("torn")
    shutil.rmtree(tmp_path / "home/duckbrain/namespaces")
    (tmp_path / "home/duckbrain/namespaces").symlink_to(brain.root)
    findings = await said()

    assert (findings["store", "torn"]["cause"], findings["disk", None]["status"]) == ("torn", "warning")


async def test_init_counts_what_only_the_store_has_and_keeps_a_given_store(brain, tmp_path):
    (board := tmp_path / "h3/.coding-hermes/board").mkdir(parents=True)
    h3 = Watching(None, brain, board / "events.jsonl")
    h3.narrated(1, 3)
    h3.append(2)
    write_unserved(brain.root, "unlisted")

    async def init(*flags):
        arguments = ["init", tmp_path / "h3", "--api", brain.url, *flags]
        return (await asyncio.to_thread(CliRunner().invoke, main, list(map(str, arguments)))).stdout

    blind, given = await init(), await init("--store", brain.root)
    brain.reported_root = str(brain.root)

    assert ("2 of" in blind, "3 of" in given, "3 of" in await init()) == (True, True, True), (blind, given)
    assert f'store = "{brain.root}"' in given
