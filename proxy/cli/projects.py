"""Which projects a command is about, from its flags, the environment and the `[[project]]` tables."""

from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from outbox.entry import Headers
from proxy.cli import values
from proxy.cli.access import operator_credential
from proxy.cli.config import PROJECTS, F, all_of, setting
from proxy.reconcile.project import BOARD, Project

_USUAL_EVENTS = "~/h3/events.jsonl"
_USUAL_STORE = "~/duckbrain"


def with_keys(command: F) -> F:
    """Adds the namespace and the key policy."""
    options = [
        click.option("-n", "--namespace", type=values.NAMESPACE, help="The project's namespace."),
        setting(
            "--key-template",
            type=values.TEMPLATE,
            per_project=True,
            help="The only accepted family of keys, and the one written, such as /tick/{tick}.",
        ),
        setting(
            "--accept",
            type=values.ACCEPTED,
            multiple=True,
            per_project=True,
            help="Another family that counts, for all ticks or some. Repeatable.",
        ),
    ]
    return all_of(options)(command)


def with_ledger(command: F) -> F:
    """Adds the ledger, the store and the ticks to judge."""
    options = [
        setting(
            "--events",
            type=values.PATH,
            also="H3_EVENTS",
            per_project=True,
            show_default=f"{_USUAL_EVENTS}, if it exists",
            help="The ledger, or - for standard input.",
        ),
        click.option("--repo", type=values.PATH, help=f"A repository with its ledger in {BOARD}."),
        setting(
            "--store",
            type=values.PATH,
            also="DUCKBRAIN_STORE",
            per_project=True,
            show_default=f"{_USUAL_STORE}, if it exists",
            help="The folder that holds DuckBrain's namespaces/.",
        ),
        click.option("--ticks", type=values.TICKS, help="Judge only these, such as 400,405-409."),
        setting("--from-tick", type=values.COUNT, per_project=True, help="Judge no earlier tick."),
    ]
    return all_of(options)(command)


def _flags(ctx: click.Context) -> dict[str, Any]:
    flags = {
        name: value
        for name, value in ctx.params.items()
        if ctx.get_parameter_source(name) is ParameterSource.COMMANDLINE
    }
    if "repo" in flags:
        if "events" in flags:
            raise click.UsageError("give --events or --repo, not both")
        flags["events"] = flags["repo"] / BOARD / "events.jsonl"
    return flags


def settings_of(ctx: click.Context, namespace: str) -> dict[str, Any]:
    """A project's table outranks the environment, where H3_EVENTS may be set for another project."""
    table: dict[str, Any] = ctx.meta.get(PROJECTS, {}).get(namespace, {})
    return ctx.params | table | _flags(ctx)


def chosen_projects(ctx: click.Context, *, needs_ledger: bool = True) -> list[tuple[Project, Headers]]:
    """The project that `-n` names, or else all in the config file, each with its credential."""
    tables, flags = ctx.meta.get(PROJECTS, {}), _flags(ctx)
    namespaces = [flags["namespace"]] if "namespace" in flags else list(tables)
    if not namespaces:
        raise click.UsageError("give -n NAMESPACE, or a --config file with [[project]] tables")
    # A ledger is one project's. Held against another namespace, it would fill that with foreign narrations.
    is_fleet = len(namespaces) > 1
    if is_fleet and "events" in flags:
        raise click.UsageError("--events and --repo are for one project; choose it with -n")
    chosen = []
    for name in namespaces:
        settings = settings_of(ctx, name)
        project = project_from(name, settings)
        if is_fleet and "events" not in tables[name]:
            if needs_ledger:
                raise click.UsageError(f"the [[project]] {name!r} needs `events`, the path of its ledger")
            project = project._replace(events=None)
        chosen.append((project, operator_credential(settings["api_key_file"])))
    return chosen


def project_from(namespace: str, settings: dict[str, Any]) -> Project:
    return Project(
        namespace,
        events=settings.get("events") or _if_there(_USUAL_EVENTS),
        store=settings.get("store") or _if_there(_USUAL_STORE),
        store_is_a_guess=not settings.get("store"),
        key_template=settings.get("key_template"),
        accept=settings.get("accept") or (),
        from_tick=settings.get("from_tick") or 1,
        ticks=settings.get("ticks") or (),
    )


def _if_there(usual: str) -> Path | None:
    try:
        path = Path(usual).expanduser()
        return path if path.exists() else None
    except (OSError, RuntimeError):  # no home folder, or none that may be read
        return None
