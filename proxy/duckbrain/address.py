"""Where DuckBrain is, and which DuckBrain an outbox belongs to. Only `serve` may move it to another."""

import ipaddress
import os
import re
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit

from outbox.edits import Edits
from outbox.entry import UNFINISHED
from outbox.files import OutboxError
from outbox.queries import Queries

_FORMS = "give http://HOST:PORT, https://HOST:PORT or unix:PATH"
_HOST = re.compile(r"([\w.-]+|\[[0-9a-f:.]+\])(:\d+)?", re.ASCII | re.IGNORECASE)


class Address(NamedTuple):
    scheme: str
    authority: str
    # Stands before every path, for a DuckBrain that is mounted below a gateway's root.
    base_path: str = ""
    socket: str | None = None

    def __str__(self) -> str:
        return f"unix:{self.socket}" if self.socket else f"{self.scheme}://{self.authority}{self.base_path}"


def parse_address(text: str) -> Address:
    """Raises `ValueError`, whose message never repeats `text`: that may hold a password."""
    if text.startswith("unix:"):
        path = text.removeprefix("unix:").removeprefix("//")
        if not path:
            raise ValueError("unix: needs the socket's path after it")
        # DuckBrain checks Host on its socket too.
        return Address("http", "localhost", socket=os.path.abspath(os.path.expanduser(path)))  # noqa: PTH100, PTH111
    try:
        url = urlsplit(text.strip())
        port = url.port
        (url.hostname or "").encode("idna")  # as the resolver will, which refuses an empty or a long label
    except ValueError:
        raise ValueError(f"its host or port is not valid; {_FORMS}") from None
    if "@" in url.netloc:
        raise ValueError("it holds a user name or password; callers send their own credentials")
    if url.scheme not in ("http", "https") or not is_host(url.netloc) or port == 0:
        raise ValueError(f"it is not a URL; {_FORMS}")
    if url.query or url.fragment or not re.fullmatch(r"[!-~]*", url.path):
        raise ValueError(f"it has a query, a fragment or a path that is not percent-encoded; {_FORMS}")
    if "/api/memories" in url.path.lower():
        raise ValueError("give DuckBrain's base URL, without /api/memories")
    return Address(url.scheme, url.netloc.lower(), url.path.rstrip("/"))


def is_host(text: str) -> bool:
    """Whether `text` can stand in a `Host` header."""
    return _HOST.fullmatch(text) is not None


def is_same_server(one: str, other: str) -> bool:
    """For two addresses as `Address` prints them. DuckBrain answers to both of its loopback names."""
    a, b = (re.sub(r"^(https?://)localhost(?=[:/]|$)", r"\g<1>127.0.0.1", each) for each in (one, other))
    return a == b


def host_name(host: str) -> str:
    """A `Host` value without its port, brackets or letter case."""
    name, colon, port = host.lower().rpartition(":")
    has_port = colon and (port.isdigit() or not port) and (":" not in name or name.endswith("]"))
    bare = name if has_port else host.lower()
    return bare.removeprefix("[").removesuffix("]")


def is_loopback(name: str) -> bool:
    with suppress(ValueError):
        return name in ("localhost", "127.0.0.1") or ipaddress.ip_address(name).is_loopback
    return False


# Which DuckBrain an outbox belongs to, and who may change that.

# The outbox's settings: when the upstream last changed, whether the new one has served an earlier record,
# and the folder that has proved to be DuckBrain's store.
REBOUND_AT, SAME_STORE, REMEMBERED = "rebound_at", "same_store", "store"
# The setting in which the checks note whether DuckBrain is of the November generation.
IS_NOVEMBER = "is_november"


class WrongUpstream(OutboxError):
    """The outbox belongs to another DuckBrain."""


def bind_for_serve(edits: Edits, *, upstream: str, rebind: bool) -> None:
    """Another DuckBrain would show every sent entry as absent, and get the callers' credentials too."""
    former, unfinished = edits.setting("upstream"), edits.count(UNFINISHED)
    if former and not is_same_server(former, upstream) and unfinished and not rebind:
        raise WrongUpstream(
            f"the outbox has unfinished entries ({unfinished}) for {former}; start with that --upstream, "
            f"or add --rebind to deliver them to {upstream}"
        )
    if former and not is_same_server(former, upstream):
        # What was confirmed before may not be there, and the old folder may be left behind as a copy.
        edits.keep_setting(REBOUND_AT, time.time())
        edits.drop_setting(SAME_STORE)
        edits.drop_setting(REMEMBERED)
    if former != upstream:
        edits.keep_setting("upstream", upstream)


def bind_for_command(edits: Edits, *, upstream: str, outbox: Path) -> None:
    """Unlike `serve`, a command never moves an outbox to another DuckBrain, even an idle one."""
    bound = edits.setting("upstream")
    if bound is None:
        edits.keep_setting("upstream", upstream)
    check_bound(bound, upstream=upstream, outbox=outbox)


def check_bound(bound: str | None, *, upstream: str, outbox: Path) -> None:
    if bound and not is_same_server(bound, upstream):
        raise WrongUpstream(
            f"the outbox {outbox} belongs to {bound}, not to {upstream}; "
            "give that address as --api, or --outbox another path"
        )


def outbox_identity(queries: Queries) -> str:
    """Equal for one outbox with one upstream, and reveals neither."""
    import hashlib  # it loads OpenSSL, which `status` can do without

    return hashlib.sha256(queries.setting("salt") + str(queries.setting("upstream")).encode()).hexdigest()
