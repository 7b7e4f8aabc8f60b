"""`page`."""

from pathlib import Path

import click

from outbox.locks import has_server
from proxy.cli.config import with_outbox
from proxy.cli.output import CannotTell, Failure, as_json_text, inspecting, json_option


@click.command()
@with_outbox
@json_option
def page(*, outbox: Path, as_json: bool) -> None:
    """Print a link that signs one browser in to the running proxy's console.

    It works once, within ten minutes. Exits 1 if no proxy is running.
    """
    from proxy.server.page import links

    with inspecting(outbox):
        if not has_server(outbox):
            raise Failure(
                f"no proxy is serving {outbox}; start `duckbrain-proxy serve`, or give its --outbox"
            )
    try:
        signer = links.signer_of(outbox)
    except OSError as error:
        raise CannotTell(
            f"cannot read {error.filename}: {error.strerror}; run this as the proxy's user"
        ) from None
    if signer is None:
        raise Failure("the running proxy takes no sign-in link; if it has finished starting, restart it")
    if as_json:
        click.echo(as_json_text({"url": signer.link(), "console": signer.url + links.ROOT}))
        return
    click.echo(signer.link())
    click.echo(f"It signs one browser in, within {links.LIFE // 60} minutes.", err=True)
