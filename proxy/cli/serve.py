"""`serve`."""

from pathlib import Path
from typing import Any

import click

from outbox.bounds import Bounds
from outbox.errors import OutboxError
from proxy.cli import values
from proxy.cli.access import outbox_secret, policy_from, with_delivery
from proxy.cli.alerting import chosen_checking, chosen_invocation, chosen_notify, with_alerting
from proxy.cli.config import setting, with_outbox
from proxy.cli.garbage import collect_every
from proxy.cli.output import Failure
from proxy.cli.watches import chosen_watches, with_watch
from proxy.duckbrain.address import Address
from proxy.server.settings import Endpoint, Settings

_DEFAULTS = Settings(Path())


@click.command()
@setting(
    "--upstream", type=values.ADDRESS, default=str(_DEFAULTS.upstream), help="DuckBrain's URL, or unix:PATH."
)
@setting(
    "--listen", type=values.ENDPOINT, default=str(_DEFAULTS.listen), help="Where callers reach the proxy."
)
@with_outbox
@with_delivery
@setting(
    "--retention",
    type=values.DURATION,
    default=f"{_DEFAULTS.bounds.retention / 86400:g}d",
    help="How long finished entries are kept.",
)
@setting(
    "--max-size",
    type=values.SIZE,
    default=f"{_DEFAULTS.bounds.max_size / 2**30:g}GiB",
    help="The size of the outbox at which finished entries are pruned, and at last writes are refused.",
)
@setting(
    "--allowed-host", type=values.HOST, multiple=True, help="A Host to accept beside loopback. Repeatable."
)
@setting("--rebind", is_flag=True, help="Deliver unfinished entries to this upstream, though it has changed.")
@setting(
    "--admin-token",
    type=values.TOKEN,
    show_default=False,
    help="Opens the page, with content, to whoever has it. Other users can read a flag: prefer the variable.",
)
@with_alerting
@with_watch
@click.pass_context
def serve(
    ctx: click.Context,
    /,
    *,
    upstream: Address,
    listen: Endpoint,
    outbox: Path,
    retention: float,
    max_size: int,
    upstream_host: str | None,
    allowed_host: tuple[str, ...],
    rebind: bool,
    admin_token: str | None,
    **options: Any,
) -> None:
    """Run the proxy in front of a DuckBrain.

    Each flag can also be given as DUCKBRAIN_PROXY_<FLAG>, or in the --config file.
    """
    import asyncio

    from proxy.cli.logs import configure_logs, flush_logs
    from proxy.server import run

    settings = Settings(
        outbox,
        upstream=upstream,
        listen=listen,
        policy=policy_from(options),
        bounds=Bounds(retention, max_size),
        upstream_host=upstream_host,
        allowed_hosts=allowed_host,
        rebind=rebind,
        watches=chosen_watches(ctx),
        admin_token=admin_token,
        notify=chosen_notify(ctx),
        checking=chosen_checking(ctx),
        invocation=chosen_invocation(ctx),
    )
    configure_logs()
    # At the usual pace, walking the requests in flight again and again takes a tenth of a busy proxy's time.
    collect_every(20_000)
    try:
        asyncio.run(run.serve(settings, secret=outbox_secret()))
    except (OutboxError, run.CannotServe) as error:
        raise Failure(str(error)) if flush_logs() else SystemExit(1) from None
