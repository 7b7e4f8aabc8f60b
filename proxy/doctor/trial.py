"""The check of the `--notify` URLs: a trial message to each."""

import asyncio
from collections.abc import Sequence

from proxy.doctor.findings import Finding, fault, ok
from proxy.notify.targets import Target, Undelivered, send_trial, targets_of


def check_targets(urls: Sequence[str]) -> list[Finding]:
    """Raises `ValueError` for a URL that nothing can be sent to."""
    return [asyncio.run(_check(target)) for target in targets_of(urls)]


async def _check(target: Target) -> Finding:
    try:
        await send_trial(target)
    except Undelivered as error:
        return fault("notify", f"{target.name} took no message: {error}", "Mend the receiver or the URL.")
    return ok("notify", f"{target.name} took a trial message")
