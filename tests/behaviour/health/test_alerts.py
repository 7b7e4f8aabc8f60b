"""The diagnosis in JSON and in metrics, and the alert rules that read those."""

import re
import shutil
import subprocess

import pytest

from outbox.entry import State
from proxy.health.findings import ONLY_WARNINGS, FindingCode
from tests.behaviour.operating.test_metrics import scrape
from tests.entries import add
from tests.harness import ROOT
from tests.manual import section

CASES = ROOT / "docker/alerts.test.yml"
PROBLEMS = set(FindingCode) - ONLY_WARNINGS


@pytest.mark.skipif(not shutil.which("promtool"), reason="promtool is not installed")
def test_promtool_fires_each_rule():
    done = subprocess.run(["promtool", "test", "rules", CASES], capture_output=True, text=True)

    assert done.returncode == 0, done.stdout + done.stderr


def test_its_cases_have_every_problem_and_every_rule():
    fired = re.findall(r'labels: .{alertname="(\w+)"(?:, code="(\w+)")?', CASES.read_text())
    rules = re.findall(r"- alert: (\w+)", (ROOT / "docker/alerts.yml").read_text())

    assert ({name for name, _ in fired}, {code for _, code in fired} - {""}) == (set(rules), PROBLEMS)


def test_every_code_is_documented():
    listed = re.findall(r"^\| `(\w+)` \|", section("monitoring.md", "## Findings"), re.MULTILINE)

    assert listed == list(FindingCode)


async def test_status_the_route_the_page_and_the_metrics_agree(rig, operator):
    await rig.post("no slash")
    await rig.outbox.write(lambda edits: add(edits, State.PARKED))
    served, printed = (await rig.request("GET", "/_proxy/status")).json, operator.json("status", exits=1)
    page, values = (await rig.request("GET", "/_proxy/")).body.decode(), await scrape(rig)

    assert served | {"config": None} == printed
    assert [each["code"] for each in served["findings"] if each["what"] in page] == [
        "entries_parked",
        "writes_refused",
    ]
    assert served["warnings"] == [served["findings"][1]["what"]]
    assert [name for name in values if name.startswith(("problems", "warnings")) and values[name]] == [
        "problems entries_parked",
        "warnings writes_refused",
    ]


async def test_the_route_has_the_pages_access_rules(rig):
    async def status_with(headers):
        return (await rig.request("GET", "/_proxy/status", headers=headers)).status

    assert [await status_with(each) for each in ({"X-Forwarded-For": "192.0.2.7"}, {"Host": "x"})] == [
        403,
        403,
    ]
    await rig.start(admin_token="sesame")
    assert [await status_with({"Authorization": f"Bearer {each}"}) for each in ("x", "sesame")] == [401, 200]
