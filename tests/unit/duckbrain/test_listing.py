"""Listings in other shapes than DuckBrain's, and long ones."""

import json
from urllib.parse import parse_qs

import pytest

from proxy.duckbrain.reads import ReadFailed, Reads, take_inventory
from proxy.duckbrain.replies import Reply, loads_in_pieces


def rows(count):
    return [{"id": number, "key": f"/k/{number}"} for number in range(count)]


async def count(answer):
    """`answer` takes the offset that was asked for."""

    async def get(target, _max_bytes):
        if "keys" in target:
            return Reply(404, (), b"")
        return Reply(200, (), json.dumps(answer(int(parse_qs(target).get("offset", [0])[0]))).encode())

    return (await take_inventory(Reads(get, "h3"))).count


@pytest.mark.parametrize("member", [None, "items", "memories", "results", "records", "data"])
@pytest.mark.parametrize("size", [0, 1, 73])
async def test_a_server_that_ignores_paging_is_read_in_any_shape(member, size):
    assert await count(lambda _: {member: rows(size)} if member else rows(size)) == size


@pytest.mark.parametrize("size", [29, 30, 31, 57, 120])
async def test_a_server_that_pages_without_saying_so_is_read_to_its_end(size):
    assert await count(lambda offset: rows(size)[offset : offset + 30]) == size


@pytest.mark.parametrize(
    "answer",
    [
        lambda _: rows(100),
        lambda offset: rows(50)[offset:],
        lambda offset: [] if offset else rows(50),
        lambda _: {"data": rows(30), "total": 31},
        lambda _: {"data": rows(30), "count": 500},
        lambda _: {"data": rows(30), "limit": 30},
        lambda _: {"data": rows(30), "next_cursor": "abc"},
        lambda _: {"data": rows(30), "has_more": True},
        lambda _: {"data": [], "error": "the query failed"},
        lambda _: [*rows(3), {"key": "/no/id"}],
    ],
)
async def test_a_listing_that_may_be_cut_short_never_passes_for_complete(answer):
    with pytest.raises(ReadFailed):
        await count(answer)


@pytest.mark.parametrize("attributes", [{}, {"text": '},{"id":'}, {"parts": rows(20)}])
@pytest.mark.parametrize("separators", [(",", ":"), (", ", ": ")])
def test_a_long_listing_parses_in_pieces_to_the_same_value(attributes, separators):
    items = [row | {"content": "x" * 400, "attributes": attributes} for row in rows(2000)]
    listing = {"items": items, "hasMore": False, "memories": items}
    body = json.dumps(listing, separators=separators).encode()

    assert loads_in_pieces(body) == listing
    assert Reply(200, (), body[:-400_000]).json is None
