"""Keeps the writes that the proxy itself refuses, whichever way they came in."""

from outbox.causes import Cause, Code
from outbox.entry import Entry, Headers, Operation, Request
from outbox.targets import harmless
from proxy.delivery.desk import Desk
from proxy.delivery.recorder import LARGEST_KEPT
from proxy.delivery.repeats import KeyReused
from proxy.delivery.submission import REFUSED_HERE
from proxy.duckbrain.body import Refusal
from proxy.duckbrain.write import Write, query_namespaces, well_formed

_CODES = {"WRONG_KEY": Code.WRONG_KEY, "IDEMPOTENCY_KEY_REUSED": Code.IDEMPOTENCY_KEY_REUSED}


def as_refusal(error: KeyReused, write: Write) -> Refusal:
    refusal = Refusal(422, "IDEMPOTENCY_KEY_REUSED", str(error))
    refusal.key, refusal.namespace = write.key, write.namespace
    return refusal


async def keep_refusal(
    desk: Desk,
    refusal: Refusal,
    request: Request,
    credential: Headers,
    *,
    if_absent: bool,
    operation: Operation,
) -> Entry | None:
    """None if the body is too large to keep."""
    if len(request.body) > LARGEST_KEPT:
        return None
    namespace = refusal.namespace
    if namespace is None:
        namespace = well_formed(next(iter(query_namespaces(harmless(request.target))), ""))
    said = f"{REFUSED_HERE}: {refusal.status} {refusal.code}: {well_formed(str(refusal))}"
    return await desk.keep_refused(
        request,
        credential,
        namespace=namespace,
        key=refusal.key,
        cause=Cause(_CODES.get(refusal.code, Code.GUARD), said),
        if_absent=if_absent,
        operation=operation,
    )
