"""Eight ways in which ordinary use once made recovery wrong, each with its right result."""

import asyncio
import shutil

import pytest

from proxy.health.findings import Notify
from proxy.recovery.settings import Checking
from proxy.testing import Fault
from tests.behaviour.engine.helpers import both, contents, november
from tests.behaviour.health.conftest import receiver
from tests.behaviour.health.helpers import findings, status, until_findings
from tests.behaviour.mcp.calls import send, tool_call, tool_reply
from tests.behaviour.recovery.helpers import back_up, behind, delete, is_mcp, keys, listing, lose, write
from tests.watching import Watching, row

__all__ = ["receiver"]


@pytest.fixture
def reconcile(command, brain, tmp_path):
    """`reconcile --apply` for ticks 1 to 4."""
    (ledger := tmp_path / "events.jsonl").write_text("".join(map(row, range(1, 5))))
    flags = ("-n", "h3", "--events", ledger, "--api", brain.url, "--apply")
    return lambda *more: command("reconcile", *flags, *more)


@both
@pytest.mark.parametrize("has_store", [False, True])
async def test_a_newer_record_that_was_deleted_directly_stays_deleted(rig, brain, verify, has_store):
    brain.reported_root = str(brain.root) if has_store else "elsewhere"
    await write(rig, "/k", content="older")
    await delete(behind(rig, brain), *await write(rig, "/k", content="newer"))

    report = await verify("--apply", "--force")

    assert (keys(report, "deleted" if has_store else "unclear"), contents(brain)) == (["/k"], ["older"])
    assert await findings(rig) == ([] if has_store else ["problem records_unclear"])


@both
async def test_a_record_written_after_a_delete_of_its_key_is_not_taken_for_deleted(rig, brain, verify):
    await delete(rig, (await write(rig, "/kept", "/k"))[1])
    [second] = await write(rig, "/k", content="again")
    lose(brain, second)

    assert ((await verify())["exit"], (await verify("--store", brain.root))["exit"]) == (3, 1)
    assert (await verify("--apply"))["exit"] == 0
    assert [each["id"] for each in brain.records("h3", "/k")] == [second]


@both
async def test_the_middle_one_of_three_records_comes_back_in_its_place(rig, brain, recover, store):
    ids = [(await write(rig, "/k", content=each))[0] for each in "ABC"]
    before = await listing(rig)
    lose(brain, ids[1])

    assert ((await recover("--apply"))["exit"], await listing(rig)) == (0, before)


@november
@pytest.mark.parametrize(
    "later", [{"valid_until": "2001-01-01T00:00:00Z"}, {"valid_from": "2999-01-01T00:00:00Z"}]
)
async def test_the_only_valid_value_of_a_key_comes_back(rig, brain, recover, store, later):
    [valid] = await write(rig, "/k", content="valid")
    await write(rig, "/k", content="not now", **later)
    lose(brain, valid)

    assert (await recover("--apply"))["exit"] == 0
    assert (await rig.request("GET", "/api/memories/key/k?namespace=h3")).json["id"] == valid


@november
@pytest.mark.parametrize(
    ("later", "exits"),
    [({"valid_until": "2001-01-01T00:00:00Z"}, 0), ({"valid_from": "2999-01-01T00:00:00Z"}, 1)],
)
async def test_over_http_only_an_expired_record_may_be_buried(rig, brain, recover, later, exits):
    lose(brain, *await write(rig, "/k", content="valid"))
    await write(rig, "/k", content="not now", **later)

    assert (await recover(1, "--apply"))["exit"] == exits


@pytest.mark.parametrize("in_a_batch", [False, True])
async def test_a_refused_deletion_of_a_namespace_explains_no_loss(rig, brain, verify, store, in_a_batch):
    await write(rig, "/a", "/b")
    await verify()
    brain.inject(Fault.reply(200, tool_reply({"success": False, "error": "not found"})), on=is_mcp)
    call = tool_call("delete_namespace", {"name": "h3", "confirm": True})
    await send(rig, [call] if in_a_batch else call)
    shutil.rmtree(brain.root / "h3")

    assert keys(await verify("--apply"), "restored") == ["/a", "/b"]


@pytest.mark.parametrize(
    "answer", [lambda: Fault.reply(200, tool_reply({"success": True})), Fault.lost_reply]
)
async def test_a_deletion_of_a_namespace_that_took_nothing_explains_no_later_loss(
    rig, brain, verify, store, answer, virtual_clock
):
    ids = await write(rig, "/a", "/b")
    virtual_clock.leap(5)
    brain.inject(answer(), on=is_mcp)
    await send(rig, tool_call("delete_namespace", {"name": "h3", "confirm": True}))
    assert (await verify("--apply"))["served"] == 2
    lose(brain, *ids)

    assert keys(await verify("--apply"), "restored") == ["/a", "/b"]


@both
@pytest.mark.parametrize("family", ["/tick", "/project/h3/tick"])
async def test_backfills_are_not_restored_once_a_backup_has_the_real_narrations(
    rig, brain, recover, reconcile, store, family
):
    brain.seed("h3", "/tick/1", "real 1")
    empty = back_up(brain)
    for tick in (2, 3):
        brain.seed("h3", f"{family}/{tick}", f"real {tick}")
    good = back_up(brain)
    empty()
    assert len((await reconcile())["backfilled"]) == 3
    good()

    report = await recover("--apply")

    assert (report["exit"], await findings(rig)) == (0, [])
    assert sorted(text.split(" of")[0] for text in contents(brain)) == [
        "[backfill] Tick 4",
        *(f"real {tick}" for tick in (1, 2, 3)),
    ]


@both
@pytest.mark.parametrize("way", ["its outbox", "the proxy, with another outbox"])
async def test_no_backfill_is_written_before_the_real_texts_are_back(
    rig, brain, recover, reconcile, store, tmp_path, way
):
    ids = await write(rig, "/tick/1", "/tick/3", "/project/h3/tick/4")
    lose(brain, *ids[1:])
    flags = () if way == "its outbox" else ("--api", rig.url, "--outbox", tmp_path / "other.db")

    assert ((await reconcile(*flags))["exit"] != 0, contents(brain)) == (True, ["about /tick/1"])
    assert (await recover("--apply"))["exit"] == 0
    assert [each["tick"] for each in (await reconcile(*flags))["backfilled"]] == [2]
    assert {each["id"] for each in brain.records("h3")} > set(ids)


@pytest.mark.parametrize("fate", ["lost", "refused"])
async def test_a_proxy_that_cannot_check_still_sends_no_backfill_over_a_text_that_it_holds(
    rig, brain, reconcile, tmp_path, monkeypatch, fate
):
    brain.api_keys = ["key-one"]
    monkeypatch.setenv("DUCKBRAIN_API_KEY", "key-one")
    options = {"headers": {"X-API-Key": "key-one"}}
    await write(rig, "/tick/1", "/tick/3", "/tick/4", **options)
    if fate == "refused":
        brain.inject(Fault.reply(400, {"error": "not now"}))
    answer = await rig.post("/project/h3/tick/2", **options)
    lose(brain, answer.json.get("id", "none of them"))

    report = await reconcile("--api", rig.url, "--outbox", tmp_path / "other.db")

    assert (report["exit"], len(contents(brain))) == (1, 3)


@pytest.mark.parametrize("how", ["an outage", "a quick restart"])
async def test_a_loss_of_an_older_record_is_found_soon_after_duckbrain_is_back(
    rig, brain, virtual_clock, monkeypatch, how
):
    monkeypatch.setattr("proxy.recovery.periodic.SAMPLE_ROWS", 1)  # so that no ordinary round lists it
    old, _ = await write(rig, "/old", "/new")
    await asyncio.sleep(40)
    assert (await status(rig))["last_checked_at"]
    lose(brain, old)
    if how == "an outage":
        await brain.stop()
        await rig.request("GET", "/api/memories")
        await brain.start()
    else:
        brain.restart()

    await until_findings(rig, "problem records_lost")


async def test_what_verify_finds_is_in_the_status_and_the_messages_at_once(idle_rig, brain, verify, receiver):
    rig = await idle_rig.start(checking=Checking(interval=0), notify=Notify((receiver.url,), after=0))
    lose(brain, (await write(rig, "/old", "/new"))[0])

    await verify()

    assert await findings(rig) == ["problem records_lost"]
    await receiver.told("problem records_lost")


async def test_a_loss_that_a_command_finds_has_serve_check_the_other_namespaces(rig, brain, verify):
    ids = [(await write(rig, "/kept", "/lost", namespace=each))[1] for each in "ab"]
    await asyncio.sleep(40)
    lose(brain, *ids)

    await verify("-n", "a")

    await until_findings(rig, "problem records_lost", "problem records_lost")


@both
async def test_a_deleted_store_is_one_finding_and_comes_back_whole_before_any_backfill(
    idle_rig, brain, store, tmp_path
):
    h3 = Watching(idle_rig, brain, tmp_path / "events.jsonl")
    h3.append(*range(1, 7))
    rig = (await h3.start(backfill=True)).rig
    await write(rig, "/tick/1", "/tick/2", "/tick/6")
    for namespace in ("bad", "two"):
        await write(rig, "/a", "/b", namespace=namespace)
    await rig.proxy.rounds.round()
    before = [await listing(rig, each) for each in ("h3", "two")]
    shutil.rmtree(brain.root)
    await write(rig, "/tick/7")

    await h3.rounds(3)
    await rig.proxy.rounds.round()

    [lost] = [each for each in (await status(rig))["problems"] if each["code"].startswith("records")]
    assert (lost["what"], "looks emptied" in lost["cause"]) == (
        "DuckBrain has lost 7 records of 3 namespaces",
        True,
    )
    assert contents(brain) == ["about /tick/7"]

    (brain.root / "bad").write_text("a file where its folder should be")
    await rig.proxy.rounds.configure(Checking(restore=True, max_writes=0))
    await rig.proxy.rounds.round()

    assert await listing(rig, "two") == before[1]
    assert (await listing(rig))[0].items() > before[0][0].items()
