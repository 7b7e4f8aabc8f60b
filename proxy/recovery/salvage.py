"""Reads damaged files for a repair: their whole lines, their fragments, and the deletions among those."""

import os
import re
from array import array
from collections.abc import Callable, Iterable, Iterator
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

import orjson

from proxy.duckbrain import damage
from proxy.duckbrain.damage import Damage, Harm
from proxy.duckbrain.files import (
    Row,
    is_tombstone,
    loads,
    objects,
    stored_time,
    time_of_row,
)
from proxy.duckbrain.inference import (
    Guess,
    Position,
)
from proxy.recovery.store import RESTORED

# Where a line starts, as far as its id. After a colon, a comma or a bracket it would be an attribute's value.
_START = re.compile(rb'(?<![:,\[])(?<![:,\[] )\{"id": ?"([0-9a-fA-F-]{36})')
_OWN_FIELDS_END = re.compile(rb'"(?:embedding_text|attributes)"|\0|\n')
_FIELD = re.compile(rb'"(key|domain|timestamp|author)": ?("(?:[^"\\]|\\.)*")')
_ACTION = re.compile(rb'"action": ?"(\w)')


class Fragment(NamedTuple):
    place: Position
    text: bytes


class Salvage:
    """What is whole in a namespace's files, and what is left of the rest. It only reads.

    A whole line is known by a number, under which this keeps where its text is and not the text. So any
    arrangement of a large namespace is a few arrays, and can be judged before a byte is written.
    """

    def __init__(self, folder: Path, guess: Guess | None) -> None:
        self.folder = folder
        # The whole lines of each file. Those of a file in `changed` are not all that it holds now.
        self.files: dict[str, array[int]] = {}
        self.changed: set[str] = set()
        self.damage: list[Damage] = []
        self.fragments: list[Fragment] = []
        # Whole records that no DuckBrain can read. They are in no file's lines.
        self.unreadable: list[int] = []
        # For each line. Its owner is a hash of its id.
        self.shapes, self.numbers = array("I"), array("I")
        self.owners, self.hashes, self.times = array("q"), array("q"), array("d")
        self.tombstones: set[int] = set()
        # The tombstones that were made here, with no text and no attributes.
        self.bare: set[int] = set()
        self._deleted_at: dict[int, float] = {}
        self._guess = guess
        self._sources: list[str] = []
        self._starts, self._sizes = array("Q"), array("Q")
        # The lines that are not in a file as they stand.
        self._texts: dict[int, bytes] = {}
        self._versions: dict[str, tuple[int, int]] = {}

    def read(self, names: list[str], progress: Callable[[str], None]) -> None:
        for count, name in enumerate(names):
            progress(f"reading the store: {count:,} of {len(names):,} files")
            if os.path.isfile(f"{self.folder}/{name}"):  # noqa: PTH113 - a Path costs more than a short file
                self._read(name)

    def _read(self, name: str) -> None:
        self._versions[name], self.files[name] = self._version(name), array("I")
        # Neighbours are searched together, since an editor may have spread one record over several lines.
        broken: list[tuple[int, bytes]] = []
        for number, start, text in damage.lines(self.folder, name):
            is_ended = text.endswith(b"\n")
            if not is_ended and self.has_changed(name):  # DuckBrain is appending this line
                break
            row = damage.parse(text)
            if not isinstance(row, dict):
                self._note(Damage(row[0], name, number, row[1]))
                broken.append((number, text))
                continue
            if broken:
                self._search(name, broken)
            line = self._line(
                name, number, text if is_ended else text + b"\n", row, start if is_ended else None
            )
            self.files[name].append(line)
            if not is_ended:
                self._note(Damage(Harm.NO_NEWLINE, name, number, damage.LACKS_NEWLINE))
        if broken:
            self._search(name, broken)

    def _note(self, found: Damage) -> None:
        self.damage.append(found)
        self.changed.add(found.file)

    def _search(self, name: str, broken: list[tuple[int, bytes]]) -> None:
        """Parts these lines into whole records and fragments, and empties the list."""
        # `objects` would take a carriage return for a line's end. In JSON it can only be white space.
        data, at, passed = b"".join(text for _, text in broken).replace(b"\r", b" "), 0, 0

        def advance(to: int) -> None:
            nonlocal at, passed
            at, passed = to, passed + data.count(b"\n", at, to)

        def fragment(to: int) -> None:
            if text := data[at:to].strip():
                advance(data.index(text, at))
                self.fragments.append(Fragment(Position(name, broken[passed][0]), text))
            advance(to)

        for _, raw, row in objects(data, [], is_row=_is_record):
            if _is_record(row):
                fragment(data.index(raw, at))
                text = raw.replace(b"\n", b" ") + b"\n"
                is_readable = isinstance(damage.parse(text), dict)
                line = self._line(name, broken[passed][0], text, row, None)
                (self.files[name] if is_readable else self.unreadable).append(line)
                advance(at + len(raw))
        fragment(len(data))
        broken.clear()

    def _line(self, name: str, number: int, text: bytes, row: Row, start: int | None) -> int:
        line, owner, at = len(self.owners), hash(str(row.get("id"))), time_of_row(row)
        self.shapes.append(self._guess.shape(row) if self._guess else 0)
        self.numbers.append(number)
        self.owners.append(owner)
        self.hashes.append(hash(text))
        self.times.append(at)
        self._sources.append(name)
        self._starts.append(start or 0)
        self._sizes.append(len(text))
        if start is None:
            self._texts[line] = text
        if is_tombstone(row):
            self.tombstones.add(line)
            self._deleted_at[owner] = max(at, self._deleted_at.get(owner, at))
        return line

    def place(self, line: int) -> Position:
        return Position(self._sources[line], self.numbers[line])

    def is_deleted(self, line: int) -> bool:
        """Whether it is a tombstone, or a record that one cancels."""
        return self.times[line] <= self._deleted_at.get(self.owners[line], -float("inf"))

    def texts(self, lines: Iterable[int]) -> Iterator[bytes]:
        for name, run in groupby(lines, key=self._sources.__getitem__):
            with (self.folder / name).open("rb") as file:
                for line in run:
                    file.seek(self._starts[line])
                    yield self._texts.get(line) or file.read(self._sizes[line])

    def row(self, line: int) -> Row:
        (text,) = self.texts([line])
        row: Row = loads(text)
        return row

    def _version(self, name: str) -> tuple[int, int]:
        found = os.stat(f"{self.folder}/{name}")  # noqa: PTH116
        return found.st_size, found.st_mtime_ns

    def has_changed(self, name: str) -> bool:
        """Whether somebody has written to the file since it was read."""
        return self._version(name) != self._versions[name]

    def remove(self, lines: Iterable[int]) -> None:
        """A tombstone leaves a bare one in its place, or its record would come back."""
        lines = set(lines)
        for name in {self._sources[line] for line in lines}:
            self.files[name] = array("I", (line for line in self.files[name] if line not in lines))
            self.changed.add(name)
        for line in sorted(lines & self.tombstones):
            self._add_tombstone(self.place(line), self.row(line))

    def _add_tombstone(self, place: Position, fields: Row) -> None:
        row = {
            "id": "",
            "key": "/unknown",
            "domain": place.file.partition("/")[0],
            "timestamp": "",
            "author": "system",
        }
        row |= {name: fields[name] for name in row if _is_text(fields.get(name))}
        bare: Row = {**row, "action": "tombstone", "embedding_text": "", "attributes": {}}
        line = self._line(*place, orjson.dumps(bare) + b"\n", bare, None)
        self.files[place.file].append(line)
        self.bare.add(line)

    def complete_tombstones(self) -> list[Position]:
        """Adds a bare tombstone for each fragment that was one, and gives the places of those."""
        torn = [(place, fields) for place, text in self.fragments for fields in _legible(text)]
        records: dict[int, list[int]] = {hash(fields["id"]): [] for _, fields in torn}
        for line, owner in enumerate(self.owners if torn else ()):
            if owner in records and line not in self.tombstones:
                records[owner].append(line)
        completed = []
        for place, fields in torn:
            lines = records[hash(fields["id"])]
            if not lines:
                # The record may be restored later, and must then stay deleted.
                if fields["action"] != "t" or hash(fields["id"]) in self._deleted_at:
                    continue
            else:
                newest = max(lines, key=self.times.__getitem__)
                if self.is_deleted(newest) or not self._cancels(place, fields, newest, lines):
                    continue
                # A read takes the newest line of an id.
                moment = max(time_of_row(fields), self.times[newest] + 0.0015)
                fields = {**self.row(newest), "timestamp": stored_time(moment)}
            self._add_tombstone(place, fields)
            completed.append(place)
        return completed

    def _cancels(self, place: Position, fields: Row, newest: int, lines: list[int]) -> bool:
        """DuckBrain writes an id a second time only in a tombstone. A restore does so when a line was cut."""
        if fields["action"]:
            return bool(fields["action"] == "t")
        if "timestamp" in fields:
            return time_of_row(fields) > self.times[newest]
        if "key" in fields and fields["key"] != self.row(newest).get("key"):
            return bool(fields["key"] == "/unknown")
        return not any(
            RESTORED.search(name) for name in {self._sources[line] for line in lines} - {place.file}
        )


def _is_record(row: Row) -> bool:
    return {"id", "key", "action", "timestamp"} <= row.keys() or isinstance(row.get("payload"), dict)


def _is_text(value: object) -> bool:
    return isinstance(value, str) and value.encode(errors="ignore").decode() == value


def _legible(fragment: bytes) -> Iterator[Row]:
    """The fields of each torn line that still shows its id. `action` is only its first letter, or None."""
    pieces = _START.split(fragment)
    for memory_id, rest in zip(pieces[1::2], pieces[2::2], strict=True):
        own = _OWN_FIELDS_END.split(rest, maxsplit=1)[0]
        action = _ACTION.search(own)
        fields: Row = {"id": memory_id.decode(), "action": action and action[1].decode()}
        for name, value in _FIELD.findall(own):
            try:
                fields[name.decode()] = loads(value)
            except ValueError:
                continue
        yield fields
