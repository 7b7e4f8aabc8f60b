import shutil

import pytest
from playwright.async_api import async_playwright

from tests.watching import Watching

_BROWSERS = ("chromium", "chromium-browser", "google-chrome")
_OFFLINE = [
    "--disable-gpu",
    "--disable-quic",
    "--disable-background-networking",
    "--disable-component-update",
]


@pytest.fixture
def h3(idle_rig, brain, tmp_path):
    return Watching(idle_rig, brain, tmp_path / "events.jsonl")


@pytest.fixture
async def open_tab():
    """Opens a tab. Anything that the browser complains of, such as a breach of the policy, is in `faults`."""
    program = next(filter(None, map(shutil.which, _BROWSERS)), None)
    if program is None:
        pytest.skip(f"no browser to test the page in: none of {', '.join(_BROWSERS)} is on PATH")
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=program, args=_OFFLINE)

        async def open_tab(url, *, own_clock=False, width=1100, **options):
            tab = await browser.new_page(viewport={"width": width, "height": 700}, **options)
            tab.faults = []
            tab.on("console", lambda message: tab.faults.append(message.text))
            tab.on("pageerror", lambda error: tab.faults.append(str(error)))
            if own_clock:
                await tab.clock.install()
            await tab.goto(url)
            return tab

        yield open_tab
        await browser.close()
