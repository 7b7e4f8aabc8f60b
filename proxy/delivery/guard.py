"""Refuses a write that, together with what its namespace holds, would make it unreadable on August.

- A write is judged in the transaction that records it, after all entries recorded before it by any process.
  So of two that clash, just the first passes, however close they are.
- A namespace is learnt when the first write comes that could matter to it. Then writes cost no request.
- What was learnt goes stale, so a write is refused only by a layout that was learnt after it came.
- A write that can't be judged passes, after a short wait at most.
"""

import asyncio
import math
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from typing import TypeVar

from outbox.arrivals import Arrivals
from outbox.causes import Code
from outbox.edits import Edits
from outbox.entry import Entry, Headers
from outbox.errors import OutboxError
from outbox.store import Outbox
from proxy.delivery import layouts
from proxy.delivery.holds import monotonic
from proxy.delivery.layouts import RETRIES
from proxy.delivery.learner import PATIENCE, ROWS_AT_A_TIME, Asker, Known, Learner
from proxy.delivery.lines import IS_NOVEMBER
from proxy.delivery.link import Link
from proxy.delivery.submission import Parcel, Submission
from proxy.duckbrain.body import Refusal
from proxy.duckbrain.inference import Misfit
from proxy.duckbrain.layout import Harm, Layout, Line
from proxy.duckbrain.write import DEFAULT_NAMESPACE

T = TypeVar("T")

CLASH = "DuckBrain could not read the namespace"
# The share of its caller's time for which a write waits for its namespace to be learnt.
_SHARE, _SHARE_IF_HARMFUL = 0.375, 0.75

_MERGE = "stop DuckBrain and run `duckbrain-proxy recover --apply`, which merges the namespace's files"
_MENDS = {
    Misfit.CASE_CLASH: "Spell the name in one way",
    Misfit.HUGE_INTEGER: "Send the number as a string",
    Misfit.DATE_FORMATS: "Use the namespace's format, or give times with a fraction, as in 09:15:02.000Z",
    Misfit.LATE_NAME: f"Leave that member out, or {_MERGE}",
    Misfit.LATE_TYPE: f"Send the earlier type, or {_MERGE}",
}


class _LookAgain(Exception):
    def __init__(self, *, seems_harmful: bool) -> None:
        self.seems_harmful = seems_harmful


class Guard:
    def __init__(self, outbox: Outbox, link: Link, *, is_on: bool, now: Callable[[], float]) -> None:
        self._outbox = outbox
        self._is_on = is_on
        self._now = now
        self._learner = Learner(outbox, link)

    async def close(self) -> None:
        await self._learner.close()

    async def parse(self, parse: Callable[..., Parcel], credential: Headers) -> Parcel:
        """`parse` takes `guard`, and judges a write alone. Raises `Refusal`, but not for harm on November."""
        try:
            return parse(guard=self._is_on)
        except Refusal:
            with suppress(Refusal, OutboxError):
                parcel = parse(guard=False)
                asker = Asker(self._outbox.sealer.identify(credential), credential, seems_harmful=True)
                if await self._learner.is_november(parcel.write.namespace or DEFAULT_NAMESPACE, asker):
                    return parcel
            raise

    async def admit(
        self,
        submission: Submission,
        attempt: Callable[[Submission], Awaitable[T]],
        deadline: float,
        namespace: str | None = None,
    ) -> T:
        """Has `attempt` record the write, under `Submission.check`. Raises `Refusal`.

        A change is judged once it is completed, and `namespace` is where its record was found.
        """
        learner, write, came = self._learner, submission.parcel.write, monotonic()
        if not self._is_on or learner.was_november_lately or not write.key:
            return await attempt(submission)
        lines = layouts.lines_of(submission.parcel, at=self._now())
        matters, has_looked = layouts.may_matter(write, lines), False
        asker = Asker(self._outbox.sealer.identify(submission.credential), submission.credential)

        async def look(*, since: float) -> None:
            time = deadline - came
            wait = time * _SHARE_IF_HARMFUL if asker.seems_harmful else min(time * _SHARE, PATIENCE)
            with suppress(TimeoutError):
                async with asyncio.timeout_at(came + wait):
                    if write.follows_active and (asker.seems_harmful or learner.is_active_due):
                        await learner.ask_for_active(asker)
                    if name := namespace or layouts.destination(write, learner.active):
                        await learner.look(name, asker, since=since)

        if matters and write.follows_active and learner.is_active_due:
            await look(since=-math.inf)
        while True:
            name = namespace or layouts.destination(write, learner.active) or ""
            known = learner.known(name)
            if known is None or known.layout is None:
                is_due = not known or came >= known.fresh_until or not known.serves(asker, since=-math.inf)
                # Even a plain write can begin a file that pushes another out of the sample.
                if has_looked or not (name and is_due and (matters or await learner.has_store())):
                    return await attempt(submission)
            else:
                is_sure = not write.follows_active or learner.active_at >= came
                trial = _Trial(
                    known, name, learner.active, write.key, lines, asker, came, has_looked, is_sure
                )
                try:
                    return await attempt(replace(submission, check=trial.check))
                except _LookAgain as again:
                    if again.seems_harmful:
                        asker = asker._replace(seems_harmful=True, until=(came + deadline) / 2)
                finally:
                    learner.known(name)  # it may have grown
            has_looked = True
            await look(since=came if asker.seems_harmful else known.began + 1e-6 if known else -math.inf)


@dataclass
class _Trial:
    """One write against one layout. It runs in the outbox's thread."""

    known: Known
    namespace: str
    active: str | None
    key: str
    lines: list[Line]
    asker: Asker
    came: float
    has_looked: bool
    # Whether the write is sure to go to this namespace.
    is_sure: bool
    # The layout and its last entry, before this write was added.
    _before: tuple[Layout, int] | None = None

    @contextmanager
    def check(self, edits: Edits) -> Iterator[None]:
        """Raises `Refusal` or `_LookAgain`, but never for a repeat that joins an entry."""
        known, last_id = self.known, Arrivals(edits).last_id()
        # A refusal rolls back the other writes of its commit, and they are run again.
        if self._before and known.last_id > last_id:
            known.layout, known.last_id = self._before
        layout = self._caught_up(edits, last_id)
        yield
        if layout is None or (entry_id := Arrivals(edits).last_id()) == last_id:
            return
        later, harm = layout.after(self.lines)
        if harm:
            self._object(edits, layout, harm)
            # It passes, but may never land, as with a wrong key. In the layout it would excuse all others.
            later = layout
        self._before = layout, last_id
        known.layout, known.last_id, known.weight = later, entry_id, later.weight

    def _caught_up(self, edits: Edits, last_id: int) -> Layout | None:
        """The layout with all entries so far. None if it is too far behind, even after a look."""
        known, layout = self.known, self.known.layout
        assert layout
        is_behind = last_id > known.last_id
        missed = Arrivals(edits).since(self.namespace, known.last_id, ROWS_AT_A_TIME) if is_behind else []
        if not self.has_looked:
            # A new shape may clash with a write that bypassed the proxy, and a fault may have been repaired.
            is_old = self.came >= known.fresh_until and (
                known.is_partial or not layout.knows(self.lines) or layout.fault()
            )
            if is_old or len(missed) == ROWS_AT_A_TIME or edits.setting(RETRIES) != known.retries:
                raise _LookAgain(seems_harmful=False)
        if len(missed) == ROWS_AT_A_TIME:
            return None
        for _, lines in layouts.entries_lines(edits, missed, self.namespace, self.active) if missed else ():
            for line in lines:
                layout.append(line)
        known.last_id = last_id
        return layout

    def _object(self, edits: Edits, layout: Layout, harm: Harm) -> None:
        """Raises unless the write must pass."""
        # A stranger must not learn the namespace's names from a refusal.
        may_name = self.known.was_served or edits.is_accepted(self.asker.credential_id)
        if not (why := _why(layout, harm, self.lines, self.namespace, may_name=may_name)):
            return
        if not self.asker.seems_harmful:
            raise _LookAgain(seems_harmful=True)
        if self.is_sure and self.known.may_refuse(self.asker, came=self.came):
            refusal = Refusal(400, "VALIDATION_ERROR", why)
            refusal.key, refusal.namespace = self.key, self.namespace
            raise refusal


def _why(
    before: Layout, harm: Harm, lines: Sequence[Line], namespace: str, *, may_name: bool = True
) -> str | None:
    """None for a removal that nobody could make harmless. Its caller's wish then weighs more."""
    found = harm.found
    is_late = not found.is_sampled and found.cause is not Misfit.HUGE_INTEGER
    subject, mend = "it" if harm.is_own else "an earlier record", _MENDS[found.cause]
    if is_late and not harm.is_own:
        subject, mend = "an earlier record would leave the sample, and it", _MERGE[0].upper() + _MERGE[1:]
    if lines[0].row["action"] == "tombstone" and before.after(lines[:1])[1]:
        row = lines[0].row
        attributes = {name: value for name, value in row["attributes"].items() if name != "tombstone_reason"}
        ways = [_MERGE] if is_late and before.can_be_merged else []
        if not before.after([lines[0]._replace(row=row | {"attributes": attributes})])[1]:
            ways.insert(0, "remove the record with MCP's `forget`, giving no reason")
        if not ways:
            return None
        subject, mend = "its tombstone" if harm.is_own else subject, f"Instead, {', or '.join(ways)}"
    clash = f": {subject} {found.what}" if may_name else ""
    return f"{CLASH} {namespace!r} after this write{clash}. {mend}."


def harm_of_retry(
    edits: Edits, entry: Entry, learnt: dict[str, Layout | None] | None, *, at: float
) -> str | None:
    """Why a rejected or parked entry must not be sent. A retry asks nobody, so only the store can tell."""
    if entry.is_open or entry.removes or edits.setting(IS_NOVEMBER):
        return None
    try:
        learnt, parcel = {} if learnt is None else learnt, Parcel.stored(edits, entry)
    except Refusal:  # its delivery will say so
        return None
    lines = layouts.lines_of(parcel, at=at)[-1:]
    namespace = entry.namespace or layouts.destination(parcel.write, entry.active_namespace)
    was_refused = entry.cause_code is Code.GUARD and CLASH in (entry.cause or "")
    if not (namespace and (was_refused or layouts.may_matter(parcel.write, lines))):
        return None
    if namespace not in learnt:
        learnt[namespace] = layouts.from_store(edits, namespace)
    if layout := learnt[namespace]:
        later, harm = layout.after(lines)
        if harm:
            return f"the guard refuses it: {_why(layout, harm, lines, namespace)}"
        learnt[namespace] = later
    elif was_refused:
        return "it clashed with its namespace, and only the store could show that this is over; send it anew"
    edits.keep_setting(RETRIES, (edits.setting(RETRIES) or 0) + 1)
    return None
