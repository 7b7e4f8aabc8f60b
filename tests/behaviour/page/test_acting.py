"""Who may act, and what a form can do. Without a browser."""

import asyncio
import html
import re

import pytest
from click.testing import CliRunner

from outbox.entry import State
from proxy.cli import main
from proxy.page import actions, auth, links
from proxy.testing import Fault
from tests.behaviour.page.helpers import Operator, park, plant, sign_in_link, signed_in
from tests.harness import Caller, Rig

pytestmark = pytest.mark.asyncio(loop_scope="module")

VERBS = [
    "retry",
    "force",
    "discard",
    "ack",
    "pause",
    "resume",
    "backfill",
    "census",
    "check",
    "restore",
    "write-off",
]


async def states(rig):
    return [each.state for each in await rig.entries()]


async def test_the_commands_link_signs_in_once_and_only_to_its_own_proxy(rig, brain, session, tmp_path):
    def page():
        return CliRunner().invoke(main, ["page", "--outbox", str(rig.settings.outbox)])

    other = await Rig(session, tmp_path / "other" / "outbox.db", brain.url).start()
    operator, link = Operator(session, rig.proxy.console_url), page().stdout.strip()
    try:
        foreign = await operator.sign_in(sign_in_link(other).removeprefix(other.proxy.console_url))
    finally:
        await other.stop()
    first = await operator.sign_in(link)

    assert (foreign.status, first.status, (await operator.get()).status) == (401, 303, 200)
    assert {"HttpOnly", "Path=/_proxy/", "SameSite=Lax"} <= set(first.headers["Set-Cookie"].split("; "))
    assert (await operator.sign_in(link)).status == 401
    assert (rig.outbox.path.parent / "outbox.db.console").stat().st_mode & 0o777 == 0o600
    await rig.stop()
    assert (page().exit_code, "no proxy is serving" in page().stderr) == (1, True)


async def test_links_and_sessions_expire_whatever_the_wall_clock_does(virtual_clock, rig):
    operator, link = await signed_in(rig), sign_in_link(rig)
    virtual_clock.step(2 * auth.LIFE)
    assert (await operator.get()).status == 200
    assert (await Operator(rig.session, operator.url).sign_in(link)).status != 401

    link = sign_in_link(rig)
    virtual_clock.step(-4 * auth.LIFE)
    virtual_clock.leap(links.LIFE + 1)
    assert (await Operator(rig.session, operator.url).sign_in(link)).status == 401
    assert (await operator.get()).status == 200

    virtual_clock.leap(auth.LIFE)
    assert (await operator.get()).status == 401


async def test_nothing_is_shown_or_done_without_signing_in(idle_rig):
    rig = await idle_rig.start(admin_token="sesame")
    await park(rig, ["/secret-key"])
    console, form = Caller(rig.session, rig.proxy.console_url), {"entry": "1:1", "reason": "x"}
    basic, bearer = {"Authorization": "Basic OnNlc2FtZQ=="}, {"Authorization": "Bearer sesame"}

    for name in ["", "status", "entries", "entries/1", "preview?action=retry", "sign-in?ticket=%C3%A9.1"]:
        answer = await console.request("GET", f"/_proxy/{name}", headers=basic)
        assert (answer.status, b"secret-key" in answer.body) == (401, False)
    for verb in VERBS:
        assert (await console.request("POST", f"/_proxy/{verb}", data=form, headers=basic)).status == 401
        assert (await rig.request("POST", f"/_proxy/{verb}", data=form, headers=bearer)).status == 404
    assert (await console.request("POST", "/_proxy/sign-in", data={"token": "wrong"})).status == 401
    assert (await console.post()).status == 404
    assert await states(rig) == ["parked"]


async def test_the_cookie_alone_does_nothing_and_is_not_sent_on(rig, brain):
    operator = await signed_in(rig)
    refused = [
        await operator.act("pause", form_token=""),
        await operator.act("pause", form_token=(await (await signed_in(rig)).field("form_token"))[0]),
        await operator.act("pause", headers={"Sec-Fetch-Site": "same-site"}),
        await operator.get("pause"),
        await rig.request("GET", "/health", headers={"Cookie": operator.cookie}),
    ]

    assert [each.status for each in refused] == [403, 403, 403, 404, 400]
    assert (await rig.outbox.read(lambda queries: queries.is_paused()), brain.requests) == (False, [])
    assert (
        (await operator.act("pause", back="//elsewhere.example/")).headers["Location"].startswith("/_proxy/?")
    )


async def test_a_form_that_is_sent_twice_acts_once(rig, brain):
    await park(rig, ["/a"])
    operator = await signed_in(rig)
    [shown] = await operator.field("entry", "preview?action=force")
    await asyncio.gather(*(operator.act("force", entry=shown, page=page) for page in "aab"))
    await rig.drained()

    assert ((await rig.actions()).count("force"), len(brain.posts)) == (1, 1)


async def test_a_preview_has_the_commands_refusals_and_goes_on_where_it_ended(rig, monkeypatch):
    monkeypatch.setattr(actions, "MOST", 3)
    await rig.post("no slash", headers={"X-API-Key": "erased"})
    await plant(rig, State.REJECTED, ["/a", "/b", "/c"], credential_id=b"erased")
    operator, page = await signed_in(rig), "preview?action=retry&state=rejected"
    [more] = await operator.field("more", page)

    assert "The guard still refuses it" in await operator.text(page)
    assert await operator.field("entry", page) == ["2:1", "3:1"]
    assert await operator.field("entry", more.removeprefix("/_proxy/")) == ["4:1"]

    assert "so it needs another key" in await operator.outcome("retry", entry="2:1")


async def test_a_preview_ticks_no_unknown_callers_write_along_with_anothers(rig):
    for key in ("/ours", "/theirs"):
        await park(rig, [key], credential_id=key.encode())
    operator = await signed_in(rig)

    for query, ticked in {
        "action=retry": [],
        "action=retry&key=/ours": ["1"],
        "action=retry&pick=1&pick=2": ["1", "2"],
        "action=force&pick=1&pick=2": [],
        "action=discard": ["1", "2"],
    }.items():
        page = await operator.text(f"preview?{query}")
        assert ('name="entry"' in page, re.findall(r'Tick #(\d)" checked', page)) == (True, ticked), query


async def test_a_form_that_is_not_what_its_headers_say_is_refused(rig):
    answer = await Caller(rig.session, rig.proxy.console_url).request(
        "POST", "/_proxy/sign-in", data=b"this is not compressed", headers={"Content-Encoding": "gzip"}
    )

    assert answer.status == 401


async def test_a_bad_form_is_explained_and_changes_nothing(rig):
    await park(rig, ["/a"])
    operator = await signed_in(rig)

    for verb, form, said in [
        ("discard", {"entry": "1:1", "reason": " "}, "Say why"),
        ("discard", {"reason": "x"}, "No entry was ticked"),
        ("retry", {"entry": "one"}, "is not an entry's id"),
        ("retry", {"entry": "1:1", "key": "two\nlines"}, "one line of ASCII"),
        ("force", {"entry": "1:"}, "An open entry is not sent anyway"),
        ("delete", {"entry": "1:1"}, "is no action"),
    ]:
        answer = await operator.act(verb, **form)
        assert (answer.status, said in html.unescape(answer.body.decode())) == (400, True), said
    assert await states(rig) == ["parked"]


async def test_each_filter_narrows_the_list_and_a_bad_one_is_explained(rig):
    await plant(rig, State.CONFIRMED, ["/a/1", "/b/1"], at=86400)
    await park(rig, ["/a/2"], namespace="other", at=2 * 86400)
    await rig.post("no slash")
    operator = await signed_in(rig)
    wanted = {
        "state=parked&state=Rejected": "43",
        "state=open": "",
        "namespace=other": "3",
        "key=/a/": "31",
        "key=a/": "",
        "q=/1": "21",
        "finding=any": "43",
        "id=%232": "2",
        "id=MEMORY-1": "1",
        "cause=guard": "4",
        "finding=entries_parked": "3",
        "since=1H": "4",
        "since=1970-01-02T12:00&until=1970-01-03+00:00:01+UTC": "3",
        "key=/a/&state=confirmed&before=3": "1",
        "key=%ff%00&after=999999999999999999": "",
    }
    found = {
        each: re.findall(r'<li id="entry-(\d)', await operator.text(f"entries?{each}")) for each in wanted
    }

    assert {query: "".join(ids) for query, ids in found.items()} == wanted
    for name in ("state", "cause", "finding", "since", "until", "before", "after"):
        answer = await operator.get(f"entries?{name}=bad")
        assert (answer.status, "“bad” is no" in answer.body.decode()) == (400, True)


async def test_a_backfill_is_written_only_as_it_was_shown(h3, brain):
    h3.narrated(1)
    h3.append(2)
    await (await h3.start()).rounds()
    operator, page = await signed_in(h3.rig), "tick?namespace=h3&number=2"
    [shown] = await operator.field("tick", page)
    h3.append(2, detail="more work")
    said = await operator.outcome("backfill", namespace="h3", tick=shown)

    assert "its backfill has changed since it was shown" in said
    assert h3.posted == []


async def test_a_backfill_that_is_doubled_counts_as_written_and_is_warned_of(h3, brain):
    h3.narrated(1)
    h3.append(2)
    await (await h3.start()).rounds()
    operator = await signed_in(h3.rig)
    [shown] = await operator.field("tick", "tick?namespace=h3&number=2")
    held = brain.inject(Fault.hold(), on=lambda seen: seen.method == "POST")
    acting = asyncio.create_task(operator.outcome("backfill", namespace="h3", tick=shown))
    await held.reached.wait()
    brain.seed("h3", "/project/h3/tick/2", "another writer's")
    held.release()
    said = await acting

    assert "Written and read back: 1 of 1 backfill." in said
    assert "Tick 2: another writer narrated tick 2 at the same time" in said
    assert "card health warn" in said


async def test_a_tick_shows_no_content_without_signing_in_and_its_events_in_an_outage(h3, brain):
    h3.narrated(1)
    h3.append(2)
    brain.seed("h3", "/project/h3/h3/tick/2", "the misfiled text")
    await (await h3.start()).rounds()
    page = "tick?namespace=h3&number=2"
    unsigned = (await h3.rig.request("GET", f"/_proxy/{page}")).body.decode()
    await brain.stop()
    signed = await (await signed_in(h3.rig)).text(page)

    assert [each in unsigned for each in ("h3/h3/tick/2", "misfiled text", "the work of")] == [
        True,
        False,
        False,
    ]
    assert [each in signed for each in ("no verdict", ">misfiled<", "the work of tick 2")] == [True] * 3
