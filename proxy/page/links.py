"""One-time sign-in links. `serve` keeps a secret beside the outbox, and whoever can read that can sign one.

The secret is not in the outbox itself, so that a backup opens no console.
"""

import hmac
import json
import secrets
import stat
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from outbox.files import beside

ROOT = "/_proxy/"
LIFE = 600


class Signer(NamedTuple):
    # The console's.
    url: str
    secret: str

    def link(self) -> str:
        ticket = f"{time.monotonic() + LIFE:.0f}.{secrets.token_urlsafe(9)}"
        return f"{self.url}{ROOT}sign-in?ticket={ticket}.{self._signature(ticket)}"

    def expiry(self, ticket: str) -> int:
        """0 for a ticket that this secret has not signed."""
        signed, _, signature = ticket.rpartition(".")
        is_ours = ticket.isascii() and hmac.compare_digest(signature, self._signature(signed))
        return int(signed.partition(".")[0]) if is_ours else 0

    def _signature(self, text: str) -> str:
        return hmac.digest(self.secret.encode(), text.encode(), "sha256")[:16].hex()


@contextmanager
def published(signer: Signer, outbox: Path) -> Iterator[None]:
    """Raises `OSError`."""
    file = beside(outbox, ".console")
    try:
        file.unlink(missing_ok=True)
        file.touch(mode=0o600)
        file.write_text(json.dumps(signer))
        file.chmod(stat.S_IMODE(outbox.stat().st_mode))
        yield
    finally:
        with suppress(OSError):
            file.unlink()


def signer_of(outbox: Path) -> Signer | None:
    """That of the proxy which serves `outbox`, or last did. Raises `OSError`."""
    with suppress(FileNotFoundError, ValueError, TypeError):
        return Signer(*json.loads(beside(outbox, ".console").read_bytes()))
    return None
