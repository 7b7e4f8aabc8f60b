"""Which projects a command is about, from its flags, the environment and the `[[project]]` tables."""

import os
from functools import partial
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from outbox.entry import Headers
from proxy.cli import values
from proxy.cli.access import operator_credential
from proxy.cli.config import PROJECTS, F, all_of, setting
from proxy.reconcile.keys import KeysShared
from proxy.reconcile.project import BOARD, Project, as_fleet, ledger_of

Tables = dict[str, dict[str, Any]]

_USUAL_EVENTS = "~/h3/events.jsonl"

events_option = partial(setting, "--events", type=values.PATH, also="H3_EVENTS", per_project=True)
store_option = partial(
    setting,
    "--store",
    type=values.PATH,
    also="DUCKBRAIN_STORE",
    per_project=True,
    help="The folder that holds DuckBrain's namespaces/, if it is not found.",
)


def _once(_: click.Context, option: click.Parameter, given: tuple[object, ...]) -> object:
    """click would keep the last value, and the report would then pass for that of both."""
    if len(given) > 1:
        raise click.UsageError(f"give {option.opts[0]} once; for several projects, use a --config file")
    return given[0] if given else None


def with_keys(command: F) -> F:
    """Adds the namespace and the key policy."""
    options = [
        click.option("-n", "--namespace", type=values.NAMESPACE, help="The project's namespace."),
        click.option(
            "--project", type=values.NAME, multiple=True, callback=_once, help="A [[project]], by its name."
        ),
        setting(
            "--key-template",
            type=values.TEMPLATE,
            per_project=True,
            help="The only accepted family, and the one written, such as /tick/{tick} or /runs/{run}.",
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
        events_option(
            show_default=f"{_USUAL_EVENTS}, if it exists", help="The ledger, or - for standard input."
        ),
        click.option(
            "--repo",
            type=values.PATH,
            multiple=True,
            callback=_once,
            help=f"A repository with its ledger in {BOARD}.",
        ),
        store_option(),
        setting(
            "--match",
            type=click.Choice(("key", "time")),
            default="key",
            per_project=True,
            help="What ties a record to a tick: its key, or when it was written.",
        ),
        setting(
            "--key-prefix",
            type=values.PREFIX,
            per_project=True,
            help="With --match time, what the keys of the project's narrations start with.",
        ),
        setting(
            "--timezone",
            type=values.ZONE,
            per_project=True,
            help="The local time that the ledger mixes with UTC. --match time infers it by default.",
        ),
        setting(
            "--ignore-prefix",
            type=values.PREFIX,
            multiple=True,
            per_project=True,
            help="Keys that start with this look like narrations of the project, and are none. Repeatable.",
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
        flags["events"] = ledger_of(flags["repo"])
    return flags


def settings_of(ctx: click.Context, namespace: str) -> dict[str, Any]:
    """Those of the namespace's first project.

    A project's table outranks the environment, where H3_EVENTS may be set for another project.
    """
    tables: Tables = ctx.meta.get(PROJECTS, {})
    table = next((each for each in tables.values() if each["namespace"] == namespace), {})
    return ctx.params | table | _flags(ctx)


def chosen_projects(ctx: click.Context, *, needs_ledger: bool = True) -> list[tuple[Project, Headers]]:
    """What `--project` or `-n` picks, or else all projects in the config file, each with its credential."""
    tables, flags = dict(ctx.meta.get(PROJECTS, {})), _flags(ctx)
    if not (names := _chosen_names(tables, flags)):
        names = [flags["namespace"]]
        if names[0] in tables:
            raise click.UsageError(f"{names[0]!r} is a project's name and not its namespace; use --project")
        tables[names[0]] = {"namespace": names[0]}
    # A ledger is one project's. Held against another's keys, it would fill them with foreign narrations.
    is_fleet = len(names) > 1
    if is_fleet and "events" in flags:
        raise click.UsageError("--events and --repo are for one project; choose it with --project or -n")
    settings = {name: ctx.params | table for name, table in tables.items()}
    settings |= {name: settings[name] | flags for name in names}
    projects = [project_from(each["namespace"], each, name) for name, each in settings.items()]
    by_name = {project.name: project for project in fleet_from(projects)}
    chosen = []
    for name in names:
        project = by_name[name]
        if is_fleet and "events" not in tables[name]:
            if needs_ledger:
                raise click.UsageError(f"the [[project]] {name!r} needs `events` or `repo`, for its ledger")
            project = project._replace(events=None)
        chosen.append((project, operator_credential(settings[name]["api_key_file"])))
    return chosen


def _chosen_names(tables: Tables, flags: dict[str, Any]) -> list[str]:
    """Empty if `-n` gives a namespace that no table has."""
    name, namespace = flags.get("project"), flags.get("namespace")
    if name and name not in tables:
        known = f"there are {', '.join(tables)}" if tables else "give the --config file that has it"
        raise click.UsageError(f"no [[project]] is named {name!r}; {known}")
    if not (tables or namespace):
        raise click.UsageError("give -n NAMESPACE, or a --config file with [[project]] tables")
    sharing = [each for each, table in tables.items() if namespace in (None, table["namespace"])]
    if name and name not in sharing:
        raise click.UsageError(f"the project {name!r} is not in the namespace {namespace!r}")
    names = [name] if name else sharing
    if "events" not in flags or not names:
        return names
    ledger = os.path.realpath(flags["events"])
    owners = [each for each, table in tables.items() if os.path.realpath(table.get("events", "")) == ledger]
    if owners and not set(owners) & set(names):
        raise click.UsageError(f"the ledger {flags['events']} is that of --project {owners[0]}")
    return [each for each in names if each in owners] or names


def project_from(namespace: str, settings: dict[str, Any], name: str | None = None) -> Project:
    if (settings.get("match") == "time") != bool(settings.get("key_prefix")):
        raise click.UsageError(
            f"{name or namespace}: give --match time and --key-prefix together, or neither"
        )
    return Project(
        namespace,
        events=settings.get("events") or _if_there(_USUAL_EVENTS),
        store=settings.get("store"),
        key_template=settings.get("key_template"),
        accept=settings.get("accept") or (),
        from_tick=settings.get("from_tick") or 1,
        ticks=settings.get("ticks") or (),
        alias=None if name == namespace else name,
        key_prefix=settings.get("key_prefix"),
        timezone=settings.get("timezone"),
        ignored=tuple(settings.get("ignore_prefix") or ()),
    )


def fleet_from(projects: list[Project]) -> list[Project]:
    try:
        return as_fleet(projects)
    except KeysShared as error:
        raise click.UsageError(str(error)) from None


def _if_there(usual: str) -> Path | None:
    try:
        path = Path(usual).expanduser()
        return path if path.exists() else None
    except (OSError, RuntimeError):  # no home folder, or none that may be read
        return None
