"""One message on its way to one URL, and what a message that fails does to the next."""

import asyncio
import json

import pytest
import requests
from aiohttp import web

from proxy.health.findings import Finding, Notify
from proxy.health.notify import Notification, NotifyTarget, Unavailable, _as_given, _proxy_for, request
from tests.behaviour.health.helpers import findings, status, until_findings

MESSAGE = Notification("problem", "paused", "a summary", "a cause", "Run `this`.")
SLACK = "https://hooks.slack.com/services/T0AAAAAAA/B0BBBBBBB/cccccccccccccccccccccccc"
DISCORD = f"https://discord.com/api/webhooks/{'1' * 18}/{'t' * 68}"


@pytest.fixture
def posted(monkeypatch):
    """What Apprise would have sent. Nothing leaves this process, by either way."""
    posted = []

    def send(_, prepared, **options):
        posted.append((prepared.url, json.loads(prepared.body)))
        response = requests.Response()
        response.status_code, response._content = 200, b"ok"
        return response

    monkeypatch.setattr(requests.Session, "send", send)
    monkeypatch.setattr("proxy.health.notify.request", None)
    return posted


@pytest.mark.parametrize(
    ("pasted", "url", "member"),
    [
        (SLACK, SLACK, "attachments"),
        (DISCORD, DISCORD, "content"),
        (DISCORD.replace("//", "//canary.").replace("api/", "api/v10/") + "/slack", DISCORD, "content"),
        (DISCORD.replace("discord", "discordapp") + "?thread_id=7", DISCORD + "?thread_id=7", "embeds"),
    ],
)
async def test_a_pasted_chat_webhook_gets_its_services_json(posted, pasted, url, member):
    await NotifyTarget(pasted, 1).send(MESSAGE)

    [(to, document)] = posted
    assert (to, "a summary" in str(document[member])) == (url, True)


async def test_a_message_fits_the_service_and_no_command_is_cut(posted):
    await NotifyTarget(DISCORD, 1).send(MESSAGE._replace(advice=f"Run `outbox discard{' 123' * 500}`."))

    [(_, document)] = posted
    assert document["content"].endswith("a summary.\nDo: Run `duckbrain-proxy status`.")


async def test_a_signed_url_goes_out_as_given(receiver):
    await request("GET", receiver.url + "/a%2Fb/é?sig=x%2Fy%3D%7e+z")

    assert receiver.targets == ["/hook/s3cret-path/a%2Fb/%C3%A9?sig=x%2Fy%3D%7e+z"]


async def test_the_proxy_of_the_environment_is_used_but_not_for_loopback(receiver, monkeypatch):
    address = receiver.url.split("/")[2]
    for name, value in {
        "http_proxy": address,
        "https_proxy": "http://b:1",
        "no_proxy": "own.invalid",
    }.items():
        monkeypatch.setenv(name, value)
    routes = (
        "https://a.invalid",
        "http://x.own.invalid",
        "http://localhost:1",
        "http://[::1]",
        "http://a.invalid",
    )
    assert [_proxy_for(_as_given(each)) for each in routes] == [
        "http://b:1",
        *[None] * 3,
        f"http://{address}",
    ]

    await request("GET", "http://receiver.invalid/a%2Fb")
    assert receiver.targets == ["http://receiver.invalid/a%2Fb"]


@pytest.mark.parametrize("body", ["OK (not found)", "OK (rate limited)", '{"ok": false}'])
async def test_a_200_that_says_no_is_no_delivery(receiver, body):
    receiver.answer = lambda _: web.Response(text=body)

    with pytest.raises(Unavailable, match="answered 200, but"):
        await request("GET", receiver.url)


async def test_a_heartbeat_for_an_unknown_check_is_warned_of(idle_rig, receiver):
    receiver.answer = lambda _: web.Response(text="OK (not found)")
    rig = await idle_rig.start(notify=Notify(heartbeat=receiver.url))
    await until_findings(rig, "warning cannot_notify")

    assert "not found" in (await status(rig))["findings"][0]["cause"]


def report(rig, code):
    rig.proxy.monitor.report(Finding("a summary", "a long cause", "Run `this`.", code))


async def test_a_receiver_that_refuses_a_long_message_gets_a_brief_one(receiver):
    receiver.answer = lambda message: web.Response(status=413 if message["cause"] else 200)
    await NotifyTarget(receiver.url, 1).send(MESSAGE)

    assert [(each["summary"], each["cause"]) for each in receiver.messages[1:]] == [("a summary", "")]


@pytest.mark.parametrize("answer", [400, 500])
async def test_a_refused_message_holds_up_no_other(idle_rig, receiver, answer):
    receiver.answer = lambda message: web.Response(status=answer if message["code"] == "disk_full" else 200)
    rig = await idle_rig.start(notify=Notify((receiver.url,), after=0))
    report(rig, "disk_full")
    await receiver.told("problem disk_full")
    report(rig, "reload_refused")
    await receiver.told("problem reload_refused")
    await asyncio.sleep(1)

    assert receiver.events[1:] == ["problem disk_full"] * (answer == 400) + ["problem reload_refused"]
    assert "warning cannot_notify" in await findings(rig)


async def test_a_target_that_delivers_in_part_gets_four_copies_at_most_and_the_end_comes_last(
    idle_rig, receiver, virtual_clock, logged
):
    receiver.answer = lambda _: web.Response(status=500)
    rig = await idle_rig.start(notify=Notify((receiver.url,), after=0))
    report(rig, "disk_full")
    await receiver.told("problem disk_full")
    rig.proxy.monitor.withdraw("disk_full")
    await receiver.told("resolved disk_full")
    for _ in range(5):
        await asyncio.sleep(0.5)
        virtual_clock.leap(3600)
    await asyncio.sleep(0.5)

    assert receiver.events == ["problem disk_full"] * 2 + ["resolved disk_full"] * 4
    assert [line["kind"] for line in logged if line["event"] == "notify.given_up"] == ["problem", "resolved"]
