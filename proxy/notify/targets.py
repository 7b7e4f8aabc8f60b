"""Sends one message to one URL. No error holds more of a URL than its scheme."""

import asyncio
import logging
import os
import re
import time
import warnings
from collections.abc import Sequence
from typing import TYPE_CHECKING

import aiohttp

from proxy.health.words import timestamp
from proxy.notify.incidents import Message

if TYPE_CHECKING:
    from apprise import Apprise

_TIMEOUT = 10.0
# Chat services share no way to escape a mention or markup, but none acts on the full-width forms.
_MARKUP = re.compile(r"[@*~`|<>\[\]\\&#]|(?<![^\W_])_|_(?![^\W_])")
# Advice holds commands, which must stay as they are unless a namespace in one would mention or link.
_MENTION_OR_LINK = re.compile(r"(?<!\w)@|@(?=everyone|here)|<|\](?=\()")
_TO_FULL_WIDTH = 0xFEE0


class Undelivered(Exception):
    """The receiver did not take it. The message names the cause."""


class Target:
    def __init__(self, url: str, number: int) -> None:
        """Raises `ValueError` if nothing can be sent to `url`."""
        scheme = url.partition("://")[0].lower()
        self.url = url
        self.name = f"--notify URL {number} ({scheme}://)"
        self._apprise = None if scheme in ("http", "https") else _apprise_for(url, self.name)

    async def send(self, message: Message) -> None:
        """Raises `Undelivered`."""
        if self._apprise is None:
            await request("POST", self.url, message._asdict())
        elif not await asyncio.to_thread(_notify, self._apprise, message):
            raise Undelivered("Apprise could not deliver it; `apprise -vv -b test URL` shows why")


def targets_of(urls: Sequence[str]) -> list[Target]:
    """Raises `ValueError`."""
    return [Target(url, number) for number, url in enumerate(urls, start=1) if url not in urls[: number - 1]]


async def send_trial(target: Target) -> None:
    """Raises `Undelivered`."""
    summary, cause = "this is a trial message", "someone ran doctor --notify-test"
    await target.send(Message("test", "test", summary, cause, "Nothing is wrong.", timestamp(time.time())))


async def request(method: str, url: str, document: object = None) -> None:
    """Raises `Undelivered`, in our own words, since aiohttp's quote the URL."""
    try:
        async with (
            aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(total=_TIMEOUT)) as session,
            # A redirect would turn a POST into a GET, whose 200 would pass for a delivery.
            session.request(method, url, json=document, allow_redirects=method == "GET") as response,
        ):
            if not 200 <= response.status < 300:
                raise Undelivered(f"it answered {response.status}")
    except TimeoutError:
        raise Undelivered(f"it gave no reply within {_TIMEOUT:g} s") from None
    except aiohttp.ClientSSLError:
        raise Undelivered("its certificate is not trusted, or the TLS handshake failed") from None
    except aiohttp.ClientConnectorDNSError:
        raise Undelivered("its host name does not resolve") from None
    except aiohttp.ClientConnectorError as error:
        why = os.strerror(error.errno).lower() if error.errno else "no connection could be made"
        raise Undelivered(f"it cannot be reached: {why}") from None
    except (aiohttp.ClientError, ValueError) as error:
        raise Undelivered(f"the request failed ({type(error).__name__})") from None


def _apprise_for(url: str, name: str) -> "Apprise":
    try:
        from apprise import Apprise, AppriseAsset
    except ImportError:
        raise ValueError(f"{name} needs Apprise: pip install 'duckbrain-proxy[notify]'") from None
    # Its log quotes URLs and replies.
    logging.getLogger("apprise").setLevel(logging.CRITICAL + 1)
    asset = AppriseAsset(app_id="duckbrain-proxy", app_desc="duckbrain-proxy", async_mode=False)
    apprise = Apprise(asset=asset)
    # The warnings are those of the plugins that it loads.
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        is_known = apprise.add([url])
    if not is_known:
        raise ValueError(f"{name} is no URL that Apprise can send to; check its scheme and its parts")
    return apprise


def _notify(apprise: "Apprise", message: Message) -> bool:
    label, kind = {"problem": ("Problem", "failure"), "resolved": ("Resolved", "success")}.get(
        message.event, ("Test", "info")
    )
    advice = _inert(message.advice, _MENTION_OR_LINK)
    body = f"{_inert(message.summary)}.\nWhy: {_inert(message.cause)}\nDo: {advice}"
    title = f"duckbrain-proxy: {label} ({message.code})"
    return bool(apprise.notify(body, title, notify_type=kind, body_format="text"))


def _inert(text: str, signs: re.Pattern[str] = _MARKUP) -> str:
    return signs.sub(lambda match: chr(ord(match[0]) + _TO_FULL_WIDTH), text)
