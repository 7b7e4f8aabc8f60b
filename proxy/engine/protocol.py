"""What to do next about one entry. These are pure decisions, with no I/O, clock or randomness of their own.

    decide(view, event) -> (view, action)

The worker carries the action out, and comes back with the event that it led to. After a commit or a wait,
that event is `Due`. These are the usual way, and the way when the reply is lost:

    Due -> Send -> Replied -> Commit(accept) -> Due -> ReadBack -> Served -> Commit(confirm) -> Due -> Done
    Due -> Send -> Unanswered -> Due -> LookUp -> LookedUp -> Commit(adopt) -> Due -> Done

A *read-back* asks for the id that DuckBrain gave, and can only confirm. A *lookup* lists the whole key, so it
needs no id, and its miss is evidence. A commit makes *moves* between states (`outbox/entry.py` has them all):

    PENDING  -send->       UNKNOWN     it may have gone out, and nothing more is known
    UNKNOWN  -accept->     POSTED      DuckBrain has given an id, which is yet to be read back
    POSTED   -confirm->    CONFIRMED
    UNKNOWN  -adopt->      CONFIRMED   a lookup has found its record
    UNKNOWN  -turn_back->  PENDING     it certainly stored nothing
    either   -miss->       PENDING     from UNKNOWN or POSTED: its record is proved absent

What always holds:

- An entry is confirmed only after DuckBrain has served its record.
- Nothing is sent again without a *proof of absence*, since DuckBrain stores a second record for a second
  send, and reports a failed read as "not found". The proof is two lookups that miss, in a namespace that
  could be read, with time for a late POST to land between them and no failed read. The resend looks up once
  more.
- If the reply was lost and a lookup shows a record with the write's content, the entry *adopts* that record.
  It goes by content and time, since a marker attribute of ours could make an August namespace unreadable.
- An entry that cannot go on is *parked* for an operator. It is *rejected* only if its caller is told so, or
  if nothing is lost by it.

A *create* (POST) has happened when its record is served, a *remove* (DELETE) when its target no longer is,
and a *replace* (PUT) when both hold. The last two are sent only while their caller could still be waiting.
DuckBrain replaces in two steps, the removal first. A replace that is proved to have stopped *halfway* goes on
as a create, however long that takes, since the memory is lost otherwise.

If the outbox was put back from a backup, absence is not enough: the entry may have landed after the backup
was made, and been deleted since. It is sent only if DuckBrain has never had a record under its key, and else
parks.
"""

from collections.abc import Container
from dataclasses import dataclass, replace
from enum import Enum, auto
from random import Random
from typing import NamedTuple

from outbox.entry import Cause, Code, Entry, Move, Operation, Receipt, State, code_of
from proxy.duckbrain.reads import Lookup, Namespaces
from proxy.duckbrain.replies import CLOCK_SLACK, Meaning, Record
from proxy.duckbrain.write import Write
from proxy.engine.interface import Policy
from proxy.tasks import backoff

LONGEST_BACKOFF = 600.0
# Once DuckBrain has answered a POST it is done with it, and only its file cache can lag.
SETTLE_AFTER_REPLY = 1.0
_VALUE = ("domain", "content", "attributes", "valid_from", "valid_until")


_FROM_BACKUP = Cause(
    Code.FROM_BACKUP,
    "it comes from a backup and its record is not served; it may have been deleted or replaced since",
)
_UNSEEN = Cause(
    Code.UNREADABLE,
    "DuckBrain did not answer it and now serves no record, so the namespace is either empty or unreadable; "
    "repeat or retry it once a record is served",
)
_DELETED = Cause(Code.REMOVED, "its record was deleted before it could be read back, as the store shows")
OVERTAKEN = "a later write to its key has gone out, and this one would replace it"
_MAY_LAND = "a request that went out without a clear answer may still take effect"
# What can have held up a lookup, and so is over once one has been made.
_BEFORE_A_LOOKUP = (None, Code.PAUSED, Code.THROTTLED, Code.UNREACHABLE, Code.UNREADABLE, Code.READ_FAILED)

# Events


class Due(NamedTuple):
    """It is time for the entry's next step."""

    entry: Entry
    now: float
    # No earlier entry of its key is open.
    is_head: bool = True
    # Someone else has changed it, so what was learnt about it no longer holds.
    is_changed: bool = False
    # It was recorded as sent, and that send is yet to be made.
    has_permit: bool = False
    # The seconds in which a replace or a remove may still be sent.
    time_to_start: float = 0.0


class Replied(NamedTuple):
    meaning: Meaning
    status: int
    # The reply as a cause, unless it accepts the write.
    cause: Cause
    answer: Receipt
    memory_id: str | None = None
    namespace: str | None = None
    # A caller is waiting, and would be given the answer.
    is_heard: bool = False
    # DuckBrain itself replied, and not a gateway that gave up on it.
    is_final: bool = True
    # A replace can meet this refusal after its first step.
    may_be_late: bool = False


class Unanswered(NamedTuple):
    cause: Cause
    was_sent: bool


class Served(NamedTuple):
    """A read-back. It can only confirm: finding no record does not prove absence."""

    record: Record | None
    write: Write


class LookedUp(NamedTuple):
    """A whole listing of the key, in a namespace that was readable or empty, and what the outbox adds."""

    namespace: str
    write: Write
    # The record that the entry's send made.
    own: Record | None = None
    # The key's newest record, if that holds what the entry which this one repeats has written.
    repeated: Record | None = None
    # The id of any live record under the key, unless the entry is a rewrite, which `obsolete` is for.
    taken_by: str | None = None
    # Why a rewrite must no longer be made.
    obsolete: str | None = None
    # A later entry of the key is, or may be, upstream.
    is_overtaken: bool = False
    # The target of a replace or a remove, while it is served, and whether August may hide its tombstone.
    target: Record | None = None
    is_target_old: bool = False
    # Another request has removed that target, or the record of a create.
    is_removed: bool = False
    # The record that the entry's send made has a tombstone in the store, or a caller has removed a PUT's.
    is_deleted: bool = False
    # It comes from a backup, and its key has or may have had a record.
    may_have_landed: bool = False
    # The namespace passes for empty, and may be unreadable instead.
    may_be_blind: bool = False


class Unseen(NamedTuple):
    """A lookup for an entry from a backup met a namespace that serves nothing, as after its last deletion."""

    why: str


class Blocked(NamedTuple):
    """The action could not be carried out now."""

    cause: str
    seconds: float


class PermanentFailure(NamedTuple):
    """The action can never be carried out, unless an operator does something."""

    cause: Cause


Event = Due | Replied | Unanswered | Served | LookedUp | Unseen | Blocked | PermanentFailure

# Actions


class Send(NamedTuple):
    # Give up if it cannot go out within so many seconds.
    within: float | None = None


class ReadBack(NamedTuple):
    pass


class LookUp(NamedTuple):
    pass


class Wait(NamedTuple):
    """Save the cause and wait, at most until some trouble ends. With no seconds, it is due again at once."""

    seconds: float = 0.0
    cause: str | None = None
    status: int | None = None
    # This wait is evidence, so nothing may shorten it.
    in_full: bool = False


class Commit(NamedTuple):
    """Make these moves in one transaction."""

    moves: tuple[Move, ...]
    cause: str | None = None
    status: int | None = None
    memory_id: str | None = None
    namespace: str | None = None
    stored_at: float | None = None
    # What callers are given if the entry is confirmed or rejected: DuckBrain's own answer, or one made
    # from a record.
    answer: Receipt | Record | None = None
    # The next send is due only after a pause.
    backs_off: bool = False
    is_halfway: bool = False
    # It goes to the back of its key's queue.
    requeues: bool = False


class Done(NamedTuple):
    """The entry has ended, or it is not its turn."""


Action = Send | ReadBack | LookUp | Wait | Commit | Done


# The decision


class NextStep(Enum):
    SEND = auto()
    READ_BACK = auto()
    LOOK = auto()


@dataclass
class Progress:
    """What has been learnt since the entry last moved. It is not stored: forgetting it only costs reads."""

    # DuckBrain itself answered the POST.
    answered: bool = False
    # A read-back did not show the record.
    unseen: bool = False
    # A lookup has missed. The next one comes only after the time to settle.
    missed: bool = False
    # A lookup has just found no reason not to send.
    cleared: bool = False
    # That lookup has found that later writes passed this replace while it was parked.
    passed: bool = False


class View(NamedTuple):
    entry: Entry
    policy: Policy
    progress: Progress
    # The first miss of a replace had found its target gone.
    was_gone: bool = False
    # A refusal that counts once a lookup has shown the target untouched.
    refusal: Replied | None = None
    # The last lookup found the target of a sent change, in an earlier month's folder. The August release
    # lists a tombstone's folder only at the month's first POST, so the target may yet go.
    may_yet_go: bool = False

    @classmethod
    def of(cls, entry: Entry, policy: Policy) -> "View":
        """With nothing learnt. Forgetting is always safe, and only costs reads."""
        return cls(entry, policy, Progress())

    @property
    def has_spent_attempts(self) -> bool:
        return self.entry.attempts >= (self.entry.max_attempts or self.policy.max_attempts)

    def having(self, **learnt: bool) -> "View":
        return self._replace(progress=replace(self.progress, **learnt))


def decide(view: View, event: Event) -> tuple[View, Action]:
    match event:
        case Due():
            return _due(View.of(event.entry, view.policy) if event.is_changed else view, event)
        case Replied():
            return _replied(View.of(view.entry, view.policy), event)
        case Unanswered(cause, was_sent=True):
            return View.of(view.entry, view.policy), Wait(cause=cause)  # the next step looks it up
        case Unanswered(cause):
            return _propose(view, Commit((Move.TURN_BACK,), cause))
        case Served(None):
            return view.having(unseen=True), Wait()
        case Served(record, write):
            assert record
            return _confirm(view, record, write)
        case LookedUp():
            return _looked_up(view, event)
        case Unseen(why):
            return decide(
                view, PermanentFailure(Cause(Code.FROM_BACKUP, f"it comes from a backup, and {why}"))
            )
        case Blocked(cause, seconds):
            # Two misses with a failed read between them are no proof, and the record may be there by now.
            return view.having(unseen=False, missed=False, cleared=False), Wait(seconds, cause)
        case PermanentFailure(cause) if cause.code is Code.OBSOLETE:
            return _propose(view, Commit((Move.REJECT,), cause, 412))
        case PermanentFailure(cause):
            return _propose(view, Commit((Move.PARK,), cause))


def _propose(view: View, commit: Commit) -> tuple[View, Action]:
    """What was learnt ends with a move."""
    entry, cause = view.entry, commit.cause
    if cause and Move.REJECT in commit.moves:
        # A refusal speaks only for the send that it answers, and nobody can call an earlier one back.
        is_refusal = commit.answer is not None
        may_land = (entry.attempts > 1) if is_refusal else (entry.first_sent_at is not None)
        if may_land:
            commit = commit._replace(cause=Cause(code_of(cause) or Code.OTHER, f"{cause}; {_MAY_LAND}"))
    return View.of(entry, view.policy), commit


def next_step(entry: Entry, progress: Progress) -> NextStep:
    if entry.state is State.PENDING:
        # A resend looks once more, since its back-off gave the earlier POST more time to land.
        must_look = entry.if_absent or entry.repeat_of is not None or entry.first_sent_at is not None
        return NextStep.LOOK if must_look and not progress.cleared else NextStep.SEND
    return NextStep.READ_BACK if entry.state is State.POSTED and not progress.unseen else NextStep.LOOK


def _due(view: View, due: Due) -> tuple[View, Action]:
    entry = due.entry
    view = view._replace(entry=entry)
    if not entry.is_open:
        return view, Done()
    if due.has_permit:
        return view, Send()
    step, is_pending = next_step(entry, view.progress), entry.state is State.PENDING
    if entry.is_change and step is NextStep.SEND and due.time_to_start <= 0:
        why = (
            (entry.cause or "it did not get its turn")
            if due.is_head
            else "an earlier write to its key is open"
        )
        return _propose(view, _give_up(view, (), why))
    if is_pending and not due.is_head:
        return view, Done()
    if wait := time_until_due(entry, due.now):
        return decide(view, Blocked(entry.cause or Cause(Code.WAITING, "backing off"), wait))
    if step is NextStep.SEND and view.progress.passed:  # its caller has asked again, and after those writes
        return view.having(passed=False), Commit((), requeues=True)
    if step is NextStep.SEND:
        return view, Send(due.time_to_start if entry.is_change else None)
    # A read-back shows a record, and so cannot show that a target has gone.
    return view, ReadBack() if step is NextStep.READ_BACK and not entry.is_change else LookUp()


def _give_up(view: View, moves: tuple[Move, ...], why: str) -> Commit:
    """For a replace or a remove that has shown no effect."""
    if view.may_yet_go:
        hidden = f"DuckBrain may have removed the old record where no read shows that yet ({why})"
        return Commit((*moves, Move.PARK), Cause(Code.STILL_SERVED, hidden))
    if view.entry.first_sent_at is None:
        return Commit((*moves, Move.REJECT), not_carried_out(why))
    unseen = f"it has shown no effect in time, and will not be sent again ({why})"
    return Commit((*moves, Move.REJECT), Cause(Code.NOT_CARRIED_OUT, unseen))


def not_carried_out(why: str) -> Cause:
    return Cause(Code.NOT_CARRIED_OUT, f"it was not sent in time, and will not be sent later ({why})")


# After a send


def _replied(view: View, reply: Replied) -> tuple[View, Action]:
    entry = view.entry
    match reply.meaning:
        case Meaning.ACCEPTED:
            memory_id = entry.target_id if entry.operation is Operation.REMOVE else reply.memory_id
            return view, Commit(
                (Move.ACCEPT,), None, reply.status, memory_id, reply.namespace, answer=reply.answer
            )
        case Meaning.UNWRITTEN:
            return view, Commit((Move.TURN_BACK,), reply.cause, reply.status)
        case Meaning.REFUSED if entry.is_change and (reply.may_be_late or entry.attempts > 1):
            # "Not found" may also be the work of an earlier attempt that landed late.
            return view._replace(refusal=reply).having(answered=True), Wait(0, reply.cause, reply.status)
        case Meaning.REFUSED:
            return _refused(view, reply)
        case Meaning.UNKNOWN:
            return view.having(answered=reply.is_final), Wait(0, reply.cause, reply.status)


def _refused(view: View, reply: Replied) -> tuple[View, Action]:
    """`rejected` needs no operator. So it is for a write whose caller learns of it, or that loses nothing."""
    entry = view.entry
    if entry.is_change:
        return _propose(
            view, Commit((Move.TURN_BACK, Move.REJECT), reply.cause, reply.status, answer=reply.answer)
        )
    if reply.is_heard and not entry.halfway:
        return _propose(view, Commit((Move.REJECT,), reply.cause, reply.status, answer=reply.answer))
    return _propose(view, Commit((Move.TURN_BACK, Move.PARK), reply.cause, reply.status))


def _confirm(view: View, record: Record, write: Write, namespace: str | None = None) -> tuple[View, Action]:
    altered = Cause(Code.ALTERED, "DuckBrain serves other content than was sent")
    cause = None if record.holds(write) else altered
    # The caller of a replace must not get the answer to the create that finished it.
    answer = record if view.entry.halfway else None
    return _propose(
        view, Commit((Move.CONFIRM,), cause, namespace=namespace, stored_at=record.time, answer=answer)
    )


# After a lookup


def _looked_up(view: View, found: LookedUp) -> tuple[View, Action]:
    entry = view.entry
    record = found.own or (found.repeated if entry.state is State.PENDING else None)
    if entry.operation is Operation.REMOVE and not found.target:
        return _target_gone(view, found)
    if record and not (entry.is_change and found.target):
        return _record_found(view, found, record)
    # From here on, it has not had its whole effect.
    view = view._replace(may_yet_go=found.is_target_old and entry.first_sent_at is not None)
    if view.refusal and found.target:
        if view.may_yet_go and (view.refusal.status >= 500 or entry.attempts > 1):
            return _propose(view, _give_up(view, (Move.MISS,), view.refusal.cause))
        return _refused(view, view.refusal)
    is_gone = entry.is_change and not found.target
    if entry.state is not State.PENDING or is_gone or record:
        return _missed(view, found, is_gone=is_gone)
    return _before_send(view, found)


def _target_gone(view: View, found: LookedUp) -> tuple[View, Action]:
    """A remove has had its effect."""
    entry = view.entry
    if entry.state is State.POSTED:
        return _propose(view, Commit((Move.CONFIRM,)))
    if found.may_be_blind and not found.is_removed:
        # Parked, since the write that would settle this may be the next one of its key.
        return decide(view, PermanentFailure(_UNSEEN))
    target = Record(entry.target_id or "", entry.key, {})
    return _propose(view, Commit((Move.ADOPT,), memory_id=target.id, answer=target))


def _record_found(view: View, found: LookedUp, record: Record) -> tuple[View, Action]:
    """A create has had its effect, or a replace both of its steps."""
    if view.entry.state is State.POSTED:
        return _confirm(view, record, found.write, found.namespace)
    adoption = Commit((Move.ADOPT,), None, None, record.id, found.namespace, record.time, answer=record)
    return _propose(view, adoption)


def _before_send(view: View, found: LookedUp) -> tuple[View, Action]:
    """A pending entry is cleared to be sent, unless this last lookup shows a reason against it."""
    entry = view.entry
    if found.is_deleted:
        return decide(view, PermanentFailure(_DELETED))
    if found.obsolete:
        return decide(view, PermanentFailure(Cause(Code.OBSOLETE, found.obsolete)))
    if entry.if_absent and found.taken_by:
        taken = Cause(Code.KEY_TAKEN, f"the key already has a record ({found.taken_by})")
        return _propose(view, Commit((Move.REJECT,), taken, 412))
    if found.may_have_landed and not entry.is_change:
        return decide(view, PermanentFailure(_FROM_BACKUP))
    is_resent_replace = entry.is_change and entry.operation is Operation.REPLACE and entry.first_sent_at
    return view.having(cleared=True, passed=bool(is_resent_replace) and found.is_overtaken), Wait()


def _missed(view: View, found: LookedUp, *, is_gone: bool) -> tuple[View, Action]:
    """One miss proves nothing, since the request may still be queued inside DuckBrain. Two alike do."""
    entry = view.entry
    if not view.progress.missed or is_gone != view.was_gone:
        answered = view.progress.answered or entry.state is State.POSTED
        seconds = settle_time(answered=answered, settle=view.policy.settle)
        what = "its effect" if entry.is_change else "its record"
        settling = Cause(Code.SETTLING, f"{what} was not found; looking again before a resend")
        cause = settling if entry.cause_code in _BEFORE_A_LOOKUP else entry.cause
        return view._replace(was_gone=is_gone).having(missed=True), Wait(seconds, cause, in_full=True)
    if not entry.is_change:
        return _propose(view, _absent(view, found))
    return _propose(view, _halfway(entry, found) if is_gone else _without_effect(view, found))


def _absent(view: View, found: LookedUp) -> Commit:
    entry, park = view.entry, (Move.MISS, Move.PARK)
    absent = f"the record of attempt {entry.attempts} is not in DuckBrain"
    if found.is_removed:
        return Commit(park, Cause(Code.REMOVED, f"{absent}, but a caller has asked to remove it"))
    if found.is_deleted:
        return Commit(park, _DELETED)
    if found.is_overtaken:  # while it was parked
        return Commit(park, Cause(Code.OVERTAKEN, f"{absent}, but {OVERTAKEN}"))
    if found.may_have_landed:
        return Commit(park, _FROM_BACKUP)
    if view.has_spent_attempts:
        flag = "--retries" if entry.max_attempts else "--max-attempts"
        return Commit(park, Cause(Code.ATTEMPTS_SPENT, f"{absent}, and that was the last ({flag})"))
    return Commit((Move.MISS,), Cause(Code.ABSENT, f"{absent}; it will be sent again"), backs_off=True)


def _halfway(entry: Entry, found: LookedUp) -> Commit:
    """The target of a replace is gone, and there is no new record."""
    miss = () if entry.state is State.PENDING else (Move.MISS,)
    # One that has been carried out can be neither rejected nor finished. It keeps its record's id, which is
    # what tells a retry so.
    if found.is_deleted:
        return Commit((Move.PARK,), Cause(Code.REMOVED, "a caller has removed the record that it wrote"))
    if found.is_removed and entry.state is State.POSTED:
        neither = "DuckBrain took it but serves no new record, and another request has removed the old one"
        return Commit((Move.PARK,), Cause(Code.REMOVED, neither))
    if found.is_removed:
        return Commit((*miss, Move.REJECT), Cause(Code.OBSOLETE, "another request has removed its record"))
    gone = "DuckBrain removed the old record and wrote no new one"
    if found.is_overtaken:
        return Commit((*miss, Move.PARK), Cause(Code.OVERTAKEN, f"{gone}, but {OVERTAKEN}"), is_halfway=True)
    if found.may_have_landed:
        neither = "it comes from a backup, and DuckBrain serves neither the old record nor the new one"
        return Commit((*miss, Move.PARK), Cause(Code.FROM_BACKUP, neither), is_halfway=True)
    return Commit(miss, Cause(Code.HALFWAY, f"{gone}; a POST will finish it"), is_halfway=True)


def _without_effect(view: View, found: LookedUp) -> Commit:
    """The target is still served."""
    entry = view.entry
    # Sending it again would add a second new record, or a second tombstone where no read sees it.
    if found.own or (entry.state is State.POSTED and (found.is_target_old or found.is_deleted)):
        cause = Cause(Code.STILL_SERVED, "DuckBrain has taken it, but still serves the old record")
        if found.own and entry.state is State.UNKNOWN:  # the record may be gone by the time of a retry
            own = found.own
            return Commit((Move.ACCEPT, Move.PARK), cause, None, own.id, found.namespace, answer=own)
        return Commit((Move.PARK,), cause)
    untouched = f"the record is unchanged after attempt {entry.attempts}"
    if found.is_overtaken or view.has_spent_attempts:
        return _give_up(view, (Move.MISS,), untouched)
    return Commit((Move.MISS,), Cause(Code.ABSENT, untouched), backs_off=True)


# Times, and which record counts as an entry's own


def lookup_since(entry: Entry) -> float | None:
    """How far back a lookup for this entry must reach. None if a record of any age can matter."""
    if entry.if_absent or entry.repeat_of is not None or entry.first_sent_at is None:
        return None
    return entry.first_sent_at - CLOCK_SLACK


def lookup_after(entry: Entry, original: Record | None) -> float | None:
    """The same on DuckBrain's clock, where that is known. A lookup for a change must reach its target."""
    if lookup_since(entry) is None:
        return None
    moments = (entry.sent_date, original and (original.time or CLOCK_SLACK + 1))
    return min((moment - CLOCK_SLACK for moment in moments if moment), default=None)


def places(entry: Entry, known: Namespaces | None) -> list[str]:
    """Where to look for a write that goes to the active namespace, the likeliest first."""
    now = [known.active, *known.listed] if known else []
    likely = list(dict.fromkeys(filter(None, [entry.namespace, entry.active_namespace, *now])))
    return likely[:1] if entry.first_sent_at is None else likely


def settle_time(*, answered: bool, settle: float) -> float:
    """The least time between the two misses that prove a record absent."""
    return min(settle, SETTLE_AFTER_REPLY) if answered else settle


def pause_before_resend(attempts: int, random: Random) -> float:
    """The pause before a resend. The first is short, so that a waiting caller can still be confirmed."""
    return backoff(attempts, first=0.25, longest=LONGEST_BACKOFF, factor=3) * random.uniform(0.5, 1)


def time_until_due(entry: Entry, now: float) -> float:
    wait = (entry.due_at or now) - now
    return wait if 0 < wait <= LONGEST_BACKOFF else 0.0  # any longer, and the clock has been set back


def since_send(entry: Entry, lookup: Lookup) -> list[Record]:
    """The records that are not older than the entry's first send, as far as the two clocks can tell."""
    if entry.first_sent_at is None:
        return []
    # The two clocks may have jumped apart since. But if DuckBrain's was set back, its old reading is void.
    is_anchored = entry.sent_date is not None and entry.sent_date - CLOCK_SLACK <= lookup.date
    earliest = (entry.sent_date or 0 if is_anchored else entry.first_sent_at + lookup.skew) - CLOCK_SLACK
    return [record for record in lookup.records if (record.time or 0) >= earliest]


def own_record(
    entry: Entry,
    write: Write,
    lookup: Lookup,
    *,
    owned: Container[str],
    overtaken: bool,
    in_doubt: bool = False,
    after: float = 0,
) -> Record | None:
    """The record that this entry's POST made: the one with its id, or else one that it may adopt.

    `after` is the time of the record of its key's previous entry, even if that has been deleted since.
    """
    if entry.operation is Operation.REMOVE:
        return None
    if entry.state is State.POSTED:
        return lookup.with_id(entry.memory_id)
    recent = since_send(entry, lookup)
    after = after if after <= lookup.date + CLOCK_SLACK else 0  # or DuckBrain's clock has been set back
    # The slack can reach back past an earlier entry's record. Adopting from there would end A, B, A at B.
    floor = 0 if overtaken else max([after, *(each.time or 0 for each in recent if each.id in owned)])
    candidates = [
        record
        for record in recent
        if record.id not in owned
        and record.id != entry.target_id
        and record.could_be(write, keeps_validity=lookup.is_november)
        and (record.time or 0) >= floor
    ]
    # In a backup, the key's later entries may have landed too. Of A, B, A the first must leave them theirs.
    return (min if in_doubt else max)(candidates, key=lambda record: record.time or 0, default=None)


def newest(lookup: Lookup, memory_id: str | None) -> Record | None:
    """The record with this id, if it is later than every other of its key."""
    record = lookup.with_id(memory_id)
    if record is None:
        return None
    others = (other.time for other in lookup.records if other is not record)
    return record if all(other and record.time and other < record.time for other in others) else None


def newest_alike(lookup: Lookup, memory_id: str | None) -> Record | None:
    """The key's newest record, if it is the one with this id or holds the same as that."""
    own = lookup.with_id(memory_id)
    last = max(lookup.records, key=lambda record: record.time or 0, default=None)
    if own is None or last is None or not newest(lookup, last.id):
        return None
    is_text = isinstance(own.fields.get("content"), str)  # August serves all dates alike
    is_alike = is_text and all(own.fields.get(name) == last.fields.get(name) for name in _VALUE)
    return last if last is own or is_alike else None
