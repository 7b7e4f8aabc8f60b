"""How much room the entries take, and which of them could give theirs up."""

from outbox.rows import Rows

_FINISHED = "('confirmed', 'rejected', 'discarded')"
_UNFINISHED_BYTES = f"SELECT sum(bytes) FROM counts WHERE state NOT IN {_FINISHED}"
_ACCEPTED = "(SELECT credential_id FROM accepted)"
_SAME_KEY = "SELECT 1 FROM entries INDEXED BY entries_by_key WHERE key = e.key"
# A key's last confirmed entry stays while an earlier one could still be retried: it is what keeps that
# one from replacing the newer value. And a removal stays while its record's entry does, or `reconcile`
# would take that record for lost.
_MAY_GO = f"""(target_id IS NULL OR NOT EXISTS (
    SELECT 1 FROM entries INDEXED BY entries_by_memory_id
    WHERE memory_id = e.target_id AND operation != 'remove' AND e.state != 'rejected'))
AND (state != 'confirmed'
    OR EXISTS ({_SAME_KEY} AND namespace = e.namespace AND position > e.position AND state = 'confirmed')
    OR NOT EXISTS ({_SAME_KEY} AND namespace IN (e.namespace, '') AND position < e.position
        AND state NOT IN ('confirmed', 'discarded')))"""


class Room(Rows):
    def unfinished_bytes(self) -> int:
        return int(self._value(_UNFINISHED_BYTES))

    def room_for(self, credential_id: bytes) -> tuple[int | None, int, bool]:
        """The bound if one is set, the unfinished bytes, and whether the credential was ever accepted."""
        [(max_size, held, is_accepted)] = self._rows(
            f"""SELECT (SELECT value FROM settings WHERE name = 'max_size'), ({_UNFINISHED_BYTES}),
            ? IN {_ACCEPTED}""",
            [credential_id],
        )
        return max_size, held, bool(is_accepted)

    def strangers_bytes(self) -> tuple[int, int]:
        """What the credentials that DuckBrain has never accepted hold: unfinished, and finished."""
        sums = dict(self._rows("SELECT finished, sum(bytes) FROM strangers GROUP BY finished"))
        return sums.get(0, 0), sums.get(1, 0)

    def bytes_in_use(self) -> int:
        """The pages that hold something, less the one that each table and index has when empty."""
        return int(
            self._value(
                """SELECT (page_count - freelist_count - roots) * page_size
                FROM pragma_page_count, pragma_freelist_count, pragma_page_size,
                    (SELECT count(nullif(rootpage, 0)) AS roots FROM sqlite_schema)"""
            )
        )

    def expired(self, limit: int, *, finished_before: float) -> list[int]:
        """An entry that a problem names stays, or the problem would end with nothing mended."""
        rows = self._rows(
            f"""SELECT id FROM entries AS e INDEXED BY entries_by_age
            WHERE created_at < :before AND updated_at < :before AND state IN {_FINISHED}
            AND NOT EXISTS (SELECT 1 FROM records WHERE entry_id = e.id AND verdict != 'written_off')
            AND NOT EXISTS (SELECT 1 FROM troubles WHERE entry_id = e.id AND code != 'writes_refused')
            AND {_MAY_GO}
            ORDER BY created_at LIMIT :limit""",
            {"before": finished_before, "limit": limit},
        )
        return [entry_id for (entry_id,) in rows]

    def prunable(self, limit: int, *, of_strangers: bool = False) -> list[tuple[int, int]]:
        """Id and size of the oldest finished entries. By state, so that a backlog is not walked through."""
        strangers = f"state IN ('rejected', 'discarded') AND credential_id NOT IN {_ACCEPTED}"
        return self._rows(
            f"""SELECT id, size FROM entries AS e INDEXED BY entries_by_state
            WHERE {strangers if of_strangers else f"state IN {_FINISHED}"} AND {_MAY_GO}
            ORDER BY id LIMIT ?""",
            [limit],
        )
