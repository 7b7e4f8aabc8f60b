"""`demo`: plays the scenes of `scenes.py`, and prints how each one ended."""

import click

from outbox.files import OutboxError
from proxy.cli.options import json_option
from proxy.cli.output import Failure, as_json_text, silence_logs, table


@click.command()
@json_option
def demo(*, as_json: bool) -> None:
    """Show the proxy at work against a stand-in for DuckBrain.

    It uses a temporary outbox, and exits 1 unless each write ends as exactly one record.
    """
    import asyncio

    from proxy.cli.scenes import SceneResult, play
    from proxy.server.run import CannotServe

    def tell(result: SceneResult) -> None:
        click.secho(f"\n{result.title}", bold=True)
        click.echo(table([["caller got", result.answers], ["outbox", result.history]], indent="  "))
        verdict = "ok" if result.ok else f"FAILED: {result.fault}"
        click.echo(f"  DuckBrain   POSTs: {result.posts}, records: {result.records}  {verdict}")

    silence_logs()  # the scenes tell the story
    if not as_json:
        click.echo("The real proxy, on a temporary outbox, in front of a stand-in for DuckBrain.")
    try:
        results = asyncio.run(play(None if as_json else tell))
    except (OutboxError, CannotServe, OSError) as error:
        raise Failure(f"the demo cannot run: {error}") from None
    failed = [result for result in results if not result.ok]
    if as_json:
        click.echo(as_json_text({"ok": not failed, "scenes": [result._asdict() for result in results]}))
    if failed:
        raise Failure(f"{len(failed)} of {len(results)} scenes did not end as exactly one confirmed record")
    if not as_json:
        click.echo(f"\nAll {len(results)} writes ended as exactly one record.")
