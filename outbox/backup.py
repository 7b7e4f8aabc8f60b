"""A consistent copy of an outbox, taken while it may be in use."""

import os
import tempfile
from pathlib import Path

from outbox.errors import OutboxError
from outbox.reader import read_only
from outbox.sealing import sync_folder
from outbox.states import State


def back_up(path: Path, target: Path) -> dict[State, int]:
    """Copy the outbox to the new file `target`, whole or not at all. Gives the copy's counts."""
    try:
        with read_only(path) as queries:
            if os.path.lexists(target):
                raise OutboxError(f"{target} exists already; a backup never overwrites a file")
            with tempfile.TemporaryDirectory(dir=target.parent, prefix=f".{target.name}.") as folder:
                draft = Path(folder, "copy")
                draft.touch(mode=0o600)
                queries.copy_to(draft)
                counts = _checked_counts(draft)
                with draft.open("rb") as file:
                    os.fsync(file.fileno())
                draft.rename(target)
        sync_folder(target.parent)
    except OSError as error:
        raise OutboxError(f"cannot write the backup {target}: {error.strerror}") from error
    return counts


def _checked_counts(copy: Path) -> dict[State, int]:
    with read_only(copy) as queries:
        if faults := queries.integrity_faults():
            raise OutboxError(f"the copy fails SQLite's integrity check, so it is not kept: {faults[0]}")
        return queries.counts()
