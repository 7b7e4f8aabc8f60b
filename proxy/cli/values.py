"""The kinds of value that a setting takes. Each reads a flag, a variable and a TOML value alike."""

import os
import re
from collections.abc import Callable
from datetime import datetime, tzinfo
from pathlib import Path
from typing import Any

import click

from proxy.duckbrain.address import is_host, parse_address
from proxy.duckbrain.write import Refusal, checked_namespace
from proxy.inputs import duration, finding, quantity
from proxy.reconcile.keys import is_run_id, parse_accepted, parse_prefix, parse_template, parse_ticks
from proxy.server.settings import Endpoint

_BYTES = {"": 1, "b": 1} | {
    letter + ending: base**power
    for power, letter in enumerate("kmg", start=1)
    for ending, base in (("", 1024), ("ib", 1024), ("b", 1000))
}


class _Kind(click.ParamType[Any]):
    def __init__(self, name: str, parse: Callable[[str], object]) -> None:
        self.name = name
        self._parse = parse

    def convert(self, value: object, param: click.Parameter | None, ctx: click.Context | None) -> object:
        try:
            return self._parse(str(value))
        except ValueError as error:
            self.fail(str(error), param, ctx)


class _FileName(_Kind):
    def shell_complete(self, ctx: click.Context, param: click.Parameter, incomplete: str) -> list[Any]:
        return click.Path().shell_complete(ctx, param, incomplete)


def _duration_or_zero(text: str) -> float:
    return 0.0 if re.fullmatch(r"0+(\.0*)? *(ms|[smhd])?", text.strip().lower()) else duration(text)


def _size(text: str) -> int:
    size = int(quantity(text, _BYTES, "a size; give bytes, or a number with KB, KiB, MB, MiB, GB or GiB"))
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


ACCEPTED = _Kind("template[@from-to]", parse_accepted)
ADDRESS = _Kind("url", parse_address)
COUNT = _Kind("number", _count)
DURATION = _Kind("duration", duration)
DURATION_OR_ZERO = _Kind("duration", _duration_or_zero)
ENTRY_ID = _Kind("id", _entry_id)
ENDPOINT = _Kind("host:port", _endpoint)
FINDING = _Kind("finding", lambda text: finding(_text(text)))
HOST = _Kind("host", _host)
LIMIT = _Kind("number", lambda text: 0 if text.strip() == "0" else _count(text))
NAME = _Kind("name", _name)
NAMESPACE = _Kind("name", _namespace)
PATH = _FileName("path", _path)
PREFIX = _Kind("prefix", parse_prefix)
SIZE = _Kind("size", _size)
TEMPLATE = _Kind("template", parse_template)
TEXT = _Kind("text", _text)
TICK = _Kind("tick", lambda text: text if is_run_id(text) else _count(text))
TICKS = _Kind("ticks", parse_ticks)
TOKEN = _Kind("token", _token)
ZONE = _Kind("zone", _zone)
