"""A run as the members of its JSON report. No I/O."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

from outbox.states import State
from proxy.health.words import counted
from proxy.reconcile.caveats import ledger_warnings
from proxy.reconcile.census import GAPS, Census, Status, false_claims
from proxy.reconcile.families import Coverage
from proxy.reconcile.kept import command_for
from proxy.reconcile.plan import Left
from proxy.reconcile.run import Run
from proxy.reconcile.spans import spans as spans

Report = dict[str, Any]

_PREVIEW = 200
_MOST_TORN = 20
_BY_TICK = ("ticks", "gaps", "planned", "backfilled", "failed", "in_outbox")
_LISTS = (
    *("events_ticks", "present_ticks", "never_ran", "gaps", "wrong_key_records_preserved"),
    *("ticks", "false_claims", "in_outbox", "warnings"),
)


def make_report(run: Run, *, strict: bool = False) -> Report:
    """Statuses are those found before any write, and the verdict is the one after."""
    verdict, reason = run.verdict(strict=strict)
    report: Report = {
        "namespace": run.project.namespace,
        "project": run.project.name,
        "verdict": verdict.value,
        "reason": reason,
        "refused": run.refused,
        **dict.fromkeys(("namespace_exists", "http_count", "store_count", "union_count", "ledger")),
        **{name: [] for name in _LISTS},
        **_families(run.census.families if run.census else run.families),
        "planned": [
            {
                "tick": each.tick,
                "key": each.key,
                "made_from": each.made_from,
                "preview": each.content[:_PREVIEW],
                "attributes_left_out": list(each.left_out),
            }
            for each in run.plan.backfills
        ],
        "backfilled": [
            {"tick": each.tick, "key": each.key, "id": each.memory_id}
            for each in run.written
            if each.memory_id
        ],
        "failed": [{"tick": each.tick, "key": each.key, "error": each.error} for each in run.failed],
    }
    if run.census:
        report |= _counts(run.census) | _findings(run.census) | {"warnings": list(_warnings(run, run.census))}
        report["in_outbox"] = _in_outbox(run, run.census)
        if run_ids := run.census.evidence.ledger.first_run_ids:
            for each in (each for name in _BY_TICK for each in report[name] if each["tick"] in run_ids):
                each["run"] = run_ids[each["tick"]]
    return report


def _counts(census: Census) -> Report:
    served, ledger = census.evidence.served, census.evidence.ledger
    stored = census.evidence.on_disk
    # By number and not by id, since a line in the store need not have one.
    unserved = sum(max(len(records) - len(served.live.get(key, ())), 0) for key, records in stored.items())
    return {
        "namespace_exists": served.exists,
        "http_count": served.count,
        "store_count": sum(map(len, stored.values())),
        "union_count": served.count + unserved,
        "ledger": {
            "rows": ledger.rows,
            "first_tick": ledger.runs[0][0],
            "last_tick": ledger.runs[-1][-1],
            "lines_without_tick": ledger.without_tick,
            "unreadable_lines": [flaw._asdict() for flaw in ledger.unreadable],
        },
    }


def _findings(census: Census) -> Report:
    events, wrong_keys = census.evidence.ledger.ticks, census.wrong_keys
    return {
        "events_ticks": [number for number, _, _ in census.ticks if events.get(number)],
        "present_ticks": [number for number, _, _ in census.ticks if number in census.narrated],
        "never_ran": [tick.number for tick in census.having(Status.NEVER_RAN)],
        "gaps": [
            {"tick": number, "key": key, "wrong_key_for_tick": next(iter(wrong_keys.get(number, ())), None)}
            for number, _, key in census.having(*GAPS)
        ],
        "wrong_key_records_preserved": [
            {"tick": number, "key": key}
            for number in sorted(filter(census.project.covers, wrong_keys))
            for key in wrong_keys[number]
        ],
        "ticks": [{"tick": number, "status": status, "key": key} for number, status, key in census.ticks],
        "false_claims": [
            {"tick": claim.tick, "line": claim.line, "field": claim.field, "claimed": claim.value}
            for claim in false_claims(census)
        ],
    }


def _families(families: list[Coverage]) -> Report:
    def described(each: Coverage) -> Report:
        numbers = each.numbers or each.named
        found = {"count": len(each.numbers), "first": min(numbers), "last": max(numbers)}
        if not (each.is_accepted and each.numbers):
            found |= {"covers": len(each.ticks), "named": len(each.named)}
        return {"family": str(each.family), "accepted": each.is_accepted, **found}

    # A family that counts for some ticks alone is listed twice.
    covers = Counter[str]()
    for each in families:
        covers[str(each.family)] += len(each.ticks)
    return {
        "key_families": list(map(described, families)),
        "coverage": {"ticks": families[0].of, "families": covers} if families else None,
    }


def _in_outbox(run: Run, census: Census) -> list[Report]:
    """The real narrations that wait for an operator."""
    waiting = {tick for tick, why in run.plan.left.items() if why is Left.KEPT}
    waiting |= {tick.number for tick in census.having(Status.QUEUED)} - run.plan.resumed.keys()
    return [
        {
            "tick": tick,
            "key": entry.key,
            "entry": entry.id,
            "state": "lost" if entry.state is State.CONFIRMED else entry.state.value,
            "command": command_for(entry, census.evidence.outbox),
        }
        for tick, entry in sorted(census.kept.items())
        if tick in waiting and not entry.is_open
    ]


def _warnings(run: Run, census: Census) -> Iterator[str]:
    evidence, namespace = census.evidence, census.project.namespace
    yield from evidence.warnings
    yield from ledger_warnings(census)
    if census.doubt:
        yield census.doubt.message
    if not evidence.served.exists and not run.written:
        yield f"DuckBrain has no namespace {namespace!r}"
    if stored := evidence.stored:
        for name, (line, cause) in stored.torn[:_MOST_TORN]:
            yield f"{stored.folder / name}: line {line} {cause}"
        if more := len(stored.torn[_MOST_TORN:]):
            yield f"the store has {counted(more, 'more such line')}"
    for status, what in (
        (Status.DUPLICATED, "several records under one key"),
        (Status.STORE_ONLY, "on disk, but not served by DuckBrain"),
    ):
        if ticks := census.having(status):
            yield f"{what}: tick {spans(tick.number for tick in ticks)}"
    queued = {tick.key: tick.number for tick in census.having(Status.QUEUED)}
    done = {each.key for each in run.written}
    for entry in evidence.unfinished:
        if entry.key in queued and entry.key not in done:
            cause = f": {entry.cause}" if entry.cause else ""
            yield f"tick {queued[entry.key]} is entry {entry.id} of the outbox, {entry.state}{cause}"
    for why in dict.fromkeys(run.plan.left.values()):
        left = spans(tick for tick, each in run.plan.left.items() if each == why)
        yield f"tick {left} is not backfilled: {why}"
    left_out = Counter(pair for each in run.plan.backfills for pair in each.left_out.items())
    for reason in dict.fromkeys(reason for _, reason in left_out):
        names = ", ".join(f"{name!r} ({count:,})" for (name, why), count in left_out.items() if why == reason)
        yield f"attributes left out of backfills, since {reason}: {names}; --all-attributes sends them"
    if overtaken := [each.tick for each in run.written if not (each.memory_id or each.error)]:
        yield f"another writer got there first: tick {spans(overtaken)}"
