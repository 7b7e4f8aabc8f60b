"""Whatever the bytes, the guard refuses them cleanly, or DuckBrain understands them as the proxy does."""

import gzip
import json
import zlib
from pathlib import Path
from tempfile import TemporaryDirectory

from proxy.duckbrain.write import BODY_LIMIT, Refusal, parse_write
from proxy.testing import Brain, Request

_BODY = json.dumps({"key": "/k", "domain": "event", "content": "c", "attributes": {"a": [1, {"b": ""}]}})
# An input is the query, the content type's parameters, the encoding and the body, with a newline between.
SEEDS = [
    b"namespace=h3\n\n\n" + _BODY.encode(),
    b'\n; charset="utf-16"\n\n' + _BODY.encode("utf-16"),
    b"namespace=a%20b&x\n\ngzip\n" + gzip.compress(_BODY.encode()),
    b"\n\ndeflate\n" + zlib.compress(_BODY.encode()),
]
WORDS = [
    *('"namespace":', '"A":', r"\ud83d", r"\ude00", r"\u0000", "\ufeff"),
    *("1e19", "1e400", "-0", "null", "false", "utf-32be", "%ff"),
]


def check(data):
    *head, body = (data.split(b"\n", 3) + [b""] * 3)[:4]
    query, parameters, encoding = (part.decode(errors="surrogateescape") for part in head)
    target = f"/api/memories?{query}"
    headers = {"Content-Type": f"application/json{parameters}", "Content-Encoding": encoding}
    try:
        write = parse_write(target, headers.items(), body, max_body=BODY_LIMIT)
    except Refusal as refusal:
        status, key = refusal.status, refusal.key
    else:
        # As plain UTF-8, since the stand-in reads odd headers more crudely than DuckBrain does.
        plain = {"Host": "localhost", "Content-Type": "application/json"}
        return _compare(write, Request("POST", target, plain, write.text.encode(errors="backslashreplace")))
    assert status in (400, 413, 415)
    assert key.encode() is not None  # it goes into the outbox
    return None


def _compare(write, request):
    assert len(write.plain) <= BODY_LIMIT
    with TemporaryDirectory() as folder:
        brain = Brain(Path(folder))
        created = brain.handle(request)
        # The guard leaves the list of domains to DuckBrain, which refuses a wrong one plainly.
        if created.status == 400 and "domain" in created.json()["error"]:
            return
        assert created.status == 201, created.body
        [record] = brain.records(write.namespace or "default")
        assert (record["key"], record["embedding_text"]) == (write.key, write.content)
        query = request.target.partition("?")[2]
        assert brain.handle(Request("GET", f"/api/memories/{record['id']}?{query}")).status == 200
