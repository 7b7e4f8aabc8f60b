"""Runs every check, in the order in which the findings are shown."""

import asyncio
from collections.abc import Callable, Iterable, Sequence
from contextlib import aclosing
from pathlib import Path
from typing import NamedTuple

from outbox.entry import Headers
from proxy.doctor import disk
from proxy.doctor.contents import check_contents
from proxy.doctor.files import check_ledger, check_store
from proxy.doctor.findings import Finding, Status, fault
from proxy.doctor.upstream import CHECKS, Seen, Served, check_upstream
from proxy.duckbrain.address import Address
from proxy.duckbrain.client import Client
from proxy.reconcile.project import Project


class SetUp(NamedTuple):
    api: Address
    upstream_host: str | None
    # Seconds for one request.
    timeout: float
    outbox: Path
    projects: Sequence[tuple[Project, Headers]]
    api_key_files: Iterable[Path]


class Diagnosis(NamedTuple):
    findings: list[Finding]
    generation: str | None
    through_proxy: bool | None


def diagnose(set_up: SetUp, progress: Callable[[str], None]) -> Diagnosis:
    visits = asyncio.run(_visit(set_up))
    is_november = next((seen.is_november for seen in visits if seen.is_november is not None), None)

    progress("checking the outbox")
    projects = [project for project, _ in set_up.projects]
    contents = check_contents(set_up.outbox, set_up.api, (each.namespace for each in projects), visits[0])

    findings: list[Finding] = []
    for project, seen in zip(projects, visits, strict=True):
        namespace, store = check_store(project, seen, progress)
        is_gone = seen.served in (Served.MISSING, Served.NOTHING) and project.namespace in contents.written_to
        if is_gone and namespace.status is not Status.FAULT:
            fix = (
                "Check the folder that DuckBrain was started in, and --store; then `duckbrain-proxy verify`."
            )
            namespace = fault("namespace", f"{namespace.what}, yet writes to it were confirmed", fix)
        progress("reading the ledger")
        asked = seen.findings | {"namespace": namespace}
        own = [*(asked[check] for check in CHECKS), *store, *check_ledger(project)]
        findings += (finding._replace(namespace=project.namespace) for finding in own)

    findings += contents.findings
    findings += disk.check_permissions(set_up.outbox, set_up.api_key_files)
    findings.append(disk.check_space(set_up.outbox, may_grow_by=contents.may_grow_by))
    findings.append(disk.check_file_system(set_up.outbox))
    return Diagnosis(
        findings, {True: "november", False: "august", None: None}[is_november], visits[0].is_proxy
    )


async def _visit(set_up: SetUp) -> list[Seen]:
    visits: list[Seen] = []
    async with aclosing(Client(set_up.api, timeout=set_up.timeout, host=set_up.upstream_host)) as client:
        for project, credential in set_up.projects:
            # A server that is stuck would cost a whole time-out for each project.
            if visits and visits[-1].findings["server"].status is Status.FAULT:
                visits.append(visits[-1])
            else:
                visits.append(
                    await check_upstream(client, credential, project.namespace, patience=set_up.timeout)
                )
    return visits
