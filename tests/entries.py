"""Entries made without a proxy, for tests of the outbox and of the commands that read it."""

from outbox.entry import Entry, Move, Request, State

REQUEST = Request("/api/memories?namespace=h3", (("Content-Type", "application/json"),), b'{"content": "x"}')

_WAYS = {
    State.PENDING: (),
    State.UNKNOWN: (Move.SEND,),
    State.POSTED: (Move.SEND, Move.ACCEPT),
    State.CONFIRMED: (Move.SEND, Move.ACCEPT, Move.CONFIRM),
    State.REJECTED: (Move.REJECT,),
    State.PARKED: (Move.PARK,),
    State.DISCARDED: (Move.DISCARD,),
}


def draft(key="/tick/1", *, namespace="h3", at=1000.0, **members):
    return Entry(State.PENDING, namespace, key, created_at=at, updated_at=at)._replace(**members)


def make_move(edits, entry, move, *, at=2000.0, cause="a cause"):
    """Make `move` with what the schema demands of it."""
    memory_id = f"memory-{entry.id}" if move in (Move.ACCEPT, Move.ADOPT) else None
    return edits.move(entry, move, at=at, cause=cause, memory_id=memory_id)


def add(edits, state=State.PENDING, key="/tick/1", *, request=REQUEST, cause="a cause", **members):
    """Record an entry and take it to `state` by legal moves."""
    entry = edits.record(draft(key, **members), request)
    for move in _WAYS[state]:
        entry = make_move(edits, entry, move, at=entry.created_at, cause=cause)
    return entry
