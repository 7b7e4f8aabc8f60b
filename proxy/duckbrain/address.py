"""Where DuckBrain is: an HTTP or HTTPS URL, or a unix socket. And how the names of hosts are compared."""

import ipaddress
import os
import re
from contextlib import suppress
from typing import NamedTuple
from urllib.parse import urlsplit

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
