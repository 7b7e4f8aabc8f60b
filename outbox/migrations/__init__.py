"""Takes an older outbox to today's format, in one transaction: a crash leaves it whole in one or the other.

The shape comes from `schema.sql` alone. A table whose definition has changed is made anew, and keeps what
it had in the columns that remain. Indexes, views and triggers are all made anew. `N.sql` then fills in
what an outbox from before format N lacks. It runs before there are triggers, and finds the former self of
a changed table under `earlier_` and its name.
"""

import json
import re
import sqlite3
from collections.abc import Iterator
from contextlib import closing, suppress
from pathlib import Path

from outbox.entry import Code, State, harmless, secrets_of
from outbox.queries import Queries
from outbox.rows import Filter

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


def migrate(db: sqlite3.Connection, *, source: int, target: int, schema: str) -> None:
    if source < 5 and erase_queries(db):
        with suppress(sqlite3.OperationalError):  # a disk without room for it must not stop the upgrade
            db.execute("VACUUM")  # or their bytes would stay in the file's unused space
            db.execute("PRAGMA wal_checkpoint(TRUNCATE)")
    db.create_function("code_of_text", 2, _code_of_text)
    with closing(sqlite3.connect(":memory:")) as fresh:
        fresh.executescript(schema)
        steps = "".join(f"{step};\n" for step in _steps(db, fresh, source))
    # The first two keep references from following a table that is set aside, or from going with it.
    # The third overwrites its pages, which hold sealed credentials.
    db.executescript("PRAGMA foreign_keys = OFF; PRAGMA legacy_alter_table = ON; PRAGMA secure_delete = ON")
    with db:
        db.executescript(
            f"BEGIN IMMEDIATE; {steps} PRAGMA user_version = {target}; PRAGMA incremental_vacuum"
        )
        if source < 2:
            _find_troubles(Queries(db))


def _steps(db: sqlite3.Connection, fresh: sqlite3.Connection, source: int) -> Iterator[str]:
    for kind in ("trigger", "view", "index"):
        yield from (f'DROP {kind} "{name}"' for name in _definitions(db, kind))
    earlier, set_aside = _definitions(db, "table"), []
    for name, sql in _definitions(fresh, "table").items():
        if name not in earlier:
            yield sql
        elif _bare(sql) != _bare(earlier[name]):
            set_aside.append(f"earlier_{name}")
            kept = ", ".join(_columns(db, name) & _columns(fresh, name))
            yield f"""ALTER TABLE {name} RENAME TO earlier_{name}; {sql};
                UPDATE sqlite_sequence SET name = '{name}' WHERE name = 'earlier_{name}';
                INSERT INTO {name} ({kept}) SELECT {kept} FROM earlier_{name}"""
    for kind in ("index", "view"):
        yield from _definitions(fresh, kind).values()
    for script in sorted(Path(__file__).parent.glob("[0-9].sql")):
        if source < int(script.stem):
            yield script.read_text(encoding="utf-8")
    yield from (f"DROP TABLE {name}" for name in set_aside)
    yield from _definitions(fresh, "trigger").values()


def _definitions(db: sqlite3.Connection, kind: str) -> dict[str, str]:
    sql = "SELECT name, sql FROM sqlite_schema WHERE type = ? AND name NOT LIKE 'sqlite%'"
    return dict(db.execute(sql, [kind]))


def _bare(definition: str) -> str:
    return re.sub(r"--.*|\s", "", definition)


def _columns(db: sqlite3.Connection, table: str) -> set[str]:
    return {name for (name,) in db.execute("SELECT name FROM pragma_table_info(?)", [table])}


def _find_troubles(queries: Queries) -> None:
    """Format 1 kept none, and does not tell which refusals came in a row."""
    for entry in queries.matching(Filter((State.PARKED, State.REJECTED))):
        if entry.state is State.PARKED or not queries.troubles.is_replaced(entry):
            queries.troubles.note(entry, is_news=False)


def erase_queries(db: sqlite3.Connection) -> bool:
    """For formats 1 to 4, which stored targets whole. The format stays. Gives whether there were any.

    They are not sealed, since reading an outbox takes no secret. DuckBrain ignores them on a write.
    """
    heads = (
        (entry_id, json.loads(head)) for entry_id, head in db.execute("SELECT entry_id, head FROM requests")
    )
    found = [(entry_id, *head) for entry_id, head in heads if harmless(head[0]) != head[0]]
    if not found:
        return False
    with db:
        db.execute("BEGIN IMMEDIATE")
        # They forbid these changes, or would take them for news.
        triggers = db.execute(
            "SELECT name, sql FROM sqlite_schema WHERE type = 'trigger' ORDER BY rowid"
        ).fetchall()
        for name, _ in triggers:
            db.execute(f'DROP TRIGGER "{name}"')
        for entry_id, target, headers in found:
            head = json.dumps([harmless(target), headers])
            db.execute("UPDATE requests SET head = ? WHERE entry_id = ?", (head, entry_id))
            for secret in secrets_of(target):
                for statement in _HIDE:
                    db.execute(
                        statement, {"id": entry_id, "secret": secret.encode(errors="replace").decode()}
                    )
        for _, sql in triggers:
            db.execute(sql)
    return True


_HIDE = (
    "UPDATE entries SET cause = replace(cause, :secret, '[hidden]') WHERE id = :id",
    # A namespace with a question mark was refused, so nothing depends on the rest of its name.
    "UPDATE entries SET namespace = replace(namespace, '?' || :secret, '?') WHERE id = :id",
    "UPDATE history SET cause = replace(cause, :secret, '[hidden]') WHERE entry_id = :id",
    """UPDATE receipts SET body = CAST(replace(CAST(body AS TEXT), :secret, '***') AS BLOB)
    WHERE entry_id = :id AND json_extract(head, '$[0]') >= 400""",
)
