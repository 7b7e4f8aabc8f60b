"""Run ids, which newer ledgers have beside tick numbers or in their place: `garden-2026-10-01-09-30-00`."""

import re
from contextlib import suppress
from datetime import datetime

# When the run began. The seconds may be left out.
STAMP = r"2[0-9]{3}(?:-[0-9]{2}){4,5}"
_NAME = r"(?:[\w.-]{1,200}?-)?"
# What a scheduler adds when it starts a run again, such as `-nudge1`.
_SUFFIX = r"(?:(?![0-9])[\w.+~-]{1,100})?"
RUN_ID = f"{_NAME}{STAMP}{_SUFFIX}"

_RUN_ID = re.compile(f"{_NAME}({STAMP}){_SUFFIX}")


def is_run_id(text: str) -> bool:
    return _RUN_ID.fullmatch(text) is not None


def run_number(run_id: str) -> int:
    """The number of a tick that has none: the digits of its run id's time, such as 20261001093000.

    They sort runs by time, and unlike a place in the ledger they outlast its rewriting.
    """
    return int(stamp_of(run_id).replace("-", "").ljust(14, "0"))


def stamp_of(run_id: str) -> str:
    return _parsed(run_id)[1]


def without_suffix(run_id: str) -> str:
    return run_id[: _parsed(run_id).end(1)]


def identity(run_id: str) -> tuple[int, str]:
    """Equal for the ids of one run, whose rows may differ in the name before the time."""
    return run_number(run_id), run_id[_parsed(run_id).end(1) :]


def _parsed(run_id: str) -> re.Match[str]:
    match = _RUN_ID.fullmatch(run_id)
    assert match is not None
    return match


def run_time(run_id: str) -> datetime | None:
    with suppress(ValueError):
        return datetime.strptime(str(run_number(run_id)), "%Y%m%d%H%M%S")
    return None
