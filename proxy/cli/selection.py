"""The filters that `outbox list`, `export`, `retry`, `discard` and `ack` share."""

import time
from collections.abc import Callable
from functools import wraps
from typing import Any
from urllib.parse import unquote

import click

from outbox.listing import Filter
from outbox.states import State, states_named
from proxy.cli import values
from proxy.cli.config import all_of
from proxy.health.findings import FindingCode

namespace_option = click.option("-n", "--namespace", type=values.TEXT, help="Only this namespace.")


def _finding(_: click.Context, __: click.Parameter, text: str | None) -> tuple[str, ...] | None:
    if text is None:
        return None
    code, has_subject, subject = text.partition(":")
    if code not in list(FindingCode):
        raise click.BadParameter(f"{code!r} is no finding's code; `status --json` gives each finding's id")
    return (code, unquote(subject)) if has_subject else (code,)


_options = all_of(
    [
        click.option(
            "--state",
            "states",
            type=click.Choice(["open", *map(str, State)], case_sensitive=False),
            multiple=True,
            help="Only this state; open is pending, unknown and posted. Repeatable.",
        ),
        namespace_option,
        click.option("--prefix", "--key-prefix", type=values.TEXT, help="Only keys that start with this."),
        click.option(
            "--older-than", type=values.DURATION, help="Only entries recorded longer ago than this."
        ),
        click.option(
            "--since", "--newer-than", type=values.DURATION, help="Only entries recorded within this time."
        ),
        click.option(
            "--named-by",
            "finding",
            metavar="FINDING",
            type=values.TEXT,
            callback=_finding,
            help="Only the entries of this finding, by its id in `status --json`.",
        ),
    ]
)


def with_filter(command: Callable[..., None]) -> Callable[..., None]:
    """Adds the filters, and hands them to the command as `wanted`."""

    @wraps(command)
    def filtered(
        *,
        states: tuple[str, ...],
        namespace: str | None,
        prefix: str | None,
        older_than: float | None,
        since: float | None,
        finding: tuple[str, ...] | None,
        **others: Any,
    ) -> None:
        now = time.time()
        wanted = Filter(
            states_named(states),
            namespace,
            prefix,
            created_before=now - older_than if older_than else None,
            created_after=now - since if since else None,
            finding=finding,
        )
        command(wanted=wanted, **others)

    return _options(filtered)
