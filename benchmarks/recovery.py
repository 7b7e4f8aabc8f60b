"""Restores records into a real DuckBrain's store, and copies them from it. Exits 1 if a target is missed.

Every measurement is of a whole process on default settings, with a DuckBrain and a folder of its own.
"""

import argparse
import os
import shutil
import subprocess
import sys
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from itertools import count, islice
from pathlib import Path
from random import Random
from statistics import mean, median
from tempfile import TemporaryDirectory, mkdtemp
from typing import Any, NamedTuple

import orjson

from benchmarks.speed import load
from benchmarks.speed.cases import Finding
from benchmarks.speed.processes import DUCKBRAIN_HELP, NO_LIMIT, duckbrain, proxy
from outbox.entry import Entry, State
from outbox.reader import read_only
from outbox.rows import COLUMNS, Filter
from outbox.store import Database
from proxy.duckbrain.files import as_line, row_of, stored_time
from proxy.duckbrain.replies import time_of

_TEXT = 300
_MOST_MB = 300
# The most that a record may cost at full size, against a quarter of that size.
_LINEAR = 1.25
_SLOWER = 1.2
_DEFAULT_LIMIT = 100
_MONTH = 30 * 86400
_LIVE_GAP = 0.2
# A namespace slows as it grows, so the live writes move on to a new one after so many.
_LIVE_RECORDS = 40
_PATIENCE = 1800


def _served(namespace: str, records: int) -> Iterator[dict[str, Any]]:
    """The same records for the same arguments, oldest first. A tenth are values of one key."""
    random, began = Random(namespace), time.time() // 86400 * 86400 - _MONTH / 2
    for number in range(records):
        yield {
            "id": str(uuid.UUID(int=random.getrandbits(128), version=4)),
            "key": f"/project/{namespace}/tick/{number}" if number % 10 else f"/project/{namespace}/status",
            "domain": "event",
            "content": f"tick {number}: {random.randbytes(_TEXT // 2).hex(' ', 3)}"[:_TEXT],
            "attributes": {"project": namespace, "tick": number, "outcome": "passed"},
            "timestamp": stored_time(began + number),
            "author": "scheduler@example.com",
        }


def _lay_out(folder: Path, records: int, *, singly: int = 0) -> None:
    """One long file, as a consolidation leaves it, and then a file each for the last `singly` records."""
    lines = (as_line(row_of(each)) + b"\n" for each in _served(folder.name, records))
    partition = f"event/{next(_served(folder.name, 1))['timestamp'][:7]}/"
    (folder / partition).mkdir(parents=True)
    (folder / "manifest.json").write_bytes(orjson.dumps({"partitions": [partition]}))
    with (folder / partition / "current.jsonl").open("wb") as file:
        file.writelines(islice(lines, records - singly))
    for number, line in enumerate(lines, start=1):
        (folder / partition / f"{number:04}.jsonl").write_bytes(line)


def _confirm(outbox: Path, namespace: str, records: int) -> None:
    """Entries for those records: in bulk, but through the real schema."""
    numbered = enumerate(_served(namespace, records), start=1)
    with closing(Database(outbox)) as database:
        db = database.connection
        db.execute("BEGIN")
        while batch := list(islice(numbered, 200)):
            values: list[object] = []
            for number, served in batch:
                at = time_of(served["timestamp"]) or 0.0
                entry = Entry(State.POSTED, namespace, served["key"], at, at, number, position=number)
                values += entry._replace(memory_id=served["id"], first_sent_at=at, stored_at=at)
            marks = ", ".join([f"({', '.join('?' * len(Entry._fields))})"] * len(batch))
            db.execute(f"INSERT INTO entries ({COLUMNS}) VALUES {marks}", values)
            bodies = [(number, orjson.dumps(served)) for number, served in batch]
            db.executemany("""INSERT INTO requests VALUES (?, '["/api/memories", []]', ?)""", bodies)
            db.executemany("INSERT INTO receipts VALUES (?, '[201, []]', ?)", bodies)
            db.execute("UPDATE entries SET state = 'confirmed' WHERE id >= ?", [batch[0][0]])
            for entry in database.edits.among([number for number, _ in batch], Filter()):
                database.edits.records.note_confirmed(entry)
        db.execute("COMMIT")


def _megabytes(*paths: Path) -> tuple[float, float]:
    """Of the files' contents, and of the blocks that they take."""
    sizes = [each.stat() for path in paths for each in (path, *path.rglob("*")) if each.is_file()]
    return sum(each.st_size for each in sizes) / 1e6, sum(each.st_blocks for each in sizes) * 512 / 1e6


class Site(NamedTuple):
    """A running DuckBrain, and the place for its proxy's outbox."""

    url: str
    store: Path
    outbox: Path

    def bind(self) -> None:
        with proxy(self.url, self.outbox, "--verify-interval=0"):
            pass

    def recover(self) -> tuple[float, float]:
        """The seconds and the peak megabytes of a `recover --apply` that ends in VERIFIED."""
        command = [sys.executable, "-m", "proxy", "recover", "--apply", "--outbox", str(self.outbox)]
        log, began = self.outbox.with_name("recover.log"), time.monotonic()
        with log.open("wb") as file, subprocess.Popen(command, stdout=file, stderr=file) as process:
            _, status, usage = os.wait4(process.pid, 0)
        if status:
            raise SystemExit(f"recover failed: {log.read_text()[-2000:]}")
        return time.monotonic() - began, usage.ru_maxrss / 1000

    def get(self, target: str) -> Any:
        answers = []

        async def ask(connection: load.Connection, _: int) -> bytes:
            answers.append(await connection.ask("GET", target))
            return answers[0]

        load.run(self.url, ask, callers=1, jobs=1)
        return orjson.loads(answers[0])

    def copied(self) -> int:
        with read_only(self.outbox) as queries:
            checks = [each for each in queries.checks.all() if each.namespace.startswith("space")]
        return sum((each.records or 0) - (each.uncovered or 0) for each in checks)

    def checked_at(self) -> object:
        with read_only(self.outbox) as queries:
            return queries.setting("checked_at")


@dataclass
class Bench:
    scratch: Path
    command: str
    scale: float

    def sized(self, number: int) -> int:
        return max(round(number * self.scale), 1)

    @contextmanager
    def site(self, limit: int = NO_LIMIT) -> Iterator[Site]:
        folder = Path(mkdtemp(dir=self.scratch))
        with duckbrain(self.command, folder, limit) as url:
            yield Site(url, folder / "namespaces", folder / "outbox.db")
        shutil.rmtree(folder, ignore_errors=True)


def _scaling(seconds: Sequence[float], megabytes: float) -> Iterator[Finding]:
    quarter, whole = seconds
    ratio = whole / quarter / 4
    measured = f"{whole:.1f} s against {quarter:.1f} s: {ratio:.2f} times for each record"
    yield Finding("  against a quarter of them", measured, f"at most {_LINEAR}", ratio <= _LINEAR)
    yield Finding("  peak memory", f"{megabytes:.0f} MB", f"under {_MOST_MB} MB", megabytes < _MOST_MB)


def _bare_rate(bench: Bench) -> float:
    """Of 16 writers, each time on a new namespace, after one such run to warm up."""
    with bench.site() as site:
        jobs = [load.write(f"bare{turn}", size=_TEXT) for turn in range(4)]
        for job in jobs:
            load.run(site.url, load.numbered_from(1000, job), callers=1, jobs=1)
        return median([load.run(site.url, job, callers=16, jobs=240).per_second for job in jobs][1:])


def _restore(bench: Bench, records: int, *, as_entries: bool) -> tuple[float, float]:
    with bench.site() as site:
        _lay_out(site.store / "space", records)
        site.bind()
        if as_entries:
            _confirm(site.outbox, "space", records)
        site.recover()  # it finds the store, and copies what no entry wrote
        shutil.rmtree(site.store)
        cost = site.recover()
        lines = {hash(line) for each in site.store.rglob("*.jsonl") for line in each.open("rb")}
        for number, served in enumerate(_served("space", records)):
            if hash(as_line(row_of(served)) + b"\n") not in lines or len(lines) != records:
                raise SystemExit(f"{served['id']} is not in the store as it was, or not alone")
            if number in (0, records // 2, records - 1):
                answer = site.get(f"/api/memories/{served['id']}?namespace=space")
                if (answer["key"], answer["content"]) != (served["key"], served["content"]):
                    raise SystemExit(f"{served['id']} is served as {answer}")
        return cost


def restore(bench: Bench) -> Iterator[Finding]:
    bare, records = _bare_rate(bench), bench.sized(100_000)
    for what, as_entries in (("confirmed entries", True), ("copies", False)):
        quarter, _ = _restore(bench, records // 4, as_entries=as_entries)
        seconds, megabytes = _restore(bench, records, as_entries=as_entries)
        rate = records / seconds
        measured = f"{rate:,.0f}/s against {bare:.0f} bare POSTs/s: {rate / bare:.0f} times"
        yield Finding(f"restoring {records:,} {what}", measured, "100 times", rate >= 100 * bare)
        yield from _scaling((quarter, seconds), megabytes)


class Copying(NamedTuple):
    seconds: float
    megabytes: float
    # How long each live write took: through the proxy that copies, and through a twin that doesn't.
    during: list[float]
    without: list[float]
    sizes: str


def _copy(bench: Bench, namespaces: int, each: int, *, limit: int = NO_LIMIT) -> Copying:
    """Under a rate limit there are no live writes, since it would allow too few to tell anything."""
    numbers = count()

    def write_until(is_over: Callable[[], object]) -> tuple[list[float], list[float]]:
        """Through the proxy and its twin in turns, since DuckBrain's own speed drifts."""
        waits, give_up = (list[float](), list[float]()), time.monotonic() + _PATIENCE
        while not is_over():
            if time.monotonic() > give_up:
                raise SystemExit("the copy did not end")
            number = next(numbers)
            for name, process, kept in zip(("live", "twin"), (ours, twin), waits, strict=True):
                if limit == NO_LIMIT:
                    job = load.write(f"{name}{number // _LIVE_RECORDS}", size=_TEXT)
                    kept += load.run(
                        process.url, load.numbered_from(number, job), callers=1, jobs=1
                    ).latencies
                time.sleep(_LIVE_GAP)
        return waits

    def has_begun() -> bool:
        with read_only(site.outbox) as queries:
            return any(check.namespace.startswith("space") for check in queries.checks.all())

    with bench.site(limit) as site:
        for number in range(namespaces):
            _lay_out(site.store / f"space{number}", each, singly=each // 10 if each > 10_000 else 0)
        store = _megabytes(site.store)
        with (
            proxy(site.url, site.outbox.with_name("twin.db"), "--verify-interval=0") as twin,
            proxy(site.url, site.outbox) as ours,
        ):
            write_until(has_begun)
            began = time.monotonic()
            during, without = write_until(lambda: site.copied() == namespaces * each)
            seconds, megabytes = time.monotonic() - began, ours.peak_megabytes
        outbox, _ = _megabytes(site.outbox)
    sizes = f"{outbox:.0f} MB against {store[0]:.0f} MB, in {store[1]:.0f} MB of blocks"
    return Copying(seconds, megabytes, during, without, sizes)


def _of_copy(what: str, quarter: Copying, whole: Copying) -> Iterator[Finding]:
    yield Finding(what, f"{whole.seconds:.0f} s")
    yield from _scaling((quarter.seconds, whole.seconds), whole.megabytes)
    for name, of in (("mean", mean), ("median", median)):
        during, without = of(whole.during), of(whole.without)
        measured = f"{during * 1000:.1f} ms against {without * 1000:.1f} ms: {during / without:.2f} times"
        yield Finding(f"  a live write, {name}", measured, f"at most {_SLOWER}", during <= _SLOWER * without)
    yield Finding("  the slowest", f"{max(whole.during):.2f} s against {max(whole.without):.2f} s")
    yield Finding("  the outbox against the store", whole.sizes)


def large(bench: Bench) -> Iterator[Finding]:
    records = bench.sized(240_000)
    quarter, whole = _copy(bench, 1, records // 4), _copy(bench, 1, records)
    yield from _of_copy(f"copying {records:,} records", quarter, whole)


def many(bench: Bench) -> Iterator[Finding]:
    names = bench.sized(800)
    quarter, whole = _copy(bench, names // 4, 100), _copy(bench, names, 100)
    yield from _of_copy(f"copying {names} namespaces of 100", quarter, whole)
    seconds = _copy(bench, names, 100, limit=_DEFAULT_LIMIT).seconds
    is_met = seconds <= whole.seconds + 60
    yield Finding("  at 100 requests a minute", f"{seconds:.0f} s", "at most a minute more", is_met)


def rounds(bench: Bench) -> Iterator[Finding]:
    records = bench.sized(240_000)

    def next_round() -> tuple[float, float]:
        """The proxy's CPU time and its reads of records, until a round ends."""
        last, cpu, reads = site.checked_at(), ours.cpu_seconds(), ours.metric("upstream_requests_total")
        while site.checked_at() == last:
            time.sleep(0.1)
        return ours.cpu_seconds() - cpu, ours.metric("upstream_requests_total") - reads

    with bench.site() as site:
        _lay_out(site.store / "space", records, singly=records // 10)
        site.bind()
        site.recover()
        with proxy(site.url, site.outbox, "--verify-interval=10s") as ours:
            costs = {"the first round, in full": next_round(), "a round with nothing new": next_round()}
            load.run(
                ours.url,
                load.write_until_confirmed("space", size=_TEXT, prefixes=["/"])[0],
                callers=3,
                jobs=3,
            )
            costs["a round after three writes"] = next_round()
    for what, (cpu, requests) in costs.items():
        yield Finding(f"{what}", f"{cpu:.2f} s of CPU and {requests:.0f} requests, with {records:,} records")


CASES = {case.__name__: case for case in (restore, large, many, rounds)}


def main() -> int:
    parser = argparse.ArgumentParser("make bench-recovery ARGS=...", description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"of {', '.join(CASES)}; all by default")
    parser.add_argument(
        "--duckbrain",
        metavar="COMMAND",
        required=True,
        help=DUCKBRAIN_HELP,
    )
    parser.add_argument("--scale", type=float, default=1, help="multiplies every size, for a quick look")
    options = parser.parse_args()
    if unknown := set(options.cases) - set(CASES):
        parser.error(f"there is no case {min(unknown)!r}")
    if "{port}" not in options.duckbrain or "{limit}" not in options.duckbrain:
        parser.error("--duckbrain must have {port} and {limit} in it")
    for name in [name for name in os.environ if name.startswith("DUCKBRAIN_")]:
        del os.environ[name]  # one of them could name a store that is in use

    missed = False
    with TemporaryDirectory(prefix="duckbrain-proxy-bench-") as scratch:
        bench = Bench(Path(scratch), options.duckbrain, options.scale)
        for name in options.cases or CASES:
            for what, measured, target, is_met in CASES[name](bench):
                verdict = f"{'met' if is_met else 'MISSED'} ({target})" if target else ""
                print(f"{what:38}  {measured:56}  {verdict}", flush=True)
                missed |= not is_met
    return int(missed)


if __name__ == "__main__":
    raise SystemExit(main())
