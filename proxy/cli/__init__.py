"""The `duckbrain-proxy` command.

aiohttp and structlog take longer to import than an inspection takes to run, so the commands that need
them import them when they are called.
"""

import click

from proxy.cli.demo import demo
from proxy.cli.entries import outbox
from proxy.cli.serve import serve
from proxy.cli.status import status


@click.group(commands=[serve, demo, status, outbox], context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="duckbrain-proxy", message="duckbrain-proxy %(version)s")
def main() -> None:
    """A write-ahead proxy for DuckBrain: a 201 means that the memory was read back.

    Exit status: 0 fine, 1 something is wrong, 2 bad usage, 3 could not tell.
    """
