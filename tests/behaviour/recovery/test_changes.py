"""`verify` after DuckBrain's disk has gone back to before a PUT or a DELETE."""

import shutil

import pytest

from tests.behaviour.engine.helpers import both, contents
from tests.behaviour.engine.test_changes import LONG_AGO, put
from tests.behaviour.recovery.helpers import behind, delete, keys, lose, write


@pytest.fixture
async def backed_up(rig, brain, tmp_path):
    """The id of a record, and a function that takes the disk back to just after its write."""
    old = (await rig.post("/k", "v1", attributes={"kept": "x"})).json["id"]
    shutil.copytree(brain.root, tmp_path / "backup")
    return old, lambda: shutil.copytree(tmp_path / "backup", brain.root, dirs_exist_ok=True)


@both
async def test_the_new_version_of_a_put_is_lost_and_can_be_restored(rig, brain, verify, backed_up):
    old, restore = backed_up
    await put(rig, old)
    assert (await verify())["exit"] == 0
    restore()

    report = await verify("--apply")
    assert (report["exit"], report["unclear"][0]["entry"], report["came_back"][0]["memory_id"]) == (1, 2, old)

    assert [(await verify(*each))["exit"] for each in (["--apply", "--store", brain.root], [])] == [0, 0]
    assert (contents(brain), brain.records("h3")[-1]["attributes"]) == (["v2"], {"kept": "x"})


@both
@pytest.mark.parametrize("puts", [0, 2])
async def test_a_deleted_record_that_came_back_is_reported_and_left(rig, brain, verify, backed_up, puts):
    old, restore = backed_up
    last = old
    for _ in range(puts):
        last = (await put(rig, last)).json["id"]
    await delete(rig, last)
    assert (await verify())["exit"] == 0
    restore()

    report = await verify("--apply", "--force")
    assert (report["exit"], keys(report, "came_back"), contents(brain)) == (1, ["/k"], ["v1"])
    assert "Deleted, and served again" in (await verify(as_json=False))["text"]

    await delete(rig, old)
    assert (await verify())["exit"] == 0


@both
async def test_a_record_deleted_in_a_later_month_has_not_come_back(rig, brain, verify):
    old = brain.seed("h3", "/k", "v1", timestamp=LONG_AGO)["id"]
    await write(rig, "/k/2")
    await delete(rig, old)

    assert (await verify())["exit"] == 0


@pytest.mark.parametrize("is_deleted", [False, True])
async def test_only_the_store_tells_a_lost_new_version_from_one_deleted_directly(
    rig, brain, verify, is_deleted
):
    _, old = await write(rig, "/kept", "/k")
    new = (await put(rig, old)).json["id"]
    await delete(behind(rig, brain), new) if is_deleted else lose(brain, new)

    assert ((await verify("--apply"))["exit"], contents(brain, "/k")) == (3, [])
    assert (await verify("--apply", "--store", brain.root))["exit"] == 0
    assert contents(brain, "/k") == ([] if is_deleted else ["v2"])


async def test_deleting_an_older_record_does_not_keep_a_lost_one_from_being_restored(rig, brain, verify):
    _, older, newer = await write(rig, "/kept", "/k", "/k")
    await delete(rig, older)
    lose(brain, older, newer)

    assert ((await verify("--apply"))["exit"], contents(brain, "/k")) == (0, ["about /k"])
