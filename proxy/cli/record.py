"""`record`."""

import sys
from pathlib import Path
from typing import Any

import click

from outbox.errors import OutboxError
from proxy.cli import values
from proxy.cli.access import access_from, with_access
from proxy.cli.output import CannotTell, Failure, as_json_text
from proxy.cli.projects import chosen_projects, with_keys
from proxy.health.words import timestamp
from proxy.reconcile.runids import run_number


@click.command()
@click.argument("tick", type=values.TICK)
@with_keys
@click.option(
    "--content-file", type=values.PATH, help="The narration. Without it, or with -, standard input."
)
@click.option("--json", is_flag=True, expose_value=False, help="Print JSON, as it does anyway.")
@with_access
@click.pass_context
def record(ctx: click.Context, /, *, tick: int | str, content_file: Path | None, **options: Any) -> None:
    """Write the narration of one tick, given by number or run id, unless it has one, and print a receipt.

    It exits 0 only when this content is confirmed under the tick's key, so it can be run again.
    """
    if not (options["namespace"] or options["project"]):
        raise click.UsageError("give -n NAMESPACE, or --project NAME")
    (project, credential), *others = chosen_projects(ctx, needs_ledger=False)
    if others:
        raise click.UsageError("several projects share that namespace; choose one with --project")
    run_ids = {tick: run_number(tick)} if isinstance(tick, str) else {}
    number, policy = tick if isinstance(tick, int) else run_ids[tick], project.key_policy(run_ids)
    if not policy.keys(number):
        raise click.UsageError(f"give a --key-template with {'{run}' if run_ids else '{tick}'} for this tick")
    access = access_from(options)
    content = _read_content(content_file, limit=access.policy.max_body)

    import asyncio

    from proxy.cli.session import connect, silence_logs
    from proxy.delivery.failures import NoVerdict
    from proxy.reconcile.narrate import Narrated, NotRecorded, narrate

    async def run() -> Narrated:
        async with connect(access, credential) as session:
            reads = session.reads(project.namespace)
            return await narrate(number, content, policy, reads, session.writer, earlier=session.earlier)

    silence_logs()
    try:
        narration, is_new = asyncio.run(run())
    except NoVerdict as error:
        raise CannotTell(str(error)) from None
    except (NotRecorded, OutboxError) as error:
        raise Failure(str(error)) from None
    receipt = {"key": narration.key, "id": narration.id, "time": timestamp(narration.time)}
    click.echo(as_json_text({"namespace": project.namespace, "tick": number, **receipt, "written": is_new}))


def _read_content(path: Path | None, *, limit: int) -> str:
    from proxy.duckbrain.jsonl import as_utf8

    path = None if path == Path("-") else path
    where, most = path or "standard input", 4 * limit + 4  # UTF-32 takes four bytes for one
    try:
        if path:
            with path.open("rb") as file:
                data = file.read(most + 1)
        elif sys.stdin is None or sys.stdin.isatty():
            raise click.UsageError("give --content-file FILE, or pipe the narration in")
        else:
            data = sys.stdin.buffer.read(most + 1)
        if len(data) > most:
            raise click.UsageError(
                f"the narration in {where} is over the limit of {limit} bytes (--max-body)"
            )
        content = as_utf8(data).decode()
    except OSError as error:
        raise click.UsageError(f"cannot read {where}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise click.UsageError(f"the narration in {where} is not UTF-8 or UTF-16 text") from None
    if not content.strip():
        raise click.UsageError(f"the narration in {where} is empty")
    return content
