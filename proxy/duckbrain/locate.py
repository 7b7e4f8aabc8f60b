"""The folders in which DuckBrain may keep its namespaces. Blocking code.

A *root* is the folder that has one folder for each namespace, which DuckBrain calls `namespaces`.
"""

import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from proxy.duckbrain.body import Refusal
from proxy.duckbrain.damage import MANIFEST
from proxy.duckbrain.write import DOMAINS, checked_namespace

USUAL_STORE = "~/duckbrain"
PROCESSES = Path("/proc")
_COMMAND = re.compile(rb"duckbrain(\.[jt]s)?\0(http|stdio)\0")
_VARIABLE = b"DUCKBRAIN_NAMESPACES_PATH="


def root_of(store: Path) -> Path:
    """`store` is the folder that holds `namespaces/`, or that folder itself under any name."""
    store = Path(os.path.abspath(store))  # noqa: PTH100
    if os.path.isdir(store / "namespaces"):  # noqa: PTH112 - it never raises
        return store / "namespaces"
    return store if store.name == "namespaces" or namespaces_in(store) else store / "namespaces"


def is_namespace(name: str) -> bool:
    """Whether a name can stand for a folder of the root, and for nothing else."""
    with suppress(Refusal, UnicodeError):
        return not checked_namespace(name).startswith(".") and bool(name)
    return False


def namespaces_in(root: Path) -> list[str]:
    """Empty if the folder is missing or can't be read."""
    with suppress(OSError):
        return [
            name
            for name in sorted(os.listdir(root))  # noqa: PTH208
            if is_namespace(name) and any(os.path.exists(root / name / part) for part in (MANIFEST, *DOMAINS))  # noqa: PTH110
        ]
    return []


def running() -> Iterator[tuple[Path, Path]]:
    """The working directory and the likely root of each DuckBrain process that this user may look at."""
    for process in PROCESSES.glob("[0-9]*"):
        with suppress(OSError):
            if _COMMAND.search((process / "cmdline").read_bytes()):
                folder, variables = (
                    (process / "cwd").readlink(),
                    (process / "environ").read_bytes().split(b"\0"),
                )
                given = (each.removeprefix(_VARIABLE) for each in variables if each.startswith(_VARIABLE))
                yield folder, folder / os.fsdecode(next(given, b"namespaces"))


def candidates(reported: Iterable[str] = ()) -> list[Path]:
    """The roots worth a look. `reported` are DuckBrain's paths of namespaces, from its working directory."""
    processes, usual = list(running()), Path(os.path.expanduser(USUAL_STORE))  # noqa: PTH111
    roots = [*(root for _, root in processes), usual / "namespaces"]
    for path in reported:
        roots += ((folder / path).parent for folder in (*(folder for folder, _ in processes), usual))
    return [Path(each) for each in dict.fromkeys(map(os.path.normpath, roots)) if os.path.isdir(each)]  # noqa: PTH112
