"""`reconcile` and `check`."""

import json
import os
import shlex
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from outbox.errors import OutboxError
from proxy.cli import values
from proxy.cli.access import (
    Access,
    access_from,
    operator_credential,
    upstream_host_option,
    with_access,
    with_api,
)
from proxy.cli.config import ARGUMENTS, CommandWithArguments, F, all_of, setting
from proxy.cli.output import EXIT_STATUS, CannotTell, Failure, as_json_text, collect_every, json_option
from proxy.cli.projects import chosen_projects, store_option, with_keys, with_ledger
from proxy.reconcile.keys import Template, run_number
from proxy.reconcile.project import BOARD, Filling, Project
from proxy.text import counted, printable, timestamp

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

    from proxy.cli.output import progress_line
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


# `record`.


@click.command()
@click.argument("tick", type=values.TICK)
@with_keys
@click.option(
    "--content-file", type=values.PATH, help="The narration. Without it, or with -, standard input."
)
@click.option("--json", is_flag=True, expose_value=False, help="Print JSON, as it does anyway.")
@with_access
@click.pass_context
def record(ctx: click.Context, /, *, tick: int | str, content_file: Path | None, **options: Any) -> None:
    """Write the narration of one tick, given by number or run id, unless it has one, and print a receipt.

    It exits 0 only when this content is confirmed under the tick's key, so it can be run again.
    """
    if not (options["namespace"] or options["project"]):
        raise click.UsageError("give -n NAMESPACE, or --project NAME")
    (project, credential), *others = chosen_projects(ctx, needs_ledger=False)
    if others:
        raise click.UsageError("several projects share that namespace; choose one with --project")
    run_ids = {tick: run_number(tick)} if isinstance(tick, str) else {}
    number, policy = tick if isinstance(tick, int) else run_ids[tick], project.key_policy(run_ids)
    if not policy.keys(number):
        raise click.UsageError(f"give a --key-template with {'{run}' if run_ids else '{tick}'} for this tick")
    access = access_from(options)
    content = _read_content(content_file, limit=access.policy.max_body)

    import asyncio

    from proxy.cli.session import connect, silence_logs
    from proxy.duckbrain.failures import NoVerdict
    from proxy.reconcile.backfill import Narrated, NotRecorded, narrate

    async def run() -> Narrated:
        async with connect(access, credential) as session:
            reads = session.reads(project.namespace)
            return await narrate(number, content, policy, reads, session.writer, earlier=session.earlier)

    silence_logs()
    try:
        narration, is_new = asyncio.run(run())
    except NoVerdict as error:
        raise CannotTell(str(error)) from None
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


# `init`.

if TYPE_CHECKING:
    from proxy.reconcile.init import Found


@click.command()
@click.argument(
    "folders",
    metavar="DIR...",
    nargs=-1,
    required=True,
    type=click.Path(exists=True, file_okay=False, path_type=Path),
)
@click.option(
    "--output", type=values.PATH, help="Write the config to this new file, and not to standard output."
)
@store_option()
@with_api
@upstream_host_option
def init(*, folders: tuple[Path, ...], output: Path | None, **options: Any) -> None:
    """Find the repositories with a ledger below some folders, and print a config that describes them.

    It works out each one's namespace and keys from what DuckBrain holds, and writes nothing there.

    Exit status: 3 if no project could be settled.
    """
    if output and os.path.lexists(output):
        raise click.UsageError(f"{output} exists, and init overwrites nothing; give --output a new file")
    if output and not os.path.isdir(output.parent):  # noqa: PTH112 - it never raises
        raise click.UsageError(f"there is no folder {output.parent} to write {output.name} in")
    access = Access(options["api"], Path(), upstream_host=options["upstream_host"])
    credential = operator_credential(options["api_key_file"])

    import asyncio

    from proxy.cli.output import progress_line
    from proxy.cli.session import connect, silence_logs
    from proxy.duckbrain.failures import NoVerdict
    from proxy.reconcile.init import discover, find_repositories

    async def run() -> tuple[list["Found"], str]:
        async with connect(access, credential) as session:
            found = await discover(repositories, session.api.reads, store=options["store"], progress=progress)
            return found, await session.upstream()

    silence_logs()
    with progress_line("init") as progress:
        if not (repositories := find_repositories(folders, progress=progress)):
            raise click.UsageError(
                f"no repository below {', '.join(map(str, folders))} has {BOARD}/events.jsonl"
            )
        try:
            found, upstream = asyncio.run(run())
        except NoVerdict as error:
            raise CannotTell(str(error)) from None

    paths = {name: options[name] for name in ("api_key_file", "store") if options[name]}
    text = config_text(found, access, paths=paths, upstream=upstream).encode()
    if output:
        try:
            with output.open("xb") as file:
                file.write(text)
        except OSError as error:
            raise click.UsageError(f"cannot write {output}: {error.strerror}") from None
    else:
        click.echo(text, nl=False)
    for each in found:
        click.echo(printable(f"{each.name}: {_evidence(each)}"), err=True)
    if not (settled := sum(1 for each in found if each.setup)):
        raise CannotTell("no project could be settled")
    dry_run = shlex.join(["duckbrain-proxy", "reconcile", "--config", str(output or "FILE")])
    click.echo(
        printable(f"Settled {settled:,} of {counted(len(found), 'project')}. Next: {dry_run}"), err=True
    )


def config_text(found: Sequence["Found"], access: Access, *, paths: dict[str, Path], upstream: str) -> str:
    """A file that `check`, `reconcile` and `serve` take as it is."""
    lines = ["# Made by `duckbrain-proxy init`.", _setting("api", access.api)]
    if upstream:
        lines.append(_setting("upstream", upstream))
    else:
        lines.append("# That proxy does not say where DuckBrain is. For `serve`, add `upstream`.")
    lines += [_setting("upstream_host", access.upstream_host)] if access.upstream_host else []
    lines += (_setting(name, path.absolute()) for name, path in paths.items())
    for each in found:
        table = ["[[project]]", _setting("name", each.name), _setting("repo", each.folder)]
        if each.setup:
            table += _settings(each.setup.project)
        else:
            table.append(_setting("namespace", each.namespace or "NAMESPACE"))
            table = [f"# {printable(line)}" for line in table]
        lines += ["", f"# {printable(_evidence(each))}", *table]
    return "\n".join(lines) + "\n"


def _evidence(found: "Found") -> str:
    return found.setup.evidence if found.setup else f"not settled: {'; '.join(found.reasons)}"


def _settings(project: Project) -> Iterator[str]:
    yield _setting("namespace", project.namespace)
    if project.key_template:
        yield _setting("key_template", project.key_template.family(project.namespace))
    if project.accept:
        families = (_quoted(_accepted(each, project.namespace)) for each in project.accept)
        yield f"accept = [{', '.join(families)}]"
    if project.from_tick > 1:
        yield f"from_tick = {project.from_tick}"
    if project.key_prefix:
        yield from (_setting("match", "time"), _setting("key_prefix", project.key_prefix))
        if project.timezone:
            yield _setting("timezone", project.timezone)
        yield "# Its gaps are only reported. To have them filled, add a key_template for the backfills."


def _accepted(template: Template, namespace: str) -> str:
    ticks = template.ticks
    last = "" if ticks.stop == Template("", 0, "").ticks.stop else ticks[-1]
    return f"{template.family(namespace)}@{ticks[0]}-{last}"


def _setting(name: str, value: object) -> str:
    return f"{name} = {_quoted(str(value))}"


def _quoted(text: str) -> str:
    """A JSON string is a TOML string, once all that a terminal would act on is escaped."""
    quoted = json.dumps(text, ensure_ascii=False)
    return "".join(char if char.isprintable() else f"\\U{ord(char):08x}" for char in quoted)
