"""What the routes share: the server's state, and one request's view of it."""

import time
import uuid
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from proxy.testing.messages import (
    ApiKeys,
    ErrorReply,
    Grant,
    RateLimit,
    Request,
    internal_error,
    invalid_input,
    iso_time,
)
from proxy.testing.store import Record, Store

GENERATIONS = ("august", "november")
GIT_AUTHOR = "duckbrain@localhost.localdomain"


class World:
    """One DuckBrain server, whose namespaces are the folders in `root`: all that its routes share.

    `rate_limit` is per minute. Only November can turn `auto_create` off, but both obey it here.
    With `clock` and `new_id` given, the same requests always get the same responses.
    """

    def __init__(
        self,
        root: Path,
        *,
        generation: str = "august",
        api_keys: ApiKeys = None,
        rate_limit: int | None = None,
        burst: int | None = None,
        auto_create: bool = True,
        clock: Callable[[], float] = time.time,
        new_id: Callable[[], str] = lambda: str(uuid.uuid4()),
    ) -> None:
        if generation not in GENERATIONS:
            raise ValueError(f"generation must be one of {GENERATIONS}, not {generation!r}")
        self.root = root
        self.generation = generation
        self.november = generation == "november"
        self.store = Store(root, fills_chunks=self.november)
        self.api_keys = api_keys
        self.limiter = None if rate_limit is None else RateLimit(rate_limit, burst)
        self.auto_create = auto_create
        self.clock = clock
        self.new_id = new_id
        self.started_at = clock()

        # A test may set these six at any time.
        # Seconds by which timestamps and the Date header are ahead. The rate limit doesn't notice.
        self.clock_skew = 0.0
        # The active one, for a request that names none. August's REST routes take `default` instead.
        self.default_namespace = "default"
        # False makes `/health` a 503, and changes nothing else.
        self.healthy = True
        # True alters what is served as DuckDB's newer Node binding does, in place of DuckBrain's own.
        # Content loses a leading U+FEFF. On August, attributes are `[]` while no record has any, so that a
        # PUT without attributes fails after its tombstone.
        self.node_api = False
        # `root` as `/api/namespaces` names it. By default it is relative, as DuckBrain's own is.
        self.reported_root = "namespaces"
        # True answers MCP with event streams, which the protocol allows and neither generation does.
        self.streams_mcp = False

        # Namespaces made by their own route. One made by a write is not among them.
        self.registered: list[str] = []
        # November's, each with the tools that it hides. There is one selection, whoever has made it.
        self.profiles: dict[str, list[str]] = {}
        self.selected_profiles: list[str] | None = None
        # The open event streams, by namespace.
        self.streams: dict[str, list[Callable[[bytes], None]]] = {}
        self._last_stamps: dict[str, int] = {}

    @property
    def api_keys(self) -> dict[str, Grant] | None:
        """The keys that are accepted; None turns authentication off."""
        return self._api_keys

    @api_keys.setter
    def api_keys(self, keys: ApiKeys) -> None:
        if isinstance(keys, Mapping):
            self._api_keys: dict[str, Grant] | None = dict(keys)
        else:
            self._api_keys = None if keys is None else dict.fromkeys(keys, Grant())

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


@dataclass(frozen=True)
class Call:
    world: World
    request: Request
    # Only on November, and only with authentication on.
    grant: Grant | None
    # The flags of `Brain.handle`.
    stores: bool
    filters: bool
    finishes: bool
    body: Any = None
    # The id, key or namespace that the path names.
    argument: str = ""

    @property
    def author(self) -> str:
        if self.grant:
            return self.grant.name if "@" in self.grant.name else f"{self.grant.name}@duckbrain.local"
        return GIT_AUTHOR

    def fields(self) -> dict[str, Any]:
        if self.body is not None:
            return self.body if isinstance(self.body, dict) else {}
        if self.world.november:
            raise ErrorReply(400, "Request body must be JSON", "INVALID_JSON")
        raise internal_error()

    def namespace(self, *, writing: bool = False, in_body: Any = None) -> str:
        """Where the request goes, once the caller's grant has allowed it."""
        namespace = self.request.param("namespace")
        if not self.world.november:
            return namespace or "default"
        namespace = namespace or in_body or self.world.default_namespace
        if not isinstance(namespace, str):
            raise invalid_input("string", "object")
        if self.grant:
            self.grant.check(namespace, writing=writing)
        return namespace
