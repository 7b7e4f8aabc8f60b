"""Where a write belongs that names no namespace: in the one that was *active* when it was made.

Anyone can switch DuckBrain's active namespace, so a write that waits must not simply follow it. Each time
the proxy learns the active namespace, it settles the entries that were made since it last did:

- If an entry's caller is still waiting, this is the namespace of its call.
- Otherwise it is only if it was also the active one before the entry was made.
- If it wasn't, the switch may have come before the call or after it, and the entry parks.

The result is the entry's `active_namespace`, which is written into a request that goes out late.
"""

import math
from collections import deque
from collections.abc import Callable
from functools import partial

from outbox.edits import Edits
from outbox.entry import Entry, Headers, Operation
from outbox.queries import Queries
from outbox.store import Outbox
from proxy.duckbrain.address import IS_NOVEMBER
from proxy.duckbrain.files import is_namespace
from proxy.duckbrain.rpc import is_mcp
from proxy.engine.ratelimit import Limiter
from proxy.engine.readback import Readers
from proxy.tasks import monotonic

# The outbox's setting: the active namespace as last learnt, or "" if it may have changed since.
_LAST_ACTIVE = "active_namespace"
# An operator has sent the entry to whichever is active now. No namespace can have this name.
WHICHEVER = "*"
# For how many seconds DuckBrain's answer is good enough to send a request as it came.
_FRESH = 1.0
# Under the rate limit it must do for so long, or each write would cost a request more.
_FRESH_IF_SCARCE = 60.0


def may_follow(entry: Entry) -> bool:
    """Whether it is a new record that names no namespace at all."""
    return entry.body_namespace == "" and entry.operation is Operation.CREATE


def follows_active(queries: Queries, entry: Entry) -> bool:
    """August's REST routes take `default` instead."""
    return may_follow(entry) and bool(
        queries.setting(IS_NOVEMBER) or is_mcp(queries.request(entry.id).target)
    )


def note_active(
    edits: Edits, name: str, *, until_id: int, since: Callable[[], float] = lambda: math.inf
) -> None:
    """`name` was active after the entries up to `until_id` were made. It is "" if that is not known."""
    name = name if is_namespace(name) else ""
    is_unchanged = edits.setting(_LAST_ACTIVE) == name
    for entry in _unsettled(edits, until_id):
        is_now = entry.active_namespace == WHICHEVER or edits.is_awaited(entry, since=since())
        edits.revise(entry, entry._replace(active_namespace=name if is_unchanged or is_now else ""))
    if not is_unchanged:
        edits.keep_setting(_LAST_ACTIVE, name)


def _presume(edits: Edits, name: str, *, until_id: int, since: Callable[[], float]) -> list[int]:
    """Settles the entries whose callers still wait, unless a switch has passed through. Gives their ids."""
    waiting = [each for each in _unsettled(edits, until_id) if edits.is_awaited(each, since=since())]
    if edits.setting(_LAST_ACTIVE) != name:
        return []
    return [edits.revise(each, each._replace(active_namespace=name)).id for each in waiting]


def _note_untold(edits: Edits, credential_id: bytes, *, until_id: int) -> None:
    """Anyone can make up a credential that DuckBrain tells nothing, so that settles only its own entries."""
    for entry in _unsettled(edits, until_id):
        if entry.credential_id == credential_id:
            edits.revise(entry, entry._replace(active_namespace=""))


def _unsettled(queries: Queries, until_id: int) -> list[Entry]:
    unasked = (each for each in queries.without_namespace(until_id=until_id) if _is_unasked(each))
    return [each for each in unasked if follows_active(queries, each)]


def _is_unasked(entry: Entry) -> bool:
    return may_follow(entry) and entry.active_namespace in (None, WHICHEVER)


def note_switch(edits: Edits, *, previous: str, current: str) -> None:
    """For a switch that has passed through. Either name is "" if DuckBrain's answer does not give it."""
    note_active(edits, previous, until_id=edits.last_id())
    edits.keep_setting(_LAST_ACTIVE, current)


class Active:
    def __init__(
        self, outbox: Outbox, readers: Readers, limiter: Limiter, *, deadline: float, now: Callable[[], float]
    ) -> None:
        self._limiter = limiter
        self._outbox = outbox
        self._readers = readers
        self._deadline = deadline
        self._now = now
        self._name, self._learnt_at = "", -math.inf
        # The latest entries that were settled without asking.
        self._presumed: deque[int] = deque(maxlen=1000)

    def may_go_as_it_came(self, entry: Entry) -> bool:
        """Whether DuckBrain has just named its namespace, or would know better than a presumption."""
        is_fresh = entry.active_namespace == self._name and monotonic() - self._learnt_at <= _FRESH
        return is_fresh or entry.id in self._presumed

    async def withdraw_presumption(self, entry: Entry) -> bool:
        """It holds only while the caller waits. Gives whether the entry is unsettled again."""
        if entry.id not in self._presumed or self._limiter.is_awaited(entry):
            return False
        await self._outbox.write(lambda edits: edits.revise(entry, entry._replace(active_namespace=None)))
        self._presumed.remove(entry.id)
        return True

    def _waiting_since(self) -> float:
        """No caller from before this time still waits."""
        return self._now() - self._deadline

    async def is_unsettled(self, entry: Entry) -> bool:
        return _is_unasked(entry) and await self._outbox.read(partial(follows_active, entry=entry))

    async def learn(self, credential_id: bytes, credential: Headers) -> None:
        """Ask DuckBrain, and settle the entries made so far. Raises `RetryLater` or `OutboxError`."""
        until_id = await self._outbox.read(lambda queries: queries.last_id())
        if self._limiter.is_scarce(credential_id) and monotonic() - self._learnt_at <= _FRESH_IF_SCARCE:
            presume = partial(_presume, name=self._name, until_id=until_id, since=self._waiting_since)
            self._presumed.extend(await self._outbox.write(presume, synced=False))
            if not await self._outbox.read(partial(_unsettled, until_id=until_id)):
                return
        known = await self._readers.namespaces(credential_id, credential)
        if known:
            self._name, self._learnt_at = known.active, monotonic()
            note = partial(note_active, name=known.active, until_id=until_id, since=self._waiting_since)
        else:
            note = partial(_note_untold, credential_id=credential_id, until_id=until_id)
        await self._outbox.write(note, synced=False)  # the send that follows is synced
