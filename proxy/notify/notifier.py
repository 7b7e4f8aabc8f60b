"""Keeps messages until every target has them.

Memory has the truth and the outbox a copy, so that a message goes out even if it says that the outbox cannot
be written. A crash can therefore repeat a message, but it cannot lose one: the incident is found again.

While a target is unavailable, its messages wait in order for as long as it takes. Any other failure may be
the message's own fault, or a delivery in part. Such a message gets a few more tries, and later ones go ahead.
"""

import asyncio
import json
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from functools import partial

import structlog

from outbox.edits import Edits
from outbox.errors import OutboxError
from outbox.store import Outbox
from proxy.delivery.holds import Signal, monotonic
from proxy.health.findings import Finding
from proxy.notify.incidents import Incident, Message, review
from proxy.notify.targets import Target, Unavailable, Undelivered

log = structlog.get_logger()

_SETTING = "notifications"
# Beyond this, the oldest message for a dead receiver gives way.
_MOST_WAITING = 100
_LONGEST_PAUSE = 300.0
# The pauses between a message's tries. They are long, since Apprise can't tell a refusal from an outage.
_RETRIES = (30.0, 300.0, 3600.0)


@dataclass
class _Waiting:
    message: Message
    # The ids of the targets that have it, or were given up. A URL that replaces a dead one gets the rest.
    done: list[str] = field(default_factory=list)
    # By a target's id: how often it has failed, and when the next try is due.
    failed: dict[str, tuple[int, float]] = field(default_factory=dict)


class Copy:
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
    def __init__(self, outbox: Outbox, on_change: Callable[[], None]) -> None:
        """`on_change` is called when `failures` has changed."""
        self.incidents: dict[str, Incident] = {}
        self._outbox = outbox
        self._on_change = on_change
        self._copy = Copy(outbox, _SETTING)
        # For when the outbox is damaged. Its name keeps it in place when `outbox.db*` is moved aside.
        self._spare = outbox.path.with_name(f".{outbox.path.name}.messages")
        self._waiting: list[_Waiting] = []
        # All three by the target's id. Its name has its place among the URLs, which a reload can change.
        self._targets: dict[str, Target] = {}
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
            self._waiting = [_Waiting(Message(*message), done) for message, done in waiting]

    def send_to(self, targets: Sequence[Target]) -> None:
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
            self._senders[target_id] = asyncio.create_task(self._send_all(target_id))

    async def stop(self) -> None:
        senders = list(self._senders.values())
        self.send_to(())
        await asyncio.gather(*senders, return_exceptions=True)

    def consider(self, findings: Sequence[Finding], *, after: float, is_whole: bool) -> None:
        if not self._senders:  # nothing may count as told while there is nobody to tell
            return
        date = time.time()
        now = self._outbox.clock().steady(date)
        if news := review(self.incidents, findings, now=now, date=date, after=after, is_whole=is_whole):
            self._waiting = [*self._waiting, *map(_Waiting, news)][-_MOST_WAITING:]
            self._news.fire()
        self._save()

    def _save(self) -> None:
        self._waiting = [each for each in self._waiting if self._senders.keys() - each.done]
        incidents = {code: asdict(incident) for code, incident in self.incidents.items()}
        text = json.dumps([incidents, [(each.message, each.done) for each in self._waiting], self._informed])
        self._copy.keep(text)
        if self._outbox.damage:  # only a restart ends that, and its end must be told too
            with suppress(OSError):
                self._spare.touch(mode=0o600)
                self._spare.write_text(text)

    async def _send_all(self, target_id: str) -> None:
        pause = 1.0
        while True:
            own = [each for each in self._waiting if target_id not in each.done]
            # One code's messages keep their order, so that no `problem` comes after its `resolved`.
            last_of = {each.message.code: each for each in own}
            times = [
                each.failed.get(target_id, (0, 0.0))[1] if last_of[each.message.code] is each else 0.0
                for each in own
            ]
            due = next((each for each, at in zip(own, times, strict=True) if at <= monotonic()), None)
            if due is None:
                await self._news.wait(min(times) - monotonic() if times else None)
                continue
            error = await self._send(target_id, due.message)
            if isinstance(error, Unavailable):
                await asyncio.sleep(pause)
                pause = min(pause * 1.5, _LONGEST_PAUSE)
                continue
            pause, (failures, _) = 1.0, due.failed.pop(target_id, (0, 0.0))
            if error and failures < len(_RETRIES) and last_of[due.message.code] is due:
                due.failed[target_id] = failures + 1, monotonic() + _RETRIES[failures]
                continue
            if error:
                name, (event, code, *_) = self._targets[target_id].name, due.message
                log.error("notify.given_up", target=name, kind=event, code=code, cause=str(error))
            elif target_id in self._failures and not any(target_id in each.failed for each in own):
                del self._failures[target_id]
                self._on_change()
            due.done.append(target_id)
            self._save()

    async def _send(self, target_id: str, message: Message) -> Undelivered | None:
        target = self._targets[target_id]
        try:
            await target.send(message)
        except Undelivered as error:
            failure = error
        except Exception as error:  # a library's own error could quote the URL, and must not end the sender
            failure = Undelivered(f"it failed ({type(error).__name__})")
        else:
            log.info("notify.sent", target=target.name, kind=message.event, code=message.code)
            return None
        if self._failures.get(target_id) != str(failure):
            log.warning("notify.failed", target=target.name, cause=str(failure))
            self._failures[target_id] = str(failure)
            self._on_change()
        return failure
