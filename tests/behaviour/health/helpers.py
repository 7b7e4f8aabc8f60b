"""A receiver of messages, and an operator who follows the advice."""

import asyncio
import json
import re
import shlex
from functools import partial

from aiohttp import web
from click.testing import CliRunner

from proxy.cli import main
from proxy.page import views


class Receiver:
    """Takes POSTs as messages and GETs as beats, unless `status` says otherwise."""

    def __init__(self):
        self.url = None
        self.status = 200
        self.messages, self.beats, self.refused = [], 0, 0
        self.targets = []
        # Takes the message that has arrived, if it is one, and gives the response.
        self.answer = lambda _: web.Response(status=self.status, headers={"Location": "/elsewhere"})
        self._arrived = asyncio.Event()

    async def handle(self, request):
        self.targets.append(request.raw_path)
        if self.status != 200:
            self.refused += 1
        elif request.method == "GET":
            self.beats += 1
        else:
            self.messages.append(await request.json())
        self._arrived.set()
        return self.answer(self.messages[-1] if self.messages else None)

    @property
    def events(self):
        return [f"{each['event']} {each['code']}" for each in self.messages]

    async def until(self, holds):
        async with asyncio.timeout(80):
            while not holds():
                self._arrived.clear()
                await self._arrived.wait()

    async def told(self, event):
        await self.until(lambda: event in self.events)
        return self.messages[self.events.index(event)]


async def status(rig):
    """As `/_proxy/status` gives it to someone who may see all of it."""
    view = partial(views.status, outbox=rig.outbox.path, by=rig.proxy.monitor.diagnosis())
    return json.loads(json.dumps(await rig.outbox.read(view)))


async def findings(rig):
    return [f"{each['severity']} {each['code']}" for each in (await status(rig))["findings"]]


async def until_findings(rig, *expected):
    async with asyncio.timeout(80):
        while await findings(rig) != list(expected):  # noqa: ASYNC110
            await asyncio.sleep(0.5)


async def follow(finding, words, *, exits=0, **replaced):
    """Runs the advised command that has these words, as printed, and gives its JSON."""
    command = next(each for each in re.findall("`(.*?)`", finding["advice"]) if words in each)
    _, *arguments = (str(replaced.get(each, each)) for each in shlex.split(command))
    result = await asyncio.to_thread(CliRunner().invoke, main, [*arguments, "--json"], catch_exceptions=False)
    assert result.exit_code == exits, result.output
    return json.loads(result.stdout)
