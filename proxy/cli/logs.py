"""Logs go to standard error: readable on a terminal, JSON lines anywhere else."""

import atexit
import json
import logging
import os
import sys
import traceback
from functools import cache

import structlog
from aiohttp.http import HttpProcessingError
from structlog.typing import EventDict, Processor, WrappedLogger

from proxy.server.logsink import LogSink


@cache
def _sink() -> LogSink:
    sink = LogSink(on_loss=lambda count: structlog.get_logger().warning("log.dropped", count=count))
    atexit.register(sink.flush)
    return sink


def flush_logs() -> bool:
    """Wait a moment for the lines logged so far. If this is false, printing to standard error would hang."""
    return _sink().flush()


class _FromLibraries(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        error = record.exc_info and record.exc_info[1]
        if isinstance(error, HttpProcessingError):
            structlog.get_logger().warning("request.malformed", error=type(error).__name__)
            return
        # The template only: aiohttp's arguments can quote a request's headers.
        message = str(record.msg).partition("\n")[0].replace(" from %s", "")
        structlog.get_logger().warning(
            "library.error", source=record.name, message=message, exc_info=record.exc_info
        )


def _without_exception_text(_: WrappedLogger, __: str, event: EventDict) -> EventDict:
    """Give an error's type and place. Its message can hold a header or a piece of a body."""
    given = event.pop("exc_info", None)
    error = sys.exception() if given is True else given[1] if isinstance(given, tuple) else given
    if isinstance(error, BaseException):
        frames = traceback.extract_tb(error.__traceback__)[-4:]
        event["error"] = type(error).__name__
        event["raised_at"] = [f"{frame.filename}:{frame.lineno}" for frame in frames]
    return event


def configure_logs() -> None:
    processors: list[Processor] = [structlog.processors.add_log_level, _without_exception_text]
    if sys.stderr.isatty():
        processors += [
            structlog.processors.TimeStamper(fmt="%H:%M:%S", utc=False),
            # `repr` escapes the control characters that a key may hold.
            structlog.dev.ConsoleRenderer(
                colors=not os.environ.get("NO_COLOR"), repr_native_str=True, sort_keys=False
            ),
        ]
    else:
        processors += [
            structlog.processors.TimeStamper(fmt="iso"),
            structlog.processors.JSONRenderer(json.dumps),
        ]
    sink = _sink()
    structlog.configure(processors=processors, logger_factory=lambda *_: sink, cache_logger_on_first_use=True)
    logging.basicConfig(handlers=[_FromLibraries()], level=logging.WARNING, force=True)
