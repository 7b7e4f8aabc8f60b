"""Refuses a write that, together with what its namespace holds, would make it unreadable on August.

- A write is judged in the transaction that records it, after all entries recorded before it by any process.
  So of two that clash, just the first passes, however close they are.
- A namespace is learnt when the first write comes that could matter to it. Then writes cost no request.
- What was learnt goes stale, so a write is refused only by a layout that was learnt after it came.
- A write that can't be judged passes, after a short wait at most.

A namespace's *layout* is its files, with the names and types of the attributes in each. A *study* learns it
from the store if that is known, else from a listing and the outbox's copy. It runs in the background, so it
goes on when its write stops waiting. Once a layout is shared, it changes only in the outbox's thread.
"""

import asyncio
import math
from collections import OrderedDict
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from heapq import heappop, heappush
from itertools import count
from typing import NamedTuple, TypeVar

from outbox.edits import Edits
from outbox.entry import Headers
from outbox.files import OutboxError
from outbox.queries import Queries
from outbox.store import Outbox
from proxy.duckbrain.address import IS_NOVEMBER, REMEMBERED
from proxy.duckbrain.inference import Breakage, Layout, Line
from proxy.duckbrain.parsed import ParsedWrite
from proxy.duckbrain.reads import ListingPage, ReadFailed, Reads
from proxy.duckbrain.replies import NoReply, Reply, TooLarge
from proxy.duckbrain.write import DEFAULT_NAMESPACE, Refusal
from proxy.engine import layouts
from proxy.engine.layouts import MOST_ROWS, RETRIES, Draft, Start, Timed, TooMuch
from proxy.engine.upstream import Upstream
from proxy.logs import log
from proxy.tasks import RetryLater, cancel, monotonic

# The longest that a study holds up a write that seems harmless. A read that it can do without gets half.
PATIENCE = 3.0
# What a request has shown is trusted for this long.
_FRESH_SECONDS = 60.0
# A check can find the store at any moment.
_SETTINGS_LAST = 1.0
# A study that needs no request may take this share of the time.
_SHARE_OF_TIME = 0.05
_LONG_PAUSE = 3600.0
_LISTED_ROWS, _FEWER_ROWS, _LISTED_BYTES = 5000, 50, 8 * 2**20
ROWS_AT_A_TIME = 100
# Each has a whole listing in memory, and keeps DuckBrain from callers' reads.
_STUDIES_AT_ONCE = 3
# In units of `Layout.weight`, for all namespaces together.
_MOST_WEIGHT = 2 * layouts.HEAVIEST
_UNANSWERED = (RetryLater, NoReply, ReadFailed, TooLarge, TimeoutError)


class Asker(NamedTuple):
    """The write on whose behalf DuckBrain is asked."""

    credential_id: bytes
    credential: Headers
    seems_harmful: bool = False
    # For one that seems harmful: when a study must make do without DuckBrain's answer, to end in time.
    until: float | None = None


@dataclass
class Known:
    """The result of a study."""

    # None if the namespace could not be learnt, or needs no guard.
    layout: Layout | None
    began: float
    # Until when a write that seems harmless does not have it learnt again.
    fresh_until: float
    # The last entry that it includes.
    last_id: int = 0
    retries: object = None
    weight: int = 50
    # Whether it may lack records that bypassed the proxy, and whether this or an earlier study has seen
    # those.
    is_partial: bool = False
    was_whole: bool = False
    # Whether DuckBrain has let the study's credential read the namespace.
    was_served: bool = False
    # The credential that could not read it.
    denied: bytes | None = None
    # The credential whose writes it may refuse, if they came before it began.
    judges: bytes | None = None

    def may_refuse(self, asker: Asker, *, came: float) -> bool:
        return self.began >= came and self.judges == asker.credential_id

    def serves(self, asker: Asker, *, since: float) -> bool:
        """Whether another study would be in vain."""
        if asker.seems_harmful:
            return self.may_refuse(asker, came=since)
        return self.began >= since and self.denied in (None, asker.credential_id)


def _is_wrong_key(error: Exception) -> bool:
    return isinstance(error, ReadFailed) and error.status == 401


def _after_a_rest(started: float) -> float:
    """When a study that has taken since `started` may be repeated."""
    return monotonic() + (monotonic() - started) / _SHARE_OF_TIME


class Learner:
    def __init__(self, outbox: Outbox, upstream: Upstream) -> None:
        self._outbox = outbox
        self._upstream = upstream
        # The least recently used first, each with the weight at which it is counted.
        self._known: OrderedDict[str, tuple[Known, int]] = OrderedDict()
        self._weight = 0
        # Each study that is under way, and when it began.
        self._studies: dict[str, tuple[asyncio.Task[None], float]] = {}
        # A write that seems harmful does not queue behind the first studies at other namespaces.
        self._slots = {seems_harmful: asyncio.Semaphore(_STUDIES_AT_ONCE) for seems_harmful in (False, True)}
        # What DuckBrain last said: its generation and its active namespace, and when.
        self._is_november: bool | None = None
        self._generation_at = -math.inf
        self._has_store, self._store_asked_at = False, -math.inf
        self.active: str | None = None
        self.active_at = self._active_asked_at = -math.inf

    async def close(self) -> None:
        await cancel(*(task for task, _ in self._studies.values()))

    def known(self, namespace: str) -> Known | None:
        """Counts as a use, and notes how it has grown."""
        known, _ = self._known.get(namespace, (None, 0))
        if known:
            self._keep(namespace, known)
        return known

    def _keep(self, namespace: str, known: Known) -> None:
        weight = known.weight
        self._weight += weight - self._known.pop(namespace, (None, 0))[1]
        self._known[namespace] = known, weight
        while self._weight > _MOST_WEIGHT:
            self._weight -= self._known.popitem(last=False)[1][1]

    @property
    def was_november_lately(self) -> bool:
        return bool(self._is_november) and monotonic() < self._generation_at + _LONG_PAUSE

    async def is_november(self, namespace: str, asker: Asker) -> bool:
        """It may have been upgraded since it last answered. Raises `OutboxError`."""
        if monotonic() >= self._generation_at + _FRESH_SECONDS:
            with suppress(*_UNANSWERED):
                async with asyncio.timeout(PATIENCE / 2):
                    await self._list(namespace, asker, 1)
        if self._is_november is None:
            return bool(await self._outbox.read(partial(Queries.setting, name=IS_NOVEMBER)))
        return self._is_november

    async def has_store(self) -> bool:
        """Whether August's files can be read, which costs no request. Raises `OutboxError`."""

        def ask(queries: Queries) -> bool:
            return bool(queries.setting(REMEMBERED)) and not queries.setting(IS_NOVEMBER)

        if monotonic() >= self._store_asked_at + _SETTINGS_LAST:
            self._has_store, self._store_asked_at = await self._outbox.read(ask), monotonic()
        return self._has_store

    @property
    def is_active_due(self) -> bool:
        return monotonic() > self._active_asked_at + _FRESH_SECONDS

    async def ask_for_active(self, asker: Asker) -> None:
        began = self._active_asked_at = monotonic()
        with suppress(*_UNANSWERED):
            said = await self._reads("", asker).namespaces()
            self.active, self.active_at = said.active if said else None, began

    async def refresh(self, namespace: str, asker: Asker, *, since: float) -> None:
        """Waits for a study that began at `since` or later."""
        while not ((known := self.known(namespace)) and known.serves(asker, since=since)):
            is_own = namespace not in self._studies
            if is_own:
                self._studies[namespace] = asyncio.create_task(self._study(namespace, asker)), monotonic()
            task, began = self._studies[namespace]
            # A slow study holds up the writes of its first moment, and no later ones.
            await asyncio.wait(
                [task], timeout=None if asker.seems_harmful else began + PATIENCE - monotonic()
            )
            if is_own or not task.done():
                return

    async def _study(self, namespace: str, asker: Asker) -> None:
        began, earlier, draft = monotonic(), self.known(namespace), Draft()
        known = Known(None, began, began + _FRESH_SECONDS)
        try:
            async with self._slots[asker.seems_harmful]:
                await self._fill(known, draft, namespace, asker, earlier)
        except TooMuch:
            known.fresh_until = began + _LONG_PAUSE
            log.warning("guard.too_large", namespace=namespace)
        except (*_UNANSWERED, OutboxError, OSError) as error:
            if _is_wrong_key(error):
                known.denied = asker.credential_id
            if earlier and earlier.layout:
                if not known.denied:  # one caller's wrong key must not put off the next study for all
                    earlier.fresh_until = known.fresh_until
                known = earlier
        except Exception:  # a defect here must cost no write
            log.exception("guard.failed", namespace=namespace)
        finally:
            draft.is_abandoned = True
            del self._studies[namespace]
        self._keep(namespace, known)

    async def _fill(
        self, known: Known, draft: Draft, namespace: str, asker: Asker, earlier: Known | None
    ) -> None:
        started = monotonic()
        start = await self._outbox.read(partial(Start.of, namespace=namespace))
        if start.is_november and self._is_november is None:
            return
        folder = await asyncio.to_thread(layouts.folder_in, start.store, namespace) if start.store else None
        is_august = self._is_november is False or (self._is_november is None and start.is_november == 0)
        has_all = is_august and bool(folder or start.is_covered)
        was_whole = bool(earlier and earlier.was_whole)
        # The outbox alone can bear out what a read has shown before, but it may miss the harm.
        is_enough = is_august and bool(folder or (asker.seems_harmful if was_whole else has_all))
        until = (None if folder else asker.until) or started + PATIENCE / 2
        page, has_failed = None, False
        # Before a refusal DuckBrain is asked in any case. It may be November by now, or have another store.
        if asker.seems_harmful or not (folder and is_august):
            try:
                async with asyncio.timeout_at(until if is_enough else None):
                    page = await self._list(namespace, asker, 1 if folder else _LISTED_ROWS)
            except _UNANSWERED as error:
                has_failed = not isinstance(error, RetryLater)
                if not has_failed:  # that has cost no request, so it may soon be tried again
                    known.fresh_until = _after_a_rest(started)
                if _is_wrong_key(error) or (earlier and earlier.layout and not is_enough):
                    raise
            if self._is_november:
                return
        if folder:
            if await asyncio.to_thread(layouts.is_of_november, folder):
                return
            is_whole = await asyncio.to_thread(draft.read_store, folder)
            if page and is_whole and any(hash(record.id) not in draft.ids for record in page.records):
                return  # these are not DuckBrain's files
        elif not (page and page.reply.lacks_namespace):
            await self._replay(draft, namespace, page)
        if page and page.records and not (folder and is_whole):
            await asyncio.to_thread(draft.layout.vouch_for, layouts.names_of(page.records[0]))
        known.last_id = await self._add_entries(draft, namespace, start)
        await asyncio.to_thread(draft.layout.fault)

        known.layout, known.weight, known.retries = draft.layout, draft.layout.weight, start.retries
        known.was_served, known.is_partial = bool(page), not (page or has_all)
        known.was_whole = was_whole or not known.is_partial
        if page or (is_enough and asker.seems_harmful):
            known.judges = asker.credential_id
        if (folder and is_august) or not (page or has_failed):
            known.fresh_until = _after_a_rest(started)

    def _reads(self, namespace: str, asker: Asker) -> Reads:
        """Under the rate limit only a write that seems harmful is worth a request, and that one is urgent."""
        upstream = self._upstream

        async def get(target: str, max_bytes: int) -> Reply:
            if upstream.silence or (
                upstream.limiter.is_scarce(asker.credential_id) and not asker.seems_harmful
            ):
                raise RetryLater("a write must not wait for this read", 0)
            return await upstream.get(
                asker.credential_id, asker.credential, target, max_bytes, background=not asker.seems_harmful
            )

        return Reads(get, namespace)

    async def _list(self, namespace: str, asker: Asker, rows: int) -> ListingPage:
        reads = self._reads(namespace, asker)
        try:
            page = await reads.sample(rows, _LISTED_BYTES)
        except TooLarge:
            page = await reads.sample(_FEWER_ROWS, _LISTED_BYTES)
        self._is_november = page.reply.status == 404 if page.reply.lacks_namespace else page.is_november
        self._generation_at = monotonic()
        return page

    async def _replay(self, draft: Draft, namespace: str, page: ListingPage | None) -> None:
        """Writes the copy's records, and those that only the read shows, in the order of their times."""
        ids = await self._outbox.read(lambda queries: queries.record_ids(namespace, MOST_ROWS))
        served = page.records if page else []
        order, waiting = count(), list[tuple[float, int, Line]]()

        def add(lines: Sequence[Timed], *, until: float) -> None:
            for at, line in lines:
                heappush(waiting, (at, next(order), line))
            while waiting and waiting[0][0] <= until:
                draft.add([heappop(waiting)[2]])

        # If it serves nothing because it is unreadable, no write can make that worse.
        is_whole = page and page.has_more is False
        live, copied = {each.id for each in served} if is_whole else None, set(ids)
        for first in range(0, len(served), 10 * ROWS_AT_A_TIME):
            listed = served[first : first + 10 * ROWS_AT_A_TIME]
            others = await self._outbox.read(
                partial(layouts.not_copied, namespace=namespace, served=listed, copied=copied)
            )
            await asyncio.to_thread(lambda some: add(layouts.served_lines(some), until=-math.inf), others)
        for first in range(0, len(ids), ROWS_AT_A_TIME):
            some = ids[first : first + ROWS_AT_A_TIME]
            lines = await self._outbox.read(partial(layouts.copied_lines, ids=some, live=live))
            until = max((each.at for each in lines if each.line.row.get("action") != "tombstone"), default=0)
            await asyncio.to_thread(add, lines, until=until)
        await asyncio.to_thread(add, [], until=math.inf)

    async def _add_entries(self, draft: Draft, namespace: str, start: Start) -> int:
        """Those that were open at the start or have come since. Gives the last id that this covers."""

        def arrived(queries: Queries) -> tuple[int, list[int]]:
            return queries.last_id(), queries.ids_since(namespace, start.last_id, MOST_ROWS)

        last_id, later = await self._outbox.read(arrived)
        ids = sorted({*start.unfinished, *later})
        for first in range(0, len(ids), ROWS_AT_A_TIME):
            some = ids[first : first + ROWS_AT_A_TIME]
            await self._outbox.read(
                partial(draft.add_entries, ids=some, namespace=namespace, active=self.active)
            )
        return last_id


T = TypeVar("T")
# Surrounds the recording of a write in its transaction, and may refuse it there.
Check = Callable[[Edits], AbstractContextManager[object]]

# The share of its caller's time for which a write waits for its namespace to be learnt.
_SHARE, _SHARE_IF_HARMFUL = 0.375, 0.75


class _StudyAgain(Exception):
    def __init__(self, *, seems_harmful: bool) -> None:
        self.seems_harmful = seems_harmful


class Guard:
    def __init__(self, outbox: Outbox, upstream: Upstream, *, is_on: bool, now: Callable[[], float]) -> None:
        self._outbox = outbox
        self._is_on = is_on
        self._now = now
        self._learner = Learner(outbox, upstream)

    async def close(self) -> None:
        await self._learner.close()

    async def parse(self, parse: Callable[..., ParsedWrite], credential: Headers) -> ParsedWrite:
        """`parse` takes `guard`, and judges a write alone. Raises `Refusal`, but not for harm on November."""
        try:
            return parse(guard=self._is_on)
        except Refusal:
            with suppress(Refusal, OutboxError):
                parsed = parse(guard=False)
                asker = Asker(self._outbox.sealer.identify(credential), credential, seems_harmful=True)
                if await self._learner.is_november(parsed.write.namespace or DEFAULT_NAMESPACE, asker):
                    return parsed
            raise

    async def admit(
        self,
        parsed: ParsedWrite,
        credential: Headers,
        attempt: Callable[[Check], Awaitable[T]],
        deadline: float,
        namespace: str | None = None,
    ) -> T:
        """Has `attempt` record the write, under the check that it is given. Raises `Refusal`.

        A change is judged once it is completed, and `namespace` is where its record was found.
        """
        learner, write, came = self._learner, parsed.write, monotonic()
        if not self._is_on or learner.was_november_lately or not write.key:
            return await attempt(nullcontext)
        lines = layouts.lines_of(parsed, at=self._now())
        matters, has_studied = layouts.may_matter(write, lines), False
        asker = Asker(self._outbox.sealer.identify(credential), credential)

        async def study(*, since: float) -> None:
            time = deadline - came
            wait = time * _SHARE_IF_HARMFUL if asker.seems_harmful else min(time * _SHARE, PATIENCE)
            with suppress(TimeoutError):
                async with asyncio.timeout_at(came + wait):
                    if write.follows_active and (asker.seems_harmful or learner.is_active_due):
                        await learner.ask_for_active(asker)
                    if name := namespace or layouts.destination(write, learner.active):
                        await learner.refresh(name, asker, since=since)

        if matters and write.follows_active and learner.is_active_due:
            await study(since=-math.inf)
        while True:
            name = namespace or layouts.destination(write, learner.active) or ""
            known = learner.known(name)
            if known is None or known.layout is None:
                is_due = not known or came >= known.fresh_until or not known.serves(asker, since=-math.inf)
                # Even a plain write can begin a file that pushes another out of the sample.
                if has_studied or not (name and is_due and (matters or await learner.has_store())):
                    return await attempt(nullcontext)
            else:
                is_sure = not write.follows_active or learner.active_at >= came
                trial = _Trial(
                    known, name, learner.active, write.key, lines, asker, came, has_studied, is_sure
                )
                try:
                    return await attempt(trial.check)
                except _StudyAgain as again:
                    if again.seems_harmful:
                        asker = asker._replace(seems_harmful=True, until=(came + deadline) / 2)
                finally:
                    learner.known(name)  # it may have grown
            has_studied = True
            await study(since=came if asker.seems_harmful else known.began + 1e-6 if known else -math.inf)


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
    has_studied: bool
    # Whether the write is sure to go to this namespace.
    is_sure: bool
    # The layout and its last entry, before this write was added.
    _before: tuple[Layout, int] | None = None

    @contextmanager
    def check(self, edits: Edits) -> Iterator[None]:
        """Raises `Refusal` or `_StudyAgain`, but never for a repeat that joins an entry."""
        known, last_id = self.known, edits.last_id()
        # A refusal rolls back the other writes of its commit, and they are run again.
        if self._before and known.last_id > last_id:
            known.layout, known.last_id = self._before
        layout = self._caught_up(edits, last_id)
        yield
        if layout is None or (entry_id := edits.last_id()) == last_id:
            return
        later, harm = layout.after(self.lines)
        if harm:
            self._object(edits, layout, harm)
            # It passes, but may never land, as with a wrong key. In the layout it would excuse all others.
            later = layout
        self._before = layout, last_id
        known.layout, known.last_id, known.weight = later, entry_id, later.weight

    def _caught_up(self, edits: Edits, last_id: int) -> Layout | None:
        """The layout with all entries so far. None if it is too far behind, even after a study."""
        known, layout = self.known, self.known.layout
        assert layout
        is_behind = last_id > known.last_id
        missed = edits.ids_since(self.namespace, known.last_id, ROWS_AT_A_TIME) if is_behind else []
        if not self.has_studied:
            # A new shape may clash with a write that bypassed the proxy, and a fault may have been repaired.
            is_old = self.came >= known.fresh_until and (
                known.is_partial or not layout.knows(self.lines) or layout.fault()
            )
            if is_old or len(missed) == ROWS_AT_A_TIME or edits.setting(RETRIES) != known.retries:
                raise _StudyAgain(seems_harmful=False)
        if len(missed) == ROWS_AT_A_TIME:
            return None
        for _, lines in layouts.entries_lines(edits, missed, self.namespace, self.active) if missed else ():
            for line in lines:
                layout.append(line)
        known.last_id = last_id
        return layout

    def _object(self, edits: Edits, layout: Layout, harm: Breakage) -> None:
        """Raises unless the write must pass."""
        # A caller with an unverified credential must not learn the namespace's names from a refusal.
        may_name = self.known.was_served or edits.is_accepted(self.asker.credential_id)
        if not (why := layouts.why_harmful(layout, harm, self.lines, self.namespace, may_name=may_name)):
            return
        if not self.asker.seems_harmful:
            raise _StudyAgain(seems_harmful=True)
        if self.is_sure and self.known.may_refuse(self.asker, came=self.came):
            refusal = Refusal(400, "VALIDATION_ERROR", why)
            refusal.key, refusal.namespace = self.key, self.namespace
            raise refusal
