"""`python -m tests.unit.outbox.make_fixture` writes an outbox of today's format, for later releases to open.

Never run it over the fixture of a format that has been released. Raise `FORMAT`, and it writes a new one.
"""

import hashlib
import json
import shutil
from contextlib import closing
from pathlib import Path
from tempfile import TemporaryDirectory

from outbox import reader
from outbox.entry import Move, Receipt, Request
from outbox.rows import Filter
from outbox.store import Database
from proxy.duckbrain.parsed import ParsedWrite
from proxy.engine.interface import WriteOptions
from proxy.engine.repeats import admit, draft_of
from proxy.testing import Brain
from tests.harness import narration

FOLDER = Path(__file__).with_name("formats")
SECRET, API_KEY = b"the secret of a test", "the-key-of-a-test"

_AT = 1_786_000_000.0
_SENT, _POSTED = (Move.SEND,), (Move.SEND, Move.ACCEPT)
# Key, content, moves, and whether DuckBrain has the record.
_ENTRIES = (
    ("/confirmed", "naïve 🦆", (*_POSTED, Move.CONFIRM), True),
    ("/posted", "to be read back", _POSTED, True),
    ("/unknown/landed", "to be adopted", _SENT, True),
    ("/unknown/lost", "A", _SENT, False),
    ("/unknown/lost", "B", (), False),
    ("/pending", "to be sent", (), False),
    ("/parked", "to be retried", (*_POSTED, Move.PARK), True),
    ("/rejected", "refused", (*_SENT, Move.REJECT), False),
    ("/discarded", "given up", (Move.DISCARD,), False),
)


def schema_digest():
    return hashlib.sha256(Path(reader.__file__).with_name("schema.sql").read_bytes()).hexdigest()


def contents(queries):
    """What an outbox holds, in plain values that no release may read differently."""
    return [
        {
            **{
                name: getattr(entry, name)
                for name in ("id", "state", "namespace", "key", "memory_id", "cause")
            },
            "body": queries.request(entry.id).body.decode(),
            # A fixture is a copy, and opening one adds that line.
            "history": " ".join(
                each.action for each in queries.history(entry.id) if each.action != "from_backup"
            ),
            "answer": (receipt := queries.receipt(entry.id)) and receipt.body.decode(),
        }
        for entry in queries.matching(Filter())
    ]


def _add(database, brain, key, content, moves, has_landed):
    body = json.dumps(narration(key, content)).encode()
    request = Request("/api/memories?namespace=h3", (("Content-Type", "application/json"),), body)
    options = WriteOptions(
        credential=(("X-API-Key", API_KEY),),
        idempotency_key=f"{key} {content}",
    )
    edits = database.edits
    entry = admit(
        edits, draft_of(ParsedWrite.of(request), options, database.sealer, at=_AT), request, may_send=False
    ).entry
    memory_id = brain.seed("h3", key, content)["id"] if has_landed else None
    for move in moves:
        cause = "a cause" if move in (Move.PARK, Move.REJECT, Move.DISCARD) else None
        entry = edits.move(
            entry, move, at=_AT, cause=cause, memory_id=memory_id if move is Move.ACCEPT else None
        )
        if move is Move.ACCEPT:
            edits.keep_receipt(entry, Receipt(201, (), json.dumps({"id": memory_id}).encode()))


def main():
    with TemporaryDirectory() as folder:
        path, brain = Path(folder, "outbox.db"), Brain(Path(folder, "namespaces"), clock=lambda: _AT)
        with closing(Database(path, secret=SECRET, lead=True)) as database:
            database.edits.keep_setting("upstream", "http://127.0.0.1:3000")
            for each in _ENTRIES:
                _add(database, brain, *each)
            entries = contents(database.edits)
        files = (file for file in sorted(brain.root.rglob("*")) if file.is_file())
        upstream = {str(file.relative_to(brain.root)): file.read_text() for file in files}
        about = {"schema": schema_digest(), "entries": entries, "upstream": upstream}
        shutil.copyfile(path, FOLDER / f"{reader.FORMAT}.sqlite")
        (FOLDER / f"{reader.FORMAT}.json").write_text(json.dumps(about, indent=1) + "\n")


if __name__ == "__main__":
    main()
