"""What a caller gives the engine, and what it gets back. Light to import, as every command needs `Policy`."""

import json
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

from outbox.edits import Edits
from outbox.entry import Cause, Code, Entry, Headers, Operation, Receipt
from outbox.queries import Queries
from proxy.duckbrain.write import BODY_LIMIT, Write

if TYPE_CHECKING:
    from asyncio import Future

PAUSED = Cause(Code.PAUSED, "delivery is paused; `duckbrain-proxy outbox resume` ends that")
THROTTLED = Cause(Code.THROTTLED, "waiting for DuckBrain's rate limit")
UNKNOWN_UPSTREAM = "it is not known where DuckBrain is; start `duckbrain-proxy serve`"
UNSETTLED = "its namespace has lost records; run `duckbrain-proxy recover` to restore or write off those"
# The largest body that is kept of a refused write.
LARGEST_KEPT = 2**20


class Policy(NamedTuple):
    """The settings of delivery. Times are seconds."""

    # How long a caller waits for its answer.
    deadline: float = 8.0
    # How long a worker waits for a reply. Far longer, since a late reply saves a lookup.
    upstream_timeout: float = 120.0
    # How long a POST whose outcome is unknown is given to land.
    settle: float = 10.0
    max_attempts: int = 12
    max_body: int = BODY_LIMIT
    # Whether to refuse attributes that make a namespace unreadable on an August DuckBrain.
    guard: bool = True


class ServerSettings(NamedTuple):
    """How `serve` last delivered an outbox's entries. A process that stands in for it does the same."""

    upstream: str | None
    upstream_host: str | None
    policy: Policy


def keep_served(edits: Edits, *, upstream_host: str | None, policy: Policy) -> None:
    edits.keep_setting("served", json.dumps({"upstream_host": upstream_host, **policy._asdict()}))


def served_with(queries: Queries) -> ServerSettings:
    kept = json.loads(queries.setting("served") or "{}")
    policy = Policy(**{name: kept[name] for name in Policy._fields if name in kept})
    return ServerSettings(queries.setting("upstream"), kept.get("upstream_host"), policy)


@dataclass(frozen=True, kw_only=True)
class WriteOptions:
    """All that is known of a write besides its request."""

    operation: Operation = Operation.CREATE
    credential: Headers = field(default=(), repr=False)
    idempotency_key: str | None = None
    # Write only if the key has no live record.
    if_absent: bool = False
    origin: str = "caller"
    # In place of the policy's.
    max_attempts: int | None = None
    # For a backfill: the keys under which the outbox must hold no real narration. By default, its own.
    tick_keys: Sequence[str] | None = None
    # For a caller that passes the answer on to another, and calls `Engine.heard` once it has. It marks every
    # sending of one call. Unlike with an idempotency key, a call with a fresh id can still be a repeat.
    call_id: str | None = None
    # A further check of the parsed write. It raises `Refusal`, or gives a warning for the outcome.
    vet: Callable[[Write], Awaitable[str | None]] | None = None
    # The proxy's own write, which it can make again. If that is refused or not recorded, nothing is lost.
    is_own: bool = False
    # Wait until the deadline even in a pause, or in an outage that has outlasted it already.
    is_patient: bool = False
    # Done once the caller may have gone. It still gets its outcome, but no longer counts as waiting.
    caller_gone: "Future[None] | None" = None


class Outcome(NamedTuple):
    """Where a write stands when its caller is answered. Only a confirmed entry is a success."""

    entry: Entry
    # DuckBrain's answer, if the entry is confirmed or DuckBrain refused it.
    answer: Receipt | None = None
    warning: str | None = None
    # The rest is for an entry that is not finished.
    throttled: bool = False
    looped: bool = False
    retry_after: float = 5.0


class Shortage(NamedTuple):
    """Callers have been turned away for want of tokens."""

    callers: int
    # Requests a minute: DuckBrain's limit, and one that would have done.
    limit: int
    needed: int
    last_at: float


def standing(entry: Entry) -> str:
    """For an entry that is not confirmed."""
    fate = "is not confirmed yet, and stays in the outbox" if entry.is_open else f"is {entry.state}"
    return f"entry {entry.id} {fate}{f': {entry.cause}' if entry.cause else ''}"


class Refused(Exception):
    """The proxy itself refused the write. `entry` keeps the body, if that could be kept."""

    def __init__(self, status: int, code: str, message: str, entry: Entry | None) -> None:
        super().__init__(message)
        self.status = status
        self.code = code
        self.entry = entry


class Obsolete(Exception):
    """A write that the proxy was to make on its own account must not be made. The message says why."""


class NotStarted(Exception):
    """The record to be changed could not be read, so the PUT or DELETE has no entry and was not sent."""

    def __init__(self, cause: str) -> None:
        super().__init__(f"this request was not sent, and will not be sent later ({cause})")
        self.cause = cause


class Unprotected(Exception):
    """The PUT or DELETE can have no entry, and is for DuckBrain alone to answer. The message is a warning.

    Whoever passes the request on calls `answered` with the status that DuckBrain gave.
    """

    def __init__(self, warning: str, answered: Callable[[int], Awaitable[None]]) -> None:
        super().__init__(warning)
        self.answered = answered
