"""Reads records back. Each namespace and credential has a `Reader`, which makes one read at a time.

Any read costs DuckBrain one scan of the whole namespace, and a listing costs a little more for each row. So
the entries that queue behind a read share the next one: a listing of a prefix that their keys have in common.

What always holds:

- Only a record with the entry's id, under exactly its key, confirms it. A read that lacks it proves nothing.
- Each read is for the entry that has waited longest, and for all others that it can serve.
- While reads of a namespace fail, one at a time tries again.
"""

import asyncio
import math
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from functools import partial
from itertools import groupby
from typing import NamedTuple

from outbox.audit import Remnant
from outbox.entry import Cause, Code, Entry, Headers
from outbox.store import Outbox
from proxy.duckbrain.reads import (
    Emptied,
    Lookup,
    Namespaces,
    ReadFailed,
    Reads,
    Unreadable,
    common_prefix,
    emptied_in,
)
from proxy.duckbrain.replies import CLOCK_SLACK, NoReply, Record, Reply, TooLarge, secrets_in
from proxy.engine.upstream import LONGEST_REST, Upstream, cause_of
from proxy.tasks import Breaker, RetryLater, Signal, monotonic

# A listing with fewer rows costs about a scan.
_FEW_ROWS = 500
_SECONDS_A_ROW = 40e-6  # on August
_MOST_PREFIXES = 256
# DuckBrain scans off its main thread, so a read that takes fewer seconds can hide behind other callers'
# POSTs. Where one read can't serve all who wait, such reads follow each other without a pause.
_SLOW_READ = 0.25
# While tokens are scarce, a read lingers for at most so many entries, and so long.
_LINGER_ENTRIES = 32
_LINGER_SECONDS = 15.0
_LINGER_STEP = 0.25
# Beside the read's own time: the wait for a token at DuckBrain's default rate, and a commit.
_TIME_TO_CONFIRM = 1.0
# How long a read waits for more entries, in multiples of the last read's time: for callers that were just
# answered to write again, and for POSTs in flight.
_FOR_CALLERS = 0.25
_FOR_POSTS = 10.0
_SHORTEST_WAIT = 0.002
_LONGEST_WAIT = 1.0


class Read(NamedTuple):
    # How many of the keys it is for, in their order. One alone may be read by id.
    keys: int
    prefix: str
    # The rows beyond which narrower reads would have been quicker. None for one key alone.
    most_rows: int | None = None


class Costs:
    """What reads of one namespace have taken, and so whether one wide listing beats several narrow reads.

    The kind of read that is not chosen is not measured either, and its last time may have been bad luck. So
    each read makes the other kind seem a little cheaper, until that has its turn again.
    """

    def __init__(self) -> None:
        # Seconds for a narrow read, and for a listing of each prefix that has turned out to be wide.
        self._scan = 0.0
        self._wide: dict[str, float] = {}

    def learn(self, prefix: str, rows: int, seconds: float, *, is_cut: bool = False) -> None:
        """`is_cut` if the listing was left unfinished at `rows`."""
        if rows < _FEW_ROWS and not is_cut:
            # A read that queued behind writes took their time too, so only a lasting rise counts.
            self._scan = min(seconds, 1.5 * (self._scan or seconds))
            self._wide = {each: took * 0.995 for each, took in self._wide.items() if each != prefix}
        else:
            self._scan = min(self._scan, seconds) * 0.95
            self._wide = {} if len(self._wide) >= _MOST_PREFIXES else self._wide
            self._wide[prefix] = 2 * seconds if is_cut else seconds

    def rule_out(self, prefix: str) -> None:
        """It has more rows than one listing may hold."""
        self._wide[prefix] = math.inf

    def plan(self, keys: Sequence[str], *, token: float = 0) -> list[Read]:
        """`keys` are sorted. While tokens are scarce, each read also costs the seconds that one takes."""
        return self._best(keys, token)[1]

    def _best(self, keys: Sequence[str], token: float, depth: int = 0) -> tuple[float, list[Read]]:
        """With their cost in seconds."""
        prefix, narrow = common_prefix(keys), self._scan + token
        if len(keys) == 1:
            return narrow, [Read(1, prefix)]
        groups = [list(group) for _, group in groupby(keys, lambda key: key[len(prefix) : len(prefix) + 1])]
        if len(groups) == 1 or depth > _MOST_PREFIXES:  # no prefix tells them apart
            groups = [[key] for key in keys]
        parts = [self._best(group, token, depth + 1) for group in groups]
        apart, together = sum(cost for cost, _ in parts), self._wide.get(prefix, self._scan) + token
        reads = [read for _, each in parts for read in each]
        # A wide listing's rows are made on DuckBrain's main thread, where they hold up the POSTs.
        can_hide = prefix in self._wide and len(reads) <= 2 and not token and self._scan < _SLOW_READ
        if together > apart or can_hide:
            return apart, reads
        # A prefix that has not been listed is taken for narrow, and this bounds what that can cost.
        most_rows = max(math.ceil(max(apart - narrow, 1.5 * (together - narrow)) / _SECONDS_A_ROW), _FEW_ROWS)
        return together, [Read(len(keys), prefix, most_rows)]


class Denied(Exception):
    """DuckBrain does not let this credential read."""


Reading = asyncio.Future[Record | None]


class _Ask(NamedTuple):
    entry: Entry
    answer: Reading
    domain: str


class Reader:
    def __init__(
        self,
        upstream: Upstream,
        namespace: str,
        credential_id: bytes,
        credential: Headers,
        *,
        background: bool,
        emptied: Emptied | None = None,
    ) -> None:
        self._upstream = upstream
        self._namespace = namespace
        self._credential_id = credential_id
        self._get = partial(upstream.get, credential_id, credential, background=background)
        self._reads = Reads(self._get_alone, namespace, hide=secrets_in(credential), emptied=emptied)
        self._in_flight = asyncio.Lock()
        # Lookups queue here first, so that at most one stands before a caller's read-back.
        self._looking = asyncio.Lock()
        self._asks: list[_Ask] = []
        self._asked = Signal()
        self._read_seconds = 0.0
        self._task: asyncio.Task[None] | None = None
        self._trouble: Breaker | None = None
        self._costs = Costs()
        self._namespaces: Namespaces | None = None
        self._namespaces_asked_at = -math.inf

    @property
    def busy(self) -> bool:
        return self._task is not None or self._looking.locked()

    def read_back(self, entry: Entry, domain: str = "") -> Reading:
        """The entry's record, if DuckBrain serves its id under exactly its key. None proves nothing.

        `domain` is the write's, if it was November that took it.
        """
        ask = _Ask(entry, asyncio.get_running_loop().create_future(), domain)
        self._asks.append(ask)
        self._asked.fire()
        if self._task is None:
            self._task = asyncio.create_task(self._answer_asks())
        return ask.answer

    async def look_up(
        self, key: str, *, since: float | None, after: float | None = None, about: str | None = None
    ) -> Lookup:
        """Raises `Denied`, or `RetryLater` unless it is complete and the namespace readable or empty."""
        async with self._proving():
            return await self._reads.look_up(key, since=since, after=after, about=about)

    async def is_unused(self, key: str, *, known: str | None) -> bool:
        """Whether DuckBrain shows that `key` has never had a record. Raises as `look_up` does.

        Its list of keys counts only if it has `known`. Else the namespace was deleted, lost or compacted.
        """
        async with self._proving():
            reads = self._reads
            if await reads.lists(key):
                return False
            if known:
                return await reads.lists(known)
            # A server that serves records and lists no key has no such list.
            return bool(await reads.keys(limit=1)) or not await reads.check_readable()

    async def find(self, memory_id: str, key: str | None = None) -> Record | None:
        """Raises as `look_up` does. A caller's own request is waiting for it, so no back-off holds it up."""
        try:
            return await self._reads.find(memory_id, key)
        except (ReadFailed, TooLarge, NoReply) as error:
            raise self._failure(error) from None

    async def remnant(self) -> Remnant | None:
        """Raises `RetryLater` while DuckBrain is down. Any other failure is no reason to hold a change up."""
        with suppress(ReadFailed, TooLarge, NoReply):
            if last := await self._reads.last_records():
                return Remnant(*last)
        return None

    async def namespaces(self) -> Namespaces | None:
        """From a read begun after this call. Calls that queue together share it. Raises `RetryLater`."""
        called_at = monotonic()
        async with self._proving():
            if self._namespaces_asked_at <= called_at:
                now = monotonic()
                self._namespaces = await self._reads.namespaces()
                self._namespaces_asked_at = now
            return self._namespaces

    async def check_recovered(self) -> None:
        """Raises `RetryLater` while reads are known to fail, so that each entry need not find that out."""
        if self._trouble:
            async with self._proving():
                if self._trouble:
                    await self._reads.check_readable()

    async def close(self) -> None:
        if self._task:
            self._task.cancel()
            await asyncio.wait([self._task])

    async def _get_alone(self, target: str, max_bytes: int) -> Reply:
        async with self._in_flight:
            return await self._get(target, max_bytes)

    @asynccontextmanager
    async def _proving(self) -> AsyncIterator[None]:
        async with self._looking:
            self._upstream.check_up()  # first, or an outage would lengthen the back-off and outlast itself
            if self._trouble:
                self._trouble.claim()
            try:
                yield
            except (ReadFailed, TooLarge, NoReply) as error:
                raise self._failure(error) from None
            self._note_recovered()

    def _failure(self, error: ReadFailed | TooLarge | NoReply) -> Exception:
        if isinstance(error, NoReply):
            # The probe may be answered while every read is dropped, so it alone cannot set the pace.
            return self._back_off(cause_of(error), None)
        if isinstance(error, TooLarge):
            return RetryLater(
                Cause(Code.READ_FAILED, "a reply from DuckBrain is too large to read"), LONGEST_REST
            )
        if error.denied:
            return Denied(str(error))
        cause = Cause(Code.UNREADABLE if isinstance(error, Unreadable) else Code.READ_FAILED, str(error))
        if error.status is None and not isinstance(error, Unreadable):
            return RetryLater(cause, LONGEST_REST)  # a fault of this one listing, not of the namespace
        return self._back_off(cause, error.retry_after)

    def _back_off(self, cause: str, retry_after: float | None) -> RetryLater:
        self._trouble = self._trouble or Breaker(cause, longest=8)
        self._trouble.prolong(cause, retry_after)
        return self._trouble.retry_later()

    def _note_recovered(self) -> None:
        if self._trouble:
            self._trouble = None
            self._upstream.recovered()

    async def _answer_asks(self) -> None:
        try:
            expected, served_all = 0, True
            while self._asks:
                if served_all or self._read_seconds >= _SLOW_READ:
                    await self._gather(expected)
                await self._linger()
                read, batch = self._next_read()
                served_all = len(batch) == len(self._asks)
                started = monotonic() + self._upstream.limiter.bucket(self._credential_id).wait(monotonic())
                try:
                    await self._answer(read, batch)
                except (ReadFailed, TooLarge):
                    self._give(batch, [])  # each entry's lookup will tell why
                except Exception as error:
                    failure = self._failure(error) if isinstance(error, NoReply) else error
                    for ask in self._asks:
                        if not ask.answer.done():
                            ask.answer.set_exception(failure)
                self._read_seconds, expected = max(monotonic() - started, 0), len(self._asks)
                self._asks = [ask for ask in self._asks if not ask.answer.done()]
        finally:
            self._task = None

    def _next_read(self) -> tuple[Read, list[_Ask]]:
        """Of the reads that would confirm all who wait, the one for the entry that has waited longest."""
        limiter = self._upstream.limiter
        limit = limiter.is_scarce(self._credential_id) and limiter.bucket(self._credential_id).limit
        asks = sorted(self._asks, key=lambda ask: ask.entry.key)
        place = next(number for number, ask in enumerate(asks) if ask is self._asks[0])
        for read in self._costs.plan([ask.entry.key for ask in asks], token=60 / limit if limit else 0):
            if place < read.keys:
                break
            asks, place = asks[read.keys :], place - read.keys
        return read, asks[: read.keys]

    async def _gather(self, expected: int) -> None:
        """Wait for the entries that are about to ask, which would otherwise need a read of their own.

        DuckBrain takes requests one by one, so a read would wait behind the POSTs in flight anyway. And
        without a pause for the callers just answered, they and those now waiting would take turns for ever.
        """
        started = monotonic()
        while True:
            if self._upstream.is_posting_to(self._namespace, since=started - _LONGEST_WAIT):
                share = _FOR_POSTS
            else:
                share = _FOR_CALLERS if len(self._asks) < expected else 0
            left = started + min(share * self._read_seconds, _LONGEST_WAIT) - monotonic()
            if left < _SHORTEST_WAIT:
                return
            await self._asked.wait(left)

    async def _linger(self) -> None:
        """While tokens are scarce, wait for more entries, as long as every waiting caller stays in time."""
        limiter, credential_id, started = self._upstream.limiter, self._credential_id, monotonic()
        takes = _TIME_TO_CONFIRM + 2 * self._read_seconds
        while len(self._asks) < _LINGER_ENTRIES and limiter.is_scarce(credential_id):
            dues = [
                due for ask in self._asks if (due := limiter.read_back_by(ask.entry, takes=takes)) is not None
            ]
            more_are_coming = (
                limiter.is_worth_sharing(credential_id, since=started)
                if dues
                else limiter.has_throttled_sends(credential_id)
            )
            left = min([started + _LINGER_SECONDS, *dues]) - monotonic()
            if left < _SHORTEST_WAIT or not more_are_coming:
                return
            await asyncio.sleep(min(left, _LINGER_STEP))

    async def _answer(self, read: Read, batch: list[_Ask]) -> None:
        """If a listing is too wide to be read to its end, those that it did not show wait for another."""
        started, dates = monotonic(), [ask.entry.sent_date or 0 for ask in batch]
        after = min(dates) - CLOCK_SLACK if all(dates) else None
        domain = batch[0].domain if all(ask.domain == batch[0].domain for ask in batch) else ""
        if read.keys == 1 and not (domain and after):  # a read by id scans the files of every domain
            record = await self._reads.by_id(batch[0].entry.memory_id or "")
            self._costs.learn("", 1, monotonic() - started)
            return self._give(batch, [record] if record else [])
        records, is_cut = await self._reads.batch_read(
            read.prefix, most_rows=read.most_rows, after=after, domain=domain
        )
        if is_cut and len(records) != read.most_rows:
            self._costs.rule_out(read.prefix)
        else:
            self._costs.learn(read.prefix, len(records), monotonic() - started, is_cut=is_cut)
        # It may also show entries that asked after it was planned. That it lacks one of those means nothing.
        served = {record.id for record in records}
        shown = [ask for ask in self._asks if ask.entry.memory_id in served]
        return self._give(shown if is_cut and read.keys > 1 else batch + shown, records)

    def _give(self, batch: list[_Ask], records: list[Record]) -> None:
        served = {(record.id, record.key): record for record in records}
        for entry, answer, _ in batch:
            if not answer.done():
                answer.set_result(served.get((entry.memory_id or "", entry.key)))
        if records:
            self._note_recovered()


class Readers:
    """The readers in use. Each holds a credential in the clear, so it is dropped once it falls idle."""

    def __init__(self, upstream: Upstream, outbox: Outbox | None = None) -> None:
        self._upstream = upstream
        self._outbox = outbox
        self._readers: dict[tuple[str, bytes, bool], Reader] = {}
        self._used: set[tuple[str, bytes, bool]] = set()

    def get(
        self, namespace: str, credential_id: bytes, credential: Headers, *, background: bool = False
    ) -> Reader:
        """Background reads have a reader of their own, or a caller's read-back would queue behind them."""
        partition = (namespace, credential_id, background)
        self._used.add(partition)
        if partition not in self._readers:
            emptied = emptied_in(self._outbox, namespace) if self._outbox else None
            self._readers[partition] = Reader(
                self._upstream, namespace, credential_id, credential, background=background, emptied=emptied
            )
        return self._readers[partition]

    async def namespaces(self, credential_id: bytes, credential: Headers) -> Namespaces | None:
        return await self.get("", credential_id, credential).namespaces()

    def forget_idle(self) -> None:
        self._readers = {
            partition: each
            for partition, each in self._readers.items()
            if partition in self._used or each.busy
        }
        self._used.clear()

    async def close(self) -> None:
        for reader in list(self._readers.values()):
            await reader.close()
