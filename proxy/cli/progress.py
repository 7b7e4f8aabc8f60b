"""One line on standard error that says what a long run is doing."""

import math
import shutil
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import click

from proxy.health.words import printable

# Seconds between two updates. A log gets few, since there each one stays.
_ON_A_TERMINAL = 0.25
_IN_A_LOG = 15.0
_ERASE = "\r\x1b[K"


@contextmanager
def progress_line(title: str) -> Iterator[Callable[[str], None]]:
    """Gives a function to tell each step to. A thread draws it, so the clock runs on during a long one."""
    step, started, ended = "connecting", time.monotonic(), threading.Event()
    is_terminal = sys.stderr.isatty()

    def tell(text: str) -> None:
        nonlocal step
        step = text

    def draw() -> None:
        while not ended.wait(_ON_A_TERMINAL if is_terminal else _IN_A_LOG):
            line = printable(f"{title}: {step} ({math.floor(time.monotonic() - started)} s)")
            if is_terminal:
                line = _ERASE + line[: shutil.get_terminal_size().columns - 1]
            click.echo(line, err=True, nl=not is_terminal)
        if is_terminal:
            click.echo(_ERASE, err=True, nl=False)

    drawer = threading.Thread(target=draw, daemon=True)
    drawer.start()
    try:
        yield tell
    finally:
        ended.set()
        drawer.join()
