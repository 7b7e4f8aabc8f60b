"""Sends one message to one URL. No error holds more of a URL than its scheme."""

import asyncio
import logging
import os
import re
import string
import time
import warnings
from collections.abc import Sequence
from contextlib import suppress
from ipaddress import ip_address
from typing import TYPE_CHECKING
from urllib.parse import quote, urlsplit
from urllib.request import getproxies_environment, proxy_bypass

import aiohttp
from yarl import URL

from proxy.health.words import timestamp
from proxy.notify.incidents import Message

if TYPE_CHECKING:
    from apprise import Apprise

_TIMEOUT = 10.0
# Webhooks that take only their service's own JSON. Apprise knows them as people paste them.
_CHAT_WEBHOOK = re.compile(
    r"https?://(hooks\.slack(-gov)?\.com/services|(\w+\.)?discord(app)?\.com/api(/v\d+)?/webhooks"
    r"|chat\.googleapis\.com/v1/spaces|webexapis\.com/v1/webhooks/incoming)/",
    re.IGNORECASE,
)
# Apprise knows only the plainest of the forms that Discord's apps and manual give.
_DISCORD = re.compile(r"https?://[\w.]*discord(?:app)?\.com/[\w/]*webhooks/(\d+/[\w-]+)[^?]*", re.IGNORECASE)
# The start of a 2xx reply's body that takes it back. The first is how healthchecks.io ignores a ping.
_IGNORED = re.compile(rb'OK \((?:not found|rate limited)\)|\{\s*"ok"\s*:\s*false')
# A receiver that answers one of these may take a shorter message.
_TOO_MUCH = (400, 413, 422)
# Chat services share no way to escape a mention or markup, but none acts on the full-width forms.
_MARKUP = re.compile(r"[@*~`|<>\[\]\\&#]|(?<![^\W_])_|_(?![^\W_])")
# Advice holds commands, which must stay as they are unless a namespace in one would mention or link.
_MENTION_OR_LINK = re.compile(r"(?<!\w)@|@(?=everyone|here)|<|\](?=\()")
_TO_FULL_WIDTH = 0xFEE0


class Undelivered(Exception):
    """The receiver did not take it, or may have taken it only in part. The message names the cause."""

    def __init__(self, cause: str, status: int | None = None) -> None:
        super().__init__(cause)
        self.status = status


class Unavailable(Undelivered):
    """It took nothing, and would take no other message either."""


class Target:
    def __init__(self, url: str, number: int) -> None:
        """Raises `ValueError` if nothing can be sent to `url`."""
        scheme = url.partition("://")[0].lower()
        self.url = url
        self.name = f"--notify URL {number} ({scheme}://)"
        is_plain = scheme in ("http", "https") and not _CHAT_WEBHOOK.match(url)
        self._apprise = None if is_plain else _apprise_for(url, self.name)

    async def send(self, message: Message) -> None:
        """Raises `Undelivered`."""
        if self._apprise is None:
            try:
                await request("POST", self.url, message._asdict())
            except Undelivered as error:
                if error.status not in _TOO_MUCH:
                    raise
                await request("POST", self.url, message.in_brief()._asdict())
        elif not await asyncio.to_thread(_notify, self._apprise, message):
            raise Undelivered("Apprise could not deliver all of it; `apprise -vv -b test URL` shows why")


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
        exact = _as_given(url)
        async with (
            aiohttp.ClientSession(
                timeout=aiohttp.ClientTimeout(total=_TIMEOUT, connect=_TIMEOUT / 2),
                requote_redirect_url=False,
            ) as session,
            # A redirect would turn a POST into a GET, whose 200 would pass for a delivery.
            session.request(
                method, exact, json=document, allow_redirects=method == "GET", proxy=_proxy_for(exact)
            ) as response,
        ):
            await _check(response)
    except aiohttp.ConnectionTimeoutError:
        raise Unavailable(f"no connection could be made within {_TIMEOUT / 2:g} s") from None
    except TimeoutError:
        raise Undelivered(f"it gave no reply within {_TIMEOUT:g} s") from None
    except (aiohttp.ClientProxyConnectionError, aiohttp.ClientHttpProxyError):
        raise Unavailable("the proxy in HTTP_PROXY or HTTPS_PROXY gives no connection to it") from None
    except aiohttp.ClientSSLError:
        raise Unavailable("its certificate is not trusted, or the TLS handshake failed") from None
    except aiohttp.ClientConnectorDNSError:
        raise Unavailable("its host name does not resolve") from None
    except aiohttp.ClientConnectorError as error:
        why = os.strerror(error.errno).lower() if error.errno else "no connection could be made"
        raise Unavailable(f"it cannot be reached: {why}") from None
    except (aiohttp.ClientError, ValueError) as error:
        raise Undelivered(f"the request failed ({type(error).__name__})") from None


async def _check(response: aiohttp.ClientResponse) -> None:
    status, start = response.status, b""
    if not 200 <= status < 300:
        # A receiver that can't digest one message often answers 500.
        raise (Undelivered if status in (*_TOO_MUCH, 500) else Unavailable)(f"it answered {status}", status)
    with suppress(aiohttp.ClientError, TimeoutError):
        start = await response.content.read(100)
    if ignored := _IGNORED.match(start):
        raise Unavailable(
            f"it answered {status}, but with {' '.join(ignored[0].decode().split()).lstrip('{ ')}"
        )


def _as_given(url: str) -> URL:
    """aiohttp would rewrite the escapes in the path and the query, which a signature may cover."""
    parts = urlsplit(url)
    rest = quote((parts.path or "/") + (f"?{parts.query}" if parts.query else ""), safe=string.punctuation)
    return URL(f"{URL(f'{parts.scheme}://{parts.netloc}')}{rest}", encoded=True)


def _proxy_for(url: URL) -> str | None:
    """aiohttp's `trust_env` would also send the passwords in ~/.netrc, and loopback to the proxy."""
    host, proxy = url.raw_host or "", getproxies_environment().get(url.scheme)
    with suppress(ValueError):
        host = "localhost" if ip_address(host).is_loopback else host
    if not proxy or host == "localhost" or proxy_bypass(f"{host}:{url.port}"):
        return None
    return proxy if "://" in proxy else f"http://{proxy}"


def _apprise_for(url: str, name: str) -> "Apprise":
    try:
        from apprise import Apprise, AppriseAsset
    except ImportError:
        raise ValueError(f"{name} needs Apprise: pip install 'duckbrain-proxy[notify]'") from None
    # Its log quotes URLs and replies.
    logging.getLogger("apprise").setLevel(logging.CRITICAL + 1)
    asset = AppriseAsset(app_id="duckbrain-proxy", app_desc="duckbrain-proxy", async_mode=False)
    apprise = Apprise(asset=asset)
    if discord := _DISCORD.match(url):
        query = url[discord.end() :].replace("thread_id=", "thread=")
        url = f"https://discord.com/api/webhooks/{discord[1]}{query}"
    # The warnings are those of the plugins that it loads.
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        is_known = apprise.add([url])
    if not is_known:
        raise ValueError(f"{name} is no URL that Apprise can send to; check its scheme and its parts")
    return apprise


def _notify(apprise: "Apprise", message: Message) -> bool:
    kind = {"problem": "failure", "resolved": "success", "notice": "warning"}.get(message.event, "info")
    title = f"duckbrain-proxy: {message.event.capitalize()} ({message.code})"
    # Some services count the title too, and some count bytes.
    room = min(each.body_maxlen for each in apprise) - len(title) - len("\r\n")
    body = _text(message)
    if len(body.encode()) > room:  # a command that is cut short could name other entries
        body = _text(message.in_brief()).encode()[: max(room, 1)].decode(errors="ignore")
    return bool(apprise.notify(body, title, notify_type=kind, body_format="text"))


def _text(message: Message) -> str:
    effects = "".join(f"\nSo: {_inert(each)}." for each in message.effects)
    why = f"\nWhy: {_inert(message.cause)}" if message.cause else ""
    return f"{_inert(message.summary)}.{why}{effects}\nDo: {_inert(message.advice, _MENTION_OR_LINK)}"


def _inert(text: str, signs: re.Pattern[str] = _MARKUP) -> str:
    return signs.sub(lambda match: chr(ord(match[0]) + _TO_FULL_WIDTH), text)
