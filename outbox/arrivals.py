"""The entries that will add lines to one of DuckBrain's namespaces, or have lately."""

import json
from collections.abc import Sequence

from outbox.entry import Entry
from outbox.queries import IS_OPEN, Topic


class Arrivals(Topic):
    """An entry that names no namespace could land in any, so each answer includes those."""

    def last_id(self) -> int:
        """Of any entry, even a pruned one."""
        return int(self._value("SELECT seq FROM sqlite_sequence WHERE name = 'entries'") or 0)

    def open_ids(self, namespace: str, limit: int) -> list[int]:
        sql = f"""SELECT id FROM entries INDEXED BY entries_by_state
            WHERE {IS_OPEN} AND namespace IN (?, '') LIMIT ?"""
        return [each for (each,) in self._rows(sql, [namespace, limit])]

    def since(self, namespace: str, entry_id: int, limit: int) -> list[int]:
        sql = """SELECT id FROM entries INDEXED BY entries_by_namespace
            WHERE namespace IN (?, '') AND id > ? LIMIT ?"""
        return [each for (each,) in self._rows(sql, [namespace, entry_id, limit])]

    def going_ahead(self, ids: Sequence[int]) -> list[Entry]:
        """Those that have been carried out or are going to be, in the order of their ids."""
        sql = """SELECT id FROM entries WHERE id IN (SELECT value FROM json_each(?))
            AND state NOT IN ('rejected', 'discarded', 'parked') ORDER BY id"""
        return [entry for (each,) in self._rows(sql, [json.dumps(ids)]) if (entry := self.entry(each))]

    def record_ids(self, namespace: str, limit: int) -> list[int]:
        """The rows of `records` that DuckBrain is thought to have a line for, from the oldest on."""
        sql = """SELECT id FROM records WHERE namespace = ? AND restored_as IS NULL
            AND coalesce(verdict, 'returned') IN ('returned', 'stale') AND deleted_by IS NOT 'namespace'
            AND stored_at > (SELECT coalesce(max(stored_at), -1e308) FROM records
                WHERE namespace = ?1 AND deleted_by = 'namespace')
            ORDER BY stored_at LIMIT ?"""
        return [each for (each,) in self._rows(sql, [namespace, limit])]
