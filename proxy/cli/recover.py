"""`recover`, and `verify`, which is the same check without the repair of files and the copy."""

import time
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from outbox.entry import Headers
from outbox.records import Expected, Records
from proxy.cli import values
from proxy.cli.access import access_from, operator_credential, with_access
from proxy.cli.alerting import no_copy_option
from proxy.cli.config import CONFIG, all_of
from proxy.cli.output import EXIT_STATUS, as_json_text, collect_every, editing, inspecting, json_option
from proxy.cli.projects import settings_of, store_option
from proxy.duckbrain.address import parse_address
from proxy.health.diagnosis import COPIES, name_of
from proxy.text import counted

_shared = all_of(
    [
        click.option("-n", "--namespace", type=values.NAMESPACE, help="Only this namespace."),
        store_option(),
        click.option("--force", is_flag=True, help="Take a record for gone although it may be elsewhere."),
        json_option,
        with_access,
    ]
)


@click.command()
@click.argument("names", metavar="[ID]...", nargs=-1, type=values.TEXT)
@click.option("--apply", is_flag=True, help="Carry the plan out.")
@click.option("--write-off", is_flag=True, help="Accept what is amiss with these records, or in -n.")
@no_copy_option
@_shared
@click.pass_context
def recover(ctx: click.Context, /, *, names: Sequence[str], write_off: bool, no_copy: bool, **_: Any) -> None:
    """Find what DuckBrain has lost or can't read, and print a plan. With --apply, repair and restore.

    An ID is an entry's or a memory's. Naming a record says that it is lost and not deleted: it is then
    restored even if it was unclear or written off, and no other record is.

    Exit status: 1 if a record is lost, 3 if the evidence is incomplete.
    """
    with inspecting(ctx.params["outbox"]) as queries:
        named = [_named(Records(queries), name, ctx.params["namespace"]) for name in names]
        copies = not no_copy and queries.setting(COPIES) != 0
    if write_off:
        _write_off(ctx, named)
    else:
        _check(ctx, named=named, copy=copies and ctx.params["apply"], repairs=not named)


@click.command()
@click.option("--apply", is_flag=True, help="Restore lost records, as `recover --apply` does.")
@click.option("--since", type=values.DURATION, help="Only records confirmed or copied within this time.")
@_shared
@click.pass_context
def verify(ctx: click.Context, /, *, since: float | None, **_: Any) -> None:
    """Report the records that DuckBrain has lost or holds twice.

    Exit status: 1 if a record is lost, 3 if the evidence is incomplete.
    """
    _check(ctx, since=time.time() - since if since else 0)


for _option in (*recover.params, *verify.params):
    if isinstance(_option, click.Option) and _option.name == "api":
        _option.show_default = "the outbox's upstream"


def _named(records: Records, name: str, namespace: str | None) -> Expected:
    record = records.called(name)
    if record is None or namespace not in (None, record.namespace):
        where = f" in {namespace}" if namespace else ""
        raise click.UsageError(
            f"{name!r} names no record{where}; give the id of a confirmed entry or a memory"
        )
    return record


def _write_off(ctx: click.Context, named: list[Expected]) -> None:
    namespace = ctx.params["namespace"]
    if not (named or namespace):
        raise click.UsageError(
            "say which records to write off: their ids, or -n for all that are amiss there"
        )
    from proxy.engine import actions

    with editing(ctx.params["outbox"]) as database:
        done = actions.write_off(database, named or Records(database.edits).amiss(namespace))
        uncopied = 0 if named else actions.write_off_uncopied(database, namespace)
    left = sorted({each.memory_id for each in named} - {each.memory_id for each in done})
    if ctx.params["as_json"]:
        click.echo(as_json_text({"written_off": [each.memory_id for each in done], "left": left}))
    else:
        undo = " `duckbrain-proxy recover ID --apply` still restores a lost one." if done else ""
        rest = f" No check has found anything amiss with {counted(len(left), 'other')}." if left else ""
        click.echo(f"Wrote off {counted(len(done) + uncopied, 'record')}.{undo}{rest}")
    ctx.exit(1 if left else 0)


def _check(
    ctx: click.Context,
    *,
    named: Sequence[Expected] = (),
    since: float = 0.0,
    copy: bool = False,
    repairs: bool = False,
) -> None:
    params, access = ctx.params, access_from(ctx.params)
    operator_credential(params["api_key_file"])  # a bad key file is told even if nothing matches
    with inspecting(access.outbox) as queries:
        upstream = queries.setting("upstream")
    if upstream and ctx.get_parameter_source("api") is ParameterSource.DEFAULT:
        access = access._replace(api=parse_address(upstream))

    import asyncio

    from proxy.cli.losses import render
    from proxy.cli.output import progress_line
    from proxy.cli.session import recovering, silence_logs
    from proxy.duckbrain.failures import NoVerdict, or_no_verdict
    from proxy.recovery.report import make_report, summary
    from proxy.recovery.run import Outcome
    from proxy.recovery.survey import Scope, Survey

    chosen = {params["namespace"], *(each.namespace for each in named)} - {None}
    scope = Scope(tuple(sorted(chosen)), frozenset(each.id for each in named), since, params["force"], copy)

    @cache
    def key_and_store(namespace: str) -> tuple[Headers, Path | None]:
        own = settings_of(ctx, namespace)
        return operator_credential(own["api_key_file"]), own["store"]

    async def run(progress: Callable[[str], None]) -> Outcome:
        try:
            with or_no_verdict():
                async with recovering(access, key_and_store, progress, repairs=repairs) as recovery:
                    return await recovery.run(scope, apply=params["apply"])
        except NoVerdict as error:
            return Outcome([Survey("", unverified=error)])

    silence_logs()
    collect_every(2_000_000)
    with progress_line(str(ctx.command.name)) as progress:
        outcome = asyncio.run(run(progress))
    if params["as_json"]:
        click.echo(as_json_text(make_report(outcome)))
    else:
        narrowing = [*map(name_of, named), *(["-n", params["namespace"]] if params["namespace"] else [])]
        narrowing += ["--force"] * params["force"]
        click.echo(render(outcome, _common_flags(ctx), narrowing=narrowing, applied=params["apply"]))
    ctx.exit(EXIT_STATUS[summary(outcome)["verdict"]])


def _common_flags(ctx: click.Context) -> list[str]:
    """Those of this run that the next command needs too."""
    names = ("outbox", "api", "api_key_file", "upstream_host", "store")
    given = {
        name: ctx.params[name]
        for name in names
        if ctx.get_parameter_source(name) is ParameterSource.COMMANDLINE
    }
    given["config"] = ctx.meta.get(CONFIG)
    return [
        word for name, value in given.items() if value for word in (f"--{name.replace('_', '-')}", str(value))
    ]
