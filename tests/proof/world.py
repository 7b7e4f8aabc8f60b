"""What surrounds a simulated proxy: callers that retry, an operator, and episodes of trouble."""

import asyncio
import math
from contextlib import suppress
from functools import partial
from unittest.mock import patch

from outbox.entry import FINISHED, OPEN, Move, State
from outbox.rows import Filter
from proxy.engine import actions, sweeper
from proxy.engine.interface import Policy
from proxy.health.diagnosis import diagnose
from proxy.health.findings import FindingCode
from tests.proof.callers import Callers
from tests.proof.history import TAG, History
from tests.proof.life import EPOCH, Life
from tests.proof.network import HANGING, NAMESPACES, Upstream
from tests.proof.weather import OF_THE_CLOCK, Weather

# Seconds of faults, and then the most that draining may take.
_STORM, _CALM = 20, 3600
_OVERDUE, _LONG_STEP = 60, 26 * 3600
_POLL, _SLOW_POLL = sweeper._POLL, 5
# Under the rate limit a read-back lingers for up to 15 s, so a posted entry counts as having a cause.
_HEADS = """SELECT id, version, cause IS NOT NULL OR state = 'posted', credential_id FROM heads
    WHERE coalesce(due_at, 0) <= ? AND namespace != ?"""


class World:
    def __init__(self, seed, folder, **options):
        self.weather = weather = Weather(seed, **options)
        self.path = folder / "outbox.db"
        self.policy = Policy(
            deadline=weather.choice([1, 3, 8]),
            upstream_timeout=weather.choice([4, 120]),
            settle=weather.choice([2, 2, 4, 10]),
            max_attempts=weather.choice([1, 2, 12, 12]),
        )
        self.sync_time = weather.choice([0.0005, 0.005, 0.05])
        self.defects = []
        self._loop = asyncio.get_running_loop()
        self._time = self._loop.time
        self.history = History(self._time, settle=self.policy.settle, deadline=self.policy.deadline)
        self.upstream = Upstream(
            folder / "namespaces",
            weather,
            self.history,
            generation=("august", "november")[seed % 2],
            clock=lambda: EPOCH + self._time(),
        )
        self.life = None
        self._is_paused = False
        self._callers = []
        self._notes = []
        # When the proxy's clock was stepped, and when each open entry's call was first seen to have it.
        self._steps, self._seen = [], {}

    def now(self):
        """The proxy's wall clock."""
        return self._time() + self._loop.offset

    async def run(self):
        try:
            await self._run()
        finally:
            sweeper._POLL = _POLL

    async def _run(self):
        weather = self.weather
        asyncio.get_running_loop().set_exception_handler(lambda _, context: self._unhandled(context))
        if weather.strikes("clock skew"):
            self.upstream.brain.clock_skew = weather.choice([-1, 1]) * weather.choice([1.5, 30, 3600])
        background = [asyncio.create_task(each) for each in (self._supervise(), self._watch_for_idling())]
        self._callers = callers = Callers(self).start()
        episodes = {
            "refused": self._outage,
            "blind namespace": self._blindness,
            "torn line": self._tear,
            "clock jump": self._jump,
            "orderly restart": self._restart,
            "operator": self._operate,
            "pause": self._pause,
        }
        # Polls for another process's changes would be a third of the cost of a run that has none.
        sweeper._POLL = _POLL if weather.faults & {"operator", "pause"} else _SLOW_POLL
        await asyncio.gather(
            *(self._twice(act) for fault, act in episodes.items() if fault in weather.faults),
            *(self._step_in_an_outage(fault) for fault in OF_THE_CLOCK if fault in weather.faults),
        )
        sweeper._POLL = _SLOW_POLL
        await asyncio.wait(callers, timeout=max(_STORM - self._time(), 0))
        weather.clear()
        self._note("the faults stop")
        with suppress(TimeoutError):  # the checker then names what is stuck
            async with asyncio.timeout(_CALM):
                await asyncio.gather(*callers)
                while not self._is_drained():
                    self._refill()
                    await asyncio.sleep(1)
        while self.life.is_over:
            for task in filter(asyncio.Task.done, background):
                task.result()  # or a defect in the supervisor would keep this waiting for ever
            await asyncio.sleep(1)
        self.history.close(self.upstream.brain, self.life.disk.edits)
        for task in background:
            task.cancel()
            with suppress(asyncio.CancelledError):
                await task

    def _unhandled(self, context):
        # A life that is cut short leaves futures behind that nobody asks.
        if "never retrieved" not in context["message"]:
            self.defects.append(f"{context['message']}: {context.get('exception')!r}")

    def _is_drained(self):
        if self.life.is_over or self.upstream.unhandled:
            return False
        counts = self.life.disk.edits.counts()
        return not any(counts[state] for state in OPEN)

    def _refill(self):
        """An emptied namespace looks unreadable until the next write, unless the outbox saw it all."""
        brain, lines = self.upstream.brain, self.history.lines
        # Removed behind the proxy, or by a request that it had given up on.
        doubtful = {
            line.place[0]
            for line in lines
            if not line.content and (not line.send or line.freed or line.at > (line.send.ended or math.inf))
        }
        for namespace in sorted(doubtful | self.upstream.misreported):
            if any(line.place[0] == namespace for line in lines) and not brain.records(namespace):
                brain.seed(namespace, "/next", "the next write")

    async def _supervise(self):
        while True:
            self.life = Life(self)
            await self.life.live()
            self._note("the proxy is gone")
            await asyncio.sleep(self.weather.choice([0.05, 1, 3]))

    async def _watch_for_idling(self):
        """Notes how long the proxy does nothing at all, although it is some entry's turn."""
        seen, idle = {}, self.history.idle
        while True:
            await asyncio.sleep(2)
            life, now = self.life, self._time()
            may_work = not (life.is_over or self._is_paused or self.upstream.outages)
            steady = EPOCH + now
            heads = life.disk.connection.execute(_HEADS, [steady, HANGING]).fetchall() if may_work else ()
            seen = {head: seen.get(head, now) for head in heads if not life.is_throttled(head[-1])}
            for (entry_id, _, has_cause, _), since in seen.items():
                key = (entry_id, bool(has_cause))
                idle[key] = max(idle.get(key, 0), now - max(since, life.idle_since()))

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
        with self.upstream.outage():
            await self._last()

    async def _blindness(self):
        self.upstream.blind.add(self.weather.choice(NAMESPACES))
        await self._last()
        self.upstream.blind.clear()

    async def _tear(self):
        self.upstream.tear(namespace := self.weather.choice(NAMESPACES))
        await self._last()
        self.upstream.mend(namespace)

    async def _jump(self):
        """DuckBrain's clock only goes forward: its own order of records rests on that."""
        self.weather.struck["clock jump"] += 1
        seconds, which = self.weather.choice([5, 3600]), self.weather.choice(["theirs", "back", "forward"])
        if which == "theirs":
            self.upstream.brain.clock_skew += seconds
        else:
            self._step(seconds if which == "forward" else -seconds)
        if which != "forward":
            self.history.jumps.append(self._time())

    def _step(self, seconds):
        self._loop.offset += seconds
        self._steps.append(self._time())

    async def _step_in_an_outage(self, fault):
        """The step is longer than any wait of the proxy's, and the outage makes entries overdue."""
        await asyncio.sleep(self.weather.uniform(0, 2))
        self._note("a long outage")
        with self.upstream.outage():
            step_at = self.weather.randrange(1, 7)
            for turn in range(8):
                if turn == step_at:
                    self.weather.struck[fault] += 1
                    self._note(fault)
                    self._step(-_LONG_STEP if fault == "clock set back" else _LONG_STEP)
                    self.upstream.brain.clock_skew += _LONG_STEP * (fault == "suspend")
                    self.history.jumps += [self._time()] * (fault == "clock set back")
                self._check_diagnosis()
                await asyncio.sleep(10)
        self._note("the long outage ends")

    def _check_diagnosis(self):
        """The oldest open entry is a problem after a minute, and no sooner."""
        queries, now = self.life.disk.edits, self._time()
        if self.life.is_over or not (oldest := queries.oldest()):
            return
        call = self.history.calls[dict(queries.request(oldest.id).headers)[TAG]]
        seen = self._seen.setdefault((oldest.id, call.tag), now)
        if any(call.began <= at <= seen for at in self._steps):
            return  # it may have been dated before a step, and committed after it
        with patch("time.time", self.now):
            problems = diagnose(queries, self.path, running=False).problems
        is_overdue = any(each.code == FindingCode.ENTRIES_OVERDUE for each in problems)
        if now - call.began < _OVERDUE - 1 if is_overdue else now - seen > _OVERDUE + 1:
            self.defects.append(f"after {now - call.began:.0f} s, entry {oldest.id} has {is_overdue=}")

    async def _restart(self):
        if self.life.engine and not self.life.is_over:
            self.weather.struck["orderly restart"] += 1
            await self.life.stop()

    async def _pause(self):
        self.weather.struck["pause"] += 1
        await self._set_paused(True)
        await self._last()
        await self._set_paused(False)

    async def _set_paused(self, paused):
        while self._is_paused != paused:
            if not self.life.is_over:
                self.life.disk.edit_from_outside(partial(actions.note_paused, paused=paused))
                self._is_paused = paused
                self.history.pauses.append(self._time())
            await asyncio.sleep(0.5)

    async def _operate(self):
        weather, disk = self.weather, self.life.disk
        if self.life.is_over:
            return
        entries = [entry for entry in disk.edits.matching(Filter()) if entry.state not in FINISHED]
        parked = [entry for entry in entries if entry.state is State.PARKED]
        if not entries:
            return
        entry, at = weather.choice(parked or entries), self.now()
        move = weather.choice([Move.RETRY, Move.RETRY, Move.FORCE, Move.DISCARD])
        if move is Move.DISCARD:
            change = partial(actions.discard_entry, entry=entry, reason="not wanted", at=at)
        else:
            change = partial(
                actions.retry_entry, entry=entry, how=actions.Retry(force=move is Move.FORCE), at=at
            )

        def noted(edits):
            change(edits)
            weather.struck["operator"] += 1
            done = (self._time(), dict(edits.request(entry.id).headers)[TAG])
            self.history.retried += [done] * (move is not Move.DISCARD)
            self.history.forced += [done] * (move is Move.FORCE)

        if self.life.engine and weather.strikes("operator within the process"):
            self.life.edit_from_within(noted)
        else:
            with suppress(actions.Declined):
                disk.edit_from_outside(noted)

    # For a reader of a replay

    def _note(self, text):
        self._notes.append((self._time(), text))

    def story(self):
        history, lines = self.history, list(self._notes)
        for call in history.calls.values():
            lines.append((call.began, f"{call.tag} asks for {call.write}{' again' * call.is_retry}"))
            if call.status:
                lines.append((call.ended, f"{call.tag} gets {call.status}, entry {call.entry_id}"))
        for send in history.sends:
            lines += [
                (send.sent, f"{send.tag}: a {send.method} goes out"),
                (send.ended or 0, f"{send.tag}: it ends"),
            ]
        for line in history.lines:
            what = f"writes {line.content} as" if line.content else "removes"
            lines.append((line.at, f"{line.send.tag if line.send else 'an outsider'} {what} {line.id}"))
        lines += [(at, f"a look for {place}") for place, times in history.looks.items() for at in times]
        story = [f"{self.upstream.brain.generation}, {self.policy}"]
        story += [f"{at:11.6f} {text}" for at, text in sorted(lines)]
        for entry, tag, _, events, _ in history.rows.values():
            steps = ", ".join(f"{event.action} {event.at - EPOCH:.3f}" for event in events)
            story.append(f"entry {entry.id} of {tag} is {entry.state} as {entry.memory_id}: {steps}")
        return story
