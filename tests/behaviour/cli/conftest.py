import asyncio
from contextlib import closing

import pytest
import structlog
from click.testing import CliRunner

from outbox.store import Database
from proxy.cli import main


@pytest.fixture
def path(tmp_path):
    """Where the commands look when they are not told."""
    return tmp_path / "xdg-state" / "duckbrain-proxy" / "outbox.db"


@pytest.fixture
def edits(path):
    with closing(Database(path, secret=None, lead=False, lock_wait=5)) as database:
        database.connection.execute("PRAGMA synchronous = OFF")
        yield database.edits


@pytest.fixture
def run():
    """Runs a command in this process. A traceback fails the test."""
    logging = structlog.get_config()

    def run(*arguments, env=None):
        return CliRunner().invoke(
            main, list(map(str, arguments)), env=env, catch_exceptions=False, color=True
        )

    yield run
    structlog.configure(**logging)


@pytest.fixture
def command(run):
    async def command(*arguments, exits=0, env=None):
        result = await asyncio.to_thread(run, *arguments, env=env)
        assert result.exit_code == exits, result.output
        return result.output

    return command
