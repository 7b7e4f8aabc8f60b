"""One fault is one message, its end is true, and what `serve` mends unasked is told too."""

import asyncio

import pytest

from outbox.entry import State
from outbox.watched import Watched
from proxy.health.findings import ONLY_WARNINGS, Finding, FindingCode, Notify, arranged
from proxy.health.notify import ENDED, review
from proxy.recovery.settings import Checking
from proxy.recovery.survey import Scope
from tests.behaviour.engine.helpers import begin_outage
from tests.behaviour.health.helpers import findings, status, until_findings
from tests.behaviour.recovery.helpers import lose, write
from tests.behaviour.watch.conftest import h3
from tests.entries import add

__all__ = ["h3"]

DOWN = Finding("it is down", "why", "do", "upstream_down")
OVERDUE = Finding("entries wait", "why", "do", "entries_overdue", due_to=("upstream_down",))
UNCHECKED = Finding("it can't check", "why", "do", "cannot_check", due_to=("upstream_down",))
LOST = Finding("records are lost", "why", "do", "records_lost")


def messages(*steps):
    """Each step is a time and the findings then."""
    incidents = {}
    return [
        (now, each)
        for now, *found in steps
        for each in review(incidents, arranged(found), now=now, date=now, after=60, is_whole=True)
    ]


def events(*steps):
    return [f"{now} {each.event} {each.code}" for now, each in messages(*steps)]


def test_an_outage_ends_once_its_effects_have():
    outage = (0, DOWN, OVERDUE, UNCHECKED), (60, DOWN, OVERDUE, UNCHECKED)
    (_, problem), (at, resolved) = messages(*outage, (70, OVERDUE, UNCHECKED), (200, UNCHECKED), (300,))

    assert (problem.code, problem.effects) == ("upstream_down", ["entries wait", "it can't check"])
    assert (at, resolved.summary, resolved.advice) == (
        300,
        "DuckBrain answers again",
        "Nothing is left to do.",
    )


def test_an_effect_that_outlasts_its_cause_is_a_problem_of_its_own():
    steps = (0, DOWN, OVERDUE), (60, DOWN, OVERDUE), (70, OVERDUE), (670, OVERDUE), (730, OVERDUE)

    assert events(*steps)[1:] == ["670 resolved upstream_down", "730 problem entries_overdue"]
    assert messages(*steps)[1][1].advice.startswith("Other problems remain: entries_overdue.")


def test_no_end_is_told_while_a_check_is_blind():
    blind = [(now, UNCHECKED) for now in (70, 670, 730)]

    for cause in ((DOWN, UNCHECKED), (LOST,)):
        told = events((0, *cause), (60, *cause), *blind, (900,))
        assert [each for each in told if "resolved" in each and "cannot_check" not in each] == [
            f"900 resolved {cause[0].code}"
        ]


def test_a_problem_that_was_told_before_an_outage_neither_ends_with_it_nor_holds_up_its_end():
    steps = (0, UNCHECKED), (60, UNCHECKED), (70, UNCHECKED, DOWN), (130, UNCHECKED, DOWN), (140, UNCHECKED)

    assert events(*steps) == [
        "60 problem cannot_check",
        "130 problem upstream_down",
        "140 resolved upstream_down",
    ]


def test_a_watch_that_looks_again_and_is_unsure_does_not_hold_up_the_end():
    unsure = Finding("it is not sure", "why", "do", "watch_unsure", is_mild=True)
    blind = unsure._replace(due_to=("upstream_down",))

    assert events((0, DOWN, blind), (60, DOWN, blind), (70, blind), (80, unsure))[1:] == [
        "80 resolved upstream_down"
    ]


def test_a_warning_hides_no_problem():
    assert events(*((now, DOWN._replace(is_mild=True), OVERDUE) for now in (0, 60))) == [
        "60 problem entries_overdue"
    ]


def test_every_problem_has_words_for_its_end():
    assert ENDED.keys() == set(FindingCode) - ONLY_WARNINGS


async def test_an_outage_is_one_message_and_one_finding_with_its_effects(
    h3, brain, receiver, operator, virtual_clock
):
    await h3.start_with(watches=(h3.watch(),), notify=Notify((receiver.url,), after=0), deadline=0.05)
    await h3.rig.request("GET", "/_proxy/")  # the page shows names once it knows that DuckBrain has no keys
    await begin_outage(h3.rig, brain)
    await h3.rig.post()
    await h3.rounds()
    virtual_clock.leap(61)
    message = await receiver.told("problem upstream_down")
    cause, *effects = (await status(h3.rig))["findings"]
    printed = operator.run("status", exits=1).stdout

    assert {each["effect_of"] for each in effects} == {cause["id"]}
    assert [each[:15] for each in message["effects"][:2]] == ["1 entry is open", "the watch of h3"]
    assert (printed.count("NOT OK"), printed.count("Warning"), printed.count("  So:  ")) == (
        1,
        0,
        len(effects),
    )
    page = (await h3.rig.request("GET", "/_proxy/")).body.decode()
    assert (page.count('<div class="finding'), page.count(">So:<")) == (1, len(effects))

    await brain.start()
    await h3.rig.drained()
    await asyncio.sleep(3)
    assert receiver.events == ["problem upstream_down"]
    await h3.rounds()
    await receiver.told("resolved upstream_down")
    assert len(receiver.messages) == 2


async def test_the_project_with_the_most_gaps_comes_first(rig):
    projects = [Watched(name, 1, 1, backfill=False, overdue=gaps) for name, gaps in (("a", 1), ("b", 31))]
    await rig.outbox.write(lambda edits: list(map(edits.keep_watched, projects)))

    assert [each["id"] for each in (await status(rig))["problems"]] == ["gaps_overdue:b", "gaps_overdue:a"]


async def test_a_lost_record_comes_before_a_parked_entry(rig, brain):
    _, lost = await write(rig, "/kept", "/lost")
    lose(brain, lost)
    await rig.proxy.rounds.recover(Scope(), apply=False)
    await rig.outbox.write(lambda edits: add(edits, State.PARKED))

    assert [each["code"] for each in (await status(rig))["problems"]] == ["records_lost", "entries_parked"]


async def test_a_write_that_finds_its_namespace_unreadable_is_no_ok(idle_rig, brain, operator):
    rig = await idle_rig.start(checking=Checking(interval=0))
    await rig.post("/first")
    brain.tear("h3")
    posting = asyncio.create_task(rig.post())
    await rig.until(lambda entries: entries[-1].cause)
    assert operator.run("status", exits=1).stdout.startswith("NOT OK: namespace h3 is unreadable.")

    brain.mend("h3")
    assert ((await posting).status, await findings(rig)) == (201, [])


async def test_backfills_are_told_once_and_have_no_end(h3, receiver, virtual_clock):
    await h3.start_with(watches=(h3.watch(backfill=True),), notify=Notify((receiver.url,), after=5))
    h3.append(3, 4)
    await h3.rounds(2)
    message = await receiver.told("notice backfilled")
    await asyncio.sleep(1)
    await h3.start_with()
    await asyncio.sleep(6)
    assert "warning backfilled" in await findings(h3.rig)
    virtual_clock.leap(86400)
    await until_findings(h3.rig)
    await asyncio.sleep(3)

    assert message["summary"] == "2 narrations of h3 had to be backfilled in the last day"
    assert receiver.events == ["notice backfilled"]


@pytest.mark.parametrize("has_store", [False, True])
async def test_a_restore_is_told(idle_rig, brain, receiver, has_store):
    checking = Checking(restore=True, store=brain.root if has_store else None)
    rig = await idle_rig.start(checking=checking, notify=Notify((receiver.url,), after=5))
    lose(brain, *(await write(rig, "/kept", "/a", "/b"))[1:])
    await rig.proxy.rounds.round()

    message = await receiver.told("notice restored")
    assert message["summary"] == "2 records of h3 had to be restored in the last day"
    assert (len(brain.posts), receiver.events) == (3 if has_store else 5, ["notice restored"])
