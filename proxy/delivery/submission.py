"""What is handed to the courier, and what it hands back."""

import hashlib
import json
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import NamedTuple

from outbox.edits import Edits
from outbox.entry import Entry, Headers, Operation, Receipt, Request
from outbox.queries import Queries
from outbox.sealing import Sealer
from outbox.states import State
from proxy.duckbrain import changes, remember, rpc
from proxy.duckbrain.dialects import Dialect, dialect_of
from proxy.duckbrain.records import Record
from proxy.duckbrain.replies import Reply
from proxy.duckbrain.write import Write, with_namespace

# How the cause begins of a write that was to be made only if its key was free.
KEY_TAKEN = "the key already has a record"
# And of a write that the proxy itself refused. The status and the code follow.
REFUSED_HERE = "the proxy refused it"
OVERTAKEN = "a later write to its key has gone out, and this one would replace it"


class NotStarted(Exception):
    """The record to be changed could not be read, so the change has no entry and was not sent."""

    def __init__(self, cause: str) -> None:
        super().__init__(f"this request was not sent, and will not be sent later ({cause})")
        self.cause = cause


class Unprotected(Exception):
    """The change can have no entry, and is for DuckBrain alone to answer. The message is a warning."""

    # For whoever passes the change on, to be given the status of its answer. The desk sets it.
    answered: Callable[[int], Awaitable[None]]

    def __init__(self, warning: str, missing_in: Sequence[str] = ()) -> None:
        super().__init__(warning)
        # The namespaces that were read, and don't have its record.
        self.missing_in = missing_in


class Parcel(NamedTuple):
    """A write as it goes upstream, and as DuckBrain will understand it."""

    request: Request
    write: Write

    @classmethod
    def of(cls, request: Request, operation: Operation = Operation.CREATE) -> "Parcel":
        """For a recorded request. It passed the guard once, and a change of settings must not strand it."""
        return cls.guarded(request, max_body=2**31, guard=False, operation=operation)

    @classmethod
    def guarded(
        cls, request: Request, *, max_body: int, guard: bool, operation: Operation = Operation.CREATE
    ) -> "Parcel":
        """Raises `Refusal`."""
        dialect = dialect_of(request.target, operation)
        return cls(request, dialect.parse(*request, max_body=max_body, guard=guard))

    @classmethod
    def stored(cls, queries: Queries, entry: Entry) -> "Parcel":
        parcel = cls.of(queries.request(entry.id), entry.operation)
        if entry.target_id and (original := queries.original(entry.id)):
            return parcel.completed(Record(entry.target_id, entry.key, json.loads(original)), guard=False)
        return parcel

    @property
    def dialect(self) -> Dialect:
        return dialect_of(self.request.target, self.write.operation)

    def completed(self, original: Record, *, guard: bool) -> "Parcel":
        """For a change, once its record has been read. Raises `Refusal`."""
        return self._replace(write=changes.completed(self.write, original, guard=guard))

    def as_create(self, namespace: str) -> "Parcel":
        """What finishes a replace that has stopped halfway. Its caller's own headers go along."""
        return self._with_body(Request(*changes.as_post(self.write, namespace)))

    def in_namespace(self, namespace: str) -> "Parcel":
        """For a write that names none. Only MCP has to have it in the body."""
        target, headers, body = self.request
        if self.write.follows_active:
            call = rpc.as_body(remember.in_namespace(self.write.text, namespace))
            return self._with_body(Request(target, changes.REST_JSON, call))
        return Parcel.of(Request(with_namespace(target, namespace), headers, body))

    def _with_body(self, post: Request) -> "Parcel":
        others = (pair for pair in self.request.headers if not pair[0].lower().startswith("content-"))
        return Parcel.of(post._replace(headers=(*post.headers, *others)))


@dataclass(frozen=True, kw_only=True)
class Submission:
    parcel: Parcel
    credential: Headers = field(default=(), repr=False)
    idempotency_key: str | None = None
    # Write only if the key has no live record.
    if_absent: bool = False
    origin: str = "caller"
    # In place of the policy's.
    max_attempts: int | None = None
    # Until when its caller waits, if that is to be known to a driver in another process.
    awaited_until: float | None = None
    # Marks every sending of one call. Unlike an idempotency key, a fresh one can still be a repeat.
    call_id: str | None = None
    # For a backfill: the keys under which the outbox must hold no real narration.
    tick_keys: Sequence[str] | None = None
    # Surrounds its admission in the transaction, and may refuse it there. `guard.py` sets it.
    check: Callable[[Edits], AbstractContextManager[object]] = field(default=nullcontext, repr=False)

    def draft(self, sealer: Sealer | None, *, at: float) -> Entry:
        """The entry that this would be as a new write. Only a credential needs `sealer`."""
        assert sealer or not self.credential
        write, target = self.parcel.write, self.parcel.request.target
        credential_id = sealer.identify(self.credential) if sealer else b""
        fingerprint = fingerprint_of(write, credential_id, if_absent=self.if_absent)
        return Entry(
            State.PENDING,
            write.namespace,
            write.key,
            created_at=at,
            updated_at=at,
            origin=self.origin,
            body_namespace=write.body_namespace,
            fingerprint=fingerprint,
            credential_id=credential_id,
            sealed=sealer.seal(self.credential, context=fingerprint, target=target) if sealer else None,
            idempotency=_digest([self.idempotency_key], b"") if self.idempotency_key else None,
            if_absent=self.if_absent,
            max_attempts=self.max_attempts,
            operation=Operation(write.operation),
            target_id=write.target_id or None,
            call_id=_digest([self.call_id], fingerprint)[:16] if self.call_id else None,
            tick_keys=None if self.tick_keys is None else json.dumps(list(self.tick_keys)),
        )


def fingerprint_of(write: Write, credential_id: bytes, *, if_absent: bool) -> bytes:
    # The inflated body, since gzip stamps the time into each copy.
    return _digest([write.namespace, credential_id.hex(), if_absent], write.identity or write.plain)


def _digest(head: list[object], rest: bytes) -> bytes:
    return hashlib.sha256(json.dumps(head).encode() + rest).digest()


class Outcome(NamedTuple):
    """Where a write stands when its caller is answered."""

    entry: Entry
    # DuckBrain's answer, if the entry is confirmed or DuckBrain refused it.
    answer: Receipt | None = None
    # The rest is for an entry that is not finished.
    throttled: bool = False
    looped: bool = False
    retry_after: float = 5.0


def receipt_of(reply: Reply) -> Receipt:
    """DuckBrain's answer, less the headers that would be untrue later or are a credential."""
    kept = tuple(pair for pair in reply.headers if pair[0].lower() not in ("date", "set-cookie"))
    return Receipt(reply.status, kept, reply.body)
