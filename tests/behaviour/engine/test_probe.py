"""The probe of an idle proxy, at a DuckBrain that has API keys."""

import asyncio

import pytest

from proxy.engine import sweeper
from proxy.health import monitor, scrubber
from proxy.testing import Fault, StandIn


@pytest.fixture
async def brain(tmp_path):
    async with StandIn(tmp_path / "namespaces", generation="november", api_keys=["one"]) as stand_in:
        stand_in.inject(Fault.reply(204, body=""), on=lambda seen: seen.method == "OPTIONS", times=None)
        yield stand_in


@pytest.fixture
async def link(idle_rig, monkeypatch):
    monkeypatch.setattr(sweeper, "_POLL", 30)
    monkeypatch.setattr(monitor, "_POLL", 30)
    monkeypatch.setattr(scrubber, "_FILES_EVERY", 30)
    return (await idle_rig.start()).proxy.engine.upstream


def methods(brain):
    return [seen.method for seen in brain.requests if seen.path == "/api/_probe"]


async def test_only_the_first_probe_is_refused_however_often_the_page_asks(link, brain):
    for _ in range(3):
        assert (await link.is_keyless(), link.silence) == (False, None)
        await asyncio.sleep(35)

    first, *later = methods(brain)
    assert (first, set(later)) == ("GET", {"OPTIONS"})


async def test_an_outage_is_noticed_and_duckbrain_is_then_asked_about_keys_again(link, brain):
    await link.is_keyless()
    await brain.stop()
    await link.changed.wait(None)
    assert link.silence

    await brain.start()
    await link.changed.wait(None)
    assert (link.silence, methods(brain)) == (None, ["GET", "GET"])
