"""Decides whether a request is a new write or the repeat of one, and records it, in one transaction.

Callers retry without an idempotency key, yet writing the same value twice is legitimate. What tells the
two apart is a *retry token*: the trace of an identical request that was never answered with success.

A caller that spools sends v1, v2 and v3 in an outage, and again in that order on every cycle. Another really
means A, B, A. Nothing tells them apart, so the same rules hold for both, the weightiest first:

1. When a caller gets a success, its value is the key's newest.
2. Once a key has nothing open, its newest record is the value last asked for.
3. A spooling caller stores what it would have stored without the proxy.

So when an entry that was repeated is confirmed, the rest of its key is *deferred* for a cycle, and the
caller's own replay releases those entries one by one. A repeat that is answered ahead of them leaves a
*rewrite* of its value at the back of the queue, in case the replay stops there. The next value that is
confirmed in this way withdraws it. Any other write to the key ends the wait.
"""

import hashlib
import json
from typing import NamedTuple

from outbox.edits import Edits
from outbox.entry import Cause, Code, Entry, Move, Operation, Request, State
from outbox.records import BACKFILL, Expected, Verdict
from outbox.retention import check_room
from outbox.sealing import Sealer
from proxy.duckbrain.parsed import ParsedWrite
from proxy.duckbrain.write import Refusal, Write
from proxy.engine.interface import WriteOptions

RETRY_TOKEN_LIFE = 24 * 3600.0
# A little over the five minutes between two replays of h3's scheduler.
REPLAY_WAIT = 360.0
# The origin of a rewrite, and the line of history for a deferral that ends early.
REPLAY, RELEASE = "replay", "release"
_WAITING = Cause(Code.WAITING, "waiting for its turn")
_DEFERRED = Cause(
    Code.DEFERRED, "waiting up to six minutes for its caller to repeat its failed writes in order"
)


class Admitted(NamedTuple):
    entry: Entry
    # This request's own retry token, dropped if it is answered with success.
    retry_token: int
    is_repeat: bool
    paused: bool = False
    # It is a new entry, and no other holds it up.
    is_head: bool = False


class Doubt(NamedTuple):
    """The request repeats this confirmed entry, if its record is still the key's newest."""

    entry: Entry


class Checked(NamedTuple):
    """What a fresh read said of a `Doubt`. `is_newest` is None if that is left open."""

    entry: Entry
    is_newest: bool | None
    # Whether its record is served at all. None if no read could be made.
    is_served: bool | None = None


def draft_of(parsed: ParsedWrite, options: WriteOptions, sealer: Sealer | None, *, at: float) -> Entry:
    """The entry that this would be as a new write. Only a credential needs `sealer`."""
    assert sealer or not options.credential
    write, credential = parsed.write, options.credential
    credential_id = sealer.identify(credential) if sealer else b""
    fingerprint = _fingerprint(write, credential_id, if_absent=options.if_absent)
    tick_keys = [write.key] if options.tick_keys is None else list(options.tick_keys)
    return Entry(
        State.PENDING,
        write.namespace,
        write.key,
        created_at=at,
        updated_at=at,
        origin=options.origin,
        body_namespace=write.body_namespace,
        fingerprint=fingerprint,
        credential_id=credential_id,
        sealed=sealer.seal(credential, context=fingerprint, target=parsed.request.target) if sealer else None,
        idempotency=_digest([options.idempotency_key], b"") if options.idempotency_key else None,
        if_absent=options.if_absent,
        max_attempts=options.max_attempts,
        operation=Operation(write.operation),
        target_id=write.target_id or None,
        call_id=_digest([options.call_id], fingerprint)[:16] if options.call_id else None,
        tick_keys=json.dumps(tick_keys) if options.origin == BACKFILL else None,
    )


def _fingerprint(write: Write, credential_id: bytes, *, if_absent: bool) -> bytes:
    # The inflated body, since gzip stamps the time into each copy.
    return _digest([write.namespace, credential_id.hex(), if_absent], write.identity or write.plain)


def _digest(head: list[object], rest: bytes) -> bytes:
    return hashlib.sha256(json.dumps(head).encode() + rest).digest()


def admit(
    edits: Edits,
    draft: Entry,
    request: Request,
    *,
    may_send: bool,
    checked: Checked | None = None,
    is_down: bool = False,
) -> Admitted | Doubt:
    """With `may_send`, the caller can POST at once, so a free key's entry is recorded as sent.

    Raises `Refusal`, or `Full` if a new entry is needed and there is no room.
    """
    at, earlier = draft.created_at, _earlier(edits, draft)
    if earlier and draft.idempotency and (record := _record_now(edits, earlier)):
        return _write_again(edits, draft, request, record, may_send=may_send)
    if earlier and draft.idempotency:
        is_parked = earlier.state is State.PARKED
        return _join(edits, (is_parked and _rejoin(edits, earlier, at=at)) or earlier, at=at)
    if sent_before := draft.call_id and edits.with_call_id(draft.call_id):
        if sent_before.state is State.CONFIRMED and checked is None:
            return Doubt(sent_before)
        # Whatever has been written to its key since, but a record that is gone is no success.
        if sent_before.state is not State.PARKED and not (checked and checked.is_served is False):
            return _join(edits, sent_before, at=at)
    if earlier is None:
        latest = edits.latest(*_queue(draft)) if draft.credential_id else None
        if latest and _has_new_credential(edits, latest, draft, request):
            return _join(edits, _lend_credential(edits, latest, draft, at=at), at=at)
        return enter(edits, draft, request, may_send=may_send, is_up=not is_down)

    if earlier.state is not State.CONFIRMED and edits.is_in_doubt(earlier):
        # An entry from a backup may park, or adopt a record that is no longer the newest.
        return enter(edits, draft._replace(repeat_of=earlier.id), request, is_up=not is_down)

    if checked and checked.entry != earlier:
        checked = None
    has_open = edits.has_open(*_queue(earlier))
    goes_ahead = has_open and not (is_down or draft.if_absent) and _may_go_ahead(edits, earlier, at=at)
    if earlier.state is State.CONFIRMED and checked is None and (goes_ahead or not has_open):
        return Doubt(earlier)
    if goes_ahead and (earlier.is_open or (checked and checked.is_newest)):
        _leave_rewrite(edits, earlier, draft, request)
        return _join(edits, earlier, at=at)
    if has_open:
        _withdraw(edits, [each for each in _rewrites(edits, earlier) if each.repeat_of == earlier.id], at=at)

    if earlier.state is not State.CONFIRMED:
        if joined := _rejoin(edits, earlier, at=at):
            return _join(edits, joined, at=at)
        # If it has parked, its rewrite may have stored the value in its place.
        earlier = edits.rewrite_of(earlier, origin=REPLAY) or earlier
        asks_again = earlier.may_be_upstream or earlier.state is State.CONFIRMED
    elif has_open:
        asks_again = True  # A, B, A must end at A, but the B that is on its way may never land
    elif checked and checked.is_newest and not edits.is_overtaken(earlier):  # as it may be since the read
        return _join(edits, earlier, at=at)
    else:  # without an answer, neither dropping the write nor sending it is safe
        asks_again = not checked or checked.is_newest is not False
    # One that asks again does so in its turn: it adopts the earlier one's record if that is still the newest.
    draft = draft._replace(repeat_of=earlier.id if asks_again else None)
    return enter(edits, draft, request, may_send=may_send, is_up=not is_down)


def _record_now(edits: Edits, earlier: Entry) -> Expected | None:
    """If a confirmed entry's record is known to be missing: that, or the one that stands in for it."""
    records = edits.records
    record = records.of_entry(earlier) if earlier.state is State.CONFIRMED else None
    if not record or not (record.restored_as or record.verdict not in (None, Verdict.STALE)):
        return None
    while stand_in := record.restored_as and records.with_memory_id(record.namespace, record.restored_as):
        record = stand_in
    return None if record.deleted_at else record


def _write_again(
    edits: Edits, draft: Entry, request: Request, record: Expected, *, may_send: bool
) -> Admitted:
    """The old answer would be a false success. The new entry stands in for the record, so none is doubled."""
    records = edits.records
    # A repeat asks for nothing new, so it must neither undo a deletion nor bury a later value.
    if record.verdict in (Verdict.UNCLEAR, Verdict.WRITTEN_OFF):
        raise _gone(record, "somebody may have deleted it")
    if records.has_later(record.namespace, record.key, record.stored_at) or records.unfinished_after(record):
        raise _gone(record, "its key has had a later write")
    if record.verdict != Verdict.LOST:
        return enter(edits, draft._replace(repeat_of=record.entry_id), request)
    rewrite = edits.entry(record.rewrite_id or 0)
    if rewrite and rewrite.state not in (State.REJECTED, State.DISCARDED):
        return enter(edits, draft._replace(repeat_of=rewrite.id), request)
    entered = enter(edits, draft._replace(restores=record.entry_id), request, may_send=may_send)
    records.link_rewrite(record, entered.entry)
    return entered


def _gone(record: Expected, why: str) -> Refusal:
    what = "DuckBrain no longer serves the record that this Idempotency-Key wrote"
    refusal = Refusal(409, "RECORD_GONE", f"{what}, and {why}. To write it anew, use another key")
    refusal.key, refusal.namespace = record.key, record.namespace
    return refusal


def join_change(edits: Edits, draft: Entry, *, even_confirmed: bool) -> Admitted | None:
    """The entry that a replace or a remove repeats, if there is one. A record can be changed only once.

    Raises `Refusal`.
    """
    at, earlier = draft.created_at, _earlier(edits, draft)
    if earlier is None or not (even_confirmed or draft.idempotency or earlier.state is not State.CONFIRMED):
        return None
    if earlier.state is State.PARKED:
        earlier = edits.move(earlier, Move.RETRY, at=at, cause=earlier.cause)
    may_move = earlier.state is State.PENDING and (earlier.halfway or earlier.first_sent_at is None)
    if may_move and not edits.is_latest(earlier):
        earlier = edits.requeue(earlier, at=at)
    return _join(edits, earlier, at=at)


def enter(
    edits: Edits,
    draft: Entry,
    request: Request,
    *,
    may_send: bool = False,
    original: bytes = b"",
    is_up: bool = False,
) -> Admitted:
    """Record a new entry. Raises `Full`."""
    at, paused = draft.created_at, edits.is_paused()
    check_room(edits, request.size + len(original), draft.credential_id)
    is_head = not edits.has_open(*_queue(draft))
    if not is_head:
        _release(edits, draft, at=at)
    if may_send and is_head and not (paused or draft.if_absent or draft.repeat_of):
        draft = draft.after(Move.SEND, at=at)
    entry = edits.record(draft, request, original)
    if entry.target_id:  # a rewrite must not bring back what this removes, and will look for that record
        for rewrite in _rewrites(edits, entry):
            if (repeated := edits.entry(rewrite.repeat_of or 0)) and repeated.memory_id == entry.target_id:
                edits.requeue(rewrite, at=at)
    if entry.state is State.PENDING and is_up and not (paused or edits.is_accepted(entry.credential_id)):
        # A caller with an unverified credential can fill the queue, so the diagnosis must tell this wait from
        # one for DuckBrain's return.
        edits.note(entry, "wait", at=at, cause=_WAITING)
    return Admitted(entry, edits.add_retry_token(entry, at=at), entry.repeat_of is not None, paused, is_head)


def _queue(entry: Entry) -> tuple[str, str]:
    return entry.namespace, entry.key


def _earlier(edits: Edits, draft: Entry) -> Entry | None:
    if not draft.idempotency:
        return edits.with_retry_token(draft.fingerprint, since=draft.created_at - RETRY_TOKEN_LIFE)
    earlier = edits.with_idempotency(draft.idempotency, draft.credential_id)
    if earlier and earlier.fingerprint != draft.fingerprint:
        why = f"this Idempotency-Key was used for another write (entry {earlier.id})"
        raise Refusal(422, "IDEMPOTENCY_KEY_REUSED", why)
    return earlier


def _join(edits: Edits, earlier: Entry, *, at: float) -> Admitted:
    if earlier.is_open and _release(edits, earlier, at=at):
        earlier = edits.entry(earlier.id) or earlier
    edits.note(earlier, "repeat", at=at)
    return Admitted(earlier, edits.add_retry_token(earlier, at=at), True, edits.is_paused())


def _rejoin(edits: Edits, earlier: Entry, *, at: float) -> Entry | None:
    """The unfinished entry, made ready to stand for its repeat, or None if it cannot."""
    if earlier.state is State.PARKED:
        # Its record may be upstream. A key that can write but not read parks every write so, and taking
        # each retry for a new write would add a copy each time.
        may_be_upstream = earlier.may_be_upstream or earlier.repeat_of is not None
        if may_be_upstream and edits.is_latest(earlier):
            return edits.move(earlier, Move.RETRY, at=at, cause=earlier.cause)
        return None
    if edits.is_latest(earlier):
        return earlier
    if earlier.state is not State.PENDING:
        return None
    _release(edits, earlier, at=at)
    return edits.requeue(edits.entry(earlier.id) or earlier, at=at)


# A repeat with a new credential


def resume_with_repeat(edits: Edits, denied: Entry, *, at: float) -> Entry:
    """For the transaction that parks an entry after a denied read. Its repeat may be queued already."""
    for head in edits.heads(*_queue(denied)):
        if head.first_sent_at is None and _has_new_credential(edits, denied, head, edits.request(head.id)):
            edits.revise(head, head._replace(repeat_of=denied.id))
            return _lend_credential(edits, denied, head, at=at)
    return denied


def _has_new_credential(edits: Edits, earlier: Entry, later: Entry, request: Request) -> bool:
    """Whether `later` repeats a write whose credential stopped working between its send and its read-back."""
    return (
        earlier.cause_code is Code.READ_DENIED
        and earlier.state is State.PARKED
        and earlier.may_be_upstream
        and earlier.operation is later.operation is Operation.CREATE
        and earlier.credential_id != later.credential_id
        and later.idempotency in (None, earlier.idempotency)
        and edits.clock().age(earlier, later.created_at) < RETRY_TOKEN_LIFE
        and earlier.fingerprint
        == _fingerprint(ParsedWrite.of(request).write, earlier.credential_id, if_absent=later.if_absent)
    )


def _lend_credential(edits: Edits, denied: Entry, repeat: Entry, *, at: float) -> Entry:
    """The entry goes on as if it had come with the repeat's credential."""
    resumed = edits.move(denied, Move.RETRY, at=at, cause=Cause(Code.OTHER, "with a repeat's credential"))
    lent = resumed._replace(
        fingerprint=repeat.fingerprint, credential_id=repeat.credential_id, sealed=repeat.sealed, cause=None
    )
    return edits.revise(resumed, lent)


# A replayed spool


def defer_rest(edits: Edits, confirmed: Entry, *, at: float) -> None:
    """For the transaction that confirms an entry. Its caller may ask again, and must find it the newest."""
    asked_at = edits.last_repeated(confirmed)
    if asked_at is None or confirmed.operation is not Operation.CREATE or confirmed.idempotency:
        return
    _withdraw_outdated(edits, confirmed, at=at)
    # Counted from the request, so that the waits of a key's entries don't add up if its caller has gone.
    _defer(edits, confirmed, until=min(asked_at, at) + REPLAY_WAIT, at=at)


def _may_go_ahead(edits: Edits, repeated: Entry, *, at: float) -> bool:
    """Whether a repeat can be answered with this entry's record, while the key's later entries wait."""
    heads = edits.heads(*_queue(repeated))
    is_deferred = any(head.cause_code is Code.DEFERRED for head in heads)
    if repeated.state is State.CONFIRMED:
        is_next = is_deferred and not edits.is_overtaken(repeated)
    else:
        is_expected = is_deferred or edits.last_repeated(repeated) is not None
        is_next = is_expected and repeated in heads and not edits.is_latest(repeated)
    return is_next and edits.others_can_wait(repeated, since=at - REPLAY_WAIT)


def _leave_rewrite(edits: Edits, repeated: Entry, draft: Entry, request: Request) -> None:
    at = draft.created_at
    own = [each for each in _rewrites(edits, repeated) if each.repeat_of == repeated.id]
    if own and edits.is_latest(own[-1]):
        return  # a value that is posted on every cycle must not defer the rest for ever
    _withdraw(edits, own, at=at)
    edits.record(draft._replace(origin=REPLAY, repeat_of=repeated.id, call_id=None), request)
    if repeated.state is State.CONFIRMED:
        _withdraw_outdated(edits, repeated, at=at)
        _defer(edits, repeated, until=at + REPLAY_WAIT, at=at)


def _rewrites(edits: Edits, entry: Entry) -> list[Entry]:
    return edits.unsent(entry, origin=REPLAY)


def _withdraw_outdated(edits: Edits, confirmed: Entry, *, at: float) -> None:
    """The rewrites of values that were asked for before this one, and its own if nothing else is ahead."""
    rewrites = _rewrites(edits, confirmed)
    for place, own in enumerate(rewrites):
        if own.repeat_of == confirmed.id:
            _withdraw(edits, rewrites[:place], at=at)
            _withdraw(edits, [own] if edits.is_head(own) else [], at=at)
            return


def _withdraw(edits: Edits, rewrites: list[Entry], *, at: float) -> None:
    """No caller was told of a rewrite, and its body is that of the entry which it repeats."""
    for rewrite in rewrites:
        edits.delete([edits.move(rewrite, Move.DISCARD, at=at, cause=_DEFERRED).id])


def _defer(edits: Edits, confirmed: Entry, *, until: float, at: float) -> None:
    if until > at and edits.others_can_wait(confirmed, since=at - REPLAY_WAIT):
        for head in edits.heads(*_queue(confirmed)):
            if head.fingerprint != confirmed.fingerprint:  # the same value would only adopt that record
                edits.explain(edits.revise(head, head._replace(due_at=until)), _DEFERRED, at=at)


def _release(edits: Edits, entry: Entry, *, at: float) -> bool:
    """Gives whether an entry of this one's key had been deferred."""
    deferred = [head for head in edits.heads(*_queue(entry)) if head.cause_code is Code.DEFERRED]
    for head in deferred:
        edits.note(edits.revise(head, head._replace(due_at=None, cause=None)), RELEASE, at=at)
    return bool(deferred)
