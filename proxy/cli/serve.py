"""`serve`."""

import os
from pathlib import Path
from typing import Any

import click

from outbox.errors import OutboxError
from proxy.cli import values
from proxy.cli.config import ENV_PREFIX, setting, with_outbox
from proxy.cli.output import Failure
from proxy.delivery.policy import Policy
from proxy.duckbrain.address import Address
from proxy.server.settings import Endpoint, Settings

_DEFAULTS = Settings(Path())
_POLICY = _DEFAULTS.policy


@click.command()
@setting(
    "--upstream", type=values.ADDRESS, default=str(_DEFAULTS.upstream), help="DuckBrain's URL, or unix:PATH."
)
@setting(
    "--listen", type=values.ENDPOINT, default=str(_DEFAULTS.listen), help="Where callers reach the proxy."
)
@with_outbox
@setting(
    "--deadline", type=values.DURATION, default=f"{_POLICY.deadline:g}s", help="How long a caller waits."
)
@setting(
    "--upstream-timeout",
    type=values.DURATION,
    default=f"{_POLICY.upstream_timeout:g}s",
    help="How long the proxy waits for a reply from DuckBrain.",
)
@setting(
    "--settle",
    type=values.DURATION,
    default=f"{_POLICY.settle:g}s",
    help="How long a POST without a reply is given to land before it counts as absent.",
)
@setting(
    "--max-attempts", type=values.COUNT, default=_POLICY.max_attempts, help="Lost POSTs that park an entry."
)
@setting("--max-body", type=values.SIZE, default=_POLICY.max_body, help="The largest body, once inflated.")
@setting("--no-guard", is_flag=True, help="Let attributes through that make an August namespace unreadable.")
@setting("--upstream-host", type=values.HOST, help="The Host header for DuckBrain, if not its URL's.")
@setting(
    "--allowed-host", type=values.HOST, multiple=True, help="A Host to accept beside loopback. Repeatable."
)
@setting("--rebind", is_flag=True, help="Deliver unfinished entries to this upstream, though it has changed.")
def serve(
    *,
    upstream: Address,
    listen: Endpoint,
    outbox: Path,
    no_guard: bool,
    upstream_host: str | None,
    allowed_host: tuple[str, ...],
    rebind: bool,
    **policy: Any,
) -> None:
    """Run the proxy in front of a DuckBrain.

    Each flag can also be given as DUCKBRAIN_PROXY_<FLAG>, or in the --config file.
    """
    import asyncio

    from proxy.cli.logs import configure_logs
    from proxy.server import run

    settings = Settings(
        outbox,
        upstream=upstream,
        listen=listen,
        policy=Policy(guard=not no_guard, **policy),
        upstream_host=upstream_host,
        allowed_hosts=allowed_host,
        rebind=rebind,
    )
    # Never a flag, which other users could read in the list of processes.
    secret = os.fsencode(os.environ.get(f"{ENV_PREFIX}SECRET", "")).strip() or None
    configure_logs()
    try:
        asyncio.run(run.serve(settings, secret=secret))
    except (OutboxError, run.CannotServe) as error:
        raise Failure(str(error)) from None
