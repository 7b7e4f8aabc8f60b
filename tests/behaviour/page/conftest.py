import shutil
import subprocess

import pytest
import pytest_asyncio
from playwright.async_api import async_playwright, expect

from proxy.page import jobs
from proxy.testing import StandIn
from tests.behaviour.page.helpers import sign_in_link
from tests.harness import Rig, new_session
from tests.watching import Watching, without_children

_BROWSERS = ("chromium", "chromium-browser", "google-chrome")
_FLAGS = [
    "--headless",
    "--remote-debugging-port=0",
    "--no-sandbox",
    "--no-first-run",
    "--no-proxy-server",
    "--no-startup-window",
    "--disable-dev-shm-usage",
    "--disable-extensions",
    "--disable-gpu",
    "--disable-quic",
    "--disable-smooth-scrolling",
    "--disable-sync",
    # No page lives long enough to repay a compiler's work.
    "--js-flags=--max-optimized-bytecode-size=0 --no-maglev",
    "--disable-background-networking",
    "--disable-back-forward-cache",
    "--disable-component-update",
    # Processes that no test needs, for each page and for the window around it.
    "--in-process-gpu",
    "--disable-site-isolation-trials",
    "--enable-features=NetworkServiceInProcess2",
    "--disable-features=RenderDocument,SpareRendererForSitePerProcess,PaintHolding,InitialWebUI,"
    "PreloadTopChromeWebUI,WebUIOmniboxPopup,WebUIOmniboxAimPopup,WebUIReloadButton",
]

expect.set_options(timeout=30_000)

# Playwright's driver is slow to start and is tied to an event loop. So the tests of a module share one loop,
# and the fixtures of `tests/conftest.py` stand here again, to run in it.
in_the_modules_loop = pytest_asyncio.fixture(loop_scope="module")


@in_the_modules_loop
async def brain(tmp_path, generation):
    async with StandIn(tmp_path / "namespaces", generation=generation) as stand_in:
        yield stand_in


@in_the_modules_loop
async def session():
    async with new_session() as opened:
        yield opened


@in_the_modules_loop
async def idle_rig(tmp_path, brain, session):
    rig = Rig(session, tmp_path / "state" / "outbox.db", brain.url)
    yield rig
    await rig.stop()


@in_the_modules_loop
async def rig(idle_rig):
    return await idle_rig.start()


@pytest.fixture(autouse=True)
def _no_page_is_shown_early(monkeypatch):
    monkeypatch.setattr(jobs, "PATIENCE", 20)


@pytest.fixture
def h3(idle_rig, brain, tmp_path, monkeypatch):
    without_children(monkeypatch)
    return Watching(idle_rig, brain, tmp_path / "events.jsonl")


@pytest.fixture(scope="module")
def chromium(tmp_path_factory):
    """One for all the tests. Gives its address."""
    program = next(filter(None, map(shutil.which, _BROWSERS)), None)
    if program is None:
        pytest.skip(f"no browser to test the page in: none of {', '.join(_BROWSERS)} is on PATH")
    command = [program, *_FLAGS, f"--user-data-dir={tmp_path_factory.mktemp('chromium')}"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            said = next(line for line in process.stderr if line.startswith("DevTools listening on"))
            process.stderr.close()  # or it would fill up
            yield said.split()[-1]
        finally:
            process.terminate()


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def tab_with(chromium):
    """Gives the one tab that has these options, since a new one costs as much as four pages."""
    tabs = {}

    async def tab_with(**options):
        if str(options) not in tabs:
            tab = tabs[str(options)] = await browser.new_page(has_touch=True, **options)
            tab.faults = []
            tab.on("console", lambda message: tab.faults.append(message.text))
            tab.on("pageerror", lambda error: tab.faults.append(str(error)))
        return tabs[str(options)]

    async with async_playwright() as playwright:
        browser = await playwright.chromium.connect_over_cdp(chromium)
        yield tab_with


@in_the_modules_loop
async def open_tab(tab_with, idle_rig):
    """Shows a page, on a phone unless told. What the browser complains of is in the tab's `faults`."""
    used = set()

    async def open_tab(url, *, signed_in=False, width=360, color_scheme="light", **options):
        used.add(tab := await tab_with(**options))
        await tab.set_viewport_size({"width": width, "height": 700})
        await tab.emulate_media(color_scheme=color_scheme)
        tab.faults.clear()
        await tab.context.clear_cookies()
        if signed_in:  # `url` is a path on the console
            link, _, ticket = sign_in_link(idle_rig).partition("?ticket=")
            await tab.request.post(link, form={"ticket": ticket}, max_redirects=0)
            url = idle_rig.proxy.console_url + url
        await tab.goto(url)
        return tab

    yield open_tab
    for tab in used:  # before the proxy stops, or the page would go on asking its port
        await tab.goto("about:blank")
