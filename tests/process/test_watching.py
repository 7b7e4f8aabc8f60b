"""The watch from end to end, against the stand-in and against the DuckBrain of DUCKBRAIN_CONTRACT_URL."""

import asyncio
import os
import uuid

import pytest

from proxy.duckbrain.address import parse_address
from proxy.reconcile import child
from tests.contract.conftest import REAL_URL
from tests.harness import Caller
from tests.watching import Watching, row, without_children

_KEY = os.environ.get("DUCKBRAIN_CONTRACT_API_KEY", "")
_HEADERS = {"X-API-Key": _KEY} if _KEY else {}


class Project:
    def __init__(self, served, upstream, folder):
        self.served, self.upstream, self.folder = served, upstream, folder
        self.namespace = f"watch-{uuid.uuid4().hex}"
        self.ledger = folder / "events.jsonl"

    async def start(self, grace):
        config = self.folder / "proxy.toml"
        config.write_text(
            f'[[project]]\nnamespace = "{self.namespace}"\nevents = "events.jsonl"\n'
            f'interval = "50ms"\ngrace = "{grace}"\nbackfill = true\n'
        )
        flags = ("--config", config, "--upstream", self.upstream.url)
        await self.served.start(*flags, env={"DUCKBRAIN_API_KEY": _KEY})

    async def narrate(self, tick, through):
        answer = await through.post(f"/tick/{tick}", namespace=self.namespace, headers=_HEADERS)
        assert answer.status == 201

    async def until(self, gaps):
        line = f'duckbrain_proxy_watch_gaps{{project="{self.namespace}"}} {gaps}.0'.encode()
        while line not in (await self.served.request("GET", "/_proxy/metrics")).body:  # noqa: ASYNC110
            await asyncio.sleep(0.05)

    async def records(self):
        target = f"/api/memories?namespace={self.namespace}&limit=100"
        items = (await self.upstream.request("GET", target, headers=_HEADERS)).json["items"]
        return sorted((item["key"], item["content"].rpartition("\n")[2]) for item in items)

    def ticks_in(self, event):
        return [line["tick"] for line in self.served.log if line["event"] == event]


@pytest.fixture(params=["stand-in", *(["real"] if REAL_URL else [])])
async def project(request, served, brain, session, tmp_path):
    project = Project(served, Caller(session, REAL_URL if request.param == "real" else brain.url), tmp_path)
    project.ledger.write_text(row(1))
    await project.narrate(1, project.upstream)
    return project


async def test_a_tick_that_is_never_posted_is_named_and_filled_once(project, served):
    await project.start(grace="500ms")
    project.ledger.write_text(row(1) + row(2))
    await served.logged("watch.backfilled")
    # A second gap makes sure of some more rounds.
    project.ledger.write_text(row(1) + row(2) + row(3))
    await served.logged("watch.backfilled")

    assert await served.stop() == 0
    assert project.ticks_in("watch.gap") == project.ticks_in("watch.backfilled") == [2, 3]
    assert await project.records() == [
        ("/tick/1", "a narration"),
        ("/tick/2", "the work of tick 2"),
        ("/tick/3", "the work of tick 3"),
    ]


async def test_a_narration_that_arrives_within_the_grace_is_not_doubled(project, served):
    project.ledger.write_text(row(1) + row(2))
    await project.start(grace="1h")
    await project.until(gaps=1)
    await project.narrate(2, served)
    await project.until(gaps=0)

    assert await served.stop() == 0
    assert project.ticks_in("watch.gap") == []
    assert await project.records() == [("/tick/1", "a narration"), ("/tick/2", "a narration")]


@pytest.mark.parametrize(
    "change",
    [
        lambda ledger: ledger.write_text(row(1) + row(3, "the work of tick 2")),
        lambda ledger: ledger.write_text(row(1) + row(2)[:20]),
        lambda ledger: ledger.unlink(),
    ],
    ids=["rewritten", "truncated", "missing"],
)
async def test_a_ledger_that_changes_in_mid_round_leads_to_no_write(project, idle_rig, monkeypatch, change):
    async def take_then_change(work, get):
        taken = await work(get)
        change(project.ledger)
        return taken

    project.ledger.write_text(row(1) + row(2))
    watching = Watching(idle_rig, None, project.ledger, project.namespace)
    watch = watching.watch(backfill=True, credential=tuple(_HEADERS.items()))
    await watching.start_with(watches=(watch,), upstream=parse_address(project.upstream.url))
    without_children(monkeypatch)
    await watching.rounds()
    with monkeypatch.context() as once:
        once.setattr(child, "run", take_then_change)
        assert "the ledger changed" in (await watching.rounds()).not_filled
    await watching.rounds()

    assert await project.records() == [("/tick/1", "a narration")]
