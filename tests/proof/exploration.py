"""Every run of the pure protocol for one key, two callers and a few faults.

The simulation samples the whole engine. This leaves the worker out, and follows from each state every step
that an entry, a caller, DuckBrain or a fault can take. DuckBrain is a list of lines. All of its records are
equally recent, so that no decision gets help from a clock. The limit of late landings is left out: a request
lands before the time to settle is over and before its entry is parked, or never.
"""

from collections import Counter
from itertools import product
from typing import NamedTuple

from outbox.entry import Cause, Code, Entry, Move, Operation, Receipt, State
from proxy.duckbrain.reads import Lookup
from proxy.duckbrain.replies import Meaning, Record
from proxy.duckbrain.write import Write
from proxy.engine import protocol
from proxy.engine.interface import Policy
from proxy.engine.protocol import Blocked, Due, LookedUp, PermanentFailure, Replied, Served, Unanswered, View

WRITES = {
    "POST A": (Operation.CREATE, "A"),
    "POST B": (Operation.CREATE, "B"),
    "PUT A": (Operation.REPLACE, "A"),
    "DELETE": (Operation.REMOVE, ""),
}
# The first of a pair could as well be of A.
PAIRS = [pair for pair in product(WRITES, repeat=2) if pair[0] != "POST B"]

_POLICY = Policy(max_attempts=2)
_NOW, _OLD = 1000.0, "old"
_CAUSE, _ANSWER = Cause(Code.WAITING, "a cause"), Receipt(200, (), b"")


class Broken(AssertionError):
    """A promise does not hold. The arguments are its name, and the steps that lead there."""


class Line(NamedTuple):
    id: str
    # Empty in a tombstone.
    content: str
    by: int


class Slot(NamedTuple):
    """One caller's entry, and what its worker holds for it."""

    entry: Entry
    content: str
    # The view without its entry, as a value that can be hashed.
    learnt: tuple = ()
    # What is to be done next. None if the entry is due.
    action: tuple | None = None
    is_waiting: bool = True


class World(NamedTuple):
    slots: tuple[Slot, ...] = ()
    lines: tuple[Line, ...] = (Line(_OLD, "first", 0),)
    # The requests that have had their reply or lost it, and can still land, as entries were when they sent.
    on_the_way: tuple[Entry, ...] = ()
    faults: int = 0

    def put(self, slot):
        at = slot.entry.id - 1
        return self._replace(slots=(*self.slots[:at], slot, *self.slots[at + 1 :]))

    def settled(self, entry):
        return self._replace(on_the_way=tuple(each for each in self.on_the_way if each.id != entry.id))

    def live(self):
        gone = {line.id for line in self.lines if not line.content}
        return {line.id: line for line in self.lines if line.id not in gone}

    def land(self, entry, *, halfway=False):
        """With the id that DuckBrain would answer, or None if it does not find the target."""
        lines, content = self.lines, self.slots[entry.id - 1].content
        if entry.is_change and _OLD not in self.live():
            return self, None
        lines += (Line(_OLD, "", entry.id),) * entry.is_change
        lines += (Line(f"m{len(lines)}", content, entry.id),) * bool(content and not halfway)
        return self._replace(lines=lines), lines[-1].id


def explore(pair, *, faults):
    """Gives the number of states, and how often each move was made. Raises `Broken`."""
    seen, path, moves = set(), {}, Counter()

    def visit(world, step):
        if world in path:
            raise Broken("endless", [*path.values(), step])
        if world in seen:
            return
        seen.add(world)
        path[world] = step
        following = [each for each in _steps(world, pair) if each[1].faults <= faults]
        is_end = all(after.faults > world.faults for _, after in following)
        if promise := next(_broken(world, is_end=is_end), None):
            raise Broken(promise, list(path.values()))
        for slot in world.slots:
            if slot.action and isinstance(slot.action[1], protocol.Commit):
                moves.update(slot.action[1].moves)
        for name, after in following:
            visit(after, name)
        del path[world]

    visit(World(), "start")
    return len(seen), moves


def _broken(world, *, is_end):
    makers = [line.by for line in world.lines if line.content]
    if len(set(makers)) < len(makers):
        yield "duplicate"
    if makers != sorted(makers):
        yield "out of order"
    for entry, content, _, action, is_waiting in world.slots:
        made = [line for line in world.lines if line.by == entry.id]
        is_held = any(line[:2] == (entry.memory_id, content) for line in world.lines)
        if entry.state is State.CONFIRMED and (
            (content and not is_held) or (entry.target_id in world.live())
        ):
            yield "false success"
        if entry.state is State.REJECTED and made:
            yield "false failure"
        if action and isinstance(action[1], protocol.Send) and entry.is_change and not is_waiting:
            yield "too late"
        if is_end and entry.is_open:
            yield "stuck"
        if is_end and not world.faults and entry.state is State.PARKED:
            yield "parked without a fault"


def _steps(world, pair):
    """Each step that can come next, by name, with the world after it."""
    if (count := len(world.slots)) < len(pair):
        operation, content = WRITES[pair[count]]
        entry = Entry(State.PENDING, "h3", "/k", _NOW, _NOW, id=count + 1, operation=operation)
        entry = entry._replace(target_id=_OLD if entry.is_change else None)
        yield f"{pair[count]} is recorded", world.put(Slot(entry, content))
    for entry in world.on_the_way:
        arrived = world._replace(on_the_way=tuple(each for each in world.on_the_way if each is not entry))
        yield f"{entry.id} lands", arrived.land(entry)[0]
        if entry.is_change and entry.operation is Operation.REPLACE:
            yield f"{entry.id} lands halfway", _faulty(arrived.land(entry, halfway=True)[0])
    if any(slot.entry.is_open for slot in world.slots):
        forgotten = tuple(Slot(slot.entry, slot.content, is_waiting=False) for slot in world.slots)
        yield "a crash", _faulty(world._replace(slots=forgotten))
    for slot in world.slots:
        entry = slot.entry
        if entry.state is State.PARKED and (entry.may_be_upstream or not _is_overtaken(world, entry)):
            retried = entry.after(Move.RETRY, at=_NOW)._replace(attempts=int(entry.may_be_upstream))
            yield f"{entry.id} is retried", _faulty(world.put(slot._replace(entry=retried)))
        elif entry.is_open:
            for name, after in _act(world, slot) if slot.action else _come_due(world, slot):
                yield f"{entry.id}: {name}", after


def _faulty(world):
    return world._replace(faults=world.faults + 1)


def _is_head(world, entry):
    earlier = world.slots[: entry.id - 1]
    return entry.state is not State.PENDING or not any(slot.entry.is_open for slot in earlier)


def _is_overtaken(world, entry):
    later = (slot.entry for slot in world.slots[entry.id :])
    return any(each.may_be_upstream or each.state is State.CONFIRMED for each in later)


def _tell(world, slot, event):
    """The world once the protocol has decided on this event."""
    progress, *more = slot.learnt or [()]
    view, action = protocol.decide(View(slot.entry, _POLICY, protocol.Progress(*progress), *more), event)
    if isinstance(action, protocol.Commit):
        action = action._replace(answer=None)  # a record cannot be hashed
    # With its type, since tuples of different types can be equal.
    action = None if isinstance(action, protocol.Done) else (type(action), action)
    return world.put(slot._replace(learnt=(tuple(vars(view.progress).values()), *view[3:]), action=action))


def _come_due(world, slot):
    entry = slot.entry
    if slot.is_waiting:
        yield "its caller's deadline passes", world.put(slot._replace(is_waiting=False))
    elif entry.is_change:
        yield "its caller repeats it", _faulty(world.put(slot._replace(is_waiting=True)))
    after = _tell(world, slot, Due(entry, _NOW, _is_head(world, entry), time_to_start=float(slot.is_waiting)))
    if after.slots[entry.id - 1].action:
        yield "it is due", after


def _act(world, slot):
    entry, action = slot.entry, slot.action[1]
    done = slot._replace(action=None)
    match action:
        case protocol.Send() if not _is_head(world, entry):  # the outbox refuses the move
            yield "it has lost its turn", world.put(done._replace(learnt=()))
        case protocol.Send():
            sent = done._replace(entry=entry.after(Move.SEND, at=_NOW))
            yield from _send(world.put(sent), sent)
        case protocol.ReadBack() | protocol.LookUp():
            yield "a read fails", _faulty(_tell(world, slot, Blocked(_CAUSE, 1)))
            yield "a read is denied", _faulty(_tell(world, slot, PermanentFailure(_CAUSE)))
            yield from _read(world, slot)
        case protocol.Wait():
            if action.in_full and action.seconds >= _POLICY.settle:
                world = world.settled(entry)
            yield "it waits", world.put(done)
        case protocol.Commit():
            entry = entry._replace(halfway=entry.halfway or action.is_halfway)
            for move in action.moves:
                entry = entry.after(move, at=_NOW)
            entry = entry._replace(memory_id=action.memory_id or entry.memory_id)
            world = world.settled(entry) if entry.state is State.PARKED else world
            yield f"it commits {' '.join(action.moves)}", world.put(done._replace(entry=entry))


def _send(world, slot):
    entry = slot.entry

    def reply(world, meaning, memory_id=None, **more):
        replied = Replied(meaning, 0, _CAUSE, _ANSWER, memory_id, "h3", is_heard=slot.is_waiting, **more)
        return _tell(world, slot, replied)

    stored, memory_id = world.land(entry)
    delayed = world._replace(on_the_way=(*world.on_the_way, entry))
    yield "it is answered", reply(stored, Meaning.ACCEPTED if memory_id else Meaning.REFUSED, memory_id)
    faults = {
        "the connection is refused": _tell(world, slot, Unanswered(_CAUSE, was_sent=False)),
        "it is turned back": reply(world, Meaning.UNWRITTEN),
        "it is refused": reply(world, Meaning.REFUSED),
        "it is accepted, and not stored": reply(world, Meaning.ACCEPTED, "nothing"),
        "an error, before storing": reply(world, Meaning.UNKNOWN),
        "an error, after storing": reply(stored, Meaning.UNKNOWN),
        # Each of these lands at once, later or never. A crash in mid-send leaves the same.
        "the reply is lost": _tell(delayed, slot, Unanswered(_CAUSE, was_sent=True)),
        "a gateway gives up": reply(delayed, Meaning.UNKNOWN, is_final=False),
    }
    if entry.is_change and entry.operation is Operation.REPLACE:
        half, _ = world.land(entry, halfway=True)
        faults["an error, halfway"] = reply(half, Meaning.UNKNOWN)
        faults["a refusal, halfway"] = reply(half, Meaning.REFUSED, may_be_late=True)
    for name, after in faults.items():
        yield name, _faulty(after)


def _read(world, slot):
    entry, write = slot.entry, Write("/k", "event", slot.content, "h3", None, b"", "")
    records = {
        line.id: Record(
            line.id, "/k", {"domain": "event", "content": line.content, "timestamp": _stamp(world, line)}
        )
        for line in world.live().values()
    }
    if isinstance(slot.action[1], protocol.ReadBack):
        yield "it reads back", _tell(world, slot, Served(records.get(entry.memory_id), write))
        yield "a read-back shows nothing", _faulty(_tell(world, slot, Served(None, write)))
        return
    others = [each.entry for each in world.slots if each is not slot]
    is_overtaken, look = _is_overtaken(world, entry), Lookup(list(records.values()), 0, _NOW)
    owned = {each.entry.memory_id for each in world.slots}
    looked = LookedUp(
        "h3",
        write,
        protocol.own_record(entry, write, look, owned=owned, overtaken=is_overtaken),
        is_overtaken=is_overtaken,
        target=records.get(entry.target_id),
        is_removed=entry.is_change
        and any(each.target_id and (each.halfway or each.state is State.CONFIRMED) for each in others),
    )
    yield "it looks", _tell(world, slot, looked)


def _stamp(world, line):
    """Within a second of `_NOW`, in the order of the lines."""
    return f"1970-01-01T00:16:40.{world.lines.index(line):03}Z"
