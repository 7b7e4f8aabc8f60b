"""Where delivery logs: through structlog, as a command has configured it, unless it runs as a library."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any

import structlog

_logger: ContextVar[Any] = ContextVar("logger")
_of_commands = structlog.get_logger()


class _Log:
    def __getattr__(self, level: str) -> Any:
        return getattr(_logger.get(_of_commands), level)


log = _Log()


@cache
def _of_library() -> Any:
    logger = logging.getLogger("duckbrain_proxy")
    logger.addHandler(logging.NullHandler())  # or a program that sets up no logging would get warnings
    # Every part is given, so that none is taken from the program's own configuration of structlog.
    return structlog.wrap_logger(
        logger,
        processors=[structlog.processors.KeyValueRenderer(key_order=["event"])],
        wrapper_class=structlog.stdlib.BoundLogger,
        context_class=dict,
        cache_logger_on_first_use=True,
    )


@contextmanager
def as_library() -> Iterator[None]:
    """The block, and the tasks that it starts, log to the standard library's logger `duckbrain_proxy`."""
    token = _logger.set(_of_library())
    try:
        yield
    finally:
        _logger.reset(token)
