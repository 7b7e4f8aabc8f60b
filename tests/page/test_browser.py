"""The page in headless Chromium."""

import pytest
from playwright.async_api import expect

from outbox.states import State
from tests.page.helpers import fits, park, sign_in_link

pytestmark = pytest.mark.asyncio(loop_scope="module")

MARKUP = "</code></pre></title><script>alert(1)</script><img src=x onerror=alert(2)>\"'&amp;{{7*7}}`<b>`"
LOGIN = {"http_credentials": {"username": "anyone", "password": "sesame"}}


async def test_an_empty_outbox_is_calm_in_light_and_dark(rig, open_tab):
    backgrounds = set()
    for scheme in ("light", "dark"):
        tab = await open_tab(f"{rig.url}/_proxy", color_scheme=scheme)
        await expect(tab.locator("h1")).to_have_text("OK: nothing is open or parked.")
        await expect(tab.locator(".counts dd")).to_have_text(["0"] * len(State))
        backgrounds.add(await tab.evaluate("() => getComputedStyle(document.body).backgroundColor"))
        assert tab.faults == []

    assert len(backgrounds) == 2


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

    tab = await open_tab(f"{h3.rig.url}/_proxy/", width=360, **LOGIN)
    await expect(tab.locator("h3")).to_have_text(h3.namespace)
    await expect(tab.locator(".gaps code")).to_have_text(key)
    await expect(tab.locator("#parked")).to_contain_text(MARKUP)
    await expect(tab.locator("#parked code")).to_have_text(r"/right-to-left\u202e")
    assert await tab.locator("main :is(script, img, i)").count() == 0
    assert await fits(tab)

    await tab.get_by_label("Entry 1").click()
    await expect(tab.locator(".facts")).to_contain_text(key)
    await expect(tab.locator("pre")).to_contain_text("<h1>big</h1><script>alert(4)</script>")
    await expect(tab.locator(".history b")).to_have_text(["record", "send", "accept", "confirm"])
    assert await tab.locator("main :is(script, img, pre *)").count() == 0
    assert await fits(tab)
    assert (tab.faults, brain.requests) == ([], [])

    await tab.goto(f"{h3.rig.url}/health")
    assert brain.requests[0].path == "/health"
    assert not any("Authorization" in seen.headers for seen in brain.requests)


async def test_five_thousand_ticks_fit_a_phone_and_hide_no_gap(h3, open_tab):
    h3.narrated(*(tick for tick in range(1, 5001) if tick not in (77, 4990)))
    h3.append(77, 4990)
    h3.brain.seed("h3", "/project/h3/h3/tick/4990", "drifted")
    await (await h3.start()).rounds(2)

    tab = await open_tab(f"{h3.rig.url}/_proxy/", width=360, java_script_enabled=False)

    await expect(tab.locator("h1")).to_have_text("Not OK: h3 has 2 overdue gaps.")
    await expect(tab.locator(".strip li")).to_have_count(200)
    await expect(tab.get_by_label("ticks 50\N{EN DASH}98: 1 missing")).to_have_text("!")
    await expect(tab.get_by_label("tick 4990: misfiled")).to_have_text("?")
    await expect(tab.locator(".legend li")).to_have_text(["4,998 present", "! 1 missing", "? 1 misfiled"])
    assert await tab.locator("meta[http-equiv=refresh]").count() == 1
    assert await fits(tab)


async def test_without_javascript_the_first_link_stops_the_reloading(rig, open_tab):
    tab = await open_tab(f"{rig.url}/_proxy/", width=360, java_script_enabled=False)
    reloading = tab.locator("meta[http-equiv=refresh]")
    assert (await reloading.count(), await tab.locator("form").count()) == (1, 0)

    await tab.keyboard.press("Tab")
    await expect(tab.get_by_role("link", name="Stop reloading")).to_be_focused()
    await tab.keyboard.press("Enter")
    await expect(tab.locator("header")).to_contain_text("This page stays as it was at", use_inner_text=True)
    assert await reloading.count() == 0

    await tab.goto(sign_in_link(rig))  # the console's overview has forms
    assert (await reloading.count(), await tab.locator("form").count()) == (0, 2)


async def test_a_refresh_keeps_the_readers_place_focus_and_selection(rig, open_tab):
    await park(rig, [f"/key/{number}" for number in range(1, 19)])
    tab = await open_tab(f"{rig.url}/_proxy/", own_clock=True)
    await tab.locator("#entry-12 a").focus()
    await tab.evaluate("() => getSelection().selectAllChildren(document.querySelector('#entry-12 code'))")
    await tab.evaluate("() => scrollTo(0, 800)")
    before = await tab.locator("#entry-12").bounding_box()

    await rig.outbox.write(lambda edits: edits.set_paused(True))  # its warning pushes everything down
    await park(rig, ["/key/19"])
    await tab.clock.fast_forward(5000)
    await expect(tab.locator("h1")).to_have_text("Not OK: 19 entries are parked.")

    await expect(tab.locator("#entry-12 a")).to_be_focused()
    assert await tab.evaluate("() => getSelection().toString()") == "/key/12"
    assert abs((await tab.locator("#entry-12").bounding_box())["y"] - before["y"]) <= 1
    fresh = await open_tab(f"{rig.url}/_proxy/")
    assert await tab.locator("main").inner_text() == await fresh.locator("main").inner_text()
    assert tab.faults == []


async def test_a_page_whose_proxy_has_stopped_says_that_it_is_out_of_date(rig, open_tab):
    tab = await open_tab(f"{rig.url}/_proxy/", own_clock=True)
    await expect(tab.get_by_role("alert")).to_be_hidden()
    await rig.stop()
    await tab.clock.fast_forward(5000)

    await expect(tab.get_by_role("alert")).to_contain_text("out of date")
