"""What the watch last found of a project, as values. Only `Lasting` grows with the ledger."""

import json
from typing import NamedTuple, Self


class Gap(NamedTuple):
    tick: int
    status: str
    # The key that a backfill would get.
    key: str
    since: float
    is_overdue: bool


class Lasting(NamedTuple):
    """Neighbouring ticks that have been gaps since the same round."""

    first: int
    last: int
    since: float
    # Whether they have outlasted the grace, and so have been logged.
    is_overdue: bool


class Cell(NamedTuple):
    """One tick of a strip, or several with the worst of their statuses."""

    first: int
    last: int
    status: str
    # How many of them have that status.
    ticks: int

    @property
    def is_bundle(self) -> bool:
        return self.first != self.last


class Watched(NamedTuple):
    namespace: str
    interval: float
    grace: float
    backfill: bool
    # When the latest round ended, and why it had no verdict, if it had none.
    round_at: float | None = None
    no_verdict: str | None = None
    # The rest is from the last round that had a census, which may be an earlier one.
    census_at: float | None = None
    verdict: str = "UNVERIFIED"
    reason: str = "the ledger has not been compared with DuckBrain yet"
    # Each status that occurs, with its number of ticks.
    statuses: tuple[tuple[str, int], ...] = ()
    gaps: int = 0
    overdue: int = 0
    # The overdue gaps in words, such as `400, 405-409`.
    overdue_ticks: str = ""
    first_gaps: tuple[Gap, ...] = ()
    # Why an overdue gap is still there in spite of `backfill`.
    not_filled: str | None = None
    # The project's name, if that is not its namespace.
    alias: str | None = None
    # The arguments of a command that sends real narrations of overdue gaps, which the outbox has.
    first_run: tuple[str, ...] = ()
    # Why the census may have missed ticks of the ledger.
    blind_spot: str | None = None
    # The rounds in a row that had no verdict or a blind spot.
    blind_rounds: int = 0
    # The wall clock less the monotonic one, for the times of the gaps.
    offset: float | None = None

    @property
    def unseen(self) -> str | None:
        """Why the latest round could not judge every tick."""
        return self.no_verdict or self.blind_spot

    @property
    def is_blind(self) -> bool:
        """Whether the watch stays unable to look. One round may just have met a ledger in mid-write."""
        return self.blind_rounds > 1 and self.unseen is not None

    @property
    def name(self) -> str:
        return self.alias or self.namespace

    def to_json(self) -> str:
        return json.dumps(self._asdict())

    @classmethod
    def from_json(cls, text: str) -> Self:
        watched = cls(**json.loads(text))
        return watched._replace(
            statuses=tuple((status, ticks) for status, ticks in watched.statuses),
            first_gaps=tuple(Gap(*each) for each in watched.first_gaps),
            first_run=tuple(watched.first_run),
        )
