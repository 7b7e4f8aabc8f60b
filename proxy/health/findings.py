"""What a diagnosis can find."""

from collections.abc import Sequence
from enum import StrEnum
from typing import NamedTuple
from urllib.parse import quote

# Findings of one code that are named one by one. One more stands for the rest.
MOST_ALIKE = 10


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
    NAMESPACE_UNREADABLE = "namespace_unreadable"
    CANNOT_CHECK = "cannot_check"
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
# While one of these stands, other findings may be missing.
BLIND = frozenset({FindingCode.CANNOT_CHECK, FindingCode.WATCH_UNSURE})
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
    # Backquotes mark a command.
    advice: str
    code: str = ""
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
