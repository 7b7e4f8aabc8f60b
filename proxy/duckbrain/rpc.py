"""The JSON-RPC messages of `POST /mcp`, read as DuckBrain reads them. No I/O."""

import json
import math
import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from proxy.duckbrain.write import Refusal, decode, header, inflate, invalid, load_json

# Unlike `/api/memories`, this is no mounted router, so Express forgives only one trailing slash.
_ROUTE = re.compile(r"/mcp/?", re.IGNORECASE | re.ASCII)
_BETWEEN_ITEMS = re.compile(r"[ \t\r\n]*[\[,]?[ \t\r\n]*")
# More messages than fit into the body that DuckBrain takes. Each costs time in which nobody else is served.
_MOST_ITEMS = 4000
# A client must accept both.
ANSWER_TYPES = ("application/json", "text/event-stream")


class Message(NamedTuple):
    # Empty unless the message is an object.
    fields: dict[str, Any]
    # As the caller spelled it.
    text: str

    @property
    def body(self) -> bytes:
        # A lone surrogate, which UTF-16 can carry, comes out as its JSON escape.
        return self.text.encode(errors="backslashreplace")

    @property
    def has_id(self) -> bool:
        return "id" in self.fields

    @property
    def id(self) -> str | int | float | None:
        """The id that its answer must carry."""
        given = self.fields.get("id")
        if isinstance(given, float) and math.isfinite(given):
            return int(given) if given.is_integer() else given
        return given if isinstance(given, str) else None

    @property
    def method(self) -> str:
        given = self.fields.get("method")
        return given if isinstance(given, str) else ""

    @property
    def is_notification(self) -> bool:
        return not self.has_id and self.method.startswith("notifications/")

    @property
    def params(self) -> dict[str, Any]:
        return as_object(self.fields.get("params"))

    @property
    def arguments(self) -> dict[str, Any]:
        return as_object(self.params.get("arguments"))

    def calls(self, tool: str) -> bool:
        return self.fields.get("method") == "tools/call" and self.params.get("name") == tool


class Envelope(NamedTuple):
    """A request's body."""

    messages: list[Message]
    is_batch: bool
    # The body once inflated.
    plain: bytes


def is_mcp(target: str) -> bool:
    return _ROUTE.fullmatch(target.partition("?")[0]) is not None


def as_object(value: object) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def open_envelope(headers: Iterable[tuple[str, str]], body: bytes, *, limit: int) -> Envelope:
    """Text that is not JSON holds no message. Raises `Refusal` if there is no telling what the body holds."""
    plain = inflate(body, header(headers, "content-encoding"), limit=limit)
    text = decode(plain, header(headers, "content-type"))
    try:
        value = load_json(text)
    except Refusal as refusal:
        if refusal.code != "INVALID_JSON":
            raise
        return Envelope([], False, plain)
    if not isinstance(value, list):
        return Envelope([Message(as_object(value), text)], False, plain)
    if len(value) > _MOST_ITEMS:
        invalid(f"a batch of {len(value):,} items is over the limit of {_MOST_ITEMS:,}")
    return Envelope(list(map(Message, map(as_object, value), _items(text))), True, plain)


def _items(array: str) -> Iterator[str]:
    """The text of each item of a valid JSON array, since writing one out again would alter its numbers."""
    decoder, end = json.JSONDecoder(parse_int=float), 0
    while (gap := _BETWEEN_ITEMS.match(array, end)) and array[gap.end()] != "]":
        _, end = decoder.raw_decode(array, gap.end())
        yield array[gap.end() : end]


def responses_in(headers: Iterable[tuple[str, str]], body: bytes) -> list[dict[str, Any]]:
    """The responses in a reply, which is JSON or an event stream. A stream may hold other messages too."""
    text = body.decode("utf-8-sig", "replace")
    is_stream = header(headers, "content-type").lower().startswith("text/event-stream")
    messages: list[Any] = []
    for each in _events(text) if is_stream else [text]:
        try:
            value = json.loads(each)
        except (ValueError, RecursionError):
            continue
        messages += value if isinstance(value, list) else [value]
    objects = map(as_object, messages)
    return [each for each in objects if "jsonrpc" in each and ("result" in each or "error" in each)]


def _events(stream: str) -> Iterator[str]:
    # What follows the last blank line is an event that was cut short.
    for event in re.sub(r"\r\n?", "\n", stream).split("\n\n")[:-1]:
        yield "\n".join(line[5:] for line in event.split("\n") if line.startswith("data:"))


def tool_result(output: dict[str, Any], *, is_error: bool = False) -> dict[str, Any]:
    """A response in the shape of DuckBrain's tools, which put their JSON into a text. It has no id yet."""
    content = [{"type": "text", "text": json.dumps(output, indent=2, ensure_ascii=False)}]
    result = {"content": content, **({"isError": True} if is_error else {})}
    return {"result": result, "jsonrpc": "2.0", "id": None}


def tool_text(response: dict[str, Any]) -> str | None:
    content = as_object(response.get("result")).get("content")
    text = as_object(content[0]).get("text") if isinstance(content, list) and content else None
    return text if isinstance(text, str) else None


def tool_output(response: dict[str, Any]) -> dict[str, Any]:
    """The JSON that a tool has put into the text of its response. Empty if there is none."""
    try:
        return as_object(json.loads(tool_text(response) or ""))
    except (ValueError, RecursionError):
        return {}


def as_body(value: object) -> bytes:
    # A lone surrogate, which an id may hold, comes out as its JSON escape.
    return json.dumps(value, separators=(",", ":"), ensure_ascii=False).encode(errors="backslashreplace")
