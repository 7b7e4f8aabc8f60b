"""The file locks beside an outbox. The kernel frees each when its process dies."""

import fcntl
import os
import re
import time
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from outbox.errors import OutboxError, explained, unusable

# Seconds between two tries at a lock.
POLL = 0.001
# Outlasts a `has_driver` in another process.
_SHORT_WAIT = 0.25
# What a standby is given to finish its sends and let go.
_TIME_TO_YIELD = 20.0
_YIELDS = b"yields"
# Linux's FS_IOC_GETVERSION.
_GET_GENERATION = 0x80087601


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
        self.is_new = not beside(path, ".lock").exists()
        self._descriptor = _open(beside(path, ".lock"))

    def identity(self) -> str:
        """Differs for a copy of the file. Unlike its device and times, it outlasts a mount and a chown."""
        generation = bytearray(8)
        with suppress(OSError):  # ext4 gives a deleted file's inode to the next, and counts that here
            fcntl.ioctl(self._descriptor, _GET_GENERATION, generation)
        return f"{os.fstat(self._descriptor).st_ino}:{generation.hex()}"

    def last_commit(self) -> int:
        return int.from_bytes(os.pread(self._descriptor, 7, 0))

    def note_commit(self, number: int) -> None:
        """Only once that commit is synced, so that no power cut leaves this file ahead of the outbox."""
        with suppress(OSError):  # a full disk must not stop delivery
            os.pwrite(self._descriptor, number.to_bytes(7), 0)

    @contextmanager
    def held(self) -> Iterator[None]:
        if not _acquire(self._descriptor, fcntl.LOCK_EX, wait=self._wait):
            pid = stopped_holder(self._path)
            who = f"process {pid}, which is stopped," if pid else "another process"
            way_out = f"; {ways_out(pid)}" if pid else ""
            raise unusable(self._path, f"{who} has held its write lock for over {self._wait:g} s{way_out}")
        try:
            yield
        finally:
            fcntl.flock(self._descriptor, fcntl.LOCK_UN)

    def close(self) -> None:
        os.close(self._descriptor)


@contextmanager
def _opened(path: Path) -> Iterator[int]:
    descriptor = _open(path)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def _sign(descriptor: int, role: bytes = b"") -> None:
    with suppress(OSError):  # a full disk must not stop delivery
        os.pwrite(descriptor, b"%-20s" % (b"%d %s" % (os.getpid(), role)), 0)


def _holder(descriptor: int) -> tuple[str, bool]:
    """Who has the driver lock, and whether that is a standby."""
    pid, _, role = os.pread(descriptor, 20, 0).strip().partition(b" ")
    return f"process {pid.decode()}" if pid.isdigit() else "another process", role == _YIELDS


@contextmanager
def driver_lock(path: Path) -> Iterator[None]:
    """Be the one process that talks to DuckBrain about this outbox's entries. A standby is asked to yield."""
    with _opened(beside(path, ".driver")) as descriptor:
        if not _acquire(descriptor, fcntl.LOCK_EX, wait=0):
            _ask_for(descriptor, path)
        _sign(descriptor)
        yield


def _ask_for(descriptor: int, path: Path) -> None:
    give_up = time.monotonic() + _TIME_TO_YIELD
    # The request is a lock too, so that it ends with the process that made it.
    with _opened(beside(path, ".wanted")) as request:
        while True:
            _acquire(request, fcntl.LOCK_EX, wait=_SHORT_WAIT)
            if _acquire(descriptor, fcntl.LOCK_EX, wait=_SHORT_WAIT):
                return
            holder, yields = _holder(descriptor)
            if pid := stopped_holder(path):
                raise DriverBusy(
                    f"the outbox {path} is in use by process {pid}, which is stopped; {ways_out(pid)}"
                )
            if not yields or time.monotonic() >= give_up:
                stuck = f", which has not let go in {_TIME_TO_YIELD:g} s" if yields else ""
                raise DriverBusy(
                    f"the outbox {path} is in use by {holder}{stuck}; stop it, or give --outbox another path"
                )


@contextmanager
def standby_lock(path: Path) -> Iterator[None]:
    """The driver lock, for a process that lets go once `is_driver_wanted`. It does not wait."""
    with _opened(beside(path, ".driver")) as descriptor:
        if not _acquire(descriptor, fcntl.LOCK_EX, wait=0):
            raise DriverBusy(f"the outbox {path} is in use by {_holder(descriptor)[0]}")
        _sign(descriptor, _YIELDS)
        try:
            yield
        finally:  # closing is not enough if the program has forked meanwhile
            fcntl.flock(descriptor, fcntl.LOCK_UN)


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


def _is_held(path: Path, suffix: str, *, by_standby_too: bool = True) -> bool:
    with explained(path), suppress(FileNotFoundError), beside(path, suffix).open("rb") as file:
        is_held = not _acquire(file.fileno(), fcntl.LOCK_SH, wait=0)
        return is_held and (by_standby_too or not _holder(file.fileno())[1])
    return False


def has_driver(path: Path) -> bool:
    """Whether some process holds the driver lock. Creates nothing."""
    return _is_held(path, ".driver")


def has_server(path: Path) -> bool:
    """Whether that process is a `serve`. A standby delivers, but has no port and watches nothing."""
    return _is_held(path, ".driver", by_standby_too=False)


def driver_pid(path: Path) -> int | None:
    """Of the process that holds the driver lock, as that process knows it."""
    with suppress(OSError, ValueError, IndexError):
        return int(beside(path, ".driver").read_bytes().split()[0]) if has_driver(path) else None
    return None


def stopped_holder(path: Path) -> int | None:
    """A process that was stopped, as by Ctrl-Z, while it held a lock that others need. Only Linux tells."""
    for pid in filter(None, [driver_pid(path), *_writers(path)]):
        with suppress(OSError):
            if Path(f"/proc/{pid}/stat").read_bytes().rpartition(b") ")[2].startswith(b"T"):
                return pid
    return None


def ways_out(pid: int) -> str:
    return f"`kill -CONT {pid}` lets it go on, and `kill -KILL {pid}` ends it without losing a recorded write"


def _writers(path: Path) -> list[int]:
    """Whoever holds the write lock. It changes hands too often to be signed, so the kernel is asked."""
    with suppress(OSError):
        if _is_held(path, ".lock"):
            held = rf"^\d+: FLOCK +ADVISORY +WRITE +(\d+) \w+:\w+:{beside(path, '.lock').stat().st_ino} "
            return list(map(int, re.findall(held, Path("/proc/locks").read_text(), re.MULTILINE)))
    return []


def is_driver_wanted(path: Path) -> bool:
    """Whether a starting `serve` is waiting for the driver lock."""
    return _is_held(path, ".wanted")
