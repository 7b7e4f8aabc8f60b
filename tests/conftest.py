import gc
import os

import pytest
import trustme
from hypothesis import HealthCheck, settings

from proxy.testing import StandIn
from tests.clock import skipping_waits
from tests.harness import Rig, new_session

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=[HealthCheck.too_slow]
)
settings.load_profile("seeded")

_SETTINGS = ("DUCKBRAIN_PROXY_", "DUCKBRAIN_API", "DUCKBRAIN_NAMESPACE", "DUCKBRAIN_STORE", "H3_EVENTS")
_ON_THE_VIRTUAL_CLOCK = ("engine", "mcp", "operating", "reconcile", "recovery")

gc.set_threshold(50_000)


def pytest_collection_finish():
    """Or each full collection of garbage would walk through every test and every library again."""
    gc.freeze()


@pytest.fixture(autouse=True, scope="session")
def _one_authority():
    """No test needs the public ones, and reading them is a sixth of the cost of starting a process."""
    with trustme.CA().cert_pem.tempfile() as path, pytest.MonkeyPatch.context() as patch:
        patch.setenv("SSL_CERT_FILE", path)
        yield


@pytest.fixture(autouse=True, scope="session")
def _no_real_config(tmp_path_factory):
    """For the fixtures that outlast a test, and so start before `isolated` does."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CONFIG_HOME", str(tmp_path_factory.mktemp("xdg-config")))
        yield


@pytest.fixture(autouse=True)
def isolated(monkeypatch, tmp_path):
    """Keep the developer's own settings, outbox and DuckBrain out of every test."""
    for name in [name for name in os.environ if name.startswith(_SETTINGS)]:
        monkeypatch.delenv(name)
    monkeypatch.setattr("proxy.duckbrain.files.PROCESSES", tmp_path / "no processes")
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "xdg-config"))
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "xdg-state"))


@pytest.fixture(autouse=True)
def _clock_by_folder(request):
    if request.path.parent.name in _ON_THE_VIRTUAL_CLOCK and not request.node.get_closest_marker("real_time"):
        request.getfixturevalue("virtual_clock")


@pytest.fixture
def virtual_clock(monkeypatch):
    """Waiting takes next to no real time. Ask for it before the fixtures that start something."""
    # At ten looks a second each for what other processes have done, a skipped wait would not be cheap.
    monkeypatch.setattr("proxy.health.scrubber._FILES_EVERY", 5)
    monkeypatch.setattr("proxy.engine.sweeper._POLL", 0.5)
    # Or a test that runs as a month ends in some time zone would find its records to be last month's.
    monkeypatch.setattr("proxy.duckbrain.reads._ZONES", (0,))
    with skipping_waits() as clock:
        yield clock


@pytest.fixture
def generation():
    """Parametrise a test on this name to run it on the other generation, or on both."""
    return "august"


@pytest.fixture
async def brain(tmp_path, generation):
    async with StandIn(tmp_path / "namespaces", generation=generation) as stand_in:
        yield stand_in


@pytest.fixture
async def session():
    async with new_session() as opened:
        yield opened


@pytest.fixture
async def idle_rig(tmp_path, brain, session):
    """A proxy that the test starts itself, with its own settings."""
    rig = Rig(session, tmp_path / "state" / "outbox.db", brain.url)
    yield rig
    await rig.stop()


@pytest.fixture
async def rig(idle_rig):
    return await idle_rig.start()
