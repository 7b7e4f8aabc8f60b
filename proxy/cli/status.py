"""`status`, `doctor` and `page`: the commands that say how things stand. None of them changes anything."""

import time
from collections import Counter
from itertools import groupby
from typing import TYPE_CHECKING

import click

from outbox.entry import State
from outbox.files import has_server
from outbox.watched import Watched
from proxy import inputs
from proxy.cli import options
from proxy.cli.options import command, json_option, option
from proxy.cli.output import CannotTell, Failure, as_json_text, inspecting, progress_line, table
from proxy.health.report import CheckResult, CheckStatus, read_status
from proxy.reconcile.project import Project
from proxy.settings import Config, default_config
from proxy.text import age, counted, duration, printable

if TYPE_CHECKING:
    from proxy.health.doctor import SetUp


@command()
@json_option
def status(config: Config, as_json: bool) -> None:
    """Say whether all is well.

    Exits 1 on a problem, such as a write that is stuck, refused or lost, or an outage of over a minute.
    Exits 3 if the outbox cannot be read.
    """
    outbox = config["outbox"]
    with inspecting(outbox) as queries:
        diagnosis, report = read_status(queries, outbox, config.path)
        clock, checked_at = queries.clock(), queries.setting("checked_at")
        oldest, confirmed_at = queries.oldest(), queries.last_time(State.CONFIRMED)
    problems, warnings, calm, projects, findings = diagnosis
    counts, upstream, running = report["counts"], report["upstream"], report["running"]

    if as_json:
        click.echo(as_json_text(report | {"config": config.path and str(config.path)}))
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
            ["Config", _file_in_use(config)],
            ["Outbox", str(outbox)],
            ["Entries", ", ".join(f"{count} {state}" for state, count in counts.items() if count) or "none"],
            ["Last confirmed", f"{age(confirmed_at)} ago" if confirmed_at else "never"],
        ]
        if checked_at:
            rows.append(["Last checked", f"{age(checked_at)} ago, when `serve` looked for lost records"])
        if oldest:
            why = f": {oldest.cause}" if oldest.cause and not problems else ""
            open_for = duration(clock.age(oldest, time.time()))
            rows.append(["Oldest open", f"entry {oldest.id}, {oldest.state} for {open_for}{why}"])
        rows += [[f"Watch {each.name}", _standing(each)] for each in projects]
        click.echo(table(rows))
    click.get_current_context().exit(1 if problems else 0)


def _file_in_use(config: Config) -> str:
    if config.left_out:
        return config.why_left_out
    return str(config.path or f"none; `duckbrain-proxy init --save` writes {default_config()}")


def _standing(project: Watched) -> str:
    when = f", {age(project.census_at)} ago" if project.census_at else ""
    census = f"{project.reason}{when}"
    if project.no_verdict:
        return f"no verdict; the last comparison found {census}" if project.census_at else "no verdict"
    if not project.census_at:
        return "its ledger has not been compared with DuckBrain yet"
    if project.gaps > project.overdue:
        rule = f"a gap is overdue {duration(project.grace)} after the proxy first sees it"
        return f"{census}; {project.overdue:,} overdue ({rule})"
    return f"{census}; {project.overdue:,} overdue" if project.gaps else census


@command()
@json_option
def page(config: Config, as_json: bool) -> None:
    """Print a link that signs one browser in to the running proxy's console.

    It works once, within ten minutes. Exits 1 if no proxy is running.
    """
    from proxy.page import links

    outbox = config["outbox"]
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


@command(options.NAMESPACE, "api", "api_key_file", "store", "events", options.REPO, "upstream_host", "notify")
@option("--timeout", kind=inputs.DURATION, default="20s", show_default=True, help="The wait for each reply.")
@option("--notify-test", help="Send a trial message; without -n, check nothing else.")
@json_option
def doctor(config: Config, timeout: float, notify_test: bool, as_json: bool) -> None:
    """Check DuckBrain, every namespace, the outbox and the ledgers. It writes nothing.

    Exits 1 on a fault.
    """
    if notify_test and not config["notify"]:
        raise click.UsageError("--notify-test needs a URL, in --notify, its variable or the --config file")
    urls = config.notify_urls() if notify_test else ()

    from proxy.health.doctor import Checkup, check_targets, run_checks

    checkup = Checkup([], None, None)
    if "namespace" in config.flags or not notify_test:
        set_up = _set_up(config, timeout)
        with progress_line("doctor") as progress:
            checkup = run_checks(set_up, progress)
    checkup.findings.extend(check_targets(urls))
    is_well = all(finding.status is not CheckStatus.FAULT for finding in checkup.findings)
    if as_json:
        findings = [finding._asdict() for finding in checkup.findings]
        report = {"ok": is_well, **checkup._asdict(), "findings": findings}
        click.echo(as_json_text(report | {"config": config.path and str(config.path)}))
    else:
        click.echo(printable(f"Config: {_file_in_use(config)}"))
        _show(checkup.findings)
    click.get_current_context().exit(0 if is_well else 1)


def _set_up(config: Config, timeout: float) -> "SetUp":
    from proxy.health.doctor import SetUp

    is_chosen = config.tables or config.flags.keys() & {"namespace", "events", "repo"}
    projects = config.chosen_projects(needs_ledger=False) if is_chosen else []
    own_keys = (config.tables.get(project.name, {}).get("api_key_file") for project, _ in projects)
    key_files = sorted({each for each in (config.key_file(), *own_keys) if each})
    others = (
        None if "namespace" in config.flags else (Project("", store=config["store"]), config.credential())
    )
    access = config.access()
    return SetUp(access.api, access.upstream_host, timeout, access.outbox, projects, key_files, others)


def _heading(finding: CheckResult) -> str:
    if finding.namespace:
        return f"Namespace {finding.namespace}"
    return "Messages" if finding.check == "notify" else "Outbox"


def _show(findings: list[CheckResult]) -> None:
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
