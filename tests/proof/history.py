"""What happened in a run, as the callers and DuckBrain saw it. `checker.py` judges it.

Each request has a `User-Agent` of its own. The proxy records and forwards that header, and ignores it when
it compares requests. So every entry, POST and record can be traced to the request that it stems from,
without the proxy's word for it.
"""

import json
import re
from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

import aiohttp

from outbox.entry import Entry, Event
from outbox.listing import Filter
from tests.harness import narration

_ID = re.compile(rb'"id":"([^"]+)"')


@dataclass(eq=False)
class Write:
    """One thing that a caller wants stored, however many requests that takes."""

    key: str
    content: str
    namespace: str | None = "h3"
    domain: str = "event"
    headers: dict = field(default_factory=dict)

    @property
    def target(self):
        return "/api/memories" + (f"?namespace={self.namespace}" if self.namespace else "")

    @property
    def body(self):
        return json.dumps(narration(self.key, self.content, domain=self.domain)).encode()

    @property
    def place(self):
        return (self.namespace or "default", self.key)

    @property
    def value(self):
        return (*self.place, self.content)

    @property
    def request(self):
        """Equal for two writes that the proxy cannot tell apart."""
        return (self.target, self.key, self.content, self.domain, *self.headers.items())


@dataclass(eq=False)
class Call:
    """One request to the proxy."""

    tag: str
    write: Write
    began: float
    is_retry: bool
    # The rest is set if the proxy answered.
    ended: float | None = None
    status: int | None = None
    entry_id: int | None = None
    memory_id: str | None = None
    # False if the answer was lost on its way.
    heard: bool = True

    @property
    def headers(self):
        return {"Content-Type": "application/json", "User-Agent": self.tag, **self.write.headers}

    @property
    def succeeded(self):
        return self.status is not None and self.status < 300


@dataclass(eq=False)
class Post:
    """One POST to DuckBrain."""

    tag: str
    target: str
    body: bytes
    sent: float
    # When the proxy stopped waiting for the reply, where that is known.
    ended: float | None = None
    # Whether DuckBrain itself replied.
    answered: bool = False
    record_id: str | None = None
    landed: float | None = None


class Row(NamedTuple):
    entry: Entry
    tag: str
    body: bytes
    events: list[Event]


class History:
    def __init__(self, clock, *, settle):
        self.clock = clock
        self.settle = settle
        self.calls: dict[str, Call] = {}
        self.posts: list[Post] = []
        # When each record was first served, and when each key was listed.
        self.served: dict[str, float] = {}
        self.looks: dict[tuple[str, str], list[float]] = {}
        # When DuckBrain's clock jumped ahead of the proxy's.
        self.jumps: list[float] = []
        # When an operator forced a resend, and of which request.
        self.forced: list[tuple[float, str]] = []
        # The end: DuckBrain's disk in the order of writing, and the outbox.
        self.records: list[dict] = []
        self.rows: dict[int, Row] = {}
        self._begun: set[Write] = set()

    def begin(self, write):
        call = Call(f"call-{len(self.calls) + 1}", write, self.clock(), write in self._begun)
        self._begun.add(write)
        self.calls[call.tag] = call
        return call

    def answer(self, call, status, headers, body):
        call.ended, call.status = self.clock(), status
        call.entry_id = int(headers["Outbox-Id"]) if "Outbox-Id" in headers else None
        call.memory_id = json.loads(body).get("id") if call.succeeded else None

    def send(self, request):
        self.posts.append(Post(request.header("User-Agent"), request.target, request.body, self.clock()))
        return self.posts[-1]

    def land(self, post, response):
        if response.status == 201:
            post.record_id, post.landed = response.json()["id"], self.clock()

    def read(self, request, response):
        for memory_id in _ID.findall(response.body):
            self.served.setdefault(memory_id.decode(), self.clock())
        if key := request.param("prefix"):
            self.looks.setdefault((request.param("namespace"), key), []).append(self.clock())

    def close(self, brain, queries):
        self.records = [
            record | {"namespace": folder.name}
            for folder in sorted(brain.root.iterdir())
            for record in brain.records(folder.name)
        ]
        for entry in queries.matching(Filter()):
            request = queries.request(entry.id)
            tag = dict(request.headers)["User-Agent"]
            self.rows[entry.id] = Row(entry, tag, request.body, queries.history(entry.id))

    def tally(self, verdict):
        """What occurred, by heading and name."""
        tally = Counter(("moves", event.action) for row in self.rows.values() for event in row.events)
        tally.update({("copies", limit): count for limit, count in verdict.excused.items()})
        tally["totals", "requests"] = len(self.calls)
        tally["totals", "successes"] = sum(call.succeeded for call in self.calls.values())
        tally["totals", "entries"] = len(self.rows)
        tally["totals", "records"] = len(self.records)
        return tally

    # Over real sockets

    def watch(self, stand_in):
        handle = stand_in.handle

        def watched(request, *, stores=True, **flags):
            response = handle(request, stores=stores, **flags)
            if request.method == "GET":
                self.read(request, response)
            elif stores:
                self.land(self.send(request), response)
            return response

        stand_in.handle = watched
        return self

    async def call(self, caller, write):
        """Make one request, and give its `Call`."""
        call = self.begin(write)
        try:
            answer = await caller.request("POST", write.target, data=write.body, headers=call.headers)
        except aiohttp.ClientError:
            return call
        self.answer(call, *answer)
        return call
