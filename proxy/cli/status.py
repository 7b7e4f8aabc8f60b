"""`status`: whether all is well and, if not, why and what to do."""

import re
import time
from pathlib import Path
from typing import NamedTuple

import click

from outbox.bounds import is_nearly_full, is_nearly_full_for_strangers
from outbox.entry import Entry
from outbox.errors import has_room
from outbox.locks import has_driver
from outbox.queries import Queries
from outbox.states import OPEN, State
from proxy.cli.config import with_outbox
from proxy.cli.output import (
    age,
    as_json_text,
    count_of,
    describe,
    inspecting,
    json_option,
    printable,
    table,
    timestamp,
)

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


def _problems(queries: Queries, *, running: bool) -> list[Problem]:
    counts, oldest, parked = queries.counts(), queries.oldest(), queries.oldest([State.PARKED])
    problems = [_parked(parked, count=counts[State.PARKED])] if parked else []
    if oldest and time.time() - oldest.created_at > _OVERDUE:
        count = sum(counts[state] for state in OPEN)
        problems.insert(0, _overdue(oldest, count=count, running=running, paused=queries.is_paused()))
    return problems


def _warnings(queries: Queries, outbox: Path) -> list[str]:
    findings = {
        "the outbox's disk is full, so new writes are refused": not has_room(outbox),
        "open and parked entries fill --max-size, so new writes are refused": is_nearly_full(queries),
        "credentials that DuckBrain has never accepted fill their tenth of --max-size, so their new writes "
        "are refused": is_nearly_full_for_strangers(queries),
        "delivery is paused, so callers get 503 until `duckbrain-proxy outbox resume`": queries.is_paused(),
    }
    return [warning for warning, holds in findings.items() if holds]


@click.command()
@with_outbox
@json_option
@click.pass_context
def status(ctx: click.Context, *, outbox: Path, as_json: bool) -> None:
    """Say whether all is well.

    Exits 1 if an entry is parked or has been open for over a minute, and 3 if the outbox cannot be read.
    """
    with inspecting(outbox) as queries, queries.snapshot():
        running = has_driver(outbox)
        problems = _problems(queries, running=running)
        counts, oldest, upstream = queries.counts(), queries.oldest(), queries.setting("upstream")
        confirmed_at = queries.last_time(State.CONFIRMED)
        warnings, paused = _warnings(queries, outbox), queries.is_paused()

    if as_json:
        report = {
            "ok": not problems,
            "running": running,
            "paused": paused,
            "outbox": str(outbox),
            "upstream": upstream,
            "counts": counts,
            "oldest_open": describe(oldest) if oldest else None,
            "last_confirmed_at": timestamp(confirmed_at),
            "problems": [problem._asdict() for problem in problems],
            "warnings": warnings,
        }
        click.echo(as_json_text(report))
    else:
        for problem in problems:
            click.echo(f"NOT OK: {problem.what}.\n  Why: {printable(problem.cause)}\n  Do:  {problem.advice}")
        if not problems:
            still_open = sum(counts[state] for state in OPEN)
            click.echo(
                f"OK: {_entries(still_open)} open, none for long."
                if oldest
                else "OK: nothing is open or parked."
            )
        for warning in warnings:
            click.echo(f"Warning: {warning}.")
        rows = [
            ["Proxy", f"{'running' if running else 'not running'}, upstream {upstream or 'not set'}"],
            ["Outbox", str(outbox)],
            ["Entries", ", ".join(f"{count} {state}" for state, count in counts.items() if count) or "none"],
            ["Last confirmed", f"{age(confirmed_at)} ago" if confirmed_at else "never"],
        ]
        if oldest:
            why = f": {oldest.cause}" if oldest.cause and not problems else ""
            rows.append(
                ["Oldest open", f"entry {oldest.id}, {oldest.state} for {age(oldest.created_at)}{why}"]
            )
        click.echo(table(rows))
    ctx.exit(1 if problems else 0)
