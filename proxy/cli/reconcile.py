"""`reconcile`, `check` and `record`: the commands that hold a ledger against DuckBrain's narrations."""

import shlex
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from outbox.files import OutboxError
from proxy import inputs
from proxy.cli import options
from proxy.cli.options import ACCESS, ARGUMENTS, ValueType, command, json_option, option, setting
from proxy.cli.output import EXIT_STATUS, Failure, as_json_text, run_with_progress
from proxy.reconcile.keys import run_number
from proxy.reconcile.project import Filling
from proxy.settings import Config
from proxy.text import timestamp

if TYPE_CHECKING:
    from proxy.cli.findings import Mode
    from proxy.reconcile.run import Run


_KEYS = (options.NAMESPACE, options.PROJECT, "key_template", "accept")
_census_command = command(
    *_KEYS,
    *("events", options.REPO, "store", options.TICKS, "from_tick", "strict"),
    *("match", "key_prefix", "timezone", "ignore_prefix"),
    setting("max_writes", help="Refuse a plan with more writes than this.", default=None, is_tuning=False),
    *ACCESS,
)


def _with_filling(function: Callable[..., None]) -> Callable[..., None]:
    for add in (
        json_option,
        option("--force", help="Rebuild a tick although its real narration may be had."),
        option("--all-attributes", is_tuning=True, help="Send attributes that may blind the namespace."),
        option("--fill-idle", is_tuning=True, help="Write a marked stub for each tick that never ran."),
        option("--create-namespace", help="Backfill a namespace that does not exist yet."),
    ):
        function = add(function)
    return function


@_census_command
@option("--apply", help="Fill the gaps.")
@_with_filling
@click.pass_context
def reconcile(ctx: click.Context, /, *, apply: bool, **_: Any) -> None:
    """Find the ticks of a ledger that DuckBrain has no narration of, and with --apply fill them.

    Exit status: 1 if a backfill failed, 2 if the plan was refused, 3 if there is no verdict.
    """
    runs = _run(ctx, apply=apply)
    _report(ctx, runs, "apply" if apply else "dry run")
    statuses = [1 if run.failed else 2 if run.refused else 3 if run.no_verdict else 0 for run in runs]
    del runs  # or the garbage collector walks through every census once more as the command ends
    ctx.exit(min(filter(None, statuses), default=0))


@_census_command
@_with_filling
@click.pass_context
def check(ctx: click.Context, /, **_: Any) -> None:
    """Say whether every tick of a ledger has its narration in DuckBrain. It writes nothing.

    Exit status: 0 VERIFIED, 1 FAILED, 3 UNVERIFIED.
    """
    verdict = _report(ctx, _run(ctx, apply=False), "check")
    click.secho(f"VERDICT: {verdict}", bold=True, err=_wants_json(ctx))
    ctx.exit(EXIT_STATUS[verdict])


def _run(ctx: click.Context, *, apply: bool) -> list["Run"]:
    from proxy.session import reconcile_fleet

    config: Config = ctx.params["config"]
    projects, access = config.chosen_projects(), config.access()
    chosen = ctx.params | {"max_writes": config.given("max_writes"), "max_body": config["max_body"]}
    filling = Filling(**{name: chosen[name] for name in Filling._fields})
    return run_with_progress(
        "project" if projects[1:] else projects[0][0].name,
        lambda progress: reconcile_fleet(projects, access, filling, apply=apply, progress=progress),
    )


def _wants_json(ctx: click.Context) -> bool:
    return bool(ctx.params["as_json"]) or not sys.stdout.isatty()


def _report(ctx: click.Context, runs: list["Run"], mode: "Mode") -> str:
    """Prints the runs, and gives the worst of their verdicts."""
    from proxy.cli.findings import conclusion, for_a_log, for_a_terminal, gaps_planned
    from proxy.reconcile.census import RunVerdict
    from proxy.reconcile.report import make_report

    config: Config = ctx.params["config"]
    flags, reports = config.flags_to_repeat("outbox"), []
    for run in runs:
        has_key = "api_key_file" not in config.flags and bool(
            config.of_namespace(run.project.namespace).key_file()
        )
        reports.append(make_report(run, flags=flags, has_key=has_key, strict=config["strict"]))
    verdict: str = max((report["verdict"] for report in reports), key=list(RunVerdict).index)
    is_fleet = len(runs) > 1 or not config.flags.keys() & {"namespace", "project"}

    next_commands = {run.project.name: line for run in runs if (line := _next_command(ctx, run))}
    # A dry run ends with the commands that fill its gaps. One does, unless a project needs more flags.
    fillable = [each["project"] for each in reports if mode == "dry run" and gaps_planned(each)]
    fill_commands = [next_commands.pop(name) for name in fillable if name in next_commands]
    if is_fleet and not any(_flags_to_apply(ctx, run) for run in runs):
        fill_commands = [shlex.join(["duckbrain-proxy", "reconcile", *ctx.meta[ARGUMENTS], "--apply"])]
    restore = None
    if any(run.has_loss for run in runs):
        # Without -n, so that a namespace which was deleted on purpose stays deleted.
        access = config.flags_to_repeat("outbox", "api", "api_key_file", "upstream_host", "store")
        restore = shlex.join(["duckbrain-proxy", "recover", "--apply", *access])
    ending = list(conclusion(reports, mode, fill_commands, restore))
    if _wants_json(ctx):
        click.echo(_as_json({"verdict": verdict, "projects": reports} if is_fleet else reports[0]))
        for line in for_a_log(reports, mode, is_fleet=is_fleet) + ending:
            click.echo(line, err=True)
    else:
        parts = for_a_terminal(reports, mode, is_fleet=is_fleet, next_commands=next_commands)
        click.echo("\n".join(parts + ending).rstrip())
    return verdict


def _as_json(report: object) -> str:
    """orjson is ten times as fast on a long report, but cannot escape what a terminal must not get."""
    import orjson

    with suppress(TypeError, UnicodeDecodeError):
        return orjson.dumps(report).decode("ascii")
    return as_json_text(report)


def _next_command(ctx: click.Context, run: "Run") -> str | None:
    config: Config = ctx.params["config"]
    arguments = [each for each in ctx.meta[ARGUMENTS] if each != "--apply"]
    if run.project.owners or "namespace" not in config.flags:
        arguments += [] if "project" in config.flags else ["--project", run.project.name]
    if run.advice:
        return shlex.join(["duckbrain-proxy", ctx.command.name or "", *arguments, *run.advice])
    if run.has_loss:  # the whole report ends with one command for that
        return None
    if run.written and not run.failed:
        return shlex.join(
            ["duckbrain-proxy", "check", *(each for each in arguments if each != "--create-namespace")]
        )
    flags = _flags_to_apply(ctx, run)
    has_just_failed = ctx.params.get("apply") and not flags
    if has_just_failed or not (run.plan.backfills or run.plan.resumed):
        return None
    return shlex.join(["duckbrain-proxy", "reconcile", *arguments, *flags, "--apply"])


def _flags_to_apply(ctx: click.Context, run: "Run") -> list[str]:
    """Those without which `--apply` would refuse the plan."""
    flags, writes, most = [], len(run.plan.backfills), ctx.params["config"].given("max_writes")
    if writes and run.census and not (run.census.evidence.served.exists or ctx.params["create_namespace"]):
        flags.append("--create-namespace")
    if most is not None and writes > most:
        flags += ["--max-writes", str(writes)]
    return flags


@command(*_KEYS, *ACCESS)
@click.argument("tick", type=ValueType(inputs.TICK))
@option("--content-file", kind=inputs.PATH, help="The narration. Without it, or with -, standard input.")
@option("--json", expose_value=False, help="Print JSON, as it does anyway.")
def record(config: Config, tick: int | str, content_file: Path | None) -> None:
    """Write the narration of one tick, given by number or run id, unless it has one, and print a receipt.

    It exits 0 only when this content is confirmed under the tick's key, so it can be run again.
    """
    if not config.flags.keys() & {"namespace", "project"}:
        raise click.UsageError("give -n NAMESPACE, or --project NAME")
    (project, credential), *others = config.chosen_projects(needs_ledger=False)
    if others:
        raise click.UsageError("several projects share that namespace; choose one with --project")
    run_ids = {tick: run_number(tick)} if isinstance(tick, str) else {}
    number, policy = tick if isinstance(tick, int) else run_ids[tick], project.key_policy(run_ids)
    if not policy.keys(number):
        raise click.UsageError(f"give a --key-template with {'{run}' if run_ids else '{tick}'} for this tick")
    access = config.access()
    content = _read_content(content_file, limit=access.policy.max_body)

    from proxy.reconcile.backfill import Narrated, NotRecorded, narrate
    from proxy.session import connect

    async def run(_: object) -> Narrated:
        async with connect(access, credential) as session:
            return await narrate(number, content, policy, session.guard(project))

    try:
        narration, is_new = run_with_progress("record", run)
    except (NotRecorded, OutboxError) as error:
        raise Failure(str(error)) from None
    receipt = {"key": narration.key, "id": narration.id, "time": timestamp(narration.time)}
    click.echo(as_json_text({"namespace": project.namespace, "tick": number, **receipt, "written": is_new}))


def _read_content(path: Path | None, *, limit: int) -> str:
    from proxy.duckbrain.files import as_utf8

    path = None if path == Path("-") else path
    where, most = path or "standard input", 4 * limit + 4  # UTF-32 takes four bytes for one
    try:
        if path:
            with path.open("rb") as file:
                data = file.read(most + 1)
        elif sys.stdin is None or sys.stdin.isatty():
            raise click.UsageError("give --content-file FILE, or pipe the narration in")
        else:
            data = sys.stdin.buffer.read(most + 1)
        if len(data) > most:
            raise click.UsageError(
                f"the narration in {where} is over the limit of {limit} bytes (--max-body)"
            )
        content = as_utf8(data).decode()
    except OSError as error:
        raise click.UsageError(f"cannot read {where}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise click.UsageError(f"the narration in {where} is not UTF-8 or UTF-16 text") from None
    if not content.strip():
        raise click.UsageError(f"the narration in {where} is empty")
    return content
