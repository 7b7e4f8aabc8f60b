"""The manual says what the code does."""

import re

import click
import pytest

from outbox.entry import INITIAL, MOVES, Code, State
from proxy.cli import main
from proxy.settings import SETTINGS, flag_of
from tests.harness import ROOT
from tests.manual import page, section

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def source():
    files = (path for path in (ROOT / "proxy").rglob("*.py") if "testing" not in path.parts)
    return "".join(path.read_text() for path in files)


def commands(group=main, path=()):
    for name, command in group.commands.items():
        if isinstance(command, click.Group):
            yield from commands(command, (*path, name))
        else:
            yield " ".join((*path, name)), command


def test_the_diagram_is_the_table_of_moves():
    [diagram] = re.findall(r"```mermaid\nstateDiagram-v2\n(.*?)```", page("how-it-works.md"), re.DOTALL)
    table = [f"[*] --> {state}" for state in INITIAL] + [f"{a} --> {b}: {move}" for a, move, b in MOVES]

    assert sorted(line.strip() for line in diagram.splitlines()) == sorted(table)


def test_every_state_is_explained():
    rows = re.findall(r"^\| `(\w+)` \|", section("how-it-works.md", "### States"), re.MULTILINE)

    assert rows == list(State)


def test_every_setting_is_listed_with_its_default():
    rows = re.findall(
        r"^\| `(--[\w-]+)` \| (?:`(.*?)` )?\|", section("commands.md", "## Settings"), re.MULTILINE
    )

    assert sorted(rows) == sorted((flag_of(name), each.default or "") for name, each in SETTINGS.items())


@pytest.mark.parametrize(
    ("name", "command"), list(commands()), ids=lambda each: each if isinstance(each, str) else ""
)
def test_every_command_and_flag_is_documented(name, command):
    manual = "".join(path.read_text() for path in PAGES)
    options = [each for each in command.params if isinstance(each, click.Option)]

    assert f"`{name}" in page("commands.md")
    assert [each.opts for each in options if not any(f"`{flag}" in manual for flag in each.opts)] == []


def test_every_log_event_is_documented():
    events = set(re.findall(r'\.(?:info|warning|error|exception|critical)\(\s*"([a-z]+\.[a-z_]+)"', source()))

    assert len(events) > 10
    assert {event for event in events if f"`{event}`" not in page("monitoring.md")} == set()


def test_every_cause_is_documented():
    causes = section("commands.md", "### Causes")

    assert set(re.findall(r"`(\w+)`", causes)) == {"cause", "cause_code", *Code}


def test_the_http_reference_has_the_error_codes_and_headers_of_the_code():
    codes = set(re.findall(r'\b[45]\d\d,\s+"([A-Z]+_[A-Z_]+)"', source()))
    headers = set(re.findall(r'"(Outbox-[A-Z][\w-]*)"', source()))

    assert min(len(codes), len(headers)) > 5
    assert {name for name in codes | headers if f"`{name}`" not in page("http.md")} == set()


def test_every_flag_in_an_example_is_one_of_its_command():
    known = {name: {flag for each in command.params for flag in each.opts} for name, command in commands()}
    manual = "".join(path.read_text() for path in PAGES)
    examples = re.findall(rf"duckbrain-proxy ({'|'.join(known)})\b([^`#|\n]*)", manual)

    assert len(examples) > 20
    for name, rest in examples:
        assert set(re.findall(r" (--?[a-z][\w-]*)", rest)) <= known[name], (name, rest)


@pytest.mark.parametrize("path", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda path: path.name)
def test_links_lead_somewhere(path):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", path.read_text()):
        linked = path.parent / target if target else path
        assert linked.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings]
