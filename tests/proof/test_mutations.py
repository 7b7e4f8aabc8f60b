"""The simulation notices when a safeguard is taken away."""

import asyncio

import pytest

from outbox.database import Database
from outbox.edits import Edits
from proxy.delivery import steps
from proxy.delivery.readback import Reader
from proxy.duckbrain.reads import Look, Reads
from proxy.duckbrain.records import Record
from tests.proof.disk import Disk
from tests.proof.simulation import simulate
from tests.proof.weather import Weather


def taken_on_trust(_, entry):
    reading = asyncio.get_running_loop().create_future()
    reading.set_result(Record(entry.memory_id, entry.key, {}))
    return reading


async def sees_nothing(*_, **__):
    return Look([], 0)


def opening_with(kind, sql):
    opening = kind.__init__

    def opened(self, *args, **options):
        opening(self, *args, **options)
        self.connection.executescript(sql)

    return kind, "__init__", opened


ALL_ARE_HEADS = """DROP VIEW heads;
    CREATE VIEW heads AS SELECT * FROM entries WHERE state IN ('pending', 'unknown', 'posted')"""
# The patch, what the checker must then say, and the faults of the seeds that are worth trying.
WITHOUT = {
    "the read-back": ((Reader, "read_back", taken_on_trust), "false success", {"201 that stored nothing"}),
    "the look before a resend": ((Reads, "look", sees_nothing), "duplicate", {"reset after storing"}),
    "the readability check": (
        (Reads, "check_readable", sees_nothing),
        "duplicate",
        {"blind namespace", "torn line"},
    ),
    "the time to settle": ((steps, "settle_time", lambda **_: 0), "duplicate", {"late landing"}),
    "the joining of repeats": ((Edits, "with_credit", lambda *_, **__: None), "duplicate", {"refused"}),
    "the order per key": (opening_with(Disk, ALL_ARE_HEADS), "out of order", {"reset before storing"}),
    "the sync": (opening_with(Database, "PRAGMA synchronous = NORMAL"), "lost", {"power cut"}),
}


@pytest.mark.timeout(300)
@pytest.mark.parametrize("safeguard", WITHOUT)
def test_without_a_safeguard_a_seed_fails_and_fails_again(monkeypatch, safeguard):
    patch, kind, faults = WITHOUT[safeguard]
    with monkeypatch.context() as mutated:
        mutated.setattr(*patch)
        runs = (simulate(seed) for seed in range(1000) if faults <= Weather(seed).faults)
        run = next((run for run in runs if any(each.kind == kind for each in run.violations)), None)

        assert run, f"no seed misses {safeguard}"
        assert simulate(run.seed) == run
    assert f"tests.proof.replay {run.seed}" in str(run)
    assert simulate(run.seed).violations == []
