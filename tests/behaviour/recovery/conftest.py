import asyncio
import json
from functools import partial

import click
import pytest
import structlog

from proxy.cli import main
from tests.behaviour.operating.conftest import operator

__all__ = ["operator"]


@pytest.fixture
def command(idle_rig, monkeypatch):
    """Runs a command with `--json` beside the proxy and the stand-in. Gives its report, with `exit`."""
    for name in ("DUCKBRAIN_API", "DUCKBRAIN_API_KEY", "DUCKBRAIN_STORE"):
        monkeypatch.delenv(name, raising=False)
    # Kept on the command's context, since runs overlap and standard output is the whole process's.
    monkeypatch.setattr(
        click, "echo", lambda text, **_: (ctx := click.get_current_context(True)) and ctx.obj.append(text)
    )
    logging = structlog.get_config()

    async def command(name, *arguments, as_json=True):
        printed = []
        line = [*name.split(), "--outbox", idle_rig.settings.outbox, *arguments, *["--json"] * as_json]
        status = await asyncio.to_thread(main, list(map(str, line)), standalone_mode=False, obj=printed)
        return {**(json.loads(printed[0]) if as_json else {"text": printed[0]}), "exit": status or 0}

    yield command
    structlog.configure(**logging)


@pytest.fixture
def verify(command):
    return partial(command, "verify")


@pytest.fixture
def recover(command):
    return partial(command, "recover")


@pytest.fixture
def store(brain):
    """DuckBrain tells where its store is, so that it is found without a flag."""
    brain.reported_root = str(brain.root)
