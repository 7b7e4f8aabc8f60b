"""What a check can find."""

from enum import StrEnum
from typing import NamedTuple


class Status(StrEnum):
    OK = "ok"
    WARNING = "warning"
    FAULT = "fault"
    SKIPPED = "skipped"


class Finding(NamedTuple):
    check: str
    status: Status
    what: str
    # Every warning and fault has one.
    fix: str | None = None
    namespace: str | None = None
    # For damage in the store or the ledger.
    cause: str | None = None
    file: str | None = None
    line: int | None = None


def ok(check: str, what: str) -> Finding:
    return Finding(check, Status.OK, what)


def warning(check: str, what: str, fix: str) -> Finding:
    return Finding(check, Status.WARNING, what, fix)


def fault(check: str, what: str, fix: str) -> Finding:
    return Finding(check, Status.FAULT, what, fix)


def skipped(check: str, why: str) -> Finding:
    return Finding(check, Status.SKIPPED, why)
