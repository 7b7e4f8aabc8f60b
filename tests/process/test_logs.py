"""What a real `serve` process logs, and where."""

import asyncio
import json
import os
import re

import pytest

from proxy.testing import Fault
from tests import wire

KEY = {"X-API-Key": "secret-key"}


async def test_each_write_has_one_json_line_for_its_outcome_and_no_content_or_credential(served, brain):
    await served.start()
    assert (await served.post("/fine\n", "secret-content", headers=KEY)).status == 201
    assert (await served.post("no/slash", "secret-content", headers=KEY)).status == 400
    brain.inject(Fault.reply(403, {"error": "secret-key may not write secret-content"}))
    assert (await served.post("/denied", "secret-content", headers=KEY)).status == 403
    await brain.stop()
    assert (await served.request("GET", "/api/memories?q=secret-query", headers=KEY)).status == 502
    assert await served.stop() == 0

    outcomes = [(line["event"], line["entry"], line["key"]) for line in served.log if "entry" in line]
    assert outcomes == [
        ("write.confirmed", 1, "/fine\n"),
        ("write.rejected", 2, "no/slash"),
        ("write.rejected", 3, "/denied"),
    ]
    assert all({"level", "timestamp"} <= set(line) for line in served.log)
    assert "secret-" not in json.dumps(served.log)


async def test_malformed_http_is_logged_without_its_text(served):
    await served.start()
    malformed = [
        wire.request("GET", "/x", "X-API-Key: secret-key\x01"),
        wire.request("GET", "/x", "X-API-Key secret-key"),
        wire.request("GET", "/x", "X-API-Key: secret-key" + "y" * 40_000),
        wire.request("GET", "/secret-path é"),
        wire.request("POST", "/api/memories", "Transfer-Encoding: chunked") + b"secret-content\r\n",
    ]
    for request in malformed:
        assert (await wire.exchange(served.url, request)).status == 400
    await served.stop()

    assert [line["event"] for line in served.log].count("request.malformed") == len(malformed)
    assert "secret-" not in json.dumps(served.log)


async def test_on_a_terminal_the_log_is_readable_and_a_key_cannot_drive_it(served):
    screen, terminal = os.openpty()
    await served.spawn(stderr=terminal, env={"NO_COLOR": "1"})
    os.close(terminal)
    reader = asyncio.StreamReader()
    transport, _ = await asyncio.get_running_loop().connect_read_pipe(
        lambda: asyncio.StreamReaderProtocol(reader), os.fdopen(screen, "rb", buffering=0)
    )
    try:
        served.url = re.search(r"listening +url='(.*?)'", (await reader.readline()).decode())[1]
        await served.post("/\x1b[2J\x9b\n")
        line = (await reader.readline()).decode().removesuffix("\r\n")
    finally:
        transport.close()

    assert re.match(r"\d\d:\d\d:\d\d \[info *\] write.confirmed +entry=1 ", line)
    assert r"key='/\x1b[2J\x9b\n'" in line
    assert line.isprintable()


async def test_a_log_that_nobody_reads_any_more_fails_no_write(served):
    log, theirs = os.pipe()
    await served.spawn(stderr=theirs)
    os.close(theirs)
    with os.fdopen(log) as lines:
        served.url = json.loads(await asyncio.to_thread(lines.readline))["url"]

    assert (await served.post()).status == 201
    assert await served.stop() == 0


async def overflow(served):
    """Log more than a pipe and the proxy hold together. Gives how many lines that was."""
    answers = await asyncio.gather(*(served.post(f"{tick}" + "\U0001f986" * 200) for tick in range(200)))
    assert {answer.status for answer in answers} == {400}
    return len(answers)


def until_loss(lines):
    """The events before `log.dropped`, and its count."""
    events = []
    while (line := json.loads(lines.readline()))["event"] != "log.dropped":
        events.append(line["event"])
    return events, line["count"]


@pytest.mark.parametrize("blocking", [True, False])
@pytest.mark.slow
async def test_a_stuck_log_holds_up_no_write_and_no_stop_and_its_losses_are_counted(served, blocking):
    log, theirs = os.pipe()
    os.set_blocking(theirs, blocking)
    await served.spawn(stderr=theirs)
    os.close(theirs)
    with os.fdopen(log) as lines:
        served.url = json.loads(await asyncio.to_thread(lines.readline))["url"]
        logged = await overflow(served)

        kept, dropped = await asyncio.to_thread(until_loss, lines)
        assert kept == ["write.rejected"] * (logged - dropped)

        await overflow(served)
        assert (await served.post()).status == 201
        assert await served.stop() == 0
