"""Gathers what a census is held against, or says why it cannot be had.

The order matters. A narration moves from the ledger through the outbox to DuckBrain, so reading them in
that order finds it somewhere, wherever it is on its way.
"""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from outbox.entry import Entry
from outbox.errors import OutboxError
from outbox.listing import Filter
from outbox.reader import NoOutbox, read_only
from outbox.states import UNFINISHED
from proxy.delivery.holds import Held
from proxy.duckbrain.address import Address, is_same_server
from proxy.duckbrain.client import NoReply, TooLarge
from proxy.duckbrain.inventory import Inventory, take_inventory
from proxy.duckbrain.reads import ReadFailed, Reads
from proxy.duckbrain.store import Stored, StoreError, namespace_folder, read_store
from proxy.reconcile.ledger import Ledger, LedgerError, read_ledger
from proxy.reconcile.project import Project

Progress = Callable[[str], None]


class NoVerdict(Exception):
    """The evidence is incomplete, so nothing may be concluded or written. The message names the cause."""

    @property
    def is_denied(self) -> bool:
        return isinstance(self.__cause__, ReadFailed) and self.__cause__.denied


@dataclass
class Evidence:
    ledger: Ledger
    served: Inventory
    stored: Stored | None = None
    # The open and parked entries of the namespace.
    unfinished: list[Entry] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


@contextmanager
def or_no_verdict() -> Iterator[None]:
    """Turns every failure to get at the evidence into `NoVerdict`."""
    try:
        yield
    except ReadFailed as error:
        advice = "; give a key that may read the namespace, in DUCKBRAIN_API_KEY or --api-key-file"
        raise NoVerdict(f"{error}{advice if error.denied else ''}") from error
    except TooLarge as error:
        raise NoVerdict("a reply from DuckBrain is too large to read") from error
    except (Held, NoReply, LedgerError, StoreError, OutboxError) as error:
        raise NoVerdict(str(error)) from error


def unfinished_entries(outbox: Path, namespace: str, upstream: Address | None) -> list[Entry]:
    """None if there is no outbox, or it is for another DuckBrain than `upstream`. Creates nothing."""
    try:
        with read_only(outbox) as queries, queries.snapshot():
            bound = queries.setting("upstream")
            if upstream and bound and not is_same_server(bound, str(upstream)):
                return []
            return list(queries.matching(Filter(UNFINISHED, namespace)))
    except NoOutbox:
        return []


async def gather(
    project: Project,
    reads: Reads,
    unfinished: Callable[[], list[Entry]],
    *,
    progress: Progress = lambda _: None,
) -> Evidence:
    """Raises `NoVerdict`. `unfinished` and `progress` may be called on another thread."""
    if project.events is None:
        raise NoVerdict("there is no ledger to go by; give --events FILE or --repo DIR")
    with or_no_verdict():
        progress("reading the ledger")
        ledger = await asyncio.to_thread(read_ledger, project.events)
        entries = await asyncio.to_thread(unfinished)
        stored = None
        if project.store:
            stored = await asyncio.to_thread(read_store, project.store, project.namespace, progress=progress)
        evidence = Evidence(ledger, await take_inventory(reads, progress=progress), stored, entries)

    if project.store and not stored:
        lack = f"the store has no folder {namespace_folder(project.store, project.namespace)}"
        if evidence.served.exists and not project.store_is_a_guess:
            raise NoVerdict(f"{lack}, though DuckBrain serves that namespace; check --store")
        evidence.warnings.append(f"{lack}, so it was not used")
    return evidence
