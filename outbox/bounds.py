"""Keeps an outbox within its bounds. Only finished entries are ever removed.

Whether a write fits is judged by the entries' recorded sizes, which triggers keep summed. Pruning goes by
the pages really in use, so that history and indexes count too.
"""

from typing import NamedTuple

from outbox.edits import Edits
from outbox.errors import OutboxError
from outbox.queries import Queries

# Anyone can make up a credential, and during an outage DuckBrain cannot say so.
_STRANGERS_SHARE = 10
# Entries removed in one transaction, so that live writes never wait long for the lock.
_BATCH = 200


class Bounds(NamedTuple):
    # Seconds for which a finished entry is kept.
    retention: float = 30 * 86400.0
    max_size: int = 2**30


class Full(OutboxError):
    """Open and parked entries take up all the room."""


def remember(edits: Edits, bounds: Bounds) -> None:
    """So that commands hold the outbox to the server's bounds without being told them."""
    if remembered(edits) != bounds:
        for name, value in bounds._asdict().items():
            edits.keep_setting(name, value)


def remembered(queries: Queries) -> Bounds:
    return Bounds(*(queries.setting(name) or default for name, default in Bounds._field_defaults.items()))


def check_room(queries: Queries, size: int, credential_id: bytes) -> None:
    """Raises `Full` unless a new entry fits beside those that cannot be pruned."""
    max_size, held, is_accepted = queries.room_for(credential_id)
    max_size = max_size or Bounds().max_size
    if held + size > max_size:
        raise Full(
            f"the outbox is full: open and parked entries take {held} of its {max_size} bytes; "
            "let them drain, discard some, or raise --max-size"
        )
    if is_accepted:
        return
    held, _ = queries.strangers_bytes()
    # One write always fits, or a credential could never come to be accepted.
    if held and held + size > max_size // _STRANGERS_SHARE:
        raise Full(
            "the outbox is full for credentials that DuckBrain has never accepted, which may take a tenth "
            "of --max-size; let their entries drain, or discard some"
        )


def is_nearly_full(queries: Queries) -> bool:
    """Whether writes of an ordinary size are being refused, or are about to be."""
    return _is_near(queries.unfinished_bytes(), remembered(queries).max_size)


def is_nearly_full_for_strangers(queries: Queries) -> bool:
    """The same, for the credentials that DuckBrain has never accepted."""
    return _is_near(queries.strangers_bytes()[0], remembered(queries).max_size // _STRANGERS_SHARE)


def _is_near(held: int, bound: int) -> bool:
    return held + min(bound // 10, 128 * 1024) > bound


def prune_some(edits: Edits, bounds: Bounds, *, now: float) -> int:
    """Remove one batch of the entries that are past the bounds. Gives their number; call until it is 0."""
    doomed = edits.expired(_BATCH, finished_before=now - bounds.retention)
    unfinished, finished = edits.strangers_bytes()
    over_share = unfinished + finished - bounds.max_size // _STRANGERS_SHARE
    if not doomed and finished and over_share > 0:
        doomed = _enough(edits.prunable(_BATCH, of_strangers=True), over_share)
    if not doomed and (over_size := edits.bytes_in_use() - bounds.max_size) > 0:
        doomed = _enough(edits.prunable(_BATCH), over_size)
    edits.delete(doomed)
    return len(doomed)


def _enough(candidates: list[tuple[int, int]], excess: int) -> list[int]:
    chosen = []
    for entry_id, size in candidates:
        if excess <= 0:
            break
        chosen.append(entry_id)
        excess -= 2 * size  # a confirmed entry also has its receipt, which echoes the body
    return chosen
