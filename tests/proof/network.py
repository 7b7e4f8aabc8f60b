"""A simulated DuckBrain and the way to it: the stand-in's logic, with delays and faults around it."""

import asyncio
import uuid

from proxy.duckbrain.address import parse_address
from proxy.duckbrain.client import NoReply
from proxy.duckbrain.replies import Reply
from proxy.testing import Brain, Request, Response
from tests.proof.weather import OF_A_POST, OF_A_READ

API_KEYS = ("key-one", "key-two")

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
            api_keys=API_KEYS if weather.random() < 0.5 else None,
            rate_limit=weather.choice([100, 240]) if "429" in weather.faults else None,
            burst=weather.choice([2, 5]),
            clock=clock,
            new_id=lambda: str(uuid.UUID(int=weather.getrandbits(128))),
        )
        self.is_down = False
        self.blind = set()
        # Requests that are on their way, or queued inside DuckBrain.
        self.unhandled = 0
        self._weather, self._history = weather, history
        self._latency = weather.choice([0.002, 0.02, 0.15])
        self._loop = asyncio.get_running_loop()
        # The torn namespaces, each with the POST that was glued to its fragment, once there is one.
        self._torn = {}

    def tear(self, namespace):
        self.brain.tear(namespace)
        self._torn[namespace] = None
        self._weather.struck["torn line"] += 1

    def mend(self, namespace):
        self.brain.mend(namespace)
        glued = self._torn.pop(namespace)
        if glued and self.brain.generation == "november":
            glued.landed = self._history.clock()  # until now it was a bad line, which November skips

    def receive(self, request, post):
        """A future of the response, or of None for a reset. Nothing can call the request back."""
        weather, reply = self._weather, self._loop.create_future()
        fault = weather.draw(OF_A_POST if post else OF_A_READ)
        way_in, way_out = (weather.expovariate(2 / self._latency) for _ in range(2))
        settle = self._history.settle

        def answer(response):
            if not reply.done():
                reply.set_result(response)

        def arrive():
            self.unhandled -= 1
            response = self._handle(request, post, fault)
            if fault != "late landing":
                self._loop.call_later(way_out, answer, response)

        if fault == "late landing":  # the connection is reset, or a gateway gives up
            self._loop.call_later(way_in, answer, weather.choice([_RESET, Response(504, b"Gateway Timeout")]))
            way_in += weather.uniform(0, 2 * settle + 2)
        elif fault in ("slow reply", "slow read"):
            way_in, way_out = weather.sample([way_in, weather.uniform(1, 12)], 2)
        self.unhandled += 1
        self._loop.call_later(way_in, arrive)
        return reply

    def _handle(self, request, post, fault):
        if fault in ("reset before storing", "reset read"):
            return _RESET
        if fault in ("503 that stored nothing", "500 on a read"):
            return Response.of(*_CANNED[fault])
        stores = fault != "201 that stored nothing"
        response = self.brain.handle(request, stores=stores)
        namespace = request.param("namespace") or "default"
        self._weather.struck["429"] += response.status == 429
        if post is None:
            if (
                namespace in self.blind
                and request.path.startswith("/api/memories")
                and response.status == 200
            ):
                response = self._found_nothing(request, response)
            if response.status != 429:
                self._history.read(request, response)
        elif stores:
            self._history.land(post, response)
            if post.record_id and namespace in self._torn:
                self._torn[namespace] = self._torn[namespace] or post
        if fault == "500 after storing":
            return Response.of(*_CANNED[fault])
        return _RESET if fault == "reset after storing" else response

    def _found_nothing(self, request, response):
        """How both generations report a query that failed."""
        self._weather.struck["blind namespace"] += 1
        if request.path == "/api/memories":
            blank = Response.of(200, response.json() | {"items": [], "memories": [], "hasMore": False})
        else:
            blank = Response.of(404, {"error": "Memory not found", "code": "NOT_FOUND"})
        return Response(blank.status, blank.body, response.headers)


class Line:
    """Stands for the proxy's HTTP client, for one life."""

    address = parse_address("http://duckbrain.invalid")

    def __init__(self, upstream, life, weather, history, *, timeout, now):
        self._upstream, self._life, self._weather, self._history = upstream, life, weather, history
        self._timeout, self._now = timeout, now

    async def request(self, method, target, headers=(), body=None, *, max_bytes=None, within=None):
        self._life.step()
        if self._upstream.is_down:
            self._weather.struck["refused"] += 1
            await asyncio.sleep(0.001)
            raise NoReply("connection refused", sent=False)
        request = Request(method, target, {"Host": "localhost", **dict(headers)}, body or b"")
        post = self._history.send(request) if method == "POST" else None
        try:
            reply = self._upstream.receive(request, post)
            self._life.step()
            async with asyncio.timeout(within or self._timeout):
                response = await reply
            if post:
                post.answered = response is not _RESET and response.status != 504
        except TimeoutError:
            raise NoReply("no reply in time", sent=True) from None
        finally:
            if post:
                post.ended = self._history.clock()
        self._life.step()
        if response is _RESET:
            raise NoReply("the connection was dropped", sent=True)
        return Reply(response.status, tuple(response.headers.items()), response.body, self._now())
