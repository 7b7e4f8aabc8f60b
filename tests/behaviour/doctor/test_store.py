"""With `--store`, `doctor` names the file, line and cause."""

import json

import pytest

from tests.behaviour.health.helpers import follow

both = pytest.mark.parametrize("generation", ["august", "november"])


def line(number, attributes=None, content="private text", **more):
    fields = {"id": f"id-{number}", "key": f"/tick/{number}", "domain": "event", "author": "a@example.com"}
    fields |= {"timestamp": "2026-08-07T01:02:03.004Z", "action": "add", "embedding_text": content}
    return json.dumps(fields | {"attributes": attributes or {"tick": number}} | more).encode() + b"\n"


def lay_out(root, files, namespace="h3"):
    """A namespace with these files, in this order. Gives the last."""
    folder = root / namespace / "event" / "2026-08"
    folder.mkdir(parents=True)
    (root / namespace / "manifest.json").write_text('{"partitions": ["event/2026-08/"]}')
    for number, data in enumerate(files, start=1):
        (folder / f"{number:04}.jsonl").write_bytes(data)
    return folder / f"{len(files):04}.jsonl"


SAMPLE = [line(number) for number in range(100, 132)]
# Each is put in line 2 of the last file.
BROKEN_LINES = [
    ("torn", line(2)[:-30]),
    ("torn", line(2)[:-30] + b"\n" + line(3)),
    ("torn", line(2).replace(b"text", b"\xff")),
    ("zero_bytes", b"\0" * 200),
    ("glued", line(2)[:-30] + line(3)),
    ("glued", b"\0" * 200 + line(3)),
    ("fused", line(2)[:-1] + line(3)),
    ("lone_surrogate", line(2, content="private \ud83d")),
    ("lone_surrogate", line(2, {"\udc00": 1})),
]
MISFITS = [
    ("case_clash", [], line(2, {"Tick": 2})),
    ("case_clash", [], line(2, {"in": [{"a": 1}, {"A": 2}]})),
    ("huge_integer", [], line(2, {"tick": 2**63})),
    ("huge_integer", SAMPLE, line(2, {"tick": 2**63})),
    ("date_formats", [], line(2, {"a": "2026-08-07", "b": "07-08-2026"})),
    ("date_formats", [line(0, {"a": "2026-08-07T01:02:03Z"})], line(2, {"b": "2026-08-07 01:02:03"})),
    ("late_name", SAMPLE, line(2, {"marker": "private"})),
    ("late_type", SAMPLE, line(2, {"tick": "private"})),
    ("late_type", SAMPLE, line(2, {"tick": {"in": "private"}})),
]
HARMLESS = [
    [b"\xef\xbb\xbf" + line(1).replace(b"\n", b"\r\n")],
    [line(1, {"n": 2**63 - 2048, "m": 2**64, "é": 1, "É": 2})],
    [line(1, {"n": 2**63}), line(2, {"n": "text"})],
    [
        line(1, {"a": "2026-08-07", "b": "2026-08-07 01:02:03"})
        + b"\n\n"
        + line(2, content="whole \U0001f600")
    ],
    [*SAMPLE[:31], line(2, {"marker": "in file 32"})],
    [*SAMPLE, line(2, {"tick": "7"}) + line(3, {"tick": 1.5}) + line(4, {"tick": None})],
    [*(line(number, {f"own{number}": "x"}) for number in range(32)), line(40, {"marker": "in a map"})],
]


def places(report):
    return [(each["status"], each["cause"], each["file"], each["line"]) for each in report.all("store")]


@both
@pytest.mark.parametrize(("cause", "data"), BROKEN_LINES, ids=[cause for cause, _ in BROKEN_LINES])
async def test_a_broken_line_blinds_august_and_is_skipped_by_november(doctor, brain, generation, cause, data):
    file = lay_out(brain.root, [line(1) + data])

    report = await doctor("--store", brain.root.parent)

    if generation == "august":
        assert report.says("namespace", "fault", "unreadable")
        assert places(report) == [("fault", cause, str(file), 2)]
    else:
        assert (report.exit_code, places(report)) == (0, [("warning", cause, str(file), 2)])
    assert "private" not in report.text


@both
@pytest.mark.parametrize(("cause", "before", "data"), MISFITS, ids=[each[0] for each in MISFITS])
async def test_a_record_that_misfits_the_columns_blinds_only_august(
    doctor, brain, generation, cause, before, data
):
    file = lay_out(brain.root, [*before, line(1) + data])

    report = await doctor("--store", brain.root)

    if generation == "august":
        assert report.says("namespace", "fault", "unreadable")
        assert places(report) == [("fault", cause, str(file), 2)]
    else:
        assert report.statuses("namespace", "store") == ["ok", "ok"]
    assert "private" not in report.text


@pytest.mark.parametrize("files", HARMLESS)
async def test_near_misses_are_not_blamed_even_with_duckbrain_stopped(doctor, brain, files):
    lay_out(brain.root, files)
    await brain.stop()

    assert (await doctor("--store", brain.root))["store"]["status"] == "ok"


async def test_a_late_field_beside_the_attributes_is_named_too(doctor, brain):
    file = lay_out(brain.root, [*SAMPLE, line(1, valid_until="2030-01-01T00:00:00.000Z")])
    await brain.stop()

    assert places(await doctor("--store", brain.root)) == [("fault", "late_name", str(file), 1)]


async def test_without_a_store_it_still_says_unreadable(doctor, brain):
    brain.seed("h3", "/tick/1", "text")
    brain.tear("h3")

    report = await doctor()

    assert report.says("namespace", "fault", "unreadable")
    assert report.says("namespace", "fault", "--store")
    assert report["store"]["status"] == "skipped"


async def test_cutting_a_glued_line_where_it_says_mends_it_and_keeps_the_record(doctor, brain):
    file = lay_out(brain.root, [line(1, content="é" * 9, attributes={"id": {"id": "x"}})[:-4] + line(2)])

    cut = int((await doctor("--store", brain.root))["store"]["what"].rpartition("after byte ")[2])
    file.write_bytes(file.read_bytes()[cut:])

    assert (await doctor("--store", brain.root)).statuses("namespace", "store") == ["ok", "ok"]
    assert file.read_bytes() == line(2)


@both
async def test_a_missing_last_newline_is_a_warning(doctor, brain):
    file = lay_out(brain.root, [line(1)[:-1]])

    assert places(await doctor("--store", brain.root)) == [("warning", "no_newline", str(file), 1)]


@both
@pytest.mark.parametrize(
    ("manifest", "cause", "file"),
    [
        (None, "manifest_lost", "manifest.json"),
        (b'{"partitions": ["ev', "manifest_corrupt", "manifest.json"),
        (b"\xff\0\0", "manifest_corrupt", "manifest.json"),
        (b"[]", "manifest_corrupt", "manifest.json"),
        (b'{"partitions": ["config/2026-08"]}', "partition_unlisted", "event/2026-08"),
    ],
)
async def test_a_bad_manifest_makes_the_namespace_unreadable(
    doctor, brain, generation, manifest, cause, file
):
    lay_out(brain.root, [line(1)])
    (brain.root / "h3/manifest.json").unlink()
    if manifest:
        (brain.root / "h3/manifest.json").write_bytes(manifest)

    report = await doctor("--store", brain.root)

    assert report.says("namespace", "fault", "unreadable")
    assert [each[:3] for each in places(report)] == [("fault", cause, str(brain.root / "h3" / file))]
    assert report.json["generation"] == generation


@both
async def test_a_namespace_whose_records_were_all_deleted_is_told_from_a_damaged_one(doctor, brain):
    lay_out(brain.root, [line(1) + line(1, action="tombstone")])

    assert (await doctor("--store", brain.root)).says("namespace", "warning", "was deleted")


async def test_an_empty_namespace_passes_once_the_store_confirms_it(doctor, brain):
    lay_out(brain.root, [])

    assert (await doctor()).says("namespace", "warning", "lost its manifest")
    assert (await doctor("--store", brain.root)).says("namespace", "ok", "is empty")


async def test_a_store_that_is_not_duckbrains_is_a_fault(doctor, brain, tmp_path):
    lay_out(tmp_path / "elsewhere", [line(1)])
    unserved = await doctor("--store", tmp_path / "elsewhere")
    brain.seed("h3", "/tick/1", "text")
    lacking = await doctor("--store", tmp_path / "nowhere")

    assert unserved.says("namespace", "fault", "but is in the store")
    assert lacking.says("store", "fault", "there is no folder")


async def test_a_fault_in_every_line_is_counted_not_listed(doctor, brain):
    lay_out(brain.root, [b"{torn\n" * 500])

    found = (await doctor("--store", brain.root)).all("store")

    assert len(found) == 10
    assert found[-1]["what"].endswith("(and 490 more like it)")


async def test_parquet_is_a_warning(doctor, brain):
    lay_out(brain.root, [line(1)]).with_name("data-1.parquet").touch()

    assert (await doctor("--store", brain.root)).says("store", "warning", "Parquet")


async def test_the_advised_repair_works_as_printed(doctor, rig, brain):
    await rig.post()
    await rig.stop()
    brain.tear("h3")
    await brain.stop()

    await follow({"advice": (await doctor("--store", brain.root))["store"]["fix"]}, "--apply", exits=3)

    assert (await doctor("--store", brain.root))["store"]["status"] == "ok"
