"""A finished history, indexed: which call, entry and send each of DuckBrain's lines stems from."""

import math


class Groups(dict):
    """Items by what `by` gives for each. Asking for a group that isn't there adds none."""

    def __init__(self, items, by):
        for item in items:
            self.setdefault(by(item), []).append(item)

    def __missing__(self, _):
        return []


class Trace:
    def __init__(self, history):
        self.history, self.calls, self.rows = history, history.calls, history.rows
        # Each record's first tombstone.
        self.removals = {line.id: line for line in reversed(history.lines) if line.content is None}
        self.records = {
            line.id: line
            for line in history.lines
            if line.content is not None and (line.id in history.on_disk or line.id in self.removals)
        }
        self.rank = {line: number for number, line in enumerate(history.lines)}
        self.sends = [send for send in history.sends if send.tag in self.calls]
        # A repeat that adopts a record without a send of its own has made none.
        senders = {send.tag for send in self.sends}
        self.owners = {
            row.entry.memory_id: row
            for row in reversed(self.rows.values())
            if row.tag in senders and self.write_of(row).content
        }
        self.lines_at = Groups(history.lines, lambda line: line.place)
        self.calls_at = Groups(self.calls.values(), lambda call: call.write.place)
        self.sends_at = Groups(self.sends, lambda send: self.write_of(send).place)
        self.rows_at = Groups(self.rows.values(), lambda row: self.write_of(row).place)

    def write_of(self, row_or_send):
        return self.calls[row_or_send.tag].write

    def holds(self, memory_id, write):
        return memory_id in self.records and self.records[memory_id].value == write.value

    def removed_at(self, memory_id):
        return self.removals[memory_id].at if memory_id in self.removals else math.inf

    def hidden_at(self, memory_id):
        """From when reads could tell that it was removed."""
        removal = self.removals.get(memory_id)
        return max(removal.freed or removal.at, removal.listed) if removal else math.inf

    def reads_for(self, write):
        """When DuckBrain served a read that would have shown whether this write had happened."""
        return self.history.looks[write.place] + self.history.asked[write.old_id]

    def is_traced(self, line):
        return line.send is not None and line.send.tag in self.calls
