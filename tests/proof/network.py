"""A simulated DuckBrain and the way to it: the stand-in's logic, with delays and faults around it."""

import asyncio
import math
import uuid
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial

from proxy.duckbrain.address import parse_address
from proxy.duckbrain.replies import NoReply, Reply
from proxy.testing import Brain, Grant, Request, Response
from tests.proof.weather import OF_A_PUT, OF_A_READ, OF_A_WRITE

API_KEYS = ("key-one", "key-two")
# Only November knows grants.
READ_ONLY_KEY = "key-three"
# Writes to this namespace take half a minute.
HANGING = "hanging"
NAMESPACES = ("h3", "h3", "h3", "default")

_GRANTS = dict.fromkeys(API_KEYS, Grant()) | {READ_ONLY_KEY: Grant(write=False)}
_RESET = None
_CANNED = {
    "500 after storing": (500, {"error": "EIO: i/o error, write", "code": "INTERNAL_ERROR"}),
    "503 that stored nothing": (503, {"error": "the queue is full", "code": "SERIALIZER_QUEUE_FULL"}),
    "500 on a read": (500, {"error": "Connection Error: the connection was closed"}),
}


class Upstream:
    def __init__(self, root, weather, history, *, generation, clock):
        root.mkdir()
        self.brain = Brain(
            root,
            generation=generation,
            api_keys=_GRANTS if weather.random() < 0.5 else None,
            rate_limit=weather.choice([100, 240]) if "429" in weather.faults else None,
            burst=weather.choice([2, 5]),
            clock=clock,
            new_id=lambda: str(uuid.UUID(int=weather.getrandbits(128), version=4)),
        )
        # As under the binding that serves no attributes as a list, and drops a leading U+FEFF.
        self.brain.node_api = weather.strikes("altered records")
        history.tap(self.brain)
        self.outages = set()
        self.blind = set()
        # The namespaces for which it gave an id and stored nothing.
        self.misreported = set()
        # Requests that are on their way, or queued inside DuckBrain.
        self.unhandled = 0
        self._weather, self._history = weather, history
        self._latency = weather.choice([0.002, 0.02, 0.15])
        self._loop = asyncio.get_running_loop()
        # For each torn namespace, its folder and the number of lines that had been written by then.
        self._torn = {}

    @contextmanager
    def outage(self):
        """Gives a function that ends it early."""
        self.outages.add(token := object())
        end = partial(self.outages.discard, token)
        try:
            yield end
        finally:
            end()

    def tear(self, namespace):
        folder = "/".join(self.brain.tear(namespace).parts[-3:-1])
        self._torn[namespace] = (folder, len(self._history.lines))
        self._weather.struck["torn line"] += 1

    def mend(self, namespace):
        self.brain.mend(namespace)
        folder, written = self._torn.pop(namespace)
        since = self._history.lines[written:]
        glued = next((line for line in since if (line.place[0], line.folder) == (namespace, folder)), None)
        if glued and self.brain.generation == "november":
            glued.freed = self._history.clock()  # until now it was a bad line, which November skips

    def write(self, request, send, **flags):
        return self._history.land(send, partial(self.brain.handle, request, **flags))

    def receive(self, request, send):
        """A future of the response, or of None for a reset. Nothing can call the request back."""
        weather, reply = self._weather, self._loop.create_future()
        fault = weather.draw(OF_A_WRITE if send else OF_A_READ)
        way_in, way_out = (weather.expovariate(2 / self._latency) for _ in range(2))
        settle = self._history.settle

        def answer(response):
            if not reply.done():
                reply.set_result(response)

        def arrive():
            self.unhandled -= 1
            response = self._handle(request, send, fault)
            if fault != "late landing":
                self._loop.call_later(way_out, answer, response)

        if fault == "late landing":  # the connection is reset, or a gateway gives up
            self._loop.call_later(way_in, answer, weather.choice([_RESET, Response(504, b"Gateway Timeout")]))
            way_in += weather.uniform(0, 2 * settle + 2)
        elif fault in ("slow reply", "slow read"):
            way_in, way_out = weather.sample([way_in, weather.uniform(1, 12)], 2)
        if send and request.param("namespace") == HANGING:
            way_out += 30
        self.unhandled += 1
        self._loop.call_later(way_in, arrive)
        return reply

    def _handle(self, request, send, fault):
        if fault in ("reset before storing", "reset read"):
            return _RESET
        if fault in ("503 that stored nothing", "500 on a read"):
            return Response.of(*_CANNED[fault])
        response = self._take(request, send, fault) if send else self._read(request)
        self._weather.struck["429"] += response.status == 429
        if fault == "500 after storing":
            return Response.of(*_CANNED[fault])
        return _RESET if fault == "reset after storing" else response

    def _take(self, request, send, fault):
        write, flags = self._history.calls[send.tag].write, {"stores": fault != "201 that stored nothing"}
        if not flags["stores"]:
            self.misreported.add(write.place[0])
        if write.old_id and write.place[0] in self.blind:  # DuckBrain reads the record first, and finds none
            other = str(uuid.UUID(int=0, version=4))
            body = request.body.replace(write.old_id.encode(), other.encode())
            request = replace(request, target=request.target.replace(write.old_id, other), body=body)
        elif request.method == "PUT" and self._weather.draw(OF_A_PUT):
            response = self.write(request, send, **flags, finishes=False)
            # Of a PUT's second step, November says that nothing was written.
            is_busy = response.status == 500 and self._weather.random() < 0.5
            return Response.of(*_CANNED["503 that stored nothing"]) if is_busy else response
        response = self.write(request, send, **flags)
        send.refused = not fault and response.status != 429 and request.header("X-API-Key") == READ_ONLY_KEY
        return response

    def _read(self, request):
        response = self.brain.handle(request)
        if request.param("namespace") in self.blind and response.status == 200:
            response = self._found_nothing(request, response)
        if response.status != 429:
            self._history.read(request, response)
        return response

    def _found_nothing(self, request, response):
        """How both generations report a query that failed."""
        self._weather.struck["blind namespace"] += 1
        if request.path == "/api/memories":
            blank = Response.of(200, response.json() | {"items": [], "memories": [], "hasMore": False})
        elif request.path.startswith("/api/keys"):  # with that of the record which has blinded it
            keys = response.json()["keys"]
            blank = Response.of(200, response.json() | {"keys": keys and [*keys, "/the/culprit"]})
        else:
            blank = Response.of(404, {"error": "Memory not found", "code": "NOT_FOUND"})
        return Response(blank.status, blank.body, response.headers)


class Client:
    """Stands for the proxy's HTTP client, for one life."""

    address = parse_address("http://duckbrain.invalid")

    def __init__(self, upstream, life, weather, history, *, timeout, now):
        self._upstream, self._life, self._weather, self._history = upstream, life, weather, history
        self._timeout, self._now = timeout, now
        self._dated_since = math.inf

    async def request(self, method, target, headers=(), body=None, *, max_bytes=None, within=None):
        with ExitStack() as busy:
            busy.enter_context(self._life.busy())
            if method != "GET" and HANGING in target:
                busy.close()  # a write that hangs is no reason to leave other namespaces waiting
            return await self._request(method, target, headers, body, within)

    async def _request(self, method, target, headers, body, within):
        self._life.step()
        if self._upstream.outages:
            self._weather.struck["refused"] += 1
            await asyncio.sleep(0.001)
            raise NoReply("connection refused", sent=False)
        request = Request(method, target, {"Host": "localhost", **dict(headers)}, body or b"")
        send = self._history.send(request) if method != "GET" else None
        if send:
            send.is_dated = self._dated_since <= self._history.calls[send.tag].began
        try:
            reply = self._upstream.receive(request, send)
            self._life.step()
            async with asyncio.timeout(within or self._timeout):
                response = await reply
            if send:
                send.answered = response is not _RESET and response.status != 504
        except TimeoutError:
            raise NoReply("no reply in time", sent=True) from None
        finally:
            if send:
                send.ended = self._history.clock()
        self._life.step()
        if response is _RESET:
            raise NoReply("the connection was dropped", sent=True)
        if "Date" in response.headers:
            self._dated_since = min(self._dated_since, self._history.clock())
        return Reply(response.status, tuple(response.headers.items()), response.body, self._now())
