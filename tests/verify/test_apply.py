"""`verify --apply` restores what is lost, once, and nothing else."""

import asyncio
import gzip
import json
import shutil
import time

import pytest

from outbox.states import State
from proxy.delivery.link import Link
from proxy.delivery.verify.remedy import Remedies
from proxy.testing import Fault, Grant
from tests.delivery.helpers import KEY_ONE, both, contents, in_state, plant
from tests.harness import narration
from tests.mcp.calls import everywhere, remember, send, stored
from tests.verify.helpers import behind, call, delete, is_mcp, keys, lose, lose_one, write


def is_look(seen):
    """The courier's, for the lost key. The listings of `verify` itself are wider."""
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
async def test_a_lost_mcp_write_is_restored_where_it_was_over_an_older_record(rig, brain, verify, namespace):
    brain.seed("default", "/k", "older", timestamp=time.time() - 60)
    call = json.dumps(remember(namespace=namespace, attributes={"n": 7, "huge": "H"})).replace('"H"', "1e400")
    lose(brain, stored(await send(rig, call.encode())))
    brain.default_namespace = "other"

    report = await verify("--apply", "--force")

    assert (keys(report, "restored"), everywhere(brain)) == (["/k"], {"default": ["older", "a memory"]})
    assert brain.records("default")[1]["attributes"] == {"n": 7, "huge": None}


@both
async def test_the_same_bytes_go_to_the_namespace_where_they_landed(rig, brain, verify):
    await write(rig, "/kept", namespace=None)
    body, headers = gzip.compress(json.dumps(narration()).encode()), {"Content-Encoding": "gzip"}
    first = await rig.request(
        "POST", "/api/memories", data=body, headers=headers | {"Content-Type": "application/json"}
    )
    lose(brain, first.json["id"])
    brain.default_namespace = "elsewhere"

    assert (await verify("--apply"))["exit"] == 0
    assert (brain.posts[-1].body, brain.posts[-1].target) == (body, "/api/memories?namespace=default")


async def test_the_operators_key_reads_and_writes(rig, brain, verify, monkeypatch):
    brain.api_keys = ["key-one", "key-two"]
    await lose_one(rig, brain, headers=KEY_ONE)

    assert "DUCKBRAIN_API_KEY" in (await verify("--apply"))["unverified"][0]["cause"]
    monkeypatch.setenv("DUCKBRAIN_API_KEY", "key-two")
    assert (await verify("--apply"))["exit"] == 0
    assert brain.posts[-1].headers["X-API-Key"] == "key-two"


@both
async def test_an_older_record_does_not_stop_the_latest_value(rig, brain, verify):
    brain.seed("h3", "/k", "old", timestamp="2020-01-01T00:00:00Z")
    await write(rig, "/kept")
    lose(brain, *await write(rig, "/k", content="new"))

    assert (await verify("--apply"))["exit"] == 0
    assert contents(brain, "/k") == ["old", "new"]


@both
@pytest.mark.parametrize("by", ["an entry", "a lost entry", "a record"])
async def test_a_superseded_loss_fails_until_it_is_written_off(rig, brain, verify, by):
    await lose_one(rig, brain)
    later = await write(behind(rig, brain) if by == "a record" else rig, "/lost", content="later")
    if by == "a lost entry":
        lose(brain, *later)

    before, applied, after = await verify(), await verify("--apply"), await verify()

    assert (before["exit"], before["lost"][0]["remedy"]) == (1, "write_off")
    assert [(each["exit"], keys(each, "written_off")) for each in (applied, after)] == [(0, ["/lost"])] * 2
    assert (contents(brain, "/lost"), (await rig.actions(2))[-1]) == (["later"], "write_off")


async def test_a_copy_stands_in_for_a_lost_record(rig, brain, verify):
    await lose_one(rig, brain)
    [copy] = await write(behind(rig, brain), "/lost")

    report = await verify("--apply")

    assert (report["exit"], report["restored"][0]["restored_as"], len(brain.posts)) == (0, copy, 3)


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


@both
async def test_a_write_before_the_rewrite_is_recorded_wins(rig, brain, verify, monkeypatch):
    await lose_one(rig, brain)
    loop, apply = asyncio.get_running_loop(), Remedies.apply

    async def overtaken(*arguments, **options):
        writing = asyncio.run_coroutine_threadsafe(write(rig, "/lost", content="later"), loop)
        await asyncio.wrap_future(writing)
        return await apply(*arguments, **options)

    monkeypatch.setattr(Remedies, "apply", overtaken)

    assert "later write" in (await verify("--apply"))["lost"][0]["cause"]
    assert (len(await rig.entries()), contents(brain, "/lost")) == (3, ["later"])


@both
async def test_a_record_that_lands_before_the_couriers_look_wins(rig, brain, verify):
    await lose_one(rig, brain)
    look = brain.inject(Fault.hold(), on=is_look)
    running = asyncio.create_task(verify("--apply"))
    await look.reached.wait()
    brain.seed("h3", "/lost", "later")
    look.release()

    assert "newer record" in (await running)["lost"][0]["cause"]
    assert contents(brain, "/lost") == ["later"]


@pytest.mark.parametrize(("change", "left"), [("write", ["later"]), ("forget", [])])
async def test_a_change_between_the_look_and_the_send_wins(rig, brain, verify, monkeypatch, change, left):
    lost, send_turn = await lose_one(rig, brain), Link.send_turn
    brain.inject(Fault.reply(200, {}), on=is_mcp)

    async def interrupted(*arguments):
        monkeypatch.setattr(Link, "send_turn", send_turn)
        if change == "write":
            await plant(rig.outbox, "/lost", "later")
        else:
            await rig.request("POST", "/mcp", json=call("forget", id=lost))
        return await send_turn(*arguments)

    monkeypatch.setattr(Link, "send_turn", interrupted)

    assert (await verify("--apply"))["exit"] == 1
    await in_state(rig, State.CONFIRMED, 2 + len(left))
    assert ((await rig.entry(3)).state, contents(brain, "/lost")) == (State.REJECTED, left)


async def test_nothing_is_recorded_while_paused(rig, brain, verify):
    await lose_one(rig, brain)
    await rig.outbox.write(lambda edits: edits.set_paused(True))

    assert "paused" in (await verify("--apply"))["lost"][0]["cause"]
    assert len(await rig.entries()) == 2


@both
async def test_a_namespace_that_is_gone_is_made_again_only_with_force(rig, brain, verify):
    await write(rig, "/k")
    shutil.rmtree(brain.root / "h3")

    assert ((await verify("--apply", "--store", brain.root))["exit"], contents(brain)) == (1, [])
    assert ((await verify("--apply", "--force"))["exit"], contents(brain)) == (0, ["about /k"])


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
async def test_a_key_that_is_still_listed_was_deleted_on_purpose(rig, brain, verify):
    await delete(behind(rig, brain), (await write(rig, "/kept", "/gone"))[1])

    report = await verify("--apply", "--force")

    assert (report["exit"], keys(report, "deleted"), len(brain.posts)) == (0, ["/gone"], 2)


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

    assert "Checked 3 entries: 2 served as confirmed, 1 restored." in (await verify(as_json=False))["text"]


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
