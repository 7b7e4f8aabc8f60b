"""What the latest checks found of each namespace as a whole."""

from collections.abc import Iterable
from enum import StrEnum
from typing import NamedTuple

from outbox.queries import Topic


class Loss(StrEnum):
    EMPTIED = "emptied"
    ROLLED_BACK = "rolled_back"
    # The namespace does not exist while others stand, so somebody may have meant that.
    GONE = "gone"
    # All the others were then seen to stand, so no later loss of the store explains it.
    ALONE = "alone"


GONE = (Loss.GONE, Loss.ALONE)


class Check(NamedTuple):
    """A row of `checks`, which `schema.sql` explains."""

    namespace: str
    checked_until: float = 0.0
    surveyed_at: float = 0.0
    code: str | None = None
    cause: str | None = None
    revision: int = 0
    stamp: bytes | None = None
    records: int | None = None
    uncovered: int | None = None
    evicted_bytes: int = 0
    loss: str | None = None
    uncopied_lost: int = 0
    mode: int | None = None


class Checks(Topic):
    def of(self, namespace: str) -> Check:
        rows = self._rows("SELECT * FROM checks WHERE namespace = ?", [namespace])
        return Check(*rows[0]) if rows else Check(namespace)

    def all(self) -> list[Check]:
        return [Check(*row) for row in self._rows("SELECT * FROM checks")]

    def noteworthy(self) -> list[Check]:
        """Those that the diagnosis may have something to say about."""
        sql = """SELECT * FROM checks
            WHERE code NOTNULL OR loss NOTNULL OR evicted_bytes OR uncopied_lost OR uncovered IS NOT 0"""
        return [Check(*row) for row in self._rows(sql)]

    def update(self, namespace: str, **members: object) -> None:
        """One that changes nothing costs no sync."""
        check = self.of(namespace)
        if (changed := tuple((check._asdict() | members).values())) != check:
            self._db.execute(f"REPLACE INTO checks VALUES ({', '.join('?' * len(changed))})", changed)

    def keep_only(self, namespaces: Iterable[str]) -> None:
        """Have a row for each of these, and for no other that has not lost something."""
        wanted, known = set(namespaces), {each.namespace for each in self.all()}
        sql = "DELETE FROM checks WHERE namespace = ? AND loss IS NULL AND NOT uncopied_lost"
        self._db.executemany(sql, ((each,) for each in known - wanted))
        self._db.executemany(
            "INSERT INTO checks (namespace) VALUES (?)", ((each,) for each in wanted - known)
        )

    def last_confirmed_at(self, namespace: str) -> float:
        """By time, as a retried entry is confirmed after later ones. It walks through the namespace."""
        sql = """SELECT max(updated_at) FROM entries INDEXED BY entries_by_namespace
            WHERE namespace = ? AND state = 'confirmed'"""
        return self._value(sql, [namespace]) or 0.0
