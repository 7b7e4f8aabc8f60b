"""The bridge's lines, in and out. Each side has a thread: it may be a file, and a client may stop reading."""

import asyncio
import io
import os
import signal
import threading
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import BinaryIO, NamedTuple

from proxy.streams import Blocking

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
    output = Blocking(os.dup(1))
    os.dup2(2, 1)

    def write(line: bytes) -> bool:
        with suppress(OSError):  # the client has gone, and its writes still count
            output.write(line)
            return True
        return False

    with ThreadPoolExecutor(1) as writer:
        yield lambda line: asyncio.get_running_loop().run_in_executor(writer, write, line + b"\n")
