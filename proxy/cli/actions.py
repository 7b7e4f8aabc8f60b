"""The `outbox` commands that change it, with or without a running proxy.

`retry`, `discard` and `ack` are for chosen entries, and the others are for the outbox as a whole.
The page and the Python API call the same functions of the engine, so this module only chooses and prints.
"""

import time
from collections.abc import Callable, Sequence
from functools import partial, wraps
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from outbox import retention as bounds
from outbox.files import OutboxError, beside, has_leader
from outbox.reader import NoOutbox
from outbox.rows import Filter
from proxy import inputs
from proxy.cli.entries import with_filter
from proxy.cli.options import ValueType, command, json_option, option, setting
from proxy.cli.output import CannotTell, Failure, as_json_text, editing, table
from proxy.health.report import describe
from proxy.settings import Config, outbox_secret, read_key
from proxy.text import count_of, printable

if TYPE_CHECKING:
    from proxy.engine.actions import Applied

_ROWS_SHOWN = 20
_BODIES_KEPT = "`duckbrain-proxy outbox show ID` still has each body."


def _choosing(function: Callable[..., None]) -> Callable[..., None]:
    """Adds the ways to choose entries, and hands the command `ids` and `wanted`. Either may be None."""

    @click.argument("ids", metavar="[ID]...", nargs=-1, type=ValueType(inputs.ENTRY_ID))
    @option("--all", "everything", help="Every entry that it can apply to.")
    @json_option
    @with_filter
    @wraps(function)
    def chosen(*, ids: Sequence[int], wanted: Filter, everything: bool, **others: Any) -> None:
        # An empty prefix, as from an unset shell variable, would match everything.
        given = wanted._replace(key_prefix=wanted.key_prefix or None)
        is_filtered = given != Filter()
        # Beside ids, states leave any entry that has moved on.
        if ids and (given._replace(states=()) != Filter() or everything):
            raise click.UsageError("give entry ids or filters, not both; only --state can go with ids")
        if not (ids or is_filtered or everything):
            raise click.UsageError("say which entries: their ids, a filter such as --state parked, or --all")
        function(ids=ids or None, wanted=wanted if is_filtered or everything else None, **others)

    return chosen


@command("max_body", "no_guard")
@option("--force", help="Send without proof of absence, or over a later write to the key.")
# Not a setting: a key that is there for other commands must not replace callers' credentials.
@option("--api-key-file", kind=inputs.PATH, help="Give the entries this key in place of their own.")
@_choosing
def retry(config: Config, force: bool, api_key_file: Path | None, as_json: bool, **chosen: Any) -> None:
    """Put entries back on their way.

    A parked entry resumes where it was, so one that may be in DuckBrain is looked for before any resend.
    Filters take parked and open entries, and rejected ones too with --api-key-file, --named-by or
    --state rejected.
    Exits 1 if an entry had to be left.
    """
    from proxy.engine import actions

    outbox, credential = config["outbox"], read_key(api_key_file) if api_key_file else ()
    with editing(outbox, secret=outbox_secret()) as database:
        action = actions.retry(
            database,
            force=force,
            credential=credential,
            max_body=config["max_body"],
            guard=not config["no_guard"],
        )
        done = actions.apply(database, action, **chosen)
        if database.edits.is_paused():
            next_up = "Delivery is paused; `duckbrain-proxy outbox resume` lets them go."
        elif has_leader(outbox):
            next_up = "The running proxy takes them from here; `duckbrain-proxy status` shows how it goes."
        else:
            next_up = "No proxy is running; `duckbrain-proxy serve` will deliver them."
    _report(done, action.past, next_up, as_json=as_json)


@command()
@option("--reason", kind=inputs.TEXT, required=True, help="Why; kept in each entry's history.")
@_choosing
def discard(config: Config, reason: str, as_json: bool, **chosen: Any) -> None:
    """Give up open or parked entries.

    Their bodies are kept until they are pruned, and nothing is removed from DuckBrain. Exits 1 if an
    entry had to be left.
    """
    from proxy.engine import actions

    try:
        action = actions.discard(reason)
    except ValueError as error:
        raise click.BadParameter(str(error), param_hint="--reason") from None
    with editing(config["outbox"]) as database:
        done = actions.apply(database, action, **chosen)
    _report(done, action.past, _BODIES_KEPT, as_json=as_json)


@command()
@_choosing
def ack(config: Config, as_json: bool, **chosen: Any) -> None:
    """Accept that writes were refused or lost, so that `status` stops naming them.

    Nothing is sent, and the bodies are kept until they are pruned. Filters take refused entries, and lost
    ones too with --named-by or --state confirmed. Exits 1 if an entry had to be left.
    """
    from proxy.engine import actions

    action = actions.acknowledge()
    with editing(config["outbox"]) as database:
        done = actions.apply(database, action, **chosen)
    _report(done, action.past, _BODIES_KEPT, as_json=as_json)


def _report(done: "Applied", verb: str, next_up: str, *, as_json: bool) -> None:
    if as_json:
        left = [{"id": entry_id, "why": why} for entry_id, why in done.left]
        click.echo(as_json_text({verb: [describe(entry) for entry in done.changed], "left": left}))
    elif not (done.changed or done.left):
        click.echo("No entry matches.")
    else:
        click.echo(f"{verb.capitalize()} {count_of(len(done.changed))}{':' if done.changed else '.'}")
        if done.changed:
            shown = done.changed[:_ROWS_SHOWN]
            rows = [[str(e.id), e.state, e.namespace or "-", e.key, e.cause or ""] for e in shown]
            click.echo(table(rows, indent="  ") + _and_more(len(done.changed)))
            click.echo(next_up)
        if done.left:
            lines = (f"  {entry_id}: {printable(why)}" for entry_id, why in done.left[:_ROWS_SHOWN])
            click.echo("\n".join([f"Left {count_of(len(done.left))}:", *lines]) + _and_more(len(done.left)))
    if done.left:
        click.get_current_context().exit(1)


def _and_more(count: int) -> str:
    return f"\n  and {count - _ROWS_SHOWN} more; --json lists them all" if count > _ROWS_SHOWN else ""


def _set_paused(outbox: Path, paused: bool, *, as_json: bool) -> None:
    from proxy.engine.actions import set_paused

    with editing(outbox) as database:
        result = set_paused(database, paused)
    meanwhile = " Writes are recorded and answered with 503 until `duckbrain-proxy outbox resume`."
    click.echo(as_json_text(result._asdict()) if as_json else result.sentence + meanwhile * paused)


@command()
@json_option
def pause(config: Config, as_json: bool) -> None:
    """Stop delivering, also across restarts.

    Writes are still recorded, and callers get 503 at once. POSTs already in flight are not recalled.
    """
    _set_paused(config["outbox"], True, as_json=as_json)


@command()
@json_option
def resume(config: Config, as_json: bool) -> None:
    """Deliver again after a pause."""
    _set_paused(config["outbox"], False, as_json=as_json)


@command(
    setting(
        "retention", help="Keep finished entries and their records this long. By default, as `serve` did."
    ),
    setting("max_size", help="Prune down to this size. By default, as `serve` did.", default=None),
)
@json_option
def prune(config: Config, as_json: bool) -> None:
    """Remove finished entries that are past the bounds, now.

    Open and parked entries are never removed.
    """
    from proxy.duckbrain.lines import line_of

    retention, max_size = config.given("retention"), config.given("max_size")
    with editing(config["outbox"]) as database:
        served, before = bounds.remembered(database.edits), sum(database.edits.counts().values())
        wanted = bounds.Bounds(retention or served.retention, max_size or served.max_size)
        while database.commit_one(
            partial(bounds.prune_some, bounds=wanted, now=time.time(), line_of=line_of)
        ):
            database.give_way()
        database.shrink()
        kept, size = sum(database.edits.counts().values()), database.edits.bytes_in_use()
    pruned = max(before - kept, 0)
    if as_json:
        click.echo(as_json_text({"pruned": pruned, "kept": kept, "bytes": size}))
    else:
        click.echo(f"Pruned {count_of(pruned)}, and kept {kept} in {size / 2**20:.1f} MiB.")


@command()
@click.argument("file", type=ValueType(inputs.PATH))
@json_option
def backup(config: Config, file: Path, as_json: bool) -> None:
    """Copy the outbox to the new file FILE, consistently, while it may be in use."""
    from outbox.backup import back_up

    outbox = config["outbox"]
    try:
        counts = back_up(outbox, file)
    except OutboxError as error:
        raise (CannotTell if isinstance(error, NoOutbox) else Failure)(str(error)) from None
    if as_json:
        click.echo(as_json_text({"file": str(file), "counts": counts}))
        return
    click.echo(printable(f"Copied {count_of(sum(counts.values()))} to {file}."))
    secret = f"DUCKBRAIN_PROXY_SECRET or {beside(outbox, '.key')}"
    click.echo(printable(f"The secret that opens their credentials is not in it: keep {secret} too."))
