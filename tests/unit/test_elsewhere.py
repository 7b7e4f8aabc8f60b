"""Which gaps get no backfill, since other keys may hold their narration."""

import json
from datetime import UTC, datetime

import pytest

from proxy.duckbrain.reads import Columns, Inventory
from proxy.duckbrain.replies import Record
from proxy.reconcile.census import KeysInDoubt, take_census
from proxy.reconcile.evidence import Moment, TickEvidence
from proxy.reconcile.keys import parse_template
from proxy.reconcile.ledger import parse_ledger
from proxy.reconcile.plan import make_plan
from proxy.reconcile.project import Filling, Project
from tests.behaviour.reconcile.helpers import event, run_id

GUEST = "/project/h3-shim/tick/{tick}"


def keys(family, *spans):
    return {family.format(tick=tick): {} for span in spans for tick in span}


def noon(day):
    return datetime(2026, 10, day, 12, tzinfo=UTC).isoformat()


def planned(held, *, template="/tick/{tick}", detail=lambda _: {}, deleted=(), force=False):
    """Of the ticks 1 to 12, one a day. None without a verdict."""
    rows = (event(tick, detail(tick), timestamp=noon(tick)) for tick in range(1, 13))
    ledger = parse_ledger("\n".join(map(json.dumps, rows)).encode())
    project = Project("h3", key_template=parse_template(template))
    served = Inventory(
        exists=True,
        live={key: [Record(key, key, {"content": "text", **more})] for key, more in held.items()},
        deleted=set(deleted),
    )
    ledger = ledger.with_runs if project.counts_runs else ledger
    try:
        census = take_census(project, TickEvidence(ledger, served, lambda: Columns(served), Moment.now()))
    except KeysInDoubt:
        return None
    return [each.tick for each in make_plan(census, Filling(force=force)).backfills]


@pytest.mark.parametrize(
    "family",
    [
        *("/ticks/{tick}", "/log/{tick}", "/tick/{tick:04d}", "/tick_{tick}", "/tick{tick}"),
        *("/tick/{tick}-done", "/project/renamed/tick/{tick}"),
    ],
)
def test_the_first_narration_under_new_keys_holds_its_tick_back_and_no_other(family):
    held = keys("/tick/{tick}", range(2, 12)) | keys(family, [12])

    assert (planned(held), planned(held, force=True)) == ([1], [1, 12])


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (range(1, 9), keys("/ticks/{tick}", range(9, 20))),
        (range(1, 9), keys("/tick/{tick}/narration", range(9, 13))),
        (range(1, 12), keys("/log/{tick}", range(6, 13))),
        (range(1, 12), keys("/ticks/{tick}", range(1, 13))),
        (range(1, 12), {"/ticks/2026-10-12T12:05": {"timestamp": noon(12)}}),
        (range(1, 12), keys("/log/2026-10-12/tick-{tick}", [12])),
    ],
    ids=[
        "a ledger that lags",
        "below the tick",
        "both for a while",
        "both from the start",
        "a time",
        "a date",
    ],
)
def test_no_move_gets_a_second_narration(old, new):
    assert not planned(keys("/tick/{tick}", old) | new)


@pytest.mark.parametrize(
    "backfill",
    [{"content": "[backfill] Tick"}, {"attributes": {"source": "duckbrain-proxy reconcile"}}],
)
def test_backfills_beside_the_new_keys_do_not_make_those_a_siblings(backfill):
    doubled = dict.fromkeys(keys("/tick/{tick}", range(1, 12)), backfill)

    assert planned(doubled | keys("/log/{tick}", range(1, 13))) == []


def test_a_narration_that_was_deleted_under_the_new_keys_is_not_rebuilt():
    assert planned(keys("/tick/{tick}", range(1, 12)), deleted=["/ticks/12"]) == []


@pytest.mark.parametrize(
    ("name", "key"),
    [
        (lambda tick: f"run_{tick:04}b", {"/runs/run_0012b": {}}),
        (run_id, {f"/runs/{run_id(12)}-nudge1": {}}),
        (lambda _: None, {f"/runs/{run_id(12)}": {"timestamp": noon(12)}}),
    ],
    ids=["an id of another shape", "a suffix that the ledger lacks", "an id that the ledger lacks"],
)
def test_a_key_with_the_name_of_the_run_holds_its_tick_back(name, key):
    held = keys("/runs/{tick}", range(2, 12)) | key

    assert planned(held, template="/runs/{run}", detail=lambda tick: {"tick_id": name(tick)}) == [1]


@pytest.mark.parametrize(
    "others",
    [
        keys("/issues/{tick}", range(1, 13)),
        keys("/issues/{tick}", [3, 12, 40]),
        keys("/sibling/tick/{tick}", range(1, 30)),
        keys("/project/sibling/tick/{tick}", [5, 12]),
        keys("/tick/{tick}/summary", [5, 12]),
    ],
    ids=["alongside", "by chance", "a sibling that is ahead", "a named sibling", "supplements"],
)
def test_keys_that_only_share_the_numbers_hold_nothing_back(others):
    assert planned(keys("/tick/{tick}", range(1, 5), range(6, 12)) | others) == [5, 12]


def test_a_guest_that_has_narrated_little_is_not_held_back_by_its_host():
    held = keys(GUEST, [1, 2]) | keys("/tick/{tick}", range(1, 13))

    assert planned(held, template=GUEST) == list(range(3, 13))
