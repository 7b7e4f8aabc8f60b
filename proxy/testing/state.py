"""What the routes share: the server's state, and one request's view of it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from proxy.testing.access import Grant
from proxy.testing.chunks import Record
from proxy.testing.javascript import iso_time
from proxy.testing.messages import Refusal, Request, internal_error, invalid_input
from proxy.testing.store import Store

GIT_AUTHOR = "duckbrain@localhost.localdomain"


@dataclass(kw_only=True)
class State:
    store: Store
    november: bool
    clock: Callable[[], float]
    new_id: Callable[[], str]
    auto_create: bool
    api_keys: dict[str, Grant] | None
    started_at: float
    reported_root: str = "namespaces"
    clock_skew: float = 0.0
    default_namespace: str = "default"
    healthy: bool = True
    streams_mcp: bool = False
    node_api: bool = False
    registered: list[str] = field(default_factory=list)
    """Namespaces made by their own route. One made by a write is not among them."""
    profiles: dict[str, list[str]] = field(default_factory=dict)
    """November's, each with the tools that it hides."""
    selected_profiles: list[str] | None = None
    """One selection for the whole server, whoever has made it."""
    subscribers: dict[str, list[Callable[[bytes], None]]] = field(default_factory=dict)
    _last_stamps: dict[str, int] = field(default_factory=dict)

    def now(self) -> float:
        return self.clock() + self.clock_skew

    def timestamp(self) -> str:
        return iso_time(int(self.now() * 1000))

    def timestamp_for(self, key: str) -> str:
        """The time of a write. The stand-in is fast enough for a key's successive writes to tie.

        DuckBrain is not, and a tie would leave it to chance which of them is the newest.
        """
        now = int(self.now() * 1000)
        last = self._last_stamps.get(key, now - 1)
        stamp = self._last_stamps[key] = last + 1 if now <= last < now + 500 else now
        return iso_time(stamp)

    def new_record(self, key: str, domain: str, content: str, attributes: Any, author: str) -> Record:
        return {
            "id": self.new_id(),
            "key": key,
            "domain": domain,
            "timestamp": self.timestamp_for(key),
            "author": author,
            "action": "add",
            "embedding_text": content,
            "attributes": attributes,
            **({"content": content} if self.november else {}),
        }


def partition_of(record: Record) -> str:
    return f"{record['domain']}/{record['timestamp'][:7]}"


@dataclass(frozen=True, kw_only=True)
class Call:
    state: State
    request: Request
    body: Any
    argument: str
    """The id, key or namespace that the path names."""
    grant: Grant | None
    """Only on November, and only with authentication on."""
    stores: bool
    filters: bool
    finishes: bool = True

    @property
    def author(self) -> str:
        if self.grant:
            return self.grant.name if "@" in self.grant.name else f"{self.grant.name}@duckbrain.local"
        return GIT_AUTHOR

    def fields(self) -> dict[str, Any]:
        if self.body is not None:
            return self.body if isinstance(self.body, dict) else {}
        if self.state.november:
            raise Refusal(400, "Request body must be JSON", "INVALID_JSON")
        raise internal_error()

    def namespace(self, *, writing: bool = False, in_body: Any = None) -> str:
        """Where the request goes, once the caller's grant has allowed it."""
        namespace = self.request.param("namespace")
        if not self.state.november:
            return namespace or "default"
        namespace = namespace or in_body or self.state.default_namespace
        if not isinstance(namespace, str):
            raise invalid_input("string", "object")
        if self.grant:
            self.grant.check(namespace, writing=writing)
        return namespace
