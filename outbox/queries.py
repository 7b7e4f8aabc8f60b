"""Every question that is asked of an outbox. Each fetches its rows whole, so no cursor stays open."""

import json
import math
import sqlite3
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from outbox.entry import Entry, Event, Headers, Receipt, Request
from outbox.states import OPEN, State
from outbox.watched import Cell, Lasting, Watched

COLUMNS = ", ".join(Entry._fields)
# Spelled as in the index `queues`, or SQLite will not use that.
_IS_OPEN = "state IN ('pending', 'unknown', 'posted')"
_SHARES_QUEUE = "key = :key AND (namespace IN (:namespace, '') OR :namespace = '')"
_FINISHED = "('confirmed', 'rejected', 'discarded')"
_PAGE = 500


class Filter(NamedTuple):
    """Which entries to list. Members left out match everything."""

    states: Sequence[State] = ()
    namespace: str | None = None
    key_prefix: str | None = None
    created_before: float | None = None
    created_after: float | None = None

    def as_sql(self) -> tuple[str, list[object]]:
        terms: list[tuple[str, Sequence[object]]] = [("1", ())]
        if self.states:
            terms.append((f"state IN ({', '.join('?' * len(self.states))})", self.states))
        if self.namespace is not None:
            terms.append(("namespace = ?", [self.namespace]))
        if self.key_prefix:
            # A range, not LIKE: `%` and `_` are ordinary characters in a key. No UTF-8 byte is 0xff.
            terms.append(("key >= ? AND key < ? || x'ff'", [self.key_prefix] * 2))
        if self.created_before is not None:
            terms.append(("created_at < ?", [self.created_before]))
        if self.created_after is not None:
            terms.append(("created_at >= ?", [self.created_after]))
        return " AND ".join(term for term, _ in terms), [value for _, values in terms for value in values]


def _entry(row: Sequence[Any]) -> Entry:
    entry = Entry(*row)
    return entry._replace(
        state=State(entry.state),
        parked_from=entry.parked_from and State(entry.parked_from),
        if_absent=bool(entry.if_absent),
    )


def _headers(pairs: Iterable[Sequence[str]]) -> Headers:
    return tuple((name, value) for name, value in pairs)


class Queries:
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

    def _rows(self, sql: str, values: Sequence[object] | dict[str, object] = ()) -> list[Any]:
        return self._db.execute(sql, values).fetchall()

    def _value(self, sql: str, values: Sequence[object] | dict[str, object] = ()) -> Any:
        rows = self._rows(sql, values)
        return rows[0][0] if rows else None

    def _entries(self, rest: str, values: Sequence[object] | dict[str, object] = ()) -> list[Entry]:
        return [_entry(row) for row in self._rows(f"SELECT {COLUMNS} FROM {rest}", values)]

    def _first(self, rest: str, values: Sequence[object] | dict[str, object] = ()) -> Entry | None:
        return next(iter(self._entries(f"{rest} LIMIT 1", values)), None)

    # One entry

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

    def history(self, entry_id: int, *, last: int = -1) -> list[Event]:
        sql = "SELECT at, action, state, status, cause FROM history WHERE entry_id = ?"
        rows = reversed(self._rows(f"{sql} ORDER BY id DESC LIMIT ?", [entry_id, last]))
        return [Event(at, action, State(state), status, cause) for at, action, state, status, cause in rows]

    # The queue of a key

    def is_head(self, entry: Entry) -> bool:
        """Whether the entry is open and no earlier open entry of its key holds it up."""
        return bool(self._value("SELECT 1 FROM heads WHERE id = ?", [entry.id]))

    def has_open(self, namespace: str, key: str) -> bool:
        return bool(self._first_open_ids(namespace, key))

    def heads(self, namespace: str, key: str) -> list[Entry]:
        """The entries whose turn it is, among those that queue with this key and namespace."""
        found = (self._first("heads WHERE id = ?", [each]) for each in self._first_open_ids(namespace, key))
        return [entry for entry in found if entry]

    def _first_open_ids(self, namespace: str, key: str) -> list[int]:
        select = f"SELECT id, min(position) FROM entries INDEXED BY queues WHERE {_IS_OPEN} AND key = ?"
        if namespace:
            both = f"{select} AND namespace = ? UNION ALL {select} AND namespace = ''"
            rows = self._rows(both, [key, namespace, key])
        else:
            rows = self._rows(f"{select} GROUP BY namespace", [key])
        return [entry_id for entry_id, _ in rows if entry_id]

    def is_latest(self, entry: Entry) -> bool:
        """Whether no later entry of its key is, or may yet be, upstream."""
        return not self._value(
            f"""SELECT 1 FROM entries INDEXED BY entries_by_key
            WHERE {_SHARES_QUEUE} AND position > :position
            AND state NOT IN ('rejected', 'discarded') LIMIT 1""",
            {"key": entry.key, "namespace": entry.namespace, "position": entry.position},
        )

    def is_overtaken(self, entry: Entry) -> bool:
        """Whether a later entry of its key is, or may be, upstream already."""
        return bool(
            self._value(
                f"""SELECT 1 FROM entries INDEXED BY entries_by_key
                WHERE {_SHARES_QUEUE} AND position > :position
                AND coalesce(parked_from, state) IN ('unknown', 'posted', 'confirmed') LIMIT 1""",
                {"key": entry.key, "namespace": entry.namespace, "position": entry.position},
            )
        )

    def drivable(self, state: State, *, after: int, limit: int) -> list[tuple[int, str, bytes]]:
        """Id, namespace and credential id of the entries in `state` that need not wait for another."""
        source = "heads" if state is State.PENDING else "entries"
        return self._rows(
            f"""SELECT id, namespace, credential_id FROM {source}
            WHERE state = ? AND id > ? ORDER BY id LIMIT ?""",
            [state, after, limit],
        )

    # Repeats and adoption

    def with_idempotency(self, idempotency: bytes) -> Entry | None:
        return self._first("entries WHERE idempotency = ? AND state != 'rejected' ORDER BY id", [idempotency])

    def with_credit(self, fingerprint: bytes, *, since: float) -> Entry | None:
        """The latest entry for this write that has a credit and was not given up."""
        return self._first(
            """entries WHERE id IN (SELECT entry_id FROM credits WHERE fingerprint = ? AND at > ?)
            AND state NOT IN ('rejected', 'discarded') ORDER BY position DESC""",
            [fingerprint, since],
        )

    def owned(self, namespace: str, memory_ids: Iterable[str]) -> set[str]:
        """Those of these records that belong to some entry."""
        sql = "SELECT 1 FROM entries INDEXED BY entries_by_memory_id WHERE memory_id = ? AND namespace = ?"
        return {memory_id for memory_id in memory_ids if self._value(sql, [memory_id, namespace])}

    def landing(self, body_namespace: str) -> str:
        """Where the last write went that named this namespace in its body and none in its query, if any."""
        return self._value("SELECT namespace FROM landings WHERE body_namespace = ?", [body_namespace]) or ""

    # Room

    def unfinished_bytes(self) -> int:
        return int(self._value(f"SELECT sum(bytes) FROM counts WHERE state NOT IN {_FINISHED}"))

    def is_accepted(self, credential_id: bytes) -> bool:
        return bool(self._value("SELECT 1 FROM accepted WHERE credential_id = ?", [credential_id]))

    def strangers_bytes(self) -> tuple[int, int]:
        """What the credentials that DuckBrain has never accepted hold: unfinished, and finished."""
        sums = dict(self._rows("SELECT finished, sum(bytes) FROM strangers GROUP BY finished"))
        return sums.get(0, 0), sums.get(1, 0)

    def bytes_in_use(self) -> int:
        """The pages that hold something, less the one that each table and index has when empty."""
        return int(
            self._value(
                """SELECT (page_count - freelist_count - roots) * page_size
                FROM pragma_page_count, pragma_freelist_count, pragma_page_size,
                    (SELECT count(nullif(rootpage, 0)) AS roots FROM sqlite_schema)"""
            )
        )

    def prunable(self, limit: int, *, finished_before: float = math.inf) -> list[tuple[int, int]]:
        """Id and size of the oldest finished entries.

        A key's last confirmed entry stays while an earlier one is unfinished: it is what keeps a retry of
        that one from replacing the newer value.
        """
        same_key = "SELECT 1 FROM entries INDEXED BY entries_by_key WHERE key = e.key"
        return self._rows(
            f"""SELECT id, size FROM entries AS e INDEXED BY entries_by_age
            WHERE created_at < :before AND updated_at < :before AND state IN {_FINISHED} AND (
                state != 'confirmed'
                OR NOT EXISTS ({same_key} AND namespace IN (e.namespace, '') AND position < e.position
                    AND state NOT IN {_FINISHED})
                OR EXISTS ({same_key} AND namespace = e.namespace AND position > e.position
                    AND state = 'confirmed'))
            ORDER BY created_at LIMIT :limit""",
            {"before": finished_before, "limit": limit},
        )

    def prunable_of_strangers(self, limit: int) -> list[tuple[int, int]]:
        return self._rows(
            """SELECT id, size FROM entries INDEXED BY entries_by_state
            WHERE state IN ('rejected', 'discarded') AND credential_id NOT IN accepted LIMIT ?""",
            [limit],
        )

    # Watched projects

    def watched(self) -> list[Watched]:
        rows = self._rows("SELECT watched FROM projects ORDER BY namespace")
        return [Watched.from_json(text) for (text,) in rows]

    def has_written(self, namespace: str, keys: Iterable[str], *, since: float) -> bool:
        """Whether a write to one of these keys is unfinished, or was confirmed after `since`."""
        sql = f"""SELECT 1 FROM entries INDEXED BY entries_by_key WHERE key = ? AND namespace IN (?, '')
            AND (state NOT IN {_FINISHED} OR (state = 'confirmed' AND updated_at >= ?)) LIMIT 1"""
        return any(self._value(sql, [key, namespace, since]) for key in keys)

    def strip(self, namespace: str) -> list[Cell]:
        text = self._value("SELECT strip FROM projects WHERE namespace = ?", [namespace])
        return [Cell(*each) for each in json.loads(text or "[]")]

    def lasting(self, namespace: str) -> list[Lasting]:
        text = self._value("SELECT lasting FROM projects WHERE namespace = ?", [namespace])
        return [Lasting(*each) for each in json.loads(text or "[]")]

    # The whole outbox

    def is_paused(self) -> bool:
        return bool(self.setting("paused"))

    def integrity_faults(self) -> list[str]:
        """What SQLite's own check finds wrong. It reads the whole file."""
        return [fault for (fault,) in self._rows("PRAGMA integrity_check(5)") if fault != "ok"]

    def copy_to(self, path: Path) -> None:
        """Write one moment of the outbox into an empty file."""
        self._db.execute("VACUUM INTO ?", (f"{path.absolute().as_uri()}?immutable=0",))

    def setting(self, name: str) -> Any:
        return self._value("SELECT value FROM settings WHERE name = ?", [name])

    def outside_version(self) -> int:
        """A number that changes whenever another connection has committed."""
        return int(self._value("PRAGMA data_version"))

    def counts(self) -> dict[State, int]:
        counts = dict(self._rows("SELECT state, entries FROM counts"))
        return {state: counts[state] for state in State}

    def last_time(self, state: State) -> float | None:
        """When an entry last came into this state."""
        at: float | None = self._value("SELECT last_at FROM counts WHERE state = ?", [state])
        return at

    def oldest(self, states: Sequence[State] = OPEN) -> Entry | None:
        firsts = (self._first("entries WHERE state = ? ORDER BY id", [state]) for state in states)
        return min((entry for entry in firsts if entry), key=lambda entry: entry.id, default=None)

    def matching(self, wanted: Filter, *, after: int = 0) -> Iterator[Entry]:
        """Oldest first, a page at a time: a slow consumer holds no snapshot that would grow the WAL."""
        where, values = wanted.as_sql()
        while page := self._entries(
            f"entries WHERE {where} AND id > ? ORDER BY id LIMIT {_PAGE}", [*values, after]
        ):
            yield from page
            after = page[-1].id

    def some(self, state: State, limit: int, *, newest: bool = False) -> list[Entry]:
        """The oldest or the newest entries of one state, at a cost that does not grow with the outbox."""
        order = "DESC" if newest else "ASC"
        return self._entries(f"entries WHERE state = ? ORDER BY id {order} LIMIT ?", [state, limit])

    def id_before_newest(self, wanted: Filter, count: int) -> int:
        """The id of the match that precedes the newest `count`, or 0 if there are no more than those."""
        where, values = wanted.as_sql()
        sql = f"SELECT id FROM entries WHERE {where} ORDER BY id DESC LIMIT 1 OFFSET ?"
        return self._value(sql, [*values, count]) or 0

    def named(self, name: str, *, namespace: str | None, limit: int) -> list[Entry]:
        """The entries that an entry id, a memory id or a key names, tried in that order; latest first."""
        entry_id = int(name) if name.isascii() and name.isdigit() and len(name) < 19 else None
        for column, value, order in (
            ("id", entry_id, "id"),
            ("memory_id", name, "id"),
            ("key", name, "position"),
        ):
            if found := self._entries(
                f"entries WHERE {column} = ? AND coalesce(namespace = ?, 1) ORDER BY {order} DESC LIMIT ?",
                [value, namespace, limit],
            ):
                return found
        return []
