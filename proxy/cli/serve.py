"""`serve`."""

import signal
from functools import partial
from pathlib import Path
from typing import Any

import click

from outbox.bounds import Bounds
from outbox.errors import OutboxError
from proxy.cli import values
from proxy.cli.access import outbox_secret, policy_from, with_delivery
from proxy.cli.alerting import chosen_checking, chosen_invocation, chosen_notify, with_alerting
from proxy.cli.config import ARGUMENTS, KEYS, CommandWithArguments, setting, with_outbox
from proxy.cli.garbage import WHILE_SERVING, collect_every
from proxy.cli.output import Failure
from proxy.cli.watches import chosen_watches, with_watch
from proxy.health.serving import Invocation
from proxy.server.settings import BadSettings, Settings, Source

_DEFAULTS = Settings(Path())


@click.command(cls=CommandWithArguments)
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
    show_default=f"{_DEFAULTS.bounds.history / 86400:g}d, and live records for good",
    help="How long finished entries and the copies of their records are kept.",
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
@setting(
    "--console-listen",
    type=values.ENDPOINT,
    default=str(_DEFAULTS.console_listen),
    help="Where the signed-in console listens. Port 0 takes any free one.",
)
@with_alerting
@with_watch
@click.pass_context
def serve(ctx: click.Context, /, **_: Any) -> None:
    """Run the proxy in front of a DuckBrain.

    Each flag can also be given as DUCKBRAIN_PROXY_<FLAG>, or in the --config file. SIGHUP reloads
    the projects, the key files and the notification targets.
    """
    # A SIGHUP that comes early waits until `run.serve` can act on it.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGHUP])
    ctx.call_on_close(partial(signal.pthread_sigmask, signal.SIG_SETMASK, mask))
    import asyncio

    from proxy.cli.logs import configure_logs, flush_logs
    from proxy.server import run

    settings = _chosen(ctx)
    configure_logs()
    # At the usual pace, walking the requests in flight again and again takes a tenth of a busy proxy's time.
    collect_every(WHILE_SERVING)
    try:
        asyncio.run(run.serve(settings, secret=outbox_secret()))
    except (OutboxError, run.CannotServe) as error:
        raise Failure(str(error)) if flush_logs() else SystemExit(1) from None


def _chosen(ctx: click.Context) -> Settings:
    params = ctx.params
    invocation = chosen_invocation(ctx)
    return Settings(
        params["outbox"],
        upstream=params["upstream"],
        listen=params["listen"],
        policy=policy_from(params),
        bounds=Bounds(params["retention"], params["max_size"]),
        upstream_host=params["upstream_host"],
        allowed_hosts=params["allowed_host"],
        rebind=params["rebind"],
        watches=chosen_watches(ctx),
        admin_token=params["admin_token"],
        console_listen=params["console_listen"],
        notify=chosen_notify(ctx),
        checking=chosen_checking(ctx),
        invocation=invocation,
        source=Source(partial(_read_again, ctx, invocation), ctx.meta.get(KEYS, frozenset())),
    )


def _read_again(ctx: click.Context, files: Invocation) -> Settings:
    try:
        for name in filter(None, [files.config, files.api_key_file, *files.key_files.values()]):
            # A pipe would wait for a writer, or else pass for an empty file.
            if Path(name).is_fifo():
                raise BadSettings(f"{name} is a pipe, which cannot be read again; restart the proxy")
        with serve.make_context(ctx.info_name, list(ctx.meta[ARGUMENTS]), ctx.parent) as again:
            return _chosen(again)
    except click.ClickException as error:
        raise BadSettings(error.format_message()) from None
    except OSError as error:
        raise BadSettings(f"cannot read {error.filename}: {error.strerror}") from None
