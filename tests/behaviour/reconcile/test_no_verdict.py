"""Incomplete evidence gives exit 3, the cause, and no write."""

import pytest

from proxy.testing import Fault
from tests.behaviour.reconcile.helpers import both, narrate, simple_server, ticks_of


@pytest.fixture
def no_verdict(operator, brain):
    operator.ledger(1, 2, 3)
    narrate(brain, 1, 3)

    async def holds(cause, *flags):
        for command in (["reconcile", "--apply", "--create-namespace"], ["check"]):
            report = await operator.run(*command, *flags, status=3)
            assert (report["verdict"], report["gaps"]) == ("UNVERIFIED", [])
            assert cause in report["reason"]
        assert (brain.posts, operator.outbox.exists()) == ([], False)

    return holds


def is_listing(seen):
    return seen.is_read and seen.path == "/api/memories"


async def test_duckbrain_is_unreachable(no_verdict, brain):
    await brain.stop()
    await no_verdict("cannot be reached")


async def test_duckbrain_drops_the_listing(no_verdict, brain):
    brain.inject(Fault.reset(), on=is_listing, times=None)
    await no_verdict("dropped the connection")


async def test_duckbrain_is_unreachable_behind_the_proxy(no_verdict, operator, brain, idle_rig, tmp_path):
    await idle_rig.start(outbox=tmp_path / "other.db")
    operator.api = idle_rig.url
    await brain.stop()
    await no_verdict("UPSTREAM_UNAVAILABLE")


@both
async def test_duckbrain_refuses_the_key(no_verdict, brain, monkeypatch):
    brain.api_keys = ["key-one"]
    monkeypatch.setenv("DUCKBRAIN_API_KEY", "another-key")
    await no_verdict("401")


async def test_the_rate_limit_never_lets_the_listing_through(no_verdict, brain):
    brain.inject(Fault.reply(429, {}, headers={"Retry-After": "60"}), on=is_listing, times=None)
    await no_verdict("rate limit", "--upstream-timeout", "1")


@pytest.mark.parametrize(
    "listing",
    [
        {"items": [{"id": "a", "key": "/tick/1"}], "hasMore": True},
        {"data": [{"id": 1, "key": "/tick/1"}], "total": 2},
        [{"id": number, "key": f"/note/{number}"} for number in range(50)],
    ],
    ids=["says so", "has a higher total", "stops at a round number"],
)
async def test_the_listing_is_incomplete(no_verdict, brain, listing):
    brain.inject(Fault.reply(200, listing), on=is_listing, times=None)
    await no_verdict("incomplete")


async def test_the_listing_is_not_one(no_verdict, brain):
    brain.inject(Fault.reply(200, body="<html>"), on=is_listing, times=None)
    await no_verdict("not in DuckBrain's shape")


async def test_a_torn_line_makes_the_namespace_unreadable(no_verdict, brain):
    brain.tear("h3")
    await no_verdict("is unreadable")


@both
async def test_the_namespace_lists_keys_and_serves_nothing(no_verdict, brain):
    brain.inject(Fault.reply(200, {"items": [], "hasMore": False}), on=is_listing, times=None)
    await no_verdict("is unreadable")


async def test_deleted_keys_cannot_be_listed(no_verdict, brain):
    brain.inject(Fault.reply(503, {}), on=lambda seen: "keys" in seen.path, times=None)
    await no_verdict("may have had it deleted")


async def test_the_ledger_is_missing(no_verdict, operator):
    operator.events.unlink()
    await no_verdict("No such file")


@pytest.mark.parametrize(
    ("text", "cause"),
    [("", "it is empty"), ('{"tick_number": 0}', "none of its 1 rows"), ("id,tick\n1,2", "line 1 is torn")],
)
async def test_the_ledger_yields_no_tick(no_verdict, operator, text, cause):
    operator.events.write_text(text)
    await no_verdict(f"yields no tick: {cause}")


async def test_no_tick_is_left_to_judge(no_verdict):
    await no_verdict("leaves none", "--ticks", "7")


async def test_a_given_store_lacks_the_namespace(no_verdict, tmp_path):
    (tmp_path / "stray" / "namespaces").mkdir(parents=True)
    await no_verdict("check --store", "--store", tmp_path / "stray")


async def test_a_gap_could_be_in_a_parquet_file(no_verdict, operator, brain, tmp_path):
    (brain.root / "h3" / "event" / "data-1.parquet").touch()
    await no_verdict("data-1.parquet", "--store", tmp_path)

    narrate(brain, 2)
    assert (await operator.run("check", "--store", tmp_path))["verdict"] == "VERIFIED"


async def test_an_unreadable_line_spoils_the_verdict_but_not_the_backfills(operator, brain):
    operator.ledger(1, 2, 4)
    narrate(brain, 1, 4)
    operator.events.write_text(operator.events.read_text() + '{"tick_number": 3, "deta\n')

    report = await operator.apply("--fill-idle")

    assert (ticks_of(report, "backfilled"), report["verdict"]) == ([2], "UNVERIFIED")
    assert "ledger line 4 is torn or is not a JSON object" in report["warnings"]
    await operator.run("check", status=3)


async def test_a_silent_server_of_no_round_size_is_believed(operator):
    operator.ledger(*range(1, 122))
    records = [{"id": tick, "key": f"/tick/{tick}"} for tick in range(1, 121)]
    async with simple_server(records) as operator.api:
        assert ticks_of(await operator.run("check", status=1), "gaps") == [121]
