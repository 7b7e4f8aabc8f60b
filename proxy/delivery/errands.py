"""A write that a command wants made if its key is free, and how it goes through the outbox."""

from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from outbox.causes import Code
from outbox.entry import Entry, Headers, Request
from outbox.states import State
from proxy.delivery.handover import Handover
from proxy.delivery.policy import Policy
from proxy.delivery.submission import Parcel, Submission
from proxy.duckbrain.body import JSON_TYPE, Refusal
from proxy.duckbrain.write import parse_write, write_target


class Errand(NamedTuple):
    namespace: str
    body: bytes
    origin: str
    # The tick that it narrates, and that tick's other accepted keys.
    tick: int = 0
    rivals: frozenset[str] = frozenset()
    # The keys under which the outbox must hold no real narration, if it is a backfill.
    tick_keys: tuple[str, ...] | None = None

    @property
    def request(self) -> Request:
        return Request(write_target(self.namespace), (JSON_TYPE,), self.body)


class Result(NamedTuple):
    """With neither member, the key or a rival had a record, and nothing was written."""

    memory_id: str | None = None
    error: str | None = None

    @classmethod
    def of(cls, entry: Entry) -> "Result":
        if entry.state is State.CONFIRMED:
            return cls(entry.memory_id)
        if entry.state is State.REJECTED and entry.cause_code is Code.KEY_TAKEN:
            return cls()
        cause = f": {entry.cause}" if entry.cause else ""
        fate = "is not confirmed yet, and stays in the outbox" if entry.is_open else f"is {entry.state}"
        return cls(error=f"entry {entry.id} {fate}{cause}")


class Writer(Protocol):
    """Both raise `OutboxError` if the outbox cannot be used."""

    async def write(self, errand: Errand) -> Result: ...

    async def resume(self, entry: Entry) -> Result:
        """See an earlier errand's open or parked entry through."""
        ...


@dataclass(frozen=True)
class ThroughOutbox:
    """Writes through an outbox on this machine."""

    handover: Handover
    policy: Policy
    attempts: int
    wait: float
    credential: Headers = field(default=(), repr=False)

    async def write(self, errand: Errand) -> Result:
        try:
            write = parse_write(*errand.request, max_body=self.policy.max_body, guard=self.policy.guard)
        except Refusal as refusal:
            return Result(error=f"it cannot be sent: {refusal}")
        submission = Submission(
            parcel=Parcel(errand.request, write),
            credential=self.credential,
            if_absent=True,
            origin=errand.origin,
            max_attempts=self.attempts,
            tick_keys=errand.tick_keys,
        )
        try:
            return Result.of(await self.handover.deliver(submission, within=self.wait))
        except Refusal as refusal:
            return Result(error=f"it cannot be sent: {refusal}")

    async def resume(self, entry: Entry) -> Result:
        return Result.of(await self.handover.resume(entry, attempts=self.attempts, within=self.wait))
