import pytest
import structlog
from structlog.testing import capture_logs

from tests.behaviour.health.helpers import Receiver
from tests.behaviour.operating.conftest import operator

__all__ = ["operator"]


@pytest.fixture(autouse=True)
def logged(virtual_clock):
    """A proxy in this process would otherwise log into the output of the commands."""
    before = structlog.get_config()
    with capture_logs() as lines:
        yield lines
    structlog.configure(**before)


@pytest.fixture
async def receiver(aiohttp_raw_server):
    receiver = Receiver()
    receiver.url = str((await aiohttp_raw_server(receiver.handle)).make_url("/hook/s3cret-path"))
    return receiver


@pytest.fixture
def key_file(tmp_path):
    (tmp_path / "new key").write_text("key-two\n")
    return tmp_path / "new key"
