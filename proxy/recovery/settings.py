"""How `serve` checks. Light to import, since the command line shows these defaults."""

from dataclasses import dataclass, field
from pathlib import Path

from outbox.entry import Headers


@dataclass(frozen=True)
class Checking:
    # Seconds from the start of one round to the next. 0 turns it off.
    interval: float = 900.0
    restore: bool = False
    # The most records that a round writes again over HTTP.
    max_writes: int = 20
    # These two serve for a namespace that has no watched project.
    credential: Headers = field(default=(), repr=False)
    store: Path | None = None
    # Whether the records that didn't pass the proxy are copied.
    copy: bool = True
