"""What reaches a receiver, and when."""

import asyncio
import sqlite3
import time
from contextlib import closing

import pytest
from click.testing import CliRunner

from outbox.entry import State
from outbox.files import OutboxError
from outbox.reader import read_only
from outbox.summary import Troubles
from proxy.cli import main
from proxy.health.doctor import check_delivery
from proxy.health.findings import Finding, Notify
from proxy.health.notify import Notification, NotifyTarget, Undelivered, review
from tests.behaviour.engine.helpers import KEY_ONE
from tests.behaviour.health.helpers import findings, status, until_findings
from tests.entries import add

MARKUP = "/@everyone <!channel> *b* _i_ [x](http://y) <b>"


def gap(project):
    return Finding(f"{project} has a gap", "why", "do", "gaps_overdue", project)


def told(*steps):
    """Each step is a time and the findings then. Gives each message's time, event and summary."""
    incidents = {}
    return [
        (now, each.event, each.summary)
        for now, found in steps
        for each in review(incidents, found or [], now=now, date=now, after=60, is_whole=found is not None)
    ]


def test_a_problem_is_sent_once_it_has_lasted_then_daily_and_when_it_ends():
    steps = [(now, [gap("a")]) for now in (0, 59, 60, 61, 86459, 86460, 86461)]

    assert [each[:2] for each in told(*steps, (86470, []), (86480, []))] == [
        (60, "problem"),
        (86460, "problem"),
        (86470, "resolved"),
    ]


def test_a_passing_problem_and_a_warning_send_nothing():
    mild = [gap("a")._replace(is_mild=True)]

    assert told((0, [gap("a")]), (59, []), (70, [gap("a")]), (120, []), (130, mild), (900, mild)) == []


def test_problems_alike_share_a_message_and_a_further_one_is_news():
    two, three = [gap("a"), gap("b")], [gap("a"), gap("b"), gap("c")]

    assert told((0, two), (60, two), (100, three), (160, three), (300, three[2:])) == [
        (60, "problem", "a has a gap, and 1 more like it"),
        (160, "problem", "c has a gap, and 2 more like it"),
    ]


def test_neither_a_failed_diagnosis_nor_a_warning_passes_for_the_end():
    a, mild = [gap("a")], [gap("a")._replace(is_mild=True)]

    assert len(told((0, a), (60, a), (70, None), (80, mild), (90, a), (200, a))) == 1


async def park(rig, count=1, cause="a cause"):
    await rig.outbox.write(
        lambda edits: [add(edits, State.PARKED, f"/{n}", cause=cause) for n in range(count)]
    )


async def test_a_thousand_parked_entries_are_one_message(idle_rig, receiver, operator):
    rig = await idle_rig.start(notify=Notify((receiver.url, receiver.url), after=3))
    began = time.time()
    await park(rig, 1000)
    message = await receiver.told("problem entries_parked")
    assert time.time() - began >= 3
    operator.run("outbox discard --state parked --reason done")
    await receiver.told("resolved entries_parked")

    assert receiver.events == ["problem entries_parked", "resolved entries_parked"]
    assert (message["summary"], message["cause"]) == ("1000 entries are parked", "entry 1: a cause")
    assert f"--outbox {rig.settings.outbox}" in message["advice"]


@pytest.mark.parametrize("answer", [503, 302])
async def test_messages_outlast_a_dead_receiver_and_a_restart(idle_rig, receiver, operator, logged, answer):
    receiver.status = answer
    rig = await idle_rig.start(notify=Notify((receiver.url,), after=0))
    await park(rig)
    await until_findings(rig, "problem entries_parked", "warning cannot_notify")
    assert (await rig.post()).status == 201
    operator.run("outbox discard 1 --reason done")
    while "problem.ended" not in [line["event"] for line in logged]:  # noqa: ASYNC110
        await asyncio.sleep(0.5)
    shown = [(await rig.request("GET", f"/_proxy/{each}")).body for each in ("", "status", "metrics")]

    await rig.stop()
    receiver.status = 200
    await rig.start()
    await receiver.told("resolved entries_parked")

    assert receiver.events == ["problem entries_parked", "resolved entries_parked"]
    files = [each.read_bytes() for each in rig.settings.outbox.parent.glob("*.db-wal")]
    await rig.stop()
    files.append(rig.settings.outbox.read_bytes())
    assert [each for each in (*shown, *files, str(logged).encode()) if b"s3cret" in each] == []


async def test_a_restart_repeats_nothing_and_a_new_url_gets_what_waits(idle_rig, receiver, operator, logged):
    rig = await idle_rig.start(notify=Notify((receiver.url,), after=0))
    await park(rig)
    await receiver.told("problem entries_parked")
    while "notify.sent" not in [line["event"] for line in logged]:  # noqa: ASYNC110
        await asyncio.sleep(0.1)
    await rig.start()
    receiver.status = 404
    operator.run("outbox discard 1 --reason done")
    await receiver.until(lambda: receiver.refused)

    receiver.status = 200
    rig.proxy.monitor.configure(Notify((receiver.url + "-new",), after=0))
    await receiver.told("resolved entries_parked")

    assert receiver.events == ["problem entries_parked", "resolved entries_parked"]
    assert await findings(rig) == []


async def test_an_outbox_that_takes_no_write_is_told_from_memory(idle_rig, receiver, virtual_clock):
    rig = await idle_rig.start(notify=Notify((receiver.url,), after=0))
    write = rig.outbox.write

    def fail(_):
        raise OutboxError("the disk reported an I/O error")

    rig.outbox.write = lambda change, **options: write(fail, **options)
    virtual_clock.leap(30)
    assert "I/O error" in (await receiver.told("problem outbox_unusable"))["cause"]
    assert not (await status(rig))["ok"]
    rig.outbox.write = write
    await receiver.told("resolved outbox_unusable")


async def test_a_stalled_disk_is_told(idle_rig, receiver):
    rig = await idle_rig.start(notify=Notify((receiver.url,), after=0))
    read, rig.outbox.read = rig.outbox.read, lambda _: asyncio.Event().wait()
    message = await receiver.told("problem outbox_unusable")
    rig.outbox.read = read

    assert "stalled" in message["cause"]


async def test_a_message_holds_no_body_or_key_and_markup_stays_text(idle_rig, brain, receiver):
    through_apprise = receiver.url.replace("http://", "json://")
    rig = await idle_rig.start(notify=Notify((receiver.url, through_apprise), after=0))
    await rig.post(headers=KEY_ONE)
    brain.api_keys = ["key-two"]
    await rig.post(MARKUP + "\n", "the private text", headers=KEY_ONE)
    await receiver.until(lambda: len(receiver.messages) == 2)
    plain, chat = sorted(receiver.messages, key=lambda each: "title" in each)

    assert MARKUP + r"\n" in plain["cause"]
    assert (chat["type"], "credential_refused" in chat["title"]) == ("failure", True)
    assert "everyone" in chat["message"]
    assert [sign for sign in ("@", "<", "*", " _i", "](") if sign in chat["message"]] == []
    assert plain["advice"] in chat["message"]
    assert [each for each in ("private", "key-one") if each in str(receiver.messages)] == []


async def test_a_failure_through_apprise_is_one_and_is_not_logged(receiver, caplog):
    receiver.status = 500
    with pytest.raises(Undelivered):
        await NotifyTarget(receiver.url.replace("http://", "json://"), 1).send(
            Notification("test", "a", "b", "c", "d")
        )

    assert (receiver.refused, [each for each in caplog.records if each.name == "apprise"]) == (1, [])


async def test_the_heartbeat_is_at_the_start_and_stops_for_a_problem(
    idle_rig, receiver, operator, virtual_clock
):
    async def beats_after_a_minute():
        await asyncio.sleep(3)
        virtual_clock.leap(57)
        await asyncio.sleep(3)
        return receiver.beats

    rig = await idle_rig.start(notify=Notify(heartbeat=receiver.url))
    await receiver.until(lambda: receiver.beats)
    assert await beats_after_a_minute() == 2
    await park(rig)
    assert await beats_after_a_minute() == 2
    await rig.start()
    assert await beats_after_a_minute() == 2
    operator.run("outbox discard 1 --reason done")
    assert await beats_after_a_minute() == 3


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--notify", "s3cret.example/hook"], "it is no URL"),
        (["--notify", "http://[s3cret/"], "host or port"),
        (["--notify", "http://s3cret:port/"], "host or port"),
        (["--heartbeat", "http://s3cret..example/"], "host or port"),
        (["--upstream", "http://127.0.0..1:3000/s3cret"], "host or port"),
        (["--notify", "nonsense://s3cret"], "no URL that Apprise can send to"),
        (["--heartbeat", "json://s3cret"], "must start with http"),
        (["--notify-after", "-1"], "not a duration"),
        (["--restore", "--verify-interval", "0s"], "turns them off"),
    ],
)
def test_a_bad_setting_is_named_and_no_url_is_repeated(operator, flags, words):
    said = operator.run("serve", *flags, exits=2).output

    assert (words in said, "s3cret" in said) == (True, False)


async def test_a_url_that_is_added_hears_of_the_problem_that_stands(idle_rig, receiver):
    rig = await idle_rig.start(notify=Notify((receiver.url,), after=0))
    await rig.outbox.write(lambda edits: add(edits, State.PARKED, "/a"))
    first = await receiver.told("problem entries_parked")
    rig.proxy.monitor.configure(Notify((receiver.url, f"{receiver.url}/added"), after=0))
    await asyncio.sleep(10)

    assert receiver.messages == [first, first]


def test_help_shows_no_url_of_the_config_file(tmp_path):
    (tmp_path / "c.toml").write_text('heartbeat = "https://h/s3cret"\nnotify = ["https://n/s3cret"]\n')
    shown = CliRunner().invoke(main, ["serve", "--config", str(tmp_path / "c.toml"), "--help"]).output

    assert ("--heartbeat" in shown, "s3cret" in shown) == (True, False)


async def test_a_url_that_fails_is_named_by_its_place_after_a_reload(idle_rig, receiver):
    rig = await idle_rig.start(notify=Notify((receiver.url,), after=0))
    rig.proxy.monitor.configure(Notify((f"{receiver.url}/added", receiver.url), after=0))
    receiver.status = 503
    await park(rig)
    await receiver.until(lambda: receiver.refused > 3)

    assert sorted((await status(rig))["warnings"]) == [
        f"the proxy cannot send to --notify URL {number} (http://...)" for number in (1, 2)
    ]


@pytest.mark.parametrize("reader", ["status", "doctor"])
async def test_a_finding_may_end_while_it_is_being_read(rig, monkeypatch, reader):
    await rig.post()
    await rig.outbox.write(lambda edits: edits.records.keep_verdict([1], "lost", "key_unknown", "it is gone"))
    await rig.proxy.monitor.stop()
    groups, path = Troubles.groups, rig.settings.outbox

    def and_then_an_ack(troubles, **options):
        found = groups(troubles, **options)
        with closing(sqlite3.connect(path, isolation_level=None)) as other:
            other.execute("UPDATE records SET verdict = NULL")
        return found

    monkeypatch.setattr(Troubles, "groups", and_then_an_ack)
    if reader == "status":
        assert await findings(rig) == ["problem records_lost"]
    else:
        with read_only(path) as queries:
            assert [each.cause for each in check_delivery(queries, path)] == ["records_lost"]
