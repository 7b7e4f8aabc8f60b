"""What the tests of reconcile share."""

import json
from collections import Counter
from contextlib import asynccontextmanager
from datetime import UTC, datetime

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from outbox.reader import read_only
from outbox.rows import Filter
from proxy.reconcile.project import ledger_of

both = pytest.mark.parametrize("generation", ["august", "november"])


def event(tick, detail=None, **more):
    detail = json.dumps({"summary": f"the work of tick {tick}"} | (detail or {}))
    return {
        "timestamp": "2026-08-07 02:22:36",
        "event_type": "audit",
        "detail": detail,
        "tick_number": tick,
        **more,
    }


def running(tick):
    return event(tick, timestamp=datetime.now(UTC).isoformat())


def run_id(day):
    return f"garden-2026-10-{day:02}-09-30-00"


def run(day, **more):
    detail = json.dumps({"tick": run_id(day), "summary": f"the run of day {day}"})
    return {"timestamp": f"2026-10-{day:02}T10:00:00Z", "event_type": "audit", "detail": detail, **more}


def write_ledger(path, rows, header=None):
    """A row that is a number stands for a usual event of that tick."""
    path.write_text("".join(json.dumps(event(row) if isinstance(row, int) else row) + "\n" for row in rows))
    if header:
        path.with_name("board.jsonl").write_text(json.dumps(header))


def repo(folder, *rows, **header):
    ledger_of(folder).parent.mkdir(parents=True)
    write_ledger(ledger_of(folder), rows, header)


def narrate(brain, *ticks, family="/tick/{}"):
    return [brain.seed("h3", family.format(tick), f"narration {tick}") for tick in ticks]


def copies(brain):
    return Counter(record["key"] for record in brain.records("h3"))


def ticks_of(report, member):
    return [each["tick"] for each in report[member]]


def statuses(report):
    return {each["tick"]: each["status"] for each in report["ticks"]}


def post_of(key):
    return lambda seen: seen.is_post and json.loads(seen.body)["key"] == key


def entries(path):
    with read_only(path) as queries:
        return list(queries.matching(Filter()))


@asynccontextmanager
async def simple_server(records, shape=list, *, failing=()):
    """Has only the listing and the POST, ignores every filter, and numbers its records.

    The first POST of each key in `failing` gets a 500.
    """
    failing = set(failing)

    async def listing(_):
        return web.json_response(shape(records))

    async def post(request):
        body = await request.json()
        if body["key"] in failing:
            failing.remove(body["key"])
            return web.json_response({"error": "try again"}, status=500)
        records.append({"id": len(records) + 1, **body})
        return web.json_response({"id": len(records)}, status=201)

    app = web.Application()
    app.add_routes([web.get("/api/memories", listing), web.post("/api/memories", post)])
    async with TestServer(app) as server:
        yield f"http://127.0.0.1:{server.port}"
