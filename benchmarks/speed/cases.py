"""The cases. Each gives its findings: medians of rounds in which the proxy and its baseline alternate."""

import shutil
import time
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import median
from tempfile import mkdtemp
from typing import NamedTuple

from benchmarks.speed import load
from benchmarks.speed.processes import Process, duckbrain, peer, proxy
from outbox.edits import Edits
from outbox.entry import Request
from outbox.store import Database
from proxy.duckbrain.parsed import ParsedWrite
from proxy.engine.interface import WriteOptions
from proxy.engine.repeats import draft_of
from proxy.testing import Brain

_OPEN = ("pending", "unknown", "posted")
_NAMESPACE = "bench"
_NARRATION = 300
_WRITERS = 16
_ONE_FAMILY = ("/tick/",)
_TWO_FAMILIES = ("/tick/", "/status/")
_UNRELATED = tuple(f"/{letter}-project/" for letter in "abcdefghijklmnop")


class Finding(NamedTuple):
    what: str
    measured: str
    # None for a figure that only explains the one before it.
    target: str | None = None
    is_met: bool = True


class Layout(NamedTuple):
    records: int
    # Otherwise as DuckBrain leaves them: a thousand in one file, and then a file each.
    in_one_file: bool = False

    def __str__(self) -> str:
        return f"{self.records:,} records in {'one file' if self.in_one_file else 'many files'}"

    def make(self, folder: Path) -> None:
        brain = Brain(folder.parent)
        for number in range(self.records):
            brain.seed(folder.name, f"/tick/{number}", "all gates pass".ljust(_NARRATION, "."))
        if self.in_one_file:
            files = sorted(folder.rglob("*.jsonl"))
            lines = b"".join(file.read_bytes() for file in files)
            for file in files:
                file.unlink()
            # Not as `current.jsonl`, which DuckBrain rereads at each POST. That would slow the baseline.
            files[0].with_name("0001.jsonl").write_bytes(lines)


@dataclass
class Bench:
    scratch: Path
    rounds: int
    # What starts a real DuckBrain. Without it, the stand-in serves.
    command: str | None

    def outbox(self) -> Path:
        return self.scratch / f"{uuid.uuid4().hex}.db"

    def medians(self, *measures: Callable[[], tuple[float, ...]]) -> list[tuple[float, ...]]:
        rounds = [[measure() for measure in measures] for _ in range(self.rounds)]
        return [tuple(map(median, zip(*each, strict=True))) for each in zip(*rounds, strict=True)]

    @contextmanager
    def upstream(self, layout: Layout) -> Iterator[str]:
        """The URL of a DuckBrain that has these records. Each is a new one, since it slows as it serves."""
        template, folder = self.scratch / "templates" / str(hash(layout)), Path(mkdtemp(dir=self.scratch))
        if not template.exists():
            layout.make(template)
        shutil.copytree(template, folder / "namespaces" / _NAMESPACE)
        with ExitStack() as stack:
            stack.callback(shutil.rmtree, folder, ignore_errors=True)
            if self.command:
                url = stack.enter_context(duckbrain(self.command, folder))
            else:
                url = stack.enter_context(peer("stand_in", folder / "namespaces")).url
            warm_up = load.numbered_from(400_000, load.write_and_check(_NAMESPACE, size=_NARRATION))
            load.run(url, warm_up, callers=1, jobs=2)
            yield url


def _ratio(what: str, ours: float, theirs: float, *, at_least: float) -> Finding:
    measured = f"{ours:,.1f}/s against {theirs:,.1f}/s: {ours / theirs:.2f} times"
    return Finding(what, measured, f"{at_least:g} times" if at_least else None, ours / theirs >= at_least)


def _rate(url: str, job: load.Job, jobs: int) -> float:
    """Writes a second, after one by each writer to open its connection."""
    load.run(url, job, callers=_WRITERS, jobs=_WRITERS)
    return load.run(url, load.numbered_from(_WRITERS, job), callers=_WRITERS, jobs=jobs).per_second


def _direct(bench: Bench, layout: Layout, jobs: int, *, checks: bool) -> tuple[float, ...]:
    """A POST, or a check by hand, costs the same whatever the keys."""
    with bench.upstream(layout) as url:
        return (
            _rate(url, (load.write_and_check if checks else load.write)(_NAMESPACE, size=_NARRATION), jobs),
        )


def _by_proxy(bench: Bench, layout: Layout, jobs: int, prefixes: Sequence[str]) -> tuple[float, ...]:
    """Writes a second, the reads for each write, and the 503s among the answers."""
    with bench.upstream(layout) as url, proxy(url, bench.outbox()) as ours:
        job, unconfirmed = load.write_until_confirmed(_NAMESPACE, size=_NARRATION, prefixes=prefixes)
        rate = _rate(ours.url, job, jobs)
        return rate, ours.metric("upstream_requests_total", "GET") / (jobs + _WRITERS), len(unconfirmed)


def writers(bench: Bench) -> Iterator[Finding]:
    for layout, share in ((Layout(1000, in_one_file=True), 0.7), (Layout(10_000, in_one_file=True), 0.55)):
        bare, by_hand, ours = bench.medians(
            partial(_direct, bench, layout, 320, checks=False),
            partial(_direct, bench, layout, 48, checks=True),  # fewer writes, or a round would take minutes
            partial(_by_proxy, bench, layout, 320, _TWO_FAMILIES),
        )
        yield _ratio(f"{layout.records:,} records, against bare POSTs", ours[0], bare[0], at_least=share)
        yield _ratio("  against by hand", ours[0], by_hand[0], at_least=1)
        yield Finding("  reads for each write", f"{ours[1]:.2f}")


def _with_mixed_keys(bench: Bench, layout: Layout, jobs: int) -> Iterator[Finding]:
    by_hand, one, two, unrelated = bench.medians(
        partial(_direct, bench, layout, _WRITERS, checks=True),
        *(partial(_by_proxy, bench, layout, jobs, keys) for keys in (_ONE_FAMILY, _TWO_FAMILIES, _UNRELATED)),
    )
    yield _ratio(str(layout), one[0], by_hand[0], at_least=1)
    yield _ratio("  two key families against one", two[0], one[0], at_least=0.8)
    yield _ratio("  16 prefixes against by hand", unrelated[0], by_hand[0], at_least=1)
    ways = (one, two, unrelated)
    yield Finding("  reads for each write", ", ".join(f"{each[1]:.2f}" for each in ways))
    yield Finding(f"  503s for {jobs} writes", ", ".join(f"{each[2]:.0f}" for each in ways))


def families(bench: Bench) -> Iterator[Finding]:
    yield from _with_mixed_keys(bench, Layout(2000, in_one_file=True), 320)


def large(bench: Bench) -> Iterator[Finding]:
    yield from _with_mixed_keys(bench, Layout(50_000, in_one_file=True), 64)
    yield from _with_mixed_keys(bench, Layout(10_000), 64)


def single(bench: Bench) -> list[Finding]:
    def measure() -> tuple[float, ...]:
        """The two take turns on one server and namespace, since its own pace varies by more than they do."""
        waits: tuple[list[float], ...] = ([], [])
        with bench.upstream(Layout(100)) as direct, proxy(direct, bench.outbox()) as ours:
            for turn in range(20):
                url, way = (ours.url, load.write) if turn % 2 else (direct, load.write_and_check)
                job = load.numbered_from(20 * turn, way(_NAMESPACE, size=_NARRATION))
                waits[turn % 2].extend(load.run(url, job, callers=1, jobs=20).latencies)
        return tuple(map(median, waits))

    [(theirs, ours)] = bench.medians(measure)
    measured = f"{ours * 1000:.1f} ms against {theirs * 1000:.1f} ms: {ours / theirs:.2f} times"
    return [Finding("one writer, against by hand", measured, "at most 1.15 times", ours <= 1.15 * theirs)]


def _against_minimal(
    bench: Bench, what: str, job: load.Job, *, jobs: int, at_least: float = 0
) -> list[Finding]:
    def measure(is_ours: bool) -> tuple[float, ...]:
        with (
            peer("instant") as upstream,
            proxy(upstream.url, bench.outbox()) if is_ours else peer("minimal", upstream.url) as middle,
        ):
            load.run(middle.url, load.numbered_from(jobs, job), callers=64, jobs=500)  # to warm up
            before = middle.cpu_seconds(), middle.cpu_seconds(of_loop=True)
            done = load.run(middle.url, job, callers=64, jobs=jobs)
            after = middle.cpu_seconds(), middle.cpu_seconds(of_loop=True)
            return done.per_second, *((b - a) / jobs * 1000 for a, b in zip(before, after, strict=True))

    theirs, ours = bench.medians(partial(measure, False), partial(measure, True))
    cost = f"{ours[1]:.2f} ms ({ours[2]:.2f} on the event loop) against {theirs[1]:.2f}"
    return [_ratio(what, ours[0], theirs[0], at_least=at_least), Finding("  CPU for each", cost)]


def instant(bench: Bench) -> list[Finding]:
    """For the CPU that a write costs. Its rate has no target, since no DuckBrain comes near it."""
    job = load.write("bench", size=2048)
    return _against_minimal(bench, "instant upstream, 64 writers, 2 KB", job, jobs=8000)


def passthrough(bench: Bench) -> list[Finding]:
    def job(caller: load.Connection, _: int) -> load.Answer:
        return caller.ask("GET", "/health")

    return _against_minimal(bench, "pass-through GET, 64 clients", job, jobs=20_000, at_least=0.85)


def _with_backlog(bench: Bench, entries: int) -> Path:
    def record(edits: Edits) -> None:
        for number in range(entries):
            headers = (("Content-Type", "application/json"),)
            request = Request(
                "/api/memories?namespace=bench", headers, load.body_of(f"/b/{number}", _NARRATION)
            )
            edits.record(draft_of(ParsedWrite.of(request), WriteOptions(), None, at=time.time()), request)

    database = Database(path := bench.outbox())
    database.commit_one(record)
    database.close()
    return path


def _drain(ours: Process, entries: int, meanwhile: Callable[[], object] = lambda: None) -> None:
    give_up = time.monotonic() + 900
    while ours.metric("entries", *_OPEN) and time.monotonic() < give_up:
        meanwhile()
        time.sleep(0.25)
    if ours.metric("entries", "confirmed") < entries:
        raise RuntimeError("the backlog did not drain")


def throttled(bench: Bench) -> list[Finding]:
    # Low enough that the limit binds, and not the processor. DuckBrain's bucket holds a minute's tokens.
    entries, per_minute = 20_000, 6000

    def measure() -> tuple[float, ...]:
        outbox, live = _with_backlog(bench, entries), list[float]()
        with (
            peer("stand_in", outbox.with_suffix(".store"), per_minute) as upstream,
            proxy(upstream.url, outbox) as ours,
        ):

            def live_write() -> None:  # it raises unless it is confirmed within the deadline
                job = load.write("bench", size=_NARRATION, prefix=f"/live/{len(live)}/")
                live.extend(load.run(ours.url, job, callers=1, jobs=1).latencies)

            started = time.monotonic()
            _drain(ours, entries, live_write)
            allowed = per_minute * (1 + (time.monotonic() - started) / 60)
        return (entries + len(live)) / allowed, max(live)

    [(share, slowest)] = bench.medians(measure)
    return [
        Finding(
            f"draining {entries:,} at {per_minute:,} a minute",
            f"{share:.0%} of the limit on POSTs",
            "90%",
            share >= 0.9,
        ),
        Finding("  the slowest live write meanwhile", f"{slowest:.2f} s", "the deadline, 8 s", slowest < 8),
    ]


def backlog(bench: Bench) -> list[Finding]:
    def measure(entries: int) -> tuple[float, ...]:
        outbox = _with_backlog(bench, entries)
        with peer("instant") as upstream, proxy(upstream.url, outbox) as ours:
            at_start = ours.cpu_seconds()
            _drain(ours, entries)
            return (ours.cpu_seconds() - at_start) / entries * 1000, ours.peak_megabytes, ours.start_seconds

    few, many = bench.medians(partial(measure, 10_000), partial(measure, 100_000))
    cost = f"{many[0]:.2f} ms of CPU an entry against {few[0]:.2f}: {many[0] / few[0]:.2f} times"
    return [
        Finding("a backlog of 100,000 against 10,000", cost, "at most 1.25", many[0] <= 1.25 * few[0]),
        Finding("  peak memory", f"{many[1]:.0f} MB against {few[1]:.0f}", "under 150 MB", many[1] < 150),
        Finding(
            "  ready after",
            f"{many[2]:.2f} s against {few[2]:.2f}",
            "at most 1.25 times",
            many[2] <= 1.25 * few[2],
        ),
    ]


Case = Callable[[Bench], Iterable[Finding]]
# These depend on what a read costs DuckBrain, so their targets are for a real one.
NEED_DUCKBRAIN: tuple[Case, ...] = (writers, families, large, single)
CASES = {case.__name__: case for case in (*NEED_DUCKBRAIN, instant, passthrough, throttled, backlog)}
