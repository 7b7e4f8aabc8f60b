"""Recovery from end to end: check each namespace, plan, and carry the plan out.

The commands, the checks in `serve` and the console all come here. Every namespace is checked before any is
restored, since only all of them together show whether the store as a whole was emptied or rolled back. Each
step can be repeated, so a crash or a second run at any point leaves the same result.
"""

import asyncio
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from outbox.checks import GONE, Checks, Loss
from outbox.edits import Edits
from outbox.queries import Queries
from outbox.records import Records
from proxy.delivery.failures import NoVerdict, or_no_verdict
from proxy.duckbrain import locate
from proxy.duckbrain.store import StoreError
from proxy.health.records import WHOLE_LOSS
from proxy.recovery import judge, restore
from proxy.recovery.additions import put_back
from proxy.recovery.check import Checker
from proxy.recovery.judge import Fate
from proxy.recovery.plan import Span, name_loss, oldest_first, plan
from proxy.recovery.repairing import Repairer
from proxy.recovery.rewrite import Rewriter
from proxy.recovery.survey import Finding, Remedy, Scope, Survey


# `asyncio.run` takes the repr of its result, which would spell out every record.
@dataclass(repr=False)
class Outcome:
    surveys: list[Survey]
    # What has happened to the store as a whole, if the missing records show that.
    whole_loss: str | None = None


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
            root = await stores.first(self.checker.source_of("").store)
        except StoreError:  # each namespace's check says so
            return ()
        if root:
            return await asyncio.to_thread(locate.namespaces_in, root)
        registered = await stores.registered()
        return [each for each in registered.listed if locate.is_namespace(each)] if registered else ()

    async def run(self, scope: Scope, *, apply: bool, namespaces: Sequence[str] = ()) -> Outcome:
        """Raises `OutboxError`. `namespaces` narrows the run without being the operator's word on them."""
        names = namespaces or scope.namespaces or await self.namespaces()
        scope = scope._replace(is_trial=not apply and bool(scope.named or scope.force))
        surveys = [await self._check(name, scope) for name in names]
        outcome = Outcome([], await self.name_loss([each.namespace for each in surveys if each.records]))
        while surveys:
            survey = surveys.pop(0)
            if self.repairer and await self.repairer.look(survey, apply=apply):
                survey = _with_repairs(await self.checker.check(survey.namespace, scope), survey)
            await self._plan(survey, scope)
            outcome.surveys.append(await self._apply(survey, scope) if apply else survey)
        # The copy of one namespace may have pushed out another's.
        checks = {
            each.namespace: each for each in await self.checker.outbox.read(lambda it: Checks(it).all())
        }
        for survey in outcome.surveys if scope.copy else ():
            if (check := checks.get(survey.namespace)) and not survey.unverified:
                survey.uncovered = min(max(survey.uncovered, check.uncovered or 0), survey.records)
        return outcome

    async def _check(self, namespace: str, scope: Scope) -> Survey:
        survey = await self.checker.check(namespace, scope)
        if scope.is_trial:  # it stores nothing, so a plain check has to make its losses known
            plain = scope._replace(named=frozenset(), force=False, is_trial=False)
            survey.unverified = (await self.checker.check(namespace, plain)).unverified or survey.unverified
        return survey

    async def name_loss(self, just_served: Sequence[str]) -> str | None:
        """Notes whether what is missing is a loss of the whole store, and gives that in words."""
        outbox = self.checker.outbox
        if not await outbox.read(lambda queries: Records(queries).losses()):
            return None
        return await outbox.write(partial(_name_loss, await self._in_duckbrain(asks=False), just_served))

    async def _plan(self, survey: Survey, scope: Scope) -> None:
        check = await self.checker.outbox.read(lambda queries: Checks(queries).of(survey.namespace))
        is_writable = bool(survey.findings) and await asyncio.to_thread(_is_writable, survey.folder)
        survey.findings = plan(survey, scope, loss=check.loss, is_writable=is_writable)

    async def _apply(self, survey: Survey, scope: Scope) -> Survey:
        if due := oldest_first(survey.findings, Remedy.RESTORE):
            survey = await self._put_back(survey, scope, due)
        if due := oldest_first(survey.findings, Remedy.REWRITE):
            done = await self.rewriter_of(survey.namespace).rewrite(due, self.checker.progress)
            survey.findings = [each for each in survey.findings if each.remedy is not Remedy.REWRITE] + done
            survey.counts.subtract(each.fate for each in due)
            survey.counts.update(each.fate for each in done)
            survey.records += sum(each.fate is Fate.RESTORED for each in done)
        return survey

    async def _put_back(self, planned: Survey, scope: Scope, due: list[Finding]) -> Survey:
        """Only a new check can say that it has worked."""
        checker = self.checker
        try:
            with or_no_verdict():
                withheld = await checker.pace.run(
                    partial(put_back, checker.outbox.path, planned, due, checker.progress)
                )
        except NoVerdict as error:
            withheld = {each.record.memory_id: str(error) for each in due}
        restored = {each.record.id for each in due if each.fate is not Fate.DELETED}
        planned.findings.clear()
        due.clear()
        survey = _with_repairs(await checker.check(planned.namespace, scope, restored=restored), planned)
        await self._plan(survey, scope)
        for place, finding in enumerate(survey.findings):
            if finding.record.id in restored and finding.fate is Fate.DELETED:
                survey.findings[place] = finding._replace(reason=judge.DELETED_AGAIN)
            elif (
                finding.record.id in restored
                and finding.fate in judge.AMISS
                and finding.remedy is not Remedy.REWRITE
            ):
                why = withheld.get(finding.record.memory_id, "it was put into the store, to no effect")
                survey.findings[place] = finding._replace(remedy=None, obstacle=f"not restored: {why}")
        back = [
            Finding(each, judge.PUT_BACK, None, each.memory_id) for each in survey.back if each.id in restored
        ]
        survey.findings += back
        survey.counts.update(
            {Fate.RESTORED: len(back), Fate.IN_STORE if survey.unverified else Fate.SERVED: -len(back)}
        )
        return survey


def _is_writable(folder: Path | None) -> bool:
    return folder is not None and restore.is_writable(folder)


def _with_repairs(survey: Survey, earlier: Survey) -> Survey:
    survey.repairs, survey.kept_in, survey.not_repaired = (
        earlier.repairs,
        earlier.kept_in,
        earlier.not_repaired,
    )
    survey.copied += earlier.copied
    return survey


def _known_namespaces(queries: Queries) -> set[str]:
    uncopied = (
        each.namespace for each in Checks(queries).noteworthy() if each.uncovered or each.uncopied_lost
    )
    return {*Records(queries).namespaces(), *uncopied}


def _name_loss(in_store: Sequence[str], just_served: Sequence[str], edits: Edits) -> str | None:
    records, checks = Records(edits), Checks(edits)
    losses = [each for each in records.losses() if checks.of(each[0]).loss != Loss.ALONE]
    names = [name for name, *_ in losses]
    if not any(records.having("lost", name, 1) for name in names):
        return None
    # Once a restore has begun, what is left no longer shows what happened.
    if all(checks.of(name).loss in (Loss.EMPTIED, Loss.ROLLED_BACK) for name in names):
        return str(edits.setting(WHOLE_LOSS))
    first, last = min(each[2] for each in losses), max(each[3] for each in losses)
    has_others = bool(set(in_store).difference(records.namespaces())) or any(
        each.uncovered for each in checks.all() if each.namespace not in names
    )
    named = name_loss(
        Span(
            sum(each[1] for each in losses),
            first,
            last,
            hits_existing=any(checks.of(name).loss != Loss.GONE for name in names),
            has_earlier=has_others or records.has_sound(until=first),
            has_between=records.has_sound(first, last),
            # In a namespace with a loss, a record that is being removed has no verdict, but may be gone too.
            has_any=has_others
            or records.has_sound(outside=names)
            or any(checks.of(name).records for name in names),
        )
    )
    if named is None:
        gone = {each.namespace for each in checks.noteworthy() if each.loss in GONE}
        rest = {name for name in records.namespaces() if name not in gone and records.newest(name)}
        for name in gone if rest and rest <= {*in_store, *just_served} else ():
            checks.update(name, loss=Loss.ALONE)
        return None
    edits.keep_setting(WHOLE_LOSS, named[1])
    for name in names:
        checks.update(name, loss=named[0])
    return named[1]
