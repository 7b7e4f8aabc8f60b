"""The routes that read records and keys, and the pass over a namespace's files that DuckDB makes for them."""

import re
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from proxy.testing.messages import (
    ErrorReply,
    Response,
    invalid_input,
    not_found,
    parse_int,
    parse_time,
    stringify,
)
from proxy.testing.shapes import Shape, Struct, clashing_name, fits, merge_all, moments_in, read_as
from proxy.testing.store import DOMAINS, Chunk, Record
from proxy.testing.world import Call, World

SAMPLED_FILES = 32

# Beyond these DuckDB reads the attributes as a map, which takes any name, and not as a struct.
_MAX_STRUCT_FIELDS = 200
_MIN_FIELD_FREQUENCY = 0.1

VALIDITY = ("valid_from", "valid_until")
_NOVEMBER_MAX_LIMIT = 1000
# The second row is accepted, as by DuckBrain, and has no effect here.
_NOVEMBER_PARAMETERS = {
    *("prefix", "domain", "author", "historical", "limit", "offset", "namespace", "after"),
    *("q", "contains", "before", "between", "as_of", "allNamespaces", "debug"),
}


@dataclass(frozen=True)
class GuessedColumns:
    """August guesses them anew for each read, from the first files only."""

    content: Shape
    attributes: Shape
    is_map: bool
    error: str | None
    """Why no query can run, not even the one for keys."""
    blind: bool
    """Whether a query for whole records fails."""

    @classmethod
    def guess(cls, chunks: list[Chunk]) -> "GuessedColumns":
        sample = chunks[:SAMPLED_FILES]
        content = merge_all([chunk.content for chunk in sample])
        attributes = merge_all([chunk.attributes for chunk in sample])
        is_map = _reads_as_map(sample)
        as_read = _values(attributes) if is_map else attributes
        error = _error(chunks, as_read)
        readable = _formats_agree(content, as_read) and all(
            fits(its_content, content)
            and fits(_values(its_attributes) if is_map else its_attributes, as_read)
            for its_content, its_attributes in {(chunk.content, chunk.attributes) for chunk in chunks}
        )
        return cls(content, attributes, is_map, error, blind=error is not None or not readable)

    def read_attributes(self, attributes: Any) -> Any:
        if not self.is_map or not isinstance(attributes, dict):
            return read_as(attributes, self.attributes)
        if _values(self.attributes) not in ("null", "json"):
            return attributes
        # A map of mixed values holds them as JSON text, and the strings keep their quotes.
        return {
            name: stringify(value).decode() if isinstance(value, str) else value
            for name, value in attributes.items()
        }


def _reads_as_map(sample: list[Chunk]) -> bool:
    names: Counter[str] = Counter()
    for chunk in sample:
        names.update(chunk.attribute_names)
    if not names or len(names) > _MAX_STRUCT_FIELDS:
        return True
    records = sum(len(chunk.records) for chunk in sample)
    return names.total() / len(names) / records <= _MIN_FIELD_FREQUENCY


def _values(attributes: Shape) -> Shape:
    """The one type that all the values of a map share."""
    return merge_all([shape for _, shape in attributes.fields] if isinstance(attributes, Struct) else [])


def _formats_agree(content: Shape, attributes: Shape) -> bool:
    """DuckDB settles on one date format and one timestamp format for all columns together."""
    moments = moments_in(content) | moments_in(attributes)
    return len(moments) == len({moment.kind for moment in moments})


def _error(chunks: list[Chunk], attributes: Shape) -> str | None:
    if chunks and "'" in chunks[0].path:
        # File names are pasted into the SQL unescaped.
        return "Parser Error: syntax error"
    if broken := next((chunk for chunk in chunks if chunk.malformed), None):
        return f'Invalid Input Error: Malformed JSON in file "{broken.path}"'
    if name := clashing_name(attributes):
        return f'Not implemented Error: Duplicate name "{name}" in struct auto-detected in JSON'
    return None


@dataclass(frozen=True)
class Scan:
    chunks: list[Chunk]
    columns: GuessedColumns | None
    """August's guess. November names its columns, and skips the lines that it can't parse."""
    now: float
    node_api: bool = False
    is_broken: bool = False
    """November puts the namespace's name into its SQL unescaped, so a quote fails every query."""

    @classmethod
    def of(cls, world: World, namespace: str, domain: str = "") -> "Scan":
        if not world.store.exists(namespace):
            message = f"Namespace '{namespace}' does not exist"
            raise ErrorReply(404, message, "NOT_FOUND") if world.november else ErrorReply(500, message)
        try:
            partitions = world.store.partitions(namespace)
        except ValueError as corrupt:
            if not domain:
                raise ErrorReply(500, str(corrupt)) from None
            partitions = []
        if domain:
            partitions = [partition for partition in partitions if partition.startswith(f"{domain}/")]
        return cls.of_partitions(world, namespace, partitions)

    @classmethod
    def of_partitions(cls, world: World, namespace: str, partitions: list[str]) -> "Scan":
        chunks = world.store.chunks(namespace, partitions)
        columns = None if world.november else GuessedColumns.guess(chunks)
        return cls(chunks, columns, world.now(), world.node_api, world.november and "'" in namespace)

    def has_id(self, record_id: str) -> Callable[[Record], bool]:
        """August reads the column as UUIDs, which have no letter case."""
        wanted = record_id.lower() if self.columns else record_id
        return lambda record: record["id"] == wanted

    def by_id(self, record_id: str, *, historical: bool = False) -> Record | None:
        return next(iter(self.live(self.has_id(record_id), historical=historical)), None)

    def live(self, wanted: Callable[[Record], bool], *, historical: bool = False) -> list[Record]:
        """The matching records, in the server's order. A failed query is an empty result."""
        if self.is_broken or (self.columns and self.columns.blind):
            return []
        latest: dict[str, Record] = {}
        # The filter comes first, so a tombstone under another key doesn't hide its record from it.
        for chunk in self.chunks:
            for line in filter(wanted, chunk.records):
                known = latest.get(line["id"])
                if known is None or _written(line) >= _written(known):
                    latest[line["id"]] = line
        # Ids are random, which makes August's order arbitrary, yet stable.
        records = [line for _, line in sorted(latest.items()) if line.get("action") != "tombstone"]
        if self.columns:
            return records
        records.sort(key=_written, reverse=True)
        return records if historical else list(filter(self._is_valid, records))

    def keys(self, prefix: str) -> list[str]:
        """Distinct keys, those of deleted records included. Here a failed query is reported.

        August sorts them by name, and November lists the newest first.
        """
        if self.is_broken:
            raise ErrorReply(500, "Parser Error: syntax error")
        if self.columns and self.columns.error:
            raise ErrorReply(500, self.columns.error)
        lines = (line for chunk in self.chunks for line in chunk.records)
        written = [line for line in lines if line.get("action") != "tombstone"]
        written.sort(key=lambda line: (0 if self.columns else -_written(line), line["key"]))
        return list(filter(like(prefix), dict.fromkeys(line["key"] for line in written)))

    def served(self, record: Record) -> dict[str, Any]:
        item = as_item(record)
        if self.columns is None:
            item |= {name: record[name] for name in VALIDITY if name in record}
        else:
            item["content"] = read_as(item["content"], self.columns.content)
            item["attributes"] = self.columns.read_attributes(item["attributes"]) or {}
            if self.node_api and not item["attributes"]:
                item["attributes"] = []
        if self.node_api and isinstance(item["content"], str):
            item["content"] = item["content"].removeprefix("\ufeff")
        return item

    def _is_valid(self, record: Record) -> bool:
        start, end = (parse_time(record[name]) if name in record else None for name in VALIDITY)
        return (start is None or start <= self.now) and (end is None or self.now < end)


def as_item(record: Record) -> dict[str, Any]:
    """A line from the disk in the shape of the HTTP API."""
    return {
        "id": record["id"],
        "key": record["key"],
        "domain": record.get("domain"),
        "content": record.get("embedding_text"),
        "attributes": record.get("attributes") or {},
        "timestamp": record.get("timestamp"),
        "author": record.get("author"),
        "isTombstone": False,
        "action": record.get("action"),
    }


def like(prefix: str) -> Callable[[str], bool]:
    """SQL's `LIKE 'prefix%'`. DuckBrain escapes neither `%` nor `_`."""
    if "%" not in prefix and "_" not in prefix:
        return lambda key: key.startswith(prefix)
    first, *others = (re.compile(re.escape(part).replace("_", "."), re.DOTALL) for part in prefix.split("%"))

    def matches(key: str) -> bool:
        found = first.match(key)
        for part in others:
            found = found and part.search(key, found.end())
        return found is not None

    return matches


def _written(record: Record) -> float:
    return parse_time(record.get("timestamp")) or 0.0


def listing(call: Call) -> Response:
    return Response.of(200, _november_listing(call) if call.world.november else _august_listing(call))


def _august_listing(call: Call) -> dict[str, Any]:
    limit, offset = _number(call, "limit", 50), parse_int(call.request.param("offset")) or 0
    scan = Scan.of(call.world, call.namespace(), _domain(call))
    # The SQL fetches one row more than the limit and knows no offset, which is applied to that page.
    fetched = scan.live(_filter(call))[: limit + 1] if 0 <= limit < 2**63 - 1 else []
    if author := call.request.param("author"):
        fetched = [record for record in fetched if record.get("author") == author]
    more = len(fetched) > limit
    fetched = fetched[:limit]
    return _page([scan.served(record) for record in fetched[offset:]], len(fetched), offset, limit, more)


def _november_listing(call: Call) -> dict[str, Any]:
    request = call.request
    namespace = call.namespace()
    for name in request.params:
        if name not in _NOVEMBER_PARAMETERS and not name.startswith("attr."):
            raise ErrorReply(400, f"Unknown query parameter '{name}'", "VALIDATION_ERROR")
    limit, offset = min(_number(call, "limit", 50), _NOVEMBER_MAX_LIMIT), _number(call, "offset", 0)

    scan = Scan.of(call.world, namespace, _domain(call))
    records = scan.live(_filter(call), historical=request.param("historical") == "true")
    if after := request.param("after"):
        records = [record for record in records if str(record.get("timestamp")) >= after.removesuffix("Z")]
    if author := request.param("author"):
        records = [record for record in records if record.get("author") == author]
    for name in request.params:
        if name.startswith("attr."):
            wanted = request.param(name)
            records = [record for record in records if _attribute_text(record, name[5:]) == wanted]

    items = [scan.served(record) for record in records[offset : offset + limit]]
    page = _page(items, len(records), offset, limit, more=limit > 0 and offset + limit < len(records))
    return page | {"count": len(records), "memories": items}


def _page(items: list[dict[str, Any]], total: int, offset: int, limit: int, more: bool) -> dict[str, Any]:
    return {
        "items": items,
        "total": total,
        "offset": offset,
        "limit": limit,
        "hasMore": more,
        "nextOffset": offset + limit if more else None,
    }


def by_id(call: Call) -> Response:
    scan = Scan.of(call.world, call.namespace())
    return _first(call, scan, scan.has_id(call.argument))


def by_key(call: Call) -> Response:
    key = call.argument if call.argument.startswith("/") else f"/{call.argument}"
    scan = Scan.of(call.world, call.namespace())
    # A NUL ends the SQL text early, and the query fails.
    return _first(call, scan, lambda record: record["key"] == key and "\0" not in key)


def _first(call: Call, scan: Scan, wanted: Callable[[Record], bool]) -> Response:
    records = scan.live(wanted if call.filters else lambda record: not wanted(record))
    if not records:
        raise not_found(call.argument)
    return Response.of(200, scan.served(records[0]))


def flat_keys(call: Call) -> Response:
    limit, offset = _number(call, "limit", 100), _number(call, "offset", 0)
    prefix = call.request.param("prefix").removesuffix("/") if call.filters else ""
    remaining = Scan.of(call.world, call.namespace()).keys(prefix)[offset:]
    # Two layers each fetch one key extra, so a page that leaves exactly one key claims to be the last.
    more = len(remaining) > limit + 1
    keys = remaining[:limit]
    tops = Counter("/" + key.strip("/").partition("/")[0] for key in remaining[: limit + 1] if key.strip("/"))
    return Response.of(
        200,
        {
            "keys": keys,
            "total": len(keys),
            "hasMore": more,
            "nextOffset": offset + limit if more else None,
            "prefixes": dict(tops),
        },
    )


def _filter(call: Call) -> Callable[[Record], bool]:
    prefix = call.request.param("prefix") if call.filters else ""
    if "\0" in prefix:
        return lambda _: False
    if not prefix and (domain := _domain(call)):
        return lambda record: record.get("domain") == domain
    matches = like(prefix)
    return lambda record: matches(record["key"])


def _attribute_text(record: Record, name: str) -> str | None:
    value = (record.get("attributes") or {}).get(name)
    return value if value is None or isinstance(value, str) else stringify(value).decode()


def _domain(call: Call) -> str:
    domain = call.request.param("domain")
    if domain and domain not in DOMAINS:
        raise ErrorReply(500, f"Invalid input: Invalid option: expected one of {'|'.join(DOMAINS)}")
    return domain


def _number(call: Call, name: str, default: int) -> int:
    text = call.request.param(name)
    number = parse_int(text) if text else default
    if call.world.november and (number is None or number < 0):
        raise ErrorReply(400, f"{name} must be a non-negative integer", "VALIDATION_ERROR")
    if number is None:
        raise invalid_input("number", "NaN")
    return number
