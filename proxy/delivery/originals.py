"""Reads the record that a replace or a remove names, with its caller's credential."""

import asyncio
from collections.abc import Sequence

from outbox.audit import Remnant
from outbox.causes import Cause, Code
from outbox.edits import Edits
from outbox.records import Records
from proxy.delivery.holds import Held
from proxy.delivery.link import Link
from proxy.delivery.pacing import THROTTLED
from proxy.delivery.readback import Denied, Readers
from proxy.delivery.submission import NotStarted, Submission, Unprotected
from proxy.duckbrain.records import Record
from proxy.duckbrain.write import DEFAULT_NAMESPACE

_MAY_NOT_READ = "passed through without an entry or a read-back, since this credential may not read"
_NOT_SERVED = "passed through without an entry or a read-back, since DuckBrain serves no record with this id"


async def read_original(
    link: Link,
    readers: Readers,
    submission: Submission,
    credential_id: bytes,
    *,
    key: str | None,
    until: float,
) -> tuple[str, Record, Remnant | None]:
    """The namespace, the record, and what will tell that namespace's being empty from its being unreadable.

    Raises `NotStarted` or `Unprotected`.
    """
    write, credential = submission.parcel.write, submission.credential
    if not write.target_id:
        raise Unprotected(_NOT_SERVED)
    try:
        async with asyncio.timeout_at(until):
            if link.outage:  # it may be over, and this caller would get through by itself
                await link.probe()
            places = [write.namespace]
            if not write.namespace:
                # The generations differ in where it goes. An id is in one namespace at most, and DuckBrain
                # refuses the change if that is not the one.
                known = await readers.namespaces(credential_id, credential)
                places = [write.body_namespace or "", known.active if known else "", DEFAULT_NAMESPACE]
            for namespace in dict.fromkeys(filter(None, places)):
                reader = readers.get(namespace, credential_id, credential)
                if record := await reader.find(write.target_id, key):
                    return namespace, record, await reader.remnant()
    except Denied:
        raise Unprotected(_MAY_NOT_READ) from None
    except Held as held:
        raise NotStarted(held.cause) from None
    except TimeoutError:
        slow = Cause(Code.NO_REPLY, "DuckBrain did not serve its record within the deadline")
        if is_throttled := link.pacer.throttle(credential_id):
            link.pacer.note_turned_away(credential_id)
        raise NotStarted(THROTTLED if is_throttled else slow) from None
    raise Unprotected(_NOT_SERVED, places)


def write_off_unwanted(edits: Edits, *, memory_id: str, missing_in: Sequence[str], at: float) -> None:
    """A caller takes "not found" for the end of what it wanted deleted, so no restore may bring that back."""
    records, cause = Records(edits), "a caller deleted it while DuckBrain did not have it"
    for namespace in missing_in:
        if (record := records.with_memory_id(namespace, memory_id.lower())) and record.is_standing:
            records.write_off(record, cause)
            if entry := edits.entry(record.entry_id or 0):
                edits.note(entry, "write_off", at=at, cause=cause)
