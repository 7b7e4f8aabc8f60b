"""How `serve` reads its projects."""

import pytest
from click.testing import CliRunner

from proxy.cli import logs as cli_logs
from proxy.cli import main
from proxy.server import run


@pytest.fixture
def serve(tmp_path, monkeypatch):
    """Gives the settings that `serve` would run with, or what it prints if it does not get that far."""
    started = []

    async def fake(settings, *, secret):
        started.append(settings)

    monkeypatch.setattr(run, "serve", fake)
    monkeypatch.setattr(cli_logs, "configure_logs", lambda: None)
    monkeypatch.delenv("DUCKBRAIN_API_KEY", raising=False)

    def serve(config, *flags, **env):
        (tmp_path / "proxy.toml").write_text(config)
        arguments = ["serve", "--config", tmp_path / "proxy.toml", *flags]
        result = CliRunner().invoke(main, arguments, env=env, catch_exceptions=False)
        return started.pop() if started else result.output

    return serve


TWO = """
grace = "1h"
store = "brain"
[[project]]
namespace = "a"
events = "a.jsonl"
[[project]]
namespace = "b"
interval = 30
grace = "2m"
backfill = true
max_writes = 3
wrong_key = "refuse"
api_key_file = "b.key"
"""


def test_a_table_outranks_the_top_of_the_file_and_the_defaults(serve, tmp_path):
    (tmp_path / "b.key").write_text("key-of-b\n")
    a, b = serve(TWO, DUCKBRAIN_API_KEY="shared-key", H3_EVENTS="/another/ledger").watches

    assert (a.interval, a.grace, a.backfill, a.max_writes, a.wrong_key) == (300, 3600, False, 20, "warn")
    assert (b.interval, b.grace, b.backfill, b.max_writes, b.wrong_key) == (30, 120, True, 3, "refuse")
    assert (a.credential, b.credential) == ((("X-API-Key", "shared-key"),), (("X-API-Key", "key-of-b"),))
    assert (a.project.events, b.project.events) == (tmp_path / "a.jsonl", None)
    assert a.project.store == b.project.store == tmp_path / "brain"
    assert "key-of-b" not in repr(b)


def test_an_interval_of_0_turns_one_watch_off_and_leaves_it_its_keys(serve):
    off = '[[project]]\nnamespace = "a"\nname = "off"\nkey_template = "/off/{tick}"\ninterval = 0\n'
    [watch] = serve(f'{off}[[project]]\nnamespace = "a"').watches

    assert (watch.project.name, watch.project.key_policy().is_foreign("/off/1")) == ("a", True)


def test_a_flag_outranks_a_table(serve):
    [watch] = serve('[[project]]\nnamespace = "a"\ngrace = 5', "--grace", "7").watches

    assert watch.grace == 7


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ('wrong_key = "deny"', "'warn', 'refuse', 'allow'"),
        ("wrong_key = 1", "'warn', 'refuse', 'allow'"),
        ('backfill = "yes"', "true or false"),
        ("grace = 0", "out of range"),
        ('api_key_file = "absent"', "cannot read the key file"),
    ],
)
def test_a_bad_value_is_named(serve, line, said):
    assert said in serve(f'[[project]]\nnamespace = "a"\n{line}')


def test_a_flag_of_the_watch_without_a_project_is_an_error(serve):
    assert "--backfill needs a --config file with [[project]] tables" in serve("", "--backfill")


def test_the_admin_token_comes_from_a_variable_or_the_file_and_is_never_printed(serve):
    assert serve("", DUCKBRAIN_PROXY_ADMIN_TOKEN="sesame").admin_token == "sesame"
    assert serve('admin_token = "sesame"').admin_token == "sesame"
    assert "sesame" not in serve('admin_token = "sesame"', "--help")
    refusal = serve('admin_token = "open sesame"')
    assert "without spaces" in refusal
    assert "sesame" not in refusal
