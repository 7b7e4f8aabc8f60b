"""Whether all is well and, if not, why and what to do.

`status`, the console, the metrics, the messages and `doctor` all show this one diagnosis.

What always holds:

- No problem means that nothing known is wrong, and that the proxy was able to look. So a check or a watch
  that keeps failing is itself a problem.
- A diagnosis asks DuckBrain nothing, and its cost does not grow with the outbox. It reads the outbox and its
  locks, and lists the store's folder only to explain a namespace that a check has found missing.
- A command in the advice acts on the entries or records of its finding, and on no others.
"""

import math
import re
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple, Self

from outbox.entry import OPEN, Code, Entry, State
from outbox.files import OutboxError, has_room, leader_pid, stopped_holder, ways_out
from outbox.queries import Queries
from outbox.reader import read_only
from outbox.records import AWAITS_COPY, COPIES, GONE, WHOLE_LOSS, Expected, StoreLoss
from outbox.retention import is_nearly_full, is_nearly_full_for_unverified, remembered
from outbox.rows import Filter
from outbox.summary import Group
from outbox.watched import Watched
from proxy.duckbrain.address import REMEMBERED
from proxy.health.findings import (
    KEY_FILE,
    Commands,
    Finding,
    FindingCode,
    Live,
    Protection,
    arranged,
    finding_id,
    turned_off,
)
from proxy.text import count_of, counted, duration, timestamp

_MISSING = (FindingCode.RECORDS_LOST, FindingCode.RECORDS_UNCLEAR)
# The findings that name records. The outbox's other troubles name entries.
CODES = (*_MISSING, FindingCode.RECORDS_RETURNED, FindingCode.RECORDS_STALE)

# Findings of one code that are named one by one. One more stands for the rest.
_MOST_ALIKE = 10
# A command for more entries or records than this names their finding or namespace instead.
_MOST_IDS = 20
# Seconds until an open entry, or an outage, is a problem.
_OVERDUE = 60.0
_LASTING_OUTAGE = 60.0
# For so long a refusal that is no problem, or a repair, stays a warning.
DAY = 86400.0
# The subject of the findings about credentials that DuckBrain has never accepted.
_UNVERIFIED = "strangers"
# Unlike other failures of a check, this one does not pass by itself.
_REFUSED = re.compile(r"answered a read with 40[13]\b")

_THEN_SENT = "The proxy then delivers the waiting writes by itself."
_FOR_A_DELAY: dict[str | None, str] = {
    Code.UNTRUSTED: "Name DuckBrain's certificate authority in SSL_CERT_FILE, and restart the proxy.",
    Code.UNREACHABLE: f"Start DuckBrain, or correct its address in the upstream setting. {_THEN_SENT}",
    Code.DROPPED: f"Check that DuckBrain is running. {_THEN_SENT}",
    Code.NO_REPLY: f"Check that DuckBrain is not stuck, and that the upstream setting is right. {_THEN_SENT}",
    Code.DEFERRED: "You need do nothing: the proxy sends them when that wait is over.",
    Code.THROTTLED: "Wait, or raise DuckBrain's --rate-limit.",
    Code.UNREADABLE: "Repair the unreadable namespace. The proxy then confirms the entries by itself.",
}
# To send an entry that parked for one of these may undo a deletion, or write to the wrong namespace.
_NEED_A_LOOK = (Code.REMOVED, Code.FROM_BACKUP, Code.NOWHERE)
_BEFORE_A_RETRY: dict[Code | None, str] = {
    Code.STILL_SERVED: "Write any record to the same domain, which makes DuckBrain notice the deletion",
    Code.REMOVED: "A caller has deleted this record, so make sure that you want it back",
}


class Diagnosis(NamedTuple):
    problems: list[Finding]
    # Each in one line. `findings` has them whole.
    warnings: list[str]
    # What there is to say if there is no problem.
    calm: str
    projects: list[Watched]
    # The problems and then the warnings, each followed by its effects.
    findings: Sequence[Finding]


def diagnose(
    queries: Queries,
    outbox: Path,
    *,
    running: bool,
    live: Live | None = None,
    config: Path | None = None,
    damage: OutboxError | None = None,
) -> Diagnosis:
    """Call it in a snapshot, since a command may end a finding while it is being read.

    `serve` gives `live`; any other process reads it in the outbox. `config` is for the commands in the
    advice, if `serve` had none.
    """
    if live is None:
        live = Live.of_leader(queries, outbox) if running else Live()
    examiner = _Examiner(queries, Commands.of(queries, outbox, config), live, running=running)
    findings = arranged(list(examiner.findings(damage)))
    problems = [each for each in findings if each.is_problem]
    warnings = [each.what for each in findings if not each.is_problem]
    if still_open := queries.count(OPEN):
        calm = f"{_entries_are(still_open)} open, none for long"
    else:
        calm = "nothing is open" if queries.count([State.PARKED]) else "nothing is open or parked"
    return Diagnosis(problems, warnings, calm, examiner.projects, findings)


def unusable_outbox(error: OutboxError, commands: Commands) -> Finding:
    return Finding(
        "the outbox cannot be used",
        str(error),
        f"Fix the cause; {commands('doctor')} checks the outbox's files. "
        "Callers must send again the writes that the proxy has refused meanwhile.",
        FindingCode.OUTBOX_UNUSABLE,
        due_to=(FindingCode.PROCESS_STOPPED, FindingCode.DISK_FULL),
    )


def name_of(record: Expected) -> str:
    """What `recover` takes for it."""
    return str(record.entry_id or record.memory_id)


def _entries_are(count: int) -> str:
    return f"{count_of(count)} {'is' if count == 1 else 'are'}"


def _out_of_reach(namespace: str) -> tuple[str, ...]:
    """The findings under which nothing can be read of it."""
    return FindingCode.UPSTREAM_DOWN, finding_id(FindingCode.NAMESPACE_UNREADABLE, namespace)


def _is_emptied(store: str | None) -> bool:
    """False where this process can't tell, as under another user or in a container without the store."""
    if not store:
        return False
    try:
        return not any(each.is_dir() for each in Path(store).iterdir() if not each.name.startswith("."))
    except FileNotFoundError:
        return Path(store).parent.is_dir()
    except OSError:
        return False


class _Examiner:
    """Each method gives the findings of one kind, the heaviest first."""

    def __init__(self, queries: Queries, commands: Commands, live: Live, *, running: bool) -> None:
        self._queries = queries
        self._commands = commands
        self._live = live
        self._running = running
        self._paused = queries.is_paused()
        self._clock = queries.clock()
        self._troubles = queries.troubles
        self._records = queries.records
        self._day_ago = self._clock.earliest(DAY, time.time())
        self._groups = self._troubles.groups(refused_since=self._day_ago)
        self._checks = queries.checks.noteworthy()
        self.projects = queries.watched()

    def findings(self, damage: OutboxError | None) -> Iterator[Finding]:
        yield from self._stopped_process()
        if damage:
            yield unusable_outbox(damage, self._commands)
        overdue = list(self._overdue())
        yield from self._outage(delays_entries=bool(overdue))
        for finding in self._live.findings:
            if not (damage and finding.code == FindingCode.OUTBOX_UNUSABLE):
                yield finding
        yield from overdue
        yield from self._records_amiss()
        yield from self._refused_and_parked()
        yield from self._unreadable()
        yield from self._unchecked()
        yield from self._copy()
        yield from self._gaps()
        yield from self._writes_turned_away()
        yield from self._unsure_watches()

    # Delivery

    def _stopped_process(self) -> Iterator[Finding]:
        if pid := stopped_holder(self._commands.outbox):
            yield Finding(
                f"process {pid} is stopped and holds the outbox, so other processes' writes wait or fail",
                "it was suspended, as by Ctrl-Z, while it had one of the outbox's locks",
                f"{ways_out(pid)}.",
                FindingCode.PROCESS_STOPPED,
            )

    def _outage(self, *, delays_entries: bool) -> Iterator[Finding]:
        if outage := self._live.outage:
            seconds = max(self._clock.steady(time.time()) - outage.since, 0)
            advice = _FOR_A_DELAY.get(outage.code, _FOR_A_DELAY[Code.DROPPED])
            yield Finding(
                f"DuckBrain has not answered for {duration(seconds)}",
                outage.cause,
                f"{advice} To test the connection, run {self._commands('doctor')}.",
                FindingCode.UPSTREAM_DOWN,
                # A pause is how an operator says that DuckBrain is being worked on.
                is_mild=self._paused or (seconds < _LASTING_OUTAGE and not delays_entries),
            )

    def _overdue(self) -> Iterator[Finding]:
        commands, oldest, now = self._commands, self._troubles.oldest(), time.time()
        if oldest is None:
            return
        # A wait for a caller's replay is meant, and ends by itself.
        is_meant = self._running and not self._paused and oldest.cause_code is Code.DEFERRED
        other = self._troubles.oldest_not_deferred() if is_meant else None
        if other and self._clock.age(other, now) > _OVERDUE:
            oldest, is_meant = other, False
        if (age := self._clock.age(oldest, now)) <= _OVERDUE:
            return
        if self._paused:
            cause, advice = "delivery is paused", f"To deliver them, run {commands('outbox', 'resume')}."
        elif self._running:
            cause = (
                oldest.cause or f"entry {oldest.id} is {oldest.state}, and waits for DuckBrain or its turn"
            )
            advice = _FOR_A_DELAY.get(oldest.cause_code, "The proxy keeps trying.")
            advice += f" {commands('outbox', 'show', oldest.id)} shows what it has tried."
        elif pid := leader_pid(commands.outbox):
            cause = f"the proxy is not running, and process {pid} delivers in its place"
            cause += f": {oldest.cause}" if oldest.cause else ""
            advice = f"Fix the cause, or run {commands('serve')}. If that can't take over, end process {pid}."
        else:
            cause = "the proxy is not running"
            advice = f"Start the proxy in your usual way, or run {commands('serve')}."
        due_to = (FindingCode.PROCESS_STOPPED, FindingCode.OUTBOX_UNUSABLE, *_out_of_reach(oldest.namespace))
        yield Finding(
            f"{_entries_are(self._queries.count(OPEN))} open, the oldest for {duration(age)}",
            cause,
            advice,
            FindingCode.ENTRIES_OVERDUE,
            is_mild=is_meant,
            due_to=() if self._paused else due_to,
        )

    def _refused_and_parked(self) -> Iterator[Finding]:
        for code in (each for each in FindingCode if each not in CODES):
            groups = [each for each in self._groups if each.code == code]
            for group in groups[:_MOST_ALIKE]:
                ids = self._troubles.members(group, _MOST_IDS, refused_since=self._day_ago)
                entries = list(self._queries.among(ids, Filter()))
                yield _Selection(self._queries, self._commands, group, entries).finding()
            if rest := groups[_MOST_ALIKE:]:
                yield Finding(
                    f"{counted(len(rest), 'more finding')} of this kind, with "
                    f"{count_of(sum(each.entries for each in rest))} in all",
                    f"only the {_MOST_ALIKE} largest {code} findings are listed one by one",
                    f"{self._commands('outbox', 'list', '--named-by', code)} lists the entries of them all.",
                    code,
                )

    def _writes_turned_away(self) -> Iterator[Finding]:
        commands = self._commands
        if not has_room(commands.outbox):
            yield Finding(
                "the outbox's disk is full, so new writes are refused",
                f"there is no free space on the disk of {commands.outbox}",
                f"Free some space on that disk. Then {commands('outbox', 'prune')} removes the old entries "
                "that the outbox need not keep.",
                FindingCode.DISK_FULL,
                is_mild=not self._running,
            )
        full = {}
        if is_nearly_full(self._queries):
            full[""] = "open and parked entries fill the outbox, so new writes are refused"
        if is_nearly_full_for_unverified(self._queries):
            full[_UNVERIFIED] = (
                f"{_callers(_UNVERIFIED)} have filled their tenth of the outbox, so their new writes are "
                "refused"
            )
        for subject, what in full.items():
            yield Finding(
                what,
                "the max_size setting limits the outbox, and an undelivered write is never dropped",
                "Wait until they are delivered, discard some, or raise max_size and restart the proxy. "
                f"{commands('outbox', 'list', '--state', 'open', '--state', 'parked')} lists them.",
                FindingCode.OUTBOX_FULL,
                subject,
                due_to=(FindingCode.UPSTREAM_DOWN,),
            )
        if self._paused:
            yield Finding(
                "delivery is paused, so callers get 503",
                "an operator paused it",
                f"When the work on DuckBrain is done, run {commands('outbox', 'resume')}.",
                FindingCode.PAUSED,
            )

    # DuckBrain's records

    def _recover(self, namespace: str | None, *flags: str) -> str:
        if namespace is None:
            return self._commands("recover", *flags)
        return self._commands("recover", "-n", namespace, *flags, namespace=namespace)

    def _plan_and_restore(self, namespace: str | None) -> str:
        plan, apply = self._recover(namespace), self._recover(namespace, "--apply")
        return f"{plan} shows what can be restored, and {apply} restores it."

    def _records_amiss(self) -> Iterator[Finding]:
        losses = {each.namespace: each.loss for each in self._checks}
        groups = [each for each in self._groups if each.code in CODES]
        # Namespaces are checked one by one, and until the last is done each seems to have gone alone.
        is_early = StoreLoss.GONE in losses.values() and _is_emptied(self._queries.setting(REMEMBERED))
        kinds = (StoreLoss.EMPTIED, StoreLoss.ROLLED_BACK, *[StoreLoss.GONE] * is_early)
        whole = [each for each in groups if losses.get(each.subject) in kinds]
        if any(each.code == FindingCode.RECORDS_LOST for each in whole):
            yield self._whole_loss(whole, is_early=is_early)
            groups = [each for each in groups if each not in whole]
        for code in CODES:
            alike = [each for each in groups if each.code == code]
            for group in alike[:_MOST_ALIKE]:
                yield self._amiss(group, is_gone=losses.get(group.subject) in GONE)
            if rest := alike[_MOST_ALIKE:]:
                yield Finding(
                    f"the same holds for {counted(sum(each.entries for each in rest), 'more record')}, "
                    f"in {counted(len(rest), 'other namespace')}",
                    f"only the {_MOST_ALIKE} largest {code} findings are listed one by one",
                    f"{self._recover(None)} shows what to do in every namespace.",
                    code,
                )

    def _whole_loss(self, groups: list[Group], *, is_early: bool) -> Finding:
        """What befell the whole store is one finding. With `is_early`, not all of it has been checked."""
        names = {each.subject for each in groups}
        missing = sum(each.entries for each in groups if each.code in _MISSING)
        only = min(names) if len(names) == 1 else None
        lost = f"{counted(missing, 'record')} of {only or counted(len(names), 'namespace')}"
        return Finding(
            f"DuckBrain has lost {lost}{', and perhaps more' if is_early else ''}",
            "DuckBrain's store is empty" if is_early else str(self._queries.setting(WHOLE_LOSS)),
            "First make sure that DuckBrain was started in its usual folder. "
            + self._plan_and_restore(None if is_early else only),
            FindingCode.RECORDS_LOST,
            only or "",
        )

    def _amiss(self, group: Group, *, is_gone: bool) -> Finding:
        code, namespace, count = group
        some = self._records.having(code.removeprefix("records_"), namespace, _MOST_IDS)
        names, first, records = list(map(name_of, some)), some[0], counted(count, "record")
        apply = self._recover(namespace, "--apply")
        chosen = names if count <= _MOST_IDS else ["-n", namespace]
        accept = self._commands("recover", "--write-off", *chosen, namespace=namespace)
        if code == FindingCode.RECORDS_RETURNED:
            what = f"DuckBrain serves {counted(count, 'deleted record')} of {namespace} again"
            advice = (
                f"{apply} deletes them again if it can write to DuckBrain's folder; otherwise send a DELETE "
                f"for each. To keep the records, run {accept}."
            )
        elif code == FindingCode.RECORDS_STALE:
            what = (
                f"a write that landed late has left {counted(count, 'key')} of {namespace} at a stale value"
            )
            advice = f"To make the right value the newest again, run {apply}."
            if first.deleted_at:
                advice = "Send a DELETE for the key's newest record."
            advice += f" To keep the late write as the newest, run {accept}."
        elif code == FindingCode.RECORDS_UNCLEAR:
            what = f"DuckBrain does not serve {records} of {namespace}, and it is unclear why"
            restore = self._commands("recover", *names, "--apply", namespace=namespace)
            advice = (
                f"{self._recover(namespace)} shows what is known of each. If it can read DuckBrain's folder, "
                f"it can usually tell lost from deleted. If you know that they were lost, run {restore}. "
                f"If they were deleted on purpose, run {accept}."
            )
        elif is_gone:
            what = f"the namespace {namespace} no longer exists, and had {records}"
            accept = self._recover(namespace, "--write-off")
            advice = f"If nobody deleted it on purpose, run {apply}. Otherwise run {accept}."
        else:
            what = f"DuckBrain has lost {records} of {namespace}"
            advice = f"{self._plan_and_restore(namespace)} To accept the loss instead, run {accept}."
        cause = f"{'entry' if first.entry_id else 'record'} {names[0]} ({first.key[:120]}): {first.cause}"
        return Finding(what, cause, advice, code, namespace)

    def _unreadable(self) -> Iterator[Finding]:
        code = FindingCode.NAMESPACE_UNREADABLE
        largest_first = sorted(self._checks, key=lambda each: -(each.records or 0))
        causes = {each.namespace: str(each.cause) for each in largest_first if each.code == code}
        # A write's read-back may find it long before a check does.
        for name, cause in self._troubles.unreadable().items():
            causes.setdefault(name, cause)
        unreadable = list(causes.items())
        state = "is unreadable" if self._running else "was unreadable when it was last read"
        for name, cause in unreadable[:_MOST_ALIKE]:
            advice = (
                f"{self._recover(name)} shows the damage. To repair it, stop DuckBrain, run "
                f"{self._recover(name, '--apply')}, and start DuckBrain again."
            )
            yield Finding(f"namespace {name} {state}", cause, advice, code, name)
        if rest := unreadable[_MOST_ALIKE:]:
            what = f"each of {counted(len(rest), 'more namespace')} {state}"
            yield Finding(what, rest[0][1], f"{self._recover(None)} shows the damage in each.", code)

    def _unchecked(self) -> Iterator[Finding]:
        unchecked = [each for each in self._checks if each.code == FindingCode.CANNOT_CHECK]
        if not (unchecked and self._running):
            return
        refused = [each for each in unchecked if _REFUSED.search(str(each.cause))]
        first, others = (refused or unchecked)[0], len(unchecked) - 1
        names = first.namespace + (f" or {counted(others, 'other namespace')}" if others else "")
        advice = "Fix the cause."
        if refused:
            advice = (
                "Give the proxy an API key that may read, in the file that its api_key_file setting names, "
                "and send it SIGHUP or restart it."
            )
        yield Finding(
            f"the proxy can't check what DuckBrain holds of {names}",
            str(first.cause),
            f"{advice} Then {self._commands.about(first.namespace, 'verify')} checks at once. "
            "To do without these checks, set verify_interval to 0.",
            FindingCode.CANNOT_CHECK,
            is_mild=not (refused or self._live.stays_blind),
            due_to=() if refused else (FindingCode.UPSTREAM_DOWN,),
        )

    def _copy(self) -> Iterator[Finding]:
        """What the outbox's copy of DuckBrain lacks, and what has been lost for that reason."""
        queries, checks = self._queries, self._checks
        hit = sorted((each for each in checks if each.uncopied_lost), key=lambda each: -each.uncopied_lost)
        for check in hit[:_MOST_ALIKE]:
            yield Finding(
                f"DuckBrain has lost about {counted(check.uncopied_lost, 'record')} of {check.namespace}",
                "the proxy can't restore them: its max_size, retention or no_copy setting left it no copy",
                "If you have a backup of DuckBrain, put it in place. After that, or to accept the loss, "
                f"run {self._recover(check.namespace, '--write-off')}.",
                FindingCode.UNCOPIED_LOST,
                check.namespace,
            )
        bounds, reach = remembered(queries), queries.setting("evicted_until")
        if reach and not bounds.retention and (evicted := sum(each.evicted_bytes for each in checks)):
            enough = math.ceil(max(queries.bytes_in_use() + evicted, bounds.max_size) * 1.25 / 2**20)
            yield Finding(
                f"the proxy could not restore all of the records from before {timestamp(reach)}",
                "the max_size setting leaves the outbox no room for a copy of them",
                f"Set max_size to {enough}MiB and restart the proxy, which then copies them again. "
                "If only recent records matter, set retention instead.",
                FindingCode.COPY_CUT_SHORT,
            )
        waiting = [each for each in checks if each.uncovered != 0 and not (each.surveyed_at or each.code)]
        if (waiting or queries.setting(AWAITS_COPY)) and queries.setting(COPIES):
            which = counted(len(waiting), "namespace") if waiting else "the namespaces"
            yield Finding(
                f"the outbox has yet to copy {which} of DuckBrain",
                "the proxy can restore a lost record only once it has a copy",
                "The running proxy copies them by itself. "
                f"To copy them now, run {self._recover(None, '--apply')}.",
                FindingCode.COPY_INCOMPLETE,
                due_to=(FindingCode.UPSTREAM_DOWN, FindingCode.CANNOT_CHECK),
            )

    # Watched projects

    def _reconcile(self, project: Watched, *flags: str) -> str:
        return self._commands("reconcile", "--project", project.name, *flags, namespace=project.namespace)

    def _gaps(self) -> Iterator[Finding]:
        behind = (each for each in self.projects if each.overdue)
        for project in sorted(behind, key=lambda each: -each.overdue):
            gaps, ticks = "an overdue gap", "tick"
            if project.overdue > 1:
                gaps, ticks = f"{project.overdue:,} overdue gaps", "ticks"
            cause = f"no narration under an accepted key for {ticks} {project.overdue_ticks}"
            cause += f"; {project.not_filled}" if project.not_filled else ""
            lost = (finding_id(FindingCode.RECORDS_LOST, project.namespace), FindingCode.RECORDS_LOST)
            yield Finding(
                f"{project.name} has {gaps}",
                cause,
                self._for_gaps(project),
                FindingCode.GAPS_OVERDUE,
                project.name,
                due_to=lost if project.first_run[:1] == ("recover",) else (),
            )

    def _for_gaps(self, project: Watched) -> str:
        if project.first_run:  # it sends the real text, which a backfill would supersede
            key_file = self._commands.key_file(project.namespace)
            words = (key_file if each == KEY_FILE else each for each in project.first_run)
            command = self._commands(*words, namespace=project.namespace)
            return f"The outbox has the agent's own text. Run {command} to send it, before any backfill."
        fill = f"To fill the gaps from the ledger now, run {self._reconcile(project, '--apply')}."
        if project.not_filled:
            return f"Fix the cause, and the proxy tries again. {fill}"
        if project.backfill:
            return f"The proxy will fill the gaps by itself. {fill}"
        return f"{fill} To have the proxy fill them from now on, set backfill = true for this project."

    def _unsure_watches(self) -> Iterator[Finding]:
        for project in self.projects:
            if project.no_verdict:
                state, cause = "has no verdict", project.no_verdict
            elif project.blind_spot or (project.census_at and project.verdict == "UNVERIFIED"):
                state, cause = "is not sure", project.blind_spot or project.reason
            else:
                continue
            advice = f"Run {self._reconcile(project)} for the details; it writes nothing."
            if project.is_blind:
                advice += " To stop watching this project, set interval = 0 for it in the config file."
            yield Finding(
                f"the watch of {project.name} {state}: {cause}",
                cause,
                advice,
                FindingCode.WATCH_UNSURE,
                project.name,
                is_mild=self._paused or not project.is_blind,
                due_to=_out_of_reach(project.namespace) if project.no_verdict else (),
            )


def _callers(subject: str) -> str:
    if subject == _UNVERIFIED:
        return "callers whose API key DuckBrain has never accepted"
    return "callers without an API key" if subject == "none" else f"one caller (credential {subject})"


@dataclass(frozen=True)
class _Selection:
    """The refused or parked entries of one finding, or some of them, and the commands that act on them."""

    queries: Queries
    commands: Commands
    group: Group
    # The earliest of them, by id. There are `group.entries` in all.
    entries: list[Entry]

    @property
    def _first(self) -> Entry:
        return self.entries[0]

    def finding(self) -> Finding:
        code, subject, count = self.group
        first = self._first
        if code in (FindingCode.ENTRIES_PARKED, FindingCode.STRANGERS_PARKED):
            whose = "" if subject in ("overtaken", "other") else f", from {_callers(subject)}"
            what, advice = f"{_entries_are(count)} parked{whose}", self._for_parked()
        else:
            what, advice = self._about_refused()
        cause = f"entry {first.id}"
        if first.key and code != FindingCode.ENTRIES_PARKED:
            cause += f" ({first.key[:120]}{f' in {first.namespace[:80]}' if first.namespace else ''})"
        cause += f": {first.cause}"
        if first.parked_from and subject == "overtaken" and first.cause_code is not Code.OVERTAKEN:
            cause += "; since then, a later write to its key has replaced it"
        return Finding(what, cause, advice, code, subject)

    def _about_refused(self) -> tuple[str, str]:
        code, subject, count = self.group
        writes, were, ack = counted(count, "write"), "was" if count == 1 else "were", self._command("ack")
        if code == FindingCode.CREDENTIAL_REFUSED:
            repeat = " The caller itself must repeat a PUT or DELETE." if self._first.is_change else ""
            return (
                f"DuckBrain has refused {writes} from {_callers(subject)}, whose writes it used to accept",
                "Give the caller an API key that DuckBrain accepts. To send the refused writes, "
                f"{self._retry_with_key()}.{repeat} To give them up instead, run {ack}.",
            )
        if code == FindingCode.WRITES_REFUSED:
            whose = f", from {_callers(subject)}" if subject == _UNVERIFIED else ""
            return (
                f"{writes} {were} refused in the last day{whose}",
                f"{self._by_finding('list')} lists them. To dismiss this warning, run {ack}.",
            )
        what = f"{writes} from {_callers(subject)} {were} refused, five or more in a row"
        if code == FindingCode.NARRATION_REFUSED:
            what = f"{counted(count, 'narration')} of {subject} {were} refused"
        advice = f"{self._show()} shows what the caller sent. Fix the caller, and have it write again."
        if self._first.cause_code is Code.REFUSED and not self._first.is_change:
            retry = self._retry_with_key() if self._first.credential_id else f"run {self._command('retry')}"
            advice += f" If DuckBrain was at fault, {retry}."
        return what, f"{advice} To give the writes up, run {ack}."

    def _for_parked(self) -> str:
        subject, cause_code = self.group.subject, self._first.cause_code
        if subject == "overtaken":
            force = f"run {self._command('retry', '--force')}"
            if cause_code in (Code.CREDENTIAL_REFUSED, Code.SECRET_LOST):
                force = self._of_first_caller()._retry_with_key("--force")
            return f"To keep the later value, run {self._discard()}. To overwrite it with this one, {force}."
        if subject == _UNVERIFIED:
            return self._for_unverified()
        if subject != "other":
            return f"To send them, {self._retry_with_key('--state', 'parked')}."
        alike = self._parked_like_first()
        if cause_code is not Code.FROM_BACKUP:
            return (
                f"{_BEFORE_A_RETRY.get(cause_code, 'Fix the cause')}. Then run {alike._command('retry')}. "
                f"To give up instead, run {alike._discard()}."
            )
        retry = f"To send the write all the same, run {alike._command('retry', '--force')}."
        if self._first.is_change:
            retry = f"To look again once the namespace serves a record, run {alike._command('retry')}."
        return (
            f"Compare what {self._show()} prints with what DuckBrain has under that key. "
            f"To leave DuckBrain as it is, run {alike._discard()}. {retry}"
        )

    def _for_unverified(self) -> str:
        caller = self._of_first_caller()
        advice = (
            f"{self._show()} shows what the first caller sent. If that caller is yours, "
            f"{caller._retry_with_key('--state', 'parked')}. If it is not, run {caller._discard()}."
        )
        if rest := self.group.entries - len(caller.entries):
            advice += (
                f" That leaves {count_of(rest)}, perhaps of other callers; see {self._by_finding('list')}."
            )
        return advice

    def _only(self, is_wanted: Callable[[Entry], bool]) -> Self:
        entries = list(filter(is_wanted, self.entries))
        return replace(self, group=self.group._replace(entries=len(entries)), entries=entries)

    def _of_first_caller(self) -> Self:
        """For advice that lends the operator's key, where a finding can have the writes of any callers."""
        return self._only(lambda each: each.credential_id == self._first.credential_id)

    def _parked_like_first(self) -> Self:
        """The finding can have entries that parked for other causes, which the same advice must not send."""
        first = self._first
        alike = self._only(
            lambda each: (each.cause_code, each.is_change) == (first.cause_code, first.is_change)
        )
        # A command for the whole finding would also reach those beyond the earliest.
        delicate = (each for code in _NEED_A_LOOK for each in self.queries.matching(Filter(cause_code=code)))
        if alike.entries != self.entries or any(each.state is State.PARKED for each in delicate):
            return alike
        return self

    def _command(self, verb: str, *flags: str) -> str:
        if self.group.entries > len(self.entries):
            return self._by_finding(verb, *flags)
        return self.commands("outbox", verb, *(each.id for each in self.entries), *flags)

    def _by_finding(self, verb: str, *flags: str) -> str:
        code, subject, _ = self.group
        recent = ("--since", "1d") if code == FindingCode.WRITES_REFUSED else ()
        return self.commands("outbox", verb, "--named-by", finding_id(code, subject), *recent, *flags)

    def _show(self) -> str:
        return self.commands("outbox", "show", self._first.id)

    def _discard(self) -> str:
        return self._command("discard", "--reason", "given up")

    def _retry_with_key(self, *flags: str) -> str:
        """The end of a sentence."""
        key_file = self.commands.key_file(self._first.namespace)
        retry = self._command("retry", *flags, "--api-key-file", key_file)
        file = f"{KEY_FILE} is a file that" if key_file == KEY_FILE else "that file"
        return f"run {retry}, where {file} holds an API key that may write and read"


def about_repairs(outbox: Path, *, since: float) -> dict[Finding, float]:
    """The findings about what `serve` has repaired unasked, each with the date of its last repair.

    A repair can end a problem before anyone hears of it. The outbox does not say who made one, so these are
    all of the kinds that `serve` is set to make. Blocking code, whose cost grows with the outbox.
    """
    with read_only(outbox) as queries:
        troubles, commands = queries.troubles, Commands.of(queries, outbox)
        filled = {each.namespace for each in queries.watched() if each.backfill}
        backfills = troubles.backfills(since=since) if filled else []
        restores = [] if Protection.RESTORE in (turned_off(queries) or ()) else troubles.restores(since=since)
    found = {}
    for namespace, count, key, at in (each for each in backfills if each.namespace in filled):
        finding = Finding(
            f"{counted(count, 'narration')} of {namespace} had to be backfilled in the last day",
            f"the agent ran ticks and did not narrate them; the latest was {key[:120]}, at {timestamp(at)}",
            f"Find out why the agent does not narrate. {commands.about(namespace, 'outbox', 'list')} shows "
            "what it has written.",
            FindingCode.BACKFILLED,
            namespace,
        )
        found[finding] = at
    if restores:
        count, latest = sum(each.records for each in restores), max(restores, key=lambda each: each.at)
        where = counted(len(restores), "namespace") if restores[1:] else latest.namespace
        finding = Finding(
            f"{counted(count, 'record')} of {where} had to be restored in the last day",
            f"DuckBrain had lost them; the latest was {latest.key[:120]}, restored at {timestamp(latest.at)}",
            "Find out what happened to DuckBrain's folder, such as a power cut or a restored backup.",
            FindingCode.RESTORED,
        )
        found[finding] = latest.at
    return found
