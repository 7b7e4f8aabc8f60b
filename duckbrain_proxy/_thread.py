"""Keeps the engine on a thread and an event loop of its own, out of reach of what the program does to its.

A program may block its loop, and `asyncio.run` ends by cancelling every task and closing every generator at
once. The engine must neither stall in the first case, nor be taken apart out of order in the second.
"""

import asyncio
import os
import threading
from collections.abc import AsyncGenerator, Callable, Coroutine, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractAsyncContextManager, contextmanager, suppress
from contextvars import copy_context
from functools import partial
from typing import Any, TypeVar

from duckbrain_proxy._errors import OutboxUnavailable
from proxy.engine.engine import Engine
from proxy.tasks import Detached

T = TypeVar("T")

# A process id for each use of an outbox that is under way. A fork copies it, and never ends those uses.
_users: list[int] = []


@contextmanager
def using_outbox() -> Iterator[None]:
    """A fork inherits SQLite's belief that it holds locks, but not the locks, and would lose its commits."""
    if _users[:1] not in ([], [pid := os.getpid()]):
        raise OutboxUnavailable(
            "this process cannot use an outbox, as it was forked while one was open; "
            "fork before opening it, or give multiprocessing the start method 'spawn'"
        )
    _users.append(pid)
    try:
        yield
    finally:
        _users.pop()


class Threads(ThreadPoolExecutor):
    """Python's own pool takes no work once the main thread has ended, although other threads run on."""

    def submit(self, work: Callable[..., T], /, *arguments: Any, **keywords: Any) -> Future[T]:
        with suppress(RuntimeError):
            return super().submit(work, *arguments, **keywords)
        done: Future[T] = Future()
        done.set_running_or_notify_cancel()

        def run() -> None:
            try:
                done.set_result(work(*arguments, **keywords))
            except BaseException as error:
                done.set_exception(error)

        threading.Thread(target=run).start()
        return done


class EngineThread:
    """If the program's loop ends before `close` is called, that closes it."""

    def __init__(self, opening: AbstractAsyncContextManager[Engine]) -> None:
        self._opened: Future[Engine] = Future()
        self._may_close: Future[None] = Future()
        self._closed: Future[None] = Future()
        self._calls = Detached()
        for each in (self._opened, self._closed):  # so that a waiter's cancellation leaves them be
            each.set_running_or_notify_cancel()
        # A daemon, or a program that abandons its loop would never end. What is recorded is on the disk.
        run = partial(copy_context().run, self._run, opening)  # the context says where to log
        self._thread = threading.Thread(target=run, name="duckbrain_proxy", daemon=True)
        self._thread.start()
        self._closer = self._close_with_loop()

    async def wait_until_open(self) -> None:
        await anext(self._closer)
        await asyncio.wrap_future(self._opened)

    async def call(self, work: Callable[[Engine], Coroutine[Any, Any, T]]) -> T:
        """Calls begin in the order in which they are made."""
        if self._may_close.done():
            raise OutboxUnavailable("the outbox cannot be used through this Proxy: it is closed")

        async def call() -> T:
            return await self._calls.add(work(self._opened.result()))

        return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(call(), self._loop))

    def heard(self, call_id: str) -> None:
        """The program has this write's success, so the same call again is no retry of it."""
        with suppress(RuntimeError):  # it has closed meanwhile
            self._loop.call_soon_threadsafe(self._opened.result().heard, call_id)

    async def close(self) -> None:
        self._may_close.cancel()
        try:
            await asyncio.wrap_future(self._closed)
            self._thread.join()
        finally:
            with suppress(RuntimeError):  # it is being closed already
                await self._closer.aclose()

    async def _close_with_loop(self) -> AsyncGenerator[None, None]:
        """`asyncio.run` closes a generator only after the last task has ended, which may yet write."""
        try:
            yield
        finally:
            if not self._may_close.done():
                await self.close()

    def _run(self, opening: AbstractAsyncContextManager[Engine]) -> None:
        try:
            with using_outbox():
                asyncio.run(self._hold(opening))
            self._closed.set_result(None)
        except BaseException as error:
            if self._opened.done():
                self._closed.set_exception(error)
            else:
                self._closed.set_result(None)
                self._opened.set_exception(error)

    async def _hold(self, opening: AbstractAsyncContextManager[Engine]) -> None:
        self._loop = asyncio.get_running_loop()
        self._loop.set_default_executor(Threads())
        async with opening as engine:
            self._opened.set_result(engine)
            await asyncio.wait([asyncio.wrap_future(self._may_close)])
        await self._calls.finish()  # each is told by now that the outbox is closed
