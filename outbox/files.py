"""An outbox's files: the locks beside it, and what can go wrong, in words that an operator can act on.

There are two locks, and the kernel frees each when its process dies. Any process may commit, one at a time,
under the *write lock*. Only the *leader*, which holds the lock of the `.driver` file, talks to DuckBrain
about entries. A leader that is no `serve` yields to one that starts.

No commit counts as made if one of the files was removed or replaced, since a restart would not find it.
"""

import errno
import fcntl
import os
import re
import sqlite3
import time
import zlib
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

# Seconds between two tries at a lock.
POLL = 0.001
# Outlasts a `has_leader` in another process.
_SHORT_WAIT = 0.25
# What a yielding leader is given to finish its sends and let go.
_TIME_TO_YIELD = 20.0
_YIELDS = b"yields"
# Linux's FS_IOC_GETVERSION.
_GET_GENERATION = 0x80087601
_WAL_MAGIC = b"\x37\x7f\x06"


class OutboxError(Exception):
    """The outbox cannot be read or written. The message names the cause."""


class Damaged(OutboxError):
    """It stays so until an operator acts. `why` is the cause and, after a semicolon, what to do."""

    def __init__(self, path: Path, why: str) -> None:
        super().__init__(*unusable(path, why).args)
        self.why = why


CORRUPT = (
    "the file is damaged; let the proxy deliver what it can, stop it, move the outbox's files aside, "
    "and restore a backup or start afresh"
)
_FULL = "the disk is full; free some space"
_READ_ONLY = "it is read-only; check the mount and the permissions of the file and its folder"
_BY_SQLITE_CODE = {
    sqlite3.SQLITE_FULL: _FULL,
    sqlite3.SQLITE_READONLY: _READ_ONLY,
    sqlite3.SQLITE_CANTOPEN: "it cannot be opened; check the permissions of the file and its folder",
    sqlite3.SQLITE_IOERR: "the disk reported an I/O error; it may be full, read-only or failing",
    sqlite3.SQLITE_NOTADB: "this file is not an outbox; give --outbox another path",
    sqlite3.SQLITE_BUSY: "another program has it locked",
}
_BY_ERRNO = {errno.ENOSPC: _FULL, errno.EDQUOT: _FULL, errno.EROFS: _READ_ONLY}


def unusable(path: Path, why: str) -> OutboxError:
    return OutboxError(f"cannot use the outbox {path}: {why}")


def has_room(path: Path) -> bool:
    """Whether the outbox's disk has space for a few more pages, as far as it will say."""
    try:
        disk = os.statvfs(Path(os.path.realpath(path)).parent)
    except OSError:
        return True
    return not disk.f_blocks or disk.f_bavail * disk.f_frsize >= 128 * 1024


@contextmanager
def sqlite_explained(path: Path) -> Iterator[None]:
    """Turn what SQLite says of the disk or the file into `OutboxError`. Faults of the program pass."""
    try:
        yield
    except (sqlite3.IntegrityError, sqlite3.ProgrammingError):
        raise
    except sqlite3.DatabaseError as error:
        code = getattr(error, "sqlite_errorcode", 0) & 0xFF
        if code == sqlite3.SQLITE_CORRUPT:
            raise Damaged(path, CORRUPT) from error
        if code == sqlite3.SQLITE_IOERR and not has_room(path):  # all it says when its index cannot grow
            code = sqlite3.SQLITE_FULL
        raise unusable(path, _BY_SQLITE_CODE.get(code, str(error))) from error


@contextmanager
def explained(path: Path) -> Iterator[None]:
    """The same, and the system's errors too: for a block that touches no files but the outbox's."""
    try:
        with sqlite_explained(path):
            yield
    except OSError as error:
        plain = f"{error.strerror} ({error.filename or path})"
        raise unusable(path, _BY_ERRNO.get(error.errno or 0, plain)) from error


class LeaderBusy(OutboxError):
    """Another process is delivering this outbox's entries."""


def beside(path: Path, suffix: str) -> Path:
    """A companion file of the outbox. Links are followed, so that every name for it shares the locks."""
    return Path(os.path.realpath(path) + suffix)


def _open(path: Path) -> int:
    _lock_files.add(descriptor := os.open(path, os.O_RDWR | os.O_CREAT, 0o600))
    return descriptor


def _close(descriptor: int) -> None:
    _lock_files.discard(descriptor)
    os.close(descriptor)


def _let_go_in_child() -> None:
    """A forked child shares its parent's locks, and would hold them after the parent's death."""
    with open(os.devnull, "rb") as nothing:  # noqa: PTH123
        for descriptor in _lock_files:
            os.dup2(nothing.fileno(), descriptor, inheritable=False)


_lock_files: set[int] = set()
os.register_at_fork(after_in_child=_let_go_in_child)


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
        _close(self._descriptor)


@contextmanager
def _opened(path: Path) -> Iterator[int]:
    descriptor = _open(path)
    try:
        yield descriptor
    finally:
        _close(descriptor)


def _sign(descriptor: int, role: bytes = b"") -> None:
    with suppress(OSError):  # a full disk must not stop delivery
        os.pwrite(descriptor, b"%-20s" % (b"%d %s" % (os.getpid(), role)), 0)


def _holder(descriptor: int) -> tuple[str, bool]:
    """Who has the leader lock, and whether it yields."""
    pid, _, role = os.pread(descriptor, 20, 0).strip().partition(b" ")
    return f"process {pid.decode()}" if pid.isdigit() else "another process", role == _YIELDS


@contextmanager
def leader_lock(path: Path) -> Iterator[None]:
    """Be the one process that talks to DuckBrain about this outbox's entries. One that yields is asked to."""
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
                raise LeaderBusy(
                    f"the outbox {path} is in use by process {pid}, which is stopped; {ways_out(pid)}"
                )
            if not yields or time.monotonic() >= give_up:
                stuck = f", which has not let go in {_TIME_TO_YIELD:g} s" if yields else ""
                raise LeaderBusy(
                    f"the outbox {path} is in use by {holder}{stuck}; stop it, or give --outbox another path"
                )


@contextmanager
def yielding_lock(path: Path) -> Iterator[None]:
    """The leader lock, for a process that lets go once `is_lead_wanted`. It does not wait."""
    with _opened(beside(path, ".driver")) as descriptor:
        if not _acquire(descriptor, fcntl.LOCK_EX, wait=0):
            raise LeaderBusy(f"the outbox {path} is in use by {_holder(descriptor)[0]}")
        _sign(descriptor, _YIELDS)
        try:
            yield
        finally:  # closing is not enough if the program has only just forked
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
        _close(descriptor)


def _is_held(path: Path, suffix: str, *, even_if_it_yields: bool = True) -> bool:
    with explained(path), suppress(FileNotFoundError), beside(path, suffix).open("rb") as file:
        is_held = not _acquire(file.fileno(), fcntl.LOCK_SH, wait=0)
        return is_held and (even_if_it_yields or not _holder(file.fileno())[1])
    return False


def has_leader(path: Path) -> bool:
    """Whether some process holds the leader lock. Creates nothing."""
    return _is_held(path, ".driver")


def has_server(path: Path) -> bool:
    """Whether that process is a `serve`. Any other leader delivers, but has no port and watches nothing."""
    return _is_held(path, ".driver", even_if_it_yields=False)


def leader_pid(path: Path) -> int | None:
    """Of the process that holds the leader lock, as that process knows it."""
    with suppress(OSError, ValueError, IndexError):
        return int(beside(path, ".driver").read_bytes().split()[0]) if has_leader(path) else None
    return None


def stopped_holder(path: Path) -> int | None:
    """A process that was stopped, as by Ctrl-Z, while it held a lock that others need. Only Linux tells."""
    for pid in filter(None, [leader_pid(path), *_writers(path)]):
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


def is_lead_wanted(path: Path) -> bool:
    """Whether a starting `serve` is waiting for the leader lock."""
    return _is_held(path, ".wanted")


def sync_folder(path: Path) -> None:
    """Make the names in a folder durable."""
    folder = os.open(path, os.O_RDONLY)
    try:
        os.fsync(folder)
    finally:
        os.close(folder)


def note_damage(path: Path, damage: Damaged | None) -> None:
    """For the leader, to tell other processes. The note is a file apart, as the outbox may take no write."""
    note = beside(path, ".damaged")
    with suppress(OSError):
        if damage:
            note.touch(mode=0o600)
            note.write_text(damage.why, errors="backslashreplace")
        else:
            note.unlink()


def noted_damage(path: Path) -> Damaged | None:
    """What the running leader has found. Once it has stopped, the files may have been replaced."""
    with suppress(OSError):
        if (why := beside(path, ".damaged").read_text(errors="replace")) and has_server(path):
            return Damaged(path, why)
    return None


class OpenFiles:
    """The files behind a writable connection. SQLite would go on committing to one that was removed."""

    def __init__(self, path: Path, connection: sqlite3.Connection, *, leads: bool) -> None:
        self._path = path
        self._connection = connection
        self._leads = leads
        suffixes = ["-wal", "-shm", ".lock", *[".driver"] * leads]
        files = [path, *(beside(path, each) for each in suffixes)]
        self._files = {file: file.stat() for file in files}
        # Unlike the other two of SQLite's files, this one has no locks for a close to drop.
        self._wal = os.open(beside(path, "-wal"), os.O_RDONLY)
        self._damage: Damaged | None = None

    def close(self) -> None:
        os.close(self._wal)

    def displaced(self) -> Path | None:
        for file, opened in self._files.items():
            try:
                if not os.path.samestat(opened, file.stat()):
                    return file
            except FileNotFoundError:
                return file
        return None

    def check_in_place(self) -> None:
        """Raises `Damaged`, and from then on always. Call it with the write lock."""
        if not self._damage and (file := self.displaced()):
            advice = self._rescue(file) if self._leads else "run this again"
            self._damage = Damaged(self._path, f"{file.name} was removed or replaced while in use; {advice}")
        if self._damage:
            raise Damaged(self._path, self._damage.why)

    def check_committed(self) -> None:
        """A WAL that was emptied in place takes commits, but without its header none is ever recovered."""
        if os.pread(self._wal, len(_WAL_MAGIC), 0) not in (_WAL_MAGIC, b""):
            self._damage = Damaged(self._path, CORRUPT)
            raise self._damage

    def _rescue(self, file: Path) -> str:
        """What was recorded can still be read through the open descriptors. Gives the advice."""
        try:
            if file != self._path:
                [(busy, _, _)] = self._connection.execute("PRAGMA wal_checkpoint(FULL)")
                if not busy:
                    return "all that it held is kept, so restart the proxy"
            copy = beside(self._path, f".rescued-{time.time():.0f}")
            copy.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            copy.touch(mode=0o600)
            with closing(sqlite3.connect(copy)) as target:
                self._connection.backup(target)
        except (OSError, sqlite3.Error):
            return "its latest entries may be lost; restart the proxy, and run `duckbrain-proxy reconcile`"
        return f"stop the proxy, and restore {copy} as a backup: it has all that was recorded"
