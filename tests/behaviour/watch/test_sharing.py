"""Projects that share a namespace, and a set of projects that changes while the proxy runs."""

import asyncio

import pytest

from outbox.queries import Queries
from proxy.reconcile.keys import parse_template
from proxy.reconcile.project import Project, Watch, as_fleet
from tests.watching import OVER, row


@pytest.fixture
def watches(h3, tmp_path):
    """h3 has narrated ticks 1 and 2. Its shim has run them too, and narrated the first."""
    (tmp_path / "shim.jsonl").write_text(row(1) + row(2, "the shim's work"))
    h3.brain.seed("h3", "/shim/1", "the shim's")
    shim = Project("h3", tmp_path / "shim.jsonl", key_template=parse_template("/shim/{tick}"), alias="shim")
    projects = as_fleet([Project("h3", h3.ledger), shim])
    return tuple(Watch(each, grace=OVER, backfill=True, wrong_key="refuse") for each in projects)


async def test_each_is_judged_kept_counted_and_filled_on_its_own(h3, watches):
    await h3.start_with(watches=watches)
    shim = h3.rig.proxy.watchers.by_name["shim"]
    await h3.rounds()
    await shim.round()

    kept = await h3.rig.outbox.read(Queries.watched)
    assert [(each.name, each.namespace, each.gaps) for each in kept] == [("h3", "h3", 0), ("shim", "h3", 1)]
    assert (h3.metric("watch_gaps"), h3.metric("watch_gaps", project="shim")) == (0, 1)
    await shim.round()
    [record] = h3.brain.records("h3", "/shim/2")
    assert ("the shim's work" in record["embedding_text"], h3.posted) == (True, ["/shim/2"])


async def test_ones_key_is_not_the_others_wrong_key(h3, watches):
    await h3.start_with(watches=watches)

    assert [(await h3.rig.post(key)).status for key in ("/tick/3", "/shim/3")] == [201, 201]
    assert (await h3.rig.post("/project/h3/h3/tick/3")).json["error"].endswith("/project/h3/tick/3/chain")


async def test_replacing_the_projects_keeps_the_unchanged_and_forgets_the_removed(h3, watches):
    await h3.start_with(watches=watches)
    watchers = h3.rig.proxy.watchers
    first = watchers.by_name["h3"]
    await h3.rounds()

    await watchers.replace([watches[0], Watch(Project("hilo"))])

    kept = await h3.rig.outbox.read(Queries.watched)
    assert [(each.name, each.verdict) for each in kept] == [("h3", "VERIFIED"), ("hilo", "UNVERIFIED")]
    assert watchers.by_name["h3"] is first
    assert [h3.metric("watch_gaps", project=name) for name in ("shim", "hilo")] == [None, 0]
    assert h3.metric("wrong_keys_total", project="shim", action="warn") is None


async def test_a_gap_that_closes_during_a_reload_brings_no_removed_project_back(h3, watches):
    await h3.start_with(watches=watches)
    watchers = h3.rig.proxy.watchers
    await h3.rig.post("/shim/9")
    await watchers.by_name["shim"].round()
    confirmed = (await h3.rig.entry(1))._replace(key="/shim/2")

    asyncio.get_running_loop().call_soon(watchers.by_name["shim"].note_finished, confirmed)
    await watchers.replace(watches[:1])
    await h3.rounds()

    assert [each.name for each in await h3.rig.outbox.read(Queries.watched)] == ["h3"]
