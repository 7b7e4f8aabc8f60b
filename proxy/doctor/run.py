"""Runs every check, in the order in which the findings are shown."""

import asyncio
from collections.abc import Callable, Iterable, Sequence
from contextlib import aclosing, suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

from outbox.audit import Audit
from outbox.entry import Headers
from outbox.errors import OutboxError
from outbox.reader import read_only
from outbox.records import Records
from proxy.doctor import disk
from proxy.doctor.contents import check_contents
from proxy.doctor.files import check_ledger, check_store
from proxy.doctor.findings import Finding, Status, fault, skipped
from proxy.doctor.upstream import CHECKS, Seen, Served, check_namespace, check_upstream, reads_of
from proxy.duckbrain.address import Address
from proxy.duckbrain.client import Client
from proxy.duckbrain.locate import namespaces_in, root_of
from proxy.duckbrain.reads import Reads
from proxy.duckbrain.write import DEFAULT_NAMESPACE, well_formed
from proxy.health.words import Counted
from proxy.reconcile.project import Project
from proxy.recovery.stores import Stores, holds


class SetUp(NamedTuple):
    api: Address
    upstream_host: str | None
    # Seconds for one request.
    timeout: float
    outbox: Path
    projects: Sequence[tuple[Project, Headers]]
    api_key_files: Iterable[Path]
    # The store and the key for every other namespace, if those are to be checked too.
    others: tuple[Project, Headers] | None = None


class Diagnosis(NamedTuple):
    findings: list[Finding]
    generation: str | None
    through_proxy: bool | None


def diagnose(set_up: SetUp, progress: Callable[[str], None]) -> Diagnosis:
    projects, visits = zip(*asyncio.run(_visit(set_up, progress)), strict=True)
    is_november = next((seen.is_november for seen in visits if seen.is_november is not None), None)

    progress("checking the outbox")
    contents = check_contents(set_up.outbox, set_up.api, (each.namespace for each in projects), visits[0])

    findings: list[Finding] = []
    for project, seen in zip(projects, visits, strict=True):
        namespace, store = check_store(project, seen, progress)
        is_gone = seen.served in (Served.MISSING, Served.NOTHING) and project.namespace in contents.written_to
        if is_gone and namespace.status is not Status.FAULT:
            fix = "Check the folder that DuckBrain was started in; then `duckbrain-proxy recover`."
            namespace = fault("namespace", f"{namespace.what}, yet writes to it were confirmed", fix)
        progress("reading the ledger")
        asked = seen.findings | {"namespace": namespace}
        if "server" in asked:
            own = [*(asked[check] for check in CHECKS), *store, *check_ledger(project)]
        else:  # one of perhaps hundreds
            own = [namespace, *(each for each in store if each.status is not Status.SKIPPED)]
        findings += (finding._replace(namespace=project.namespace) for finding in own)

    findings += contents.findings
    findings += disk.check_permissions(set_up.outbox, set_up.api_key_files)
    findings.append(disk.check_space(set_up.outbox, may_grow_by=contents.may_grow_by))
    findings.append(disk.check_file_system(set_up.outbox))
    stores = (root_of(each.store) for each in projects if each.store)
    findings.append(disk.check_apart(set_up.outbox, stores))
    return Diagnosis(
        findings, {True: "november", False: "august", None: None}[is_november], visits[0].is_proxy
    )


async def _visit(set_up: SetUp, progress: Callable[[str], None]) -> list[tuple[Project, Seen]]:
    projects, patience, names = list(set_up.projects), set_up.timeout, _known_here(set_up)
    if set_up.others and not projects:  # the checks of the server need some namespace to ask about
        some = min(names, default=DEFAULT_NAMESPACE)
        projects.append((set_up.others[0]._replace(namespace=some), set_up.others[1]))
    names -= {project.namespace for project, _ in projects}
    visits: list[tuple[Project, Seen]] = []

    def tell() -> None:
        progress(Counted(len(visits), len(projects) + len(names), "namespaces"))

    async with aclosing(Client(set_up.api, timeout=patience, host=set_up.upstream_host)) as client:
        for project, credential in projects:
            tell()
            # A server that is stuck would cost a whole time-out for each project.
            if visits and visits[-1][1].findings["server"].status is Status.FAULT:
                visits.append((project, visits[-1][1]))
            else:
                seen = await check_upstream(
                    client,
                    credential,
                    project.namespace,
                    patience=patience,
                    emptied=partial(_was_emptied, set_up.outbox, project.namespace),
                )
                visits.append((project, seen))
        (first, own), seen = projects[0], visits[0][1]
        other, credential = set_up.others or (first, own)

        def reads(name: str) -> Reads:
            return reads_of(client, own if name == first.namespace else credential, name, patience=patience)

        stores = Stores.beside(set_up.outbox, None if seen.has_failed else reads)
        is_given = other.store and all(project.store for project, _ in projects)
        found = [] if is_given else await stores.found(first.namespace)
        expected = {*names, *(project.namespace for project, _ in projects)}
        if set_up.others:
            # DuckBrain's own list lacks the namespaces that a write has made.
            registered = await stores.registered()
            names.update(registered.listed if registered else (), *map(namespaces_in, found))
            names -= {project.namespace for project, _ in projects}
        for name in sorted(names):
            tell()
            if seen.has_failed:  # the store can still be read
                seen = Seen({"namespace": skipped("namespace", "an earlier check failed")}, has_failed=True)
            else:
                seen = await check_namespace(
                    client,
                    credential,
                    name,
                    patience=patience,
                    like=seen,
                    emptied=partial(_was_emptied, set_up.outbox, name),
                )
            visits.append((other._replace(namespace=name), seen))
    root = next((each for each in found if not _is_stale(each, visits)), None)
    expected.update(namespaces_in(root) if root else ())
    return [
        (project._replace(store=project.store or root), seen)
        for project, seen in visits
        # DuckBrain lists `default` before it exists.
        if project.namespace in expected or seen.served is not Served.MISSING
    ]


def _is_stale(root: Path, visits: Iterable[tuple[Project, Seen]]) -> bool:
    return any(seen.ids and not holds(root / project.namespace, set(seen.ids)) for project, seen in visits)


async def _was_emptied(outbox: Path, namespace: str, keys: Iterable[str]) -> bool:
    with suppress(OutboxError), read_only(outbox) as queries:
        return Audit(queries).saw_emptied(namespace, keys)
    return False


def _known_here(set_up: SetUp) -> set[str]:
    """The namespaces in which the outbox expects a record, and those in the store."""
    names: set[str] = set()
    if set_up.others:
        with suppress(OutboxError), read_only(set_up.outbox) as queries:
            records = Records(queries)
            names.update(filter(records.newest, records.namespaces()))
        other = set_up.others[0]
        if other.store:
            with suppress(OSError):  # its own check says so
                folders = root_of(other.store).iterdir()
                names.update(each.name for each in folders if each.is_dir() and not each.name.startswith("."))
    return {well_formed(name) for name in names}
