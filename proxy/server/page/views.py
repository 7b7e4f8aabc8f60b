"""What each page shows. Most share the outbox's thread with live writes, so every query is bounded."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from outbox.entry import Request
from outbox.listing import Filter
from outbox.queries import Queries
from outbox.records import Records
from outbox.states import OPEN, State
from outbox.watched import Watched
from proxy.duckbrain.dialects import dialect_of
from proxy.health.diagnosis import Diagnosis, diagnose
from proxy.health.report import status_report
from proxy.health.words import body_text
from proxy.operating.content import readable_json
from proxy.server.page.chart import charts

View = dict[str, Any]
Diagnose = Callable[[Queries], Diagnosis]

_UNFINISHED_ROWS = 20
_FINISHED_ROWS = 8
_PAGE_ROWS = 50
_STRIPS = 8
_EVENTS = 200
_OTHER_WRITES = 6
_CHOICES = 100

# Each status of a tick: its sign, which is enough without the colour, and its meaning.
LEGEND = {
    "present": ("", "narrated under an accepted key"),
    "missing": ("!", "a gap: no narration"),
    "misfiled": ("?", "a gap: narrated under a key that is not accepted"),
    "queued": ("Q", "in the outbox"),
    "in_flight": ("\N{RIGHTWARDS ARROW}", "the last tick, perhaps still running"),
    "duplicated": ("2", "several records under one key"),
    "store_only": ("S", "on disk, but not served"),
    "deleted": ("\N{MULTIPLICATION SIGN}", "its record was deleted"),
    "orphan": ("O", "a record, but no board events"),
    "never_ran": ("\N{EN DASH}", "no board events"),
}
MEANINGS = {
    State.PENDING: "recorded, and not in DuckBrain yet",
    State.UNKNOWN: "sent, with no clear reply so far",
    State.POSTED: "accepted, and being read back",
    State.CONFIRMED: "read back from DuckBrain",
    State.REJECTED: "refused by DuckBrain or the proxy",
    State.PARKED: "stuck until an operator decides",
    State.DISCARDED: "given up by an operator",
}
# What can befall the record of a confirmed entry.
CONDITIONS = {
    "lost": "confirmed, but DuckBrain has lost its record since",
    "unclear": "confirmed, but DuckBrain no longer serves its record",
    "came_back": "its record was deleted, and is served again",
    "stale": "confirmed, but an earlier write to its key has landed since",
    "written_off": "its record is gone, and that was accepted",
    "restored": "its record was missing, and is back",
}


class NotFound(Exception):
    def __init__(self, what: str, why: str) -> None:
        self.what, self.why = what, why


def _diagnosis(queries: Queries, outbox: Path, by: Diagnose | None) -> Diagnosis:
    return by(queries) if by else diagnose(queries, outbox, running=True)


def status(queries: Queries, *, outbox: Path, by: Diagnose | None = None) -> View:
    return status_report(queries, outbox, _diagnosis(queries, outbox, by), running=True)


def overview(queries: Queries, *, outbox: Path, by: Diagnose | None = None) -> View:
    diagnosis = _diagnosis(queries, outbox, by)
    projects = sorted(diagnosis.projects, key=_worst_first)
    still_open = [entry for state in OPEN for entry in queries.some(state, _UNFINISHED_ROWS)]
    counts, finished = queries.counts(), queries.latest_finished(_FINISHED_ROWS)
    return {
        "diagnosis": diagnosis,
        "counts": counts,
        "is_empty": not any(counts.values()),
        "confirmed_at": queries.last_time(State.CONFIRMED),
        "checked_at": queries.setting("checked_at"),
        "charts": charts(queries, now=time.time()),
        "projects": [(each, queries.strip(each.name)) for each in projects[:_STRIPS]],
        "other_projects": projects[_STRIPS:],
        "parked": queries.some(State.PARKED, _UNFINISHED_ROWS),
        "open": sorted(still_open, key=lambda entry: entry.id)[:_UNFINISHED_ROWS],
        "open_count": sum(counts[state] for state in OPEN),
        "finished": finished,
        "conditions": Records(queries).conditions(finished),
    }


def activity(queries: Queries) -> View:
    return {"charts": charts(queries, now=time.time())}


def _worst_first(project: Watched) -> tuple[object, ...]:
    return -project.overdue, not project.no_verdict, -project.gaps, project.verdict == "VERIFIED"


def fleet(queries: Queries) -> View:
    return {"projects": sorted(queries.watched(), key=_worst_first)}


def project(queries: Queries, *, namespace: str) -> View | None:
    """`namespace` is the project's name, which is its namespace unless it has another."""
    watched = next((each for each in queries.watched() if each.name == namespace), None)
    return {"project": watched, "cells": queries.strip(namespace)} if watched else None


def entries(
    queries: Queries, *, wanted: Filter | None, before: int | None = None, after: int | None = None
) -> View:
    """A page of matches, newest first. The one bound that it lacks is on the search for a rare match."""
    ids, has_newer, has_older = [], False, False
    if wanted is not None and after is not None:
        ids = queries.oldest_ids(wanted, _PAGE_ROWS + 1, after=after)
        ids, has_newer, has_older = ids[:_PAGE_ROWS], len(ids) > _PAGE_ROWS, True
    elif wanted is not None:
        ids = queries.newest_ids(wanted, _PAGE_ROWS + 1, before=before)
        ids, has_newer, has_older = ids[-_PAGE_ROWS:], before is not None, len(ids) > _PAGE_ROWS
    listed = list(queries.among(ids, wanted or Filter()))[::-1]
    return {
        "entries": listed,
        "conditions": Records(queries).conditions(listed),
        "newer": ids[-1] if ids and has_newer else None,
        "older": ids[0] if ids and has_older else None,
        "counts": queries.counts(),
        "namespaces": queries.distinct("namespace", _CHOICES),
        "causes": queries.distinct("cause_code", _CHOICES),
    }


def entry(queries: Queries, *, entry_id: int, with_content: bool) -> View | None:
    found = queries.entry(entry_id)
    if found is None:
        return None
    history, request = queries.history(entry_id, last=_EVENTS + 1), queries.request(entry_id)
    of_key = (
        queries.named(found.key, namespace=found.namespace or None, limit=_OTHER_WRITES) if found.key else []
    )
    record = Records(queries).of_entry(found)
    return {
        "entry": found,
        "method": dialect_of(request.target, found.operation).method,
        "history": history[-_EVENTS:],
        "has_earlier": len(history) > _EVENTS,
        # For a removal, that is the record which it removed.
        "record": record if record and record.condition else None,
        "conditions": Records(queries).conditions([found, *of_key]),
        "others": [each for each in of_key if each.id != entry_id and each.key == found.key],
        "is_replaced": found.state in (State.PARKED, State.REJECTED) and queries.is_overtaken(found),
        "request": request if with_content else None,
        "original": queries.original(entry_id) if with_content else None,
    }


def body(request: Request, original: bytes | None) -> View:
    """Apart from `entry`, since a large body takes a while to parse and needs no outbox."""
    text = body_text(request)
    return {"raw": text, "memory": readable_json(text), "original": original and readable_json(original)}
