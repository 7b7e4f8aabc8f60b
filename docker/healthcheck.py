"""The image's health check: exits 0 if the proxy in this container takes writes, and otherwise 1.

The address is read from the kernel, since a flag, a variable or a config file may have set it. With host
networking, a guess could also be answered by some other proxy.
"""

import http.client
import json
import os
import struct
import sys
from collections.abc import Iterable, Iterator
from contextlib import closing, suppress
from ipaddress import ip_address
from pathlib import Path
from urllib.parse import urlsplit

_LISTEN = "0A"
_TIMEOUT = 8


def servers() -> Iterator[Path]:
    """The folders in /proc of this user's `duckbrain-proxy serve`. Under an init, that is not process 1."""
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            words = (process / "cmdline").read_bytes().split(b"\0")
            is_server = b"serve" in words and any(word.endswith(b"duckbrain-proxy") for word in words)
            if is_server and process.stat().st_uid == os.geteuid():
                yield process


def _console_ports(open_files: Iterable[str]) -> Iterator[int | None]:
    """`serve` notes its console's address beside the outbox."""
    for file in open_files:
        with suppress(OSError, ValueError):
            yield urlsplit(json.loads(Path(f"{file}.console").read_bytes())[0]).port


def addresses(process: Path) -> Iterator[tuple[str, int]]:
    """Where a process's listening sockets can be reached, apart from the console's."""
    held = set()
    for descriptor in process.glob("fd/*"):
        with suppress(OSError):
            held.add(str(descriptor.readlink()))
    consoles = set(_console_ports(held))
    for table, loopback in (("net/tcp", "127.0.0.1"), ("net/tcp6", "::1")):
        with suppress(OSError):
            for row in map(str.split, (process / table).read_text().splitlines()[1:]):
                if row[3] == _LISTEN and f"socket:[{row[9]}]" in held:
                    digits, port = row[1].split(":")
                    # The kernel prints an address as 32-bit words in the machine's byte order.
                    words = struct.iter_unpack(">I", bytes.fromhex(digits))
                    host = ip_address(b"".join(struct.pack("=I", word) for (word,) in words))
                    if int(port, 16) not in consoles:
                        yield loopback if host.is_unspecified else str(host), int(port, 16)


def fault(processes: Iterable[Path]) -> str | None:
    """Why the proxy takes no writes, if it doesn't."""
    for address in (each for process in processes for each in addresses(process)):
        try:
            with closing(http.client.HTTPConnection(*address, timeout=_TIMEOUT)) as connection:
                connection.request("GET", "/_proxy/ready")
                reply = connection.getresponse()
                body = reply.read(1000).decode(errors="replace")
        except (OSError, http.client.HTTPException) as error:
            return f"the proxy gave no answer on port {address[1]}: {error}"
        # Any other status is the console's, whose note may be unwritten or out of this process's sight.
        if reply.status in (200, 503):
            return None if reply.status == 200 else f"the proxy answered {reply.status}: {body}"
    return "the proxy is not listening"


if __name__ == "__main__":
    if os.geteuid() == 0:  # as under Compose. The kernel shows a process's sockets only to its own user.
        outbox = Path("/var/lib/duckbrain-proxy").stat()
        os.setgid(outbox.st_gid)
        os.setuid(outbox.st_uid)
    sys.exit(fault(servers()))
