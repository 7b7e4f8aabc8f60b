"""Reads `POST /api/memories` as DuckBrain does, and guards DuckBrain from the writes that would hurt it.

The guard refuses two kinds. One gets a 500 for ever, which a retrying caller takes for an outage. The
other gets a 201, and from then on every read of the whole namespace comes back empty.
"""

import codecs
import json
import re
import zlib
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, NoReturn
from urllib.parse import parse_qsl, quote

from proxy.text import well_formed

JSON_TYPE = ("Content-Type", "application/json")
BODY_LIMIT = 102_400  # DuckBrain's own
DEFAULT_NAMESPACE = "default"
DOMAINS = ("person", "event", "concept", "message", "config", "raw_note")
MAX_NESTING = 200
FALSY = (None, "", 0)  # with `false`, which equals 0, what JavaScript calls so

_ROUTE = re.compile(r"/api/memories/*", re.IGNORECASE | re.ASCII)
# The name goes unescaped into a file path, and that into an SQL string which DuckDB takes as a glob.
_NOT_IN_NAMESPACE = re.compile("[/\\\\'\"*?\\[\x00-\x1f\x7f\ud800-\udfff\ufffd]")
_PARAMETER = re.compile(r';([^=;]*)=[ \t]*("(?:[^"\\]|\\.)*+"|[^;]*)')
# HTTP's white space. Python's takes in more, such as a no-break space, which DuckBrain does not strip.
_SPACE = " \t"
# Each one costs a copy of the rest of the body, during which no other caller is served.
_MOST_GZIP_MEMBERS = 256


class Refusal(Exception):
    """A write that must not go upstream, with the answer that its caller gets."""

    def __init__(self, status: int, code: str, message: str) -> None:
        super().__init__(message)
        self.status = status
        self.code = code
        self.key = ""  # filled in if the body got far enough to show one
        self.namespace: str | None = None  # likewise, unless it is for the query to name


def too_large(limit: int) -> Refusal:
    return Refusal(413, "PAYLOAD_TOO_LARGE", f"the body is over the limit of {limit} bytes (--max-body)")


def _unsupported(message: str) -> Refusal:
    return Refusal(415, "UNSUPPORTED_MEDIA_TYPE", message)


# From a request's bytes to the text that DuckBrain's JSON parser would see.


def inflate(body: bytes, content_encoding: str, *, limit: int) -> bytes:
    """Undo the `Content-Encoding`, never holding more than `limit` bytes of output."""
    encoding = content_encoding.strip(_SPACE).lower() or "identity"
    if encoding == "identity":
        plain = body
    elif encoding in ("gzip", "deflate"):
        plain = _decompress(body, encoding, limit)
    else:
        raise _unsupported(f"Content-Encoding must be gzip, deflate or identity, not {encoding[:40]!r}")
    if len(plain) > limit:
        raise too_large(limit)
    return plain


def _decompress(body: bytes, encoding: str, limit: int) -> bytes:
    plain = bytearray()
    for _ in range(_MOST_GZIP_MEMBERS):
        stream = zlib.decompressobj(zlib.MAX_WBITS | (16 if encoding == "gzip" else 0))
        try:
            plain += stream.decompress(body, limit + 1 - len(plain))
        except zlib.error:
            break
        body = stream.unused_data
        if len(plain) > limit:
            raise too_large(limit)
        if not stream.eof:
            break
        # Node reads on through further gzip members, and ignores only padding after the last.
        if encoding == "deflate" or body[:1] in (b"", b"\0"):
            return bytes(plain)
    raise Refusal(400, "INVALID_JSON", f"the body is not valid {encoding} data")


def is_json(content_type: str) -> bool:
    return content_type.lower().partition(";")[0].strip(_SPACE) == "application/json"


def decode(plain: bytes, content_type: str) -> str:
    lowered = content_type.lower()
    if not is_json(content_type):
        raise _unsupported(f"Content-Type must be application/json, not {content_type[:80]!r}")
    charsets = (value for name, value in _PARAMETER.findall(lowered) if name.strip(_SPACE) == "charset")
    charset = next(charsets, "").strip(_SPACE)
    if charset.startswith('"'):
        charset = re.sub(r"\\(.)", r"\1", charset)
    charset = charset.strip('"') or "utf-8"
    if charset == "utf-8":
        return plain.decode("utf-8-sig", "replace")
    if charset in ("utf-16", "utf-32"):
        # JSON starts with an ASCII character, so without a BOM the first byte shows the order.
        charset += "be" if plain.startswith((b"\0", codecs.BOM_UTF16_BE)) else "le"
    if charset not in ("utf-16le", "utf-16be", "utf-32le", "utf-32be"):
        raise _unsupported(f"the charset must be UTF-8, UTF-16 or UTF-32, not {charset[:40]!r}")
    try:
        return plain.decode(charset, "surrogatepass").removeprefix("\ufeff")
    except UnicodeDecodeError:
        raise Refusal(400, "INVALID_JSON", f"the body is not valid {charset}") from None


# From that text to a write.


class Write(NamedTuple):
    key: str
    domain: str
    content: str
    # The namespace that both generations obey (REST's query, MCP's argument), or "" if there is none.
    namespace: str
    # None if there is one. Otherwise a REST body's (November obeys it, August does not), or "".
    body_namespace: str | None
    # The body once inflated, and then as text.
    plain: bytes
    text: str
    # What a repeat has in common with it, if that is not all of `plain`.
    identity: bytes | None = None
    # Whether it goes to whichever namespace is active when it arrives.
    follows_active: bool = False
    # For a PUT, a DELETE or a `forget`: "replace" or "remove", the id that it names, and the members of
    # that record once it has been read. Until then it has no key.
    operation: str = "create"
    target_id: str = ""
    original: dict[str, Any] | None = None


def is_write(method: str, raw_path: str) -> bool:
    return method == "POST" and _ROUTE.fullmatch(raw_path) is not None


def write_target(namespace: str) -> str:
    return f"/api/memories?namespace={quote(namespace, safe='')}"


def with_namespace(target: str, namespace: str) -> str:
    """In place of an empty one, if the query has that."""
    path, _, query = target.partition("?")
    others = [pair for pair in query.split("&") if pair and not query_namespaces(f"?{pair}")]
    return f"{path}?{'&'.join([*others, 'namespace=' + quote(namespace, safe='')])}"


def header(headers: Iterable[tuple[str, str]], name: str) -> str:
    """The first value of a header, or "". `name` is in lower case."""
    return next((value for each, value in headers if each.lower() == name), "")


def query_namespaces(target: str) -> list[str]:
    pairs = parse_qsl(target.partition("?")[2], keep_blank_values=True)
    return [value for name, value in pairs if name == "namespace"]


def parse_write(
    target: str, headers: Iterable[tuple[str, str]], body: bytes, *, max_body: int, guard: bool = True
) -> Write:
    """Raises `Refusal`. Without `guard`, attributes that blind an August DuckBrain are let through."""
    plain = inflate(body, header(headers, "content-encoding"), limit=max_body)
    text = decode(plain, header(headers, "content-type"))
    fields = fields_in(text, "key, domain and content")
    key, domain, content = checked_fields(fields, "content", guard=guard)
    namespace, body_namespace = namespaces_of(target, fields)
    return Write(key, domain, content, namespace, body_namespace, plain, text)


def checked_fields(
    fields: dict[str, Any], content_name: str, *, may_be_empty: bool = False, guard: bool
) -> tuple[str, str, str]:
    """Key, domain and content, once they and the attributes have passed the guard."""
    needs = f"a write needs key, domain and {content_name}"
    key, domain = (required_text(fields, name, needs) for name in ("key", "domain"))
    is_empty = may_be_empty and fields.get(content_name) == ""
    content = "" if is_empty else required_text(fields, content_name, needs)
    if not key.startswith("/"):
        invalid("key must start with a slash, as in /tick/42")
    check_attributes(fields.get("attributes"), guard=guard)
    return key, domain, content


def invalid(message: str) -> NoReturn:
    raise Refusal(400, "VALIDATION_ERROR", message)


def _not_json(constant: str) -> NoReturn:
    raise Refusal(400, "INVALID_JSON", f"the body is not valid JSON: {constant} is not a number")


def load_json(text: str) -> Any:
    # Not orjson, which refuses a lone surrogate even in a field that DuckBrain would drop. Numbers are
    # read as doubles, because JavaScript's are.
    try:
        return json.loads(text or "{}", parse_int=float, parse_constant=_not_json)
    except json.JSONDecodeError as error:
        where = f"line {error.lineno}, column {error.colno}"
        raise Refusal(400, "INVALID_JSON", f"the body is not valid JSON: {error.msg} ({where})") from None
    except RecursionError:
        invalid(f"the body is nested over {MAX_NESTING} levels deep")


def fields_in(text: str, needs: str) -> dict[str, Any]:
    value = load_json(text)
    if not isinstance(value, dict):
        code = "VALIDATION_ERROR" if isinstance(value, list) else "INVALID_JSON"
        raise Refusal(400, code, f"the body must be a JSON object with {needs}")
    return value


def required_text(fields: dict[str, Any], name: str, needs: str) -> str:
    value = fields.get(name)
    if value is None or value == "":
        invalid(f"{name} is missing or empty; {needs}")
    if not isinstance(value, str):
        invalid(f"{name} must be a string")
    _check_text(value, name)
    return value


def _check_text(text: str, where: str) -> None:
    if text != well_formed(text):
        invalid(f"there is a lone surrogate (half a character) in {where}, which DuckBrain cannot read back")


def check_attributes(attributes: object, *, guard: bool) -> None:
    if attributes in FALSY:  # stored as {}
        return
    if not isinstance(attributes, dict):
        invalid("attributes must be an object")
    spellings: dict[tuple[int, bytes], tuple[int, str]] = {}
    for value in _walk(attributes, spellings if guard else None):
        if isinstance(value, str):
            _check_text(value, "attributes")
        elif guard and isinstance(value, float) and 2.0**63 <= value < 2.0**64:
            invalid(
                "an integer from 2^63 up to 2^64 in attributes would make the namespace unreadable; "
                "send it as a string"
            )


def _walk(attributes: object, spellings: dict[tuple[int, bytes], tuple[int, str]] | None) -> Iterator[object]:
    """Every name and scalar. With `spellings`, refuses two names that DuckDB would take for one column.

    The objects of one array share their columns, so a column is known by its parent column and its name.
    """
    stack = [(attributes, 0, 1)]
    while stack:
        value, column, depth = stack.pop()
        if not isinstance(value, dict | list):
            yield value
        elif depth > MAX_NESTING:
            invalid(f"attributes are nested over {MAX_NESTING} levels deep")
        elif isinstance(value, list):
            stack.extend((item, column, depth + 1) for item in value)
        else:
            for name, item in value.items():
                yield name
                stack.append((item, 0 if spellings is None else _column(spellings, column, name), depth + 1))


def _column(spellings: dict[tuple[int, bytes], tuple[int, str]], parent: int, name: str) -> int:
    folded = name.encode().lower()  # DuckDB folds ASCII letters only, as bytes do
    column, first = spellings.setdefault((parent, folded), (len(spellings) + 1, name))
    if first != name:
        invalid(
            f"the attribute names {first[:40]!r} and {name[:40]!r} differ only in case, "
            "which would make the namespace unreadable"
        )
    return column


def namespaces_of(target: str, fields: dict[str, Any]) -> tuple[str, str | None]:
    in_query = query_namespaces(target)
    if len(in_query) > 1:
        invalid("the query names more than one namespace")
    if any(in_query):
        return checked_namespace(in_query[0]), None
    in_body = fields.get("namespace")
    return "", checked_namespace(in_body) if in_body and isinstance(in_body, str) else ""


def checked_namespace(name: str) -> str:
    if name in (".", "..") or _NOT_IN_NAMESPACE.search(name) or len(name.encode()) > 255:
        shown = "".join(name.partition("?")[:2])  # what follows may be a query, with a credential
        invalid(
            f"the namespace {shown[:80]!r} is not a plain folder name: at most 255 bytes of UTF-8, "
            "without slashes, quotes, control characters or any of * ? ["
        )
    return name
