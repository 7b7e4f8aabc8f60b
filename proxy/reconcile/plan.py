"""Decides what `--apply` would write: which gaps get a backfill, and with what text. No I/O.

A backfill's text is the first of these that exists:

1. the tick's real narration, copied from a key that does not count;
2. a narration that one of the tick's events holds;
3. a text rebuilt from the events, which begins with `[backfill]`.

What always holds:

- A gap whose real narration may still be had, in the outbox or under another key, gets no backfill unless the
  operator gives `--force`.
- The same evidence gives the same bytes, so a dry run shows just what `--apply` then writes.
"""

import json
from collections.abc import Iterator, Mapping, Sequence
from enum import StrEnum
from itertools import chain
from typing import Any, NamedTuple

from outbox.entry import Code, Entry, State
from outbox.records import BACKFILL, REBUILT_BY
from proxy.duckbrain.failures import NoVerdict
from proxy.duckbrain.files import Row
from proxy.duckbrain.reads import Columns
from proxy.reconcile.census import GAPS, MARK, Census, Tick, TickStatus, require_full_sight
from proxy.reconcile.families import advice
from proxy.reconcile.ledger import detail_of, levels_of
from proxy.reconcile.project import Filling
from proxy.text import counted, well_formed

WITH_A_KEY = ("--api-key-file", "FILE")

_HEADING = (("timestamp", "ts"), ("event_type", "event", "action", "kind", "type"), ("task_id",))
_GIVEN = ("content", "embedding_text")
# The members of a row that say nothing of its work, or that a backfill has already.
_BOOKKEEPING = {"id", "actor", "detail", "tick", "tick_number", "attributes", "timestamp", "ts"}
# November refuses these as content.
_PLACEHOLDERS = ("", "null", "undefined", "n/a")
_CUT = "\n[Cut to fit DuckBrain's limit. The ledger has the rest.]"


class Narration(NamedTuple):
    """One tick's text, ready to be posted."""

    tick: int
    key: str
    body: bytes
    # The other keys that count for the tick.
    rivals: frozenset[str]


class Backfill(NamedTuple):
    tick: int
    key: str
    content: str
    # Where the content comes from: `event`, `ledger`, `stub`, or the key that it is copied from.
    made_from: str
    attributes: dict[str, Any]
    # The attributes that are not sent, each with the reason.
    left_out: dict[str, str]
    # The tick's other accepted keys.
    rivals: frozenset[str]

    @property
    def body(self) -> bytes:
        return body_of(self.key, self.content, self.attributes)

    @property
    def narration(self) -> Narration:
        return Narration(self.tick, self.key, self.body, self.rivals)


class Left(StrEnum):
    """Why a tick is not written. Each completes "tick 7 is not backfilled: …"."""

    KEPT = "the outbox has its real narration"
    LOST = "its namespace has lost records, which must be restored first"
    NO_KEY = "it has no key to be written under; give a --key-template such as /tick/{tick}"
    FOREIGN_KEY = "its key belongs to another project"
    UNSURE = (
        "a record from about the same time may be its narration; if the ledger's times are local, "
        "give --timezone, and to write the backfill anyway, add --force"
    )


class Plan(NamedTuple):
    # Oldest first.
    backfills: Sequence[Backfill] = ()
    # The entries that an earlier run left unfinished, by tick.
    resumed: Mapping[int, Entry] = {}
    # The ticks that want a backfill and get none, each with the reason.
    left: Mapping[int, str] = {}


def body_of(key: str, content: str, attributes: dict[str, Any]) -> bytes:
    fields = {"key": key, "domain": "event", "content": content, "attributes": attributes}
    # A lone surrogate becomes its JSON escape, for the guard to name.
    return json.dumps(fields, ensure_ascii=False, separators=(",", ":")).encode(errors="backslashreplace")


def make_plan(census: Census, filling: Filling) -> Plan:
    """Raises `NoVerdict` if the evidence is not enough to write on."""
    resumed = _resumed(census, filling)
    queued = {entry.key for entry in census.evidence.unfinished}
    wanted = [
        tick
        for tick in census.having(*GAPS, TickStatus.DELETED, TickStatus.IN_FLIGHT, TickStatus.NEVER_RAN)
        if _is_wanted(tick, census, filling) and tick.key not in queued
    ]
    left = {tick.number: why for tick in wanted if (why := why_left(tick, census, filling))}
    ticks = [tick for tick in wanted if tick.number not in left]
    if not ticks:
        return Plan([], resumed, left)
    evidence = census.evidence
    require_full_sight(evidence)
    columns = None if filling.all_attributes else evidence.columns()
    try:
        return Plan([_backfill(tick, census, columns, filling.max_body) for tick in ticks], resumed, left)
    except RecursionError:
        raise NoVerdict("an event's attributes are nested too deeply for --all-attributes") from None


def refusal(census: Census, plan: Plan, filling: Filling) -> str | None:
    """Why the plan must not be carried out as it is, if it must not."""
    writes = len(plan.backfills)
    if writes and not census.evidence.served.exists and not filling.create_namespace:
        return (
            f"the namespace {census.project.namespace!r} does not exist; "
            "check its spelling, or add --create-namespace"
        )
    if filling.max_writes is not None and writes > filling.max_writes:
        return f"the plan has {counted(writes, 'write')}, more than --max-writes {filling.max_writes}"
    return None


def why_left(tick: Tick, census: Census, filling: Filling) -> str | None:
    entry = census.kept.get(tick.number)
    if entry and entry.origin != BACKFILL and not filling.force:
        return Left.KEPT
    if not (census.policy.keys(tick.number) if census.by_time else tick.key):
        return Left.NO_KEY
    if census.policy.is_foreign(tick.key):
        return Left.FOREIGN_KEY
    if (family := census.elsewhere.get(tick.number)) and not filling.force:
        way_out = advice(census.project, family, otherwise="add --force")
        return f"a key like {family} may hold its narration; {way_out}"
    if census.by_time and tick.number in census.by_time.unsure and not filling.force:
        return Left.UNSURE
    return None


def arguments_for(entries: list[Entry]) -> tuple[str, ...]:
    """Of the command that sends the first of these entries, and those like it. They leave out `--outbox`."""
    if entries[0].state is State.CONFIRMED:
        return ("recover", "--apply", "-n", entries[0].namespace)
    alike = [entry for entry in entries if entry.state is not State.CONFIRMED]
    key = WITH_A_KEY if any(map(_needs_a_key, alike)) else ()
    return ("outbox", "retry", *(str(each.id) for each in alike), *key)


def _needs_a_key(entry: Entry) -> bool:
    """A rejected entry's credential is erased."""
    is_refused = entry.cause_code in (Code.CREDENTIAL_REFUSED, Code.READ_DENIED, Code.SECRET_LOST)
    return is_refused or (entry.state is State.REJECTED and bool(entry.credential_id))


def _is_wanted(tick: Tick, census: Census, filling: Filling) -> bool:
    if tick.status is TickStatus.NEVER_RAN:
        may_have_run = bool(census.evidence.ledger.unreadable)
        was_deleted = tick.number in census.deleted and not census.project.names(tick.number)
        return filling.fill_idle and not may_have_run and not was_deleted
    return tick.status in GAPS or census.project.names(tick.number)


def _resumed(census: Census, filling: Filling) -> dict[int, Entry]:
    """A caller's entry is left to the server and the operator.

    The tick need not be `queued`: after a crash its record may be there, and the entry has yet to find it.
    """
    entries = census.evidence.unfinished
    own = {entry.key: entry for entry in entries if entry.if_absent and entry.origin != "caller"}
    ticks = census.ticks if own else []
    found = {n: own[key] for n, status, key in ticks if key in own and status is not TickStatus.STORE_ONLY}
    # A real text that has come since goes first.
    return {
        n: entry
        for n, entry in found.items()
        if entry.origin != BACKFILL or census.kept.get(n, entry).origin == BACKFILL or filling.force
    }


def _backfill(tick: Tick, census: Census, columns: Columns | None, max_body: int) -> Backfill:
    namespace, ledger = census.project.namespace, census.evidence.ledger
    rows = ledger.events(tick.number)
    subject = f"Tick {ledger.first_run_ids.get(tick.number, tick.number)} of {census.project.name}"
    attributes: dict[str, Any] = {"tick": tick.number, "namespace": namespace, "source": REBUILT_BY}
    for level in chain(*map(levels_of, rows)):
        if isinstance(own := level.get("attributes"), dict):
            attributes |= {name: value for name, value in own.items() if name not in attributes}
    attributes, left_out = columns.admit(attributes) if columns else (attributes, {})

    room = max_body - len(body_of(tick.key, "", attributes))
    if rows:
        content, made_from = (
            _copied(tick.number, census) or _given(rows, room) or _rebuilt(subject, rows, room)
        )
    else:
        content, made_from = f"[stub] {subject} never ran: the ledger has no board event for it.", "stub"
    rivals = frozenset(census.keys_of(tick.number)) - {tick.key}
    return Backfill(tick.number, tick.key, content, made_from, attributes, left_out, rivals)


def _copied(number: int, census: Census) -> tuple[str, str] | None:
    """The newest misfiled narration. The disk comes first: DuckBrain can distort what it serves."""
    evidence = census.evidence
    sources = [evidence.on_disk, evidence.served.live]
    records = [
        record
        for live in sources
        for key in census.misfiled_keys(number)
        for record in live.get(key, ())
        if _is_narration(record.fields.get("content"))
    ]
    newest = max(records, key=lambda record: record.time or 0, default=None)
    return (newest.fields["content"], newest.key) if newest else None


def _given(rows: list[Row], room: int) -> tuple[str, str] | None:
    """The narration that an event gives, and what the events say beside it. A single word is a label."""
    details = list(map(detail_of, rows))
    levels = (each for each in chain(*zip(details, rows, strict=True)) if isinstance(each, dict))
    giver = next((each for each in levels if any(map(_is_narration, map(each.get, _GIVEN)))), None)
    if giver is None:
        return None
    values: list[Any] = [giver.get(name) for name in _GIVEN]
    content = well_formed(next(filter(_is_narration, values)))
    for row, detail in zip(rows, details, strict=True):
        # The other members of the detail that gives the narration are its data. `==` could recurse too deep.
        values += [None if _as_text(detail) == _as_text(giver) else detail, *dict(_beside(row)).values()]
    prose = (well_formed(text) for text in _texts_in(values) if len(text.split()) > 1)
    if more := [text for text in dict.fromkeys(prose) if text not in content]:
        content = _cut_to_fit("\n\n".join([content, *more]), room=room)
    return content, "event"


def _is_narration(content: object) -> bool:
    return isinstance(content, str) and content.strip().lower() not in _PLACEHOLDERS


def _rebuilt(subject: str, rows: list[Row], room: int) -> tuple[str, str]:
    parts = [f"{MARK} {subject}, rebuilt from the ledger.", *map(_described, rows)]
    return _cut_to_fit(well_formed("\n\n".join(parts)), room=room), "ledger"


def _texts_in(values: list[Any]) -> Iterator[str]:
    """Without recursion, since a row may be nested a thousand deep."""
    waiting = values[::-1]
    while waiting:
        if isinstance(value := waiting.pop(), str):
            yield value
        elif isinstance(value, dict):
            waiting += [each for name, each in reversed(value.items()) if name != "attributes"]
        elif isinstance(value, list):
            waiting += reversed(value)


def _beside(row: Row) -> Iterator[tuple[str, Any]]:
    """Ledgers keep prose under names of their own, so all that is not known to be something else is kept."""
    known = _BOOKKEEPING.union(_heading(row))
    return ((name, value) for name, value in row.items() if name not in known and value not in (None, ""))


def _heading(row: Row) -> list[str]:
    """The members that give its time, type and task. An `action` beside an `event_type` may be prose."""
    given = ([name for name in names if row.get(name) and isinstance(row[name], str)] for names in _HEADING)
    return [names[0] for names in given if names]


def _described(row: Row) -> str:
    lines = [" ".join(row[name] for name in _heading(row)), _as_text(detail_of(row) or "")]
    for name, value in _beside(row):
        lines.append(_as_text(value) if name in ("title", "note") else f"{name}: {_as_text(value)}")
    return "\n".join(filter(None, lines)) or _as_text(row)


def _as_text(value: object) -> str:
    try:
        return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    except RecursionError:
        return "[nested too deeply to show]"


def _cut_to_fit(content: str, *, room: int) -> str:
    def size(text: str) -> int:
        return len(json.dumps(text, ensure_ascii=False).encode()) - 2

    if size(content) <= room:
        return content
    room = max(room - size(_CUT), 0)
    while (taken := size(content)) > room:
        content = content[: len(content) * room // taken]
    return content + _CUT
