"""`doctor`: checks a set-up, and gives the fix for whatever is wrong."""

from collections import Counter
from itertools import groupby
from pathlib import Path
from typing import Any

import click

from proxy.cli import values
from proxy.cli.access import upstream_host_option, with_api
from proxy.cli.config import PROJECTS, setting, with_outbox
from proxy.cli.output import as_json_text, json_option
from proxy.cli.projects import chosen_projects
from proxy.doctor.findings import Finding, Status
from proxy.health.words import counted, printable
from proxy.reconcile.project import BOARD


@click.command()
@click.option("-n", "--namespace", type=values.NAMESPACE, help="The namespace to check.")
@with_api
@setting(
    "--store",
    type=values.PATH,
    also="DUCKBRAIN_STORE",
    per_project=True,
    help="The folder that holds DuckBrain's namespaces/, to find damage in its files.",
)
@setting("--events", type=values.PATH, also="H3_EVENTS", per_project=True, help="The ledger.")
@click.option("--repo", type=values.PATH, help=f"A repository with its ledger in {BOARD}.")
@upstream_host_option
@click.option(
    "--timeout", type=values.DURATION, default="20s", show_default=True, help="The wait for each reply."
)
@with_outbox
@json_option
@click.pass_context
def doctor(ctx: click.Context, /, *, as_json: bool, **options: Any) -> None:
    """Check DuckBrain, a namespace, the outbox and the ledger. It writes nothing.

    Exits 1 on a fault.
    """
    projects = chosen_projects(ctx, needs_ledger=False)
    tables = [ctx.meta.get(PROJECTS, {}).get(project.namespace, {}) for project, _ in projects]
    key_files: set[Path] = {each["api_key_file"] for each in (options, *tables) if each.get("api_key_file")}

    from proxy.cli.progress import progress_line
    from proxy.doctor.run import SetUp, diagnose

    set_up = SetUp(
        options["api"],
        options["upstream_host"],
        options["timeout"],
        options["outbox"],
        projects,
        sorted(key_files),
    )
    with progress_line("doctor") as progress:
        diagnosis = diagnose(set_up, progress)
    is_well = all(finding.status is not Status.FAULT for finding in diagnosis.findings)
    if as_json:
        findings = [finding._asdict() for finding in diagnosis.findings]
        click.echo(as_json_text({"ok": is_well, **diagnosis._asdict(), "findings": findings}))
    else:
        _show(diagnosis.findings)
    ctx.exit(0 if is_well else 1)


def _show(findings: list[Finding]) -> None:
    for namespace, group in groupby(findings, key=lambda finding: finding.namespace):
        click.echo(printable(f"Namespace {namespace}" if namespace else "Outbox"))
        for finding in group:
            status = finding.status.upper() if finding.fix else finding.status
            click.echo(printable(f"  {status:<7}  {finding.check:<11}  {finding.what}"))
            if finding.fix:
                click.echo(printable(f"{'Fix:':>22}  {finding.fix}"))
    counts = Counter(finding.status for finding in findings)
    faults, warnings = counted(counts[Status.FAULT], "fault"), counted(counts[Status.WARNING], "warning")
    verdict = "NOT OK" if counts[Status.FAULT] else "OK"
    click.echo(f"{verdict}: {faults}, {warnings}, {counts[Status.SKIPPED]} skipped.")
