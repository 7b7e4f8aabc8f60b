"""Writes to an outbox: `Database` for a command that may block, and `Outbox` for asynchronous code.

A change is made whole or not at all, and is on the disk when its writer hears of it, unless that writer has
said that it need not be.

Coroutines that share a connection share its transaction, so one task does all the writing. Whatever
queued during a commit makes up the next one: many writers cost one sync, and a lone writer waits for
no timer. What has been committed is then published to the subscribers in this process.
"""

import asyncio
import sqlite3
import threading
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import ExitStack, asynccontextmanager, closing, suppress
from functools import cached_property, partial
from itertools import product
from pathlib import Path
from types import SimpleNamespace
from typing import Any, TypeVar, cast

import aiosqlite

from outbox import reader
from outbox.backup import disown_if_copy, settle_in
from outbox.clock import Clock
from outbox.edits import Edits
from outbox.entry import Update
from outbox.files import (
    POLL,
    Damaged,
    OpenFiles,
    OutboxError,
    WriteLock,
    explained,
    has_leader,
    leader_lock,
    unusable,
)
from outbox.queries import Queries
from outbox.reader import NoOutbox, find_damage, read_only
from outbox.sealing import Sealer, file_secret

T = TypeVar("T")
Change = Callable[[Edits], object]
_Job = tuple[Change, asyncio.Future[Any]]
# More than the pages that recording an ordinary write changes.
_ROOM_FOR_A_WRITE = 128 * 1024
_LAZY = 0.02


def _prepare(path: Path) -> None:
    """Make sure that `path` is an outbox or may become one, before any file is put beside it."""
    with explained(path):
        with suppress(NoOutbox), read_only(path, as_written=True):
            return
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        # Only if it is missing: closing any descriptor of an open database drops the process's locks on it.
        if not path.exists():
            path.touch(mode=0o600)  # SQLite gives its own files the same mode


class Database:
    """The one writable connection, and the transaction that a batch of changes shares. It blocks."""

    def __init__(
        self, path: Path, *, secret: bytes | None = None, lead: bool = False, lock_wait: float = 5
    ) -> None:
        _prepare(path)
        self._path = path
        self._secret = secret
        self._leads = lead
        self._is_synced = True
        with explained(path), ExitStack() as opened:
            if lead:
                opened.enter_context(leader_lock(path))
            self._lock = opened.enter_context(closing(WriteLock(path, wait=lock_wait)))
            # Opened on one thread and then used on aiosqlite's alone.
            self.connection = sqlite3.connect(
                path, timeout=lock_wait, isolation_level=None, check_same_thread=False
            )
            opened.callback(self._disconnect)
            self.edits = Edits(self.connection)
            with self._lock.held():
                self._configure()
            self.clock = self.edits.clock()
            self._files = opened.enter_context(closing(OpenFiles(path, self.connection, leads=lead)))
            self.close = opened.pop_all().close

    @cached_property
    def sealer(self) -> Sealer:
        """Made on demand, since most commands seal nothing and so need no secret."""
        with explained(self._path), self._lock.held():
            source = "environment" if self._secret else "file"
            served_source = self.edits.setting("secret_source")
            if not self._leads and (source, served_source) == ("file", "environment"):
                raise unusable(
                    self._path, "its proxy takes its secret from DUCKBRAIN_PROXY_SECRET; set that too"
                )
            sealer = Sealer(self._secret or file_secret(self._path), salt=self.edits.setting("salt"))
            secret_id, served_id = sealer.identify((("secret", ""),)), self.edits.setting("secret_id")
            if self._leads and (source, secret_id) != (served_source, served_id):
                self.edits.keep_setting("secret_source", source)
                self.edits.keep_setting("secret_id", secret_id)
        # What this process sealed, the leader would have to park.
        if not self._leads and served_id not in (None, secret_id) and has_leader(self._path):
            raise unusable(self._path, "its running proxy has another secret; check DUCKBRAIN_PROXY_SECRET")
        return sealer

    def _configure(self) -> None:
        db = self.connection
        is_blank = reader.is_blank(db, self._path)
        if is_blank:  # it can be chosen only before the first page is written
            db.execute("PRAGMA auto_vacuum = INCREMENTAL")
        else:
            disown_if_copy(db, self._lock)
        if db.execute("PRAGMA journal_mode = WAL").fetchone() != ("wal",):
            raise unusable(self._path, "its file system cannot hold a SQLite WAL; use a local disk")
        db.execute("PRAGMA synchronous = FULL")
        db.execute("PRAGMA fullfsync = ON")  # on macOS a plain fsync stops at the drive's cache
        db.execute("PRAGMA temp_store = MEMORY")
        db.execute("PRAGMA journal_size_limit = 16777216")
        if is_blank:
            reader.create(db)
        elif reader.format_of(db) < reader.FORMAT:
            # It would take a PUT's entry for a POST's, and write causes without their codes.
            if not self._leads and has_leader(self._path):
                raise unusable(self._path, "an older release is serving it; restart the proxy with this one")
            reader.upgrade(db)
        db.execute("PRAGMA foreign_keys = ON")
        db.execute("PRAGMA secure_delete = FAST")  # an erased credential is overwritten, not just unlinked
        settle_in(db, self._lock)

    def set_synced(self, is_synced: bool) -> None:
        """Whether the commits that follow wait for the disk. One that does takes all before it along."""
        if is_synced != self._is_synced:
            self.connection.execute(f"PRAGMA synchronous = {'FULL' if is_synced else 'NORMAL'}")
            self._is_synced = is_synced

    def commit(self, changes: Sequence[Change]) -> list[object]:
        """Apply all the changes with one sync. Gives each one's result, or the exception that it raised."""
        with explained(self._path), self._lock.held():
            self._files.check_in_place()
            failed: dict[int, Exception] = {}
            while True:
                self.edits.updates = []
                self.connection.execute("BEGIN IMMEDIATE")
                rows_changed = self.connection.total_changes
                try:
                    self.clock = self.edits.note_clock()
                    if (results := self._apply(changes, failed)) is not None:
                        # Only a synced commit is counted, since only that may be told to the lock file.
                        is_counted = self._is_synced and self.connection.total_changes != rows_changed
                        number = self.edits.count_up("commits") if is_counted else None
                        self.connection.execute("COMMIT")
                        self._files.check_committed()
                        if number:
                            self._note_synced(number)
                        return results
                finally:
                    if self.connection.in_transaction:
                        self.connection.execute("ROLLBACK")

    def _note_synced(self, number: int) -> None:
        self._lock.note_commit(number)

    def commit_one(self, change: Callable[[Edits], T]) -> T:
        [result] = self.commit([change])
        if isinstance(result, Exception):
            raise result
        return cast(T, result)

    def check_in_place(self) -> None:
        """Raises `Damaged` if a file of the outbox has been removed or replaced."""
        with explained(self._path):
            if self._files.displaced():
                with self._lock.held():
                    self._files.check_in_place()

    def give_way(self) -> None:
        """Call between the transactions of a long job. The write lock has no queue, and a server polls it."""
        time.sleep(5 * POLL)

    def shrink(self) -> bool:
        """Pruned pages leave the file only at a checkpoint, and an idle outbox would not come to one.

        Gives False if a reader held it up.
        """
        with explained(self._path), self._lock.held():
            [(busy, logged, moved)] = self.connection.execute("PRAGMA wal_checkpoint(PASSIVE)")
        return not busy and moved == logged

    def _apply(self, changes: Sequence[Change], failed: dict[int, Exception]) -> list[object] | None:
        """A change that fails is undone alone. A disk that fails takes the whole batch with it.

        A savepoint for each change would copy every page that it touches. So when one fails half done,
        which is rare, it goes into `failed` and this gives None: roll back, and apply the others again.
        """
        results: list[object] = []
        for index, change in enumerate(changes):
            rows_changed = self.connection.total_changes
            try:
                results.append(failed[index] if index in failed else change(self.edits))
            except Exception as error:
                if type(error) in (sqlite3.OperationalError, sqlite3.DatabaseError):
                    raise
                if self.connection.total_changes != rows_changed:
                    failed[index] = error
                    return None
                results.append(error)
        return results

    def _disconnect(self) -> None:
        with ExitStack() as stack:
            # A writer that keeps the lock has the file open, and then closing makes no checkpoint.
            with suppress(OutboxError):
                stack.enter_context(self._lock.held())
            self.connection.close()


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
            # After a failed sync, SQLite may still find the commit when it recovers from a crash. Such a
            # write is delivered after all, and its caller's retry joins it.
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
    path: Path, *, secret: bytes | None = None, lead: bool = False, seals: bool = True, lock_wait: float = 5
) -> AsyncIterator[Outbox]:
    """Open an outbox for writing, and make it if there is none.

    Credentials are sealed with `secret`, or else with a key file beside the outbox; a user that
    `seals` none needs neither. With `lead`, hold the leader lock until the end, or raise `LeaderBusy`.
    """
    database = await asyncio.to_thread(Database, path, secret=secret, lead=lead, lock_wait=lock_wait)
    connection = _Connection()
    outbox = Outbox(path, database, connection)
    try:
        await connection
        if seals:  # now, so that a bad secret is told at the start
            await connection.run(lambda: database.sealer)
        yield outbox
    finally:
        await asyncio.shield(outbox._close())
