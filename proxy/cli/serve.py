"""`serve`."""

import signal
from functools import partial
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from outbox.errors import OutboxError
from outbox.retention import Bounds
from proxy.cli import values
from proxy.cli.access import operator_credential, outbox_secret, policy_from, with_api, with_delivery
from proxy.cli.alerting import chosen_checking, chosen_invocation, chosen_notify, with_alerting
from proxy.cli.config import (
    ARGUMENTS,
    KEYS,
    PROJECTS,
    CommandWithArguments,
    F,
    all_of,
    setting,
    with_outbox,
    without_flags,
)
from proxy.cli.output import WHILE_SERVING, Failure, collect_every
from proxy.cli.projects import fleet_from, project_from, with_keys, with_ledger
from proxy.health.findings import Invocation
from proxy.reconcile.project import WRONG_KEY, Project, Watch
from proxy.server.settings import BadSettings, Settings, Source

# What `serve` watches: each `[[project]]`, set up as `check` would set it up.

OPTIONS = ("interval", "grace", "backfill", "max_writes", "wrong_key")

_WATCH_DEFAULTS = Watch(Project(""))


def with_watch(command: F) -> F:
    options = [
        setting(
            "--interval",
            type=values.DURATION_OR_ZERO,
            default=f"{_WATCH_DEFAULTS.interval / 60:g}m",
            per_project=True,
            help="The pause between two rounds of a [[project]]'s watch. 0 turns it off.",
        ),
        setting(
            "--grace",
            type=values.DURATION,
            default=f"{_WATCH_DEFAULTS.grace / 60:g}m",
            per_project=True,
            help="How long a gap lasts before it is overdue.",
        ),
        setting("--backfill", is_flag=True, per_project=True, help="Fill overdue gaps."),
        setting(
            "--max-writes",
            type=values.LIMIT,
            default=_WATCH_DEFAULTS.max_writes,
            per_project=True,
            help="The most backfills in one round.",
        ),
        setting(
            "--wrong-key",
            type=click.Choice(WRONG_KEY),
            default=_WATCH_DEFAULTS.wrong_key,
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


# `serve`.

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
