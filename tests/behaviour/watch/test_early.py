"""Which entries bring a census before the next round, and how few of those there are."""

import asyncio

import pytest

from outbox.entry import Move, State
from proxy.reconcile.watch import Watcher
from proxy.testing import Fault
from tests.behaviour.recovery.helpers import delete
from tests.entries import add, draft, make_move
from tests.watching import LONG, Watching

pytestmark = pytest.mark.usefixtures("virtual_clock")

# Longer than the wait for a first early census.
SOON = 4


@pytest.fixture
def early(monkeypatch):
    """The project of each early census."""
    taken, real = [], Watcher.round

    async def noted(watcher, *, is_early=False):
        taken.extend([watcher.watched.name] * is_early)
        return await real(watcher, is_early=is_early)

    monkeypatch.setattr(Watcher, "round", noted)
    return taken


async def running(h3):
    watchers = h3.rig.proxy.watchers
    watchers.start()
    while not all(each.watched.round_at for each in watchers.by_name.values()):  # noqa: ASYNC110
        await asyncio.sleep(0.1)
    return watchers.by_name["h3"]


async def doubled(h3):
    await h3.rig.post("/tick/1", "again")


async def deleted(h3):
    await delete(h3.rig, h3.brain.records("h3", "/tick/2")[0]["id"])


async def new_and_misfiled(h3):
    h3.append(3)
    await h3.rig.post("/project/h3/h3/tick/3")


async def new_and_doubled(h3):
    h3.append(3)
    for content in ("one", "two"):
        await h3.rig.post("/tick/3", content)


async def new_and_refused(h3):
    h3.append(3)
    await h3.rig.post("/tick/3", domain="unheard-of")


@pytest.mark.parametrize(
    ("happen", "statuses"),
    [
        (doubled, {"present": 1, "duplicated": 1}),
        (deleted, {"present": 1, "deleted": 1}),
        (new_and_misfiled, {"present": 2, "misfiled": 1}),
        (new_and_doubled, {"present": 2, "duplicated": 1}),
        (new_and_refused, {"present": 2, "missing": 1}),
    ],
)
async def test_what_the_tally_cannot_take_in_shows_within_seconds(h3, early, happen, statuses):
    watcher = await running(await h3.start(grace=LONG))
    await happen(h3)
    await asyncio.sleep(SOON)

    assert (dict(watcher.watched.statuses), early) == (statuses, ["h3"])


async def test_a_tick_whose_entry_is_discarded_is_no_longer_queued_and_is_not_backfilled_early(h3):
    h3.append(3, 4)
    await h3.start(backfill=True)
    entry = await h3.rig.outbox.write(lambda edits: add(edits, State.PARKED, "/tick/3", origin="record"))
    watcher = await running(h3)
    assert dict(watcher.watched.statuses) == {"present": 2, "queued": 1, "missing": 1}
    await h3.rig.outbox.write(lambda edits: make_move(edits, entry, Move.DISCARD))
    await asyncio.sleep(SOON)

    assert (dict(watcher.watched.statuses), h3.posted) == ({"present": 2, "missing": 2}, [])


async def test_ordinary_writes_cost_no_census(h3, early):
    h3.append(3)
    await running(await h3.start())
    h3.append(4)
    h3.append(5, detail={"key": "/project/h3/h3/tick/5"})
    for key in ("/tick/3", "/tick/4", "/tick/4/summary", "/project/h3/h3/tick/5", "/notes", "/notes"):
        assert (await h3.rig.post(key)).status == 201
    await asyncio.sleep(SOON)

    assert early == []


async def test_a_narration_that_a_running_census_has_counted_is_not_taken_for_a_second(h3, early):
    await running(await h3.start())
    h3.append(3)
    listing = h3.brain.inject(Fault.hold(), on=lambda seen: seen.path == "/api/memories")
    counting = asyncio.create_task(h3.rounds())
    await listing.reached.wait()
    await h3.rig.post("/tick/3")
    listing.release()
    await counting
    await asyncio.sleep(SOON)

    assert early == []


async def test_a_blind_early_census_is_followed_by_a_round_within_a_minute(h3):
    watcher = await running(await h3.start())
    away = h3.ledger.rename(h3.ledger.with_name("away"))
    await doubled(h3)
    await asyncio.sleep(SOON)
    assert "cannot read the ledger" in watcher.watched.no_verdict

    away.rename(h3.ledger)
    await asyncio.sleep(60)
    assert (watcher.watched.no_verdict, dict(watcher.watched.statuses)["duplicated"]) == (None, 1)


@pytest.mark.parametrize(("others", "taken"), [([], ["h3"] * 2), (["a", "b", "c", "d"], ["h3", "a", "b"])])
async def test_endless_news_brings_few_censuses_and_puts_off_no_round(h3, early, tmp_path, others, taken):
    fleet = [h3, *(Watching(h3.rig, h3.brain, tmp_path / name, name) for name in others)]
    for each in fleet[1:]:
        each.narrated(1)
    await h3.start_with(watches=tuple(each.watch(interval=30) for each in fleet))
    watcher = await running(h3)
    for _ in range(28):
        for each in h3.rig.proxy.watchers.by_name.values():
            each.note_finished(draft(state=State.CONFIRMED))
        await asyncio.sleep(1)
    assert early == taken

    h3.append(3)
    await asyncio.sleep(3)
    assert (watcher.watched.gaps, early) == (1, taken)
