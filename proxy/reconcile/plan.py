"""What `--apply` would write. No I/O."""

import json
from typing import Any, NamedTuple

from outbox.entry import Entry
from proxy.duckbrain.attributes import Columns
from proxy.duckbrain.jsonl import Row
from proxy.duckbrain.write import well_formed
from proxy.reconcile import events
from proxy.reconcile.census import GAPS, Census, Status, Tick, require_full_sight
from proxy.reconcile.project import Filling

SOURCE = "duckbrain-proxy reconcile"
_CUT = "\n[Cut to fit DuckBrain's limit. The ledger has the rest.]"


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
    rivals: frozenset[str] = frozenset()

    @property
    def body(self) -> bytes:
        return body_of(self.key, self.content, self.attributes)


class Plan(NamedTuple):
    # Oldest first.
    backfills: list[Backfill]
    # The entries that an earlier run left unfinished, by tick.
    resumed: dict[int, Entry]


def body_of(key: str, content: str, attributes: dict[str, Any]) -> bytes:
    fields = {"key": key, "domain": "event", "content": content, "attributes": attributes}
    # A lone surrogate becomes its JSON escape, for the guard to name.
    return json.dumps(fields, ensure_ascii=False, separators=(",", ":")).encode(errors="backslashreplace")


def make_plan(census: Census, filling: Filling) -> Plan:
    """Raises `NoVerdict` if the evidence is not enough to write on."""
    resumed = _resumed(census)
    queued = {entry.key for entry in census.evidence.unfinished}
    ticks = [
        tick
        for tick in census.having(*GAPS, Status.DELETED, Status.IN_FLIGHT, Status.NEVER_RAN)
        if _is_wanted(tick, census, filling) and tick.key not in queued
    ]
    if not ticks:
        return Plan([], resumed)
    require_full_sight(census.evidence)
    columns = None if filling.all_attributes else Columns(census.evidence.served)
    policy, named = census.project.key_policy(), census.evidence.ledger.named_keys
    backfills = [
        _backfill(tick, census, columns, filling.max_body)._replace(
            rivals=frozenset((*policy.keys(tick.number), *named.get(tick.number, ()))) - {tick.key}
        )
        for tick in ticks
    ]
    return Plan(backfills, resumed)


def _is_wanted(tick: Tick, census: Census, filling: Filling) -> bool:
    if tick.status is Status.NEVER_RAN:
        may_have_run = bool(census.evidence.ledger.unreadable)
        was_deleted = tick.number in census.deleted and not census.project.names(tick.number)
        return filling.fill_idle and not may_have_run and not was_deleted
    return tick.status in GAPS or census.project.names(tick.number)


def _resumed(census: Census) -> dict[int, Entry]:
    """A caller's entry is left to the server and the operator.

    The tick need not be `queued`: after a crash its record may be there, and the entry has yet to find it.
    """
    entries = census.evidence.unfinished
    own = {entry.key: entry for entry in entries if entry.if_absent and entry.origin != "caller"}
    ticks = census.ticks if own else []
    return {n: own[key] for n, status, key in ticks if key in own and status is not Status.STORE_ONLY}


def _backfill(tick: Tick, census: Census, columns: Columns | None, max_body: int) -> Backfill:
    namespace, rows = census.project.namespace, census.evidence.ledger.events(tick.number)
    levels = [level for row in rows for level in events.levels_of(row)]
    attributes: dict[str, Any] = {"tick": tick.number, "namespace": namespace, "source": SOURCE}
    for level in levels:
        if isinstance(own := level.get("attributes"), dict):
            attributes |= {name: value for name, value in own.items() if name not in attributes}
    attributes, left_out = columns.admit(attributes) if columns else (attributes, {})

    if not rows:
        content = f"[stub] Tick {tick.number} of {namespace} never ran: the ledger has no board event for it."
        return Backfill(tick.number, tick.key, content, "stub", attributes, left_out)
    content, made_from = _copied(tick.number, census) or _given(levels) or ("", "ledger")
    if not content:
        first_line = f"[backfill] Tick {tick.number} of {namespace}, rebuilt from the ledger."
        content = well_formed("\n\n".join([first_line, *map(_described, rows)]))
        content = _cut_to_fit(content, room=max_body - len(body_of(tick.key, "", attributes)))
    return Backfill(tick.number, tick.key, content, made_from, attributes, left_out)


def _copied(number: int, census: Census) -> tuple[str, str] | None:
    """The newest misfiled narration. The disk comes first: DuckBrain can distort what it serves."""
    evidence = census.evidence
    sources = [*([evidence.stored.live] if evidence.stored else []), evidence.served.live]
    records = [
        record
        for live in sources
        for key in census.misfiled_keys(number)
        for record in live.get(key, ())
        if events.is_narration(record.fields.get("content"))
    ]
    newest = max(records, key=lambda record: record.time or 0, default=None)
    return (newest.fields["content"], newest.key) if newest else None


def _given(levels: list[Row]) -> tuple[str, str] | None:
    texts = (level.get(name, "") for level in levels for name in ("content", "embedding_text"))
    return next(((well_formed(text), "event") for text in texts if events.is_narration(text)), None)


def _described(row: Row) -> str:
    def first(*names: str) -> str:
        return next((row[name] for name in names if row.get(name) and isinstance(row[name], str)), "")

    heading = [
        first("timestamp", "ts"),
        first("event_type", "event", "action", "kind", "type"),
        first("task_id"),
    ]
    detail = events.detail_of(row) or "\n".join(filter(None, (first("title"), first("note")))) or row
    try:
        text = detail if isinstance(detail, str) else json.dumps(detail, ensure_ascii=False)
    except RecursionError:
        text = "[nested too deeply to show]"
    return "\n".join(filter(None, (" ".join(filter(None, heading)), text)))


def _cut_to_fit(content: str, *, room: int) -> str:
    def size(text: str) -> int:
        return len(json.dumps(text, ensure_ascii=False).encode()) - 2

    if size(content) <= room:
        return content
    room = max(room - size(_CUT), 0)
    while (taken := size(content)) > room:
        content = content[: len(content) * room // taken]
    return content + _CUT
