"""What `serve` watches: each `[[project]]`, set up as `check` would set it up."""

from typing import Any

import click
from click.core import ParameterSource

from proxy.cli import values
from proxy.cli.access import operator_credential, with_api
from proxy.cli.config import PROJECTS, F, all_of, setting, without_flags
from proxy.cli.projects import fleet_from, project_from, with_keys, with_ledger
from proxy.reconcile.project import Project
from proxy.watch.settings import WRONG_KEY, Watch

OPTIONS = ("interval", "grace", "backfill", "max_writes", "wrong_key")

_DEFAULTS = Watch(Project(""))


def with_watch(command: F) -> F:
    options = [
        setting(
            "--interval",
            type=values.DURATION_OR_ZERO,
            default=f"{_DEFAULTS.interval / 60:g}m",
            per_project=True,
            help="The pause between two rounds of a [[project]]'s watch. 0 turns it off.",
        ),
        setting(
            "--grace",
            type=values.DURATION,
            default=f"{_DEFAULTS.grace / 60:g}m",
            per_project=True,
            help="How long a gap lasts before it is overdue.",
        ),
        setting("--backfill", is_flag=True, per_project=True, help="Fill overdue gaps."),
        setting(
            "--max-writes",
            type=values.LIMIT,
            default=_DEFAULTS.max_writes,
            per_project=True,
            help="The most backfills in one round.",
        ),
        setting(
            "--wrong-key",
            type=click.Choice(WRONG_KEY),
            default=_DEFAULTS.wrong_key,
            per_project=True,
            help="What to do about a narration under a key that does not count.",
        ),
    ]
    return all_of(options)(command)


def chosen_watches(ctx: click.Context) -> tuple[Watch, ...]:
    tables: dict[str, dict[str, Any]] = ctx.meta.get(PROJECTS, {})
    own = {name: ctx.params[name] for name in OPTIONS}
    flags = {name: own[name] for name in own if ctx.get_parameter_source(name) is ParameterSource.COMMANDLINE}
    if not tables:
        if ctx.params.get("restore"):  # it bounds that too
            flags.pop("max_writes", None)
        if flags:
            flag = next(iter(flags)).replace("_", "-")
            raise click.UsageError(f"--{flag} needs a --config file with [[project]] tables")
        return ()
    shared = without_flags(ctx, with_keys, with_ledger, with_api)
    if key_file := ctx.params.get("api_key_file"):  # the flag of `serve`, which yields to a project's own
        shared["api_key_file"] = key_file
    settings = {name: shared | own | table | flags for name, table in tables.items()}
    # Only the table can name the ledger. One that was guessed could fill the namespace with foreign ticks.
    projects = [
        project_from(table["namespace"], settings[name], name)._replace(events=table.get("events"))
        for name, table in tables.items()
    ]
    # One that is not watched still owns its keys.
    watched = (each for each in fleet_from(projects) if settings[each.name]["interval"])
    return tuple(_watch(project, settings[project.name]) for project in watched)


def _watch(project: Project, settings: dict[str, Any]) -> Watch:
    credential = operator_credential(settings["api_key_file"])
    return Watch(project, credential, **{name: settings[name] for name in OPTIONS})
