"""Which findings are news. No I/O.

An *incident* is the life of one code: from when a problem with it is first seen until no finding has it.
So a receiver can pair a `resolved` with its `problem` by the code, and many troubles alike are one message.

An effect has no incident, but is a line in its cause's message. Effects outlast their cause a little, as a
backlog outlasts an outage, and the incident lasts until they have ended too.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from proxy.health.findings import BLIND, NOTICES, Finding, FindingCode, finding_id
from proxy.health.words import counted, printable, timestamp

_REMINDER = 86400.0
# An effect that outlasts its cause by this long is a problem of its own.
_AFTERMATH = 600.0
_LONGEST_TEXT = 600
_BRIEF_TEXT = 200
_MOST_EFFECTS = 5
_SEE_STATUS = "Run `duckbrain-proxy status`."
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
    FindingCode.ENTRIES_OVERDUE: "no entry is overdue any longer",
    FindingCode.ENTRIES_PARKED: "the parked entries have been retried or discarded",
    FindingCode.CREDENTIAL_REFUSED: "the refused writes have been made again or given up",
    FindingCode.REFUSED_IN_A_ROW: "the refused writes have been made again or given up",
    FindingCode.NARRATION_REFUSED: "the refused narrations have been made again or given up",
    FindingCode.RECORDS_LOST: "no record counts as lost any longer",
    FindingCode.RECORDS_UNCLEAR: "no record's fate is unclear any longer",
    FindingCode.RECORDS_RETURNED: "the records that came back have been deleted or accepted",
    FindingCode.UNCOPIED_LOST: "the records that had no copy are back, or their loss was accepted",
    FindingCode.RECORDS_STALE: "no key is left at a stale value that nobody has accepted",
    FindingCode.NAMESPACE_UNREADABLE: "no namespace is known to be unreadable any longer",
    FindingCode.CANNOT_CHECK: "no check fails any longer",
    FindingCode.COPY_CUT_SHORT: "--max-size no longer cuts the outbox's copy short",
    FindingCode.GAPS_OVERDUE: "no watched project has an overdue gap any longer",
    FindingCode.WATCH_UNSURE: "no watch stays unable to look any longer",
    FindingCode.DISK_FULL: "the outbox's disk has room again",
    FindingCode.OUTBOX_UNUSABLE: "the outbox can be used again",
    FindingCode.DIAGNOSIS_FAILED: "the proxy can tell how it is again",
    FindingCode.RELOAD_REFUSED: "the proxy has taken up its settings",
}


class Message(NamedTuple):
    # `problem`, `resolved`, `notice` or `test`.
    event: str
    code: str
    summary: str
    cause: str
    advice: str
    # When it arose, which after a receiver's outage is long before it arrives.
    at: str | None = None
    effects: Sequence[str] = ()

    def in_brief(self) -> "Message":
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

    def message(self, code: str) -> Message:
        event, at = "notice" if code in NOTICES else "problem", timestamp(self.date)
        return Message(event, code, self.summary, self.cause, self.advice, at, self.effects)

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
) -> list[Message]:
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
) -> Message | None:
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
        incident.effects.append(f"`duckbrain-proxy status` has {counted(len(rest), 'more effect')}")
    return incident.message(first.code)


def _keeps_open(finding: Finding, code: str, incident: Incident, now: float) -> bool:
    if finding.id in incident.effect_ids:
        # A watch that can look again may be unsure for a reason of its own, and for good.
        is_blind = finding.code in BLIND and (finding.is_problem or bool(finding.due_to))
        return is_blind or (finding.is_problem and incident.is_in_aftermath(now))
    is_in_the_dark = finding.code in (FindingCode.CANNOT_CHECK, FindingCode.UPSTREAM_DOWN)
    return finding.code == code or (code in _FOUND_BY_CHECKS and is_in_the_dark)


def _resolved(code: str, ended: Incident, findings: Sequence[Finding], date: float) -> Message:
    advice = "Nothing is left to do."
    if left := dict.fromkeys(each.code for each in findings if each.is_problem):
        advice = f"Other problems stand: {', '.join(left)}. {_SEE_STATUS}"
    summary, cause = ENDED.get(code, "the problem has ended"), f"this ends the problem that {ended.summary}"
    return Message("resolved", code, summary, cause, advice, timestamp(date))


def _short(text: str, length: int = _LONGEST_TEXT) -> str:
    return printable(text)[:length]
