"""What a run is told about one project. Light to import."""

from pathlib import Path
from typing import NamedTuple

from proxy.duckbrain.write import BODY_LIMIT
from proxy.reconcile.keys import KeyPolicy, Template

# Where a repository keeps its ledger.
BOARD = Path(".coding-hermes/board")


class Project(NamedTuple):
    namespace: str
    # The ledger's file, or `-` for standard input.
    events: Path | None = None
    # The folder that holds DuckBrain's `namespaces/`.
    store: Path | None = None
    # Whether the store was merely found in its usual place, and so may belong to another DuckBrain.
    store_is_a_guess: bool = False
    key_template: Template | None = None
    accept: tuple[Template, ...] = ()
    from_tick: int = 1
    # The ticks to judge, if not all.
    ticks: tuple[range, ...] = ()

    def key_policy(self) -> KeyPolicy:
        return KeyPolicy(self.namespace, self.key_template, self.accept)

    def names(self, tick: int) -> bool:
        return any(tick in span for span in self.ticks)

    def covers(self, tick: int) -> bool:
        return tick >= self.from_tick and (not self.ticks or self.names(tick))


class Filling(NamedTuple):
    """What `--apply` may write."""

    fill_idle: bool = False
    all_attributes: bool = False
    create_namespace: bool = False
    max_writes: int | None = None
    max_body: int = BODY_LIMIT
