"""The proxy's words for a terminal, as the page shows them."""

import html
import re

import pytest

from proxy.page import rendering
from proxy.server.run import CONFIG_KEYS
from proxy.settings import SETTINGS, flag_of


def shown(text):
    page = rendering.html(CONFIG_KEYS, 200, "notice", {"title": "A title", "text": text}).text
    return html.unescape(re.search("<p>(.*?)</p>", page[page.index("<main") :])[1])


def test_the_flag_of_every_setting_shows_as_its_key():
    for name in SETTINGS.keys() - {"config"}:
        assert shown(f"over the limit ({flag_of(name)})") == f"over the limit (<code>{name}</code>)"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("in DUCKBRAIN_API_KEY or --api-key-file", "in DUCKBRAIN_API_KEY or <code>api_key_file</code>"),
        ("set --upstream-host localhost", 'set <code>upstream_host = "localhost"</code>'),
        ("give --store", "give <code>store</code>"),
        ("give --accept '/t/{tick}'", 'give its [[project]] <code>accept = ["/t/{tick}"]</code>'),
        ("more than --max-writes 3", "more than <code>max_writes = 3</code>"),
        ("raise DuckBrain's --rate-limit", "raise DuckBrain's --rate-limit"),
        ("the key /a/--store", "the key /a/--store"),
        ("run `recover --store /x`", "run <code>recover --store /x</code>"),
        ("set `DUCKBRAIN_API`", "set <code>DUCKBRAIN_API</code>"),
        ("run `recover --store /\u2026", "run <code>recover --store /\u2026</code>"),
    ],
)
def test_only_a_flag_of_the_proxys_outside_a_command_is_rewritten(text, expected):
    assert shown(text) == expected
