"""What the bridge is told of the way to DuckBrain."""

from pathlib import Path
from typing import NamedTuple

from outbox.entry import Headers
from proxy.duckbrain.address import Address

# For what is answered at once unless something hangs.
SHORT_TIMEOUT = 5.0


class Route(NamedTuple):
    api: Address
    outbox: Path
    credential: Headers = ()
    upstream_host: str | None = None
    secret: bytes | None = None
