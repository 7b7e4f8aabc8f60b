"""`recover`, and `verify`, which is the same check without the repair of files and the copy."""

import time
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path

import click

from outbox.entry import Headers
from outbox.records import COPIES, Expected, Records
from proxy import inputs
from proxy.cli import options
from proxy.cli.options import ACCESS, ValueType, command, json_option, option
from proxy.cli.output import EXIT_STATUS, as_json_text, editing, inspecting, run_with_progress
from proxy.health.diagnosis import name_of
from proxy.settings import Config
from proxy.text import counted

_force_option = option("--force", help="Take a record for gone although it may be elsewhere.")


@command(options.NAMESPACE, "store", "no_copy", *ACCESS)
@click.argument("names", metavar="[ID]...", nargs=-1, type=ValueType(inputs.TEXT))
@option("--apply", help="Carry the plan out.")
@option("--write-off", help="Accept what is amiss with these records, or in -n.")
@_force_option
@json_option
def recover(
    config: Config, names: Sequence[str], apply: bool, write_off: bool, force: bool, as_json: bool
) -> None:
    """Find what DuckBrain has lost or can't read, and print a plan. With --apply, repair and restore.

    An ID is an entry's or a memory's. Naming a record says that it is lost and not deleted: it is then
    restored even if it was unclear or written off, and no other record is.

    Exit status: 1 if a record is lost, 3 if the evidence is incomplete.
    """
    with inspecting(config["outbox"]) as queries:
        named = [_named(queries.records, name, config.flags.get("namespace")) for name in names]
        copy = apply and not config["no_copy"] and queries.setting(COPIES) != 0
    if write_off:
        _write_off(config, named, as_json=as_json)
    else:
        _check(config, named=named, copy=copy, repairs=not named, apply=apply, force=force, as_json=as_json)


@command(options.NAMESPACE, "store", *ACCESS)
@option("--apply", help="Restore lost records, as `recover --apply` does.")
@option("--since", kind=inputs.DURATION, help="Only records confirmed or copied within this time.")
@_force_option
@json_option
def verify(config: Config, apply: bool, since: float | None, force: bool, as_json: bool) -> None:
    """Report the records that DuckBrain has lost or holds twice.

    Exit status: 1 if a record is lost, 3 if the evidence is incomplete.
    """
    with inspecting(config["outbox"]):
        pass
    _check(config, since=time.time() - since if since else 0, apply=apply, force=force, as_json=as_json)


def _named(records: Records, name: str, namespace: str | None) -> Expected:
    record = records.called(name)
    if record is None or namespace not in (None, record.namespace):
        where = f" in {namespace}" if namespace else ""
        raise click.UsageError(
            f"{name!r} names no record{where}; give the id of a confirmed entry or a memory"
        )
    return record


def _write_off(config: Config, named: list[Expected], *, as_json: bool) -> None:
    namespace = config.flags.get("namespace", "")
    if not (named or namespace):
        raise click.UsageError(
            "say which records to write off: their ids, or -n for all that are amiss there"
        )
    from proxy.engine import actions

    with editing(config["outbox"]) as database:
        done = actions.write_off(database, named or database.edits.records.amiss(namespace))
        uncopied = 0 if named else actions.write_off_uncopied(database, namespace)
    left = sorted({each.memory_id for each in named} - {each.memory_id for each in done})
    if as_json:
        click.echo(as_json_text({"written_off": [each.memory_id for each in done], "left": left}))
    else:
        undo = " `duckbrain-proxy recover ID --apply` still restores a lost one." if done else ""
        rest = f" No check has found anything amiss with {counted(len(left), 'other')}." if left else ""
        click.echo(f"Wrote off {counted(len(done) + uncopied, 'record')}.{undo}{rest}")
    click.get_current_context().exit(1 if left else 0)


def _check(
    config: Config,
    *,
    named: Sequence[Expected] = (),
    since: float = 0.0,
    copy: bool = False,
    repairs: bool = False,
    apply: bool,
    force: bool,
    as_json: bool,
) -> None:
    from proxy.cli.losses import render
    from proxy.duckbrain.failures import NoVerdict, or_no_verdict
    from proxy.recovery.report import make_report, summary
    from proxy.recovery.run import RecoveryResult
    from proxy.recovery.survey import Scope, Survey
    from proxy.session import recovering

    ctx, namespace = click.get_current_context(), config.flags.get("namespace")
    config.credential()  # a bad key file is told even if nothing matches
    chosen = {namespace, *(each.namespace for each in named)} - {None}
    scope = Scope(tuple(sorted(map(str, chosen))), frozenset(each.id for each in named), since, force, copy)

    @cache
    def key_and_store(namespace: str) -> tuple[Headers, Path | None]:
        own = config.of_namespace(namespace)
        return own.credential(), own["store"]

    async def run(progress: Callable[[str], None]) -> RecoveryResult:
        try:
            with or_no_verdict():
                async with recovering(config.access(), key_and_store, progress, repairs=repairs) as recovery:
                    return await recovery.run(scope, apply=apply)
        except NoVerdict as error:
            return RecoveryResult([Survey("", unverified=error)])

    outcome = run_with_progress(str(ctx.command.name), run)
    if as_json:
        click.echo(as_json_text(make_report(outcome)))
    else:
        narrowing = [*map(name_of, named), *(["-n", namespace] if namespace else []), *["--force"] * force]
        flags = config.flags_to_repeat("outbox", "api", "api_key_file", "upstream_host", "store")
        click.echo(render(outcome, flags, narrowing=narrowing, applied=apply))
    ctx.exit(EXIT_STATUS[summary(outcome)["verdict"]])
