"""Where a ledger or its header shows work that a census does not cover, or contradicts itself. No I/O."""

from collections.abc import Iterator

from proxy.duckbrain.jsonl import loads
from proxy.health.words import counted
from proxy.reconcile import events
from proxy.reconcile.census import Census, Status
from proxy.reconcile.ledger import Ledger
from proxy.reconcile.runids import identity, run_number
from proxy.reconcile.spans import spans

# Times in one ledger can differ by most of a day through their zones alone.
_DAY = 86400


def ledger_warnings(census: Census) -> Iterator[str]:
    ledger = census.evidence.ledger
    for cause in dict.fromkeys(flaw.cause for flaw in ledger.unreadable):
        yield f"ledger line {spans(flaw.line for flaw in ledger.unreadable if flaw.cause == cause)} {cause}"
    yield from _about_the_header(census, ledger)
    yield from _not_covered(census, ledger)
    yield from _contradictions(census, ledger)


def _about_the_header(census: Census, ledger: Ledger) -> Iterator[str]:
    if ledger.header is None:
        return
    (namespace, total), last = ledger.header, ledger.last_number
    if namespace not in (None, census.project.namespace):
        yield f"the ledger's header names another namespace, {namespace!r}"
    if not total and (in_flight := census.having(Status.IN_FLIGHT)) and not ledger.times(in_flight[0].number):
        tick = in_flight[0].number
        yield f"no ticks_total could be read from the ledger's header, so tick {tick} counts as in flight"
    # Runs without a number may be counted in the total, or not.
    ran = last + len({row.run_id for row in ledger.run_rows if row.tick is None})
    if total > ran:
        yield f"the header counts {counted(total, 'tick')}, so the last {total - ran:,} are not in the ledger"
    elif 0 < total < last - 1:
        yield f"the header counts {counted(total, 'tick')}, but the ledger goes on to tick {last}"
    first = ledger.numbered[0][0] if ledger.numbered else 0
    if total and first > census.project.from_tick and not census.project.ticks:
        yield f"not judged: ticks before {first}, which the ledger lacks; --from-tick {first} accepts that"
    if ledger.last_tick_at and (times := _times(ledger, max(ledger.ticks))):
        times += [events.seconds(at) for row in ledger.later_runs if (at := events.time_of(loads(row.raw)))]
        if events.seconds(ledger.last_tick_at) > max(times) + _DAY:
            yield f"the header has a tick on {ledger.last_tick_at:%Y-%m-%d}, later than any in the ledger"


def _not_covered(census: Census, ledger: Ledger) -> Iterator[str]:
    if not any(ledger.ticks.values()):
        yield "no row of the ledger is a board event, so every tick counts as never run"
    elif idle := [tick.number for tick in census.having(Status.NEVER_RAN) if tick.number in ledger.ticks]:
        yield f"tick {spans(idle)} counts as never run, though it has rows: none of them is a board event"
    for before, after in zip(ledger.numbered, ledger.numbered[1:], strict=False):
        yield f"the ledger jumps from tick {before[-1]} to {after[0]}; the numbers between are not judged"
    first, last = ledger.runs[0][0], ledger.runs[-1][-1]
    if any(span[0] < first or span[-1] > last for span in census.project.ticks):
        yield f"--ticks reaches beyond the ledger's ticks, {first}-{last}; only those are judged"
    if not ledger.run_ids and (rows := [row for row in ledger.run_rows if row.tick is None]):
        yield (
            f"not judged: {counted(len({row.run_id for row in rows}), 'run')} with no tick number, such as "
            f"{rows[-1].run_id} (line {spans(dict.fromkeys(row.line for row in rows))}); "
            "a key template with {run} counts them"
        )
    if ledger.unplaced:
        lines = spans(dict.fromkeys(ledger.unplaced))
        yield f"not judged: {counted(len(ledger.unplaced), 'row')} with no tick and no run id (line {lines})"
    if census.by_time:
        if untimed := sorted(filter(census.project.covers, census.by_time.untimed - census.narrated)):
            yield f"not judged: tick {spans(untimed)}, since no time can be read from its rows"
        if zone := census.by_time.inferred_zone:
            yield f"the records show that the ledger has local times, in {zone}; --timezone settles that"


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
            "shares its run id with another",
        ),
        (apart, "has rows that lie days apart, so its number may have been used again"),
        (misnamed, "claims the key of another tick"),
    ):
        if covered := sorted(filter(census.project.covers, set(ticks))):
            yield f"tick {spans(covered)} {what}"


def _times(ledger: Ledger, tick: int) -> list[float]:
    return [events.seconds(at) for at in map(events.time_of, ledger.events(tick)) if at]
