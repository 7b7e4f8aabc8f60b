"""Takes one project from its evidence to its verdict: census, plan and, if asked for, backfills.

What always holds: the verdict is VERIFIED only if every tick could be judged, and none is a gap or still
waits in the outbox. When we could not look, it is UNVERIFIED.
"""

import asyncio
from collections.abc import Awaitable
from dataclasses import dataclass, field
from enum import StrEnum

from proxy.duckbrain.failures import NoVerdict, or_no_verdict
from proxy.engine.interface import UNSETTLED
from proxy.reconcile.backfill import TickGuard, Written, fill
from proxy.reconcile.census import GAPS, Census, KeysInDoubt, TickStatus, take_census
from proxy.reconcile.evidence import Progress, TickEvidence
from proxy.reconcile.families import Coverage
from proxy.reconcile.plan import Left, Plan, make_plan, refusal
from proxy.reconcile.project import Filling, Project
from proxy.text import counted


class RunVerdict(StrEnum):
    """From best to worst."""

    VERIFIED = "VERIFIED"
    UNVERIFIED = "UNVERIFIED"
    FAILED = "FAILED"


def gaps_in(gaps: int, ticks: int) -> str:
    return f"{counted(gaps, 'gap')} in {counted(ticks, 'tick')}"


@dataclass
class Run:
    """What was found and done for one project."""

    project: Project
    # None if there is no verdict. Not in the repr, which `asyncio.run` takes of its result.
    census: Census | None = field(default=None, repr=False)
    no_verdict: str | None = None
    plan: Plan = field(default_factory=lambda: Plan([], {}))
    # Why the plan was not carried out, though that was asked for.
    refused: str | None = None
    written: list[Written] = field(default_factory=list)
    # What was learnt of the keys, if they are why there is no verdict, and the flags that would count them.
    families: list[Coverage] = field(default_factory=list)
    advice: tuple[str, ...] = ()
    # Whether the namespace has lost records, which `recover` must bring back before any backfill.
    has_loss: bool = False

    @property
    def failed(self) -> list[Written]:
        return [each for each in self.written if each.error]

    def verdict(self, *, strict: bool = False) -> tuple[RunVerdict, str]:
        """How things stand after any writes, and why."""
        census = self.census
        if census is None:
            return RunVerdict.UNVERIFIED, self.no_verdict or ""
        filled = {each.tick for each in self.written if each.memory_id or not each.error}

        def left(*statuses: TickStatus) -> int:
            return sum(tick.number not in filled for tick in census.having(*statuses))

        gaps = left(*GAPS)
        if doubled := next((each for each in self.written if each.is_doubled), None):
            rest = f", which stopped the run with {gaps_in(gaps, len(census.ticks))}" if gaps else ""
            return RunVerdict.FAILED, f"tick {doubled.tick} was narrated twice{rest}"
        if gaps:
            loss = ", and DuckBrain has lost records of this namespace" if self.has_loss else ""
            return RunVerdict.FAILED, gaps_in(gaps, len(census.ticks)) + loss
        if strict and (flawed := left(TickStatus.DUPLICATED, TickStatus.STORE_ONLY)):
            return RunVerdict.FAILED, f"{counted(flawed, 'tick')} duplicated or only in the store (--strict)"
        if queued := left(TickStatus.QUEUED):
            return RunVerdict.UNVERIFIED, f"{counted(queued, 'tick')} still in the outbox"
        if self.failed:
            return RunVerdict.UNVERIFIED, f"{counted(len(self.failed), 'backfill')} not confirmed"
        if unseen := blind_spot(census):
            return RunVerdict.UNVERIFIED, unseen
        return RunVerdict.VERIFIED, f"no gap in {counted(len(census.ticks), 'tick')}"


def blind_spot(census: Census) -> str | None:
    """Why the ledger may have ticks that the census could not judge."""
    ledger = census.evidence.ledger
    if ledger.unreadable:
        return f"{counted(len(ledger.unreadable), 'ledger line')} could not be read, and may hide a tick"
    if ledger.later_runs and not (ledger.run_ids or census.project.ticks):
        runs = counted(len({row.run_id for row in ledger.later_runs}), "later run")
        reason = f"the numbers stop at tick {ledger.last_number}, which leaves {runs} not judged"
        return f"{reason}; to judge them by their run ids, give a --key-template with {{run}}"
    if not any(ledger.ticks.values()):
        return "no row of the ledger is an event of the task board, so no tick could be checked"
    return None


async def reconcile(
    project: Project,
    evidence: Awaitable[TickEvidence],
    filling: Filling,
    guard: TickGuard | None,
    progress: Progress,
) -> Run:
    """A dry run, unless it is given a `guard` to write through."""
    try:
        census = take_census(project, await evidence)
        plan = make_plan(census, filling)
        has_loss = await _shows_loss(census, plan)
    except KeysInDoubt as error:
        return Run(project, no_verdict=str(error), families=error.families, advice=error.doubt.flags)
    except NoVerdict as error:
        return Run(project, no_verdict=str(error))
    run = Run(project, census, plan=plan, has_loss=has_loss)
    if guard and plan.backfills and not has_loss:
        run.refused = refusal(census, plan, filling)
        run.has_loss = not (run.refused or await guard.is_whole(census.evidence.began))
    if run.has_loss and plan.backfills:
        held_back = dict.fromkeys((each.tick for each in plan.backfills), Left.LOST)
        run.plan = plan._replace(backfills=[], left={**plan.left, **held_back})
        run.refused = UNSETTLED if guard else None
    if guard and not run.refused:
        run.written = await fill(census, run.plan, guard, force=filling.force, progress=progress)
        # A running proxy checks for itself, and may find a loss that nobody knew of.
        run.has_loss |= any(each.stop == UNSETTLED for each in run.written)
    return run


async def _shows_loss(census: Census, plan: Plan) -> bool:
    """Raises `NoVerdict`. A loss matters only where there is something to fill."""
    gaps = census.having(*GAPS)
    if not (gaps or plan.backfills):
        return False
    keys = (key for tick in gaps for key in census.keys_of(tick.number))
    with or_no_verdict():
        return await asyncio.to_thread(census.evidence.shows_loss, census.project.namespace, keys)
