"""`outbox pause`, `resume`, `prune` and `backup`: the commands for the outbox as a whole."""

import time
from functools import partial
from pathlib import Path

import click

from outbox import bounds
from outbox.errors import OutboxError
from outbox.locks import beside
from outbox.reader import NoOutbox
from proxy.cli import values
from proxy.cli.config import setting, with_outbox
from proxy.cli.output import CannotTell, Failure, as_json_text, editing, json_option
from proxy.health.words import count_of, printable


def _set_paused(outbox: Path, paused: bool, *, as_json: bool) -> None:
    from proxy.operating.actions import set_paused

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
    from outbox.pruning import prune_some
    from proxy.delivery.lines import line_of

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
