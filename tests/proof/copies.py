"""Every record that the proxy made was meant by a caller, or caused by a stated limit, or is a duplicate.

Each event that fits a limit excuses one copy. The limits that no test provokes (a lost manifest, a change of
the default namespace) excuse nothing.
"""

import math
from collections import Counter, defaultdict

from outbox.entry import State

LATE = "a write landed after the proof of its absence"
MENDED = "mending a torn line freed a write that was glued to it"
REPLAYED = "a value was replayed after it had been overwritten"
TWINNED = "a write was repeated while another of the same value landed"
UNHEARD = "a caller repeated a write whose success it never heard of"
JUMPED = "a clock jumped around a send that DuckBrain's clock had not dated"
OVERRULED = "an operator forced or discarded a sent entry"
DELETED = "a record was deleted behind the proxy before its read-back"
LIMITS = (LATE, MENDED, REPLAYED, TWINNED, UNHEARD, JUMPED, OVERRULED, DELETED)


class Copies:
    def __init__(self, trace):
        self.excused = Counter()
        self._trace = trace
        self._forced = Counter(trace.calls[tag].write.value for _, tag in trace.history.forced)
        # A force forgets the entry's record, so a repeat that was waiting to adopt that one writes as well.
        forced = {
            row.entry.id for row in trace.rows.values() for _, tag in trace.history.forced if tag == row.tag
        }
        self._forced.update(
            trace.write_of(row).value for row in trace.rows.values() if row.entry.repeat_of in forced
        )
        self._discarded = Counter(
            trace.write_of(row).request
            for row in trace.rows.values()
            if row.entry.state is State.DISCARDED and row.entry.attempts
        )

    def violations(self):
        for place, lines in self._trace.lines_at.items():
            made = [line for line in lines if self._trace.records.get(line.id) is line]
            made = [line for line in made if self._trace.is_traced(line)]
            yield from self._strays(place, made)
            yield from self._repeats(place, made)

    def _strays(self, place, made):
        """A record that no entry owns is a copy that the proxy has made by itself."""
        trace, excuses = self._trace, defaultdict(list)
        for row in trace.rows_at[place]:
            entry = row.entry
            given_up = entry.state is State.DISCARDED or (entry.parked_from and entry.may_be_upstream)
            if given_up and entry.attempts and not entry.memory_id:
                excuses[trace.write_of(row).content].append(None)  # no copy: its id was never learnt
            elif (adopted := trace.records.get(entry.memory_id)) and not adopted.send and entry.attempts:
                excuses[adopted.content].append(None)  # nor if it took an outsider's twin for its own
        for line in made:
            if limit := self._why_missed(line):
                excuses[line.content].append(limit)
        # By value, since an entry may adopt the record of an identical one and leave its own behind.
        for line in (line for line in made if line.id not in trace.owners):
            if excuses[line.content]:
                self.excused.update(filter(None, [excuses[line.content].pop(0)]))
            elif self._forced[line.value]:
                self._forced[line.value] -= 1
                self.excused[OVERRULED] += 1
            else:
                yield "duplicate", f"{line.send.tag} left a stray copy of {line.value}"

    def _why_missed(self, line):
        """Why the proxy could not know that its send had stored this record, if it could not."""
        trace, history, send = self._trace, self._trace.history, line.send
        of_key = trace.sends_at[line.place]
        at = of_key.index(send)
        before, after = of_key[:at], of_key[at + 1 :]
        if line.id in trace.owners and not any(trace.write_of(each).value == line.value for each in after):
            return None  # it was found after all, and not sent again
        if limit := self.why_unseen(line):
            return limit
        if line.id in trace.owners:
            return None
        resent = after[0].sent if after else math.inf
        removal = trace.removals.get(line.id)
        if removal and not removal.send and removal.at < resent and self._was_proved_absent(send, resent):
            return DELETED
        # A PUT whose tombstone was glued stays unconfirmed, and its new record can be removed meanwhile.
        halves = (each for each in trace.lines_at[line.place] if each.send is send and not each.content)
        if removal and MENDED in map(self.why_unseen, halves):
            return MENDED
        # A jump misleads only by making a served record look older than a send that has no `Date` to go by.
        since = max([trace.calls[send.tag].began, *(earlier.sent for earlier in before)])
        was_passed_over = history.served.get(line.id, math.inf) < resent
        is_dated = all(each.is_dated for each in of_key[: at + 1] if each.tag == send.tag)
        has_jumped = any(since <= when <= resent for when in history.jumps)
        return JUMPED if was_passed_over and has_jumped and not is_dated else None

    def why_unseen(self, line):
        """The limit by which this record or tombstone came to light only after the proof of its absence."""
        for limit, until in ((LATE, line.at), (MENDED, line.freed)):
            if until and self._was_proved_absent(line.send, until):
                return limit
        return None

    def _was_proved_absent(self, send, until):
        """Whether DuckBrain served two looks between the send and then, the time to settle apart."""
        history = self._trace.history
        if send.ended is None:
            return False
        looks = self._trace.reads_for(self._trace.write_of(send))
        misses = sorted(at for at in looks if send.ended <= at <= until)
        return bool(misses) and misses[-1] - misses[0] >= min(
            history.settle, 1 if send.answered else math.inf
        )

    def _repeats(self, place, made):
        """Entries own no more records of a request than callers meant to write."""
        trace, spent, latest = self._trace, Counter(), {}
        for line in made:
            if line.id not in trace.owners:
                latest.setdefault(trace.write_of(line.send).request, line)
                continue
            maker = trace.calls[trace.owners[line.id].tag]
            write, request = maker.write, maker.write.request
            earlier = latest.get(write) or latest.get(request)
            latest[write] = latest[request] = line
            calls = [
                call
                for call in trace.calls_at[place]
                if call.write.request == request and call.began <= max(line.at, maker.began)
            ]
            retries = sum(call.is_retry for call in calls)
            allowed = {None: len(calls) - retries}
            if write.old_id:  # its tombstone may have been glued, so that the repeat finds the old record
                allowed[OVERRULED] = min(self._discarded[request], retries)
            if not write.is_known_again:
                allowed[UNHEARD] = sum(call.succeeded and not call.heard for call in calls)
                allowed[OVERRULED] = min(self._discarded[request], retries) + self._forced[write.value]
                is_left = spent[request, REPLAYED] + spent[request, TWINNED] < retries
                if limit := is_left and earlier and self._why_repeated(earlier, line, maker):
                    # A retry's copy is the limit's, and leaves the records that callers meant to them.
                    allowed = ({} if maker.is_retry else allowed) | {limit: math.inf}
            if limits := [limit for limit, most in allowed.items() if spent[request, limit] < most]:
                spent[request, limits[0]] += 1
                self.excused.update(filter(None, limits[:1]))
            else:
                yield "duplicate", f"{maker.tag} repeats a request, and made another {write.value}"

    def _why_repeated(self, earlier, line, maker):
        """The limit that explains a request's second record by what came after its first, if any."""
        trace = self._trace
        between = [
            each
            for each in trace.lines_at[line.place]
            if trace.rank[earlier] < trace.rank[each] < trace.rank[line]
            and (each.content or each.id == earlier.id)
        ]
        if any(each.content != line.content for each in between):
            return REPLAYED
        # The proxy adopts a record of the same value, if it can see that one when the request comes.
        is_unseen = (
            (each.freed or each.at) > maker.began or each.id in trace.removals
            for each in (earlier, *between[-1:])
        )
        return TWINNED if between and any(is_unseen) else None
