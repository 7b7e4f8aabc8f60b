"""Which attributes a write can carry without making its namespace unreadable. No I/O.

August infers a column for each attribute from the namespace's first 32 files. A name or a type that first
turns up in a later file fails every read, and so do two names that differ only in case.
"""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from proxy.duckbrain.inventory import Inventory
from proxy.duckbrain.write import MAX_NESTING, well_formed

# With fewer records than this, the next one lies within the first 32 files however they are spread.
_SMALL = 30
# DuckDB gives such strings a column type of their own.
_STRING_KINDS = (
    ("date", re.compile(r"\s*(\d{1,4}[-/.]\d{1,2}[-/.]\d{1,4}([ T].{0,32})?|-?infinity|epoch)\s*", re.I)),
    ("time", re.compile(r"\s*\d+:\d+[\d:.]*\s*")),
    ("uuid", re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}", re.I)),
)

# The names that lead to a value, with None for a step into an array.
_Path = tuple[str | None, ...]


class Columns:
    """The attributes that a namespace has, and those of the writes that `admit` has passed since."""

    def __init__(self, inventory: Inventory) -> None:
        self._is_november = inventory.is_november
        self._records = inventory.count + len(inventory.deleted)
        self._in_use: set[tuple[_Path, str]] = set()
        served = (
            [] if self._is_november else [each for records in inventory.live.values() for each in records]
        )
        self._served = [found for each in served if isinstance(found := each.fields.get("attributes"), dict)]
        self._spellings: dict[_Path, _Path] = {
            _folded((name,)): (name,) for name in set().union(*self._served)
        }
        # By name, the served values that have not been looked into yet.
        self._unseen: dict[str, Iterator[list[object]]] = {}

    def admit(self, attributes: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, str]]:
        """For one more record: the attributes that it may have, and why each of the others is left out."""
        kept, left_out = {}, {}
        if self._is_november:
            self._spellings.clear()  # it has no columns, but the guard still judges each write alone
        for name, value in attributes.items():
            columns = set(_columns(value, (name,)))
            self._look_for(name, columns)
            if risk := self._risk(columns):
                left_out[name] = risk
            else:
                kept[name] = value
                self._note(columns)
        self._records += 1
        return kept, left_out

    def _look_for(self, name: str, columns: set[tuple[_Path, str]]) -> None:
        """Reads no further than it must: a name in use is nearly always in the first few records."""
        values = self._unseen.setdefault(name, ([each[name]] for each in self._served if name in each))
        while not columns <= self._in_use and (found := next(values, None)):
            self._note(set(_columns(found[0], (name,))))

    def _note(self, columns: set[tuple[_Path, str]]) -> None:
        self._spellings.update((_folded(path), path) for path, _ in columns - self._in_use)
        self._in_use |= columns

    def _risk(self, columns: set[tuple[_Path, str]]) -> str | None:
        paths, kinds = {path for path, _ in columns}, {kind for _, kind in columns}
        clashes = any(self._spellings.get(_folded(path), path) != path for path in paths)
        if clashes or len(paths) > len({_folded(path) for path in paths}):
            return "another name differs from it only in case"
        if "unfit" in kinds:
            return "DuckBrain cannot read such a value back"
        if self._is_november:
            return None
        if "date" in kinds:
            return "dates in two formats make a namespace unreadable"
        if self._records < _SMALL or columns <= self._in_use:
            return None
        return "a new name or type can make a namespace of this size unreadable"


def _folded(path: _Path) -> _Path:
    return tuple(name and name.lower() for name in path)


def _columns(value: object, path: _Path) -> Iterator[tuple[_Path, str]]:
    """The path and type of `value` and of everything in it."""
    if len(path) >= MAX_NESTING or (path and (name := path[-1]) and name != well_formed(name)):
        yield path, "unfit"
        return
    yield path, _kind(value)
    if isinstance(value, dict):
        for name, item in value.items():
            yield from _columns(item, (*path, name))
    elif isinstance(value, list):
        for item in value:
            yield from _columns(item, (*path, None))


def _kind(value: object) -> str:
    if isinstance(value, str):
        if value != well_formed(value):
            return "unfit"
        return next((kind for kind, pattern in _STRING_KINDS if pattern.fullmatch(value)), "str")
    if isinstance(value, int | float) and not abs(value) < 2**62:
        return "unfit"
    return type(value).__name__
