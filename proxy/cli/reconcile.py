"""`reconcile` and `check`."""

import shlex
import sys
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import click

from proxy.cli import values
from proxy.cli.access import access_from, with_access
from proxy.cli.config import ARGUMENTS, CommandWithArguments, F, all_of, setting
from proxy.cli.garbage import collect_every
from proxy.cli.output import EXIT_STATUS, as_json_text, json_option
from proxy.cli.projects import chosen_projects, with_keys, with_ledger
from proxy.health.words import printable
from proxy.reconcile.project import Filling

if TYPE_CHECKING:
    from proxy.reconcile.run import Run

_WORTH_SHOWING = ("planned", "backfilled", "false_claims", "warnings")


def _with_options(command: F) -> F:
    options = [
        with_keys,
        with_ledger,
        setting("--strict", is_flag=True, help="Fail on a duplicated or store-only tick too."),
        setting("--max-writes", type=values.LIMIT, help="Refuse a plan with more writes than this."),
        click.option(
            "--create-namespace", is_flag=True, help="Backfill a namespace that does not exist yet."
        ),
        click.option("--fill-idle", is_flag=True, help="Write a marked stub for each tick that never ran."),
        click.option("--all-attributes", is_flag=True, help="Send attributes that may blind the namespace."),
        click.option("--force", is_flag=True, help="Rebuild a tick although its real narration may be had."),
        json_option,
        with_access,
    ]
    return all_of(options)(command)


@click.command(cls=CommandWithArguments)
@click.option("--apply", is_flag=True, help="Fill the gaps.")
@_with_options
@click.pass_context
def reconcile(ctx: click.Context, /, *, apply: bool, **_: Any) -> None:
    """Find the ticks of a ledger that DuckBrain has no narration of, and with --apply fill them.

    Exit status: 1 if a backfill failed, 2 if the plan was refused, 3 if there is no verdict.
    """
    runs = _run(ctx, apply=apply)
    _report(ctx, runs)
    if any(run.failed for run in runs):
        ctx.exit(1)
    ctx.exit(2 if any(run.refused for run in runs) else 3 if any(run.no_verdict for run in runs) else 0)


@click.command(cls=CommandWithArguments)
@_with_options
@click.pass_context
def check(ctx: click.Context, /, **_: Any) -> None:
    """Say whether every tick of a ledger has its narration in DuckBrain. It writes nothing.

    Exit status: 0 VERIFIED, 1 FAILED, 3 UNVERIFIED.
    """
    verdict = _report(ctx, _run(ctx, apply=False))
    click.secho(f"VERDICT: {verdict}", bold=True, err=_wants_json(ctx))
    ctx.exit(EXIT_STATUS[verdict])


def _run(ctx: click.Context, *, apply: bool) -> list["Run"]:
    projects, access = chosen_projects(ctx), access_from(ctx.params)
    filling = Filling(**{name: ctx.params[name] for name in Filling._fields})

    import asyncio

    from proxy.cli.progress import progress_line
    from proxy.cli.session import reconcile_fleet, silence_logs

    silence_logs()
    # A census makes millions of objects and frees few, so collecting at the usual pace costs a third of it.
    collect_every(2_000_000)
    with progress_line("project" if projects[1:] else projects[0][0].name) as progress:
        return asyncio.run(reconcile_fleet(projects, access, filling, apply=apply, progress=progress))


def _wants_json(ctx: click.Context) -> bool:
    return bool(ctx.params["as_json"]) or not sys.stdout.isatty()


def _report(ctx: click.Context, runs: list["Run"]) -> str:
    """Prints the runs, and gives the worst of their verdicts."""
    from proxy.cli.findings import in_a_line, render, summary
    from proxy.reconcile.report import make_report
    from proxy.reconcile.run import Verdict

    reports = [make_report(run, strict=ctx.params["strict"]) for run in runs]
    verdict: str = max((report["verdict"] for report in reports), key=list(Verdict).index)
    is_fleet = len(runs) > 1 or not (ctx.params["namespace"] or ctx.params["project"])
    if not _wants_json(ctx):
        for run, report in zip(runs, reports, strict=True):
            # In a fleet, the table says all that there is to say of a project where all is well.
            if not is_fleet or report["verdict"] != "VERIFIED" or any(map(report.get, _WORTH_SHOWING)):
                click.echo(render(report, next_command=_next_command(ctx, run)))
        if is_fleet:
            click.echo(summary(reports))
        return verdict
    click.echo(_as_json({"verdict": verdict, "projects": reports} if is_fleet else reports[0]))
    # A CI log shows both streams, and nobody finds the cause of a failure in a line of JSON.
    for run, report in zip(runs, reports, strict=True):
        if run.refused or (run.no_verdict and ctx.params.get("apply")):
            click.echo(
                printable(f"{report['project']}: nothing was written: {run.refused or run.no_verdict}"),
                err=True,
            )
        elif (
            run.no_verdict
            or run.failed
            or run.plan.left
            or (ctx.command is check and report["verdict"] != "VERIFIED")
        ):
            click.echo(in_a_line(report), err=True)
    if is_fleet:
        click.echo(summary(reports), err=True)
    return verdict


def _as_json(report: object) -> str:
    """orjson is ten times as fast on a long report, but cannot escape what a terminal must not get."""
    import orjson

    with suppress(TypeError, UnicodeDecodeError):
        return orjson.dumps(report).decode("ascii")
    return as_json_text(report)


def _next_command(ctx: click.Context, run: "Run") -> str | None:
    arguments = [each for each in ctx.meta[ARGUMENTS] if each != "--apply"]
    if run.project.owners or not ctx.params["namespace"]:
        arguments += [] if ctx.params["project"] else ["--project", run.project.name]
    if run.advice:
        return shlex.join(["duckbrain-proxy", ctx.command.name or "", *arguments, *run.advice])
    writes, most = len(run.plan.backfills), ctx.params["max_writes"]
    if run.written and not run.failed:
        return shlex.join(
            ["duckbrain-proxy", "check", *(each for each in arguments if each != "--create-namespace")]
        )
    if run.census is None or not (writes or run.plan.resumed):
        return None
    if not run.census.evidence.served.exists and not ctx.params["create_namespace"]:
        arguments.append("--create-namespace")
    if most is not None and writes > most:
        arguments += ["--max-writes", str(writes)]
    return shlex.join(["duckbrain-proxy", "reconcile", *arguments, "--apply"])
