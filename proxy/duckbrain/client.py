"""HTTP to DuckBrain, with aiohttp's conveniences turned off: what goes out is what was asked for, once."""

import asyncio
import os
import secrets
import time
from collections.abc import AsyncIterable, AsyncIterator, Callable
from contextlib import asynccontextmanager

import aiohttp
from yarl import URL

from outbox.entry import Headers
from proxy.duckbrain.address import Address
from proxy.duckbrain.replies import NoReply, Reply, TooLarge

# DuckBrain closes an idle connection after 5 s, and a POST that meets that has an unknown outcome.
_KEEP_ALIVE = 2.0
_CONNECT_TIMEOUT = 5.0
LONGEST_HEAD = 32 * 1024  # twice what Node takes, so that the proxy is never the narrower of the two


class Client:
    """One pool of connections. Give streams their own, so that they cannot starve writes."""

    def __init__(
        self,
        address: Address,
        *,
        timeout: float,
        host: str | None = None,
        via: str | None = None,
        now: Callable[[], float] = time.time,
    ) -> None:
        self.address = address
        # Unique to this process, so that a request which comes back to it is known for a loop.
        self.via = via or f"1.1 duckbrain-proxy-{secrets.token_hex(4)}"
        self._host = host or address.authority
        self._timeout = timeout
        self._now = now
        connector = (
            aiohttp.UnixConnector(address.socket, limit=0, keepalive_timeout=_KEEP_ALIVE)
            if address.socket
            else aiohttp.TCPConnector(limit=0, keepalive_timeout=_KEEP_ALIVE)
        )
        self._session = aiohttp.ClientSession(
            connector=connector,
            cookie_jar=aiohttp.DummyCookieJar(),
            auto_decompress=False,
            skip_auto_headers=("Accept", "Accept-Encoding", "Content-Type", "User-Agent"),
            # No total: an event stream has no end.
            timeout=aiohttp.ClientTimeout(total=None, connect=min(_CONNECT_TIMEOUT, timeout / 2)),
            max_field_size=LONGEST_HEAD,
        )

    async def aclose(self) -> None:
        await self._session.close()

    @asynccontextmanager
    async def stream(
        self, method: str, target: str, headers: Headers, body: bytes | AsyncIterable[bytes] | None = None
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        """Send a request with its target untouched. Raises `NoReply`, also while the body is being read."""
        address = self.address
        url = URL.build(
            scheme=address.scheme, authority=address.authority, path=address.base_path + target, encoded=True
        )
        harmless = method in ("GET", "HEAD") and body is None
        try:
            async with self._session.request(
                method,
                url,
                headers=[("Host", self._host), *headers, ("Via", self.via)],
                data=body,
                allow_redirects=False,
                middlewares=() if harmless else (self._only_once,),
            ) as response:
                yield response
        except aiohttp.ClientError as error:
            raise self._no_reply(error) from error

    async def _only_once(
        self, request: aiohttp.ClientRequest, send: aiohttp.ClientHandlerType
    ) -> aiohttp.ClientResponse:
        """aiohttp resends a PUT or DELETE whose socket dropped, unless the error is not one of its own."""
        try:
            return await send(request)
        except aiohttp.ClientError as error:
            raise self._no_reply(error) from error

    async def request(
        self,
        method: str,
        target: str,
        headers: Headers = (),
        body: bytes | None = None,
        *,
        max_bytes: int = 16 * 2**20,
        within: float | None = None,
    ) -> Reply:
        """A whole exchange, in bounded time and memory. Raises `NoReply` or `TooLarge`."""
        seconds = within or self._timeout
        try:
            async with asyncio.timeout(seconds), self.stream(method, target, headers, body) as response:
                at = self._now()
                if (response.content_length or 0) > max_bytes:
                    raise TooLarge
                received = bytearray()
                async for chunk in response.content.iter_any():
                    received += chunk
                    if len(received) > max_bytes:
                        raise TooLarge
                return Reply(response.status, tuple(response.headers.items()), bytes(received), at)
        except TimeoutError:
            raise self.timed_out(seconds) from None

    def timed_out(self, seconds: float) -> NoReply:
        return NoReply(f"DuckBrain at {self.address} gave no reply within {seconds:g} s", sent=True)

    def _no_reply(self, error: aiohttp.ClientError) -> NoReply:
        """In our own words, since aiohttp's can quote headers."""
        code = "unreachable"
        if isinstance(error, aiohttp.ClientConnectorCertificateError):
            code = "untrusted"
            why = f"its certificate is not trusted ({getattr(error.certificate_error, 'verify_message', '')})"
        elif isinstance(error, aiohttp.ClientSSLError):
            why = "the TLS handshake failed"
        elif isinstance(error, aiohttp.ClientConnectorDNSError):
            why = "its host name does not resolve"
        elif isinstance(error, aiohttp.ClientConnectorError):
            why = os.strerror(error.errno).lower() if error.errno else "no connection could be made"
        elif isinstance(error, aiohttp.ConnectionTimeoutError):
            why = "the connection timed out"
        elif isinstance(error, aiohttp.ClientResponseError):
            return NoReply(f"the server at {self.address} did not answer in HTTP", sent=True)
        else:
            return NoReply(f"DuckBrain at {self.address} dropped the connection", sent=True, code="dropped")
        return NoReply(f"DuckBrain at {self.address} cannot be reached: {why}", sent=False, code=code)
