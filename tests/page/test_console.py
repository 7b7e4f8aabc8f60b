"""An operator finds and mends entries in headless Chromium, at a phone's width."""

import shlex
import time

import pytest
from playwright.async_api import expect

from outbox.queries import Queries
from outbox.states import Move, State
from tests.delivery.helpers import KEY_ONE, abandon, begin_outage, contents
from tests.entries import make_move
from tests.page.helpers import PHONE, check, park, plant, press, sign_in_link, tab_to, type_in

pytestmark = pytest.mark.asyncio(loop_scope="module")

PROSE = "\U0001f469\u200d\U0001f4bb walked 10\u00a0km\n\u0645\u06cc\u200c\u0631\u0648\u0645"


def listed(tab, within="#rows"):
    return tab.locator(f"{within} li > a")


async def test_an_empty_outbox_gives_a_write_that_works_and_an_outage_shows_at_once(rig, brain, open_tab):
    tab = await open_tab(f"{rig.url}/_proxy/", own_clock=True, color_scheme="dark", **PHONE)
    await expect(tab.locator("#start .url")).to_have_text(rig.url)
    await expect(tab.locator("#counts")).to_contain_text("parked stuck until an operator decides")
    await check(tab)

    _, url, _, header, _, body = shlex.split(
        (await tab.locator("#start pre").inner_text()).replace("\\\n", "")
    )
    sample = await rig.session.post(url, data=body, headers=dict([header.split(": ")]))
    assert sample.status == 201
    await tab.clock.fast_forward(5000)
    await expect(tab.locator("#upstream")).to_contain_text("DuckBrain answered")

    await begin_outage(rig, brain)
    await abandon(rig, "/tick/1", "written in the outage")
    await tab.reload()
    await expect(tab.locator("h1")).to_contain_text("Warning: DuckBrain has not answered")
    await expect(tab.locator("#upstream")).to_contain_text("DuckBrain has not answered")
    await expect(tab.locator("#last-hour .key")).to_contain_text("outage")
    await press(tab, "Activity", "link")
    await expect(tab.locator("#last-day .key a")).to_have_text(["1 confirmed", "1 waiting", "0 refused"])
    await tab.get_by_text("The last hour in numbers").tap()
    await check(tab)
    await tab.get_by_role("link", name="1 waiting").first.tap()
    await expect(listed(tab)).to_have_text(["#2"])
    assert tab.faults == []


async def test_any_of_three_hundred_writes_can_be_found_without_javascript(rig, open_tab):
    for hundreds in range(12):
        await plant(rig, State.CONFIRMED, [f"/tick/{25 * hundreds + n}" for n in range(1, 25)])
        await plant(rig, State.REJECTED, [f"/refused/{hundreds}"], at=time.time())
    tab = await open_tab(f"{rig.url}/_proxy/", java_script_enabled=False, **PHONE)

    await tab.locator(".counts .rejected").tap()
    await expect(listed(tab)).to_have_text([f"#{n}" for n in range(300, 0, -25)])
    await tab.locator("#state-all").tap()
    await tab.get_by_role("link", name="Older").tap()
    await expect(listed(tab)).to_have_text([f"#{n}" for n in range(250, 200, -1)])
    await tab.get_by_role("link", name="Oldest").tap()
    await expect(listed(tab).last).to_have_text("#1")
    await tab.get_by_role("link", name="Newer").tap()
    await expect(listed(tab).first).to_have_text("#100")

    await tab.get_by_label("Key starts with").fill("/refused/1")
    await tab.get_by_text("By namespace").tap()
    await tab.get_by_label("Recorded since").fill("1h")
    await tab.keyboard.press("Enter")
    await expect(listed(tab)).to_have_text(["#300", "#275", "#50"])
    assert "key=%2Frefused%2F1&" in tab.url
    assert await tab.locator("meta[http-equiv=refresh]").count() == 0


async def test_content_is_readable_once_signed_in_and_a_bad_address_gets_a_page(rig, brain, open_tab):
    await rig.post(content=PROSE + "\u202e")
    tab = await open_tab(f"{rig.url}/_proxy/entries/abc", **PHONE)
    await expect(tab.locator("main")).to_contain_text("“abc” is not an entry's id")
    await check(tab)

    await tab.goto(f"{rig.url}/_proxy/entries/1")
    await press(tab, "Sign in", "link")
    await expect(tab.locator("main")).to_contain_text("duckbrain-proxy page")
    await check(tab)
    await tab.goto(sign_in_link(rig))
    await tab.get_by_label("Entry 1").tap()

    assert await tab.locator(".content").text_content() == PROSE + r"\u202e"
    await expect(tab.locator("#raw pre")).to_be_hidden()
    await tab_to(tab, tab.get_by_text("Raw body"))
    await tab.keyboard.press("Enter")
    await expect(tab.locator("#raw pre")).to_be_visible()

    await tab.goto(f"{rig.url}/health")
    assert [seen.headers.get("Cookie") for seen in brain.requests if seen.path == "/health"] == [None]


async def test_a_replaced_write_is_offered_what_works_and_then_heads_the_finished(rig, brain, open_tab):
    await park(rig, ["/a", "/b"])
    for key in ("/a", "/b", *(f"/other/{number}" for number in range(8))):
        await rig.post(key, "the later value")
    tab = await open_tab(sign_in_link(rig), **PHONE)
    await expect(tab.locator("#health")).to_contain_text("a later write to its key has replaced it")
    await expect(tab.locator("#health a")).to_have_text(["Show the entries", "Discard…", "Send anyway…"])
    await check(tab)

    await tab.get_by_label("Entry 1", exact=True).tap()
    await expect(tab.locator("#replaced")).to_contain_text("A later write to this key, #3, has replaced it.")
    await expect(tab.locator("#actions button")).to_have_text(["Discard", "Send anyway"])
    await check(tab)
    await type_in(tab, "Reason", "an old value")
    await press(tab, "Discard")
    await expect(tab.get_by_role("status")).to_have_text("Discarded 1 entry.")
    await expect(tab.locator(".history li").last).to_contain_text("an old value")

    await tab.goto(tab.url[:-1] + "2")
    await tab_to(tab, tab.get_by_text("Send it anyway"))
    await tab.keyboard.press("Enter")
    await press(tab, "Send anyway")
    await rig.drained()
    await press(tab, "Overview", "link")
    assert (await listed(tab, "#finished").all_inner_texts())[:3] == ["#2", "#1", "#12"]
    assert contents(brain, "/b") == ["the later value", "a narration"]
    assert tab.faults == []


async def test_a_retry_with_the_operators_key_sends_only_what_was_shown_and_ticked(rig, brain, open_tab):
    await rig.post("/known", "known", headers=KEY_ONE)
    await begin_outage(rig, brain)
    await abandon(rig, "/ours", "ours", headers=KEY_ONE)
    await abandon(rig, "/theirs", "a stranger's", headers={"X-API-Key": "made-up"})
    brain.api_keys = ["key-two"]
    await brain.start()
    await rig.drained()
    tab = await open_tab(sign_in_link(rig), color_scheme="dark", **PHONE)

    await tab.locator(".counts .parked").tap()
    await expect(listed(tab)).to_have_text(["#3", "#2"])
    await check(tab)
    await press(tab, "Retry…")
    await expect(tab.get_by_label("Tick #2")).to_be_checked()
    await expect(tab.get_by_label("Tick #3")).not_to_be_checked()
    await expect(tab.locator("#entry-3")).to_contain_text("credential never accepted")
    await check(tab)
    await park(rig, ["/since-the-preview"])
    await type_in(tab, "Another API key", "key-two")
    await press(tab, "Retry the ticked")

    await expect(tab.get_by_role("status")).to_have_text("Retried 1 entry.")
    assert [each.state for each in await rig.drained()] == ["confirmed", "confirmed", "parked", "parked"]
    assert (contents(brain), "retry" in await rig.actions(2)) == (["known", "ours"], True)

    await tab_to(tab, tab.get_by_label("Tick #3"))
    await tab.keyboard.press("Space")
    await tab.get_by_role("button", name="Discard…").tap()
    await type_in(tab, "Reason", "not ours")
    await press(tab, "Discard the ticked")
    await expect(listed(tab)).to_have_text(["#4"])
    assert tab.faults == []


async def test_acknowledging_pausing_and_resuming_need_no_javascript(idle_rig, open_tab):
    rig = await idle_rig.start(admin_token="sesame")
    await rig.post("no slash")
    tab = await open_tab(rig.proxy.console_url, java_script_enabled=False, **PHONE)

    async def enter(target):
        await target.focus()
        await tab.keyboard.press("Enter")

    await tab.get_by_label("admin token").fill("sesame")
    await tab.keyboard.press("Enter")
    await enter(tab.get_by_role("link", name="Acknowledge…"))
    await enter(tab.get_by_role("button", name="Acknowledge the ticked"))
    await expect(tab.get_by_role("status")).to_have_text("Acknowledged 1 entry.")
    assert await rig.actions() == ["record", "ack"]

    await enter(tab.get_by_role("link", name="Overview"))
    await enter(tab.get_by_text("Pause delivery"))
    await enter(tab.get_by_role("button", name="Pause"))
    await expect(tab.locator("h1")).to_contain_text("delivery is paused")
    # As the driver does at its next poll.
    rig.proxy.driver.courier.link.set_paused(await rig.outbox.read(Queries.is_paused))
    assert (await rig.post()).status == 503
    await enter(tab.get_by_role("button", name="Resume"))
    await expect(tab.get_by_role("status")).to_have_text("Resumed, with 1 entry to deliver.")
    assert (await rig.drained())[1].state == "confirmed"

    await enter(tab.get_by_label("Entry 2"))
    await expect(tab.locator(".history")).to_contain_text("delivery is paused")
    await enter(tab.get_by_role("button", name="Sign out"))
    await expect(tab.locator("h1")).to_have_text("Sign in to the console")


async def test_a_refresh_keeps_ticks_and_half_filled_forms_even_of_what_has_gone(rig, open_tab):
    await park(rig, ["/a", "/b", "/c"])
    tab = await open_tab(sign_in_link(rig), own_clock=True)
    await tab.get_by_role("link", name="Show the entries").click()
    await tab.get_by_label("Tick #1").check()
    await tab.get_by_text("By namespace").click()
    await tab.get_by_label("Cause").select_option("other")
    await tab.get_by_label("Key starts with").fill("/half")

    await rig.outbox.write(lambda edits: [make_move(edits, edits.entry(n), Move.DISCARD) for n in (1, 2)])
    await park(rig, ["/d"])
    await tab.clock.fast_forward(5000)

    await expect(listed(tab)).to_have_text(["#4", "#3", "#1"])
    await expect(tab.get_by_label("Tick #1")).to_be_checked()
    await expect(tab.get_by_label("Cause")).to_have_value("other")
    await expect(tab.get_by_label("Key starts with")).to_have_value("/half")
    await expect(tab.get_by_label("Key starts with")).to_be_focused()

    await tab.get_by_label("Entry 3").click()
    await tab.get_by_text("Raw body").click()
    await tab.get_by_label("Reason").fill("half a reas")
    await rig.post("/c", "a later value")
    await tab.clock.fast_forward(5000)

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
    tab = await open_tab(sign_in_link(h3.rig), **PHONE)

    await press(tab, "Projects", "link")
    await expect(tab.locator("#fleet")).to_contain_text("18 overdue")
    await check(tab)
    await press(tab, "h3", "link")
    await expect(tab.locator("#gaps a")).to_have_text([f"Tick {tick}" for tick in gaps])
    await check(tab)
    await tab.get_by_label("ticks 1\N{EN DASH}2: 2 present").tap()
    await expect(tab.get_by_label("tick 4: present")).to_have_text("4")
    await tab_to(tab, tab.get_by_label("tick 200: present"))
    for key in ("Home", "ArrowRight", "ArrowRight", "Enter"):
        await tab.keyboard.press(key)

    await expect(tab.locator("h1")).to_have_text("Tick 3 of h3")
    await expect(tab.locator(".facts")).to_contain_text("Misfiled under/project/h3/h3/tick/3")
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
    assert (h3.posted, tab.faults) == (["/tick/3"], [])
