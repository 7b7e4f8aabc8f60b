"""The routes that read records and keys."""

from collections import Counter
from collections.abc import Callable
from typing import Any

from proxy.testing.chunks import Record
from proxy.testing.javascript import parse_int, stringify
from proxy.testing.messages import Refusal, Response, invalid_input, not_found
from proxy.testing.scan import Scan, like
from proxy.testing.state import Call
from proxy.testing.store import DOMAINS

_NOVEMBER_MAX_LIMIT = 1000
# The second row is accepted, as by DuckBrain, and has no effect here.
_NOVEMBER_PARAMETERS = {
    *("prefix", "domain", "author", "historical", "limit", "offset", "namespace", "after"),
    *("q", "contains", "before", "between", "as_of", "allNamespaces", "debug"),
}


def listing(call: Call) -> Response:
    return Response.of(200, _november_listing(call) if call.state.november else _august_listing(call))


def _august_listing(call: Call) -> dict[str, Any]:
    limit, offset = _number(call, "limit", 50), parse_int(call.request.param("offset")) or 0
    scan = Scan.of(call.state, call.namespace(), _domain(call))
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
            raise Refusal(400, f"Unknown query parameter '{name}'", "VALIDATION_ERROR")
    limit, offset = min(_number(call, "limit", 50), _NOVEMBER_MAX_LIMIT), _number(call, "offset", 0)

    scan = Scan.of(call.state, namespace, _domain(call))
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
    scan = Scan.of(call.state, call.namespace())
    return _first(call, scan, scan.has_id(call.argument))


def by_key(call: Call) -> Response:
    key = call.argument if call.argument.startswith("/") else f"/{call.argument}"
    scan = Scan.of(call.state, call.namespace())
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
    remaining = Scan.of(call.state, call.namespace()).keys(prefix)[offset:]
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
        raise Refusal(500, f"Invalid input: Invalid option: expected one of {'|'.join(DOMAINS)}")
    return domain


def _number(call: Call, name: str, default: int) -> int:
    text = call.request.param(name)
    number = parse_int(text) if text else default
    if call.state.november and (number is None or number < 0):
        raise Refusal(400, f"{name} must be a non-negative integer", "VALIDATION_ERROR")
    if number is None:
        raise invalid_input("number", "NaN")
    return number
