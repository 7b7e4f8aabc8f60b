"""Those who write in a simulated run: through the proxy, each in its own manner, or past it."""

import asyncio

from proxy.testing import Request
from tests.proof.history import Call
from tests.proof.network import API_KEYS, HANGING, NAMESPACES, READ_ONLY_KEY
from tests.proof.weather import OF_A_CALL
from tests.proof.writes import Write


class Callers:
    def __init__(self, world):
        self._world, self._weather, self._history = world, world.weather, world.history

    def start(self):
        """Gives their tasks."""
        weather = self._weather
        extras = {
            "changing caller": self._change,
            "spooling caller": self._spool,
            "long backlog": self._flood,
            "bypassing writer": self._bypass,
            "key that may not write": self._be_refused,
            "caller that never retries": self._fire_and_forget,
            "two callers of one value": self._agree,
            "tireless caller": self._hammer,
            "hanging namespace": self._hang,
        }
        retrying = [self._retry(name) for name in "pqr"[: weather.randint(2, 3)]]
        others = [self._soon(act) for fault, act in extras.items() if weather.strikes(fault)]
        return [asyncio.create_task(each) for each in (*retrying, *others)]

    async def _soon(self, act):
        await asyncio.sleep(self._weather.uniform(0.3, 2))  # or it would find the port still shut
        await act()

    def _credential(self):
        return {"X-API-Key": self._weather.choice(API_KEYS)} if self._world.upstream.brain.api_keys else {}

    async def _call(self, write):
        call, fault = self._history.begin(write), self._weather.draw(OF_A_CALL)
        call.heard = fault != "answer lost"
        if handler := self._world.life.take(call):
            patience = self._weather.choice([0.002, 0.05, 2]) * self._weather.random()
            await asyncio.wait([handler], timeout=patience if fault == "caller hangs up" else None)
            handler.cancel()
        call.ended = call.ended or self._history.clock()
        return call

    async def _is_settled(self, write):
        """Make one request, and give whether its caller sees no reason to make another."""
        call = await self._call(write)
        return call.heard and call.status not in (None, 429, 502, 503, 504)

    async def _insist(self, write, times):
        for _ in range(times):
            if await self._is_settled(write):
                return
            await asyncio.sleep(self._weather.uniform(0.05, 3))

    async def _retry(self, name):
        """Writes ticks of its own, and a few values to a key that the callers share."""
        weather, credential = self._weather, self._credential()
        patience, pause = weather.choice([1, 3, 8]), weather.choice([0.01, 0.5, 2])
        for number in range(weather.randint(1, 3)):
            await asyncio.sleep(weather.expovariate(1 / pause))
            await self._insist(self._new_write(name, number, credential), patience)

    def _new_write(self, name, number, credential):
        weather, chance = self._weather, self._weather.random()
        write = Write("/status", weather.choice(["A", "A", "B", f"{name}{number}"]), headers=dict(credential))
        if weather.random() < 0.35:
            write = Write(f"/tick/{name}/{10**number}", f"{name}{number}", "h3", headers=dict(credential))
            write.namespace = weather.choice(NAMESPACES)
        if chance < 0.1:
            write.headers["Idempotency-Key"] = f"{name}{number}"
        elif chance < 0.15:
            write.headers["If-None-Match"] = "*"
        elif chance < 0.2:
            write.domain, write.content = "no such domain", "refused"
        elif chance < 0.3 and write.key != "/status":
            write.namespace = None
        if self._world.upstream.brain.node_api and weather.random() < 0.3:
            write.content = f"\ufeff{name}{number}"
        write.by_mcp = weather.random() < 0.5 and weather.strikes("MCP")
        return write

    async def _change(self):
        """Replaces and removes records on DuckBrain's disk, confirmed or not, at times two at once."""
        weather, brain = self._weather, self._world.upstream.brain
        credential, patience = self._credential(), weather.choice([1, 3, 8])
        namespaces = NAMESPACES
        if has_old := weather.strikes("record of an earlier month"):
            # Until a namespace has had a POST this month, August reads none of this month's tombstones.
            namespaces, key = weather.choice([(["h3"], "/status"), (["h3"], "/old"), (["archive"], "/old")])
            brain.seed(namespaces[0], key, "old", timestamp="2020-01-01T00:00:00.000Z")
        async with asyncio.TaskGroup() as changes:
            for number in range(weather.randint(2, 5)):
                await asyncio.sleep(weather.uniform(0, weather.choice([0.1, 2, 5])))
                namespace = weather.choice(namespaces)
                if live := brain.records(namespace):
                    old = weather.choice([live[-1], weather.choice(live)])
                    content = weather.choice([f"new{number}", None])
                    write = Write(old["key"], content, namespace, headers=dict(credential), old_id=old["id"])
                    write.by_mcp = not content and weather.random() < 0.4
                    changes.create_task(self._insist(write, patience))
        if has_old:  # a listing by key shows it even once it is deleted
            anew = Write("/old", "anew", namespaces[0], headers=credential | {"If-None-Match": "*"})
            await self._insist(anew, patience)

    async def _spool(self):
        """Like the Go scheduler: each cycle replays what has failed, in order, and posts the live value."""
        weather, credential, spool = self._weather, self._credential(), []
        cycle, down = weather.choice([2, 2, 5, 5, 5, 300]), weather.randint(1, 4)
        values = weather.choice([2, 9, 9])  # with two, it really returns to an old one
        with self._world.upstream.outage() as end_outage:
            for number in range(down + weather.randint(0, 2)):
                if number == down:
                    end_outage()
                    await asyncio.sleep(weather.choice([0, 8]))
                live = Write("/scheduler", f"v{number % values}", headers=dict(credential))
                spool = [write for write in (*spool, live) if not await self._is_settled(write)]
                await asyncio.sleep(cycle)
        # It may be stopped halfway through a replay.
        for write in spool[: weather.randint(0, len(spool))]:
            await self._call(write)

    async def _flood(self):
        """Leaves a backlog that is longer than the proxy's windows and slots, with long queues in it."""
        weather, credential = self._weather, self._credential()
        keys = weather.choice([2, 10, 60])
        writes = [
            Write(f"/backlog/{number % keys}", f"b{number}", headers=dict(credential))
            for number in range(weather.randint(40, 80))
        ]
        with self._world.upstream.outage():
            await asyncio.gather(*map(self._call, writes))

    async def _fire_and_forget(self):
        for number in range(6):
            await self._call(Write(f"/once/{number}", "once", headers=self._credential()))

    async def _agree(self):
        """One retries when the other has written the same value."""
        first, second = (
            Write("/agreed", "A", headers=self._credential(), by_mcp=each) for each in (False, True)
        )
        with self._world.upstream.outage():
            await self._call(first)
        await self._insist(second, 3)
        await self._insist(first, 3)

    async def _hammer(self):
        write = Write("/tireless", "again", headers=self._credential())
        with self._world.upstream.outage():
            for _ in range(6):
                await asyncio.gather(*(self._call(write) for _ in range(5)))

    async def _hang(self):
        """Makes more writes hang than the proxy has slots."""
        writes = (Write(f"/{number}", "slow", HANGING, headers=self._credential()) for number in range(34))
        await asyncio.gather(*map(self._call, writes))

    async def _be_refused(self):
        brain = self._world.upstream.brain
        if brain.api_keys and brain.generation == "november":
            await self._call(Write("/status", "barred", headers={"X-API-Key": READ_ONLY_KEY}, by_mcp=True))

    async def _bypass(self):
        """Writes to DuckBrain itself, and deletes there, under the key that the callers share."""
        weather, brain = self._weather, self._world.upstream.brain
        for number in range(weather.randint(1, 4)):
            await asyncio.sleep(weather.uniform(0, 3))
            write = Write("/status", weather.choice(["A", "B", f"outside{number}"]))
            if live := brain.records("h3", "/status"):
                write = weather.choice([write, Write("/status", None, old_id=weather.choice(live)["id"])])
            write.headers = self._credential()
            call = Call("outsider", write, self._history.clock(), is_retry=False)
            headers = {"Host": "localhost", **call.headers}
            self._world.upstream.write(
                Request(write.method, write.target, headers, call.body, "outside"), None
            )
