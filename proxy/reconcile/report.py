"""Makes the JSON report of a run. No I/O.

It is the only report: the terminal's text and the Python API's result are both made from it. Its statuses are
those found before any write, and its verdict is the one after. Whatever a census passed over or found
contradictory is among its warnings, so that a VERIFIED hides nothing.
"""

import shlex
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from outbox.entry import Entry, State
from proxy.duckbrain.files import loads
from proxy.reconcile.census import GAPS, Census, TickStatus, false_claims
from proxy.reconcile.families import Coverage
from proxy.reconcile.keys import identity, run_number, spans
from proxy.reconcile.ledger import Ledger, seconds, time_of
from proxy.reconcile.plan import WITH_A_KEY, Left, arguments_for
from proxy.reconcile.run import Run
from proxy.text import counted

Report = dict[str, Any]

_PREVIEW = 200
_MOST_TORN = 20
# Times in one ledger can differ by most of a day through their zones alone.
_DAY = 86400
_BY_TICK = ("ticks", "gaps", "planned", "backfilled", "failed", "in_outbox")
_LISTS = (
    *("events_ticks", "present_ticks", "never_ran", "gaps", "wrong_key_records_preserved"),
    *("ticks", "false_claims", "in_outbox", "warnings"),
)


def make_report(run: Run, *, flags: Sequence[str], has_key: bool = False, strict: bool = False) -> Report:
    """The commands that it advises end in `flags`, which lead them to this outbox.

    `has_key` says that the config file gives them an API key.
    """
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
        report["in_outbox"] = _in_outbox(run, run.census, flags, has_key)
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
            "first_tick": ledger.bounds[0],
            "last_tick": ledger.bounds[1],
            "lines_without_tick": ledger.without_tick,
            "unreadable_lines": [flaw._asdict() for flaw in ledger.unreadable],
        },
    }


def _findings(census: Census) -> Report:
    events, wrong_keys = census.evidence.ledger.ticks, census.wrong_keys
    return {
        "events_ticks": [number for number, _, _ in census.ticks if events.get(number)],
        "present_ticks": [number for number, _, _ in census.ticks if number in census.narrated],
        "never_ran": [tick.number for tick in census.having(TickStatus.NEVER_RAN)],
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


def _in_outbox(run: Run, census: Census, flags: Sequence[str], has_key: bool) -> list[Report]:
    """The real narrations that wait for an operator."""
    waiting = {tick for tick, why in run.plan.left.items() if why is Left.KEPT}
    waiting |= {tick.number for tick in census.having(TickStatus.QUEUED)} - run.plan.resumed.keys()
    return [
        {
            "tick": tick,
            "key": entry.key,
            "entry": entry.id,
            "state": "lost" if entry.state is State.CONFIRMED else entry.state.value,
            "command": shlex.join(["duckbrain-proxy", *_sending(entry, has_key), *flags]),
        }
        for tick, entry in sorted(census.kept.items())
        if tick in waiting and not entry.is_open
    ]


def _sending(entry: Entry, has_key: bool) -> tuple[str, ...]:
    """Only `recover` takes its key from the config file. `outbox retry` lends none unless it is told to."""
    needs_a_key = entry.state is State.CONFIRMED and entry.credential_id and not has_key
    return arguments_for([entry]) + (WITH_A_KEY if needs_a_key else ())


def _warnings(run: Run, census: Census) -> Iterator[str]:
    evidence, namespace = census.evidence, census.project.namespace
    yield from evidence.warnings
    ledger = evidence.ledger
    for cause in dict.fromkeys(flaw.cause for flaw in ledger.unreadable):
        yield f"ledger line {spans(flaw.line for flaw in ledger.unreadable if flaw.cause == cause)} {cause}"
    yield from _about_the_header(census, ledger)
    yield from _not_covered(census, ledger)
    yield from _contradictions(census, ledger)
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
        (TickStatus.DUPLICATED, "several records under one key"),
        (TickStatus.STORE_ONLY, "on disk, but not served by DuckBrain"),
    ):
        if ticks := census.having(status):
            yield f"{what}: tick {spans(tick.number for tick in ticks)}"
    queued = {tick.key: tick.number for tick in census.having(TickStatus.QUEUED)}
    done = {each.key for each in run.written}
    for entry in evidence.unfinished:
        if entry.key in queued and entry.key not in done:
            cause = f": {entry.cause}" if entry.cause else ""
            yield f"tick {queued[entry.key]} waits in the outbox as entry {entry.id}, {entry.state}{cause}"
    for why in dict.fromkeys(run.plan.left.values()):
        left = spans(tick for tick, each in run.plan.left.items() if each == why)
        yield f"tick {left} is not backfilled: {why}"
    left_out = Counter(pair for each in run.plan.backfills for pair in each.left_out.items())
    for reason in dict.fromkeys(reason for _, reason in left_out):
        names = ", ".join(f"{name!r} ({count:,})" for (name, why), count in left_out.items() if why == reason)
        yield f"attributes left out of backfills, since {reason}: {names}; --all-attributes sends them"
    if overtaken := [each.tick for each in run.written if not (each.memory_id or each.error)]:
        yield f"tick {spans(overtaken)} needed no backfill after all: another writer got there first"


def _about_the_header(census: Census, ledger: Ledger) -> Iterator[str]:
    if ledger.header is None:
        return
    (namespace, total, _, last_tick_at), last = ledger.header, ledger.last_number
    if namespace not in (None, census.project.namespace):
        yield f"the ledger's board.jsonl names another namespace, {namespace!r}"
    if (
        not total
        and (in_flight := census.having(TickStatus.IN_FLIGHT))
        and not ledger.times(in_flight[0].number)
    ):
        tick = in_flight[0].number
        yield f"tick {tick} may still be running: its rows have no time, and board.jsonl has no ticks_total"
    # Runs without a number may be counted in the total, or not.
    ran = last + len({row.run_id for row in ledger.run_rows if row.tick is None})
    if total > ran:
        yield f"board.jsonl counts {counted(total, 'tick')}, so the ledger lacks the last {total - ran:,}"
    elif 0 < total < last - 1:
        yield f"board.jsonl counts {counted(total, 'tick')}, but the ledger goes on to tick {last}"
    first = ledger.numbered[0][0] if ledger.numbered else 0
    if total and first > census.project.from_tick and not census.project.ticks:
        yield f"not judged: ticks before {first}, which the ledger lacks; --from-tick {first} skips them"
    if last_tick_at and (times := _times(ledger, max(ledger.ticks))):
        times += [seconds(at) for row in ledger.later_runs if (at := time_of(loads(row.raw)))]
        if seconds(last_tick_at) > max(times) + _DAY:
            yield f"board.jsonl has a tick on {last_tick_at:%Y-%m-%d}, later than any in the ledger"


def _not_covered(census: Census, ledger: Ledger) -> Iterator[str]:
    if not any(ledger.ticks.values()):
        yield "no row of the ledger is an event of the task board, so every tick counts as never run"
    elif idle := [tick.number for tick in census.having(TickStatus.NEVER_RAN) if tick.number in ledger.ticks]:
        yield f"tick {spans(idle)} counts as never run, since its rows have no event_type or task_id"
    for before, after in zip(ledger.numbered, ledger.numbered[1:], strict=False):
        yield f"the ledger jumps from tick {before[-1]} to {after[0]}; the numbers between are not judged"
    first, last = ledger.bounds
    if any(span[0] < first or span[-1] > last for span in census.project.ticks):
        yield f"--ticks reaches beyond the ledger's ticks, {first}-{last}; only those are judged"
    if not ledger.run_ids and (rows := [row for row in ledger.run_rows if row.tick is None]):
        yield (
            f"not judged: {counted(len({row.run_id for row in rows}), 'run')} with no tick number, such as "
            f"{rows[-1].run_id} (line {spans(dict.fromkeys(row.line for row in rows))}); "
            "to judge them, give a --key-template with {run}"
        )
    if ledger.unplaced:
        lines = spans(dict.fromkeys(ledger.unplaced))
        yield f"not judged: {counted(len(ledger.unplaced), 'row')} with no tick and no run id (line {lines})"
    if census.by_time:
        if untimed := sorted(filter(census.project.covers, census.by_time.untimed - census.narrated)):
            yield f"not judged: tick {spans(untimed)}, since no time can be read from its rows"
        if zone := census.by_time.inferred_zone:
            yield f"some of the ledger's times were read as {zone}, which fits best; --timezone sets the zone"


def _contradictions(census: Census, ledger: Ledger) -> Iterator[str]:
    if ledger.disputed:
        yield f"ledger line {spans(dict.fromkeys(ledger.disputed))} gives two tick numbers; the first counts"
    numbers: dict[tuple[int, str], set[int]] = {}
    runs: dict[int, set[int]] = {}
    for _, _, run_id, tick in ledger.run_rows:
        if tick:
            numbers.setdefault(identity(run_id), set()).add(tick)
            runs.setdefault(tick, set()).add(run_number(run_id))
    apart = (tick for tick in ledger.interrupted if (at := _times(ledger, tick)) and max(at) - min(at) > _DAY)
    misnamed = (
        claim.tick
        for claim in ledger.claims
        if not claim.is_id and (filing := census.policy.locate(claim.value)) and filing.tick != claim.tick
    )
    for ticks, what in (
        ((tick for tick, each in runs.items() if len(each) > 1), "has several run ids"),
        (
            (tick for each in numbers.values() if len(each) > 1 for tick in each),
            "shares its run id with another tick",
        ),
        (apart, "has rows that lie days apart, so its number may have been used again"),
        (misnamed, "is said in the ledger to be narrated under another tick's key"),
    ):
        if covered := sorted(filter(census.project.covers, set(ticks))):
            yield f"tick {spans(covered)} {what}"


def _times(ledger: Ledger, tick: int) -> list[float]:
    return [seconds(at) for at in map(time_of, ledger.events(tick)) if at]
