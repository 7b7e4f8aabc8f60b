"""The proxy's own answers. Errors have DuckBrain's shape, so that callers need no second parser."""

import json
import math
from collections.abc import Mapping

from aiohttp import web

from outbox.causes import Code, code_of
from outbox.entry import Entry, Headers
from outbox.states import State
from proxy.delivery.pacing import THROTTLED
from proxy.delivery.submission import Outcome
from proxy.duckbrain.results import OUTCOME_UNKNOWN
from proxy.server.headers import end_to_end


def json_answer(status: int, body: Mapping[str, object]) -> web.Response:
    return web.Response(status=status, text=json.dumps(body), content_type="application/json")


def body_of(response: web.Response) -> bytes:
    return response.body if isinstance(response.body, bytes) else b""


class OwnError(web.Response):
    """Made by the proxy, not by DuckBrain."""

    def __init__(self, status: int, fields: Mapping[str, object]) -> None:
        super().__init__(status=status, text=json.dumps(fields), content_type="application/json")
        self.fields = fields


def error(
    status: int, code: str, message: str, *, entry: Entry | None = None, retry_after: float | None = None
) -> OwnError:
    about = {
        "id": entry and entry.id,
        "state": entry and entry.state,
        "cause": entry.cause if entry else message,
    }
    response = OwnError(status, {"error": message, "code": code, "outbox": about})
    response.headers.extend(_entry_headers(entry) if entry else ())
    if retry_after is not None:
        response.headers["Retry-After"] = str(max(math.ceil(retry_after), 1))
    return response


def outbox_unavailable(message: str) -> web.Response:
    return error(503, "OUTBOX_UNAVAILABLE", message, retry_after=5)


def proxy_loop(entry: Entry | None = None) -> web.Response:
    return error(
        508,
        "PROXY_LOOP",
        "the proxy's upstream is the proxy itself; point --upstream at DuckBrain",
        entry=entry,
    )


def not_carried_out(message: str, cause: str | None, entry: Entry | None = None) -> web.Response:
    """For a replace or a remove. It fails as a request that passes through would."""
    status = 429 if code_of(cause) is Code.THROTTLED else 502
    code = OUTCOME_UNKNOWN if entry and entry.first_sent_at is not None else "UPSTREAM_UNAVAILABLE"
    return error(status, code, message, entry=entry, retry_after=5)


def about_write(outcome: Outcome) -> web.Response:
    """Never a 2xx unless the entry is confirmed, and so never 202: callers take any 2xx for stored."""
    entry, answer = outcome.entry, outcome.answer
    if answer:
        headers = end_to_end(
            answer.headers, without=("content-length", "outbox-id", "outbox-state", "outbox-cause-code")
        )
        return web.Response(
            status=answer.status, headers=(*headers, *_entry_headers(entry)), body=answer.body
        )
    if entry.state is State.REJECTED and entry.if_absent:
        return error(412, "PRECONDITION_FAILED", f"not written: {entry.cause}", entry=entry)
    if entry.cause_code is Code.NOT_CARRIED_OUT:
        return not_carried_out(str(entry.cause), THROTTLED if outcome.throttled else None, entry)
    if entry.cause_code is Code.OBSOLETE:
        return error(404, "NOT_FOUND", f"not written: {entry.cause}", entry=entry)
    if outcome.looped:
        return proxy_loop(entry)
    onward = "it will wait" if entry.cause_code is Code.PAUSED else "the proxy goes on delivering it"
    if entry.removes:
        onward = "it may or may not take effect; send it again to learn which"
    fate = onward if entry.is_open else f"it is {entry.state}"
    return error(
        429 if outcome.throttled else 503,
        "WRITE_UNCONFIRMED",
        f"the write is recorded as entry {entry.id} but not confirmed, and {fate}: {entry.cause}",
        entry=entry,
        retry_after=outcome.retry_after,
    )


def _entry_headers(entry: Entry) -> Headers:
    code = (("Outbox-Cause-Code", entry.cause_code.value),) if entry.cause_code else ()
    return (("Outbox-Id", str(entry.id)), ("Outbox-State", entry.state.value), *code)
