"""A query string can hold a credential. So of a request's query, only the namespace is stored in the clear.

The rest is sealed with the entry's credential, and is erased with it.
"""

import json
import sqlite3
from urllib.parse import unquote_plus

# A shorter value, such as `true`, would match in text that has nothing to do with it.
_SHORTEST_SECRET = 8


def _split(target: str) -> tuple[str, list[str]]:
    """What is known to be harmless, and the parameters that are not."""
    path, _, query = target.partition("?")
    kept, others = list[str](), list[str]()
    for parameter in filter(None, query.split("&")):
        if unquote_plus(parameter.partition("=")[0]) == "namespace":
            # As in `?namespace=h3?token=…`. The mark stays, so that the guard goes on refusing that name.
            named, mark, stray = parameter.partition("?")
            kept.append(named + mark)
            others += filter(None, [stray])
        else:
            others.append(parameter)
    return (path + "?" * bool(kept) + "&".join(kept) if others else target), others


def harmless(target: str) -> str:
    return _split(target)[0]


def secrets_of(target: str) -> list[str]:
    """The parts of its query that an error message might echo, the longest first."""
    parameters = {spelling for each in _split(target)[1] for spelling in (each, unquote_plus(each))}
    values = {each.split("=", 1)[-1] for each in parameters}
    found = {each for each in parameters if "=" in each[1:-1]}
    found |= {each for each in values if len(each) >= _SHORTEST_SECRET}
    return sorted(found, key=lambda each: (-len(each), each))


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
