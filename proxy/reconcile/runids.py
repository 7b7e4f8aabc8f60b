"""Run ids, which newer ledgers have beside tick numbers or in their place: `garden-2026-10-01-09-30-00`."""

import re
from contextlib import suppress
from datetime import datetime

# When the run began. The seconds may be left out.
STAMP = r"2[0-9]{3}(?:-[0-9]{2}){4,5}"
_NAME = r"(?:[\w.-]{1,200}?-)?"
RUN_ID = f"{_NAME}{STAMP}"

_RUN_ID = re.compile(f"{_NAME}({STAMP})")


def is_run_id(text: str) -> bool:
    return _RUN_ID.fullmatch(text) is not None


def run_number(run_id: str) -> int:
    """The number of a tick that has none: the digits of its run id's time, such as 20261001093000.

    They sort runs by time, and unlike a place in the ledger they outlast its rewriting.
    """
    match = _RUN_ID.fullmatch(run_id)
    assert match is not None
    return int(match[1].replace("-", "").ljust(14, "0"))


def run_time(run_id: str) -> datetime | None:
    with suppress(ValueError):
        return datetime.strptime(str(run_number(run_id)), "%Y%m%d%H%M%S")
    return None
