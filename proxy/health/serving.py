"""What `serve` leaves in the outbox, so that `status` in another process knows what it knows."""

import json
import os
import shlex
from collections.abc import Mapping, Sequence
from enum import StrEnum, auto
from pathlib import Path
from typing import NamedTuple, Self

from outbox.edits import Edits
from outbox.locks import driver_pid
from outbox.rows import Rows
from proxy.health.findings import Finding

# The commands that talk to DuckBrain.
_ONLINE = ("verify", "recover", "reconcile", "doctor")


class Outage(NamedTuple):
    # In the outbox's steady time.
    since: float
    cause: str
    # One of the outbox's cause codes.
    code: str


class Live(NamedTuple):
    """What holds only for as long as the process that says so runs."""

    outage: Outage | None = None
    findings: Sequence[Finding] = ()
    # Whether checks have been failing for longer than a passing fault would explain.
    stays_blind: bool = False

    def to_json(self) -> str:
        return json.dumps([os.getpid(), *self])

    @classmethod
    def of_driver(cls, rows: Rows, outbox: Path) -> Self:
        """Nothing, if the driver lock has passed from the process that said it to a command."""
        pid, outage, findings, *rest = json.loads(rows.setting("live") or "[0, null, []]")
        if driver_pid(outbox) not in (pid, None):
            return cls()
        return cls(outage and Outage(*outage), [Finding(*each) for each in findings], *rest)


class Protection(StrEnum):
    """What `serve` can run with or without."""

    GUARD = auto()
    CHECKS = auto()
    COPY = auto()
    MESSAGES = auto()
    HEARTBEAT = auto()
    WATCH = auto()
    RESTORE = auto()


def keep_turned_off(edits: Edits, protections: Sequence[Protection]) -> None:
    edits.keep_setting("turned_off", " ".join(protections))


def turned_off(rows: Rows) -> list[str] | None:
    """The protections that `serve` last ran without. None if it has not said."""
    kept = rows.setting("turned_off")
    return None if kept is None else str(kept).split()


class Invocation(NamedTuple):
    """What a command needs, beside the outbox, to work on the same things as `serve`. Paths are absolute."""

    config: str | None = None
    api_key_file: str | None = None
    # Of the namespaces whose project has its own.
    key_files: Mapping[str, str] = {}
    upstream_host: str | None = None
    listen: str | None = None
    store: str | None = None

    def to_json(self) -> str:
        return json.dumps(self._asdict())


class Commands(NamedTuple):
    """Spells commands that work as printed, in any folder."""

    outbox: Path
    upstream: str | None = None
    served: Invocation = Invocation()

    @classmethod
    def of(cls, rows: Rows, outbox: Path, config: Path | None = None) -> Self:
        """`config` serves if `serve` had none."""
        served = Invocation(**json.loads(rows.setting("invocation") or "{}"))
        if config and not served.config:
            served = served._replace(config=str(config.absolute()))
        return cls(outbox, rows.setting("upstream"), served)

    def key_file(self, namespace: str) -> str:
        """The operator's, or else a word for the reader to replace."""
        return self.served.key_files.get(namespace) or self.served.api_key_file or "FILE"

    def __call__(self, *words: object, namespace: str | None = None) -> str:
        """`namespace` chooses the key of a command that talks to DuckBrain."""
        served, flags = self.served, {}
        if words[0] == "serve":
            flags = {"--upstream": self.upstream, "--listen": served.listen}
        elif words[0] in _ONLINE:
            flags = {"--api": self.upstream}
        if flags:
            # The flag would outrank a project's own key.
            has_own_key = namespace in served.key_files if namespace else served.key_files
            key_file = None if has_own_key else served.api_key_file
            flags |= {"--upstream-host": served.upstream_host, "--api-key-file": key_file}
            # A config file has it too, and the flag would outrank a project's own store.
            flags["--store"] = None if served.config else served.store
        flags |= {"--outbox": str(self.outbox.absolute()), "--config": served.config}
        given = [each for flag, value in flags.items() if value for each in (flag, value)]
        return f"`{shlex.join(['duckbrain-proxy', *map(str, words), *given])}`"

    def about(self, namespace: str, *words: str) -> str:
        return self(*words, "-n", namespace, namespace=namespace)
