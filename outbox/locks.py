"""The file locks beside an outbox. The kernel frees each when its process dies."""

import fcntl
import os
import time
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from outbox.errors import OutboxError, explained, unusable

# Seconds between two tries at a lock.
POLL = 0.001


class DriverBusy(OutboxError):
    """Another process is delivering this outbox's entries."""


def beside(path: Path, suffix: str) -> Path:
    """A companion file of the outbox. Links are followed, so that every name for it shares the locks."""
    return Path(os.path.realpath(path) + suffix)


def _open(path: Path) -> int:
    return os.open(path, os.O_RDWR | os.O_CREAT, 0o600)


def _acquire(descriptor: int, mode: int, *, wait: float) -> bool:
    give_up = time.monotonic() + wait
    while True:
        try:
            fcntl.flock(descriptor, mode | fcntl.LOCK_NB)
        except BlockingIOError:
            if time.monotonic() >= give_up:
                return False
            time.sleep(POLL)
        else:
            return True


class WriteLock:
    """Held from before BEGIN until after COMMIT, and around a close.

    Before 3.51.3, SQLite can lose a commit when one connection checkpoints while another writes.
    Checkpoints happen inside COMMIT and close, so this lock keeps the two apart.
    """

    def __init__(self, path: Path, *, wait: float) -> None:
        self._path = path
        self._wait = wait
        self._descriptor = _open(beside(path, ".lock"))

    @contextmanager
    def held(self) -> Iterator[None]:
        if not _acquire(self._descriptor, fcntl.LOCK_EX, wait=self._wait):
            raise unusable(self._path, f"another process has held its write lock for over {self._wait:g} s")
        try:
            yield
        finally:
            fcntl.flock(self._descriptor, fcntl.LOCK_UN)

    def close(self) -> None:
        os.close(self._descriptor)


@contextmanager
def driver_lock(path: Path) -> Iterator[None]:
    """Be the one process that talks to DuckBrain about this outbox's entries."""
    descriptor = _open(beside(path, ".driver"))
    try:
        # The short wait outlasts a `has_driver` in another process.
        if not _acquire(descriptor, fcntl.LOCK_EX, wait=0.25):
            pid = os.pread(descriptor, 20, 0).strip()
            holder = f"process {pid.decode()}" if pid.isdigit() else "another process"
            raise DriverBusy(
                f"the outbox {path} is in use by {holder}; stop it, or give --outbox another path"
            )
        with suppress(OSError):  # the pid only improves the message above
            os.pwrite(descriptor, b"%-20d" % os.getpid(), 0)
        yield
    finally:
        os.close(descriptor)


@contextmanager
def named_lock(path: Path, name: str) -> Iterator[Callable[[], bool]]:
    """Gives a function that tries for the lock of `name`. A process may use one such lock at a time."""
    file = beside(path, ".ticks")
    file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    descriptor = _open(file)

    def take() -> bool:
        try:  # one byte for each name, so that one empty file serves them all
            fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, zlib.crc32(name.encode()))
        except (BlockingIOError, PermissionError):
            return False
        return True

    try:
        yield take
    finally:
        os.close(descriptor)


def has_driver(path: Path) -> bool:
    """Whether some process holds the driver lock. Creates nothing."""
    with explained(path), suppress(FileNotFoundError), beside(path, ".driver").open("rb") as file:
        return not _acquire(file.fileno(), fcntl.LOCK_SH, wait=0)
    return False
