"""What `init` and a dry run of `reconcile` cost for 100 projects, against 10.

Each measurement is a process of its own, which times the real command once its imports are done. Times are
CPU seconds, the least of several interleaved rounds. It exits 1 if a target is missed.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import orjson

from benchmarks.reconcile import MOST_FOR_TEN_TIMES, padded, serving

SIZES = (10, 100)
TICKS = 200
GAPS = [50, 150]
# By the name of a layout, the namespace of a project.
LAYOUTS = {"a namespace each": "{}", "one namespace": "fleet"}


def write_fleet(folder: Path, size: int, layout: str) -> None:
    # `init` tries its key on the default namespace.
    records: dict[str, list[tuple[str, bytes]]] = {"default": []}
    for name in (f"project{number}" for number in range(size)):
        namespace, events = layout.format(name), []
        for tick in range(1, TICKS + 1):
            detail = json.dumps({"tick": tick, "summary": "~"})
            event = {"timestamp": "2026-08-07 02:22:36", "event_type": "audit", "detail": detail}
            events.append(padded(event | {"tick_number": tick}))
            key = f"/project/{name}/status" if tick in GAPS else f"/project/{name}/ticks/{tick}"
            record = {"id": f"{name}-{tick}", "key": key, "content": "~", "attributes": {"tick": tick}}
            records.setdefault(namespace, []).append((key, padded(record)))
        board = folder / "src" / name / ".coding-hermes" / "board"
        board.mkdir(parents=True)
        (board / "events.jsonl").write_bytes(b"\n".join(events))
        (board / "board.jsonl").write_text(json.dumps({"namespace": namespace, "ticks_total": TICKS}))
    for namespace, each in records.items():
        (folder / namespace).mkdir()
        items = b",".join(record for _, record in each)
        (folder / namespace / "memories").write_bytes(b'{"items":[%s],"hasMore":false}' % items)
        (folder / namespace / "flat").write_bytes(
            orjson.dumps({"keys": sorted(dict(each)), "hasMore": False})
        )


def measure_here(arguments: list[str]) -> None:
    import proxy.cli.findings
    import proxy.reconcile.init
    import proxy.session

    start = time.process_time()
    proxy.cli.main(arguments, standalone_mode=False)
    print(time.process_time() - start, file=sys.stderr)


def run(*arguments: object) -> tuple[float, bytes]:
    command = [sys.executable, "-m", "benchmarks.fleet", "--measure", *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, check=False)
    if done.returncode:
        sys.exit(f"{arguments[0]} failed:\n{done.stderr.decode()}")
    return float(done.stderr.splitlines()[-1]), done.stdout


def measure(folder: Path, url: str, size: int) -> dict[str, float]:
    init, config = run("init", folder / "src", "--api", url)
    (folder / "fleet.toml").write_bytes(config)
    dry_run, report = run("reconcile", "--config", folder / "fleet.toml", "--outbox", folder / "outbox.db")
    planned = [[each["tick"] for each in project["planned"]] for project in orjson.loads(report)["projects"]]
    if planned != [GAPS] * size:
        sys.exit("the dry run did not plan exactly the gaps")
    return {"init": init, "dry run": dry_run}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--measure", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.measure:
        measure_here(options.measure)
        return

    costs: dict[tuple[str, str], dict[int, list[float]]] = {}
    with ExitStack() as stack:
        fleets = {}
        for name, layout in LAYOUTS.items():
            for size in SIZES:
                folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
                write_fleet(folder, size, layout)
                fleets[name, size] = folder, stack.enter_context(serving(folder))
        for _ in range(options.rounds):
            for (name, size), (folder, url) in fleets.items():
                for command, seconds in measure(folder, url, size).items():
                    costs.setdefault((name, command), {}).setdefault(size, []).append(seconds)

    print(f"{'CPU s':28}{SIZES[0]:>6}{SIZES[1]:>7}  ratio (at most {MOST_FOR_TEN_TIMES})")
    is_missed = False
    for (name, command), by_size in costs.items():
        small, large = (min(by_size[size]) for size in SIZES)
        missed = "  MISSED" * (large / small > MOST_FOR_TEN_TIMES)
        is_missed |= bool(missed)
        print(f"{name:18}{command:10}{small:6.2f}{large:7.2f}{large / small:7.1f}{missed}")
    sys.exit(is_missed)


if __name__ == "__main__":
    main()
