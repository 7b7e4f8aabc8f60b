"""The real text comes first: what the outbox holds of a tick is never rebuilt over."""

import shlex
import shutil
import sys
from datetime import UTC, datetime

import pytest

from proxy.testing import Fault
from tests.behaviour.reconcile.helpers import entries, event, narrate, statuses, ticks_of
from tests.behaviour.recovery.helpers import lose


def key(name):
    return {"X-API-Key": name}


def texts(brain, of="/tick/2"):
    return [record["embedding_text"] for record in brain.records("h3", of)]


@pytest.fixture
async def proxy(operator, brain, idle_rig, monkeypatch, tmp_path):
    """Tick 1 was narrated with the key `old`. The operator has `new`."""
    brain.api_keys = ["old", "new"]
    monkeypatch.setenv("DUCKBRAIN_API_KEY", "new")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "FILE").write_text("new")
    operator.ledger(1, 2, 3)
    await (await idle_rig.start(max_attempts=1)).post("/tick/1", headers=key("old"))
    return idle_rig


@pytest.mark.parametrize("fate", ["rejected", "parked", "lost"])
async def test_it_is_named_with_a_command_that_sends_it_and_is_not_sent_unasked(operator, brain, proxy, fate):
    if fate == "rejected":
        brain.api_keys = ["new"]
    elif fate == "parked":
        brain.inject(Fault.false_201(), on="post")
    answer = await proxy.post("/tick/2", "the real text", headers=key("old"))
    if fate == "lost":
        lose(brain, answer.json["id"])

    report = await operator.apply(status=2 if fate == "lost" else 0)

    [kept] = report["in_outbox"]
    assert (kept["tick"], kept["state"], kept["entry"]) == (2, fate, answer.entry_id)
    assert (ticks_of(report, "backfilled"), texts(brain), report["verdict"] != "VERIFIED") == (
        [3] * (fate != "lost"),
        [],
        True,
    )
    sent = await operator.bare(*shlex.split(kept["command"])[1:])
    assert sent.exit_code == 0, sent.output
    await brain.until(lambda: texts(brain))
    await proxy.drained()
    assert ((await operator.apply())["verdict"], texts(brain)) == ("VERIFIED", ["the real text"])


@pytest.mark.parametrize("under", ["/project/h3/tick/2", "/project/h3/protocol/tick/2"])
async def test_one_under_another_key_of_the_tick_counts_too_until_forced(operator, brain, proxy, under):
    brain.api_keys = ["new"]
    await proxy.post(under, headers=key("old"))

    assert ticks_of(await operator.apply(), "in_outbox") == [2]
    assert ticks_of(await operator.apply("--force"), "backfilled") == [2]


@pytest.mark.parametrize("under", ["/tick/2", "/project/h3/tick/2"])
@pytest.mark.parametrize("state", ["rejected", "parked"])
async def test_a_strangers_write_blocks_no_backfill(operator, brain, proxy, state, under):
    if state == "parked":
        brain.inject(Fault.reply(500, {"error": "no"}), on="post")
    answer = await proxy.post(under, headers=key("never accepted" if state == "rejected" else "new"))
    await proxy.until(lambda entries: entries[-1].state == state)
    brain.api_keys = ["old"]

    report = await operator.run("reconcile", "--apply", env={"DUCKBRAIN_API_KEY": "old"})

    assert (answer.status != 201, ticks_of(report, "backfilled"), report["in_outbox"]) == (True, [2, 3], [])


async def test_a_parked_backfill_is_not_resumed_over_a_real_text_that_came_later(operator, brain, proxy):
    brain.inject(Fault.false_201(), on="post")
    await operator.apply("--ticks", "2", "--retries", "1", status=1)
    brain.api_keys = ["new"]
    refused = await proxy.post("/tick/2", headers=key("old"))

    report = await operator.apply()

    assert ([each["entry"] for each in report["in_outbox"]], texts(brain)) == ([refused.entry_id], [])


async def test_a_removal_through_the_proxy_is_not_undone(operator, brain, proxy):
    record = (await proxy.post("/tick/2", headers=key("old"))).json
    await proxy.request("DELETE", f"/api/memories/{record['id']}?namespace=h3", headers=key("old"))
    lose(brain, record["id"])

    assert statuses(await operator.apply())[2] == "deleted"


async def test_the_lost_text_of_a_put_is_no_removal(operator, brain, proxy):
    first = (await proxy.post("/tick/2", headers=key("old"))).json
    target = f"/api/memories/{first['id']}?namespace=h3"
    second = (await proxy.request("PUT", target, json={"content": "v2"}, headers=key("old"))).json
    for record in (first, second):
        lose(brain, record["id"])

    assert [(each["tick"], each["state"]) for each in (await operator.run("reconcile"))["in_outbox"]] == [
        (2, "lost")
    ]


async def test_a_namespace_that_was_emptied_through_the_proxy_is_not_unreadable(operator, brain, proxy):
    await proxy.request(
        "DELETE", f"/api/memories/{brain.records('h3')[0]['id']}?namespace=h3", headers=key("old")
    )

    assert statuses(await operator.run("reconcile")) == {1: "deleted", 2: "missing", 3: "missing"}
    assert (await operator.run("record", "2", input="text"))["written"]


async def test_a_record_deleted_in_a_later_month_is_no_narration(operator, brain, proxy):
    old = brain.seed("h3", "/tick/2", "text", timestamp="2020-01-01T00:00:00.000Z")
    await proxy.request("DELETE", f"/api/memories/{old['id']}?namespace=h3", headers=key("old"))

    assert (await operator.run("record", "2", input="text"))["id"] != old["id"]


async def test_by_time_an_entry_belongs_to_the_tick_in_which_it_was_made(operator, brain, proxy):
    operator.ledger(event(1, timestamp=datetime.now(UTC).isoformat()))
    brain.api_keys = ["new"]
    await proxy.post("/status", headers=key("old"))

    report = await operator.apply("--match", "time", "--key-prefix", "/status", "--key-template", "/t/{tick}")

    assert (ticks_of(report, "in_outbox"), report["backfilled"]) == ([1], [])


@pytest.mark.parametrize(("credential", "is_real"), [("never accepted", False), ("new", True)])
async def test_duckbrain_decides_on_an_open_write_from_a_credential_it_has_not_seen(
    operator, brain, proxy, credential, is_real
):
    await proxy.start(deadline=0.1)
    await brain.stop()
    await proxy.post("/tick/2", "the caller's", headers=key(credential))
    await proxy.stop()
    await brain.start()
    assert statuses(await operator.run("reconcile"))[2] == "queued"

    report = await operator.apply()

    [text] = texts(brain)
    assert (report["verdict"], text == "the caller's") == ("VERIFIED", is_real)


async def test_the_command_leaves_out_what_the_config_file_gives(operator, brain, proxy, tmp_path):
    lose(brain, (await proxy.post("/tick/2", "the real text", headers=key("old"))).json["id"])
    config = tmp_path / "own.toml"
    config.write_text(f'outbox = "{operator.outbox}"\napi_key_file = "FILE"')

    [kept] = (await operator.run("reconcile", "--config", config))["in_outbox"]

    assert kept["command"] == f"duckbrain-proxy recover --apply -n h3 --config {config}"


@pytest.mark.parametrize("loss", ["the store", "a copied narration", "another record"])
async def test_after_a_loss_the_advice_is_to_recover_and_no_backfill_is_offered_or_tried(
    operator, brain, proxy, loss
):
    operator.api, brain.reported_root = proxy.url, str(brain.root)
    [narration], other = narrate(brain, 2), brain.seed("h3", "/other", "text")
    access = ("--outbox", operator.outbox, "--api", proxy.url)
    await operator.bare("recover", "--apply", *access)
    if loss == "the store":
        shutil.rmtree(brain.root)
    elif loss == "a copied narration":
        lose(brain, narration["id"])
    else:
        lose(brain, other["id"])
        await operator.bare("recover", *access)

    for command, status in {"check": 1, "reconcile": 0, "reconcile --apply --create-namespace": 2}.items():
        result = await operator.bare(*operator.arguments(*command.split()))
        assert (result.exit_code, result.report["planned"]) == (status, [])
        assert "DuckBrain has lost records" in result.report["reason"]
        [advice] = (line for line in result.stderr.splitlines() if line.startswith("  duckbrain-proxy"))
        assert advice.split()[1:] == ["recover", "--apply", *map(str, access)]

    assert len(entries(operator.outbox)) == 1
    assert (await operator.bare(*advice.split()[1:])).exit_code == 0
    assert (ticks_of(await operator.apply(), "backfilled"), texts(brain)) == ([3], ["narration 2"])


async def test_a_backfill_that_has_just_failed_is_not_the_next_command(operator, brain, proxy, monkeypatch):
    monkeypatch.setattr(sys.modules["proxy.cli.reconcile"], "_wants_json", lambda _: False)
    brain.inject(Fault.reply(400, {"error": "no"}), on="post")

    result = await operator.bare(*operator.arguments("reconcile", "--apply"))

    assert (result.exit_code, "Failed" in result.stdout, "Next" in result.stdout) == (1, True, False)
