"""Logs go to standard error: readable on a terminal, JSON lines anywhere else."""

import json
import logging
import os
import sys
import traceback
from contextlib import suppress

import structlog
from aiohttp.http import HttpProcessingError
from structlog.typing import EventDict, Processor, WrappedLogger


class _Stderr:
    """A log on a full disk, a closed pipe or no file at all must not fail the write that it is about."""

    def msg(self, line: str) -> None:
        with suppress(OSError, ValueError):
            if sys.stderr:
                os.write(sys.stderr.fileno(), f"{line}\n".encode(errors="backslashreplace"))

    debug = info = warning = error = critical = exception = msg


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
    if sys.stderr and sys.stderr.isatty():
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
    structlog.configure(processors=processors, logger_factory=_Stderr, cache_logger_on_first_use=True)
    logging.basicConfig(handlers=[_FromLibraries()], level=logging.WARNING, force=True)
