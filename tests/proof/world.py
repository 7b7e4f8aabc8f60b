"""What surrounds a simulated proxy: callers that retry, an operator, and episodes of trouble."""

import asyncio
from contextlib import suppress
from functools import partial

from outbox.listing import Filter
from outbox.states import FINISHED, OPEN, Move, State
from proxy.delivery import mending
from proxy.delivery.policy import Policy
from tests.proof.history import History, Write
from tests.proof.life import Life
from tests.proof.network import API_KEYS, Upstream
from tests.proof.weather import OF_A_CALL, Weather

_EPOCH = 1_786_000_000.0
# Seconds of faults, and then the most that draining may take.
_STORM, _CALM = 20, 1800
_NAMESPACES = ("h3", "h3", "h3", "default")


class World:
    def __init__(self, seed, folder):
        self.weather = weather = Weather(seed)
        self.path = folder / "outbox.db"
        self.policy = Policy(
            deadline=weather.choice([1, 3, 8]),
            upstream_timeout=weather.choice([4, 120]),
            settle=weather.choice([2, 2, 4, 10]),
            max_attempts=weather.choice([1, 2, 12, 12]),
        )
        self.sync_time = weather.choice([0.0005, 0.005, 0.05])
        self.defects = []
        self._time = asyncio.get_running_loop().time
        self.history = History(self._time, settle=self.policy.settle)
        self.upstream = Upstream(
            folder / "namespaces",
            weather,
            self.history,
            generation=("august", "november")[seed % 2],
            clock=lambda: _EPOCH + self._time(),
        )
        self._clock_error = 0.0
        self._life = None
        self._callers = []
        self._notes = []

    def now(self):
        """The proxy's wall clock."""
        return _EPOCH + self._time() + self._clock_error

    async def run(self):
        weather = self.weather
        asyncio.get_running_loop().set_exception_handler(lambda _, context: self._unhandled(context))
        if "clock skew" in weather.faults:
            weather.struck["clock skew"] += 1
            self.upstream.brain.clock_skew = weather.choice([-1, 1]) * weather.choice([1.5, 30, 3600])
        supervisor = asyncio.create_task(self._supervise())
        self._callers = callers = [
            asyncio.create_task(self._caller(name)) for name in "pqr"[: weather.randint(2, 3)]
        ]
        episodes = {
            "refused": self._outage,
            "blind namespace": self._blindness,
            "torn line": self._tear,
            "clock jump": self._jump,
            "orderly restart": self._restart,
            "operator": self._operate,
        }
        await asyncio.gather(
            *(self._twice(act) for fault, act in episodes.items() if fault in weather.faults)
        )
        await asyncio.wait(callers, timeout=max(_STORM - self._time(), 0))
        weather.clear()
        self._note("the faults stop")
        with suppress(TimeoutError):  # the checker then names what is stuck
            async with asyncio.timeout(_CALM):
                await asyncio.gather(*callers)
                while not self._is_drained():  # noqa: ASYNC110
                    await asyncio.sleep(1)
        while self._life.is_over:  # noqa: ASYNC110
            await asyncio.sleep(1)
        self.history.close(self.upstream.brain, self._life.disk.edits)
        supervisor.cancel()
        with suppress(asyncio.CancelledError):
            await supervisor

    def _unhandled(self, context):
        # A life that is cut short leaves futures behind that nobody asks.
        if "never retrieved" not in context["message"]:
            self.defects.append(f"{context['message']}: {context.get('exception')!r}")

    def _is_drained(self):
        if self._life.is_over or self.upstream.unhandled:
            return False
        counts = self._life.disk.edits.counts()
        return not any(counts[state] for state in OPEN)

    async def _supervise(self):
        while True:
            self._life = Life(self)
            await self._life.live()
            self._note("the proxy is gone")
            await asyncio.sleep(self.weather.choice([0.05, 1, 3]))

    # Callers

    async def _caller(self, name):
        """Writes ticks of its own, and a few values to a key that the callers share."""
        weather = self.weather
        credential = {"X-API-Key": weather.choice(API_KEYS)} if self.upstream.brain.api_keys else {}
        patience, pause = weather.choice([1, 3, 8]), weather.choice([0.01, 0.5, 2])
        for number in range(weather.randint(1, 3)):
            await asyncio.sleep(weather.expovariate(1 / pause))
            write = self._new_write(name, number, credential)
            for _ in range(patience):
                call = await self._call(write)
                if call.heard and call.status and call.status not in (429, 503):
                    break
                await asyncio.sleep(weather.uniform(0.05, 3))

    def _new_write(self, name, number, credential):
        weather, chance = self.weather, self.weather.random()
        write = Write("/status", weather.choice(["A", "A", "B", f"{name}{number}"]), headers=dict(credential))
        if weather.random() < 0.35:
            write = Write(f"/tick/{name}/{10**number}", f"{name}{number}", "h3", headers=dict(credential))
            write.namespace = weather.choice(_NAMESPACES)
        if chance < 0.1:
            write.headers["Idempotency-Key"] = f"{name}{number}"
        elif chance < 0.15:
            write.headers["If-None-Match"] = "*"
        elif chance < 0.2:
            write.domain, write.content = "no such domain", "refused"
        elif chance < 0.3 and write.key != "/status":
            write.namespace = None
        return write

    async def _call(self, write):
        call, fault = self.history.begin(write), self.weather.draw(OF_A_CALL)
        call.heard = fault != "answer lost"
        if handler := self._life.take(call):
            patience = self.weather.choice([0.002, 0.05, 2]) * self.weather.random()
            await asyncio.wait([handler], timeout=patience if fault == "caller hangs up" else None)
            handler.cancel()
        return call

    # Episodes

    async def _twice(self, episode):
        for _ in range(2):
            await asyncio.sleep(self.weather.uniform(0, 4))
            if all(caller.done() for caller in self._callers) and self._is_drained():
                return
            self._note(episode.__name__[1:])
            await episode()

    async def _last(self):
        await asyncio.sleep(self.weather.uniform(0.1, self.weather.choice([2, 12])))
        self._note("an episode ends")

    async def _outage(self):
        self.upstream.is_down = True
        await self._last()
        self.upstream.is_down = False

    async def _blindness(self):
        self.upstream.blind.add(self.weather.choice(_NAMESPACES))
        await self._last()
        self.upstream.blind.clear()

    async def _tear(self):
        self.upstream.tear(namespace := self.weather.choice(_NAMESPACES))
        await self._last()
        self.upstream.mend(namespace)

    async def _jump(self):
        """DuckBrain's clock only goes forward: its own order of records rests on that."""
        self.weather.struck["clock jump"] += 1
        seconds, which = self.weather.choice([5, 3600]), self.weather.choice(["theirs", "back", "forward"])
        if which == "theirs":
            self.upstream.brain.clock_skew += seconds
        else:
            self._clock_error += seconds if which == "forward" else -seconds
        if which != "forward":
            self.history.jumps.append(self._time())

    async def _restart(self):
        if self._life.driver and not self._life.is_over:
            self.weather.struck["orderly restart"] += 1
            await self._life.stop()

    async def _operate(self):
        weather, disk = self.weather, self._life.disk
        if self._life.is_over:
            return
        entries = [entry for entry in disk.edits.matching(Filter()) if entry.state not in FINISHED]
        parked = [entry for entry in entries if entry.state is State.PARKED]
        if not entries:
            return
        entry, at = weather.choice(parked or entries), self.now()
        move = weather.choice([Move.RETRY, Move.RETRY, Move.FORCE, Move.DISCARD])
        if move is Move.DISCARD:
            change = partial(mending.discard, entry=entry, reason="not wanted", at=at)
        else:
            change = partial(mending.retry, entry=entry, how=mending.Retry(force=move is Move.FORCE), at=at)
        with suppress(mending.Declined):
            disk.edit_from_outside(change)
            weather.struck["operator"] += 1
            if move is Move.FORCE:
                tag = dict(disk.edits.request(entry.id).headers)["User-Agent"]
                self.history.forced.append((self._time(), tag))

    # For a reader of a replay

    def _note(self, text):
        self._notes.append((self._time(), text))

    def story(self):
        history, lines = self.history, list(self._notes)
        for call in history.calls.values():
            lines.append((call.began, f"{call.tag} asks for {call.write}{' again' * call.is_retry}"))
            if call.status:
                lines.append((call.ended, f"{call.tag} gets {call.status}, entry {call.entry_id}"))
        for post in history.posts:
            lines += [(post.sent, f"{post.tag} is posted"), (post.ended or 0, f"{post.tag}: the POST ends")]
            if post.record_id:
                lines.append((post.landed, f"{post.tag} lands as {post.record_id}"))
        lines += [(at, f"a look for {place}") for place, times in history.looks.items() for at in times]
        story = [f"{self.upstream.brain.generation}, {self.policy}"]
        story += [f"{at:11.6f} {text}" for at, text in sorted(lines)]
        for entry, tag, _, events in history.rows.values():
            steps = ", ".join(f"{event.action} {event.at - _EPOCH:.3f}" for event in events)
            story.append(f"entry {entry.id} of {tag} is {entry.state} as {entry.memory_id}: {steps}")
        return story
