import pytest
from structlog.testing import capture_logs

from tests.watching import Watching, without_children


@pytest.fixture
def in_a_child():
    """Ask for this to have censuses taken as `serve` takes them. Starting a process for each is slow."""


@pytest.fixture
def h3(idle_rig, brain, tmp_path, request, monkeypatch):
    """A project whose ticks 1 and 2 are narrated."""
    if "in_a_child" not in request.fixturenames:
        without_children(monkeypatch)
    watching = Watching(idle_rig, brain, tmp_path / "events.jsonl")
    watching.narrated(1, 2)
    return watching


@pytest.fixture
def logged():
    with capture_logs() as lines:
        yield lambda event: [line for line in lines if line["event"] == event]
