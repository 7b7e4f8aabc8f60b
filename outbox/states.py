"""The states of an entry and every legal move between them.

A state says what is *known* about DuckBrain, not what the proxy is busy with. DuckBrain stores a second
record for a second POST, so the one dangerous move is `send`, and it starts only from `pending`: known
not to be upstream. An entry becomes `unknown` on disk before its POST goes out, so a crash at any point
leaves a state that is still true. The only ways back to `pending` are a reply that rules out a write
(`turn_back`), a proof of absence (`miss`) and an operator's decision (`force`).
"""

from collections.abc import Iterable
from enum import StrEnum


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


def states_named(names: Iterable[str]) -> tuple[State, ...]:
    """`open` stands for the three open states. Raises `ValueError`."""
    return tuple(state for name in names for state in (OPEN if name == "open" else [State(name)]))


class IllegalMove(Exception):
    """The table has no such move."""


def destination(state: State, move: Move, *, parked_from: State | None = None) -> State:
    """Where `move` leads from `state`. A parked entry can only go back to the state it was parked from."""
    only = parked_from if move is Move.RETRY else None
    for source, name, target in MOVES:
        if source is state and name is move and only in (None, target):
            return target
    raise IllegalMove(f"an entry that is {state} cannot {move}")
