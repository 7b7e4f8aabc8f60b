"""Whom to tell. Light to import, since the command line shows these defaults."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Notify:
    # The URLs are secrets: whoever has one can post to it.
    urls: tuple[str, ...] = field(default=(), repr=False)
    # Seconds that a problem lasts before it is sent.
    after: float = 60.0
    heartbeat: str | None = field(default=None, repr=False)
