"""Connections that outlast a simulated proxy, since compiling SQL anew in each life is a quarter of a run.

Only the compiled statements are kept. At the end of a life the WAL is emptied, the file is replaced with
what the power cut has left, and every cached page is dropped.
"""

import os
import shutil
import sqlite3
from contextlib import closing, contextmanager
from functools import cache
from multiprocessing.util import Finalize
from pathlib import Path
from tempfile import mkdtemp

import pytest

from outbox import store
from outbox.files import beside

MEMORY = "/dev/shm" if os.access("/dev/shm", os.W_OK) else None
# To set one of these again, even to the value that it has, discards every compiled statement.
_FLAGS = ("PRAGMA foreign_keys =", "PRAGMA fullfsync =")
_CHECKPOINT = "PRAGMA synchronous = OFF; PRAGMA wal_checkpoint(TRUNCATE)"


class _Connection(sqlite3.Connection):
    flags = frozenset()

    def execute(self, sql, values=()):
        if sql.startswith(_FLAGS):
            if sql in self.flags:
                return None
            self.flags |= {sql}
        return super().execute(sql, values)

    def close(self):
        self.rollback()


def _disconnect(connections):
    for connection in connections:
        sqlite3.Connection.close(connection)


class Kept:
    """The connections to one outbox: the proxy's, and that of commands."""

    _latest = None

    @classmethod
    def at(cls, path):
        if not (cls._latest and cls._latest.path == path):
            cls.close()
            cls._latest = cls(path)
        return cls._latest

    @classmethod
    def close(cls):
        if cls._latest:
            cls._latest._disconnect()
        cls._latest = None

    def __init__(self, path):
        self.path = path
        self.of_proxy, self.of_commands = self._connections = [
            sqlite3.connect(path, isolation_level=None, cached_statements=1000, factory=_Connection)
            for _ in range(2)
        ]
        self._schema = self._schema_version()
        self._disconnect = Finalize(None, _disconnect, [self._connections], exitpriority=1)

    def _schema_version(self):
        return self.of_proxy.execute("PRAGMA schema_version").fetchall()

    def end_life(self, main=b""):
        """Empty the WAL, and go on from `main` as the outbox's file if it is given."""
        self.of_proxy.executescript(_CHECKPOINT)
        assert not beside(self.path, "-wal").stat().st_size
        is_mutated = self._schema_version() != self._schema
        for connection in self._connections:
            connection.execute("PRAGMA shrink_memory")
        # SQLite goes on believing in the file's length, though it uses no page beyond the header's count.
        length = self.path.stat().st_size
        if is_mutated or len(main) > length:
            self.close()
        if main:
            self.path.write_bytes(main.ljust(length, b"\0"))


@cache
def _folder_of(process):
    folder = Path(mkdtemp(prefix=f"simulation-{process}-", dir=MEMORY))
    Finalize(None, shutil.rmtree, [folder], exitpriority=0)  # unlike `atexit`, in a pool's workers too
    return folder


def folder_for_a_run(blank):
    """The same folder each time, with nothing in it but an outbox whose file is `blank`."""
    folder = _folder_of(os.getpid())
    for each in folder.iterdir():
        if each.is_dir():
            shutil.rmtree(each)
        elif each.name not in ("outbox.db", "outbox.db-wal", "outbox.db-shm"):
            each.unlink()
    if (path := folder / "outbox.db").exists():
        Kept.at(path).end_life(blank)
    return folder


def recovered(main, wal):
    """The file that SQLite makes of these two after a power cut."""
    (path := _folder_of(os.getpid()) / "cut.db").write_bytes(main)
    beside(path, "-wal").write_bytes(wal)
    with closing(sqlite3.connect(path)) as recovery:
        recovery.executescript(_CHECKPOINT)
    return path.read_bytes()


@contextmanager
def opening(connection):
    """Within this, a `Database` takes this connection, and does not first ask whether it has an outbox."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(store, "_prepare", lambda _: None)
        patch.setattr(sqlite3, "connect", lambda *_, **__: connection)
        yield
