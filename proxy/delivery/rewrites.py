"""The condition of a *rewrite*: the entry that writes a lost record again.

`verify` has checked it, but callers go on writing and deleting. So the outbox's half is checked again in
the transactions that record and send the rewrite, and DuckBrain's half in the look before each send.
"""

from collections.abc import Iterable

from outbox.audit import Audit
from outbox.entry import Entry
from outbox.queries import Queries
from proxy.duckbrain.records import Record


class Obsolete(Exception):
    """The lost record must not be written again. The message says why."""


def is_conditional(entry: Entry) -> bool:
    """Whether it is a rewrite whose condition holds for it. `retry --force` lifts that."""
    return entry.restores is not None and entry.if_absent


def is_newer(time: float | None, than: float | None) -> bool:
    """A tie or an unknown time counts as newer, since the mistake to avoid is replacing a later value."""
    return time is None or than is None or time >= than


def check(
    queries: Queries, lost_id: int | None, *, rewrite_id: int = 0, live: Iterable[Record] = ()
) -> Entry:
    """Gives the lost entry, or raises `Obsolete`. `live` is what DuckBrain has just served under its key."""
    audit, lost = Audit(queries), queries.entry(lost_id or 0)
    if lost is None:
        raise Obsolete(f"entry {lost_id} has been pruned")
    if how := audit.removal(lost):
        raise Obsolete(f"the record of entry {lost.id} was removed by {how}")
    if later := audit.successor(lost, besides=rewrite_id):
        raise Obsolete(f"entry {later.id} is a later write to its key")
    for record in live:
        if record.id == lost.memory_id:
            raise Obsolete(f"the record of entry {lost.id} is served again")
        if is_newer(record.time, lost.stored_at):
            raise Obsolete(f"its key has a newer record ({record.id})")
    return lost
