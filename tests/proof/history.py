"""What happened in a run, as the callers and DuckBrain saw it. `checker.py` judges it.

Each request has an `X-Request-Id` of its own, its *tag*. The proxy records and forwards that header, and
ignores it when it compares requests. So every entry, send and record can be traced to the request that it
stems from, without the proxy's word for it.
"""

import math
import re
from collections import Counter, defaultdict
from dataclasses import dataclass
from typing import NamedTuple

import aiohttp

from outbox.entry import Entry, Event
from outbox.rows import Filter
from tests.proof.writes import Write

TAG = "X-Request-Id"
_ID = re.compile(rb'"id":"([^"]+)"')


@dataclass(eq=False)
class Call:
    """One request to the proxy."""

    tag: str
    write: Write
    began: float
    is_retry: bool
    # When it was answered, or its caller gave up.
    ended: float | None = None
    # The rest is set if the proxy answered.
    status: int | None = None
    succeeded: bool = False
    entry_id: int | None = None
    memory_id: str | None = None
    # False if the answer was lost on its way.
    heard: bool = True

    @property
    def headers(self):
        accept = {"Accept": "application/json, text/event-stream"} if self.write.by_mcp else {}
        own = {"Content-Type": "application/json", TAG: self.tag}
        return own | accept | self.write.headers

    @property
    def body(self):
        return self.write.body(self.tag)


@dataclass(eq=False)
class Send:
    """One write from the proxy to DuckBrain."""

    tag: str
    method: str
    target: str
    body: bytes
    sent: float
    # When the proxy stopped waiting for the reply, where that is known.
    ended: float | None = None
    # Whether DuckBrain itself replied.
    answered: bool = False
    # Whether it refused the write for good.
    refused: bool = False
    # Whether this life of the proxy had been told DuckBrain's time before the caller's request came.
    is_dated: bool = False


@dataclass(eq=False)
class Line:
    """One line in DuckBrain's files: a record, or the tombstone of the record with this id."""

    id: str
    place: tuple[str, str]
    # None in a tombstone.
    content: str | None
    at: float
    # None if it did not come through the proxy.
    send: Send | None
    # Its domain and month.
    folder: str = ""
    # When it was cut loose, if it was glued to a torn line and skipped until then.
    freed: float | None = None
    # When the manifest came to list its folder, if that was later. August leaves that to the next POST.
    listed: float = 0.0

    @property
    def value(self):
        return (*self.place, self.content)


class Row(NamedTuple):
    entry: Entry
    tag: str
    body: bytes
    events: list[Event]
    # The rows that its credits take.
    credits: int = 0


class History:
    def __init__(self, clock, *, settle, deadline=math.inf):
        self.clock = clock
        self.settle, self.deadline = settle, deadline
        self.calls: dict[str, Call] = {}
        self.sends: list[Send] = []
        self.lines: list[Line] = []
        # When each record was first served, when each key was listed, and when each id was asked for.
        self.served: dict[str, float] = {}
        self.looks: dict[tuple[str, str], list[float]] = defaultdict(list)
        self.asked: dict[str, list[float]] = defaultdict(list)
        # When DuckBrain's clock jumped ahead of the proxy's.
        self.jumps: list[float] = []
        # When an operator retried an entry, and of which request. Those that were forced are in both.
        self.retried: list[tuple[float, str]] = []
        self.forced: list[tuple[float, str]] = []
        # When delivery was paused and resumed, in turn.
        self.pauses: list[float] = []
        # The longest that each entry was left alone when it could have got on, by whether it gave a cause.
        self.idle: dict[tuple[int, bool], float] = {}
        # The end: the live records on DuckBrain's disk, and the outbox.
        self.on_disk: set[str] = set()
        self.rows: dict[int, Row] = {}
        self._begun: set[Write] = set()
        self._handling: Send | None = None

    def begin(self, write):
        call = Call(f"call-{len(self.calls) + 1}", write, self.clock(), write in self._begun)
        self._begun.add(write)
        self.calls[call.tag] = call
        return call

    def answer(self, call, status, headers, body):
        call.ended, call.status = self.clock(), status
        call.entry_id = int(headers["Outbox-Id"]) if "Outbox-Id" in headers else None
        call.succeeded, call.memory_id = call.write.read_answer(status, body)

    def send(self, request):
        tag = request.header(TAG)
        self.sends.append(Send(tag, request.method, request.target, request.body, self.clock()))
        return self.sends[-1]

    def tap(self, brain):
        """Note each line that `brain` writes. Its replies would not do: they can be false."""
        store = brain.store
        append, places, unlisted = store.append, {}, defaultdict(list)

        def tapped(namespace, partition, record, **options):
            append(namespace, partition, record, **options)
            place = places.setdefault(record["id"], (namespace, record["key"]))
            content = None if record["action"] == "tombstone" else record["embedding_text"]
            self.lines.append(
                line := Line(record["id"], place, content, self.clock(), self._handling, partition)
            )
            if not content and f"{partition}/" not in store.partitions(namespace):
                line.listed = math.inf
                unlisted[namespace, partition].append(line)
            else:
                for earlier in unlisted.pop((namespace, partition), ()):
                    earlier.listed = line.at

        store.append = tapped

    def land(self, send, handle):
        """Gives the response of `handle`, whose lines are put down to `send`."""
        self._handling = send
        try:
            return handle()
        finally:
            self._handling = None

    def read(self, request, response):
        for memory_id in _ID.findall(response.body):
            self.served.setdefault(memory_id.decode(), self.clock())
        if (key := request.param("prefix")) and not request.param("domain"):  # that is a read-back
            self.looks[request.param("namespace"), key].append(self.clock())
        elif request.path.startswith("/api/memories/"):
            self.asked[request.path.rpartition("/")[2]].append(self.clock())

    def close(self, brain, queries):
        self.on_disk = {
            record["id"] for folder in brain.root.iterdir() for record in brain.records(folder.name)
        }
        for entry in queries.matching(Filter()):
            request = queries.request(entry.id)
            tag = dict(request.headers)[TAG]
            credits = queries._value("SELECT count(*) FROM credits WHERE entry_id = ?", [entry.id])
            self.rows[entry.id] = Row(entry, tag, request.body, queries.history(entry.id), credits)

    def tally(self, verdict):
        """What occurred, by heading and name."""
        tally = Counter(("moves", event.action) for row in self.rows.values() for event in row.events)
        tally.update({("copies", limit): count for limit, count in verdict.excused.items()})
        tally.update(("successes", call.write.name) for call in self.calls.values() if call.succeeded)
        tally["totals", "requests"] = len(self.calls)
        tally["totals", "successes"] = sum(call.succeeded for call in self.calls.values())
        tally["totals", "runs of over 40 entries"] = int(len(self.rows) > 40)
        tally["totals", "entries"] = len(self.rows)
        tally["totals", "records"] = sum(bool(line.send and line.content) for line in self.lines)
        return tally

    # Over real sockets

    def watch(self, stand_in):
        handle = stand_in.handle

        def watched(request, **flags):
            if request.method not in ("GET", "OPTIONS"):
                return self.land(self.send(request), lambda: handle(request, **flags))
            response = handle(request, **flags)
            self.read(request, response)
            return response

        self.tap(stand_in)
        stand_in.handle = watched
        return self

    async def call(self, caller, write):
        """Make one request, and give its `Call`."""
        call = self.begin(write)
        try:
            answer = await caller.request(write.method, write.target, data=call.body, headers=call.headers)
        except aiohttp.ClientError:
            call.ended = self.clock()
        else:
            self.answer(call, *answer)
        return call
