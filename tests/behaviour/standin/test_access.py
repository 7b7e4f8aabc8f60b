import pytest

from proxy.testing import Brain, Grant, Request
from tests.contract.client import memory


async def test_api_keys_can_be_changed_while_running(serve):
    brain, client = await serve(api_keys=["old"])
    client.api_key = "old"
    statuses = []
    for keys in (["old"], ["new"], [], None):
        brain.api_keys = keys
        statuses.append((await client.post(memory())).status)

    assert statuses == [201, 401, 401, 201]


@pytest.mark.parametrize(("generation", "elsewhere"), [("august", 201), ("november", 403)])
async def test_only_november_keeps_a_key_to_its_namespaces(serve, generation, elsewhere):
    _, client = await serve(generation=generation, api_keys={"scoped": Grant(namespaces=["demo"])})
    client.api_key = "scoped"

    assert (await client.post(memory())).status == 201
    assert (await client.post(memory(), namespace="other")).status == elsewhere


async def test_a_write_only_key_cannot_read_its_own_record(serve):
    brain, client = await serve(generation="november", api_keys={"blind": Grant(name="scribe", read=False)})
    client.api_key = "blind"

    assert (await client.by_id(await client.write())).outcome == (403, "FORBIDDEN")
    assert (await client.listing()).outcome == (403, "FORBIDDEN")
    assert brain.records("demo")[0]["author"] == "scribe@duckbrain.local"


async def test_a_throttled_write_is_told_when_to_retry_and_stores_nothing(serve):
    brain, client = await serve(rate_limit=1, burst=2)
    replies = [await client.post(memory()) for _ in range(3)]

    assert [reply.status for reply in replies] == [201, 201, 429]
    assert [reply.headers["X-RateLimit-Remaining"] for reply in replies] == ["1", "0", "0"]
    assert 0 < int(replies[-1].headers["Retry-After"]) == replies[-1].json["retryAfter"] <= 60
    assert len(brain.records("demo")) == 2


def status_of(brain, path="/api/namespaces", key=""):
    return brain.handle(Request("GET", path, {"Host": "localhost", "X-API-Key": key})).status


def test_tokens_come_back_with_time_up_to_the_burst(tmp_path):
    now = 0.0
    brain = Brain(tmp_path, rate_limit=60, burst=2, clock=lambda: now)
    assert [status_of(brain) for _ in range(3)] == [200, 200, 429]

    now += 1
    assert [status_of(brain) for _ in range(2)] == [200, 429]
    now += 3600
    assert [status_of(brain) for _ in range(3)] == [200, 200, 429]


@pytest.mark.parametrize(("generation", "status"), [("august", 429), ("november", 200)])
def test_only_november_spares_health_and_other_keys_when_one_is_throttled(tmp_path, generation, status):
    brain = Brain(tmp_path, generation=generation, api_keys=["one", "two"], rate_limit=1, clock=lambda: 0)
    assert [status_of(brain, key="one") for _ in range(2)] == [200, 429]

    assert status_of(brain, key="two") == status
    assert status_of(brain, "/health", key="one") == status
