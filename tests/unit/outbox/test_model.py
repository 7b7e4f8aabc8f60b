"""The store against a model that is a list, through any order of changes, failures and restarts."""

import sqlite3
from collections import Counter
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from outbox.edits import Edits
from outbox.entry import FINISHED, MOVES, OPEN, IllegalMove, Move, Request, Stale, State
from outbox.files import OutboxError
from outbox.retention import Bounds, prune_some
from outbox.rows import Filter
from outbox.store import Database
from proxy.duckbrain.lines import line_of
from tests.entries import REQUEST, draft, make_move

KEYS, NAMESPACES = ("/a", "/a_"), ("h3", "other", "")
has_rows = precondition(lambda self: self.queue)


@dataclass(eq=False)
class Row:
    id: int
    namespace: str
    key: str
    request: Request
    state: State = State.PENDING
    parked_from: State | None = None
    history: list = field(default_factory=lambda: ["record"])

    def queues_with(self, namespace, key):
        return self.key == key and (self.namespace == namespace or "" in (self.namespace, namespace))

    def destinations(self):
        return {
            move: target
            for source, move, target in MOVES
            if source is self.state and (move is not Move.RETRY or self.parked_from in (None, target))
        }


class Store(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.folder = TemporaryDirectory()
        self.queue, self.recorded = [], 0
        self.open()

    def open(self):
        self.database = Database(Path(self.folder.name, "outbox.db"))
        self.database.connection.execute("PRAGMA synchronous = OFF")
        self.edits = self.database.edits

    def teardown(self):
        self.database.close()
        self.folder.cleanup()

    def is_head(self, row):
        earlier = self.queue[: self.queue.index(row)]
        held = any(each.state in OPEN and each.queues_with(row.namespace, row.key) for each in earlier)
        return row.state in OPEN and not held

    @rule(namespace=st.sampled_from(NAMESPACES), key=st.sampled_from(KEYS), body=st.binary(max_size=9))
    def record(self, namespace, key, body):
        """In one commit with a change that fails half done."""
        request = REQUEST._replace(body=body)
        new = draft(key, namespace=namespace, body_namespace=None if namespace else "")

        def half_done(edits):
            edits.record(new, request)
            raise Stale

        failure, entry = self.database.commit([half_done, partial(Edits.record, draft=new, request=request)])
        self.recorded += 1
        assert (type(failure), entry.id) == (Stale, self.recorded)
        self.queue.append(Row(entry.id, namespace, key, request))

    @has_rows
    @rule(data=st.data(), steps=st.integers(1, 4))
    def move(self, data, steps):
        row = data.draw(st.sampled_from(self.queue))
        for _ in range(steps):
            if not (legal := row.destinations()):
                return
            move, entry = data.draw(st.sampled_from(list(legal))), self.edits.entry(row.id)
            lands = move in (Move.ACCEPT, Move.ADOPT)
            namespace, memory_id = (row.namespace or "h3", "an id") if lands else (None, None)
            change = partial(
                Edits.move,
                entry=entry,
                move=move,
                at=2000,
                cause="a cause",
                namespace=namespace,
                memory_id=memory_id,
            )
            if move is Move.SEND and not self.is_head(row):
                assert type(self.database.commit([change])[0]) is Stale
                return
            _, again = self.database.commit([change, change])
            assert type(again) is Stale
            row.parked_from = row.state if move is Move.PARK else None
            row.state, row.namespace = legal[move], namespace or row.namespace
            if move in (Move.MISS, Move.FORCE) and not entry.names_namespace:
                row.namespace = ""
            row.history.append(move)

    @has_rows
    @rule(data=st.data())
    def move_illegally(self, data):
        row = data.draw(st.sampled_from(self.queue))
        move = data.draw(st.sampled_from([move for move in Move if move not in row.destinations()]))
        with pytest.raises(IllegalMove):
            self.database.commit_one(lambda edits: make_move(edits, edits.entry(row.id), move))

    @precondition(lambda self: any(row.state is State.PENDING for row in self.queue))
    @rule(data=st.data())
    def requeue(self, data):
        row = data.draw(st.sampled_from([row for row in self.queue if row.state is State.PENDING]))
        self.database.commit_one(lambda edits: edits.requeue(edits.entry(row.id), at=2000))
        self.queue.remove(row)
        self.queue.append(row)
        row.history.append("requeue")

    @rule()
    def fail_a_commit(self):
        def no_room(_):
            raise sqlite3.OperationalError("database or disk is full")

        with pytest.raises(OutboxError):
            self.database.commit([partial(Edits.record, draft=draft(), request=REQUEST), no_room])

    @has_rows
    @rule()
    def restart(self):
        self.database.close()
        self.open()

    @has_rows
    @rule()
    def prune(self):
        def stays(row):
            """A key's last confirmed entry keeps an earlier unfinished one from replacing its value."""
            at = self.queue.index(row)
            earlier = (each for each in self.queue[:at] if each.queues_with(row.namespace, row.key))
            later = (
                each
                for each in self.queue[at + 1 :]
                if (each.namespace, each.key) == (row.namespace, row.key)
            )
            return row.state not in FINISHED or (
                row.state is State.CONFIRMED
                and any(each.state not in FINISHED for each in earlier)
                and not any(each.state is State.CONFIRMED for each in later)
            )

        self.database.commit_one(partial(prune_some, bounds=Bounds(retention=1), now=9000, line_of=line_of))
        self.queue = list(filter(stays, self.queue))

    @invariant()
    def holds_what_the_model_does(self):
        edits = self.edits
        entries = sorted(edits.matching(Filter()), key=lambda entry: entry.position)
        for entry, row in zip(entries, self.queue, strict=True):
            for name in ("id", "namespace", "key", "state", "parked_from"):
                assert getattr(entry, name) == getattr(row, name)
            assert edits.request(row.id) == row.request
            assert [event.action for event in edits.history(row.id)] == row.history
            assert edits.is_head(entry) == self.is_head(row)
        assert Counter(edits.counts()) == Counter(row.state for row in self.queue)
        assert edits.unfinished_bytes() == sum(
            row.request.size for row in self.queue if row.state not in FINISHED
        )

    @invariant()
    def knows_whose_turn_it_is(self):
        for namespace in NAMESPACES:
            for key in KEYS:
                rows = [row for row in self.queue if row.state in OPEN and row.queues_with(namespace, key)]
                assert self.edits.has_open(namespace, key) == bool(rows)
                heads = {entry.id for entry in self.edits.heads(namespace, key)}
                assert heads == {row.id for row in rows if self.is_head(row)}


TestStore = Store.TestCase
TestStore.settings = settings(max_examples=25, stateful_step_count=30)
