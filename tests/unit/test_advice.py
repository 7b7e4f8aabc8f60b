"""Which flags the commands in advice have."""

import pytest

from proxy.health.findings import Commands
from proxy.settings import default_config, load


@pytest.fixture
def commands_of(tmp_path):
    (tmp_path / "key").write_text("a-key")
    default_config().parent.mkdir(parents=True)
    default_config().write_text(f'upstream = "http://127.0.0.1:1"\napi_key_file = "{tmp_path}/key"\n')

    def commands_of(**flags):
        settings = load(flags).for_server()
        served = settings.invocation._replace(listen=str(settings.listen))
        return Commands(settings.outbox, str(settings.upstream), served)

    return commands_of


@pytest.mark.parametrize("command", ["serve", "recover", "status"])
def test_what_the_config_file_or_a_default_gives_is_left_out(commands_of, command):
    assert commands_of()(command) == f"`duckbrain-proxy {command}`"


def test_a_flag_of_serve_and_a_copy_of_the_outbox_are_named(commands_of, tmp_path):
    other = tmp_path / "other.db"

    for commands in (commands_of(outbox=other), commands_of()._replace(outbox=other)):
        assert commands("recover") == f"`duckbrain-proxy recover --outbox {other}`"
