"""Checking, restoring and writing off in the console. Without a browser."""

import asyncio
import html
import re
import shutil

import pytest

from proxy.page import jobs, recovery
from proxy.recovery.survey import Scope
from tests.behaviour.page.helpers import signed_in
from tests.behaviour.recovery.helpers import back_up, behind, delete, lose, lose_one, write

pytestmark = pytest.mark.asyncio(loop_scope="module")

LOST = "restore?verdict=lost&namespace=h3"


@pytest.fixture
def store(brain):
    brain.reported_root = str(brain.root)


class Job:
    """The page that an answer leads to."""

    @classmethod
    async def of(cls, operator, answer):
        assert answer.status == 303, answer.body
        job = cls()
        job.operator, job.name = operator, answer.headers["Location"].removeprefix("/_proxy/")
        return await job.load()

    async def load(self):
        self.html = await self.operator.text(self.name)
        self.text = " ".join(re.sub(r"<.*?>", "", self.html).split())
        self.heading = " ".join(re.search(r"<h1>(.*?)</h1>", self.html, re.DOTALL)[1].split())
        return self

    def send(self, **form):
        return self.operator.act("restore", job=self.name.partition("=")[2], **form)

    async def carry_out(self, **form):
        return await Job.of(self.operator, await self.send(**form))


async def preview(rig, name):
    operator = await signed_in(rig)
    return await Job.of(operator, await operator.get(name))


async def check(rig):
    operator = await signed_in(rig)
    return await Job.of(operator, await operator.act("check"))


async def tags(rig, name="entries"):
    """Of the listed entries, by id. As someone sees them who has not signed in."""
    page = (await rig.request("GET", f"/_proxy/{name}")).body.decode()
    return {int(row): tag for row, tag in re.findall(r'id="entry-(\d+)".*?class="tag (\w+)', page, re.DOTALL)}


def ids(brain, namespace="h3"):
    return sorted(each["id"] for each in brain.records(namespace))


@pytest.mark.usefixtures("store")
async def test_a_loss_shows_everywhere_and_is_restored_once_as_it_was(rig, brain):
    written = await write(rig, "/kept", "/lost", "/kept")
    assert (await check(rig)).heading == "Nothing is amiss: 3 records checked."
    lose(brain, *written[:2])

    assert (await check(rig)).heading == "Records are amiss: 3 records checked."
    assert await tags(rig) == await tags(rig, "") == {1: "lost", 2: "lost", 3: "confirmed"}
    assert await tags(rig, "entries/3") == {1: "lost"}
    job = await preview(rig, LOST)
    assert f'href="/_proxy/{LOST}"' in await job.operator.text()
    assert (job.heading, ids(brain)) == ("Restore 2 records?", written[2:])

    answers = await asyncio.gather(job.send(), job.send())

    assert {(await Job.of(job.operator, each)).heading for each in answers} == {"Restored: 2 records."}
    assert ids(brain) == sorted(written)
    assert await tags(rig) == {1: "restored", 2: "restored", 3: "confirmed"}
    assert "put back into the store as it was" in await job.operator.text("entries/2")


async def test_without_the_store_it_says_what_goes_over_http_and_what_is_left(rig, brain):
    await lose_one(rig, brain)
    await check(rig)
    job = await preview(rig, "restore?record=2")
    assert "To write again over HTTP: 1" in job.text

    assert "written again as entry 3" in (await job.carry_out()).text
    assert "another stands in for it" in await job.operator.text("entries/2")


@pytest.mark.usefixtures("store")
async def test_only_what_the_preview_showed_is_restored(rig, brain):
    kept, first, second, third = await write(rig, "/kept", "/first", "/second", "/third")
    lose(brain, first, second)
    await check(rig)
    job = await preview(rig, LOST)
    lose(brain, third)
    await (await preview(rig, "write-off?record=3")).carry_out(word="yes")

    result = await job.carry_out()

    assert result.heading == "Not restored: 1 record. Restored: 1 record."
    assert ids(brain) == sorted([kept, first])


@pytest.mark.usefixtures("store")
async def test_a_record_shown_as_going_into_the_store_does_not_go_over_http(rig, brain, monkeypatch):
    await lose_one(rig, brain)
    job = await check(rig)
    monkeypatch.setattr("proxy.recovery.restore.is_writable", lambda _: False)

    assert "in the way that the preview showed" in (await job.carry_out()).text
    assert len(ids(brain)) == 1


async def unclear(rig, brain):
    _, deleted = await write(rig, "/a", "/a")
    await delete(behind(rig, brain), deleted)
    assert "Left to your word: 1" in (await check(rig)).text


async def gone(rig, brain):
    brain.reported_root = str(brain.root)
    await rig.request(
        "POST", "/api/memories?namespace=other", json={"key": "/a", "domain": "event", "content": "a"}
    )
    await write(rig, "/a")
    shutil.rmtree(brain.root / "h3")
    assert "Left to your word: 1" in (await check(rig)).text


@pytest.mark.parametrize(
    ("happen", "name", "warning"),
    [
        (unclear, "verdict=unclear&namespace=h3", "It is unclear why"),
        (unclear, "verdict=unclear", "It is unclear why"),
        (unclear, "record=2", "It is unclear why"),
        (gone, "verdict=lost&namespace=h3", "The namespace h3 no longer exists"),
        (gone, "record=2", "The namespace h3 no longer exists"),
    ],
)
async def test_a_preview_is_nobodys_word_that_a_record_was_not_deleted(rig, brain, happen, name, warning):
    await happen(rig, brain)
    before = await rig.outbox.read(lambda queries: queries.records.amiss("h3"))

    job = await preview(rig, f"restore?{name}")
    unticked = await job.send()
    unasked = await rig.proxy.rounds.recover(Scope(), apply=True)

    assert (warning in job.text, unticked.status) == (True, 400)
    assert await rig.outbox.read(lambda queries: queries.records.amiss("h3")) == before
    assert not any(each.remedy for survey in unasked.surveys for each in survey.losses)
    assert (await job.carry_out(word="yes")).heading == "Restored: 1 record."


async def test_a_word_does_not_undo_a_write_off_that_came_after_the_preview(rig, brain):
    await unclear(rig, brain)
    job = await preview(rig, "restore?record=2")
    await (await preview(rig, "write-off?verdict=unclear")).carry_out(word="yes")

    assert (await job.carry_out(word="yes")).heading == "Not restored: 1 record."
    assert await tags(rig) == {1: "confirmed", 2: "written_off"}


@pytest.mark.usefixtures("store")
async def test_an_emptied_store_comes_back_with_its_copies_from_a_page_of_bounded_size(
    rig, brain, monkeypatch
):
    monkeypatch.setattr(recovery, "ROWS", 3)
    await write(rig, "/a")
    for number in range(9):
        brain.seed("other", f"/<b>{number}", "it did not pass the proxy")
    await rig.proxy.rounds.recover(Scope(), apply=True)
    before = ids(brain), ids(brain, "other")
    for name in ("h3", "other"):
        shutil.rmtree(brain.root / name)
    await check(rig)

    job = await preview(rig, "restore?verdict=lost")

    assert 'href="/_proxy/restore?verdict=lost"' in await job.operator.text()
    assert (job.heading, job.html.count('id="record-')) == ("Restore 10 records?", 3)
    assert all(each in job.text for each in ("store is empty", "no entry", "And 7 more"))
    assert b"/<b>" not in (await job.operator.get(job.name)).body
    assert (await job.carry_out()).heading == "Restored: 10 records."
    assert (ids(brain), ids(brain, "other")) == before


@pytest.mark.usefixtures("store")
@pytest.mark.parametrize(("verb", "heading"), [("restore", "Deleted again"), ("write-off", "Kept")])
async def test_a_record_that_came_back_is_deleted_again_or_kept(rig, brain, verb, heading):
    _, deleted = await write(rig, "/a", "/b")
    put_back = back_up(brain)
    await delete(rig, deleted)
    put_back()
    await check(rig)

    result = await (await preview(rig, f"{verb}?verdict=returned")).carry_out(word="yes")

    served = await rig.request("GET", f"/api/memories/{deleted}?namespace=h3")
    assert (result.heading, served.status) == (f"{heading}: 1 record.", 404 if verb == "restore" else 200)


async def test_a_write_off_warns_and_acknowledging_makes_none(rig, brain):
    await lose_one(rig, brain)
    await check(rig)

    job = await preview(rig, "write-off?verdict=lost&namespace=h3")

    assert ("Writing off brings nothing back" in job.text, (await job.send()).status) == (True, 400)
    assert await job.operator.field("entry", "preview?action=ack&finding=records_lost") == []
    assert (await job.carry_out(word="yes")).heading == "Written off: 1 record."
    assert 'href="/_proxy/restore?record=2"' in await job.operator.text("entries/2")


async def test_a_check_without_duckbrain_says_so_and_a_restore_claims_nothing(rig, brain):
    await lose_one(rig, brain)
    job = await check(rig)
    await brain.stop()

    result, later = await job.carry_out(), await check(rig)

    assert (result.heading, "Not read back from DuckBrain" in result.text) == (
        "Not restored: 1 record.",
        True,
    )
    assert later.heading.startswith("The check has no clear answer")


async def test_a_slow_check_goes_on_behind_its_page(rig, monkeypatch):
    await write(rig, "/a")
    recover, may_end, calls = rig.proxy.rounds.recover, asyncio.Event(), []

    async def slowly(*arguments, **options):
        calls.append(asyncio.current_task())
        await may_end.wait()
        return await recover(*arguments, **options)

    monkeypatch.setattr(rig.proxy.rounds, "recover", slowly)
    monkeypatch.setattr(jobs, "PATIENCE", 0)

    job, again = await check(rig), await check(rig)

    assert (job.heading, "data-refreshes" in job.html, again.name) == ("Checking…", True, job.name)
    assert (await job.send()).status == 400
    may_end.set()
    await asyncio.gather(*calls)
    assert ((await job.load()).heading, len(calls)) == ("Nothing is amiss: 1 record checked.", 1)


async def test_bad_addresses_are_explained_and_the_proxys_port_has_none_of_this(rig, brain):
    await lose_one(rig, brain)
    job = await check(rig)

    for name, status in {"restore": 400, "write-off?record=x": 400, "recovery?job=x": 404}.items():
        assert (await job.operator.get(name)).status == status
    assert "no longer holds that record" in (await preview(rig, "restore?record=99")).text
    for name in (job.name, LOST, "write-off?record=2"):
        assert (await rig.request("GET", f"/_proxy/{name}", headers={"Accept": "text/html"})).status == 404
    for name in ("", "entries/2"):
        page = html.unescape((await rig.request("GET", f"/_proxy/{name}")).body.decode())
        assert not any(each in page for each in ("<form", "/_proxy/restore", "about /lost"))
