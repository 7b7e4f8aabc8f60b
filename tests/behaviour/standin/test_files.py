import json

import pytest

from proxy.testing import Brain

AUGUST_7 = "2026-08-07T01:02:03.456Z"


def test_a_record_is_a_flat_line_in_its_domain_and_month(tmp_path):
    record = Brain(tmp_path).seed("demo", "/k", "text", "config", {"n": 1}, AUGUST_7)

    assert json.loads((tmp_path / "demo/config/2026-08/current.jsonl").read_text()) == record
    assert list(record) == [
        "id",
        "key",
        "domain",
        "timestamp",
        "author",
        "action",
        "embedding_text",
        "attributes",
    ]
    assert json.loads((tmp_path / "demo/manifest.json").read_text())["partitions"] == ["config/2026-08/"]


@pytest.mark.parametrize(
    ("generation", "lines"),
    [("august", {"current": 1000, "0001": 1, "0002": 1}), ("november", {"current": 1000, "0001": 2})],
)
def test_rollover_after_a_thousand_lines(tmp_path, generation, lines):
    brain = Brain(tmp_path, generation=generation)
    for n in range(1002):
        brain.seed("demo", f"/k/{n}", "text", timestamp=AUGUST_7)

    assert {path.stem: len(path.read_text().splitlines()) for path in tmp_path.rglob("*.jsonl")} == lines
    assert [record["key"] for record in brain.records("demo")] == [f"/k/{n}" for n in range(1002)]


async def test_records_are_the_live_ones_in_write_order_whatever_the_clock_says(serve):
    brain, client = await serve()
    deleted, first = await client.write(), await client.write()
    await client.call("DELETE", f"/api/memories/{deleted}")
    brain.clock_skew = -90 * 86_400
    second = await client.write(domain="person")
    await client.write("/other")

    assert [record["id"] for record in brain.records("demo", "/k")] == [first, second]
    assert brain.records("absent") == []


async def test_records_include_one_that_http_cannot_read(serve):
    brain, client = await serve()
    await client.write(content="half \ud83d")

    assert [record["embedding_text"] for record in brain.records("demo")] == ["half \ud83d"]


async def test_a_tear_blinds_august_until_it_is_mended(serve):
    brain, client = await serve()
    before = await client.write()
    torn = brain.tear("demo")
    glued, after = await client.write(), await client.write()
    assert await client.ids() == set()
    assert torn.name in (await client.keys()).json["error"]

    brain.mend("demo")

    assert await client.ids() == {before, glued, after}
    assert [record["id"] for record in brain.records("demo")] == [before, glued, after]


async def test_november_loses_only_the_record_glued_to_a_tear(serve):
    brain, client = await serve(generation="november")
    before = await client.write()
    brain.tear("demo")
    await client.write(content="glued")
    after = await client.write()

    assert await client.ids() == {record["id"] for record in brain.records("demo")} == {before, after}


def test_mending_spares_a_record_whose_id_starts_like_the_fragment(tmp_path):
    brain = Brain(tmp_path, new_id=lambda: "66db0000-0000-4000-8000-000000000000")
    brain.tear("demo")
    record = brain.seed("demo", "/k", "text")
    brain.tear("demo")

    brain.mend("demo")

    assert brain.records("demo") == [record]


async def test_reads_follow_a_file_cut_by_hand(serve, tmp_path):
    _, client = await serve()
    kept, lost = await client.write(), await client.write()
    assert await client.ids() == {kept, lost}

    (chunk,) = tmp_path.rglob("*.jsonl")
    chunk.write_text(chunk.read_text().splitlines(keepends=True)[0])

    assert await client.ids() == {kept}


async def test_a_corrupt_manifest_is_rebuilt_with_only_the_next_writes_folder(serve, tmp_path):
    brain, client = await serve()
    await client.write(domain="person")
    (tmp_path / "demo/manifest.json").write_text("{")
    assert (await client.listing()).status == 500

    later = await client.write()

    assert await client.ids() == {later}
    assert len(brain.records("demo")) == 2


@pytest.mark.parametrize(("files", "readable"), [(31, True), (32, False)])
async def test_august_takes_a_new_attribute_name_up_to_the_32nd_file(serve, files, readable):
    brain, client = await serve()
    for n in range(files):
        brain.seed("demo", "/k", "text", attributes={"tick": n}, timestamp=f"{1990 + n}-01-01T00:00:00.000Z")

    record_id = await client.write(attributes={"marker": "new"})

    assert ((await client.by_id(record_id)).status == 200) is readable


async def test_a_sample_without_attributes_takes_any_name_later(serve):
    brain, client = await serve()
    for n in range(32):
        brain.seed("demo", "/k", "text", timestamp=f"{1990 + n}-01-01T00:00:00.000Z")

    record_id = await client.write(attributes={"marker": "new"})

    assert (await client.by_id(record_id)).json["attributes"] == {"marker": '"new"'}


async def test_august_still_lists_a_record_deleted_in_a_later_month(serve):
    brain, client = await serve()
    record_id = brain.seed("demo", "/k", "text", timestamp="2020-01-01T00:00:00.000Z")["id"]
    await client.call("DELETE", f"/api/memories/{record_id}")
    assert (await client.by_id(record_id)).status == 200

    await client.write("/other")

    assert (await client.by_id(record_id)).status == 404
    assert await client.ids(prefix="/k") == {record_id}


async def test_november_filters_by_attribute_and_orders_mixed_timestamps_by_time(serve):
    brain, client = await serve(generation="november")
    older = brain.seed("demo", "/k", "text", attributes={"tick": 4}, timestamp="2020-01-01T02:00:00+02:00")
    newer = brain.seed("demo", "/k", "text", attributes={"tick": 4}, timestamp="2020-01-01T01:00:00.000Z")
    brain.seed("demo", "/k", "text", attributes={"tick": 5})

    assert [item["id"] for item in await client.items(**{"attr.tick": "4"})] == [newer["id"], older["id"]]
