"""Without the store, `verify --apply` writes again what is lost, once, and only where that buries nothing."""

import asyncio
import gzip
import json
import shutil
import time

import pytest

from proxy.engine.upstream import Upstream
from proxy.recovery.restore import Rewriter
from proxy.testing import Fault, Grant
from tests.behaviour.engine.helpers import KEY_ONE, both, contents, november, plant
from tests.behaviour.health.helpers import findings
from tests.behaviour.mcp.calls import everywhere, remember, send, stored, tool_reply
from tests.behaviour.recovery.helpers import (
    back_up,
    behind,
    call,
    delete,
    is_mcp,
    keys,
    lose,
    lose_one,
    write,
)
from tests.harness import narration


def is_look(seen):
    """The worker's, for the lost key. The listings of `verify` itself are wider."""
    return seen.query.get("prefix") == "/lost"


@both
@pytest.mark.parametrize("way", ["beside the proxy", "through the proxy", "alone"])
async def test_lost_records_are_restored_and_a_later_run_passes(rig, brain, verify, way):
    ids = await write(rig, *(f"/k/{n}" for n in range(12)))
    lose(brain, *ids[2:])
    api = ("--api", rig.url) if way == "through the proxy" else ()
    if way == "alone":
        await rig.stop()

    applied, later = await verify("--apply", *api), await verify("--apply", *api)

    assert (applied["exit"], keys(applied, "restored")) == (0, [f"/k/{n}" for n in range(2, 12)])
    assert (later["exit"], later["checked"], later["served"], later["extra"]) == (0, 22, 12, [])
    assert sorted(contents(brain)) == sorted(f"about /k/{n}" for n in range(12))
    assert {each["restored_as"] for each in applied["restored"]} == {r["id"] for r in brain.records("h3")[2:]}


@both
@pytest.mark.parametrize("namespace", ["default", None])
async def test_a_lost_mcp_write_is_restored_where_it_was_over_an_older_record(rig, brain, recover, namespace):
    brain.seed("default", "/k", "older", timestamp=time.time() - 60)
    call = json.dumps(remember(namespace=namespace, attributes={"n": 7, "huge": "H"})).replace('"H"', "1e400")
    lose(brain, stored(await send(rig, call.encode())))
    brain.default_namespace = "other"

    report = await recover(1, "--apply")

    assert (keys(report, "restored"), everywhere(brain)) == (["/k"], {"default": ["older", "a memory"]})
    assert brain.records("default")[1]["attributes"] == {"n": 7, "huge": None}


@both
async def test_the_same_record_goes_to_the_namespace_where_it_landed(rig, brain, verify):
    await write(rig, "/kept", namespace=None)
    body, headers = gzip.compress(json.dumps(narration()).encode()), {"Content-Encoding": "gzip"}
    first = await rig.request(
        "POST", "/api/memories", data=body, headers=headers | {"Content-Type": "application/json"}
    )
    lose(brain, first.json["id"])
    brain.default_namespace = "elsewhere"

    assert (await verify("--apply"))["exit"] == 0
    assert (json.loads(brain.posts[-1].body), brain.posts[-1].query["namespace"]) == (narration(), "default")


async def test_the_operators_key_reads_and_writes(rig, brain, verify, monkeypatch):
    brain.api_keys = ["key-one", "key-two"]
    await lose_one(rig, brain, headers=KEY_ONE)

    assert "DUCKBRAIN_API_KEY" in (await verify("--apply"))["unverified"][0]["cause"]
    monkeypatch.setenv("DUCKBRAIN_API_KEY", "key-two")
    assert (await verify("--apply"))["exit"] == 0
    assert brain.posts[-1].headers["X-API-Key"] == "key-two"


@both
async def test_a_value_over_an_older_record_is_written_only_on_the_operators_word(rig, brain, recover):
    brain.seed("h3", "/k", "old", timestamp="2020-01-01T00:00:00Z")
    await write(rig, "/kept")
    lose(brain, *await write(rig, "/k", content="new"))

    assert (keys(await recover("--apply", "--force"), "unclear"), contents(brain, "/k")) == (["/k"], ["old"])
    assert ((await recover(2, "--apply"))["exit"], contents(brain, "/k")) == (0, ["old", "new"])


@both
@pytest.mark.parametrize("by", ["an entry", "a record"])
async def test_a_loss_under_a_later_value_stays_lost_until_the_store_is_at_hand(rig, brain, recover, by):
    lost = await lose_one(rig, brain)
    await recover()
    await write(behind(rig, brain) if by == "a record" else rig, "/lost", content="later")

    report, text = await recover("--apply"), (await recover(as_json=False))["text"]

    assert (report["exit"], report["lost"][0]["remedy"], contents(brain, "/lost")) == (1, None, ["later"])
    assert "--apply --store DIR" in text
    assert (await recover("--apply", "--store", brain.root))["restored"][0]["restored_as"] == lost
    assert contents(brain, "/lost") == ["about /lost", "later"]


@both
async def test_all_lost_values_of_a_key_go_in_order_also_over_two_runs(rig, brain, recover):
    await write(rig, "/kept")
    lose(brain, *[(await write(rig, "/k", content=each))[0] for each in "ABA"])
    brain.inject(Fault.reply(403), on=lambda seen: seen.is_post and b'"B"' in seen.body, times=None)

    assert ((await recover("--apply"))["exit"], contents(brain, "/k")) == (1, ["A"])
    brain.clear_faults()
    assert ((await recover("--apply"))["exit"], contents(brain, "/k")) == (0, ["A", "B", "A"])


async def test_a_later_value_is_not_restored_beneath_an_earlier_one_that_was_written_again(
    rig, brain, recover
):
    await write(rig, "/kept")
    lose(brain, *[(await write(rig, "/k", content=each))[0] for each in "AB"])
    await recover(2, "--apply")

    report = await recover("--apply", "--store", brain.root)

    newest = max(brain.records("h3", "/k"), key=lambda each: each["timestamp"])
    assert (report["exit"], newest["embedding_text"], len(brain.records("h3", "/k"))) == (0, "B", 2)


async def test_a_rewrite_is_not_restored_beside_its_original(rig, brain, verify):
    await write(rig, "/kept", "/lost")
    put_back = back_up(brain)
    lose(brain, (await rig.entry(2)).memory_id)
    await verify("--apply")
    put_back()

    assert (await verify("--apply", "--store", brain.root))["exit"] == 0
    assert contents(brain, "/lost") == ["about /lost"]


async def test_an_original_has_come_back_if_its_rewrite_was_deleted(rig, brain, verify):
    await write(rig, "/kept", "/lost")
    put_back = back_up(brain)
    lose(brain, (await rig.entry(2)).memory_id)
    await delete(rig, (await verify("--apply"))["restored"][0]["restored_as"])
    put_back()

    assert keys(await verify(), "came_back") == ["/lost"]


async def test_a_rewrite_that_is_lost_in_turn_is_written_again(rig, brain, verify):
    await lose_one(rig, brain)
    lose(brain, (await verify("--apply"))["restored"][0]["restored_as"])

    assert [each["entry"] for each in (await verify())["lost"]] == [3]
    assert ((await verify("--apply"))["exit"], contents(brain, "/lost")) == (0, ["about /lost"])


async def test_a_lost_record_that_comes_back_makes_its_rewrite_extra(rig, brain, verify):
    _, lost = await write(rig, "/kept", "/lost")
    [path] = brain.root.rglob("*.jsonl")
    line = path.read_text().splitlines(keepends=True)[1]
    lose(brain, lost)
    copy = (await verify("--apply"))["restored"][0]["restored_as"]
    path.write_text(path.read_text() + line)

    assert [(each["entry"], each["copy"]) for each in (await verify())["extra"]] == [(2, copy)]


@both
@pytest.mark.parametrize("is_served", [True, False])
async def test_concurrent_runs_write_once(rig, brain, verify, is_served):
    await lose_one(rig, brain)
    if not is_served:
        await rig.stop()
    together = brain.inject(Fault.hold(store_first=True), on=lambda seen: "keys" in seen.path, times=2)
    runs = asyncio.gather(verify("--apply"), verify("--apply"))
    await brain.until(lambda: sum("keys" in seen.path for seen in brain.requests) == 2)
    together.release()

    assert [each["exit"] for each in await runs] == [0, 0]
    assert len(brain.posts) == 3


@both
async def test_a_run_after_one_that_died_in_mid_post_adds_no_copy(rig, brain, verify):
    await lose_one(rig, brain)
    await rig.stop()
    brain.inject(Fault.lost_reply())
    brain.inject(Fault.reply(502), on=lambda seen: is_look(seen) and len(brain.posts) == 3, times=None)
    assert (await verify("--apply", "--wait", "1s"))["exit"] == 1
    brain.clear_faults()

    assert (await verify("--apply"))["exit"] == 0
    assert len(brain.posts) == 3


async def test_a_parked_rewrite_is_resumed(rig, brain, verify):
    await lose_one(rig, brain)
    # It lasts, since a rewrite that is parked before `verify` begins to wait for it is retried at once.
    brain.inject(Fault.reply(403, {"error": "Forbidden", "code": "FORBIDDEN"}), times=None)

    assert "parked" in (await verify("--apply"))["lost"][0]["cause"]
    brain.clear_faults()
    assert (await verify("--apply"))["exit"] == 0
    assert (len(await rig.entries()), contents(brain, "/lost")) == (3, ["about /lost"])


async def test_the_store_takes_a_record_whose_rewrite_is_parked(rig, brain, verify):
    lost = await lose_one(rig, brain)
    brain.inject(Fault.reply(403, {"error": "Forbidden", "code": "FORBIDDEN"}), times=None)
    await verify("--apply")
    brain.clear_faults()
    [later] = await write(rig, "/lost", content="later")

    assert (await verify("--apply", "--store", brain.root))["exit"] == 0
    assert {each["id"] for each in brain.records("h3", "/lost")} == {lost, later}
    assert (await rig.entry(3)).state == "discarded"


@both
async def test_a_write_before_the_rewrite_is_recorded_wins(rig, brain, verify, monkeypatch):
    await lose_one(rig, brain)
    loop, apply = asyncio.get_running_loop(), Rewriter.rewrite

    async def overtaken(*arguments, **options):
        writing = asyncio.run_coroutine_threadsafe(write(rig, "/lost", content="later"), loop)
        await asyncio.wrap_future(writing)
        return await apply(*arguments, **options)

    monkeypatch.setattr(Rewriter, "rewrite", overtaken)

    assert "newer record" in (await verify("--apply"))["lost"][0]["cause"]
    assert contents(brain, "/lost") == ["later"]


@both
async def test_a_record_that_lands_before_the_workers_lookup_wins(rig, brain, verify):
    await lose_one(rig, brain)
    look = brain.inject(Fault.hold(), on=is_look)
    running = asyncio.create_task(verify("--apply"))
    await look.reached.wait()
    brain.seed("h3", "/lost", "later")
    look.release()

    assert "newer record" in (await running)["lost"][0]["cause"]
    assert contents(brain, "/lost") == ["later"]


@pytest.mark.parametrize(("change", "left"), [("write", ["about /lost", "later"]), ("forget", [])])
async def test_a_change_between_the_look_and_the_send_has_the_last_word(
    rig, brain, verify, monkeypatch, change, left
):
    lost, send_permit = await lose_one(rig, brain), Upstream.send_permit
    brain.inject(Fault.reply(200, tool_reply({"success": True})), on=is_mcp)

    async def interrupted(*arguments):
        monkeypatch.setattr(Upstream, "send_permit", send_permit)
        if change == "write":
            await plant(rig.outbox, "/lost", "later")
        else:
            await rig.request("POST", "/mcp", json=call("forget", id=lost))
        return await send_permit(*arguments)

    monkeypatch.setattr(Upstream, "send_permit", interrupted)

    await verify("--apply")
    await rig.drained()
    assert contents(brain, "/lost") == left


async def test_nothing_is_recorded_while_paused(rig, brain, verify):
    await lose_one(rig, brain)
    await rig.outbox.write(lambda edits: edits.set_paused(True))

    assert "paused" in (await verify("--apply"))["lost"][0]["cause"]
    assert len(await rig.entries()) == 2


@both
async def test_a_namespace_that_alone_is_gone_is_made_again_only_if_it_is_named(rig, brain, verify):
    await write(rig, "/k")
    await write(rig, "/k", namespace="two")
    shutil.rmtree(brain.root / "h3")

    assert ((await verify("--apply"))["exit"], contents(brain)) == (1, [])
    await write(rig, "/later")  # that makes it exist again, and says nothing of the old records
    assert ((await verify("--apply", "--store", brain.root))["exit"], contents(brain)) == (
        1,
        ["about /later"],
    )
    assert ((await verify("--apply", "-n", "h3"))["exit"], contents(brain, "/k")) == (0, ["about /k"])


@both
@pytest.mark.parametrize("method", ["DELETE", "PUT"])
async def test_a_removal_through_the_proxy_holds_even_if_its_tombstone_is_lost(rig, brain, verify, method):
    _, gone = await write(rig, "/kept", "/gone")
    answer = await rig.request(method, f"/api/memories/{gone}?namespace=h3", json={"content": "new"})
    lose(brain, gone, *[answer.json["id"]] if method == "PUT" else [])

    report = await verify("--apply", "--force")

    assert (report["exit"], keys(report, "deleted")) == (0, ["/gone"])
    assert contents(brain, "/gone") == (["new"] if method == "PUT" else [])


@both
async def test_a_key_that_is_still_listed_stays_unclear_even_after_a_wipe(rig, brain, verify):
    await delete(behind(rig, brain), (await write(rig, "/kept", "/gone"))[1])

    report = await verify("--apply", "--force")
    assert (report["exit"], keys(report, "unclear"), len(brain.posts)) == (3, ["/gone"], 2)

    shutil.rmtree(brain.root / "h3")
    report = await verify("--apply", "--store", brain.root)
    assert (keys(report, "unclear"), contents(brain)) == (["/gone"], ["about /kept"])


@both
async def test_the_store_shows_a_delete_that_an_older_record_hides(rig, brain, verify):
    await delete(behind(rig, brain), (await write(rig, "/k", "/k"))[1])

    report = await verify("--apply", "--store", brain.root)

    assert (report["exit"], report["deleted"][0]["entry"], len(brain.posts)) == (0, 2, 2)


@both
async def test_the_store_shows_a_loss_that_an_older_delete_hides(rig, brain, verify):
    await delete(rig, (await write(rig, "/kept", "/k"))[1])
    lose(brain, *await write(rig, "/k", content="again"))

    assert (await verify("--apply", "--store", brain.root))["exit"] == 0
    assert contents(brain, "/k") == ["again"]


@both
async def test_a_namespace_that_was_emptied_on_purpose_passes(rig, brain, verify):
    first, second = await write(rig, "/a", "/b")
    await delete(rig, first)
    await delete(behind(rig, brain), second)

    assert [(await verify(*each))["exit"] for each in ((), ("--store", brain.root))] == [3, 0]


async def test_a_projects_own_store_keeps_a_deleted_record_deleted(rig, brain, verify, tmp_path):
    await delete(behind(rig, brain), (await write(rig, "/k", "/k"))[1])
    (config := tmp_path / "fleet.toml").write_text(f'[[project]]\nnamespace = "h3"\nstore = "{brain.root}"')

    assert (keys(await verify("--apply", "--config", config), "deleted"), len(brain.posts)) == (["/k"], 2)


async def test_the_sum_accounts_for_a_restored_entry(rig, brain, verify):
    await lose_one(rig, brain)
    await verify("--apply")

    assert "Checked 3 records: 2 intact, 1 restored." in (await verify(as_json=False))["text"]


async def test_each_project_is_read_and_restored_with_its_own_key(rig, brain, verify, tmp_path):
    brain.api_keys = {"key-h3": Grant(namespaces=("h3",)), "key-h4": Grant(namespaces=("h4",))}
    tables = ""
    for name in ("h3", "h4"):
        await lose_one(rig, brain, namespace=name, headers={"X-API-Key": f"key-{name}"})
        (tmp_path / name).write_text(f"key-{name}")
        tables += f'[[project]]\nnamespace = "{name}"\napi_key_file = "{tmp_path / name}"\n'
    (config := tmp_path / "fleet.toml").write_text(tables)

    report = await verify("--apply", "--config", config)

    assert (report["verdict"], [each["namespace"] for each in report["restored"]]) == (
        "VERIFIED",
        ["h3", "h4"],
    )
    assert [seen.headers["X-API-Key"] for seen in brain.posts[4:]] == ["key-h3", "key-h4"]


async def test_a_mistyped_namespace_is_not_verified(rig, verify):
    await write(rig, "/k")

    report = await verify("-n", "h33")

    assert (report["exit"], report["unverified"][0]["namespace"]) == (3, "h33")


async def test_a_dry_run_that_names_a_record_gives_nobody_leave_to_restore_it(rig, brain, recover):
    await delete(behind(rig, brain), (await write(rig, "/kept", "/gone"))[1])

    assert keys(await recover(2), "lost") == ["/gone"]
    assert await findings(rig) == ["problem records_unclear"]


@november
@pytest.mark.parametrize(("lost", "section"), [(0, "unclear"), (1, "restored")])
async def test_a_loss_that_a_compaction_could_explain_is_unclear(rig, brain, verify, lost, section):
    lose(brain, (await write(rig, "/older", "/newer"))[lost])

    assert len((await verify("--apply"))[section]) == 1
