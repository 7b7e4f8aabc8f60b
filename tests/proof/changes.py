"""What the checker asks of a PUT, a DELETE or a `forget`, beyond what it asks of every write."""

import json
import math

from outbox.entry import State


def violations(trace, copies):
    for call in trace.calls.values():
        if call.succeeded and call.write.old_id:
            yield from _success(trace, call)
    for row in trace.rows.values():
        if trace.write_of(row).old_id:
            yield from _entry(trace, copies, row)


def finishes_a_put(trace, send):
    """Whether it is the one request that the proxy makes up: the POST after a PUT that stopped halfway."""
    write = trace.write_of(send)
    has_put = any(each.tag == send.tag and each.method == "PUT" for each in trace.sends_at[write.place])
    return (
        (write.method, send.method) == ("PUT", "POST")
        and send.target == f"/api/memories?namespace={write.place[0]}"
        and json.loads(send.body).items() >= {"key": write.key, "content": write.content}.items()
        and trace.removed_at(write.old_id) <= send.sent
        # If a crash kept its PUT from leaving, the proxy takes an outsider's delete for its work.
        and (has_put or not trace.removals[write.old_id].send)
    )


def _success(trace, call):
    old_id = call.write.old_id
    gone = trace.removed_at(old_id)
    if gone > call.ended:
        yield "false success", f"{call.tag} was told that {old_id} is gone"
    elif not any(gone <= at <= call.ended for at in trace.reads_for(call.write)):
        yield "not read back", f"{call.tag} was answered before {old_id} was seen to be gone"


def _entry(trace, copies, row):
    entry, write = row.entry, trace.write_of(row)
    own = [line for line in trace.lines_at[write.place] if line.send and line.send.tag == row.tag]
    if entry.state is State.CONFIRMED and trace.removed_at(write.old_id) == math.inf:
        yield "lost", f"entry {entry.id} is confirmed, but {write.old_id} is still there"
    is_half = write.content and not any(line.content for line in own)
    # While its tombstone was hidden, another request may have replaced or removed the record in full.
    others = (each.entry for each in trace.rows_at[write.place] if each is not row)
    is_moot = is_half and any(
        each.target_id == write.old_id and each.state is State.CONFIRMED for each in others
    )
    if entry.state is State.REJECTED and not is_moot and not all(map(copies.why_unseen, own)):
        yield "lost" if is_half else "false failure", f"entry {entry.id} is rejected, but took effect"

    asked = [call.began for call in trace.calls_at[write.place] if call.write.request == write.request]
    asked += [at for at, tag in trace.history.retried if tag == row.tag]
    for send in trace.sends_at[write.place]:
        is_own = send.tag == row.tag and not finishes_a_put(trace, send)
        if is_own and not any(at <= send.sent <= at + trace.history.deadline for at in asked):
            yield "too late", f"{send.tag} was sent when its caller's deadline had passed"
