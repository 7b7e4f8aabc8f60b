"""What is true of DuckBrain's records in a run, and the checker that holds recovery against it.

It reads DuckBrain's files with a parser of its own after each change, and is told who made that change. It
never asks the product what is lost or deleted. Each write has a text of its own, so a record that was written
again over HTTP can be traced to its *value* by that text.
"""

import json
import math
from collections import Counter
from dataclasses import dataclass, field
from functools import lru_cache
from typing import NamedTuple

# What no proxy could know. Nothing else excuses a violation.
UNSEEN_DELETION = "a deletion was lost before anything had seen it"
BRIEF_RETURN = "a lost record came back and was deleted directly, between two checks"
OVERTAKEN = "a backup or a direct write came after the last look"
BACKUP_AFTER_REWRITE = "a backup was put back after a rewrite"
DOUBT = "a check without the store had found it missing under a listed key"
NAMESPACE_GONE = "its namespace was gone, and took -n"
REOPENED = "a power cut had reopened its entry"
COPIED_OVER_HTTP = "August had served its copy with null for other records' attributes"

_KEPT = ("key", "domain", "timestamp", "author", "embedding_text", "attributes")
_parse = lru_cache(4096)(json.loads)


class Violation(NamedTuple):
    kind: str
    detail: str


@dataclass(eq=False)
class Value:
    text: str
    place: tuple[str, str]
    # Ids. Delivery can store a write twice, if DuckBrain loses the first record before its read-back.
    originals: list[str] = field(default_factory=list)
    rewrites: list[str] = field(default_factory=list)
    is_direct: bool = False
    # From when the proxy answers for it: it has confirmed it, or has said that its copy covers it.
    owed_since: float = math.inf
    # Somebody has asked to delete one of its records, with whatever result.
    is_unwanted: bool = False
    # The tombstone that took its last record.
    deleted_as: str | None = None
    missing_since: float = math.inf
    # When a caller's DELETE got 404 for it, if it has been missing ever since.
    given_up_at: float = math.inf
    # A whole check has run since it went missing.
    is_noticed: bool = False
    # It was missing while recovery ran, and no whole check has seen it since.
    was_due: bool = False
    has_returned: bool = False
    is_in_doubt: bool = False

    @property
    def ids(self):
        return self.originals + self.rewrites

    def __str__(self):
        return f"{self.text} under {' '.join(self.place)}"


@dataclass
class Deletion:
    # When the proxy confirmed it, or a whole check with the store had seen its tombstone.
    known_at: float = math.inf
    was_lost: bool = False
    # Made through the proxy. Until that confirms it, a PUT may still be half done, or a DELETE given up.
    is_callers: bool = False


@dataclass(eq=False)
class Check:
    """A run of `recover`, or a round of `serve`."""

    name: str
    began: float
    has_store: bool
    live: set[str]
    tombstones: set[str]


class Truth:
    def __init__(self, root, clock, note):
        self.violations, self.excused, self.events = [], Counter(), Counter()
        self.values: dict[str, Value] = {}
        # By id: each record as DuckBrain wrote it, and each deletion.
        self.rows, self.deletions = {}, {}
        self.on_disk, self.live, self.tombstones = {}, set(), set()
        # The namespaces that have been missing, unless a whole check has then seen the whole store empty.
        self.were_gone = set()
        # Those that a check may have seen missing while another stood.
        self._went_alone = set()
        self._root, self._clock, self._note = root, clock, note
        # When each record last turned up without the proxy's doing.
        self._turned_up: dict[str, float] = {}
        self._disturbed_at = -math.inf
        self._checks: list[Check] = []

    def value_of(self, memory_id):
        return self.values[self.rows[memory_id]["embedding_text"]]

    def _fail(self, kind, detail):
        if (violation := Violation(kind, detail)) not in self.violations:
            self._note(f"VIOLATION {kind}: {detail}")
            self.violations.append(violation)

    def _unless(self, excuse, kind, detail):
        if excuse:
            self._note(f"excused, since {excuse}: {detail}")
            self.excused[excuse] += 1
        else:
            self._fail(kind, detail)

    # Changes of the disk

    def _read(self):
        """Gives the records that have become live, and the new tombstones."""
        rows, tombstones = {}, set()
        for folder in sorted(self._root.iterdir()):
            manifest = folder / "manifest.json"
            for partition in _parse(manifest.read_bytes())["partitions"] if manifest.exists() else ():
                for file in sorted((folder / partition).glob("*.jsonl")):
                    for row in map(_parse, file.read_bytes().splitlines()):
                        if row["action"] == "tombstone":
                            tombstones.add(row["id"])
                        else:
                            rows[row["id"]] = row | {"namespace": folder.name}
        live = rows.keys() - tombstones
        new = sorted(live - self.live), sorted(tombstones - self.tombstones)
        for memory_id in self.tombstones - tombstones:
            self.deletions.setdefault(memory_id, Deletion()).was_lost = True
        self.on_disk, self.live, self.tombstones = rows, live, tombstones
        return new

    def _take_stock(self):
        listed = {(row["namespace"], row["key"]) for row in self.on_disk.values()}
        there = {each.name for each in self._root.iterdir()}
        if there or self._checks:
            self.were_gone |= {each.place[0] for each in self.values.values()} - there
        if there and self._checks:
            self._went_alone |= {each.place[0] for each in self.values.values()} - there
        is_blind = any(not check.has_store for check in self._checks)
        # No route shows a tombstone, so without the store a deletion is lost with its record's line.
        for memory_id in self.deletions.keys() - self.on_disk.keys() if is_blind else ():
            self.deletions[memory_id].was_lost = True
        for value in self.values.values():
            if self.live.isdisjoint(value.ids):
                value.missing_since = min(value.missing_since, self._clock())
                value.was_due |= bool(self._checks)
                value.is_in_doubt |= is_blind and value.place in listed
            elif value.missing_since < math.inf:
                value.missing_since, value.is_noticed, value.has_returned = math.inf, False, value.was_due
                value.given_up_at = math.inf

    def _register(self, memory_id, *, is_rewrite=False):
        row = self.rows[memory_id] = self.on_disk[memory_id]
        text = row["embedding_text"]
        value = self.values.setdefault(text, Value(text, (row["namespace"], row["key"])))
        (value.rewrites if is_rewrite else value.originals).append(memory_id)

    def written(self, *, is_direct):
        """DuckBrain has carried out a caller's request."""
        records, tombstones = self._read()
        for memory_id in records:
            self._register(memory_id)
            if is_direct:
                self._turned_up[memory_id] = self._clock()
                self.value_of(memory_id).is_direct = True
        for memory_id in tombstones:
            deletion = self.deletions.setdefault(memory_id, Deletion())
            deletion.was_lost, deletion.is_callers = False, not is_direct
            value = self.value_of(memory_id)
            value.is_unwanted = True
            if self.live.isdisjoint(value.ids):
                value.deleted_as = memory_id
        self._take_stock()

    def disturbed(self):
        """Lines have been lost, or a backup's have come."""
        self._disturbed_at = self._clock()
        self._turned_up |= dict.fromkeys(self._read()[0], self._clock())
        self._take_stock()

    def rewritten(self, *, looked_at, sent_at):
        """DuckBrain has carried out a POST of recovery's."""
        for memory_id in self._read()[0]:
            self._register(memory_id, is_rewrite=True)
            self.events["written again"] += 1
            self._check_return(memory_id, looked_at, sent_at)
        self._take_stock()

    def worked(self, check):
        """One of recovery's threads has run, and may have written into the store."""
        records, tombstones = self._read()
        for memory_id in tombstones:
            self.events["deletions put back"] += 1
            self._note(f"the tombstone of {memory_id} is put into the store")
            if not self.value_of(memory_id).is_unwanted:
                self._fail("lost", f"recovery has deleted {self.value_of(memory_id)}")
        for memory_id in records:
            self.events["put back"] += 1
            self._note(f"{memory_id} is put into the store")
            now, first = self.on_disk[memory_id], self.rows[memory_id]
            if changed := [name for name in (*_KEPT, "namespace") if now.get(name) != first.get(name)]:
                value, is_padded = self.value_of(memory_id), not any(now["attributes"].values())
                excuse = value.is_direct and changed == ["attributes"] and is_padded and COPIED_OVER_HTTP
                self._unless(excuse, "altered", f"{value} is back with another {changed[0]}")
            self._check_return(memory_id, check.began, self._clock())
        if records or tombstones:
            self._take_stock()

    def _check_return(self, memory_id, looked_at, acted_at):
        """Recovery has made this record live."""
        value = self.value_of(memory_id)
        is_single = len(value.originals) == 1

        def unseen(others):
            is_late = all(self._turned_up.get(each, -math.inf) >= looked_at for each in others)
            return OVERTAKEN if is_late else None

        deletion = self.deletions.get(memory_id) or (is_single and self.deletions.get(value.deleted_as))
        if deletion:
            excuse = UNSEEN_DELETION if deletion.was_lost else BRIEF_RETURN if value.has_returned else None
            self._unless(deletion.known_at >= acted_at and excuse, "deletion undone", f"{value} is back")
        if value.given_up_at < acted_at:
            self._fail("deletion undone", f"{value} is back, though a caller deleted it while it was lost")
        twins = [each for each in value.ids if each in self.live and each != memory_id]
        if len(twins) >= len(value.originals):
            self._unless(unseen(twins), "copy", f"recovery has doubled {value}")
        under_key = [each for each in sorted(self.live) if self.value_of(each).place == value.place]
        top = max(under_key, key=self._time_of)
        first_at = max(map(self._time_of, self.value_of(top).originals))
        later = [each for each in under_key if self._time_of(self.value_of(each).originals[0]) > first_at]
        if later and memory_id in (top, *later):
            excuse = unseen(later if memory_id == top else [top])
            self._unless(excuse, "buried", f"{self.value_of(later[0])} lies below {self.value_of(top).text}")

    def _time_of(self, memory_id):
        return self.rows[memory_id]["timestamp"]

    # What callers were told

    def asked_to_delete(self, memory_id):
        self.value_of(memory_id).is_unwanted = True

    def not_found(self, memory_id, *, asked_at):
        """A caller has deleted a record that was lost, and takes the 404 for the end of it."""
        value = self.value_of(memory_id)
        if value.ids == [memory_id] and max(value.owed_since, value.missing_since) < asked_at:
            self.events["lost records deleted"] += 1
            value.given_up_at = min(value.given_up_at, self._clock())

    def confirmed(self, new_id, old_id):
        now = self._clock()
        if new_id in self.rows:
            value = self.value_of(new_id)
            value.owed_since = min(value.owed_since, now)
        if old_id:
            deletion, value = self.deletions.setdefault(old_id, Deletion()), self.value_of(old_id)
            if deletion.known_at == math.inf and self.live.isdisjoint(set(value.ids) - {old_id}):
                value.deleted_as = old_id
            deletion.known_at = min(deletion.known_at, now)

    def reopened(self, text):
        """A power cut has undone its confirmation, so it is delivery's again until the next one."""
        if (value := self.values.get(text)) and value.owed_since < math.inf and value.ids == value.originals:
            self.excused[REOPENED] += 1
            value.owed_since, value.is_noticed = math.inf, False

    # What checks say

    def begin(self, name, *, has_store):
        self._checks.append(check := Check(name, self._clock(), has_store, self.live, self.tombstones))
        self._take_stock()
        return check

    def abandon(self, check):
        self._checks.remove(check)

    def _missing(self, check):
        """What the check had to miss. After a loss in its midst, only what was missing all along."""
        until = check.began if self._disturbed_at >= check.began else math.inf
        return [
            value
            for value in self.values.values()
            if value.owed_since <= check.began and not value.is_unwanted and value.missing_since < until
        ]

    def _undeleted(self, check):
        """The records that were served all along, although the proxy knew of their deletion."""
        return [
            memory_id
            for memory_id, deletion in self.deletions.items()
            if deletion.known_at <= check.began
            and memory_id in self.live & check.live
            and self._turned_up.get(memory_id, -math.inf) < check.began
        ]

    def finish(self, check, *, read, is_verified=False, covers_all=False):
        """`read` are the namespaces that it claims to have checked."""
        missing = self._missing(check)
        if is_verified:
            self.events["VERIFIED"] += 1
            for value in missing:
                self._fail("false VERIFIED", f"{check.name} passes while {value} is missing")
            for memory_id in self._undeleted(check):
                self._fail("false VERIFIED", f"{check.name} passes while {self.value_of(memory_id)} is back")
        for value in missing:
            value.is_noticed |= value.place[0] in read
        if self._disturbed_at < check.began and self.were_gone <= read and not any(self._root.iterdir()):
            self.were_gone &= self._went_alone
        for memory_id, row in self.rows.items() if self._disturbed_at < check.began else ():
            value = self.value_of(memory_id)
            if row["namespace"] not in read:
                continue
            if memory_id in check.live and memory_id in self.live:
                value.was_due = value.has_returned = False
                if covers_all:
                    value.owed_since = min(value.owed_since, self._clock())
            is_known = value.owed_since <= check.began and value.ids == [memory_id]
            if check.has_store and is_known and memory_id in check.tombstones:
                deletion = self.deletions[memory_id]
                if not deletion.is_callers:
                    deletion.known_at = min(deletion.known_at, self._clock())

    def noticed(self):
        return [each for each in self.values.values() if each.is_noticed and not each.is_unwanted]

    def said_ok(self):
        for value in self.noticed():
            self._fail("false OK", f"status has no finding while {value} is missing, and has been checked")

    def at_the_end(self, check, report):
        """`check` was a `recover --apply` with a writable store, after the faults had stopped."""
        unclear = {each["memory_id"] for each in report["unclear"]}
        for value in self._missing(check):
            is_honest = value.is_in_doubt and not unclear.isdisjoint(value.ids)
            self._unless(is_honest and DOUBT, "not restored", f"{value} is still missing")
        for memory_id in self._undeleted(check):
            self._fail("deletion undone", f"{self.value_of(memory_id)} is still served")
        for value in self.values.values():
            if len(self.live.intersection(value.ids)) > len(value.originals):
                is_backups = any(each in self._turned_up for each in value.ids)
                self._unless(is_backups and BACKUP_AFTER_REWRITE, "copy", f"{value} ends up doubled")
        for each in report["lost"]:
            if each["memory_id"] in self.live:
                self._fail("false alarm", f"{self.value_of(each['memory_id'])} is served, and called lost")
