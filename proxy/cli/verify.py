"""`verify`."""

import time
from typing import TYPE_CHECKING, Any

import click
from click.core import ParameterSource

from outbox.audit import Audit
from outbox.entry import Headers
from outbox.errors import OutboxError, explained, unusable
from outbox.locks import has_server
from proxy.cli import values
from proxy.cli.access import Access, access_from, operator_credential, outbox_secret, with_access
from proxy.cli.output import EXIT_STATUS, as_json_text, inspecting, json_option
from proxy.cli.projects import settings_of, store_option
from proxy.cli.selection import namespace_option
from proxy.duckbrain.address import is_same_server, parse_address

if TYPE_CHECKING:
    from proxy.cli.session import Session
    from proxy.delivery.verify.survey import Scope, Survey


@click.command()
@click.option("--apply", is_flag=True, help="Write lost records again, and write off superseded ones.")
@namespace_option
@click.option("--since", type=values.DURATION, help="Only entries confirmed within this time.")
@store_option()
@click.option("--force", is_flag=True, help="Take a record for gone although it may be elsewhere.")
@json_option
@with_access
@click.pass_context
def verify(ctx: click.Context, /, *, since: float | None, **options: Any) -> None:
    """Read confirmed entries back, and report the records that DuckBrain has lost or holds twice.

    Exit status: 1 if a record is lost, 3 if the evidence is incomplete.
    """
    access, wanted = access_from(options), options["namespace"]
    operator_credential(options["api_key_file"])  # a bad key file is told even if nothing matches

    import asyncio

    from proxy.cli.losses import make_report, render
    from proxy.cli.session import silence_logs
    from proxy.delivery.verify.survey import Scope, Survey, Unverified

    after, survey = time.time() - since if since else 0, Survey()
    with inspecting(access.outbox) as queries:
        audit, upstream = Audit(queries), queries.setting("upstream")
        if upstream and ctx.get_parameter_source("api") is ParameterSource.DEFAULT:
            access = access._replace(api=parse_address(upstream))
        # A project has its own key, and its own store with the tombstones that keep a record deleted.
        by_credential: dict[Headers, dict[str, Scope]] = {}
        for name in audit.confirmed_namespaces(since=after):
            if wanted in (None, name):
                own = settings_of(ctx, name)
                scopes = by_credential.setdefault(operator_credential(own["api_key_file"]), {})
                scopes[name] = Scope(after, own["store"], options["force"])
        silence_logs()
        for credential, scopes in by_credential.items():
            asyncio.run(_run(audit, access, credential, scopes, survey, apply=options["apply"]))
        if wanted and wanted not in audit.confirmed_namespaces(since=0):
            cause = "the outbox has no confirmed entry of this namespace; check -n and --outbox"
            survey.unverified.append(Unverified(wanted, cause))
    report = make_report(survey)
    click.echo(as_json_text(report) if options["as_json"] else render(report, applied=options["apply"]))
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
) -> None:
    """Adds to `survey` the namespaces that one credential is for."""
    from outbox.store import open_outbox
    from outbox.troubles import Troubles
    from proxy.checking.examine import no_longer_amiss
    from proxy.cli.progress import progress_line
    from proxy.cli.session import connect
    from proxy.delivery.verify.remedy import Remedies
    from proxy.delivery.verify.survey import Unverified, Verifier
    from proxy.reconcile.evidence import NoVerdict, or_no_verdict

    first = len(survey.findings)
    over: list[int] = []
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
                        survey.unverified.append(Unverified(namespace, str(error)))
                        # What earlier batches found stands, but nothing is written to such a namespace.
                        survey.findings[found:] = [
                            each._replace(remedy=None) for each in survey.findings[found:]
                        ]
                    else:
                        if apply and not scope.since:
                            over += no_longer_amiss(audit, namespace, survey.findings[found:])
                if over:  # a proxy that is stopped would not notice
                    async with open_outbox(access.outbox, secret=outbox_secret()) as outbox:
                        await outbox.write(lambda edits: Troubles(edits).forget(over))
                if apply and any(finding.remedy for finding in survey.findings[first:]):
                    async with open_outbox(access.outbox, secret=outbox_secret()) as outbox:
                        remedies = Remedies(outbox, session.writer, access.retries, credential)
                        survey.findings[first:] = await remedies.apply(
                            survey.findings[first:], progress=progress
                        )
    except NoVerdict as error:
        if (whole := Unverified(None, str(error))) not in survey.unverified:
            survey.unverified.append(whole)


async def _check_upstream(audit: Audit, access: Access, session: "Session", *, apply: bool) -> None:
    """Another DuckBrain would show every record as lost, and with --apply be given them all."""
    from proxy.delivery.binding import outbox_identity

    upstream, advice = audit.setting("upstream"), "leave --api out, or give --outbox another path"
    if session.is_proxy:
        if (await session.api.get("/_proxy/outbox", 2**16)).text("id") != outbox_identity(audit):
            raise OutboxError(
                f"the proxy at {access.api} does not serve the outbox {access.outbox}; {advice}"
            )
        with explained(access.outbox):
            if apply and not has_server(access.outbox):
                raise unusable(access.outbox, f"it is only a copy of the one that {access.api} serves")
    elif not (upstream and is_same_server(upstream, str(access.api))):
        raise OutboxError(f"the outbox {access.outbox} belongs to {upstream}, not to {access.api}; {advice}")
