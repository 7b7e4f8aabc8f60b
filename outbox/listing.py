"""Finds entries by a filter or a name, at a cost that follows the answer and not the size of the outbox.

SQLite cannot know whether a namespace or a prefix is rare or nearly everything, and the best index for
one is the worst for the other. So the index is chosen here, by counting.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from outbox.entry import Entry
from outbox.rows import Rows
from outbox.states import State

_PAGE = 500
# Ids found with one choice of an index. That of keys is read whole each time, as it is not in their order.
_ROUND = 20_000
# So many of the newest entries are simply tried, which settles any filter that they often match.
_GLANCE = 2000
# A range, not LIKE: `%` and `_` are ordinary characters in a key. No UTF-8 byte is 0xff.
_HAS_PREFIX = "key >= ? AND key < ? || x'ff'"


class Filter(NamedTuple):
    """Which entries to list. Members left out match everything."""

    states: Sequence[State] = ()
    namespace: str | None = None
    key_prefix: str | None = None
    created_before: float | None = None
    created_after: float | None = None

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
        return " AND ".join(term for term, _ in terms), [value for _, values in terms for value in values]


class Listing(Rows):
    def matching(self, wanted: Filter, *, after: int = 0) -> Iterator[Entry]:
        """Oldest first, a page at a time: a slow consumer holds no snapshot that would grow the WAL."""
        while span := self._span(wanted, after=after):
            ids = self._ids(wanted, span, self._narrowest(wanted, span), "ASC", _ROUND)
            yield from self.among(ids, wanted)
            after = ids[-1] if len(ids) == _ROUND else span[-1]

    def newest_ids(self, wanted: Filter, count: int) -> list[int]:
        """The ids of the newest `count` matches, oldest first."""
        span = self._span(wanted)
        ids = self._ids(wanted, span[-_GLANCE:], "NOT INDEXED", "DESC", count)
        if len(ids) < count and (rest := span[:-_GLANCE]):
            ids += self._ids(wanted, rest, self._narrowest(wanted, rest), "DESC", count - len(ids))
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
        entry_id = int(name) if name.isascii() and name.isdigit() and len(name) < 19 else None
        for column, value, order in (
            ("id", entry_id, "id"),
            ("memory_id", name, "id"),
            ("key", name, "position"),
        ):
            if found := self._entries(
                f"entries WHERE {column} = ? AND coalesce(namespace = ?, 1) ORDER BY {order} DESC LIMIT ?",
                [value, namespace, limit],
            ):
                return found
        return []

    def _span(self, wanted: Filter, *, after: int = 0) -> range:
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
        return range(first, end)

    def _narrowest(self, wanted: Filter, span: range) -> str:
        """The index through which the fewest entries must be tried, as a clause."""
        sizes = {"NOT INDEXED": len(span)}
        if wanted.states:
            counts = self.counts()
            sizes["INDEXED BY entries_by_state"] = sum(counts[state] for state in set(wanted.states))
        choices: dict[str, tuple[str, Sequence[object]]] = {}
        if wanted.key_prefix:
            choices["INDEXED BY entries_by_key"] = (_HAS_PREFIX, [wanted.key_prefix] * 2)
        if wanted.namespace is not None:
            within = (wanted.namespace, span.start, span.stop)
            choices["INDEXED BY entries_by_namespace"] = ("namespace = ? AND id >= ? AND id < ?", within)
        # Counting costs too, so each index is counted only as far as is needed to find the least.
        bound = _GLANCE
        while choices:
            for index, (where, values) in list(choices.items()):
                most = min(bound, *sizes.values())
                count = self._value(
                    f"SELECT count(*) FROM (SELECT 1 FROM entries {index} WHERE {where} LIMIT ?)",
                    [*values, most],
                )
                if count < most:
                    sizes[index] = count
            if min(sizes.values()) <= bound:
                break
            bound *= 8
        return min(sizes, key=sizes.__getitem__)

    def _ids(self, wanted: Filter, span: range, index: str, order: str, limit: int) -> list[int]:
        where, values = wanted.as_sql()
        rows = self._rows(
            f"""SELECT id FROM entries {index} WHERE id >= ? AND id < ? AND {where}
            ORDER BY id {order} LIMIT ?""",
            [span.start, span.stop, *values, limit],
        )
        return [entry_id for (entry_id,) in rows]
