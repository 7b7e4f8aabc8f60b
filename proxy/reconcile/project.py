"""The settings of one project: where its ledger is, which keys count, and what may be written for it.

The command line imports this to show its defaults, so it must stay quick to import.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import tzinfo
from functools import partial
from pathlib import Path
from typing import NamedTuple

from outbox.entry import Headers
from proxy.duckbrain.write import BODY_LIMIT
from proxy.reconcile.keys import KeyPolicy, Owners, Template, accepted_families

# Where a repository keeps its ledger.
BOARD = Path(".coding-hermes/board")


def ledger_of(repo: Path) -> Path:
    return repo / BOARD / "events.jsonl"


class Project(NamedTuple):
    namespace: str
    # The ledger's file, or `-` for standard input.
    events: Path | None = None
    # The folder that holds DuckBrain's `namespaces/`, if the operator has given it.
    store: Path | None = None
    key_template: Template | None = None
    accept: tuple[Template, ...] = ()
    from_tick: int = 1
    # The ticks to judge, if not all.
    ticks: tuple[range, ...] = ()
    # Its name, if that is not its namespace.
    alias: str | None = None
    # Who has which keys, if other projects share the namespace. `as_fleet` sets it.
    owners: Owners | None = None
    # If given, a record below this counts for the tick during which it was written.
    key_prefix: str | None = None
    # The local time of the ledger's writers, if it is not left to the evidence.
    timezone: tzinfo | None = None
    # The starts of keys that the operator knows to hold none of its narrations.
    ignored: tuple[str, ...] = ()

    @property
    def name(self) -> str:
        return self.alias or self.namespace

    @property
    def counts_runs(self) -> bool:
        """Whether a run id is a tick."""
        return bool(self.key_prefix) or any(
            each and each.is_run for each in (self.key_template, *self.accept)
        )

    @property
    def states_its_keys(self) -> bool:
        """Whether the operator has said which records count. It may still narrate elsewhere too."""
        return bool(self.key_template or self.key_prefix)

    def ignores(self, key: str) -> bool:
        return key.startswith(self.ignored)

    def key_policy(self, run_ids: Mapping[str, int] | None = None) -> KeyPolicy:
        return KeyPolicy(
            self.namespace,
            self.key_template,
            self.accept,
            with_defaults=not self.key_prefix,
            run_ids=run_ids,
            is_foreign=partial(self.owners.is_foreign, self.name) if self.owners else None,
        )

    def is_timed(self, key: str, policy: KeyPolicy) -> bool:
        """Whether a record counts by when it was written. One whose key has a tick does not."""
        is_below = self.key_prefix and key.startswith(self.key_prefix)
        return bool(is_below) and not (policy.is_foreign(key) or policy.locate(key))

    def names(self, tick: int) -> bool:
        return any(tick in span for span in self.ticks)

    def covers(self, tick: int) -> bool:
        return tick >= self.from_tick and (not self.ticks or self.names(tick))


def as_fleet(projects: Sequence[Project]) -> list[Project]:
    """The same projects, each aware of those that share its namespace. Raises `KeysShared`."""
    sharing: dict[str, list[Project]] = {}
    for project in projects:
        sharing.setdefault(project.namespace, []).append(project)
    owners = {namespace: _owners(each) for namespace, each in sharing.items() if len(each) > 1}
    return [project._replace(owners=owners.get(project.namespace)) for project in projects]


def _owners(projects: Sequence[Project]) -> Owners:
    families = (
        (each.name, family)
        for each in projects
        for family in accepted_families(
            each.namespace, each.key_template, each.accept, with_defaults=not each.key_prefix
        )
    )
    prefixes = ((each.name, each.key_prefix) for each in projects if each.key_prefix)
    return Owners(tuple(families), tuple(prefixes), projects[0].namespace)


class Filling(NamedTuple):
    """What `--apply` may write."""

    fill_idle: bool = False
    all_attributes: bool = False
    create_namespace: bool = False
    max_writes: int | None = None
    max_body: int = BODY_LIMIT
    # Rebuild a tick although its real narration is in the outbox, or may be in DuckBrain.
    force: bool = False


# What the watch can do with a caller's write under a misfiled key.
WRONG_KEY = ("warn", "refuse", "allow")


@dataclass(frozen=True)
class Watch:
    """How `serve` watches a project."""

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
