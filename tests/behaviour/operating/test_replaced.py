"""A parked write whose key has been written again since."""

import re
import shlex

from outbox.entry import State
from outbox.rows import Filter
from proxy.engine import actions
from proxy.engine.actions import NEEDS_FORCE
from tests.entries import add


async def park_and_replace(rig):
    await rig.outbox.write(lambda edits: [add(edits, State.PARKED, key) for key in ("/tick/1", "/tick/2")])
    await rig.post("/tick/1", "the later value")


async def test_the_advice_says_so_and_its_first_command_works(rig, operator):
    await park_and_replace(rig)
    findings = {each["id"]: each for each in operator.json("status", exits=1)["problems"]}
    finding = findings.pop("entries_parked:overtaken")
    command = shlex.split(re.findall("`(.*?)`", finding["advice"])[0])

    assert list(findings) == ["entries_parked:other"]
    assert finding["cause"].endswith("a later write to its key has replaced it")
    operator.run(*command[1 : command.index("--outbox")])
    assert operator.states() == ["discarded", "parked", "confirmed"]


async def test_a_preview_gives_what_the_action_would_and_changes_nothing(rig):
    await park_and_replace(rig)
    before = await rig.entries()
    with actions.editing(rig.outbox.path) as database:
        done = actions.preview(database, actions.retry(database), wanted=Filter())

    assert ([each.id for each in done.changed], done.left) == ([2], [(1, NEEDS_FORCE)])
    assert (await rig.entries(), await rig.actions(2)) == (before, ["record", "park"])
