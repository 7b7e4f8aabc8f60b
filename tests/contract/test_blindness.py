"""Writes that are accepted and then make reads fail in silence: why a 404 proves nothing."""

import pytest


async def assert_blind_on_august(duckbrain, earlier, *, keys_status):
    probe = await duckbrain.items(limit=1, historical="true")
    keys = await duckbrain.keys()
    found = ((await duckbrain.by_id(earlier)).status, len(probe), keys.status)

    assert found == ((200, 1, 200) if duckbrain.november else (404, 0, keys_status))
    assert keys.status == 500 or keys.json["keys"], "a blind namespace must not look like an empty one"


@pytest.mark.parametrize(
    ("fields", "keys_status"),
    [
        pytest.param({"content": "half \ud83d"}, 500, id="lone surrogate"),
        pytest.param({"attributes": {"Tick": 2}}, 500, id="case across records"),
        pytest.param({"attributes": {"in": {"a": 1, "A": 2}}}, 500, id="case in a nested object"),
        pytest.param({"attributes": {"n": 2**63}}, 200, id="2^63"),
        pytest.param({"attributes": {"n": 2**63 - 1}}, 200, id="rounds up to 2^63"),
        pytest.param({"attributes": {"n": [2**64 - 4096]}}, 200, id="just under 2^64"),
        pytest.param({"attributes": {"a": "2026-08-07", "b": "07-08-2026"}}, 200, id="two date formats"),
    ],
)
async def test_one_write_blinds_an_august_namespace(duckbrain, fields, keys_status):
    earlier = await duckbrain.write(attributes={"tick": 1})
    await duckbrain.write(**fields)
    await duckbrain.write("/still/accepted")

    await assert_blind_on_august(duckbrain, earlier, keys_status=keys_status)


@pytest.mark.parametrize(
    "attributes", [{"n": 2**63 - 2048}, {"n": 2**64}, {"n": -(2**63)}, {"é": 1, "É": 2}], ids=ascii
)
async def test_writes_just_beside_those_are_harmless(duckbrain, attributes):
    assert (await duckbrain.by_id(await duckbrain.write(attributes=attributes))).status == 200


async def test_a_record_with_a_lone_surrogate_never_reads_back(duckbrain):
    assert (await duckbrain.by_id(await duckbrain.write(content="half \ud83d"))).status == 404


async def test_a_namespace_with_a_quote_takes_writes_that_cannot_be_read(duckbrain):
    duckbrain.namespace += "'s"
    written = await duckbrain.write()

    probe, keys = await duckbrain.items(limit=1, historical="true"), await duckbrain.keys()

    assert ((await duckbrain.by_id(written)).status, len(probe), keys.status) == (404, 0, 500)


async def test_another_domain_still_reads_when_asked_for_by_name(duckbrain):
    healthy = await duckbrain.write(domain="config")
    await duckbrain.write(content="half \ud83d")

    assert await duckbrain.ids(domain="config") == {healthy}


async def test_a_new_attribute_name_after_32_files_blinds_an_august_namespace(duckbrain):
    # Ten of these fill the first file, and August then starts a new one for each.
    large = "x" * 100_000
    for tick in range(45):
        earlier = await duckbrain.write(content=large, attributes={"tick": tick})
    # That first file sorts last, so it has left the sample, and it still has room for a short line.
    await duckbrain.write(attributes={"tick": 45})
    assert (await duckbrain.by_id(earlier)).status == 200

    await duckbrain.write(attributes={"marker": "new"})

    await assert_blind_on_august(duckbrain, earlier, keys_status=200)
