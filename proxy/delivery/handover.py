"""Has a command's entries delivered by whoever drives the outbox.

If nobody does, the command takes the driver lock and uses a courier of its own. Otherwise it records the
entry for the running driver and watches it, and takes over should that driver go.
"""

import asyncio
import time
from contextlib import AsyncExitStack, suppress
from functools import partial
from pathlib import Path

from outbox.edits import Edits
from outbox.entry import Entry
from outbox.errors import OutboxError, explained, unusable
from outbox.locks import DriverBusy, driver_lock, has_driver
from outbox.queries import Queries
from outbox.states import Move, State
from outbox.store import Outbox, open_outbox
from proxy.delivery.binding import bind_for_command
from proxy.delivery.courier import Courier
from proxy.delivery.dispatch import lane_of
from proxy.delivery.driver import drive
from proxy.delivery.holds import monotonic
from proxy.delivery.policy import Policy
from proxy.delivery.repeats import Admitted, Checked, Doubt, admit
from proxy.delivery.submission import Submission
from proxy.duckbrain.client import Client

_POLL = 0.05
_STOP_GRACE = 2.0


class Handover:
    """Opens the outbox, or makes it, only when the first entry needs it. Its methods raise `OutboxError`.

    Without `client` it never drives, for a command that knows only the proxy's address.
    """

    def __init__(
        self, path: Path, client: Client | None, policy: Policy, *, secret: bytes | None = None
    ) -> None:
        self._path = path
        self._client = client
        self._policy = policy
        self._secret = secret
        self._stack = AsyncExitStack()
        self._starting = asyncio.Lock()
        self._outbox: Outbox | None = None
        self._courier: Courier | None = None

    @classmethod
    def within_driver(cls, outbox: Outbox, courier: Courier, policy: Policy) -> "Handover":
        """For code that runs in the driver's own process."""
        handover = cls(outbox.path, None, policy)
        handover._outbox, handover._courier = outbox, courier
        return handover

    async def aclose(self) -> None:
        await self._stack.aclose()

    async def deliver(self, submission: Submission, *, within: float) -> Entry:
        """The write's entry, once it is no longer open or `within` seconds are over."""
        outbox = await self._ready()
        if self._courier:
            async with self._courier.submit(submission, within=within) as outcome:
                return outcome.entry
        admitted = await outbox.write(
            partial(self._admit, submission, submission.draft(outbox.sealer, at=time.time()))
        )
        entry = await self._follow(admitted.entry, within)
        if entry.state is State.CONFIRMED:
            with suppress(OutboxError):  # the credit then merely lasts its day
                await outbox.write(partial(Edits.drop_credit, credit=admitted.credit))
        return entry

    async def resume(self, entry: Entry, *, attempts: int, within: float) -> Entry:
        """Like `deliver`, for a recorded entry. A parked one is retried, with `attempts` more."""

        def revive(edits: Edits) -> Entry:
            current = edits.entry(entry.id) or entry
            if current.state is not State.PARKED:
                return current
            return edits.move(edits.allow(current, attempts=attempts), Move.RETRY, at=time.time())

        outbox = await self._ready()
        with explained(self._path):
            is_driven = self._client or self._courier or has_driver(self._path)
        if not is_driven:
            raise unusable(
                self._path, "it holds an unfinished write, and is not the outbox of the proxy at --api"
            )
        return await self._follow(await outbox.write(revive), within)

    def _admit(self, submission: Submission, draft: Entry, edits: Edits) -> Admitted:
        self._bind(edits)
        checked = None
        while True:
            result = admit(edits, draft, submission.parcel.request, may_send=False, checked=checked)
            if not isinstance(result, Doubt):
                return result
            checked = Checked(result.entry, None)  # only the driver may ask DuckBrain

    def _bind(self, edits: Edits) -> None:
        if self._client:
            bind_for_command(edits, upstream=str(self._client.address), outbox=self._path)

    async def _follow(self, entry: Entry, within: float) -> Entry:
        deadline, is_dispatched = monotonic() + within, False
        while entry.is_open and monotonic() < deadline:
            outbox = await self._ready()
            if self._courier and not is_dispatched:  # the sweeper notices only other connections' changes
                self._courier.dispatcher.start(entry.id, lane_of(entry))
                is_dispatched = True
            await asyncio.sleep(_POLL)
            current = await outbox.read(partial(Queries.entry, entry_id=entry.id))
            if current is None:
                raise unusable(self._path, f"entry {entry.id} was pruned before its outcome could be read")
            entry = current
        return entry

    async def _ready(self) -> Outbox:
        async with self._starting:
            if self._outbox is None:
                outbox = await self._stack.enter_async_context(open_outbox(self._path, secret=self._secret))
                await outbox.write(self._bind)
                self._outbox = outbox
            if self._client and not self._courier:
                with suppress(DriverBusy), explained(self._path):
                    if not has_driver(self._path):
                        await self._take_over(self._outbox, self._client)
            return self._outbox

    async def _take_over(self, outbox: Outbox, client: Client) -> None:
        async with AsyncExitStack() as stack:
            stack.enter_context(driver_lock(self._path))
            await outbox.write(self._bind)  # a server may have rebound it since
            driver = await stack.enter_async_context(drive(outbox, client, self._policy))
            stack.push_async_callback(driver.stop, grace=_STOP_GRACE)
            self._courier = driver.courier
            self._stack.push_async_exit(stack.pop_all())
