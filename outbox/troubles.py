"""What the diagnosis asks of an outbox, and what `serve` and `ack` keep there for it."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from outbox.audit import STANDING
from outbox.edits import Edits
from outbox.entry import Entry
from outbox.queries import Topic
from outbox.states import OPEN, State

# The one code whose entries are named only for a time.
_PASSING = "writes_refused"
_LAST_ID = 2**63 - 1


class Group(NamedTuple):
    """The entries of one finding."""

    code: str
    subject: str
    entries: int


class Amiss(NamedTuple):
    """What is wrong with a confirmed entry's record."""

    entry_id: int
    code: str
    cause: str
    remedy: str | None


class Check(NamedTuple):
    """A row of `checks`, which `schema.sql` explains."""

    namespace: str
    checked_until: float = 0.0
    surveyed_at: float = 0.0
    code: str | None = None
    cause: str | None = None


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

    def amiss(self, entry_id: int) -> Amiss | None:
        sql = "SELECT entry_id, code, cause, remedy FROM troubles WHERE entry_id = ? AND cause IS NOT NULL"
        return next((Amiss(*row) for row in self._rows(sql, [entry_id])), None)

    def longest_waiting(self) -> tuple[Entry, float] | None:
        """An open entry, and since when it has been due. The rewrite after a replay is put off on purpose."""
        waits = []
        for state in OPEN:
            if entry := self._first("entries WHERE state = ? AND origin != 'replay' ORDER BY id", [state]):
                waits.append((entry, entry.created_at))
            # Only those before it can have waited longer, so a backlog is not walked through.
            waits += (
                (each, max(each.due_at or 0, each.first_sent_at or each.updated_at))
                for each in self._entries(
                    "entries WHERE state = ? AND id < ? ORDER BY id LIMIT 100",
                    [state, entry.id if entry else _LAST_ID],
                )
            )
        return min(waits, key=lambda wait: (wait[1], wait[0].id), default=None)

    def keep_families(self, families: Iterable[tuple[str, str, str]]) -> None:
        """Each as its namespace, and what stands before and after the tick."""
        self._db.execute("DELETE FROM families")
        self._db.executemany("INSERT OR IGNORE INTO families VALUES (?, ?, ?)", families)

    # Checking while serving

    def written_namespaces(self) -> list[str]:
        """Those with a confirmed entry. It leaps from one to the next, and walks through none."""
        rows = self._rows(
            """WITH RECURSIVE names (name) AS (
                SELECT '' UNION ALL
                SELECT (SELECT min(namespace) FROM entries WHERE namespace > name)
                FROM names WHERE name NOTNULL)
            SELECT name FROM names WHERE EXISTS (
                SELECT 1 FROM entries INDEXED BY entries_by_namespace
                WHERE namespace = name AND state = 'confirmed')"""
        )
        return [name for (name,) in rows]

    def newest_standing(self, namespace: str, *, up_to: int = _LAST_ID) -> Entry | None:
        """The latest entry, up to that id, whose record DuckBrain should serve."""
        return self._first(
            f"""entries AS e INDEXED BY entries_by_namespace
            WHERE namespace = ? AND id <= ? AND {STANDING} ORDER BY id DESC""",
            [namespace, up_to],
        )

    def last_confirmed(self, namespace: str) -> Entry | None:
        """By time, as a retried entry is confirmed after later ones. It walks through the namespace."""
        return self._first(
            """entries INDEXED BY entries_by_namespace
            WHERE namespace = ? AND state = 'confirmed' ORDER BY updated_at DESC, id DESC""",
            [namespace],
        )

    def checks(self, *, failed: bool = False) -> list[Check]:
        return [Check(*row) for row in self._rows("SELECT * FROM checks WHERE code NOTNULL >= ?", [failed])]

    def keep_check(self, check: Check) -> None:
        """Most checks change nothing, and those cost no sync."""
        if self._rows("SELECT * FROM checks WHERE namespace = ?", [check.namespace]) != [check]:
            self._db.execute("REPLACE INTO checks VALUES (?, ?, ?, ?, ?)", check)

    def forget_checks(self, namespaces: Iterable[str]) -> None:
        self._db.executemany("DELETE FROM checks WHERE namespace = ?", ((each,) for each in namespaces))

    def amiss_ids(self, namespace: str, codes: Sequence[str]) -> set[int]:
        sql = "SELECT entry_id FROM troubles WHERE code = ? AND subject = ?"
        return {entry_id for code in codes for (entry_id,) in self._rows(sql, [code, namespace])}

    def keep_amiss(self, found: Iterable[Amiss], *, at: float) -> None:
        """Less what has been pruned, restored, written off or accepted since it was found."""
        self._db.executemany(
            """INSERT INTO troubles (entry_id, code, subject, at, cause, remedy)
            SELECT id, :code, namespace, :at, :cause, :remedy FROM entries AS e WHERE id = :entry_id
            AND NOT EXISTS (SELECT 1 FROM history WHERE entry_id = e.id AND action = 'write_off')
            AND NOT EXISTS (SELECT 1 FROM entries WHERE restores = e.id AND +state = 'confirmed')
            ON CONFLICT DO UPDATE
            SET code = excluded.code, cause = excluded.cause, remedy = excluded.remedy""",
            ({**each._asdict(), "at": at} for each in found),
        )

    def forget(self, entry_ids: Iterable[int]) -> int:
        """Gives how many of them had a trouble."""
        sql = "DELETE FROM troubles WHERE entry_id = ?"
        return self._db.executemany(sql, ((each,) for each in entry_ids)).rowcount


def acknowledge(edits: Edits, entry: Entry, *, at: float) -> bool:
    """Accept that a write was refused, or that its record is amiss. False if there is nothing to accept."""
    if entry.state is State.PARKED or not Troubles(edits).forget([entry.id]):
        return False
    # `verify` must not report the loss again either.
    edits.note(entry, "write_off" if entry.state is State.CONFIRMED else "ack", at=at)
    return True
