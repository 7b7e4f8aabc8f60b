"""The way in for a process that stays beside `serve`, or in its place: the MCP bridge and the Python API."""

from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, aclosing, asynccontextmanager, suppress
from functools import partial
from pathlib import Path

from outbox.edits import Edits
from outbox.entry import Entry, Headers, Operation, Request
from outbox.errors import OutboxError
from proxy.delivery.binding import Served, bind_for_command, check_bound
from proxy.delivery.desk import Desk
from proxy.delivery.handover import Handover
from proxy.delivery.policy import Policy
from proxy.delivery.refusals import as_refusal, keep_refusal
from proxy.delivery.repeats import KeyReused
from proxy.delivery.submission import Outcome, Parcel, Submission
from proxy.duckbrain.address import Address, parse_address
from proxy.duckbrain.body import Refusal
from proxy.duckbrain.client import Client
from proxy.duckbrain.write import well_formed


class RefusedHere(Refusal):
    """The proxy's own refusal. `entry` is the rejected one that keeps the body, if that could be kept."""

    def __init__(self, refusal: Refusal, entry: Entry | None) -> None:
        super().__init__(refusal.status, refusal.code, well_formed(str(refusal)))
        self.entry = entry


class Resident(Handover):
    """Made by `open_resident`. It guards and delivers with the settings that `serve` last had."""

    def __init__(
        self, path: Path, upstream: Address | None, *, upstream_host: str | None, secret: bytes | None
    ) -> None:
        super().__init__(path, None, Policy(), secret=secret)
        self._upstream = upstream
        self._upstream_host = upstream_host
        self._served: Served | None = None
        self._clients: list[Client] = []

    async def aclose(self) -> None:
        try:
            await super().aclose()
        finally:
            for client in self._clients:
                await client.aclose()

    async def client(self) -> Client | None:
        """For requests that go straight to DuckBrain. None until it is known where that is."""
        await self._desk()
        return self._client

    @asynccontextmanager
    async def take(
        self,
        request: Request,
        *,
        credential: Headers = (),
        operation: Operation = Operation.CREATE,
        idempotency_key: str | None = None,
        if_absent: bool = False,
        within: float | None = None,
        is_patient: bool = False,
        call_id: str | None = None,
    ) -> AsyncIterator[Outcome]:
        """Guard a request and `submit` it, as `serve` does. Answer the caller inside the block.

        Raises `RefusedHere` or `OutboxError`. A replace or a remove can also raise `NotStarted` and
        `Unprotected`.
        """
        desk, policy = await self._desk(), self.policy
        within = policy.deadline if within is None else within
        async with AsyncExitStack() as stack:
            try:
                parse = partial(Parcel.guarded, request, max_body=policy.max_body, operation=operation)
                parcel = await desk.guard.parse(parse, credential)
                submission = Submission(
                    parcel=parcel,
                    credential=credential,
                    idempotency_key=idempotency_key,
                    if_absent=if_absent,
                    call_id=call_id,
                )
                try:
                    outcome = await stack.enter_async_context(
                        self.submit(submission, within=within, is_patient=is_patient)
                    )
                except KeyReused as error:
                    raise as_refusal(error, parcel.write) from None
            except Refusal as refusal:
                entry = None
                with suppress(OutboxError):  # the refusal stands, whether or not the body is kept
                    entry = await keep_refusal(
                        desk, refusal, request, credential, if_absent=if_absent, operation=operation
                    )
                raise RefusedHere(refusal, entry) from None
            yield outcome

    @property
    def desks(self) -> list[Desk]:
        """Those that may have taken a call of this process."""
        return [courier.desk for courier in (self._courier, self._passive) if courier]

    def _may_drive(self) -> bool:
        return True

    def _bind(self, edits: Edits) -> None:
        if self._upstream:
            bind_for_command(edits, upstream=str(self._upstream), outbox=self._path)

    def _take_up(self, served: Served) -> None:
        if self._upstream:
            check_bound(served.upstream, upstream=str(self._upstream), outbox=self._path)
        if served == self._served:
            return
        self._served, self.policy, self._passive = served, served.policy, None
        if served.upstream:
            host = self._upstream_host or served.upstream_host
            self._client = Client(
                parse_address(served.upstream), timeout=self.policy.upstream_timeout, host=host
            )
            self._clients.append(self._client)


@asynccontextmanager
async def open_resident(
    path: Path,
    upstream: Address | None = None,
    *,
    upstream_host: str | None = None,
    secret: bytes | None = None,
) -> AsyncIterator[Resident]:
    """Open the outbox, or make it, and deliver its entries whenever no other process does.

    Without `upstream`, DuckBrain is where the outbox says. If it does not say, writes wait for a `serve`.
    Raises `OutboxError`, which is `WrongUpstream` if the outbox belongs to another DuckBrain.
    """
    async with aclosing(Resident(path, upstream, upstream_host=upstream_host, secret=secret)) as resident:
        await resident.client()
        yield resident
