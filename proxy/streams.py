"""Standard streams that wait, also when their descriptors are non-blocking.

Being non-blocking is a state that every holder of a pipe shares. A Node launcher turns it on when it first
uses its own standard streams, which can be long after it has started us. Turning it off would stall Node.
"""

import io
import os
import select
import sys
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from _typeshed import ReadableBuffer, WriteableBuffer


class Blocking(io.RawIOBase):
    """Closing it leaves the descriptor open."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor

    def fileno(self) -> int:
        return self._descriptor

    def isatty(self) -> bool:
        return os.isatty(self._descriptor)

    def readable(self) -> bool:
        return True

    def writable(self) -> bool:
        return True

    def readinto(self, buffer: "WriteableBuffer") -> int:
        while True:
            try:
                return os.readv(self._descriptor, [buffer])
            except BlockingIOError:
                select.select([self], [], [])

    def write(self, data: "ReadableBuffer") -> int:
        """Writes all of it, or raises `OSError`."""
        rest = whole = memoryview(data).cast("B")
        while rest:
            try:
                rest = rest[os.write(self._descriptor, rest) :]
            except BlockingIOError:
                select.select([], [self], [])
        return len(whole)


def make_standard_streams_wait() -> None:
    """A stream that is closed, or that the program around us has replaced, is left alone."""
    for name in ("stdin", "stdout", "stderr"):
        old = getattr(sys, name)
        if old is not None and old is getattr(sys, f"__{name}__"):
            raw = Blocking(old.fileno())
            buffer = io.BufferedReader(raw) if name == "stdin" else io.BufferedWriter(raw)
            is_prompt = old.line_buffering or old.write_through
            setattr(sys, name, io.TextIOWrapper(buffer, old.encoding, old.errors, "\n", is_prompt))
