"""Takes an older outbox to today's format. `N.sql` leads from format N - 1 to N."""

import re
import sqlite3
from contextlib import suppress
from pathlib import Path

from outbox.entry import Code
from outbox.targets import erase_queries

# How format 1 worded its causes. The first match counts. Each is tied to the start, since what follows
# may be DuckBrain's words or a caller's.
_WORDINGS = (
    (Code.PAUSED, r"delivery is paused"),
    (Code.THROTTLED, r"waiting for DuckBrain's rate limit"),
    (Code.WAITING, r"waiting |backing off"),
    (Code.UNTRUSTED, r"DuckBrain at .* cannot be reached: its certificate"),
    (Code.UNREACHABLE, r"DuckBrain at .* cannot be reached"),
    (Code.DROPPED, r"DuckBrain at .* dropped the connection"),
    (Code.NO_REPLY, r"DuckBrain at .* gave no reply|the server at |the reply to the POST is too large"),
    (Code.BUSY, r"DuckBrain is not taking writes"),
    (Code.UNREADABLE, r"namespace .* is unreadable"),
    (Code.READ_FAILED, r"DuckBrain answered a read|a reply from DuckBrain is too large|the upstream's list"),
    (Code.READ_FAILED, r"(a|the|DuckBrain's) list(ing| of keys) is "),
    (Code.UNCLEAR_REPLY, r"DuckBrain's reply leaves open"),
    (Code.SETTLING, r"its record was not found"),
    (Code.OVERTAKEN, r"the record of attempt \d+ is not in DuckBrain, but"),
    (Code.ATTEMPTS_SPENT, r"the record of attempt \d+ is not in DuckBrain, and"),
    (Code.ABSENT, r"the record of attempt "),
    (Code.CREDENTIAL_REFUSED, r"DuckBrain refused it: (40[13]|200 FORBIDDEN)\b"),
    (Code.REFUSED, r"DuckBrain refused it"),
    (Code.WRONG_KEY, r"the proxy refused it: \d+ WRONG_KEY:"),
    (Code.IDEMPOTENCY_KEY_REUSED, r"the proxy refused it: \d+ IDEMPOTENCY_KEY_REUSED:"),
    (Code.GUARD, r"the proxy refused it"),
    (Code.KEY_TAKEN, r"the key already has a record"),
    (Code.OBSOLETE, r"(the record of )?entry \d+ |its key has a newer record"),
    (Code.READ_DENIED, r"it cannot be read back with its credential"),
    (Code.SECRET_LOST, r"its credential was sealed with another secret"),
    (Code.NOWHERE, r"it names no namespace"),
    (Code.DEFECT, r"the proxy failed on this entry"),
    (Code.ALTERED, r"DuckBrain serves other content"),
)


def _code_of_text(state: str, cause: str) -> str:
    if state == "discarded":  # the operator's own words
        return Code.DISCARDED.value
    return next((code for code, wording in _WORDINGS if re.match(wording, cause)), Code.OTHER).value


def migrate(db: sqlite3.Connection, *, source: int, target: int) -> None:
    """One transaction, so that a crash at any point leaves the whole outbox in one format or the other."""
    if source < 5 and erase_queries(db):
        with suppress(sqlite3.OperationalError):  # a disk without room for it must not stop the upgrade
            db.execute("VACUUM")  # or their bytes would stay in the file's unused space
            db.execute("PRAGMA wal_checkpoint(TRUNCATE)")
    db.create_function("code_of_text", 2, _code_of_text)
    scripts = (Path(__file__).with_name(f"{number}.sql") for number in range(source + 1, target + 1))
    steps = "".join(script.read_text(encoding="utf-8") for script in scripts)
    db.executescript(f"BEGIN IMMEDIATE; {steps} PRAGMA user_version = {target}; COMMIT;")
