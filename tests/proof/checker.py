"""Holds a history against the README's promises, once the faults have stopped and the outbox has drained.

A second copy passes only if what really happened fits one of the README's limits, and each such event
excuses one copy. The limits that no test provokes (a lost manifest, a deletion, a change of the default
namespace) excuse nothing.
"""

import math
from collections import Counter, defaultdict
from itertools import pairwise, permutations
from typing import NamedTuple

from outbox.states import State

LATE = "a POST landed after the proof of its absence"
REPLAYED = "a value was replayed after it had been overwritten"
UNHEARD = "a caller repeated a write whose 201 it never got"
JUMPED = "a clock jumped between a send and its look"
OVERRULED = "an operator forced or discarded a sent entry"
LIMITS = (LATE, REPLAYED, UNHEARD, JUMPED, OVERRULED)


class Violation(NamedTuple):
    # One of: false success, not read back, lost, stuck, invented, unrecorded, duplicate, out of order.
    kind: str
    detail: str


class Verdict(NamedTuple):
    violations: list[Violation]
    # The second copies that each limit excused.
    excused: Counter[str]


def check(history):
    checker = _Checker(history)
    found = [
        *checker.successes(),
        *checker.entries(),
        *checker.origins(),
        *checker.resends(),
        *checker.repeats(),
        *checker.order(),
    ]
    return Verdict([Violation(*each) for each in found], checker.excused)


def _value(record):
    return (record["namespace"], record["key"], record["embedding_text"])


def _grouped(items, by):
    groups = defaultdict(list)
    for item in items:
        groups[by(item)].append(item)
    return groups


class _Checker:
    def __init__(self, history):
        self.history = history
        self.excused = Counter()
        self.calls, self.rows = history.calls, history.rows
        self.records = {record["id"]: record for record in history.records}
        self.rank = {memory_id: number for number, memory_id in enumerate(self.records)}
        self.posts = [post for post in history.posts if post.tag in self.calls]
        self.post_of = {post.record_id: post for post in self.posts if post.record_id}
        self.owners = {row.entry.memory_id: row for row in reversed(self.rows.values())}
        self.discarded = Counter(
            self.calls[tag].write.request
            for entry, tag, *_ in self.rows.values()
            if entry.state is State.DISCARDED and entry.attempts
        )
        self.forced = Counter(self.calls[tag].write.value for _, tag in history.forced)
        self.calls_for = _grouped(self.calls.values(), lambda call: call.write.value)
        self.posts_to = _grouped(self.posts, lambda post: self.calls[post.tag].write.place)

    def holds(self, memory_id, write):
        return memory_id in self.records and _value(self.records[memory_id]) == write.value

    def successes(self):
        for call in self.calls.values():
            if call.succeeded and not self.holds(call.memory_id, call.write):
                yield "false success", f"{call.tag} got {call.memory_id}, which is not {call.write.value}"
            elif call.succeeded and self.history.served.get(call.memory_id, math.inf) > call.ended:
                yield "not read back", f"{call.tag} was answered before {call.memory_id} was served"

    def entries(self):
        for call in self.calls.values():
            row = self.rows.get(call.entry_id)
            if call.entry_id and (row is None or row.body != call.write.body):
                yield "lost", f"{call.tag} was told of entry {call.entry_id}, which does not hold its write"
        for entry, tag, _, _ in self.rows.values():
            write = self.calls[tag].write
            if entry.is_open:
                yield "stuck", f"entry {entry.id} is still {entry.state}: {entry.cause}"
            elif entry.state is State.CONFIRMED and not self.holds(entry.memory_id, write):
                yield "lost", f"entry {entry.id} is confirmed, but {entry.memory_id} is not {write.value}"

    def origins(self):
        recorded = {row.tag for row in self.rows.values()}
        for post in self.history.posts:
            call = self.calls.get(post.tag)
            if call is None or (post.target, post.body) != (call.write.target, call.write.body):
                yield "invented", f"no caller sent {post.body} to {post.target}"
            elif post.tag not in recorded:
                yield "unrecorded", f"{post.tag} went upstream, and is not in the outbox"
        for memory_id in self.records.keys() - self.post_of.keys():
            yield "invented", f"no caller's POST made {_value(self.records[memory_id])}"

    def resends(self):
        """A record that no entry owns is a copy that the proxy has made by itself."""
        excuses = defaultdict(list)
        for entry, tag, _, _ in self.rows.values():
            given_up = entry.state is State.DISCARDED or (entry.parked_from and entry.may_be_upstream)
            if given_up and entry.attempts and not entry.memory_id:
                excuses[self.calls[tag].write.value].append(None)  # no copy: its id was never learnt
        for post in self.post_of.values():
            if limit := self.limit_met_by(post):
                excuses[self.calls[post.tag].write.value].append(limit)
        # By value, since an entry may adopt the record of an identical one and leave its own behind.
        for memory_id, record in self.records.items():
            if memory_id in self.owners or memory_id not in self.post_of:
                continue
            if not excuses[_value(record)] and self.forced[_value(record)]:
                self.forced[_value(record)] -= 1
                self.excused[OVERRULED] += 1
            elif not excuses[_value(record)]:
                yield "duplicate", f"{self.post_of[memory_id].tag} left a stray copy of {_value(record)}"
            elif limit := excuses[_value(record)].pop(0):
                self.excused[limit] += 1

    def limit_met_by(self, post):
        """Why the proxy could not know that this POST had stored a record, if it could not."""
        call, history = self.calls[post.tag], self.history
        if post.ended is not None:
            misses = [at for at in history.looks.get(call.write.place, ()) if post.ended <= at <= post.landed]
            if misses and misses[-1] - misses[0] >= min(history.settle, 1 if post.answered else math.inf):
                return LATE
        if post.record_id in self.owners:
            return None
        of_key = self.posts_to[call.write.place]
        at = of_key.index(post)
        since = max([call.began, *(earlier.sent for earlier in of_key[:at])])
        until = of_key[at + 1].sent if of_key[at + 1 :] else math.inf
        return JUMPED if any(since <= when <= until for when in history.jumps) else None

    def repeats(self):
        """Entries own no more records of a request than callers meant to write."""
        for records in _grouped(self.records.values(), lambda record: _value(record)[:2]).values():
            copies, spent, earned, previous = Counter(), Counter(), Counter(), None
            for record in records:
                owner, post = self.owners.get(record["id"]), self.post_of.get(record["id"])
                write = self.calls[owner.tag].write if owner and post else None
                request = write and write.request
                follows_another, previous = request != previous, request
                if write is None:
                    copies[post and self.calls[post.tag].write.request] += 1
                    continue
                calls = [
                    call
                    for call in self.calls_for[write.value]
                    if call.write.request == request
                    and call.began <= max(post.landed, self.calls[owner.tag].began)
                ]
                copies[request] += 1
                earned[request, REPLAYED] += follows_another and copies[request] > 1
                retries = sum(call.is_retry for call in calls)
                # With an idempotency key there is no excuse: the proxy was told that it is the same write.
                allowed = {None: len(calls) - retries} | (
                    {}
                    if "Idempotency-Key" in write.headers
                    else {
                        REPLAYED: min(earned[request, REPLAYED], retries),
                        UNHEARD: sum(call.succeeded and not call.heard for call in calls),
                        OVERRULED: min(self.discarded[request], retries) + self.forced[write.value],
                    }
                )
                if limits := [limit for limit, most in allowed.items() if spent[request, limit] < most]:
                    spent[request, limits[0]] += 1
                    self.excused.update(filter(None, limits[:1]))
                else:
                    yield "duplicate", f"{owner.tag} repeats a request, and made another {write.value}"

    def order(self):
        """Records stand in the order of their entries, and in the order that callers could observe."""
        traced = self.post_of.keys() & self.rank.keys()
        landed = {
            entry.id: entry
            for entry, *_ in self.rows.values()
            if entry.state is State.CONFIRMED and entry.memory_id in traced
        }
        for entries in _grouped(landed.values(), lambda entry: (entry.namespace, entry.key)).values():
            for first, second in pairwise(sorted(entries, key=lambda entry: entry.position)):
                if self.rank[first.memory_id] > self.rank[second.memory_id]:
                    yield "out of order", f"entry {second.id} landed before entry {first.id}"

        told = (call for call in self.calls.values() if call.entry_id in landed)
        for calls in _grouped(told, lambda call: call.write.place).values():
            for first, second in permutations(calls, 2):
                ours, theirs = landed[first.entry_id], landed[second.entry_id]
                if (
                    first.ended < second.began
                    and self.rank[ours.memory_id] > self.rank[theirs.memory_id]
                    and not (second.is_retry and "Idempotency-Key" in second.write.headers)
                    and not self.was_asked_again(ours, since=second.began)
                ):
                    yield "out of order", f"{second.tag} began after {first.tag} ended, and landed before it"

    def was_asked_again(self, entry, *, since):
        """Whether a repeat or an operator has sent the entry to the back of its queue, before it went out."""
        tag, sent = self.rows[entry.id].tag, self.post_of[entry.memory_id].sent
        return any(since <= when <= sent for when, forced in self.history.forced if forced == tag) or any(
            call.tag != tag and call.began <= sent and since <= (call.ended or math.inf)
            for call in self.calls_for[self.calls[tag].write.value]
        )
