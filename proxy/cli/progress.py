"""One line on standard error that says what a long run is doing."""

import math
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager

import click

from proxy.health.words import Counted, printable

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
