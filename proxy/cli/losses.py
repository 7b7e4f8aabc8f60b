"""The JSON report of `recover` and `verify` as text for a terminal, followed by what to run next."""

import shlex
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import groupby
from operator import itemgetter
from typing import Any

from proxy.cli.output import table
from proxy.recovery import judge, plan
from proxy.recovery.judge import Fate
from proxy.recovery.registration import CONFIG
from proxy.recovery.repair import SET_ASIDE
from proxy.recovery.report import SECTIONS, describe, losses, make_report
from proxy.recovery.run import RecoveryResult
from proxy.recovery.survey import Loss, Remedy
from proxy.text import counted, printable

_TITLES = {
    Fate.LOST: "Lost",
    Fate.CAME_BACK: "Deleted, and served again",
    Fate.STALE: "Overtaken by a write that landed late",
    Fate.UNCLEAR: "Not served, and perhaps not lost",
    Fate.RESTORED: "Restored",
    Fate.WRITTEN_OFF: "Written off",
}
_STEPS = {
    Remedy.RESTORE: "puts {} back into the store, unchanged",
    Remedy.REWRITE: "writes {} again over HTTP, with a new id and time",
}
_GONE_BEFORE = "deleted or replaced earlier"
_ROWS = 20
_Json = dict[str, Any]
# Doubts that the store would settle.
_WITHOUT_STORE = (judge.MAYBE_DELETED, judge.MAYBE_COMPACTED, judge.MAYBE_UNLISTED)


def render(result: RecoveryResult, flags: Sequence[str], *, narrowing: Sequence[str], applied: bool) -> str:
    """`flags` go into every command that it advises, and `narrowing` into the one that repeats this run."""
    report, counts = make_report(result, last=_ROWS), result.counts
    lines = [printable(f"Found: {report['whole_loss']}.") + "\n"] if report["whole_loss"] else []
    for fate, title in _TITLES.items():
        lines += _section(title, report[fate], counts[fate])
    extras = [each | {"cause": f"also {each['copy']}"} for each in report["extra"]]
    lines += _section("Extra copies", extras, sum(len(each.extras) for each in result.surveys))
    for namespace, repairs in groupby(report["repairs"], key=itemgetter("namespace")):
        lines += _repairs(
            [*repairs], [each for each in report["set_aside"] if each["namespace"] == namespace]
        )
    advice = _advice(result, flags, narrowing, applied=applied)
    sentences = [*_doubts(report), *_sums(report, counts), *_registrations(report), *advice]
    return "\n".join([*lines, *map(printable, sentences), f"VERDICT: {report['verdict']}"])


def _section(title: str, rows: list[_Json], count: int) -> list[str]:
    part = f"; the last {len(rows)} follow, and --json has all" if len(rows) < count else ""
    cells = [
        [it["memory_id"], str(it["entry"] or "-"), it["namespace"], it["key"], it["cause"]] for it in rows
    ]
    heading = ["ID", "ENTRY", "NAMESPACE", "KEY", "DETAIL"]
    return [f"{title} ({count:,}{part})", table([heading, *cells], indent="  "), ""] if rows else []


def _name(row: _Json) -> str:
    """What `recover` takes for the record."""
    return str(row["entry"] or row["memory_id"])


def _repairs(repairs: list[_Json], aside: list[_Json]) -> Iterator[str]:
    """Those of one namespace."""
    namespace, kept_in, obstacle = itemgetter("namespace", "kept_in", "obstacle")(repairs[0])
    yield printable(f"{'Repaired' if kept_in else 'To repair'} in {namespace}")
    yield table([[each["file"], each["what"]] for each in repairs], indent="  ")
    if aside:
        yield (
            "  Set aside:" if kept_in else "  To set aside, since DuckBrain can't read the namespace with it:"
        )
        cells = [[f"{it['file']}, line {it['line']}", it["key"] or "(a fragment)", it["why"]] for it in aside]
        yield table(cells, indent="    ")
    if any(each["memory_id"] and not each["is_deleted"] for each in aside):
        where = f"{kept_in}/{SET_ASIDE}" if kept_in else f"{SET_ASIDE} beside the kept files"
        yield printable(
            f"  Each such record is a line of {where}. To have it back, correct it and POST its key, domain "
            "and attributes, with its embedding_text as content."
        )
    if kept_in:
        yield printable(f"  The files are kept as they were in {kept_in}.")
    elif obstacle:
        yield printable(f"  Not repaired: {obstacle}.")
    yield ""


def _doubts(report: _Json) -> Iterator[str]:
    by_cause: dict[str, list[str]] = {}
    for each in report["unverified"]:
        by_cause.setdefault(each["cause"], []).append(each["namespace"])
    for cause, (first, *others) in by_cause.items():
        more = f" and {counted(len(others), 'other namespace')}" if others else ""
        yield f"No verdict{f' for {first}{more}' if first else ''}: {cause}"


def _sums(report: _Json, counts: Counter[Fate]) -> Iterator[str]:
    if report["checked"]:
        parts = [f"{report['served']:,} intact"] * bool(report["served"])
        parts += [f"{report['in_store']:,} in the store and not read back"] * bool(report["in_store"])
        words = {fate: fate.replace("_", " ") for fate in SECTIONS} | {Fate.DELETED: _GONE_BEFORE}
        parts += (f"{counts[fate]:,} {words[fate]}" for fate in SECTIONS if counts[fate])
        yield f"Checked {counted(report['checked'], 'record')}{': ' if parts else ''}{', '.join(parts)}."
    copied = f" It has just copied {report['copied']:,}." if report["copied"] else ""
    records = counted(report["records"], "record")
    if lost := counts[Fate.LOST]:
        yield f"The outbox has a copy of the {counted(lost, 'lost record')}."
    if report["records"]:
        yield f"The outbox's copy covers {report['covered']:,} of DuckBrain's {records}.{copied}"
    yield f"Store: {', '.join(report['stores']) or 'not found; --store names it'}"


def _registrations(report: _Json) -> Iterator[str]:
    if done := [each["namespace"] for each in report["registrations"] if not each["obstacle"]]:
        yield f"Registered with DuckBrain again: {', '.join(done)}."
    for each in (each for each in report["registrations"] if each["obstacle"]):
        yield (
            f"{each['namespace']} could not be registered again: {each['obstacle']}. "
            f"Add it to namespaceMappings in {CONFIG}, or DuckBrain may not list it."
        )


def _advice(
    result: RecoveryResult, flags: Sequence[str], narrowing: Sequence[str], *, applied: bool
) -> Iterator[str]:
    """It goes by each record's reason and obstacle, which the report has only in words."""

    def command(*words: str) -> str:
        return f"`{shlex.join(['duckbrain-proxy', 'recover', *words, *flags])}`"

    surveys, again = result.surveys, command(*narrowing, "--apply")
    wrong = [each for fate in judge.WRONG for each in losses(result, fate)]
    if any(each.repairs.repairs and not each.repairs.kept_in for each in surveys):
        yield f"To repair the files, run {again} while DuckBrain is stopped."
    elif applied and any(each.unverified and each.counts for each in surveys):
        yield f"Once DuckBrain serves the store, {command(*narrowing)} reads it all back."
    if steps := [words.format(what) for remedy, words in _STEPS.items() if (what := _due(wrong, remedy))]:
        yield f"{again} {', and '.join(steps)}."
    if altered := sum(each.fate is Fate.LOST and not each.record.is_exact for each in wrong):
        yield f"{counted(altered, 'lost record')} came from a listing, in which August alters attributes."
    for name in dict.fromkeys(each.record.namespace for each in wrong if each.obstacle == plan.NEEDS_NAMING):
        naming = command("-n", name, "--apply")
        yield f"The namespace {name} no longer exists. If nobody deleted it on purpose, run {naming}."
    if any(each.obstacle in (plan.NEEDS_STORE, plan.NEEDS_DELETE, plan.NEEDS_EITHER) for each in wrong):
        with_store = command(*narrowing, "--apply", "--store", "DIR")
        yield f"The rest needs DuckBrain's folder. As a user who may write to it, run {with_store}."
    for survey in (each for each in surveys if each.uncopied_lost):
        yield (
            f"{survey.namespace} has lost about {counted(survey.uncopied_lost, 'record')} that the "
            "outbox had no copy of. If you have a backup of DuckBrain, put it in place. Then, or to "
            f"accept the loss, run {command('--write-off', '-n', survey.namespace)}."
        )

    unclear = losses(result, Fate.UNCLEAR)
    repaired = {each.namespace for each in surveys if each.repairs.kept_in}
    if any(each.reason is judge.MAYBE_ELSEWHERE for each in unclear):
        forcing = command(*narrowing, "--apply", "--force")
        yield f"If this DuckBrain should hold the earlier upstream's records, run {forcing}."
    if any(each.reason is judge.ON_DISK and each.record.namespace not in repaired for each in unclear):
        yield "For what is in the store but not served, see that DuckBrain runs in the store's folder."
    if any(each.reason in _WITHOUT_STORE for each in unclear):
        yield f"DuckBrain's files would tell what is unclear: run {command('--store', 'DIR')}."
    if to_name := [each for each in unclear if each.reason is not judge.ON_DISK][-_ROWS:]:
        names = [_name(describe(each)) for each in to_name]
        yield (
            f"If you know that unclear records are lost, name them: {command(*names, '--apply')}. "
            f"If they were deleted, run {command('--write-off', *names)}."
        )


def _due(wrong: list[Loss], remedy: Remedy) -> str:
    """Such as "2 records and 1 deletion"."""
    nouns = Counter(
        "deletion" if each.fate is Fate.CAME_BACK else "record" for each in wrong if each.remedy is remedy
    )
    return " and ".join(counted(nouns[noun], noun) for noun in ("record", "deletion") if nouns[noun])
