"""What is kept ready so that a report costs the same at any size: troubles, activity and MCP answers.

A *trouble* is an entry that the diagnosis names, with the code and subject of its finding. An entry has one
from when it is parked or refused until it moves on, a later write mends it, or a person accepts it.
"""

import re
from collections.abc import Iterable
from typing import NamedTuple

from outbox.entry import OPEN, Code, Entry, Operation, State
from outbox.rows import IS_OPEN, Rows

# The one code whose entries are named only for a time.
_PASSING = "writes_refused"
# Bounds the cost of a diagnosis.
_SAMPLE = 100
# So many refusals of an accepted credential, with nothing confirmed in between, are no accident.
_IN_A_ROW = 5
# A write that was rejected for one of these has lost nothing.
_HARMLESS = (Code.KEY_TAKEN, Code.OBSOLETE, Code.NOT_CARRIED_OUT, Code.OTHER)
_OF_A_CREDENTIAL = (Code.CREDENTIAL_REFUSED, Code.READ_DENIED, Code.SECRET_LOST)
_OF_ITS_KEY = "key = :key AND namespace IN (:namespace, '')"
# What the confirmation of an entry does to the troubles of others, in this order.
_MENDING = (
    "UPDATE troubles SET streak = NULL WHERE streak = :credential_id",
    # A record whose change was refused has been changed at last.
    """DELETE FROM troubles WHERE +code IN ('credential_refused', 'refused_in_a_row', 'writes_refused')
    AND entry_id IN (
        SELECT id FROM entries WHERE target_id = :target_id AND :operation IN (operation, 'remove'))""",
    # An earlier write to its key stays parked, but is no longer the value to send. A refusal of one is over.
    f"""UPDATE troubles SET subject = 'overtaken', key = NULL WHERE {_OF_ITS_KEY}
    AND (SELECT state = 'parked' AND position < :position FROM entries WHERE id = entry_id)""",
    f"""DELETE FROM troubles WHERE {_OF_ITS_KEY} AND (
        SELECT position < :position AND (operation = 'remove') = (:operation = 'remove')
        FROM entries WHERE id = entry_id)""",
)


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


class Troubles(Rows):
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

    def note(self, entry: Entry, *, is_news: bool = True) -> None:
        """For an entry that has come to be parked or rejected. Only news counts toward refusals in a row."""
        label = (entry.credential_id[:4].hex() or "none") if self.is_accepted(entry.credential_id) else None
        if entry.state is State.PARKED:
            self._insert(entry, *self._of_parked(entry, label))
        elif entry.cause_code not in _HARMLESS:
            streak = entry.credential_id if label and is_news else None
            key = "" if entry.cause_code is Code.WRONG_KEY else entry.key or None
            self._insert(entry, *self._of_refused(entry, label), key, streak)
            self._db.execute(
                f"""UPDATE troubles SET code = 'refused_in_a_row', subject = :label
                WHERE streak = :streak AND code = 'writes_refused'
                AND EXISTS (SELECT 1 FROM troubles WHERE streak = :streak LIMIT 1 OFFSET {_IN_A_ROW - 1})""",
                {"label": label, "streak": streak},
            )

    def _insert(
        self, entry: Entry, code: str, subject: str, key: str | None, streak: bytes | None = None
    ) -> None:
        row = (entry.id, code, subject, entry.updated_at, key, entry.namespace, streak)
        self._db.execute("INSERT INTO troubles VALUES (?, ?, ?, ?, ?, ?, ?)", row)

    def _of_parked(self, entry: Entry, label: str | None) -> tuple[str, str, str | None]:
        """Its code, its subject, and the key whose next confirmed write replaces it."""
        is_unsent = entry.parked_from is State.PENDING and not entry.is_change
        if entry.cause_code is Code.OVERTAKEN or (is_unsent and self.is_replaced(entry)):
            subject = "overtaken"
        else:
            subject = (label or "strangers") if entry.cause_code in _OF_A_CREDENTIAL else "other"
        code = "strangers_parked" if not label and self._was_only_refused(entry) else "entries_parked"
        return code, subject, entry.key if is_unsent and entry.key else None

    def is_replaced(self, entry: Entry) -> bool:
        """Whether a later write to its key has been confirmed."""
        sql = """SELECT 1 FROM entries INDEXED BY entries_by_key WHERE key = ? AND position > ?
            AND ? IN (namespace, '') AND state = 'confirmed' LIMIT 1"""
        return bool(self._value(sql, [entry.key, entry.position, entry.namespace]))

    def _was_only_refused(self, entry: Entry) -> bool:
        """Anyone can have an entry parked, by hanging up or using up the rate limit before it is refused."""
        if entry.origin != "caller" or entry.cause_code not in (Code.CREDENTIAL_REFUSED, Code.REFUSED):
            return False
        lines = "SELECT 1 FROM history WHERE entry_id = :id"
        sql = f"""SELECT EXISTS ({lines} AND action IN ('send', 'wait') AND at = :created_at)
            AND NOT EXISTS ({lines} AND (action IN ('retry', 'force') AND cause_code IS NULL
                OR cause_code NOT IN (:code, 'throttled', 'waiting')))"""
        return bool(
            self._value(sql, {"id": entry.id, "created_at": entry.created_at, "code": entry.cause_code})
        )

    def _of_refused(self, entry: Entry, label: str | None) -> tuple[str, str]:
        """Its code and its subject."""
        if not label:
            return _PASSING, "strangers"
        if entry.cause_code is Code.CREDENTIAL_REFUSED:
            return "credential_refused", label
        # A body that was refused before its key could be read may have been a narration.
        may_narrate = self._ticks(entry) if entry.key else self._families(entry)
        if may_narrate or entry.cause_code is Code.WRONG_KEY:
            return "narration_refused", entry.namespace
        return _PASSING, "known"

    def _families(self, entry: Entry) -> list[tuple[str, str]]:
        return self._rows("SELECT head, tail FROM families WHERE namespace = ?", [entry.namespace])

    def _ticks(self, entry: Entry) -> list[str]:
        """What stands in the place of the tick in its key, for each watched family that the key is of."""
        patterns = (f"{re.escape(head)}([^/]*){re.escape(tail)}" for head, tail in self._families(entry))
        return [found[1] for each in patterns if (found := re.fullmatch(each, entry.key))]

    def end_those_mended_by(self, confirmed: Entry) -> None:
        if not self._value("SELECT 1 FROM troubles LIMIT 1"):
            return
        values = confirmed._asdict()
        for statement in _MENDING:
            self._db.execute(statement, values)
        if confirmed.operation is not Operation.REMOVE:
            # A tick that was refused under a wrong key has been narrated under the right one.
            self._db.executemany(
                """DELETE FROM troubles WHERE key = '' AND namespace = ? AND (
                    SELECT key || '/' GLOB '*[^0-9]' || ? || '[^0-9]*' FROM entries WHERE id = entry_id)""",
                [(confirmed.namespace, tick) for tick in self._ticks(confirmed) if tick],
            )

    def forget(self, entry_ids: Iterable[int]) -> int:
        """Gives how many of them had a trouble."""
        sql = "DELETE FROM troubles WHERE entry_id = ?"
        return self._db.executemany(sql, ((each,) for each in entry_ids)).rowcount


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


class Activity(Rows):
    """What became of the writes of each recent minute, and when DuckBrain was down."""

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


MOST_ANSWERS = 128
LARGEST_ANSWER = 256 * 1024


class Answers(Rows):
    """DuckBrain's last answers to the requests that begin an MCP session, for each credential."""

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
