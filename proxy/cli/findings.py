"""Turns the JSON reports of `reconcile` and `check` into text. It knows nothing but those reports.

Long lists are cut short here, and are whole in the JSON. Keys and content come from callers, so everything
passes through `printable`.
"""

import math
import os
import shutil
from collections.abc import Iterator, Mapping, Sequence
from typing import Literal

import click

from proxy.cli.output import table
from proxy.reconcile.keys import spans
from proxy.reconcile.report import Report
from proxy.text import counted, printable

Mode = Literal["check", "dry run", "apply"]

_MOST_ROWS = 20
_STRIP_WIDTH = 50
_STRIP_LINES = 8
_WORTH_SHOWING = ("planned", "backfilled", "false_claims", "warnings")
_LABELS = {"VERIFIED": "green", "GAPS": "yellow", "FAILED": "red", "UNVERIFIED": "yellow"}
# A mark for several ticks shows the first of these that any of them has, as on the page.
_MARKS = {
    "missing": ("X", "red"),
    "misfiled": ("M", "red"),
    "store_only": ("S", "yellow"),
    "duplicated": ("2", "yellow"),
    "queued": ("Q", "yellow"),
    "backfilled": ("+", "cyan"),
    "deleted": ("D", "magenta"),
    "orphan": ("o", "blue"),
    "in_flight": (">", "blue"),
    "never_ran": (".", None),
    "present": ("#", "green"),
}
_MADE_FROM = {"event": "from its event", "ledger": "rebuilt from the ledger", "stub": "a stub"}


def _style(text: str, colour: str | None = None, *, bold: bool = False) -> str:
    text = printable(text)
    return text if os.environ.get("NO_COLOR") else click.style(text, fg=colour, bold=bold or None)


def for_a_terminal(
    reports: Sequence[Report], mode: Mode, *, is_fleet: bool, next_commands: Mapping[str, str]
) -> list[str]:
    """`next_commands` are by project."""
    parts = [
        render(report, mode, next_command=next_commands.get(report["project"]))
        for report in reports
        # In a fleet, the table says all that there is to say of a project where all is well.
        if not is_fleet or report["verdict"] != "VERIFIED" or any(map(report.get, _WORTH_SHOWING))
    ]
    return [*parts, _summary(reports, mode) + "\n"] if is_fleet else parts


def for_a_log(reports: Sequence[Report], mode: Mode, *, is_fleet: bool) -> list[str]:
    """What goes to standard error beside the JSON, in which nobody would find the cause of a failure."""
    lines = []
    for report in reports:
        no_verdict = None if report["ledger"] else report["reason"]
        is_held_back = len(_gaps_left(report)) > gaps_planned(report)
        if why := report["refused"] or (mode == "apply" and no_verdict):
            lines.append(printable(f"{report['project']}: nothing was written: {why}"))
        elif (
            no_verdict
            or is_held_back
            or report["failed"]
            or (mode == "check" and report["verdict"] != "VERIFIED")
        ):
            lines.append(_in_a_line(report))
    return [*lines, _summary(reports, mode)] if is_fleet else lines


def conclusion(
    reports: Sequence[Report], mode: Mode, fill_commands: Sequence[str], restore: str | None
) -> Iterator[str]:
    """How a run ends if it has met a loss, which `restore` ends, and a dry run if it has found gaps."""
    if restore:
        yield "DuckBrain has lost records, and the outbox has a copy. Restore them before any backfill:"
        yield f"  {printable(restore)}"
        return
    gaps, planned = sum(len(each["gaps"]) for each in reports), sum(map(gaps_planned, reports))
    if mode != "dry run" or not gaps:
        return
    found = f"Found {counted(gaps, 'gap')}"
    if reports[1:]:
        found += f" in {sum(bool(each['gaps']) for each in reports):,} of {len(reports):,} projects"
    if unchecked := sum(not each["ledger"] for each in reports):
        found += f", and {counted(unchecked, 'project')} could not be checked"
    them = "it" if gaps == 1 else "them"
    if not planned:
        yield f"{found}. --apply would not fill {them}; the report says why."
        return
    yield f"{found}. Nothing was written. To fill {them if planned == gaps else f'{planned:,} of them'}, run:"
    yield from (f"  {printable(command)}" for command in fill_commands)


def _label(report: Report, mode: Mode) -> str:
    """A dry run that finds gaps has done its job."""
    return "GAPS" if mode == "dry run" and report["gaps"] else str(report["verdict"])


def render(report: Report, mode: Mode, *, next_command: str | None = None) -> str:
    label, headline = _label(report, mode), printable(f"{report['project']}: {report['reason']}")
    lines = [f"{_style(label, _LABELS[label], bold=True)}  {headline}"]
    if report["refused"]:
        lines.append(_style(f"Nothing was written: {report['refused']}", "red"))
    if report["ticks"]:
        lines += [*_sources(report), "", *_strip(report), *_sections(report)]
    else:
        lines += _families(report)
    if next_command:
        lines += ["", _style("Next", bold=True), f"  {printable(next_command)}"]
    return "\n".join(lines) + "\n"


def _in_a_line(report: Report) -> str:
    """What is wrong, for a log."""
    parts = [report["reason"]]
    if gaps := _gaps_left(report):
        parts.append(f"no narration of tick {spans(gaps)}")
    parts += [
        f"the outbox has the narration of tick {each['tick']}, which `{each['command']}` sends"
        for each in report["in_outbox"][:1]
    ]
    parts += [f"tick {each['tick']} failed: {each['error']}" for each in report["failed"][:1]]
    return printable(f"{report['project']}: {'; '.join(parts)}")


def _gaps_left(report: Report) -> list[int]:
    filled = {each["tick"] for each in report["backfilled"]}
    return [each["tick"] for each in report["gaps"] if each["tick"] not in filled]


def gaps_planned(report: Report) -> int:
    """How many of the gaps `--apply` would fill."""
    return len({each["tick"] for each in report["planned"]}.intersection(_gaps_left(report)))


def _summary(reports: Sequence[Report], mode: Mode) -> str:
    """A fleet in one table."""
    rows = [["project", "ticks", "gaps", "verdict"]]
    for report in reports:
        ticks, gaps = f"{len(report['ticks']):,}", f"{len(_gaps_left(report)):,}"
        gaps += f" ({len(report['backfilled']):,} filled)" if report["backfilled"] else ""
        warnings = f", {counted(len(report['warnings']), 'warning')}" if report["warnings"] else ""
        rows.append(
            [
                report["project"],
                *((ticks, gaps) if report["ticks"] else "--"),
                _label(report, mode) + warnings,
            ]
        )
    return table(rows)


def _sources(report: Report) -> Iterator[str]:
    ledger = report["ledger"]
    rows = f"{counted(ledger['rows'], 'row')}, ticks {ledger['first_tick']}-{ledger['last_tick']}"
    if lines := ledger["lines_without_tick"]:
        rows += f"; {len(lines):,} without a tick (line {spans(dict.fromkeys(lines))})"
    stored = f", {report['store_count']:,} in the store" if report["store_count"] else ""
    stored += ", before the backfills" if report["backfilled"] else ""
    yield ""
    yield table(
        [["ledger", rows], ["records", f"{report['http_count']:,} served by DuckBrain{stored}"]], indent="  "
    )


def _strip(report: Report) -> Iterator[str]:
    filled = {each["tick"] for each in report["backfilled"]}
    numbers = [each["tick"] for each in report["ticks"]]
    statuses = ["backfilled" if each["tick"] in filled else each["status"] for each in report["ticks"]]
    share = math.ceil(len(numbers) / (_STRIP_WIDTH * _STRIP_LINES))
    marks = [
        _style(*_MARKS[min(set(statuses[at : at + share]), key=list(_MARKS).index)])
        for at in range(0, len(numbers), share)
    ]
    yield _style(
        "Ticks" if share == 1 else f"Ticks ({share:,} for each mark, which shows the worst of them)",
        bold=True,
    )
    for at in range(0, len(marks), _STRIP_WIDTH):
        tens = ("".join(marks[each : each + 10]) for each in range(at, at + _STRIP_WIDTH, 10))
        yield f"  {numbers[at * share]:>{len(str(numbers[-1]))}}  {' '.join(tens).rstrip()}"
    yield ""
    for status, mark in _MARKS.items():
        if ticks := [number for number, each in zip(numbers, statuses, strict=True) if each == status]:
            yield f"  {_style(*mark)} {status:<10} {len(ticks):>{len(f'{len(numbers):,}')},}  {spans(ticks)}"


def _sections(report: Report) -> Iterator[str]:
    yield from _families(report)
    if not (report["backfilled"] or report["failed"]):
        yield from _planned(report["planned"])
    for title, member, columns in (
        ("Backfilled", "backfilled", ("key", "id")),
        (
            "Narrations that the outbox still has, and the commands that send them",
            "in_outbox",
            ("state", "command"),
        ),
        ("Failed", "failed", ("key", "error")),
        ("Records under keys that do not count, left as they are", "wrong_key_records_preserved", ("key",)),
    ):
        yield from _section(
            title, [[str(each[name]) for name in ("tick", *columns)] for each in report[member]]
        )
    claims = [
        [str(each["tick"]), f"line {each['line']}", each["field"], each["claimed"]]
        for each in report["false_claims"]
    ]
    yield from _section("Written according to the ledger, but not in DuckBrain", claims)
    yield from _section("Warnings", [[warning] for warning in report["warnings"]])


def _families(report: Report) -> Iterator[str]:
    rows = [
        [each["family"], f"{each['count']:,}", _range(each), _standing(each, report["coverage"])]
        for each in report["key_families"]
    ]
    return _section("Patterns of keys, each with its number of records", rows)


def _standing(family: Report, coverage: Report) -> str:
    covers = family.get("covers", coverage["families"][family["family"]])
    share = f"covers {covers:,} of {counted(coverage['ticks'], 'tick')}"
    share += f", and the ledger mentions such a key in {family['named']:,}" if family.get("named") else ""
    if not family["accepted"]:
        return f"not taken for narrations; {share}"
    return "" if 0 < covers == family["count"] else share


def _range(family: Report) -> str:
    return (
        f"tick {family['first']}"
        if family["first"] == family["last"]
        else f"ticks {family['first']}-{family['last']}"
    )


def _planned(planned: Sequence[Report]) -> Iterator[str]:
    if planned:
        yield from ("", _style(f"Would write {counted(len(planned), 'record')}", bold=True))
    width = max(shutil.get_terminal_size().columns - 8, 40)
    for each in planned[:_MOST_ROWS]:
        made_from, preview = each["made_from"], each["preview"]
        if made_from == "ledger":  # its first line says only that
            preview = preview.partition("\n")[2]
        yield printable(
            f"  {each['tick']}  {each['key']}  ({_MADE_FROM.get(made_from, f'copied from {made_from}')})"
        )
        yield f"      {printable(' '.join(preview.split()))[:width]}"
    yield from _rest(len(planned))


def _section(title: str, rows: Sequence[Sequence[str]]) -> Iterator[str]:
    if rows:
        yield from ("", _style(title, bold=True), table(rows[:_MOST_ROWS], indent="  "), *_rest(len(rows)))


def _rest(count: int) -> Iterator[str]:
    if count > _MOST_ROWS:
        yield f"  and {count - _MOST_ROWS:,} more; --json lists all"
