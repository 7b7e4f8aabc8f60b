"""`status`."""

import time
from collections import Counter
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
from click.core import ParameterSource

from outbox.entry import State
from outbox.locks import has_server
from outbox.watched import Watched
from proxy.cli import values
from proxy.cli.access import operator_credential, upstream_host_option, with_api
from proxy.cli.alerting import checked_urls, notify_option
from proxy.cli.config import CONFIG, PROJECTS, with_outbox
from proxy.cli.output import CannotTell, Failure, as_json_text, inspecting, json_option, table
from proxy.cli.projects import chosen_projects, events_option, project_from, store_option
from proxy.health.report import read_status
from proxy.reconcile.project import BOARD
from proxy.text import age, counted, duration, printable


@click.command()
@with_outbox
@json_option
@click.pass_context
def status(ctx: click.Context, *, outbox: Path, as_json: bool) -> None:
    """Say whether all is well.

    Exits 1 on a problem, such as a write that is stuck, refused or lost, or an outage of over a minute.
    Exits 3 if the outbox cannot be read.
    """
    with inspecting(outbox) as queries:
        diagnosis, report = read_status(queries, outbox, ctx.meta.get(CONFIG))
        clock, checked_at = queries.clock(), queries.setting("checked_at")
        oldest, confirmed_at = queries.oldest(), queries.last_time(State.CONFIRMED)
    problems, warnings, calm, projects, findings = diagnosis
    counts, upstream, running = report["counts"], report["upstream"], report["running"]

    if as_json:
        click.echo(as_json_text(report))
    else:
        for finding in findings:
            what, cause, advice = map(printable, finding[:3])
            if finding.effect_of:
                continue
            why = "" if cause in what else f"\n  Why: {cause}"
            so = "".join(
                f"\n  So:  {printable(each.what)}." for each in findings if each.effect_of == finding.id
            )
            click.echo(f"{'NOT OK' if finding.is_problem else 'Warning'}: {what}.{why}{so}\n  Do:  {advice}")
        if not problems:
            click.echo(f"Otherwise, {calm}." if warnings else f"OK: {calm}.")
        rows = [
            ["Proxy", f"{'running' if running else 'not running'}, upstream {upstream or 'not set'}"],
            ["Outbox", str(outbox)],
            ["Entries", ", ".join(f"{count} {state}" for state, count in counts.items() if count) or "none"],
            ["Last confirmed", f"{age(confirmed_at)} ago" if confirmed_at else "never"],
        ]
        if checked_at:
            rows.append(["Last checked", f"{age(checked_at)} ago"])
        if oldest:
            why = f": {oldest.cause}" if oldest.cause and not problems else ""
            open_for = duration(clock.age(oldest, time.time()))
            rows.append(["Oldest open", f"entry {oldest.id}, {oldest.state} for {open_for}{why}"])
        rows += [[f"Watch {each.name}", _standing(each)] for each in projects]
        click.echo(table(rows))
    ctx.exit(1 if problems else 0)


def _standing(project: Watched) -> str:
    when = f", {age(project.census_at)} ago" if project.census_at else ""
    census = f"{project.reason}{when}"
    if project.no_verdict:
        return f"no verdict; the last census found {census}" if project.census_at else "no verdict"
    return f"{census}; {project.overdue:,} overdue" if project.gaps else census


# `page`.


@click.command()
@with_outbox
@json_option
def page(*, outbox: Path, as_json: bool) -> None:
    """Print a link that signs one browser in to the running proxy's console.

    It works once, within ten minutes. Exits 1 if no proxy is running.
    """
    from proxy.page import links

    with inspecting(outbox):
        if not has_server(outbox):
            raise Failure(
                f"no proxy is serving {outbox}; start `duckbrain-proxy serve`, or give its --outbox"
            )
    try:
        signer = links.signer_of(outbox)
    except OSError as error:
        raise CannotTell(
            f"cannot read {error.filename}: {error.strerror}; run this as the proxy's user"
        ) from None
    if signer is None:
        raise Failure("the running proxy takes no sign-in link; if it has finished starting, restart it")
    if as_json:
        click.echo(as_json_text({"url": signer.link(), "console": signer.url + links.ROOT}))
        return
    click.echo(signer.link())
    click.echo(f"It signs one browser in, within {links.LIFE // 60} minutes.", err=True)


# `doctor`: checks a set-up, and gives the fix for whatever is wrong.

if TYPE_CHECKING:
    from proxy.health.doctor import Finding, SetUp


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

    from proxy.cli.output import progress_line
    from proxy.health.doctor import Diagnosis, Status, check_targets, run_checks

    diagnosis = Diagnosis([], None, None)
    if options["namespace"] or not notify_test:
        set_up = _set_up(ctx)
        with progress_line("doctor") as progress:
            diagnosis = run_checks(set_up, progress)
    diagnosis.findings.extend(check_targets(urls))
    is_well = all(finding.status is not Status.FAULT for finding in diagnosis.findings)
    if as_json:
        findings = [finding._asdict() for finding in diagnosis.findings]
        click.echo(as_json_text({"ok": is_well, **diagnosis._asdict(), "findings": findings}))
    else:
        _show(diagnosis.findings)
    ctx.exit(0 if is_well else 1)


def _set_up(ctx: click.Context) -> "SetUp":
    from proxy.health.doctor import SetUp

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


def _heading(finding: "Finding") -> str:
    if finding.namespace:
        return f"Namespace {finding.namespace}"
    return "Messages" if finding.check == "notify" else "Outbox"


def _show(findings: "list[Finding]") -> None:
    for heading, group in groupby(findings, key=_heading):
        click.echo(printable(heading))
        for finding in group:
            status = finding.status.upper() if finding.fix else finding.status
            click.echo(printable(f"  {status:<7}  {finding.check:<11}  {finding.what}"))
            if finding.fix:
                click.echo(printable(f"{'Fix:':>22}  {finding.fix}"))
    counts = Counter(finding.status.name for finding in findings)
    faults, warnings = counted(counts["FAULT"], "fault"), counted(counts["WARNING"], "warning")
    verdict = "NOT OK" if counts["FAULT"] else "OK"
    click.echo(f"{verdict}: {faults}, {warnings}, {counts['SKIPPED']} skipped.")
