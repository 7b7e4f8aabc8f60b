"""Reads what a user types: in a flag, a variable, the config file, a Python argument or the page.

Each reader takes text, and raises a `ValueError` that says what to give instead. The readers of secrets never
repeat the text.
"""

import math
import os
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from datetime import datetime, tzinfo
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote, urlsplit

from outbox.entry import Headers
from proxy.duckbrain.address import Address, is_host, parse_address
from proxy.duckbrain.write import Refusal, checked_namespace
from proxy.health.findings import FindingCode
from proxy.reconcile.keys import is_run_id, parse_accepted, parse_prefix, parse_template, parse_ticks

LONGEST_API_KEY = 8192
URL_SCHEME = r"[A-Za-z][A-Za-z0-9+.-]{0,19}://"
_SECONDS = {"": 1, "ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86400}
_BYTES = {"": 1, "b": 1} | {
    letter + ending: base**power
    for power, letter in enumerate("kmg", start=1)
    for ending, base in (("", 1024), ("ib", 1024), ("b", 1000))
}


class Kind(NamedTuple):
    """A kind of value. `--help` shows its name."""

    name: str
    parse: Callable[[str], Any]
    choices: Sequence[str] = ()


class Endpoint(NamedTuple):
    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


def one_of(*choices: str) -> Kind:
    def parse(text: str) -> str:
        if text not in choices:
            raise ValueError(f"{text!r} is not one of {', '.join(map(repr, choices))}")
        return text

    return Kind("choice", parse, choices)


def _quantity(text: str, units: Mapping[str, float], forms: str) -> float:
    match = re.fullmatch(r"(\d+\.?\d*|\.\d+) *([a-z]*)", text.strip().lower(), re.ASCII)
    if not match or match[2] not in units or not math.isfinite(float(match[1])):
        raise ValueError(f"{text!r} is not {forms}")
    return float(match[1]) * units[match[2]]


def duration(text: str) -> float:
    seconds = _quantity(text, _SECONDS, "a duration; give seconds, or a number with s, m, h or d")
    if not 0 < seconds < 1e10:
        raise ValueError(f"{text!r} is out of range; a duration is more than zero and less than 300 years")
    return seconds


def finding(text: str) -> tuple[str, ...]:
    """A finding's id, as a `Filter` takes it."""
    code, has_subject, subject = text.partition(":")
    if code not in list(FindingCode):
        raise ValueError(f"{code!r} is no finding's code; `status --json` gives each finding's id")
    return (code, unquote(subject)) if has_subject else (code,)


def credential(key: str, where: str) -> Headers:
    key = key.strip()
    if not (0 < len(key) <= LONGEST_API_KEY and key.isascii() and key.isprintable()):
        raise ValueError(f"{where} must hold the API key alone: one line of ASCII")
    return (("X-API-Key", key),)


def _duration_or_zero(text: str) -> float:
    return 0.0 if re.fullmatch(r"0+(\.0*)? *(ms|[smhd])?", text.strip().lower()) else duration(text)


def _size(text: str) -> int:
    size = int(_quantity(text, _BYTES, "a size; give bytes, or a number with KB, KiB, MB, MiB, GB or GiB"))
    if size < 1:
        raise ValueError(f"{text!r} is less than one byte")
    if size >= 2**63:
        raise ValueError(f"{text!r} is more than any disk holds")
    return size


def _count(text: str) -> int:
    if not re.fullmatch(r"\d{1,9}", text.strip(), re.ASCII) or int(text) < 1:
        raise ValueError(f"{text!r} is not a whole number from 1 up")
    return int(text)


def _entry_id(text: str) -> int:
    if not re.fullmatch(r"\d{1,18}", text, re.ASCII):
        raise ValueError(
            f"{text!r} is not an entry id; `outbox list` shows them, and --prefix chooses by key"
        )
    return int(text)


def _endpoint(text: str) -> Endpoint:
    host, _, port = text.strip().rpartition(":")
    if not (
        is_host(host) and port.isascii() and port.isdigit() and int(port) < 65536 and is_host(text.strip())
    ):
        raise ValueError(f"{text!r} is not HOST:PORT, such as 127.0.0.1:8765 or [::1]:8765")
    return Endpoint(host.strip("[]"), int(port))


def _host(text: str) -> str:
    if not is_host(text):
        raise ValueError(f"{text!r} is not a host name, such as localhost or proxy.internal")
    return text


def _path(text: str) -> Path:
    if not text or "\0" in text:
        raise ValueError(f"{text!r} is not a path")
    try:
        os.fsencode(text)
        return Path(text).expanduser()
    except UnicodeEncodeError:
        raise ValueError(f"this locale cannot spell the path {text!r}; set LC_ALL=C.UTF-8") from None
    except RuntimeError:
        raise ValueError(f"the home folder in {text!r} is not known") from None


def _text(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise ValueError("it is not valid UTF-8") from None
    return text


def _token(text: str) -> str:
    if not re.fullmatch(r"[!-~]{1,1024}", text):
        raise ValueError("it must be 1 to 1024 characters of ASCII, without spaces")
    return text


def _name(text: str) -> str:
    if not (0 < len(text) <= 200 and text.isprintable() and text == text.strip()):
        raise ValueError(f"{text!r} is no name: give 1 to 200 visible characters, without a space at an end")
    return text


def _zone(text: str) -> tzinfo | None:
    from zoneinfo import ZoneInfo

    try:
        if offset := re.fullmatch(r"(?:UTC)?([+-]\d\d:?\d\d)|UTC", text.upper()):
            return datetime.strptime(offset[1] or "Z", "%z").tzinfo
        return ZoneInfo(text)
    except (KeyError, ValueError, OSError):
        raise ValueError(f"{text!r} is not a time zone, such as UTC, -05:00 or America/Chicago") from None


def _namespace(text: str) -> str:
    if not text or text != text.strip():
        raise ValueError(f"{text!r} is empty, or has a space at one end")
    try:
        return checked_namespace(_text(text))
    except Refusal as refusal:
        raise ValueError(str(refusal)) from None


def _switch(text: str) -> bool:
    word = text.strip().lower()
    if word not in ("1", "true", "t", "yes", "y", "on", "0", "false", "f", "no", "n", "off", ""):
        raise ValueError(f"{text!r} is neither true nor false")
    return word in ("1", "true", "t", "yes", "y", "on")


def _api(text: str) -> Address:
    address = parse_address(text)
    if address.base_path.endswith("/mcp"):
        base = str(address).removesuffix("/mcp")
        raise ValueError(f"a URL that ends in /mcp is for an MCP client; give {base}")
    return address


def _secret_url(text: str) -> str:
    url = text.strip()
    if not (re.fullmatch(rf"{URL_SCHEME}\S*", url) and url.isprintable()):
        raise ValueError("it is no URL; give one such as https://host/path, without spaces")
    if not _is_web(url):
        return url
    with suppress(ValueError):
        parts = urlsplit(url)
        if (parts.hostname or "").encode("idna") and parts.port != 0:
            return url
    raise ValueError("its host or port is missing or not valid")


def _secret_web_url(text: str) -> str:
    if not _is_web(url := _secret_url(text)):
        raise ValueError("it must start with http:// or https://")
    return url


def _is_web(url: str) -> bool:
    return url.partition(":")[0].lower() in ("http", "https")


ACCEPTED = Kind("template[@from-to]", parse_accepted)
ADDRESS = Kind("url", parse_address)
API = Kind("url", _api)
COUNT = Kind("number", _count)
DURATION = Kind("duration", duration)
DURATION_OR_ZERO = Kind("duration", _duration_or_zero)
ENDPOINT = Kind("host:port", _endpoint)
ENTRY_ID = Kind("id", _entry_id)
FINDING = Kind("finding", lambda text: finding(_text(text)))
HOST = Kind("host", _host)
LIMIT = Kind("number", lambda text: 0 if text.strip() == "0" else _count(text))
NAME = Kind("name", _name)
NAMESPACE = Kind("name", _namespace)
PATH = Kind("path", _path)
PREFIX = Kind("prefix", parse_prefix)
SECRET_URL = Kind("url", _secret_url)
SECRET_WEB_URL = Kind("url", _secret_web_url)
SIZE = Kind("size", _size)
SWITCH = Kind("switch", _switch)
TEMPLATE = Kind("template", parse_template)
TEXT = Kind("text", _text)
TICK = Kind("tick", lambda text: text if is_run_id(text) else _count(text))
TICKS = Kind("ticks", parse_ticks)
TOKEN = Kind("token", _token)
ZONE = Kind("zone", _zone)
