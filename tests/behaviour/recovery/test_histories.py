"""Losses, backups and recoveries that follow one another."""

import shutil

from outbox.records import OpenRemovals, Records
from proxy.recovery.run import Recovery
from tests.behaviour.engine.helpers import both, contents
from tests.behaviour.recovery.helpers import back_up, behind, delete, keys, lose, lose_one, write


def ids_under(brain, key):
    return [each["id"] for each in brain.records("h3", key)]


async def written_again(brain, recover):
    """Without the store. Gives the new id of /lost."""
    assert (await recover("--apply", "--force"))["exit"] == 0
    [memory_id] = ids_under(brain, "/lost")
    return memory_id


@both
async def test_a_doubt_outlasts_the_return_of_its_key(rig, brain, recover):
    await write(rig, "/k", content="older")
    await delete(behind(rig, brain), *await write(rig, "/k", content="deleted"))
    assert keys(await recover(), "unclear") == ["/k"]
    shutil.rmtree(brain.root / "h3")

    for _ in range(2):
        report = await recover("--apply", "--store", brain.root)

        assert (keys(report, "unclear"), contents(brain)) == (["/k"], ["older"])


async def test_an_earlier_rewrite_that_a_backup_brings_back_stands_in_for_a_later_one(rig, brain, recover):
    await lose_one(rig, brain)
    second = await written_again(brain, recover)
    put_back = back_up(brain)
    lose(brain, second)
    await written_again(brain, recover)
    put_back()

    assert (await recover("--apply", "--store", brain.root))["exit"] == 0
    assert ids_under(brain, "/lost") == [second]


async def doubled(rig, brain, recover):
    """Gives the ids of /lost, which a backup has brought back beside its rewrite."""
    await write(rig, "/kept", "/lost")
    [file], [first] = brain.root.rglob("*.jsonl"), ids_under(brain, "/lost")
    backup = file.read_bytes()
    lose(brain, first)
    second = await written_again(brain, recover)
    file.with_name("0001.jsonl").write_bytes(backup)
    assert keys(await recover(), "extra") == ["/lost"]
    return first, second


async def test_a_doubled_record_that_is_lost_comes_back_once(rig, brain, recover):
    first, second = await doubled(rig, brain, recover)
    lose(brain, first, second)

    assert (await recover("--apply", "--store", brain.root))["exit"] == 0
    assert ids_under(brain, "/lost") == [first]


async def test_a_rewrite_is_not_restored_once_its_original_has_been_deleted(rig, brain, recover):
    _, first = await write(rig, "/kept", "/lost")
    put_back = back_up(brain)
    lose(brain, first)
    second = await written_again(brain, recover)
    put_back()
    await delete(rig, first)

    report = await recover("--apply", "--store", brain.root)
    assert (report["exit"], keys(report, "unclear"), ids_under(brain, "/lost")) == (3, ["/lost"], [])

    assert (await recover(second, "--apply"))["exit"] == 0
    assert ids_under(brain, "/lost") == [second]


async def test_two_records_never_stand_in_for_each_other(rig, brain, recover):
    first = await lose_one(rig, brain)
    second = await written_again(brain, recover)

    def swap(edits):
        records = edits.records
        records.note_stand_in([records.with_memory_id("h3", second).id], memory_id=first)
        return [each.memory_id for each in records.standing_under("h3", "/lost")]

    assert await rig.outbox.write(swap) == [first]


async def test_a_value_is_not_put_below_one_that_another_run_has_just_written_again(
    rig, brain, recover, monkeypatch
):
    await write(rig, "/kept")
    older, newer = [(await write(rig, "/k", content=each))[0] for each in ("older", "newer")]
    lose(brain, older, newer)
    put_back = Recovery._put_back

    async def overtaken(self, survey, scope, due):
        await self.rewriter_of("h3").rewrite(due[:1], lambda _: None)
        return await put_back(self, survey, scope, due)

    monkeypatch.setattr(Recovery, "_put_back", overtaken)

    assert (await recover("--apply", "--store", brain.root))["exit"] == 0
    assert max(brain.records("h3", "/k"), key=lambda each: each["timestamp"])["embedding_text"] == "newer"


async def test_an_emptied_store_is_named_though_a_removal_is_under_way(
    rig, brain, recover, store, monkeypatch
):
    _, removed = await write(rig, "/lost", "/removed")
    await recover()
    shutil.rmtree(brain.root / "h3")
    monkeypatch.setattr(Records, "open_removals", lambda *_: OpenRemovals(under_way=frozenset([removed])))

    report = await recover("--apply")

    assert (report["whole_loss"], keys(report, "restored")) == ("DuckBrain's store is empty", ["/lost"])
