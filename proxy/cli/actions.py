"""`outbox retry`, `outbox discard` and `outbox ack`."""

import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import click

from outbox import retention as bounds
from outbox.errors import OutboxError
from outbox.locks import beside, has_driver
from outbox.queries import Filter
from outbox.reader import NoOutbox
from proxy.cli import values
from proxy.cli.access import operator_credential, outbox_secret, with_guard
from proxy.cli.config import all_of, setting, with_outbox
from proxy.cli.entries import with_filter
from proxy.cli.output import CannotTell, Failure, as_json_text, describe, editing, json_option, table
from proxy.text import count_of, printable

if TYPE_CHECKING:
    from proxy.engine.actions import Done

_ROWS_SHOWN = 20
_BODIES_KEPT = "`duckbrain-proxy outbox show ID` still has each body."

_choosing = all_of(
    [
        click.argument("ids", metavar="[ID]...", nargs=-1, type=values.ENTRY_ID),
        click.option("--all", "everything", is_flag=True, help="Every entry that it can apply to."),
        with_outbox,
        json_option,
    ]
)


@click.command()
@click.option(
    "--force", is_flag=True, help="Send without proof of absence, or over a later write to the key."
)
# Not a setting: a key that is there for other commands must not replace callers' credentials.
@click.option("--api-key-file", type=values.PATH, help="Give the entries this key in place of their own.")
@with_guard
@_choosing
@with_filter
def retry(
    *,
    ids: tuple[int, ...],
    wanted: Filter,
    everything: bool,
    force: bool,
    api_key_file: Path | None,
    max_body: int,
    no_guard: bool,
    outbox: Path,
    as_json: bool,
) -> None:
    """Put entries back on their way.

    A parked entry resumes where it was, so one that may be in DuckBrain is looked for before any resend.
    Filters take parked and open entries, and rejected ones too with --api-key-file, --named-by or
    --state rejected.
    Exits 1 if an entry had to be left.
    """
    from proxy.engine import actions

    matching = _checked_filter(ids, wanted, everything)
    credential = operator_credential(api_key_file) if api_key_file else ()
    with editing(outbox, secret=outbox_secret()) as database:
        action = actions.retry(
            database, force=force, credential=credential, max_body=max_body, guard=not no_guard
        )
        done = actions.apply(database, action, ids=ids or None, wanted=matching)
        if database.edits.is_paused():
            next_up = "Delivery is paused; `duckbrain-proxy outbox resume` lets them go."
        elif has_driver(outbox):
            next_up = "The running proxy takes them from here; `duckbrain-proxy status` shows how it goes."
        else:
            next_up = "No proxy is running; `duckbrain-proxy serve` will deliver them."
    _report(done, action.past, next_up, as_json=as_json)


@click.command()
@click.option("--reason", type=values.TEXT, required=True, help="Why; kept in each entry's history.")
@_choosing
@with_filter
def discard(
    *, ids: tuple[int, ...], wanted: Filter, everything: bool, reason: str, outbox: Path, as_json: bool
) -> None:
    """Give up open or parked entries.

    Their bodies are kept until they are pruned, and nothing is removed from DuckBrain. Exits 1 if an
    entry had to be left.
    """
    from proxy.engine import actions

    matching = _checked_filter(ids, wanted, everything)
    try:
        action = actions.discard(reason)
    except ValueError as error:
        raise click.BadParameter(str(error), param_hint="--reason") from None
    with editing(outbox) as database:
        done = actions.apply(database, action, ids=ids or None, wanted=matching)
    _report(done, action.past, _BODIES_KEPT, as_json=as_json)


@click.command()
@_choosing
@with_filter
def ack(*, ids: tuple[int, ...], wanted: Filter, everything: bool, outbox: Path, as_json: bool) -> None:
    """Accept that writes were refused or lost, so that `status` stops naming them.

    Nothing is sent, and the bodies are kept until they are pruned. Filters take refused entries, and lost
    ones too with --named-by or --state confirmed. Exits 1 if an entry had to be left.
    """
    from proxy.engine import actions

    matching = _checked_filter(ids, wanted, everything)
    action = actions.acknowledge()
    with editing(outbox) as database:
        done = actions.apply(database, action, ids=ids or None, wanted=matching)
    _report(done, action.past, _BODIES_KEPT, as_json=as_json)


def _checked_filter(ids: Sequence[int], wanted: Filter, everything: bool) -> Filter | None:
    """None if the ids alone say which entries. Beside ids, states leave any entry that has moved on."""
    # An empty prefix, as from an unset shell variable, would match everything.
    given = wanted._replace(key_prefix=wanted.key_prefix or None)
    is_filtered = given != Filter()
    if ids and (given._replace(states=()) != Filter() or everything):
        raise click.UsageError("give entry ids or filters, not both; only --state can go with ids")
    if not (ids or is_filtered or everything):
        raise click.UsageError("say which entries: their ids, a filter such as --state parked, or --all")
    return wanted if is_filtered or everything else None


def _report(done: "Done", verb: str, next_up: str, *, as_json: bool) -> None:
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


# `outbox pause`, `resume`, `prune` and `backup`: the commands for the outbox as a whole.


def _set_paused(outbox: Path, paused: bool, *, as_json: bool) -> None:
    from proxy.engine.actions import set_paused

    with editing(outbox) as database:
        result = set_paused(database, paused)
    meanwhile = " Writes are recorded and answered with 503 until `duckbrain-proxy outbox resume`."
    click.echo(as_json_text(result._asdict()) if as_json else result.sentence + meanwhile * paused)


@click.command()
@with_outbox
@json_option
def pause(*, outbox: Path, as_json: bool) -> None:
    """Stop delivering, also across restarts.

    Writes are still recorded, and callers get 503 at once. POSTs already in flight are not recalled.
    """
    _set_paused(outbox, True, as_json=as_json)


@click.command()
@with_outbox
@json_option
def resume(*, outbox: Path, as_json: bool) -> None:
    """Deliver again after a pause."""
    _set_paused(outbox, False, as_json=as_json)


@click.command()
@setting(
    "--retention",
    type=values.DURATION,
    help="Keep finished entries and their records this long.  [default: as serve had it]",
)
@setting("--max-size", type=values.SIZE, help="Prune down to this size.  [default: as serve had it]")
@with_outbox
@json_option
def prune(*, retention: float | None, max_size: int | None, outbox: Path, as_json: bool) -> None:
    """Remove finished entries that are past the bounds, now.

    Open and parked entries are never removed.
    """
    from outbox.retention import prune_some
    from proxy.duckbrain.lines import line_of

    with editing(outbox) as database:
        served, before = bounds.remembered(database.edits), sum(database.edits.counts().values())
        wanted = bounds.Bounds(retention or served.retention, max_size or served.max_size)
        while database.commit_one(partial(prune_some, bounds=wanted, now=time.time(), line_of=line_of)):
            database.give_way()
        database.shrink()
        kept, size = sum(database.edits.counts().values()), database.edits.bytes_in_use()
    pruned = max(before - kept, 0)
    if as_json:
        click.echo(as_json_text({"pruned": pruned, "kept": kept, "bytes": size}))
    else:
        click.echo(f"Pruned {count_of(pruned)}, and kept {kept} in {size / 2**20:.1f} MiB.")


@click.command()
@click.argument("file", type=values.PATH)
@with_outbox
@json_option
def backup(*, file: Path, outbox: Path, as_json: bool) -> None:
    """Copy the outbox to the new file FILE, consistently, while it may be in use."""
    from outbox.backup import back_up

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
