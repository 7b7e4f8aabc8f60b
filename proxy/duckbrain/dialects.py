"""The ways to spell a write, in REST and MCP, behind one face. The courier knows no more of either."""

from collections.abc import Callable, Iterable
from typing import NamedTuple, Protocol

from proxy.duckbrain import changes
from proxy.duckbrain.records import Record
from proxy.duckbrain.remember import as_remembered, parse_remember, ruling_on_remember
from proxy.duckbrain.replies import Reply, Ruling, ruling_on_post
from proxy.duckbrain.rpc import is_mcp
from proxy.duckbrain.write import Write, parse_write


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
    # For a caller whose write names no namespace.
    advice: str
    method: str = "POST"
    # Whether this refusal can come after a part of the write has been made.
    may_refuse_late: Callable[[Reply], bool] = lambda _: False


def _as_created(record: Record, write: Write, _namespace: str) -> Reply:
    return Reply(201, changes.REST_JSON, record.as_created(write))


REST = Dialect(
    parse_write,
    ruling_on_post,
    _as_created,
    "no namespace in the query, so DuckBrain chooses one; add ?namespace=NAME",
)
MCP = Dialect(
    parse_remember,
    ruling_on_remember,
    as_remembered,
    "no namespace among the arguments, so DuckBrain takes the active one; name one",
)


PUT = REST._replace(
    parse=changes.parse_put,
    rule_on=changes.ruling_on_put,
    adopted=changes.as_updated,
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
