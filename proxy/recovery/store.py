"""Writes to DuckBrain's store. Blocking code.

A file or folder gets its name only once it is whole and synced, and has the owner and mode of what is around
it. Until then it has a *staging* name that DuckBrain does not read. That name is fixed, so it is used only
under `locked`, and the next run clears what a crash left.

`add` adds lines to a namespace, whether DuckBrain runs or not:

- It only adds: one new file for each partition, and those partitions to the manifest.
- A line that the files already hold is not added again. So after a crash, or beside another run, a run adds
  just what is still missing, and a file of ours that was lost or cut is made good like any other.
- The lines of one memory go in together or not at all, so no record comes back without its tombstone.
- On August the result is judged as DuckBrain would read it before anything is written.
"""

import errno
import fcntl
import hashlib
import os
import re
import shutil
import stat
import tempfile
import time
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, NamedTuple

import orjson

from proxy.duckbrain import damage
from proxy.duckbrain.damage import Harm
from proxy.duckbrain.files import MANIFEST, StoreError, loads, stored_time
from proxy.duckbrain.inference import File, Guess, Mismatch, examples_first, left_out
from proxy.duckbrain.write import DOMAINS

STAGING = ".duckbrain-proxy-staging"
# The first sorts before DuckBrain's own files, so it stays in August's sample as the partition grows. The
# second sorts after them, for when the first would push a file that is needed out of the sample.
_PREFIXES = ("0000-restored-", "restored-")
RESTORED = re.compile(r"/(?:0000-)?restored-(\d+)-\w+\.jsonl\Z")
_PARTITION = re.compile(rf"(?:{'|'.join(DOMAINS)})/\w[\w.-]*", re.ASCII)
_PROGRESS_EVERY = 2000
_MANIFEST_TRIES = 10


def nearest(path: Path) -> Path:
    """`path`, or the closest of its parents that exists."""
    return next(each for each in (path, *path.absolute().parents) if each.exists())


def can_hand_over(around: os.stat_result) -> bool:
    """Whether the owner of `around` could append to a file that this process makes in its likeness."""
    is_shared = around.st_mode & stat.S_IWGRP and around.st_gid in (os.getegid(), *os.getgroups())
    is_own = os.geteuid() in (0, around.st_uid)
    return bool(is_own or around.st_uid == 0 or is_shared or around.st_mode & stat.S_IWOTH)


def _take_after(descriptor: int, model: Path) -> None:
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


def make_folders(folder: Path, mode: int | None) -> None:
    """The folder and its parents, each no more open than `mode`."""
    while (parent := nearest(folder)) != folder:
        with locked(parent) as staging:
            child = parent / folder.absolute().relative_to(parent.absolute()).parts[0]
            _make_folder(child, staging, mode)


def make_empty_namespace(folder: Path, mode: int | None) -> None:
    """Its manifest comes with it, and so never replaces one that DuckBrain has just written."""
    with explained(folder):
        make_folders(folder.parent, mode)
        with locked(folder.parent) as staging:
            _make_folder(folder, staging, mode, manifest=manifest_text(folder, []))


def _make_folder(folder: Path, staging: Path, mode: int | None = None, *, manifest: bytes = b"") -> None:
    """With its parents. `staging` is a free name on the same disk. It is no more open than `mode`."""
    if folder.is_dir():
        return
    _make_folder(folder.parent, staging)
    staging.mkdir()
    with _opened(staging) as descriptor:
        _take_after(descriptor, folder.parent)
        if mode is not None:
            os.fchmod(descriptor, os.fstat(descriptor).st_mode & (mode | 0o2700))
    if manifest:
        write(staging / MANIFEST, [manifest], staging)
    try:
        staging.rename(folder)
    except OSError as error:
        if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):  # DuckBrain has just made it
            raise
        shutil.rmtree(staging)
    sync(folder.parent)


def model_for(folder: Path, partition: str) -> Path:
    """The file, or else the folder, that a new file in this partition takes after."""
    files = (each for each in (folder / partition).glob("*.jsonl") if each.is_file())
    manifest = folder / MANIFEST
    return next(files, manifest if manifest.is_file() else nearest(folder / partition))


def write(path: Path, pieces: Iterable[bytes], model: Path) -> str:
    """Gives a short hash of the text, for the file's final name."""
    digest = hashlib.sha256()
    with path.open("xb") as file:
        _take_after(file.fileno(), model)
        for piece in pieces:
            digest.update(piece)
            file.write(piece)
        file.flush()
        os.fsync(file.fileno())
    return digest.hexdigest()[:12]


def move(staged: Path, path: Path) -> None:
    staged.rename(path)
    sync(path.parent)


def manifest_text(folder: Path, listed: list[str]) -> bytes:
    """As DuckBrain writes it, with whatever else the present one says."""
    try:
        present = loads((folder / MANIFEST).read_bytes())
    except (FileNotFoundError, ValueError):
        present = None
    fields = {"partitions": listed, "lastUpdated": stored_time(time.time())}
    manifest = present | fields if isinstance(present, dict) else fields
    return orjson.dumps(manifest, option=orjson.OPT_INDENT_2 | orjson.OPT_APPEND_NEWLINE)


@contextmanager
def explained(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        path = error.filename2 or error.filename or folder
        raise StoreError(f"cannot use {path}: {error.strerror or error}") from None


class Addition(NamedTuple):
    memory_id: str
    # Such as "event/2026-08".
    partition: str
    # One or two JSON lines, each ending in a newline: a record, its tombstone, or both.
    lines: bytes


def add(
    folder: Path,
    additions: Iterable[Addition],
    *,
    has_columns: bool,
    mode: int | None = None,
    progress: Callable[[str], None] = lambda _: None,
) -> dict[str, str]:
    """Takes the oldest first. Gives the memory ids that it withheld, each with why. Raises `StoreError`.

    `mode` is what the folder's was, if that is known.
    """
    with explained(folder), tempfile.TemporaryFile(dir=nearest(folder)) as spool:
        new = _New(spool, Guess() if has_columns else None)
        for count, addition in enumerate(additions):
            if not count % _PROGRESS_EVERY:
                progress(f"restoring: {count:,} records")
            new.take(addition)
        if new.partitions:
            make_folders(folder, mode)
            with locked(folder) as staging:
                _add(folder, new, staging, progress)
        return {name: new.withheld[owner] for name, owner in new.ids.items() if owner in new.withheld}


class _New:
    """The lines to add. Their text waits in a file, and a line is its position in these arrays."""

    def __init__(self, spool: IO[bytes], guess: Guess | None) -> None:
        self.guess = guess
        self.partitions: dict[str, Sequence[int]] = {}
        # A line's owner is the number of its memory id.
        self.ids: dict[str, int] = {}
        self.withheld: dict[int, str] = {}
        self.owners, self.shapes, self.hashes = array("I"), array("I"), array("q")
        self._taken: dict[str, array[int]] = {}
        self._starts = array("Q", [0])
        self._spool = spool

    def take(self, addition: Addition) -> None:
        memory_id, partition, text = addition
        owner = self.ids.setdefault(memory_id, len(self.ids))
        if partition not in self._taken:
            if not _PARTITION.fullmatch(partition):
                self.withheld[owner] = f"{partition[:80]!r} is not the name of a partition."
                return
            self.partitions[partition] = self._taken[partition] = array("I")
        for line in text.removesuffix(b"\n").split(b"\n"):
            row = damage.parse(line)
            if not isinstance(row, dict):
                self.withheld[owner] = f"DuckBrain could not read its line, which {row[1]}."
                return
            self._taken[partition].append(len(self.owners))
            self.owners.append(owner)
            self.shapes.append(self.guess.shape(row) if self.guess else 0)
            self.hashes.append(hash(line))
            self._starts.append(self._starts[-1] + self._spool.write(line + b"\n"))

    def keep(self, is_wanted: Callable[[int], bool]) -> None:
        kept = ((name, array("I", filter(is_wanted, lines))) for name, lines in self.partitions.items())
        self.partitions = {name: lines for name, lines in kept if lines}

    def in_order(self, lines: Sequence[int]) -> Sequence[int]:
        return examples_first(lines, self.shapes, self.owners) if self.guess else lines

    def texts(self, lines: Sequence[int]) -> Iterator[bytes]:
        for line in lines:
            self._spool.seek(self._starts[line])
            yield self._spool.read(self._starts[line + 1] - self._starts[line])


def _add(folder: Path, new: _New, staging: Path, progress: Callable[[str], None]) -> None:
    found = _partitions(folder)
    order = [*found.read, *found.unlisted]
    present = _read(folder, order, new, progress)
    order += _most_needed_first([name for name in new.partitions if name not in present], new)
    prefix = _fit(folder, order, present, new, new.guess) if new.guess else _PREFIXES[0]
    order = [name for name in dict.fromkeys(order) if name in new.partitions or name in found.unlisted]

    for partition in order:
        _make_folder(folder / partition, staging)
    # First, because a file in a partition that is not listed would be in the store and not served.
    _list(folder, order, staging)
    for partition in (name for name in order if name in new.partitions):
        progress(f"restoring: writing {partition}")
        texts = new.texts(new.in_order(new.partitions[partition]))
        staging.mkdir()
        digest = write(staging / "lines", texts, model_for(folder, partition))
        # The hash keeps a backup's file, when that is put back, from replacing another of the same number.
        name = f"{_stem(partition, prefix, damage.chunks(folder, partition))}-{digest}.jsonl"
        move(staging / "lines", folder / name)
        staging.rmdir()
    _list(folder, order, staging)


def _stem(partition: str, prefix: str, names: Iterable[str]) -> str:
    """Numbered past every file of ours, so that it is new, and its place among them is known in advance."""
    numbers = (int(match[1]) for name in names if (match := RESTORED.search(name)))
    return f"{partition}/{prefix}{max(numbers, default=0) + 1:04}"


def _unreadable(folder: Path, file: str, line: int | None, what: str) -> StoreError:
    return StoreError(
        f"DuckBrain cannot read the namespace: {folder / file}{f', line {line}' if line else ''} {what}. "
        "Stop DuckBrain, and `duckbrain-proxy recover --apply` repairs it"
    )


def _partitions(folder: Path) -> damage.Partitions:
    found = damage.partitions(folder)
    for each in found.damage:
        if each.cause is Harm.BAD_MANIFEST:
            raise _unreadable(folder, each.file, each.line, each.what)
    return found


def _list(folder: Path, needed: list[str], staging: Path) -> None:
    """DuckBrain rewrites the manifest without a lock, so either of us can drop what the other has added."""
    for _ in range(_MANIFEST_TRIES):
        found = _partitions(folder)
        read = set(found.read)
        missing = [f"{name}/" for name in dict.fromkeys([*needed, *found.unlisted]) if name not in read]
        if not missing:
            return
        staging.mkdir()
        text = manifest_text(folder, [*found.listed, *missing])
        write(staging / MANIFEST, [text], model_for(folder, ""))
        move(staging / MANIFEST, folder / MANIFEST)
        staging.rmdir()
    raise StoreError(f"another process keeps rewriting {folder / MANIFEST}. Try again")


def _read(
    folder: Path, partitions: list[str], new: _New, progress: Callable[[str], None]
) -> dict[str, list[File]]:
    """Each partition's files. What they hold already is taken out of `new`."""
    present: dict[str, list[File]] = {}
    missing = set(new.hashes)
    for partition in dict.fromkeys(partitions):
        progress(f"restoring: reading {partition}")
        present[partition] = []
        for name in damage.chunks(folder, partition):
            shapes, numbers = array("I"), array("I")
            for number, _, line in damage.lines(folder, name):
                missing.discard(hash(line.removesuffix(b"\n")))
                if new.guess:
                    row = damage.parse(line)
                    if not isinstance(row, dict):
                        if line.endswith(b"\n") or _is_still_there(folder, name, line):
                            raise _unreadable(folder, name, number, row[1])
                        break
                    shapes.append(new.guess.shape(row))
                    numbers.append(number)
            present[partition].append(File(name, shapes, numbers))
    new.keep(lambda line: new.hashes[line] in missing and new.owners[line] not in new.withheld)
    return present


def _is_still_there(folder: Path, name: str, last: bytes) -> bool:
    """A line that DuckBrain is appending can be seen half written."""
    return (folder / name).read_bytes().endswith(last)


def _most_needed_first(partitions: list[str], new: _New) -> list[str]:
    """Of more than 32 partitions August samples the first, so those that show it something new lead."""
    seen: set[int] = set()
    is_known = {}
    for name in partitions:
        shapes = {new.shapes[line] for line in new.partitions[name]}
        is_known[name] = shapes <= seen
        seen |= shapes
    return sorted(partitions, key=is_known.__getitem__)


def _fit(folder: Path, order: list[str], present: dict[str, list[File]], new: _New, guess: Guess) -> str:
    """Takes the lines that would do harm out of `new`, and gives the prefix for the files' names."""

    def misfits(prefix: str, added: dict[str, Sequence[int]]) -> Iterator[Mismatch]:
        files = []
        for partition in order:
            there = present.get(partition, [])
            if lines := new.in_order(added.get(partition, ())):
                name = _stem(partition, prefix, (file.name for file in there))
                ours = File(name, [new.shapes[line] for line in lines], lines)
                there = sorted([*there, ours], key=lambda file: file.name)
            files += there
        return guess.misfits(files)

    for prefix in _PREFIXES:
        if not any(misfits(prefix, new.partitions)):
            return prefix

    groups = _groups(new)

    def without_harm(prefix: str) -> dict[int, Mismatch]:
        def trial(taken: set[int]) -> list[tuple[Mismatch, int | None]]:
            added: dict[str, Sequence[int]] = {
                name: [line for line in lines if groups[new.owners[line]] in taken]
                for name, lines in new.partitions.items()
            }
            return [
                (each, groups[new.owners[each.place.line]] if _is_late_and_ours(each) else None)
                for each in misfits(prefix, added)
            ]

        out = left_out(sorted(set(groups.values())), trial)
        return {owner: out[group] for owner, group in groups.items() if group in out}

    prefix, out = min(((each, without_harm(each)) for each in _PREFIXES), key=lambda pair: len(pair[1]))
    new.keep(lambda line: new.owners[line] not in out)
    for misfit in misfits(prefix, new.partitions):
        raise _unreadable(folder, *misfit.place, misfit.what)
    reasons = {misfit: _why(misfit) for misfit in set(out.values())}
    new.withheld |= {owner: reasons[misfit] for owner, misfit in out.items()}
    return prefix


def _groups(new: _New) -> dict[int, int]:
    """Memories whose lines have the same shapes and partitions share a fate. The oldest has group 0."""
    looks: dict[int, tuple[str | int, ...]] = {}
    for name, lines in new.partitions.items():
        for line in lines:
            looks[new.owners[line]] = (*looks.get(new.owners[line], ()), name, new.shapes[line])
    numbers: dict[tuple[str | int, ...], int] = {}
    return {owner: numbers.setdefault(looks[owner], len(numbers)) for owner in sorted(looks)}


def _is_late_and_ours(misfit: Mismatch) -> bool:
    return not misfit.is_sampled and not misfit.place.file.endswith(".jsonl")


def _why(misfit: Mismatch) -> str:
    harm = "With it DuckBrain could not read the namespace"
    if misfit.is_sampled:
        return f"{harm}, since a record {misfit.what}."
    subject = "it" if _is_late_and_ours(misfit) else f"then {misfit.place}"
    return f"{harm}, since {subject} {misfit.what}; merging the namespace's files can make room for it."
