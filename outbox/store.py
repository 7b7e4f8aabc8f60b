"""The outbox as asynchronous code sees it: reads, and writes that are durable when they return.

Coroutines that share a connection share its transaction, so one task does all the writing. Whatever
queued during a commit makes up the next one: many writers cost one sync, and a lone writer waits for
no timer. What has been committed is then published to the subscribers in this process.
"""

import asyncio
import threading
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from functools import partial
from itertools import product
from pathlib import Path
from types import SimpleNamespace
from typing import Any, TypeVar, cast

import aiosqlite

from outbox.clock import Clock
from outbox.database import Change, Database
from outbox.edits import Edits
from outbox.entry import Update
from outbox.errors import Damaged, explained, unusable
from outbox.queries import Queries
from outbox.reader import find_damage, read_only
from outbox.sealing import Sealer

T = TypeVar("T")
_Job = tuple[Change, asyncio.Future[Any]]
# More than the pages that recording an ordinary write changes.
_ROOM_FOR_A_WRITE = 128 * 1024
_LAZY = 0.02


class _Runner:
    """What aiosqlite has for a connection: `execute` calls a function, whose statements cost one hop in all.

    A hop to aiosqlite's thread for each statement would cost more than the sync.
    """

    def execute(self, _: str, function: Callable[[], object]) -> SimpleNamespace:
        return SimpleNamespace(fetchall=function)

    def close(self) -> None:
        """The `Database` closes the real one, under its write lock."""


class _Connection(aiosqlite.Connection):
    def __init__(self) -> None:
        super().__init__(cast(Any, _Runner), iter_chunk_size=1)
        # Or a program that never closes its outbox would never end. What it has committed is safe.
        self._thread.daemon = True

    async def run(self, function: Callable[[], T]) -> T:
        return cast(T, await self.execute_fetchall("", cast(Any, function)))


def _publish(updates: list[Update], subscribers: list[Callable[[Update], None]]) -> None:
    for update, subscriber in product(updates, subscribers):
        try:
            subscriber(update)
        except Exception as error:  # the others must still hear of it
            asyncio.get_running_loop().call_exception_handler(
                {"message": "a subscriber of the outbox failed", "exception": error}
            )


class Outbox:
    """Made by `open_outbox`."""

    def __init__(self, path: Path, database: Database, connection: _Connection) -> None:
        self.path = path
        # The first that any use of it has met. What is undamaged can still be read and written.
        self.damage: Damaged | None = None
        self._connection = connection
        self._database = database
        self._queue: list[_Job] = []
        self._writer: asyncio.Task[None] | None = None
        self._subscribers: list[Callable[[Update], None]] = []
        self._needs_sync = False
        self._closed = False
        self._has_failed = False

    @property
    def sealer(self) -> Sealer:
        return self._database.sealer

    def clock(self) -> Clock:
        """As `Queries.clock`, but with no read, so it can't give an entry's age."""
        noted = self._database.clock
        return noted if noted.is_current() else noted.updated(last_id=0)

    async def read(self, query: Callable[[Queries], T]) -> T:
        """Run `query` between commits. Raises `OutboxError` if the file cannot be read."""
        self._check_open()
        return await self._run(lambda: query(self._database.edits))

    async def scan(self, query: Callable[[Queries], T]) -> T:
        """As `read`, for a query that may walk through the whole outbox, and must not hold up the writes.

        It has a thread and a read-only connection of its own. Commits may come between its statements.
        """

        def run() -> T:
            with read_only(self.path) as queries:
                return query(queries)

        self._check_open()
        return await self._noting_damage(asyncio.to_thread(run))

    async def _run(self, function: Callable[[], T]) -> T:
        return await self._noting_damage(self._connection.run(function))

    async def _noting_damage(self, running: Awaitable[T]) -> T:
        try:
            with explained(self.path):
                return await running
        except Damaged as error:
            self.damage = self.damage or error
            raise

    async def check_intact(self, *, whatever_its_size: bool = False) -> None:
        """Raises `Damaged` for damage that is known, or that a look finds. Of a large outbox, it is brief."""
        await self.check_in_place()
        if not self.damage:
            cancelled = threading.Event()
            look = partial(
                find_damage, self.path, whatever_its_size=whatever_its_size, give_up=cancelled.is_set
            )
            looking = asyncio.get_running_loop().run_in_executor(None, look)
            try:
                await asyncio.shield(looking)
            finally:
                cancelled.set()
                found = await looking
            await self.check_in_place()  # a WAL that has just gone looks like damage
            self.damage = self.damage or found
        if self.damage:
            raise Damaged(self.path, self.damage.why)

    async def check_in_place(self) -> None:
        """Raises `Damaged` if one of its files has been removed or replaced, after saving what that held."""
        self._check_open()
        await self._run(self._database.check_in_place)

    def subscribe(self, subscriber: Callable[[Update], None]) -> Callable[[], None]:
        """Tell `subscriber` of each change committed through this object. Gives a function that ends this.

        It is called on the event loop, in the order of the changes and before their writers go on, so it
        must be quick. Another process's changes show only in `Queries.outside_version`.
        """
        self._subscribers.append(subscriber)
        return lambda: self._subscribers.remove(subscriber)

    def write(
        self,
        change: Callable[[Edits], T],
        *,
        lazily: bool = False,
        by: str | None = None,
        synced: bool = True,
    ) -> "asyncio.Future[T]":
        """Queue `change`, which runs whole or not at all, after those queued before it.

        The future is done once the change is synced to disk, and fails with `OutboxError` if it cannot be.
        Cancelling it withdraws a change that has not begun. `change` may be rolled back and run again.
        With `lazily` it waits a moment for the next commit, so as not to stand in that one's way. Unless
        it must be `synced`, a power cut may undo it until a later change has been.
        """
        self._check_open()
        done: asyncio.Future[T] = asyncio.get_running_loop().create_future()

        def apply(edits: Edits) -> object:
            edits.by = by
            return None if done.cancelled() else change(edits)

        self._queue.append((apply, done))
        self._needs_sync |= synced
        if not lazily:
            self._start_writing()
        elif len(self._queue) == 1:
            asyncio.get_running_loop().call_later(_LAZY, self._start_writing)
        return done

    def _start_writing(self) -> None:
        if self._queue and self._writer is None:
            self._writer = asyncio.create_task(self._write_queued())

    async def check_writable(self) -> None:
        """Raises `OutboxError` unless a commit reaches the disk."""
        # A commit that fails on a full disk leaves room for a smaller one, which would prove nothing.
        size = _ROOM_FOR_A_WRITE if self._has_failed else 8
        await self.write(lambda edits: edits.touch(size))
        if size == _ROOM_FOR_A_WRITE:
            self._has_failed = False

    async def shrink(self) -> bool:
        self._check_open()
        return await self._run(self._database.shrink)

    async def _write_queued(self) -> None:
        try:
            while self._queue:
                batch, self._queue = self._queue, []
                synced, self._needs_sync = self._needs_sync, False
                await self._commit(batch, synced=synced)
        finally:
            self._writer = None

    async def _commit(self, batch: list[_Job], *, synced: bool) -> None:
        def commit() -> list[object]:
            self._database.set_synced(synced)
            return self._database.commit([job[0] for job in batch])

        try:
            results = await self._run(commit)
        except Exception as error:
            self._has_failed = True
            results = [error] * len(batch)
        else:
            asyncio.get_running_loop().call_soon(_publish, self._database.edits.updates, [*self._subscribers])
        for (_, done), result in zip(batch, results, strict=True):
            if done.cancelled():
                continue
            if isinstance(result, Exception):
                done.set_exception(result)
            else:
                done.set_result(result)

    def _check_open(self) -> None:
        if self._closed:
            raise unusable(self.path, "it is closed")

    async def _close(self) -> None:
        self._closed = True
        try:
            self._start_writing()
            if self._writer:
                await self._writer
            await self._connection.run(self._database.close)
        finally:
            await self._connection.close()


@asynccontextmanager
async def open_outbox(
    path: Path, *, secret: bytes | None = None, drive: bool = False, seals: bool = True, lock_wait: float = 5
) -> AsyncIterator[Outbox]:
    """Open an outbox for writing, and make it if there is none.

    Credentials are sealed with `secret`, or else with a key file beside the outbox; a user that
    `seals` none needs neither. With `drive`, hold the driver lock until the end, or raise `DriverBusy`.
    """
    database = await asyncio.to_thread(Database, path, secret=secret, drive=drive, lock_wait=lock_wait)
    connection = _Connection()
    outbox = Outbox(path, database, connection)
    try:
        await connection
        if seals:  # now, so that a bad secret is told at the start
            await connection.run(lambda: database.sealer)
        yield outbox
    finally:
        await asyncio.shield(outbox._close())
