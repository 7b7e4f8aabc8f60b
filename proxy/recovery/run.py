"""Recovery from end to end. The commands, the checks in `serve` and the console all call `Recovery.run`.

1. `check.py` checks every namespace. Only all of them together show whether the store as a whole was
   emptied or rolled back, so none is restored before the last is checked.
2. `repair.py` repairs a namespace's damaged files, if DuckBrain is stopped.
3. `plan.py` decides what to do about each verdict.
4. `restore.py` carries that out, and a new check says whether it has worked.

Each step can be repeated, so a crash or a second run at any point leaves the same result.
"""

import asyncio
import time
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from outbox.edits import Edits
from outbox.queries import Queries
from outbox.records import GONE, WHOLE, WHOLE_LOSS, StoreLoss
from outbox.retention import remembered
from proxy.duckbrain import files
from proxy.duckbrain.address import REMEMBERED
from proxy.duckbrain.failures import NoVerdict, or_no_verdict
from proxy.duckbrain.files import StoreError
from proxy.recovery import judge, registration, restore
from proxy.recovery.check import Checker
from proxy.recovery.judge import Fate
from proxy.recovery.plan import oldest_first, plan
from proxy.recovery.registration import REGISTRATION
from proxy.recovery.repair import Repairer, prune_kept
from proxy.recovery.restore import Rewriter
from proxy.recovery.survey import Loss, Remedy, Scope, Survey
from proxy.text import timestamp


# `asyncio.run` takes the repr of its result, which would spell out every record.
@dataclass(repr=False)
class RecoveryResult:
    surveys: list[Survey]
    # What has happened to the store as a whole, if the missing records show that.
    whole_loss: str | None = None

    @property
    def counts(self) -> Counter[Fate]:
        return sum((each.counts for each in self.surveys), Counter[Fate]())


@dataclass
class Recovery:
    checker: Checker
    # Takes a namespace.
    rewriter_of: Callable[[str], Rewriter]
    # Without one, damaged files are neither looked for nor repaired.
    repairer: Repairer | None = None

    async def namespaces(self, *, others_too: bool = True) -> list[str]:
        """Those that the outbox knows, and the others that are in the store or that DuckBrain names."""
        names = await self.checker.outbox.read(_known_namespaces)
        if others_too:
            names.update(await self._in_duckbrain())
        return sorted(names)

    async def _in_duckbrain(self, *, asks: bool = True) -> Sequence[str]:
        stores = await self.checker.stores(asks=asks)
        try:
            root = await stores.first(self.checker.access_to("").store)
        except StoreError:  # each namespace's check says so
            return ()
        if root:
            return await asyncio.to_thread(files.namespaces_in, root)
        registered = await stores.registered()
        return [each for each in registered.listed if files.is_namespace(each)] if registered else ()

    async def run(self, scope: Scope, *, apply: bool, namespaces: Sequence[str] = ()) -> RecoveryResult:
        """Raises `OutboxError`. `namespaces` narrows the run without being the operator's word on them."""
        names = namespaces or scope.namespaces or await self.namespaces()
        scope = scope._replace(is_trial=not apply and bool(scope.named or scope.force))
        surveys = [await self._check(name, scope) for name in names]
        just_served = [each.namespace for each in surveys if each.records]
        result = RecoveryResult([], await self.name_loss(surveys, just_served))
        while surveys:
            survey = surveys.pop(0)  # so that its memory is free once a later check has replaced it
            if self.repairer:
                survey.repairs = await self.repairer.run(
                    survey.namespace, survey.folder, has_columns=survey.has_columns, apply=apply
                )
            if survey.repairs.kept_in:
                survey = await self._check_again(survey, scope)
            await self._plan(survey, scope)
            result.surveys.append(await self._apply(survey, scope) if apply else survey)
        if scope.copy:
            await self.checker.outbox.read(partial(_count_evicted, result.surveys))
            await self.copy_namespaces()
        if apply and self.repairer:
            await self.prune_repairs()
        return result

    async def copy_namespaces(self) -> None:
        """Which are empty, and which registered. After the checks, which tell a loss from a removal."""
        outbox = self.checker.outbox

        def ask(queries: Queries) -> tuple[str | None, str | None, dict[str, str | None], set[str]]:
            records, setting = queries.records, queries.setting
            standing = filter(records.newest, records.namespaces())
            losses = {each: queries.checks.of(each).loss for each in standing}
            return setting(REMEMBERED), setting(REGISTRATION), losses, records.empty_namespaces()

        root, kept, losses, were_empty = await outbox.read(ask)
        if not root:
            return
        in_store = await asyncio.to_thread(files.namespaces_in, Path(root))
        is_store_lost = not in_store or any(each in WHOLE for each in losses.values())
        empty = {*in_store, *(were_empty if is_store_lost else ())} - losses.keys()
        copy = await asyncio.to_thread(registration.copy_of, Path(root), kept, losses | dict.fromkeys(empty))
        if copy and copy != kept:
            await outbox.write(partial(Edits.keep_setting, name=REGISTRATION, value=copy))
        if empty != were_empty:
            await outbox.write(lambda edits: edits.records.keep_empty_namespaces(empty))

    async def prune_repairs(self) -> None:
        """While a namespace lacks anything, the files from before its repair may yet be of use."""

        def ask(queries: Queries) -> tuple[float, set[str]]:
            checks = (each for each in queries.checks.noteworthy() if each.code or each.uncopied_lost)
            needed = {each.namespace for each in checks} | {name for name, *_ in queries.records.losses()}
            return queries.clock().earliest(remembered(queries).history, time.time()), needed

        before, needed = await self.checker.outbox.read(ask)
        await asyncio.to_thread(prune_kept, self.checker.outbox.path, before=before, but=needed)

    async def _check(self, namespace: str, scope: Scope) -> Survey:
        survey = await self.checker.check(namespace, scope)
        if scope.is_trial:  # it stores nothing, so a plain check has to make its losses known
            plain = scope._replace(named=frozenset(), force=False, is_trial=False)
            survey.unverified = (await self.checker.check(namespace, plain)).unverified or survey.unverified
        return survey

    async def _check_again(self, earlier: Survey, scope: Scope, restored: Collection[int] = ()) -> Survey:
        earlier.losses.clear()
        survey = await self.checker.check(earlier.namespace, scope, restored=restored)
        survey.repairs, survey.copied = earlier.repairs, survey.copied + earlier.copied
        survey.registrations = earlier.registrations
        return survey

    async def name_loss(self, surveys: Sequence[Survey], just_served: Sequence[str] = ()) -> str | None:
        """Notes whether what is missing is a loss of the whole store, and gives that in words."""
        outbox = self.checker.outbox
        if not await outbox.read(lambda queries: queries.records.losses()):
            return None
        in_store = await self._in_duckbrain(asks=False)
        return await outbox.write(partial(_name_loss, surveys, in_store, just_served))

    async def _plan(self, survey: Survey, scope: Scope) -> None:
        check = await self.checker.outbox.read(lambda queries: queries.checks.of(survey.namespace))
        folder = survey.folder if survey.losses else None
        is_writable = folder is not None and await asyncio.to_thread(restore.is_writable, folder)
        survey.losses = plan(survey, scope, is_gone=check.loss in GONE, is_writable=is_writable)

    async def _apply(self, survey: Survey, scope: Scope) -> Survey:
        if due := oldest_first(survey.losses, Remedy.RESTORE):
            survey = await self._put_back(survey, scope, due)
        if due := oldest_first(survey.losses, Remedy.REWRITE):
            done = await self.rewriter_of(survey.namespace).rewrite(due, self.checker.progress)
            survey.losses = [each for each in survey.losses if each.remedy is not Remedy.REWRITE] + done
            survey.records += sum(each.fate is Fate.RESTORED for each in done)
        return survey

    async def _put_back(self, planned: Survey, scope: Scope, due: list[Loss]) -> Survey:
        checker = self.checker
        try:
            with or_no_verdict():
                if parked := [each.record for each in due if each.record.id in planned.not_rewritten]:
                    await checker.outbox.write(partial(restore.discard_rewrites, parked))
                work = partial(restore.put_back, checker.outbox.path, planned, due, checker.progress)
                withheld = await checker.pace.run(work)
        except NoVerdict as error:
            withheld = {each.record.memory_id: str(error) for each in due}
        restored = {each.record.id for each in due if each.fate is not Fate.DELETED}
        due.clear()  # it may hold every record of the namespace, and so may the next check
        survey = await self._check_again(planned, scope, restored)
        await self._plan(survey, scope)
        survey.losses = [
            _after_restore(each, withheld) if each.record.id in restored else each for each in survey.losses
        ]
        back = [each for each in survey.back if each.id in restored]
        survey.losses += (Loss(each, judge.PUT_BACK, None, each.memory_id) for each in back)
        survey.sound[Fate.IN_STORE if survey.unverified else Fate.SERVED] -= len(back)
        return survey


def _after_restore(loss: Loss, withheld: dict[str, str]) -> Loss:
    """For a record that was to go into the store, and that the next check has not found served."""
    if loss.fate is Fate.DELETED:
        return loss._replace(reason=judge.DELETED_AGAIN)
    if loss.fate in judge.AMISS and loss.remedy is not Remedy.REWRITE:
        why = withheld.get(loss.record.memory_id, "it was put into the store, to no effect")
        return loss._replace(remedy=None, obstacle=f"not restored: {why}")
    return loss


def _count_evicted(surveys: list[Survey], queries: Queries) -> None:
    """The copy of one namespace may have pushed another's out of the outbox."""
    uncovered = {each.namespace: each.uncovered or 0 for each in queries.checks.all()}
    for survey in surveys:
        if survey.namespace in uncovered and not survey.unverified:
            survey.uncovered = min(max(survey.uncovered, uncovered[survey.namespace]), survey.records)


def _known_namespaces(queries: Queries) -> set[str]:
    checks = queries.checks.noteworthy()
    uncopied = (each.namespace for each in checks if each.uncovered or each.uncopied_lost)
    return {*queries.records.namespaces(), *uncopied}


def _name_loss(
    surveys: Sequence[Survey], in_store: Sequence[str], just_served: Sequence[str], edits: Edits
) -> str | None:
    """A whole loss has missing namespaces restored unasked, so only what a check has seen speaks for one."""
    records, checks = edits.records, edits.checks
    missing = [each for each in records.losses() if checks.of(each[0]).loss != StoreLoss.ALONE]
    if not any(records.having("lost", name, 1) for name, *_ in missing):
        return None
    names, counts, firsts, lasts = zip(*missing, strict=True)
    hit = [checks.of(name) for name in names]
    # Once a restore has begun, what is left no longer shows what happened.
    if all(each.loss in WHOLE for each in hit):
        return str(edits.setting(WHOLE_LOSS))

    first, last = min(firsts), max(lasts)
    has_others = bool(set(in_store).difference(records.namespaces())) or any(
        each.uncovered for each in checks.all() if each.namespace not in names
    )
    has_sound = partial(records.has_sound, but=[row for each in surveys for row in each.unjudged])
    # A namespace that is still there has survived, even if all its records were deleted.
    may_stand = set(records.namespaces()) - {*names, *(each.namespace for each in surveys if not each.exists)}
    if not (has_others or may_stand or has_sound(outside=names) or any(each.records for each in hit)):
        kind, words = StoreLoss.EMPTIED, "is empty"
    elif sum(counts) == 1 or has_sound(first, last) or all(each.loss == StoreLoss.GONE for each in hit):
        # Only a part is missing. Once all the rest is seen to stand, no later loss explains what is gone.
        gone = {each.namespace for each in checks.noteworthy() if each.loss in GONE}
        rest = {name for name in records.namespaces() if name not in gone and records.newest(name)}
        for name in gone if rest and rest <= {*in_store, *just_served} else ():
            checks.update(name, loss=StoreLoss.ALONE)
        return None
    elif has_others or has_sound(until=first):
        times = f"from {timestamp(first)} to {timestamp(last)}"
        kind, words = StoreLoss.ROLLED_BACK, f"looks rolled back: it lacks every record {times}"
    else:
        kind, words = StoreLoss.EMPTIED, f"looks emptied: it lacks every record up to {timestamp(last)}"
    for name in names:
        checks.update(name, loss=kind)
    edits.keep_setting(WHOLE_LOSS, whole_loss := f"DuckBrain's store {words}")
    return whole_loss
