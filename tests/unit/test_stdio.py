"""Standard streams on pipes that a launcher has left non-blocking."""

import io
import os
import select
import sys
from concurrent.futures import ThreadPoolExecutor
from threading import Event

import pytest

from proxy.streams import Blocking, make_standard_streams_wait, read_lines


@pytest.fixture
def waits(monkeypatch):
    """Set when a stream has found its pipe full or empty."""
    event, real = Event(), select.select
    monkeypatch.setattr(select, "select", lambda *lists: event.set() or real(*lists))
    return event


def test_a_line_arrives_whole_though_its_pipe_is_empty_or_full_meanwhile(waits):
    reading, writing = os.pipe()
    for descriptor in (reading, writing):
        os.set_blocking(descriptor, False)
    lines = [b"x" * 300_000 + b"\n", b"next\n"]
    with ThreadPoolExecutor(1) as thread:
        try:
            read = thread.submit(list, read_lines(io.BufferedReader(Blocking(reading)), 2**20))
            assert waits.wait(30)
            for line in lines:
                Blocking(writing).write(line)
        finally:
            os.close(writing)
        assert read.result() == lines
    assert not os.get_blocking(reading)
    os.close(reading)


def test_every_command_reads_and_prints_all_of_its_text(monkeypatch, waits):
    reading, writing = os.pipe()
    text = "é\r\n" * 100_000
    with (
        ThreadPoolExecutor(1) as thread,
        os.fdopen(reading, encoding="utf-8") as given,
        os.fdopen(writing, "w", encoding="utf-8") as printed,
    ):
        for name, stream in (("stdin", given), ("stdout", printed), ("stderr", None)):
            monkeypatch.setattr(sys, f"__{name}__", stream)
            if stream:
                monkeypatch.setattr(sys, name, stream)
                os.set_blocking(stream.fileno(), False)
        make_standard_streams_wait()
        read = thread.submit(sys.stdin.read)
        assert waits.wait(30)
        print(text, end="", flush=True)
        printed.close()
        assert read.result() == text
