"""What the outbox knows of callers that replay their failed writes. `proxy.delivery.replays` uses it."""

from outbox.entry import Entry
from outbox.queries import IS_OPEN, SHARES_QUEUE, Topic

_QUEUE = f"entries INDEXED BY entries_by_key WHERE {SHARES_QUEUE}"
_WHO = "key = :key AND namespace = :namespace AND credential_id = :credential_id"


def _of(entry: Entry, **more: object) -> dict[str, object]:
    namespace = entry.namespace if entry.names_namespace else ""
    return {"key": entry.key, "namespace": namespace, "credential_id": entry.credential_id, **more}


class Replaying(Topic):
    """Each is about the key and the credential of `entry`."""

    def is_marked(self, entry: Entry, *, at: float) -> bool:
        return bool(self._value(f"SELECT 1 FROM replays WHERE {_WHO} AND until > :at", _of(entry, at=at)))

    def mark(self, entry: Entry, *, until: float) -> None:
        sql = "REPLACE INTO replays VALUES (:key, :namespace, :credential_id, :until)"
        self._db.execute(sql, _of(entry, until=until))

    def latest(self, entry: Entry, *, before: float = float("inf")) -> Entry | None:
        """The key's last entry before that position that was not given up, whatever its credential."""
        return self._first(
            f"""{_QUEUE} AND position < :before AND state NOT IN ('rejected', 'discarded')
            ORDER BY position DESC""",
            _of(entry, before=before),
        )

    def pending_between(self, first: Entry, last: Entry) -> list[Entry]:
        """From `first` up to, and without, `last`."""
        return self._entries(
            f"""{_QUEUE} AND position >= :first AND position < :last
            AND state = 'pending' AND credential_id = :credential_id ORDER BY position""",
            _of(first, first=first.position, last=last.position),
        )

    def unsent_repeats(self, entry: Entry, *, origin: str) -> list[Entry]:
        """The pending entries of that origin which repeat `entry` and have never gone out."""
        return self._entries(
            f"""entries INDEXED BY queues WHERE {IS_OPEN} AND key = :key
            AND repeat_of = :id AND origin = :origin AND first_sent_at IS NULL""",
            _of(entry, id=entry.id, origin=origin),
        )
