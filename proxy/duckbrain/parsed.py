"""A write in any of its spellings, by REST or by MCP, behind one face. The engine knows no more of either."""

import json
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import NamedTuple, Protocol

from outbox.entry import Entry, Operation, Request
from outbox.queries import Queries
from outbox.targets import harmless
from proxy.duckbrain import changes, remember, rpc
from proxy.duckbrain.remember import as_remembered, parse_remember, ruling_on_remember
from proxy.duckbrain.replies import Record, Reply, Ruling, ruling_on_post
from proxy.duckbrain.rpc import is_mcp
from proxy.duckbrain.write import Refusal, Write, parse_write, query_namespaces, with_namespace
from proxy.text import well_formed

# A body that is refused for its size is still read this far, for its key.
_MOST_INFLATED = 2**20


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


class ParsedWrite(NamedTuple):
    """A write as it goes upstream, and as DuckBrain will understand it."""

    request: Request
    write: Write

    @classmethod
    def of(cls, request: Request, operation: Operation = Operation.CREATE) -> "ParsedWrite":
        """For a recorded request. It passed the guard once, and a change of settings must not strand it."""
        return cls.guarded(request, max_body=2**31, guard=False, operation=operation)

    @classmethod
    def guarded(
        cls, request: Request, *, max_body: int, guard: bool, operation: Operation = Operation.CREATE
    ) -> "ParsedWrite":
        """Raises `Refusal`."""
        dialect = dialect_of(request.target, operation)
        try:
            return cls(request, dialect.parse(*request, max_body=max_body, guard=guard))
        except Refusal as refusal:
            if operation is Operation.CREATE:
                name_refused(refusal, request)
            raise

    @classmethod
    def stored(cls, queries: Queries, entry: Entry) -> "ParsedWrite":
        parsed = cls.of(queries.request(entry.id), entry.operation)
        if entry.target_id and (original := queries.original(entry.id)):
            return parsed.completed(Record(entry.target_id, entry.key, json.loads(original)), guard=False)
        return parsed

    @property
    def dialect(self) -> Dialect:
        return dialect_of(self.request.target, self.write.operation)

    def completed(self, original: Record, *, guard: bool) -> "ParsedWrite":
        """For a change, once its record has been read. Raises `Refusal`."""
        return self._replace(write=changes.completed(self.write, original, guard=guard))

    def as_create(self, namespace: str) -> "ParsedWrite":
        """What finishes a replace that has stopped halfway. Its caller's own headers go along."""
        return self._with_body(changes.as_post(self.write, namespace))

    def in_namespace(self, namespace: str) -> "ParsedWrite":
        """For a write that names none. Only MCP has to have it in the body."""
        target, headers, body = self.request
        if self.write.follows_active:
            call = rpc.as_body(remember.in_namespace(self.write.text, namespace))
            return self._with_body(Request(target, changes.REST_JSON, call))
        return ParsedWrite.of(Request(with_namespace(target, namespace), headers, body))

    def _with_body(self, post: Request) -> "ParsedWrite":
        others = (pair for pair in self.request.headers if not pair[0].lower().startswith("content-"))
        return ParsedWrite.of(post._replace(headers=(*post.headers, *others)))


def name_refused(refusal: Refusal, request: Request) -> None:
    """Give a refused create the key and the namespace that its body shows, so that its entry can be found."""
    target, headers, body = request
    with suppress(Refusal):
        messages = rpc.open_envelope(headers, body, limit=max(len(body), _MOST_INFLATED)).messages
        if is_mcp("POST", target.partition("?")[0]):
            fields = next((each.arguments for each in messages if each.calls(remember.TOOL)), {})
        else:
            fields = messages[0].fields if len(messages) == 1 else {}
            if in_query := next(iter(query_namespaces(harmless(target))), ""):
                fields["namespace"] = in_query
        refusal.key, refusal.namespace = (
            well_formed(each) if isinstance(each, str) else ""
            for each in map(fields.get, ("key", "namespace"))
        )
