"""Tells people of problems: which findings are news, how one is sent, and the queue in between.

An *incident* is the life of one code: from when a problem with it is first seen until no finding has it. So a
receiver can pair a `resolved` with its `problem` by the code, and many troubles alike are one message. An
effect has no incident, but is a line in its cause's message. Effects outlast their cause a little, as a
backlog outlasts an outage, and the incident lasts until they have ended too.

What always holds:

- Memory has the truth and the outbox a copy, so that a message goes out even if it says that the outbox
  cannot be written. A crash can therefore repeat a message, but cannot lose one: the incident is found again.
- While a target is unavailable, its messages wait in order for as long as it takes. Any other failure may be
  the message's own fault, or a delivery in part. Such a message gets a few more tries, and later ones go
  ahead.
- A URL is a secret. No error, log line or file holds more of one than its scheme.
"""

import asyncio
import json
import logging
import os
import re
import string
import time
import warnings
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from functools import partial
from ipaddress import ip_address
from typing import TYPE_CHECKING, NamedTuple
from urllib.parse import quote, urlsplit
from urllib.request import getproxies_environment, proxy_bypass

import aiohttp
from yarl import URL

from outbox.edits import Edits
from outbox.files import OutboxError
from outbox.store import Outbox
from proxy.health.findings import NOTICES, Finding, FindingCode, finding_id
from proxy.logs import log
from proxy.tasks import Signal, Supervisor, backoff, cancel, monotonic
from proxy.text import counted, printable, timestamp

if TYPE_CHECKING:
    from apprise import Apprise

# Which findings are news

_REMINDER = 86400.0
# An effect that outlasts its cause by this long is a problem of its own.
_AFTERMATH = 600.0
_LONGEST_TEXT = 600
_BRIEF_TEXT = 200
_MOST_EFFECTS = 5
_SEE_STATUS = "Run `duckbrain-proxy status`."
# While one of these stands, other findings may be missing.
_BLIND = (FindingCode.CANNOT_CHECK, FindingCode.WATCH_UNSURE)
# Only a check that can look shows that one of these has ended.
_FOUND_BY_CHECKS = (
    FindingCode.RECORDS_LOST,
    FindingCode.RECORDS_UNCLEAR,
    FindingCode.RECORDS_RETURNED,
    FindingCode.UNCOPIED_LOST,
    FindingCode.RECORDS_STALE,
    FindingCode.NAMESPACE_UNREADABLE,
)
# What is true once no finding has the code, be it through a repair or through an operator who gave up.
ENDED: dict[str, str] = {
    FindingCode.UPSTREAM_DOWN: "DuckBrain answers again",
    FindingCode.PROCESS_STOPPED: "no stopped process holds the outbox any longer",
    FindingCode.ENTRIES_OVERDUE: "no write is waiting too long for delivery any more",
    FindingCode.ENTRIES_PARKED: "the parked entries have been retried or discarded",
    FindingCode.CREDENTIAL_REFUSED: "the refused writes have been made again or given up",
    FindingCode.REFUSED_IN_A_ROW: "the refused writes have been made again or given up",
    FindingCode.NARRATION_REFUSED: "the refused narrations have been made again or given up",
    FindingCode.RECORDS_LOST: "the lost records are back, or their loss was accepted",
    FindingCode.RECORDS_UNCLEAR: "each missing record is back, or known to be lost or deleted",
    FindingCode.RECORDS_RETURNED: "the records that came back have been deleted or accepted",
    FindingCode.UNCOPIED_LOST: "the records that had no copy are back, or their loss was accepted",
    FindingCode.RECORDS_STALE: "the stale values have been replaced or accepted",
    FindingCode.NAMESPACE_UNREADABLE: "no namespace is known to be unreadable any longer",
    FindingCode.CANNOT_CHECK: "the checks of DuckBrain's records work again, or were turned off",
    FindingCode.COPY_CUT_SHORT: "the outbox has room for the records that it is set to keep",
    FindingCode.GAPS_OVERDUE: "no watched project has an overdue gap any longer",
    FindingCode.WATCH_UNSURE: "the proxy can check every project that it watches again",
    FindingCode.DISK_FULL: "the outbox's disk has room again",
    FindingCode.OUTBOX_UNUSABLE: "the outbox can be used again",
    FindingCode.DIAGNOSIS_FAILED: "the proxy can check its own health again",
    FindingCode.RELOAD_REFUSED: "the proxy has loaded its settings",
}


class Notification(NamedTuple):
    # `problem`, `resolved`, `notice` or `test`.
    event: str
    code: str
    summary: str
    cause: str
    advice: str
    # When it arose, which after a receiver's outage is long before it arrives.
    at: str | None = None
    effects: Sequence[str] = ()

    def in_brief(self) -> "Notification":
        """For a receiver that has no room for all of it."""
        return self._replace(summary=self.summary[:_BRIEF_TEXT], cause="", advice=_SEE_STATUS, effects=())


@dataclass
class Incident:
    # When each subject's problem was first seen.
    since: dict[str, float] = field(default_factory=dict)
    # The subjects that the last message covered, when that was, and what it said.
    told: list[str] = field(default_factory=list)
    told_at: float | None = None
    date: float | None = None
    summary: str = ""
    cause: str = ""
    advice: str = ""
    effects: list[str] = field(default_factory=list)
    # The ids of its effects, and since when only those are left.
    effect_ids: list[str] = field(default_factory=list)
    ended_at: float | None = None

    def message(self, code: str) -> Notification:
        event, at = "notice" if code in NOTICES else "problem", timestamp(self.date)
        return Notification(event, code, self.summary, self.cause, self.advice, at, self.effects)

    def is_in_aftermath(self, now: float) -> bool:
        return self.told_at is not None and (self.ended_at is None or abs(now - self.ended_at) < _AFTERMATH)


def review(
    incidents: dict[str, Incident],
    findings: Sequence[Finding],
    *,
    now: float,
    date: float,
    after: float,
    is_whole: bool,
) -> list[Notification]:
    """Brings `incidents` up to date. Unless the diagnosis `is_whole`, a finding's absence shows nothing.

    Waits are measured by `now`, which is in steady time, and messages bear the `date`.
    """
    told = {finding_id(code, subject) for code, each in incidents.items() for subject in each.told}
    effects = [each for each in findings if each.effect_of and each.id not in told]
    covered = {each.id for each in effects}.union(
        *(each.effect_ids for each in incidents.values() if each.is_in_aftermath(now))
    )
    own = [each for each in findings if each.id in told or each.id not in covered]
    news = []
    for code in dict.fromkeys([*incidents, *(each.code for each in own if _is_for_a_person(each))]):
        incident = incidents.setdefault(code, Incident())
        # A warning keeps its incident open: after a restart, a lasting outage is only a warning at first.
        if alike := [each for each in own if each.code == code]:
            ids = {each.id for each in alike}
            its_effects = [each for each in effects if each.effect_of in ids]
            news.append(_update(incident, alike, its_effects, now, date, after))
        elif not is_whole:
            continue
        elif incident.told_at is None or code in NOTICES:
            del incidents[code]
        else:
            incident.ended_at = incident.ended_at or now
            if not any(_keeps_open(each, code, incident, now) for each in findings):
                news.append(_resolved(code, incidents.pop(code), findings, date))
    return list(filter(None, news))


def _is_for_a_person(finding: Finding) -> bool:
    return finding.is_problem or finding.code in NOTICES


def _update(
    incident: Incident, alike: list[Finding], effects: list[Finding], now: float, date: float, after: float
) -> Notification | None:
    problems = list(filter(_is_for_a_person, alike))
    incident.ended_at, incident.effect_ids = None, [each.id for each in effects]
    # `min`, as the clock may have been set back while the host was down.
    incident.since = {each.subject: min(incident.since.get(each.subject, now), now) for each in problems}
    incident.told = [each.subject for each in alike if each.subject in incident.told]
    ripe = [each for each in problems if now - incident.since[each.subject] >= after]
    fresh = [each for each in ripe if each.subject not in incident.told]
    is_reminder_due = incident.told_at is not None and abs(now - incident.told_at) >= _REMINDER
    if not (fresh or (ripe and is_reminder_due)):
        return None
    first, others = (fresh or ripe)[0], len(problems) - 1
    incident.told, incident.told_at, incident.date = list(incident.since), now, date
    incident.summary = _short(first.what) + (f", and {others:,} more like it" if others else "")
    incident.cause, incident.advice = _short(first.cause), printable(first.advice)
    incident.effects = [_short(each.what, _BRIEF_TEXT) for each in effects[:_MOST_EFFECTS]]
    if rest := effects[_MOST_EFFECTS:]:
        incident.effects.append(f"`duckbrain-proxy status` lists {counted(len(rest), 'more effect')}")
    return incident.message(first.code)


def _keeps_open(finding: Finding, code: str, incident: Incident, now: float) -> bool:
    if finding.id in incident.effect_ids:
        # A watch that can look again may be unsure for a reason of its own, and for good.
        is_blind = finding.code in _BLIND and (finding.is_problem or bool(finding.due_to))
        return is_blind or (finding.is_problem and incident.is_in_aftermath(now))
    is_in_the_dark = finding.code in (FindingCode.CANNOT_CHECK, FindingCode.UPSTREAM_DOWN)
    return finding.code == code or (code in _FOUND_BY_CHECKS and is_in_the_dark)


def _resolved(code: str, ended: Incident, findings: Sequence[Finding], date: float) -> Notification:
    advice = "Nothing is left to do."
    if left := dict.fromkeys(each.code for each in findings if each.is_problem):
        advice = f"Other problems remain: {', '.join(left)}. {_SEE_STATUS}"
    summary, cause = ENDED.get(code, "the problem has ended"), f"the problem was that {ended.summary}"
    return Notification("resolved", code, summary, cause, advice, timestamp(date))


def _short(text: str, length: int = _LONGEST_TEXT) -> str:
    return printable(text)[:length]


# Sending one message to one URL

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


class NotifyTarget:
    def __init__(self, url: str, number: int) -> None:
        """Raises `ValueError` if nothing can be sent to `url`."""
        scheme = url.partition("://")[0].lower()
        self.url = url
        self.name = f"--notify URL {number} ({scheme}://...)"
        is_plain = scheme in ("http", "https") and not _CHAT_WEBHOOK.match(url)
        self._apprise = None if is_plain else _apprise_for(url, self.name)

    async def send(self, message: Notification) -> None:
        """Raises `Undelivered`."""
        if self._apprise is not None:
            with suppress(Exception):  # a plugin's own error could quote the URL
                if await asyncio.to_thread(_notify, self._apprise, message):
                    return
            raise Undelivered("Apprise could not deliver all of it; `apprise -vv -b test URL` shows why")
        try:
            await request("POST", self.url, message._asdict())
        except Undelivered as error:
            if error.status not in _TOO_MUCH:
                raise
            await request("POST", self.url, message.in_brief()._asdict())


def targets_of(urls: Sequence[str]) -> list[NotifyTarget]:
    """Raises `ValueError`."""
    return [
        NotifyTarget(url, number) for number, url in enumerate(urls, start=1) if url not in urls[: number - 1]
    ]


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
    except Undelivered:
        raise
    except Exception as error:  # whatever it is, it must not end the loop that sends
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
    from apprise import Apprise, AppriseAsset  # slow to load, and a plain webhook does without it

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


def _notify(apprise: "Apprise", message: Notification) -> bool:
    kind = {"problem": "failure", "resolved": "success", "notice": "warning"}.get(message.event, "info")
    title = f"duckbrain-proxy: {message.event.capitalize()} ({message.code})"
    # Some services count the title too, and some count bytes.
    room = min(each.body_maxlen for each in apprise) - len(title) - len("\r\n")
    body = _text(message)
    if len(body.encode()) > room:  # a command that is cut short could name other entries
        body = _text(message.in_brief()).encode()[: max(room, 1)].decode(errors="ignore")
    return bool(apprise.notify(body, title, notify_type=kind, body_format="text"))


def _text(message: Notification) -> str:
    effects = "".join(f"\nSo: {_inert(each)}." for each in message.effects)
    why = f"\nWhy: {_inert(message.cause)}" if message.cause else ""
    return f"{_inert(message.summary)}.{why}{effects}\nDo: {_inert(message.advice, _MENTION_OR_LINK)}"


def _inert(text: str, signs: re.Pattern[str] = _MARKUP) -> str:
    return signs.sub(lambda match: chr(ord(match[0]) + _TO_FULL_WIDTH), text)


# The queue

_SETTING = "notifications"
# Beyond this, the oldest message for a dead receiver gives way.
_MOST_WAITING = 100
_MOST_TRIES = 4


@dataclass
class _Waiting:
    message: Notification
    # The ids of the targets that have it, or were given up. A URL that replaces a dead one gets the rest.
    done: list[str] = field(default_factory=list)
    # By a target's id: how often it has failed, and when the next try is due.
    failures: Counter[str] = field(default_factory=Counter)
    due_at: dict[str, float] = field(default_factory=dict)


class Mirror:
    """A setting of the outbox that follows a value in memory. Nobody waits for it, and it may fall behind."""

    def __init__(self, outbox: Outbox, name: str) -> None:
        self._outbox = outbox
        self._name = name
        self._text: str | None = None

    def keep(self, text: str) -> None:
        if text != self._text:
            with suppress(OutboxError):
                saved = self._outbox.write(partial(Edits.keep_setting, name=self._name, value=text))
                self._text = text
                saved.add_done_callback(self._check)

    def _check(self, saved: "asyncio.Future[None]") -> None:
        if saved.cancelled() or saved.exception():
            self._text = None  # so that the next call tries again


class Notifier:
    """Keeps each message until every target has it. Each target has a loop of its own."""

    def __init__(self, outbox: Outbox, supervisor: Supervisor, on_change: Callable[[], None]) -> None:
        """`on_change` is called when `failures` has changed."""
        self.incidents: dict[str, Incident] = {}
        self._outbox = outbox
        self._supervisor = supervisor
        self._on_change = on_change
        self._mirror = Mirror(outbox, _SETTING)
        # For when the outbox is damaged. Its name keeps it in place when `outbox.db*` is moved aside.
        self._spare = outbox.path.with_name(f".{outbox.path.name}.messages")
        self._waiting: list[_Waiting] = []
        # All three by the target's id. Its name has its place among the URLs, which a reload can change.
        self._targets: dict[str, NotifyTarget] = {}
        self._failures: dict[str, str] = {}
        self._senders: dict[str, asyncio.Task[None]] = {}
        # The ids of the targets that have, or will get, each problem that stands.
        self._informed: list[str] = []
        self._news = Signal()

    @property
    def failures(self) -> dict[str, str]:
        """Why each target, by its name, does not take its next message."""
        return {each.name: cause for key, each in self._targets.items() if (cause := self._failures.get(key))}

    async def resume(self) -> None:
        """Take up what an earlier run left. Raises `OutboxError`."""
        kept = json.loads(await self._outbox.read(lambda queries: queries.setting(_SETTING)) or "null")
        with suppress(OSError, ValueError):
            kept = json.loads(self._spare.read_bytes())
            self._spare.unlink()
        if kept:
            incidents, waiting, self._informed = kept
            self.incidents = {code: Incident(**members) for code, members in incidents.items()}
            self._waiting = [_Waiting(Notification(*message), done) for message, done in waiting]

    def send_to(self, targets: Sequence[NotifyTarget]) -> None:
        wanted = {self._outbox.sealer.identify((("notify", each.url),)).hex(): each for each in targets}
        if wanted.keys() - self._informed:  # a new URL must not wait a day to hear what is wrong
            coming = {each.message.code for each in self._waiting}
            self._waiting += (
                _Waiting(incident.message(code), [*self._informed])
                for code, incident in self.incidents.items()
                if incident.told_at is not None and code not in coming
            )
        self._targets, self._informed = wanted, list(wanted) or self._informed
        for target_id in self._senders.keys() - wanted:
            self._senders.pop(target_id).cancel()
            self._failures.pop(target_id, None)
        for target_id in wanted.keys() - self._senders:
            self._senders[target_id] = self._supervisor.start(self._send_all(target_id))

    async def stop(self) -> None:
        await cancel(*self._senders.values())

    def consider(self, findings: Sequence[Finding], *, after: float, is_whole: bool) -> None:
        if not self._targets:  # nothing may count as told while there is nobody to tell
            return
        date = time.time()
        now = self._outbox.clock().steady(date)
        if news := review(self.incidents, findings, now=now, date=date, after=after, is_whole=is_whole):
            self._waiting = [*self._waiting, *map(_Waiting, news)][-_MOST_WAITING:]
            self._news.fire()
        self._save()

    def _save(self) -> None:
        self._waiting = [each for each in self._waiting if self._targets.keys() - each.done]
        incidents = {code: asdict(incident) for code, incident in self.incidents.items()}
        text = json.dumps([incidents, [(each.message, each.done) for each in self._waiting], self._informed])
        self._mirror.keep(text)
        if self._outbox.damage:  # only a restart ends that, and its end must be told too
            with suppress(OSError):
                self._spare.touch(mode=0o600)
                self._spare.write_text(text)

    async def _send_all(self, target_id: str) -> None:
        times_unavailable = 0
        while True:
            waiting, is_last = await self._next(target_id)
            error = await self._send(target_id, waiting.message)
            if isinstance(error, Unavailable):
                times_unavailable += 1
                await asyncio.sleep(backoff(times_unavailable, first=1, factor=1.5, longest=300))
                continue
            times_unavailable = 0
            waiting.failures[target_id] += bool(error)
            if error and is_last and waiting.failures[target_id] < _MOST_TRIES:
                # The pauses are long, since Apprise can't tell a refusal from an outage.
                pause = backoff(waiting.failures[target_id], first=30, factor=11, longest=3600)
                waiting.due_at[target_id] = monotonic() + pause
                continue
            waiting.done.append(target_id)
            self._save()
            has_retries = any(each.failures[target_id] for each in self._waiting_for(target_id))
            if error:
                name, (event, code, *_) = self._targets[target_id].name, waiting.message
                log.error("notify.given_up", target=name, kind=event, code=code, cause=str(error))
            elif target_id in self._failures and not has_retries:
                del self._failures[target_id]
                self._on_change()

    def _waiting_for(self, target_id: str) -> list[_Waiting]:
        return [each for each in self._waiting if target_id not in each.done]

    async def _next(self, target_id: str) -> tuple[_Waiting, bool]:
        """Waits for a message to be due. Gives it, and whether it is the last with its code."""
        while True:
            own = self._waiting_for(target_id)
            last_of = {each.message.code: each for each in own}
            for each in own:
                # One code's messages keep their order, so that no `problem` comes after its `resolved`.
                is_last = last_of[each.message.code] is each
                if not is_last or each.due_at.get(target_id, 0) <= monotonic():
                    return each, is_last
            await self._news.wait(min((each.due_at[target_id] - monotonic() for each in own), default=None))

    async def _send(self, target_id: str, message: Notification) -> Undelivered | None:
        target = self._targets[target_id]
        try:
            await target.send(message)
        except Undelivered as error:
            if self._failures.get(target_id) != str(error):
                log.warning("notify.failed", target=target.name, cause=str(error))
                self._failures[target_id] = str(error)
                self._on_change()
            return error
        log.info("notify.sent", target=target.name, kind=message.event, code=message.code)
        return None
