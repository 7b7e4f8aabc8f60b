"""Seeded runs of the real outbox and engine on a virtual clock. A seed decides all of its run."""

import shlex
from collections import Counter
from contextlib import closing
from typing import NamedTuple

from structlog.testing import capture_logs

from outbox.entry import Move
from proxy.testing.world import GENERATIONS
from tests.proof.checker import Violation, check
from tests.proof.connections import MEMORY, folder_for_a_run
from tests.proof.copies import LIMITS
from tests.proof.disk import blank
from tests.proof.life import Loop
from tests.proof.weather import FAULTS
from tests.proof.world import World

_MEMORY = MEMORY


class Run(NamedTuple):
    seed: int
    violations: list[Violation]
    # What occurred, by heading and name.
    tally: Counter[tuple[str, str]]
    story: list[str]
    # The arguments of `replay.py` that give this run.
    arguments: list[str]

    def __str__(self):
        found = "".join(f"\n  {kind}: {detail}" for kind, detail in self.violations) or " no violation"
        replay = f"python -m tests.proof.replay {shlex.join(self.arguments)}"
        return f"seed {self.seed}:{found}\n  to replay it: {replay}"


def simulate(seed, *, basic=False, only=()):
    """The options are those of `Weather`."""

    async def run(folder):
        world = World(seed, folder, basic=basic, only=only)
        await world.run()
        return world

    try:
        with capture_logs() as log, closing(Loop()) as loop:
            world = loop.run_until_complete(run(folder_for_a_run(blank()[0])))
    except BaseException as error:
        error.add_note(f"in seed {seed}")
        raise
    verdict = check(world.history)
    defects = world.defects + [str(line) for line in log if line["event"] == "delivery.failed"]
    tally = world.history.tally(verdict)
    tally["runs", world.upstream.brain.generation] = 1
    tally.update({("faults", fault): count for fault, count in world.weather.struck.items()})
    violations = verdict.violations + [Violation("defect", each) for each in defects]
    arguments = [str(seed), *["--basic"] * basic, *(f"--only={fault}" for fault in sorted(only))]
    return Run(seed, violations, tally, world.story(), arguments)


def simulate_all(seeds, *, basic=False):
    """Gives a report of each run that failed, and the tally of all."""
    failures, tally = [], Counter()
    for run in (simulate(seed, basic=basic) for seed in seeds):
        failures += [str(run)] if run.violations else []
        tally.update(run.tally)
    return failures, tally


def never_occurred(tally):
    """A run proves nothing about what did not happen in it."""
    expected = {
        "runs": GENERATIONS,
        "faults": FAULTS,
        "moves": (*Move, "repeat", "requeue"),
        "copies": LIMITS,
    }
    return [name for heading, names in expected.items() for name in names if not tally[heading, name]]
