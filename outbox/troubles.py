"""What the diagnosis asks of an outbox, and how `ack` ends a finding."""

from collections.abc import Iterable
from typing import NamedTuple

from outbox.edits import Edits
from outbox.entry import Entry
from outbox.queries import IS_OPEN, Topic
from outbox.records import Records, accept
from outbox.states import OPEN, State

# The one code whose entries are named only for a time.
_PASSING = "writes_refused"
# Bounds the cost of a diagnosis.
_SAMPLE = 100


class Group(NamedTuple):
    """The entries, or the records, of one finding."""

    code: str
    subject: str
    entries: int


class Repairs(NamedTuple):
    """The backfills, or the restores, in one namespace."""

    namespace: str
    records: int
    # Of the latest.
    key: str
    at: float


class Troubles(Topic):
    def groups(self, *, refused_since: float) -> list[Group]:
        """The largest first."""
        rows = self._rows(
            """SELECT code, subject, iif(code != :passing, entries, (
                SELECT count(*) FROM troubles WHERE code = c.code AND subject = c.subject AND at > :since
            )) AS named
            FROM trouble_counts AS c WHERE named ORDER BY named DESC, subject""",
            {"passing": _PASSING, "since": refused_since},
        )
        return [Group(*row) for row in rows]

    def members(self, group: Group, limit: int, *, refused_since: float) -> list[int]:
        """The ids of its earliest entries."""
        rows = self._rows(
            "SELECT entry_id FROM troubles WHERE code = ? AND subject = ? AND at > ? ORDER BY at LIMIT ?",
            [group.code, group.subject, refused_since if group.code == _PASSING else -1, limit],
        )
        return sorted(entry_id for (entry_id,) in rows)

    def oldest_not_deferred(self) -> Entry | None:
        """Of the open entries whose key does not wait for its caller's replay."""
        sql = f"""entries AS e INDEXED BY entries_by_state WHERE state = ? AND NOT EXISTS (
            SELECT 1 FROM entries INDEXED BY queues
            WHERE {IS_OPEN} AND key = e.key AND namespace = e.namespace
            AND cause_code = 'deferred') ORDER BY id"""
        firsts = (self._first(sql, [state]) for state in OPEN)
        return min(filter(None, firsts), key=lambda entry: entry.id, default=None)

    def unreadable(self) -> dict[str, str]:
        """The namespaces in which a read-back has found that nothing is served, each with a cause."""
        sql = f"""SELECT namespace, cause FROM (
            SELECT namespace, cause, state FROM entries INDEXED BY entries_by_cause
            WHERE cause_code = 'unreadable' ORDER BY id DESC LIMIT {_SAMPLE}) WHERE {IS_OPEN}"""
        return dict(self._rows(sql))

    def backfills(self, *, since: float) -> list[Repairs]:
        """The namespace with the most first. It walks through the entries that have finished since."""
        sql = """SELECT namespace, count(*), key, max(updated_at) FROM entries INDEXED BY entries_by_finish
            WHERE state = 'confirmed' AND updated_at > ? AND origin = 'backfill'
            GROUP BY namespace ORDER BY 2 DESC"""
        return [Repairs(*row) for row in self._rows(sql, [since])]

    def restores(self, *, since: float) -> list[Repairs]:
        """Into the store, or over HTTP. It walks through all records."""
        sql = """SELECT namespace, count(*), key, max(at) FROM (
            SELECT namespace, key, coalesce(restored_at, (
                SELECT updated_at FROM entries WHERE id = entry_id AND origin = 'verify')) AS at
            FROM records WHERE restored_at NOTNULL OR first_id NOTNULL)
            WHERE at > ? GROUP BY namespace"""
        return [Repairs(*row) for row in self._rows(sql, [since])]

    def keep_families(self, families: Iterable[tuple[str, str, str]]) -> None:
        """Each as its namespace, and what stands before and after the tick."""
        self._db.execute("DELETE FROM families")
        self._db.executemany("INSERT OR IGNORE INTO families VALUES (?, ?, ?)", families)

    def forget(self, entry_ids: Iterable[int]) -> int:
        """Gives how many of them had a trouble."""
        sql = "DELETE FROM troubles WHERE entry_id = ?"
        return self._db.executemany(sql, ((each,) for each in entry_ids)).rowcount


def acknowledge(edits: Edits, entry: Entry, *, at: float) -> bool:
    """Accept that a write was refused, or that its record is amiss. False if there is nothing to accept."""
    if entry.state is State.CONFIRMED:
        record = Records(edits).of_entry(entry)
        return record is not None and accept(edits, record, at=at)
    if entry.state is State.PARKED or not Troubles(edits).forget([entry.id]):
        return False
    edits.note(entry, "ack", at=at)
    return True
