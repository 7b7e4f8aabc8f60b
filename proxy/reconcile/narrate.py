"""Writes one tick's narration, under the key that a census will look for."""

from collections.abc import Callable
from typing import NamedTuple

from outbox.entry import Entry
from proxy.delivery.errands import Errand, Writer
from proxy.delivery.failures import NoVerdict, or_no_verdict
from proxy.duckbrain.reads import Reads, common_prefix
from proxy.duckbrain.records import Record
from proxy.reconcile.keys import KeyPolicy, highest_narrated
from proxy.reconcile.ledger import LONGEST_JUMP
from proxy.reconcile.plan import body_of


class NotRecorded(Exception):
    """The content is not confirmed under the tick's key. The message names the cause."""


class Narrated(NamedTuple):
    record: Record
    # False if it was there before.
    is_new: bool


async def narrate(
    tick: int,
    content: str,
    policy: KeyPolicy,
    reads: Reads,
    writer: Writer,
    *,
    earlier: Callable[[Errand], Entry | None] = lambda _: None,
) -> Narrated:
    """Raises `NotRecorded`, `OutboxError`, or `NoVerdict` if DuckBrain cannot tell what it has.

    `earlier` gives the unfinished entry of an earlier try at the same write, if there is one.
    """
    keys = policy.keys(tick)
    try:
        with or_no_verdict():
            records = await _survey(keys, policy, reads)
    except NoVerdict as error:
        # With one possible key there is nothing to decide, so the outbox can keep the write for later.
        if len(keys) > 1 or error.is_denied:
            raise
        records = []
    if there := [record for record in records if record.key in keys]:
        return Narrated(_holding(content, there), is_new=False)

    filings = filter(None, (policy.locate(record.key) for record in records))
    key = policy.key_to_write(tick, highest_narrated(filings, up_to=tick + LONGEST_JUMP))
    errands = {
        each: Errand(policy.namespace, body_of(each, content, {}), "record", tick, frozenset(keys) - {each})
        for each in keys
    }
    with or_no_verdict():  # the earlier try may have chosen another family
        entry = next(filter(None, map(earlier, errands.values())), None)
    key = entry.key if entry else key
    result = await (writer.resume(entry) if entry else writer.write(errands[key]))
    if result.error:
        raise NotRecorded(f"{key} is not confirmed: {result.error}")
    # A confirmation covers id and key. The content is compared here, whoever wrote it.
    with or_no_verdict():
        looks = [await reads.look(each) for each in ([key] if result.memory_id else keys)]
    record = _holding(content, [record for look in looks for record in look.records])
    return Narrated(record, is_new=record.id == result.memory_id)


async def _survey(keys: list[str], policy: KeyPolicy, reads: Reads) -> list[Record]:
    """At least the records under `keys`, and if they are to choose the family, those of every tick."""
    heads = keys if policy.fixed else [family.head for family in policy.accepted]
    records = []
    for prefix in dict.fromkeys(common_prefix([head]) for head in heads):
        async for page in reads.pages(prefix):
            records += [
                record
                for record in page.records
                if not (record.key in keys and await reads.is_deleted(record, page.reply.date))
            ]
    if not records:
        await reads.check_readable()
    return records


def _holding(content: str, records: list[Record]) -> Record:
    for record in records:
        if record.has_content(content):
            return record
    if not records:
        raise NotRecorded("the record was deleted as soon as it was written")
    raise NotRecorded(
        f"{records[0].key} already has a record ({records[0].id}) with other content, which stays"
    )
