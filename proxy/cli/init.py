"""`init`."""

import json
import os
import shlex
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from proxy.cli import values
from proxy.cli.access import Access, operator_credential, upstream_host_option, with_api
from proxy.cli.output import CannotTell
from proxy.cli.projects import store_option
from proxy.health.words import counted, printable
from proxy.reconcile.keys import Template
from proxy.reconcile.project import BOARD, Project

if TYPE_CHECKING:
    from proxy.reconcile.discovery import Found


@click.command()
@click.argument(
    "folders",
    metavar="DIR...",
    nargs=-1,
    required=True,
    type=click.Path(exists=True, file_okay=False, path_type=Path),
)
@click.option(
    "--output", type=values.PATH, help="Write the config to this new file, and not to standard output."
)
@store_option()
@with_api
@upstream_host_option
def init(*, folders: tuple[Path, ...], output: Path | None, **options: Any) -> None:
    """Find the repositories with a ledger below some folders, and print a config that describes them.

    It works out each one's namespace and keys from what DuckBrain holds, and writes nothing there.

    Exit status: 3 if no project could be settled.
    """
    if output and os.path.lexists(output):
        raise click.UsageError(f"{output} exists, and init overwrites nothing; give --output a new file")
    if output and not os.path.isdir(output.parent):  # noqa: PTH112 - it never raises
        raise click.UsageError(f"there is no folder {output.parent} to write {output.name} in")
    access = Access(options["api"], Path(), upstream_host=options["upstream_host"])
    credential = operator_credential(options["api_key_file"])

    import asyncio

    from proxy.cli.progress import progress_line
    from proxy.cli.session import connect, silence_logs
    from proxy.delivery.failures import NoVerdict
    from proxy.reconcile.discovery import discover, find_repositories

    async def run() -> tuple[list["Found"], str]:
        async with connect(access, credential) as session:
            found = await discover(repositories, session.api.reads, store=options["store"], progress=progress)
            return found, await session.upstream()

    silence_logs()
    with progress_line("init") as progress:
        if not (repositories := find_repositories(folders, progress=progress)):
            raise click.UsageError(
                f"no repository below {', '.join(map(str, folders))} has {BOARD}/events.jsonl"
            )
        try:
            found, upstream = asyncio.run(run())
        except NoVerdict as error:
            raise CannotTell(str(error)) from None

    paths = {name: options[name] for name in ("api_key_file", "store") if options[name]}
    text = config_text(found, access, paths=paths, upstream=upstream).encode()
    if output:
        try:
            with output.open("xb") as file:
                file.write(text)
        except OSError as error:
            raise click.UsageError(f"cannot write {output}: {error.strerror}") from None
    else:
        click.echo(text, nl=False)
    for each in found:
        click.echo(printable(f"{each.name}: {_evidence(each)}"), err=True)
    if not (settled := sum(1 for each in found if each.setup)):
        raise CannotTell("no project could be settled")
    dry_run = shlex.join(["duckbrain-proxy", "reconcile", "--config", str(output or "FILE")])
    click.echo(
        printable(f"Settled {settled:,} of {counted(len(found), 'project')}. Next: {dry_run}"), err=True
    )


def config_text(found: Sequence["Found"], access: Access, *, paths: dict[str, Path], upstream: str) -> str:
    """A file that `check`, `reconcile` and `serve` take as it is."""
    lines = ["# Made by `duckbrain-proxy init`.", _setting("api", access.api)]
    if upstream:
        lines.append(_setting("upstream", upstream))
    else:
        lines.append("# That proxy does not say where DuckBrain is. For `serve`, add `upstream`.")
    lines += [_setting("upstream_host", access.upstream_host)] if access.upstream_host else []
    lines += (_setting(name, path.absolute()) for name, path in paths.items())
    for each in found:
        table = ["[[project]]", _setting("name", each.name), _setting("repo", each.folder)]
        if each.setup:
            table += _settings(each.setup.project)
        else:
            table.append(_setting("namespace", each.namespace or "NAMESPACE"))
            table = [f"# {printable(line)}" for line in table]
        lines += ["", f"# {printable(_evidence(each))}", *table]
    return "\n".join(lines) + "\n"


def _evidence(found: "Found") -> str:
    return found.setup.evidence if found.setup else f"not settled: {'; '.join(found.reasons)}"


def _settings(project: Project) -> Iterator[str]:
    yield _setting("namespace", project.namespace)
    if project.key_template:
        yield _setting("key_template", project.key_template.family(project.namespace))
    if project.accept:
        families = (_quoted(_accepted(each, project.namespace)) for each in project.accept)
        yield f"accept = [{', '.join(families)}]"
    if project.from_tick > 1:
        yield f"from_tick = {project.from_tick}"
    if project.key_prefix:
        yield from (_setting("match", "time"), _setting("key_prefix", project.key_prefix))
        if project.timezone:
            yield _setting("timezone", project.timezone)
        yield "# Its gaps are only reported. To have them filled, add a key_template for the backfills."


def _accepted(template: Template, namespace: str) -> str:
    ticks = template.ticks
    last = "" if ticks.stop == Template("", 0, "").ticks.stop else ticks[-1]
    return f"{template.family(namespace)}@{ticks[0]}-{last}"


def _setting(name: str, value: object) -> str:
    return f"{name} = {_quoted(str(value))}"


def _quoted(text: str) -> str:
    """A JSON string is a TOML string, once all that a terminal would act on is escaped."""
    quoted = json.dumps(text, ensure_ascii=False)
    return "".join(char if char.isprintable() else f"\\U{ord(char):08x}" for char in quoted)
