"""The questions that delivery asks of an outbox, in one class with those about listings and room."""

import json
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from outbox.causes import Code, stored_cause
from outbox.entry import Entry, Event, Headers, Receipt, Request
from outbox.listing import Listing
from outbox.room import Room
from outbox.states import OPEN, State
from outbox.watched import Cell, Lasting, Watched

# Spelled as in the index `queues`, or SQLite will not use that.
IS_OPEN = "state IN ('pending', 'unknown', 'posted')"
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

    def with_credit(self, fingerprint: bytes, *, since: float) -> Entry | None:
        """The latest entry for this write that has a credit and was not given up.

        One that is parked with nothing upstream comes last, or it would hide an earlier entry's record.
        """
        return self._first(
            """entries WHERE id IN (SELECT entry_id FROM credits WHERE fingerprint = ? AND at > ?)
            AND state NOT IN ('rejected', 'discarded')
            ORDER BY parked_from IS 'pending' AND repeat_of IS NULL, position DESC""",
            [fingerprint, self._steady(since)],
        )

    def confirmed_with_credit(self, fingerprint: bytes) -> Entry | None:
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
