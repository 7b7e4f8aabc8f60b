"""What `recover` and `verify` found and did, for a terminal."""

import shlex
from collections.abc import Iterator, Sequence
from typing import Any

from outbox.records import Expected
from proxy.cli.output import table
from proxy.health.diagnosis import name_of
from proxy.recovery import judge, run
from proxy.recovery.judge import Fate
from proxy.recovery.report import SECTIONS, describe, findings, summary
from proxy.recovery.run import Outcome
from proxy.recovery.survey import Finding, Remedy, Survey
from proxy.text import counted, printable

_TITLES = {
    Fate.LOST: "Lost",
    Fate.CAME_BACK: "Deleted, and served again",
    Fate.STALE: "Overtaken by a write that landed late",
    Fate.UNCLEAR: "Not served, and perhaps not lost",
    Fate.RESTORED: "Restored",
    Fate.WRITTEN_OFF: "Written off",
}
_ROWS = 20
# Doubts that the store would settle.
_WITHOUT_STORE = (judge.MAYBE_DELETED, judge.MAYBE_COMPACTED, judge.MAYBE_UNLISTED)


def render(outcome: Outcome, flags: Sequence[str], *, narrowing: Sequence[str], applied: bool) -> str:
    """`flags` go into every command that it advises, and `narrowing` into the one that repeats this run."""
    report, lines = (
        summary(outcome),
        [printable(f"Found: {outcome.whole_loss}.\n", keep="\n")] * bool(outcome.whole_loss),
    )
    found = {fate: findings(outcome, fate) for fate in SECTIONS}
    for fate in _TITLES:
        some = found[fate]
        lines += _section(
            _TITLES[fate], [(each.record, str(describe(each)["cause"])) for each in some[-_ROWS:]], len(some)
        )
    extras = [(record, f"also {name}") for each in outcome.surveys for name, record in each.extras.items()]
    lines += _section("Extra copies", extras[-_ROWS:], len(extras))
    for survey in outcome.surveys:
        lines += _repairs(survey)
    told = _Advice(outcome, found, flags, narrowing)
    sentences = [*_doubts(report), *_sums(report, found), *told.next_steps(applied=applied)]
    return "\n".join([*lines, *map(printable, sentences), f"VERDICT: {report['verdict']}"])


def _section(title: str, rows: list[tuple[Expected, str]], count: int) -> list[str]:
    part = f"; the last {len(rows)} follow, and --json has all" if len(rows) < count else ""
    cells = [[name_of(record), record.namespace, record.key, cause] for record, cause in rows]
    heading = ["ID", "NAMESPACE", "KEY", "CAUSE"]
    return [f"{title} ({count:,}{part})", table([heading, *cells], indent="  "), ""] if rows else []


def _repairs(survey: Survey) -> Iterator[str]:
    if not (survey.repairs and survey.repairs.repairs):
        return
    yield printable(f"{'Repaired' if survey.kept_in else 'To repair'} in {survey.namespace}")
    yield table([[each.file, each.what] for each in survey.repairs.repairs], indent="  ")
    if aside := survey.repairs.set_aside:
        yield (
            "  Set aside:"
            if survey.kept_in
            else "  To set aside, since DuckBrain can't read the namespace with it:"
        )
        yield table(
            [[f"{each.file}, line {each.line}", each.key or "(a fragment)", each.why] for each in aside],
            indent="    ",
        )
    if any(each.memory_id and not each.is_deleted for each in aside):
        where = (
            survey.kept_in / "set-aside.jsonl" if survey.kept_in else "set-aside.jsonl beside the kept files"
        )
        yield printable(
            f"  Each such record is a line of {where}. To have it back, correct it and POST its key, domain "
            "and attributes, with its embedding_text as content."
        )
    if survey.kept_in:
        yield printable(f"  The files are kept as they were in {survey.kept_in}.")
    elif survey.not_repaired:
        yield printable(f"  Not repaired: {survey.not_repaired}.")
    yield ""


def _doubts(report: dict[str, Any]) -> Iterator[str]:
    by_cause: dict[str, list[str]] = {}
    for each in report["unverified"]:
        by_cause.setdefault(each["cause"], []).append(each["namespace"])
    for cause, (first, *others) in by_cause.items():
        more = f" and {counted(len(others), 'other namespace')}" if others else ""
        yield f"No verdict{f' for {first}{more}' if first else ''}: {cause}"


def _sums(report: dict[str, Any], found: dict[Fate, list[Finding]]) -> Iterator[str]:
    if report["checked"]:
        parts = [f"{report['served']:,} served"]
        parts += [f"{report['in_store']:,} in the store and not read back"] * bool(report["in_store"])
        parts += (f"{len(some):,} {fate.replace('_', ' ')}" for fate, some in found.items() if some)
        yield f"Checked {counted(report['checked'], 'record')}: {', '.join(parts)}."
    copied = f" It has just copied {report['copied']:,}." if report["copied"] else ""
    records = counted(report["records"], "record")
    yield f"The outbox's copy covers {report['covered']:,} of DuckBrain's {records}.{copied}"
    yield f"Store: {', '.join(report['stores']) or 'not found; --store names it'}"


class _Advice:
    def __init__(
        self,
        outcome: Outcome,
        found: dict[Fate, list[Finding]],
        flags: Sequence[str],
        narrowing: Sequence[str],
    ) -> None:
        self._surveys = outcome.surveys
        self._amiss = [each for fate in judge.WRONG for each in found[fate]]
        self._unclear = found[Fate.UNCLEAR]
        self._flags = flags
        self._narrowing = narrowing

    def _command(self, *words: str) -> str:
        return f"`{shlex.join(['duckbrain-proxy', 'recover', *words, *self._flags])}`"

    def next_steps(self, *, applied: bool) -> Iterator[str]:
        again, amiss = self._command(*self._narrowing, "--apply"), self._amiss
        if any(each.repairs and each.repairs.repairs and not each.kept_in for each in self._surveys):
            yield f"To repair the files, run {again} while DuckBrain is stopped."
        elif any(each.unverified and each.counts for each in self._surveys) and applied:
            yield f"Once DuckBrain serves the store, {self._command(*self._narrowing)} reads it all back."
        steps = [*self._planned(Remedy.RESTORE, "puts {} back into the store, unchanged")]
        steps += self._planned(Remedy.REWRITE, "writes {} again over HTTP, with a new id and time")
        if steps:
            yield f"{again} {', and '.join(steps)}."
        if altered := sum(each.fate is Fate.LOST and not each.record.is_exact for each in amiss):
            yield f"{counted(altered, 'lost record')} came from a listing, in which August alters attributes."
        for name in dict.fromkeys(
            each.record.namespace for each in amiss if each.obstacle == run.NEEDS_NAMING
        ):
            command = self._command("-n", name, "--apply")
            yield f"The namespace {name} no longer exists. If nobody deleted it on purpose, run {command}."
        if any(each.obstacle in (run.NEEDS_STORE, run.NEEDS_DELETE, run.NEEDS_EITHER) for each in amiss):
            command = self._command(*self._narrowing, "--apply", "--store", "DIR")
            yield f"The rest needs DuckBrain's folder. As a user who may write to it, run {command}."
        for survey in (each for each in self._surveys if each.uncopied_lost):
            yield (
                f"{survey.namespace} has lost about {counted(survey.uncopied_lost, 'record')} that the "
                "outbox had no copy of. If you have a backup of DuckBrain, put it in place. Then, or to "
                f"accept the loss, run {self._command('--write-off', '-n', survey.namespace)}."
            )
        yield from self._about_unclear()

    def _planned(self, remedy: Remedy, what: str) -> Iterator[str]:
        due = [each for each in self._amiss if each.remedy is remedy]
        lost = sum(each.fate is not Fate.CAME_BACK for each in due)
        parts = [
            counted(count, noun) for count, noun in ((lost, "record"), (len(due) - lost, "deletion")) if count
        ]
        if parts:
            yield what.format(" and ".join(parts))

    def _about_unclear(self) -> Iterator[str]:
        repaired = {each.namespace for each in self._surveys if each.kept_in}
        if any(each.reason is judge.MAYBE_ELSEWHERE for each in self._unclear):
            command = self._command(*self._narrowing, "--apply", "--force")
            yield f"If this DuckBrain should hold the earlier upstream's records, run {command}."
        if any(
            each.reason is judge.ON_DISK and each.record.namespace not in repaired for each in self._unclear
        ):
            yield "For what is in the store but not served, see that DuckBrain runs in the store's folder."
        if any(each.reason in _WITHOUT_STORE for each in self._unclear):
            yield f"DuckBrain's files would tell what is unclear: run {self._command('--store', 'DIR')}."
        names = [name_of(each.record) for each in self._unclear if each.reason is not judge.ON_DISK][-_ROWS:]
        if names:
            yield (
                f"If you know that unclear records are lost, name them: {self._command(*names, '--apply')}. "
                f"If they were deleted, run {self._command('--write-off', *names)}."
            )
