"""Ways to take a safeguard away, each as the arguments of `monkeypatch.setattr`."""

import asyncio
from typing import NamedTuple

from outbox import edits
from outbox.clock import Clock
from outbox.edits import Edits
from outbox.entry import State
from outbox.store import Database
from proxy.duckbrain import replies
from proxy.duckbrain.reads import Lookup, Reads
from proxy.duckbrain.replies import Meaning, Record
from proxy.engine import protocol, ratelimit, repeats
from proxy.engine.protocol import LookedUp, Replied
from proxy.engine.readback import Reader
from proxy.engine.sweeper import Sweeper
from proxy.engine.upstream import Upstream
from proxy.engine.worker import Delivery, Worker, Workers
from tests.proof.disk import Disk


class Mutation(NamedTuple):
    patch: tuple
    # What the checker must then say.
    kind: str
    # The faults of the runs that look for it.
    faults: set[str]


def deciding_as_if(kind, when=lambda _: True, **members):
    """The protocol is told this in each event of that kind."""
    decide = protocol.decide

    def misled(view, event):
        return decide(view, event._replace(**members) if isinstance(event, kind) and when(event) else event)

    return protocol, "decide", misled


def _giving(owner, name, value):
    async def later(*_, **__):
        return value

    is_async = asyncio.iscoroutinefunction(getattr(owner, name))
    return owner, name, later if is_async else lambda *_, **__: value


def _always(owner, name, value):
    """An attribute that cannot be changed, and that the class itself need not have."""
    return owner, name, property(lambda _: value, lambda *_: None), False


def _opening_with(kind, sql):
    opening = kind.__init__

    def opened(self, *args, **options):
        opening(self, *args, **options)
        self.connection.executescript(sql)

    return kind, "__init__", opened


def _taken_on_trust(_, entry, _domain=""):
    reading = asyncio.get_running_loop().create_future()
    reading.set_result(Record(entry.memory_id, entry.key, {}))
    return reading


def _joined_on_trust(edits, draft, request, admit=repeats.admit, **options):
    earlier = repeats._earlier(edits, draft)
    if earlier and earlier.state is State.CONFIRMED:
        return repeats._join(edits, earlier, at=draft.created_at)
    return admit(edits, draft, request, **options)


def _deaf_to_others(workers, update, follow=Workers._follow):
    if update.by:
        follow(workers, update)


_OPEN = "SELECT * FROM entries AS e WHERE state IN ('pending', 'unknown', 'posted')"
_ALL_ARE_HEADS = f"DROP VIEW heads; CREATE VIEW heads AS {_OPEN}"
_CHANGES_ARE_HEADS = f"""{_ALL_ARE_HEADS} AND (operation != 'create' OR NOT EXISTS (
    SELECT 1 FROM ({_OPEN}) AS other WHERE other.key = e.key AND other.position < e.position))"""
_CHANGES, _SPOOL, _HALF = "changing caller", "spooling caller", "half a PUT"
_NOTHING, _LOST_REPLY = Lookup([], 0), "reset after storing"
_OLD = "record of an earlier month"

WITHOUT = {
    name: Mutation(patch, kind, set(faults))
    for name, patch, kind, *faults in (
        ("the read-back", (Reader, "read_back", _taken_on_trust), "false success", "201 that stored nothing"),
        ("the look before a resend", _giving(Reads, "look_up", _NOTHING), "duplicate", _LOST_REPLY),
        ("the readability check", _giving(Reads, "check_readable", False), "duplicate", "blind namespace"),
        ("the time to settle", _giving(protocol, "settle_time", 0), "duplicate", "late landing"),
        ("the joining of repeats", _giving(Edits, "with_retry_token", None), "duplicate", "refused"),
        (
            "the order per key",
            _opening_with(Disk, _ALL_ARE_HEADS),
            "out of order",
            "503 that stored nothing",
            "refused",
        ),
        ("the sync", _opening_with(Database, "PRAGMA synchronous = NORMAL"), "lost", "power cut"),
        (
            "the sync of a recording",
            (Disk, "set_synced", lambda disk, _: setattr(disk, "_is_synced", False)),
            "unrecorded",
            "power cut",
        ),
        ("the handover to a key's next entry", _giving(Worker, "_start_next", None), "idle", "refused"),
        (
            "the look for a change's target",
            deciding_as_if(LookedUp, target=None),
            "false success",
            _CHANGES,
            "201 that stored nothing",
        ),
        (
            "a change's wait for its key",
            _opening_with(Disk, _CHANGES_ARE_HEADS),
            "out of order",
            _CHANGES,
            "late landing",
        ),
        (
            "a change's deadline",
            _always(Delivery, "start_by", 10**6),
            "too late",
            _CHANGES,
            "reset before storing",
        ),
        ("the POST that finishes a PUT", deciding_as_if(LookedUp, is_removed=True), "lost", _CHANGES, _HALF),
        (
            "the look after a PUT's refusal",
            deciding_as_if(Replied, may_be_late=False),
            "lost",
            _CHANGES,
            "altered records",
        ),
        (
            "the look after a PUT's 503",
            deciding_as_if(Replied, lambda reply: reply.status == 503, meaning=Meaning.UNWRITTEN),
            "lost",
            _CHANGES,
            _HALF,
        ),
        (
            "the doubt of a hidden tombstone",
            deciding_as_if(LookedUp, is_target_old=False),
            "lost",
            _CHANGES,
            _OLD,
            "altered records",
        ),
        (
            "the check for a later month's tombstone",
            _giving(Reads, "is_deleted", False),
            "false failure",
            _CHANGES,
            _OLD,
        ),
        ("the knowledge of an emptied namespace", _giving(Reads, "was_emptied", False), "stuck", _CHANGES),
        (
            "the rewrite after half a replay",
            _giving(repeats, "_leave_rewrite", None),
            "wrong last value",
            _SPOOL,
        ),
        (
            "the check that a repeat is the newest",
            (repeats, "admit", _joined_on_trust),
            "stale success",
            _SPOOL,
        ),
        (
            "the adoption of a value that stands",
            (protocol, "newest_alike", protocol.newest),
            "duplicate",
            "two callers of one value",
        ),
        (
            "the dating of a send by DuckBrain's clock",
            _giving(Upstream, "date_at", None),
            "duplicate",
            "clock jump",
            _LOST_REPLY,
            "500 on a read",
            "blind namespace",
        ),
        ("steady time", _giving(Clock, "is_current", True), "defect", "clock set back"),
        (
            "the adoption of altered content",
            (replies, "_readings", lambda sent: [sent]),
            "duplicate",
            "altered records",
            _LOST_REPLY,
        ),
        (
            "November's codes of refusal",
            (replies, "_OF_A_CREDENTIAL", ()),
            "resent though refused",
            "key that may not write",
        ),
        ("the slots kept for other namespaces", (ratelimit, "_FEW_POSTS", 0), "idle", "hanging namespace"),
        ("the bound on an entry's history", (edits, "_LINES_KEPT", 1000), "unbounded", "tireless caller"),
        ("the folding of credits", _giving(Edits, "fold_retry_token", None), "unbounded", "tireless caller"),
        (
            "the publishing of changes",
            (Workers, "_follow", _deaf_to_others),
            "idle",
            "operator",
            "operator within the process",
            "201 that stored nothing",
        ),
        (
            "the sweep after a stalled recording",
            _always(Sweeper, "is_due", False),
            "idle",
            "stalling disk",
            "caller that never retries",
        ),
    )
}
