"""The real outbox on a simulated disk, whose commits take time and can fail, and whose power can be cut."""

import asyncio
import sqlite3
from collections import deque
from contextlib import ExitStack, closing
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

from outbox.files import beside
from outbox.sealing import Sealer
from outbox.store import Database, Outbox
from tests.proof.connections import Kept, opening, recovered
from tests.proof.weather import OF_A_COMMIT

_FULL = 2


@cache
def blank():
    """Making the tables and deriving the key would each cost as much as a whole run."""
    with TemporaryDirectory() as folder:
        Database(Path(folder, "blank")).close()
        return Path(folder, "blank").read_bytes(), Sealer(b"a secret", salt=b"a salt")


def _no_room(_):
    raise sqlite3.OperationalError("database or disk is full")


class Disk(Database):
    """One life of the outbox's files, from opening them to a power cut.

    SQLite's syncs are not made but modelled, from the setting that the product has chosen. A cut keeps
    the WAL up to some point after the last sync, and SQLite recovers from that.
    """

    def __init__(self, path, weather):
        tables, self.sealer = blank()
        if not path.exists():
            path.write_bytes(tables)
        self._kept = Kept.at(path)
        with opening(self._kept.of_proxy):
            super().__init__(path)
        self.path, self._wal, self._weather = path, beside(path, "-wal"), weather
        [(level,)] = self.connection.execute("PRAGMA synchronous")
        self._syncs = level >= _FULL
        self.connection.executescript("PRAGMA synchronous = OFF; PRAGMA wal_autocheckpoint = 0")
        # The WAL's length at the last sync, and after each commit since.
        self._lengths = [0]
        self._is_sync_due, self._number = False, 0
        self.fault = None
        self.has_committed = False

    def set_synced(self, is_synced):
        self._is_synced = is_synced

    def commit(self, changes):
        self.has_committed, self.fault = True, self._weather.draw(OF_A_COMMIT)
        results = super().commit([*changes, _no_room] if self.fault == "failing commit" else changes)
        self._lengths.append(self._wal.stat().st_size)
        # A commit that changed nothing writes nothing, and so syncs nothing.
        self._is_sync_due = self._syncs and self._is_synced and self._lengths[-1] != self._lengths[-2]
        return results

    def _note_synced(self, number):
        self._number = number

    def sync(self):
        if self._is_sync_due:
            super()._note_synced(self._number)
            self._lengths = self._lengths[-1:]

    def cut_power(self):
        # A few bytes more, so that half a frame of the first lost commit is there too.
        kept, whole = self._weather.choice(self._lengths), self._lengths[-1]
        left = b""
        if kept != whole:  # recovered at once, so that the next life starts with an empty WAL
            left = recovered(self.path.read_bytes(), self._wal.read_bytes()[: kept + 2000])
        self.close()
        self._kept.end_life(left)

    def edit_from_outside(self, change):
        """As a command does it: on a connection of its own, whose commit the driver has to notice."""
        with opening(self._kept.of_commands):
            other = Database(self.path)
        with closing(other):
            other.connection.executescript("PRAGMA synchronous = OFF; PRAGMA wal_autocheckpoint = 0")
            try:
                return other.commit_one(change)
            finally:
                self._lengths = [self._wal.stat().st_size]


class Worker:
    """Stands for the outbox's thread. It runs one function at a time, even if nobody waits any more."""

    def __init__(self, disk, life, weather, *, sync_time):
        self.outbox = Outbox(disk.path, disk, self)
        self._committing = ExitStack()
        self._disk, self._life, self._weather, self._sync_time = disk, life, weather, sync_time
        self._loop = asyncio.get_running_loop()
        self._jobs = deque()

    async def run(self, function):
        self._life.check()
        self._jobs.append((function, done := self._loop.create_future()))
        if len(self._jobs) == 1:
            self._loop.call_soon(self._work)
        return await done

    def _work(self):
        if self._life.is_over:
            return
        disk, weather = self._disk, self._weather
        disk.has_committed = False
        try:
            result = self._jobs[0][0]()
        except Exception as error:
            result = error
        if not disk.has_committed and weather.random() < 0.7:
            self._finish(result)
        elif not disk.has_committed:
            self._loop.call_later(weather.random() * self._sync_time / 10, self._finish, result)
        elif disk.fault == "power cut in a commit":
            self._life.end()
        else:
            self._committing.enter_context(self._life.busy())
            seconds = 5 if disk.fault == "stalling disk" else self._sync_time
            self._loop.call_later(weather.expovariate(1 / seconds), self._finish, result)

    def _finish(self, result):
        self._committing.close()
        self._disk.sync()
        if self._life.is_over or (self._disk.has_committed and not self._life.survives_step()):
            return
        _, done = self._jobs.popleft()
        if not done.cancelled():
            (done.set_exception if isinstance(result, Exception) else done.set_result)(result)
        if self._jobs:
            self._loop.call_soon(self._work)
