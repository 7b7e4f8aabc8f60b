"""Finds the records that were deleted of late. No route shows a tombstone, but the store does. Blocking."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from proxy.duckbrain import damage
from proxy.duckbrain.jsonl import Row
from proxy.duckbrain.records import Record, time_of
from proxy.duckbrain.store import data_files

# File times are coarse, and the clock that sets them can be stepped.
_SLACK = 3600.0


def deleted_under(folder: Path, key: str, *, seconds: float) -> list[Record]:
    """The key's deleted records, at least those stored in the last `seconds`. Raises `OSError`."""
    names = _changed(folder, seconds + _SLACK)
    # By id, since a tombstone in another month's folder has neither the key nor the text.
    tombstones = (row for row in _rows(folder, names, b"tombstone") if row.get("action") == "tombstone")
    deleted_at = {str(row.get("id")): time_of(row.get("timestamp")) or 0 for row in tombstones}
    return [
        Record(str(row["id"]), key, row | {"content": row.get("embedding_text")})
        for row in (_rows(folder, names, b"") if deleted_at else ())
        if row.get("key") == key
        and row.get("action") != "tombstone"
        and (time_of(row.get("timestamp")) or 0) <= deleted_at.get(str(row.get("id")), -1)
    ]


def _changed(folder: Path, seconds: float) -> list[str]:
    """Counted back from the latest change, so that no other clock than the files' own is involved."""
    times = {}
    for name in data_files(folder):
        with suppress(FileNotFoundError):
            times[name] = os.stat(f"{folder}/{name}").st_mtime  # noqa: PTH116
    earliest = max(times.values(), default=0) - seconds
    return [name for name, at in times.items() if at >= earliest and name.endswith(".jsonl")]


def _rows(folder: Path, names: list[str], having: bytes) -> Iterator[Row]:
    for name in names:
        for _, _, line in damage.lines(folder, name):
            if having in line and isinstance(row := damage.parse(line), dict):
                yield row
