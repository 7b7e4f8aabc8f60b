"""What a running proxy is told. Light to import, since the command line shows these defaults."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

from outbox.retention import Bounds
from proxy.duckbrain.address import Address
from proxy.engine.interface import Policy
from proxy.health.findings import Invocation, Notify, Protection
from proxy.reconcile.project import Watch
from proxy.recovery.settings import Checking


class Endpoint(NamedTuple):
    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


class BadSettings(Exception):
    """The message names the file and the cause."""


@dataclass(frozen=True)
class Source:
    """Where settings came from, which has no part in whether they are equal."""

    # Reads them again. Blocking code, which raises `BadSettings`.
    read: "Callable[[], Settings] | None" = field(default=None, compare=False)
    # Those at the top level of the config file.
    keys: frozenset[str] = field(default=frozenset(), compare=False)


class Settings(NamedTuple):
    outbox: Path
    upstream: Address = Address("http", "127.0.0.1:3000")
    listen: Endpoint = Endpoint("127.0.0.1", 8765)
    policy: Policy = Policy()
    bounds: Bounds = Bounds()
    # The `Host` that DuckBrain is sent, if not its address's.
    upstream_host: str | None = None
    # The names, beside the loopback ones, that callers may use for the proxy.
    allowed_hosts: tuple[str, ...] = ()
    # Whether unfinished entries may go to another upstream than they were recorded for.
    rebind: bool = False
    # How long a stop waits for POSTs in flight. Well inside the 10 s that container engines allow.
    stop_grace: float = 5.0
    watches: tuple[Watch, ...] = ()
    # With one, the page asks for it and shows content. Without, it is for loopback and shows none.
    admin_token: str | None = None
    notify: Notify = Notify()
    checking: Checking = Checking()
    # For the commands that the diagnosis advises.
    invocation: Invocation = Invocation()
    source: Source = Source()
    # Any free port, so that two proxies can run on one machine. `page` finds it.
    console_listen: Endpoint = Endpoint("127.0.0.1", 0)

    def turned_off(self) -> list[Protection]:
        is_on = {
            Protection.GUARD: self.policy.guard,
            Protection.CHECKS: self.checking.interval,
            Protection.COPY: self.checking.copy,
            Protection.MESSAGES: self.notify.urls,
            Protection.HEARTBEAT: self.notify.heartbeat,
            Protection.WATCH: self.watches,
            Protection.RESTORE: self.checking.restore,
        }
        return [each for each in Protection if not is_on[each]]

    def checking_of_projects(self) -> dict[str, Checking]:
        """A watched namespace is checked with the key, the store and the bound of its first project."""
        return {
            each.project.namespace: replace(
                self.checking,
                credential=each.credential,
                store=each.project.store or self.checking.store,
                max_writes=each.max_writes,
            )
            for each in reversed(self.watches)
        }
