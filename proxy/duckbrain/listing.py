"""The shapes of a listing: DuckBrain's own, and those of the simpler servers that stand in for it. No I/O."""

from typing import Any, NamedTuple

from proxy.duckbrain.records import parse_record

_MEMBERS = ("items", "memories", "results", "records", "data")
_LINKS = ("next", "nextOffset", "next_offset", "nextCursor", "next_cursor", "nextPageToken", "truncated")
# Where a server that says nothing of its limit is likely to have cut a listing off.
USUAL_LIMITS = frozenset({50, 100, 200, 250, 500, 1000, 5000, 10_000})


class Listing(NamedTuple):
    items: list[Any]
    # None if the reply does not say.
    has_more: bool | None


def parse_listing(body: object, *, offset: int) -> Listing | None:
    """None if `body` is no listing, or has rows that could be records and cannot be read as such."""
    envelope: dict[str, Any] = body if isinstance(body, dict) else {"items": body}
    items = next((envelope[name] for name in _MEMBERS if isinstance(envelope.get(name), list)), None)
    if items is None or envelope.get("error"):
        return None
    has_more = envelope.get("hasMore", envelope.get("has_more"))
    is_duckbrains = isinstance(has_more, bool) and "items" in envelope
    if not is_duckbrains and not all(parse_record(item) or is_tombstone(item) for item in items):
        return None
    if isinstance(has_more, bool):
        return Listing(items, has_more)
    # These can only show that there is more: some servers give the page's own length as the total.
    totals = (envelope.get(name) for name in ("total", "count"))
    is_short = any(type(total) is int and total > offset + len(items) for total in totals)
    is_full = bool(items) and envelope.get("limit") == len(items)
    return Listing(items, is_short or is_full or any(envelope.get(name) for name in _LINKS) or None)


def is_tombstone(item: object) -> bool:
    return isinstance(item, dict) and bool(item.get("isTombstone") or item.get("action") == "tombstone")
