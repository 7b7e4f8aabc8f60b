"""The `duckbrain-proxy` command.

aiohttp and structlog take longer to import than an inspection takes to run, so the commands that need
them import them when they are called.
"""

import io
import os
import signal
import sys
from typing import Any

# Before the imports, which are most of a start. A SIGHUP waits until `serve` can reload.
if sys.argv[1:2] == ["serve"]:
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGHUP])

import click

from proxy.cli.actions import ack, backup, discard, pause, prune, resume, retry
from proxy.cli.demo import demo
from proxy.cli.entries import export, list_entries, show
from proxy.cli.init import init
from proxy.cli.output import CannotTell
from proxy.cli.reconcile import check, reconcile, record
from proxy.cli.recover import recover, verify
from proxy.cli.serve import mcp, serve
from proxy.cli.status import doctor, page, status
from proxy.streams import make_standard_streams_wait
from proxy.text import printable


@click.group(commands=[list_entries, show, export, retry, discard, ack, pause, resume, prune, backup])
def outbox() -> None:
    """Inspect and mend the outbox, with or without a running proxy."""


class _Commands(click.Group):
    def main(self, *args: Any, **options: Any) -> Any:
        make_standard_streams_wait()
        for name in ("stdout", "stderr"):
            if getattr(sys, name) is None:  # closed by the caller, who still goes by the exit status
                setattr(sys, name, open(os.devnull, "w"))  # noqa: PTH123, SIM115
        if isinstance(sys.stdout, io.TextIOWrapper):  # a key can hold what the locale cannot show
            sys.stdout.reconfigure(errors="backslashreplace")
        try:
            return super().main(*args, **options)
        except OSError as error:
            sys.stdout = None  # or Python tries once more, at exit, to write what is left
            if isinstance(error, BrokenPipeError):  # quietly, as click ends a command, and `| head` expects
                sys.exit(1)
            CannotTell(f"{error.filename or 'cannot write the output'}: {error.strerror}").show()
            sys.exit(CannotTell.exit_code)

    def invoke(self, ctx: click.Context) -> object:
        try:
            return super().invoke(ctx)
        except click.UsageError as error:
            # It may quote an argument, which a script may have taken from a key.
            vars(error)["message"] = printable(error.message, keep="\n")
            raise


@click.group(
    cls=_Commands,
    commands=[
        serve,
        mcp,
        demo,
        doctor,
        status,
        page,
        outbox,
        init,
        reconcile,
        check,
        record,
        verify,
        recover,
    ],
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(package_name="duckbrain-proxy", message="duckbrain-proxy %(version)s")
def main() -> None:
    """A write-ahead proxy for DuckBrain: a 201 means that the memory was read back.

    To begin, run `init --save` and then `serve`.

    Exit status: 0 fine, 1 something is wrong, 2 bad usage, 3 could not tell.
    """
