"""`serve`, and `mcp`: the two commands that run until they are stopped."""

import json
import os
import signal
import sys
import sysconfig
from contextlib import aclosing, suppress
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING

import click

from outbox.files import OutboxError
from proxy import inputs, streams
from proxy.cli.options import command, option
from proxy.cli.output import WHILE_SERVING, Failure, collect_every
from proxy.duckbrain.address import Address
from proxy.settings import (
    OF_DELIVERY,
    OF_WATCH,
    BadSettings,
    Config,
    flag_of,
    is_same,
    load,
    on_loopback,
    outbox_secret,
)

if TYPE_CHECKING:
    from proxy.mcp.relay import Route

# DuckBrain takes 100 KiB. A longer `remember` is read, so that its refusal can be a tool error.
_LONGEST_LINE = 2**20
_NO_SECRETS = (
    "The entry holds no secret, and the bridge uses the config's API key. If you start `serve` with the "
    "variable DUCKBRAIN_API_KEY or DUCKBRAIN_PROXY_SECRET, add that to the entry's `env` too."
)


@command(
    *("upstream", "upstream_host", "api_key_file", "store", "rebind"),
    *("listen", "allowed_host", "admin_token", "console_listen"),
    *OF_DELIVERY,
    *("retention", "max_size", "no_copy"),
    *("notify", "notify_after", "heartbeat", "verify_interval", "restore"),
    *OF_WATCH,
)
def serve(config: Config) -> None:
    """Run the proxy in front of a DuckBrain.

    Each flag can also be given as DUCKBRAIN_PROXY_<FLAG>, or in the config file, which `init --save`
    writes. SIGHUP reloads the projects, the key files and the notification targets.
    """
    # A SIGHUP that comes early waits until `run.serve` can act on it.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGHUP])
    click.get_current_context().call_on_close(partial(signal.pthread_sigmask, signal.SIG_SETMASK, mask))
    import asyncio

    from proxy.cli.logs import configure_logs, flush_logs
    from proxy.logs import log
    from proxy.server import run

    settings = config.for_server()
    configure_logs()
    if config.left_out:
        advice = "If that DuckBrain has moved here, set `upstream` in the file and restart."
        log.warning("config.left_out", cause=config.why_left_out, advice=advice)
    # At the usual pace, walking the requests in flight again and again takes a tenth of a busy proxy's time.
    collect_every(WHILE_SERVING)
    try:
        asyncio.run(run.serve(settings, secret=outbox_secret()))
    except (OutboxError, run.CannotServe) as error:
        raise Failure(str(error)) if flush_logs() else SystemExit(1) from None


@command("api", "api_key_file", "upstream_host")
@option(
    "-n",
    "--namespace",
    kind=inputs.NAMESPACE,
    envvar="DUCKBRAIN_NAMESPACE",
    show_envvar=True,
    help="For the calls that name no namespace.",
)
@option("--print-config", help="Print the entry for a client's `mcpServers`, and stop.")
def mcp(config: Config, namespace: str | None, print_config: bool) -> None:
    """Serve MCP on standard input and output, in place of `duckbrain stdio`.

    Every tool is relayed to the proxy. While that is stopped, writes go through its outbox.
    """
    if print_config:
        config.credential()  # so that a bad key file is told now
        click.echo(json.dumps({"mcpServers": {"duckbrain": _client_entry(config, namespace)}}, indent=2))
        click.echo(_NO_SECRETS, err=True)
        return

    import asyncio

    from proxy.mcp.relay import Relay
    from proxy.mcp.session import McpSession

    route = bridge_route(config)

    async def serve() -> None:
        with streams.outgoing() as send:
            async with aclosing(Relay(route, on_direct=_configure_logs)) as relay:
                lines = streams.incoming(_LONGEST_LINE)
                await McpSession(relay, send, namespace).run(lines)

    asyncio.run(serve())


def bridge_route(config: Config) -> "Route":
    from proxy.mcp.relay import Route

    api, served = config["api"], config.served()
    route = Route(
        api,
        config["outbox"],
        config.credential(),
        config["upstream_host"],
        outbox_secret(),
        config.watches(with_keys=False),
    )
    listen = served.listen or config["listen"]
    # The default file's key is lent to this address only on the guess that its own proxy will be there.
    is_lent = config.path and not (config.given("config") or config.left_out or config.is_in_file("api"))
    if api and not (
        is_lent and is_same(api, on_loopback(config["listen"])) and not is_same(api, config["upstream"])
    ):
        places = (served.upstream, on_loopback(listen), Address("http", str(listen)))
        is_elsewhere = listen.port and not any(is_same(api, each) for each in places)
        return route._replace(is_foreign=bool(served.upstream and is_elsewhere))
    config.check_upstream(served)

    def has_moved_to(address: Address) -> bool:
        with suppress(BadSettings):
            edited = load(config.flags, "serve")
            return is_same(edited["upstream"], address) and edited.credential() == route.credential
        return False

    upstream = config.fixed_upstream(served) if served.upstream or config.is_for_one_duckbrain() else None
    route = route._replace(upstream=upstream, has_moved_to=has_moved_to)
    # A bridge outlasts a stop of the proxy. So it goes where the proxy will be, if it can do without it.
    can_wait = served.upstream or not upstream
    if proxy := served.proxy or (on_loopback(config["listen"]) if can_wait else None):
        return route._replace(api=proxy, is_guess=True)
    return route._replace(api=config.upstream(served))


@cache
def _configure_logs() -> None:
    from proxy.cli.logs import configure_logs

    configure_logs()


def _client_entry(config: Config, namespace: str | None) -> dict[str, object]:
    """A client starts it in any folder and with few variables, so all that the file lacks is spelt out."""
    script = Path(sysconfig.get_path("scripts"), "duckbrain-proxy")
    program, *arguments = [str(script)] if script.exists() else [sys.executable, "-P", "-m", "proxy"]
    arguments.append("mcp")
    names = ("api", "outbox", "api_key_file", "upstream_host")
    chosen = {name: config[name] for name in names if config.left_out or not config.is_in_file(name)}
    file = os.devnull if config.left_out else config.path  # named, it would count whole
    for name, value in {"config": file, **chosen, "namespace": namespace}.items():
        if value:
            arguments += [flag_of(name), str(value.absolute() if isinstance(value, Path) else value)]
    return {"command": program, "args": arguments}
