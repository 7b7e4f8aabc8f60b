"""The page in headless Chromium, at a phone's width. One module, since each would start a driver and tabs."""

import re
import shlex
import time

import pytest
from playwright.async_api import expect

from outbox.entry import Move, State
from outbox.queries import Queries
from proxy.page import jobs
from proxy.recovery.settings import Checking
from proxy.recovery.survey import Scope
from proxy.testing import Fault
from tests.behaviour.engine.helpers import KEY_ONE, abandon, begin_outage, contents
from tests.behaviour.page.helpers import (
    check,
    fits,
    park,
    plant,
    press,
    refresh,
    refresh_until,
    sign_in_link,
    tab_to,
    type_in,
    unfold,
    words_of,
)
from tests.behaviour.recovery.helpers import back_up, delete, lose_one, write
from tests.entries import make_move

pytestmark = pytest.mark.asyncio(loop_scope="module")

MARKUP = "</code></pre></title><script>alert(1)</script><img src=x onerror=alert(2)>\"'&amp;{{7*7}}`<b>`"
LOGIN = {"http_credentials": {"username": "anyone", "password": "sesame"}}
PROSE = "\U0001f469\u200d\U0001f4bb walked 10\u00a0km\n\u0645\u06cc\u200c\u0631\u0648\u0645"


def listed(tab, within="#rows"):
    return tab.locator(f"{within} li > a")


async def test_an_empty_outbox_gives_a_write_that_works_and_an_outage_shows_at_once(rig, brain, open_tab):
    tab = await open_tab(f"{rig.url}/_proxy")
    await expect(tab.locator("h1")).to_have_text("OK: nothing is open or parked.")
    await expect(tab.locator(".counts dd")).to_have_text(["0"] * len(State))
    background = "() => getComputedStyle(document.body).backgroundColor"
    light = await tab.evaluate(background)
    await tab.emulate_media(color_scheme="dark")
    assert await tab.evaluate(background) != light
    await expect(tab.locator("#start .url")).to_have_text(rig.url)
    await expect(tab.locator("#counts")).to_contain_text("parked stuck until an operator decides")
    assert await fits(tab)

    _, url, _, header, _, body = shlex.split(
        (await tab.locator("#start pre").inner_text()).replace("\\\n", "")
    )
    sample = await rig.session.post(url, data=body, headers=dict([header.split(": ")]))
    assert sample.status == 201
    await refresh(tab)
    await expect(tab.locator("#upstream")).to_contain_text("DuckBrain answered")

    await begin_outage(rig, brain)
    await abandon(rig, "/tick/1", "written in the outage")
    await refresh(tab)
    await expect(tab.locator("h1")).to_contain_text("Warning: DuckBrain has not answered")
    await expect(tab.locator("#upstream")).to_contain_text("DuckBrain has not answered")
    await expect(tab.locator("#last-hour .key")).to_contain_text("outage")
    await press(tab, "Activity", "link")
    await expect(tab.locator("#last-day .key a")).to_have_text(["1 confirmed", "1 waiting", "0 refused"])
    await unfold(tab, "The last day in numbers")
    await check(tab)
    await tab.get_by_role("link", name="1 waiting").first.tap()
    await expect(listed(tab)).to_have_text(["#2"])
    assert tab.faults == []


async def test_any_of_three_hundred_writes_can_be_found_without_javascript_or_reloading(rig, open_tab):
    for hundreds in range(12):
        await plant(rig, State.CONFIRMED, [f"/tick/{25 * hundreds + n}" for n in range(1, 25)])
        await plant(rig, State.REJECTED, [f"/refused/{hundreds}"], at=time.time())
    tab = await open_tab(f"{rig.url}/_proxy/", java_script_enabled=False)

    reloading = tab.locator("meta[http-equiv=refresh]")
    assert (await reloading.count(), await tab.locator("form").count()) == (1, 0)
    await tab.keyboard.press("Tab")
    await expect(tab.locator(":focus")).to_have_text("Stop reloading")
    await tab.keyboard.press("Enter")
    await expect(tab.locator("header")).to_contain_text("This page stays as it was at", use_inner_text=True)
    assert await reloading.count() == 0

    await press(tab, "rejected", "link")
    await expect(listed(tab)).to_have_text([f"#{n}" for n in range(300, 0, -25)])
    await tab.locator("#state-all").tap()
    await press(tab, "Older", "link")
    await expect(listed(tab)).to_have_text([f"#{n}" for n in range(250, 200, -1)])
    for link, first in (("#newer", 300), ("#oldest", 50)):
        page = await tab.request.get(rig.url + await tab.locator(link).get_attribute("href"))
        assert re.findall(r'id="entry-(\d+)', await page.text()) == [str(first - n) for n in range(50)]

    await type_in(tab, "Key contains", "/refused/1")
    await unfold(tab, "By namespace")
    await type_in(tab, "Recorded since", "1h")
    await tab.keyboard.press("Enter")
    await expect(listed(tab)).to_have_text(["#50", "#300", "#275"])
    assert "q=%2Frefused%2F1&" in tab.url
    assert await reloading.count() == 0


async def test_a_link_signs_in_to_the_page_that_was_open_and_content_is_then_readable(rig, brain, open_tab):
    await rig.post(content=PROSE + "\u202e")
    tab = await open_tab(f"{rig.url}/_proxy/entries/abc")
    await expect(tab.locator("main")).to_contain_text("“abc” is not an entry's id")
    await check(tab)

    await press(tab, "Sign in", "link")
    await expect(tab.locator("main")).to_contain_text("duckbrain-proxy page")
    await tab.goto(f"{rig.proxy.console_url}/_proxy/entries/1")
    link = sign_in_link(rig)
    assert (await rig.session.get(link)).status == 200  # as a chat program does, for its preview
    await tab.goto(link)
    await check(tab)
    await press(tab, "Sign in")

    assert await tab.locator(".content").text_content() == PROSE + r"\u202e"
    await expect(tab.locator("#raw pre")).to_be_hidden()
    await unfold(tab, "Raw body")
    await expect(tab.locator("#raw pre")).to_be_visible()

    await tab.goto(f"{rig.url}/health")
    assert [seen.headers.get("Cookie") for seen in brain.requests if seen.path == "/health"] == [None]


async def test_markup_stays_text_and_the_token_stays_with_the_page(h3, brain, open_tab):
    h3.namespace = "<i onclick=alert(3)>"
    key = f"/{MARKUP}{'x' * 40}/1"
    brain.seed(h3.namespace, "/other", "so that the namespace exists")
    h3.append(1, detail={"key": key})
    await h3.start_with(watches=(h3.watch(),), admin_token="sesame")
    await h3.rounds(2)
    await h3.rig.post(key, "<h1>big</h1><script>alert(4)</script>")
    await park(h3.rig, ["/right-to-left\u202e"], namespace=h3.namespace, cause=MARKUP)
    brain.requests.clear()

    tab = await open_tab(f"{h3.rig.url}/_proxy/", **LOGIN)
    await expect(tab.locator("h3")).to_have_text(h3.namespace)
    await expect(tab.locator(".gaps code")).to_have_text(key)
    await expect(tab.locator("#waiting")).to_contain_text(MARKUP)
    await expect(tab.locator("#waiting code")).to_have_text(r"/right-to-left\u202e")
    assert await tab.locator("main :is(script, img, i)").count() == 0
    assert await fits(tab)

    await tab.get_by_label("Entry 1").click()
    await expect(tab.locator(".facts")).to_contain_text(key)
    await expect(tab.locator("pre")).to_contain_text("<h1>big</h1><script>alert(4)</script>")
    await expect(tab.locator(".history b")).to_have_text(["record", "send", "accept", "confirm"])
    assert await tab.locator("main :is(script, img, pre *)").count() == 0
    state, time = [await tab.locator(f".history {each}").last.bounding_box() for each in (".tag", ".when")]
    assert time["y"] >= state["y"] + state["height"]  # side by side, they would run into each other
    assert await fits(tab)
    assert (tab.faults, brain.requests) == ([], [])

    await tab.goto(f"{h3.rig.url}/health")
    assert brain.requests[0].path == "/health"
    assert not any("Authorization" in seen.headers for seen in brain.requests)


async def test_a_replaced_write_is_offered_what_works_and_then_heads_the_finished(rig, brain, open_tab):
    await park(rig, ["/a", "/b", "/c"])
    for key in ("/a", "/b", "/c", *(f"/other/{number}" for number in range(8))):
        await rig.post(key, "the later value")
    tab = await open_tab("/_proxy/", signed_in=True)
    await expect(tab.locator("#health")).to_contain_text("a later write to its key has replaced it")
    await expect(tab.locator("#health a")).to_have_text(["Show the entries", "Discard…", "Send anyway…"])
    await unfold(tab, "Pause delivery")
    await check(tab)

    await tab.get_by_label("Entry 1", exact=True).tap()
    await expect(tab.locator("#replaced")).to_contain_text("A later write to this key, #4, has replaced it.")
    await expect(tab.locator("#actions button")).to_have_text(["Discard", "Send anyway"])
    await check(tab)
    await type_in(tab, "Reason", "an old value")
    await press(tab, "Discard")
    await expect(tab.get_by_role("status")).to_have_text("Discarded 1 entry.")
    await expect(tab.locator(".history li").last).to_contain_text("an old value")

    await press(tab, "Overview", "link")
    await press(tab, "Send anyway…", "link")
    await expect(tab.get_by_label("Tick #3")).to_be_checked()
    await tab_to(tab, tab.get_by_label("Tick #2"))
    await tab.keyboard.press("Space")
    await press(tab, "Send anyway the ticked")

    await expect(tab.get_by_role("status")).to_contain_text("1 entry")
    assert [each.state for each in await rig.drained()][:3] == ["discarded", "parked", "confirmed"]
    assert contents(brain, "/b") == ["the later value"]

    await tab.goto(f"{rig.proxy.console_url}/_proxy/entries/2")
    await unfold(tab, "Send it anyway")
    await press(tab, "Send anyway")
    await rig.drained()
    await press(tab, "Overview", "link")
    assert (await listed(tab, "#finished").all_inner_texts())[:4] == ["#2", "#3", "#1", "#14"]
    assert contents(brain, "/b") == contents(brain, "/c") == ["the later value", "a narration"]
    assert tab.faults == []


async def test_a_retry_with_the_operators_key_sends_only_what_was_shown_and_ticked(rig, brain, open_tab):
    await rig.post("/known", "known", headers=KEY_ONE)
    await begin_outage(rig, brain)
    await abandon(rig, "/ours", "ours", headers=KEY_ONE)
    await abandon(rig, "/theirs", "a stranger's", headers={"X-API-Key": "made-up"})
    brain.api_keys = ["key-two"]
    await brain.start()
    await rig.drained()
    tab = await open_tab("/_proxy/entries?state=parked", signed_in=True, color_scheme="dark")

    await expect(listed(tab)).to_have_text(["#3", "#2"])
    await press(tab, "Retry…")
    await expect(tab.get_by_label("Tick #2")).to_be_checked()
    await expect(tab.get_by_label("Tick #3")).not_to_be_checked()
    await expect(tab.locator("#entry-3")).to_contain_text("credential never accepted")
    await check(tab)
    await park(rig, ["/since-the-preview"])
    await type_in(tab, "Another API key", "key-two")
    await press(tab, "Retry the ticked")

    await expect(tab.get_by_role("status")).to_contain_text("Retried 1 entry")
    assert [each.state for each in await rig.drained()] == ["confirmed", "confirmed", "parked", "parked"]
    assert (contents(brain), "retry" in await rig.actions(2)) == (["known", "ours"], True)

    await tab_to(tab, tab.get_by_label("Tick #3"))
    await tab.keyboard.press("Space")
    await tab.get_by_role("button", name="Discard…").tap()
    await type_in(tab, "Reason", "not ours")
    await rig.outbox.write(lambda edits: edits.set_paused(True))  # so that the check has its line too
    await press(tab, "Discard the ticked")
    await expect(listed(tab)).to_have_text(["#4"])
    await check(tab)

    await press(tab, "Entry 4", "link")
    await press(tab, "Retry")
    await expect(tab.locator(".history b")).to_contain_text(["park", "retry"])
    assert tab.faults == []


async def test_acknowledging_pausing_and_resuming_need_no_javascript(idle_rig, open_tab):
    rig = await idle_rig.start(admin_token="sesame")
    await rig.post("no slash")
    await rig.post("none either")
    tab = await open_tab(f"{rig.proxy.console_url}/_proxy/entries/1", java_script_enabled=False)

    await type_in(tab, "admin token", "sesame")
    await press(tab, "Sign in")
    await press(tab, "Acknowledge")
    await expect(tab.locator(".history b")).to_have_text(["record", "ack"])

    await press(tab, "Overview", "link")
    assert await tab.locator("meta[http-equiv=refresh]").count() == 0
    await unfold(tab, "Pause delivery")
    await press(tab, "Pause")
    await expect(tab.locator("#health")).to_contain_text("delivery is paused")
    # As the driver does at its next poll.
    rig.proxy.engine.upstream.set_paused(await rig.outbox.read(Queries.is_paused))
    assert (await rig.post()).status == 503
    await press(tab, "Resume")
    await expect(tab.get_by_role("status")).to_have_text("Resumed, with 1 entry to deliver.")
    assert (await rig.drained())[2].state == "confirmed"
    history = await tab.request.get(f"{rig.proxy.console_url}/_proxy/entries/3")
    assert "delivery is paused" in await history.text()

    await press(tab, "Acknowledge…", "link")
    await press(tab, "Acknowledge the ticked")
    await expect(tab.get_by_role("status")).to_have_text("Acknowledged 1 entry.")
    assert await rig.actions(2) == ["record", "ack"]
    await press(tab, "Sign out")
    await expect(tab.locator("h1")).to_have_text("Sign in to the console")


async def test_a_refresh_keeps_the_readers_place_and_tells_of_a_stopped_proxy(rig, open_tab):
    await park(rig, [f"/key/{number}" for number in range(1, 19)])
    tab = await open_tab(f"{rig.url}/_proxy/", width=1100)
    await tab.locator("#entry-12 a").focus()
    await tab.evaluate("() => getSelection().selectAllChildren(document.querySelector('#entry-12 code'))")
    await tab.evaluate("() => scrollTo(0, 800)")
    before = await tab.locator("#entry-12").bounding_box()

    await rig.outbox.write(lambda edits: edits.set_paused(True))  # its warning pushes everything down
    await park(rig, ["/key/19"])  # the page's own timer brings that
    await expect(tab.locator("h1")).to_have_text("Not OK: 19 entries are parked.")

    await expect(tab.locator("#entry-12 a")).to_be_focused()
    assert await tab.evaluate("() => getSelection().toString()") == "/key/12"
    assert abs((await tab.locator("#entry-12").bounding_box())["y"] - before["y"]) <= 1
    refreshed = await tab.locator("main").inner_text()
    await tab.reload()
    assert refreshed == await tab.locator("main").inner_text()
    assert tab.faults == []

    await expect(tab.get_by_role("alert")).to_be_hidden()
    await rig.stop()
    await refresh(tab)
    await expect(tab.get_by_role("alert")).to_contain_text("out of date")


async def test_a_refresh_keeps_ticks_and_half_filled_forms_even_of_what_has_gone(rig, open_tab):
    await park(rig, ["/a", "/b", "/c"])
    tab = await open_tab("/_proxy/entries?finding=entries_parked", signed_in=True)
    await tab.get_by_label("Tick #1").check()
    await tab.get_by_text("By namespace").click()
    await tab.get_by_label("Cause").select_option("other")
    await tab.get_by_label("Key contains").fill("/half")

    await rig.outbox.write(lambda edits: [make_move(edits, edits.entry(n), Move.DISCARD) for n in (1, 2)])
    await park(rig, ["/d"])
    await refresh(tab)

    await expect(listed(tab)).to_have_text(["#4", "#3", "#1"])
    await expect(tab.get_by_label("Tick #1")).to_be_checked()
    await expect(tab.get_by_label("Cause")).to_have_value("other")
    await expect(tab.get_by_label("Key contains")).to_have_value("/half")
    await expect(tab.get_by_label("Key contains")).to_be_focused()

    await tab.get_by_label("Entry 3").click()
    await tab.get_by_text("Raw body").click()
    await tab.get_by_label("Reason").fill("half a reas")
    await rig.post("/c", "a later value")
    await refresh(tab)

    await expect(tab.locator("#actions button")).to_have_text(["Discard", "Send anyway"])
    await expect(tab.get_by_label("Reason")).to_have_value("half a reas")
    await expect(tab.get_by_label("Reason")).to_be_focused()
    await expect(tab.locator("#raw pre")).to_be_visible()
    assert tab.faults == []


async def test_all_gaps_are_listed_and_any_tick_opens_and_can_be_backfilled(h3, brain, open_tab):
    gaps = [3, *range(10, 180, 10)]
    h3.narrated(*(tick for tick in range(1, 221) if tick not in gaps))
    h3.append(*gaps)
    brain.seed("h3", "/project/h3/h3/tick/3", "the misfiled text")
    await (await h3.start()).rounds(2)
    tab = await open_tab("/_proxy/projects", signed_in=True)

    await expect(tab.locator("#fleet")).to_contain_text("18 overdue")
    await check(tab)
    await press(tab, "h3", "link")
    await expect(tab.locator("#gaps a")).to_have_text([f"Tick {tick}" for tick in gaps])
    await check(tab)
    await tab.get_by_label("ticks 1\N{EN DASH}2: 2 present").tap()
    await expect(tab.get_by_label("tick 4: present")).to_have_text("4")
    await tab.get_by_role("link", name="To the gaps").press("Tab")  # a strip is one stop
    await expect(tab.get_by_label("tick 200: present")).to_be_focused()
    for key in ("Home", "ArrowRight", "ArrowRight", "Enter"):
        await tab.keyboard.press(key)

    await expect(tab.locator("h1")).to_have_text("Tick 3 of h3")
    await expect(tab.locator(".facts")).to_contain_text("Other key/project/h3/h3/tick/3")
    await expect(tab.locator("#events")).to_contain_text("the work of tick 3")
    await expect(tab.locator("#backfill .content")).to_have_text("the misfiled text")
    await check(tab)
    assert h3.posted == []

    await press(tab, "Write this backfill")
    await expect(tab.get_by_role("status")).to_have_text("The backfill of tick 3 was written and read back.")
    await expect(tab.locator("#facts .tag")).to_have_text("present")
    await expect(tab.locator("#entries")).to_contain_text("confirmed")
    await tab.get_by_role("link", name="h3").tap()
    await expect(tab.locator("#gaps a")).to_have_count(17)
    brain.seed("h3", "/tick/10", "posted round the proxy")
    await press(tab, "Take a census now")
    await expect(tab.get_by_role("status")).to_have_text("The census found 16 gaps in 220 ticks.")
    await expect(tab.get_by_role("status")).to_have_class("card health warn")
    assert (h3.posted, tab.faults) == (["/tick/3"], [])


async def test_five_thousand_ticks_fit_a_phone_and_hide_no_gap(h3, open_tab):
    h3.narrated(*(tick for tick in range(1, 5001) if tick not in (77, 4990)))
    h3.append(77, 4990)
    h3.brain.seed("h3", "/project/h3/h3/tick/4990", "drifted")
    await (await h3.start()).rounds(2)

    tab = await open_tab(f"{h3.rig.url}/_proxy/", java_script_enabled=False)

    await expect(tab.locator("h1")).to_have_text("Not OK: h3 has 2 overdue gaps.")
    await expect(tab.locator(".strip li")).to_have_count(200)
    await expect(tab.get_by_label("ticks 50\N{EN DASH}98: 1 missing")).to_have_text("!1")
    await expect(tab.get_by_label("tick 4990: misfiled")).to_have_text("?")
    await expect(tab.locator(".legend li")).to_have_text(["4,998 present", "! 1 missing", "? 1 misfiled"])
    assert await tab.locator("meta[http-equiv=refresh]").count() == 1
    assert await fits(tab)


async def test_a_loss_is_found_written_off_and_restored_by_keyboard(rig, brain, open_tab):
    brain.reported_root = str(brain.root)
    lost = await lose_one(rig, brain)
    tab = await open_tab("/_proxy/", signed_in=True)

    await press(tab, "Check now")
    await expect(tab.locator("h1")).to_have_text("Records are amiss: 2 records checked.")
    await press(tab, "Entry 2", "link")
    await press(tab, "Write off…", "link")
    await check(tab)
    await tab.get_by_label("I accept the loss").check()
    await press(tab, "Write off 1 record")
    await press(tab, "Restore…", "link")
    await tab.get_by_label("Nobody deleted this on purpose").check()
    await press(tab, "Restore 1 record")

    await expect(tab.locator("h1")).to_have_text("Restored: 1 record.")
    assert ([each["id"] for each in brain.records("h3", "/lost")], tab.faults) == ([lost], [])


async def test_the_keys_that_do_not_count_are_named_with_what_to_do(h3, brain, open_tab):
    h3.narrated(1, 2, 4, 5, 6, *range(8, 22))
    h3.append(3, 7, *range(22, 32))
    brain.seed("h3", "/tick/007", "a near miss")
    brain.seed("h3", "/tick/4", "a second record")
    await h3.start(template="/tick/{tick}")
    await delete(h3.rig, brain.records("h3", "/tick/5")[0]["id"])
    await h3.rounds(2)
    misfiled = await h3.rig.post("/project/h3/tick/3")
    tab = await open_tab("/_proxy/project?namespace=h3", signed_in=True)
    console = f"{h3.rig.proxy.console_url}/_proxy"

    await expect(tab.locator("#gap-h3-3")).to_contain_text(
        "is misfiled: nothing under /tick/3, but a record under /project/h3/tick/3"
    )
    await expect(tab.locator("#gaps .note")).to_have_count(1)
    await expect(tab.locator("#duplicated")).to_contain_text(re.compile(r"send a DELETE.*Tick 4", re.DOTALL))
    await expect(tab.locator("#deleted")).to_contain_text(
        re.compile(r"post the narration.*Tick 5", re.DOTALL)
    )
    entry = await words_of(tab, f"{console}/entries/{misfiled.entry_id}")
    assert "tick 3 of h3. Its narration belongs under /tick/3." in entry
    await tab.goto(f"{console}/tick?namespace=h3&number=7")
    await expect(tab.locator(".facts")).to_contain_text("/tick/007 has a record, but does not count")
    await expect(tab.locator("#backfill")).to_contain_text('accept = ["/tick/{tick:03d}"]')
    await h3.rig.post("/tick/7")

    # One such key holds back its own tick, and ten leave no verdict.
    for moved in ([22], range(23, 32)):
        for tick in moved:
            brain.seed("h3", f"/project/live/ticks/{tick}", "the real narration")
        await h3.rounds()
        for page in ("", "project?namespace=h3", "tick?namespace=h3&number=22"):
            said = await words_of(tab, f"{console}/{page}")
            assert 'give its [[project]] accept = ["/project/live/ticks/{tick}"]' in said
            assert (
                "/project/live/ticks/22" in said or not page,
                re.findall("`|--accept|--ignore", said),
            ) == (True, [])
        await tab.goto(f"{console}/tick?namespace=h3&number=22")
        await expect(tab.locator("#records")).to_contain_text("the real narration")
        await expect(tab.locator("main button")).to_have_count(0)


async def test_a_tick_has_its_events_while_duckbrain_hangs_and_follows_its_write(
    h3, brain, open_tab, monkeypatch
):
    h3.narrated(1)
    h3.append(2, 3)
    h3.ledger.with_name("board.jsonl").write_text('{"ticks_total": 2}')
    rig = (await h3.start()).rig
    await park(rig, ["/tick/2"], origin="record")
    assert dict((await h3.rounds()).statuses) == {"present": 1, "queued": 1, "in_flight": 1}
    held = brain.inject(Fault.hold(), on=lambda seen: seen.path == "/api/memories" and seen.method == "GET")
    monkeypatch.setattr(jobs, "PATIENCE", 0)
    monkeypatch.setattr("proxy.page.ticks._SLOW", 0)
    tab = await open_tab("/_proxy/tick?namespace=h3&number=3", signed_in=True)
    await held.reached.wait()

    await refresh(tab)
    await expect(tab.locator("#events")).to_contain_text("the work of tick 3")
    await expect(tab.locator("#asking")).to_contain_text("Asking DuckBrain")
    await expect(tab.locator("#facts .tag")).to_have_text("in flight")
    held.release()
    await rig.post("/tick/3", "the third narration")
    await refresh_until(tab, "#records", "the third narration")
    await expect(tab.locator("#facts .tag")).to_have_text("present")

    await rig.outbox.write(lambda edits: make_move(edits, edits.entry(1), Move.RETRY))
    rig.proxy.engine.leader.sweeper.is_due = True
    await rig.drained()
    await press(tab, "h3", "link")
    await expect(tab.locator(".legend li")).to_have_text(["3 present"])
    await expect(tab.locator(".heading .tag")).to_have_text("verified")


async def test_a_banner_tells_the_result_and_a_double_click_acts_once(h3, brain, open_tab):
    h3.narrated(1)
    h3.ledger.write_text(h3.ledger.read_text() + '{"tick_nu')
    brain.api_keys = ["key-one"]
    rig = (await h3.start(credential=(("X-API-Key", "key-one"),))).rig
    await park(rig, ["/a", "/b", "/c"])
    tab = await open_tab("/_proxy/preview?action=retry", signed_in=True)
    banner, console = tab.get_by_role("status"), f"{rig.proxy.console_url}/_proxy"

    await tab.get_by_label("Another API key").fill("clé")
    await tab.get_by_role("button", name="Retry the ticked").click()
    await expect(tab.locator("main")).to_contain_text("one line of ASCII")
    await tab.get_by_role("link", name="Back to the form").click()
    await tab.get_by_label("Another API key").fill("mistyped")
    await press(tab, "Retry the ticked")
    await rig.drained()
    await refresh(tab)
    await expect(banner).to_contain_text("Retried 3 entries: 3 parked.")
    await expect(banner).to_have_class("card health warn")

    await tab.goto(f"{console}/entries/1")
    await expect(tab.locator(".facts")).to_contain_text("sent once")
    await tab.get_by_label("Reason").fill("not wanted")
    # The first click's answer never arrives, as when a second click follows it.
    is_busy = await tab.evaluate("""async () => {
        const form = document.getElementById("do-discard"), button = form.querySelector("button");
        form.addEventListener("submit", (event) => event.preventDefault(), { once: true });
        button.click();
        await fetch(form.action, { method: "POST", body: new URLSearchParams(new FormData(form)) });
        await refresh();
        return button.ariaBusy;
    }""")
    await tab.get_by_role("button", name="Discard").click()
    await expect(banner).to_have_text("Discarded 1 entry.")
    assert (is_busy, (await rig.actions(1)).count("discard")) == ("true", 1)

    await tab.goto(f"{console}/project?namespace=h3")
    await press(tab, "Take a census now")
    await expect(banner).to_contain_text("The census is not sure: 1 ledger line could not be read")
    await expect(banner).to_have_class("card health warn")

    await tab.goto(f"{console}/")
    await tab.get_by_text("Pause delivery").click()
    await press(tab, "Pause")
    await rig.outbox.write(lambda edits: edits.set_paused(False))
    await refresh(tab)
    await expect(banner).to_have_text("Delivery has been resumed since.")
    await expect(tab.locator("#paused")).to_have_count(0)


async def test_one_list_has_what_needs_a_person_and_a_search_finds_any_part_of_a_key(rig, brain, open_tab):
    await lose_one(rig, brain)
    await rig.proxy.rounds.recover(Scope(), apply=False)
    await rig.post("/project/h3/tick/137", "x" * 110_000)
    await rig.post("/project/h3/tick/1", "event", domain="unheard-of")
    await park(rig, ["/parked"])
    await plant(rig, State.CONFIRMED, [f"/project/h3/tick/1{n}" for n in range(100, 160)])
    await rig.post("/project/h3/tick/137/again", domain="unheard-of", headers=KEY_ONE)
    tab = await open_tab("/_proxy/", signed_in=True)

    await expect(tab.locator("#waiting li > .tag")).to_have_text(["lost", "parked", *["rejected"] * 3])
    await expect(tab.locator("#waiting")).not_to_contain_text("[hidden]")
    await press(tab, "As a list", "link")
    await expect(listed(tab)).to_have_text(["#66", "#5", "#4", "#3", "#2"])

    await tab.locator("#state-all").click()
    for typed, first in (("/project/h3/tick/1", ["#4", "#66", "#65"]), ("tick/137", ["#66", "#3"])):
        await tab.get_by_label("Key contains").fill(typed)
        await press(tab, "Search")
        assert (await listed(tab).all_inner_texts())[:3] == first
    await press(tab, "Retry…")
    await expect(tab.locator("#entry-66")).to_contain_text("needs a key")
    await expect(tab.locator("#left")).to_contain_text("#3")


async def test_a_long_list_of_gaps_pages_both_ways_and_a_group_shows_how_bad_it_is(h3, open_tab, monkeypatch):
    monkeypatch.setattr("proxy.page.ticks._GAPS", 4)
    gaps = [1, 2, 3, 4, 5, 6, 8]
    h3.narrated(*(tick for tick in range(1, 401) if tick not in gaps))
    h3.append(*gaps)
    await (await h3.start()).rounds()
    tab = await open_tab(f"{h3.rig.url}/_proxy/project?namespace=h3")

    groups = [tab.locator(".groups a").nth(place) for place in (0, 2, 3)]
    looks = {await each.evaluate("(cell) => getComputedStyle(cell).background") for each in groups}
    assert ([await each.inner_text() for each in groups], len(looks)) == (["!3", "!1", ""], 3)
    for button, ticks in (("Later gaps", gaps[4:]), ("Earlier gaps", gaps[:4])):
        await tab.get_by_role("link", name=button).click()
        await expect(tab.locator("#all-gaps a")).to_have_text([f"Tick {tick}" for tick in ticks])


@pytest.mark.parametrize("generation", ["november"])
async def test_a_census_several_backfills_and_a_restore_work_with_api_keys(h3, brain, open_tab):
    h3.narrated(1)
    h3.append(2, 3, 4)
    brain.seed("h3", "/tick/3/summary", "so its tick starts unticked")
    brain.api_keys, brain.reported_root, key = ["key-one"], str(brain.root), tuple(KEY_ONE.items())
    await h3.start_with(watches=(h3.watch(credential=key),), checking=Checking(credential=key))
    tab = await open_tab("/_proxy/project?namespace=h3", signed_in=True)
    banner = tab.get_by_role("status")

    await tab.get_by_role("button", name="Take a census now").click()
    await expect(banner).to_have_text("The census found 3 gaps in 4 ticks.")
    await tab.get_by_role("button", name="Backfill…").click()
    await expect(tab.locator("#backfill-4")).to_contain_text("the work of tick 4")
    await expect(tab.locator("#backfill-3")).to_contain_text("/tick/3/summary may be its real narration")
    await check(tab)
    await tab.get_by_role("button", name="Write the ticked backfills").click()
    await expect(banner).to_have_text("Written and read back: 2 of 2 backfills.")
    await expect(tab.locator("#all-gaps a")).to_have_text(["Tick 3"])
    assert h3.posted == ["/tick/2", "/tick/4"]

    [deleted] = await write(h3.rig, "/deleted", headers=KEY_ONE)
    put_back = back_up(brain)
    await delete(h3.rig, deleted, headers=KEY_ONE)
    lost = await write(h3.rig, "/a", "/b", headers=KEY_ONE)
    put_back()
    await tab.get_by_role("link", name="Overview").click()
    await tab.get_by_role("button", name="Check now").click()
    await tab.get_by_role("button", name="Restore 2 records and delete 1 again").click()

    await expect(tab.locator("h1")).to_have_text("Restored: 2 records. Deleted again: 1 record.")
    served = [
        await h3.rig.request("GET", f"/api/memories/{each}?namespace=h3", headers=KEY_ONE)
        for each in (*lost, deleted)
    ]
    assert ([each.status for each in served], tab.faults) == ([200, 200, 404], [])
