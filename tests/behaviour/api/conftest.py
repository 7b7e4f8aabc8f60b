import json

import pytest

import duckbrain_proxy


@pytest.fixture
def path(idle_rig):
    return idle_rig.settings.outbox


@pytest.fixture(params=["alone", "beside serve"])
async def proxy(request, idle_rig, path, brain):
    if request.param == "beside serve":
        await idle_rig.start()
    async with duckbrain_proxy.open_proxy(upstream=brain.url, outbox=path) as opened:
        yield opened


@pytest.fixture
def ledger(tmp_path, monkeypatch):
    """Of two ticks."""
    monkeypatch.setenv("HOME", str(tmp_path))  # where a store is looked for
    rows = [
        {"id": tick, "timestamp": f"2026-01-01T0{tick}:00:00Z", "event_type": "audit", "tick_number": tick}
        for tick in (1, 2)
    ]
    file = tmp_path / "events.jsonl"
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return file
