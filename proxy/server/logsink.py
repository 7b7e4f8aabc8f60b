"""Carries log lines to standard error, so that a stuck, full or closed log never holds up a write."""

import os
import select
import sys
import threading
from collections.abc import Callable
from contextlib import suppress

from prometheus_client import Counter

DROPPED = Counter("duckbrain_proxy_log_lines_dropped", "Log lines that could not be written.", registry=None)
_MOST_BYTES = 256 * 1024


class LogSink:
    """A logger for structlog. `on_loss` is told how many lines were dropped, once the log takes any again.

    A thread does the writing, since making the descriptor non-blocking would change it for every process
    that shares it.
    """

    def __init__(self, on_loss: Callable[[int], object]) -> None:
        self._on_loss = on_loss
        self._changed = threading.Condition()
        # Lines stay here until they are written.
        self._waiting = bytearray()
        self._untold = 0
        threading.Thread(target=self._run, name="log", daemon=True).start()

    def msg(self, line: str) -> None:
        with self._changed:
            if len(self._waiting) >= _MOST_BYTES:
                self._drop(1)
            else:
                self._waiting += f"{line}\n".encode(errors="backslashreplace")
                self._changed.notify_all()

    debug = info = warning = error = critical = exception = msg

    def flush(self, seconds: float = 1.0) -> bool:
        """Whether all that was waiting has gone within that time."""
        with self._changed:
            return self._changed.wait_for(lambda: not self._waiting, seconds)

    def _drop(self, count: int) -> None:
        self._untold += count
        DROPPED.inc(count)

    def _run(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._waiting)
                # Whole lines, and no more than a pipe keeps apart from what other processes write to it.
                end = self._waiting.rfind(b"\n", 0, select.PIPE_BUF) + 1 or self._waiting.index(b"\n") + 1
                lines = bytes(self._waiting[:end])
            unwritten = _write(lines)
            with self._changed:
                del self._waiting[:end]
                if unwritten:
                    self._drop(unwritten.count(b"\n"))
                elif self._untold and not self._waiting:
                    count, self._untold = self._untold, 0
                    self._on_loss(count)
                self._changed.notify_all()


def _write(data: bytes) -> bytes:
    """Gives what could not be written."""
    with suppress(OSError, ValueError):
        while data and sys.stderr:
            try:
                data = data[os.write(sys.stderr.fileno(), data) :]
            except BlockingIOError:  # Node, for one, hands its children non-blocking pipes
                select.select([], [sys.stderr], [])
    return data
