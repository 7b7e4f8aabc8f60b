"""A clock that skips the time in which everything in the process only waits.

Sockets, threads and files stay real, so a test runs as it would without it, less its idle time. The
simulation's loop can't do that: it has neither sockets nor threads. Time passes at its usual rate while
anything works, and from the start of a child process on, whose work can't be seen from here.
"""

import asyncio
import math
import select
import selectors
import threading
import time
from contextlib import contextmanager

import aiosqlite
import pytest
import time_machine

from duckbrain_proxy._thread import EngineThread

# Real seconds of silence before each leap, for what the kernel has yet to deliver.
_SILENCE = 0.001
_LONGEST_LEAP = 1


class VirtualClock:
    def __init__(self, traveller):
        self.skipped = 0.0
        self._traveller = traveller
        self._lock = threading.RLock()
        # What keeps a thread at work: the test itself, and each job that was handed to another thread.
        self._jobs = 1
        # When each waiting event loop has its next timer. Such a loop accounts for one job.
        self._waiting = {}

    def leap(self, seconds):
        """Move both clocks on at once. Timers that fall due on the way fire late."""
        with self._lock:
            self.skipped += seconds
            self._traveller.shift(seconds)

    def step(self, seconds):
        """Set the wall clock. To a process, a suspend of its host is such a step forward."""
        self._traveller.shift(seconds)

    def _count(self, jobs):
        with self._lock:
            self._jobs += jobs

    def _counted(self, start):
        """`start` gives a future, which is a job until it is done."""

        def counted(*args, **options):
            self._count(1)
            job = start(*args, **options)
            job.add_done_callback(lambda _: self._count(-1))
            return job

        return counted

    def _awaited(self, work):
        async def awaited(*args, **options):
            self._count(1)
            try:
                return await work(*args, **options)
            finally:
                self._count(-1)

        return awaited

    def _select(self, selector, timeout, poll):
        until = math.inf if timeout is None else time.monotonic() + timeout
        with self._lock:
            self._waiting[selector] = until
        try:
            while not (events := poll(selector, min(until - time.monotonic(), _SILENCE))):
                self._leap_if_idle()
                if time.monotonic() >= until:
                    break
            return events
        finally:
            with self._lock:
                del self._waiting[selector]

    def _leap_if_idle(self):
        with self._lock:
            # A selector is itself readable while its loop has events to wake up for.
            if len(self._waiting) >= self._jobs and not select.select(self._waiting, [], [], 0)[0]:
                self.leap(min(max(min(self._waiting.values()) - time.monotonic(), 0), _LONGEST_LEAP))

    def _install(self, patch):
        monotonic, poll = time.monotonic, selectors.DefaultSelector.select
        loop, spawn = asyncio.BaseEventLoop, asyncio.BaseEventLoop.subprocess_exec

        def wait(selector, timeout=None):
            return poll(selector, 0) if timeout == 0 else self._select(selector, timeout, poll)

        def spawn_for_good(*args, **options):
            self._count(1)
            return spawn(*args, **options)

        patch.setattr(time, "monotonic", lambda: monotonic() + self.skipped)
        patch.setattr(selectors.DefaultSelector, "select", wait)
        patch.setattr(loop, "subprocess_exec", spawn_for_good)
        patch.setattr(loop, "run_in_executor", self._counted(loop.run_in_executor))
        patch.setattr(EngineThread, "_hold", self._awaited(EngineThread._hold))
        for name in ("_connect", "_execute", "close"):
            patch.setattr(aiosqlite.Connection, name, self._awaited(getattr(aiosqlite.Connection, name)))


@contextmanager
def skipping_waits():
    """Within this, `time.time`, `time.monotonic` and every event loop follow one `VirtualClock`."""
    with time_machine.travel(time.time()) as traveller, pytest.MonkeyPatch.context() as patch:
        time.time()  # it starts to tick when first read
        clock = VirtualClock(traveller)
        clock._install(patch)
        yield clock
