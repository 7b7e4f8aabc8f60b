"""`mcp`."""

import json
import sys
import sysconfig
from functools import cache
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from proxy.cli import values
from proxy.cli.access import (
    api_key_file_option,
    operator_credential,
    outbox_secret,
    upstream_host_option,
)
from proxy.cli.config import CONFIG, setting, with_outbox
from proxy.server.settings import Settings

# DuckBrain takes 100 KiB. A longer `remember` is read, so that its refusal can be a tool error.
_LONGEST_LINE = 2**20
_SECRETS = (
    "The entry holds no secret. Add DUCKBRAIN_API_KEY to its `env` if DuckBrain needs a key and there is no "
    "--api-key-file, and DUCKBRAIN_PROXY_SECRET if `serve` has one."
)


@click.command()
@setting(
    "--api",
    type=values.ADDRESS,
    also="DUCKBRAIN_API",
    default=f"http://{Settings(Path()).listen}",
    help="The URL of the proxy, or else of DuckBrain.",
)
@with_outbox
@api_key_file_option
@upstream_host_option
@click.option(
    "-n",
    "--namespace",
    type=values.NAMESPACE,
    envvar="DUCKBRAIN_NAMESPACE",
    show_envvar=True,
    help="For the calls that name no namespace.",
)
@click.option("--print-config", is_flag=True, help="Print the entry for a client's `mcpServers`, and stop.")
@click.pass_context
def mcp(ctx: click.Context, /, **options: Any) -> None:
    """Serve MCP on standard input and output, in place of `duckbrain stdio`.

    Every tool is relayed to the proxy. While that is stopped, writes go through its outbox.
    """
    credential = operator_credential(options["api_key_file"])
    if options["print_config"]:
        click.echo(json.dumps({"mcpServers": {"duckbrain": _entry(ctx)}}, indent=2))
        click.echo(_SECRETS, err=True)
        return

    import asyncio
    from contextlib import aclosing

    from proxy.mcp import session
    from proxy.mcp.relay import Relay, Route
    from proxy.mcp.session import Session

    route = Route(options["api"], options["outbox"], credential, options["upstream_host"], outbox_secret())

    async def serve() -> None:
        with session.outgoing() as send:
            async with aclosing(Relay(route, on_direct=_configure_logs)) as relay:
                lines = session.incoming(_LONGEST_LINE)
                await Session(relay, send, options["namespace"]).run(lines)

    asyncio.run(serve())


@cache
def _configure_logs() -> None:
    from proxy.cli.logs import configure_logs

    configure_logs()


def _entry(ctx: click.Context) -> dict[str, object]:
    """A client starts it in any folder and with few variables, so all that was chosen is spelt out."""
    script = Path(sysconfig.get_path("scripts"), "duckbrain-proxy")
    command, *arguments = [str(script)] if script.exists() else [sys.executable, "-P", "-m", "proxy"]
    arguments.append("mcp")
    names = ("api", "outbox", "api_key_file", "upstream_host", "namespace")
    chosen = {name: ctx.params[name] for name in names}
    for name, value in {"config": ctx.meta.get(CONFIG), **chosen}.items():
        source = ctx.get_parameter_source(name)
        is_implied = source is ParameterSource.DEFAULT_MAP or (
            source is ParameterSource.DEFAULT and name not in ("api", "outbox")
        )
        if value and not is_implied:
            spelt = value.absolute() if isinstance(value, Path) else value
            arguments += [f"--{name.replace('_', '-')}", str(spelt)]
    return {"command": command, "args": arguments}
