"""The callers that wait on an entry from outside `serve`. Whichever process drives learns of them here."""

from outbox.entry import Entry
from outbox.queries import Topic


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
