"""What the proxy counts. No label holds anything that a caller chose."""

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Gauge,
    Histogram,
    disable_created_metrics,
    generate_latest,
)

from outbox import retention
from outbox.entry import Entry, Move, State
from outbox.queries import Queries
from proxy.logs import log

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

_OUTCOMES = ("confirmed", "rejected", "parked", "unconfirmed", "unrecorded")
_BUCKETS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300, 1800, 3600, 21600, 86400)


class Metrics:
    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        self.writes = self.counter("writes", "Writes, by outcome.", outcome=_OUTCOMES)
        self.requests = self.counter(
            "upstream_requests", "The proxy's own requests.", method=("GET", "POST", "PUT", "DELETE")
        )
        self._resends = self.counter("resends", "POSTs made after an earlier one was proved lost.")
        self._adoptions = self.counter("adoptions", "Entries confirmed without the reply to their POST.")
        self._confirmation = Histogram(
            "duckbrain_proxy_confirmation_seconds",
            "Time from recording a write to confirming it.",
            buckets=_BUCKETS,
            registry=self.registry,
        )
        self._entries = self.gauge("entries", "Entries in the outbox, by state.", "state")
        self._oldest_open = self.gauge("oldest_open_seconds", "Age of the oldest open entry, or 0.")
        self._upstream_up = self.gauge("upstream_up", "0 if the last request to DuckBrain got no reply.")
        self._paused = self.gauge("paused", "1 while delivery is paused.")
        self._unfinished = self.gauge("outbox_unfinished_bytes", "Room taken by open and parked entries.")
        self._max_size = self.gauge("outbox_max_bytes", "The bound at which new writes are refused.")

    def counter(self, name: str, text: str, **label: tuple[str, ...]) -> Counter:
        """Each value of the label starts at 0, so that an alert sees its first increase."""
        counter = Counter(f"duckbrain_proxy_{name}", text, list(label), registry=self.registry)
        for values in label.values():
            for value in values:
                counter.labels(value)
        return counter

    def gauge(self, name: str, text: str, *labels: str) -> Gauge:
        return Gauge(f"duckbrain_proxy_{name}", text, labels, registry=self.registry)

    def moved(self, move: Move, entry: Entry) -> None:
        if move is Move.SEND and entry.first_sent_at != entry.updated_at:  # `retry` resets the attempts
            self._resends.inc()
        if move is Move.ADOPT:
            self._adoptions.inc()
        if entry.state is State.CONFIRMED:
            self._confirmation.observe(max(entry.updated_at - entry.created_at, 0))
        if not entry.is_open:
            self.tell_outcome(entry, seconds=round(entry.updated_at - entry.created_at, 3))

    def tell_outcome(self, entry: Entry, outcome: str | None = None, **more: object) -> None:
        """Count a write's outcome, and log its one line. That has no content and no credential."""
        self.writes.labels(outcome or entry.state).inc()
        level = {State.CONFIRMED: log.info, State.PARKED: log.error}.get(entry.state, log.warning)
        known = {
            "memory_id": entry.memory_id,
            "attempts": entry.attempts,
            "cause": entry.cause,
            "cause_code": entry.cause_code,
        }
        level(
            f"write.{outcome or entry.state}",
            entry=entry.id,
            namespace=entry.namespace or None,
            key=entry.key[:200] or None,
            **{name: value for name, value in known.items() if value},
            **more,
        )

    def measure(self, queries: Queries, *, upstream_up: bool, now: float) -> None:
        """Bring the gauges up to date. They come from the outbox, so other processes' changes show too."""
        for state, count in queries.counts().items():
            self._entries.labels(state).set(count)
        oldest = queries.oldest()
        self._oldest_open.set(queries.clock().age(oldest, now) if oldest else 0)
        self._upstream_up.set(upstream_up)
        self._paused.set(queries.is_paused())
        self._unfinished.set(queries.unfinished_bytes())
        self._max_size.set(retention.remembered(queries).max_size)

    def exposition(self) -> bytes:
        # A second series for each counter. The switch is the whole process's, so only a server may touch it.
        disable_created_metrics()  # type: ignore[no-untyped-call]
        return generate_latest(self.registry)
