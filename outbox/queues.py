"""What is asked about a key's queue when a write joins it."""

from outbox.entry import Entry
from outbox.queries import IS_OPEN, SHARES_QUEUE, Topic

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
