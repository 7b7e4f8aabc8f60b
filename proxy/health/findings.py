"""The terms of the diagnosis: a finding, what `serve` contributes, and the commands that advice names.

A *finding* is one thing that is wrong, with its cause and what to do. It is a *problem* if it needs a person:
then `status` exits 1, a message goes out and the heartbeat stops. Any other finding is a *warning*.

What always holds:

- Advice has each command whole and in backquotes, and the command works as printed, in any folder. Advice
  calls a setting by its name in the config file, since the console and chat messages show it too.
- `status` in another process knows what `serve` knows, because `serve` keeps that in the outbox.
"""

import json
import os
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum, auto
from pathlib import Path
from typing import NamedTuple, Self
from urllib.parse import quote

from outbox.edits import Edits
from outbox.files import leader_pid
from outbox.records import UNCHECKED, UNREADABLE
from outbox.rows import Rows


class FindingCode(StrEnum):
    """Shown in JSON, metrics and messages, so a code is never renamed or given another meaning."""

    UPSTREAM_DOWN = "upstream_down"
    ENTRIES_OVERDUE = "entries_overdue"
    ENTRIES_PARKED = "entries_parked"
    CREDENTIAL_REFUSED = "credential_refused"
    REFUSED_IN_A_ROW = "refused_in_a_row"
    NARRATION_REFUSED = "narration_refused"
    RECORDS_LOST = "records_lost"
    RECORDS_UNCLEAR = "records_unclear"
    RECORDS_RETURNED = "records_returned"
    UNCOPIED_LOST = "uncopied_lost"
    RECORDS_STALE = "records_stale"
    NAMESPACE_UNREADABLE = UNREADABLE
    CANNOT_CHECK = UNCHECKED
    COPY_CUT_SHORT = "copy_cut_short"
    GAPS_OVERDUE = "gaps_overdue"
    WATCH_UNSURE = "watch_unsure"
    DISK_FULL = "disk_full"
    OUTBOX_UNUSABLE = "outbox_unusable"
    PROCESS_STOPPED = "process_stopped"
    DIAGNOSIS_FAILED = "diagnosis_failed"
    RELOAD_REFUSED = "reload_refused"

    WRITES_REFUSED = "writes_refused"
    WRITES_UNRECORDED = "writes_unrecorded"
    STRANGERS_PARKED = "strangers_parked"
    COPY_INCOMPLETE = "copy_incomplete"
    OUTBOX_FULL = "outbox_full"
    RATE_LIMITED = "rate_limited"
    PAUSED = "paused"
    CANNOT_NOTIFY = "cannot_notify"
    RESTART_NEEDED = "restart_needed"
    BACKFILLED = "backfilled"
    RESTORED = "restored"


# Warnings that are sent to a person all the same.
NOTICES = frozenset({FindingCode.BACKFILLED, FindingCode.RESTORED})
# These never come to be problems.
ONLY_WARNINGS = NOTICES | frozenset(
    {
        FindingCode.WRITES_REFUSED,
        FindingCode.WRITES_UNRECORDED,
        FindingCode.STRANGERS_PARKED,
        FindingCode.COPY_INCOMPLETE,
        FindingCode.OUTBOX_FULL,
        FindingCode.RATE_LIMITED,
        FindingCode.PAUSED,
        FindingCode.CANNOT_NOTIFY,
        FindingCode.RESTART_NEEDED,
    }
)


class Finding(NamedTuple):
    what: str
    cause: str
    advice: str
    code: str
    # Tells the findings of one code apart: a namespace, a project or a credential's label.
    subject: str = ""
    # Whether it only warns for the time being, though its code can be a problem.
    is_mild: bool = False
    # The ids of the findings that would explain it, and of the one that does.
    due_to: Sequence[str] = ()
    effect_of: str | None = None

    @property
    def is_problem(self) -> bool:
        return not (self.is_mild or self.code in ONLY_WARNINGS)

    @property
    def severity(self) -> str:
        return "problem" if self.is_problem else "warning"

    @property
    def id(self) -> str:
        return finding_id(self.code, self.subject)


def finding_id(code: str, subject: str) -> str:
    """What `--named-by` takes. It is one plain word, whatever the subject."""
    return f"{code}:{quote(subject, safe='')}" if subject else str(code)


def arranged(findings: Sequence[Finding]) -> list[Finding]:
    """Problems before warnings, each followed by those that it explains, so that one fault reads as one."""
    by_id = {each.id: each for each in findings}

    def root_of(finding: Finding) -> Finding:
        causes = (by_id[each] for each in finding.due_to if each in by_id)
        # Beneath a mere warning, a problem would be told to nobody.
        cause = next((each for each in causes if each.is_problem or not finding.is_problem), None)
        return root_of(cause) if cause else finding

    roots, effects = [], dict[str, list[Finding]]()
    for each in sorted(findings, key=lambda each: not each.is_problem):
        if (root := root_of(each)) is each:
            roots.append(each)
        else:
            effects.setdefault(root.id, []).append(each._replace(effect_of=root.id))
    return [each for root in roots for each in (root, *effects.pop(root.id, ()))]


# What `serve` contributes


class Outage(NamedTuple):
    # In the outbox's steady time.
    since: float
    cause: str
    # One of the outbox's cause codes.
    code: str


class Live(NamedTuple):
    """What holds only for as long as the process that says so runs."""

    outage: Outage | None = None
    findings: Sequence[Finding] = ()
    # Whether checks have been failing for longer than a passing fault would explain.
    stays_blind: bool = False

    def to_json(self) -> str:
        return json.dumps([os.getpid(), *self])

    @classmethod
    def of_leader(cls, rows: Rows, outbox: Path) -> Self:
        """Nothing, if the lead has passed from the process that said it to a command."""
        pid, outage, findings, *rest = json.loads(rows.setting("live") or "[0, null, []]")
        if leader_pid(outbox) not in (pid, None):
            return cls()
        return cls(outage and Outage(*outage), [Finding(*each) for each in findings], *rest)


@dataclass(frozen=True)
class Notify:
    """Whom `serve` tells. The URLs are secrets: whoever has one can post to it."""

    urls: tuple[str, ...] = field(default=(), repr=False)
    # Seconds that a problem lasts before it is sent.
    after: float = 60.0
    heartbeat: str | None = field(default=None, repr=False)


class Protection(StrEnum):
    """What `serve` can run with or without."""

    GUARD = auto()
    CHECKS = auto()
    COPY = auto()
    MESSAGES = auto()
    HEARTBEAT = auto()
    WATCH = auto()
    RESTORE = auto()


def keep_turned_off(edits: Edits, protections: Sequence[Protection]) -> None:
    edits.keep_setting("turned_off", " ".join(protections))


def turned_off(rows: Rows) -> list[str] | None:
    """The protections that `serve` last ran without. None if it has not said."""
    kept = rows.setting("turned_off")
    return None if kept is None else str(kept).split()


# The commands in advice

# Those that talk to DuckBrain.
_ONLINE = ("verify", "recover", "reconcile", "doctor")
# Stands in a command for a key file that the reader has to supply.
KEY_FILE = "FILE"


class Invocation(NamedTuple):
    """What a command needs, beside the outbox, to work on the same things as `serve`. Paths are absolute."""

    config: str | None = None
    api_key_file: str | None = None
    # Of the namespaces whose project has its own.
    key_files: Mapping[str, str] = {}
    upstream_host: str | None = None
    listen: str | None = None
    store: str | None = None
    # By flag: the values that the config file or a default gives every command anyway.
    implied: Mapping[str, str] = {}

    def to_json(self) -> str:
        return json.dumps(self._asdict())


class Commands(NamedTuple):
    """Spells commands that work as printed, in any folder."""

    outbox: Path
    upstream: str | None = None
    served: Invocation = Invocation()

    @classmethod
    def of(cls, rows: Rows, outbox: Path, config: Path | None = None) -> Self:
        """`config` serves if `serve` had none."""
        served = Invocation(**json.loads(rows.setting("invocation") or "{}"))
        if config and not served.config:
            served = served._replace(config=str(config.absolute()))
        return cls(outbox, rows.setting("upstream"), served)

    def key_file(self, namespace: str) -> str:
        return self.served.key_files.get(namespace) or self.served.api_key_file or KEY_FILE

    def __call__(self, *words: object, namespace: str | None = None) -> str:
        """`namespace` chooses the key of a command that talks to DuckBrain."""
        served, flags = self.served, {}
        if words[0] == "serve":
            flags = {"--upstream": self.upstream, "--listen": served.listen}
        elif words[0] in _ONLINE:
            flags = {"--api": self.upstream}
        if flags:
            # The flag would outrank a project's own key.
            has_own_key = namespace in served.key_files if namespace else served.key_files
            key_file = None if has_own_key else served.api_key_file
            flags |= {"--upstream-host": served.upstream_host, "--api-key-file": key_file}
            # A config file has it too, and the flag would outrank a project's own store.
            flags["--store"] = None if served.config else served.store
        flags |= {"--outbox": str(self.outbox.absolute()), "--config": served.config}
        # By value, since advice about a copy of the outbox must name the copy.
        needed = {flag: value for flag, value in flags.items() if value != served.implied.get(flag)}
        given = [each for flag, value in needed.items() if value for each in (flag, value)]
        return f"`{shlex.join(['duckbrain-proxy', *map(str, words), *given])}`"

    def about(self, namespace: str, *words: str) -> str:
        return self(*words, "-n", namespace, namespace=namespace)
