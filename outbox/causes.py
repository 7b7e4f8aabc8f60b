"""Why an entry stands where it does. The text is for people, and may change. The code is for programs."""

from enum import StrEnum
from typing import Self


class Code(StrEnum):
    """Stored in outboxes and shown in JSON, so a code is never renamed or given another meaning."""

    # It waits, and goes on by itself.
    WAITING = "waiting"
    DEFERRED = "deferred"
    PAUSED = "paused"
    THROTTLED = "throttled"
    UNREACHABLE = "unreachable"
    UNTRUSTED = "untrusted"
    DROPPED = "dropped"
    NO_REPLY = "no_reply"
    BUSY = "busy"
    UNREADABLE = "unreadable"
    READ_FAILED = "read_failed"
    OUTBOX_FAILED = "outbox_failed"
    UNCLEAR_REPLY = "unclear_reply"
    SETTLING = "settling"
    ABSENT = "absent"
    HALFWAY = "halfway"
    # It was refused.
    REFUSED = "refused"
    CREDENTIAL_REFUSED = "credential_refused"
    GUARD = "guard"
    WRONG_KEY = "wrong_key"
    IDEMPOTENCY_KEY_REUSED = "idempotency_key_reused"
    KEY_TAKEN = "key_taken"
    OBSOLETE = "obsolete"
    NOT_CARRIED_OUT = "not_carried_out"
    # It needs an operator.
    READ_DENIED = "read_denied"
    SECRET_LOST = "secret_lost"
    NOWHERE = "nowhere"
    OVERTAKEN = "overtaken"
    REMOVED = "removed"
    FROM_BACKUP = "from_backup"
    STILL_SERVED = "still_served"
    ATTEMPTS_SPENT = "attempts_spent"
    DEFECT = "defect"
    # The rest.
    DISCARDED = "discarded"
    ALTERED = "altered"
    OTHER = "other"


class Cause(str):
    """A text that carries its code, so that it can go wherever a cause's text goes."""

    code: Code

    def __new__(cls, code: Code, text: str) -> Self:
        cause = super().__new__(cls, text)
        cause.code = code
        return cause

    def __reduce__(self) -> tuple[type[Self], tuple[Code, str]]:
        return type(self), (self.code, str(self))


def code_of(cause: str | None) -> Code | None:
    return None if cause is None else cause.code if isinstance(cause, Cause) else Code.OTHER


def stored_cause(code: str | None, text: str | None) -> Cause | None:
    return None if text is None else Cause(Code(code or Code.OTHER), text)
