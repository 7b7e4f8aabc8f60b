"""Holds a history against the README's promises, once the faults have stopped and the outbox has drained."""

import json
import math
from collections import Counter
from dataclasses import replace
from itertools import combinations, dropwhile, pairwise, permutations
from typing import NamedTuple

from outbox.entry import Code, State
from tests.proof import changes
from tests.proof.copies import Copies
from tests.proof.trace import Trace

# Seconds for which an entry whose turn it is may be left alone, while the proxy does nothing else. One that
# gives a cause may be backing off, which takes up to 30 s.
_MOST_IDLE = {False: 6, True: 40}
# Of the lines of one kind in an entry's history, and of the rows of its credits.
_MOST_ROWS = 20


class Violation(NamedTuple):
    # One of those that docs/development.md lists.
    kind: str
    detail: str


class Verdict(NamedTuple):
    violations: list[Violation]
    # The second copies that each limit excused.
    excused: Counter[str]


def check(history):
    trace = Trace(history)
    copies = Copies(trace)
    found = [
        *_successes(trace),
        *_stale_successes(trace),
        *_entries(trace),
        *_refusals(trace),
        *_growth(trace),
        *_idling(history),
        *_pauses(trace),
        *_origins(trace),
        *copies.violations(),
        *changes.violations(trace, copies),
        *_order(trace),
        *_last_values(trace),
    ]
    return Verdict([Violation(*each) for each in found], copies.excused)


def _successes(trace):
    for call in trace.calls.values():
        if not (call.succeeded and call.write.content):
            continue
        if not trace.holds(call.memory_id, call.write):
            yield "false success", f"{call.tag} got {call.memory_id}, which is not {call.write.value}"
        elif trace.history.served.get(call.memory_id, math.inf) > call.ended:
            yield "not read back", f"{call.tag} was answered before {call.memory_id} was served"


def _stale_successes(trace):
    """At some moment of a call that succeeds, its value is the newest among the records of its key's entries.

    A retry with an `Idempotency-Key`, or of a PUT, asks only for the answer that it missed.
    """
    for call in trace.calls.values():
        write, line = call.write, trace.records.get(call.memory_id)
        if not (call.succeeded and line) or line.at >= call.began or (call.is_retry and write.is_known_again):
            continue
        if _joined_an_overtaken_read(trace, call):
            continue
        held = {row.entry.memory_id for row in trace.rows_at[write.place] if trace.write_of(row).content}
        lines = trace.lines_at[write.place]
        moments = (at for each in lines for at in (each.at, trace.hidden_at(each.id)))
        for at in (call.began, *(at for at in moments if call.began < at <= call.ended)):
            live = [each for each in lines if each.content and each.at <= at < trace.hidden_at(each.id)]
            if [each.content for each in live if each.id in held][-1:] == [write.content]:
                break
        else:
            yield "stale success", f"{call.tag} got {call.memory_id}, which was not its key's newest"


def _joined_an_overtaken_read(trace, call):
    """Whether an outsider deleted its record after the read-back, whose reply was still on its way.

    The write has been stored, and to send it again would undo that deletion.
    """
    removal, row = trace.removals.get(call.memory_id), trace.rows.get(call.entry_id)
    if (
        not (removal and row)
        or removal.send
        or trace.history.served.get(call.memory_id, math.inf) > removal.at
    ):
        return False
    return "repeat" not in dropwhile(
        lambda action: action not in ("confirm", "adopt"), (each.action for each in row.events)
    )


def _entries(trace):
    for call in trace.calls.values():
        row = trace.rows.get(call.entry_id)
        is_kept = row and row.body == trace.calls[row.tag].body
        if call.entry_id and not (is_kept and trace.write_of(row).body() == call.write.body()):
            yield "lost", f"{call.tag} was told of entry {call.entry_id}, which does not hold its write"
    for row in trace.rows.values():
        entry, write = row.entry, trace.write_of(row)
        if entry.is_open:
            yield "stuck", f"entry {entry.id} is still {entry.state}: {entry.cause}"
        elif entry.state is State.CONFIRMED and write.content and not trace.holds(entry.memory_id, write):
            yield "lost", f"entry {entry.id} is confirmed, but {entry.memory_id} is not {write.value}"


def _refusals(trace):
    for row in trace.rows.values():
        place, began = trace.write_of(row).place, trace.calls[row.tag].began
        # A refusal can be lost in a crash, but hardly three times over.
        refused = sum(send.refused and send.tag == row.tag for send in trace.sends_at[place])
        if refused > 3 + sum(tag == row.tag for _, tag in trace.history.retried):
            yield "resent though refused", f"entry {row.entry.id} was refused {refused} times"
        records = (line for line in trace.lines_at[place] if line.content)
        is_free = all(trace.hidden_at(line.id) < began for line in records)
        if row.entry.cause_code is Code.KEY_TAKEN and is_free:
            yield "false failure", f"entry {row.entry.id} found {place} taken, which has no live record"


def _growth(trace):
    for row in trace.rows.values():
        # A crash leaves the credit of each waiting caller in a row of its own.
        unanswered = sum(not call.status for call in trace.calls_at[trace.write_of(row).place])
        rows = max([row.credits - unanswered, *Counter(event.action for event in row.events).values()])
        if rows > _MOST_ROWS:
            yield "unbounded", f"entry {row.entry.id} has {rows} rows of one kind"


def _idling(history):
    moved = {tag for _, tag in history.retried}
    for (entry_id, has_cause), seconds in history.idle.items():
        # An operator's move clears the cause, but does not cut short a wait for a send to settle.
        is_moved = any(row.entry.id == entry_id and row.tag in moved for row in history.rows.values())
        if seconds > _MOST_IDLE[has_cause] + is_moved * history.settle:
            yield "idle", f"entry {entry_id} could have got on for {seconds:.0f} s, and was left alone"


def _pauses(trace):
    """An entry that was marked as sent just before a pause may still go out, so only later calls count."""
    for start, end in zip(trace.history.pauses[::2], trace.history.pauses[1::2], strict=True):
        for send in trace.sends:
            if start < trace.calls[send.tag].began and send.sent < end:
                yield "sent in a pause", f"{send.tag} came and went out while delivery was paused"


def _origins(trace):
    """Only the change of a record that has gone already may pass through without an entry."""
    recorded = {row.tag for row in trace.rows.values()}
    for send in trace.history.sends:
        call = trace.calls.get(send.tag)
        asked = call and (call.write.method, call.write.target, call.body)
        if (send.method, send.target, send.body) != asked and not (
            call and (changes.finishes_a_put(trace, send) or _names_its_place(call, send))
        ):
            yield "invented", f"no caller sent {send.body} to {send.target}"
        elif send.tag not in recorded and trace.removed_at(call.write.old_id) > send.sent:
            yield "unrecorded", f"{send.tag} went upstream, and is not in the outbox"
    for memory_id in trace.history.on_disk - trace.records.keys():
        yield "invented", f"no request made {memory_id}"


def _names_its_place(call, send):
    """Whether it is a `remember` without a namespace, changed only to name the one that it was made in."""
    if not call.write.by_mcp or call.write.namespace or (send.method, send.target) != ("POST", "/mcp"):
        return False
    named = replace(call.write, namespace=call.write.place[0])
    return json.loads(send.body) == json.loads(named.body(json.loads(call.body)["id"]))


def _order(trace):
    """Records stand in the order of their entries, and in the order that callers could observe."""
    for place, rows in trace.rows_at.items():
        landed = {
            entry.id: trace.records[entry.memory_id]
            for entry, tag, *_ in sorted(rows, key=lambda row: row.entry.position)
            if entry.state is State.CONFIRMED
            and entry.memory_id in trace.records
            and trace.calls[tag].write.content
        }
        for first, second in pairwise(landed):
            if _has_passed(trace, trace.calls[trace.rows[second].tag], landed[second], landed[first]):
                yield "out of order", f"entry {second} landed before entry {first}"

        told = (call for call in trace.calls_at[place] if call.entry_id in landed)
        for first, second in permutations(told, 2):
            if (
                first.ended < second.began
                and _has_passed(trace, second, landed[second.entry_id], landed[first.entry_id])
                and not _may_join_an_earlier(trace, second, landed[second.entry_id])
                and not _was_asked_again(trace, first, landed[first.entry_id], since=second.began)
            ):
                yield "out of order", f"{second.tag} began after {first.tag} ended, and landed before it"


def _has_passed(trace, call, line, other):
    """Whether the call's record stands before `other`, and a record of another value shows that.

    A record that the call only adopted is the newest again once those that followed it have been removed.
    """
    start, end = trace.rank[line], trace.rank[other]
    is_adopted = not (line.send and line.send.tag == call.tag)
    return any(
        start < trace.rank[each] <= end
        and each.content not in (line.content, None)
        and not (is_adopted and each.id in trace.removals)
        for each in trace.lines_at[line.place]
    )


def _may_join_an_earlier(trace, call, line):
    """Whether this call may be answered with a record that later ones have followed."""
    if call.is_retry and call.write.is_known_again:
        return True
    # Once a key has had a repeat, the next may go ahead of the entries that nobody waits for.
    # `_stale_successes` and `_last_values` see to it that this ends well.
    before = [each for each in trace.calls_at[line.place] if each is not call and each.began <= call.began]
    is_repeat = any(call.write.may_repeat(each.write) for each in before)
    return is_repeat and any(later.write.may_repeat(each.write) for each, later in combinations(before, 2))


def _was_asked_again(trace, call, line, *, since):
    """Whether a repeat or an operator sent the call's entry to the back of its queue before it went out."""
    tag = trace.rows[call.entry_id].tag
    sends = (send.sent for send in trace.sends_at[line.place] if send.tag == tag and send.sent <= line.at)
    sent = max(sends, default=line.at)
    return any(since <= when <= sent for when, forced in trace.history.forced if forced == tag) or any(
        other.tag != tag
        and other.write.value == call.write.value
        and other.began <= sent
        and since <= (other.ended if other.status else math.inf)
        for other in trace.calls_at[line.place]
    )


def _last_values(trace):
    """The newest record that a key's entries own has the value that was asked for last."""
    for place, calls in trace.calls_at.items():
        last = calls[-1]
        if (
            last.entry_id not in trace.rows
            or trace.rows[last.entry_id].entry.state is not State.CONFIRMED
            or (last.is_retry and last.write.is_known_again)
            or not last.write.content
            or any(trace.calls[tag].write.place == place for _, tag in trace.history.forced)
            or _has_yielded(trace, place)
        ):
            continue
        held = {row.entry.memory_id for row in trace.rows_at[place]}
        newest = max(
            (
                line
                for line in trace.lines_at[place]
                if line.content and line.id in held and not _is_gone(trace, line, last)
            ),
            key=trace.rank.get,
            default=None,
        )
        rivals = {call.write.content for call in calls if (call.ended or math.inf) >= last.began}
        if not newest or newest.content not in rivals:
            yield "wrong last value", f"{last.tag} asked for {last.write.value} last, and it does not stand"


def _has_yielded(trace, place):
    """Whether a replay's rewrite was dropped because the record that it repeats had been deleted."""
    return any(
        entry.origin == "replay"
        and entry.state is State.REJECTED
        and trace.rows[entry.repeat_of].entry.memory_id in trace.removals
        for entry, *_ in trace.rows_at[place]
    )


def _is_gone(trace, line, last):
    """A removed record of the last value still counts, unless the proxy had removed it before the call."""
    if line.content != last.write.content:
        return line.id in trace.removals
    return trace.hidden_at(line.id) < last.began and trace.removals[line.id].send is not None
