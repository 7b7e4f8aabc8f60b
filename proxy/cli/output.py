"""What the commands share while they run: errors and exit statuses, tables, and the progress line.

Keys and content come from callers, so nothing reaches a terminal raw.
"""

import gc
import json
import math
import sys
import threading
import time
from collections.abc import Callable, Coroutine, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import click

from outbox.files import OutboxError
from outbox.queries import Queries
from outbox.reader import read_only
from proxy.text import Counted, printable

if TYPE_CHECKING:
    from outbox.store import Database

T = TypeVar("T")

# For each verdict.
EXIT_STATUS = {"VERIFIED": 0, "FAILED": 1, "UNVERIFIED": 3}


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
    from proxy.engine import actions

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


# One line on standard error that says what a long run is doing.

# Seconds between two lines in a log, which gets few, since there each one stays.
_IN_A_LOG = 15.0


class _Run:
    def __init__(self, title: str) -> None:
        self.step = "connecting"
        self._title, self._started = title, time.monotonic()

    def tell(self, step: str) -> None:
        self.step = step

    def line(self) -> str:
        return printable(f"{self._title}: {self.step} ({math.floor(time.monotonic() - self._started)} s)")


@contextmanager
def progress_line(title: str) -> Iterator[Callable[[str], None]]:
    """Gives a function to tell each step to. A thread draws it, so the clock runs on during a long one."""
    run = _Run(title)
    with _on_a_terminal(run) if sys.stderr.isatty() else _in_a_log(run):
        yield run.tell


def _on_a_terminal(run: _Run) -> AbstractContextManager[object]:
    from rich.console import Console
    from rich.live import Live
    from rich.progress_bar import ProgressBar
    from rich.table import Table
    from rich.text import Text

    def draw() -> Table:
        total, done = (step.total, step.done) if isinstance(step := run.step, Counted) else (None, 0)
        row = Table.grid(padding=(0, 1))
        # As Text, so that brackets in a name are not taken for markup.
        row.add_row(ProgressBar(total, done, width=20), Text(run.line(), no_wrap=True, overflow="ellipsis"))
        return row

    # Standard output is left alone, as it may be a pipe that awaits the report.
    return Live(console=Console(stderr=True), get_renderable=draw, transient=True, redirect_stdout=False)


@contextmanager
def _in_a_log(run: _Run) -> Iterator[None]:
    ended = threading.Event()

    def draw() -> None:
        while not ended.wait(_IN_A_LOG):
            click.echo(run.line(), err=True)

    drawer = threading.Thread(target=draw, daemon=True)
    drawer.start()
    try:
        yield
    finally:
        ended.set()
        drawer.join()


# The pace of Python's garbage collector, for the commands that it would slow.

WHILE_SERVING = 20_000


def collect_every(objects: int) -> None:
    """Until the command ends, let so many new objects gather before a collection."""
    click.get_current_context().call_on_close(partial(gc.set_threshold, *gc.get_threshold()))
    gc.set_threshold(objects)


def silence_logs() -> None:
    """The report says what happened, and a log line would break its JSON."""
    import structlog

    structlog.configure(logger_factory=structlog.ReturnLoggerFactory())


def run_with_progress(title: str, work: Callable[[Callable[[str], None]], Coroutine[Any, Any, T]]) -> T:
    """Run a command's work with DuckBrain. `work` is given a function to tell each step to."""
    import asyncio

    from proxy.duckbrain.failures import NoVerdict

    silence_logs()
    # A census makes millions of objects and frees few, so collecting at the usual pace costs a third of it.
    collect_every(2_000_000)
    try:
        with progress_line(title) as progress:
            return asyncio.run(work(progress))
    except NoVerdict as error:
        raise CannotTell(str(error)) from None
