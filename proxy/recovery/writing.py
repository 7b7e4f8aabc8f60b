"""Puts files into DuckBrain's store. Blocking code; it raises `OSError` and `StoreError`.

A file or folder gets its name only once it is whole and synced, and has the owner and mode of what is around
it. Until then it has a staging name that DuckBrain does not read. Staging names are fixed, so they are used
only under `locked`, and the next run clears what a crash left.
"""

import errno
import fcntl
import os
import shutil
import stat
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import orjson

from proxy.duckbrain.damage import MANIFEST
from proxy.duckbrain.jsonl import loads
from proxy.duckbrain.lines import timestamp
from proxy.duckbrain.store import StoreError

STAGING = ".duckbrain-proxy-staging"


def nearest(path: Path) -> Path:
    """`path`, or the closest of its parents that exists."""
    return next(each for each in (path, *path.absolute().parents) if each.exists())


def can_hand_over(around: os.stat_result) -> bool:
    """Whether the owner of `around` could append to a file that this process makes in its likeness."""
    is_shared = around.st_mode & stat.S_IWGRP and around.st_gid in (os.getegid(), *os.getgroups())
    is_own = os.geteuid() in (0, around.st_uid)
    return bool(is_own or around.st_uid == 0 or is_shared or around.st_mode & stat.S_IWOTH)


def take_after(descriptor: int, model: Path) -> None:
    """Gives an open file or folder the owner and mode of `model`."""
    around, own = model.stat(), os.fstat(descriptor)
    if around.st_mode & stat.S_ISVTX:  # a folder for everyone, such as /tmp, says nothing about DuckBrain
        return
    if not can_hand_over(around):
        raise StoreError(
            f"{model} belongs to user {around.st_uid}, who could not write to a file of user {os.geteuid()}. "
            "Run this as the user that DuckBrain runs as"
        )
    if (own.st_uid, own.st_gid) != (around.st_uid, around.st_gid):
        try:
            os.fchown(descriptor, around.st_uid, around.st_gid)
        except PermissionError:
            if os.geteuid() == 0:  # on NFS, say, where root's files are nobody's
                raise
            with suppress(PermissionError):
                os.fchown(descriptor, -1, around.st_gid)
    os.fchmod(descriptor, around.st_mode & (0o2777 if stat.S_ISDIR(own.st_mode) else 0o666))


@contextmanager
def _opened(folder: Path) -> Iterator[int]:
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def sync(folder: Path) -> None:
    with _opened(folder) as descriptor:
        os.fsync(descriptor)


@contextmanager
def locked(folder: Path) -> Iterator[Path]:
    """Keeps other runs of this program out of a folder, though not DuckBrain. Gives a free staging name."""
    staging = folder / STAGING
    with _opened(folder) as descriptor:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        shutil.rmtree(staging, ignore_errors=True)
        try:
            yield staging
        finally:
            shutil.rmtree(staging, ignore_errors=True)


def make_namespace(folder: Path, mode: int | None) -> None:
    while (parent := nearest(folder)) != folder:
        with locked(parent) as staging:
            child = parent / folder.absolute().relative_to(parent.absolute()).parts[0]
            make_folder(child, staging, mode)


def make_folder(folder: Path, staging: Path, mode: int | None = None) -> None:
    """With its parents. `staging` is a free name on the same disk. It is no more open than `mode`."""
    if folder.is_dir():
        return
    make_folder(folder.parent, staging)
    staging.mkdir()
    with _opened(staging) as descriptor:
        take_after(descriptor, folder.parent)
        if mode is not None:
            os.fchmod(descriptor, os.fstat(descriptor).st_mode & (mode | 0o2700))
    try:
        staging.rename(folder)
    except OSError as error:
        if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):  # DuckBrain has just made it
            raise
        staging.rmdir()
    sync(folder.parent)


def model_for(folder: Path, partition: str) -> Path:
    """The file, or else the folder, that a new file in this partition takes after."""
    files = (each for each in (folder / partition).glob("*.jsonl") if each.is_file())
    manifest = folder / MANIFEST
    return next(files, manifest if manifest.is_file() else nearest(folder / partition))


def write(path: Path, pieces: Iterable[bytes], model: Path) -> None:
    with path.open("xb") as file:
        take_after(file.fileno(), model)
        file.writelines(pieces)
        file.flush()
        os.fsync(file.fileno())


def digested(texts: Iterator[bytes], update: Callable[[bytes], None]) -> Iterator[bytes]:
    for text in texts:
        update(text)
        yield text


def move(staged: Path, path: Path) -> None:
    staged.rename(path)
    sync(path.parent)


def manifest_text(folder: Path, listed: list[str]) -> bytes:
    """As DuckBrain writes it, with whatever else the present one says."""
    try:
        present = loads((folder / MANIFEST).read_bytes())
    except (FileNotFoundError, ValueError):
        present = None
    fields = {"partitions": listed, "lastUpdated": timestamp(time.time())}
    manifest = present | fields if isinstance(present, dict) else fields
    return orjson.dumps(manifest, option=orjson.OPT_INDENT_2 | orjson.OPT_APPEND_NEWLINE)


@contextmanager
def explained(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        path = error.filename2 or error.filename or folder
        raise StoreError(f"cannot use {path}: {error.strerror or error}") from None
