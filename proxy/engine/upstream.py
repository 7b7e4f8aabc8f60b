"""Every request that the proxy itself makes of DuckBrain, and the circuit breaker that holds them back.

What always holds:

- A request goes out only with a permit from the limiter, and not at all while delivery is paused.
- DuckBrain is *down* from a request that got no connection or no reply, until a probe is answered. Meanwhile
  nothing is sent, since each POST without an answer would need a lookup. `/health` has no say in that:
  November calls itself degraded while writes work, and August healthy while it can read nothing.
- A namespace that turns writes back has a breaker of its own, and holds up no other.
- Two writes to one key are never in flight together.
"""

import asyncio
import math
import time
from contextlib import suppress
from itertools import count

from outbox.entry import Cause, Code, Headers, Request
from proxy.duckbrain.client import Client
from proxy.duckbrain.replies import NoReply, Reply, TooLarge
from proxy.duckbrain.write import header
from proxy.engine.interface import PAUSED, UNKNOWN_UPSTREAM
from proxy.engine.ratelimit import Key, Limiter, Permit, Priority
from proxy.logs import log
from proxy.metrics import Metrics
from proxy.tasks import Breaker, RetryLater, Signal, backoff, monotonic

# Any reply will do, so this is a route that DuckBrain does not have: it costs no scan and writes nothing.
_PROBE = "/api/_probe"
_PROBE_TIMEOUT = 3.0
_LONGEST_PROBE_PAUSE = 2.0
# Without a reply for this long, DuckBrain is asked whether it is there, and given this long to say so.
_IDLE = 10.0
_IDLE_PROBE_TIMEOUT = 5.0
# A held delivery comes back this often, to see changes to its entry and to make room for others.
LONGEST_REST = 5.0
# For how long a `Date` tells DuckBrain's time. Clocks drift apart.
_DATE_LASTS = 600.0
# For how long DuckBrain is taken to have no API keys, or to have some, without being asked again. November
# logs each request that it refuses, and a flood of ours would push the operator's evidence out of that log.
_KEYS_LAST = 60.0
_REFUSAL_LASTS = 600.0


def cause_of(error: NoReply) -> Cause:
    return Cause(Code(error.code), str(error))


def _may_collide(one: Key, other: Key) -> bool:
    """A write that names no namespace could land in any."""
    return one[1] == other[1] and (one[0] == other[0] or "" in (one[0], other[0]))


async def _all_ended(posts: list[asyncio.Event], *, by: float | None) -> None:
    try:
        for ended in posts:
            async with asyncio.timeout_at(by):
                await ended.wait()
    except TimeoutError:
        raise NoReply("an earlier write to its key is in flight", sent=False, code=Code.WAITING) from None


class Upstream:
    def __init__(self, client: Client | None, metrics: Metrics | None = None) -> None:
        """Without `client` it is not known where DuckBrain is, which counts as its being down."""
        self.limiter = Limiter()
        self.metrics = metrics or Metrics()
        # Why DuckBrain is down, if it is.
        self.outage: str | None = None
        # Whether the upstream has turned out to be this proxy.
        self.looped = False
        self.paused = False
        # Whether `get` has had to wait out a 429.
        self.was_throttled = False
        # Fires when `silence` begins or ends.
        self.changed = Signal()
        # Why a probe had no answer. It holds no delivery back: a slow DuckBrain may yet take a write.
        self._unanswered: str | None = None
        self._heard_at = monotonic()
        # The time of day of DuckBrain's last answer.
        self.answered_at: float | None = None
        # Whether DuckBrain let a request without a credential in, and for how long that stands.
        self._is_keyless = False
        self._keys_known_until = -math.inf
        self._asking_about_keys = asyncio.Lock()
        self._known_client = client
        self._down_since = 0.0
        self._went_down = asyncio.Event()
        self._recovered = Signal()
        # The key and start of each POST under way, by the event of its end.
        self._posting: dict[asyncio.Event, tuple[Key, float]] = {}
        # The head of the last reply that told DuckBrain's time, and when it came.
        self._dated: tuple[Reply, float] | None = None
        # Namespaces that turn writes back.
        self._busy: dict[str, Breaker] = {}

    def set_paused(self, paused: bool) -> None:
        """A pause stops reads too: DuckBrain's files may be half moved, and a miss would then be false."""
        was_paused, self.paused = self.paused, paused
        if was_paused and not paused:
            self.recovered()

    @property
    def silence(self) -> str | None:
        """Why DuckBrain does not answer, be it a delivery or a probe that found out."""
        return self.outage or self._unanswered

    def down_for(self) -> float:
        return monotonic() - self._down_since if self.outage else 0.0

    def date_at(self, moment: float) -> float | None:
        """What DuckBrain's clock showed at this moment of the event loop's, if that is known."""
        if self._dated is None or abs(moment - self._dated[1]) > _DATE_LASTS:
            return None
        return self._dated[0].date + moment - self._dated[1]

    def recovered(self) -> None:
        """Some trouble is over, so let every resting delivery try again."""
        self._recovered.fire()

    @property
    def recoveries(self) -> int:
        return self._recovered.times_fired

    async def rest(self, seconds: float, *, recoveries: int) -> None:
        """Wait out a trouble, unless one has ended since `recoveries` was read."""
        if recoveries == self.recoveries:
            await self._recovered.wait(min(seconds, LONGEST_REST))

    def send_now(self, credential_id: bytes, namespace: str) -> Permit | None:
        return (
            None
            if self.outage or namespace in self._busy
            else self.limiter.send_now(credential_id, namespace)
        )

    async def send_permit(self, credential_id: bytes, key: Key) -> Permit:
        """Wait for leave to POST. Raises `RetryLater`."""
        self.check_up()
        if busy := self._busy.get(key[0]):
            busy.check()
        permit = await self.limiter.send_permit(credential_id, key)
        try:
            self.check_up()
            if busy := self._busy.get(key[0]):
                busy.claim()
        except RetryLater:
            permit.release()
            raise
        return permit

    async def post(
        self,
        permit: Permit,
        key: Key,
        request: Request,
        credential: Headers,
        method: str = "POST",
        *,
        start_by: float | None = None,
    ) -> Reply:
        """Raises `NoReply`, also if it cannot go out by `start_by`."""
        request = request._replace(headers=request.headers + credential)
        # Discarding an entry frees its key, but not from the POST that is in flight for it.
        earlier = [ended for ended, (other, _) in self._posting.items() if _may_collide(key, other)]
        self._posting[own_end := asyncio.Event()] = (key, monotonic())
        try:
            await _all_ended(earlier, by=start_by)
            if earlier and self.paused:
                raise NoReply(PAUSED, sent=False, code=Code.PAUSED)
            return await self._exchange(permit, method, request, 16 * 2**20)
        except TooLarge:
            raise NoReply(f"the reply to the {method} is too large to be DuckBrain's", sent=True) from None
        finally:
            del self._posting[own_end]
            own_end.set()

    def is_posting_to(self, namespace: str, *, since: float) -> bool:
        """Whether a POST to it is under way that began after `since`. An older one may never be answered."""
        return any(key[0] == namespace and began > since for key, began in self._posting.values())

    async def get(
        self,
        credential_id: bytes,
        credential: Headers,
        target: str,
        max_bytes: int,
        *,
        background: bool = False,
    ) -> Reply:
        """A read, made again for as long as it meets the rate limit. Raises `RetryLater`, or as `Client`.

        A background read comes after the callers. Nor does its failure make an outage that they would wait
        out.
        """
        priority = Priority.BACKGROUND if background else Priority.DELIVERY_READ
        while True:
            self.check_up()
            with await self.limiter.permit(credential_id, priority) as permit:
                if self.paused or background:  # under the rate limit, the permit may have been long in coming
                    self.check_up()
                request = Request(target, credential, b"")
                reply = await self._exchange(permit, "GET", request, max_bytes, trips_breaker=not background)
            if reply.status != 429:
                return reply
            self.was_throttled = True

    def note_busy(self, namespace: str, cause: str, retry_after: float | None) -> None:
        self._busy.setdefault(namespace, Breaker(cause, longest=30)).prolong(cause, retry_after)

    def note_taking_writes(self, namespace: str) -> None:
        if self._busy.pop(namespace, None):
            self.recovered()

    def check_up(self) -> None:
        """Raises `RetryLater` while DuckBrain is down or delivery is paused."""
        if self.paused:
            raise RetryLater(PAUSED, LONGEST_REST)
        if self.outage:
            raise RetryLater(self.outage, LONGEST_REST)

    async def _exchange(
        self, permit: Permit, method: str, request: Request, max_bytes: int, *, trips_breaker: bool = True
    ) -> Reply:
        with permit:
            permit.used = True
            self.metrics.requests.labels(method).inc()
            try:
                reply = await self._client().request(
                    method, request.target, request.headers, request.body or None, max_bytes=max_bytes
                )
            except NoReply as error:
                if trips_breaker:
                    self._note_down(cause_of(error))
                raise
            permit.observe(reply)
            self._hear(reply)
            if trips_breaker:
                self.looped = reply.is_loop
                if method == "GET" and not request.headers:
                    self._note_keys(reply)
                self._note_up()
            return reply

    def _client(self) -> Client:
        if self._known_client is None:
            raise NoReply(UNKNOWN_UPSTREAM, sent=False, code=Code.UNREACHABLE)
        return self._known_client

    async def is_keyless(self) -> bool:
        """Whether DuckBrain is known to serve anyone. While it is down, what it last showed stands."""
        async with self._asking_about_keys:
            if monotonic() > self._keys_known_until and not self.silence:
                await self.ask_if_there()
        return self._is_keyless

    def _note_keys(self, reply: Reply) -> None:
        """For the reply to a request that had no credential. DuckBrain checks keys before it routes."""
        is_let_in = reply.status in (200, 201, 404) and reply.is_from_duckbrain
        if is_let_in or reply.status in (401, 403):
            self._is_keyless = is_let_in
            self._keys_known_until = monotonic() + (_KEYS_LAST if is_let_in else _REFUSAL_LASTS)

    async def _ask(self, method: str = "GET", *, within: float) -> None:
        reply = await self._client().request(method, _PROBE, within=within)
        if method == "GET":
            self._note_keys(reply)
        self._hear(reply)

    def note_passed(self, head: Reply) -> None:
        """A request that passed through has been answered, so no probe need spend a token."""
        if head.status < 500:
            self._hear(head)

    def note_unreachable(self, error: NoReply) -> None:
        """A request that passed through has found it out."""
        self._note_unanswered(cause_of(error))

    def _hear(self, reply: Reply) -> None:
        if reply.is_loop or (reply.status >= 502 and not reply.is_from_duckbrain):
            self._note_unanswered(f"what stands in DuckBrain's place answers {reply.summary()}")
            return
        self._heard_at, self.answered_at = monotonic(), time.time()
        self._note_unanswered(None)
        if date := header(reply.headers, "date"):
            self._dated = (Reply(reply.status, (("Date", date),), b"", reply.at), monotonic())

    def _note_unanswered(self, cause: str | None) -> None:
        was, self._unanswered = self._unanswered, cause
        if bool(was) != bool(cause):
            self.changed.fire()

    def _note_down(self, cause: str) -> None:
        if not self.outage:
            self._down_since = monotonic()
            self._went_down.set()
            self.changed.fire()
            log.warning("upstream.down", cause=cause)
        self.outage = cause

    def forget_outage(self) -> None:
        """Where nothing probes, each request has to find out for itself."""
        self.outage = None
        self._went_down.clear()

    def _note_up(self) -> None:
        if self.outage:
            log.info("upstream.up", after_seconds=round(self.down_for(), 1))
            self.forget_outage()
            self.changed.fire()
            self.recovered()

    async def probe_while_down(self) -> None:
        """Runs for ever. A write is no probe: each one that went unanswered would need a search."""
        while True:
            await self._went_down.wait()
            failures = count(1)
            while self.outage:
                await asyncio.sleep(backoff(next(failures), first=0.05, longest=_LONGEST_PROBE_PAUSE))
                await self.probe()

    async def probe(self) -> None:
        """End an outage if DuckBrain replies."""
        try:
            with suppress(TooLarge):
                await self._ask(within=_PROBE_TIMEOUT)
        except NoReply as error:
            self.outage = self.outage and cause_of(error)
        else:
            self._note_up()

    async def probe_when_idle(self) -> None:
        """Runs for ever, so that an outage is known before a write meets it, or long before one times out."""
        while True:
            await asyncio.sleep(_LONGEST_PROBE_PAUSE)
            is_idle = monotonic() - self._heard_at >= _IDLE and not self.paused
            if not self.outage and (is_idle or self._unanswered):
                await self.ask_if_there()

    async def ask_if_there(self) -> None:
        began = monotonic()
        # November answers OPTIONS before it looks for a key. After a silence, it may have none any more.
        would_be_refused = not (self._is_keyless or self.silence) and began <= self._keys_known_until
        try:
            await self._ask("OPTIONS" if would_be_refused else "GET", within=_IDLE_PROBE_TIMEOUT)
        except NoReply as error:
            if self._heard_at <= began:
                self._note_unanswered(cause_of(error))
        except TooLarge:
            self._heard_at = monotonic()
