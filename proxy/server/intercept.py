"""A write, by REST or by MCP: guard it, hand it to the courier, and answer with what became of it."""

import asyncio
import re
from contextlib import AsyncExitStack, suppress
from dataclasses import replace
from functools import partial
from urllib.parse import parse_qsl

import structlog
from aiohttp import web
from aiohttp.http import HttpProcessingError

from outbox.entry import Headers, Operation, Request
from outbox.errors import OutboxError
from outbox.narrations import BACKFILL
from proxy.delivery.courier import Courier
from proxy.delivery.holds import monotonic
from proxy.delivery.policy import Policy
from proxy.delivery.recorder import LARGEST_KEPT, time_to_record
from proxy.delivery.refusals import as_refusal, keep_refusal
from proxy.delivery.repeats import KeyReused
from proxy.delivery.submission import NotStarted, Parcel, Submission, Unprotected
from proxy.duckbrain.body import Refusal, too_large
from proxy.duckbrain.changes import OPERATIONS
from proxy.duckbrain.write import well_formed
from proxy.recovery.periodic import Rounds
from proxy.server import answers
from proxy.server.connections import is_listening, leaving
from proxy.server.headers import credential_in, idempotency_key, recorded_of
from proxy.watch.watcher import Watchers

log = structlog.get_logger()

_ORIGINS = (BACKFILL, "record")
_LONGEST_UPLOAD = 300.0  # as in DuckBrain


async def send(request: web.BaseRequest, response: web.StreamResponse) -> None:
    """Raises `ConnectionError` unless the answer can be expected to arrive."""
    # Asked first, since a caller that has its answer may leave at once.
    was_listening = is_listening(request)
    await response.prepare(request)
    await response.write_eof()
    transport = request.transport
    if not (was_listening and transport) or transport.is_closing() or transport.get_write_buffer_size():
        raise ConnectionError


def _is_conditional(request: web.BaseRequest) -> bool:
    return request.headers.get("If-None-Match", "").strip() == "*"


def _tick_keys(request: web.BaseRequest, key: str) -> list[str]:
    given = request.headers.get("Outbox-Tick-Keys")
    return [key] if given is None else [well_formed(each) for _, each in parse_qsl(given)]


class Unread(Exception):
    """A change whose record the proxy cannot read. It is to pass through, with `added` on its answer."""

    def __init__(self, body: bytes, warning: Unprotected) -> None:
        super().__init__()
        self.body = body
        self.added: Headers = (("Outbox-Warning", str(warning)),)
        self.answered = warning.answered


class Intercept:
    def __init__(self, courier: Courier, policy: Policy, watchers: Watchers, rounds: Rounds) -> None:
        self._rounds = rounds
        self._courier = courier
        self._watchers = watchers
        self._policy = policy
        # The most bytes of a body that are held. Compressing can lengthen one a little, and the limit is
        # on what it inflates to.
        self.most = max(LARGEST_KEPT, policy.max_body + policy.max_body // 100)

    async def __call__(self, request: web.BaseRequest, target: str) -> web.StreamResponse:
        """`POST /api/memories`, or a PUT or DELETE of a record. Raises `Unread`."""
        try:
            body = await self.read_body(request)
            if len(body) > self.most:
                raise too_large(self._policy.max_body)
        except Refusal as refusal:
            refused = await self.refuse(request, refusal, None, monotonic())
            refused.force_close()  # the rest of the body is not worth reading
            return refused

        deadline = monotonic() + self._policy.deadline
        recorded = Request(target, recorded_of(request.headers.items()), body)
        with suppress(ConnectionError):  # the caller may have gone, so its credit stays
            async with AsyncExitStack() as until_answered:
                operation = Operation(OPERATIONS.get(request.method, Operation.CREATE))
                response = await self.take(request, recorded, deadline, until_answered, operation=operation)
                await send(request, response)
        return response

    async def take(
        self,
        request: web.BaseRequest,
        recorded: Request,
        deadline: float,
        until_answered: AsyncExitStack,
        *,
        part: int | None = None,
        operation: Operation = Operation.CREATE,
    ) -> web.Response:
        """A write's answer, to be sent before `until_answered` ends. `part` is its place in a batch.

        Raises `Unread`.
        """
        try:
            parse = partial(Parcel.guarded, recorded, max_body=self._policy.max_body, operation=operation)
            parcel = await self._courier.desk.guard.parse(parse, credential_in(request.headers.items()))
        except Refusal as refusal:
            return await self.refuse(request, refusal, recorded, deadline, operation)
        write, key = parcel.write, idempotency_key(request.headers.get("Idempotency-Key"))
        call_id = request.headers.get("Outbox-Call-Id")
        submission = Submission(
            parcel=parcel,
            credential=credential_in(request.headers.items()),
            idempotency_key=f"{key}\n{part}" if key and part is not None else key,
            call_id=call_id if part is None else None,
            if_absent=operation is Operation.CREATE and _is_conditional(request),
            origin=origin if (origin := request.headers.get("Outbox-Origin")) in _ORIGINS else "caller",
            max_attempts=self._max_attempts(request.headers.get("Outbox-Max-Attempts", "")),
        )
        if submission.origin == BACKFILL:
            submission = replace(submission, tick_keys=_tick_keys(request, write.key))
            if not await self._has_looked_for_loss(write.namespace, deadline):
                why = "a backfill waits until its namespace has been checked for lost records; send it again"
                return answers.outbox_unavailable(why)
        try:
            wrong_key = await self._watchers.check_key(write) if operation is Operation.CREATE else None
        except asyncio.CancelledError:
            unanswered = self._take_unanswered(request, submission, deadline)
            self._courier.desk.see_through(asyncio.create_task(unanswered))
            raise
        if wrong_key and wrong_key.is_refused:
            return await self._refuse_write(request, wrong_key.refusal(), parcel, deadline)
        try:
            submitting = self._courier.submit(
                submission, within=deadline - monotonic(), left=leaving(request)
            )
            outcome = await until_answered.enter_async_context(submitting)
        except Refusal as refusal:
            return await self.refuse(request, refusal, recorded, deadline, operation)
        except NotStarted as error:
            log.warning("write.not_started", operation=operation.value, cause=error.cause)
            return answers.not_carried_out(str(error), error.cause)
        except Unprotected as warning:
            raise Unread(recorded.body, warning) from None
        except KeyReused as error:
            return await self.refuse(request, as_refusal(error, write), recorded, deadline, operation)
        except OutboxError as error:
            self._courier.metrics.writes.labels("unrecorded").inc()
            log.error(
                "write.unrecorded", namespace=write.namespace or None, key=write.key[:200], cause=str(error)
            )
            return answers.outbox_unavailable(
                f"the write could not be recorded, so it was not forwarded: {error}"
            )
        response = answers.about_write(outcome)
        if wrong_key:
            response.headers["Outbox-Warning"] = wrong_key.advice
        if not write.namespace:
            log.warning("namespace.missing", entry=outcome.entry.id, advice=parcel.dialect.advice)
            response.headers["Outbox-Warning"] = parcel.dialect.advice
        return response

    async def _has_looked_for_loss(self, namespace: str, deadline: float) -> bool:
        """What the look finds is in the outbox then, which stops the backfill before it is sent."""
        with suppress(TimeoutError, OutboxError):
            async with asyncio.timeout_at(deadline):
                await self._rounds.has_loss(namespace)
                return True
        return False

    async def _take_unanswered(
        self, request: web.BaseRequest, submission: Submission, deadline: float
    ) -> None:
        """The caller hung up while the key was being checked. Its write came whole, so it still counts."""
        parcel = submission.parcel
        wrong_key = await self._watchers.check_key(parcel.write)
        if wrong_key and wrong_key.is_refused:
            await self._refuse_write(request, wrong_key.refusal(), parcel, deadline)
            return
        try:
            await self._courier.desk.record(submission, deadline=deadline)
        except Refusal as refusal:
            await self._refuse_write(request, refusal, parcel, deadline)

    async def _refuse_write(
        self, request: web.BaseRequest, refusal: Refusal, parcel: Parcel, deadline: float
    ) -> answers.OwnError:
        refusal.key, refusal.namespace = parcel.write.key, parcel.write.namespace
        return await self.refuse(
            request, refusal, parcel.request, deadline, Operation(parcel.write.operation)
        )

    def _max_attempts(self, asked: str) -> int | None:
        """A caller may ask for fewer attempts than the proxy makes, never for more."""
        is_number = re.fullmatch(r"[1-9][0-9]{0,8}", asked)
        return int(asked) if is_number and int(asked) < self._policy.max_attempts else None

    async def read_body(self, request: web.BaseRequest, deadline: float | None = None) -> bytes:
        """The whole body, or its beginning if that is longer than `most`. Raises `Refusal`.

        It must have come by `deadline`, and no pause in it may outlast the policy's.
        """
        body, pause = bytearray(), self._policy.deadline
        end = deadline or monotonic() + _LONGEST_UPLOAD
        try:
            body += request.content.read_nowait()  # most bodies come with their head, and need no timer
            while len(body) <= self.most and not request.content.at_eof():
                async with asyncio.timeout_at(min(monotonic() + pause, end)):
                    body += await request.content.readany()
        except TimeoutError:
            why = f"paused for {pause:g} s (--deadline)" if monotonic() < end else "took too long"
            raise Refusal(408, "REQUEST_TIMEOUT", f"the body {why}, and is not whole") from None
        except (web.RequestPayloadError, HttpProcessingError):
            raise Refusal(400, "INVALID_JSON", "the body is cut short or wrongly framed") from None
        return bytes(body)

    async def refuse(
        self,
        request: web.BaseRequest,
        refusal: Refusal,
        recorded: Request | None,
        deadline: float,
        operation: Operation = Operation.CREATE,
    ) -> answers.OwnError:
        message, entry = well_formed(str(refusal)), None
        if recorded:
            with suppress(OutboxError, TimeoutError):  # the refusal stands, whether or not the body is kept
                async with time_to_record(deadline):
                    entry = await keep_refusal(
                        self._courier.desk,
                        refusal,
                        recorded,
                        credential_in(request.headers.items()),
                        if_absent=_is_conditional(request),
                        operation=operation,
                    )
        if entry is None:
            self._courier.metrics.writes.labels("rejected").inc()
            log.warning("write.rejected", entry=None, cause=f"{message}; the body is not kept")
        return answers.error(refusal.status, refusal.code, message, entry=entry)
