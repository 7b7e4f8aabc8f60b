"""A ledger, and a proxy that watches it in rounds that the test starts."""

import json
from unittest.mock import patch

from proxy.reconcile import child
from proxy.reconcile.keys import parse_template
from proxy.reconcile.project import Project, Watch
from proxy.reconcile.watch import Watchers

# A grace that is over by the next round, and one that no test outlasts.
OVER, LONG = 1e-6, 3600.0


def row(tick, detail=None):
    event = {"tick_number": tick, "event_type": "audit", "detail": detail or f"the work of tick {tick}"}
    return json.dumps(event) + "\n"


def without_children(monkeypatch):
    """Censuses are then taken in this process, since starting one for each is slow."""
    monkeypatch.setattr(child, "run", lambda work, get: work(get))


class Watching:
    def __init__(self, rig, brain, ledger, namespace="h3"):
        self.rig, self.brain, self.ledger, self.namespace = rig, brain, ledger, namespace

    def append(self, *ticks, detail=None):
        with self.ledger.open("a") as file:
            file.writelines(row(tick, detail) for tick in ticks)

    def narrated(self, *ticks):
        self.append(*ticks)
        for tick in ticks:
            self.brain.seed(self.namespace, f"/tick/{tick}", f"narration {tick}")

    def watch(self, *, template=None, project=(), **settings):
        members = {"events": self.ledger, "key_template": template and parse_template(template)}
        return Watch(Project(self.namespace, **members | dict(project)), **{"grace": OVER, **settings})

    async def start(self, **settings):
        """Start, or start again."""
        await self.start_with(watches=(self.watch(**settings),))
        return self

    async def start_with(self, **changes):
        with patch.object(Watchers, "start"):
            await self.rig.start(**changes)

    async def rounds(self, count=1):
        for _ in range(count):
            watched = await self.rig.proxy.watchers.of_namespace(self.namespace)[0].round()
        return watched

    def metric(self, name, **labels):
        registry = self.rig.proxy.engine.metrics.registry
        return registry.get_sample_value(f"duckbrain_proxy_{name}", {"project": self.namespace, **labels})

    @property
    def posted(self):
        return [json.loads(seen.body)["key"] for seen in self.brain.posts]
