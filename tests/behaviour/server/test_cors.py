"""A page can read the proxy's answers wherever it could have read DuckBrain's."""

from proxy.testing import Fault
from tests.behaviour.mcp.calls import remember, request, send

PAGE = {"Origin": "http://localhost:5173"}
PREFLIGHT = PAGE | {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "content-type"}


def allowed(answer):
    return answer.status, answer.headers.getall("Access-Control-Allow-Origin", [])


async def test_a_page_can_write_through_an_outage_and_read_every_answer(idle_rig, brain):
    rig = await idle_rig.start()
    assert allowed(await rig.post(headers=PAGE)) == (201, ["*"])
    brain.inject(Fault.lost_reply())
    assert allowed(await rig.post("/adopted", headers=PAGE)) == (201, ["*"])
    assert allowed(await rig.post("no slash", headers=PAGE)) == (400, ["*"])
    await rig.start(deadline=0.05)
    await brain.stop()

    preflight = await rig.request("OPTIONS", "/api/memories", headers=PREFLIGHT)

    assert allowed(preflight) == (200, ["*"])
    assert {"Content-Type", "X-API-Key"} <= set(preflight.headers["Access-Control-Allow-Headers"].split(", "))
    assert allowed(await rig.post(headers=PAGE)) == (503, ["*"])
    assert allowed(await rig.request("GET", "/health", headers=PAGE)) == (502, ["*"])


async def test_what_duckbrain_keeps_from_a_page_and_the_proxys_own_routes_stay_closed(rig, brain):
    brain.inject(Fault.reply(401, {"error": "Unauthorized"}))
    assert allowed(await rig.post(headers=PAGE)) == (401, [])
    assert allowed(await rig.post(headers=PAGE | {"Host": "elsewhere.example"})) == (403, [])
    for target in ("/_proxy", "/_proxy/health", "/%5Fproxy/ready", "/_proxy/metrics", "/_proxy/nothing"):
        assert allowed(await rig.request("GET", target, headers=PAGE))[1] == []
    assert allowed(await rig.request("OPTIONS", "/_proxy/metrics", headers=PREFLIGHT))[1] == []


async def test_mcp_is_closed_to_pages_of_other_sites(idle_rig, brain):
    rig = await idle_rig.start(allowed_hosts=("Brain.example:8765",))
    foreign = (
        "https://a.example",
        "http://localhost.a.example",
        "http://localhost@a.example",
        "null",
        "http://[",
        "",
    )
    for origin in foreign:
        answer = await send(rig, remember(), target="/MCP/?a", headers={"Origin": origin})
        assert (allowed(answer), answer.json["error"]["data"]["code"]) == ((403, []), "ORIGIN_NOT_ALLOWED")
    for method in ("GET", "DELETE", "OPTIONS"):
        assert (await rig.request(method, "/mcp", headers=PREFLIGHT | {"Origin": foreign[0]})).status == 403
    assert (await rig.entries(), [seen for seen in brain.requests if "mcp" in seen.path.lower()]) == ([], [])

    for origin in ("http://localhost:5173", "http://127.0.0.1", "http://[::1]:1", "https://brain.example"):
        assert allowed(await send(rig, request("ping"), headers={"Origin": origin})) == (200, ["*"])
