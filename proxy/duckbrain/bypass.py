"""The requests that change DuckBrain's records without being `POST /api/memories`. No I/O."""

import json
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple
from urllib.parse import unquote

from proxy.duckbrain.body import Refusal, decode, inflate
from proxy.duckbrain.write import header, well_formed

ROUTES = ("mcp", "put", "delete")

# Express ignores letter case and a trailing slash.
_MCP = re.compile(r"/mcp/*", re.IGNORECASE | re.ASCII)
_ONE = re.compile(r"/api/(memories|namespaces)/+([^/]+)/*", re.IGNORECASE | re.ASCII)


class Bypass(NamedTuple):
    """One such change. It removes the record `memory_id`, or all of `namespace`, or nothing."""

    route: str
    how: str
    memory_id: str | None = None
    namespace: str | None = None


def is_mcp(method: str, raw_path: str) -> bool:
    return method == "POST" and _MCP.fullmatch(raw_path) is not None


def in_head(method: str, raw_path: str) -> list[Bypass]:
    match = _ONE.fullmatch(raw_path)
    if match is None or method not in ("PUT", "DELETE"):
        return []
    name = _name(unquote(match[2]))
    if match[1].lower() == "memories":
        return [Bypass(method.lower(), f"a {method}", memory_id=name)]
    return [Bypass("delete", "a DELETE of its namespace", namespace=name)] if method == "DELETE" else []


def in_mcp_body(headers: Iterable[tuple[str, str]], body: bytes, *, limit: int) -> list[Bypass]:
    """Nothing for a body that DuckBrain cannot read either."""
    try:
        plain = inflate(body, header(headers, "content-encoding"), limit=limit)
        message = json.loads(decode(plain, header(headers, "content-type")), parse_int=float)
    except (Refusal, ValueError, RecursionError):
        return []
    return list(_tool_calls(message if isinstance(message, list) else [message]))


def _tool_calls(messages: list[object]) -> Iterator[Bypass]:
    for message in messages:
        match message:
            case {"method": "tools/call", "params": params}:
                match params:
                    case {"name": "remember"}:
                        yield Bypass("mcp", "an MCP remember")
                    case {"name": "forget", "arguments": {"id": str(memory_id)}}:
                        yield Bypass("mcp", "an MCP forget", memory_id=_name(memory_id))
                    case {"name": "delete_namespace", "arguments": {"name": str(name), "confirm": True}}:
                        yield Bypass("mcp", "an MCP delete_namespace", namespace=_name(name))


def _name(text: str) -> str | None:
    return well_formed(text) or None
