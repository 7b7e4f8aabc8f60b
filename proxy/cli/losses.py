"""What `verify` found, as the members of its JSON report and for a terminal."""

from typing import Any

from outbox.entry import Entry
from proxy.cli.output import table
from proxy.delivery.verify.survey import Survey
from proxy.health.words import count_of, printable, timestamp

_SECTIONS = {
    "lost": "Lost",
    "came_back": "Deleted, and served again",
    "unclear": "Not served, and perhaps not lost",
    "extra": "Extra copies",
    "restored": "Restored",
    "written_off": "Written off",
    "deleted": "Deleted or replaced on purpose",
}
# With those that are served, these add up to the entries checked.
_FATES = [name for name in _SECTIONS if name != "extra"]
# Of the sections that need nothing from the operator, and grow with every run.
_SETTLED_ROWS = 20


def _describe(entry: Entry) -> dict[str, object]:
    return {
        "entry": entry.id,
        "namespace": entry.namespace,
        "key": entry.key,
        "memory_id": entry.memory_id,
        "confirmed_at": timestamp(entry.updated_at),
    }


def make_report(survey: Survey) -> dict[str, Any]:
    found: dict[str, list[dict[str, object]]] = {name: [] for name in _SECTIONS}
    for each in sorted(survey.findings, key=lambda finding: finding.entry.id):
        more = {"cause": each.cause, "remedy": each.remedy, "restored_as": each.restored_as}
        found[each.fate].append(_describe(each.entry) | more)
    found["extra"] = [_describe(each.entry) | {"copy": each.memory_id} for each in survey.extras.values()]
    is_in_doubt = survey.unverified or found["unclear"]
    return {
        "verdict": "FAILED"
        if found["lost"] or found["came_back"]
        else "UNVERIFIED"
        if is_in_doubt
        else "VERIFIED",
        "checked": survey.checked,
        "served": survey.checked - len(survey.findings),
        **found,
        "unverified": [each._asdict() for each in survey.unverified],
    }


def render(report: dict[str, Any], *, applied: bool) -> str:
    lines = []
    for name, title in _SECTIONS.items():
        rows = report[name]
        shown = rows if name in ("lost", "came_back", "unclear", "extra") else rows[-_SETTLED_ROWS:]
        if rows:
            part = f"; the last {len(shown)} follow, and --json has all" if len(shown) < len(rows) else ""
            cells = [
                [str(row["entry"]), row["namespace"], row["key"], row.get("cause") or f"also {row['copy']}"]
                for row in shown
            ]
            heading = ["ENTRY", "NAMESPACE", "KEY", "CAUSE"]
            lines += [f"{title} ({len(rows)}{part})", table([heading, *cells], indent="  "), ""]
    for each in report["unverified"]:
        where = f" for {each['namespace']}" if each["namespace"] else ""
        lines.append(printable(f"No verdict{where}: {each['cause']}"))
    if report["checked"]:
        fates = [f"{len(report[fate])} {fate.replace('_', ' ')}" for fate in _FATES if report[fate]]
        sums = ", ".join([f"{report['served']} served as confirmed", *fates])
        lines.append(f"Checked {count_of(report['checked'])}: {sums}.")
    elif not report["unverified"]:
        lines.append("No confirmed entry matches.")
    remedies = [row["remedy"] for row in report["lost"]]
    if any(remedies) and not applied:
        again, off = remedies.count("rewrite"), remedies.count("write_off")
        lines.append(
            f"--apply writes {again} again" + (f", and writes off {off} superseded." if off else ".")
        )
    if report["came_back"]:
        lines.append("The proxy deletes nothing. Send a DELETE for each record that should go.")
    return "\n".join([*lines, f"VERDICT: {report['verdict']}"])
