import asyncio

import aiohttp
import pytest

from proxy.testing import Fault
from tests.contract.client import memory


@pytest.mark.parametrize(("fault", "stored"), [(Fault.lost_reply, 1), (Fault.reset, 0)])
async def test_a_reset_comes_after_or_before_the_write(serve, fault, stored):
    brain, client = await serve()
    injected = brain.inject(fault())

    with pytest.raises(aiohttp.ClientConnectionError):
        await client.post(memory())

    assert len(brain.records("demo")) == stored
    assert injected.reached.is_set()
    assert [seen.status for seen in brain.posts] == [None]


async def test_a_false_201_names_an_id_that_was_never_stored(serve):
    brain, client = await serve()
    kept = await client.write()
    brain.inject(Fault.false_201())

    assert (await client.by_id(await client.write())).status == 404
    assert [record["id"] for record in brain.records("demo")] == [kept]


@pytest.mark.parametrize("store", [False, True])
async def test_a_canned_reply_stores_only_if_told_to(serve, store):
    brain, client = await serve()
    brain.inject(
        Fault.reply(503, json={"code": "SERIALIZER_FENCED"}, headers={"Retry-After": "1"}, store=store)
    )
    reply = await client.post(memory())

    assert (reply.outcome, reply.headers["Retry-After"]) == ((503, "SERIALIZER_FENCED"), "1")
    assert len(brain.records("demo")) == store


async def test_a_canned_reply_need_not_be_json(serve):
    brain, client = await serve()
    brain.inject(Fault.reply(502, body="<h1>Bad Gateway</h1>"), on="read")

    assert (await client.listing()).body == b"<h1>Bad Gateway</h1>"


@pytest.mark.parametrize("store_first", [False, True])
async def test_a_held_request_is_answered_on_release(serve, store_first):
    brain, client = await serve()
    hold = brain.inject(Fault.hold(store_first=store_first))
    write = asyncio.create_task(client.write())
    await hold.reached.wait()
    assert (len(brain.records("demo")), brain.posts[0].status) == (store_first, None)

    hold.release()

    assert [await write] == [record["id"] for record in brain.records("demo")]


async def test_a_held_request_lands_after_its_connection_has_gone(serve):
    brain, client = await serve()
    hold = brain.inject(Fault.hold())
    write = asyncio.create_task(client.write())
    await hold.reached.wait()
    await brain.stop()
    with pytest.raises(aiohttp.ClientConnectionError):
        await write

    hold.release()

    assert len(brain.records("demo")) == 1


async def test_a_released_hold_holds_nothing_more(serve):
    brain, client = await serve()
    brain.inject(Fault.hold(), times=None).release()

    assert (await client.post(memory())).status == 201


async def test_a_late_landing_comes_after_later_writes_and_wakes_a_waiter(serve):
    brain, client = await serve()
    late = brain.inject(Fault.late_landing())
    landed = asyncio.create_task(brain.until(lambda: len(brain.records("demo")) == 2))
    with pytest.raises(aiohttp.ClientConnectionError):
        await client.write(content="first")
    await client.write(content="second")

    late.release()
    await landed

    assert [record["embedding_text"] for record in brain.records("demo")] == ["second", "first"]


async def test_ignored_filters_answer_with_other_records(serve):
    brain, client = await serve()
    asked, other = await client.write("/asked"), await client.write("/other")
    brain.inject(Fault.ignore_filters(), on="read", times=None)

    assert (await client.by_id(asked)).json["id"] == other
    assert await client.ids(prefix="/absent") == {asked, other}


async def test_faults_strike_in_the_order_armed_and_as_often_as_asked(serve):
    brain, client = await serve()
    brain.inject(Fault.reply(500), times=2)
    brain.inject(Fault.reply(503))

    assert [(await client.post(memory())).status for _ in range(4)] == [500, 500, 503, 201]


async def test_a_fault_without_a_count_lasts_until_cleared(serve):
    brain, client = await serve()
    brain.inject(Fault.reply(502), on="any", times=None)
    assert [(await client.send("GET", "/health")).status for _ in range(3)] == [502] * 3

    brain.clear_faults()

    assert (await client.send("GET", "/health")).status == 200


@pytest.mark.parametrize(
    ("on", "struck"),
    [
        ("post", [True, False, False, False]),
        ("read", [False, True, True, False]),
        (lambda seen: seen.query.get("limit") == "1", [False, True, False, False]),
    ],
)
async def test_a_fault_strikes_only_its_target(serve, on, struck):
    brain, client = await serve()
    brain.inject(Fault.reply(418), on=on, times=None)

    await client.call("POST", "/API/Memories/", memory())
    await client.listing(limit=1)
    await client.keys()
    await client.send("GET", "/health")

    assert [seen.status == 418 for seen in brain.requests] == struck
