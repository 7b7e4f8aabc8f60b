"""Seeded runs of the real recovery beside the real delivery. A seed decides all of its run."""

from collections import Counter
from contextlib import closing
from pathlib import Path
from tempfile import TemporaryDirectory

from structlog.testing import capture_logs

from proxy.testing.world import GENERATIONS
from tests.proof.life import Loop
from tests.proof.recovery.truth import Violation
from tests.proof.recovery.world import FAULTS, World
from tests.proof.simulation import _MEMORY, Run

# A thread's task hands these to the task that awaits it.
_HANDED_ON = ("a task raised StoreError(", "a task raised _Cancelled(")
_EVENTS = ("put back", "deletions put back", "written again", "VERIFIED", "status during a loss")


def simulate(seed, *, only=()):
    """With `only`, the run has just those of `FAULTS`."""

    async def run(folder):
        world = World(seed, folder, only=only)
        await world.run()
        return world

    try:
        with TemporaryDirectory(dir=_MEMORY) as folder, capture_logs() as log, closing(Loop()) as loop:
            world = loop.run_until_complete(run(Path(folder)))
    except BaseException as error:
        error.add_note(f"in recovery seed {seed}")
        raise
    defects = [each for each in world.defects if not each.startswith(_HANDED_ON)]
    defects += [str(line) for line in log if line["event"] in ("delivery.failed", "verify.failed")]
    truth, tally = world.truth, Counter({("runs", world.upstream.brain.generation): 1})
    for heading, counts in (
        ("faults", world.weather.struck),
        ("events", truth.events),
        ("excuses", truth.excused),
    ):
        tally.update({(heading, name): count for name, count in counts.items() if count})
    violations = truth.violations + [Violation("defect", each) for each in defects]
    arguments = [str(seed), "--recovery", *(f"--only={fault}" for fault in sorted(only))]
    return Run(seed, violations, tally, [each.replace(folder, "") for each in world.story()], arguments)


def simulate_all(seeds):
    """Gives a report of each run that failed, and the tally of all."""
    failures, tally = [], Counter()
    for run in map(simulate, seeds):
        failures += [str(run)] if run.violations else []
        tally.update(run.tally)
    return failures, tally


def never_occurred(tally):
    expected = {"runs": GENERATIONS, "faults": FAULTS, "events": _EVENTS}
    return [name for heading, names in expected.items() for name in names if not tally[heading, name]]
