"""Who may ask: the Host check, the rate limit and API keys."""

import math
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass

from proxy.testing.messages import Refusal, Request


@dataclass(frozen=True, kw_only=True)
class Grant:
    """What an API key may do. August has no grants: there, any known key may do anything."""

    name: str = "agent"
    namespaces: Collection[str] | None = None
    """None means all of them."""
    read: bool = True
    write: bool = True
    role: str = "writer"
    """An analyst may not write, whatever the table's grant says."""

    def check(self, namespace: str, *, writing: bool, by_tool: bool = False) -> None:
        """An MCP tool's refusal has a code for each reason. Those of REST share one, or have none."""
        if self.namespaces is not None and namespace not in self.namespaces:
            code = "NAMESPACE_SCOPE" if by_tool else None
            raise Refusal(403, f"Forbidden: no access to namespace '{namespace}'", code)
        if writing and self.role == "analyst":
            raise Refusal(403, "Forbidden: this role may not write", "ROLE" if by_tool else "FORBIDDEN")
        if not (self.write if writing else self.read):
            verb = "write" if writing else "read"
            code = "TABLE_GRANT" if by_tool and writing else "FORBIDDEN"
            raise Refusal(403, f"Forbidden: may not {verb} table 'memories'", code)


ApiKeys = Iterable[str] | Mapping[str, Grant] | None


def grants(api_keys: ApiKeys) -> dict[str, Grant] | None:
    if api_keys is None:
        return None
    if isinstance(api_keys, Mapping):
        return dict(api_keys)
    return dict.fromkeys(api_keys, Grant())


def check_host(request: Request) -> None:
    # DuckBrain cuts at the first colon and minds case, so `[::1]` and `LOCALHOST` are refused too.
    if (request.header("Host") or "").partition(":")[0] not in ("localhost", "127.0.0.1"):
        raise Refusal(403, "Forbidden: Invalid host")


def authenticate(request: Request, api_keys: Mapping[str, Grant]) -> Grant:
    key = request.header("X-API-Key")
    if not key:
        raise Refusal(401, "Unauthorized: API key required")
    if key not in api_keys:
        raise Refusal(401, "Unauthorized: Invalid API key")
    return api_keys[key]


class RateLimit:
    """A token bucket per client, full at first sight."""

    def __init__(self, per_minute: int, burst: int | None) -> None:
        self._per_minute = per_minute
        self._capacity = per_minute if burst is None else burst
        self._buckets: dict[str, tuple[float, float]] = {}

    def take(self, client: str, now: float) -> dict[str, str]:
        """Spend a token and give the headers that report it, or refuse with 429."""
        per_second = self._per_minute / 60
        tokens, then = self._buckets.get(client, (self._capacity, now))
        tokens = min(self._capacity, tokens + max(0.0, now - then) * per_second)
        allowed = tokens >= 1
        if allowed:
            tokens -= 1
        self._buckets[client] = (tokens, now)

        headers = {"X-RateLimit-Limit": str(self._per_minute), "X-RateLimit-Remaining": str(int(tokens))}
        if allowed:
            return headers
        wait = math.ceil((1 - tokens) / per_second)
        refusal = Refusal(429, "Rate limit exceeded", retryAfter=wait)
        refusal.response.headers |= {**headers, "Retry-After": str(wait)}
        raise refusal
