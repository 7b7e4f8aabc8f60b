"""Whether all is well and, if not, why and what to do.

`status`, the page, the metrics and the messages all show this one diagnosis.
"""

import math
import re
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from outbox.clock import Clock
from outbox.entry import OPEN, Code, Entry, State
from outbox.errors import OutboxError, has_room
from outbox.locks import driver_pid, stopped_holder, ways_out
from outbox.queries import Filter, Queries
from outbox.reader import read_only
from outbox.records import GONE, Check, Checks, Expected, Loss, Records
from outbox.retention import is_nearly_full, is_nearly_full_for_strangers, remembered
from outbox.summary import Group, Repairs, Troubles
from outbox.watched import Watched
from proxy.health.findings import (
    MOST_ALIKE,
    Commands,
    Finding,
    FindingCode,
    Live,
    Outage,
    Protection,
    arranged,
    finding_id,
    turned_off,
)
from proxy.text import count_of, counted, duration, is_or_are, timestamp

# The findings about DuckBrain's records: those that are amiss, and how much of them the outbox holds.

# The outbox's settings: whether `serve` copies the records that didn't pass it, whether it has yet to learn
# DuckBrain's namespaces, and what has happened to the store as a whole, in words.
COPIES, AWAITS_COPY, WHOLE_LOSS = "copies", "awaits_copy", "whole_loss"
_MISSING = (FindingCode.RECORDS_LOST, FindingCode.RECORDS_UNCLEAR)
CODES = (*_MISSING, FindingCode.RECORDS_RETURNED, FindingCode.RECORDS_STALE)
# A command names at most so many records.
_MOST_NAMES = 20


def about_records(
    records: Records, groups: list[Group], checks: list[Check], commands: Commands
) -> Iterator[Finding]:
    losses = {each.namespace: each.loss for each in checks}
    groups = [each for each in groups if each.code in CODES]
    whole = [each for each in groups if losses.get(each.subject) in (Loss.EMPTIED, Loss.ROLLED_BACK)]
    if any(each.code == FindingCode.RECORDS_LOST for each in whole):
        yield _whole_loss(records, whole, commands)
        groups = [each for each in groups if losses.get(each.subject) not in (Loss.EMPTIED, Loss.ROLLED_BACK)]
    for code in CODES:
        alike = [each for each in groups if each.code == code]
        for group in alike[:MOST_ALIKE]:
            yield _amiss(records, group, commands, is_gone=losses.get(group.subject) in GONE)
        if rest := alike[MOST_ALIKE:]:
            more = counted(sum(each.entries for each in rest), "more record")
            what = f"{more} like those, in {counted(len(rest), 'namespace')}"
            cause = f"only the {MOST_ALIKE} largest of {code} are named"
            yield Finding(what, cause, f"{commands('recover')} has the plan for every namespace.", code)


def _whole_loss(records: Records, groups: list[Group], commands: Commands) -> Finding:
    names = sorted({each.subject for each in groups})
    missing = sum(each.entries for each in groups if each.code in _MISSING)
    only = names[0] if len(names) == 1 else ""
    which = ("-n", only) if only else ()
    plan, apply = (commands("recover", *which, *flag, namespace=only or None) for flag in ((), ("--apply",)))
    return Finding(
        f"DuckBrain has lost {counted(missing, 'record')} of {only or counted(len(names), 'namespace')}",
        str(records.setting(WHOLE_LOSS)),
        f"Make sure that DuckBrain runs in the right folder. "
        f"Then {plan} shows a plan, and {apply} carries it out.",
        FindingCode.RECORDS_LOST,
        only,
    )


def _amiss(records: Records, group: Group, commands: Commands, *, is_gone: bool) -> Finding:
    code, namespace, count = group
    some = records.having(code.removeprefix("records_"), namespace, _MOST_NAMES)
    names, first = list(map(name_of, some)), some[0]
    cause = f"{'entry' if first.entry_id else 'record'} {names[0]} ({first.key[:120]}): {first.cause}"
    plan, apply = commands.about(namespace, "recover"), commands.about(namespace, "recover", "--apply")
    chosen = names if count <= _MOST_NAMES else ["-n", namespace]
    accept = commands("recover", "--write-off", *chosen, namespace=namespace)
    if code == FindingCode.RECORDS_RETURNED:
        what = f"DuckBrain serves {counted(count, 'deleted record')} of {namespace} again"
        advice = (
            f"{apply} restores the deletions if it has the store; otherwise send DELETEs. "
            f"To keep the records, run {accept}."
        )
    elif code == FindingCode.RECORDS_STALE:
        what = f"a write that landed late has left {counted(count, 'key')} of {namespace} at a stale value"
        mend = (
            "Send a DELETE for the key's newest record"
            if first.deleted_at
            else f"{apply} puts the right value on top"
        )
        advice = f"{mend}. To keep the late one there, run {accept}."
    elif code == FindingCode.RECORDS_UNCLEAR:
        what = f"DuckBrain does not serve {counted(count, 'record')} of {namespace}, and it is unclear why"
        restore = commands("recover", *names, "--apply", namespace=namespace)
        advice = (
            f"{plan} gives each cause, and settles most of them once it finds DuckBrain's store. "
            f"If you know that they are lost, run {restore}. If they were deleted, run {accept}."
        )
    elif is_gone:
        what = f"the namespace {namespace} has gone, with {counted(count, 'record')}"
        advice = f"If nobody deleted it on purpose, run {apply}. Otherwise run {accept}."
    else:
        what = f"DuckBrain has lost {counted(count, 'record')} of {namespace}"
        advice = f"{plan} shows a plan, and {apply} carries it out. To accept the loss instead, run {accept}."
    return Finding(what, cause, advice, code, namespace)


def name_of(record: Expected) -> str:
    """What `recover` takes for it."""
    return str(record.entry_id or record.memory_id)


def about_copy(records: Records, checks: list[Check], commands: Commands) -> Iterator[Finding]:
    hit = sorted((each for each in checks if each.uncopied_lost), key=lambda each: -each.uncopied_lost)
    for check in hit[:MOST_ALIKE]:
        yield Finding(
            f"DuckBrain has lost about {counted(check.uncopied_lost, 'record')} of {check.namespace}",
            "--max-size, --retention or --no-copy kept them out of the copy, so the proxy can't restore them",
            "If you have a backup of DuckBrain, put it in place. "
            f"Then, or to accept the loss, run {commands.about(check.namespace, 'recover', '--write-off')}.",
            FindingCode.UNCOPIED_LOST,
            check.namespace,
        )
    bounds, reach = remembered(records), records.setting("evicted_until")
    if reach and not bounds.retention and (evicted := sum(each.evicted_bytes for each in checks)):
        enough = math.ceil(max(records.bytes_in_use() + evicted, bounds.max_size) * 1.25 / 2**20)
        yield Finding(
            f"the outbox's copy of DuckBrain is whole only from {timestamp(reach)} on",
            "--max-size has no room for the older records, so they could not be restored",
            f"Restart the proxy with --max-size {enough}MiB, and it copies them again. "
            "Or give --retention, to keep only recent records.",
            FindingCode.COPY_CUT_SHORT,
        )
    waiting = [each for each in checks if each.uncovered != 0 and not (each.surveyed_at or each.code)]
    if (waiting or records.setting(AWAITS_COPY)) and records.setting(COPIES):
        which = counted(len(waiting), "namespace") if waiting else "the namespaces"
        yield Finding(
            f"the outbox has yet to copy {which} of DuckBrain",
            "until then it could not restore their records",
            f"The running proxy copies them. {commands('recover', '--apply')} does so at once.",
            FindingCode.COPY_INCOMPLETE,
            due_to=(FindingCode.UPSTREAM_DOWN, FindingCode.CANNOT_CHECK),
        )


# The findings that name entries: those that are parked, or were refused.

# For so long a refusal that is no problem stays a warning.
# A command for more entries than this names their finding instead.
_MOST_IDS = 20
_STRANGERS = "strangers"
_BEFORE_A_RETRY: dict[Code | None, str] = {
    Code.STILL_SERVED: "Write any record to its domain, so that DuckBrain sees its own tombstone,",
    Code.REMOVED: "Make sure that the record is wanted although a caller removed it,",
    Code.NOWHERE: "Do what the cause says,",
}


def about_entries(troubles: Troubles, commands: Commands, *, refused_since: float) -> Iterator[Finding]:
    groups = troubles.groups(refused_since=refused_since)
    for code in (each for each in FindingCode if each not in CODES):
        alike = [group for group in groups if group.code == code]
        for group in alike[:MOST_ALIKE]:
            ids = troubles.members(group, _MOST_IDS, refused_since=refused_since)
            first = troubles.entry(ids[0])
            assert first
            yield _Wording(troubles, commands, group, ids, first).finding()
        if rest := alike[MOST_ALIKE:]:
            yield _the_rest(code, rest, commands)


def _the_rest(code: FindingCode, rest: list[Group], commands: Commands) -> Finding:
    what = (
        f"{count_of(sum(each.entries for each in rest))} more, in {counted(len(rest), 'finding')} like those"
    )
    advice = f"{commands('outbox', 'list', '--named-by', code)} lists the entries of them all."
    return Finding(what, f"only the {MOST_ALIKE} largest of {code} are named", advice, code)


def _whose(label: str) -> str:
    names = {"none": "callers without a key", _STRANGERS: "credentials that DuckBrain has never accepted"}
    return names.get(label, f"credential {label}")


@dataclass
class _Wording:
    troubles: Troubles
    commands: Commands
    group: Group
    ids: list[int]
    first: Entry

    def finding(self) -> Finding:
        code, subject, _ = self.group
        first, (what, advice) = self.first, self._about_writes()
        cause = f"entry {first.id}"
        if first.key and code != FindingCode.ENTRIES_PARKED:
            cause += f" ({first.key[:120]}{f' in {first.namespace[:80]}' if first.namespace else ''})"
        cause += f": {first.cause}"
        if first.parked_from and subject == "overtaken" and first.cause_code is not Code.OVERTAKEN:
            cause += "; since then, a later write to its key has replaced it"
        return Finding(what, cause, advice, code, subject)

    def _outbox(self, verb: str, *flags: str, by_finding: bool = False) -> str:
        """A command for these entries and no others."""
        group = self.group
        if by_finding or group.entries > len(self.ids):
            recent = ("--since", "1d") if group.code == FindingCode.WRITES_REFUSED else ()
            return self.commands("outbox", verb, "--named-by", finding_id(*group[:2]), *recent, *flags)
        return self.commands("outbox", verb, *self.ids, *flags)

    def _retry_with_key(self, *flags: str) -> str:
        key_file = self.commands.key_file(self.first.namespace)
        return self._outbox("retry", *flags, "--api-key-file", key_file)

    def _of_first_caller(self) -> "_Wording":
        """For advice that lends the operator's key, where a finding can have the writes of any callers."""
        entries = self.troubles.among(self.ids, Filter())
        ids = [each.id for each in entries if each.credential_id == self.first.credential_id]
        return replace(self, group=self.group._replace(entries=len(ids)), ids=ids)

    def _about_writes(self) -> tuple[str, str]:
        code, subject, count = self.group
        if code in (FindingCode.ENTRIES_PARKED, FindingCode.STRANGERS_PARKED):
            return self._about_parked()
        writes, ack = counted(count, "write"), self._outbox("ack")
        was = "was" if count == 1 else "were"
        retry = self._retry_with_key() if self.first.credential_id else self._outbox("retry")
        if code == FindingCode.CREDENTIAL_REFUSED:
            but = ", but for PUTs and DELETEs, which their caller must repeat" if self.first.removes else ""
            return (
                f"DuckBrain has refused {writes} of {_whose(subject)}, which it once accepted",
                "Give the caller a key that DuckBrain accepts. With such a key in the file, "
                f"{self._retry_with_key()} sends what was refused{but}. To give it up instead, run {ack}.",
            )
        if code == FindingCode.WRITES_REFUSED:
            whose = f" of {_whose(subject)}" if subject == _STRANGERS else ""
            return (
                f"{writes}{whose} {was} refused in the last day",
                f"{self._outbox('list', by_finding=True)} lists the entries, and {ack} ends this warning.",
            )
        what = f"{writes} of {_whose(subject)} {was} refused, five or more in a row"
        if code == FindingCode.NARRATION_REFUSED:
            what = f"{counted(count, 'narration')} of {subject} {was} refused"
        show = self.commands("outbox", "show", self.first.id)
        advice = f"Mend the caller and have it write again; {show} shows what it sent."
        if self.first.cause_code is Code.REFUSED and not self.first.removes:
            advice += f" If DuckBrain was at fault, run {retry}."
        return what, f"{advice} To give the writes up, run {ack}."

    def _about_parked(self) -> tuple[str, str]:
        _, subject, count = self.group
        what, discard = f"{is_or_are(count)} parked", self._outbox("discard", "--reason", "given up")
        if subject == "overtaken":
            force = self._outbox("retry", "--force")
            if self.first.cause_code in (Code.CREDENTIAL_REFUSED, Code.SECRET_LOST):
                force = self._of_first_caller()._retry_with_key("--force")
            return what, f"To keep the later value, run {discard}. To replace it, run {force}."
        if subject == "other" and self.first.cause_code is Code.FROM_BACKUP:
            return what, self._for_backup()
        if subject == "other":
            when = _BEFORE_A_RETRY.get(self.first.cause_code, "Mend the cause")
            alike = self._like_first()
            discard = alike._outbox("discard", "--reason", "given up")
            return what, f"{when} and run {alike._outbox('retry')}, or give up with {discard}."
        if subject == _STRANGERS:
            return f"{what}, of {_whose(subject)}", self._for_strangers()
        retry = self._retry_with_key("--state", "parked")
        advice = f"Put a key that can write and read in the file, and run {retry}."
        return f"{what}, of {_whose(subject)}", advice

    def _like_first(self) -> "_Wording":
        """The finding can have entries that parked for other causes, which the same advice must not send."""
        first, entries = self.first, self.troubles.among(self.ids, Filter())
        ids = [
            each.id
            for each in entries
            if (each.cause_code, each.removes) == (first.cause_code, first.removes)
        ]
        is_whole = len(ids) == len(self.ids) and first.cause_code not in (
            Code.FROM_BACKUP,
            Code.NOWHERE,
            Code.REMOVED,
        )
        return self if is_whole else replace(self, group=self.group._replace(entries=len(ids)), ids=ids)

    def _for_backup(self) -> str:
        first, alike = self.first, self._like_first()
        retry = f"To write all the same, run {alike._outbox('retry', '--force')}."
        if first.removes:
            retry = f"To look again once the namespace serves a record, run {alike._outbox('retry')}."
        return (
            f"Compare {self.commands('outbox', 'show', first.id)} with what DuckBrain has under its key. "
            f"To leave DuckBrain as it is, run {alike._outbox('discard', '--reason', 'given up')}. {retry}"
        )

    def _for_strangers(self) -> str:
        caller = self._of_first_caller()
        retry = caller._retry_with_key("--state", "parked")
        advice = (
            f"Read {self.commands('outbox', 'show', self.first.id)}. If that caller is yours, put a key that "
            f"can write and read in the file and run {retry}. "
            f"If not, run {caller._outbox('discard', '--reason', 'given up')}."
        )
        if rest := self.group.entries - len(caller.ids):
            listing = self._outbox("list", by_finding=True)
            advice += f" That leaves {count_of(rest)}, perhaps of other callers; see {listing}."
        return advice


# Whether all is well and, if not, why and what to do.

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


# The findings about what `serve` has mended unasked. They can end a problem before anyone hears of it.


def about_repairs(outbox: Path, *, since: float) -> dict[Finding, float]:
    """Each with the date of its last repair. Blocking code, whose cost grows with the outbox.

    The outbox does not say who made a repair, so these are all of the kinds that `serve` is set to make.
    """
    with read_only(outbox) as queries:
        troubles, commands = Troubles(queries), Commands.of(queries, outbox)
        filled = {each.namespace for each in queries.watched() if each.backfill}
        backfills = troubles.backfills(since=since) if filled else []
        restores = [] if Protection.RESTORE in (turned_off(queries) or ()) else troubles.restores(since=since)
    found = {_backfilled(each, commands): each.at for each in backfills if each.namespace in filled}
    if restores:
        found[_restored(restores)] = max(each.at for each in restores)
    return found


def _backfilled(repairs: Repairs, commands: Commands) -> Finding:
    namespace, count, key, at = repairs
    return Finding(
        f"{counted(count, 'narration')} of {namespace} had to be backfilled in the last day",
        f"ticks ran and were not narrated; the latest backfill was {key[:120]}, at {timestamp(at)}",
        f"Find out why the agent does not narrate. {commands.about(namespace, 'outbox', 'list')} shows "
        "what it has written.",
        FindingCode.BACKFILLED,
        namespace,
    )


def _restored(restores: list[Repairs]) -> Finding:
    count, latest = sum(each.records for each in restores), max(restores, key=lambda each: each.at)
    where = counted(len(restores), "namespace") if restores[1:] else latest.namespace
    return Finding(
        f"{counted(count, 'record')} of {where} had to be restored in the last day",
        f"DuckBrain had lost them; the latest was {latest.key[:120]}, restored at {timestamp(latest.at)}",
        "Find out what happened to DuckBrain's store, such as a power cut or a backup that was put back.",
        FindingCode.RESTORED,
    )
