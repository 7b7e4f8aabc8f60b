"""Namespaces laid out by hand, read back by the stand-in, and runs that are killed part of the way."""

import itertools
import json
import os
import uuid
from contextlib import contextmanager, suppress

import pytest

from proxy.testing.reads import GuessedColumns, Scan
from proxy.testing.store import Store

AUGUST = "event/2026-08"


def id_of(number):
    return str(uuid.UUID(int=number * 0x9E3779B97F4A7C15F39CC0605CEDC835 % 2**128))


def line(number, attributes=None, *, second=None, **more):
    second = number if second is None else second
    fields = {
        "id": id_of(number),
        "key": f"/tick/{number}",
        "domain": "event",
        "timestamp": f"2026-08-07T{second // 3600:02}:{second // 60 % 60:02}:{second % 60:02}.004Z",
        "author": "a@example.com",
        "action": "add",
        "embedding_text": f"private text {number}",
        "attributes": {"tick": number} if attributes is None else attributes,
    }
    return json.dumps(fields | more, separators=(",", ":")).encode() + b"\n"


def tombstone(number, attributes=None):
    return line(number, attributes, second=number + 40_000, action="tombstone")


def one_line_files(numbers, partition=AUGUST):
    return {f"{partition}/{at:04}.jsonl": line(number) for at, number in enumerate(numbers, start=1)}


def lay_out(folder, files):
    for name, data in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)
    if "manifest.json" not in files:
        listed = dict.fromkeys(name.rpartition("/")[0] + "/" for name in files)
        (folder / "manifest.json").write_text(json.dumps({"partitions": list(listed)}))


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def served(folder, *, has_columns=True):
    """The numbers of the records that the stand-in lists."""
    store = Store(folder.parent, fills_chunks=False)
    chunks = store.chunks(folder.name, store.partitions(folder.name))
    scan = Scan(chunks, GuessedColumns.guess(chunks) if has_columns else None, now=0)
    return sorted(int(record["key"].rpartition("/")[2]) for record in scan.live(lambda _: True))


class Killed(BaseException):
    pass


@contextmanager
def killed_at(step):
    """Lets `step` changes reach the disk, and none after them. Gives a list that is filled if it struck."""
    steps, struck = itertools.count(), []

    def guarded(call):
        def guard(*args, **kwargs):
            if next(steps) >= step:
                struck.append(call.__name__)
                raise Killed
            return call(*args, **kwargs)

        return guard

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "fsync", lambda _: None)
        for name in ("mkdir", "rename", "unlink", "rmdir", "fchmod", "fsync"):
            patch.setattr(os, name, guarded(getattr(os, name)))
        with suppress(Killed):
            yield struck
