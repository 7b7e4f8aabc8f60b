"""What the watch is told about one project. Light to import, since the command line shows these defaults."""

from dataclasses import dataclass, field

from outbox.entry import Headers
from proxy.reconcile.project import Project

WRONG_KEY = ("warn", "refuse", "allow")


@dataclass(frozen=True)
class Watch:
    project: Project
    # The operator's key, for this project's census and backfills alone.
    credential: Headers = field(default=(), repr=False)
    interval: float = 300.0
    grace: float = 900.0
    backfill: bool = False
    max_writes: int = 20
    wrong_key: str = "warn"

    @property
    def about(self) -> dict[str, str]:
        """What each of its log lines has."""
        return {"namespace": self.project.namespace, "project": self.project.name}
