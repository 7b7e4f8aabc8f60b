"""The filters that `outbox list`, `export`, `retry`, `discard` and `ack` share."""

import time
from collections.abc import Callable
from functools import wraps
from typing import Any

import click

from outbox.listing import Filter
from outbox.states import State, states_named
from proxy.cli import values
from proxy.cli.config import all_of

namespace_option = click.option("-n", "--namespace", type=values.TEXT, help="Only this namespace.")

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
            type=values.FINDING,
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
