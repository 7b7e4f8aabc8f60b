"""An outbox's bounds, and whether a new entry fits within them. `pruning.py` makes room.

Whether a write fits is judged by the recorded sizes of the open and parked entries, which triggers keep
summed. So finished entries and copies never crowd one out.
"""

from typing import NamedTuple

from outbox.edits import Edits
from outbox.errors import OutboxError
from outbox.queries import Queries

# Anyone can make up a credential, and during an outage DuckBrain cannot say so.
STRANGERS_SHARE = 10
HISTORY = 30 * 86400.0


class Bounds(NamedTuple):
    # Seconds for which finished entries and their records are kept. None keeps live records for good.
    retention: float | None = None
    max_size: int = 2**30

    @property
    def history(self) -> float:
        """Seconds for which a finished entry is kept."""
        return self.retention or HISTORY


class Full(OutboxError):
    """Open and parked entries take up all the room."""


def remember(edits: Edits, bounds: Bounds) -> None:
    """So that commands hold the outbox to the server's bounds without being told them."""
    if remembered(edits) != bounds:
        for name, value in bounds._asdict().items():
            edits.keep_setting(name, value or 0)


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
    if held and held + size > max_size // STRANGERS_SHARE:
        raise Full(
            "the outbox is full for credentials that DuckBrain has never accepted, which may take a tenth "
            "of --max-size; let their entries drain, or discard some"
        )


def is_nearly_full(queries: Queries) -> bool:
    """Whether writes of an ordinary size are being refused, or are about to be."""
    return _is_near(queries.unfinished_bytes(), remembered(queries).max_size)


def is_nearly_full_for_strangers(queries: Queries) -> bool:
    """The same, for the credentials that DuckBrain has never accepted."""
    return _is_near(queries.strangers_bytes()[0], remembered(queries).max_size // STRANGERS_SHARE)


def _is_near(held: int, bound: int) -> bool:
    return held + min(bound // 10, 128 * 1024) > bound
