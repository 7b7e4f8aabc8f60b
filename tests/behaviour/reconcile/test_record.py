"""`record` exits 0 only when its content is confirmed under the tick's key."""

import pytest

from proxy.testing import Fault
from tests.behaviour.reconcile.helpers import both, entries, narrate


@both
async def test_a_narration_is_written_once_under_the_family_in_use(operator, brain, route, tmp_path):
    narrate(brain, 3, family="/project/h3/tick/{}")
    narrate(brain, 4)
    (tmp_path / "text").write_text("tick 5 🦆\n", encoding="utf-16")

    receipt = await operator.run("record", "5", "--content-file", tmp_path / "text")
    again = await operator.run("record", "5", input="tick 5 🦆\n")

    [record] = brain.records("h3", "/tick/5")
    expected = {
        "namespace": "h3",
        "tick": 5,
        "key": "/tick/5",
        "id": record["id"],
        "time": record["timestamp"],
    }
    assert (receipt, again) == (expected | {"written": True}, expected | {"written": False})
    assert (record["embedding_text"], len(brain.posts)) == ("tick 5 🦆\n", 1)
    assert [entry.origin for entry in entries(operator.outbox)] == ["record"]


@pytest.mark.parametrize("flags", [[], ["--key-template", "/t/{tick:04d}", "--accept", "/tick/{tick}"]])
async def test_other_content_under_any_accepted_key_fails_and_stays(operator, brain, flags):
    narrate(brain, 5)

    assert "/tick/5 already has a record" in await operator.run("record", "5", *flags, input="new", status=1)
    assert brain.posts == []


async def test_a_write_that_is_not_confirmed_fails_and_a_rerun_finishes_it(operator, brain, route):
    brain.inject(Fault.false_201(), on="post")
    flags = ("5", "--key-template", "/t/{tick:04d}", "--retries", "1")

    assert "/t/0005 is not confirmed" in await operator.run("record", *flags, input="text", status=1)
    await operator.run("record", *flags, input="text")
    assert [record["key"] for record in brain.records("h3")] == ["/t/0005"]
    assert [entry.state for entry in entries(operator.outbox)] == ["confirmed"]


async def test_no_family_is_chosen_from_an_unreadable_namespace(operator, brain):
    narrate(brain, 4)
    brain.tear("h3")

    assert "unreadable" in await operator.run("record", "5", input="text", status=3)
    assert brain.posts == []


async def test_the_proxy_keeps_a_narration_with_a_fixed_key_through_an_outage(operator, brain, rig):
    operator.api = rig.url
    await brain.stop()
    await operator.run("record", "5", "--key-template", "/tick/{tick}", "--wait", "2", input="text", status=1)
    await brain.start()

    await rig.drained()
    assert [record["key"] for record in brain.records("h3")] == ["/tick/5"]


@pytest.mark.parametrize(
    ("content", "cause"),
    [(b" \n", "is empty"), (b"caf\xe9", "not UTF-8"), (b"x" * 500_000, "--max-body")],
    ids=["blank", "latin", "long"],
)
async def test_unusable_content_is_refused_before_any_request(operator, brain, content, cause):
    assert cause in await operator.run("record", "5", input=content, status=2)
    assert brain.requests == []
