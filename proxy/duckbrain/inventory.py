"""Everything that DuckBrain serves of one namespace."""

from collections.abc import Callable
from dataclasses import dataclass, field

from proxy.duckbrain.reads import ReadFailed, Reads
from proxy.duckbrain.records import Record


@dataclass
class Inventory:
    exists: bool = True
    is_november: bool = False
    # The live records, by key.
    live: dict[str, list[Record]] = field(default_factory=dict)
    count: int = 0
    # Keys that DuckBrain lists and serves no record for.
    deleted: set[str] = field(default_factory=set)
    # Why the deleted keys are not known, if DuckBrain has them and would not tell.
    keys_failure: str | None = None


async def take_inventory(reads: Reads, *, progress: Callable[[str], None] = lambda _: None) -> Inventory:
    """Raises `ReadFailed` unless the listing is complete and the namespace readable or empty."""
    inventory = Inventory()
    progress("listing the namespace")
    # The keys come first, or one that is written between the two reads would pass for deleted.
    try:
        keys = await reads.keys()
    except ReadFailed as error:
        keys, inventory.keys_failure = [], str(error)

    records: dict[str, Record] = {}
    async for page in reads.pages(""):
        inventory.exists = not page.reply.lacks_namespace
        inventory.is_november = page.is_november
        records.update({record.id: record for record in page.records})
        progress(f"listing the namespace: {len(records):,} records")
    if inventory.exists and not records and (keys or inventory.keys_failure):
        is_empty = not await reads.check_readable() and await reads.was_emptied(keys)
        if not is_empty:
            raise ReadFailed("the namespace changed while it was being listed; try again")

    for record in records.values():
        inventory.live.setdefault(record.key, []).append(record)
    inventory.count = len(records)
    inventory.deleted = {key for key in keys if key not in inventory.live}
    return inventory
