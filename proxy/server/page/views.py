"""What each page shows. These share the outbox's thread with live writes, so every query is bounded."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from outbox.queries import Queries
from outbox.states import FINISHED, OPEN, State
from proxy.health.diagnosis import Diagnosis, diagnose
from proxy.health.report import status_report

View = dict[str, Any]
Diagnose = Callable[[Queries], Diagnosis]

_UNFINISHED_ROWS = 20
_FINISHED_ROWS = 8
_STRIPS = 8
_EVENTS = 200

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


def _diagnosis(queries: Queries, outbox: Path, by: Diagnose | None) -> Diagnosis:
    return by(queries) if by else diagnose(queries, outbox, running=True)


def status(queries: Queries, *, outbox: Path, by: Diagnose | None = None) -> View:
    return status_report(queries, outbox, _diagnosis(queries, outbox, by), running=True)


def overview(queries: Queries, *, outbox: Path, by: Diagnose | None = None) -> View:
    diagnosis = _diagnosis(queries, outbox, by)
    projects = sorted(diagnosis.projects, key=lambda each: (not each.overdue, not each.no_verdict))
    still_open = [entry for state in OPEN for entry in queries.some(state, _UNFINISHED_ROWS)]
    finished = [entry for state in FINISHED for entry in queries.some(state, _FINISHED_ROWS, newest=True)]
    counts = queries.counts()
    return {
        "diagnosis": diagnosis,
        "counts": counts,
        "upstream": queries.setting("upstream"),
        "confirmed_at": queries.last_time(State.CONFIRMED),
        "checked_at": queries.setting("checked_at"),
        "projects": [(each, queries.strip(each.name)) for each in projects[:_STRIPS]],
        "other_projects": projects[_STRIPS:],
        "parked": queries.some(State.PARKED, _UNFINISHED_ROWS),
        "open": sorted(still_open, key=lambda entry: entry.id)[:_UNFINISHED_ROWS],
        "open_count": sum(counts[state] for state in OPEN),
        "finished": sorted(finished, key=lambda entry: -entry.id)[:_FINISHED_ROWS],
    }


def project(queries: Queries, *, namespace: str) -> View | None:
    """`namespace` is the project's name, which is its namespace unless it has another."""
    watched = next((each for each in queries.watched() if each.name == namespace), None)
    return {"project": watched, "cells": queries.strip(namespace)} if watched else None


def entry(queries: Queries, *, entry_id: int, with_content: bool) -> View | None:
    found = queries.entry(entry_id)
    if found is None:
        return None
    history = queries.history(entry_id, last=_EVENTS + 1)
    return {
        "entry": found,
        "history": history[-_EVENTS:],
        "has_earlier": len(history) > _EVENTS,
        "request": queries.request(entry_id) if with_content else None,
    }
