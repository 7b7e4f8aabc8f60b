"""What all queries share. Each fetches its rows whole, so no cursor stays open."""

import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from outbox.causes import stored_cause
from outbox.clock import SETTING, Clock
from outbox.entry import Entry, Operation
from outbox.states import State

COLUMNS = ", ".join(Entry._fields)
Values = Sequence[object] | dict[str, object]


def _entry(row: Sequence[Any]) -> Entry:
    entry = Entry(*row[:-1])
    return entry._replace(
        state=State(entry.state),
        parked_from=entry.parked_from and State(entry.parked_from),
        if_absent=bool(entry.if_absent),
        cause=stored_cause(row[-1], entry.cause),
        operation=Operation(entry.operation),
        halfway=bool(entry.halfway),
    )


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

    def _value(self, sql: str, values: Values = ()) -> Any:
        rows = self._rows(sql, values)
        return rows[0][0] if rows else None

    def _entries(self, rest: str, values: Values = ()) -> list[Entry]:
        found = map(_entry, self._rows(f"SELECT {COLUMNS}, cause_code FROM {rest}", values))
        return [
            each._replace(due_at=self._time_of_day(each.due_at)) if each.due_at else each for each in found
        ]

    def _first(self, rest: str, values: Values = ()) -> Entry | None:
        return next(iter(self._entries(f"{rest} LIMIT 1", values)), None)
