"""Made-up histories on either side of what the checker allows."""

from collections import Counter

import pytest

from outbox.entry import State
from tests.entries import draft
from tests.proof import checker, copies
from tests.proof.history import History, Line, Row, Send
from tests.proof.writes import Write


class Script(History):
    """Everything takes a second. An entry has the number of the request that made it."""

    def __init__(self):
        self.now = 0
        super().__init__(self.tick, settle=3, deadline=5)

    def tick(self):
        self.now += 1
        return self.now

    def look_up(self, write, times):
        self.looks[write.place] += [self.tick() for _ in range(times)]

    def write(self, place, content, send=None, *, old_id=None):
        self.lines.append(line := Line(old_id or f"m{len(self.lines)}", place, content, self.tick(), send))
        (self.on_disk.add if content else self.on_disk.remove)(line.id)
        return line

    def post(self, call, *, lands_after_looks=0):
        write = call.write
        send = Send(call.tag, write.method, write.target, call.body, self.tick(), ended=self.tick())
        self.sends.append(send)
        self.look_up(write, lands_after_looks)
        if write.old_id:
            self.write(write.place, None, send, old_id=write.old_id)
        return write.content and self.write(write.place, write.content, send)

    def record(self, call, state, memory_id=None):
        number = call.entry_id = int(call.tag.removeprefix("call-"))
        entry = draft(
            call.write.key, id=number, position=number, state=state, memory_id=memory_id, attempts=1
        )
        self.rows[number] = Row(entry, call.tag, call.body, [])

    def deliver(self, call, *, status=201, state=State.CONFIRMED):
        line = self.post(call)
        call.memory_id = line and line.id
        self.record(call, state, call.memory_id or call.write.old_id)
        self.served[call.memory_id] = self.tick()
        self.asked[call.write.old_id].append(self.now)
        call.ended, call.status, call.succeeded = self.tick(), status, status < 300
        return call

    def join(self, write, earlier):
        """A request that joins the entry of an earlier one, and fails."""
        call = self.begin(write)
        call.ended, call.status, call.entry_id = self.tick(), 503, earlier.entry_id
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
        (lambda script: script.on_disk.clear(), ["false success", "lost"]),
        (
            lambda script: setattr(script.lines[0], "content", "B"),
            ["false success", "lost", "wrong last value"],
        ),
        (lambda script: script.served.update(m0=99), ["not read back"]),
        (lambda script: script.rows.clear(), ["lost", "unrecorded", "duplicate"]),
        (lambda script: setattr(script.sends[0], "body", b"{}"), ["invented"]),
        (lambda script: script.on_disk.add("other"), ["invented"]),
        (lambda script: script.idle.update({(1, False): 6, (1, True): 40}), []),
        (lambda script: script.idle.update({(1, False): 7, (1, True): 41}), ["idle", "idle"]),
        (lambda script: script.pauses.extend([0, 9]), ["sent in a pause"]),
    ],
)
def test_a_success_must_be_backed_by_everything_else(script, spoil, kinds):
    script.deliver(script.begin(Write("/k", "A")))
    spoil(script)

    assert script.verdict() == Counter(kinds)


def test_an_entry_may_not_stay_open(script):
    script.deliver(script.begin(Write("/k", "A")), status=503, state=State.POSTED)

    assert script.verdict() == {"stuck": 1}


@pytest.mark.parametrize(("looks", "expected"), [(0, "duplicate"), (3, "duplicate"), (4, copies.LATE)])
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

    assert script.verdict() == {copies.LATE: 1, "duplicate": 1}


@pytest.mark.parametrize(("looks", "expected"), [(3, "duplicate"), (4, copies.MENDED)])
def test_a_line_that_a_mend_freed_after_the_proof_is_no_late_landing(script, looks, expected):
    call = script.begin(Write("/k", "A"))
    glued = script.post(call)
    script.look_up(call.write, looks)
    glued.freed = script.tick()
    script.deliver(call)

    assert script.verdict() == {expected: 1}


def test_a_late_landing_that_was_adopted_excuses_no_other_copy(script):
    for looks in (0, 4):
        call = script.begin(Write("/k", "A"))
        line = script.post(call, lands_after_looks=looks)
        script.record(call, State.CONFIRMED if looks else State.REJECTED, line.id if looks else None)
        call.ended = script.tick()

    assert script.verdict() == {"duplicate": 1}


@pytest.mark.parametrize(
    ("at", "is_served", "expected"),
    [(0, True, "duplicate"), (4, True, copies.JUMPED), (4, False, "duplicate"), (9, True, "duplicate")],
)
def test_a_jump_excuses_only_a_record_that_it_made_look_old(script, at, is_served, expected):
    call = script.begin(Write("/k", "A"))
    line = script.post(call)
    script.served[line.id] = script.tick() if is_served else 99
    script.deliver(call)
    script.jumps.append(at)

    assert script.verdict() == {expected: 1}


@pytest.mark.parametrize(("looks", "expected"), [(0, "duplicate"), (4, copies.DELETED)])
def test_an_outsiders_delete_excuses_a_resend_after_the_proof(script, looks, expected):
    call = script.begin(Write("/k", "A"))
    script.write(call.write.place, None, old_id=script.post(call).id)
    script.look_up(call.write, looks)
    script.deliver(call)

    assert script.verdict() == {expected: 1}


@pytest.mark.parametrize(
    ("between", "headers", "expected"),
    [
        ("", {}, "duplicate"),
        ("A", {}, "duplicate"),
        ("B", {}, copies.REPLAYED),
        ("B", {"Idempotency-Key": "1"}, "duplicate"),
    ],
)
def test_a_retry_may_add_a_copy_only_once_its_value_is_overwritten(script, between, headers, expected):
    write = Write("/k", "A", headers=headers)
    script.deliver(script.begin(write), status=503)
    for content in between:
        script.deliver(script.begin(Write("/k", content, headers={"X-API-Key": "another"})))
    script.deliver(script.begin(write))

    assert script.verdict() == {expected: 1}


def test_a_retry_may_add_a_copy_of_a_value_that_landed_again_unseen(script):
    write = Write("/k", "A")
    script.deliver(script.begin(write), status=503)
    retry = script.begin(write)
    script.write(write.place, "A")
    script.deliver(retry)

    assert script.verdict() == {copies.TWINNED: 1}


@pytest.mark.parametrize(
    ("later", "is_deleted", "expected"), [("A", False, 0), ("B", False, 1), ("B", True, 0)]
)
def test_a_success_must_find_its_value_the_newest(script, later, is_deleted, expected):
    first = script.deliver(script.begin(Write("/k", "A")), status=503)
    second = script.deliver(script.begin(Write("/k", later)))
    if is_deleted:
        script.write(first.write.place, None, old_id=second.memory_id)
    retry = script.join(first.write, first)
    retry.status, retry.succeeded, retry.memory_id = 201, True, first.memory_id

    assert script.verdict()["stale success"] == expected


@pytest.mark.parametrize(
    ("spoil", "kinds"),
    [
        (lambda script: None, []),
        (lambda script: setattr(script.lines[1], "at", 99), ["false success"]),
        (lambda script: script.asked.clear(), ["not read back"]),
        (lambda script: setattr(script, "deadline", 0), ["too late"]),
        (lambda script: script.record(script.calls["call-2"], State.REJECTED), ["false failure"]),
    ],
)
def test_a_removal_is_made_in_time_seen_and_told_as_it_was(script, spoil, kinds):
    old_id = script.deliver(script.begin(Write("/k", "A"))).memory_id
    script.deliver(script.begin(Write("/k", None, old_id=old_id)))
    spoil(script)

    assert script.verdict() == Counter(kinds)


def test_two_writes_of_one_value_are_no_duplicate(script):
    for _ in range(2):
        script.deliver(script.begin(Write("/k", "A")))

    assert script.verdict() == {}


def test_records_must_stand_in_the_order_of_their_writes(script):
    for content in "AB":
        script.deliver(script.begin(Write("/k", content)))
    script.lines.reverse()

    # By the outbox, and by what the callers saw.
    assert script.verdict() == {"out of order": 2, "wrong last value": 1}


@pytest.mark.parametrize(("repeated", "expected"), [("CA", 0), ("A", 2)])
def test_a_repeat_may_land_before_later_writes_only_in_a_replay(script, repeated, expected):
    firsts = {content: script.begin(Write("/k", content)) for content in "ABC"}
    for call in firsts.values():
        script.record(call, State.PENDING)
        call.ended, call.status = script.tick(), 503
    for content in repeated:
        script.join(firsts[content].write, firsts[content])
    for call in firsts.values():
        script.record(call, State.CONFIRMED, script.post(call).id)

    assert script.verdict()["out of order"] == expected


def test_a_write_without_an_idempotency_key_may_repeat_one_with_a_key_but_not_the_reverse():
    plain, keyed = Write("/k", "A"), Write("/k", "A", headers={"Idempotency-Key": "a"})

    assert plain.may_repeat(keyed)
    assert not keyed.may_repeat(plain)
    assert not Write("/k", "B").may_repeat(keyed)
