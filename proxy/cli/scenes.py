"""The scenes of `demo`. Each is judged by the stand-in's files, not by what the proxy says."""

import asyncio
import json
import shutil
import tempfile
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import NamedTuple

import aiohttp

from outbox.entry import Entry, State
from proxy.duckbrain.address import parse_address
from proxy.engine.interface import Policy
from proxy.inputs import Endpoint
from proxy.reconcile.project import Filling, Project
from proxy.reconcile.report import make_report
from proxy.recovery.survey import Scope
from proxy.server.run import RunningProxy, running
from proxy.session import connect, recovering
from proxy.settings import Access, Settings
from proxy.testing import Fault, StandIn

_NAMESPACE = "h3"
_POLICY = Policy(deadline=3, settle=1)
_SCENE_SECONDS = 12


class SceneResult(NamedTuple):
    title: str
    answers: str
    history: str
    posts: int
    records: int
    fault: str | None

    @property
    def ok(self) -> bool:
        return self.fault is None


class Stage:
    """One tick's narration, and the means to get in its way."""

    def __init__(
        self, brain: StandIn, proxy: RunningProxy, session: aiohttp.ClientSession, *, tick: int
    ) -> None:
        self.brain = brain
        self.tick = tick
        self.key = f"/tick/{tick}"
        self.answers: list[str] = []
        self.fault: str | None = None
        self._proxy = proxy
        self._access = Access(parse_address(proxy.url), proxy.outbox.path)
        self._session = session
        self._memory_id: str | None = None

    async def post(self, *, expect: int) -> None:
        body = {"key": self.key, "domain": "event", "content": f"The narration of {self.key}."}
        url = f"{self._proxy.url}/api/memories?namespace={_NAMESPACE}"
        async with self._session.post(url, json=body) as response:
            answer = await response.json()
        self.answers.append(f"{response.status} {answer.get('code', 'Created')}")
        if response.status != expect:
            self.fault = f"the caller got {response.status}, not {expect}"
        elif response.ok:
            self._memory_id = answer["id"]
            if self._memory_id not in self._stored_ids():
                self.fault = "the caller was told of a record that DuckBrain does not have"

    async def reconcile(self, *, expect: list[int]) -> None:
        """`reconcile --apply`, with a ledger that has every tick up to this one."""
        ledger = self._proxy.outbox.path.with_name("events.jsonl")
        rows = (
            {"event_type": "audit", "detail": "All is well.", "tick_number": n + 1} for n in range(self.tick)
        )
        ledger.write_text("".join(f"{json.dumps(row)}\n" for row in rows))
        async with connect(self._access, ()) as session:
            run = await session.reconcile(Project(_NAMESPACE, ledger), Filling(), apply=True)
        report = make_report(run, flags=())
        gaps = [gap["tick"] for gap in report["gaps"]]
        filled = ", ".join(each["key"] for each in report["backfilled"]) or "nothing"
        self.answers.append(f"{report['verdict']} with {filled} backfilled")
        if gaps != expect or report["verdict"] != "VERIFIED":
            self.fault = f"reconcile found the gaps {gaps}, not {expect}, or left one: {report['reason']}"

    async def lose_and_recover(self) -> None:
        """Remove the namespace's folder, and do what `recover --apply` does."""
        before = self._stored()
        shutil.rmtree(self.brain.root / _NAMESPACE)
        self.answers.append(f"DuckBrain lost its folder and had {len(self._stored())} records")
        store = self.brain.root
        async with recovering(self._access, lambda _: ((), store), lambda _: None, repairs=True) as recovery:
            await recovery.run(Scope(), apply=True)
        self.answers.append(f"recover brought back {len(before & self._stored())} of {len(before)}")
        if self._stored() != before:
            self.fault = "the records did not all come back with their ids, times and text"

    async def entry(self) -> Entry | None:
        found = await self._proxy.outbox.read(
            lambda queries: queries.named(self.key, namespace=None, limit=1)
        )
        return next(iter(found), None)

    async def until_closed(self) -> None:
        while (entry := await self.entry()) and entry.is_open:  # noqa: ASYNC110
            await asyncio.sleep(0.05)

    async def result(self, title: str, *, posts: int) -> SceneResult:
        entry, records = await self.entry(), len(self._stored_ids())
        history = await self._proxy.outbox.read(lambda queries: queries.history(entry.id if entry else 0))
        steps = " > ".join(event.action for event in history if event.action != "wait")
        fault = self.fault
        if records != 1:
            fault = f"{records} records, not one"
        elif not entry or entry.state is not State.CONFIRMED:
            fault = "the entry is not confirmed"
        return SceneResult(title, ", then ".join(self.answers), steps, posts, records, fault)

    def _stored(self) -> set[tuple[str, ...]]:
        fields = ("id", "key", "timestamp", "embedding_text")
        return {tuple(record[each] for each in fields) for record in self.brain.records(_NAMESPACE)}

    def _stored_ids(self) -> list[str]:
        return [record["id"] for record in self.brain.records(_NAMESPACE, self.key)]


async def _confirmed(stage: Stage) -> None:
    await stage.post(expect=201)


async def _lost_reply(stage: Stage) -> None:
    stage.brain.inject(Fault.lost_reply(), on="post")
    await stage.post(expect=201)


async def _false_201(stage: Stage) -> None:
    stage.brain.inject(Fault.false_201(), on="post")
    await stage.post(expect=201)


async def _outage(stage: Stage) -> None:
    await stage.brain.stop()
    await stage.post(expect=503)
    await stage.brain.start()
    await stage.until_closed()
    await stage.post(expect=201)


async def _never_posted(stage: Stage) -> None:
    await stage.reconcile(expect=[stage.tick])
    await stage.reconcile(expect=[])


async def _lost_folder(stage: Stage) -> None:
    await stage.post(expect=201)
    await stage.lose_and_recover()


SCENES: tuple[tuple[str, Callable[[Stage], Awaitable[None]]], ...] = (
    ("A confirmed write: recorded, sent, read back, and only then answered", _confirmed),
    ("A lost reply: the proxy finds the record and adopts it, instead of writing a second", _lost_reply),
    ("A 201 that stored nothing: the proxy proves the record absent, then sends again", _false_201),
    ("An outage: the write goes out on recovery, and the caller's retry adds no copy", _outage),
    ("A POST never made: reconcile finds the ledger's one gap and fills it, once", _never_posted),
    ("A lost DuckBrain: recover puts every record back, with its own id and time", _lost_folder),
)


async def play(tell: Callable[[SceneResult], None] | None = None) -> list[SceneResult]:
    results = []
    with tempfile.TemporaryDirectory(prefix="duckbrain-proxy-demo-") as folder:
        async with StandIn(Path(folder, "namespaces")) as brain:
            settings = Settings(
                Path(folder, "outbox.db"), parse_address(brain.url), Endpoint("127.0.0.1", 0), _POLICY
            )
            async with running(settings) as proxy, aiohttp.ClientSession() as session:
                for tick, (title, scene) in enumerate(SCENES, start=1):
                    stage, posts_before = Stage(brain, proxy, session, tick=tick), len(brain.posts)
                    try:
                        await asyncio.wait_for(scene(stage), _SCENE_SECONDS)
                    except (TimeoutError, aiohttp.ClientError):
                        stage.fault = "the caller got no proper answer in time"
                    results.append(
                        await stage.result(f"{tick}. {title}", posts=len(brain.posts) - posts_before)
                    )
                    if tell:
                        tell(results[-1])
    return results
