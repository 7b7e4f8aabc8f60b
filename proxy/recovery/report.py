"""What a run of recovery found and did, as plain values.

This is the JSON of `recover` and `verify`. Their text and the console's pages are made from the same values.
The verdict is VERIFIED only if some record was checked, nothing is amiss, and all the evidence was complete.
"""

from collections.abc import Iterator
from typing import Any

from outbox.records import Expected
from proxy.recovery.judge import AMISS, WRONG, Fate
from proxy.recovery.run import RecoveryResult
from proxy.recovery.survey import Loss, Survey
from proxy.text import timestamp

SECTIONS = (*AMISS, Fate.RESTORED, Fate.WRITTEN_OFF, Fate.DELETED)
NOTHING_TO_CHECK = "the outbox holds no record to check"


def summary(result: RecoveryResult) -> dict[str, Any]:
    """The report without the lists of records, which may be long."""
    surveys = result.surveys
    counts = result.counts
    unverified = list(_unverified(result, is_empty=not counts))
    is_in_doubt = unverified or counts[Fate.UNCLEAR] or any(each.repairs.is_needed for each in surveys)
    uncopied_lost = sum(each.uncopied_lost for each in surveys)
    is_wrong = uncopied_lost or any(counts[fate] for fate in WRONG)
    return {
        "verdict": "FAILED" if is_wrong else "UNVERIFIED" if is_in_doubt else "VERIFIED",
        "checked": counts.total(),
        "served": counts[Fate.SERVED],
        "in_store": counts[Fate.IN_STORE],
        "records": sum(each.records for each in surveys),
        "covered": sum(each.records - each.uncovered for each in surveys),
        "copied": sum(each.copied for each in surveys),
        "uncopied_lost": uncopied_lost,
        "stores": sorted({str(each.folder.parent) for each in surveys if each.folder}),
        "whole_loss": result.whole_loss,
        "repairs": [row for each in surveys for row in _repairs(each)],
        "set_aside": [
            {"namespace": each.namespace, **aside._asdict()}
            for each in surveys
            for aside in each.repairs.set_aside
        ],
        "registrations": [
            {"namespace": name, "obstacle": obstacle}
            for each in surveys
            for name, obstacle in each.registrations.items()
        ],
        "unverified": unverified,
    }


def make_report(result: RecoveryResult, *, last: int = 0) -> dict[str, Any]:
    """With `last`, each list of records has only so many, from its end."""
    sections = {fate.value: list(map(describe, losses(result, fate)[-last:])) for fate in SECTIONS}
    extras = [each for survey in result.surveys for each in survey.extras.items()][-last:]
    return (
        summary(result) | sections | {"extra": [_about(record) | {"copy": copy} for copy, record in extras]}
    )


def losses(result: RecoveryResult, fate: Fate) -> list[Loss]:
    """In the order in which the outbox got their records."""
    found = (each for survey in result.surveys for each in survey.having(fate))
    return sorted(found, key=lambda each: each.record.id)


def describe(loss: Loss) -> dict[str, object]:
    return _about(loss.record) | {
        "cause": "; ".join(filter(None, [loss.reason.cause, loss.obstacle])),
        "remedy": loss.remedy,
        "restored_as": loss.stand_in,
    }


def _about(record: Expected) -> dict[str, object]:
    return {
        "entry": record.entry_id,
        "namespace": record.namespace,
        "key": record.key,
        "memory_id": record.memory_id,
        "confirmed_at": timestamp(record.known_at),
        "exact": bool(record.is_exact),
    }


def _unverified(result: RecoveryResult, *, is_empty: bool) -> Iterator[dict[str, object]]:
    failed = [each for each in result.surveys if each.unverified and not each.is_closed_to_key]
    for each in failed:
        # A repair that could be planned has rows of its own, which tell of its obstacle.
        obstacle = None if each.repairs.repairs else each.repairs.obstacle
        cause = f"{each.unverified}; no repair could be planned: {obstacle}" if obstacle else each.unverified
        yield {"namespace": each.namespace or None, "cause": str(cause)}
    if is_empty and not failed:
        only = result.surveys[0].namespace if len(result.surveys) == 1 else None
        yield {"namespace": only, "cause": f"{NOTHING_TO_CHECK}; see -n, --since and --outbox"}


def _repairs(survey: Survey) -> Iterator[dict[str, object]]:
    repairs, _, kept_in, obstacle = survey.repairs
    for each in repairs:
        yield {
            "namespace": survey.namespace,
            "cause": each.cause,
            "file": each.file,
            "what": each.what,
            "needed": each.is_needed,
            "done": kept_in is not None,
            "kept_in": kept_in and str(kept_in),
            "obstacle": obstacle,
        }
