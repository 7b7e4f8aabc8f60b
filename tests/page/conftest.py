import shutil
import subprocess

import pytest
from playwright.async_api import async_playwright, expect

from tests.watching import Watching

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
    "--disable-sync",
    "--disable-background-networking",
    "--disable-back-forward-cache",
    "--disable-component-update",
    # Processes that no test needs, for each page and for the window around it.
    "--disable-features=RenderDocument,SpareRendererForSitePerProcess,PaintHolding,InitialWebUI,"
    "PreloadTopChromeWebUI,WebUIOmniboxPopup,WebUIOmniboxAimPopup,WebUIReloadButton",
]

expect.set_options(timeout=30_000)


@pytest.fixture
def h3(idle_rig, brain, tmp_path):
    return Watching(idle_rig, brain, tmp_path / "events.jsonl")


@pytest.fixture(scope="package")
def chromium(tmp_path_factory):
    """One for all the tests, which each have an event loop of their own. Gives its address."""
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


@pytest.fixture
async def open_tab(chromium):
    """Opens a tab. Anything that the browser complains of, such as a breach of the policy, is in `faults`."""
    async with async_playwright() as playwright:
        browser = await playwright.chromium.connect_over_cdp(chromium)

        async def open_tab(url, *, own_clock=False, width=1100, **options):
            context = await browser.new_context(viewport={"width": width, "height": 700}, **options)
            tab = await context.new_page()
            tab.faults = []
            tab.on("console", lambda message: tab.faults.append(message.text))
            tab.on("pageerror", lambda error: tab.faults.append(str(error)))
            if own_clock:
                await tab.clock.install()
            await tab.goto(url)
            return tab

        yield open_tab
        await browser.close()
