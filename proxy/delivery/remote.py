"""A command's connection to `--api`, which is DuckBrain or the proxy in front of it."""

import asyncio
import secrets
from dataclasses import dataclass
from urllib.parse import urlencode

from outbox.causes import Code
from outbox.entry import Entry, Headers
from outbox.states import OPEN
from proxy.delivery.errands import Errand, Result, ThroughOutbox
from proxy.delivery.holds import Held, monotonic
from proxy.delivery.link import Link
from proxy.delivery.pacing import THROTTLED
from proxy.delivery.readback import secrets_in
from proxy.duckbrain.client import Client, NoReply, TooLarge
from proxy.duckbrain.reads import Emptied, ReadFailed, Reads
from proxy.duckbrain.replies import Reply, as_id
from proxy.duckbrain.write import header

_PAUSE = 0.5
_HEALTH_BYTES = 2**20


class Api:
    """Reads with the operator's key, within the rate limit."""

    def __init__(self, client: Client, credential: Headers, *, patience: float) -> None:
        self.client = client
        self.credential = credential
        self._patience = patience
        self._link = Link(client)

    def reads(self, namespace: str, emptied: Emptied | None = None) -> Reads:
        return Reads(self.get, namespace, hide=secrets_in(self.credential), emptied=emptied)

    async def get(self, target: str, max_bytes: int) -> Reply:
        """Raises `Held`, `NoReply` or `TooLarge`."""
        self._link.outage = None  # nothing probes here, so each read finds out for itself
        try:
            # A little longer than the client's own time-out, which has the better message.
            async with asyncio.timeout(self._patience + 1):
                return await self._link.get(b"", self.credential, target, max_bytes)
        except TimeoutError:
            raise Held(f"a read was still {THROTTLED} after {self._patience:g} s", 0) from None

    async def is_proxy(self) -> bool:
        """Raises `Held` or `NoReply`."""
        try:
            reply = await self.get("/_proxy/health", _HEALTH_BYTES)
        except TooLarge:
            return False
        return reply.text("service") == "duckbrain-proxy"


@dataclass(frozen=True)
class ThroughProxy:
    """Posts to a running proxy as a caller does, and asks again until the write has an outcome."""

    api: Api
    # Has the limits, and resumes entries, which are known only if the proxy's outbox is at hand.
    local: ThroughOutbox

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
            look = await self.api.reads(entry.namespace).look(entry.key)
        except (Held, NoReply, ReadFailed, TooLarge) as error:
            cause = str(error) or "a reply is too large to read"
            return Result(error=f"entry {entry.id} has finished, but could not be read back: {cause}")
        if any(result.memory_id in (None, record.id) for record in look.records):
            return result
        return Result(
            error=f"entry {entry.id} has finished, but --api does not serve it; is --outbox that proxy's?"
        )
