"""The questions that delivery asks of an outbox, in one class with those about listings and room."""

import json
import math
import sqlite3
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal, NamedTuple

from outbox.clock import SETTING, Clock
from outbox.entry import OPEN, Code, Entry, Event, Headers, Operation, Receipt, Request, State, stored_cause
from outbox.watched import Cell, Lasting, Watched

# What all queries share. Each fetches its rows whole, so no cursor stays open.

COLUMNS = ", ".join(Entry._fields)
Values = Sequence[object] | dict[str, object]


# Spelt as in the indexes `queues` and `entries_by_finish`, or SQLite will not use those.
IS_OPEN = "(state = 'pending' OR state = 'unknown' OR state = 'posted')"
IS_FINISHED = "(state = 'confirmed' OR state = 'rejected' OR state = 'discarded')"
# Entries that are fetched with one statement.
_PAGE = 500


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
            terms.append((either, [_as_id(self.name), self.name]))
        return " AND ".join(term for term, _ in terms), [value for _, values in terms for value in values]


def _as_id(name: str) -> int | None:
    return int(name) if name.isascii() and name.isdigit() and len(name) < 19 else None


class Listing(Rows):
    """A filter that no index serves walks through all entries, so a server asks through `Outbox.scan`."""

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
            ("id", _as_id(name), "id"),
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


# How much room the entries take, and which of them could give theirs up.

_FINISHED = "('confirmed', 'rejected', 'discarded')"
_UNFINISHED_BYTES = f"SELECT sum(bytes) FROM counts WHERE NOT {IS_FINISHED}"
_ACCEPTED = "(SELECT credential_id FROM accepted)"
_SAME_KEY = "SELECT 1 FROM entries INDEXED BY entries_by_key WHERE key = e.key"
# A key's last confirmed entry stays while an earlier one could still be retried: it is what keeps that
# one from replacing the newer value. And a removal stays while its record's entry does, or `reconcile`
# would take that record for lost.
_MAY_GO = f"""(target_id IS NULL OR NOT EXISTS (
    SELECT 1 FROM entries INDEXED BY entries_by_memory_id
    WHERE memory_id = e.target_id AND operation != 'remove' AND e.state != 'rejected'))
AND (state != 'confirmed'
    OR EXISTS ({_SAME_KEY} AND namespace = e.namespace AND position > e.position AND state = 'confirmed')
    OR NOT EXISTS ({_SAME_KEY} AND namespace IN (e.namespace, '') AND position < e.position
        AND state NOT IN ('confirmed', 'discarded')))"""


class Room(Rows):
    def unfinished_bytes(self) -> int:
        return int(self._value(_UNFINISHED_BYTES))

    def room_for(self, credential_id: bytes) -> tuple[int | None, int, bool]:
        """The bound if one is set, the unfinished bytes, and whether the credential was ever accepted."""
        [(max_size, held, is_accepted)] = self._rows(
            f"""SELECT (SELECT value FROM settings WHERE name = 'max_size'), ({_UNFINISHED_BYTES}),
            ? IN {_ACCEPTED}""",
            [credential_id],
        )
        return max_size, held, bool(is_accepted)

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

    def expired(self, limit: int, *, finished_before: float) -> list[int]:
        """An entry that a problem names stays, or the problem would end with nothing mended."""
        rows = self._rows(
            f"""SELECT id FROM entries AS e INDEXED BY entries_by_finish
            WHERE {IS_FINISHED} AND updated_at < :before AND created_at < :before
            AND NOT EXISTS (SELECT 1 FROM records WHERE entry_id = e.id AND verdict != 'written_off')
            AND NOT EXISTS (SELECT 1 FROM troubles WHERE entry_id = e.id AND code != 'writes_refused')
            AND {_MAY_GO}
            ORDER BY updated_at LIMIT :limit""",
            {"before": finished_before, "limit": limit},
        )
        return [entry_id for (entry_id,) in rows]

    def prunable(self, limit: int, *, of_strangers: bool = False) -> list[tuple[int, int]]:
        """Id and size of the oldest finished entries. By state, so that a backlog is not walked through."""
        strangers = f"state IN ('rejected', 'discarded') AND credential_id NOT IN {_ACCEPTED}"
        return self._rows(
            f"""SELECT id, size FROM entries AS e INDEXED BY entries_by_state
            WHERE {strangers if of_strangers else f"state IN {_FINISHED}"} AND {_MAY_GO}
            ORDER BY id LIMIT ?""",
            [limit],
        )


# The questions that delivery asks of an outbox, in one class with those about listings and room.

SHARES_QUEUE = "key = :key AND (namespace IN (:namespace, '') OR :namespace = '')"
# How far along its key's entries a write's twin is looked for. A key can have very many.
_NEAR = 200


def _headers(pairs: Iterable[Sequence[str]]) -> Headers:
    return tuple((name, value) for name, value in pairs)


class Queries(Listing, Room):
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
        select = f"SELECT id, min(position) FROM entries INDEXED BY queues WHERE {IS_OPEN} AND key = ?"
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
            WHERE {SHARES_QUEUE} AND position > :position
            AND state NOT IN ('rejected', 'discarded') LIMIT 1""",
            {"key": entry.key, "namespace": entry.namespace, "position": entry.position},
        )

    def is_overtaken(self, entry: Entry) -> bool:
        """Whether a later entry of its key is, or may be, upstream already."""
        return bool(
            self._value(
                f"""SELECT 1 FROM entries INDEXED BY entries_by_key
                WHERE {SHARES_QUEUE} AND position > :position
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

    def with_idempotency(self, idempotency: bytes, credential_id: bytes) -> Entry | None:
        return self._first(
            "entries WHERE idempotency = ? AND credential_id = ? AND state != 'rejected' ORDER BY id DESC",
            [idempotency, credential_id],
        )

    def with_call_id(self, call_id: bytes) -> Entry | None:
        return self._first(
            "entries WHERE call_id = ? AND state NOT IN ('rejected', 'discarded') ORDER BY id DESC", [call_id]
        )

    def with_retry_token(self, fingerprint: bytes, *, since: float) -> Entry | None:
        """The latest entry for this write that has a credit and was not given up.

        One that is parked with nothing upstream comes last, or it would hide an earlier entry's record.
        """
        return self._first(
            """(SELECT entry_id FROM credits WHERE fingerprint = ? AND at > ?)
            CROSS JOIN entries ON id = entry_id WHERE state NOT IN ('rejected', 'discarded')
            ORDER BY parked_from IS 'pending' AND repeat_of IS NULL, position DESC""",
            [fingerprint, self._steady(since)],
        )

    def confirmed_with_retry_token(self, fingerprint: bytes) -> Entry | None:
        """The latest confirmed entry for this write whose caller may not have heard of that."""
        return self._first(
            """entries WHERE id IN (SELECT entry_id FROM credits WHERE fingerprint = ?)
            AND +state = 'confirmed' ORDER BY position DESC""",
            [fingerprint],
        )

    def twins(self, entry: Entry) -> tuple[Entry | None, Entry | None]:
        """The same write's nearest entries before and after this one, of those that were not given up.

        A confirmed one counts only if its caller may never have heard so: else the two are separate writes.
        """

        def nearest(side: str, order: str) -> Entry | None:
            return self._first(
                f"""(SELECT * FROM entries INDEXED BY entries_by_key WHERE key = ? AND position {side} ?
                    ORDER BY position {order} LIMIT {_NEAR}) AS e
                WHERE fingerprint = ? AND idempotency IS ? AND state NOT IN ('rejected', 'discarded') AND (
                    state != 'confirmed'
                    OR EXISTS (SELECT 1 FROM credits WHERE entry_id = e.id)
                    OR EXISTS (SELECT 1 FROM history WHERE entry_id = e.id AND action IN ('retry', 'force')))
                ORDER BY position {order}""",
                [entry.key, entry.position, entry.fingerprint, entry.idempotency],
            )

        return nearest("<", "DESC"), nearest(">", "ASC")

    def is_accepted(self, credential_id: bytes) -> bool:
        return bool(self._value("SELECT 1 FROM accepted WHERE credential_id = ?", [credential_id]))

    def owned(self, namespace: str, memory_ids: Iterable[str]) -> set[str]:
        """Those of these records that belong to some entry."""
        sql = "SELECT 1 FROM entries INDEXED BY entries_by_memory_id WHERE memory_id = ? AND namespace = ?"
        return {memory_id for memory_id in memory_ids if self._value(sql, [memory_id, namespace])}

    def landing(self, body_namespace: str) -> str:
        """Where the last write went that named this namespace in its body and none in its query, if any."""
        return self._value("SELECT namespace FROM landings WHERE body_namespace = ?", [body_namespace]) or ""

    # Watched projects

    def watched(self) -> list[Watched]:
        rows = self._rows("SELECT watched FROM projects ORDER BY namespace")
        return [Watched.from_json(text) for (text,) in rows]

    def has_written(self, namespace: str, keys: Iterable[str], *, since: float) -> bool:
        """Whether a write to one of these keys is unfinished, or was confirmed after `since`."""
        sql = f"""SELECT 1 FROM entries INDEXED BY entries_by_key WHERE key = ? AND namespace IN (?, '')
            AND ({IS_OPEN} OR state = 'parked' OR (state = 'confirmed' AND updated_at >= ?)) LIMIT 1"""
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

    def has_whole_pages(self, *, give_up: Callable[[], bool]) -> bool:
        """Several times quicker than `integrity_faults`, as it does not compare indexes with their tables."""
        self._db.set_progress_handler(give_up, 100_000)
        try:
            return list(self._rows("PRAGMA quick_check(1)")) == [("ok",)]
        finally:
            self._db.set_progress_handler(None, 0)

    def integrity_faults(self) -> list[str]:
        """What SQLite's own check finds wrong. It reads the whole file."""
        return [fault for (fault,) in self._rows("PRAGMA integrity_check(5)") if fault != "ok"]

    def copy_to(self, path: Path) -> None:
        """Write one moment of the outbox into an empty file."""
        self._db.execute("VACUUM INTO ?", (f"{path.absolute().as_uri()}?immutable=0",))

    def outside_version(self) -> int:
        """A number that changes whenever another connection has committed."""
        return int(self._value("PRAGMA data_version"))

    def last_time(self, state: State) -> float | None:
        """When an entry last came into this state."""
        at: float | None = self._value("SELECT last_at FROM counts WHERE state = ?", [state])
        return at

    def oldest(self, states: Sequence[State] = OPEN) -> Entry | None:
        firsts = (self._first("entries WHERE state = ? ORDER BY id", [state]) for state in states)
        return min((entry for entry in firsts if entry), key=lambda entry: entry.id, default=None)

    def some(self, state: State, limit: int, *, newest: bool = False) -> list[Entry]:
        """The oldest or the newest entries of one state, at a cost that does not grow with the outbox."""
        order = "DESC" if newest else "ASC"
        return self._entries(f"entries WHERE state = ? ORDER BY id {order} LIMIT ?", [state, limit])


class Topic(Queries):
    """More statements on the connection of `queries`. Those that change it belong in `Outbox.write`."""

    def __init__(self, queries: Queries) -> None:
        super().__init__(queries._db)


# What is asked about a key's queue when a write joins it.

_OTHERS = f"entries AS e INDEXED BY queues WHERE {IS_OPEN} AND {SHARES_QUEUE} AND id != :id"


def _of(entry: Entry, **more: object) -> dict[str, object]:
    return {"id": entry.id, "key": entry.key, "namespace": entry.namespace, **more}


class Queues(Topic):
    def last_repeated(self, entry: Entry) -> float | None:
        """When a request that has had no success last asked for the entry, if it was asked for twice."""
        at: float | None = self._value(
            """SELECT max(at) FROM credits WHERE entry_id = :id AND (
                :repeat_of OR EXISTS (SELECT 1 FROM history WHERE entry_id = :id AND action = 'repeat'))""",
            {"id": entry.id, "repeat_of": entry.repeat_of},
        )
        return self._time_of_day(at)

    def others_can_wait(self, entry: Entry, *, since: float) -> bool:
        """Whether the key's other open entries are all unsent POSTs of its credential that nobody waits for.

        A request from before `since` is not waiting, whatever a crash has left of it.
        """
        return not self._value(
            f"""SELECT 1 FROM {_OTHERS} AND (
                first_sent_at IS NOT NULL OR operation != 'create' OR credential_id != :credential_id
                OR EXISTS (SELECT 1 FROM credits WHERE entry_id = e.id AND is_waiting AND at > :since))
            LIMIT 1""",
            _of(entry, credential_id=entry.credential_id, since=self._steady(since)),
        )

    def unsent(self, entry: Entry, *, origin: str) -> list[Entry]:
        """The key's other open entries of that origin that have not gone out, in their order."""
        return self._entries(
            f"{_OTHERS} AND origin = :origin AND first_sent_at IS NULL ORDER BY position",
            _of(entry, origin=origin),
        )

    def rewrite_of(self, entry: Entry, *, origin: str) -> Entry | None:
        """The latest entry of that origin which repeats this one, and was not given up."""
        return self._first(
            """entries INDEXED BY entries_by_key WHERE key = ? AND position > ? AND repeat_of = ?
            AND origin = ? AND state NOT IN ('rejected', 'discarded') ORDER BY position DESC""",
            [entry.key, entry.position, entry.id, origin],
        )

    def is_awaited(self, entry: Entry, *, since: float) -> bool:
        """Whether a request that came after `since` is waiting for it."""
        sql = "SELECT 1 FROM credits WHERE entry_id = ? AND is_waiting AND at > ?"
        return bool(self._value(sql, [entry.id, self._steady(since)]))

    def stored_before(self, entry: Entry, namespace: str) -> float:
        """The timestamp of the record of its key's previous entry, or 0."""
        sql = """SELECT stored_at FROM entries INDEXED BY entries_by_key
            WHERE key = ? AND position < ? AND namespace = ? AND state = 'confirmed' AND stored_at NOTNULL
            ORDER BY position DESC LIMIT 1"""
        return float(self._value(sql, [entry.key, entry.position, namespace]) or 0)

    def without_namespace(self, *, until_id: int) -> list[Entry]:
        """The pending entries whose namespace is yet to be seen."""
        return self._entries(
            "entries INDEXED BY entries_by_namespace WHERE namespace = '' AND id <= ? AND state = 'pending'",
            [until_id],
        )

    def latest(self, namespace: str, key: str) -> Entry | None:
        """The key's last entry that was not given up."""
        return self._first(
            f"""entries INDEXED BY entries_by_key WHERE {SHARES_QUEUE}
            AND state NOT IN ('rejected', 'discarded') ORDER BY position DESC""",
            {"namespace": namespace, "key": key},
        )

    def of_record(self, memory_id: str) -> tuple[str, str] | None:
        """The namespace and key of this record, if the outbox knows it."""
        sql = """SELECT namespace, key FROM entries WHERE memory_id = ?1
            UNION ALL SELECT namespace, key FROM records WHERE memory_id = ?1 LIMIT 1"""
        return next(((namespace, key) for namespace, key in self._rows(sql, [memory_id])), None)


# The entries that will add lines to one of DuckBrain's namespaces, or have lately.


class Arrivals(Topic):
    """An entry that names no namespace could land in any, so each answer includes those."""

    def last_id(self) -> int:
        """Of any entry, even a pruned one."""
        return int(self._value("SELECT seq FROM sqlite_sequence WHERE name = 'entries'") or 0)

    def open_ids(self, namespace: str, limit: int) -> list[int]:
        sql = f"""SELECT id FROM entries INDEXED BY entries_by_state
            WHERE {IS_OPEN} AND namespace IN (?, '') LIMIT ?"""
        return [each for (each,) in self._rows(sql, [namespace, limit])]

    def since(self, namespace: str, entry_id: int, limit: int) -> list[int]:
        sql = """SELECT id FROM entries INDEXED BY entries_by_namespace
            WHERE namespace IN (?, '') AND id > ? LIMIT ?"""
        return [each for (each,) in self._rows(sql, [namespace, entry_id, limit])]

    def going_ahead(self, ids: Sequence[int]) -> list[Entry]:
        """Those that have been carried out or are going to be, in the order of their ids."""
        sql = """SELECT id FROM entries WHERE id IN (SELECT value FROM json_each(?))
            AND state NOT IN ('rejected', 'discarded', 'parked') ORDER BY id"""
        return [entry for (each,) in self._rows(sql, [json.dumps(ids)]) if (entry := self.entry(each))]

    def record_ids(self, namespace: str, limit: int) -> list[int]:
        """The rows of `records` that DuckBrain is thought to have a line for, from the oldest on."""
        sql = """SELECT id FROM records WHERE namespace = ? AND restored_as IS NULL
            AND coalesce(verdict, 'returned') IN ('returned', 'stale') AND deleted_by IS NOT 'namespace'
            AND stored_at > (SELECT coalesce(max(stored_at), -1e308) FROM records
                WHERE namespace = ?1 AND deleted_by = 'namespace')
            ORDER BY stored_at LIMIT ?"""
        return [each for (each,) in self._rows(sql, [namespace, limit])]


# The callers that wait on an entry from outside `serve`. Whichever process drives learns of them here.


class Waiters(Topic):
    """A waiter goes by the id of its credit."""

    def add(self, entry: Entry, credit: int, *, at: float, until: float) -> None:
        at, until = self._steady(at), self._steady(until)
        self._db.execute("DELETE FROM waiters WHERE until <= ?", (at,))  # those whose process died
        self._db.execute("INSERT INTO waiters VALUES (?, ?, ?)", (credit, entry.id, until))

    def remove(self, credit: int) -> None:
        self._db.execute("DELETE FROM waiters WHERE credit = ?", (credit,))

    def time_left(self, entry_id: int, *, at: float) -> float:
        """For how many more seconds somebody waits on this entry."""
        until = self._value("SELECT max(until) FROM waiters WHERE entry_id = ?", [entry_id])
        return max((self._time_of_day(until) or at) - at, 0.0)
