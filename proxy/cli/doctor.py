"""`doctor`: checks a set-up, and gives the fix for whatever is wrong."""

from collections import Counter
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
from click.core import ParameterSource

from proxy.cli import values
from proxy.cli.access import operator_credential, upstream_host_option, with_api
from proxy.cli.alerting import checked_urls, notify_option
from proxy.cli.config import PROJECTS, with_outbox
from proxy.cli.output import as_json_text, json_option
from proxy.cli.projects import chosen_projects, events_option, project_from, store_option
from proxy.doctor.findings import Finding, Status
from proxy.health.words import counted, printable
from proxy.reconcile.project import BOARD

if TYPE_CHECKING:
    from proxy.doctor.run import SetUp


@click.command()
@click.option("-n", "--namespace", type=values.NAMESPACE, help="Only this namespace.")
@with_api
@store_option()
@events_option(help="The ledger.")
@click.option("--repo", type=values.PATH, help=f"A repository with its ledger in {BOARD}.")
@upstream_host_option
@click.option(
    "--timeout", type=values.DURATION, default="20s", show_default=True, help="The wait for each reply."
)
@notify_option
@click.option("--notify-test", is_flag=True, help="Send a trial message; without -n, check nothing else.")
@with_outbox
@json_option
@click.pass_context
def doctor(ctx: click.Context, /, *, as_json: bool, notify_test: bool, **options: Any) -> None:
    """Check DuckBrain, every namespace, the outbox and the ledgers. It writes nothing.

    Exits 1 on a fault.
    """
    if notify_test and not options["notify"]:
        raise click.UsageError("--notify-test needs a URL, in --notify, its variable or the --config file")
    urls = checked_urls(options["notify"]) if notify_test else ()

    from proxy.cli.progress import progress_line
    from proxy.doctor.run import Diagnosis, diagnose
    from proxy.doctor.trial import check_targets

    diagnosis = Diagnosis([], None, None)
    if options["namespace"] or not notify_test:
        set_up = _set_up(ctx)
        with progress_line("doctor") as progress:
            diagnosis = diagnose(set_up, progress)
    diagnosis.findings.extend(check_targets(urls))
    is_well = all(finding.status is not Status.FAULT for finding in diagnosis.findings)
    if as_json:
        findings = [finding._asdict() for finding in diagnosis.findings]
        click.echo(as_json_text({"ok": is_well, **diagnosis._asdict(), "findings": findings}))
    else:
        _show(diagnosis.findings)
    ctx.exit(0 if is_well else 1)


def _set_up(ctx: click.Context) -> "SetUp":
    from proxy.doctor.run import SetUp

    options, tables = ctx.params, ctx.meta.get(PROJECTS, {})
    has_ledger_flag = ParameterSource.COMMANDLINE in map(ctx.get_parameter_source, ("events", "repo"))
    is_chosen = options["namespace"] or tables or has_ledger_flag
    projects = chosen_projects(ctx, needs_ledger=False) if is_chosen else []
    settings = [options, *(tables.get(project.name, {}) for project, _ in projects)]
    key_files: set[Path] = {each["api_key_file"] for each in settings if each.get("api_key_file")}
    others = None
    if not options["namespace"]:
        others = project_from("", options)._replace(events=None), operator_credential(options["api_key_file"])
    return SetUp(
        options["api"],
        options["upstream_host"],
        options["timeout"],
        options["outbox"],
        projects,
        sorted(key_files),
        others,
    )


def _heading(finding: Finding) -> str:
    if finding.namespace:
        return f"Namespace {finding.namespace}"
    return "Messages" if finding.check == "notify" else "Outbox"


def _show(findings: list[Finding]) -> None:
    for heading, group in groupby(findings, key=_heading):
        click.echo(printable(heading))
        for finding in group:
            status = finding.status.upper() if finding.fix else finding.status
            click.echo(printable(f"  {status:<7}  {finding.check:<11}  {finding.what}"))
            if finding.fix:
                click.echo(printable(f"{'Fix:':>22}  {finding.fix}"))
    counts = Counter(finding.status for finding in findings)
    faults, warnings = counted(counts[Status.FAULT], "fault"), counted(counts[Status.WARNING], "warning")
    verdict = "NOT OK" if counts[Status.FAULT] else "OK"
    click.echo(f"{verdict}: {faults}, {warnings}, {counts[Status.SKIPPED]} skipped.")
