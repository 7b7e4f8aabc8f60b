import pytest

from proxy.testing import StandIn
from tests.contract.client import Client, memory


@pytest.mark.parametrize(("generation", "landed"), [("august", "default"), ("november", "next")])
async def test_only_november_follows_a_switched_default(serve, generation, landed):
    brain, client = await serve(generation=generation)
    await client.call("POST", "/api/namespaces", {"name": "next"})
    switched = await client.call("POST", "/api/namespaces/switch", {"name": "next"})

    await client.post(memory(), namespace=None)

    assert switched.json["current"] == brain.default_namespace == "next"
    assert len(brain.records(landed)) == 1


async def test_november_says_when_a_write_made_its_namespace(serve):
    _, client = await serve(generation="november")

    assert [(await client.post(memory())).json.get("namespace_autocreated") for _ in range(2)] == [True, None]


async def test_with_auto_create_off_a_namespace_has_to_be_made_first(serve):
    _, client = await serve(generation="november", auto_create=False)
    assert (await client.post(memory())).outcome == (404, "NAMESPACE_NOT_FOUND")

    made = [(await client.call("POST", "/api/namespaces", {"name": "demo"})).status for _ in range(2)]

    assert made == [201, 409]
    assert (await client.post(memory())).status == 201


@pytest.mark.parametrize("namespace", ["../escaped", "nul\0", pytest.param("n" * 300, id="long")])
async def test_a_namespace_that_is_no_folder_under_the_root_is_a_500(tmp_path, namespace):
    async with StandIn(tmp_path / "root") as brain, Client(brain.url, namespace) as client:
        assert (await client.post(memory())).outcome == (500, None)
        assert (await client.listing()).outcome == (500, None)

    assert [path.name for path in tmp_path.rglob("*")] == ["root"]


async def test_november_takes_writes_to_a_namespace_with_a_quote_and_serves_none(serve):
    brain, client = await serve(generation="november")
    client.namespace = "it's"

    written = await client.write()

    assert (len(brain.records("it's")), await client.ids()) == (1, set())
    assert ((await client.by_id(written)).status, (await client.keys()).status) == (404, 500)


@pytest.mark.parametrize(("generation", "order"), [("august", "abc"), ("november", "bac")])
async def test_november_lists_the_newest_key_first(serve, generation, order):
    brain, client = await serve(generation=generation)
    for second, key in enumerate("bcab", start=1):
        brain.seed("demo", f"/{key}", "text", timestamp=second)

    assert (await client.keys()).json["keys"] == [f"/{key}" for key in order]
