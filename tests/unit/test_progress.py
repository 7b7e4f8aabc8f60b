"""What a long run shows meanwhile."""

import io
import queue
import sys

import pytest

from proxy.cli import output
from proxy.text import Counted


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.mark.parametrize(("step", "has_bar"), [(Counted(2, 4, "[/red]\x1b"), True), ("[/red]\x1b", False)])
def test_a_terminal_gets_a_bar_and_the_step_as_text(monkeypatch, capsys, step, has_bar):
    monkeypatch.setattr(sys, "stderr", screen := Terminal())
    for name, value in {"TERM": "xterm", "COLUMNS": "100", "NO_COLOR": "1"}.items():
        monkeypatch.setenv(name, value)
    with output.progress_line("doctor") as tell:
        tell(step)
        print("the report")
    last = screen.getvalue().split("\x1b[2K")[-2]

    assert "[/red]\\x1b (" in last
    assert ("━" * 10 + " " * 11 + "doctor: 2 of 4 " in last) == has_bar
    assert capsys.readouterr().out == "the report\n"


def test_a_log_gets_plain_lines(monkeypatch):
    lines = queue.SimpleQueue()
    monkeypatch.setattr(output, "_IN_A_LOG", 0.001)
    monkeypatch.setattr(output.click, "echo", lambda line, err: lines.put(line))
    with output.progress_line("doctor") as tell:
        tell(Counted(1, 2000, "namespaces"))
        while "connecting" in (line := lines.get()):
            pass

    assert line.startswith("doctor: 1 of 2,000 namespaces (")
