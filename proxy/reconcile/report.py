"""A run as the members of its JSON report. No I/O."""

from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import Any

from proxy.health.words import counted
from proxy.reconcile.census import GAPS, Census, Status, false_claims
from proxy.reconcile.keys import Family, Fit
from proxy.reconcile.run import Run

Report = dict[str, Any]

_PREVIEW = 200
_MOST_SPANS = 12
_MOST_TORN = 20
_LISTS = (
    *("events_ticks", "present_ticks", "never_ran", "gaps", "wrong_key_records_preserved"),
    *("ticks", "key_families", "false_claims", "warnings"),
)


def make_report(run: Run, *, strict: bool = False) -> Report:
    """Statuses are those found before any write, and the verdict is the one after."""
    verdict, reason = run.verdict(strict=strict)
    report: Report = {
        "namespace": run.project.namespace,
        "verdict": verdict.value,
        "reason": reason,
        "refused": run.refused,
        **dict.fromkeys(("namespace_exists", "http_count", "store_count", "union_count", "ledger")),
        **{name: [] for name in _LISTS},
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
    return report


def _counts(census: Census) -> Report:
    served, ledger = census.evidence.served, census.evidence.ledger
    stored = census.evidence.stored.live if census.evidence.stored else {}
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
        "key_families": _families(census),
        "false_claims": [
            {"tick": claim.tick, "line": claim.line, "field": claim.field, "claimed": claim.value}
            for claim in false_claims(census)
        ],
    }


def _families(census: Census) -> list[Report]:
    ticks: dict[tuple[Family, bool], list[int]] = {}
    accepted = Fit.ACCEPTED
    for number, family, fit in census.filings.values():
        ticks.setdefault((family, fit is accepted), []).append(number)
    found: list[Report] = [
        {"family": str(family), "accepted": counts, "count": len(each), "first": min(each), "last": max(each)}
        for (family, counts), each in ticks.items()
    ]
    return sorted(found, key=lambda each: (not each["accepted"], -each["count"], each["family"]))


def spans(numbers: Iterable[int]) -> str:
    """Rising numbers as `1, 4-6`, cut short if that is long."""
    runs = [
        [number for _, number in run]
        for _, run in groupby(enumerate(numbers), lambda pair: pair[1] - pair[0])
    ]
    shown = ", ".join(f"{run[0]}-{run[-1]}" if run[1:] else str(run[0]) for run in runs[:_MOST_SPANS])
    more = sum(map(len, runs[_MOST_SPANS:]))
    return f"{shown} and {more:,} more" if more else shown


def _warnings(run: Run, census: Census) -> Iterator[str]:
    evidence, namespace = census.evidence, census.project.namespace
    yield from evidence.warnings
    yield from _ledger_warnings(census)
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
    left_out = Counter(pair for each in run.plan.backfills for pair in each.left_out.items())
    for reason in dict.fromkeys(reason for _, reason in left_out):
        names = ", ".join(f"{name!r} ({count:,})" for (name, why), count in left_out.items() if why == reason)
        yield f"attributes left out of backfills, since {reason}: {names}; --all-attributes sends them"
    if overtaken := [each.tick for each in run.written if not (each.memory_id or each.error)]:
        yield f"another writer got there first: tick {spans(overtaken)}"


def _ledger_warnings(census: Census) -> Iterator[str]:
    ledger, project = census.evidence.ledger, census.project
    for cause in dict.fromkeys(flaw.cause for flaw in ledger.unreadable):
        yield f"ledger line {spans(flaw.line for flaw in ledger.unreadable if flaw.cause == cause)} {cause}"
    if not any(ledger.ticks.values()):
        yield "no row of the ledger is a board event, so every tick counts as never run"
    for before, after in zip(ledger.runs, ledger.runs[1:], strict=False):
        yield f"the ledger jumps from tick {before[-1]} to {after[0]}; the numbers between are not judged"
    if ledger.header and ledger.header.namespace not in (None, project.namespace):
        yield f"the ledger's header names another namespace, {ledger.header.namespace!r}"
    first, last = ledger.runs[0][0], ledger.runs[-1][-1]
    if ledger.header and not ledger.header.ticks_total and census.having(Status.IN_FLIGHT):
        yield f"no ticks_total could be read from the ledger's header, so tick {last} counts as in flight"
    if any(span[0] < first or span[-1] > last for span in project.ticks):
        yield f"--ticks reaches beyond the ledger's ticks, {first}-{last}; only those are judged"
