"""Writes a narration if its key is free: through this process's engine, or through a running proxy."""

import asyncio
import secrets
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol
from urllib.parse import urlencode

from outbox.entry import OPEN, Code, Entry, Headers, Request, State
from proxy.duckbrain.reads import ReadFailed
from proxy.duckbrain.replies import NoReply, TooLarge, as_id, secrets_in
from proxy.duckbrain.write import JSON_TYPE, header, write_target
from proxy.engine.engine import Engine
from proxy.engine.interface import Refused, WriteOptions, standing
from proxy.engine.upstream import Api
from proxy.tasks import RetryLater, monotonic

_PAUSE = 0.5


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
        return cls(error=standing(entry))


class Writer(Protocol):
    """Both raise `OutboxError` if the outbox cannot be used."""

    async def write(self, errand: Errand) -> Result: ...

    async def resume(self, entry: Entry) -> Result:
        """See an earlier errand's open or parked entry through."""
        ...


@dataclass(frozen=True)
class LocalWriter:
    # A command opens its engine, and so makes an outbox, only when it first writes.
    engine: Callable[[], Awaitable[Engine]]
    attempts: int
    wait: float
    credential: Headers = field(default=(), repr=False)

    async def write(self, errand: Errand) -> Result:
        options = WriteOptions(
            credential=self.credential,
            if_absent=True,
            origin=errand.origin,
            max_attempts=self.attempts,
            tick_keys=errand.tick_keys,
            keeps_refused=False,
        )
        try:
            async with (await self.engine()).submit(
                errand.request, options, monotonic() + self.wait
            ) as outcome:
                return Result.of(outcome.entry)
        except Refused as refused:
            return Result(error=f"it cannot be sent: {refused}")

    async def resume(self, entry: Entry) -> Result:
        engine = await self.engine()
        return Result.of(await engine.resume(entry, attempts=self.attempts, deadline=monotonic() + self.wait))


@dataclass(frozen=True)
class RemoteWriter:
    """Posts to a running proxy as a caller does, and asks again until the write has an outcome."""

    api: Api
    # Has the limits, and resumes entries, which are known only if the proxy's outbox is at hand.
    local: LocalWriter

    async def write(self, errand: Errand) -> Result:
        target, headers, body = errand.request
        headers += (
            *self.api.credential,
            ("If-None-Match", "*"),
            # Ties the repeats to one entry. A later run must not get that entry: its record may be gone.
            ("Idempotency-Key", secrets.token_hex(16)),
            ("Outbox-Origin", errand.origin),
            ("Outbox-Max-Attempts", str(self.local.attempts)),
        )
        if errand.tick_keys is not None:
            headers += (("Outbox-Tick-Keys", urlencode({"key": errand.tick_keys}, doseq=True)),)
        deadline, said = monotonic() + self.local.wait, None
        while (left := deadline - monotonic()) > 0:
            try:
                reply = await self.api.client.request("POST", target, headers, body, within=left)
            except (NoReply, TooLarge) as error:
                said, pause = said or str(error), _PAUSE
            else:
                if reply.status == 412 and header(reply.headers, "outbox-cause-code") != Code.OBSOLETE:
                    return Result()
                state = header(reply.headers, "outbox-state")
                if 200 <= reply.status < 300 and state == "confirmed" and as_id(reply.member("id")):
                    return Result(as_id(reply.member("id")))
                said = f"the proxy answered {reply.summary(hide=secrets_in(self.api.credential))}"
                if reply.status not in (429, 502, 503, 504) or (state and state not in OPEN):
                    return Result(error=said)
                pause = reply.retry_after or _PAUSE
            await asyncio.sleep(min(pause, deadline - monotonic()))
        return Result(error=f"not confirmed within {self.local.wait:g} s (--wait): {said}")

    async def resume(self, entry: Entry) -> Result:
        result = await self.local.resume(entry)
        if result.error:
            return result
        # Nothing shows that the outbox at hand is this proxy's. It may have delivered to another DuckBrain.
        try:
            look = await self.api.reads(entry.namespace).look_up(entry.key)
        except (RetryLater, NoReply, ReadFailed, TooLarge) as error:
            cause = str(error) or "a reply is too large to read"
            return Result(error=f"entry {entry.id} has finished, but could not be read back: {cause}")
        if any(result.memory_id in (None, record.id) for record in look.records):
            return result
        return Result(
            error=f"entry {entry.id} has finished, but --api does not serve it; is --outbox that proxy's?"
        )
