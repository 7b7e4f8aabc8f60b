"""Which findings are news. No I/O.

An *incident* is the life of one code: from when a problem with it is first seen until no finding has it.
So a receiver can pair a `resolved` with its `problem` by the code, and many troubles alike are one message.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from proxy.health.findings import Finding
from proxy.health.words import printable, timestamp

_REMINDER = 86400.0
_LONGEST_TEXT = 600


class Message(NamedTuple):
    # `problem`, `resolved` or `test`.
    event: str
    code: str
    summary: str
    cause: str
    advice: str
    # When it arose, which after a receiver's outage is long before it arrives.
    at: str | None = None


@dataclass
class Incident:
    # When each subject's problem was first seen.
    since: dict[str, float] = field(default_factory=dict)
    # The subjects that the last message covered, when that was, and what it said.
    told: list[str] = field(default_factory=list)
    told_at: float | None = None
    summary: str = ""
    cause: str = ""
    advice: str = ""

    def message(self, code: str) -> Message:
        return Message("problem", code, self.summary, self.cause, self.advice, timestamp(self.told_at))


def review(
    incidents: dict[str, Incident], findings: Sequence[Finding], *, now: float, after: float, is_whole: bool
) -> list[Message]:
    """Brings `incidents` up to date. Unless the diagnosis `is_whole`, a finding's absence shows nothing."""
    news = []
    for code in dict.fromkeys([*incidents, *(each.code for each in findings if each.is_problem)]):
        # A warning keeps its incident open: after a restart, a lasting outage is only a warning at first.
        if alike := [each for each in findings if each.code == code]:
            news.append(_update(incidents.setdefault(code, Incident()), alike, now, after))
        elif is_whole and (ended := incidents.pop(code)).told_at is not None:
            advice = "Nothing is left to do."
            news.append(Message("resolved", code, ended.summary, ended.cause, advice, timestamp(now)))
    return list(filter(None, news))


def _update(incident: Incident, alike: list[Finding], now: float, after: float) -> Message | None:
    problems = [each for each in alike if each.is_problem]
    # `min`, as the clock may have been set back.
    incident.since = {each.subject: min(incident.since.get(each.subject, now), now) for each in problems}
    incident.told = [each.subject for each in alike if each.subject in incident.told]
    ripe = [each for each in problems if now - incident.since[each.subject] >= after]
    fresh = [each for each in ripe if each.subject not in incident.told]
    is_reminder_due = incident.told_at is not None and abs(now - incident.told_at) >= _REMINDER
    if not (fresh or (ripe and is_reminder_due)):
        return None
    first, others = (fresh or ripe)[0], len(problems) - 1
    incident.told, incident.told_at = list(incident.since), now
    incident.summary = _short(first.what) + (f", and {others:,} more like it" if others else "")
    incident.cause, incident.advice = _short(first.cause), printable(first.advice)
    return incident.message(first.code)


def _short(text: str) -> str:
    return printable(text)[:_LONGEST_TEXT]
