"""Kills a real `serve` again and again, under callers that retry until they succeed."""

import asyncio
import itertools
import shutil
import signal
import time
from collections import Counter
from dataclasses import replace
from random import Random

from outbox.entry import OPEN, Code, State
from outbox.files import beside
from outbox.reader import read_only
from proxy.testing import Fault, StandIn
from tests.harness import QUICK, new_session
from tests.process.conftest import Served
from tests.proof.checker import Violation, check
from tests.proof.history import History
from tests.proof.writes import Write

_WRITERS = 8
_KEY = "key-one"
# The stand-in, like DuckBrain, slows as a namespace grows.
_KILLS_A_NAMESPACE = 5


async def kill_under_load(folder, *, kills, generation, seed=0):
    """Gives the violations, and a tally as the simulation does."""
    async with (
        StandIn(folder / "namespaces", generation=generation, api_keys=[_KEY]) as brain,
        new_session() as session,
    ):
        served = Served(session, folder / "outbox.db", brain.url)
        load = _Load(served, brain, Random(seed))
        try:
            async with asyncio.TaskGroup() as writers:
                for number in range(_WRITERS):
                    writers.create_task(load.write(number))
                for _ in range(kills):
                    await load.live_and_kill()
                load.is_over = True
                await load.start()
            await served.stop()
        finally:
            if served.process.returncode is None:
                await served.stop(signal.SIGKILL)

        with read_only(served.outbox) as queries:
            load.history.close(brain, queries)
            damage = [Violation("damaged", fault) for fault in queries.integrity_faults()]
            if Counter(queries.counts()) != Counter(row.entry.state for row in load.history.rows.values()):
                damage.append(Violation("damaged", "the counts do not match the entries"))
    verdict = check(load.history)
    # Every caller has kept on until its success, and no POST can have been lost twelve times.
    unconfirmed = [
        entry
        for entry, *_ in load.history.rows.values()
        if entry.state is not State.CONFIRMED and entry.cause_code is not Code.NOT_CARRIED_OUT
    ]
    damage += [Violation("stuck", f"entry {entry.id} is {entry.state}") for entry in unconfirmed]
    return verdict.violations + damage, load.tally + load.history.tally(verdict)


class _Load:
    def __init__(self, served, brain, random):
        self.history = History(time.monotonic, settle=QUICK.settle).watch(brain)
        self.tally = Counter()
        self.is_over = False
        self._served, self._brain, self._random = served, brain, random
        self._up = asyncio.Event()
        self._armed = {}

    async def start(self):
        await self._served.start()
        self._up.set()

    async def live_and_kill(self):
        brain, random = self._brain, self._random
        for target, special in (("post", Fault.false_201), ("put", Fault.half_put)):
            # One at a time, or they would pile up until every write met one.
            if target not in self._armed or self._armed[target].reached.is_set():
                fault = random.choice([Fault.reset, Fault.lost_reply, special])()
                self._armed[target] = brain.inject(fault, on=target)
        enough = len(brain.requests) + random.randint(1, 60)
        await self.start()
        await brain.until(lambda: len(brain.requests) >= enough)
        await asyncio.sleep(random.uniform(0, 0.005))  # so that the kill is not tied to a request
        self._up.clear()
        assert await self._served.stop(signal.SIGKILL) == -signal.SIGKILL
        self.tally["totals", "kills"] += 1
        # On a copy, since opening the outbox itself would recover it before `serve` has to.
        copy = self._served.outbox.with_name("copy.db")
        for suffix in ("", "-wal"):
            shutil.copyfile(beside(self._served.outbox, suffix), beside(copy, suffix))
        with read_only(copy) as queries:
            counts = queries.counts()
        self.tally.update({("open at a kill", state.value): counts[state] for state in OPEN})

    async def write(self, writer):
        for number in itertools.count():
            if self.is_over:
                return
            key, content = f"/tick/{writer}/{number}", f"{writer}/{number} " * self._random.randint(1, 300)
            if self._random.random() < 0.2:
                key, content = f"/status/{writer % 2}", self._random.choice(["A", "B", content])
            namespace = f"h{self.tally['totals', 'kills'] // _KILLS_A_NAMESPACE}"
            write = Write(key, content, namespace, headers={"X-API-Key": _KEY})
            made = await self._insist(write)
            if key.startswith("/tick") and self._random.random() < 0.2:
                content = self._random.choice([f"new {content}", None])
                await self._insist(replace(write, content=content, old_id=made.memory_id))

    async def _insist(self, write):
        """The repeat of a change finds nothing to change, if only its success was lost."""
        while True:
            await self._up.wait()
            call = await self.history.call(self._served, write)
            if call.succeeded or (write.old_id and call.status == 404):
                return call
