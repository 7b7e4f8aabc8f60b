"""Content that DuckBrain serves otherwise than it was sent. The contract tests check the forms themselves."""

import pytest

from proxy.testing import Fault
from tests.behaviour.engine.helpers import both, contents
from tests.behaviour.mcp.calls import remember, send, sends, stored

UUID = "66DB1C5E-0000-4000-8000-00000000ABCD"


async def lose_the_reply_to(rig, brain, content):
    brain.inject(Fault.lost_reply())

    answer = await rig.post(content=content)

    [record] = brain.records("h3", "/tick/1")
    served = await rig.request("GET", f"/api/memories/{record['id']}?namespace=h3")
    assert served.json["content"] != content
    assert (answer.status, answer.json["id"], answer.json["content"]) == (201, record["id"], content)


@pytest.mark.parametrize(
    "content",
    [
        "2026-08-07" + "\n" * 70,
        "7-8-26 \t1:02:03 pm",
        "-Infinity",
        "23:59:59.9999999",
        "12:30:45.120",
        " " * 70 + "24:00",
    ],
)
async def test_a_date_or_time_in_a_new_namespace_is_written_once(rig, brain, content):
    await lose_the_reply_to(rig, brain, content)


@pytest.mark.parametrize("content", ["{" + UUID + "}", UUID.replace("-", ""), UUID.replace("-", "-" * 10)])
async def test_a_uuid_beyond_the_sampled_files_is_written_once(rig, brain, content):
    for year in range(1990, 2022):
        brain.seed("h3", "/old", UUID, timestamp=f"{year}-01-01T00:00:00.000Z")

    await lose_the_reply_to(rig, brain, content)


@pytest.mark.parametrize("content", ["prose", '"quoted"\x1f é', "2026-08-08"])
async def test_content_that_is_served_as_json_text_is_written_once(rig, brain, content):
    gone = brain.seed("h3", "/last-run", "2026-08-07", domain="config")
    await rig.session.delete(f"{brain.url}/api/memories/{gone['id']}?namespace=h3")

    await lose_the_reply_to(rig, brain, content)


@both
@pytest.mark.parametrize("content", ["\ufeffprose", "\ufeff\ufeff2026-08-07", "\ufeff" + "long " * 20])
async def test_content_that_loses_its_byte_order_mark_is_written_once(rig, brain, content):
    brain.node_api = True

    await lose_the_reply_to(rig, brain, content)


async def test_what_is_remembered_is_adopted_likewise(rig, brain):
    brain.inject(Fault.lost_reply(), on="remember")

    record_id = stored(await send(rig, remember(text="12:30:45.1234567")))

    assert ([each["id"] for each in brain.records("h3")], len(sends(brain))) == ([record_id], 1)


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ("2026-08-07", "42"),
        ("2026-08-07", "2026/08/07"),
        ("12:30:01", "12:30:01 lunch"),
        ("12:30:01", "12:30:01.5"),
        (UUID, f"urn:uuid:{UUID}"),
        ("prose", "prose\ufeff"),
        ("\ufeffprose", "prose"),
        ('"prose"', "Prose"),
        ("prose", '"prose"'),
        (" prose", "prose"),
    ],
)
async def test_another_writers_content_that_only_resembles_ours_is_not_adopted(rig, brain, theirs, ours):
    brain.seed("h3", "/tick/1", theirs)
    brain.inject(Fault.reset())

    assert (await rig.post(content=ours)).status == 201
    assert contents(brain) == [theirs, ours]
