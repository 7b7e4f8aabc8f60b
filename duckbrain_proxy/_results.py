"""What the API gives. Each is made from what the command of the same name prints as JSON."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from datetime import datetime
from typing import Any, Literal, TypeVar

from outbox.entry import OPEN

State = Literal["pending", "unknown", "posted", "confirmed", "rejected", "parked", "discarded"]
T = TypeVar("T")


@dataclass(frozen=True, kw_only=True)
class Entry:
    """One write in the outbox, as it stood when it was read."""

    id: int
    state: State
    operation: Literal["create", "replace", "remove"]
    namespace: str | None
    key: str | None
    memory_id: str | None
    attempts: int
    # Why it stands where it does: for people, and for programs.
    cause: str | None
    cause_code: str | None
    created_at: datetime
    updated_at: datetime

    @property
    def is_open(self) -> bool:
        """Whether a running `serve` or an open `Proxy` would deliver it unasked."""
        return self.state in OPEN


@dataclass(frozen=True, kw_only=True)
class Record:
    """A memory that DuckBrain has served under its key."""

    id: str
    namespace: str
    key: str
    entry: Entry
    # For a misfiled narration, this names the key that would count.
    warning: str | None = None


@dataclass(frozen=True, kw_only=True)
class Finding:
    code: str
    severity: Literal["problem", "warning"]
    what: str
    cause: str
    advice: str


@dataclass(frozen=True, kw_only=True)
class Status:
    # No finding is a problem.
    ok: bool
    # A `serve` is running on the outbox.
    running: bool
    paused: bool
    upstream: str | None
    counts: Mapping[State, int]
    findings: tuple[Finding, ...]
    # All of `status --json`.
    report: Mapping[str, Any] = field(repr=False)


@dataclass(frozen=True, kw_only=True)
class Check:
    verdict: Literal["VERIFIED", "FAILED", "UNVERIFIED"]
    reason: str
    # All of `check --json`.
    report: Mapping[str, Any] = field(repr=False)

    @property
    def ok(self) -> bool:
        return self.verdict == "VERIFIED"


def made_from(kind: type[T], report: Mapping[str, Any], **others: object) -> T:
    members = {"report": report, **report, **others}
    return kind(**{each.name: members[each.name] for each in fields(kind)})  # type: ignore[arg-type]
