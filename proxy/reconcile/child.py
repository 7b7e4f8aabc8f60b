"""The watch's heavy work, and the process of its own in which each piece of it runs.

On a thread, parsing a large ledger or listing would hold Python's lock, and live writes would wait for it.
A process also gives its memory back, and can be ended at any moment. It talks to nobody but the proxy,
which makes its reads for it, so that they keep to the rate limit. It writes nothing.

    found = await child.run(partial(child.inspect, inputs, [7]), get)
"""

import asyncio
import hashlib
import os
import pickle
import stat
import sys
import traceback
from asyncio.subprocess import DEVNULL, PIPE
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, Self, TypeVar

from outbox.entry import State
from outbox.watched import Lasting, Watched
from proxy.duckbrain.failures import NoVerdict, or_no_verdict
from proxy.duckbrain.files import Row
from proxy.duckbrain.reads import Get, Reads
from proxy.duckbrain.replies import Record, Reply
from proxy.reconcile.census import Census, KeysInDoubt, Tick, TickStatus, take_census
from proxy.reconcile.evidence import LocalOutbox, Moment, NamespaceReader, TickEvidence, ledger_for
from proxy.reconcile.keys import Family, highest_narrated, spans
from proxy.reconcile.ledger import LONGEST_JUMP, STANDARD_INPUT, Ledger, detail_of
from proxy.reconcile.plan import Backfill, Left, Narration, make_plan, refusal, why_left
from proxy.reconcile.project import Filling, Project
from proxy.reconcile.tally import Tally, note_of

T = TypeVar("T")
# Equal for a file that has not been touched in between. None for one that is not there.
Stamp = tuple[int, ...] | None

_EVENTS = 50
_RECORDS = 10
_HEAD = 8
_LONGEST_SILENCE = 300.0


class CensusInputs(NamedTuple):
    project: Project
    outbox: Path
    filling: Filling
    # What no message may repeat.
    hide: list[str]
    # The folders that may be the store, if the project is given none.
    stores: Sequence[Path]


def stamp_of(path: Path) -> Stamp:
    with suppress(OSError):
        file = path.stat()
        return (file.st_mode, file.st_ino, file.st_size, file.st_mtime_ns, file.st_ctime_ns)
    return None


def _ledger_stamp(project: Project) -> Stamp:
    """Raises `NoVerdict` for a ledger that cannot be read again and again."""
    if project.events is None:
        raise NoVerdict("its [[project]] has no `events`, the path of its ledger")
    stamp = stamp_of(project.events)
    if project.events == STANDARD_INPUT or (stamp and not stat.S_ISREG(stamp[0])):
        raise NoVerdict(f"the ledger {project.events} is not a plain file, so it cannot be watched")
    return stamp


async def _gather(inputs: CensusInputs, get: Get) -> TickEvidence:
    project, outbox = inputs.project, LocalOutbox(inputs.outbox)
    reads = Reads(get, project.namespace, hide=inputs.hide, emptied=outbox.emptied(project.namespace))
    return await NamespaceReader([project]).evidence(project, reads, outbox, inputs.stores, lambda _: None)


# A round's census


class LedgerKeys(NamedTuple):
    """What a ledger adds to the judgement of a key."""

    named: frozenset[str] = frozenset()
    # A higher number in a tick's place is a date or the like.
    highest_tick: int | None = None

    @classmethod
    def of(cls, ledger: Ledger) -> Self:
        named = frozenset(key for keys in ledger.named_keys.values() for key in keys)
        return cls(named, ledger.last_number + LONGEST_JUMP)


class RoundCensus(NamedTuple):
    tally: Tally
    # The backfills to write next, in their order, and why some overdue gaps get none.
    planned: list[Narration]
    left: str | None
    namespace_exists: bool
    # The ledger's, from before it was read.
    stamp: Stamp
    ledger_keys: LedgerKeys
    # The highest narrated tick of each accepted family.
    highest: dict[Family, int]


async def take(
    inputs: CensusInputs,
    earlier: Watched,
    lasting: list[Lasting],
    began: Moment,
    plans: int,
    failed: Sequence[int],
    get: Get,
) -> RoundCensus:
    """It plans `plans` backfills, oldest gap first. Those of the `failed` ticks come last, in that order."""
    stamp = _ledger_stamp(inputs.project)
    census = take_census(inputs.project, await _gather(inputs, get))
    tally, keys = Tally(census, earlier, lasting, began), LedgerKeys.of(census.evidence.ledger)

    ticks = {gap.tick: Tick(gap.tick, TickStatus(gap.status), gap.key) for gap in tally.gaps.values()}
    # A backfill would supersede a narration that the outbox has, or else undo its removal.
    left = {
        number: Left.KEPT if number in census.kept else why_left(tick, census, inputs.filling)
        for number, tick in ticks.items()
        if plans or number in census.elsewhere
    }
    turn = {tick: place for place, tick in enumerate(failed, start=1)}
    wanted = [number for number in ticks if not left.get(number)]
    chosen = sorted(wanted, key=lambda tick: (turn.get(tick, 0), tally.gaps[tick].since, tick))[:plans]
    backfills = make_plan(replace(census, ticks=[ticks[each] for each in chosen]), inputs.filling).backfills
    return RoundCensus(
        tally,
        [each.narration for each in sorted(backfills, key=lambda each: chosen.index(each.tick))],
        _in_words({tick: why for tick, why in left.items() if why and tally.gaps[tick].is_overdue}, tally),
        census.evidence.served.exists,
        stamp,
        keys,
        highest_narrated(census.filings.values(), up_to=keys.highest_tick or 0),
    )


def _in_words(left: dict[int, str], tally: Tally) -> str | None:
    if not left:
        return None
    if lost := spans(
        tick for tick in left if tick in tally.kept and tally.kept[tick].state is State.CONFIRMED
    ):
        return (
            f"the outbox has confirmed narrations that DuckBrain no longer has ({lost}), "
            "so the watch leaves them; `recover --apply` restores those that were not removed on purpose"
        )
    first = next(iter(left.values()))
    said = f"tick {spans(tick for tick, why in left.items() if why == first)} is not backfilled: {first}"
    return f"{said}, which `outbox retry` sends" if first is Left.KEPT else said


# A closer look at some ticks, for the page


class Inspection(NamedTuple):
    """All that is known of one tick, with the backfill that `reconcile --apply` would write."""

    number: int
    # The first of its board events, each with its detail unwrapped, and the number of all.
    events: Sequence[Row] = ()
    event_count: int | None = None
    run_id: str | None = None
    no_verdict: str | None = None
    # None if there is no verdict, or the census has no such tick.
    status: str | None = None
    key: str | None = None
    # The keys that count for it and for no other tick, and those that do not count but have a record of it.
    own_keys: Sequence[str] = ()
    other_keys: Sequence[str] = ()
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


async def read_events(project: Project, tick: int, _: Get) -> Inspection:
    """The ledger's side alone, which does not wait for DuckBrain."""
    _ledger_stamp(project)
    with or_no_verdict():
        return _from_ledger(ledger_for(project), tick)


async def inspect(inputs: CensusInputs, ticks: Sequence[int], get: Get) -> list[Inspection]:
    _ledger_stamp(inputs.project)
    evidence = await _gather(inputs, get)
    try:
        census = take_census(inputs.project, evidence)
    except KeysInDoubt as doubt:
        return [_in_doubt(evidence, doubt, number) for number in ticks]
    by_number = {tick.number: tick for tick in census.ticks}
    return [
        _from_census(census, by_number[number], inputs.filling)
        if number in by_number
        else _from_ledger(evidence.ledger, number)
        for number in ticks
    ]


def _from_ledger(ledger: Ledger, number: int) -> Inspection:
    rows = ledger.events(number)
    return Inspection(
        number, list(map(_unwrapped, rows[:_EVENTS])), len(rows), ledger.first_run_ids.get(number)
    )


def _unwrapped(row: Row) -> Row:
    if not isinstance(detail := detail_of(row), dict):
        return row | {"detail": detail} if "detail" in row else row
    others = {name: value for name, value in row.items() if name != "detail"}
    return others | {f"detail.{name}": value for name, value in detail.items()}


def _in_doubt(evidence: TickEvidence, doubt: KeysInDoubt, number: int) -> Inspection:
    found = _from_ledger(evidence.ledger, number)
    families = (each.family for each in doubt.families if not each.is_accepted)
    keys = (family.key((found.run_id or "") if family.is_run else number) for family in families)
    other_keys = [key for key in dict.fromkeys(keys) if key in evidence.keys]
    return found._replace(no_verdict=str(doubt), other_keys=other_keys, records=_under(other_keys, evidence))


def _from_census(census: Census, tick: Tick, filling: Filling) -> Inspection:
    number, evidence, by_time = tick.number, census.evidence, census.by_time
    own_keys = list(dict.fromkeys([*([] if by_time else [tick.key]), *census.keys_of(number)]))
    other_keys = [key for key in note_of(census, tick).other_keys if key not in own_keys]
    records = _under([*own_keys, *other_keys], evidence)
    if by_time and tick.key not in own_keys:  # that key may have a record of every tick
        timed = _under([tick.key], evidence)
        records += (each for each in timed if by_time.timeline.tick_at(each.time or 0) == number)
    found = _from_ledger(evidence.ledger, number)._replace(
        status=tick.status.value,
        key=tick.key,
        own_keys=own_keys,
        other_keys=other_keys,
        records=records[-_RECORDS:],
        kept=census.kept[number].id if number in census.kept else None,
    )
    try:
        plan = make_plan(replace(census, ticks=[tick]), filling)
    except NoVerdict as error:
        return found._replace(not_filled=str(error))
    why = plan.left.get(number) or refusal(census, plan, filling)
    return found._replace(backfill=next(iter(plan.backfills), None), not_filled=why and str(why))


def _under(keys: Sequence[str], evidence: TickEvidence) -> list[Record]:
    return [each for key in keys for each in evidence.served.live.get(key) or evidence.on_disk.get(key, [])]


# The process. The proxy sends it the work, and then a reply for each read. It sends pairs, whose first member
# says what the second is: "read", and at last "result" or "failure".


async def run(work: Callable[[Get], Awaitable[T]], get: Get) -> T:
    """`work` must be one that `pickle` takes. Raises `NoVerdict`."""
    # The proxy's own code, wherever it was started from, and none of its settings, since some are secret.
    environment = {name: value for name, value in os.environ.items() if not name.startswith("DUCKBRAIN_")}
    try:
        child = await asyncio.create_subprocess_exec(
            *(sys.executable, "-P", "-c", f"from {__name__} import main; main()"),
            env=environment | {"PYTHONPATH": os.pathsep.join(sys.path)},
            stdin=PIPE,
            stdout=PIPE,
            stderr=DEVNULL,
            process_group=0,  # Ctrl-C is for the proxy, which then ends this
        )
    except OSError as error:
        raise NoVerdict(f"the process that takes the census cannot be started: {error.strerror}") from None
    assert child.stdin is not None
    assert child.stdout is not None
    try:
        message: object = work
        while True:
            async with asyncio.timeout(_LONGEST_SILENCE):
                child.stdin.write(_framed(message))
                size = int.from_bytes(await child.stdout.readexactly(_HEAD))
                kind, value = pickle.loads(await child.stdout.readexactly(size))
            if kind == "failure":
                raise NoVerdict(value)
            if kind == "result":
                result: T = value
                return result
            with or_no_verdict():
                reply = await get(*value)
            message = Reply(reply.status, reply.headers, reply.body, reply.at)
    except asyncio.IncompleteReadError:
        raise NoVerdict("the process that takes the census has died; it may be out of memory") from None
    except TimeoutError:
        raise NoVerdict("the census is stuck; check the disks of the ledger and the store") from None
    finally:
        with suppress(ProcessLookupError):
            child.kill()
        child.stdin.close()
        await child.communicate()


def main() -> None:
    async def get(target: str, max_bytes: int) -> Any:
        _send("read", (target, max_bytes))
        return _receive()

    with suppress(OSError):
        os.nice(10)  # on a busy machine, live writes get the processor first
    work = _receive()
    try:
        _send("result", asyncio.run(work(get)))
    except NoVerdict as error:
        _send("failure", str(error))
    except Exception as error:  # its type and place only, since its message can quote a record
        place = traceback.extract_tb(error.__traceback__)[-1]
        _send("failure", f"the census failed with {type(error).__name__} at {place.filename}:{place.lineno}")
    sys.stdin.buffer.read()  # the proxy ends this process, and so never signals one that has gone


def _framed(message: object) -> bytes:
    data = pickle.dumps(message)
    return len(data).to_bytes(_HEAD) + data


def _send(kind: str, value: object) -> None:
    sys.stdout.buffer.write(_framed((kind, value)))
    sys.stdout.buffer.flush()


def _receive() -> Any:
    return pickle.loads(sys.stdin.buffer.read(int.from_bytes(sys.stdin.buffer.read(_HEAD))))
