"""What each page shows. Most share the outbox's thread with live writes, so every query is bounded."""

import math
import re
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from datetime import UTC, datetime
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple, Self
from urllib.parse import urlencode

from multidict import MultiMapping

from outbox.entry import OPEN, Code, Entry, Request, State, states_named
from outbox.queries import Filter, Queries
from outbox.records import Records
from outbox.store import Outbox
from outbox.summary import Activity, Period
from outbox.watched import Gap, Lasting, Watched
from proxy import inputs
from proxy.duckbrain.content import as_texts, readable, readable_json
from proxy.duckbrain.failures import NoVerdict
from proxy.duckbrain.parsed import dialect_of
from proxy.duckbrain.write import well_formed
from proxy.health.diagnosis import Diagnosis, diagnose
from proxy.health.report import status_report
from proxy.page.auth import Notice
from proxy.reconcile.child import Inspection
from proxy.reconcile.watch import Watcher, Watchers
from proxy.text import body_text

# Lays out the picture of an hour or a day. Each period is one unit wide, and each panel is 100 high.

# From the bottom of a bar to its top.
SERIES = ("confirmed", "waiting", "rejected", "discarded")
# Of the panel's height. One refusal among thousands of writes must still show.
_THINNEST = 3


class Chart(NamedTuple):
    span: str
    minutes: int
    periods: list[Period]
    total: Period
    # What the top of each panel stands for.
    most_writes: float
    most_seconds: float
    # SVG paths: for each of SERIES, and `mean`, `slowest` and `outage`.
    paths: dict[str, str]


def charts(queries: Queries, *, now: float) -> list[Chart]:
    activity = Activity(queries)
    return [
        _chart(span, minutes, activity.periods(count, minutes, now=now))
        for span, count, minutes in (("hour", 60, 1), ("day", 48, 30))
    ]


def _chart(span: str, minutes: int, periods: list[Period]) -> Chart:
    start, *columns = zip(*periods, strict=True)
    total = Period(start[0], *map(sum, columns))._replace(slowest=max(each.slowest for each in periods))
    most_writes = _round_up(max(sum(getattr(each, name) for name in SERIES) for each in periods) or 1)
    most_seconds = _round_up(total.slowest or 1)

    paths, floors = {}, [0.0] * len(periods)
    for name in SERIES:
        heights = _heights((getattr(each, name) for each in periods), most_writes)
        paths[name] = _bars(heights, floors)
        floors = [floor + height for floor, height in zip(floors, heights, strict=True)]
    floors = [0.0] * len(periods)
    means = (each.seconds / (each.confirmed or 1) for each in periods)
    paths["mean"] = _bars(_heights(means, most_seconds), floors)
    paths["slowest"] = _bars(_heights((each.slowest for each in periods), most_seconds), floors)
    paths["outage"] = "".join(f"M{at} 100h1V-9h-1z" for at, each in enumerate(periods) if each.minutes_down)
    return Chart(span, minutes, periods, total, most_writes, most_seconds, paths)


def _heights(values: Iterable[float], most: float) -> list[float]:
    return [max(100 * value / most, _THINNEST) if value else 0 for value in values]


def _bars(heights: Sequence[float], floors: Sequence[float]) -> str:
    return "".join(
        f"M{at}.1 {100 - floors[at]:.0f}h.8V{100 - floors[at] - height:.0f}h-.8z"
        for at, height in enumerate(heights)
        if height
    )


def _round_up(value: float) -> float:
    power = 10.0 ** math.floor(math.log10(value))
    return next(step * power for step in (1, 1.5, 2, 3, 4, 5, 6, 8, 10) if step * power >= value)


# What each page shows. Most share the outbox's thread with live writes, so every query is bounded.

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


# The filters of `/_proxy/entries`, as they stand in its URL.

_STATES = ("open", *State)


class BadInput(Exception):
    """A URL or a form asks for what cannot be. The message says why."""


class Search(NamedTuple):
    """Each member is a parameter of the URL, as it was typed. Several states are parted by commas."""

    state: str = ""
    namespace: str = ""
    key: str = ""
    id: str = ""
    cause: str = ""
    since: str = ""
    until: str = ""
    finding: str = ""

    @classmethod
    def of(cls, query: MultiMapping[str]) -> Self:
        typed = {name: well_formed(query.get(name, "")).strip() for name in cls._fields}
        states = ",".join(filter(None, query.getall("state", [])))
        return cls(**typed | {"state": well_formed(states).lower()})

    @property
    def given(self) -> dict[str, str]:
        return {name: value for name, value in self._asdict().items() if value}

    def as_filter(self, *, now: float) -> Filter:
        """Raises `BadInput`."""
        names = [name.strip() for name in self.state.split(",") if name.strip()]
        if unknown := [name for name in names if name not in _STATES]:
            raise BadInput(f"“{unknown[0]}” is no state. The states are {', '.join(_STATES)}.")
        if self.cause and self.cause.lower() not in list(Code):
            raise BadInput(f"“{self.cause}” is no cause's code. Choose one from the list.")
        try:
            finding = inputs.finding(self.finding) if self.finding else None
        except ValueError:
            raise BadInput(
                f"“{self.finding}” is no finding. The overview links each to its entries."
            ) from None
        return Filter(
            tuple(dict.fromkeys(states_named(names))),
            self.namespace or None,
            self.key or None,
            created_before=_moment(self.until, now),
            created_after=_moment(self.since, now),
            finding=finding,
            cause_code=self.cause.lower() or None,
            name=self.id.removeprefix("#").lower() or None,
        )


def query_string(values: Mapping[str, object]) -> str:
    """With its `?`, and without what is empty."""
    given = {name: value for name, value in values.items() if value not in (None, "")}
    return f"?{urlencode(given, doseq=True, safe='/:,')}" if given else ""


def number(text: str, what: str) -> int:
    if not re.fullmatch(r"[0-9]{1,18}", text):
        raise BadInput(f"“{text[:60]}” is not {what}, which is a whole number.")
    return int(text)


def cursor(query: MultiMapping[str], name: str) -> int | None:
    return number(query[name], "a place in the list") if query.get(name) else None


def _moment(text: str, now: float) -> float | None:
    if not text:
        return None
    try:
        if text[-1] in "smhdSMHD":  # a bare number could as well be a year or a date
            return now - inputs.duration(text)
        # As the page shows times, too.
        moment = datetime.fromisoformat(text.upper().removesuffix("UTC").strip())
        return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
    except (ValueError, OverflowError):
        raise BadInput(
            f"“{text}” is no time. Give an age such as 15m or 2d, or a time in UTC such as 2026-10-01 09:30."
        ) from None


# The views of a watched project and of one of its ticks, and the backfill of that tick.

_TICKS = 200
_GAPS = 200
_ENTRIES = 10
_NOT_WATCHED = "It is not watched."


class Ticks:
    def __init__(self, outbox: Outbox, watchers: Watchers) -> None:
        self._outbox = outbox
        self._watchers = watchers

    async def project(self, query: MultiMapping[str]) -> View:
        watcher, view = self._watcher(query), await self._last_census(query)
        tally, first, gaps_from = watcher.tally, cursor(query, "from"), cursor(query, "gaps_from") or 0
        view |= {"is_range": False, "earlier": None, "later": None}
        if tally and first is not None and (cells := tally.cells(first, _TICKS)):
            earlier, later = tally.beside(cells[0].first, -_TICKS), tally.beside(cells[-1].last, 1)
            view |= {"is_range": True, "cells": cells, "earlier": earlier, "later": later}
        # Until this process has taken a census, only the numbers of most gaps are known.
        every = tally.gaps() if tally else _numbered(watcher.lasting, view["project"].first_gaps)
        gaps = list(islice((gap for gap in every if gap.tick >= gaps_from), _GAPS + 1))
        return view | {"gaps": gaps[:_GAPS], "next_gap": gaps[_GAPS].tick if gaps[_GAPS:] else None}

    async def tick(self, query: MultiMapping[str], *, with_content: bool) -> View:
        watcher, wanted = self._watcher(query), number(query.get("number", "").strip(), "a tick's number")
        tick, tally = await watcher.inspect(wanted), watcher.tally
        if not (tick.status or tick.no_verdict):
            raise NotFound("tick", f"The census of {watcher.watch.project.name} has no tick {wanted}.")
        if tick.no_verdict and tally:
            known = (cell.status for cell in tally.cells(wanted, 1) if cell.first == wanted)
            tick = tick._replace(status=next(known, None))
        namespace, backfill = watcher.watch.project.namespace, tick.backfill
        entries = await self._outbox.read(partial(_entries_of, tick=tick, namespace=namespace))
        return await self._last_census(query) | {
            "tick": tick,
            "neighbours": {
                "Previous tick": tally and tally.beside(wanted, -1),
                "Next tick": tally and tally.beside(wanted, 1),
                "Next gap": tally and next((gap.tick for gap in tally.gaps() if gap.tick > wanted), None),
            },
            "entries": entries,
            "conditions": await self._outbox.read(lambda queries: Records(queries).conditions(entries)),
            "records": [(each, with_content and readable(each.fields)) for each in tick.records],
            "backfill": backfill
            and readable({"content": backfill.content, "attributes": backfill.attributes}),
            "events": list(map(as_texts, tick.events)),
            # Each look reads the ledger and lists the namespace.
            "refreshes": False,
        }

    async def backfill(self, form: MultiMapping[str]) -> Notice:
        watcher, tick = self._watcher(form), number(form.get("number", ""), "a tick's number")
        try:
            result = await watcher.backfill(tick, form.get("digest", ""))
        except NoVerdict as error:
            return Notice(f"Nothing was written for tick {tick}: {error}.", is_whole=False)
        if result.error:
            return Notice(f"The backfill of tick {tick} is not confirmed: {result.error}.", is_whole=False)
        if not result.memory_id:
            return Notice(
                f"Nothing was written for tick {tick}: another writer got there first.", is_whole=False
            )
        return Notice(f"The backfill of tick {tick} was written and read back.")

    async def census(self, form: MultiMapping[str]) -> Notice:
        watched = await self._watcher(form).round()
        if watched.no_verdict:
            return Notice(f"No verdict: {watched.no_verdict}.", is_whole=False)
        return Notice(f"The census found {watched.reason}.", is_whole=not watched.gaps)

    def _watcher(self, query: MultiMapping[str]) -> Watcher:
        if watcher := self._watchers.by_name.get(Search.of(query).namespace):
            return watcher
        raise NotFound("project", _NOT_WATCHED)

    async def _last_census(self, query: MultiMapping[str]) -> View:
        if view := await self._outbox.read(partial(project, namespace=Search.of(query).namespace)):
            return view
        raise NotFound("project", _NOT_WATCHED)


def _numbered(lasting: list[Lasting], known: Iterable[Gap]) -> Iterator[Gap]:
    by_tick = {gap.tick: gap for gap in known}
    for first, last, since, is_overdue in lasting:
        yield from (
            by_tick.get(tick) or Gap(tick, "", "", since, is_overdue) for tick in range(first, last + 1)
        )


def _entries_of(queries: Queries, tick: Inspection, namespace: str) -> list[Entry]:
    names = [*tick.own_keys, *(each.id for each in tick.records), *([str(tick.kept)] if tick.kept else [])]
    found = {
        each.id: each for name in names for each in queries.named(name, namespace=namespace, limit=_ENTRIES)
    }
    return [found[entry_id] for entry_id in sorted(found, reverse=True)[:_ENTRIES]]
