"""`verify`."""

import time
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
from click.core import ParameterSource

from outbox.audit import Audit
from outbox.entry import Entry, Headers
from outbox.errors import OutboxError, explained, unusable
from outbox.locks import has_driver
from proxy.cli import values
from proxy.cli.access import Access, access_from, operator_credential, outbox_secret, with_access
from proxy.cli.config import PROJECTS, setting
from proxy.cli.output import EXIT_STATUS, as_json_text, inspecting, json_option, table
from proxy.cli.selection import namespace_option
from proxy.duckbrain.address import is_same_server, parse_address
from proxy.health.words import count_of, printable, timestamp

if TYPE_CHECKING:
    from proxy.cli.session import Session
    from proxy.delivery.verify.survey import Scope, Survey

_SECTIONS = {
    "lost": "Lost",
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
_Unverified = list[dict[str, str | None]]


@click.command()
@click.option("--apply", is_flag=True, help="Write lost records again, and write off superseded ones.")
@namespace_option
@click.option("--since", type=values.DURATION, help="Only entries confirmed within this time.")
@setting(
    "--store",
    type=values.PATH,
    also="DUCKBRAIN_STORE",
    per_project=True,
    help="The folder that holds DuckBrain's namespaces/.",
)
@click.option("--force", is_flag=True, help="Take a record for gone although it may be elsewhere.")
@json_option
@with_access
@click.pass_context
def verify(ctx: click.Context, /, *, since: float | None, store: Path | None, **options: Any) -> None:
    """Read confirmed entries back, and report the records that DuckBrain has lost or holds twice.

    Exit status: 1 if a record is lost, 3 if the evidence is incomplete.
    """
    access, credential = access_from(options), operator_credential(options["api_key_file"])

    import asyncio

    from proxy.cli.session import silence_logs
    from proxy.delivery.verify.survey import Scope, Survey

    scope, survey = Scope(time.time() - since if since else 0, store, options["force"]), Survey()
    # A project's own store has the tombstones that keep a deleted record from being written again.
    is_flag = ctx.get_parameter_source("store") is ParameterSource.COMMANDLINE
    tables = {} if is_flag else ctx.meta.get(PROJECTS, {})
    unverified: _Unverified = []
    with inspecting(access.outbox) as queries:
        audit, upstream = Audit(queries), queries.setting("upstream")
        if upstream and ctx.get_parameter_source("api") is ParameterSource.DEFAULT:
            access = access._replace(api=parse_address(upstream))
        known = audit.confirmed_namespaces(since=scope.since)
        if namespaces := [each for each in known if options["namespace"] in (None, each)]:
            silence_logs()
            scopes = {
                name: scope._replace(store=tables.get(name, {}).get("store", store)) for name in namespaces
            }
            unverified = asyncio.run(_run(audit, access, credential, scopes, survey, apply=options["apply"]))
    report = _report(survey, unverified)
    click.echo(as_json_text(report) if options["as_json"] else _render(report, applied=options["apply"]))
    ctx.exit(EXIT_STATUS[report["verdict"]])


for _option in verify.params:
    if isinstance(_option, click.Option) and _option.name == "api":
        _option.show_default = "the outbox's upstream"


async def _run(
    audit: Audit,
    access: Access,
    credential: Headers,
    scopes: dict[str, "Scope"],
    survey: "Survey",
    *,
    apply: bool,
) -> _Unverified:
    """Fills `survey`, and gives what could not be verified."""
    from outbox.store import open_outbox
    from proxy.cli.progress import progress_line
    from proxy.cli.session import connect
    from proxy.delivery.verify.remedy import Remedies
    from proxy.delivery.verify.survey import Verifier
    from proxy.reconcile.evidence import NoVerdict, or_no_verdict

    unverified: _Unverified = []
    try:
        with progress_line("verify") as progress, or_no_verdict():
            async with connect(access, credential) as session:
                await _check_upstream(audit, access, session, apply=apply)
                for namespace, scope in scopes.items():
                    verifier = Verifier(audit, session.api.reads(namespace), namespace, scope, progress)
                    found = len(survey.findings)
                    try:
                        with or_no_verdict():
                            await verifier.add_to(survey)
                    except NoVerdict as error:
                        unverified.append({"namespace": namespace, "cause": str(error)})
                        # What earlier batches found stands, but nothing is written to such a namespace.
                        survey.findings[found:] = [
                            each._replace(remedy=None) for each in survey.findings[found:]
                        ]
                if apply and any(finding.remedy for finding in survey.findings):
                    async with open_outbox(access.outbox, secret=outbox_secret()) as outbox:
                        remedies = Remedies(outbox, session.writer, access.retries, credential)
                        survey.findings = await remedies.apply(survey.findings, progress=progress)
    except NoVerdict as error:
        unverified.append({"namespace": None, "cause": str(error)})
    return unverified


async def _check_upstream(audit: Audit, access: Access, session: "Session", *, apply: bool) -> None:
    """Another DuckBrain would show every record as lost, and with --apply be given them all."""
    from proxy.delivery.binding import outbox_identity

    upstream, advice = audit.setting("upstream"), "leave --api out, or give --outbox another path"
    if await session.api.is_proxy():
        if (await session.api.get("/_proxy/outbox", 2**16)).text("id") != outbox_identity(audit):
            raise OutboxError(
                f"the proxy at {access.api} does not serve the outbox {access.outbox}; {advice}"
            )
        with explained(access.outbox):
            if apply and not has_driver(access.outbox):
                raise unusable(access.outbox, f"it is only a copy of the one that {access.api} serves")
    elif not (upstream and is_same_server(upstream, str(access.api))):
        raise OutboxError(f"the outbox {access.outbox} belongs to {upstream}, not to {access.api}; {advice}")


def _describe(entry: Entry) -> dict[str, object]:
    return {
        "entry": entry.id,
        "namespace": entry.namespace,
        "key": entry.key,
        "memory_id": entry.memory_id,
        "confirmed_at": timestamp(entry.updated_at),
    }


def _report(survey: "Survey", unverified: _Unverified) -> dict[str, Any]:
    found: dict[str, list[dict[str, object]]] = {name: [] for name in _SECTIONS}
    for each in sorted(survey.findings, key=lambda finding: finding.entry.id):
        more = {"cause": each.cause, "remedy": each.remedy, "restored_as": each.restored_as}
        found[each.fate].append(_describe(each.entry) | more)
    found["extra"] = [_describe(each.entry) | {"copy": each.memory_id} for each in survey.extras.values()]
    return {
        "verdict": "FAILED"
        if found["lost"]
        else "UNVERIFIED"
        if unverified or found["unclear"]
        else "VERIFIED",
        "checked": survey.checked,
        "served": survey.checked - len(survey.findings),
        **found,
        "unverified": unverified,
    }


def _render(report: dict[str, Any], *, applied: bool) -> str:
    lines = []
    for name, title in _SECTIONS.items():
        rows = report[name]
        shown = rows if name in ("lost", "unclear", "extra") else rows[-_SETTLED_ROWS:]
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
    return "\n".join([*lines, f"VERDICT: {report['verdict']}"])
