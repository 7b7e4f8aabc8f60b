"""What the pages about the outbox show, as values for their templates. Nothing here changes anything.

Most of these share the outbox's thread with live writes, so their cost must not grow with the outbox.
"""

import math
import re
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import UTC, datetime
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple, Self

from multidict import MultiMapping

from outbox.entry import OPEN, Code, Entry, Move, Request, State, states_named
from outbox.queries import Queries
from outbox.rows import Filter
from outbox.summary import Period
from outbox.watched import Watched
from proxy import inputs
from proxy.duckbrain.parsed import dialect_of, readable_json
from proxy.health.diagnosis import Diagnosis
from proxy.health.findings import FindingCode
from proxy.health.report import body_text, status_report
from proxy.page.jobs import BadInput, NotFound
from proxy.text import well_formed

View = dict[str, Any]
Diagnose = Callable[[Queries], Diagnosis]

_DAY = 86400
_UNFINISHED_ROWS = 20
_FINISHED_ROWS = 8
_PAGE_ROWS = 50
_STRIPS = 8
_EVENTS = 200
_OTHER_WRITES = 6
_CHOICES = 100
_STATES = ("open", *State)


def status(queries: Queries, *, outbox: Path, by: Diagnose) -> View:
    return status_report(queries, outbox, by(queries), running=True)


def overview(queries: Queries, *, by: Diagnose) -> View:
    diagnosis = by(queries)
    projects = sorted(diagnosis.projects, key=_worst_first)
    still_open = [entry for state in OPEN for entry in queries.some(state, _UNFINISHED_ROWS)]
    counts, finished = queries.counts(), queries.latest_finished(_FINISHED_ROWS)
    waiting = list(islice(_needing_a_person(queries), _UNFINISHED_ROWS + 1))
    return {
        "diagnosis": diagnosis,
        "counts": counts,
        "is_empty": not any(counts.values()),
        "confirmed_at": queries.last_time(State.CONFIRMED),
        "checked_at": queries.setting("checked_at"),
        "charts": charts(queries),
        "projects": [(each, queries.strip(each.name)) for each in projects[:_STRIPS]],
        "other_projects": projects[_STRIPS:],
        "waiting": waiting[:_UNFINISHED_ROWS],
        "more_wait": len(waiting) > _UNFINISHED_ROWS,
        "open": sorted(still_open, key=lambda entry: entry.id)[:_UNFINISHED_ROWS],
        "open_count": sum(counts[state] for state in OPEN),
        "finished": finished,
        "conditions": queries.records.conditions([*finished, *waiting]),
    }


def _needing_a_person(queries: Queries) -> Iterator[Entry]:
    """The entries that findings name: those whose record is amiss, then the parked, then the refused."""
    troubles, since, most = queries.troubles, time.time() - _DAY, _UNFINISHED_ROWS + 1
    for group in sorted(
        troubles.groups(refused_since=since),
        key=lambda each: (
            not each.code.startswith("records_"),
            not each.code.endswith("_parked"),
            each.code == FindingCode.WRITES_REFUSED,
        ),
    )[:most]:
        if group.code.startswith("records_"):
            records = queries.records.having(group.code.removeprefix("records_"), group.subject, most)
            ids = sorted(each.entry_id for each in records if each.entry_id)
        else:
            ids = troubles.members(group, most, refused_since=since)
        yield from queries.among(ids, Filter())


def _worst_first(project: Watched) -> tuple[object, ...]:
    return -project.overdue, not project.no_verdict, -project.gaps, project.verdict == "VERIFIED"


def fleet(queries: Queries) -> View:
    return {"projects": sorted(queries.watched(), key=_worst_first)}


def entries(queries: Queries, wanted: Filter | None, *, before: int | None, after: int | None) -> View:
    """A page of matches, newest first. The one bound that it lacks is on the search for a rare match."""
    ids, exact, has_newer, has_older = [], [], False, False
    if wanted is not None and after is not None:
        ids = queries.oldest_ids(wanted, _PAGE_ROWS + 1, after=after)
        ids, has_newer, has_older = ids[:_PAGE_ROWS], len(ids) > _PAGE_ROWS, True
    elif wanted is not None:
        ids = queries.newest_ids(wanted, _PAGE_ROWS + 1, before=before)
        ids, has_newer, has_older = ids[-_PAGE_ROWS:], before is not None, len(ids) > _PAGE_ROWS
    if wanted is not None and not has_newer and (key := wanted.key_contains or wanted.key_prefix):
        # On the first page, since `/tick/1` is also the start of hundreds of later keys.
        exact = queries.newest_ids(wanted._replace(key=key), _PAGE_ROWS)
    found = queries.among(sorted({*ids, *exact}), wanted or Filter())
    listed = sorted(found, key=lambda each: (each.id not in exact, -each.id))
    return {
        "entries": listed,
        "conditions": queries.records.conditions(listed),
        "newer": ids[-1] if ids and has_newer else None,
        "older": ids[0] if ids and has_older else None,
        "counts": queries.counts(),
        "namespaces": queries.distinct("namespace", _CHOICES),
        "causes": queries.distinct("cause_code", _CHOICES),
    }


def entry(queries: Queries, *, entry_id: int, with_content: bool) -> View:
    """Raises `NotFound`."""
    found = queries.entry(entry_id)
    if found is None:
        raise NotFound("entry", f"Entry {entry_id} was never recorded, or is finished and has been pruned.")
    history, request = queries.history(entry_id, last=_EVENTS + 1), queries.request(entry_id)
    of_key = (
        queries.named(found.key, namespace=found.namespace or None, limit=_OTHER_WRITES) if found.key else []
    )
    record = queries.records.of_entry(found)
    return {
        "entry": found,
        "method": dialect_of(request.target, found.operation).method,
        "history": history[-_EVENTS:],
        "has_earlier": len(history) > _EVENTS,
        # Not its `attempts`, which leave out a refused send and begin anew at a retry.
        "sends": sum(each.action == Move.SEND for each in history),
        # For a removal, that is the record which it removed.
        "record": record if record and record.condition else None,
        "conditions": queries.records.conditions([found, *of_key]),
        "others": [each for each in of_key if each.id != entry_id and each.key == found.key],
        "is_replaced": found.state in (State.PARKED, State.REJECTED) and queries.is_overtaken(found),
        "request": request if with_content else None,
        "original": queries.original(entry_id) if with_content else None,
    }


def body(request: Request, original: bytes | None) -> View:
    """Apart from `entry`, since a large body takes a while to parse and needs no outbox."""
    text = body_text(request)
    return {"raw": text, "memory": readable_json(text), "original": original and readable_json(original)}


# The activity

# From the bottom of a bar to its top.
SERIES = ("confirmed", "waiting", "rejected", "discarded")
# Of the panel's height. One refusal among thousands of writes must still show.
_THINNEST = 3


class Chart(NamedTuple):
    """The picture of an hour or a day. Each period is one unit wide, and each panel is 100 high."""

    span: str
    minutes: int
    periods: list[Period]
    total: Period
    # What the top of each panel stands for.
    most_writes: float
    most_seconds: float
    # SVG paths: for each of SERIES, and `mean`, `slowest` and `outage`.
    paths: dict[str, str]


def charts(queries: Queries) -> list[Chart]:
    activity = queries.activity
    return [
        _chart(span, minutes, activity.periods(count, minutes, now=time.time()))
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


# What a URL asks for. Each raises `BadInput`.


class Search(NamedTuple):
    """Each member is a parameter of the URL, as it was typed. Several states are parted by commas."""

    state: str = ""
    namespace: str = ""
    # A text anywhere in the key, and the key's start.
    q: str = ""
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
        names = [name.strip() for name in self.state.split(",") if name.strip()]
        if unknown := [name for name in names if name not in _STATES]:
            raise BadInput(f"“{unknown[0]}” is no state. The states are {', '.join(_STATES)}.")
        if self.cause and self.cause.lower() not in list(Code):
            raise BadInput(f"“{self.cause}” is no cause's code. Choose one from the list.")
        try:
            finding = () if self.finding == "any" else inputs.finding(self.finding) if self.finding else None
        except ValueError:
            raise BadInput(
                f"“{self.finding}” is no finding. The overview links each to its entries."
            ) from None
        return Filter(
            states=tuple(dict.fromkeys(states_named(names))),
            namespace=self.namespace or None,
            key_prefix=self.key or None,
            key_contains=self.q or None,
            created_before=_moment(self.until, now),
            created_after=_moment(self.since, now),
            finding=finding,
            cause_code=self.cause.lower() or None,
            name=self.id.removeprefix("#").lower() or None,
        )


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
