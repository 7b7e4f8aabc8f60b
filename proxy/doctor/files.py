"""The checks of a project's files: DuckBrain's store, and the ledger. Blocking code."""

from collections.abc import Callable, Iterator

from proxy.doctor.disk import NOT_FOUND
from proxy.doctor.findings import Finding, Status, fault, ok, skipped, warning
from proxy.doctor.upstream import Seen, Served
from proxy.duckbrain.damage import Damage, Examined, Harm, examine
from proxy.duckbrain.inference import Misfit
from proxy.duckbrain.locate import root_of
from proxy.reconcile.ledger import LedgerError, read_ledger
from proxy.reconcile.project import Project

_LINES_SHOWN = 10
_MEND = "Run `duckbrain-proxy recover` to see the repair. Then stop DuckBrain, and run it with --apply."
_PARQUET = "Restore that partition's JSONL files from the namespace's git history."
_MANIFEST_HARMS = {Harm.NO_MANIFEST, Harm.BAD_MANIFEST, Harm.UNLISTED}
_HARMLESS = {Harm.NO_NEWLINE, Harm.PARQUET}
_WRONG_STORE = "Give --store the folder that holds this DuckBrain's namespaces/."
_WRONG_FOLDER = "Start DuckBrain in the folder that holds its namespaces/, or correct --store."


def check_store(
    project: Project, seen: Seen, progress: Callable[[str], None]
) -> tuple[Finding, list[Finding]]:
    """The namespace's finding in the light of its files, and the findings about those."""
    namespace = seen.findings["namespace"]
    if project.store is None:
        return namespace, [skipped("store", NOT_FOUND)]
    try:
        folder = root_of(project.store) / project.namespace
        if not folder.is_dir():
            if seen.served is Served.MISSING and project.store.is_dir():
                return namespace, [skipped("store", "it does not have the namespace either")]
            return namespace, [fault("store", f"there is no folder {folder}", _WRONG_STORE)]
        # That August serves a record proves that every record fits its columns.
        has_columns = not seen.is_november and seen.served is not Served.RECORDS
        examined = examine(folder, has_columns=has_columns, progress=progress)
    except OSError as error:
        what = f"cannot read {error.filename or project.store}: {error.strerror}"
        return namespace, [fault("store", what, "Run this as the user that DuckBrain runs as.")]
    findings = list(_about_damage(examined, seen))
    findings = findings or [ok("store", f"no known damage in {folder} (files read: {examined.files:,})")]
    return _reconsidered(namespace, f"namespace {project.namespace!r}", seen.served, examined), findings


def _reconsidered(finding: Finding, name: str, served: Served | None, examined: Examined) -> Finding:
    is_explained = bool(examined.totals.keys() - _HARMLESS)
    if served is Served.MISSING:
        return fault("namespace", f"{name} does not exist in DuckBrain, but is in the store", _WRONG_FOLDER)
    if served is Served.NOTHING:
        if not (is_explained or examined.live_records):
            return ok("namespace", f"{name} is empty")
        what = f"{name} is unreadable in DuckBrain: it serves nothing of what is in the store"
        return fault("namespace", what, _MEND if is_explained else _WRONG_FOLDER)
    if served is not Served.UNREADABLE:
        return finding
    if is_explained:
        return finding._replace(fix=_MEND)
    if examined.tombstones and not examined.live_records:
        fix = "Write any record to it. Until then the proxy can prove no write absent, and resends none."
        return warning("namespace", f"every record of {name} was deleted, so it looks unreadable", fix)
    return finding._replace(fix=f"See 'DuckDB query error' in DuckBrain's log. {_WRONG_STORE}")


def _about_damage(examined: Examined, seen: Seen) -> Iterator[Finding]:
    last: dict[Harm | Misfit, Damage] = {damage.cause: damage for damage in examined.damage}
    for damage in examined.damage:
        cause, path = damage.cause, str(examined.folder / damage.file)
        what = f"{path}{f', line {damage.line}' if damage.line else ''} {damage.what}"
        is_skipped = seen.is_november and cause not in _HARMLESS | _MANIFEST_HARMS
        if is_skipped:
            what += "; DuckBrain skips the line"
        if damage is last[cause] and (
            more := examined.totals[cause] - sum(each.cause is cause for each in examined.damage)
        ):
            what += f" (and {more:,} more like it)"
        status = Status.WARNING if is_skipped or cause in _HARMLESS else Status.FAULT
        fix = _PARQUET if cause is Harm.PARQUET else _MEND
        yield Finding("store", status, what, fix, cause=cause, file=path, line=damage.line)


def check_ledger(project: Project) -> list[Finding]:
    path = project.events
    if path is None:
        return [skipped("ledger", "no --events or --repo was given")]
    try:
        ledger = read_ledger(path)
    except LedgerError as error:
        return [
            fault("ledger", str(error), "Give --events the project's events.jsonl, or --repo its folder.")
        ]
    fix = "Restore it from the repository's history. Until then `check` cannot say VERIFIED."
    findings = [
        fault("ledger", f"{path}, line {line} {cause}", fix)._replace(file=str(path), line=line)
        for line, cause in ledger.unreadable[:_LINES_SHOWN]
    ]
    if (more := len(ledger.unreadable) - _LINES_SHOWN) > 0:
        findings[-1] = findings[-1]._replace(what=f"{findings[-1].what} (and {more:,} more lines)")
    if ledger.header and (named := ledger.header.namespace) and named != project.namespace:
        what = f"the board.jsonl beside {path} names the namespace {named[:80]!r}"
        findings.append(warning("ledger", what, "Make sure that this is the ledger of the project in -n."))
    span = f"{ledger.runs[0][0]} to {ledger.runs[-1][-1]}"
    return findings or [ok("ledger", f"{path} has ticks {span}, {len(ledger.ticks):,} with rows")]
