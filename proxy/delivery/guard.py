"""Refuses a write that, together with what its namespace holds, would make it unreadable on August.

- A write is judged in the transaction that records it, after all entries recorded before it by any process.
  So of two that clash, just the first passes, however close they are.
- A namespace is learnt when the first write comes that could matter to it. Then writes cost no request.
- What was learnt goes stale, so a write is refused only by a layout that was learnt after it came.
- A write that can't be judged passes, after a short wait at most.

A layout changes only in the outbox's thread once it is shared. All else here belongs to the event loop.
"""

import asyncio
import math
from collections import OrderedDict
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from heapq import heappop, heappush
from itertools import count
from typing import NamedTuple, TypeVar

from outbox.arrivals import Arrivals
from outbox.causes import Code
from outbox.checks import Checks
from outbox.edits import Edits
from outbox.entry import Entry, Headers
from outbox.errors import OutboxError
from outbox.queries import Queries
from outbox.records import Records
from outbox.store import Outbox
from proxy.delivery import layouts
from proxy.delivery.holds import Held, monotonic
from proxy.delivery.layouts import MOST_ROWS, STORE, Draft, Timed, TooMuch
from proxy.delivery.lines import IS_NOVEMBER
from proxy.delivery.link import Link
from proxy.delivery.logs import log
from proxy.delivery.submission import Parcel, Submission
from proxy.duckbrain.body import Refusal
from proxy.duckbrain.client import NoReply, TooLarge
from proxy.duckbrain.inference import Misfit
from proxy.duckbrain.layout import Harm, Layout, Line
from proxy.duckbrain.reads import Page, ReadFailed, Reads
from proxy.duckbrain.records import Record
from proxy.duckbrain.replies import Reply
from proxy.duckbrain.write import DEFAULT_NAMESPACE

T = TypeVar("T")

CLASH = "DuckBrain could not read the namespace"
# The outbox's setting that counts retries. A retried entry has an old id, so no layout would notice it.
_RETRIES = "retries"
# How long a write waits for a namespace to be learnt, at most and as a share of its caller's time. One that
# seems harmful waits longer.
_WAIT, _SHARE, _SHARE_IF_HARMFUL = 1.0, 0.125, 0.5
# A new shape may clash with a direct write, so it has the namespace learnt again if that was this long ago.
_FRESH_SECONDS = 60.0
# From the store that costs no request, and may take this share of the time.
_STORE_SHARE = 0.05
_PAUSE_IF_TOO_MUCH = 3600.0
_LISTED_ROWS, _FEWER_ROWS, _LISTED_BYTES = 5000, 50, 8 * 2**20
_PAGE = 100
# In units of `Layout.weight`, for all namespaces together.
_MOST_WEIGHT = 2 * layouts.HEAVIEST

_MERGE = "stop DuckBrain and run `duckbrain-proxy recover --apply`, which merges the namespace's files"
_MENDS = {
    Misfit.CASE_CLASH: "Spell the name in one way",
    Misfit.HUGE_INTEGER: "Send the number as a string",
    Misfit.DATE_FORMATS: "Use the namespace's format, or give times with a fraction, as in 09:15:02.000Z",
    Misfit.LATE_NAME: f"Leave that member out, or {_MERGE}",
    Misfit.LATE_TYPE: f"Send the earlier type, or {_MERGE}",
}


@dataclass
class _Known:
    # None if the namespace could not be learnt, or needs no guard.
    layout: Layout | None
    began: float
    # Until when a write that seems harmless does not have it learnt again.
    fresh_until: float
    # The last entry that it includes.
    last_id: int = 0
    retries: object = None
    weight: int = 50
    # The credential that could not read it.
    denied: bytes | None = None
    # The credential with which DuckBrain was asked, as far as it could be.
    asked_with: bytes | None = None

    def may_refuse(self, credential_id: bytes, *, came: float) -> bool:
        return self.began >= came and self.asked_with == credential_id


class _Start(NamedTuple):
    """What the outbox says before a namespace is read."""

    is_november: bool | None
    store: str | None
    retries: object
    last_id: int
    unfinished: list[int]
    # Whether a check has found all of the namespace's records in the copy.
    is_covered: bool

    @classmethod
    def of(cls, queries: Queries, namespace: str) -> "_Start":
        arrivals = Arrivals(queries)
        return cls(
            queries.setting(IS_NOVEMBER),
            queries.setting(STORE),
            queries.setting(_RETRIES),
            arrivals.last_id(),
            arrivals.open_ids(namespace, MOST_ROWS),
            Checks(queries).of(namespace).uncovered == 0,
        )


class _LookAgain(Exception):
    def __init__(self, *, seems_harmful: bool) -> None:
        self.seems_harmful = seems_harmful


class Guard:
    def __init__(self, outbox: Outbox, link: Link, *, is_on: bool, now: Callable[[], float]) -> None:
        self._outbox = outbox
        self._link = link
        self._is_on = is_on
        self._now = now
        # The least recently used first.
        self._known: OrderedDict[str, _Known] = OrderedDict()
        self._counted: dict[str, int] = {}
        self._weight = 0
        # Each look that is under way, and when it began.
        self._learning: dict[str, tuple[asyncio.Task[None], float]] = {}
        # One namespace at a time is in memory whole.
        self._building = asyncio.Lock()
        # What DuckBrain last said: its generation and its active namespace, and when.
        self._is_november: bool | None = None
        self._generation_at = -math.inf
        self._active: str | None = None
        self._active_at = self._active_asked_at = -math.inf

    async def close(self) -> None:
        tasks = [task for task, _ in self._learning.values()]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    async def parse(self, parse: Callable[..., Parcel], credential: Headers) -> Parcel:
        """`parse` takes `guard`, and judges a write alone. Raises `Refusal`, but not for harm on November."""
        try:
            return parse(guard=self._is_on)
        except Refusal:
            with suppress(Refusal, Held, NoReply, ReadFailed, TooLarge, OutboxError, TimeoutError):
                parcel = parse(guard=False)
                async with asyncio.timeout(_WAIT):
                    is_november = self._is_november
                    if is_november is None:
                        is_november = await self._outbox.read(partial(Queries.setting, name=IS_NOVEMBER))
                    if is_november is None:
                        namespace = parcel.write.namespace or DEFAULT_NAMESPACE
                        credential_id = self._outbox.sealer.identify(credential)
                        await self._list(self._reads(namespace, credential_id, credential, to_refuse=True), 1)
                if is_november or self._is_november:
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
        write, came = submission.parcel.write, monotonic()
        is_november = self._is_november and came < self._generation_at + _PAUSE_IF_TOO_MUCH
        if not self._is_on or is_november or not write.key:
            return await attempt(submission)
        lines = layouts.lines_of(submission.parcel, at=self._now())
        matters, seems_harmful, has_looked = layouts.may_matter(write, lines), False, False
        credential_id = self._outbox.sealer.identify(submission.credential)

        async def look(*, since: float) -> None:
            wait = (deadline - came) * (_SHARE_IF_HARMFUL if seems_harmful else _SHARE)
            with suppress(TimeoutError):
                async with asyncio.timeout_at(came + (wait if seems_harmful else min(wait, _WAIT))):
                    if write.follows_active and (
                        seems_harmful or came > self._active_asked_at + _FRESH_SECONDS
                    ):
                        await self._ask_for_active(credential_id, submission.credential, seems_harmful)
                    if name := namespace or layouts.destination(write, self._active):
                        await self._learnt(name, credential_id, submission.credential, since, seems_harmful)

        if matters and write.follows_active and came > self._active_asked_at + _FRESH_SECONDS:
            await look(since=-math.inf)
        while True:
            name = namespace or layouts.destination(write, self._active) or ""
            known = self._use(name)
            if known is None or known.layout is None:
                is_due = not known or came >= known.fresh_until or known.denied not in (None, credential_id)
                if not (name and matters and is_due) or has_looked:
                    return await attempt(submission)
            else:
                is_sure = not write.follows_active or self._active_at >= came
                trial = _Trial(known, name, self._active, submission.parcel, lines, came)
                trial.may_refuse = seems_harmful and is_sure and known.may_refuse(credential_id, came=came)
                trial.has_looked, trial.was_harmful = has_looked, seems_harmful
                try:
                    return await attempt(replace(submission, check=trial.check))
                except _LookAgain as again:
                    seems_harmful = again.seems_harmful
                finally:
                    self._use(name)  # it may have grown
            has_looked = True
            await look(since=came if seems_harmful else known.began + 1e-6 if known else -math.inf)

    # Remembering

    def _use(self, namespace: str) -> _Known | None:
        if known := self._known.get(namespace):
            self._keep(namespace, known)
        return known

    def _keep(self, namespace: str, known: _Known) -> None:
        if self._known.pop(namespace, None):
            self._weight -= self._counted.pop(namespace)
        self._known[namespace], self._counted[namespace] = known, known.weight
        self._weight += known.weight
        while self._weight > _MOST_WEIGHT:
            self._weight -= self._counted.pop(self._known.popitem(last=False)[0])

    # Learning

    def _reads(self, namespace: str, credential_id: bytes, credential: Headers, *, to_refuse: bool) -> Reads:
        """Under the rate limit, only a write that seems harmful is worth a request."""

        async def get(target: str, max_bytes: int) -> Reply:
            if self._link.silence or (self._link.pacer.throttle(credential_id) and not to_refuse):
                raise Held("a write must not wait for this read", 0)
            return await self._link.get_aside(credential_id, credential, target, max_bytes)

        return Reads(get, namespace)

    async def _ask_for_active(self, credential_id: bytes, credential: Headers, to_refuse: bool) -> None:
        began = self._active_asked_at = monotonic()
        with suppress(Held, NoReply, ReadFailed, TooLarge):
            said = await self._reads("", credential_id, credential, to_refuse=to_refuse).namespaces()
            self._active, self._active_at = said.active if said else None, began

    async def _learnt(
        self, namespace: str, credential_id: bytes, credential: Headers, since: float, to_refuse: bool
    ) -> None:
        """Waits for a look that began at `since` or later. The look goes on if its waiter gives up."""
        while True:
            known = self._known.get(namespace)
            if known and (known.may_refuse(credential_id, came=since) if to_refuse else known.began >= since):
                return
            is_own = namespace not in self._learning
            if is_own:
                learning = self._learn(namespace, credential_id, credential, to_refuse=to_refuse)
                self._learning[namespace] = asyncio.create_task(learning), monotonic()
            task, began = self._learning[namespace]
            # A slow look holds up the writes of its first moment, and no later ones.
            await asyncio.wait([task], timeout=None if to_refuse else began + _WAIT - monotonic())
            if is_own or not task.done():
                return

    async def _learn(
        self, namespace: str, credential_id: bytes, credential: Headers, *, to_refuse: bool
    ) -> None:
        began, earlier, draft = monotonic(), self._known.get(namespace), Draft()
        known = _Known(None, began, began + _FRESH_SECONDS)
        try:
            reads = self._reads(namespace, credential_id, credential, to_refuse=to_refuse)
            if await self._fill(known, draft, namespace, reads, to_refuse) or to_refuse:
                known.asked_with = credential_id
        except TooMuch:
            known.fresh_until = began + _PAUSE_IF_TOO_MUCH
            log.warning("guard.too_large", namespace=namespace)
        except (Held, NoReply, ReadFailed, TooLarge, OutboxError, OSError) as error:
            if isinstance(error, Held):  # that has cost no request
                known.fresh_until = began
            elif isinstance(error, ReadFailed) and error.denied:
                known.denied = credential_id
            if earlier and earlier.layout:
                earlier.fresh_until, known = known.fresh_until, earlier
        except Exception:  # a defect here must cost no write
            log.exception("guard.failed", namespace=namespace)
        finally:
            draft.is_abandoned = True
            del self._learning[namespace]
        self._keep(namespace, known)

    async def _fill(self, known: _Known, draft: Draft, namespace: str, reads: Reads, to_refuse: bool) -> bool:
        """Gives whether a layout was made with DuckBrain's answer."""
        earlier = self._known.get(namespace)
        start = await self._outbox.read(partial(_Start.of, namespace=namespace))
        if start.is_november and self._is_november is None:
            return False
        folder = await asyncio.to_thread(layouts.folder_in, start.store, namespace) if start.store else None
        is_august = self._is_november is False or (self._is_november is None and start.is_november == 0)
        page = None
        # Before a refusal DuckBrain is asked in any case. It may be November by now, or have another store.
        if to_refuse or not (folder and is_august):
            # The outbox alone is enough to bear out what a read has shown before.
            is_enough = to_refuse if earlier and earlier.layout else start.is_covered
            can_do_without = is_august and (folder or is_enough)
            try:
                async with asyncio.timeout(2 * _WAIT if can_do_without else None):
                    page = await self._list(reads, 1 if folder else _LISTED_ROWS)
            except (Held, NoReply, ReadFailed, TimeoutError) as error:
                # A stranger must not learn the namespace's names from a refusal.
                if not can_do_without or (isinstance(error, ReadFailed) and error.status == 401):
                    raise
                known.fresh_until = known.began
            if page and self._is_november:
                return False
        async with self._building:
            started = monotonic()
            if folder:
                if await asyncio.to_thread(layouts.is_of_november, folder):
                    return False
                await asyncio.to_thread(draft.read_store, folder)
                if page and any(hash(record.id) not in draft.ids for record in page.records):
                    return False  # these are not DuckBrain's files
            else:
                await self._replay(draft, namespace, page)
            last_id, later = await self._outbox.read(
                lambda queries: (
                    Arrivals(queries).last_id(),
                    Arrivals(queries).since(namespace, start.last_id, MOST_ROWS),
                )
            )
            ids = sorted({*start.unfinished, *later})
            for first in range(0, len(ids), _PAGE):
                some = ids[first : first + _PAGE]
                await self._outbox.read(
                    partial(draft.add_entries, ids=some, namespace=namespace, active=self._active)
                )
            await asyncio.to_thread(draft.layout.fault)
        known.layout, known.weight = draft.layout, draft.layout.weight
        known.last_id, known.retries = last_id, start.retries
        if folder:
            known.fresh_until = monotonic() + (monotonic() - started) / _STORE_SHARE
        return page is not None

    async def _list(self, reads: Reads, rows: int) -> Page:
        try:
            page = await reads.sample(rows, _LISTED_BYTES)
        except TooLarge:
            page = await reads.sample(_FEWER_ROWS, _LISTED_BYTES)
        is_missing = page.reply.lacks_namespace
        self._is_november = page.reply.status == 404 if is_missing else page.is_november
        self._generation_at = monotonic()
        return page

    async def _replay(self, draft: Draft, namespace: str, page: Page | None) -> None:
        """Writes the copy's records, and those that only the read shows, in the order of their times."""
        if page and page.reply.lacks_namespace:
            return
        ids = await self._outbox.read(lambda queries: Arrivals(queries).record_ids(namespace, MOST_ROWS))
        served = page.records if page else []
        order, waiting = count(), list[tuple[float, int, Line]]()

        def add(lines: Sequence[Timed], *, until: float) -> None:
            for at, line in lines:
                heappush(waiting, (at, next(order), line))
            while waiting and waiting[0][0] <= until:
                draft.add([heappop(waiting)[2]])

        def not_copied(queries: Queries, some: Sequence[Record]) -> list[Record]:
            records = Records(queries)
            copies = ((each, records.with_memory_id(namespace, each.id)) for each in some)
            return [each for each, copy in copies if not (copy and copy.id in copied)]

        is_whole = page and page.has_more is False and page.rows
        live, copied = {each.id for each in served} if is_whole else None, set(ids)
        for first in range(0, len(served), 10 * _PAGE):
            others = await self._outbox.read(partial(not_copied, some=served[first : first + 10 * _PAGE]))
            await asyncio.to_thread(lambda some: add(layouts.served_lines(some), until=-math.inf), others)
        for first in range(0, len(ids), _PAGE):
            some = ids[first : first + _PAGE]
            lines = await self._outbox.read(partial(layouts.copied_lines, ids=some, live=live))
            until = max((each.at for each in lines if each.line.row.get("action") != "tombstone"), default=0)
            await asyncio.to_thread(add, lines, until=until)
        await asyncio.to_thread(add, [], until=math.inf)
        if served:
            await asyncio.to_thread(draft.layout.vouch_for, layouts.names_of(served[0]))


@dataclass
class _Trial:
    """One write against one layout."""

    known: _Known
    namespace: str
    active: str | None
    parcel: Parcel
    lines: list[Line]
    came: float
    may_refuse: bool = False
    # Whether this write has had the namespace looked at, and whether because it seemed harmful.
    has_looked: bool = False
    was_harmful: bool = False

    @contextmanager
    def check(self, edits: Edits) -> Iterator[None]:
        """Raises `Refusal` or `_LookAgain`, but never for a repeat that joins an entry."""
        known, arrivals = self.known, Arrivals(edits)
        assert known.layout
        last_id = arrivals.last_id()
        missed = arrivals.since(self.namespace, known.last_id, _PAGE) if last_id > known.last_id else []
        if not self.has_looked:
            is_doubtful = not known.layout.knows(self.lines) or known.layout.fault()
            is_old = self.came >= known.fresh_until and is_doubtful
            if is_old or len(missed) == _PAGE or edits.setting(_RETRIES) != known.retries:
                raise _LookAgain(seems_harmful=False)
        if len(missed) == _PAGE:  # it stays behind until it has been learnt again
            yield
            return
        for _, lines in layouts.entries_lines(edits, missed, self.namespace, self.active):
            for line in lines:
                known.layout.append(line)
        known.last_id = last_id
        yield
        if (entry_id := arrivals.last_id()) == last_id:
            return
        later, harm = known.layout.after(self.lines)
        if harm and (why := _why(known.layout, harm, self.lines, self.namespace)):
            if self.may_refuse:
                refusal = Refusal(400, "VALIDATION_ERROR", why)
                refusal.key, refusal.namespace = self.parcel.write.key, self.namespace
                raise refusal
            if not self.was_harmful:
                raise _LookAgain(seems_harmful=True)
        known.layout, known.last_id, known.weight = later, entry_id, later.weight


def _why(before: Layout, harm: Harm, lines: Sequence[Line], namespace: str) -> str | None:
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
    return f"{CLASH} {namespace!r} after this write: {subject} {found.what}. {mend}."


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
        learnt[namespace] = _from_disk(edits, namespace)
    if layout := learnt[namespace]:
        later, harm = layout.after(lines)
        if harm:
            return f"the guard refuses it: {_why(layout, harm, lines, namespace)}"
        learnt[namespace] = later
    elif was_refused:
        return "it clashed with its namespace, and only the store could show that this is over; send it anew"
    edits.keep_setting(_RETRIES, (edits.setting(_RETRIES) or 0) + 1)
    return None


def _from_disk(queries: Queries, namespace: str) -> Layout | None:
    start, draft = _Start.of(queries, namespace), Draft()
    with suppress(OSError, TooMuch):
        folder = layouts.folder_in(start.store, namespace)
        if folder and start.is_november == 0 and not layouts.is_of_november(folder):
            draft.read_store(folder)
            draft.add_entries(queries, start.unfinished, namespace, None)
            return draft.layout
    return None
