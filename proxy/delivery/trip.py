"""The bookkeeping of one delivery: it keeps the entry on disk, the log and the waiting callers in step."""

import asyncio
from collections.abc import Callable
from functools import partial

import structlog

from outbox.edits import Edits
from outbox.entry import Entry, Headers, Receipt
from outbox.errors import OutboxError, Stale
from outbox.queries import Queries
from outbox.states import Move, State
from outbox.store import Outbox
from proxy.delivery import rewrites
from proxy.delivery.dispatch import Delivery
from proxy.delivery.holds import PAUSED, Held
from proxy.delivery.link import LONGEST_REST
from proxy.delivery.metrics import Metrics
from proxy.delivery.pacing import key_of
from proxy.delivery.steps import Progress
from proxy.delivery.submission import Parcel

log = structlog.get_logger()

OUTBOX_RETRY = 0.5


def tell_outcome(metrics: Metrics, entry: Entry, outcome: str | None = None, **more: object) -> None:
    """Count a write's outcome, and log its one line. That has no content and no credential."""
    metrics.writes.labels(outcome or entry.state).inc()
    level = {State.CONFIRMED: log.info, State.PARKED: log.error}.get(entry.state, log.warning)
    known = {"memory_id": entry.memory_id, "attempts": entry.attempts, "cause": entry.cause}
    level(
        f"write.{outcome or entry.state}",
        entry=entry.id,
        namespace=entry.namespace or None,
        key=entry.key[:200] or None,
        **{name: value for name, value in known.items() if value},
        **more,
    )


class Trip:
    entry: Entry

    def __init__(
        self, outbox: Outbox, delivery: Delivery, metrics: Metrics, *, now: Callable[[], float]
    ) -> None:
        self.delivery = delivery
        self.progress = Progress()
        self._outbox = outbox
        self._metrics = metrics
        self._now = now
        self._may_go = False
        self._version = 0
        self._next: list[Entry] | None = None

    async def goes_on(self) -> bool:
        """Whether there is a step to take. A pending entry has none until its turn comes."""
        delivery = self.delivery
        if delivery.is_fresh and delivery.entry:
            delivery.is_fresh, self._may_go = False, True
            self._see(delivery.entry)
        elif delivery.again or not self._may_go:
            delivery.again = self._may_go = False
            entry, is_head = await self._outbox.read(self._load)
            if entry is None:  # finished and pruned
                return False
            if entry.version != self._version:
                self.progress = Progress()
            self._see(entry)
            self._may_go = is_head or entry.state is not State.PENDING
        return self._may_go and self.entry.is_open

    def _load(self, queries: Queries) -> tuple[Entry | None, bool]:
        entry = queries.entry(self.delivery.entry_id)
        if entry and entry.state is State.CONFIRMED:
            self.delivery.answer = queries.receipt(entry.id)
        return entry, entry is not None and queries.is_head(entry)

    async def next_in_queue(self) -> list[Entry]:
        """The entries of its key whose turn it is, now that this one has ended or has to wait."""
        if self._next is None and (entry := self.delivery.entry):
            return await self._outbox.read(lambda queries: queries.heads(*key_of(entry)))
        return self._next or []

    def credential(self) -> Headers:
        """Raises `Unsealable`."""
        return self._outbox.sealer.unseal(self.entry.sealed, context=self.entry.fingerprint)

    async def parcel(self) -> Parcel:
        if self.delivery.parcel is None:
            request = await self._outbox.read(partial(Queries.request, entry_id=self.entry.id))
            self.delivery.parcel = Parcel.of(request)
        return self.delivery.parcel

    async def mark_sent(self, active_namespace: str | None) -> None:
        """Unlike other moves it is not tried again, since its turn is worth more to another entry."""

        def change(edits: Edits) -> Entry:
            if edits.is_paused():  # asked here, so that no POST starts once `pause` has returned
                raise Held(PAUSED, LONGEST_REST)
            if rewrites.is_conditional(self.entry):
                rewrites.check(edits, self.entry.restores, rewrite_id=self.entry.id)
            entry = self.entry
            if active_namespace != entry.active_namespace:
                entry = edits.revise(entry, entry._replace(active_namespace=active_namespace))
            return edits.move(entry, Move.SEND, at=self._now())

        self._see(await self._outbox.write(change))
        self._metrics.moved(Move.SEND, self.entry)
        self.progress = Progress()

    async def move(
        self,
        move: Move,
        cause: str | None = None,
        *,
        status: int | None = None,
        memory_id: str | None = None,
        namespace: str | None = None,
        due_at: float | None = None,
        stored_at: float | None = None,
        receipt: Receipt | None = None,
        then_park: bool = False,
    ) -> None:
        """Make a move, and keep `receipt` as the answer for callers. Raises `Stale`.

        `then_park` parks in the same commit, so that a retry resumes from what the move has established.
        """
        before = self.entry

        def change(edits: Edits) -> Entry:
            entry = edits.move(
                before,
                move,
                at=self._now(),
                cause=cause,
                status=status,
                memory_id=memory_id,
                namespace=namespace,
                due_at=due_at,
                stored_at=stored_at,
            )
            if then_park:
                entry = edits.move(entry, Move.PARK, at=entry.updated_at, cause=cause)
            if receipt:
                edits.keep_receipt(entry, receipt)
            # Where the active namespace took a write says nothing of where DuckBrain's default is.
            if move is Move.ACCEPT and entry.body_namespace is not None and entry.active_namespace is None:
                edits.keep_landing(entry.body_namespace, entry.namespace)
            if entry.state is State.CONFIRMED:
                self.delivery.answer = receipt or edits.receipt(entry.id)
                self._next = edits.heads(*key_of(entry))  # asked here, to spare the usual case a read
            return entry

        try:
            entry = await self._insist(change)
        except Stale:
            self._next = None
            if memory_id:  # an operator got in between, and the history must still show what DuckBrain did
                await self._insist(partial(self._note_late, memory_id=memory_id, status=status))
            raise
        self.progress = Progress()
        self._see(entry)
        self._metrics.moved(move, entry)
        if not entry.is_open:
            tell_outcome(self._metrics, entry, seconds=round(entry.updated_at - entry.created_at, 3))

    async def explain(self, cause: str, status: int | None = None) -> None:
        if cause != self.entry.cause:
            change = partial(Edits.explain, entry=self.entry, cause=cause, at=self._now(), status=status)
            self._see(await self._outbox.write(change))

    def _note_late(self, edits: Edits, *, memory_id: str, status: int | None) -> Entry:
        entry = edits.entry(self.entry.id)
        if entry is None:  # discarded and pruned
            return self.entry
        if entry.state is State.DISCARDED:  # so that no other entry adopts the record, and `show` finds it
            entry = edits.revise(entry, entry._replace(memory_id=memory_id))
        edits.note(
            entry, "late_reply", at=self._now(), status=status, cause=f"DuckBrain gave the id {memory_id}"
        )
        return entry

    async def _insist(self, change: Callable[[Edits], Entry]) -> Entry:
        """Outlast a full disk: what DuckBrain said is held only here until it is saved."""
        while True:
            try:
                return await self._outbox.write(change)
            except OutboxError as error:
                self.note_trouble(error)
                await asyncio.sleep(OUTBOX_RETRY)

    def note_trouble(self, error: OutboxError) -> None:
        if self.delivery.trouble is None:
            log.error("delivery.held", entry=self.delivery.entry_id, cause=str(error))
        self.delivery.trouble = str(error)

    def _see(self, entry: Entry) -> None:
        self.entry, self._version = entry, entry.version
        self.delivery.trouble = None
        self.delivery.see(entry)
