"""`status`."""

import time
from pathlib import Path

import click

from outbox.states import State
from outbox.watched import Watched
from proxy.cli.config import CONFIG, with_outbox
from proxy.cli.output import as_json_text, inspecting, json_option, table
from proxy.health.report import read_status
from proxy.health.words import age, duration, printable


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
