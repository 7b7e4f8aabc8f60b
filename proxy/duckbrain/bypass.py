"""The requests that change DuckBrain's records, or its active namespace, without an entry. No I/O."""

import re
from collections.abc import Iterable
from typing import NamedTuple
from urllib.parse import unquote

from proxy.duckbrain.replies import Reply
from proxy.duckbrain.rpc import Message, as_object, responses_in, tool_output
from proxy.text import well_formed

ROUTES = ("mcp", "put", "delete")

# Express ignores letter case and a trailing slash.
_ONE = re.compile(r"/api/(memories|namespaces)/+([^/]+)/*", re.IGNORECASE | re.ASCII)
_SWITCHING = re.compile(r"/api/namespaces(/+switch)?/*", re.IGNORECASE | re.ASCII)


class Bypass(NamedTuple):
    """One such change. It removes the record `memory_id`, or all of `namespace`, or nothing."""

    route: str
    how: str
    memory_id: str | None = None
    namespace: str | None = None


# A request that may make another namespace the active one.
SWITCH = Bypass("switch", "a switch")


def in_head(method: str, raw_path: str) -> list[Bypass]:
    if method == "POST" and _SWITCHING.fullmatch(raw_path):
        return [SWITCH]
    match = _ONE.fullmatch(raw_path)
    if match is None or method not in ("PUT", "DELETE"):
        return []
    name = unquote(match[2])
    if match[1].lower() == "memories":
        return [Bypass(method.lower(), f"a {method}", memory_id=_id(name))]
    return (
        [Bypass("delete", "a DELETE of its namespace", namespace=_name(name))] if method == "DELETE" else []
    )


def in_mcp(messages: Iterable[Message]) -> list[Bypass]:
    found = []
    for message in messages:
        match message.arguments:
            case {"id": str(memory_id)} if message.calls("forget"):
                found.append(Bypass("mcp", "an MCP forget", memory_id=_id(memory_id)))
            case {"name": str(name), "confirm": True} if message.calls("delete_namespace"):
                found.append(Bypass("mcp", "an MCP delete_namespace", namespace=_name(name)))
            case _ if message.calls("switch_namespace"):
                found.append(SWITCH)
            case {"setDefault": True} if message.calls("create_namespace"):
                found.append(SWITCH)
    return found


def switched(status: int | None, reply: Reply | None) -> tuple[str, str] | None:
    """The active namespace before and after a switch, each "" if it is not told. None if it was refused."""
    responses = responses_in(reply.headers, reply.body) if reply else []
    output = tool_output(responses[0]) if responses else as_object(reply and reply.json)
    if 400 <= (status or 0) < 500 or output.get("success") is False:
        return None
    previous, current = (
        each if isinstance(each, str) else "" for each in map(output.get, ("previous", "current"))
    )
    return well_formed(previous), well_formed(current)


def has_succeeded(changes: Iterable[Bypass], status: int | None, reply: Reply | None) -> bool | None:
    """Whether DuckBrain's answer says that it made these changes. None if it leaves that open."""
    if status is None or not (200 <= status < 300 or 400 <= status < 500):
        return None
    if status >= 400 or all(each.route != "mcp" for each in changes):
        return status < 300
    # A tool that refuses answers 200 too.
    for response in responses_in(reply.headers, reply.body) if reply else ():
        output = tool_output(response)
        return output.get("success") is True and not as_object(response.get("result")).get("isError")
    return None


def _id(text: str) -> str | None:
    """DuckDB compares ids as UUIDs, so one in capitals removes the record too."""
    return _name(text.lower())


def _name(text: str) -> str | None:
    return well_formed(text) or None
