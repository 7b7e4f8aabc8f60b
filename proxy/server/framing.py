"""Finds where each request on a connection ends, and respells what Node takes and aiohttp does not. No I/O.

aiohttp parses all that it is given at once, drops the requests before one that it dislikes, and does not say
how many it still holds. So it is given one request at a time. It remains the judge of what is valid: a head
that could be framed in two ways goes to it unchanged, to be refused.
"""

import re
from collections.abc import Generator

from proxy.duckbrain.client import LONGEST_HEAD

_BLANK_LINE = re.compile(rb"\n\r?\n")
_LINE_END = re.compile(rb"\n")
_METHOD = re.compile(rb"[A-Z_-]*(?: |\Z)")
_CHUNK_SIZE = re.compile(rb"([0-9A-Fa-f]+)(?:;.*)?\r\n")
# Express routes `*` and an absolute URL by their path.
_BEFORE_PATH = re.compile(rb"^([A-Z_-]+ )(?:\*|[A-Za-z]+://[^/?#\s]*)/?")
# Of these Node keeps the first, where aiohttp refuses the request.
_SINGLE = frozenset(
    b"content-location content-range content-type etag host max-forwards server user-agent".split()
)
# The proxy upgrades no connection, and aiohttp would stop parsing at these.
_UPGRADE = (b"upgrade", b"sec-websocket-key1")
_LONGEST = 2 * LONGEST_HEAD

# It yields when it needs more bytes.
_Step = Generator[None, None, bytes]


class Malformed(Exception):
    """The message is the answer's status and reason."""


class Framer:
    def __init__(self) -> None:
        # Received, and not yet given out.
        self.buffer = bytearray()
        self.in_body = False
        self._out: list[bytes] = []
        self._request: Generator[None, None, None] | None = None

    def read(self) -> bytes:
        """What has come of the request whose body is being read, or else of the next. Raises `Malformed`."""
        self._request = self._request or self._read_request()
        if next(self._request, True):
            self._request = None
        out, self._out = self._out, []
        return b"".join(out)

    def _read_request(self) -> Generator[None, None, None]:
        while True:
            if self.buffer.startswith((b"\r", b"\n")):
                self.buffer = self.buffer.lstrip(b"\r\n")
            if self.buffer:
                break
            yield
        if not _METHOD.match(self.buffer):  # TLS, say, which must not wait for a blank line
            raise Malformed("400 Bad Request")
        head, length = _respelled((yield from self._through(_BLANK_LINE)))
        self._out.append(head)
        self.in_body = True
        yield from self._chunks() if length is None else self._copy(length)
        self.in_body = False

    def _chunks(self) -> Generator[None, None, None]:
        while True:
            size = _CHUNK_SIZE.fullmatch((yield from self._line()))
            if size is None:
                raise Malformed("400 Bad Request")
            if not int(size[1], 16):
                break
            yield from self._copy(int(size[1], 16))
            if (yield from self._line()) != b"\r\n":
                raise Malformed("400 Bad Request")
        while (yield from self._line()).strip(b"\r\n"):  # trailers
            pass

    def _copy(self, length: int) -> Generator[None, None, None]:
        while True:
            self._out.append(self._take(length))
            if not (length := length - len(self._out[-1])):
                return
            yield

    def _line(self) -> _Step:
        line = yield from self._through(_LINE_END)
        self._out.append(line)
        return line

    def _through(self, end: re.Pattern[bytes]) -> _Step:
        searched = 0
        while not (found := end.search(self.buffer, searched, _LONGEST)):
            if len(self.buffer) >= _LONGEST:
                raise Malformed("431 Request Header Fields Too Large")
            searched = max(len(self.buffer) - 2, 0)
            yield
        return self._take(found.end())

    def _take(self, length: int) -> bytes:
        taken = bytes(self.buffer[:length])
        del self.buffer[:length]
        return taken


def _respelled(head: bytes) -> tuple[bytes, int | None]:
    """With the length of its body, or None if that is chunked."""
    first, *lines = head.split(b"\r\n")
    kept, seen, length, codings = [_BEFORE_PATH.sub(rb"\1/", first)], set(), 0, []
    for line in lines:
        name, _, value = line.lower().partition(b":")
        value = value.strip(b" \t")
        if name in _UPGRADE or (name in _SINGLE and name in seen):
            continue
        if name == b"content-length" and value.isdigit():
            length = int(value.lstrip(b"0")[:20] or 0)
        elif name == b"expect" and b"100-continue" in value:
            line = b"Expect: 100-continue"
        elif name == b"transfer-encoding":
            codings += [value] if value else []
            continue
        seen.add(name)
        kept.append(line.rstrip(b" \t") if value else line)  # some versions of aiohttp keep the spaces
    if codings:
        kept.insert(1, b"Transfer-Encoding: " + b", ".join(codings))
    return b"\r\n".join(kept), None if codings else length
