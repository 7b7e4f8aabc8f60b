from contextlib import closing

import pytest

from outbox.store import Database, open_outbox


@pytest.fixture
def path(tmp_path):
    return tmp_path / "state" / "outbox.db"


@pytest.fixture
def database(path):
    with closing(Database(path, secret=None, lead=False, lock_wait=5)) as opened:
        yield opened


@pytest.fixture
def edits(database):
    """Outside any transaction, so that nothing is rolled back for the code under test."""
    database.connection.execute("PRAGMA synchronous = OFF")
    return database.edits


@pytest.fixture
async def outbox(path):
    async with open_outbox(path) as opened:
        yield opened
