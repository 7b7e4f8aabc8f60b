"""What the diagnosis asks of an outbox, and how `ack` ends a finding."""

from collections.abc import Iterable
from typing import NamedTuple

from outbox.edits import Edits
from outbox.entry import OPEN, Entry, State
from outbox.queries import IS_OPEN, Topic
from outbox.records import Records, accept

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


# What became of the writes of each recent minute, and when DuckBrain was down. Triggers keep the counts.


class Period(NamedTuple):
    """The writes that were recorded from `start` on, by what they have become since."""

    start: int
    confirmed: int = 0
    # Open or parked.
    waiting: int = 0
    rejected: int = 0
    discarded: int = 0
    # From recording to confirming, in seconds: for all of the confirmed together, and for the slowest.
    seconds: float = 0.0
    slowest: float = 0.0
    # The minutes in which DuckBrain was seen to be down.
    minutes_down: int = 0


class Activity(Topic):
    def periods(self, count: int, minutes: int, *, now: float) -> list[Period]:
        """The last `count` of so many `minutes` each, oldest first. The last one is under way."""
        first = int(now // 60 // minutes) - count + 1
        starts = [place * minutes for place in range(first, first + count)]
        sql = """SELECT sum(confirmed), max(sum(recorded - confirmed - rejected - discarded), 0),
            sum(rejected), sum(discarded), sum(seconds), max(slowest), sum(is_down)
            FROM activity WHERE minute >= ? AND minute < ?"""
        sums = (self._rows(sql, [start, start + minutes])[0] for start in starts)
        return [
            Period(start * 60, *(each or 0 for each in row)) for start, row in zip(starts, sums, strict=True)
        ]

    def note_outage(self, at: float) -> None:
        self._db.execute(
            "INSERT INTO activity (minute, is_down) VALUES (?, 1) ON CONFLICT DO UPDATE SET is_down = 1",
            [int(at // 60)],
        )


# DuckBrain's last answers to the requests that begin an MCP session, for each credential.

MOST_ANSWERS = 128
LARGEST_ANSWER = 256 * 1024


class Answers(Topic):
    def given_to(self, credential_id: bytes) -> dict[str, bytes]:
        """By request."""
        return dict(
            self._rows("SELECT request, result FROM answers WHERE credential_id = ?", [credential_id])
        )

    def keep(self, credential_id: bytes, request: str, result: bytes) -> None:
        """Those that have gone unchanged for longest make room."""
        self._db.execute("REPLACE INTO answers VALUES (?, ?, ?)", (credential_id, request, result))
        self._db.execute(
            "DELETE FROM answers WHERE rowid <= (SELECT rowid FROM answers ORDER BY 1 DESC LIMIT ?, 1)",
            [MOST_ANSWERS],
        )

    def forget(self, credential_id: bytes) -> None:
        self._db.execute("DELETE FROM answers WHERE credential_id = ?", [credential_id])
