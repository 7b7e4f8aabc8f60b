"""The reads of one namespace that can be trusted, on both generations.

DuckBrain reports a failed query as "nothing found", so a read that shows a record proves something and
one that does not proves nothing, until the namespace has been shown to be readable.
"""

import asyncio
import os
import re
import time
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple
from urllib.parse import quote, urlencode

from outbox.store import Outbox
from proxy.duckbrain.replies import USUAL_LIMITS, Record, Reply, TooLarge, parse_listing, parse_record
from proxy.duckbrain.write import MAX_NESTING
from proxy.text import well_formed

# Takes a target and a bound on the reply's bytes.
Get = Callable[[str, int], Awaitable[Reply]]

# Takes all the keys of a namespace that serves no record. Gives whether their records were seen removed.
Emptied = Callable[[list[str]], Awaitable[bool]]

_MIB = 2**20
# August cannot page, so the only way to list everything is to ask for more than there is.
_EVERYTHING = 10_000_000
_LOOK_BYTES = 256 * _MIB
SAMPLE_ROWS = 1000  # a page of November's
_BATCH_ROWS = 100_000
_FEW_ROWS = 16
# How long an id is searched for page by page. Its caller waits, and most such ids name no record at all.
_SEARCH_SECONDS = 2.0
_BATCH_BYTES = 64 * _MIB
# DuckBrain's months are those of its own time zone.
_ZONES = (*range(-12, 15), -9.5, -3.5, -2.5, 3.5, 4.5, 5.5, 5.75, 6.5, 8.75, 9.5, 10.5, 12.75, 13.75)
# What a tombstone has for a key when its record lies in another month's folder.
_NO_KEY = "/unknown"
_NO_ROUTE = (404, 405, 501)
_LONGEST_PREFIX = 1000  # characters; percent-encoded, that still fits Node's 16 KB of request head


class ReadFailed(Exception):
    """A read gave no usable answer. That is never evidence of absence."""

    def __init__(self, cause: str, reply: Reply | None = None) -> None:
        super().__init__(cause)
        self.status = reply.status if reply else None
        self.retry_after = reply.retry_after if reply else None
        self.denied = reply is not None and reply.status in (401, 403) and not reply.refuses_host


class Unreadable(ReadFailed):
    """The namespace holds records and serves none."""


class ListingPage(NamedTuple):
    records: list[Record]
    rows: int
    # None if the upstream does not say, which DuckBrain always does.
    has_more: bool | None
    reply: Reply

    @property
    def is_november(self) -> bool:
        return all(self.reply.member(name) is not None for name in ("items", "memories"))

    def reaches_back_to(self, moment: float) -> bool:
        """Whether it lists the newest first, as November does, and has got past `moment`."""
        times = [time for record in self.records if (time := record.time)]
        return len(times) > 1 and times[-1] < moment and times == sorted(times, reverse=True)


class Lookup(NamedTuple):
    """The live records under exactly one key, from a namespace that was readable or empty."""

    records: list[Record]
    # DuckBrain's clock less the proxy's. Its `Date` is rounded down, so this errs on the early side.
    skew: float
    # When it was taken, on DuckBrain's clock.
    date: float = 0.0
    is_november: bool = False
    # The namespace served no record at all. On August a clash of attributes looks just the same.
    is_blank: bool = False

    def with_id(self, memory_id: str | None) -> Record | None:
        return next((record for record in self.records if record.id == memory_id), None)


class Namespaces(NamedTuple):
    active: str
    # Those that can be switched to. One that was made by a write is not among them.
    listed: list[str]
    # Their folders, from DuckBrain's working directory.
    paths: Sequence[str] = ()


def common_prefix(keys: Sequence[str]) -> str:
    """A prefix that lists at least these keys. It may list others, as `%` and `_` are wildcards."""
    return os.path.commonprefix(list(keys)).partition("\0")[0][:_LONGEST_PREFIX]  # noqa: RUF071


def is_of_earlier_month(stored_at: float | None, date: float) -> bool:
    """Whether a tombstone may lie in another folder than its record. Only unfiltered reads then see it."""
    if stored_at is None or not 0 < stored_at < date:
        return False
    # One second more, since `Date` is rounded down.
    return any(
        time.gmtime(stored_at + hours * 3600)[:2] < time.gmtime(date + 1 + hours * 3600)[:2]
        for hours in _ZONES
    )


class Reads:
    def __init__(
        self, get: Get, namespace: str, *, hide: Iterable[str] = (), emptied: Emptied | None = None
    ) -> None:
        self._get = get
        self._emptied = emptied
        self._namespace = namespace
        self._hide = tuple(hide)

    async def by_id(self, memory_id: str) -> Record | None:
        reply = await self._ask(f"/api/memories/{quote(memory_id, safe='')}")
        if reply.status in _NO_ROUTE or reply.lacks_namespace:
            return None
        self._require_ok(reply)
        return parse_record(reply.json)

    async def batch_read(
        self, prefix: str, *, most_rows: int | None = None, after: float | None = None, domain: str = ""
    ) -> tuple[list[Record], bool]:
        """One bounded listing, and whether a narrower prefix might show records that it left out.

        With `after`, a time on DuckBrain's clock, November scans once and lists only what is newer. August
        ignores it. `domain` skips the other domains' files. Give it only to November: on August it could
        confirm a write in a namespace that a bad file elsewhere has made unreadable.
        """
        limit = min(most_rows or _BATCH_ROWS, _BATCH_ROWS)
        since = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(after)) if after else ""
        try:
            page = await self._page(_BATCH_BYTES, prefix=prefix, limit=limit, after=since, domain=domain)
        except TooLarge:
            return [], True
        return page.records, bool(page.has_more) and page.rows >= limit

    async def sample(self, rows: int | None = None, max_bytes: int = _LOOK_BYTES) -> ListingPage:
        """Some of the namespace's records, or all if it has few, in one read of either generation."""
        return await self._page(max_bytes, limit=rows or SAMPLE_ROWS)

    async def find(self, memory_id: str, key: str | None = None) -> Record | None:
        """The live record with this id. `key` is its key, if that is known. Raises as `look_up` does."""
        if (record := await self.by_id(memory_id)) and record.id.lower() == memory_id.lower():
            return record
        # November reads no record by id that has expired or is not valid yet, but does delete it.
        page = await self._page(_BATCH_BYTES, limit=SAMPLE_ROWS)
        if not page.rows:
            await self.check_readable()
        loop = asyncio.get_running_loop()
        offset, until = 0, loop.time() + _SEARCH_SECONDS
        while not (record := next((each for each in page.records if each.id == memory_id), None)):
            if not (page.is_november and page.has_more and page.rows and loop.time() < until):
                break
            if key:
                return (await self.look_up(key, about=memory_id)).with_id(memory_id)
            offset += page.rows - page.rows // 10  # as in `pages`
            page = await self._page(_BATCH_BYTES, limit=SAMPLE_ROWS, offset=offset)
        return record

    async def last_records(self) -> tuple[list[str], int] | None:
        """The ids of all records and the number of keys listed, if the namespace serves only a few."""
        page = await self._page(_BATCH_BYTES, limit=_FEW_ROWS)
        if page.has_more is not False:
            return None
        keys = set(await self.keys()) - {_NO_KEY}
        if keys - {record.key for record in page.records}:  # one that is new must not pass for deleted
            page = await self._page(_BATCH_BYTES, limit=_FEW_ROWS)
        is_whole = page.rows and page.has_more is False
        return ([record.id for record in page.records], len(keys)) if is_whole else None

    async def look_up(
        self, key: str, *, since: float | None = None, after: float | None = None, about: str | None = None
    ) -> Lookup:
        """Every record under `key`, or at least those stored after a time: `since` on the proxy's clock, or
        else `after` on DuckBrain's. The newest of those, and the one with the id `about`, are not deleted.

        Raises `ReadFailed` if the listing cannot be completed, and `Unreadable` if it proves nothing.
        """
        look, readable = await self._list_key(key, since, after)
        is_blank = not (readable or await self.check_readable())
        if not (readable or is_blank):
            # It may have been mended only just now, and then the empty listing was a failed query.
            look, readable = await self._list_key(key, since, after)
            # Or a write has spoiled it again since, and that listing failed too.
            is_blank = not (readable or await self.check_readable())
        floor, live, has_newest = _floor(since, after, look.skew) or 0, [], False
        for record in sorted(look.records, key=lambda record: record.time or 0, reverse=True):
            matters = record.id == about or (not has_newest and (record.time or 0) >= floor)
            if not (matters and await self.is_deleted(record, look.date)):
                live.append(record)
                has_newest = True
        return look._replace(records=live, is_blank=is_blank)

    async def is_deleted(self, listed: Record, date: float) -> bool:
        """For a record that a listing by prefix has shown at `date`. Raises as `look_up` does."""
        if not is_of_earlier_month(listed.time, date) or await self.by_id(listed.id):
            return False
        if not (listed.fields.get("valid_from") or listed.fields.get("valid_until")):
            await self.check_readable()
            again = await self._ask(f"/api/memories/{quote(listed.id, safe='')}")
            if again.status == 200 or again.text("code") == "NOT_FOUND":
                return again.status != 200
        # It may be hidden from a read by id, or the server has no such route.
        is_readable = False
        async for page in self.pages(""):
            is_readable = is_readable or page.rows > 0
            if any(record.id == listed.id for record in page.records):
                return False
            if page.reaches_back_to(listed.time or 0):
                break
        if not is_readable and await self.check_readable():
            raise ReadFailed("the namespace changed while it was being listed; try again")
        return True

    async def _list_key(self, key: str, since: float | None, after: float | None) -> tuple[Lookup, bool]:
        """With whether the listing itself has shown that the query did not fail."""
        found: dict[str, Record] = {}
        skew, date, readable, is_november = 0.0, 0.0, False, False
        async for page in self.pages(common_prefix([key])):
            date = page.reply.date
            is_november = page.reply.status == 404 if page.reply.lacks_namespace else page.is_november
            skew = date - page.reply.at
            readable = readable or page.rows > 0 or page.reply.lacks_namespace
            found.update((record.id, record) for record in page.records if record.key == key)
            if (floor := _floor(since, after, skew)) and page.has_more and page.reaches_back_to(floor):
                break
        return Lookup(list(found.values()), skew, date, is_november), readable

    async def pages(self, prefix: str) -> AsyncGenerator[ListingPage, None]:
        """A listing to its end. Pages may overlap."""
        offset, expected, last = 0, set[str](), None
        while True:
            try:
                page = await self._page(_LOOK_BYTES, prefix=prefix, limit=_EVERYTHING, offset=offset)
            except TooLarge:
                raise ReadFailed(f"a listing is over {_LOOK_BYTES // _MIB} MiB, too large to read") from None
            ids = {record.id for record in page.records}
            if last and page.has_more is None and ids <= expected:
                # A server that does not say where its listing ends has been asked for more, and had none.
                if last.has_more or last.rows in USUAL_LIMITS:
                    raise ReadFailed(f"the listing is incomplete, or may be: it stops after {last.rows} rows")
                return
            if (offset and not page.rows) or (page.has_more and (not ids or ids == expected)):
                raise ReadFailed("DuckBrain's listing is incomplete: it has more records than it will serve")
            yield page
            if page.has_more is False or not page.rows:
                return
            # A delete between two pages moves a row up past the offset, so each page starts early.
            offset += page.rows - page.rows // 10
            expected, last = ids, page

    async def check_readable(self) -> bool:
        """Whether the namespace serves a record. Raises `Unreadable` unless it does, or has none to serve."""
        page = await self._page(_BATCH_BYTES, limit=1)
        if not (page.rows or page.reply.lacks_namespace):
            keys = await self.keys(limit=_EVERYTHING if self._emptied else 1)
            if keys and not await self.was_emptied(keys):
                raise Unreadable(self._unreadable("it lists keys but serves no record"))
            if keys:  # it may have been mended just before the keys were read
                page = await self._page(_BATCH_BYTES, limit=1)
        return page.rows > 0

    async def was_emptied(self, keys: Iterable[str]) -> bool:
        """Whether a namespace that lists these keys is known to have no record left."""
        keys = [key for key in keys if key != _NO_KEY]
        return bool(keys and self._emptied and await self._emptied(keys))

    async def keys(self, *, limit: int = _EVERYTHING, prefix: str = "") -> list[str]:
        """Keys, those of deleted records included. None from a server without the route."""
        # This route does report a failed query, and reads the keys even when the rest cannot be parsed.
        reply = await self._ask("/api/keys/flat", limit=limit, prefix=prefix)
        if reply.status in _NO_ROUTE or reply.lacks_namespace:
            return []
        if reply.status == 500:
            raise Unreadable(self._unreadable(_parse_failure(reply.text("error"))))
        self._require_ok(reply)
        keys = reply.member("keys")
        if not isinstance(keys, list):
            if parse_listing(reply.json, offset=0):  # it answers every path with its listing
                return []
            raise ReadFailed("the upstream's list of keys is not in DuckBrain's shape", reply)
        if limit == _EVERYTHING and reply.member("hasMore"):
            raise ReadFailed("DuckBrain's list of keys is incomplete")
        return [str(key) for key in keys]

    async def lists(self, key: str) -> bool:
        """Whether the key has, or has had, a record."""
        return key in await self.keys(prefix=common_prefix([key]))

    async def namespaces(self) -> Namespaces | None:
        """None if the upstream has no such route, or does not serve it to this credential."""
        reply = await self._get("/api/namespaces", _BATCH_BYTES)
        if reply.status in (*_NO_ROUTE, 401, 403) and not reply.refuses_host:
            return None
        self._require_ok(reply)
        active, items = reply.text("currentNamespace"), reply.member("namespaces")
        if not active or not isinstance(items, list):
            return None
        names = (item.get("name") if isinstance(item, dict) else item for item in items)
        paths = (item.get("path") for item in items if isinstance(item, dict))
        return Namespaces(
            active,
            [well_formed(name) for name in names if name and isinstance(name, str)],
            [path for path in paths if isinstance(path, str) and path.isprintable()],
        )

    def _unreadable(self, detail: str) -> str:
        return f"namespace {self._namespace!r} is unreadable in DuckBrain: {detail}"

    async def _page(self, max_bytes: int, **query: str | int) -> ListingPage:
        # `historical`, or November hides records that have expired or are not valid yet.
        reply = await self._ask("/api/memories", max_bytes, historical="true", **query)
        if reply.lacks_namespace:
            return ListingPage([], 0, False, reply)
        self._require_ok(reply)
        listing = parse_listing(reply.json, offset=int(query.get("offset", 0)))
        if listing is None:
            raise ReadFailed(
                "the upstream's listing is not in DuckBrain's shape; check --upstream or --api", reply
            )
        items, has_more = listing
        return ListingPage(
            [record for record in map(parse_record, items) if record], len(items), has_more, reply
        )

    async def _ask(self, path: str, max_bytes: int = _BATCH_BYTES, /, **query: str | int) -> Reply:
        given = {name: value for name, value in query.items() if value}
        return await self._get(
            f"{path}?{urlencode({'namespace': self._namespace, **given}, quote_via=quote)}", max_bytes
        )

    def _require_ok(self, reply: Reply) -> None:
        if reply.status != 200:
            raise ReadFailed(f"DuckBrain answered a read with {reply.summary(hide=self._hide)}", reply)


def _floor(since: float | None, after: float | None, skew: float) -> float | None:
    """The earlier of the two, on DuckBrain's clock."""
    return min(filter(None, (since and since + skew, after)), default=None)


def _parse_failure(error: str) -> str:
    """The file that DuckDB names, without the rest of its message, which can quote a record."""
    if "Duplicate name" in error:
        return "two attribute names differ only in case"
    named = re.search(r'in file "([^"\n]{1,300})"', error)
    if named is None:
        return "its query fails"
    is_surrogate = re.match(r", at byte [^:\n]*: [a-z ]*surrogate", error[named.end() :])
    flaw = "a lone surrogate (half a character)" if is_surrogate else "a torn line"
    return f"it cannot parse {named[1]}; look there for {flaw}"


# Everything that DuckBrain serves of one namespace.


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


# Which attributes a write can carry without making its namespace unreadable. No I/O.
#
# August infers a column for each attribute from the namespace's first 32 files. A name or a type that first
# turns up in a later file fails every read, and so do two names that differ only in case.

# With fewer records than this, the next one lies within the first 32 files however they are spread.
_SMALL = 30
# DuckDB gives such strings a column type of their own.
_STRING_KINDS = (
    ("date", re.compile(r"\s*(\d{1,4}[-/.]\d{1,2}[-/.]\d{1,4}([ T].{0,32})?|-?infinity|epoch)\s*", re.I)),
    ("time", re.compile(r"\s*\d+:\d+[\d:.]*\s*")),
    ("uuid", re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}", re.I)),
)

# The names that lead to a value, with None for a step into an array.
_Path = tuple[str | None, ...]


class Columns:
    """The attributes that a namespace has, and those of the writes that `admit` has passed since."""

    def __init__(self, inventory: Inventory) -> None:
        self._is_november = inventory.is_november
        self._records = inventory.count + len(inventory.deleted)
        self._in_use: set[tuple[_Path, str]] = set()
        served = (
            [] if self._is_november else [each for records in inventory.live.values() for each in records]
        )
        self._served = [found for each in served if isinstance(found := each.fields.get("attributes"), dict)]
        self._spellings: dict[_Path, _Path] = {
            _folded((name,)): (name,) for name in set().union(*self._served)
        }
        # By name, the served values that have not been looked into yet.
        self._unseen: dict[str, Iterator[list[object]]] = {}

    def admit(self, attributes: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, str]]:
        """For one more record: the attributes that it may have, and why each of the others is left out."""
        kept, left_out = {}, {}
        if self._is_november:
            self._spellings.clear()  # it has no columns, but the guard still judges each write alone
        for name, value in attributes.items():
            columns = set(_columns(value, (name,)))
            self._look_for(name, columns)
            if risk := self._risk(columns):
                left_out[name] = risk
            else:
                kept[name] = value
                self._note(columns)
        self._records += 1
        return kept, left_out

    def _look_for(self, name: str, columns: set[tuple[_Path, str]]) -> None:
        """Reads no further than it must: a name in use is nearly always in the first few records."""
        values = self._unseen.setdefault(name, ([each[name]] for each in self._served if name in each))
        while not columns <= self._in_use and (found := next(values, None)):
            self._note(set(_columns(found[0], (name,))))

    def _note(self, columns: set[tuple[_Path, str]]) -> None:
        self._spellings.update((_folded(path), path) for path, _ in columns - self._in_use)
        self._in_use |= columns

    def _risk(self, columns: set[tuple[_Path, str]]) -> str | None:
        paths, kinds = {path for path, _ in columns}, {kind for _, kind in columns}
        clashes = any(self._spellings.get(_folded(path), path) != path for path in paths)
        if clashes or len(paths) > len({_folded(path) for path in paths}):
            return "another name differs from it only in case"
        if "unfit" in kinds:
            return "DuckBrain cannot read such a value back"
        if self._is_november:
            return None
        if "date" in kinds:
            return "dates in two formats make a namespace unreadable"
        if self._records < _SMALL or columns <= self._in_use:
            return None
        return "a new name or type can make a namespace of this size unreadable"


def _folded(path: _Path) -> _Path:
    return tuple(name and name.lower() for name in path)


def _columns(value: object, path: _Path) -> Iterator[tuple[_Path, str]]:
    """The path and type of `value` and of everything in it."""
    if len(path) >= MAX_NESTING or (path and (name := path[-1]) and name != well_formed(name)):
        yield path, "unfit"
        return
    yield path, _kind(value)
    if isinstance(value, dict):
        for name, item in value.items():
            yield from _columns(item, (*path, name))
    elif isinstance(value, list):
        for item in value:
            yield from _columns(item, (*path, None))


def _kind(value: object) -> str:
    if isinstance(value, str):
        if value != well_formed(value):
            return "unfit"
        return next((kind for kind, pattern in _STRING_KINDS if pattern.fullmatch(value)), "str")
    if isinstance(value, int | float) and not abs(value) < 2**62:
        return "unfit"
    return type(value).__name__


def emptied_in(outbox: Outbox, namespace: str) -> Emptied:
    return lambda keys: outbox.read(lambda queries: queries.audit.saw_emptied(namespace, keys))
