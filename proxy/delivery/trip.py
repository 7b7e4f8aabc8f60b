"""The courier's bookkeeping for one delivery. It reads the entry and commits its moves."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import TypeVar

from outbox import clock
from outbox.causes import Cause, Code
from outbox.edits import Edits
from outbox.entry import Entry, Headers, Receipt
from outbox.errors import OutboxError, Stale
from outbox.queries import Queries
from outbox.states import Move, State
from outbox.store import Outbox
from outbox.targets import secrets_of
from outbox.waiters import Waiters
from proxy.delivery import repeats, rewrites
from proxy.delivery.dispatch import Delivery
from proxy.delivery.holds import PAUSED, Held, monotonic
from proxy.delivery.lines import IS_NOVEMBER
from proxy.delivery.link import LONGEST_REST
from proxy.delivery.logs import log
from proxy.delivery.metrics import Metrics
from proxy.delivery.pacing import key_of
from proxy.delivery.protocol import Commit, Due
from proxy.delivery.readback import Reading, secrets_in
from proxy.delivery.submission import Parcel

T = TypeVar("T")

OUTBOX_RETRY = 0.5
BY_TRIP = "courier"


def tell_outcome(metrics: Metrics, entry: Entry, outcome: str | None = None, **more: object) -> None:
    """Count a write's outcome, and log its one line. That has no content and no credential."""
    metrics.writes.labels(outcome or entry.state).inc()
    level = {State.CONFIRMED: log.info, State.PARKED: log.error}.get(entry.state, log.warning)
    known = {
        "memory_id": entry.memory_id,
        "attempts": entry.attempts,
        "cause": entry.cause,
        "cause_code": entry.cause_code,
    }
    level(
        f"write.{outcome or entry.state}",
        entry=entry.id,
        namespace=entry.namespace or None,
        key=entry.key[:200] or None,
        **{name: value for name, value in known.items() if value},
        **more,
    )


def _without(secrets: list[str], refusal: Receipt) -> Receipt:
    """A refusal can quote the credential, which must not reach the disk in the clear."""
    body = refusal.body
    for secret in secrets:
        body = body.replace(secret.encode(errors="surrogateescape"), b"***")
    kept = tuple(pair for pair in refusal.headers if pair[0].lower() == "content-type")
    return Receipt(refusal.status, kept, body)


class Trip:
    entry: Entry

    def __init__(
        self, outbox: Outbox, delivery: Delivery, metrics: Metrics, *, now: Callable[[], float]
    ) -> None:
        self.delivery = delivery
        # The read-back that was begun while the id was being saved.
        self.reading: Reading | None = None
        # Read before each step, since a trouble can end while its cause is being saved.
        self.recoveries = 0
        self._outbox = outbox
        self._now = now
        self._is_head: bool | None = None
        self._version = -1
        self._offset = clock.offset()
        self._next: list[Entry] | None = None
        # When this trip made the entry's first send, on the event loop's clock.
        self._first_sent: float | None = None

    async def due(self) -> Due | None:
        """The entry as it stands, read again only if it may have changed. None if it has been pruned."""
        delivery, version = self.delivery, self._version
        if delivery.is_fresh and delivery.entry:
            delivery.is_fresh, self._is_head = False, True
            self._see(delivery.entry)
        elif delivery.again or not self._is_head:
            delivery.again, self._is_head = False, None
            entry, is_head = await self._outbox.read(self._load)
            if entry is None:
                return None
            asked = monotonic()  # or a slow read would move `start_by` past the desk's timer for it
            if entry.removes and (left := await self._outbox.read(partial(self._time_left, at=self._now()))):
                delivery.start_by = max(delivery.start_by, asked + left)
            self._is_head = is_head
            self._see(entry)
        if abs(clock.offset() - self._offset) >= clock.LEAST_STEP:  # its due time has moved with the clock
            self._offset, delivery.again = clock.offset(), True
            self._version = version  # or a change that has just been read would pass for none
            return await self.due()
        is_changed = version != self._version
        if is_changed:
            self.reading = None
        time_to_start = delivery.start_by - monotonic()
        return Due(
            self.entry, self._now(), bool(self._is_head), is_changed, bool(delivery.turn), time_to_start
        )

    async def goes_on(self) -> bool:
        """Whether there is a step to take. A pending entry has none until its turn comes."""
        due = await self.due()
        return due is not None and due.is_head and due.entry.is_open

    def _load(self, queries: Queries) -> tuple[Entry | None, bool]:
        entry = queries.entry(self.delivery.entry_id)
        return entry, entry is not None and (entry.state is not State.PENDING or queries.is_head(entry))

    def _time_left(self, queries: Queries, at: float | None = None) -> float:
        return Waiters(queries).time_left(self.delivery.entry_id, at=at or self._now())

    async def is_awaited_elsewhere(self) -> bool:
        with suppress(OutboxError):  # the reply must not be lost over it
            return await self._outbox.read(self._time_left) > 0
        return False

    async def next_in_queue(self) -> list[Entry]:
        """The entries of its key whose turn it is, now that this one has ended or has to wait."""
        if self._next is None and (entry := self.delivery.entry):
            return await self._outbox.read(lambda queries: queries.heads(*key_of(entry)))
        return self._next or []

    def credential(self) -> Headers:
        """Raises `Unsealable`."""
        return self._outbox.sealer.unseal(self.entry.sealed, context=self.entry.fingerprint)

    def sealed_target(self) -> str:
        """The caller's target, if its query had more than the outbox keeps in the clear. Raises as above."""
        return self._outbox.sealer.unseal_target(self.entry.sealed, context=self.entry.fingerprint)

    def secrets(self) -> list[str]:
        """What DuckBrain's answer might echo, and must not reach the disk or the log."""
        return [*secrets_of(self.sealed_target()), *secrets_in(self.credential())]

    async def parcel(self) -> Parcel:
        if self.delivery.parcel is None:
            self.delivery.parcel = await self._outbox.read(partial(Parcel.stored, entry=self.entry))
        return self.delivery.parcel

    async def mark_sent(self, date: float | None = None) -> None:
        """Unlike other moves it is not tried again, since its turn is worth more to another entry.

        What can stop a send at the last moment is asked in the same transaction. `date` is DuckBrain's time.
        """
        before = self.entry
        sent_date = date if before.first_sent_at is None else before.sent_date

        def change(edits: Edits) -> Entry:
            if edits.is_paused():  # so that no POST starts once `pause` has returned
                raise Held(PAUSED, LONGEST_REST)
            rewrites.check_before_send(edits, before)
            entry = before._replace(sent_date=sent_date)
            return edits.move(
                before if entry == before else edits.revise(before, entry), Move.SEND, at=self._now()
            )

        self._see(await self._outbox.write(change, by=BY_TRIP))

    def note_sending(self) -> None:
        if self.entry.first_sent_at == self.entry.updated_at and self.entry.attempts == 1:
            self._first_sent = monotonic()

    async def anchor(self, date_at: Callable[[float], float | None]) -> None:
        """Date a send that was made before DuckBrain had told its time, as soon as it has."""
        is_undated = self.entry.first_sent_at is not None and self.entry.sent_date is None
        if is_undated and self._first_sent is not None and (date := date_at(self._first_sent)):
            # The monotonic clock stands still while the host is suspended, and DuckBrain's does not.
            by_the_wall = self._now() - (self.entry.first_sent_at or 0)
            date -= max(by_the_wall - (monotonic() - self._first_sent), 0)
            change = partial(Edits.revise, entry=self.entry, revised=self.entry._replace(sent_date=date))
            self._see(await self._outbox.write(change, by=BY_TRIP))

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
        """`commit`, for one move and perhaps a `park` after it."""
        moves = (move, Move.PARK) if then_park else (move,)
        await self.commit(
            Commit(moves, cause, status, memory_id, namespace, stored_at, receipt), due_at=due_at
        )

    async def commit(self, commit: Commit, *, due_at: float | None = None) -> None:
        """Make the moves, and keep the answer for callers. Raises `Stale`."""
        before, answer = self.entry, commit.answer if isinstance(commit.answer, Receipt) else None
        is_refusal = Move.REJECT in commit.moves
        # Before the commit, since the deadline can fall during it, and `rejected` means that it was told.
        if is_refusal:
            self.delivery.refusal = answer
        elif answer:
            self.delivery.answer = answer

        def change(edits: Edits) -> tuple[Entry, list[Entry] | None]:
            at, entry = self._now(), before
            if commit.is_halfway:
                entry = edits.revise(entry, entry._replace(halfway=True))
                if commit.cause and not commit.moves:
                    entry = edits.explain(entry, commit.cause, at=at)
            for move in commit.moves[:1]:
                entry = edits.move(
                    entry,
                    move,
                    at=at,
                    cause=commit.cause,
                    status=commit.status,
                    memory_id=commit.memory_id,
                    namespace=commit.namespace,
                    due_at=due_at,
                    stored_at=commit.stored_at,
                )
            for move in commit.moves[1:]:
                entry = edits.move(entry, move, at=at, cause=commit.cause)
            if answer and not is_refusal:
                edits.keep_receipt(entry, answer)
            elif answer and self._time_left(edits):  # its caller can learn it only from the outbox
                edits.keep_receipt(entry, _without(self.secrets(), answer))
            elif is_refusal:  # that of an earlier attempt must not pass for the refusal
                edits.drop_receipt(entry)
            # Where MCP put a write says nothing of where August's REST routes do.
            is_unnamed = Move.ACCEPT in commit.moves and entry.body_namespace is not None
            if is_unnamed and (entry.active_namespace is None or edits.setting(IS_NOVEMBER)):
                edits.keep_landing(entry.body_namespace or "", entry.namespace)
            if entry.cause_code is Code.READ_DENIED:
                entry = repeats.resume_with_repeat(edits, entry, at=at)
            if entry.state is not State.CONFIRMED:
                return entry, None
            # Asked here, to spare the usual case a read.
            if heads := edits.heads(*key_of(entry)):
                repeats.defer_rest(edits, entry, at=at)
                heads = edits.heads(*key_of(entry))
            return entry, heads

        # If a power cut undoes these, a look finds the record again. They are synced with the next change,
        # which is usually the drop of the caller's credit. No look finds one that is served as `altered`.
        is_plain = commit.moves in ((Move.ACCEPT,), (Move.CONFIRM,)) and not commit.cause
        # Nor is a change sent again if the same power cut took its effect from DuckBrain.
        can_be_found = before.names_namespace and is_plain and not before.removes
        try:
            entry, self._next = await self._insist(
                change, synced=not (can_be_found and self.delivery.callers)
            )
        except Stale:
            # An operator got in between, and the history must still show what DuckBrain did.
            if commit.memory_id:
                await self._insist(partial(self._note_late, memory_id=commit.memory_id, status=commit.status))
            raise
        self._see(entry)

    async def explain(self, cause: str, status: int | None = None) -> None:
        if cause != self.entry.cause:
            change = partial(Edits.explain, entry=self.entry, cause=cause, at=self._now(), status=status)
            self._see(await self._outbox.write(change, by=BY_TRIP))

    def _note_late(self, edits: Edits, *, memory_id: str, status: int | None) -> Entry:
        entry = edits.entry(self.entry.id)
        if entry is None:  # discarded and pruned
            return self.entry
        # So that no other entry adopts the record, and `show` finds it. One may have done so already.
        if entry.state is State.DISCARDED and not edits.owned(entry.namespace, [memory_id]):
            entry = edits.revise(entry, entry._replace(memory_id=memory_id))
        edits.note(
            entry, "late_reply", at=self._now(), status=status, cause=f"DuckBrain gave the id {memory_id}"
        )
        return entry

    async def _insist(self, change: Callable[[Edits], T], *, synced: bool = True) -> T:
        """Outlast a full disk: what DuckBrain said is held only here until it is saved."""
        while True:
            try:
                return await self._outbox.write(change, by=BY_TRIP, synced=synced)
            except OutboxError as error:
                self.note_trouble(error)
                await asyncio.sleep(OUTBOX_RETRY)

    def note_trouble(self, error: OutboxError) -> None:
        if self.delivery.trouble is None:
            log.error("delivery.held", entry=self.delivery.entry_id, cause=str(error))
        self.delivery.trouble = Cause(Code.OUTBOX_FAILED, str(error))

    def _see(self, entry: Entry) -> None:
        self.entry, self._version = entry, entry.version
        self.delivery.trouble = None
        self.delivery.see(entry)
