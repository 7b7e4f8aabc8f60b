"""Writes lost records again over HTTP, each as an entry of its own that is delivered like any other."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from functools import partial

from outbox.bounds import check_room
from outbox.edits import Edits
from outbox.entry import Entry, Request
from outbox.errors import OutboxError
from outbox.queries import Queries
from outbox.records import Expected, Records
from outbox.sealing import Sealer
from outbox.states import State
from proxy.delivery import mending, rewrites
from proxy.delivery.errands import ThroughOutbox
from proxy.delivery.holds import PAUSED
from proxy.delivery.lines import record_row
from proxy.delivery.submission import Parcel, Submission
from proxy.duckbrain.body import JSON_TYPE, Refusal
from proxy.duckbrain.lines import as_post
from proxy.duckbrain.write import write_target
from proxy.health.words import Counted
from proxy.recovery import judge
from proxy.recovery.survey import Finding

# Enough to share reads, and few enough to finish within --wait under DuckBrain's usual rate limit.
_AT_ONCE = 8


@dataclass
class Rewriter:
    writer: ThroughOutbox
    # Waits for leave to write one more record, and gives why not if there is none.
    admit: Callable[[], Awaitable[str | None]] | None = None
    # Whether a rewrite that was parked is tried again. Only a person should ask for that.
    retries_parked: bool = True
    # Why no more rewrites are begun: the next would meet the same.
    _trouble: str | None = None

    async def rewrite(self, findings: Sequence[Finding], progress: Callable[[str], None]) -> list[Finding]:
        """`findings` are of one namespace, the oldest first. Gives them as they stand afterwards."""
        by_key: dict[str, list[Finding]] = {}
        for finding in findings:
            by_key.setdefault(finding.record.key, []).append(finding)
        done, keys = list[Finding](), iter(by_key.values())

        async def work() -> None:
            for versions in keys:
                is_in_order = True
                for finding in versions:
                    progress(Counted(len(done), len(findings), "records written again"))
                    waits = finding._replace(
                        obstacle="not tried: an earlier value of its key has to go first"
                    )
                    done.append(await self._attempt(finding) if is_in_order else waits)
                    # One that can never go has no remedy left, and holds up no other.
                    is_in_order = done[-1].remedy is None

        self._trouble = None
        await asyncio.gather(*(work() for _ in range(_AT_ONCE)))
        return done

    async def _attempt(self, finding: Finding) -> Finding:
        if why := self._trouble or (self.admit and await self.admit()):
            return finding._replace(obstacle=f"not tried: {why}")
        try:
            return await self._rewrite(finding)
        except (rewrites.Obsolete, Refusal) as reason:
            return finding._replace(remedy=None, obstacle=f"not written again: {reason}")
        except mending.Declined as reason:
            return finding._replace(obstacle=f"not written again: {reason}")
        except OutboxError as error:
            self._trouble = str(error)
            return finding._replace(obstacle=f"not written again: {error}")

    async def _rewrite(self, finding: Finding) -> Finding:
        outbox = await self.writer.handover.ready()
        entry = await outbox.write(partial(self._record, finding.record, outbox.sealer))
        result = await self.writer.resume(entry)
        if result.memory_id:
            reason = judge.STOOD_IN._replace(cause=f"written again as entry {entry.id}")
            return Finding(finding.record, reason, stand_in=result.memory_id)
        now = await outbox.read(partial(Queries.entry, entry_id=entry.id))
        if now and now.state is State.REJECTED:
            raise rewrites.Obsolete(now.cause)
        if now and now.is_open:
            self._trouble = result.error
        return finding._replace(obstacle=f"not restored: {result.error}")

    def _record(self, lost: Expected, sealer: Sealer, edits: Edits) -> Entry:
        """In one transaction, so that runs which overlap or follow a crash share one rewrite."""
        if edits.is_paused():
            raise OutboxError(PAUSED)
        records, at, credential = Records(edits), time.time(), self.writer.credential
        lost = records.with_memory_id(lost.namespace, lost.memory_id) or lost
        earlier = edits.entry(lost.rewrite_id or 0)
        if earlier and earlier.state is State.PARKED:
            if not self.retries_parked:
                raise mending.Declined(f"entry {earlier.id}, which writes it again, is parked")
            return mending.retry(edits, earlier, mending.Retry(credential=credential, sealer=sealer), at=at)
        if earlier and earlier.state not in (State.REJECTED, State.DISCARDED):
            return earlier
        rewrites.check(edits, lost if lost.is_amiss else None)
        row = record_row(records, lost, records.bodies([lost.id])[lost.id])
        if not (body := row and as_post(row)):
            raise rewrites.Obsolete("it has no text, so only DuckBrain's store can take it")
        request = Request(write_target(lost.namespace), (JSON_TYPE,), body)
        draft = Submission(
            parcel=Parcel.of(request),
            credential=credential,
            if_absent=True,
            origin=rewrites.ORIGIN,
            max_attempts=self.writer.attempts,
        ).draft(sealer, at=at)
        check_room(edits, request.size, draft.credential_id)
        entry = edits.record(draft._replace(restores=lost.entry_id), request)
        records.link_rewrite(lost, entry)
        return entry
