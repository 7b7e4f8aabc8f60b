"""What all questions to an outbox are built on: its settings and counts, and entries by id or by a filter.

Each query fetches its rows whole. So no cursor stays open, which would keep the WAL from being emptied.
"""

import json
import math
import sqlite3
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Literal, NamedTuple

from outbox.clock import SETTING, Clock
from outbox.entry import OPEN, Code, Entry, Event, Headers, Operation, Receipt, Request, State, stored_cause

COLUMNS = ", ".join(Entry._fields)
Values = Sequence[object] | dict[str, object]


# Spelt as in the indexes `queues` and `entries_by_finish`, or SQLite will not use those.
IS_OPEN = "(state = 'pending' OR state = 'unknown' OR state = 'posted')"
IS_FINISHED = "(state = 'confirmed' OR state = 'rejected' OR state = 'discarded')"
# Entries that are fetched with one statement.
_PAGE = 500


class Filter(NamedTuple):
    """Which entries to list. Members left out match everything."""

    states: Sequence[State] = ()
    namespace: str | None = None
    key_prefix: str | None = None
    created_before: float | None = None
    created_after: float | None = None
    # Those that the diagnosis names: in any finding, or by a code, or by a code and a subject.
    finding: tuple[str, ...] | None = None
    cause_code: str | None = None
    # An entry's id, or its record's.
    name: str | None = None
    # Exactly this key, and a text that the key has anywhere in it.
    key: str | None = None
    key_contains: str | None = None

    def as_sql(self) -> tuple[str, list[object]]:
        terms: list[tuple[str, Sequence[object]]] = [("1", ())]
        if self.states:
            terms.append((f"state IN ({', '.join('?' * len(self.states))})", self.states))
        if self.namespace is not None:
            terms.append(("namespace = ?", [self.namespace]))
        if self.key_prefix:
            # A range, not LIKE: `%` and `_` are ordinary characters in a key. No UTF-8 byte is 0xff.
            terms.append(("key >= ? AND key < ? || x'ff'", [self.key_prefix] * 2))
        if self.key is not None:
            terms.append(("key = ?", [self.key]))
        if self.key_contains:
            terms.append(("instr(key, ?)", [self.key_contains]))
        if self.created_before is not None:
            terms.append(("created_at < ?", [self.created_before]))
        if self.created_after is not None:
            terms.append(("created_at >= ?", [self.created_after]))
        if self.finding is not None:
            of_it = "".join(f" AND {column} = ?" for column in ("code", "subject")[: len(self.finding)])
            terms.append((f"id IN (SELECT entry_id FROM named WHERE 1{of_it})", self.finding))
        if self.cause_code is not None:
            terms.append(("cause_code = ?", [self.cause_code]))
        if self.name is not None:
            either = "id IN (SELECT ? UNION ALL SELECT id FROM entries WHERE memory_id = ?)"
            terms.append((either, [as_id(self.name), self.name]))
        return " AND ".join(term for term, _ in terms), [value for _, values in terms for value in values]


def as_id(name: str) -> int | None:
    return int(name) if name.isascii() and name.isdigit() and len(name) < 19 else None


def _headers(pairs: Iterable[Sequence[str]]) -> Headers:
    return tuple((name, value) for name, value in pairs)


class Rows:
    def __init__(self, db: sqlite3.Connection) -> None:
        self._db = db

    @contextmanager
    def snapshot(self) -> Iterator[None]:
        """Have several queries see one moment. Print nothing inside: an open snapshot lets the WAL grow."""
        self._db.execute("BEGIN")
        try:
            yield
        finally:
            self._db.rollback()

    def setting(self, name: str) -> Any:
        return self._value("SELECT value FROM settings WHERE name = ?", [name])

    def is_paused(self) -> bool:
        return bool(self.setting("paused"))

    def clock(self) -> Clock:
        """Up to date, even with a step that no commit has noted yet."""
        noted = Clock.from_json(self.setting(SETTING))
        if noted.is_current():
            return noted
        last_id = self._value("SELECT seq FROM sqlite_sequence WHERE name = 'entries'")
        return noted.updated(last_id=last_id or 0)

    def _steady(self, at: float) -> float:
        return self.clock().steady(at)

    def _time_of_day(self, steady: float | None) -> float | None:
        return None if steady is None else steady + self.clock().lead

    def counts(self) -> dict[State, int]:
        counts = dict(self._rows("SELECT state, entries FROM counts"))
        return {state: counts[state] for state in State}

    def count(self, states: Sequence[State]) -> int:
        counts = self.counts()
        return sum(counts[state] for state in set(states))

    def _rows(self, sql: str, values: Values = ()) -> list[Any]:
        return self._db.execute(sql, values).fetchall()

    def _column(self, sql: str, values: Values = ()) -> list[Any]:
        return [each for (each,) in self._db.execute(sql, values)]

    def _value(self, sql: str, values: Values = ()) -> Any:
        rows = self._rows(sql, values)
        return rows[0][0] if rows else None

    def _entries(self, rest: str, values: Values = ()) -> list[Entry]:
        return list(map(self._entry, self._rows(f"SELECT {COLUMNS}, cause_code FROM {rest}", values)))

    def _entry(self, row: Sequence[Any]) -> Entry:
        entry = Entry._make(row[:-1])
        return entry._replace(
            state=State(entry.state),
            parked_from=entry.parked_from and State(entry.parked_from),
            if_absent=bool(entry.if_absent),
            due_at=entry.due_at and self._time_of_day(entry.due_at),
            cause=stored_cause(row[-1], entry.cause),
            operation=Operation(entry.operation),
            halfway=bool(entry.halfway),
        )

    def _first(self, rest: str, values: Values = ()) -> Entry | None:
        return next(iter(self._entries(f"{rest} LIMIT 1", values)), None)

    def entry(self, entry_id: int) -> Entry | None:
        return self._first("entries WHERE id = ?", [entry_id])

    def request(self, entry_id: int) -> Request:
        [(head, body)] = self._rows("SELECT head, body FROM requests WHERE entry_id = ?", [entry_id])
        target, headers = json.loads(head)
        return Request(target, _headers(headers), body)

    def receipt(self, entry_id: int) -> Receipt | None:
        for head, body in self._rows("SELECT head, body FROM receipts WHERE entry_id = ?", [entry_id]):
            status, headers = json.loads(head)
            return Receipt(status, _headers(headers), body)
        return None

    def original(self, entry_id: int) -> bytes | None:
        """The record that the entry replaces or removes, as DuckBrain served it."""
        record: bytes | None = self._value("SELECT record FROM originals WHERE entry_id = ?", [entry_id])
        return record

    def history(self, entry_id: int, *, last: int = -1) -> list[Event]:
        sql = "SELECT at, action, state, status, cause_code, cause FROM history WHERE entry_id = ?"
        rows = self._rows(f"{sql} ORDER BY id DESC LIMIT ?", [entry_id, last])[::-1]
        rows += self._rows(
            """SELECT at, 'remove', state, status, ?,
            coalesce('by entry ' || remover, how || ' passed through') FROM removed WHERE entry_id = ?""",
            [Code.REMOVED, entry_id],
        )
        rows += self._rows(
            """SELECT restored_at, 'restore', 'confirmed', NULL, NULL, NULL FROM records
            WHERE entry_id = ? AND restored_at IS NOT NULL""",
            [entry_id],
        )
        return [
            Event(at, action, State(state), status, stored_cause(code, cause))
            for at, action, state, status, code, cause in rows
        ]

    def owned(self, namespace: str, memory_ids: Iterable[str]) -> set[str]:
        """Those of these records that belong to some entry."""
        sql = "SELECT 1 FROM entries INDEXED BY entries_by_memory_id WHERE memory_id = ? AND namespace = ?"
        return {memory_id for memory_id in memory_ids if self._value(sql, [memory_id, namespace])}

    def has_open(self, namespace: str, key: str) -> bool:
        return bool(self._first_open_ids(namespace, key))

    def _first_open_ids(self, namespace: str, key: str) -> list[int]:
        select = f"SELECT id, min(position) FROM entries INDEXED BY queues WHERE {IS_OPEN} AND key = ?"
        if namespace:
            both = f"{select} AND namespace = ? UNION ALL {select} AND namespace = ''"
            rows = self._rows(both, [key, namespace, key])
        else:
            rows = self._rows(f"{select} GROUP BY namespace", [key])
        return [entry_id for entry_id, _ in rows if entry_id]

    def is_accepted(self, credential_id: bytes) -> bool:
        return bool(self._value("SELECT 1 FROM accepted WHERE credential_id = ?", [credential_id]))

    def oldest(self, states: Sequence[State] = OPEN) -> Entry | None:
        firsts = (self._first("entries WHERE state = ? ORDER BY id", [state]) for state in states)
        return min((entry for entry in firsts if entry), key=lambda entry: entry.id, default=None)

    def bytes_in_use(self) -> int:
        """The pages that hold something, less the one that each table and index has when empty."""
        return int(
            self._value(
                """SELECT (page_count - freelist_count - roots) * page_size
                FROM pragma_page_count, pragma_freelist_count, pragma_page_size,
                    (SELECT count(nullif(rootpage, 0)) AS roots FROM sqlite_schema)"""
            )
        )

    # Listings. A filter that no index serves walks through all entries, so a server uses `Outbox.scan`.

    def matching(self, wanted: Filter) -> Iterator[Entry]:
        """Oldest first, a page at a time: a slow consumer holds no snapshot that would grow the WAL."""
        after = 0
        while ids := self.oldest_ids(wanted, -1, after=after):
            yield from self.among(ids, wanted)
            after = ids[-1]

    def oldest_ids(self, wanted: Filter, count: int, *, after: int = 0) -> list[int]:
        where, values = wanted.as_sql()
        sql = f"SELECT id FROM entries WHERE {where} AND id > ? ORDER BY id LIMIT ?"
        return self._column(sql, [*values, after, count])

    def newest_ids(self, wanted: Filter, count: int, *, before: int | None = None) -> list[int]:
        """The ids of the newest `count` matches, oldest first."""
        where, values = wanted.as_sql()
        sql = f"SELECT id FROM entries WHERE {where} AND id < ? ORDER BY id DESC LIMIT ?"
        return self._column(sql, [*values, math.inf if before is None else before, count])[::-1]

    def among(self, ids: Sequence[int], wanted: Filter) -> Iterator[Entry]:
        """Those of these ascending ids that are still there and still match, a page at a time."""
        where, values = wanted.as_sql()
        for start in range(0, len(ids), _PAGE):
            page = ids[start : start + _PAGE]
            yield from self._entries(
                f"entries NOT INDEXED WHERE id IN ({', '.join('?' * len(page))}) AND {where} ORDER BY id",
                [*page, *values],
            )

    def named(self, name: str, *, namespace: str | None, limit: int) -> list[Entry]:
        """The entries that an entry id, a memory id or a key names, tried in that order; latest first."""
        for column, value, order in (
            ("id", as_id(name), "id"),
            ("memory_id", name, "id"),
            ("key", name, "position"),
        ):
            if found := self._entries(
                f"entries WHERE {column} = ? AND coalesce(namespace = ?, 1) ORDER BY {order} DESC LIMIT ?",
                [value, namespace, limit],
            ):
                return found
        return []

    def latest_finished(self, limit: int) -> list[Entry]:
        """The one that finished last comes first."""
        return self._entries(
            f"entries INDEXED BY entries_by_finish WHERE {IS_FINISHED} ORDER BY updated_at DESC LIMIT ?",
            [limit],
        )

    def distinct(self, column: Literal["namespace", "cause_code"], limit: int) -> list[str]:
        """The values that occur. It leaps from one to the next, and walks through none."""
        rows = self._rows(
            f"""WITH RECURSIVE found (name) AS (
                SELECT '' UNION ALL
                SELECT (SELECT min({column}) FROM entries WHERE {column} > name)
                FROM found WHERE name NOTNULL LIMIT ? + 1)
            SELECT name FROM found WHERE name != '' """,
            [limit],
        )
        return [name for (name,) in rows]
