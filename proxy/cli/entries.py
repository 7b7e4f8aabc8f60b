"""`outbox list`, `show` and `export`, which only read, and the filters that `actions.py` shares with them."""

import base64
import time
from collections.abc import Callable, Iterable, Iterator
from functools import partial, wraps
from itertools import islice
from typing import Any

import click

from outbox.clock import Clock
from outbox.entry import Entry, Event, Request, State, states_named
from outbox.records import Records
from outbox.rows import Filter
from proxy import inputs
from proxy.cli.options import ValueType, command, json_option, option
from proxy.cli.output import Failure, as_json_text, inspecting, table
from proxy.health.report import body_text, describe
from proxy.settings import Config
from proxy.text import duration, printable, timestamp

_TABLE_ROWS = 50
_OTHERS_NAMED = 10

_namespace_option = option("-n", "--namespace", kind=inputs.TEXT, help="Only this namespace.")


def with_filter(function: Callable[..., None]) -> Callable[..., None]:
    """Adds the filters, and hands them to the command as `wanted`."""

    @option(
        "--state",
        "states",
        type=click.Choice(["open", *map(str, State)], case_sensitive=False),
        multiple=True,
        help="Only this state; open is pending, unknown and posted. Repeatable.",
    )
    @_namespace_option
    @option("--prefix", "--key-prefix", kind=inputs.TEXT, help="Only keys that start with this.")
    @option("--older-than", kind=inputs.DURATION, help="Only entries recorded longer ago than this.")
    @option("--since", "--newer-than", kind=inputs.DURATION, help="Only entries recorded within this time.")
    @option("--named-by", kind=inputs.FINDING, help="Only a finding's entries, by its id in `status --json`.")
    @wraps(function)
    def filtered(*, older_than: float | None, since: float | None, **others: Any) -> None:
        now = time.time()
        wanted = Filter(
            states_named(others.pop("states")),
            others.pop("namespace"),
            others.pop("prefix"),
            created_before=now - older_than if older_than else None,
            created_after=now - since if since else None,
            finding=others.pop("named_by"),
        )
        function(wanted=wanted, **others)

    return filtered


@command(name="list")
@option("--limit", kind=inputs.COUNT, help=f"Only the newest so many.  [default: {_TABLE_ROWS}; all in JSON]")
@option("--all", "everything", help="Every entry that matches.")
@json_option
@with_filter
def list_entries(config: Config, wanted: Filter, limit: int | None, everything: bool, as_json: bool) -> None:
    """List entries, oldest first."""
    if limit and everything:
        raise click.UsageError("give --limit or --all, not both")
    limit = limit or (None if everything or as_json else _TABLE_ROWS)
    with inspecting(config["outbox"]) as queries:
        ids = queries.newest_ids(wanted, limit + 1) if limit else []
        entries = queries.among(ids[-limit:], wanted) if limit else queries.matching(wanted)
        show = _print_array if as_json else partial(_print_table, clock=queries.clock())
        show(_with_conditions(queries.records, entries))
    if limit and len(ids) > limit:
        click.echo(f"Only the newest {limit} are shown; --all shows every match.", err=True)


def _with_conditions(records: Records, entries: Iterable[Entry]) -> Iterator[tuple[Entry, str | None]]:
    """Each entry, and what has befallen its record."""
    rest = iter(entries)
    while page := list(islice(rest, 200)):
        conditions = records.conditions(page)
        yield from ((each, conditions.get(each.id)) for each in page)


def _print_array(entries: Iterable[tuple[Entry, str | None]]) -> None:
    opener = "["
    for entry, condition in entries:
        click.echo(f"{opener}\n{as_json_text(describe(entry) | {'record': condition})}", nl=False)
        opener = ","
    click.echo("[]" if opener == "[" else "\n]")


def _print_table(entries: Iterable[tuple[Entry, str | None]], clock: Clock) -> None:
    rows = (
        [
            str(each.id),
            each.state,
            duration(clock.age(each, time.time())),
            each.namespace or "-",
            each.key or "-",
            "; ".join(filter(None, [condition and f"record {condition.replace('_', ' ')}", each.cause])),
        ]
        for each, condition in entries
    )
    heading = [["ID", "STATE", "AGE", "NAMESPACE", "KEY", "CAUSE"]]
    while page := list(islice(rows, 1000)):
        click.echo(table(heading + page))
        heading = []
    if heading:
        click.echo("No entry matches.")


@command()
@click.argument("name", metavar="ID|MEMORY_ID|KEY", type=ValueType(inputs.TEXT))
@_namespace_option
@json_option
def show(config: Config, name: str, namespace: str | None, as_json: bool) -> None:
    """Show an entry with its body and history.

    For a key, that is its latest entry. Exits 1 if there is none.
    """
    with inspecting(config["outbox"]) as queries, queries.snapshot():
        found = queries.named(name, namespace=namespace, limit=_OTHERS_NAMED + 2)
        if not found:
            where = "" if namespace is None else f" in the namespace {namespace!r}"
            raise Failure(f"no entry{where} has the id, memory id or key {name!r}")
        entry, *others = found[: _OTHERS_NAMED + 1]
        has_more = len(found) > _OTHERS_NAMED + 1
        request, history = queries.request(entry.id), queries.history(entry.id)
        record = {"record": queries.records.conditions([entry]).get(entry.id)}

    if as_json:
        earlier = {"earlier": [other.id for other in others], "has_more_earlier": has_more}
        click.echo(as_json_text(_in_full(entry, request, history) | record | earlier))
        return
    from proxy.duckbrain.parsed import dialect_of, readable_json

    method = dialect_of(request.target, entry.operation).method
    facts = describe(entry) | record | {"request": f"{method} {request.target}"}
    rows = [[label.replace("_", " "), str(value)] for label, value in facts.items() if value is not None]
    click.echo(table(rows))
    body = body_text(request)
    if (memory := readable_json(body)) and memory.content not in body:  # JSON's escapes hide it
        click.echo("\nContent\n" + printable(memory.content, keep="\n\t"))
    click.echo("\nBody\n" + printable(body, keep="\n\t"))
    heading = ["TIME", "STEP", "STATE AFTERWARDS", "STATUS", "CAUSE"]
    click.echo("\nHistory\n" + table([heading, *map(_history_row, history)], indent="  "))
    if others:
        named = ", ".join(f"{other.id} ({other.state}, {other.namespace or '-'})" for other in others)
        click.echo(f"\nEarlier entries: {printable(named)}{', ...' if has_more else ''}")


@command()
@option("--json", expose_value=False, help="Changes nothing: the output is always JSON.")
@with_filter
def export(config: Config, wanted: Filter) -> None:
    """Print entries as JSON Lines, with bodies and history and without credentials."""
    with inspecting(config["outbox"]) as queries:
        for listed in queries.matching(wanted):
            with queries.snapshot():
                entry = queries.entry(listed.id)  # it may have been pruned while the output was blocked
                line = entry and _in_full(entry, queries.request(entry.id), queries.history(entry.id))
            if line:
                click.echo(as_json_text(line))


def _in_full(entry: Entry, request: Request, history: list[Event]) -> dict[str, object]:
    return describe(entry) | {
        "target": request.target,
        "headers": request.headers,
        "body": body_text(request),
        "body_base64": base64.b64encode(request.body).decode(),
        "history": [
            {**event._asdict(), "at": timestamp(event.at), "cause_code": event.cause_code}
            for event in history
        ],
    }


def _history_row(event: Event) -> list[str]:
    return [timestamp(event.at) or "", event.action, event.state, str(event.status or ""), event.cause or ""]
