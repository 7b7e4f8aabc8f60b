"""What `status`, `outbox show` and `outbox list` cost on a large outbox, against a small one.

Each measurement is a whole process of the installed command, with its bytecode cached. Times are CPU time,
the least of several interleaved rounds. It exits 1 if a target is missed.
"""

import argparse
import os
import resource
import subprocess
import sys
import tempfile
import time
import uuid
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from random import Random

from outbox.entry import Cause, Code, Entry, State
from outbox.rows import COLUMNS, Filter
from outbox.store import Database

SMALL = 100
MOST_TIMES_SMALL = 1.5
# A listing with a filter may walk through the whole outbox, and so take this many seconds more.
MOST_FOR_A_FILTER = 0.5
MOST_TIMES_BARE = 10
DAYS = 30
BODY = b'{"content": "%s"}' % (b"x" * 400)
MEMORY_ID = str(uuid.UUID(int=1))
CREDENTIAL = b"c" * 32
CAUSES = (Cause(Code.UNREACHABLE, "DuckBrain cannot be reached"), Cause(Code.REFUSED, "DuckBrain refused it"))

# Each kind of filter, matching most entries, few, only old ones or none; then the combinations.
CASES = [
    "status",
    "outbox show 7",
    f"outbox show {MEMORY_ID}",
    "outbox show /project/h3/tick/7",
    "outbox show /scheduler/heartbeat",
    "outbox list",
    "outbox list --state confirmed",
    "outbox list --state parked",
    "outbox list --state open",
    "outbox list --state discarded --json",
    "outbox list --state confirmed --state rejected",
    "outbox list -n h3",
    "outbox list -n retired",
    "outbox list -n none",
    "outbox list --prefix /project/",
    "outbox list --prefix /project/retired/",
    "outbox list --prefix /project/h3/tick/7",
    "outbox list --prefix /none",
    "outbox list --since 1h",
    "outbox list --since 29d",
    "outbox list --older-than 1h",
    "outbox list --older-than 15d",
    "outbox list --older-than 60d",
    "outbox list --state parked -n h3",
    "outbox list --state open -n retired",
    "outbox list --state confirmed -n retired",
    "outbox list --state confirmed --prefix /project/retired/",
    "outbox list --state rejected --prefix /project/ --since 7d",
    "outbox list --state confirmed --older-than 15d",
    "outbox list --state open --older-than 7d",
    "outbox list -n retired --since 7d",
    "outbox list -n retired --prefix /project/h3/",
    "outbox list -n h3 --prefix /project/retired/",
    "outbox list --prefix /project/retired/ --since 20d",
    "outbox list --state confirmed -n h3 --prefix /project/h3/ --since 20d --older-than 10d",
]


def entries(count: int, backlog: State = State.PENDING) -> Iterator[Entry]:
    """A month of writes: a fifth from a project since retired, one busy key, and an outage at the end."""
    random, now = Random(0), time.time()
    for number in range(1, count + 1):
        namespace = "retired" if number % 5 != 2 and number <= count // 4 else "h3"
        key = f"/project/{namespace}/tick/{number}"
        if namespace == "h3" and number % 10 == 0:
            namespace, key = "scheduler", "/scheduler/heartbeat"
        state = {3: State.PARKED, 5: State.REJECTED}.get(number % 5000, State.CONFIRMED)
        if number > count * 0.95:
            state = backlog
        at = now - DAYS * 86400 * (1 - number / count)
        memory_id = MEMORY_ID if number == 7 else str(uuid.UUID(int=random.getrandbits(128)))
        yield Entry(
            state,
            namespace,
            key,
            created_at=at,
            updated_at=at,
            id=number,
            position=number,
            size=len(BODY) + 1024,
            fingerprint=random.randbytes(32),
            credential_id=CREDENTIAL,
            memory_id=memory_id if state is State.CONFIRMED else None,
            parked_from=State.PENDING if state is State.PARKED else None,
            cause=None if state is State.CONFIRMED else CAUSES[state is State.REJECTED],
        )


def build(path: Path, count: int, backlog: State = State.PENDING) -> None:
    """In bulk, but through the real schema and its triggers."""
    with closing(Database(path)) as database:
        db = database.connection
        db.executescript("PRAGMA synchronous = OFF; PRAGMA cache_size = -500000; BEGIN")
        marks = ", ".join("?" * len(Entry._fields))
        db.execute("INSERT INTO accepted (credential_id) VALUES (?)", [CREDENTIAL])
        rows = ((*each, each.cause_code) for each in entries(count, backlog))
        db.executemany(f"INSERT INTO entries ({COLUMNS}, cause_code) VALUES ({marks}, ?)", rows)
        for entry in database.edits.matching(Filter((State.PARKED, State.REJECTED))):
            database.edits.troubles.note(entry)
        db.execute("UPDATE activity SET confirmed = recorded - rejected, seconds = 0.05, slowest = 0.05")
        db.execute("""INSERT INTO requests SELECT id, '["/api/memories", []]', ? FROM entries""", [BODY])
        db.execute(
            """INSERT INTO history (entry_id, at, action, state)
            SELECT entries.id, created_at, value, state
            FROM entries CROSS JOIN json_each('["record", "send", "accept", "confirm"]')
            WHERE state = 'confirmed' OR value = 'record'"""
        )
        db.execute("COMMIT")


def cpu_seconds(command: list[str], env: dict[str, str]) -> float:
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    # `status` exits 1 for the parked entries.
    if done.returncode != ("status" in command) or "Error" in done.stderr:
        sys.exit(f"{' '.join(command)} failed: {done.stderr}")
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--entries", type=int, default=500_000)
    parser.add_argument("--rounds", type=int, default=9)
    options = parser.parse_args()
    program = str(Path(sys.executable).with_name("duckbrain-proxy"))

    with tempfile.TemporaryDirectory() as folder:
        env = {"PATH": os.environ["PATH"], "PYTHONPYCACHEPREFIX": f"{folder}/bytecode"}
        commands = {("bare", 0): [sys.executable, "-c", "pass"]}
        for count in (SMALL, options.entries):
            build(Path(folder, f"{count}.db"), count)
        for case in CASES:
            for count in (SMALL, options.entries):
                commands[case, count] = [program, *case.split(), "--outbox", f"{folder}/{count}.db"]
        rounds = [
            {name: cpu_seconds(command, env) for name, command in commands.items()}
            for _ in range(options.rounds + 1)
        ][1:]  # the first fills the caches
    least = {name: min(each[name] for each in rounds) for name in commands}

    print(f"{SMALL:>9,} {options.entries:>9,}   at most  (CPU ms)")
    is_missed = False
    for case in CASES:
        small, large = least[case, SMALL], least[case, options.entries]
        most = small + MOST_FOR_A_FILTER if case.startswith("outbox list -") else small * MOST_TIMES_SMALL
        is_missed |= large > most
        times = " ".join(f"{each * 1000:9.1f}" for each in (small, large, most))
        print(f"{times}  {case}{'  MISSED' * (large > most)}")
    bare = least["bare", 0]
    times_bare = least["status", options.entries] / bare
    print(
        f"status takes {times_bare:.1f} times a bare start of {bare * 1000:.1f} ms "
        f"(at most {MOST_TIMES_BARE}){'  MISSED' * (times_bare > MOST_TIMES_BARE)}"
    )
    return int(is_missed or times_bare > MOST_TIMES_BARE)


if __name__ == "__main__":
    sys.exit(main())
