"""What a caller is told, as plain `Reply` values, and which of its headers go further. Light to import.

What always holds:

- No answer is a 2xx unless its entry is confirmed. So none is a 202: callers take any 2xx for stored.
- The proxy's own errors have DuckBrain's shape, so that callers need no second parser.
"""

import json
import math
from collections.abc import Iterable, Mapping
from contextlib import AbstractAsyncContextManager, AsyncExitStack
from dataclasses import replace

from outbox.entry import Code, Entry, Headers, State, code_of
from outbox.files import OutboxError
from proxy.duckbrain.replies import Reply
from proxy.engine.interface import THROTTLED, NotStarted, Outcome, Refused

# The code of an error about a write that may have been carried out, or may yet be, with no open entry.
OUTCOME_UNKNOWN = "OUTCOME_UNKNOWN"

_HOP_BY_HOP = frozenset(
    "connection keep-alive proxy-authenticate proxy-authorization proxy-connection "  # noqa: SIM905
    "te trailer transfer-encoding upgrade".split()
)
# These describe a body, so they do not hold for a part of it or for one that replaces it.
OF_THE_BODY = ("content-encoding", "content-length", "content-type")
_CREDENTIALS = {name.lower(): name for name in ("Authorization", "X-API-Key")}
# A write's headers are stored in the clear, so only those go along that cannot hold a secret.
_RECORDED = {
    name.lower(): name
    for name in (
        "Accept",
        "Content-Encoding",
        "Content-Type",
        "Mcp-Method",
        "Mcp-Name",
        "MCP-Protocol-Version",
        "Traceparent",
        "User-Agent",
        "Via",
        "X-Request-Id",
    )
}


def end_to_end(headers: Iterable[tuple[str, str]], *, without: Iterable[str] = ()) -> Headers:
    """Less the hop-by-hop headers, those that `Connection` names, and the lower-case names in `without`."""
    pairs = tuple(headers)
    dropped = {*_HOP_BY_HOP, *without}
    for name, value in pairs:
        if name.lower() == "connection":
            dropped.update(map(str.strip, value.lower().split(",")))
    return tuple([pair for pair in pairs if pair[0].lower() not in dropped])


def one_spelling(headers: Headers) -> Headers:
    """Each name as it was first spelled. Given `Via` and `via`, aiohttp's client sends only the last."""
    spellings = {"via": "Via"}  # as the client spells the one that it adds
    return tuple((spellings.setdefault(name.lower(), name), value) for name, value in headers)


def _only(headers: Iterable[tuple[str, str]], names: Mapping[str, str]) -> Headers:
    """In one order and spelling, so that equal credentials have equal HMACs."""
    found = [(names[lower], value) for name, value in headers if (lower := name.lower()) in names]
    return tuple(sorted(found, key=lambda pair: pair[0].lower()))


def credential_in(headers: Iterable[tuple[str, str]]) -> Headers:
    return _only(headers, _CREDENTIALS)


def recorded_of(headers: Iterable[tuple[str, str]]) -> Headers:
    return _only(headers, _RECORDED)


def with_header(reply: Reply, name: str, value: str) -> Reply:
    return replace(reply, headers=(*reply.headers, (name, value)))


class OwnError(Reply):
    """An error that the proxy has made, and not DuckBrain."""


class Postponed(Exception):
    """Raised by `WriteOptions.vet` for a write that is not recorded, and is to be sent again later."""


def json_answer(status: int, fields: Mapping[str, object]) -> Reply:
    return Reply(status, (("Content-Type", "application/json; charset=utf-8"),), json.dumps(fields).encode())


def error(
    status: int, code: str, message: str, *, entry: Entry | None = None, retry_after: float | None = None
) -> OwnError:
    about = {
        "id": entry and entry.id,
        "state": entry and entry.state,
        "cause": entry.cause if entry else message,
    }
    plain = json_answer(status, {"error": message, "code": code, "outbox": about})
    headers = (*plain.headers, *(_entry_headers(entry) if entry else ()))
    if retry_after is not None:
        headers += (("Retry-After", str(max(math.ceil(retry_after), 1))),)
    return OwnError(status, headers, plain.body)


def outbox_unavailable(message: str) -> OwnError:
    return error(503, "OUTBOX_UNAVAILABLE", message, retry_after=5)


def unrecorded(cause: OutboxError, what: str = "write") -> OwnError:
    return outbox_unavailable(f"the {what} could not be recorded, so it was not forwarded: {cause}")


def upstream_unavailable(cause: str, status: int = 502) -> OwnError:
    return error(status, "UPSTREAM_UNAVAILABLE", cause)


def proxy_loop(entry: Entry | None = None) -> OwnError:
    message = "the proxy's upstream is the proxy itself; point --upstream at DuckBrain"
    return error(508, "PROXY_LOOP", message, entry=entry)


def refused(refusal: Refused) -> OwnError:
    return error(refusal.status, refusal.code, str(refusal), entry=refusal.entry)


async def to_write(submitted: AbstractAsyncContextManager[Outcome], until_heard: AsyncExitStack) -> Reply:
    """The answer to an `Engine.submit`, which is to reach the caller before `until_heard` ends.

    Raises `OutboxError` or `Unprotected`, as that does.
    """
    try:
        return about_write(await until_heard.enter_async_context(submitted))
    except Refused as refusal:
        return refused(refusal)
    except NotStarted as failure:
        return _not_carried_out(str(failure), failure.cause)
    except Postponed as why:
        return outbox_unavailable(str(why))


def about_write(outcome: Outcome) -> Reply:
    reply = _about_entry(outcome)
    return with_header(reply, "Outbox-Warning", outcome.warning) if outcome.warning else reply


def _about_entry(outcome: Outcome) -> Reply:
    entry, answer = outcome.entry, outcome.answer
    if answer:
        headers = end_to_end(
            answer.headers, without=("content-length", "outbox-id", "outbox-state", "outbox-cause-code")
        )
        return Reply(answer.status, (*headers, *_entry_headers(entry)), answer.body)
    if entry.state is State.REJECTED and entry.if_absent:
        return error(412, "PRECONDITION_FAILED", f"not written: {entry.cause}", entry=entry)
    if entry.cause_code is Code.NOT_CARRIED_OUT:
        return _not_carried_out(str(entry.cause), THROTTLED if outcome.throttled else None, entry)
    if entry.cause_code is Code.OBSOLETE:
        return error(404, "NOT_FOUND", f"not written: {entry.cause}", entry=entry)
    if outcome.looped:
        return proxy_loop(entry)
    onward = "it will wait" if entry.cause_code is Code.PAUSED else "the proxy goes on delivering it"
    if entry.is_change:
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


def _not_carried_out(message: str, cause: str | None, entry: Entry | None = None) -> OwnError:
    """For a replace or a remove. It fails as a request that passes through would."""
    status = 429 if code_of(cause) is Code.THROTTLED else 502
    code = OUTCOME_UNKNOWN if entry and entry.first_sent_at is not None else "UPSTREAM_UNAVAILABLE"
    return error(status, code, message, entry=entry, retry_after=5)
