"""Parses a long listing a piece at a time, since orjson's scratch space is twice its input. No I/O."""

import re
from typing import Any

import orjson

_PIECE = 2**18
_HEAD = re.compile(rb'\{\s*"items"\s*:\s*\[')
# No string can hold a bare quote, so this stands between two objects. If they are nested within a record,
# the piece that ends there does not parse.
_SEAM = re.compile(rb'(?<=\}),\s*(?=\{\s*"id")')


def loads_in_pieces(body: bytes) -> Any:
    """What `orjson.loads` gives or raises."""
    if len(body) <= _PIECE or not (head := _HEAD.match(body)):
        return orjson.loads(body)
    items, at = [], head.end()
    while seam := _SEAM.search(body, at + _PIECE):
        try:
            items += orjson.loads(b"[%s]" % body[at : seam.start()])
        except orjson.JSONDecodeError:
            break
        at = seam.end()
    listing = orjson.loads(head[0] + body[at:])
    if items and isinstance(listing["items"], list):
        listing["items"][:0] = items
    return listing
