"""Made-up histories on either side of what the checker allows."""

from collections import Counter

import pytest

from outbox.states import State
from tests.entries import draft
from tests.proof import checker
from tests.proof.history import History, Post, Row, Write


class Script(History):
    """Everything takes a second. An entry has the number of the request that made it."""

    def __init__(self):
        self.now = 0
        super().__init__(self.tick, settle=3)

    def tick(self):
        self.now += 1
        return self.now

    def post(self, call, *, lands_after_looks=0):
        post = Post(call.tag, call.write.target, call.write.body, self.tick(), ended=self.tick())
        self.looks.setdefault(call.write.place, []).extend(self.tick() for _ in range(lands_after_looks))
        post.record_id, post.landed = f"m{len(self.posts)}", self.tick()
        self.posts.append(post)
        namespace, key, content = call.write.value
        self.records.append(
            {"id": post.record_id, "namespace": namespace, "key": key, "embedding_text": content}
        )
        return post.record_id

    def deliver(self, call, *, status=201, state=State.CONFIRMED):
        number, memory_id = int(call.tag.removeprefix("call-")), self.post(call)
        entry = draft(
            call.write.key, id=number, position=number, state=state, memory_id=memory_id, attempts=1
        )
        self.rows[number] = Row(entry, call.tag, call.write.body, [])
        self.served[memory_id] = self.tick()
        call.ended, call.status, call.entry_id, call.memory_id = self.tick(), status, number, memory_id
        return call

    def verdict(self):
        violations, excused = checker.check(self)
        return Counter(each.kind for each in violations) + excused


@pytest.fixture
def script():
    return Script()


@pytest.mark.parametrize(
    ("spoil", "kinds"),
    [
        (lambda script: None, []),
        (lambda script: script.records.clear(), ["false success", "lost"]),
        (lambda script: script.records[0].update(key="/k/2"), ["false success", "lost"]),
        (lambda script: script.served.update(m0=99), ["not read back"]),
        (lambda script: script.rows.clear(), ["lost", "unrecorded", "duplicate"]),
        (lambda script: setattr(script.posts[0], "body", b"{}"), ["invented"]),
        (lambda script: script.records.append(script.records[0] | {"id": "other"}), ["invented"]),
    ],
)
def test_a_success_must_be_backed_by_everything_else(script, spoil, kinds):
    script.deliver(script.begin(Write("/k", "A")))
    spoil(script)

    assert script.verdict() == Counter(kinds)


def test_an_entry_may_not_stay_open(script):
    script.deliver(script.begin(Write("/k", "A")), status=503, state=State.POSTED)

    assert script.verdict() == {"stuck": 1}


@pytest.mark.parametrize(("looks", "expected"), [(0, "duplicate"), (3, "duplicate"), (4, checker.LATE)])
def test_a_landing_is_late_only_after_two_looks_with_time_to_settle_between(script, looks, expected):
    call = script.begin(Write("/k", "A"))
    script.post(call, lands_after_looks=looks)
    script.deliver(call)

    assert script.verdict() == {expected: 1}


def test_one_late_landing_excuses_one_copy(script):
    call = script.begin(Write("/k", "A"))
    script.post(call, lands_after_looks=4)
    script.post(call)
    script.deliver(call)

    assert script.verdict() == {checker.LATE: 1, "duplicate": 1}


@pytest.mark.parametrize(("at", "expected"), [(0, "duplicate"), (4, checker.JUMPED), (9, "duplicate")])
def test_a_jump_excuses_only_the_send_that_it_follows(script, at, expected):
    call = script.begin(Write("/k", "A"))
    script.post(call)
    script.deliver(call)
    script.jumps.append(at)

    assert script.verdict() == {expected: 1}


@pytest.mark.parametrize(
    ("between", "headers", "expected"),
    [("", {}, "duplicate"), ("B", {}, checker.REPLAYED), ("B", {"Idempotency-Key": "1"}, "duplicate")],
)
def test_a_retry_may_add_a_copy_only_once_its_value_is_overwritten(script, between, headers, expected):
    write = Write("/k", "A", headers=headers)
    script.deliver(script.begin(write), status=503)
    for content in between:
        script.deliver(script.begin(Write("/k", content)))
    script.deliver(script.begin(write))

    assert script.verdict() == {expected: 1}


def test_two_writes_of_one_value_are_no_duplicate(script):
    for _ in range(2):
        script.deliver(script.begin(Write("/k", "A")))

    assert script.verdict() == {}


def test_records_must_stand_in_the_order_of_their_writes(script):
    for content in "AB":
        script.deliver(script.begin(Write("/k", content)))
    script.records.reverse()

    assert script.verdict() == {"out of order": 2}  # by the outbox, and by what the callers saw
