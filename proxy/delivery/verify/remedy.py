"""`verify --apply`: records a rewrite for each loss that may have one, and sees it through the courier."""

import asyncio
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial

from outbox.audit import Audit
from outbox.bounds import check_room
from outbox.edits import Edits
from outbox.entry import Entry, Headers
from outbox.errors import OutboxError
from outbox.queries import Queries
from outbox.states import State
from outbox.store import Outbox
from proxy.delivery import mending
from proxy.delivery.errands import Writer
from proxy.delivery.holds import PAUSED
from proxy.delivery.rewrites import Obsolete, check
from proxy.delivery.submission import Parcel, Submission
from proxy.delivery.verify.judgement import Fate, Finding, Remedy

ORIGIN = "verify"
# Enough to share reads, and few enough to finish within --wait under DuckBrain's usual rate limit.
_AT_ONCE = 8


@dataclass
class Remedies:
    outbox: Outbox
    writer: Writer
    attempts: int
    credential: Headers = field(default=(), repr=False)
    # Why no more rewrites are begun: the next would meet the same.
    _trouble: str | None = None

    async def apply(
        self, findings: Sequence[Finding], *, progress: Callable[[str], None] = lambda _: None
    ) -> list[Finding]:
        """The findings as they stand afterwards."""
        done = [finding for finding in findings if not finding.remedy]
        due = [finding for finding in findings if finding.remedy]
        for start in range(0, len(due), _AT_ONCE):
            progress(f"mending: {start:,} of {len(due):,} done")
            done += await asyncio.gather(*map(self._apply, due[start : start + _AT_ONCE]))
        return done

    async def _apply(self, finding: Finding) -> Finding:
        if self._trouble:
            return finding._replace(cause=f"not tried: {self._trouble}")
        try:
            if finding.remedy is Remedy.WRITE_OFF:
                await self.outbox.write(partial(_write_off, finding))
                return Finding(finding.entry, Fate.WRITTEN_OFF, finding.cause)
            return await self._rewrite(finding)
        except (Obsolete, mending.Declined) as reason:
            return Finding(finding.entry, Fate.LOST, f"not written again: {reason}")
        except OutboxError as error:
            self._trouble = str(error)
            return finding._replace(cause=f"not written again: {error}")

    async def _rewrite(self, finding: Finding) -> Finding:
        rewrite = await self.outbox.write(partial(self._record, finding.entry))
        result = await self.writer.resume(rewrite)
        if result.memory_id:
            cause = f"written again as entry {rewrite.id}"
            return Finding(finding.entry, Fate.RESTORED, cause, restored_as=result.memory_id)
        now = await self.outbox.read(partial(Queries.entry, entry_id=rewrite.id))
        if now and now.state is State.REJECTED:
            raise Obsolete(now.cause)
        if now and now.is_open:
            self._trouble = result.error
        return finding._replace(cause=f"not restored: {result.error}")

    def _record(self, lost: Entry, edits: Edits) -> Entry:
        """In one transaction, so that runs which overlap or follow a crash share one rewrite."""
        if edits.is_paused():
            raise OutboxError(PAUSED)
        at, sealer = time.time(), self.outbox.sealer
        if earlier := Audit(edits).rewrite(lost):
            if earlier.state is not State.PARKED:
                return earlier
            how = mending.Retry(credential=self.credential, sealer=sealer)
            return mending.retry(edits, earlier, how, at=at)
        check(edits, lost.id)
        request = Parcel.stored(edits, lost).addressed_to(lost.namespace)
        draft = Submission(
            parcel=Parcel.of(request),
            credential=self.credential,
            if_absent=True,
            origin=ORIGIN,
            max_attempts=self.attempts,
        ).draft(sealer, at=at)
        check_room(edits, request.size, draft.credential_id)
        return edits.record(draft._replace(restores=lost.id), request)


def _write_off(finding: Finding, edits: Edits) -> None:
    entry = edits.entry(finding.entry.id)
    if entry and all(event.action != Remedy.WRITE_OFF for event in edits.history(entry.id)):
        edits.note(entry, Remedy.WRITE_OFF, at=time.time(), cause=f"its record is lost, and {finding.cause}")
