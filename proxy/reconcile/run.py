"""Takes one project from its evidence to its verdict: census, plan and, if asked for, backfills."""

import asyncio
from collections import Counter
from collections.abc import Awaitable
from dataclasses import dataclass, field

from proxy.duckbrain.failures import NoVerdict, or_no_verdict
from proxy.engine.interface import UNSETTLED
from proxy.reconcile.backfill import TickGuard, Written, fill
from proxy.reconcile.census import GAPS, Census, KeysInDoubt, RunVerdict, TickStatus, take_census, verdict_on
from proxy.reconcile.evidence import Progress, TickEvidence
from proxy.reconcile.families import Coverage
from proxy.reconcile.plan import Left, Plan, make_plan, refusal
from proxy.reconcile.project import Filling, Project
from proxy.text import counted


@dataclass
class Run:
    """What was found and done for one project."""

    project: Project
    # None if there is no verdict. Not in the repr, which `asyncio.run` takes of its result.
    census: Census | None = field(default=None, repr=False)
    no_verdict: str | None = None
    plan: Plan = field(default_factory=Plan)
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
        amiss = census.having(*GAPS, TickStatus.QUEUED, TickStatus.DUPLICATED, TickStatus.STORE_ONLY)
        counts = Counter(tick.status for tick in amiss if tick.number not in filled)
        counts[TickStatus.PRESENT] = len(census.ticks) - counts.total()  # and all that are as good
        unconfirmed = f"{counted(len(self.failed), 'backfill')} not confirmed" if self.failed else None
        verdict, reason = verdict_on(counts, unconfirmed or census.blind_spot)
        has_gaps = verdict is RunVerdict.FAILED
        if doubled := next((each for each in self.written if each.is_doubled), None):
            rest = f", which stopped the run with {reason}" if has_gaps else ""
            return RunVerdict.FAILED, f"tick {doubled.tick} was narrated twice{rest}"
        if has_gaps and self.has_loss:
            return verdict, f"{reason}, and DuckBrain has lost records of this namespace"
        flawed = counts[TickStatus.DUPLICATED] + counts[TickStatus.STORE_ONLY]
        if strict and flawed and not has_gaps:
            return RunVerdict.FAILED, f"{counted(flawed, 'tick')} duplicated or only in the store (--strict)"
        return verdict, reason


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
