"""Standard streams that wait, also when their descriptors are non-blocking, and the bridge's lines on them.

Being non-blocking is a state that every holder of a pipe shares. A Node launcher turns it on when it first
uses its own standard streams, which can be long after it has started us. Turning it off would stall Node.

Every command loads this module, so it imports asyncio only for the bridge.
"""

import io
import os
import select
import signal
import sys
import threading
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, BinaryIO, NamedTuple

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


# The bridge's lines. Each side has a thread: it may be a file, and a client may stop reading.

# Writes a message, and gives whether the client can read it.
Send = Callable[[bytes], Awaitable[bool]]

_ENDS_KEPT = 256
# A signal can overtake a line that was sent before it.
_TIME_TO_READ_ON = 0.1


class Oversized(NamedTuple):
    """The two ends of a line that is over the limit."""

    head: bytes
    tail: bytes


def ends_of(line: bytes) -> tuple[bytes, bytes]:
    return line[:_ENDS_KEPT], line[-_ENDS_KEPT:]


def read_lines(file: BinaryIO, limit: int) -> Iterator[bytes | Oversized]:
    while line := file.readline(limit + 1):
        if len(line) <= limit or line.endswith(b"\n"):
            yield line
            continue
        head, tail = ends_of(line)
        while not tail.endswith(b"\n") and (more := file.readline(limit)):
            tail = (tail + more)[-_ENDS_KEPT:]
        yield Oversized(head, tail)


async def incoming(limit: int) -> AsyncIterator[bytes | Oversized]:
    """Until the input ends, or a signal asks for the same."""
    import asyncio

    loop, lines = asyncio.get_running_loop(), asyncio.Queue[bytes | Oversized | None]()

    def read() -> None:
        with suppress(RuntimeError):  # the loop has closed
            # Not `sys.stdin`, whose lock this thread would hold when Python exits.
            with suppress(OSError), io.BufferedReader(Blocking(0)) as file:
                for line in read_lines(file, limit):
                    loop.call_soon_threadsafe(lines.put_nowait, line)
            loop.call_soon_threadsafe(lines.put_nowait, None)

    is_under_nohup = signal.getsignal(signal.SIGHUP) is signal.SIG_IGN
    for number in (signal.SIGINT, signal.SIGTERM, *[signal.SIGHUP] * (not is_under_nohup)):
        loop.add_signal_handler(number, loop.call_later, _TIME_TO_READ_ON, lines.put_nowait, None)
    threading.Thread(target=read, daemon=True).start()
    while (line := await lines.get()) is not None:
        yield line


@contextmanager
def outgoing() -> Iterator[Send]:
    """Gives the only way to standard output. Whatever else is printed goes to standard error."""
    import asyncio
    from concurrent.futures import ThreadPoolExecutor

    output = Blocking(os.dup(1))
    os.dup2(2, 1)

    def write(line: bytes) -> bool:
        with suppress(OSError):  # the client has gone, and its writes still count
            output.write(line)
            return True
        return False

    with ThreadPoolExecutor(1) as writer:
        yield lambda line: asyncio.get_running_loop().run_in_executor(writer, write, line + b"\n")
