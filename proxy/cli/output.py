"""What the commands print. Keys and content come from callers, so nothing reaches a terminal raw."""

import json
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

import click

from outbox.entry import Entry
from outbox.errors import OutboxError, sqlite_explained
from outbox.queries import Queries
from outbox.reader import read_only
from proxy.health.words import printable, timestamp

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
    from outbox.database import Database

    with inspecting(path):
        pass
    try:
        with sqlite_explained(path), closing(Database(path, secret=secret)) as database:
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


def describe(entry: Entry) -> dict[str, object]:
    """The members of an entry in JSON output."""
    return {
        "id": entry.id,
        "state": entry.state,
        "namespace": entry.namespace or None,
        "key": entry.key or None,
        "memory_id": entry.memory_id,
        "attempts": entry.attempts,
        "cause": entry.cause,
        "cause_code": entry.cause_code,
        "operation": entry.operation,
        "target_id": entry.target_id,
        "origin": entry.origin,
        "parked_from": entry.parked_from,
        "created_at": timestamp(entry.created_at),
        "updated_at": timestamp(entry.updated_at),
    }
