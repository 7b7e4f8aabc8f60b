"""The diagnosis, an entry and a result of `doctor` as plain values, which `--json` prints.

`GET /_proxy/status` serves the same. Scripts read these members, so none is renamed or dropped. `status` must
start at once, so nothing here imports aiohttp, asyncio or structlog.
"""

from contextlib import suppress
from enum import StrEnum
from pathlib import Path
from typing import Any, NamedTuple

from outbox.entry import Entry, Request, State
from outbox.files import has_server, noted_damage
from outbox.queries import Queries
from outbox.reader import find_damage
from outbox.watched import Watched
from proxy.duckbrain.write import Refusal, decode, header, inflate
from proxy.health.diagnosis import Diagnosis, diagnose
from proxy.health.findings import Finding
from proxy.text import timestamp, well_formed


def read_status(
    queries: Queries, outbox: Path, config: Path | None = None
) -> tuple[Diagnosis, dict[str, Any]]:
    """The diagnosis and its report, for any process but `serve`."""
    damage = noted_damage(outbox) or find_damage(outbox)
    with queries.snapshot():
        running = has_server(outbox)
        diagnosis = diagnose(queries, outbox, running=running, config=config, damage=damage)
        return diagnosis, status_report(queries, outbox, diagnosis, running=running)


def status_report(queries: Queries, outbox: Path, diagnosis: Diagnosis, *, running: bool) -> dict[str, Any]:
    oldest = queries.oldest()
    return {
        "ok": not diagnosis.problems,
        "running": running,
        "paused": queries.is_paused(),
        "outbox": str(outbox),
        "upstream": queries.setting("upstream"),
        "counts": {state.value: count for state, count in queries.counts().items()},
        "oldest_open": describe(oldest) if oldest else None,
        "last_confirmed_at": timestamp(queries.last_time(State.CONFIRMED)),
        "last_checked_at": timestamp(queries.setting("checked_at")),
        "problems": list(map(_finding, diagnosis.problems)),
        "warnings": diagnosis.warnings,
        "findings": list(map(_finding, diagnosis.findings)),
        "projects": list(map(_project, diagnosis.projects)),
    }


def _finding(finding: Finding) -> dict[str, object]:
    members = ("what", "cause", "advice", "code", "id", "severity", "effect_of")
    return {name: getattr(finding, name) for name in members}


def describe(entry: Entry) -> dict[str, object]:
    """The members of an entry in JSON output."""
    return {
        "id": entry.id,
        "state": entry.state,
        "namespace": entry.namespace or None,
        "key": entry.key or None,
        "memory_id": entry.memory_id,
        "attempts": entry.attempts,
        "cause": entry.cause,
        "cause_code": entry.cause_code,
        "operation": entry.operation,
        "target_id": entry.target_id,
        "origin": entry.origin,
        "parked_from": entry.parked_from,
        "created_at": timestamp(entry.created_at),
        "updated_at": timestamp(entry.updated_at),
    }


def body_text(request: Request) -> str:
    """The body as DuckBrain would read it, or as near as a refused one allows."""
    body = request.body
    with suppress(Refusal):
        body = inflate(body, header(request.headers, "content-encoding"), limit=16 * 2**20)
        return well_formed(decode(body, header(request.headers, "content-type")))
    return body.decode(errors="replace")


def _project(project: Watched) -> dict[str, object]:
    return {
        "name": project.name,
        "namespace": project.namespace,
        "verdict": "UNVERIFIED" if project.no_verdict else project.verdict,
        "reason": project.no_verdict or project.reason,
        "round_at": timestamp(project.round_at),
        "census_at": timestamp(project.census_at),
        "statuses": dict(project.statuses),
        "gaps": project.gaps,
        "overdue": project.overdue,
        "first_gaps": [
            {"tick": tick, "status": status, "key": key, "since": timestamp(since), "overdue": is_overdue}
            for tick, status, key, since, is_overdue in project.first_gaps
        ],
        "not_filled": project.not_filled,
    }


class CheckStatus(StrEnum):
    OK = "ok"
    WARNING = "warning"
    FAULT = "fault"
    SKIPPED = "skipped"


class CheckResult(NamedTuple):
    check: str
    status: CheckStatus
    what: str
    # Every warning and fault has one.
    fix: str | None = None
    namespace: str | None = None
    # A code: of the damage in the store, or of the diagnosis's finding.
    cause: str | None = None
    # For damage in the store or the ledger.
    file: str | None = None
    line: int | None = None


def ok(check: str, what: str) -> CheckResult:
    return CheckResult(check, CheckStatus.OK, what)


def warning(check: str, what: str, fix: str) -> CheckResult:
    return CheckResult(check, CheckStatus.WARNING, what, fix)


def fault(check: str, what: str, fix: str) -> CheckResult:
    return CheckResult(check, CheckStatus.FAULT, what, fix)


def skipped(check: str, why: str) -> CheckResult:
    return CheckResult(check, CheckStatus.SKIPPED, why)
