import asyncio
import json
import pickle
import threading
from functools import reduce

import pytest
from click.testing import CliRunner

from duckbrain_proxy import (
    EntryUnchanged,
    NoSuchEntry,
    OutboxUnavailable,
    WriteRefused,
    WriteUnconfirmed,
    open_proxy,
)
from proxy.cli import main
from proxy.engine.engine import Engine
from proxy.settings import default_config
from proxy.testing import Fault

pytestmark = pytest.mark.usefixtures("virtual_clock")

TICK = {"namespace": "h3", "key": "/tick/1", "content": "a narration"}


async def command(*arguments):
    result = await asyncio.to_thread(CliRunner().invoke, main, [*map(str, arguments), "--json"])
    # A proxy in this process logs to the same stream.
    return json.loads(next(line for line in result.stdout.splitlines() if line.startswith("{")))


async def drained(proxy):
    async with asyncio.timeout(60):
        while await proxy.entries(state="open"):  # noqa: ASYNC110
            await asyncio.sleep(0.1)


async def queued(proxy, brain):
    await brain.stop()
    with pytest.raises(WriteUnconfirmed, match="entry 1 is recorded but not confirmed") as raised:
        await proxy.write(**TICK, wait=0.5)
    return raised.value


async def test_a_write_gives_the_record_that_duckbrain_has(proxy, brain):
    record = await proxy.write(
        namespace="ünï code", key="/é", content="☃", domain="concept", attributes={"a": 1}
    )
    [kept] = brain.records("ünï code")
    assert (record.id, record.namespace, record.key) == (kept["id"], "ünï code", "/é")
    assert (kept["domain"], kept["embedding_text"], kept["attributes"]) == ("concept", "☃", {"a": 1})
    assert await proxy.entries() == [record.entry]


async def test_a_201_without_a_record_is_no_success(proxy, brain):
    brain.inject(Fault.false_201(), times=None)
    with pytest.raises(WriteUnconfirmed):
        await proxy.write(**TICK, wait=0.5)


async def test_a_write_repeated_after_an_outage_makes_one_record(proxy, brain):
    error = await queued(proxy, brain)
    assert (error.entry.is_open, error.entry.cause_code) == (True, "unreachable")
    assert pickle.loads(pickle.dumps(error)).entry == error.entry
    await brain.start()
    record = await proxy.write(**TICK)
    assert (record.entry.id, len(brain.records("h3"))) == (1, 1)


async def test_wait_outlasts_a_long_outage(proxy, brain, virtual_clock):
    await queued(proxy, brain)
    virtual_clock.leap(30)
    writing = asyncio.create_task(proxy.write(**TICK, wait=60))
    await asyncio.sleep(1)
    await brain.start()
    assert (await writing).id == brain.records("h3")[0]["id"]


async def test_a_cancelled_write_is_delivered(proxy, brain):
    held = brain.inject(Fault.hold())
    writing = asyncio.create_task(proxy.write(**TICK))
    await brain.until(lambda: brain.posts)
    writing.cancel()
    held.release()
    await drained(proxy)
    assert len(brain.records("h3")) == 1


async def test_a_call_that_is_cancelled_before_it_has_its_success_is_joined(brain, path, monkeypatch):
    has_left, leave = threading.Event(), Engine._leave
    monkeypatch.setattr(Engine, "_leave", lambda *some, **more: (leave(*some, **more), has_left.set()))

    async def program():
        async with open_proxy(upstream=brain.url, outbox=path) as proxy:
            writing = asyncio.create_task(proxy.write(**TICK))
            await asyncio.sleep(0)
            has_left.wait()
            writing.cancel()
            return [(await proxy.write(**TICK)).entry.id for _ in range(2)]

    assert await asyncio.to_thread(asyncio.run, program()) == [1, 2]


async def test_a_task_that_is_cancelled_as_its_loop_ends_can_still_write(brain, path):
    async def background(is_open):
        async with open_proxy(upstream=brain.url, outbox=path) as proxy:
            try:
                is_open.set()
                await asyncio.Future()
            finally:
                await proxy.status()
                await proxy.write(**TICK)

    async def program():
        task = asyncio.create_task(background(is_open := asyncio.Event()))
        await is_open.wait()
        return task

    assert (await asyncio.to_thread(asyncio.run, program())).cancelled()
    assert len(brain.records("h3")) == 1


async def test_writes_made_side_by_side_keep_their_order(proxy, brain):
    await asyncio.gather(*(proxy.write(**TICK | {"content": each}) for each in "abcde"))
    assert [each["embedding_text"] for each in brain.records("h3")] == list("abcde")


async def test_so_do_writes_to_a_misfiled_key(brain, path, ledger):
    default_config().parent.mkdir(parents=True)
    default_config().write_text(
        f'upstream = "{brain.url}"\n'
        f'[[project]]\nnamespace = "h3"\nevents = "{ledger}"\nkey_template = "/project/h3/tick/{{tick}}"'
    )
    ledger.write_text(ledger.read_text() * 500)
    texts = list(map(str, range(30)))
    async with open_proxy(outbox=path) as proxy:
        records = await asyncio.gather(*(proxy.write(**TICK | {"content": each}, wait=60) for each in texts))
    assert all(each.warning for each in records)
    assert [each["embedding_text"] for each in brain.records("h3")] == texts


async def test_conditions(proxy, brain):
    first = await proxy.write(**TICK, idempotency_key="one")
    assert (await proxy.write(**TICK, idempotency_key="one")).id == first.id
    for condition, status in (({"idempotency_key": "one"}, 422), ({"if_absent": True}, 412)):
        with pytest.raises(WriteRefused) as raised:
            await proxy.write(**TICK | {"content": "other"}, **condition)
        assert (raised.value.status, raised.value.entry.state) == (status, "rejected")
    assert len(brain.records("h3")) == 1


async def test_what_the_guard_refuses_is_named_and_kept(proxy, brain):
    bad = [{"key": "tick"}, {"content": None}, {"content": "\ud800"}, {"attributes": {"a": float("nan")}}]
    for number, change in enumerate(bad, start=1):
        with pytest.raises(WriteRefused, match=f"entry {number} is rejected: the proxy refused it"):
            await proxy.write(**TICK | change)
    with pytest.raises(WriteRefused, match="has not kept it") as raised:
        await proxy.write(**TICK | {"content": "x" * 2**21})
    assert (raised.value.status, raised.value.entry, brain.posts) == (413, None, [])


async def test_a_refused_write_is_retried_with_its_own_key_only(proxy, brain, path):
    brain.inject(Fault.reply(403, {"error": "not yet"}))
    async with open_proxy(outbox=path, api_key="sesame") as keyed:
        with pytest.raises(WriteRefused, match=r"entry 1 is rejected: .*not yet") as raised:
            await keyed.write(**TICK)
        assert raised.value.status == 403
        with pytest.raises(EntryUnchanged, match=r"entry 1 was not retried: .*give api_key"):
            await proxy.retry(entry_id=1)
        assert (await keyed.retry(entry_id=1)).is_open
        await drained(keyed)
    assert len(brain.records("h3")) == 1
    assert [dict(each.headers)["X-API-Key"] for each in brain.posts] == ["sesame"] * 2


async def test_discard(proxy, brain):
    await queued(proxy, brain)
    assert (await proxy.discard(entry_id=1, reason="a mistake")).state == "discarded"
    with pytest.raises(EntryUnchanged, match="entry 1 was not discarded: it is discarded") as raised:
        await proxy.discard(entry_id=1, reason="again")
    assert raised.value.entry.cause.startswith("a mistake")
    with pytest.raises(NoSuchEntry, match="has no entry 7") as missing:
        await proxy.retry(entry_id=7)
    assert missing.value.entry_id == 7


async def test_entries_are_filtered(proxy):
    for namespace, key in (("h3", "/a/1"), ("h3", "/b"), ("other", "/a/2"), ("h3", "/a/3")):
        await proxy.write(namespace=namespace, key=key, content="x")
    assert [each.id for each in await proxy.entries(namespace="h3", key_prefix="/a")] == [1, 4]
    assert [each.id for each in await proxy.entries(state="confirmed", limit=2)] == [3, 4]
    assert await proxy.entries(state=["open", "parked"]) == []


async def test_status_is_the_commands(proxy, brain, idle_rig, path, virtual_clock):
    assert (await proxy.status()).ok
    await queued(proxy, brain)
    virtual_clock.leap(100)
    status, printed = await proxy.status(), await command("status", "--outbox", path)
    assert (status.ok, status.running) == (False, idle_rig.proxy is not None)
    assert "entries_overdue" in [each.code for each in status.findings]
    assert status.report.keys() == printed.keys()
    assert (status.counts, status.running) == (printed["counts"], printed["running"])


async def test_check_is_the_commands(proxy, brain, path, ledger):
    await proxy.write(**TICK)
    check = await proxy.check(namespace="h3", events=ledger)
    assert (check.ok, check.verdict) == (False, "FAILED")
    assert check.report == await command(
        "check", "-n", "h3", "--events", ledger, "--api", brain.url, "--outbox", path
    )
    assert (await proxy.check(namespace="h3", events=ledger, ticks="1")).ok
    assert (await proxy.check(namespace="h3", events=ledger.with_name("none"))).verdict == "UNVERIFIED"
    await brain.stop()
    assert (await proxy.check(namespace="h3", events=ledger, ticks="1")).verdict == "UNVERIFIED"


def describe_project(ledger, upstream, action):
    default_config().parent.mkdir(parents=True)
    default_config().write_text(f"""
        upstream = "{upstream}"
        [[project]]
        namespace = "h3"
        events = "{ledger}"
        key_template = "/project/h3/tick/{{tick}}"
        api_key_file = "not for this program"
        wrong_key = "{action}"
    """)


@pytest.mark.parametrize("action", ["warn", "refuse", "allow"])
async def test_a_misfiled_narration_is_treated_as_the_project_says(brain, path, ledger, action):
    named = {"tick_number": 2, "event_type": "audit", "key": "/tick/2"}
    later = {"tick_number": 1, "event_type": "audit", "detail": "x" * 2**18}
    ledger.write_text(f"{ledger.read_text()}{json.dumps(named)}\n{json.dumps(later)}\n")
    describe_project(ledger, brain.url, action)
    advice = "this key does not count for tick 1; write it under /project/h3/tick/1"
    async with open_proxy(outbox=path, api_key="its own") as proxy:
        if action == "refuse":
            with pytest.raises(WriteRefused, match=advice) as raised:
                await proxy.write(**TICK)
            assert (raised.value.status, raised.value.entry.cause_code, brain.posts) == (400, "wrong_key", [])
        else:
            assert (await proxy.write(**TICK)).warning == (advice if action == "warn" else None)
        for change in ({"key": "/tick/2"}, {"key": "/project/h3/tick/3"}, {"namespace": "other"}):
            assert (await proxy.write(**TICK | change)).warning is None
        check = await proxy.check(namespace="h3", ticks="1-2")
        assert (check.verdict, check.reason[:5]) == ("FAILED", "1 gap")


async def test_delivery_goes_on_while_the_programs_loop_is_blocked(brain, path):
    loop = asyncio.get_running_loop()

    async def program():
        async with open_proxy(outbox=path, upstream=brain.url) as proxy:
            writing = asyncio.create_task(proxy.write(**TICK))
            await asyncio.sleep(0)
            asyncio.run_coroutine_threadsafe(brain.until(lambda: brain.posts), loop).result(45)
            return await writing

    assert (await asyncio.to_thread(asyncio.run, program())).id == brain.records("h3")[0]["id"]


async def test_a_bad_argument_is_named(path, brain):
    for arguments, said in (
        ({"upstream": "x"}, "upstream: "),
        ({"api_key": "a\nb"}, "api_key"),
    ):
        with pytest.raises(ValueError, match=said):
            async with open_proxy(outbox=path, **arguments):
                pass
    async with open_proxy(outbox=path, upstream=brain.url) as proxy:
        for call, said in (
            (proxy.write(**TICK | {"namespace": "a/b"}), "namespace: "),
            (proxy.write(**TICK | {"namespace": None}), "namespace must be a str"),
            (proxy.write(**TICK, wait=-1), "wait: "),
            (proxy.write(**TICK, wait=10**400), "wait: "),
            (proxy.write(**TICK, attributes=reduce(lambda inner, _: {"a": inner}, range(50_000))), "nested"),
            (proxy.write(**TICK, attributes=["ab"]), "attributes must be a Mapping"),
            (proxy.write(**TICK, if_absent=None), "if_absent must be a bool"),
            (proxy.retry(entry_id=1, force="no"), "force must be a bool"),
            (proxy.entries(state="lost"), "'lost'"),
            (proxy.entries(limit=0), "limit: "),
            (proxy.discard(entry_id=1, reason=" "), "say why"),
            (open_proxy(outbox=path, api_key=b"a key").__aenter__(), "api_key must be a str"),
            (proxy.retry(entry_id=2**70), "entry_id: "),
            (proxy.check(namespace="h3", events="e", key_template="/no-tick"), "key_template: "),
        ):
            with pytest.raises((ValueError, TypeError), match=said):
                await call
        assert await proxy.entries() == []


async def test_an_outbox_that_cannot_be_used(path, brain, tmp_path):
    async with open_proxy(outbox=path, upstream=brain.url) as closed:
        pass
    with pytest.raises(OutboxUnavailable, match="it is closed"):
        await closed.write(**TICK)
    for outbox, said in ((path, "belongs to"), (tmp_path, "not a file")):
        with pytest.raises(OutboxUnavailable, match=said):
            async with open_proxy(outbox=outbox, upstream=brain.url + "/other"):
                pass


async def test_the_next_open_delivers_what_was_left(path, brain):
    async with open_proxy(outbox=path, upstream=brain.url) as proxy:
        await queued(proxy, brain)
    await brain.start()
    async with open_proxy(outbox=path) as proxy:
        await drained(proxy)
    assert len(brain.records("h3")) == 1
