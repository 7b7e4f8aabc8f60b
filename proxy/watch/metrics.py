"""What the watch counts. The only label of a user's choosing is the name of a configured project."""

from prometheus_client import Counter, Gauge

from outbox.watched import Watched
from proxy.delivery.metrics import Metrics


class WatchMetrics:
    def __init__(self, metrics: Metrics) -> None:
        def counter(name: str, text: str, *labels: str) -> Counter:
            return Counter(f"duckbrain_proxy_{name}", text, ("project", *labels), registry=metrics.registry)

        def gauge(name: str, text: str) -> Gauge:
            return metrics.gauge(name, text, "project")

        self.gaps = gauge("watch_gaps", "Gaps in the last census, overdue or not.")
        self.overdue = gauge("watch_overdue_gaps", "Gaps that have outlasted their grace.")
        self.has_verdict = gauge("watch_has_verdict", "1 if the latest round had a verdict.")
        self.census_at = gauge("watch_census_timestamp_seconds", "When the last census was taken, or 0.")
        self.found = counter("watch_gaps_found", "Gaps, each counted once, as it became overdue.")
        self.backfills = counter("watch_backfills", "The watch's backfills, by outcome.", "outcome")
        self.wrong_keys = counter("wrong_keys", "Writes under a misfiled key, by what was done.", "action")

    def forget(self, project: str) -> None:
        for metric in vars(self).values():
            for labels in {tuple(each.labels.values()) for each in metric.collect()[0].samples}:
                if labels[0] == project:
                    metric.remove(*labels)


class ProjectMetrics:
    """Each series starts at 0, so that an alert sees its first increase."""

    def __init__(self, metrics: WatchMetrics, namespace: str) -> None:
        self._metrics = metrics
        self.found = metrics.found.labels(namespace)
        self.backfills = {each: metrics.backfills.labels(namespace, each) for each in ("confirmed", "failed")}
        self.wrong_keys = {each: metrics.wrong_keys.labels(namespace, each) for each in ("warn", "refuse")}

    def show(self, watched: Watched) -> None:
        metrics, project = self._metrics, watched.name
        metrics.gaps.labels(project).set(watched.gaps)
        metrics.overdue.labels(project).set(watched.overdue)
        metrics.has_verdict.labels(project).set(bool(watched.census_at and not watched.no_verdict))
        metrics.census_at.labels(project).set(watched.census_at or 0)
