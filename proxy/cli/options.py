"""Makes commands and their flags. A flag that is also a setting comes from the table in `settings.py`.

A command's function gets its own options by name, and all the settings as one `config`.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import click
from click.core import ParameterSource

from proxy import inputs
from proxy.settings import OF_DELIVERY, SETTINGS, BadSettings, Reach, flag_of, load

# Where the context's `meta` keeps the command line as it was typed, to suggest the next command.
ARGUMENTS = "duckbrain-proxy.arguments"
_SHOWS_ALL = "duckbrain-proxy.help-all"

# The settings of every command that may write to DuckBrain.
ACCESS = ("api", "api_key_file", "upstream_host", "retries", "wait", *OF_DELIVERY)


class ValueType(click.ParamType[Any]):
    def __init__(self, kind: inputs.Kind) -> None:
        self.name, self._kind = kind.name, kind

    def convert(self, value: object, param: click.Parameter | None, ctx: click.Context | None) -> object:
        try:
            return self._kind.parse(str(value))
        except ValueError as error:
            self.fail(str(error), param, ctx)

    def shell_complete(self, ctx: click.Context, param: click.Parameter, incomplete: str) -> list[Any]:
        return click.Path().shell_complete(ctx, param, incomplete) if self._kind is inputs.PATH else []


class Option(click.Option):
    """Without a `kind` or a `type` it is a switch. With `in_config`, its value goes into `Config.flags`."""

    def __init__(
        self,
        declarations: list[str],
        *,
        kind: inputs.Kind = inputs.SWITCH,
        is_tuning: bool = False,
        in_config: bool = False,
        **attributes: Any,
    ) -> None:
        if kind is not inputs.SWITCH:
            attributes["type"] = click.Choice(kind.choices) if kind.choices else ValueType(kind)
        super().__init__(declarations, is_flag="type" not in attributes or None, **attributes)
        self.is_tuning, self.in_config = is_tuning, in_config

    def get_help_record(self, ctx: click.Context) -> tuple[str, str] | None:
        return super().get_help_record(ctx) if ctx.meta.get(_SHOWS_ALL) or not self.is_tuning else None


option = partial(click.option, cls=Option)
json_option = option("--json", "as_json", help="Print JSON.")


def setting(name: str, **changes: Any) -> Option:
    """The flag of a setting. `changes` are for a command in which it means something more particular."""
    row = SETTINGS[name]._replace(**changes)
    return Option(
        [flag_of(name)],
        kind=row.kind,
        is_tuning=row.is_tuning,
        in_config=True,
        multiple=row.is_list,
        help=row.help + " Repeatable." * row.is_list,
        **({"default": row.default, "show_default": True} if row.default else {}),
    )


def _show_all(ctx: click.Context, _: click.Parameter, is_asked: bool) -> None:
    if is_asked and not ctx.resilient_parsing:
        ctx.meta[_SHOWS_ALL] = True
        click.echo(ctx.get_help())
        ctx.exit()


_HELP_ALL = Option(
    ["--help-all"], is_eager=True, expose_value=False, callback=_show_all, help="Show the tuning flags too."
)


class Command(click.Command):
    def get_params(self, ctx: click.Context) -> list[click.Parameter]:
        has_tuning = any(isinstance(each, Option) and each.is_tuning for each in self.params)
        return [*super().get_params(ctx), *[_HELP_ALL] * has_tuning]

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        ctx.meta[ARGUMENTS] = tuple(args)
        rest = super().parse_args(ctx, args)
        if ctx.resilient_parsing:  # the shell is completing a word
            return rest
        names = [str(each.name) for each in self.params if isinstance(each, Option) and each.in_config]
        values = {name: ctx.params.pop(name) for name in names}
        typed = [name for name in names if ctx.get_parameter_source(name) is ParameterSource.COMMANDLINE]
        reach: Reach = "api" if "api" in names else "serve" if "upstream" in names else "outbox"
        try:
            config = ctx.params["config"] = load({name: values[name] for name in typed}, reach)
            for name in SETTINGS.keys() & names:  # so that a bad variable is told before any work
                config.given(name)
        except BadSettings as error:
            raise click.UsageError(str(error), ctx) from None
        return rest

    def invoke(self, ctx: click.Context) -> object:
        try:
            return super().invoke(ctx)
        except BadSettings as error:
            raise click.UsageError(str(error), ctx) from None


def command(*settings: str | Option, name: str | None = None) -> Callable[[Callable[..., None]], Command]:
    """A command with these settings after its own options. Every command has `--outbox` and `--config`."""

    def make(function: Callable[..., None]) -> Command:
        made = click.command(name, cls=Command)(function)
        made.params += (setting(each) if isinstance(each, str) else each for each in settings)
        made.params += map(setting, ("outbox", "config"))
        return made

    return make


def _once(_: click.Context, option: click.Parameter, given: tuple[object, ...]) -> object:
    """click would keep the last value, and the report would then pass for that of both."""
    if len(given) > 1:
        raise click.UsageError(f"give {option.opts[0]} once; for several projects, use a --config file")
    return given[0] if given else None


# These choose among the projects. They are for one run, so no variable and no file can give them.
_choosing = partial(Option, in_config=True)
_single = partial(_choosing, multiple=True, callback=_once)
NAMESPACE = _choosing(["-n", "--namespace"], kind=inputs.NAMESPACE, help="Only this namespace.")
PROJECT = _single(["--project"], kind=inputs.NAME, help="Only this [[project]], by its name.")
REPO = _single(["--repo"], kind=inputs.PATH, help="A repository with its ledger in .coding-hermes/board.")
TICKS = _choosing(["--ticks"], kind=inputs.TICKS, help="Judge only these, such as 400,405-409.")
