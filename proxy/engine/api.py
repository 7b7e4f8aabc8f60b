"""The way in for a command that only reads. It waits out DuckBrain's rate limit as the engine does."""

import asyncio

from outbox.entry import Headers
from proxy.duckbrain.client import Client
from proxy.duckbrain.reads import Emptied, Reads
from proxy.duckbrain.replies import Reply, TooLarge, secrets_in
from proxy.engine.interface import THROTTLED
from proxy.engine.upstream import Upstream
from proxy.tasks import RetryLater


class Api:
    """A command's reads at `--api`, with the operator's key and within the rate limit."""

    def __init__(self, client: Client, credential: Headers, *, patience: float) -> None:
        self.client = client
        self.credential = credential
        self._patience = patience
        self._upstream = Upstream(client)

    @property
    def was_throttled(self) -> bool:
        return self._upstream.was_throttled

    def reads(self, namespace: str, emptied: Emptied | None = None) -> Reads:
        return Reads(self.get, namespace, hide=secrets_in(self.credential), emptied=emptied)

    async def get(self, target: str, max_bytes: int) -> Reply:
        """Raises `RetryLater`, `NoReply` or `TooLarge`."""
        self._upstream.forget_outage()
        try:
            # A little longer than the client's own time-out, which has the better message.
            async with asyncio.timeout(self._patience + 1):
                return await self._upstream.get(b"", self.credential, target, max_bytes)
        except TimeoutError:
            raise RetryLater(f"a read was still {THROTTLED} after {self._patience:g} s", 0) from None

    async def is_proxy(self) -> bool:
        """Raises `RetryLater` or `NoReply`."""
        try:
            reply = await self.get("/_proxy/health", 2**20)
        except TooLarge:
            return False
        return reply.text("service") == "duckbrain-proxy"
