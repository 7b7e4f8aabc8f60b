"""`POST /api/memories`: guard the write, hand it to the courier, and answer with what became of it."""

import asyncio
import re
from contextlib import suppress

import structlog
from aiohttp import web
from aiohttp.http import HttpProcessingError

from outbox.entry import Request
from outbox.errors import OutboxError
from proxy.delivery.courier import Courier
from proxy.delivery.holds import monotonic
from proxy.delivery.policy import Policy
from proxy.delivery.repeats import KeyReused
from proxy.delivery.submission import Parcel, Submission
from proxy.duckbrain.body import Refusal, too_large
from proxy.duckbrain.write import parse_write, query_namespaces, well_formed
from proxy.server import answers
from proxy.server.headers import credential_in, recorded_of

log = structlog.get_logger()

_LARGEST_KEPT = 2**20
_ORIGINS = ("backfill", "record")
_NO_NAMESPACE = "no namespace in the query, so DuckBrain chooses one; add ?namespace=NAME"


def _is_conditional(request: web.BaseRequest) -> bool:
    return request.headers.get("If-None-Match", "").strip() == "*"


class Intercept:
    def __init__(self, courier: Courier, policy: Policy) -> None:
        self._courier = courier
        self._policy = policy

    async def __call__(self, request: web.BaseRequest, target: str) -> web.StreamResponse:
        deadline = monotonic() + self._policy.deadline
        try:
            body = await self._read_body(request, deadline)
        except Refusal as refusal:
            response = await self._refuse(request, refusal, None, deadline)
            response.force_close()  # the rest of the body is not worth reading
            return response

        recorded = Request(target, recorded_of(request.headers.items()), body)
        try:
            write = parse_write(*recorded, max_body=self._policy.max_body, guard=self._policy.guard)
        except Refusal as refusal:
            return await self._refuse(request, refusal, recorded, deadline)
        submission = Submission(
            parcel=Parcel(recorded, write),
            credential=credential_in(request.headers.items()),
            idempotency_key=request.headers.get("Idempotency-Key"),
            if_absent=_is_conditional(request),
            origin=origin if (origin := request.headers.get("Outbox-Origin")) in _ORIGINS else "caller",
            max_attempts=self._max_attempts(request.headers.get("Outbox-Max-Attempts", "")),
        )
        try:
            return await self._submit(request, submission, deadline)
        except KeyReused as error:
            refused = Refusal(422, "IDEMPOTENCY_KEY_REUSED", str(error))
            refused.key = write.key
            return await self._refuse(request, refused, recorded, deadline)
        except OutboxError as error:
            self._courier.metrics.writes.labels("unrecorded").inc()
            log.error(
                "write.unrecorded", namespace=write.namespace or None, key=write.key[:200], cause=str(error)
            )
            return answers.outbox_unavailable(
                f"the write could not be recorded, so it was not forwarded: {error}"
            )

    def _max_attempts(self, asked: str) -> int | None:
        """A caller may ask for fewer attempts than the proxy makes, never for more."""
        is_number = re.fullmatch(r"[1-9][0-9]{0,8}", asked)
        return int(asked) if is_number and int(asked) < self._policy.max_attempts else None

    async def _submit(
        self, request: web.BaseRequest, submission: Submission, deadline: float
    ) -> web.Response:
        with suppress(ConnectionError):  # the caller has gone, so its credit stays
            async with self._courier.submit(submission, within=deadline - monotonic()) as outcome:
                response = answers.about_write(outcome)
                if not submission.parcel.write.namespace:
                    log.warning("namespace.missing", entry=outcome.entry.id, advice=_NO_NAMESPACE)
                    response.headers["Outbox-Warning"] = _NO_NAMESPACE
                await response.prepare(request)
                await response.write_eof()
        return response

    async def _read_body(self, request: web.BaseRequest, deadline: float) -> bytes:
        # Compressing can lengthen a body a little, and the limit is on what it inflates to.
        most = max(_LARGEST_KEPT, self._policy.max_body + self._policy.max_body // 100)
        body = bytearray()
        try:
            async with asyncio.timeout_at(deadline):
                async for chunk in request.content.iter_any():
                    body += chunk
                    if len(body) > most:
                        raise too_large(self._policy.max_body)
        except TimeoutError:
            raise Refusal(408, "REQUEST_TIMEOUT", "the body did not arrive within the deadline") from None
        except (web.RequestPayloadError, HttpProcessingError):
            raise Refusal(400, "INVALID_JSON", "the body is cut short or wrongly framed") from None
        return bytes(body)

    async def _refuse(
        self, request: web.BaseRequest, refusal: Refusal, recorded: Request | None, deadline: float
    ) -> web.Response:
        message, entry = well_formed(str(refusal)), None
        if recorded and len(recorded.body) <= _LARGEST_KEPT:
            namespace = well_formed(next(iter(query_namespaces(recorded.target)), ""))
            cause = f"the proxy refused it: {refusal.status} {refusal.code}: {message}"
            with suppress(OutboxError, TimeoutError):  # the refusal stands, whether or not the body is kept
                async with asyncio.timeout_at(deadline):
                    entry = await self._courier.desk.keep_refused(
                        recorded,
                        credential_in(request.headers.items()),
                        namespace=namespace,
                        key=refusal.key,
                        cause=cause,
                        if_absent=_is_conditional(request),
                    )
        if entry is None:
            self._courier.metrics.writes.labels("rejected").inc()
            log.warning("write.rejected", entry=None, cause=f"{message}; the body is not kept")
        return answers.error(refusal.status, refusal.code, message, entry=entry)
