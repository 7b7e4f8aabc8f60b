"""The ways to spell a write, in REST and MCP, behind one face. The courier knows no more of either."""

from collections.abc import Callable, Iterable
from typing import NamedTuple, Protocol

from proxy.duckbrain import changes
from proxy.duckbrain.records import Record
from proxy.duckbrain.remember import addressed_call, as_remembered, parse_remember, ruling_on_remember
from proxy.duckbrain.replies import Reply, Ruling, ruling_on_post
from proxy.duckbrain.rpc import is_mcp
from proxy.duckbrain.write import Sending, Write, parse_write, write_target


class Parse(Protocol):
    def __call__(
        self, target: str, headers: Iterable[tuple[str, str]], body: bytes, *, max_body: int, guard: bool
    ) -> Write: ...


class Dialect(NamedTuple):
    # Reads and guards a request. Raises `Refusal`.
    parse: Parse
    rule_on: Callable[[Reply, Write], Ruling]
    # The answer for a record, in this namespace, whose own reply never arrived.
    adopted: Callable[[Record, Write, str], Reply]
    # The request that writes the same record anew, bound to this namespace whether or not it named one.
    addressed: Callable[[Sending, Write, str], Sending]
    # For a caller whose write names no namespace.
    advice: str
    method: str = "POST"
    # Whether this refusal can come after a part of the write has been made.
    may_refuse_late: Callable[[Reply], bool] = lambda _: False


def _as_created(record: Record, write: Write, _namespace: str) -> Reply:
    return Reply(201, changes.REST_JSON, record.as_created(write))


def _addressed_post(sending: Sending, _write: Write, namespace: str) -> Sending:
    _, headers, body = sending
    of_the_body = tuple(pair for pair in headers if pair[0].lower().startswith("content-"))
    return write_target(namespace), of_the_body, body


REST = Dialect(
    parse_write,
    ruling_on_post,
    _as_created,
    _addressed_post,
    "no namespace in the query, so DuckBrain chooses one; add ?namespace=NAME",
)
MCP = Dialect(
    parse_remember,
    ruling_on_remember,
    as_remembered,
    addressed_call,
    "no namespace among the arguments, so DuckBrain takes the active one; name one",
)


def _addressed_put(_sending: Sending, write: Write, namespace: str) -> Sending:
    return changes.as_post(write, namespace)


PUT = REST._replace(
    parse=changes.parse_put,
    rule_on=changes.ruling_on_put,
    adopted=changes.as_updated,
    addressed=_addressed_put,
    method="PUT",
    may_refuse_late=changes.may_follow_the_tombstone,
)
DELETE = REST._replace(
    parse=changes.parse_delete, rule_on=changes.ruling_on_delete, adopted=changes.as_deleted, method="DELETE"
)
FORGET = MCP._replace(
    parse=changes.parse_forget, rule_on=changes.ruling_on_forget, adopted=changes.as_forgotten
)


def dialect_of(target: str, operation: str = "create") -> Dialect:
    if is_mcp("POST", target.partition("?")[0]):
        return FORGET if operation == "remove" else MCP
    return {"replace": PUT, "remove": DELETE}.get(operation, REST)
