"""An outbox's bounds: whether a new entry fits, and what is pruned to keep within them.

Open and parked entries, and records that are amiss, always stay. Whether a write fits is judged by the sizes
of those entries alone, so finished entries and copies of records never crowd one out.

By age, finished entries go, and so does the text of deleted records. A live record stays, unless a
retention was given. By size, the order is: superseded and deleted records, finished entries, and last the
newest value of a key. Whatever goes by size is noted, so that the next check does not copy it again.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from outbox.edits import Edits
from outbox.files import OutboxError
from outbox.queries import Queries
from outbox.records import Body, Expected, Records
from outbox.rows import IS_FINISHED, Rows

# Anyone can make up a credential, and during an outage DuckBrain cannot say so.
_UNVERIFIED_SHARE = 10
HISTORY = 30 * 86400.0


class Bounds(NamedTuple):
    # Seconds for which finished entries and their records are kept. None keeps live records for good.
    retention: float | None = None
    max_size: int = 2**30

    @property
    def history(self) -> float:
        """Seconds for which a finished entry is kept."""
        return self.retention or HISTORY


class Full(OutboxError):
    """Open and parked entries take up all the room."""


def remember(edits: Edits, bounds: Bounds) -> None:
    """So that commands hold the outbox to the server's bounds without being told them."""
    if remembered(edits) != bounds:
        for name, value in bounds._asdict().items():
            edits.keep_setting(name, value or 0)


def remembered(queries: Rows) -> Bounds:
    return Bounds(*(queries.setting(name) or default for name, default in Bounds._field_defaults.items()))


def check_room(queries: Queries, size: int, credential_id: bytes) -> None:
    """Raises `Full` unless a new entry fits beside those that cannot be pruned."""
    max_size, held = queries.setting("max_size") or Bounds().max_size, queries.unfinished_bytes()
    if held + size > max_size:
        raise Full(
            f"the outbox is full: open and parked entries take {held} of its {max_size} bytes; "
            "let them drain, discard some, or raise --max-size"
        )
    if queries.is_accepted(credential_id):
        return
    held, _ = queries.unverified_bytes()
    # One write always fits, or a credential could never come to be accepted.
    if held and held + size > max_size // _UNVERIFIED_SHARE:
        raise Full(
            "the outbox is full for credentials that DuckBrain has never accepted, which may take a tenth "
            "of --max-size; let their entries drain, or discard some"
        )


def is_nearly_full(queries: Queries) -> bool:
    """Whether writes of an ordinary size are being refused, or are about to be."""
    return _is_near(queries.unfinished_bytes(), remembered(queries).max_size)


def is_nearly_full_for_unverified(queries: Queries) -> bool:
    """The same, for the credentials that DuckBrain has never accepted."""
    return _is_near(queries.unverified_bytes()[0], remembered(queries).max_size // _UNVERIFIED_SHARE)


def _is_near(held: int, bound: int) -> bool:
    return held + min(bound // 10, 128 * 1024) > bound


# Gives a record's line, made from its entry.
LineOf = Callable[[Records, Expected, Body], bytes | None]

# About what a record takes beside its line: its row and its indexes.
ROW_BYTES = 400
# Rows removed in one transaction, so that live writes never wait long for the lock.
_BATCH = 200
# Repeats join recent entries, so these keep a share of the room even when values have to go.
_ENTRIES_SHARE = 10
_MAY_GO = "entry_id IS NULL AND coalesce(verdict, 'written_off') = 'written_off'"
_EVICTED = ("evicted_until", "superseded_evicted_until")


def prune_some(edits: Edits, bounds: Bounds, *, now: float, line_of: LineOf) -> int:
    """Remove one batch of what is past the bounds. Gives its size; call until that is 0."""
    pruning = _Pruning(edits, line_of)
    return pruning.by_age(bounds, before=now - bounds.history) or pruning.by_size(bounds.max_size)


def copy_horizon(records: Records, bounds: Bounds, *, now: float) -> float:
    """A record that was stored up to this time is not to be copied, since it would only be pruned again."""
    by_age = now - bounds.retention if bounds.retention else -1e308
    return max(by_age, float(records.setting("evicted_until") or -1e308))


class _Pruning(Records):
    def __init__(self, edits: Edits, line_of: LineOf) -> None:
        super().__init__(edits._db)
        self._edits = edits
        self._line_of = line_of

    def by_age(self, bounds: Bounds, *, before: float) -> int:
        if count := self._drop_entries(self._edits.expired(_BATCH, finished_before=before)):
            return count
        expired = self._rows("SELECT record_id FROM lines WHERE deleted_at < ? LIMIT ?", [before, _BATCH])
        self._db.executemany("DELETE FROM lines WHERE record_id = ?", expired)
        self._db.executemany("UPDATE records SET is_exact = 0 WHERE id = ?", expired)
        if bounds.retention and not expired:
            expired = self._rows(
                f"""SELECT id FROM records WHERE is_spare IN (0, 1) AND stored_at < :before
                AND coalesce(deleted_at, 0) < :before AND {_MAY_GO} LIMIT {_BATCH}""",
                {"before": before},
            )
            self._db.executemany("DELETE FROM records WHERE id = ?", expired)
        self._edits.vacuum()
        return len(expired)

    def by_size(self, max_size: int) -> int:
        unfinished, finished = self._edits.unverified_bytes()
        over_share = unfinished + finished - max_size // _UNVERIFIED_SHARE
        if finished and (
            count := self._drop_enough(self._edits.prunable(_BATCH, of_unverified=True), over_share)
        ):
            return count
        in_use = self.bytes_in_use()
        if (excess := in_use - max_size) <= 0:
            self._allow_refill(room=max_size * 9 // 10 - in_use)
            return 0
        if count := self._evict_spare(excess):
            return count
        entries = self._edits.prunable(_BATCH)
        # Less one entry, since the last to go may be far larger than what is left to free.
        largest = max((size for _, size in entries), default=0)
        over_share = self._finished_bytes() - max_size // _ENTRIES_SHARE - largest
        return (
            self._drop_enough(entries, min(excess, 2 * over_share))
            or self._evict_newest(excess)
            or self._drop_enough(entries, excess)
        )

    def _finished_bytes(self) -> int:
        return int(self._value(f"SELECT sum(bytes) FROM counts WHERE {IS_FINISHED}"))

    def _drop_enough(self, candidates: list[tuple[int, int]], excess: int) -> int:
        # A confirmed entry also has its receipt, which echoes the body.
        return self._drop_entries(_enough([(entry_id, 2 * size) for entry_id, size in candidates], excess))

    def _drop_entries(self, ids: Sequence[int]) -> int:
        """Their records outlast them, so each gets its line first."""
        records = self.of_entries(ids)
        bodies = self.bodies([each.id for each in records])
        for record in records:
            if line := self._line_of(self, record, bodies[record.id]):
                self.keep_lines([(record.id, record.deleted_at, line, None)])
            else:
                self._db.execute("UPDATE records SET is_exact = 0 WHERE id = ?", [record.id])
        self._edits.delete(ids)
        return len(ids)

    def _oldest(self, excess: int, *, is_spare: bool) -> tuple[list[Expected], dict[int, int]]:
        """Enough records to free so many bytes, and what each takes."""
        sizes = self._rows(
            f"""SELECT id, {ROW_BYTES} + coalesce(length(line), 0) + coalesce(length(tombstone), 0)
            FROM records INDEXED BY records_by_age LEFT JOIN lines ON record_id = id
            WHERE is_spare = ? AND {_MAY_GO} ORDER BY stored_at LIMIT {_BATCH}""",
            [is_spare],
        )
        return self.with_ids(_enough(sizes, excess)), dict(sizes)

    def _evict_spare(self, excess: int) -> int:
        records, _ = self._oldest(excess, is_spare=True)
        for record in records:
            if record.is_standing and not self.has_later(record.namespace, record.key, record.stored_at):
                self._db.execute("UPDATE records SET is_spare = 0 WHERE id = ?", [record.id])
            else:
                self._evict(record, "superseded_evicted_until")
        self._edits.vacuum()
        return len(records)

    def _evict_newest(self, excess: int) -> int:
        (records, sizes), checks = self._oldest(excess, is_spare=False), self._edits.checks
        for record in records:
            self._evict(record, "evicted_until" if record.is_standing else "superseded_evicted_until")
            if record.is_standing:
                evicted = checks.of(record.namespace).evicted_bytes + sizes[record.id]
                checks.update(record.namespace, evicted_bytes=evicted)
        self._edits.vacuum()
        return len(records)

    def _evict(self, record: Expected, horizon: str) -> None:
        self._db.execute("DELETE FROM records WHERE id = ?", [record.id])
        if record.is_standing:
            sql = "UPDATE checks SET uncovered = min(uncovered + 1, records) WHERE namespace = ?"
            self._db.execute(sql, [record.namespace])
        self._edits.keep_setting(horizon, max(record.stored_at, self.setting(horizon) or -1e308))

    def _allow_refill(self, *, room: int) -> None:
        """Once there is room for what was given up, the next check of each namespace copies it again."""
        if any(map(self.setting, _EVICTED)) and room > self._value("SELECT total(evicted_bytes) FROM checks"):
            self._db.execute("DELETE FROM settings WHERE name IN (?, ?)", _EVICTED)
            self._db.execute("UPDATE checks SET stamp = NULL, surveyed_at = 0, evicted_bytes = 0")


def _enough(candidates: list[tuple[int, int]], excess: int) -> list[int]:
    chosen = []
    for row_id, size in candidates:
        if excess <= 0:
            break
        chosen.append(row_id)
        excess -= size
    return chosen
