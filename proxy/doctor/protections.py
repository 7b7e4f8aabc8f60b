"""The check of what `serve` runs without. It goes by the outbox, since `doctor` can't see `serve`'s flags."""

from outbox.queries import Queries
from proxy.doctor.findings import Finding, ok, skipped, warning
from proxy.health.serving import Protection, turned_off

_CHECK = "protection"
_WHEN_OFF: dict[str, Finding] = {
    Protection.GUARD: warning(
        _CHECK, "the guard is off, so one write can make a namespace unreadable", "Drop --no-guard."
    ),
    Protection.CHECKS: warning(
        _CHECK, "the checks are off, so a lost record goes unnoticed", "Drop --verify-interval 0."
    ),
    Protection.COPY: warning(
        _CHECK, "the copy is off, so only records that passed the proxy can be restored", "Drop --no-copy."
    ),
    Protection.MESSAGES: warning(
        _CHECK, "messages are off, so a problem is told to nobody", "Give `serve` a --notify URL."
    ),
    Protection.HEARTBEAT: warning(
        _CHECK, "the heartbeat is off, so a dead proxy goes unnoticed", "Give `serve` a --heartbeat URL."
    ),
    # Many set-ups have no ledger, and many operators want to see a plan before a restore.
    Protection.WATCH: skipped(_CHECK, "the watch is off, since the config file has no [[project]]"),
    Protection.RESTORE: skipped(_CHECK, "--restore is off, so lost records wait for `recover --apply`"),
}


def check_protections(queries: Queries) -> list[Finding]:
    if (off := turned_off(queries)) is None:
        return [skipped(_CHECK, "`serve` has yet to run on this outbox, and only it checks and tells")]
    return [finding for name, finding in _WHEN_OFF.items() if name in off] or [ok(_CHECK, "all are on")]
