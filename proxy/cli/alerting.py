"""The options by which `serve` notices trouble and tells of it."""

import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import click

from proxy.cli import values
from proxy.cli.access import api_key_file_option, operator_credential
from proxy.cli.config import CONFIG, PROJECTS, F, Setting, all_of, setting
from proxy.cli.projects import store_option
from proxy.health.findings import Invocation, Notify
from proxy.recovery.settings import Checking

_SCHEME = r"[A-Za-z][A-Za-z0-9+.-]{0,19}://"
_WEB = ("http", "https")


class _Url(click.ParamType[str]):
    """A secret, so no message repeats it."""

    name = "url"

    def __init__(self, *, only_web: bool) -> None:
        self._only_web = only_web

    def convert(self, value: object, param: click.Parameter | None, ctx: click.Context | None) -> str:
        url = str(value).strip()
        if not (re.fullmatch(rf"{_SCHEME}\S*", url) and url.isprintable()):
            self.fail("it is no URL; give one such as https://host/path, without spaces", param, ctx)
        if url.partition(":")[0].lower() not in _WEB:
            return self.fail("it must start with http:// or https://", param, ctx) if self._only_web else url
        with suppress(ValueError):
            parts = urlsplit(url)
            if (parts.hostname or "").encode("idna") and parts.port != 0:
                return url
        return self.fail("its host or port is missing or not valid", param, ctx)


class _Urls(Setting):
    def value_from_envvar(self, ctx: click.Context) -> Any:
        """A comma parts two URLs, but one for mail can have commas of its own."""
        value = self.resolve_envvar_value(ctx)
        return re.sub(rf",\s*(?={_SCHEME}|$)", " ", value).split() if value else None


notify_option: Callable[[F], F] = click.option(
    "--notify",
    cls=_Urls,
    type=_Url(only_web=False),
    multiple=True,
    help="Where problems are sent: an http(s) URL gets JSON, any other goes through Apprise. Repeatable. "
    "Other users can read a flag: prefer the variable.",
)


no_copy_option = setting(
    "--no-copy", is_flag=True, help="Keep no copy of records that didn't pass the proxy."
)


def with_alerting(command: F) -> F:
    options = [
        notify_option,
        setting(
            "--notify-after",
            type=values.DURATION_OR_ZERO,
            default=f"{Notify.after / 60:g}m",
            help="How long a problem lasts before it is sent.",
        ),
        setting(
            "--heartbeat",
            type=_Url(only_web=True),
            show_default=False,
            help="Fetched each minute while there is no problem.",
        ),
        setting(
            "--verify-interval",
            type=values.DURATION_OR_ZERO,
            default=f"{Checking.interval / 60:g}m",
            help="How often to check that DuckBrain still holds what was confirmed; 0 turns it off.",
        ),
        setting("--restore", is_flag=True, help="Restore lost records unasked, as `verify --apply` would."),
        store_option(),
        no_copy_option,
        api_key_file_option,
    ]
    return all_of(options)(command)


def checked_urls(urls: tuple[str, ...]) -> tuple[str, ...]:
    from proxy.health.notify import targets_of

    try:
        targets_of(urls)
    except ValueError as error:
        raise click.UsageError(str(error)) from None
    return urls


def chosen_notify(ctx: click.Context) -> Notify:
    return Notify(checked_urls(ctx.params["notify"]), ctx.params["notify_after"], ctx.params["heartbeat"])


def chosen_checking(ctx: click.Context) -> Checking:
    params = ctx.params
    if params["restore"] and not params["verify_interval"]:
        raise click.UsageError("--restore mends what the checks find, and --verify-interval 0 turns them off")
    return Checking(
        params["verify_interval"],
        params["restore"],
        params["max_writes"],
        operator_credential(params["api_key_file"]),
        params["store"],
        copy=not params["no_copy"],
    )


def chosen_invocation(ctx: click.Context) -> Invocation:
    def absolute(path: Path | None) -> str | None:
        return str(path.absolute()) if path else None

    tables = reversed(ctx.meta.get(PROJECTS, {}).values())
    return Invocation(
        absolute(ctx.meta.get(CONFIG)),
        absolute(ctx.params["api_key_file"]),
        {
            each["namespace"]: str(each["api_key_file"].absolute())
            for each in tables
            if "api_key_file" in each
        },
        store=absolute(ctx.params["store"]),
    )
