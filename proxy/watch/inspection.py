"""All that a census knows of one tick, with the backfill that `reconcile --apply` would write. No I/O."""

import hashlib
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from proxy.delivery.failures import NoVerdict
from proxy.duckbrain.jsonl import Row
from proxy.duckbrain.records import Record
from proxy.reconcile.backfill import refusal
from proxy.reconcile.census import Census
from proxy.reconcile.events import detail_of
from proxy.reconcile.ledger import Ledger
from proxy.reconcile.plan import Backfill, make_plan
from proxy.reconcile.project import Filling

_EVENTS = 50
_RECORDS = 10


class Inspection(NamedTuple):
    number: int
    # The first of its board events, each with its detail unwrapped, and the number of all.
    events: Sequence[Row] = ()
    event_count: int | None = None
    run_id: str | None = None
    # With one, all that follows is unknown.
    no_verdict: str | None = None
    # None if the census has no such tick.
    status: str | None = None
    key: str | None = None
    # The keys that can have its narration and no other tick's, and those of them that are not accepted.
    own_keys: Sequence[str] = ()
    wrong_keys: Sequence[str] = ()
    records: Sequence[Record] = ()
    # The id of the entry with its real narration, which DuckBrain lacks.
    kept: int | None = None
    backfill: Backfill | None = None
    # Why no backfill may be written, though it wants one.
    not_filled: str | None = None

    @property
    def digest(self) -> str:
        """Tells whether a backfill is still the one that an operator has read."""
        return hashlib.sha256(self.backfill.body).hexdigest() if self.backfill else ""


def from_ledger(ledger: Ledger, number: int) -> Inspection:
    rows = ledger.events(number)
    return Inspection(
        number, list(map(_unwrapped, rows[:_EVENTS])), len(rows), ledger.first_run_ids.get(number)
    )


def _unwrapped(row: Row) -> Row:
    if not isinstance(detail := detail_of(row), dict):
        return row | {"detail": detail} if "detail" in row else row
    others = {name: value for name, value in row.items() if name != "detail"}
    return others | {f"detail.{name}": value for name, value in detail.items()}


def from_census(census: Census, number: int, filling: Filling) -> Inspection:
    found = from_ledger(census.evidence.ledger, number)
    tick = next((each for each in census.ticks if each.number == number), None)
    if tick is None:
        return found
    wrong_keys = census.wrong_keys.get(number, [])
    own_keys = [
        *dict.fromkeys([*([] if census.by_time else [tick.key]), *census.keys_of(number), *wrong_keys])
    ]
    found = found._replace(
        status=tick.status.value,
        key=tick.key,
        own_keys=own_keys,
        wrong_keys=wrong_keys,
        records=_records(census, number, own_keys, tick.key)[-_RECORDS:],
        kept=census.kept[number].id if number in census.kept else None,
    )
    try:
        plan = make_plan(replace(census, ticks=[tick]), filling)
    except NoVerdict as error:
        return found._replace(not_filled=str(error))
    why = plan.left.get(number) or refusal(census, plan, filling)
    return found._replace(backfill=next(iter(plan.backfills), None), not_filled=why and str(why))


def _records(census: Census, number: int, own_keys: list[str], key: str) -> list[Record]:
    served, stored = census.evidence.served.live, census.evidence.on_disk

    def under(key: str) -> list[Record]:
        return served.get(key) or stored.get(key, [])

    records = [record for each in own_keys for record in under(each)]
    if census.by_time and key not in own_keys:  # it may have a record of every tick
        records += (each for each in under(key) if census.by_time.timeline.tick_at(each.time or 0) == number)
    return records
