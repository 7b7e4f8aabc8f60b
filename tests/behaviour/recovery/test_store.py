"""`recover` with DuckBrain's store: what comes back, and how the store is found."""

import asyncio
import json
import shutil
import sys
from pathlib import Path

import pytest

from proxy.duckbrain import reads
from proxy.recovery import evidence, restore
from proxy.testing import Fault
from tests.behaviour.engine.helpers import both, contents, eventually
from tests.behaviour.engine.test_changes import LONG_AGO, put
from tests.behaviour.health.helpers import findings, status
from tests.behaviour.mcp.calls import remember, send, tool_call
from tests.behaviour.recovery.helpers import (
    back_up,
    behind,
    delete,
    is_delete,
    keys,
    listing,
    lose,
    lose_one,
    write,
)


async def write_in_every_way(rig, brain):
    old, gone, forgotten, _ = await write(rig, "/put", "/gone", "/forgotten", "/k", attributes={"n": 1.0})
    await rig.post("/k", "naïve 🦆", domain="concept", attributes={"day": "2026-08-07", "deep": {"a": [1]}})
    await rig.post("/valid", valid_from="2001-01-01T00:00:00Z", validUntil="2999-01-01T00:00:00Z")
    await send(
        rig, remember("/mcp", "", attributes={"n": 2}) if brain.generation == "august" else remember("/mcp")
    )
    brain.inject(Fault.lost_reply())
    await rig.post("/adopted")
    await put(rig, old)
    await delete(rig, gone)
    await send(rig, tool_call("forget", {"id": forgotten, "namespace": "h3", "reason": "why not"}))
    await write(rig, "/other", namespace="two")


@both
@pytest.mark.parametrize("state", ["running", "stopped", "pruned"])
async def test_a_deleted_folder_comes_back_as_it_was(
    rig, brain, recover, command, store, state, virtual_clock
):
    await write_in_every_way(rig, brain)
    assert (await recover())["exit"] == 0
    before, posts = [await listing(rig, each) for each in ("h3", "two")], len(brain.posts)
    if state == "pruned":
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(
                "outbox.queries.Queries.expired",
                lambda self, *_, **__: [each for each, _ in self.prunable(99)],
            )
            assert (await command("outbox prune"))["kept"] == 0
    shutil.rmtree(brain.root)
    if state == "stopped":
        await brain.stop()

    plan, applied = await recover(), await recover("--apply")

    assert (plan["exit"], plan["whole_loss"]) == (1, "DuckBrain's store is empty")
    assert (applied["exit"], len(applied["restored"])) == (3 if state == "stopped" else 0, 7)
    await brain.start()
    after = [await listing(rig, each) for each in ("h3", "two")]
    for records, _ in (*before, *after) if state == "pruned" else ():  # the entry knew the tombstone's reason
        for each in records.values():
            each["attributes"].pop("tombstone_reason", None)
    assert (after, len(brain.posts), (await recover())["exit"], await findings(rig)) == (before, posts, 0, [])


@both
async def test_a_backup_that_is_put_back_over_a_restore_doubles_and_revives_nothing(
    rig, brain, recover, store
):
    _, gone = await write(rig, "/kept", "/gone")
    backup = shutil.copytree(brain.root, brain.root.with_name("backup"))
    await delete(rig, gone)
    await recover()
    before = await listing(rig)
    shutil.rmtree(brain.root)
    await recover("--apply")

    shutil.copytree(backup, brain.root, dirs_exist_ok=True)

    assert (await listing(rig), (await recover())["verdict"]) == (before, "VERIFIED")


@both
@pytest.mark.parametrize("month", ["this", "an earlier one"])
async def test_a_rollback_is_named_and_its_deletions_are_restored(rig, brain, recover, store, month):
    gone = brain.seed("h3", "/gone", "text", timestamp=LONG_AGO if month != "this" else None)["id"]
    await write(rig, "/kept")
    roll_back = back_up(brain)
    await delete(rig, gone)
    await write(rig, "/a")
    await write(rig, "/b", namespace="new")
    roll_back()

    plan = await recover()

    [problem] = (await status(rig))["problems"]
    assert ("rolled back" in problem["cause"], keys(plan, "came_back")) == (True, ["/gone"])
    assert (await recover("--apply"))["verdict"] == "VERIFIED"
    assert (contents(brain), contents(brain, namespace="new")) == (["about /kept", "about /a"], ["about /b"])
    assert (await rig.request("GET", "/api/memories?namespace=h3&prefix=/gone")).json["items"] == []


async def test_a_run_that_dies_between_two_namespaces_is_finished_by_the_next(
    rig, brain, recover, store, monkeypatch
):
    for namespace in "ab":
        await write(rig, "/k", namespace=namespace)
    await recover()
    shutil.rmtree(brain.root)
    add = restore.add
    with monkeypatch.context() as patch:
        patch.setattr(
            restore, "add", lambda folder, *a, **k: 1 / 0 if folder.name == "b" else add(folder, *a, **k)
        )
        with pytest.raises(ZeroDivisionError):
            await recover("--apply")

    assert ((await recover("--apply"))["exit"], contents(brain, namespace="b")) == (0, ["about /k"])


async def test_two_runs_at_once_add_each_line_once(rig, brain, recover, store):
    lose(brain, *(await write(rig, "/kept", "/a", "/b"))[1:])

    await asyncio.gather(recover("--apply"), recover("--apply"))

    lines = [line for file in brain.root.rglob("*.jsonl") for line in file.read_text().splitlines()]
    assert (len(lines), await findings(rig), (await recover())["exit"]) == (3, [], 0)


async def test_a_line_that_would_blind_the_namespace_stays_lost_and_the_rest_come_back(
    rig, brain, recover, store
):
    lose(brain, (await rig.post("/clash", attributes={"Owner": "a"})).json["id"], *await write(rig, "/plain"))
    await behind(rig, brain).post("/kept", attributes={"owner": "b"})

    report = await recover("--apply")

    assert (keys(report, "lost"), keys(report, "restored"), len((await listing(rig))[0])) == (
        ["/clash"],
        ["/plain"],
        2,
    )


async def test_a_write_off_lasts_until_the_record_is_named(rig, brain, recover, store):
    lost = await lose_one(rig, brain)
    await recover()

    assert (await recover("--write-off", 2))["written_off"] == [lost]
    assert (keys(await recover("--apply"), "written_off"), await findings(rig)) == (["/lost"], [])
    assert keys(await recover(lost), "lost") == ["/lost"]
    assert (keys(await recover(lost, "--apply"), "restored"), (await rig.actions(2))[-1]) == (
        ["/lost"],
        "restore",
    )


async def test_a_removal_without_a_clear_answer_leaves_a_missing_record_unclear(rig, brain, recover, store):
    _, asked = await write(rig, "/kept", "/asked")
    brain.inject(Fault.reply(403), on="read")
    brain.inject(Fault.reply(502), on=is_delete)
    await delete(rig, asked)
    lose(brain, asked)

    assert (keys(await recover("--apply"), "unclear"), contents(brain)) == (["/asked"], ["about /kept"])


async def test_a_deleted_record_that_was_scrubbed_from_the_files_is_not_put_back(rig, brain, recover, store):
    _, secret = await write(rig, "/kept", "/secret")
    await delete(rig, secret)
    lose(brain, secret)

    assert (await recover("--apply"))["exit"] == 0
    assert not any(secret in file.read_text() for file in brain.root.rglob("*.jsonl"))


@both
@pytest.mark.parametrize("then", ["lost", "written again", "restored"])
async def test_a_repeat_gets_a_record_that_is_served(rig, brain, recover, then):
    options = {"headers": {"Idempotency-Key": "once"}}
    await write(rig, "/kept")
    lose(brain, *await write(rig, "/k", **options))
    await recover(
        *{"lost": (), "written again": ("--apply",), "restored": ("--apply", "--store", brain.root)}[then]
    )

    answered = await write(rig, "/k", "/k", **options)

    assert (await recover("--apply", "--store", brain.root))["exit"] == 0
    assert answered == [each["id"] for each in brain.records("h3", "/k")] * 2


@both
async def test_a_large_namespace_is_judged_by_its_files_with_few_reads(
    rig, brain, recover, store, monkeypatch
):
    monkeypatch.setattr(reads, "SAMPLE_ROWS", 2)
    ids = await write(rig, *(f"/k/{n}" for n in range(6)))
    lose(brain, ids[2])
    brain.requests.clear()

    report = await recover("-n", "h3")

    assert (keys(report, "lost"), report["served"]) == (["/k/2"], 5)
    assert [seen.query.get("limit") for seen in brain.requests if seen.is_read] == ["2", None]


async def test_a_record_written_after_the_files_were_read_is_left_to_the_next_copy(
    rig, brain, recover, store, monkeypatch
):
    monkeypatch.setattr(reads, "SAMPLE_ROWS", 2)
    *_, newest = await write(rig, "/1", "/2", "/3", "/4")
    read_index = evidence.read_index

    def overtaken(*arguments):
        index = read_index(*arguments)
        lose(brain, newest)  # so that the files no longer stand for DuckBrain, and it is listed in full
        brain.seed("h3", "/direct", "text")
        return index

    with monkeypatch.context() as patch:
        patch.setattr(evidence, "read_index", overtaken)
        report = await recover("--apply")

    assert (keys(report, "unclear"), report["copied"]) == (["/4"], 0)
    report = await recover("--apply")
    assert (keys(report, "restored"), report["copied"]) == (["/4"], 1)


async def test_compacted_records_count_as_present(rig, brain, recover, store):
    import pyarrow.parquet  # here, so that only the worker that runs this test pays for it

    await write(rig, "/compacted")
    [file] = brain.root.rglob("*.jsonl")
    row = json.loads(file.read_text()) | {"attributes": "{}"}
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([row]), file.with_name("data-1.parquet"))
    file.unlink()
    await write(rig, "/later")

    report = await recover("--apply")
    assert (report["exit"], report["in_store"], contents(brain)) == (0, 1, ["about /later"])
    file.with_name("data-1.parquet").write_text("cut short")
    assert "data-1.parquet" in (await recover("--apply"))["unclear"][0]["cause"]


# Finding the store


async def test_the_usual_folder_counts_only_if_it_holds_a_known_record(
    rig, brain, verify, tmp_path, monkeypatch
):
    monkeypatch.setenv("HOME", str(tmp_path))
    await write(rig, "/k")
    (usual := tmp_path / "duckbrain").mkdir()
    [file] = shutil.copytree(brain.root, usual / "namespaces").rglob("*.jsonl")
    file.write_text(file.read_text().replace('"id":"', '"id":"other'))
    assert (await verify())["stores"] == []

    shutil.rmtree(usual / "namespaces")
    (usual / "namespaces").symlink_to(brain.root)
    assert (await verify())["stores"] == [str(usual / "namespaces")]


async def test_a_stale_copy_that_was_found_is_not_used(rig, brain, verify, tmp_path):
    await write(rig, "/first")
    brain.reported_root = str(shutil.copytree(brain.root, tmp_path / "stale"))
    await write(rig, "/second")
    await delete(behind(rig, brain), *await write(rig, "/second"))

    report = await verify("--apply")

    assert (report["stores"], keys(report, "unclear")) == ([], ["/second"])


@pytest.mark.real_time
async def test_serve_learns_the_folder_of_a_running_duckbrain_from_its_first_write(
    rig, brain, recover, monkeypatch
):
    monkeypatch.setattr("proxy.duckbrain.files.PROCESSES", Path("/proc"))
    sleeper = "import sys; print(flush=True); sys.stdin.read()"
    pipes = {"stdin": asyncio.subprocess.PIPE, "stdout": asyncio.subprocess.PIPE}
    arguments = (sys.executable, "-c", sleeper, "bin/duckbrain.js", "http")
    process = await asyncio.create_subprocess_exec(*arguments, cwd=brain.root.parent, **pipes)
    await process.stdout.readline()
    [written] = await write(rig, "/k")
    await eventually(lambda: rig.proxy.rounds._tasks[1].done())
    await process.communicate(b"")
    shutil.rmtree(brain.root)

    assert (await recover("--apply"))["restored"][0]["restored_as"] == written


@pytest.mark.parametrize("name", ["17", "no such id", "9" * 30])
async def test_a_name_that_is_no_record_is_refused(rig, operator, name):
    await write(rig, "/k")

    assert "names no record" in operator.run("recover", name, exits=2).output


@pytest.mark.parametrize("meanwhile", ["a later value", "a direct deletion", "a write-off"])
async def test_a_repeat_buries_no_value_and_undoes_no_deletion(rig, brain, recover, meanwhile):
    options = {"headers": {"Idempotency-Key": "once"}}
    _, first = await write(rig, "/kept"), *await write(rig, "/k", content="v1", **options)
    if meanwhile == "a direct deletion":
        await delete(behind(rig, brain), first)
    else:
        await write(rig, *["/k"] * (meanwhile == "a later value"), content="v2")
        lose(brain, first)
    await recover(*["--store", brain.root] * (meanwhile != "a direct deletion"))
    if meanwhile == "a write-off":
        await recover("--write-off", first)
    served = contents(brain)

    answer = await rig.post("/k", "v1", **options)

    assert (answer.status, answer.json["code"], contents(brain)) == (409, "RECORD_GONE", served)


async def test_a_namespace_that_went_alone_is_no_part_of_a_later_rollback(rig, brain, recover, store):
    await write(rig, "/old")
    await write(rig, "/k", namespace="scratch")
    shutil.rmtree(brain.root / "scratch")
    await recover()
    lose(brain, *await write(rig, "/new"))

    report = await recover("--apply")

    assert (keys(report, "restored"), keys(report, "lost")) == (["/new"], ["/k"])
    assert (await recover("--apply", "-n", "scratch"))["exit"] == 0


async def test_a_round_that_began_earlier_keeps_the_mark_of_a_missing_namespace(rig, brain, recover, store):
    await write(rig, "/kept")
    await write(rig, "/k", namespace="scratch")
    shutil.rmtree(brain.root / "scratch")
    await recover()
    await rig.outbox.write(lambda edits: edits.checks.keep_only(["h3"]))

    assert keys(await recover("--apply"), "lost") == ["/k"]


@pytest.mark.parametrize("private", ["h3", ".", ".."])
async def test_a_private_store_stays_private_when_all_of_it_is_made_anew(rig, brain, recover, store, private):
    await write(rig, "/k")
    brain.root.parent.chmod(0o755)
    (brain.root / private).chmod(0o700)
    await recover()
    shutil.rmtree(brain.root)
    brain.root.parent.chmod(0o755)  # as if it had been made anew too

    assert (await recover("--apply"))["exit"] == 0
    assert {each.stat().st_mode & 0o077 for each in (brain.root, *brain.root.rglob("*"))} == {0}


async def test_the_folder_that_duckbrain_has_left_vouches_for_no_record(
    rig, brain, verify, store, tmp_path, monkeypatch
):
    monkeypatch.setattr(reads, "SAMPLE_ROWS", 2)
    first, *_ = await write(rig, "/1", "/2", "/3", "/4")
    await verify()
    left = shutil.copytree(brain.root, tmp_path / "left")
    await rig.outbox.write(lambda edits: edits.keep_setting("upstream", "http://127.0.0.1:1"))
    await rig.start()
    lose(brain, first)

    assert keys(await verify("--store", left), "unclear") == ["/1"]
    assert keys(await verify(), "lost") == ["/1"]

    shutil.rmtree(brain.root)  # the doubt about the new address has been settled for good
    assert len((await verify())["lost"]) == 4
