"""`/_proxy/metrics`, the alert rules that read it, and the page that lists both."""

import re

import pytest
from prometheus_client.parser import text_string_to_metric_families

from outbox.entry import State
from outbox.retention import Bounds
from proxy.server.run import is_exposed
from proxy.testing import Fault
from tests.behaviour.engine.helpers import abandon, begin_outage, held_for
from tests.harness import ROOT
from tests.manual import section

PREFIX = "duckbrain_proxy_"
RULES = (ROOT / "docker" / "alerts.yml").read_text()
PAGE = section("monitoring.md", "## Metrics")


async def scrape(rig):
    """Each sample's value, by its name without the prefix and its labels' values."""
    answer = await rig.request("GET", "/_proxy/metrics")
    assert (answer.status, answer.headers["Content-Type"].split(";")[0]) == (200, "text/plain")
    samples = [each for one in text_string_to_metric_families(answer.body.decode()) for each in one.samples]
    assert all(each.name.startswith(PREFIX) for each in samples)
    return {" ".join([each.name.removeprefix(PREFIX), *each.labels.values()]): each.value for each in samples}


async def test_what_became_of_each_write_is_counted(rig, brain):
    await rig.post("/plain")
    brain.inject(Fault.lost_reply())
    await rig.post("/adopted")
    brain.inject(Fault.reset())
    await rig.post("/resent")
    await rig.post("no slash")
    brain.inject(Fault.reply(401, {"error": "Unauthorized"}), on="read", times=None)
    await rig.post("/parked")

    expected = {
        "writes_total confirmed": 3,
        "writes_total rejected": 1,
        "writes_total parked": 1,
        "writes_total unconfirmed": 0,
        "resends_total": 1,
        "adoptions_total": 1,
        "confirmation_seconds_count": 3,
        "entries confirmed": 3,
        "entries rejected": 1,
        "entries parked": 1,
        "entries pending": 0,
        "oldest_open_seconds": 0,
        "upstream_up": 1,
        "paused": 0,
    }
    values = await scrape(rig)
    assert {name: values[name] for name in expected} == expected


async def test_an_outage_a_pause_and_a_full_outbox_show(idle_rig, brain, operator):
    rig = await idle_rig.start(bounds=Bounds(max_size=2000))
    await begin_outage(rig, brain)
    await abandon(rig)
    entry = await held_for(rig, "cannot be reached")
    operator.run("outbox pause")
    await rig.post()
    await rig.post("/no/room")

    expected = {
        "entries pending": 1,
        "writes_total unconfirmed": 1,
        "writes_total unrecorded": 1,
        "resends_total": 0,
        "upstream_up": 0,
        "paused": 1,
        "outbox_unfinished_bytes": entry.size,
        "outbox_max_bytes": 2000,
    }
    values = await scrape(rig)
    assert {name: values[name] for name in expected} == expected
    assert 0 < values["oldest_open_seconds"] < 90


async def test_a_resend_after_a_retry_is_counted(idle_rig, brain, operator):
    rig = await idle_rig.start(max_attempts=1)
    brain.inject(Fault.reset())
    await rig.post()
    operator.run("outbox retry 1")
    await rig.until(lambda entries: entries[0].state is State.CONFIRMED)

    assert (await scrape(rig))["resends_total"] == 1


async def test_nothing_that_a_caller_sends_adds_a_series(rig):
    before = await scrape(rig)
    for number in range(3):
        await rig.post(f"/key/{number}", namespace=f"space{number}", headers={"X-API-Key": f"key{number}"})
        await rig.post(f"bad {number}")
        await rig.request("PUT", f"/api/memories/{number}?namespace=space{number}", json={})
        await rig.request("DELETE", f"/route/{number}")

    assert (await scrape(rig)).keys() == before.keys()


async def test_the_metrics_need_an_allowed_host(idle_rig):
    rig = await idle_rig.start(allowed_hosts=("proxy",))
    answers = [await rig.request("GET", "/_proxy/metrics", headers={"Host": n}) for n in ("proxy:8765", "x")]

    assert [answer.status for answer in answers] == [200, 403]


async def test_every_series_that_an_alert_names_exists(rig):
    named = re.findall(rf'{PREFIX}(\w+)(?:{{\w+="(\w+)"}})?', RULES)
    served = await scrape(rig)
    served = {*served, *(name.split()[0] for name in served)}

    assert len(named) >= 8
    assert {" ".join(each).strip() for each in named} - served == set()


def test_every_alert_has_a_summary_and_an_action_and_is_documented():
    rules = RULES.split("- alert: ")[1:]

    assert [rule for rule in rules if "summary: " not in rule or "action: " not in rule] == []
    assert [rule.split()[0] for rule in rules] == re.findall(r"^\| `(DuckBrain\w+)`", PAGE, re.MULTILINE)


async def test_the_page_lists_exactly_the_metrics_that_are_served(rig):
    served = {re.sub(r"_(bucket|count|sum)$", "", name.split()[0]) for name in await scrape(rig)}
    without_projects = PAGE.split("### Metrics of the watch")[0]

    assert set(re.findall(r"^\| `([a-z_]+)`", without_projects, re.MULTILINE)) == served


@pytest.mark.parametrize(
    ("hosts", "exposed"),
    [
        (["127.0.0.1"], False),
        (["127.0.0.2", "::1"], False),
        (["0.0.0.0"], True),
        (["::"], True),
        (["127.0.0.1", "192.0.2.1"], True),
    ],
)
def test_any_address_beyond_loopback_calls_for_the_warning(hosts, exposed):
    assert is_exposed([(host, 8765) for host in hosts]) == exposed


async def test_a_proxy_on_loopback_is_not_exposed(rig):
    assert not rig.proxy.exposed
