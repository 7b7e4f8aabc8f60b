"""A look is complete and from a readable namespace, or it fails."""

import json
from urllib.parse import parse_qs

import pytest

from proxy.duckbrain.reads import ReadFailed, Reads, Unreadable, common_prefix
from proxy.duckbrain.replies import Reply, TooLarge


def page(numbers=(), more=False):
    return 200, {"items": [{"id": str(number), "key": "/k"} for number in numbers], "hasMore": more}


def scripted(*replies):
    left = list(replies)

    async def get(_target, _max_bytes):
        status, body = left.pop(0)
        return Reply(status, (), json.dumps(body).encode())

    return Reads(get, "h3")


@pytest.mark.parametrize(
    "replies",
    [
        [(500, {"error": "Namespace 'h3' does not exist"})],
        [(404, {"error": "Namespace 'h3' does not exist", "code": "NOT_FOUND"})],
        [page(), page([1]), page(), page([1])],
        [page(), page(), (200, {"keys": []})],
        [page(), page(), (404, {"code": "ROUTE_NOT_FOUND"})],
    ],
)
async def test_a_readable_or_empty_namespace_gives_a_miss(replies):
    assert (await scripted(*replies).look_up("/k")).records == []


async def test_a_namespace_mended_in_the_middle_of_a_look_gives_no_false_miss():
    blind, mended = page(), page([1])

    assert [record.id for record in (await scripted(blind, mended, mended).look_up("/k")).records] == ["1"]


async def test_a_namespace_that_is_readable_only_between_two_listings_gives_no_false_miss():
    blind, readable, keys = page(), page([1]), (200, {"keys": ["/k"]})

    with pytest.raises(Unreadable):
        await scripted(blind, readable, blind, blind, keys).look_up("/k")


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ((200, {"keys": ["/k"]}), "lists keys but serves no record$"),
        ((500, {"error": 'Malformed JSON in file "/d/0001.jsonl": private'}), "/d/0001.jsonl; .* torn line$"),
        ((500, {"error": 'in file "f", at byte 9 in line 2: no low surrogate in string'}), "lone surrogate"),
        ((500, {"error": 'in file "surrogate", at byte 9 in line 2: unexpected end of data'}), "torn line$"),
        ((500, {"error": 'Duplicate name "private"'}), "differ only in case$"),
        ((500, {"error": "private"}), "its query fails$"),
    ],
)
async def test_an_unreadable_namespace_is_named_without_quoting_a_record(keys, cause):
    with pytest.raises(Unreadable, match=cause):
        await scripted(page(), page(), keys).look_up("/k")


@pytest.mark.parametrize(
    "replies",
    [
        [page([1], more=True), page(more=True)],
        [page([1], more=True), page()],
        [page([1], more=True), page([1], more=True)],
        [(200, {"status": "ok"})],
        [(200, [{"key": "/k"}])],
        [(404, {"code": "ROUTE_NOT_FOUND"})],
        [page(), (500, {"error": "Connection lost"})],
        [page(), page(), (200, "<html>")],
        [page(), page(), (502, None)],
    ],
)
async def test_an_incomplete_or_foreign_answer_is_never_a_miss(replies):
    with pytest.raises(ReadFailed):
        await scripted(*replies).look_up("/k")


async def test_a_delete_between_two_pages_hides_no_record():
    rows = list(range(2500))

    async def get(target, _max_bytes):
        offset = int(parse_qs(target).get("offset", [0])[0])
        _, body = page(rows[offset : offset + 1000], more=offset + 1000 < len(rows))
        del rows[0]
        return Reply(200, (), json.dumps(body).encode())

    assert len((await Reads(get, "h3").look_up("/k")).records) == 2500


async def test_a_listing_over_the_memory_bound_is_too_wide_and_no_miss():
    async def get(_target, _max_bytes):
        raise TooLarge

    assert await Reads(get, "h3").batch_read("/") == ([], True)
    with pytest.raises(ReadFailed, match="too large"):
        await Reads(get, "h3").look_up("/k")


@pytest.mark.parametrize(
    ("keys", "prefix"), [(["/a/1", "/a/2"], "/a/"), (["/a\0b"], "/a"), (["/" * 1500], "/" * 1000)]
)
def test_a_prefix_is_cut_at_a_nul_and_at_1000_characters(keys, prefix):
    assert common_prefix(keys) == prefix
