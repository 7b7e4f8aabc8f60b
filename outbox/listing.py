"""Finds entries by a filter or a name, at a cost that follows the answer and not the size of the outbox.

SQLite cannot know whether a namespace or a prefix is rare or nearly everything, and the best index for
one is the worst for the other. So the index is chosen here, from a sample.
"""

from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Literal, NamedTuple

from outbox.entry import Entry
from outbox.rows import Rows
from outbox.states import State

_PAGE = 500
# Ids found with one choice of an index.
_ROUND = 20_000
# So many of the newest entries are simply tried, which settles any filter that they often match.
_GLANCE = 2000
_SAMPLE = 200
_FEW = 2000
# Spelled as in the index `entries_by_finish`, or SQLite will not use that.
_IS_FINISHED = "(state = 'confirmed' OR state = 'rejected' OR state = 'discarded')"
# A range, not LIKE: `%` and `_` are ordinary characters in a key. No UTF-8 byte is 0xff.
_HAS_PREFIX = "key >= ? AND key < ? || x'ff'"
_BY_ID, _BY_KEY, _BY_BLOCK = "NOT INDEXED", "INDEXED BY entries_by_key", "INDEXED BY entries_by_block"
_BY_NAMESPACE_BLOCK = "INDEXED BY entries_by_namespace_block"
# The ids in one block of those two indexes.
_BLOCK = 4096


class Filter(NamedTuple):
    """Which entries to list. Members left out match everything."""

    states: Sequence[State] = ()
    namespace: str | None = None
    key_prefix: str | None = None
    created_before: float | None = None
    created_after: float | None = None
    # Those that the diagnosis names: in any finding, or by a code, or by a code and a subject.
    finding: tuple[str, ...] | None = None
    cause_code: str | None = None
    # An entry's id, or its record's.
    name: str | None = None

    def as_sql(self) -> tuple[str, list[object]]:
        terms: list[tuple[str, Sequence[object]]] = [("1", ())]
        if self.states:
            terms.append((f"state IN ({', '.join('?' * len(self.states))})", self.states))
        if self.namespace is not None:
            terms.append(("namespace = ?", [self.namespace]))
        if self.key_prefix:
            terms.append((_HAS_PREFIX, [self.key_prefix] * 2))
        if self.created_before is not None:
            terms.append(("created_at < ?", [self.created_before]))
        if self.created_after is not None:
            terms.append(("created_at >= ?", [self.created_after]))
        if self.finding is not None:
            named = _of_finding(self.finding)
            terms.append((f"EXISTS (SELECT 1 FROM named WHERE entry_id = id{named})", self.finding))
        if self.cause_code is not None:
            terms.append(("cause_code = ?", [self.cause_code]))
        if self.name is not None:
            either = "id IN (SELECT ? UNION ALL SELECT id FROM entries WHERE memory_id = ?)"
            terms.append((either, [_as_id(self.name), self.name]))
        return " AND ".join(term for term, _ in terms), [value for _, values in terms for value in values]


def _of_finding(finding: tuple[str, ...]) -> str:
    return "".join(f" AND {column} = ?" for column in ("code", "subject")[: len(finding)])


def _parts(wanted: Filter) -> dict[str, Filter]:
    """The indexes that can serve it, as clauses, each with the part of it that it serves."""
    parts = {
        "INDEXED BY entries_by_state": Filter(tuple(wanted.states)),
        "INDEXED BY entries_by_namespace": Filter(namespace=wanted.namespace),
        "INDEXED BY entries_by_cause": Filter(cause_code=wanted.cause_code),
        _BY_KEY: Filter(key_prefix=wanted.key_prefix or None),
    }
    return {index: part for index, part in parts.items() if part != Filter()}


def _as_id(name: str) -> int | None:
    return int(name) if name.isascii() and name.isdigit() and len(name) < 19 else None


class Listing(Rows):
    def matching(self, wanted: Filter, *, after: int = 0) -> Iterator[Entry]:
        """Oldest first, a page at a time: a slow consumer holds no snapshot that would grow the WAL."""
        while span := self._span(wanted, after=after):
            index = self._evident(wanted) or self._narrowest(wanted, span)
            ids = self._ids(wanted, span, index, "ASC", _ROUND)
            yield from self.among(ids, wanted)
            after = ids[-1] if len(ids) == _ROUND else span[-1]

    def oldest_ids(self, wanted: Filter, count: int, *, after: int = 0) -> list[int]:
        span = self._span(wanted, after=after)
        if not span:
            return []
        return self._ids(wanted, span, self._evident(wanted) or self._narrowest(wanted, span), "ASC", count)

    def newest_ids(self, wanted: Filter, count: int, *, before: int | None = None) -> list[int]:
        """The ids of the newest `count` matches, oldest first."""
        span = self._span(wanted, before=before)
        if index := self._evident(wanted):
            return self._ids(wanted, span, index, "DESC", count)[::-1]
        ids = self._ids(wanted, span[-_GLANCE:], _BY_ID, "DESC", count)
        if len(ids) < count and (span := span[:-_GLANCE]):
            ids += self._ids(wanted, span, self._narrowest(wanted, span), "DESC", count - len(ids))
        return ids[::-1]

    def among(self, ids: Sequence[int], wanted: Filter) -> Iterator[Entry]:
        """Those of these ascending ids that are still there and still match, a page at a time."""
        where, values = wanted.as_sql()
        for start in range(0, len(ids), _PAGE):
            page = ids[start : start + _PAGE]
            yield from self._entries(
                f"entries NOT INDEXED WHERE id IN ({', '.join('?' * len(page))}) AND {where} ORDER BY id",
                [*page, *values],
            )

    def named(self, name: str, *, namespace: str | None, limit: int) -> list[Entry]:
        """The entries that an entry id, a memory id or a key names, tried in that order; latest first."""
        for column, value, order in (
            ("id", _as_id(name), "id"),
            ("memory_id", name, "id"),
            ("key", name, "position"),
        ):
            if found := self._entries(
                f"entries WHERE {column} = ? AND coalesce(namespace = ?, 1) ORDER BY {order} DESC LIMIT ?",
                [value, namespace, limit],
            ):
                return found
        return []

    def latest_finished(self, limit: int) -> list[Entry]:
        """The one that finished last comes first."""
        return self._entries(
            f"entries INDEXED BY entries_by_finish WHERE {_IS_FINISHED} ORDER BY updated_at DESC LIMIT ?",
            [limit],
        )

    def distinct(self, column: Literal["namespace", "cause_code"], limit: int) -> list[str]:
        """The values that occur. It leaps from one to the next, and walks through none."""
        rows = self._rows(
            f"""WITH RECURSIVE found (name) AS (
                SELECT '' UNION ALL
                SELECT (SELECT min({column}) FROM entries WHERE {column} > name)
                FROM found WHERE name NOTNULL LIMIT ? + 1)
            SELECT name FROM found WHERE name != '' """,
            [limit],
        )
        return [name for (name,) in rows]

    def _span(self, wanted: Filter, *, after: int = 0, before: int | None = None) -> range:
        """The ids among which the matches lie. Ids follow time, give or take the outbox's `disorder`."""
        first = max(self._value("SELECT min(id) FROM entries") or 1, after + 1)
        end = (self._value("SELECT max(id) FROM entries") or 0) + 1
        slack = (self.setting("disorder") or 0) + 0.001  # the millisecond is for rounding
        if wanted.created_after is not None:
            older = "SELECT id FROM entries WHERE created_at < ? ORDER BY created_at DESC LIMIT 1"
            first = max(first, self._value(older, [wanted.created_after - slack]) or 0)
        if wanted.created_before is not None:
            newer = "SELECT id FROM entries WHERE created_at >= ? ORDER BY created_at LIMIT 1"
            end = min(end, self._value(newer, [wanted.created_before + slack]) or end)
        return range(first, end if before is None else min(end, before))

    def _evident(self, wanted: Filter) -> str | None:
        """The best index, if that can be told without a sample: the only one, or one with few matches."""
        parts = _parts(wanted)
        if wanted.name is not None or wanted.finding is not None or not parts:
            return _BY_ID
        if len(parts) == 1 and _BY_KEY not in parts:
            return next(iter(parts))
        if len(parts) == 2 and wanted.namespace is not None and wanted.key_prefix:
            return _BY_NAMESPACE_BLOCK
        sizes = {}
        for index, part in parts.items():
            where, values = part.as_sql()
            sql = f"SELECT count(*) FROM (SELECT 1 FROM entries {index} WHERE {where} LIMIT {_FEW})"
            sizes[index] = self._value(sql, values)
        narrowest = min(sizes, key=sizes.__getitem__)
        return narrowest if sizes[narrowest] < _FEW else None

    def _narrowest(self, wanted: Filter, span: range) -> str:
        """The index through which the fewest entries must be tried, as a clause."""
        sizes: dict[str, float] = {_BY_ID: len(span)}
        for index, part in _parts(wanted).items():
            size = self.count(part.states) if part.states else self._estimate(part, span)
            sizes[_BY_BLOCK if index == _BY_KEY else index] = size
        return min(sizes, key=sizes.__getitem__)

    def _estimate(self, wanted: Filter, span: range) -> float:
        """About how many entries match. Counting them could cost more than the listing itself."""
        # Steps of the golden ratio spread evenly, and fall in with no rhythm of the writers'.
        ids = {span.start + int(step * 0.6180339887 % 1 * len(span)) for step in range(_SAMPLE)}
        where, values = wanted.as_sql()
        found: int = self._value(
            f"SELECT count(*) FROM entries {_BY_ID} WHERE id IN ({', '.join('?' * len(ids))}) AND {where}",
            [*ids, *values],
        )
        return found / len(ids) * len(span)

    def _ids(self, wanted: Filter, span: range, index: str, order: str, limit: int) -> list[int]:
        where, values = wanted.as_sql()
        source, column = f"entries {index}", "id"
        if wanted.finding is not None:  # few entries have a trouble, and those are in the same order
            is_of_records = not wanted.finding or wanted.finding[0].startswith("records_")
            table = "named" if is_of_records else "troubles NOT INDEXED"
            troubles = f"SELECT entry_id FROM {table} WHERE 1{_of_finding(wanted.finding)}"
            source, column = f"({troubles}) CROSS JOIN entries {_BY_ID} ON id = entry_id", "entry_id"
        sql = f"SELECT id FROM {source} WHERE {column} >= ? AND {column} < ? AND {where}"
        values = [*(wanted.finding or ()), span.start, span.stop, *values]
        if index not in (_BY_BLOCK, _BY_NAMESPACE_BLOCK):
            return [
                each for (each,) in self._rows(f"{sql} ORDER BY {column} {order} LIMIT ?", [*values, limit])
            ]
        sql += f" AND id / {_BLOCK} = ? ORDER BY id {order} LIMIT ?"
        blocks = range(span.start // _BLOCK, span.stop // _BLOCK + 1)[:: -1 if order == "DESC" else 1]
        ids = (each for block in blocks for (each,) in self._rows(sql, [*values, block, limit]))
        return list(islice(ids, limit))
