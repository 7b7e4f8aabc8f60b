"""Turns a request's bytes into the text that DuckBrain's JSON parser would see."""

import codecs
import re
import zlib

JSON_TYPE = ("Content-Type", "application/json")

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
