"""The proxy's own answers. Errors have DuckBrain's shape, so that callers need no second parser."""

import json
import math
from collections.abc import Mapping

from aiohttp import web

from outbox.entry import Entry, Headers
from outbox.states import State
from proxy.delivery.holds import PAUSED
from proxy.delivery.submission import Outcome
from proxy.server.headers import end_to_end


def json_answer(status: int, body: Mapping[str, object]) -> web.Response:
    return web.Response(status=status, text=json.dumps(body), content_type="application/json")


class OwnError(web.Response):
    """Made by the proxy, not by DuckBrain."""

    def __init__(self, status: int, fields: Mapping[str, object]) -> None:
        super().__init__(status=status, text=json.dumps(fields), content_type="application/json")
        self.fields = fields


def error(
    status: int, code: str, message: str, *, entry: Entry | None = None, retry_after: float | None = None
) -> OwnError:
    about = {"id": None, "state": None, "cause": message}
    response = OwnError(
        status,
        {
            "error": message,
            "code": code,
            "outbox": {"id": entry.id, "state": entry.state, "cause": entry.cause} if entry else about,
        },
    )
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


def about_write(outcome: Outcome) -> web.Response:
    """Never a 2xx unless the entry is confirmed, and so never 202: callers take any 2xx for stored."""
    entry, answer = outcome.entry, outcome.answer
    if answer:
        headers = end_to_end(answer.headers, without=("content-length", "outbox-id", "outbox-state"))
        return web.Response(
            status=answer.status, headers=(*headers, *_entry_headers(entry)), body=answer.body
        )
    if entry.state is State.REJECTED and entry.if_absent:
        return error(412, "PRECONDITION_FAILED", f"not written: {entry.cause}", entry=entry)
    if outcome.looped:
        return proxy_loop(entry)
    onward = "it will wait" if entry.cause == PAUSED else "the proxy goes on delivering it"
    fate = onward if entry.is_open else f"it is {entry.state}"
    return error(
        429 if outcome.throttled else 503,
        "WRITE_UNCONFIRMED",
        f"the write is recorded as entry {entry.id} but not confirmed, and {fate}: {entry.cause}",
        entry=entry,
        retry_after=outcome.retry_after,
    )


def _entry_headers(entry: Entry) -> Headers:
    return (("Outbox-Id", str(entry.id)), ("Outbox-State", entry.state.value))
