"""Whether all is well and, if not, why and what to do."""

import re
import shlex
import time
from pathlib import Path
from typing import NamedTuple

from outbox.bounds import is_nearly_full, is_nearly_full_for_strangers
from outbox.entry import Entry
from outbox.errors import has_room
from outbox.queries import Queries
from outbox.states import OPEN, State
from outbox.watched import Watched
from proxy.health.words import age, count_of

_OVERDUE = 60.0
# The first that a cause contains. Causes are the proxy's own words.
_ADVICE = (
    ("certificate", "Name DuckBrain's certificate authority in SSL_CERT_FILE, and restart the proxy."),
    ("cannot be reached", "Start DuckBrain, or correct --upstream. The entries then go out by themselves."),
    ("dropped the connection", "Check that DuckBrain is up. The entries then go out by themselves."),
    ("gave no reply", "Check that DuckBrain is not stuck. The entries then go out by themselves."),
    ("rate limit", "Wait, or raise DuckBrain's --rate-limit."),
    ("is unreadable", "Mend the namespace's files in DuckBrain. The entries then confirm by themselves."),
)


class Problem(NamedTuple):
    what: str
    cause: str
    advice: str


class Diagnosis(NamedTuple):
    problems: list[Problem]
    warnings: list[str]
    # What there is to say if there is no problem.
    calm: str
    projects: list[Watched]


def diagnose(queries: Queries, outbox: Path, *, running: bool) -> Diagnosis:
    """Its cost does not grow with the outbox or with a ledger."""
    projects, still_open = queries.watched(), queries.count(OPEN)
    gaps = [_gaps(each) for each in projects if each.overdue]
    return Diagnosis(
        _problems(queries, still_open=still_open, running=running) + gaps,
        _warnings(queries, outbox) + list(filter(None, map(_unsure, projects))),
        f"{_entries(still_open)} open, none for long" if still_open else "nothing is open or parked",
        projects,
    )


def _entries(count: int) -> str:
    return f"{count_of(count)} {'is' if count == 1 else 'are'}"


def _overdue(oldest: Entry, *, count: int, running: bool, paused: bool) -> Problem:
    what = f"{_entries(count)} open, the oldest for {age(oldest.created_at)}"
    if paused:
        return Problem(what, "delivery is paused", "`duckbrain-proxy outbox resume` lets them go.")
    if not running:
        return Problem(what, "the proxy is not running", "Start `duckbrain-proxy serve`, which resumes them.")
    cause = oldest.cause or f"entry {oldest.id} is {oldest.state}, and waits for DuckBrain or for its turn"
    fallback = f"The proxy keeps trying. See `duckbrain-proxy outbox show {oldest.id}`."
    return Problem(what, cause, next((advice for sign, advice in _ADVICE if sign in cause), fallback))


def _advice_for_parked(entry: Entry) -> str:
    cause, retry = entry.cause or "", "duckbrain-proxy outbox retry"
    if re.search(r"\b40[13]\b|another secret", cause):
        return f"Give it a key that can write and read: `{retry} --state parked --api-key-file FILE`."
    if "would replace it" in cause:
        return f"`duckbrain-proxy outbox discard {entry.id} --reason TEXT`, or `{retry} {entry.id} --force`."
    return f"Mend the cause and run `{retry} {entry.id}`, or give it up with `outbox discard`."


def _parked(oldest: Entry, *, count: int) -> Problem:
    return Problem(
        f"{_entries(count)} parked",
        f"entry {oldest.id}: {oldest.cause}",
        _advice_for_parked(oldest),
    )


def _gaps(project: Watched) -> Problem:
    several = project.overdue > 1
    what = f"{project.namespace} has {f'{project.overdue:,} overdue gaps' if several else 'an overdue gap'}"
    cause = f"no narration under an accepted key for tick{'s' * several} {project.overdue_ticks}"
    fill = f"duckbrain-proxy reconcile --config FILE -n {shlex.quote(project.namespace)} --apply"
    if "`verify" in (project.not_filled or ""):  # a backfill would supersede what that can restore
        return Problem(what, f"{cause}; {project.not_filled}", "Run `duckbrain-proxy verify --apply` first.")
    if project.not_filled:
        return Problem(what, f"{cause}; {project.not_filled}", f"Mend the cause, or run `{fill}`.")
    if project.backfill:
        return Problem(what, cause, f"Wait for the watch to backfill, or run `{fill}`.")
    return Problem(what, cause, f"Post what is missing, run `{fill}`, or set `backfill = true`.")


def _problems(queries: Queries, *, still_open: int, running: bool) -> list[Problem]:
    oldest, parked = queries.oldest(), queries.oldest([State.PARKED])
    problems = [_parked(parked, count=queries.count([State.PARKED]))] if parked else []
    if oldest and time.time() - oldest.created_at > _OVERDUE:
        problems.insert(0, _overdue(oldest, count=still_open, running=running, paused=queries.is_paused()))
    return problems


def _unsure(project: Watched) -> str | None:
    if project.no_verdict:
        return f"the watch of {project.namespace} has no verdict: {project.no_verdict}"
    if project.census_at and project.verdict == "UNVERIFIED":
        return f"the watch of {project.namespace} is not sure: {project.reason}"
    return None


def _warnings(queries: Queries, outbox: Path) -> list[str]:
    findings = {
        "the outbox's disk is full, so new writes are refused": not has_room(outbox),
        "open and parked entries fill --max-size, so new writes are refused": is_nearly_full(queries),
        "credentials that DuckBrain has never accepted fill their tenth of --max-size, so their new writes "
        "are refused": is_nearly_full_for_strangers(queries),
        "delivery is paused, so callers get 503 until `duckbrain-proxy outbox resume`": queries.is_paused(),
    }
    return [warning for warning, holds in findings.items() if holds]
