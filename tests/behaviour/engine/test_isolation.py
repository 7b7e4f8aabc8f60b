"""One caller's, namespace's or clock's trouble stays its own."""

import asyncio
import time

import pytest

from outbox.entry import Code, State
from outbox.queries import Queries
from outbox.retention import Bounds
from proxy.engine import actions, sweeper
from proxy.testing import Fault, Grant
from tests.behaviour.engine.helpers import (
    KEY_ONE,
    KEY_TWO,
    abandon,
    abandon_in_outage,
    begin_outage,
    both,
    contents,
    held_for,
    in_state,
    november,
    plant,
)
from tests.behaviour.mcp.calls import failed, remember, send, sends, stored


@pytest.mark.parametrize("hanging", [["stuck"], ["stuck", "too", "third"]])
async def test_posts_that_hang_in_some_namespaces_hold_up_no_other(rig, brain, hanging):
    held = brain.inject(
        Fault.hold(), on=lambda seen: seen.is_post and seen.query["namespace"] != "h3", times=None
    )
    stuck = [asyncio.create_task(rig.post(f"/{n}", namespace=each)) for each in hanging for n in range(40)]
    await rig.until(lambda entries: len(entries) == len(stuck))

    answers = await asyncio.gather(*(rig.post(f"/{number}") for number in range(10)))

    assert {answer.status for answer in answers} == {201}
    held.release()
    await asyncio.gather(*stuck)


@november
@pytest.mark.parametrize("grant", [Grant(namespaces=["other"]), Grant(role="analyst"), Grant(write=False)])
async def test_an_mcp_credential_that_is_refused_is_not_resent_and_frees_its_key(rig, brain, grant):
    brain.api_keys = {"key-one": grant, "key-two": Grant()}

    failed(await send(rig, remember(), headers=KEY_ONE))
    stored(await send(rig, remember(), headers=KEY_TWO))

    entry = await rig.entry()
    assert (entry.state, entry.cause_code, len(sends(brain))) == ("rejected", Code.CREDENTIAL_REFUSED, 2)


async def test_retries_take_no_more_room_and_lose_no_credit(idle_rig, brain):
    rig = await idle_rig.start(deadline=0.01, bounds=Bounds(max_size=200_000))
    await begin_outage(rig, brain)

    async def room_after(retries):
        for _ in range(retries):
            await rig.post()
        await rig.outbox.check_writable()
        return await rig.outbox.read(Queries.bytes_in_use)

    assert await room_after(20) == await room_after(150)
    credits = await rig.outbox.read(lambda queries: queries._rows("SELECT times FROM credits"))
    assert credits == [(170,)]


@both
@pytest.mark.parametrize("is_first_write", [False, True])
async def test_a_clock_that_jumps_between_a_send_and_its_look_makes_no_copy(rig, brain, is_first_write):
    if not is_first_write:
        await rig.post("/other")
    brain.inject(Fault.lost_reply())
    brain.inject(Fault.reply(500), on="read")
    await abandon(rig)
    await held_for(rig, "answered a read", 2 - is_first_write)
    brain.clock_skew = 3600
    await rig.start()

    await rig.drained()

    assert contents(brain, "/tick/1") == ["a narration"]


async def test_an_old_date_does_not_let_an_entry_adopt_what_was_written_since(rig, brain, virtual_clock):
    await rig.post("/other")
    for content in "AB":
        virtual_clock.leap(30)
        brain.seed("h3", "/status", content)
    brain.inject(Fault.reset())

    await rig.post("/status", "A")

    assert contents(brain, "/status") == list("ABA")


async def test_a_repeat_adds_no_copy_if_its_value_has_been_written_again_since(rig, brain):
    await abandon_in_outage(rig, brain, "/status", "A")
    await rig.post("/status", "B")
    again = await rig.post("/status", "A", headers=KEY_TWO)

    assert ((await rig.post("/status", "A")).json["id"], contents(brain)) == (again.json["id"], list("ABA"))


async def test_changes_made_in_the_process_are_acted_on_without_a_sweep(idle_rig, brain, monkeypatch):
    monkeypatch.setattr(sweeper, "_POLL", 3600)
    rig = await idle_rig.start(max_attempts=1)
    brain.inject(Fault.false_201())
    await rig.post()
    await rig.outbox.write(lambda edits: edits.set_paused(True))
    await rig.outbox.write(
        lambda edits: actions.retry_entry(edits, edits.entry(1), actions.Retry(), at=time.time())
    )
    await plant(rig.outbox, "/planted")
    await held_for(rig, "paused", 2)

    await rig.outbox.write(lambda edits: actions.note_paused(edits, False))

    await in_state(rig, State.CONFIRMED, 2)
    assert len(brain.records("h3")) == 2


async def test_a_new_write_is_sent_at_once_though_the_sweeper_comes_upon_it_first(rig, brain):
    dispatcher, admit = rig.proxy.engine.leader.workers, rig.outbox.write

    def write_while_sweeping(change, **options):
        dispatcher.enqueue(1, ("h3", b""))
        return admit(change, **options)

    rig.outbox.write = write_while_sweeping

    assert ((await rig.post()).status, await rig.actions()) == (201, ["record", "send", "accept", "confirm"])
