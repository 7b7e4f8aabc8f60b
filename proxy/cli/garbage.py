"""The pace of Python's garbage collector, for the commands that it would slow."""

import gc
from functools import partial

import click

WHILE_SERVING = 20_000


def collect_every(objects: int) -> None:
    """Until the command ends, let so many new objects gather before a collection."""
    click.get_current_context().call_on_close(partial(gc.set_threshold, *gc.get_threshold()))
    gc.set_threshold(objects)
