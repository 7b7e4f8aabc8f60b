"""Request bodies, as Express's JSON parser with its default options takes them."""

import codecs
import zlib
from typing import Any

from proxy.testing import javascript
from proxy.testing.messages import Refusal, Request, internal_error

MAX_BODY = 102_400

_WINDOW_BITS = {"gzip": 16 + zlib.MAX_WBITS, "deflate": zlib.MAX_WBITS}
_CHARSETS = {"utf-8", "utf-16", "utf-16le", "utf-16be", "utf-32", "utf-32le", "utf-32be"}


def decode(request: Request) -> Any:
    """The object or array that was sent; None if the parser would leave the request alone."""
    media_type, *parameters = (request.header("Content-Type") or "").lower().split(";")
    announced = request.header("Content-Length") or request.header("Transfer-Encoding")
    if media_type.strip() != "application/json" or not (announced or request.body):
        return None

    text = _text(_inflated(request), _charset(parameters))
    if not text:
        return {}
    try:
        value = javascript.parse(text)
    except ValueError:
        value = None
    if not isinstance(value, dict | list):
        raise Refusal(400, "Invalid JSON in request body", "INVALID_JSON")
    return value


def _charset(parameters: list[str]) -> str:
    pairs = (parameter.strip().partition("=") for parameter in parameters)
    charset = next((value.strip('"') for name, _, value in pairs if name == "charset"), "utf-8")
    if charset not in _CHARSETS:
        raise internal_error()
    return charset


def _inflated(request: Request) -> bytes:
    encoding = (request.header("Content-Encoding") or "identity").lower()
    raw = request.body
    if encoding in _WINDOW_BITS:
        inflater = zlib.decompressobj(_WINDOW_BITS[encoding])
        try:
            raw = inflater.decompress(raw, MAX_BODY + 1)
        except zlib.error:
            raise internal_error() from None
        if not inflater.eof:
            raise internal_error()
    elif encoding != "identity":
        raise internal_error()
    if len(raw) > MAX_BODY:
        raise internal_error()
    return raw


def _text(raw: bytes, charset: str) -> str:
    if charset == "utf-16" and not raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        # JSON opens with an ASCII character, so its zero byte gives the byte order away.
        charset = "utf-16be" if raw.startswith(b"\0") else "utf-16le"
    return raw.decode(charset, errors="replace").removeprefix("\ufeff")
