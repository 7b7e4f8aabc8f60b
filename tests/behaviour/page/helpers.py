"""What the tests of the console share."""

import html
import json
import re

from axe_playwright_python.base import AXE_SCRIPT
from playwright.async_api import expect

from outbox.entry import Request, State
from proxy.page.links import signer_of
from tests.entries import add
from tests.harness import Caller, narration


def sign_in_link(rig):
    return signer_of(rig.outbox.path).link()


class Operator(Caller):
    cookie = ""

    async def sign_in(self, link):
        await self.request("GET", link.removeprefix(self.url))
        answer = await self.request("POST", "/_proxy/sign-in", data={"ticket": link.partition("?ticket=")[2]})
        self.cookie = answer.headers.get("Set-Cookie", "").partition(";")[0]
        return answer

    async def get(self, name=""):
        return await self.request("GET", f"/_proxy/{name}", headers={"Cookie": self.cookie})

    async def text(self, name=""):
        return html.unescape((await self.get(name)).body.decode())

    async def field(self, name, page=""):
        return re.findall(rf'name="{name}" value="(.*?)"', await self.text(page))

    async def act(self, verb, headers=(), **form):
        form.setdefault("form_token", (await self.field("form_token"))[0])
        headers = {"Cookie": self.cookie, **dict(headers)}
        return await self.request("POST", f"/_proxy/{verb}", data=form, headers=headers)

    async def outcome(self, verb, **form):
        """The page that the form leads to."""
        return await self.text((await self.act(verb, **form)).headers["Location"].removeprefix("/_proxy/"))


async def signed_in(rig):
    operator = Operator(rig.session, rig.proxy.console_url)
    await operator.sign_in(sign_in_link(rig))
    return operator


def request_for(key, content="a narration"):
    body = json.dumps(narration(key, content)).encode()
    return Request("/api/memories?namespace=h3", (("Content-Type", "application/json"),), body)


async def plant(rig, state, keys, **members):
    """Entries that can be delivered, made without a caller."""
    return await rig.outbox.write(
        lambda edits: [add(edits, state, key, request=request_for(key), **members) for key in keys]
    )


async def park(rig, keys, **members):
    return await plant(rig, State.PARKED, keys, **members)


async def fits(tab):
    return await tab.evaluate("() => document.documentElement.scrollWidth <= innerWidth")


async def check(tab):
    """That the page fits its window, and that axe finds nothing under any of its default rules."""
    await tab.evaluate(f"() => {{ {AXE_SCRIPT} }}")
    # The package's own `run` would bring back every rule's result, which takes as long as the check.
    found = await tab.evaluate("""async () => {
        const results = await axe.run({ resultTypes: ["violations"], preload: false, iframes: false });
        return results.violations.map((each) => [each.id, each.nodes[0].html]);
    }""")

    assert (found, await fits(tab)) == ([], True)


async def refresh(tab):
    """Without waiting for the page's timer."""
    await tab.evaluate("() => refresh()")


async def refresh_until(tab, selector, text):
    """For what a job brings. The test's time limit ends it."""
    while text not in "".join(await tab.locator(selector).all_text_contents()):
        await refresh(tab)


async def words_of(tab, url):
    """The text of another page's `main`, at a fraction of the cost of opening it."""
    script = """async (url) => {
        const page = new DOMParser().parseFromString(await (await fetch(url)).text(), "text/html");
        return page.querySelector("main").textContent;
    }"""
    return " ".join((await tab.evaluate(script, url)).split())


async def tab_to(tab, target):
    """Reach `target` with the Tab key, from the stop before it."""
    await target.press("Shift+Tab")
    await tab.keyboard.press("Tab")
    await expect(target).to_be_focused()


async def press(tab, name, role="button"):
    """Follow a link or send a form, by keyboard alone."""
    await tab_to(tab, tab.get_by_role(role, name=name, exact=True).first)
    async with tab.expect_navigation():
        await tab.keyboard.press("Enter")


async def unfold(tab, summary):
    await tab_to(tab, tab.get_by_text(summary))
    await tab.keyboard.press("Enter")


async def type_in(tab, label, text):
    await tab_to(tab, tab.get_by_label(label).first)
    await tab.keyboard.insert_text(text)
