"""Which versions of MCP the proxy accepts in DuckBrain's place, and how it refuses the others. No I/O."""

from collections.abc import Iterable, Sequence

from proxy.duckbrain import results, rpc
from proxy.duckbrain.body import Refusal
from proxy.duckbrain.results import Json

# August and November both take these. Any other counts only once this DuckBrain has agreed to it.
ALWAYS_SPOKEN = ("2024-10-07", *results.HANDSHAKE_VERSIONS)
UNSUPPORTED = -32022


class Unsupported(Refusal):
    def __init__(self, version: str, spoken: Sequence[str]) -> None:
        said = f"DuckBrain has not agreed to version {version[:40]!r} of MCP; use {spoken[-1]}"
        super().__init__(400, "UNSUPPORTED_PROTOCOL_VERSION", said)
        # From this a client picks another version.
        self.data = {"supported": list(spoken), "requested": version}


def named_in(headers: Iterable[tuple[str, str]]) -> str | None:
    """DuckBrain goes by this header alone, and joins its values if it is repeated."""
    values = [value for name, value in headers if name.lower() == "mcp-protocol-version"]
    return ", ".join(values) if values else None


def refusal_of(call: rpc.Message, version: str | None, spoken: Sequence[str] = ALWAYS_SPOKEN) -> Json | None:
    """None if the version is spoken, or if the call is there to agree on one."""
    if version is None or version in spoken or call.method in ("initialize", "server/discover"):
        return None
    refusal = Unsupported(version, spoken)
    return results.error(UNSUPPORTED, str(refusal), refusal.data) | {"id": call.id}
