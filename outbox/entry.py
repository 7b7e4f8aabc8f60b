"""The rows of the outbox, as values. Times are seconds since the epoch."""

from enum import StrEnum
from typing import NamedTuple

from outbox.causes import Code, code_of
from outbox.states import FINISHED, OPEN, Move, State, destination

Headers = tuple[tuple[str, str], ...]


class Operation(StrEnum):
    CREATE = "create"
    REPLACE = "replace"
    REMOVE = "remove"


class Request(NamedTuple):
    """What goes upstream, less the credential. The outbox keeps only the harmless part of its target."""

    target: str
    headers: Headers
    body: bytes

    @property
    def size(self) -> int:
        """About what its entry takes in the outbox, with a kilobyte for its row, indexes and history."""
        return len(self.target) + sum(len(value) for _, value in self.headers) + len(self.body) + 1024


class Receipt(NamedTuple):
    """The answer that a caller gets once the entry is confirmed."""

    status: int
    headers: Headers
    body: bytes


class Event(NamedTuple):
    """One line of an entry's history."""

    at: float
    action: str
    state: State
    status: int | None = None
    cause: str | None = None

    @property
    def cause_code(self) -> Code | None:
        return code_of(self.cause)


class Entry(NamedTuple):
    """One write. The members are the columns of `entries`, which `schema.sql` explains."""

    state: State
    namespace: str
    key: str
    created_at: float
    updated_at: float
    id: int = 0
    version: int = 0
    position: int = 0
    origin: str = "caller"
    size: int = 0
    body_namespace: str | None = None
    fingerprint: bytes = b""
    credential_id: bytes = b""
    sealed: bytes | None = None
    idempotency: bytes | None = None
    if_absent: bool = False
    repeat_of: int | None = None
    restores: int | None = None
    memory_id: str | None = None
    attempts: int = 0
    max_attempts: int | None = None
    first_sent_at: float | None = None
    due_at: float | None = None
    parked_from: State | None = None
    cause: str | None = None
    active_namespace: str | None = None
    stored_at: float | None = None
    operation: Operation = Operation.CREATE
    target_id: str | None = None
    halfway: bool = False
    sent_date: float | None = None
    call_id: bytes | None = None
    tick_keys: str | None = None

    @property
    def cause_code(self) -> Code | None:
        return code_of(self.cause)

    @property
    def removes(self) -> bool:
        """Whether its target is yet to go. Otherwise all that it sends is a new record."""
        return self.operation is not Operation.CREATE and not self.halfway

    @property
    def is_open(self) -> bool:
        return self.state in OPEN

    @property
    def may_be_upstream(self) -> bool:
        return (self.parked_from or self.state) in (State.UNKNOWN, State.POSTED)

    def after(self, move: Move, *, at: float, cause: str | None = None) -> "Entry":
        """This entry once `move` is made. Raises `IllegalMove` if the table does not have it."""
        state = destination(self.state, move, parked_from=self.parked_from)
        moved = self._replace(
            state=state,
            updated_at=at,
            cause=cause,
            due_at=None,
            parked_from=self.state if state is State.PARKED else None,
            sealed=None if state in FINISHED else self.sealed,
        )
        if move is Move.SEND:
            # The earlier of the two, or after a clock is set back every resend's record would look too old.
            first = at if self.first_sent_at is None else min(self.first_sent_at, at)
            return moved._replace(attempts=self.attempts + 1, first_sent_at=first)
        if move is Move.TURN_BACK:
            # A POST that wrote nothing is no attempt, or an outage would use them all up.
            attempts = max(self.attempts - 1, 0)
            return moved._replace(attempts=attempts, first_sent_at=self.first_sent_at if attempts else None)
        if move is Move.FORCE:
            moved = moved._replace(attempts=0, first_sent_at=None, if_absent=False, repeat_of=None)
        if move in (Move.MISS, Move.FORCE):
            # A write that names no namespace may land in another one when it is sent again.
            return moved._replace(memory_id=None, namespace=self.namespace if self.names_namespace else "")
        return moved

    @property
    def names_namespace(self) -> bool:
        return self.body_namespace is None


class Update(NamedTuple):
    """A change that has been committed: a new line of an entry's history, or `pause` or `resume`."""

    action: str
    # As that line left it. None for a change to the whole outbox.
    entry: Entry | None = None
    # What its writer gave `Outbox.write`, so that a subscriber can tell its own changes.
    by: str | None = None
