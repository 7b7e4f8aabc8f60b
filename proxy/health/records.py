"""The findings about DuckBrain's records: those that are amiss, and how much of them the outbox holds."""

import math
from collections.abc import Iterator

from outbox.bounds import remembered
from outbox.checks import GONE, Check, Loss
from outbox.records import Expected, Records
from outbox.troubles import Group
from proxy.health.findings import MOST_ALIKE, Finding, FindingCode
from proxy.health.serving import Commands
from proxy.health.words import counted, timestamp

# The outbox's settings: whether `serve` copies the records that didn't pass it, whether it has yet to learn
# DuckBrain's namespaces, and what has happened to the store as a whole, in words.
COPIES, AWAITS_COPY, WHOLE_LOSS = "copies", "awaits_copy", "whole_loss"
_MISSING = (FindingCode.RECORDS_LOST, FindingCode.RECORDS_UNCLEAR)
CODES = (*_MISSING, FindingCode.RECORDS_RETURNED, FindingCode.RECORDS_STALE)
# A command names at most so many records.
_MOST_NAMES = 20


def about_records(
    records: Records, groups: list[Group], checks: list[Check], commands: Commands
) -> Iterator[Finding]:
    losses = {each.namespace: each.loss for each in checks}
    groups = [each for each in groups if each.code in CODES]
    whole = [each for each in groups if losses.get(each.subject) in (Loss.EMPTIED, Loss.ROLLED_BACK)]
    if any(each.code == FindingCode.RECORDS_LOST for each in whole):
        yield _whole_loss(records, whole, commands)
        groups = [each for each in groups if losses.get(each.subject) not in (Loss.EMPTIED, Loss.ROLLED_BACK)]
    for code in CODES:
        alike = [each for each in groups if each.code == code]
        for group in alike[:MOST_ALIKE]:
            yield _amiss(records, group, commands, is_gone=losses.get(group.subject) in GONE)
        if rest := alike[MOST_ALIKE:]:
            more = counted(sum(each.entries for each in rest), "more record")
            what = f"{more} like those, in {counted(len(rest), 'namespace')}"
            cause = f"only the {MOST_ALIKE} largest of {code} are named"
            yield Finding(what, cause, f"{commands('recover')} has the plan for every namespace.", code)


def _whole_loss(records: Records, groups: list[Group], commands: Commands) -> Finding:
    names = sorted({each.subject for each in groups})
    missing = sum(each.entries for each in groups if each.code in _MISSING)
    only = names[0] if len(names) == 1 else ""
    which = ("-n", only) if only else ()
    plan, apply = (commands("recover", *which, *flag, namespace=only or None) for flag in ((), ("--apply",)))
    return Finding(
        f"DuckBrain has lost {counted(missing, 'record')} of {only or counted(len(names), 'namespace')}",
        str(records.setting(WHOLE_LOSS)),
        f"Make sure that DuckBrain runs in the right folder. "
        f"Then {plan} shows a plan, and {apply} carries it out.",
        FindingCode.RECORDS_LOST,
        only,
    )


def _amiss(records: Records, group: Group, commands: Commands, *, is_gone: bool) -> Finding:
    code, namespace, count = group
    some = records.having(code.removeprefix("records_"), namespace, _MOST_NAMES)
    names, first = list(map(name_of, some)), some[0]
    cause = f"{'entry' if first.entry_id else 'record'} {names[0]} ({first.key[:120]}): {first.cause}"
    plan, apply = commands.about(namespace, "recover"), commands.about(namespace, "recover", "--apply")
    chosen = names if count <= _MOST_NAMES else ["-n", namespace]
    accept = commands("recover", "--write-off", *chosen, namespace=namespace)
    if code == FindingCode.RECORDS_RETURNED:
        what = f"DuckBrain serves {counted(count, 'deleted record')} of {namespace} again"
        advice = (
            f"{apply} restores the deletions if it has the store; otherwise send DELETEs. "
            f"To keep the records, run {accept}."
        )
    elif code == FindingCode.RECORDS_STALE:
        what = f"a write that landed late has left {counted(count, 'key')} of {namespace} at a stale value"
        mend = (
            "Send a DELETE for the key's newest record"
            if first.deleted_at
            else f"{apply} puts the right value on top"
        )
        advice = f"{mend}. To keep the late one there, run {accept}."
    elif code == FindingCode.RECORDS_UNCLEAR:
        what = f"DuckBrain does not serve {counted(count, 'record')} of {namespace}, and it is unclear why"
        restore = commands("recover", *names, "--apply", namespace=namespace)
        advice = (
            f"{plan} gives each cause, and settles most of them once it finds DuckBrain's store. "
            f"If you know that they are lost, run {restore}. If they were deleted, run {accept}."
        )
    elif is_gone:
        what = f"the namespace {namespace} has gone, with {counted(count, 'record')}"
        advice = f"If nobody deleted it on purpose, run {apply}. Otherwise run {accept}."
    else:
        what = f"DuckBrain has lost {counted(count, 'record')} of {namespace}"
        advice = f"{plan} shows a plan, and {apply} carries it out. To accept the loss instead, run {accept}."
    return Finding(what, cause, advice, code, namespace)


def name_of(record: Expected) -> str:
    """What `recover` takes for it."""
    return str(record.entry_id or record.memory_id)


def about_copy(records: Records, checks: list[Check], commands: Commands) -> Iterator[Finding]:
    hit = sorted((each for each in checks if each.uncopied_lost), key=lambda each: -each.uncopied_lost)
    for check in hit[:MOST_ALIKE]:
        yield Finding(
            f"DuckBrain has lost about {counted(check.uncopied_lost, 'record')} of {check.namespace}",
            "--max-size, --retention or --no-copy kept them out of the copy, so the proxy can't restore them",
            "If you have a backup of DuckBrain, put it in place. "
            f"Then, or to accept the loss, run {commands.about(check.namespace, 'recover', '--write-off')}.",
            FindingCode.UNCOPIED_LOST,
            check.namespace,
        )
    bounds, reach = remembered(records), records.setting("evicted_until")
    if reach and not bounds.retention and (evicted := sum(each.evicted_bytes for each in checks)):
        enough = math.ceil(max(records.bytes_in_use() + evicted, bounds.max_size) * 1.25 / 2**20)
        yield Finding(
            f"the outbox's copy of DuckBrain is whole only from {timestamp(reach)} on",
            "--max-size has no room for the older records, so they could not be restored",
            f"Restart the proxy with --max-size {enough}MiB, and it copies them again. "
            "Or give --retention, to keep only recent records.",
            FindingCode.COPY_CUT_SHORT,
        )
    waiting = [each for each in checks if each.uncovered != 0 and not (each.surveyed_at or each.code)]
    if (waiting or records.setting(AWAITS_COPY)) and records.setting(COPIES):
        which = counted(len(waiting), "namespace") if waiting else "the namespaces"
        yield Finding(
            f"the outbox has yet to copy {which} of DuckBrain",
            "until then it could not restore their records",
            f"The running proxy copies them. {commands('recover', '--apply')} does so at once.",
            FindingCode.COPY_INCOMPLETE,
            due_to=(FindingCode.UPSTREAM_DOWN, FindingCode.CANNOT_CHECK),
        )
