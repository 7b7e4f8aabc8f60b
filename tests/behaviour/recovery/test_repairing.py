"""`recover` on a namespace whose files are damaged."""

import json
from pathlib import Path

import pytest

from outbox.entry import State
from proxy.duckbrain.files import StoreError
from proxy.recovery import repair
from tests.behaviour.engine.helpers import contents, held_for, in_state
from tests.behaviour.health.helpers import findings
from tests.behaviour.recovery.helpers import behind, keys, listing, lose, write

pytestmark = pytest.mark.usefixtures("store")


def kept(report, name):
    [file] = Path(report["repairs"][0]["kept_in"]).rglob(name)
    return file.read_bytes()


async def test_files_are_repaired_only_while_duckbrain_is_stopped_and_before_the_restore(rig, brain, recover):
    _, lost = await write(rig, "/kept", "/lost")
    before = await listing(rig)
    lose(brain, lost)
    torn = brain.tear("h3").read_bytes()

    running = await recover("--apply", as_json=False)
    assert (running["exit"], "DuckBrain is running" in running["text"]) == (1, True)
    await brain.stop()
    plan, applied = await recover(), await recover("--apply")

    assert ([each["done"] for each in (*plan["repairs"], *applied["repairs"])], applied["lost"]) == (
        [False, True],
        [],
    )
    assert kept(applied, "current.jsonl") == torn
    await brain.start()
    assert (await listing(rig), (await recover())["exit"], await findings(rig)) == (before, 0, [])


async def test_a_record_that_cannot_stay_is_set_aside_and_neither_restored_nor_sent_again(
    rig, brain, recover
):
    await write(rig, "/first", attributes={"Owner": "a"})
    await rig.start(deadline=0.01)
    await rig.post("/second", attributes={"owner": "b"})
    await held_for(rig, "unreadable", 2)
    await write(behind(rig, brain), "/third", attributes={"owner": "c"})
    await recover("--apply")
    await brain.stop()

    report = await recover("--apply")
    await brain.start()

    aside = kept(report, "set-aside.jsonl").splitlines()
    assert [json.loads(each)["key"] for each in aside] == keys(report, "set_aside") == ["/second", "/third"]
    await in_state(rig, State.PARKED)
    later = await recover("--apply")
    assert (later["exit"], keys(later, "written_off"), contents(brain)) == (0, ["/third"], ["about /first"])


@pytest.mark.parametrize("was_paused", [False, True])
async def test_the_proxy_is_paused_for_a_repair_and_left_as_it_was_even_after_a_crash(
    rig, brain, recover, command, monkeypatch, was_paused
):
    await write(rig, "/k")
    await recover()
    brain.tear("h3")
    await brain.stop()
    if was_paused:
        await command("outbox pause")
    with monkeypatch.context() as patch:
        patch.setattr(repair, "repair", lambda *_, **__: 1 / 0)
        patch.setattr(repair, "_end_pause", lambda _: None)
        with pytest.raises(ZeroDivisionError):
            await recover("--apply")
    assert (await command("status"))["paused"]

    assert (await recover("--apply"))["repairs"][0]["done"]
    assert (await command("status"))["paused"] == was_paused


async def test_why_no_repair_could_be_planned_is_told(rig, brain, recover, monkeypatch):
    def refuse(*_, **__):
        raise StoreError("no arrangement would be readable")

    await write(rig, "/kept")
    brain.tear("h3")
    monkeypatch.setattr(repair, "plan_repairs", refuse)

    [unverified] = (await recover())["unverified"]
    assert unverified["cause"].endswith("no repair could be planned: no arrangement would be readable")


@pytest.mark.parametrize("by_serve", [False, True])
async def test_after_the_retention_only_what_could_not_be_salvaged_is_kept(rig, brain, recover, by_serve):
    [memory_id] = await write(rig, "/k")
    await recover()
    brain.tear("h3")
    (brain.root / "h3" / "manifest.json").write_text('{"partitions": [')
    await brain.stop()
    folder = Path((await recover("--apply"))["repairs"][0]["kept_in"]).parent
    await brain.start()

    async def left():
        await (rig.proxy.rounds.round() if by_serve else recover("--apply", "-n", "other"))
        return sorted(each.name for each in folder.rglob("*") if each.is_file())

    everything = ["current.jsonl", "fragments.txt", "manifest.json"]
    assert await left() == everything
    folder = folder.rename(folder.with_name("20200101T000000.000000Z"))
    lose(brain, memory_id)
    await recover()
    assert await left() == everything
    await recover("--write-off", memory_id)
    await recover()
    assert await left() == ["fragments.txt", "manifest.json"]


def test_a_repair_that_salvaged_everything_leaves_no_folder(tmp_path):
    kept = tmp_path / "outbox.db.repairs" / "20200101T000000.000000Z" / "h3" / "files"
    (kept / "event" / "2020-01").mkdir(parents=True)
    (kept / "event" / "2020-01" / "current.jsonl").write_text("{}")
    (kept / "manifest.json").write_text('{"partitions": ["event/2020-01/"]}')

    repair.prune_kept(tmp_path / "outbox.db", before=1.7e9, but=())

    assert list((tmp_path / "outbox.db.repairs").iterdir()) == []
