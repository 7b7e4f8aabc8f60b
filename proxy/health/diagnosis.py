"""Whether all is well and, if not, why and what to do.

`status`, the page, the metrics and the messages all show this one diagnosis.
"""

import math
import re
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from outbox.bounds import is_nearly_full, is_nearly_full_for_strangers
from outbox.causes import Code
from outbox.checks import Check, Checks
from outbox.clock import Clock
from outbox.errors import OutboxError, has_room
from outbox.locks import driver_pid, stopped_holder, ways_out
from outbox.queries import Queries
from outbox.records import Records
from outbox.states import OPEN, State
from outbox.troubles import Troubles
from outbox.watched import Watched
from proxy.health.causes import arranged
from proxy.health.entries import about_entries
from proxy.health.findings import MOST_ALIKE, Finding, FindingCode, finding_id
from proxy.health.records import about_copy, about_records
from proxy.health.serving import Commands, Live, Outage
from proxy.health.words import counted, duration, is_or_are

Problem = Finding

_OVERDUE = 60.0
_DAY = 86400.0
_LASTING_OUTAGE = 60.0
# Unlike other failures of a check, this one does not pass by itself.
_REFUSED = re.compile(r"answered a read with 40[13]\b")
_GO_OUT = "Open entries then go out by themselves."
_ADVICE: dict[str | None, str] = {
    Code.UNTRUSTED: "Name DuckBrain's certificate authority in SSL_CERT_FILE, and restart the proxy.",
    Code.UNREACHABLE: f"Start DuckBrain, or correct --upstream. {_GO_OUT}",
    Code.DROPPED: f"Check that DuckBrain is up. {_GO_OUT}",
    Code.NO_REPLY: f"Check that DuckBrain is not stuck, and that --upstream is right. {_GO_OUT}",
    Code.DEFERRED: "Nothing is needed: they go out by themselves after that.",
    Code.THROTTLED: "Wait, or raise DuckBrain's --rate-limit.",
    Code.UNREADABLE: "Repair it with `duckbrain-proxy recover`. The entries then confirm by themselves.",
}


class Diagnosis(NamedTuple):
    problems: list[Finding]
    # Each in one line. `findings` has them whole.
    warnings: list[str]
    # What there is to say if there is no problem.
    calm: str
    projects: list[Watched]
    # The problems and then the warnings, each followed by its effects.
    findings: Sequence[Finding] = ()


def diagnose(
    queries: Queries,
    outbox: Path,
    *,
    running: bool,
    live: Live | None = None,
    config: Path | None = None,
    damage: OutboxError | None = None,
) -> Diagnosis:
    """Call it in a snapshot, since a command may end a finding. Its cost does not grow with the outbox.

    `serve` gives `live`; any other process reads it in the outbox. `config` is for the commands in the
    advice, if `serve` had none.
    """
    if live is None:
        live = Live.of_driver(queries, outbox) if running else Live()
    troubles, commands = Troubles(queries), Commands.of(queries, outbox, config)
    projects, paused = queries.watched(), queries.is_paused()
    checks, records = Checks(queries).noteworthy(), Records(queries)
    clock = queries.clock()
    overdue = list(_overdue(troubles, commands, running=running, paused=paused))
    # Of one code, the heaviest comes first.
    behind = sorted(projects, key=lambda each: -each.overdue)
    findings = arranged(
        [
            *_stopped(outbox),
            *([unusable_outbox(damage, commands)] if damage else []),
            *(
                [_outage(live.outage, clock, commands, paused=paused, is_felt=bool(overdue))]
                if live.outage
                else []
            ),
            *(each for each in live.findings if not (damage and each.code == FindingCode.OUTBOX_UNUSABLE)),
            *overdue,
            *about_entries(troubles, commands, refused_since=clock.earliest(_DAY, time.time())),
            *about_records(records, troubles.groups(refused_since=math.inf), checks, commands),
            *_unreadable(checks, troubles, commands, running=running),
            *(_unchecked(checks, commands, is_lasting=live.stays_blind) if running else ()),
            *about_copy(records, checks, commands),
            *(_gaps(each, commands) for each in behind if each.overdue),
            *_hindrances(queries, outbox, commands, running=running),
            *filter(None, (_unsure(each, commands, paused=paused) for each in projects)),
        ]
    )
    problems = [each for each in findings if each.is_problem]
    warnings = [each.what for each in findings if not each.is_problem]
    return Diagnosis(problems, warnings, _calm(queries), projects, findings)


def unusable_outbox(error: OutboxError, commands: Commands) -> Finding:
    advice = f"Do as the cause says; {commands('doctor')} checks the files. Refused writes were not recorded."
    due_to = (FindingCode.PROCESS_STOPPED, FindingCode.DISK_FULL)
    return Finding(
        "the outbox cannot be used", str(error), advice, FindingCode.OUTBOX_UNUSABLE, due_to=due_to
    )


def _stopped(outbox: Path) -> Iterator[Finding]:
    if pid := stopped_holder(outbox):
        yield Finding(
            f"process {pid} is stopped and holds the outbox, so other processes' writes wait or fail",
            "it was suspended, as by Ctrl-Z, while it had one of the outbox's locks",
            f"{ways_out(pid)}.",
            FindingCode.PROCESS_STOPPED,
        )


def _calm(queries: Queries) -> str:
    if still_open := queries.count(OPEN):
        return f"{is_or_are(still_open)} open, none for long"
    return "nothing is open" if queries.count([State.PARKED]) else "nothing is open or parked"


def _outage(outage: Outage, clock: Clock, commands: Commands, *, paused: bool, is_felt: bool) -> Finding:
    seconds = max(clock.steady(time.time()) - outage.since, 0)
    return Finding(
        f"DuckBrain has not answered for {duration(seconds)}",
        outage.cause,
        f"{_ADVICE.get(outage.code, _ADVICE[Code.DROPPED])} {commands('doctor')} tests the way to it.",
        FindingCode.UPSTREAM_DOWN,
        # A pause is how an operator says that DuckBrain is being worked on.
        is_mild=paused or (seconds < _LASTING_OUTAGE and not is_felt),
    )


def _overdue(troubles: Troubles, commands: Commands, *, running: bool, paused: bool) -> Iterator[Finding]:
    oldest = troubles.oldest()
    # A wait for a replay is meant, and ends by itself.
    is_meant = running and not paused and oldest is not None and oldest.cause_code is Code.DEFERRED
    other = troubles.oldest_not_deferred() if is_meant else None
    if other and troubles.clock().age(other, time.time()) > _OVERDUE:
        oldest, is_meant = other, False
    if oldest is None or (age := troubles.clock().age(oldest, time.time())) <= _OVERDUE:
        return
    if paused:
        cause, advice = "delivery is paused", f"{commands('outbox', 'resume')} lets them go."
    elif not running and (pid := driver_pid(commands.outbox)):
        cause = f"the proxy is not running, and process {pid} delivers in its place"
        cause += f": {oldest.cause}" if oldest.cause else ""
        advice = f"Mend the cause, or run {commands('serve')}. If that process does not let go, end it."
    elif not running:
        cause = "the proxy is not running"
        advice = f"Start `duckbrain-proxy serve` in your usual way, or run {commands('serve')}."
    else:
        cause = (
            oldest.cause or f"entry {oldest.id} is {oldest.state}, and waits for DuckBrain or for its turn"
        )
        advice = _ADVICE.get(oldest.cause_code, "The proxy keeps trying.")
        advice += f" See {commands('outbox', 'show', oldest.id)}."
    what = f"{is_or_are(troubles.count(OPEN))} open, the oldest for {duration(age)}"
    due_to = (FindingCode.PROCESS_STOPPED, FindingCode.OUTBOX_UNUSABLE, *_out_of_reach(oldest.namespace))
    yield Finding(
        what, cause, advice, FindingCode.ENTRIES_OVERDUE, is_mild=is_meant, due_to=() if paused else due_to
    )


def _out_of_reach(namespace: str) -> tuple[str, ...]:
    """The findings under which nothing can be read of it."""
    return FindingCode.UPSTREAM_DOWN, finding_id(FindingCode.NAMESPACE_UNREADABLE, namespace)


def _unreadable(
    checks: list[Check], troubles: Troubles, commands: Commands, *, running: bool
) -> Iterator[Finding]:
    """A write's read-back may find it long before a check does."""
    code, largest_first = (
        FindingCode.NAMESPACE_UNREADABLE,
        sorted(checks, key=lambda each: -(each.records or 0)),
    )
    causes = {each.namespace: str(each.cause) for each in largest_first if each.code == code}
    unreadable = list((causes | troubles.unreadable() | causes).items())
    was = "is unreadable" if running else "was unreadable when it was last read"
    for name, cause in unreadable[:MOST_ALIKE]:
        plan, apply = (commands.about(name, "recover", *flag) for flag in ((), ("--apply",)))
        advice = f"{plan} names the damage. Stop DuckBrain, run {apply} to repair it, and start it again."
        yield Finding(f"namespace {name} {was}", cause, advice, code, name)
    if rest := unreadable[MOST_ALIKE:]:
        what, advice = f"each of {counted(len(rest), 'more namespace')} {was}", f"Run {commands('recover')}."
        yield Finding(what, rest[0][1], advice, code)


def _unchecked(checks: list[Check], commands: Commands, *, is_lasting: bool) -> Iterator[Finding]:
    if not (unchecked := [each for each in checks if each.code == FindingCode.CANNOT_CHECK]):
        return
    refused = [each for each in unchecked if _REFUSED.search(str(each.cause))]
    first, others = (refused or unchecked)[0], len(unchecked) - 1
    names = first.namespace + (f" or {counted(others, 'other namespace')}" if others else "")
    yield Finding(
        f"the proxy can't check what DuckBrain holds of {names}",
        str(first.cause),
        f"Mend the cause, and {commands.about(first.namespace, 'verify')} shows that it is over. The proxy "
        "reads a new key file at SIGHUP. To do without checks, give it --verify-interval 0.",
        FindingCode.CANNOT_CHECK,
        is_mild=not (refused or is_lasting),
        due_to=() if refused else (FindingCode.UPSTREAM_DOWN,),
    )


def _gaps(project: Watched, commands: Commands) -> Finding:
    several = project.overdue > 1
    what = f"{project.name} has {f'{project.overdue:,} overdue gaps' if several else 'an overdue gap'}"
    cause = f"no narration under an accepted key for tick{'s' * several} {project.overdue_ticks}"
    fill = _reconcile(project, commands, "--apply")
    if project.first_run:  # it sends the real text, which a backfill would supersede
        words = (
            commands.key_file(project.namespace) if each == "FILE" else each for each in project.first_run
        )
        advice = f"Run {commands(*words, namespace=project.namespace)} first."
    elif project.not_filled:
        advice = f"Mend the cause, or run {fill}."
    elif project.backfill:
        advice = f"Wait for the watch to backfill, or run {fill}."
    else:
        advice = f"Post what is missing, run {fill}, or set backfill = true."
    cause += f"; {project.not_filled}" if project.not_filled else ""
    is_lost = project.first_run[:1] == ("recover",)
    due_to = (finding_id(FindingCode.RECORDS_LOST, project.namespace), FindingCode.RECORDS_LOST) * is_lost
    return Finding(what, cause, advice, FindingCode.GAPS_OVERDUE, project.name, due_to=due_to)


def _reconcile(project: Watched, commands: Commands, *flags: str) -> str:
    return commands("reconcile", "--project", project.name, *flags, namespace=project.namespace)


def _unsure(project: Watched, commands: Commands, *, paused: bool) -> Finding | None:
    if project.no_verdict:
        state, cause = "has no verdict", project.no_verdict
    elif project.blind_spot or (project.census_at and project.verdict == "UNVERIFIED"):
        state, cause = "is not sure", project.blind_spot or project.reason
    else:
        return None
    what = f"the watch of {project.name} {state}: {cause}"
    advice = f"{_reconcile(project, commands)} says more, and writes nothing."
    advice += " To do without this watch, give its [[project]] interval = 0." * project.is_blind
    due_to = _out_of_reach(project.namespace) if project.no_verdict else ()
    is_mild = paused or not project.is_blind
    return Finding(what, cause, advice, FindingCode.WATCH_UNSURE, project.name, is_mild, due_to=due_to)


def _hindrances(queries: Queries, outbox: Path, commands: Commands, *, running: bool) -> Iterator[Finding]:
    if not has_room(outbox):
        what = "the outbox's disk is full, so new writes are refused"
        cause = f"no room is left beside {outbox}"
        advice = f"Free some space. After that, {commands('outbox', 'prune')} applies the outbox's bounds."
        yield Finding(what, cause, advice, FindingCode.DISK_FULL, is_mild=not running)
    full = {
        "": (is_nearly_full, "open and parked entries fill --max-size, so new writes are refused"),
        "strangers": (
            is_nearly_full_for_strangers,
            "credentials that DuckBrain has never accepted fill their tenth of --max-size, so their new "
            "writes are refused",
        ),
    }
    for subject, (is_full, what) in full.items():
        if is_full(queries):
            listing = commands("outbox", "list", "--state", "open", "--state", "parked")
            advice = f"Let them drain, discard some, or raise --max-size. {listing} lists them."
            cause, due_to = "such entries are never pruned", (FindingCode.UPSTREAM_DOWN,)
            yield Finding(what, cause, advice, FindingCode.OUTBOX_FULL, subject, due_to=due_to)
    if queries.is_paused():
        advice = f"When the work on DuckBrain is done, run {commands('outbox', 'resume')}."
        what = "delivery is paused, so callers get 503"
        yield Finding(what, "an operator paused it", advice, FindingCode.PAUSED)
