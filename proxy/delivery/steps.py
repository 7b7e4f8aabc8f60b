"""The measures that `protocol.py` goes by: its times, and which record counts as an entry's own. No I/O."""

from collections.abc import Container
from dataclasses import dataclass
from enum import Enum, auto
from random import Random

from outbox.entry import Entry, Operation
from outbox.states import State
from proxy.duckbrain.reads import Look, Namespaces
from proxy.duckbrain.records import Record
from proxy.duckbrain.write import Write

LONGEST_BACKOFF = 600.0
# `Date` has whole seconds, and is stamped a moment before it arrives.
CLOCK_SLACK = 2.0
# Once DuckBrain has answered a POST it is done with it, and only its file cache can lag.
SETTLE_AFTER_REPLY = 1.0
_VALUE = ("domain", "content", "attributes", "valid_from", "valid_until")


class Step(Enum):
    SEND = auto()
    READ_BACK = auto()
    LOOK = auto()


@dataclass
class Progress:
    """What has been learnt since the entry last moved. It is not stored: forgetting it only costs reads."""

    # DuckBrain itself answered the POST.
    answered: bool = False
    # A read-back did not show the record.
    unseen: bool = False
    # A look missed, and the time to settle has passed since.
    missed: bool = False
    # A look has just found no reason not to send.
    cleared: bool = False


def next_step(entry: Entry, progress: Progress) -> Step:
    if entry.state is State.PENDING:
        # A resend looks once more, since its back-off gave the earlier POST more time to land.
        must_look = entry.if_absent or entry.repeat_of is not None or entry.first_sent_at is not None
        return Step.LOOK if must_look and not progress.cleared else Step.SEND
    return Step.READ_BACK if entry.state is State.POSTED and not progress.unseen else Step.LOOK


def look_since(entry: Entry) -> float | None:
    """How far back a look for this entry must reach. None if a record of any age can matter."""
    if entry.if_absent or entry.repeat_of is not None or entry.first_sent_at is None:
        return None
    return entry.first_sent_at - CLOCK_SLACK


def look_after(entry: Entry, original: Record | None) -> float | None:
    """The same on DuckBrain's clock, where that is known. A look for a change must reach its target."""
    if look_since(entry) is None:
        return None
    moments = (entry.sent_date, original and (original.time or CLOCK_SLACK + 1))
    return min((moment - CLOCK_SLACK for moment in moments if moment), default=None)


def places(entry: Entry, known: Namespaces | None) -> list[str]:
    """Where to look for a write that goes to the active namespace, the likeliest first."""
    now = [known.active, *known.listed] if known else []
    likely = list(dict.fromkeys(filter(None, [entry.namespace, entry.active_namespace, *now])))
    return likely[:1] if entry.first_sent_at is None else likely


def settle_time(*, answered: bool, settle: float) -> float:
    """The least time between the two misses that prove a record absent."""
    return min(settle, SETTLE_AFTER_REPLY) if answered else settle


def backoff(attempts: int, random: Random) -> float:
    """The pause before a resend. The first is short, so that a waiting caller can still be confirmed."""
    return min(0.25 * 3.0 ** min(attempts - 1, 10), LONGEST_BACKOFF) * random.uniform(0.5, 1)


def time_until_due(entry: Entry, now: float) -> float:
    wait = (entry.due_at or now) - now
    return wait if 0 < wait <= LONGEST_BACKOFF else 0.0  # any longer, and the clock has been set back


def since_send(entry: Entry, look: Look) -> list[Record]:
    """The records that are not older than the entry's first send, as far as the two clocks can tell."""
    if entry.first_sent_at is None:
        return []
    # The two clocks may have jumped apart since. But if DuckBrain's was set back, its old reading is void.
    is_anchored = entry.sent_date is not None and entry.sent_date - CLOCK_SLACK <= look.date
    earliest = (entry.sent_date or 0 if is_anchored else entry.first_sent_at + look.skew) - CLOCK_SLACK
    return [record for record in look.records if (record.time or 0) >= earliest]


def own_record(
    entry: Entry,
    write: Write,
    look: Look,
    *,
    owned: Container[str],
    overtaken: bool,
    in_doubt: bool = False,
    after: float = 0,
) -> Record | None:
    """The record that this entry's POST made: the one with its id, or else one that it may adopt.

    `after` is the time of the record of its key's previous entry, even if that has been deleted since.
    """
    if entry.operation is Operation.REMOVE:
        return None
    if entry.state is State.POSTED:
        return look.with_id(entry.memory_id)
    recent = since_send(entry, look)
    after = after if after <= look.date + CLOCK_SLACK else 0  # or DuckBrain's clock has been set back
    # The slack can reach back past an earlier entry's record. Adopting from there would end A, B, A at B.
    floor = 0 if overtaken else max([after, *(each.time or 0 for each in recent if each.id in owned)])
    candidates = [
        record
        for record in recent
        if record.id not in owned
        and record.id != entry.target_id
        and record.could_be(write, keeps_validity=look.is_november)
        and (record.time or 0) >= floor
    ]
    # In a backup, the key's later entries may have landed too. Of A, B, A the first must leave them theirs.
    return (min if in_doubt else max)(candidates, key=lambda record: record.time or 0, default=None)


def newest(look: Look, memory_id: str | None) -> Record | None:
    """The record with this id, if it is later than every other of its key."""
    record = look.with_id(memory_id)
    if record is None:
        return None
    others = (other.time for other in look.records if other is not record)
    return record if all(other and record.time and other < record.time for other in others) else None


def newest_alike(look: Look, memory_id: str | None) -> Record | None:
    """The key's newest record, if it is the one with this id or holds the same as that."""
    own = look.with_id(memory_id)
    last = max(look.records, key=lambda record: record.time or 0, default=None)
    if own is None or last is None or not newest(look, last.id):
        return None
    is_text = isinstance(own.fields.get("content"), str)  # August serves all dates alike
    is_alike = is_text and all(own.fields.get(name) == last.fields.get(name) for name in _VALUE)
    return last if last is own or is_alike else None
