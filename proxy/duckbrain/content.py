"""A memory's content, out of the JSON that carries it."""

import json
from contextlib import suppress
from typing import NamedTuple

from proxy.duckbrain import rpc

_LINE = 100


class Readable(NamedTuple):
    """A memory as a person reads it."""

    content: str
    domain: str | None
    # Each value as text.
    attributes: dict[str, str]


def as_texts(members: object) -> dict[str, str]:
    return {name: _as_text(value) for name, value in rpc.as_object(members).items()}


def _as_text(value: object) -> str:
    if isinstance(value, str):
        return value
    line = json.dumps(value, ensure_ascii=False)
    return line if len(line) <= _LINE else json.dumps(value, ensure_ascii=False, indent=2)


def readable(fields: object) -> Readable | None:
    """Of a body, a call of `remember` or a record, whether or not DuckBrain would take it."""
    fields = rpc.as_object(fields)
    fields = rpc.as_object(rpc.as_object(fields.get("params")).get("arguments")) or fields
    content, domain = fields.get("content", fields.get("embedding_text")), fields.get("domain")
    if not isinstance(content, str):
        return None
    return Readable(content, domain if isinstance(domain, str) else None, as_texts(fields.get("attributes")))


def readable_json(text: str | bytes) -> Readable | None:
    with suppress(ValueError, RecursionError):
        return readable(json.loads(text))
    return None
