"""Takes writes in outside `serve`, and has them delivered by whoever drives the outbox.

If nobody does, this process drives, until a `serve` starts. Otherwise it records the entry for the running
driver and watches it, and takes over should that driver go. A caller's wait outlasts any such change.
"""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, aclosing, asynccontextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from random import Random

from outbox.causes import Cause, Code
from outbox.edits import Edits
from outbox.entry import Entry
from outbox.errors import OutboxError, explained, unusable
from outbox.locks import has_driver
from outbox.queries import Queries
from outbox.states import Move, State
from outbox.store import Outbox, open_outbox
from outbox.waiters import Waiters
from proxy.delivery.binding import Served, bind_for_command, check_bound, served_with
from proxy.delivery.courier import Courier
from proxy.delivery.desk import Desk
from proxy.delivery.dispatch import lane_of
from proxy.delivery.holds import PAUSED, monotonic
from proxy.delivery.link import Link
from proxy.delivery.policy import Policy
from proxy.delivery.protocol import not_carried_out
from proxy.delivery.recorder import last_start
from proxy.delivery.repeats import Admitted
from proxy.delivery.standby import Standby
from proxy.delivery.submission import Outcome, Submission
from proxy.duckbrain.client import Client, NoReply
from proxy.duckbrain.replies import Reply

_POLL = 0.02
UNKNOWN_UPSTREAM = "it is not known where DuckBrain is; start `duckbrain-proxy serve`"


class _NoClient(Client):
    """To a process that knows no address for it, DuckBrain is down."""

    def __init__(self) -> None:
        pass

    async def request(self, *_: object, **__: object) -> Reply:
        raise NoReply(UNKNOWN_UPSTREAM, sent=False, code=Code.UNREACHABLE)


class Handover:
    """Opens the outbox, or makes it, only when the first entry needs it. Its methods raise `OutboxError`.

    Without `client` it never drives, for a command that knows only the proxy's address.
    """

    def __init__(
        self, path: Path, client: Client | None, policy: Policy, *, secret: bytes | None = None
    ) -> None:
        self.policy = policy
        self._path = path
        self._client = client
        self._secret = secret
        self._stack = AsyncExitStack()
        self._starting = asyncio.Lock()
        self._outbox: Outbox | None = None
        self._standby: Standby | None = None
        self._own_courier: Courier | None = None
        # One that sends nothing. Its desk records writes while another process drives.
        self._passive: Courier | None = None

    @classmethod
    def within_driver(cls, outbox: Outbox, courier: Courier, policy: Policy) -> "Handover":
        """For code that runs in the driver's own process."""
        handover = cls(outbox.path, None, policy)
        handover._outbox, handover._own_courier = outbox, courier
        return handover

    async def aclose(self) -> None:
        await self._stack.aclose()

    @property
    def _courier(self) -> Courier | None:
        """While this process drives."""
        return self._standby.courier if self._standby else self._own_courier

    @asynccontextmanager
    async def submit(
        self, submission: Submission, *, within: float, is_patient: bool = False
    ) -> AsyncIterator[Outcome]:
        """As `Courier.submit`, whoever drives. A patient caller waits even in a lasting outage or a pause."""
        if self._own_courier:
            async with self._own_courier.submit(submission, within=within) as outcome:
                yield outcome
            return
        deadline, is_told = monotonic() + within, False
        awaited = replace(submission, awaited_until=time.time() + last_start(deadline) - monotonic())
        desk = await self._desk()
        recording = asyncio.create_task(desk.record(awaited, deadline=deadline))
        desk.see_through(recording)
        try:
            admitted = await asyncio.shield(recording)
            with desk.waiting(admitted):
                outcome = await self._outcome(admitted, deadline, is_patient=is_patient)
                yield outcome
                if is_told := outcome.entry.state is State.CONFIRMED:
                    desk.settle(admitted)
        finally:
            if recording.done():
                self._leave(desk, recording, is_told=is_told)
            else:
                recording.add_done_callback(partial(self._leave, desk, is_told=False))

    async def deliver(self, submission: Submission, *, within: float) -> Entry:
        """The write's entry, once it is no longer open or `within` seconds are over."""
        async with self.submit(submission, within=within) as outcome:
            return outcome.entry

    async def resume(self, entry: Entry, *, attempts: int, within: float) -> Entry:
        """Like `deliver`, for a recorded entry. A parked one is retried, with `attempts` more."""

        def revive(edits: Edits) -> Entry:
            current = edits.entry(entry.id) or entry
            if current.state is not State.PARKED:
                return current
            return edits.move(edits.allow(current, attempts=attempts), Move.RETRY, at=time.time())

        outbox = await self.ready()
        with explained(self._path):
            is_driven = self._client or self._courier or has_driver(self._path)
        if not is_driven:
            raise unusable(
                self._path, "it holds an unfinished write, and is not the outbox of the proxy at --api"
            )
        entry, deadline, courier = await outbox.write(revive), monotonic() + within, None
        while entry.is_open and monotonic() < deadline:
            # The sweeper notices only other connections' changes.
            if courier is not self._courier and (courier := self._courier):
                courier.dispatcher.start(entry.id, lane_of(entry))
            entry = await self._poll(entry)
        return entry

    async def ready(self) -> Outbox:
        """Open the outbox, and drive it if nobody does."""
        async with self._starting:
            if self._outbox is None:
                outbox = await self._stack.enter_async_context(open_outbox(self._path, secret=self._secret))
                await outbox.write(self._bind)
                self._outbox = outbox
                if self._may_drive():
                    self._standby = await self._stack.enter_async_context(
                        aclosing(Standby(outbox, self._connect))
                    )
        if self._standby:
            with suppress(_Unbound):
                await self._standby.take_over()
        return self._outbox

    # Where DuckBrain is. `Resident` learns that from the outbox.

    def _may_drive(self) -> bool:
        return self._client is not None

    def _bind(self, edits: Edits) -> None:
        if self._client:
            bind_for_command(edits, upstream=str(self._client.address), outbox=self._path)

    def _take_up(self, served: Served) -> None:
        """Act on what the outbox says now. A server may have rebound it since it was opened."""
        if self._client:
            check_bound(served.upstream, upstream=str(self._client.address), outbox=self._path)

    async def _connect(self) -> tuple[Client, Policy]:
        assert self._outbox
        self._take_up(await self._outbox.read(served_with))
        if self._client is None:
            raise _Unbound
        return self._client, self.policy

    # Taking in

    async def _desk(self) -> Desk:
        outbox = await self.ready()
        if self._courier:
            return self._courier.desk
        served, paused = await outbox.read(lambda queries: (served_with(queries), queries.is_paused()))
        self._take_up(served)
        if self._passive is None:
            link = Link(self._client or _NoClient())
            link.pacer.stop_sending()
            self._passive = Courier(outbox, link, self.policy, now=time.time, random=Random())
            self._passive.unsubscribe()
            self._passive.dispatcher.stopped = True
            self._stack.push_async_callback(self._passive.readers.close)
            self._stack.push_async_callback(self._passive.desk.finish)
        # No sweeper or probe keeps these up to date.
        self._passive.link.set_paused(paused)
        self._passive.link.outage = None
        return self._passive.desk

    def _leave(self, desk: Desk, recording: "asyncio.Task[Admitted]", *, is_told: bool) -> None:
        if recording.cancelled() or recording.exception():
            return
        admitted = recording.result()
        if not is_told:
            desk.leave_credit(admitted)
        desk.write_lazily(lambda edits: Waiters(edits).remove(admitted.credit))
        if self._courier:
            self._courier.progressed.fire()

    # Waiting

    async def _outcome(self, admitted: Admitted, deadline: float, *, is_patient: bool) -> Outcome:
        entry = admitted.entry
        try:
            while entry.is_open and monotonic() < deadline:
                if courier := self._courier:
                    with courier.desk.waiting(admitted._replace(entry=entry)) as delivery:
                        if is_patient:
                            with suppress(TimeoutError):
                                async with asyncio.timeout_at(deadline):
                                    await delivery.ended.wait()
                        outcome = await courier.desk.outcome(delivery, deadline=deadline)
                    if outcome.answer or (outcome.entry.is_open and courier is self._courier):
                        return outcome
                    entry = delivery.entry or entry
                else:
                    entry = await self._poll(entry)
            assert self._outbox
            if entry.removes and entry.state is State.PENDING:
                entry = await self._outbox.write(partial(_give_up_change, entry=entry))
            return await self._outbox.read(partial(self._as_saved, entry=entry))
        except _Pruned:
            raise
        except OutboxError as error:  # to raise it would tell the caller that nothing was recorded
            cause = Cause(Code.OUTBOX_FAILED, str(error))
            return Outcome(admitted.entry._replace(state=State.UNKNOWN, cause=cause))

    async def _poll(self, entry: Entry) -> Entry:
        assert self._outbox
        await asyncio.sleep(_POLL)
        current = await self._outbox.read(partial(Queries.entry, entry_id=entry.id))
        if current is None:
            why = f"entry {entry.id} was pruned before its outcome could be read"
            raise _Pruned(*unusable(self._path, why).args)
        return current

    def _as_saved(self, queries: Queries, entry: Entry) -> Outcome:
        is_refused = entry.cause_code in (Code.REFUSED, Code.CREDENTIAL_REFUSED)
        if entry.state is State.CONFIRMED or (entry.state is State.REJECTED and is_refused):
            return Outcome(entry, queries.receipt(entry.id))
        if entry.is_open and queries.is_paused():
            entry = entry._replace(cause=PAUSED)
        elif entry.is_open and not has_driver(self._path) and self._client is None:
            entry = entry._replace(cause=Cause(Code.UNREACHABLE, UNKNOWN_UPSTREAM))
        cause = entry.cause or (Cause(Code.WAITING, "waiting for its delivery") if entry.is_open else None)
        return Outcome(entry._replace(cause=cause), throttled=entry.cause_code is Code.THROTTLED)


class _Unbound(OutboxError):
    """There is no DuckBrain to drive the outbox to."""


class _Pruned(OutboxError):
    pass


def _give_up_change(edits: Edits, entry: Entry) -> Entry:
    """The driver would reject it too, but only in its turn, and its caller is to learn of that now."""
    entry, at = edits.entry(entry.id) or entry, time.time()
    is_unsent = entry.removes and entry.state is State.PENDING and entry.first_sent_at is None
    if not is_unsent or Waiters(edits).time_left(entry.id, at=at):
        return entry
    return edits.move(
        entry, Move.REJECT, at=at, cause=not_carried_out(entry.cause or "it did not get its turn")
    )
