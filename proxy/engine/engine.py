"""The one way in. HTTP, MCP, the commands, the Python API and the backfills all call `Engine.submit`.

A write takes four steps, and each has a file:

1. `admission.py` checks the request, and records it in the outbox as an *entry*. If nothing stands in the
   way, the same commit marks it as sent.
2. `worker.py` gives the entry a task, which sends it to DuckBrain and reads its *record* back.
3. `protocol.py` decides each step of that task, up to the one that confirms the entry.
4. This file waits for the entry to end, and hands its caller the outcome.

What always holds:

- The caller and the delivery have separate lives. A caller is answered by its deadline, whatever has
  happened by then. The recording and the worker go on if it hangs up.
- Every process can record and wait. Only the *leader*, which holds the outbox's lock, has workers
  (`leader.py`). The others watch the entry in the outbox, and a wait outlasts a change of leader.
- Each request leaves a *retry token* with its entry, which is dropped once the caller has had its success. A
  token that remains marks the next identical request as a retry, and not as a new write (`repeats.py`).

"August" and "November" are the two releases of DuckBrain in use, which differ in many ways.
"""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, aclosing, asynccontextmanager, nullcontext, suppress
from enum import Enum, auto
from functools import partial
from pathlib import Path
from random import Random
from typing import Self

from outbox.edits import Edits
from outbox.entry import Cause, Code, Entry, Headers, Move, Receipt, Request, State
from outbox.files import OutboxError, explained, has_leader, unusable
from outbox.queries import Queries
from outbox.records import BACKFILL
from outbox.retention import Bounds, remember
from outbox.store import Outbox, open_outbox
from proxy.duckbrain.address import Address, bind_for_command, bind_for_serve, check_bound, parse_address
from proxy.duckbrain.client import Client
from proxy.duckbrain.replies import Reply
from proxy.duckbrain.write import Refusal
from proxy.engine import active
from proxy.engine.admission import BY_ADMISSION, Admission, Recorded, Stalled, last_start
from proxy.engine.interface import (
    PAUSED,
    THROTTLED,
    UNKNOWN_UPSTREAM,
    Outcome,
    Policy,
    Refused,
    ServerSettings,
    WriteOptions,
    served_with,
)
from proxy.engine.leader import Leader, Standby, leading
from proxy.engine.protocol import not_carried_out
from proxy.engine.readback import Denied, Readers
from proxy.engine.repeats import RETRY_TOKEN_LIFE, Admitted
from proxy.engine.upstream import Upstream
from proxy.engine.worker import Delivery, Workers
from proxy.metrics import Metrics
from proxy.tasks import Detached, Supervisor, monotonic, shielded

_POLL = 0.02
_MOST_UNHEARD = 1000


class Role(Enum):
    # Leads from start to end.
    SERVER = auto()
    # Leads whenever nobody else does, and yields to a server that starts.
    STANDBY = auto()
    # Never leads. For a command that was given a running proxy's address, and not DuckBrain's.
    FOLLOWER = auto()


class _Pruned(OutboxError):
    pass


class Engine:
    """Made by `run_engine` for the server, and by `open_engine` for every other process."""

    def __init__(
        self,
        outbox: Outbox,
        role: Role,
        client: Client | None,
        policy: Policy,
        *,
        now: Callable[[], float] = time.time,
        random: Random | None = None,
    ) -> None:
        self.outbox = outbox
        self.metrics = Metrics()
        # While this process leads.
        self.leader: Leader | None = None
        self._role = role
        self._now = now
        self._random = random or Random()
        self._detached = Detached()
        # The retry tokens of callers that are still waiting, which no repeat may spend, with their call ids.
        self._held_tokens: dict[int, str | None] = {}
        # The successes that are yet to be passed on, by call id.
        self._unheard: dict[str, Admitted] = {}
        self._connect(client, policy)

    def _connect(self, client: Client | None, policy: Policy) -> None:
        # None while it is not known where DuckBrain is.
        self.client = client
        self.policy = policy
        self.upstream = Upstream(client, self.metrics)
        self.upstream.limiter.is_sending = False
        self._readers = Readers(self.upstream, self.outbox)
        self._admission = Admission(
            self.outbox, self.upstream, self._readers, policy, self._detached, now=self._now
        )

    # Writing

    @asynccontextmanager
    async def submit(
        self, request: Request, options: WriteOptions, deadline: float | None = None
    ) -> AsyncIterator[Outcome]:
        """Record a write, and give its outcome once it has one or the deadline has come.

        Answer the caller inside the block: leaving it without an error means that the caller has heard.
        `deadline` is on the event loop's clock, and by default the policy's.

        Raises `Refused`, or `OutboxError` if the write was not recorded. A PUT or DELETE can also raise
        `NotStarted` and `Unprotected`.
        """
        await self.refresh()
        deadline = monotonic() + self.policy.deadline if deadline is None else deadline
        recording = self._detached.add(self._record(request, options, deadline))
        has_succeeded = False
        try:
            recorded = await shielded(recording)
            admitted = recorded.admitted
            self._held_tokens[admitted.retry_token] = options.call_id
            if options.caller_gone:
                options.caller_gone.add_done_callback(release := partial(self._release_token, admitted))
            try:
                outcome = await self._outcome(admitted.entry, options, deadline)
                yield outcome._replace(warning=recorded.warning)
                if has_succeeded := outcome.entry.state is State.CONFIRMED:
                    self._note_success(admitted, options.call_id)
            finally:
                self._release_token(admitted)
                if options.caller_gone:
                    options.caller_gone.remove_done_callback(release)
        finally:
            if recording.done():
                self._leave(recording, has_succeeded=has_succeeded)
            else:
                recording.add_done_callback(partial(self._leave, has_succeeded=False))

    async def _record(self, request: Request, options: WriteOptions, deadline: float) -> Recorded:
        # A leader in another process learns from the outbox that a caller waits, and for how long.
        waits_until = None if self._role is Role.SERVER else self._now() + last_start(deadline) - monotonic()
        try:
            recorded = await self._admission.admit(request, options, deadline, waits_until)
        except Stalled:
            if self.leader:
                self.leader.sweeper.is_due = True
            raise
        if self.leader:
            self.leader.workers.take(recorded)
        elif recorded.permit:
            recorded.permit.release()
        return recorded

    async def refuse(
        self, refusal: Refusal, request: Request | None, options: WriteOptions, deadline: float
    ) -> Refused:
        """Keep a write that was refused before it got to `submit`. `request` is None if it was too large."""
        return await self._admission.refuse(refusal, request, options, deadline)

    async def resume(self, entry: Entry, *, attempts: int, deadline: float) -> Entry:
        """Wait for a recorded entry to end. A parked one is retried first, with `attempts` more."""

        def revive(edits: Edits) -> Entry:
            current = edits.entry(entry.id) or entry
            if current.state is not State.PARKED:
                return current
            return edits.move(edits.allow(current, attempts=attempts), Move.RETRY, at=self._now())

        await self.refresh()
        path = self.outbox.path
        with explained(path):
            if self._role is Role.FOLLOWER and not has_leader(path):
                raise unusable(
                    path, "it holds an unfinished write, and is not the outbox of the proxy at --api"
                )
        entry, leader = await self.outbox.write(revive), None
        while entry.is_open and monotonic() < deadline:
            # The sweeper notices only the changes of other processes.
            if leader is not self.leader and (leader := self.leader):
                leader.workers.start(entry)
            entry = await self._poll(entry)
        return entry

    # Waiting

    async def _outcome(self, entry: Entry, options: WriteOptions, deadline: float) -> Outcome:
        try:
            while True:
                leader = self.leader
                if leader and (self._role is Role.SERVER or not leader.workers.is_stopped):
                    with leader.workers.awaited(entry, options.caller_gone) as delivery:
                        await self._wait_for_worker(leader.workers, delivery, options, deadline)
                        entry = delivery.entry or entry
                        has_yielded = leader.workers.is_stopped and self._role is not Role.SERVER
                        if delivery.refusal or not (has_yielded and entry.is_open):
                            return await self._outcome_here(entry, delivery, options)
                elif entry.is_open and monotonic() < deadline:
                    entry = await self._poll(entry)
                else:
                    return await self._outcome_elsewhere(entry)
        except _Pruned:
            raise
        except OutboxError as error:  # to raise it would tell the caller that nothing was recorded
            return Outcome(entry._replace(state=State.UNKNOWN, cause=Cause(Code.OUTBOX_FAILED, str(error))))

    async def _wait_for_worker(
        self, workers: Workers, delivery: Delivery, options: WriteOptions, deadline: float
    ) -> None:
        """Not past the deadline, nor at all in a pause or in an outage that has outlasted one deadline."""
        upstream, entry = self.upstream, delivery.entry
        assert entry
        is_hopeless = upstream.down_for() > self.policy.deadline or upstream.looped or upstream.paused
        # A PUT or DELETE is sent only while its caller waits.
        may_yet_start = entry.is_change and entry.state is State.PENDING
        if workers.is_stopped or (is_hopeless and not (may_yet_start or options.is_patient)):
            return
        is_caller = entry.origin != BACKFILL
        with (
            suppress(TimeoutError),
            upstream.limiter.awaited(entry, deadline) if is_caller else nullcontext(),
        ):
            async with asyncio.timeout_at(deadline):
                await delivery.ended.wait()

    async def _outcome_here(self, entry: Entry, delivery: Delivery, options: WriteOptions) -> Outcome:
        """For an entry whose worker is in this process, and so knows more than the outbox says."""
        upstream, limiter = self.upstream, self.upstream.limiter
        if entry.state is State.CONFIRMED:
            return Outcome(entry, delivery.answer or await self.outbox.read(partial(_answer, entry=entry)))
        if delivery.refusal:
            # The deadline can fall while a refusal is being saved, and `rejected` means that it was told.
            return Outcome(entry._replace(state=State.REJECTED), delivery.refusal)
        if entry.state is State.PARKED and options.caller_gone and options.caller_gone.done():
            return Outcome(entry, delivery.unheard_refusal)
        if not entry.is_open:
            is_throttled = entry.is_change and bool(limiter.throttle(entry.credential_id))
            return Outcome(
                entry, await self.outbox.read(partial(_answer, entry=entry)), throttled=is_throttled
            )

        standstill = PAUSED if upstream.paused else upstream.outage
        throttle = 0.0 if standstill else limiter.throttle(entry.credential_id)
        if throttle and entry.origin != BACKFILL:
            limiter.note_turned_away(entry.credential_id)
        cause = delivery.trouble or standstill or (THROTTLED if throttle else entry.cause)
        entry = entry._replace(cause=cause or _plain_wait(entry, delivery))
        self.metrics.tell_outcome(entry, "unconfirmed", state=entry.state.value)
        outcome = Outcome(entry, throttled=bool(throttle), looped=upstream.looped)
        return outcome._replace(retry_after=throttle) if throttle else outcome

    async def _outcome_elsewhere(self, entry: Entry) -> Outcome:
        """For an entry that another process delivers, or none."""
        if entry.is_change and entry.state is State.PENDING:
            entry = await self.outbox.write(partial(_give_up_change, entry=entry, at=self._now()))

        def as_saved(queries: Queries) -> Outcome:
            cause = entry.cause
            if entry.is_open and queries.is_paused():
                cause = PAUSED
            elif entry.is_open and self.client is None and not has_leader(self.outbox.path):
                cause = Cause(Code.UNREACHABLE, UNKNOWN_UPSTREAM)
            elif entry.is_open:
                cause = cause or Cause(Code.WAITING, "waiting for its delivery")
            told = entry._replace(cause=cause)
            return Outcome(told, _answer(queries, entry), throttled=told.cause_code is Code.THROTTLED)

        return await self.outbox.read(as_saved)

    async def _poll(self, entry: Entry) -> Entry:
        await asyncio.sleep(_POLL)
        current = await self.outbox.read(partial(Queries.entry, entry_id=entry.id))
        if current is None:
            why = f"entry {entry.id} was pruned before its outcome could be read"
            raise _Pruned(*unusable(self.outbox.path, why).args)
        return current

    # Retry tokens

    def is_waiting(self, call_id: str) -> bool:
        """Whether this call's write is recorded, and its caller is waiting for the outcome."""
        return call_id in self._held_tokens.values()

    def heard(self, call_id: str) -> None:
        """The success of this call has been passed on."""
        if admitted := self._unheard.pop(call_id, None):
            self._note_success(admitted)

    def _release_token(self, admitted: Admitted, _: object = None) -> None:
        self._held_tokens.pop(admitted.retry_token, None)

    def _note_success(self, admitted: Admitted, call_id: str | None = None) -> None:
        """Drop the request's retry token. Should that not reach the disk, the token merely lasts its day."""
        if call_id:  # this caller may yet die with the answer, and its own caller try again
            self._unheard[call_id] = admitted
            if len(self._unheard) > _MOST_UNHEARD:
                del self._unheard[next(iter(self._unheard))]
            return
        spare = frozenset(self._held_tokens if admitted.is_repeat else ())

        def change(edits: Edits) -> None:
            edits.drop_retry_token(admitted.retry_token)
            if admitted.is_repeat:  # the failed request that it repeats is settled too
                edits.spend_retry_token(admitted.entry, since=self._now() - RETRY_TOKEN_LIFE, spare=spare)

        self._write_lazily(change)

    def _leave(self, recording: "asyncio.Future[Recorded]", *, has_succeeded: bool) -> None:
        """The caller has gone. Without a success its token stays, added to the count of the earlier tries."""
        if recording.cancelled() or recording.exception():
            return
        token = recording.result().admitted.retry_token
        if not has_succeeded:
            self._write_lazily(lambda edits: edits.fold_retry_token(token))
        if self._role is not Role.SERVER:
            self._write_lazily(lambda edits: edits.remove_waiter(token))

    def _write_lazily(self, change: Callable[[Edits], None]) -> None:
        with suppress(OutboxError):
            self._detached.add(self.outbox.write(change, lazily=True, by=BY_ADMISSION))

    # For the rest of the proxy

    @property
    def supervisor(self) -> Supervisor:
        """For the server's background loops."""
        assert self.leader
        return self.leader.supervisor

    async def stop(self, *, grace: float) -> None:
        """Send nothing more, and give what is in flight `grace` seconds. Then callers are answered."""
        if self.leader:
            await self.leader.stop(grace=grace)

    def background_get(self, credential: Headers) -> Callable[[str, int], Awaitable[Reply]]:
        """Reads that give way to callers."""
        credential_id = self.outbox.sealer.identify(credential)
        return partial(self.upstream.get, credential_id, credential, background=True)

    async def learn_active_namespace(self, credential: Headers) -> None:
        """Raises `RetryLater` or `OutboxError`."""
        with suppress(Denied):
            await self._admission.active.learn(self.outbox.sealer.identify(credential), credential)

    async def opened(self) -> Self:
        """For code that takes a function, since a command opens its engine only when it first writes."""
        return self

    def note_switch(self, previous: str, current: str) -> "asyncio.Future[None]":
        """A request that switches the active namespace has passed through. Either name may be unknown: ""."""
        return self.outbox.write(partial(active.note_switch, previous=previous, current=current))

    # Leading

    async def refresh(self) -> None:
        """Act on what other processes have done. Nobody does anything to a server."""

    @asynccontextmanager
    async def _leading(self) -> AsyncIterator[Leader]:
        """Only while this process holds the outbox's lock."""
        workers = Workers(
            self.outbox,
            self.upstream,
            self._readers,
            self._admission.active,
            self.policy,
            now=self._now,
            random=self._random,
        )
        try:
            async with leading(workers) as self.leader:
                yield self.leader
        finally:
            if self._role is not Role.SERVER:  # a server's last callers are answered by its stopped workers
                self.leader = None

    async def aclose(self) -> None:
        await self._detached.finish()
        await self._admission.guard.close()


def _answer(queries: Queries, entry: Entry) -> Receipt | None:
    is_refused = entry.state is State.REJECTED and entry.cause_code in (Code.REFUSED, Code.CREDENTIAL_REFUSED)
    return queries.receipt(entry.id) if entry.state is State.CONFIRMED or is_refused else None


def _plain_wait(entry: Entry, delivery: Delivery) -> Cause:
    if entry.state is State.PENDING:
        what = "its turn" if delivery.task else "an earlier write to its key"
    else:
        what = "the read-back" if entry.state is State.POSTED else "DuckBrain's reply"
    return Cause(Code.WAITING, f"waiting for {what}")


def _give_up_change(edits: Edits, entry: Entry, at: float) -> Entry:
    """The leader would reject it too, but only in its turn, and its caller is to learn of that now."""
    entry = edits.entry(entry.id) or entry
    is_unsent = entry.is_change and entry.state is State.PENDING and entry.first_sent_at is None
    if not is_unsent or edits.time_left(entry.id, at=at):
        return entry
    return edits.move(
        entry, Move.REJECT, at=at, cause=not_carried_out(entry.cause or "it did not get its turn")
    )


@asynccontextmanager
async def run_engine(
    outbox: Outbox,
    client: Client,
    policy: Policy,
    *,
    rebind: bool = False,
    bounds: Bounds | None = None,
    now: Callable[[], float] = time.time,
    random: Random | None = None,
) -> AsyncIterator[Engine]:
    """The server's engine. `outbox` must have been opened with `lead=True`, which takes its lock."""
    await outbox.write(partial(bind_for_serve, upstream=str(client.address), rebind=rebind))
    if bounds:  # only now, so that a start that is refused leaves the bounds as they were
        await outbox.write(partial(remember, bounds=bounds))
    engine = Engine(outbox, Role.SERVER, client, policy, now=now, random=random)
    async with aclosing(engine), engine._leading():
        yield engine


class _BesideServer(Engine):
    """The engine of any other process. A server may start, stop or be given new settings at any time."""

    def __init__(
        self, outbox: Outbox, role: Role, upstream: Address | None, host: str | None, policy: Policy | None
    ) -> None:
        super().__init__(outbox, role, None, policy or Policy())
        self._given = upstream, host, policy
        self._served: ServerSettings | None = None
        self._clients = AsyncExitStack()
        self._standby = Standby(outbox.path, self._may_lead, self._leading) if role is Role.STANDBY else None

    async def refresh(self) -> None:
        if self._standby:
            await self._standby.take_over()
        if not self.leader:
            await self._follow_server()

    async def _may_lead(self) -> bool:
        await self._follow_server()
        return self.client is not None

    async def _follow_server(self) -> None:
        served, is_paused = await self.outbox.read(lambda each: (served_with(each), each.is_paused()))
        upstream, host, policy = self._given
        if upstream:
            check_bound(served.upstream, upstream=str(upstream), outbox=self.outbox.path)
        if self.leader:
            return
        if served != self._served and self._role is Role.STANDBY:
            self._served, policy, client = served, policy or served.policy, None
            if served.upstream:
                address, host = upstream or parse_address(served.upstream), host or served.upstream_host
                client = Client(address, timeout=policy.upstream_timeout, host=host)
                self._clients.push_async_callback(client.aclose)
            self._clients.push_async_callback(self._admission.guard.close)
            self._connect(client, policy)
        # Only a leader has the sweeper and the probe that keep these up to date.
        self.upstream.set_paused(is_paused)
        self.upstream.forget_outage()

    async def aclose(self) -> None:
        async with self._clients:
            if self._standby:
                await self._standby.aclose()
            await super().aclose()


@asynccontextmanager
async def open_engine(
    path: Path,
    upstream: Address | None = None,
    *,
    role: Role = Role.STANDBY,
    policy: Policy | None = None,
    upstream_host: str | None = None,
    secret: bytes | None = None,
) -> AsyncIterator[Engine]:
    """Open the outbox, or make it. What is not given is as `serve` last had it.

    If nothing says where DuckBrain is, writes are recorded and wait for a `serve`. Raises `OutboxError`,
    which is `WrongUpstream` if the outbox belongs to another DuckBrain.
    """
    async with open_outbox(path, secret=secret) as outbox:
        if upstream:
            await outbox.write(partial(bind_for_command, upstream=str(upstream), outbox=path))
        async with aclosing(_BesideServer(outbox, role, upstream, upstream_host, policy)) as engine:
            await engine.refresh()
            yield engine
