"""Settings: a flag, or else `DUCKBRAIN_PROXY_<FLAG>`, or else the TOML file that `--config` names."""

import json
import os
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import click
from click.core import ParameterSource

from proxy.cli.values import NAME, NAMESPACE, PATH
from proxy.reconcile.project import ledger_of

F = TypeVar("F", bound=Callable[..., Any])

ENV_PREFIX = "DUCKBRAIN_PROXY_"
# Where the context's `meta` keeps the config file's `[[project]]` tables, by name.
PROJECTS = "duckbrain-proxy.projects"
# And the file's path.
CONFIG = "duckbrain-proxy.config"
# And the keys at its top level.
KEYS = "duckbrain-proxy.keys"
# And the command line, for a `CommandWithArguments`.
ARGUMENTS = "duckbrain-proxy.arguments"
LARGEST_CONFIG = 4 * 2**20


class CommandWithArguments(click.Command):
    """Keeps its arguments as they were typed, to read them again or to suggest the next command."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        ctx.meta[ARGUMENTS] = tuple(args)
        return super().parse_args(ctx, args)


class Setting(click.Option):
    """An option that the environment and the config file can give too.

    `also` is a second variable for it. With `per_project`, a `[[project]]` table can give it.
    """

    def __init__(
        self,
        declarations: list[str],
        *,
        also: str | None = None,
        per_project: bool = False,
        **attributes: Any,
    ) -> None:
        super().__init__(declarations, **attributes)
        self.envvar = ENV_PREFIX + str(self.name).upper()
        self.per_project = per_project
        self._also = also

    def resolve_envvar_value(self, ctx: click.Context) -> str | None:
        return super().resolve_envvar_value(ctx) or os.environ.get(self._also or "") or None

    def value_from_envvar(self, ctx: click.Context) -> Any:
        value = self.resolve_envvar_value(ctx)
        return value.replace(",", " ").split() if value and self.multiple else super().value_from_envvar(ctx)

    def get_error_hint(self, ctx: click.Context | None) -> str:
        """Names the place where the bad value stands."""
        if ctx and ctx.get_parameter_source(str(self.name)) is ParameterSource.ENVIRONMENT:
            variable = self.envvar if os.environ.get(str(self.envvar)) else self._also
            return f"{variable} (--{str(self.name).replace('_', '-')})"
        return super().get_error_hint(ctx)


def setting(*declarations: str, **attributes: Any) -> Callable[[F], F]:
    return click.option(*declarations, cls=Setting, **{"show_default": True, **attributes})


def all_of(decorators: Iterable[Callable[[Any], Any]]) -> Callable[[F], F]:
    """One decorator that adds these options, in this order."""
    listed = list(decorators)

    def decorate(command: F) -> F:
        for decorator in reversed(listed):
            command = decorator(command)
        return command

    return decorate


def without_flags(ctx: click.Context, *options: Callable[[Any], Any]) -> dict[str, Any]:
    """What the variables and the config file give for options that only other commands have."""
    command = click.command()(all_of(options)(lambda: None))
    return command.make_context(ctx.info_name, [], ctx.parent, default_map=ctx.default_map).params


def default_outbox() -> str:
    state = os.environ.get("XDG_STATE_HOME", "")
    return f"{state if state.startswith('/') else '~/.local/state'}/duckbrain-proxy/outbox.db"


def with_outbox(command: F) -> F:
    """Adds `--outbox` and `--config`, which every command that touches an outbox has."""
    command = setting(
        "--config",
        type=PATH,
        is_eager=True,
        expose_value=False,
        callback=_load,
        help="A TOML file of settings.",
    )(command)
    return setting(
        "--outbox",
        type=PATH,
        default=default_outbox,
        show_default="duckbrain-proxy/outbox.db in the XDG state folder",
        help="The outbox file.",
    )(command)


def _load(ctx: click.Context, _: click.Parameter, path: Path | None) -> None:
    if path is None:
        return
    # One file serves every command, so it may hold the settings of any of them.
    settings = sorted(_settings(ctx.find_root().command), key=lambda each: each.per_project)
    known = {str(each.name): each for each in settings if each.name != "config"}
    document = _read(path)
    ctx.meta[CONFIG], ctx.meta[KEYS] = path, frozenset(document)
    ctx.meta[PROJECTS] = _projects(document.pop("project", []), known, path)
    ctx.default_map = _values(document, known, path)


def _values(
    table: dict[str, Any], known: dict[str, Setting], path: Path, where: str = ""
) -> dict[str, object]:
    values: dict[str, object] = {}
    for written, value in table.items():
        name = written.replace("-", "_")
        try:
            if name not in known:
                raise ValueError(f"there is no such setting; there are {', '.join(sorted(known))}")
            if name in values:
                raise ValueError("it is given twice")
            values[name] = _checked(known[name], value, folder=path.parent)
        except (ValueError, click.BadParameter) as error:
            raise click.UsageError(f"{written!r} in {where}{path}: {error}") from None
    return values


def _projects(tables: object, known: dict[str, Setting], path: Path) -> dict[str, dict[str, Any]]:
    """The settings of each `[[project]]`, converted, by its name."""
    if not isinstance(tables, list) or not all(isinstance(table, dict) for table in tables):
        raise click.UsageError(
            f"'project' in {path}: start each project with [[project]], in double brackets"
        )
    allowed = {name: option for name, option in known.items() if option.per_project}
    for name, kind in (("namespace", NAMESPACE), ("name", NAME), ("repo", PATH)):
        allowed[name] = Setting([f"--{name}"], type=kind)
    projects: dict[str, dict[str, Any]] = {}
    for number, table in enumerate(tables, start=1):
        where = f"[[project]] {number} of "
        values = {
            name: allowed[name].type_cast_value(click.get_current_context(), value)
            for name, value in _values(table, allowed, path, where).items()
        }
        if "namespace" not in values:
            raise click.UsageError(f"{where}{path} needs a namespace")
        if (name := values.pop("name", values["namespace"])) in projects:
            raise click.UsageError(f"{where}{path} needs a `name` of its own: another project is {name!r}")
        if "repo" in values:
            if "events" in values:
                raise click.UsageError(f"{where}{path} has `events` and `repo`; give one")
            values["events"] = ledger_of(values.pop("repo"))
        projects[name] = values
    return projects


def _settings(command: click.Command) -> Iterator[Setting]:
    yield from (each for each in command.params if isinstance(each, Setting))
    for subcommand in command.commands.values() if isinstance(command, click.Group) else ():
        yield from _settings(subcommand)


def _checked(option: Setting, value: object, *, folder: Path) -> object:
    if option.is_flag:
        if not isinstance(value, bool):
            raise ValueError("it must be true or false, without quotes")
        return value
    items = value if isinstance(value, list) and option.multiple else [value]
    for item in items:
        if type(item) not in (str, int, float):
            raise ValueError("it must be a string or a number")
        option.type.convert(item, None, None)
    if option.type is PATH:
        # Relative to the file, so that every command finds the same outbox wherever it is run.
        return str(folder / Path(str(value)).expanduser())
    return items if option.multiple else value


def _read(path: Path) -> dict[str, Any]:
    import tomllib

    try:
        with path.open("rb") as file:
            data = file.read(LARGEST_CONFIG + 1)
    except OSError as error:
        raise click.UsageError(f"cannot read the config file {path}: {error.strerror}") from None
    if len(data) > LARGEST_CONFIG:
        raise click.UsageError(f"the config file {path} is over the limit of {LARGEST_CONFIG // 2**20} MiB")
    try:
        text = data.decode(json.detect_encoding(data))
        return tomllib.loads(re.sub(r"\r\n?", "\n", text))
    except UnicodeDecodeError:
        raise click.UsageError(
            f"the config file {path} is not UTF-8 or UTF-16 text; save it as UTF-8"
        ) from None
    except (ValueError, RecursionError) as error:
        raise click.UsageError(f"the config file {path} is not valid TOML: {error}") from None
