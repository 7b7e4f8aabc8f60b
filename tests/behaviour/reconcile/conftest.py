import asyncio
import json
import sys
from asyncio.subprocess import PIPE
from contextlib import suppress

import pytest
import structlog
from click.testing import CliRunner

from proxy.cli import main
from proxy.cli.output import silence_logs
from tests.behaviour.reconcile.helpers import write_ledger
from tests.harness import ROOT


class Operator:
    """Runs the commands on one ledger, one outbox and the namespace h3."""

    def __init__(self, folder, api):
        self.api = api
        self.events = folder / "board" / "events.jsonl"
        self.outbox = folder / "state" / "outbox.db"
        self.processes = []
        self.events.parent.mkdir()

    def ledger(self, *rows, ticks_total=None):
        write_ledger(self.events, rows, ticks_total and {"namespace": "h3", "ticks_total": ticks_total})

    def fleet(self, text):
        """Gives a function that runs a command with this config file."""
        config = self.events.parent.with_name("fleet.toml")
        config.write_text(text)
        usual = ("--config", config, "--api", self.api, "--outbox", self.outbox, "--settle", "0.05")
        return lambda *arguments, **options: self.bare(*arguments, *usual, **options)

    def arguments(self, command, *flags):
        ledger = () if command == "record" else ("--events", self.events)
        usual = ("-n", "h3", "--api", self.api, "--outbox", self.outbox, "--settle", "0.05", *ledger)
        return list(map(str, (command, *usual, *flags)))

    async def bare(self, *arguments, **options):
        """In this process, on a thread, so that the stand-in goes on serving. A traceback fails the test."""
        result = await asyncio.to_thread(
            CliRunner().invoke, main, list(map(str, arguments)), catch_exceptions=False, **options
        )
        result.report = json.loads(result.stdout) if result.stdout.startswith("{") else None
        return result

    async def run(self, command, *flags, status=0, **options):
        """Gives the JSON report, or else standard error."""
        result = await self.bare(*self.arguments(command, *flags), **options)
        assert result.exit_code == status, result.output
        return result.report or result.stderr

    async def apply(self, *flags, status=0):
        return await self.run("reconcile", "--apply", *flags, status=status)

    async def spawn(self, command, *flags, **streams):
        process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-W", "error", "-m", "proxy", *self.arguments(command, *flags)),
            cwd=ROOT,
            **{"stdout": PIPE, "stderr": PIPE, **streams},
        )
        self.processes.append(process)
        return process


@pytest.fixture
async def operator(tmp_path, brain):
    logging, operator = structlog.get_config(), Operator(tmp_path, brain.url)
    silence_logs()  # or a line of a proxy in this process may land in a command's output
    yield operator
    structlog.configure(**logging)
    for process in operator.processes:
        with suppress(ProcessLookupError):
            process.kill()
        await process.communicate()


@pytest.fixture(params=["directly", "through the proxy", "beside a server"])
async def route(request, operator, idle_rig):
    """Each way that a backfill can take. The proxy uses the operator's outbox."""
    if request.param != "directly":
        await idle_rig.start()
    if request.param == "through the proxy":
        operator.api = idle_rig.url
    return request.param
