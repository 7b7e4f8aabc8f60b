"""Who sees the page, and what it tells a browser."""

import base64
from functools import partial
from unittest.mock import Mock

import pytest
from aiohttp.test_utils import make_mocked_request

from outbox.entry import State
from proxy.health.diagnosis import diagnose
from proxy.page import views
from proxy.page.routes import Page
from proxy.reconcile.project import Project, Watch
from tests.entries import add

pytestmark = pytest.mark.asyncio(loop_scope="module")

TOKEN = "s3:same"
BEARER = {"Authorization": f"Bearer {TOKEN}"}
BASIC = {"Authorization": "Basic " + base64.b64encode(f"anyone:{TOKEN}".encode()).decode()}
PAGES = ["/_proxy/", "/_proxy/entries/1", "/_proxy/project?namespace=h3"]


async def test_without_a_token_no_page_has_content_or_a_credential(rig):
    await rig.post(content="the secret narration", headers={"X-API-Key": "the-callers-key"})

    for target in PAGES[:2]:
        answer = await rig.request("GET", target)
        assert (answer.status, b"/tick/1" in answer.body) == (200, True)
        assert b"secret narration" not in answer.body
        assert b"the-callers-key" not in answer.body


@pytest.mark.parametrize("target", PAGES)
async def test_without_a_token_a_peer_beyond_loopback_is_refused(rig, target):
    transport = Mock(get_extra_info=lambda name, *_: ("192.0.2.7", 4000) if name == "peername" else None)
    request = make_mocked_request("GET", target, transport=transport)

    answer = await Page(rig.proxy.engine, None, rig.proxy.watchers, None, ())(request, request.path)

    assert (answer.status, "<code>duckbrain-proxy page</code>" in answer.text) == (403, True)


@pytest.mark.parametrize("headers", [{"X-Forwarded-For": "192.0.2.7"}, {"Host": "rebound.example"}], ids=str)
async def test_a_forwarded_request_and_a_foreign_host_are_refused(rig, headers):
    assert (await rig.request("GET", "/_proxy/", headers=headers)).status == 403


@pytest.mark.parametrize("headers", [BEARER, BASIC], ids=["bearer", "basic"])
async def test_the_token_shows_content_but_no_credential(idle_rig, headers):
    rig = await idle_rig.start(admin_token=TOKEN)
    await rig.post(content="the secret narration", headers={"X-API-Key": "the-callers-key"})
    answer = await rig.request("GET", "/_proxy/entries/1", headers=headers)

    assert b"the secret narration" in answer.body
    assert b"the-callers-key" not in answer.body


async def test_with_a_token_even_loopback_needs_it(idle_rig):
    rig = await idle_rig.start(admin_token=TOKEN)
    wrong = [
        "",
        "Bearer",
        "Bearer s3",
        f"Bearer {TOKEN}x",
        "Bearer é",
        "Basic é",
        "Basic abc",
        f"Other {TOKEN}",
    ]

    for target in [*PAGES, f"/_proxy/?token={TOKEN}"]:
        for value in wrong:
            answer = await rig.request("GET", target, headers={"Authorization": value} if value else {})
            assert (answer.status, answer.headers["WWW-Authenticate"][:5]) == (401, "Basic")


async def test_the_token_is_asked_for_only_below_the_pages_own_path(idle_rig):
    rig = await idle_rig.start(admin_token=TOKEN)
    answer = await rig.request("GET", "/_proxy")

    assert (answer.status, answer.headers["Location"]) == (308, "/_proxy/")
    assert "WWW-Authenticate" not in answer.headers


@pytest.mark.parametrize("headers", [BEARER, BASIC], ids=["bearer", "basic"])
async def test_the_token_never_goes_on_to_duckbrain(idle_rig, brain, headers):
    rig = await idle_rig.start(admin_token=TOKEN)
    answers = [await rig.request("GET", "/health", headers=headers), await rig.post(headers=headers)]

    assert [answer.json["code"] for answer in answers] == ["ADMIN_TOKEN_MISDIRECTED"] * 2
    assert (brain.requests, await rig.entries()) == ([], [])


@pytest.mark.parametrize("target", [*PAGES, "/_proxy/page.css"])
async def test_every_answer_has_a_strict_policy_and_no_cors(rig, target):
    headers = (await rig.request("GET", target, headers={"Origin": "https://elsewhere.example"})).headers

    assert headers["Content-Security-Policy"].startswith("default-src 'none';")
    assert "unsafe" not in headers["Content-Security-Policy"]
    assert headers["Cache-Control"] == "no-store"
    assert [name for name in headers if name.lower().startswith("access-control")] == []


@pytest.mark.parametrize(
    "line", ["POST /_proxy/", "GET /_proxy/entries/7", f"GET /_proxy/entries/{'9' * 30}", "GET /_proxy/../x"]
)
async def test_anything_else_is_not_found_and_is_not_passed_through(rig, brain, line):
    assert (await rig.request(*line.split())).status == 404
    assert {seen.path for seen in brain.requests} <= {"/api/_probe"}


async def test_the_overview_does_no_more_work_for_a_larger_outbox(rig):
    def steps_with(edits, more):
        for number in range(more):
            add(edits, (State.CONFIRMED, State.PARKED, State.REJECTED)[number % 3], f"/k/{number}")
        steps = []
        edits._db.set_progress_handler(lambda: steps.append(1), 1)
        views.overview(edits, by=partial(diagnose, outbox=rig.outbox.path, running=True))
        edits._db.set_progress_handler(None, 1)
        return len(steps)

    small, large = [await rig.outbox.write(partial(steps_with, more=more)) for more in (90, 900)]

    assert large <= small


async def test_projects_in_trouble_come_first_and_the_rest_have_a_page_each(h3):
    h3.namespace = "z & co"
    watches = [h3.watch(project={"events": None})]
    watches += [Watch(Project(f"p {n}")) for n in range(9)]
    await h3.start_with(watches=tuple(watches))
    await h3.rounds()
    html = (await h3.rig.request("GET", "/_proxy/")).body.decode()

    assert html.index("<h3>z &amp; co</h3>") < html.index("<h3>p 0</h3>")
    assert 'href="/_proxy/project?namespace=p%208"' in html
    assert b"<h3>p 8</h3>" in (await h3.rig.request("GET", "/_proxy/project?namespace=p%208")).body
