"""Which DuckBrain an outbox belongs to, and who may change that."""

import hashlib
import time
from pathlib import Path

from outbox.edits import Edits
from outbox.entry import UNFINISHED
from outbox.errors import OutboxError
from outbox.queries import Queries
from proxy.duckbrain.address import is_same_server

# The outbox's settings: when the upstream last changed, whether the new one has served an earlier record,
# and the folder that has proved to be DuckBrain's store.
REBOUND_AT, SAME_STORE, REMEMBERED = "rebound_at", "same_store", "store"
# The setting in which the checks note whether DuckBrain is of the November generation.
IS_NOVEMBER = "is_november"


class WrongUpstream(OutboxError):
    """The outbox belongs to another DuckBrain."""


def bind_for_serve(edits: Edits, *, upstream: str, rebind: bool) -> None:
    """Another DuckBrain would show every sent entry as absent, and get the callers' credentials too."""
    former, unfinished = edits.setting("upstream"), edits.count(UNFINISHED)
    if former and not is_same_server(former, upstream) and unfinished and not rebind:
        raise WrongUpstream(
            f"the outbox has unfinished entries ({unfinished}) for {former}; start with that --upstream, "
            f"or add --rebind to deliver them to {upstream}"
        )
    if former and not is_same_server(former, upstream):
        # What was confirmed before may not be there, and the old folder may be left behind as a copy.
        edits.keep_setting(REBOUND_AT, time.time())
        edits.drop_setting(SAME_STORE)
        edits.drop_setting(REMEMBERED)
    if former != upstream:
        edits.keep_setting("upstream", upstream)


def bind_for_command(edits: Edits, *, upstream: str, outbox: Path) -> None:
    """Unlike `serve`, a command never moves an outbox to another DuckBrain, even an idle one."""
    bound = edits.setting("upstream")
    if bound is None:
        edits.keep_setting("upstream", upstream)
    check_bound(bound, upstream=upstream, outbox=outbox)


def check_bound(bound: str | None, *, upstream: str, outbox: Path) -> None:
    if bound and not is_same_server(bound, upstream):
        raise WrongUpstream(
            f"the outbox {outbox} belongs to {bound}, not to {upstream}; "
            "give that address as --api, or --outbox another path"
        )


def outbox_identity(queries: Queries) -> str:
    """Equal for one outbox with one upstream, and reveals neither."""
    return hashlib.sha256(queries.setting("salt") + str(queries.setting("upstream")).encode()).hexdigest()
