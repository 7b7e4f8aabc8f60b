"""What the commands print. Keys and content come from callers, so nothing reaches a terminal raw."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

import click

from outbox.errors import OutboxError
from outbox.queries import Queries
from outbox.reader import read_only
from proxy.health.report import describe as describe
from proxy.health.words import printable

if TYPE_CHECKING:
    from outbox.database import Database

# For each verdict.
EXIT_STATUS = {"VERIFIED": 0, "FAILED": 1, "UNVERIFIED": 3}

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


class Failure(click.ClickException):
    """Something is wrong."""

    def format_message(self) -> str:
        return printable(self.message)


class CannotTell(Failure):
    exit_code = 3


@contextmanager
def inspecting(path: Path) -> Iterator[Queries]:
    try:
        with read_only(path) as queries:
            yield queries
    except OutboxError as error:
        raise CannotTell(str(error)) from None


@contextmanager
def editing(path: Path, *, secret: bytes | None = None) -> Iterator["Database"]:
    """The outbox, open for writing beside any running server. It is not made if there is none."""
    from proxy.operating import actions

    with inspecting(path):
        pass
    try:
        with actions.editing(path, secret=secret) as database:
            yield database
    except OutboxError as error:
        raise Failure(str(error)) from None


def as_json_text(value: object) -> str:
    return json.dumps(value)  # ASCII only, so this too is safe on a terminal


def table(rows: Sequence[Sequence[str]], *, indent: str = "") -> str:
    cells = [[printable(cell) for cell in row] for row in rows]
    # One very long cell pushes its own row out, not all of them.
    widths = [min(max(map(len, column)), 48) for column in zip(*cells, strict=True)]
    lines = ("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)) for row in cells)
    return "\n".join(indent + line.rstrip() for line in lines)
