"""Checks one namespace, with as few reads as will show a loss.

It blocks on the outbox and parses whole listings, so it runs on a thread, with an event loop of its own.
"""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine, Iterable
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from outbox.audit import Audit
from outbox.entry import Entry, Operation
from outbox.queries import Queries
from outbox.reader import read_only
from outbox.troubles import Troubles
from proxy.delivery.verify.judgement import Fate, Finding
from proxy.delivery.verify.survey import Scope, Survey, Verifier
from proxy.duckbrain.reads import Get, Reads
from proxy.duckbrain.replies import Reply
from proxy.health.findings import FindingCode

T = TypeVar("T")

AMISS = {
    Fate.LOST: FindingCode.RECORDS_LOST,
    Fate.UNCLEAR: FindingCode.RECORDS_UNCLEAR,
    Fate.CAME_BACK: FindingCode.RECORDS_RETURNED,
}


class Job(NamedTuple):
    outbox: Path
    namespace: str
    store: Path | None
    # What must not get into a cause.
    secrets: list[str]
    # Entries confirmed since then have not been checked yet. 0 asks for a survey of all.
    since: float


class Examined(NamedTuple):
    # When the newest entry that it covers was confirmed.
    until: float
    # All that is amiss in the namespace, or None if the check was a short one and found nothing.
    amiss: list[Finding] | None


async def examine(job: Job, get: Get) -> Examined:
    """Raises what `Verifier` raises."""
    reads = Reads(get, job.namespace, hide=job.secrets)
    with read_only(job.outbox) as queries:

        async def survey(since: float) -> list[Finding]:
            found = Survey()
            await Verifier(Audit(queries), reads, job.namespace, Scope(since, job.store)).add_to(found)
            return [each for each in found.findings if each.fate in AMISS]

        async def is_as_left(entry: Entry) -> bool:
            return bool(await reads.by_id(str(entry.memory_id))) != (entry.operation is Operation.REMOVE)

        troubles = Troubles(queries)
        last = troubles.last_confirmed(job.namespace)
        newest = last and troubles.newest_standing(job.namespace, up_to=last.id)
        newest = newest or troubles.newest_standing(job.namespace)
        until = last.updated_at if last else job.since
        if job.since:
            samples = [newest] if newest else []
            samples += [last] if last and last.operation is Operation.REMOVE else []
            is_well = all([await is_as_left(each) for each in samples])
            # One write after a restore from a backup is enough for the newest record to be there. So read
            # back all since the last check, and with them the record that was the newest then.
            if is_well and (until <= job.since or not await survey(job.since)):
                return Examined(until, None)
        return Examined(until, await survey(0))


def no_longer_amiss(queries: Queries, namespace: str, findings: Iterable[Finding]) -> list[int]:
    """The entries that an earlier check found amiss, and that the findings of a full survey do not."""
    known = Troubles(queries).amiss_ids(namespace, list(AMISS.values()))
    return list(known.difference(each.entry.id for each in findings if each.fate in AMISS))


async def on_a_thread(work: Callable[[Get], Coroutine[Any, Any, T]], get: Get) -> T:
    """Runs `work` apart from this loop, and makes its requests here. Cancelling ends it at its next one."""
    loop, is_over = asyncio.get_running_loop(), Future[None]()

    async def request(target: str, max_bytes: int) -> Reply:
        return await get(target, max_bytes)

    def ask(target: str, max_bytes: int) -> Awaitable[Reply]:
        answer = asyncio.run_coroutine_threadsafe(request(target, max_bytes), loop)
        is_over.add_done_callback(lambda _: answer.cancel())
        return asyncio.wrap_future(answer)

    thread = asyncio.ensure_future(asyncio.to_thread(lambda: asyncio.run(work(ask))))
    try:
        return await asyncio.shield(thread)
    finally:
        is_over.set_result(None)
        # Its connection must be closed before the outbox is.
        with suppress(Exception, asyncio.CancelledError):
            await thread
