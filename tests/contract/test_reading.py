"""What read-backs, looks and adoption rest on."""

from datetime import datetime
from email.utils import parsedate_to_datetime

import pytest

UNKNOWN_ID = "00000000-0000-4000-8000-000000000000"


@pytest.mark.parametrize(
    "key",
    [
        "/tick/4",
        "/",
        "//lead",
        "/a b?c#d%e+f",
        "/it's",
        "/é/🦆",
        "/nul\0",
        pytest.param("/" + "k" * 17_000, id="long"),
    ],
)
async def test_any_key_reads_back_by_id_at_once(duckbrain, key):
    record_id = await duckbrain.write(key)
    record = (await duckbrain.by_id(record_id)).json

    assert (record["id"], record["key"], record["domain"]) == (record_id, key, "event")


async def test_an_unknown_id_and_one_of_another_namespace_are_404(duckbrain):
    foreign = await duckbrain.write()
    duckbrain.namespace += "-other"
    await duckbrain.write()

    for record_id in (UNKNOWN_ID, foreign, "malformed"):
        assert (await duckbrain.by_id(record_id)).outcome == (404, "NOT_FOUND")


@pytest.mark.parametrize("path", ["/api/memories", f"/api/memories/{UNKNOWN_ID}", "/api/keys/flat"])
async def test_a_missing_namespace_is_known_by_its_message(duckbrain, path):
    reply = await duckbrain.call("GET", path)

    assert reply.outcome == ((404, "NOT_FOUND") if duckbrain.november else (500, None))
    assert reply.json["error"] == f"Namespace '{duckbrain.namespace}' does not exist"


async def test_a_namespace_never_written_to_has_neither_items_nor_keys(duckbrain):
    created = await duckbrain.call("POST", "/api/namespaces", {"name": duckbrain.namespace}, namespace=None)

    assert created.status == 201
    assert await duckbrain.items(limit=1, historical="true") == []
    assert (await duckbrain.keys()).json["keys"] == []


async def test_a_read_with_if_none_match_has_no_body(duckbrain):
    reply = await duckbrain.by_id(await duckbrain.write(), headers={"If-None-Match": "*"})

    assert (reply.status, reply.body) == (304, b"")


async def test_by_key_shows_only_one_of_a_keys_records(duckbrain):
    older, newer = await duckbrain.write(), await duckbrain.write()
    shown = (await duckbrain.call("GET", "/api/memories/key/k")).json["id"]

    assert shown in ([newer] if duckbrain.november else [older, newer])


@pytest.mark.parametrize(
    ("prefix", "expected"),
    [
        ("/a_b", {"/a_b", "/a_b/2", "/aXb"}),
        ("/a%2", {"/a_b/2"}),
        ("/A", {"/A_b"}),
        ("/it's", {"/it's"}),
        ("/back\\", {"/back\\slash"}),
    ],
)
async def test_a_prefix_is_an_unescaped_like_pattern(duckbrain, prefix, expected):
    for key in ("/a_b", "/a_b/2", "/aXb", "/A_b", "/it's", "/back\\slash"):
        await duckbrain.write(key)

    assert {item["key"] for item in await duckbrain.items(prefix=prefix)} == expected


async def test_a_prefix_finds_a_key_only_when_cut_before_its_nul(duckbrain):
    record_id = await duckbrain.write("/a\0b")

    assert await duckbrain.ids(prefix="/a\0b") == set()
    assert await duckbrain.ids(prefix="/a") == {record_id}


async def test_a_long_key_fits_in_a_request_only_when_cut(duckbrain):
    key = "/" + "🦆" * 2000
    record_id = await duckbrain.write(key)

    assert await duckbrain.ids(prefix=key[:1000]) == {record_id}
    assert (await duckbrain.listing(prefix=key)).status == 431


async def test_the_default_page_is_cut_short_and_one_large_limit_is_not(duckbrain):
    written = {await duckbrain.write(f"/tick/{n}") for n in range(52)}
    default = (await duckbrain.listing(prefix="/tick/")).json
    whole = (await duckbrain.listing(prefix="/tick/", limit=1_000_000, historical="true")).json

    assert (len(default["items"]), default["hasMore"]) == (50, True)
    assert ({item["id"] for item in whole["items"]}, whole["hasMore"]) == (written, False)
    assert whole["limit"] == (1000 if duckbrain.november else 1_000_000)


async def test_a_page_that_is_exactly_full_has_no_more(duckbrain):
    for _ in range(2):
        await duckbrain.write()

    assert (await duckbrain.listing(limit=2)).json["hasMore"] is False


async def test_offset_pages_newest_first_on_november_and_never_ends_on_august(duckbrain):
    written = [await duckbrain.write() for _ in range(3)]
    page = (await duckbrain.listing(limit=2, offset=2)).json
    found = ([item["id"] for item in page["items"]], page["total"], page["hasMore"], page["nextOffset"])

    assert found == (([written[0]], 3, False, None) if duckbrain.november else ([], 2, True, 4))


async def test_the_order_is_stable_while_nothing_changes(duckbrain):
    for n in range(5):
        await duckbrain.write(f"/tick/{n}")

    assert await duckbrain.items() == await duckbrain.items()


async def test_key_is_not_a_filter(duckbrain):
    await duckbrain.write("/other")
    reply = await duckbrain.listing(key="/k")

    if duckbrain.november:
        assert reply.status == 400
    else:
        assert [item["key"] for item in reply.json["items"]] == ["/other"]


@pytest.mark.parametrize(
    "validity", [{"validUntil": "2020-01-01T00:00:00Z"}, {"valid_from": "2999-01-01T00:00:00Z"}]
)
async def test_only_a_historical_listing_is_sure_to_show_a_record_out_of_its_validity(duckbrain, validity):
    record_id = await duckbrain.write(**validity)

    assert await duckbrain.ids(historical="true") == {record_id}
    assert await duckbrain.ids() == (set() if duckbrain.november else {record_id})
    assert (await duckbrain.by_id(record_id)).status == (404 if duckbrain.november else 200)


async def test_a_deleted_record_leaves_the_listing_but_its_key_stays(duckbrain):
    path = f"/api/memories/{await duckbrain.write()}"

    assert [(await duckbrain.call("DELETE", path)).status for _ in range(2)] == [204, 404]
    assert await duckbrain.items(historical="true") == []
    assert (await duckbrain.keys()).json["keys"] == ["/k"]


async def test_the_key_listing_drops_a_trailing_slash_and_overlooks_one_last_key(duckbrain):
    for key in ("/tick/2", "/tick/1", "/ticket"):
        await duckbrain.write(key)
    pages = [(await duckbrain.keys(prefix="/tick/", limit=limit)).json for limit in (1, 2, 3)]

    assert [page["hasMore"] for page in pages] == [True, False, False]
    keys = pages[-1]["keys"]
    assert (sorted(keys) if duckbrain.november else keys) == ["/tick/1", "/tick/2", "/ticket"]


async def test_the_date_header_is_on_the_clock_of_the_timestamps(duckbrain):
    before = await duckbrain.listing()
    after = await duckbrain.by_id(await duckbrain.write())
    written = datetime.fromisoformat(after.json["timestamp"])

    # The header has whole seconds, and Node renews it only once a second.
    assert (written - parsedate_to_datetime(before.headers["Date"])).total_seconds() >= 0
    assert (written - parsedate_to_datetime(after.headers["Date"])).total_seconds() < 2


@pytest.mark.parametrize(
    "content", [" prose\n", "🦆\0\x1f", "12", "true", '{"a": 1}', "2026-08-07T01:02:03.5Z", "2026-02-31"]
)
async def test_content_comes_back_exactly(duckbrain, content):
    assert (await duckbrain.by_id(await duckbrain.write(content=content))).json["content"] == content


@pytest.mark.parametrize(
    ("content", "on_august"),
    [
        ("2026-08-07", {}),
        ("2026-08-07T01:02:03Z", {}),
        ("2026-08-07 01:02:03", {}),
        ("1-2-3", {}),
        (" EPOCH ", {}),
        ("2026-08-07 01:02:03.5", {}),
        ("07-08-2026 01:02:03 PM", {}),
        ("12:30", "12:30:00"),
        ("1:2:3", "01:02:03"),
        ("000000012:30", "12:30:00"),
        ("24:00", "24:00:00"),
        ("12:30:45.120", "12:30:45.12"),
        ("23:59:59.9999999", "23:59:59.999999"),
        ("12:30:45." + " " * 70, "12:30:45"),
        ("206-08-07" + "\n" * 70, {}),
        ("31-12-26 \t3:59:59", {}),
        ("ABCDEF00-0000-4000-8000-00000000000A", "abcdef00-0000-4000-8000-00000000000a"),
    ],
)
async def test_august_distorts_dates_times_and_uuids_until_prose_joins_them(duckbrain, content, on_august):
    record_id = await duckbrain.write(content=content)
    assert (await duckbrain.by_id(record_id)).json["content"] == (
        content if duckbrain.november else on_august
    )

    await duckbrain.write(content="prose")
    assert (await duckbrain.by_id(record_id)).json["content"] == content


@pytest.mark.parametrize(
    "content", ["2:3", "12:30 ", "24:00:01", "\xa012:30", "inf", "2026/08/07", "AB" * 16]
)
async def test_near_misses_of_a_date_a_time_or_a_uuid_come_back_exactly(duckbrain, content):
    assert (await duckbrain.by_id(await duckbrain.write(content=content))).json["content"] == content


async def test_once_a_date_is_deleted_august_serves_all_content_as_json_text(duckbrain):
    """The tombstone copies the date as it is served, and a column of strings and objects is one of JSON."""
    prose = await duckbrain.write(content='a "quote"\n', domain="person")
    await duckbrain.call("DELETE", f"/api/memories/{await duckbrain.write(content='2026-08-07')}")

    served = (await duckbrain.by_id(prose)).json["content"]
    assert served == ('a "quote"\n' if duckbrain.november else r'"a \"quote\"\n"')


@pytest.mark.parametrize(
    ("sent", "other", "on_august"),
    [
        ({"a": 1}, {"b": 2}, {"a": 1, "b": None}),
        ({"a": "x"}, {"a": 1}, {"a": '"x"'}),
        ({"a": [1, "x", None]}, {}, {"a": ["1", '"x"', None]}),
        ({"a": {}}, {}, {"a": "{}"}),
        ({"a": "2026-08-07"}, {}, {"a": {}}),
        ({"a": 2**53}, {}, {"a": str(2**53)}),
    ],
)
async def test_attributes_round_trip_only_on_november(duckbrain, sent, other, on_august):
    record_id = await duckbrain.write(attributes=sent)
    await duckbrain.write(attributes=other)

    assert (await duckbrain.by_id(record_id)).json["attributes"] == (
        sent if duckbrain.november else on_august
    )
