"""A consistent copy of an outbox, taken while it may be in use."""

import os
import sqlite3
import tempfile
import time
from contextlib import closing
from pathlib import Path

from outbox.entry import State
from outbox.errors import OutboxError
from outbox.queries import Queries
from outbox.reader import format_of, read_only
from outbox.sealing import sync_folder
from outbox.targets import erase_queries


def back_up(path: Path, target: Path) -> dict[State, int]:
    """Copy the outbox to the new file `target`, whole or not at all. Gives the copy's counts."""
    with read_only(path, as_written=True) as queries:  # so that it is a way back from an upgrade
        if os.path.lexists(target):
            raise OutboxError(f"{target} exists already; a backup never overwrites a file")
        try:
            with tempfile.TemporaryDirectory(dir=target.parent, prefix=".backup.") as folder:
                draft, began = Path(folder, "copy"), time.time()
                draft.touch(mode=0o600)
                queries.copy_to(draft)
                counts = _finish(draft, began=began)
                with draft.open("rb") as file:
                    os.fsync(file.fileno())
                draft.rename(target)
            sync_folder(target.parent)
        except (OSError, sqlite3.OperationalError) as error:  # damage to the outbox is neither
            why = error.strerror if isinstance(error, OSError) else error
            raise OutboxError(f"cannot write the backup {target}: {why}") from error
    return counts


def _finish(copy: Path, *, began: float) -> dict[State, int]:
    with closing(sqlite3.connect(copy, isolation_level=None)) as db:
        # The outbox goes on to deliver these, and `doubt.py` has their records looked for from this time on.
        db.execute(
            """UPDATE entries SET first_sent_at = ?
            WHERE state IN ('pending', 'parked') AND first_sent_at IS NULL""",
            (began,),
        )
        if format_of(db) < 5:
            erase_queries(db)
            db.execute("VACUUM")  # the unused space may have those of pruned entries, too
        queries = Queries(db)
        if faults := queries.integrity_faults():
            raise OutboxError(f"the copy fails SQLite's integrity check, so it is not kept: {faults[0]}")
        return queries.counts()
