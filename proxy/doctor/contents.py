"""The checks of what the outbox holds. Blocking code; it opens the outbox read-only, and never makes one."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from outbox.bounds import Bounds, is_nearly_full, is_nearly_full_for_strangers, remembered
from outbox.errors import OutboxError
from outbox.integrity import noted_damage
from outbox.locks import beside, has_driver, has_server
from outbox.queries import Queries
from outbox.reader import NoOutbox, read_only
from outbox.records import Records
from outbox.states import UNFINISHED, State
from proxy.delivery.binding import outbox_identity
from proxy.doctor.findings import Finding, Status, fault, ok, skipped, warning
from proxy.doctor.protections import check_protections
from proxy.doctor.upstream import Seen
from proxy.duckbrain.address import Address, is_same_server
from proxy.health.diagnosis import diagnose
from proxy.health.findings import FindingCode

_RESTORE = "If it is damaged: stop the proxy, move the outbox's files aside, and restore a backup."
_SEE_STATUS = "`duckbrain-proxy status` says what to do."
_LEFT_TO_OTHER_CHECKS = {FindingCode.ENTRIES_PARKED, FindingCode.DISK_FULL}


@dataclass
class Contents:
    findings: list[Finding]
    may_grow_by: int = Bounds().max_size
    # Of the namespaces asked about, those in which this very DuckBrain should serve a record.
    written_to: set[str] = field(default_factory=set)


def check_contents(outbox: Path, api: Address, namespaces: Iterable[str], seen: Seen) -> Contents:
    if damage := noted_damage(outbox):  # a file that was removed in use leaves the others intact
        return _unusable(fault("integrity", str(damage), "Do as that says; the running proxy has found it."))
    try:
        with read_only(outbox) as queries:
            if queries.integrity_faults():
                return _unusable(fault("integrity", f"{outbox} fails SQLite's integrity check", _RESTORE))
            belongs = _upstream(queries, outbox, api, seen)
            return Contents(
                [
                    ok("integrity", f"{outbox} is intact"),
                    belongs,
                    *_delivery(queries, outbox),
                    *check_protections(queries),
                ],
                remembered(queries).max_size - queries.bytes_in_use(),
                {name for name in namespaces if belongs.status is Status.OK and _was_written(queries, name)},
            )
    except NoOutbox:
        fix = "`duckbrain-proxy serve` makes it. If the proxy has run before, give its --outbox."
        return _unusable(warning("integrity", f"there is no outbox at {outbox}", fix))
    except OutboxError as error:
        return _unusable(fault("integrity", str(error), f"Check --outbox and `permissions`. {_RESTORE}"))


def _unusable(finding: Finding) -> Contents:
    why = "the integrity check failed" if finding.status is Status.FAULT else "there is no outbox"
    return Contents([finding, skipped("upstream", why), skipped("delivery", why), skipped("protection", why)])


def _was_written(queries: Queries, namespace: str) -> bool:
    return Records(queries).newest(namespace) is not None


def _upstream(queries: Queries, outbox: Path, api: Address, seen: Seen) -> Finding:
    bound = queries.setting("upstream")
    what = f"the outbox belongs to {bound}" if bound else "the outbox has no upstream yet"
    if seen.outbox_id:
        if seen.outbox_id == outbox_identity(queries) and has_driver(outbox):
            return ok("upstream", f"{what}, and the proxy serves it")
        fix = "Give that proxy's --outbox, or run this in its container."
        return fault("upstream", f"this outbox is not that of the proxy at {api}", fix)
    if seen.is_proxy:
        return skipped("upstream", f"the proxy did not name its outbox; {what}")
    if not bound or is_same_server(bound, str(api)):
        return ok("upstream", what)
    if seen.is_proxy is None:
        return skipped("upstream", f"it is not known what answers at {api}; {what}")
    fix = f"Correct --api or --outbox. If DuckBrain has moved, run `serve --upstream {api}"
    if unfinished := queries.count(UNFINISHED):
        return fault("upstream", f"{what}, and has unfinished entries ({unfinished})", f"{fix} --rebind`.")
    return warning("upstream", f"{what}, not to {api}", f"{fix}`.")


def _delivery(queries: Queries, outbox: Path) -> list[Finding]:
    return list(_hindrances(queries, outbox)) or [ok("delivery", "not paused or full, and nothing is parked")]


def _hindrances(queries: Queries, outbox: Path) -> Iterator[Finding]:
    if is_nearly_full(queries):
        what = "open and parked entries fill --max-size, so new writes are refused"
        yield fault("delivery", what, "Let them drain, discard some, or raise --max-size.")
    elif is_nearly_full_for_strangers(queries):
        what = "credentials that DuckBrain has never accepted fill their tenth of --max-size"
        yield warning("delivery", what, "Let their entries drain, discard some, or raise --max-size.")
    key_file = beside(outbox, ".key")
    if queries.setting("secret_source") == "file" and not os.path.exists(key_file):  # noqa: PTH110
        what = f"the key file {key_file} is gone, so the next start parks the entries that have a credential"
        level = fault if queries.count(UNFINISHED) else warning
        fix = "Restore it, or after that start run the commands that `status` gives for the parked entries."
        yield level("delivery", what, fix)
    if queries.is_paused():
        yield warning("delivery", "it is paused, so callers get 503", "Run `duckbrain-proxy outbox resume`.")
    with queries.snapshot():
        problems = diagnose(queries, outbox, running=has_server(outbox)).problems
    # Entries that wait for a proxy to start are no fault of the set-up.
    left = _LEFT_TO_OTHER_CHECKS | (set() if has_driver(outbox) else {FindingCode.ENTRIES_OVERDUE})
    if codes := sorted({each.code for each in problems} - left):
        yield fault("delivery", f"there are problems: {', '.join(codes)}", _SEE_STATUS)
    if parked := queries.counts()[State.PARKED]:
        level = fault if any(each.code == FindingCode.ENTRIES_PARKED for each in problems) else warning
        yield level("delivery", f"entries are parked ({parked})", _SEE_STATUS)
