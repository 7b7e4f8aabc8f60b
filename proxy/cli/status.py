"""`status`."""

from pathlib import Path

import click

from outbox.locks import has_driver
from outbox.states import State
from outbox.watched import Watched
from proxy.cli.config import with_outbox
from proxy.cli.output import as_json_text, describe, inspecting, json_option, table
from proxy.health.diagnosis import diagnose
from proxy.health.words import age, printable, timestamp


@click.command()
@with_outbox
@json_option
@click.pass_context
def status(ctx: click.Context, *, outbox: Path, as_json: bool) -> None:
    """Say whether all is well.

    Exits 1 if an entry is parked or has been open for over a minute, or a watched project has a gap that
    has outlasted its grace. Exits 3 if the outbox cannot be read.
    """
    with inspecting(outbox) as queries, queries.snapshot():
        running = has_driver(outbox)
        problems, warnings, calm, projects = diagnose(queries, outbox, running=running)
        counts, oldest, upstream = queries.counts(), queries.oldest(), queries.setting("upstream")
        confirmed_at = queries.last_time(State.CONFIRMED)
        paused = queries.is_paused()

    if as_json:
        report = {
            "ok": not problems,
            "running": running,
            "paused": paused,
            "outbox": str(outbox),
            "upstream": upstream,
            "counts": counts,
            "oldest_open": describe(oldest) if oldest else None,
            "last_confirmed_at": timestamp(confirmed_at),
            "problems": [problem._asdict() for problem in problems],
            "warnings": warnings,
            "projects": list(map(_describe, projects)),
        }
        click.echo(as_json_text(report))
    else:
        for problem in problems:
            what, cause, advice = map(printable, problem)
            click.echo(f"NOT OK: {what}.\n  Why: {cause}\n  Do:  {advice}")
        for warning in warnings:
            click.echo(f"Warning: {printable(warning)}.")
        if not problems:
            click.echo(f"Otherwise, {calm}." if warnings else f"OK: {calm}.")
        rows = [
            ["Proxy", f"{'running' if running else 'not running'}, upstream {upstream or 'not set'}"],
            ["Outbox", str(outbox)],
            ["Entries", ", ".join(f"{count} {state}" for state, count in counts.items() if count) or "none"],
            ["Last confirmed", f"{age(confirmed_at)} ago" if confirmed_at else "never"],
        ]
        if oldest:
            why = f": {oldest.cause}" if oldest.cause and not problems else ""
            rows.append(
                ["Oldest open", f"entry {oldest.id}, {oldest.state} for {age(oldest.created_at)}{why}"]
            )
        rows += [[f"Watch {each.namespace}", _standing(each)] for each in projects]
        click.echo(table(rows))
    ctx.exit(1 if problems else 0)


def _standing(project: Watched) -> str:
    when = f", {age(project.census_at)} ago" if project.census_at else ""
    census = f"{project.reason}{when}"
    if project.no_verdict:
        return f"no verdict; the last census found {census}" if project.census_at else "no verdict"
    return f"{census}; {project.overdue:,} overdue" if project.gaps else census


def _describe(project: Watched) -> dict[str, object]:
    return {
        "namespace": project.namespace,
        "verdict": "UNVERIFIED" if project.no_verdict else project.verdict,
        "reason": project.no_verdict or project.reason,
        "round_at": timestamp(project.round_at),
        "census_at": timestamp(project.census_at),
        "statuses": dict(project.statuses),
        "gaps": project.gaps,
        "overdue": project.overdue,
        "first_gaps": [
            {"tick": tick, "status": status, "key": key, "since": timestamp(since), "overdue": is_overdue}
            for tick, status, key, since, is_overdue in project.first_gaps
        ],
        "not_filled": project.not_filled,
    }
