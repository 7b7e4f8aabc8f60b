"""What a session begins with if DuckBrain is down and has never answered its credential."""

from proxy.duckbrain import remember, results, rpc, versions
from proxy.duckbrain.results import Json
from proxy.duckbrain.write import DOMAINS

_REMEMBER = {
    "name": remember.TOOL,
    "description": "Store a memory. While DuckBrain is down it is queued, and delivered later.",
    "inputSchema": {
        "type": "object",
        "properties": {
            "key": {"type": "string", "description": "A path that begins with a slash, such as /notes/1"},
            "domain": {"type": "string", "enum": list(DOMAINS)},
            "attributes": {"type": "object", "description": "Facts about the memory; may be empty"},
            "embedding_text": {"type": "string", "description": "The memory's text"},
            "namespace": {"type": "string"},
        },
        "required": ["key", "domain", "attributes", "embedding_text"],
    },
}
_SERVER = {
    "protocolVersion": results.HANDSHAKE_VERSIONS[-1],
    "capabilities": {"tools": {"listChanged": True}},
    "serverInfo": {"name": "duckbrain", "version": "unknown"},
}


def first_answer(call: rpc.Message, version: str) -> Json:
    """For a request of the handshake."""
    if refusal := versions.refusal_of(call, version or None):
        return refusal
    known: dict[str, Json] = {"initialize": _SERVER, "tools/list": {"tools": [_REMEMBER]}}
    response = results.from_earlier(call, known.get(call.method)) or {}
    return results.answering(call, response, version)
