"""What a dry run of `reconcile` costs, against merely parsing its input with orjson.

Each measurement is a process of its own, which times itself once its imports are done. The dry run is the
real command: it reads the ledger, fetches the listing over loopback, and prints its JSON report. Times are
CPU seconds, the least of several interleaved rounds. It exits 1 if a target is missed.
"""

import argparse
import gc
import json
import subprocess
import sys
import tempfile
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from random import Random
from typing import Any, NamedTuple
from urllib.parse import parse_qsl, urlsplit

import orjson

ROW_BYTES = 500
GAP_EVERY = 1000
MOST_TIMES_PARSING = 5
MOST_MEGABYTES = 400
MOST_FOR_TEN_TIMES = 12


class Cost(NamedTuple):
    seconds: float
    # With the interpreter's start and the imports.
    whole: float
    megabytes: float


def padded(template: dict[str, Any]) -> bytes:
    """The JSON of `template`, with its one `~` grown into prose until it has `ROW_BYTES` bytes."""
    text = orjson.dumps(template)
    return text.replace(b"~", (b"all gates pass " * 40)[: ROW_BYTES + 1 - len(text)])


def write_input(folder: Path, size: int) -> None:
    """An event and a record for each tick. One record in a thousand has another key, which leaves a gap."""
    random, events, records, keys = Random(1), [], [], []
    for tick in range(1, size + 1):
        memory_id = str(uuid.UUID(int=random.getrandbits(128)))
        keys.append(f"/tick/{tick}" if tick % GAP_EVERY else f"/notes/{tick}")
        detail: dict[str, Any] = {"type": "work-tick", "tick": tick, "verdict": "productive", "summary": "~"}
        if tick % 14 == 0:  # about as often as in real ledgers
            detail["duckbrain"] = {"key": f"/tick/{tick}", "write_id": memory_id[:8]}
        event = {
            "id": tick,
            "timestamp": "2026-08-07 02:22:36.000000",
            "event_type": "audit",
            "task_id": None,
        }
        events.append(padded(event | {"actor": "foreman", "detail": json.dumps(detail), "tick_number": tick}))
        record = {
            "id": memory_id,
            "key": keys[-1],
            "domain": "event",
            "content": "~",
            "attributes": {"tick": tick},
        }
        stamp = {"timestamp": "2026-08-07T02:22:36.749Z", "author": "foreman@example.com"}
        records.append(padded(record | stamp | {"isTombstone": False, "action": "add"}))
    (folder / "events.jsonl").write_bytes(b"\n".join(events) + b"\n")
    (folder / "bench").mkdir()
    (folder / "bench/memories").write_bytes(b'{"items":[%s],"hasMore":false}' % b",".join(records))
    (folder / "bench/flat").write_bytes(orjson.dumps({"keys": sorted(keys), "hasMore": False}))


@contextmanager
def serving(folder: Path) -> Iterator[str]:
    """Answers as an August DuckBrain would, from files, so that the server's own cost stays out of it."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            url = urlsplit(self.path)
            path = folder / dict(parse_qsl(url.query)).get("namespace", "") / url.path.rpartition("/")[2]
            body = path.read_bytes() if path.is_file() else b""
            self.send_response(200 if body else 404)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_: object) -> None:
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def measure_here(what: str, folder: Path, url: str) -> None:
    if what == "parse":
        gc.disable()  # the quickest way to do it, so that the ratio flatters nothing
        start = time.process_time()
        with (folder / "events.jsonl").open("rb") as ledger:
            rows = sum(1 for line in ledger if orjson.loads(line))
        listing = orjson.loads((folder / "bench/memories").read_bytes())
        assert rows == len(listing["items"])
    else:
        import proxy.cli.findings
        import proxy.session

        start = time.process_time()
        paths = ["--events", str(folder / "events.jsonl"), "--outbox", str(folder / "outbox.db")]
        proxy.cli.main(["reconcile", "-n", "bench", "--api", url, *paths], standalone_mode=False)
    end = time.process_time()
    # Not `ru_maxrss`, which starts at the size of the parent.
    [peak] = [line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith("VmHWM")]
    print(json.dumps(Cost(end - start, end, int(peak.split()[1]) * 1024 / 1e6)), file=sys.stderr)


def measure(what: str, folder: Path, url: str, size: int) -> Cost:
    command = [sys.executable, __file__, "--measure", what, str(folder), url]
    done = subprocess.run(command, capture_output=True, check=False)
    if done.returncode:
        sys.exit(f"the {what} failed:\n{done.stderr.decode()}")
    if what == "dry run":
        report = orjson.loads(done.stdout)
        gaps = [gap["tick"] for gap in report["gaps"]]
        if (report["http_count"], gaps) != (size, list(range(GAP_EVERY, size + 1, GAP_EVERY))):
            sys.exit(f"the dry run gave a wrong report: {report['reason']}")
    return Cost(*json.loads(done.stderr.splitlines()[-1]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=100_000, help="events, and records")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--measure", nargs=3, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.measure:
        what, folder, url = options.measure
        measure_here(what, Path(folder), url)
        return

    large, small = options.size, options.size // 10
    costs: dict[tuple[str, int], list[Cost]] = {}
    with ExitStack() as stack:
        inputs = {}
        for size in (small, large):
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            write_input(folder, size)
            inputs[size] = folder, stack.enter_context(serving(folder))
        for _ in range(options.rounds):
            for size, (folder, url) in inputs.items():
                for what in ("parse", "dry run"):
                    costs.setdefault((what, size), []).append(measure(what, folder, url, size))

    best = {name: min(each) for name, each in costs.items()}
    peak = {name: max(cost.megabytes for cost in each) for name, each in costs.items()}
    print(f"{'':8}{'size':>9}{'CPU s':>8}{'with start-up':>15}{'peak MB':>9}")
    for (what, size), cost in best.items():
        print(f"{what:8}{size:9,}{cost.seconds:8.2f}{cost.whole:15.2f}{peak[what, size]:9.0f}")
    run = best["dry run", large].seconds
    results = [
        ("times the cost of parsing", run / best["parse", large].seconds, MOST_TIMES_PARSING),
        ("MB at the peak", peak["dry run", large], MOST_MEGABYTES),
        ("times the cost of a tenth of the input", run / best["dry run", small].seconds, MOST_FOR_TEN_TIMES),
    ]
    print()
    for what, value, most in results:
        print(f"{value:6.1f} {what} (at most {most}){'' if value <= most else '  MISSED'}")
    sys.exit(any(value > most for _, value, most in results))


if __name__ == "__main__":
    main()
