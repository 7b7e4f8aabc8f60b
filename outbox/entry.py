"""An entry: one write in the outbox, its states, and every legal move between them. No I/O.

A state says what is *known* about DuckBrain, not what the proxy is busy with. DuckBrain stores a second
record for a second POST, so the one dangerous move is `send`, and it starts only from `pending`: known
not to be upstream. An entry becomes `unknown` on disk before its POST goes out, so a crash at any point
leaves a state that is still true. The only ways back to `pending` are a reply that rules out a write
(`turn_back`), a proof of absence (`miss`) and an operator's decision (`force`).

Times are seconds since the epoch.
"""

from collections.abc import Iterable
from enum import StrEnum
from typing import NamedTuple, Self
from urllib.parse import unquote_plus


class State(StrEnum):
    PENDING = "pending"
    UNKNOWN = "unknown"
    POSTED = "posted"
    CONFIRMED = "confirmed"
    REJECTED = "rejected"
    PARKED = "parked"
    DISCARDED = "discarded"


OPEN = (State.PENDING, State.UNKNOWN, State.POSTED)
UNFINISHED = (*OPEN, State.PARKED)
FINISHED = (State.CONFIRMED, State.REJECTED, State.DISCARDED)

# `unknown` saves a commit when the POST can follow at once; `rejected` keeps a body that was refused.
INITIAL = (State.PENDING, State.UNKNOWN, State.REJECTED)


class Move(StrEnum):
    SEND = "send"
    TURN_BACK = "turn_back"
    ACCEPT = "accept"
    CONFIRM = "confirm"
    ADOPT = "adopt"
    MISS = "miss"
    REJECT = "reject"
    PARK = "park"
    RETRY = "retry"
    FORCE = "force"
    DISCARD = "discard"


MOVES: tuple[tuple[State, Move, State], ...] = (
    (State.PENDING, Move.SEND, State.UNKNOWN),
    (State.PENDING, Move.ADOPT, State.CONFIRMED),
    (State.PENDING, Move.REJECT, State.REJECTED),
    (State.UNKNOWN, Move.TURN_BACK, State.PENDING),
    (State.UNKNOWN, Move.ACCEPT, State.POSTED),
    (State.UNKNOWN, Move.ADOPT, State.CONFIRMED),
    (State.UNKNOWN, Move.MISS, State.PENDING),
    (State.UNKNOWN, Move.REJECT, State.REJECTED),
    (State.POSTED, Move.CONFIRM, State.CONFIRMED),
    (State.POSTED, Move.MISS, State.PENDING),
    *((state, Move.PARK, State.PARKED) for state in OPEN),
    *((State.PARKED, Move.RETRY, state) for state in OPEN),
    (State.REJECTED, Move.RETRY, State.PENDING),
    *((state, Move.FORCE, State.PENDING) for state in (*UNFINISHED, State.REJECTED)),
    *((state, Move.DISCARD, State.DISCARDED) for state in UNFINISHED),
)
_TARGETS = {(source, move): target for source, move, target in MOVES}


def states_named(names: Iterable[str]) -> tuple[State, ...]:
    """`open` stands for the three open states. Raises `ValueError`."""
    return tuple(state for name in names for state in (OPEN if name == "open" else [State(name)]))


class IllegalMove(Exception):
    """The table has no such move."""


class Stale(Exception):
    """The entry, or its place in the queue, has changed since it was read."""


def destination(state: State, move: Move, *, parked_from: State | None = None) -> State:
    """Where `move` leads from `state`. A parked entry can only go back to the state it was parked from."""
    if state is State.PARKED and move is Move.RETRY and parked_from:
        return parked_from
    if (state, move) not in _TARGETS:
        raise IllegalMove(f"an entry that is {state} cannot {move}")
    return _TARGETS[state, move]


# Why an entry stands where it does. The text is for people, and may change. The code is for programs.


class Code(StrEnum):
    """Stored in outboxes and shown in JSON, so a code is never renamed or given another meaning."""

    # It waits, and goes on by itself.
    WAITING = "waiting"
    DEFERRED = "deferred"
    PAUSED = "paused"
    THROTTLED = "throttled"
    UNREACHABLE = "unreachable"
    UNTRUSTED = "untrusted"
    DROPPED = "dropped"
    NO_REPLY = "no_reply"
    BUSY = "busy"
    UNREADABLE = "unreadable"
    READ_FAILED = "read_failed"
    OUTBOX_FAILED = "outbox_failed"
    UNCLEAR_REPLY = "unclear_reply"
    SETTLING = "settling"
    ABSENT = "absent"
    HALFWAY = "halfway"
    # It was refused.
    REFUSED = "refused"
    CREDENTIAL_REFUSED = "credential_refused"
    GUARD = "guard"
    WRONG_KEY = "wrong_key"
    IDEMPOTENCY_KEY_REUSED = "idempotency_key_reused"
    KEY_TAKEN = "key_taken"
    OBSOLETE = "obsolete"
    NOT_CARRIED_OUT = "not_carried_out"
    # It needs an operator.
    READ_DENIED = "read_denied"
    SECRET_LOST = "secret_lost"
    NOWHERE = "nowhere"
    OVERTAKEN = "overtaken"
    REMOVED = "removed"
    FROM_BACKUP = "from_backup"
    STILL_SERVED = "still_served"
    ATTEMPTS_SPENT = "attempts_spent"
    DEFECT = "defect"
    # The rest.
    DISCARDED = "discarded"
    ALTERED = "altered"
    OTHER = "other"


class Cause(str):
    """A text that carries its code, so that it can go wherever a cause's text goes."""

    code: Code

    def __new__(cls, code: Code, text: str) -> Self:
        cause = super().__new__(cls, text)
        cause.code = code
        return cause

    def __reduce__(self) -> tuple[type[Self], tuple[Code, str]]:
        return type(self), (self.code, str(self))


def code_of(cause: str | None) -> Code | None:
    return None if cause is None else cause.code if isinstance(cause, Cause) else Code.OTHER


def stored_cause(code: str | None, text: str | None) -> Cause | None:
    return None if text is None else Cause(Code(code or Code.OTHER), text)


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


# A query string can hold a credential. So of a request's query, only the namespace is stored in the clear.
# The rest is sealed with the entry's credential, and is erased with it.

# A shorter value, such as `true`, would match in text that has nothing to do with it.
_SHORTEST_SECRET = 8


def _split(target: str) -> tuple[str, list[str]]:
    """What is known to be harmless, and the parameters that are not."""
    path, _, query = target.partition("?")
    kept, others = list[str](), list[str]()
    for parameter in filter(None, query.split("&")):
        if unquote_plus(parameter.partition("=")[0]) == "namespace":
            # As in `?namespace=h3?token=…`. The mark stays, so that the guard goes on refusing that name.
            named, mark, stray = parameter.partition("?")
            kept.append(named + mark)
            others += filter(None, [stray])
        else:
            others.append(parameter)
    return (path + "?" * bool(kept) + "&".join(kept) if others else target), others


def harmless(target: str) -> str:
    return _split(target)[0]


def secrets_of(target: str) -> list[str]:
    """The parts of its query that an error message might echo, the longest first."""
    parameters = {spelling for each in _split(target)[1] for spelling in (each, unquote_plus(each))}
    values = {each.split("=", 1)[-1] for each in parameters}
    found = {each for each in parameters if "=" in each[1:-1]}
    found |= {each for each in values if len(each) >= _SHORTEST_SECRET}
    return sorted(found, key=lambda each: (-len(each), each))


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
    def is_change(self) -> bool:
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
