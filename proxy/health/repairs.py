"""The findings about what `serve` has mended unasked. They can end a problem before anyone hears of it."""

from pathlib import Path

from outbox.reader import read_only
from outbox.troubles import Repairs, Troubles
from proxy.health.findings import Finding, FindingCode
from proxy.health.serving import Commands, Protection, turned_off
from proxy.health.words import counted, timestamp


def about_repairs(outbox: Path, *, since: float) -> dict[Finding, float]:
    """Each with the date of its last repair. Blocking code, whose cost grows with the outbox.

    The outbox does not say who made a repair, so these are all of the kinds that `serve` is set to make.
    """
    with read_only(outbox) as queries:
        troubles, commands = Troubles(queries), Commands.of(queries, outbox)
        filled = {each.namespace for each in queries.watched() if each.backfill}
        backfills = troubles.backfills(since=since) if filled else []
        restores = [] if Protection.RESTORE in (turned_off(queries) or ()) else troubles.restores(since=since)
    found = {_backfilled(each, commands): each.at for each in backfills if each.namespace in filled}
    if restores:
        found[_restored(restores)] = max(each.at for each in restores)
    return found


def _backfilled(repairs: Repairs, commands: Commands) -> Finding:
    namespace, count, key, at = repairs
    return Finding(
        f"{counted(count, 'narration')} of {namespace} had to be backfilled in the last day",
        f"ticks ran and were not narrated; the latest backfill was {key[:120]}, at {timestamp(at)}",
        f"Find out why the agent does not narrate. {commands.about(namespace, 'outbox', 'list')} shows "
        "what it has written.",
        FindingCode.BACKFILLED,
        namespace,
    )


def _restored(restores: list[Repairs]) -> Finding:
    count, latest = sum(each.records for each in restores), max(restores, key=lambda each: each.at)
    where = counted(len(restores), "namespace") if restores[1:] else latest.namespace
    return Finding(
        f"{counted(count, 'record')} of {where} had to be restored in the last day",
        f"DuckBrain had lost them; the latest was {latest.key[:120]}, restored at {timestamp(latest.at)}",
        "Find out what happened to DuckBrain's store, such as a power cut or a backup that was put back.",
        FindingCode.RESTORED,
    )
