import asyncio
import json

import click
import pytest
import structlog

from proxy.cli import main


@pytest.fixture
def verify(idle_rig, monkeypatch):
    """Runs `verify --json` on a thread, beside the proxy and the stand-in. Gives its report, with `exit`."""
    for name in ("DUCKBRAIN_API", "DUCKBRAIN_API_KEY", "DUCKBRAIN_STORE"):
        monkeypatch.delenv(name, raising=False)
    # Kept on the command's context, since runs overlap and standard output is the whole process's.
    monkeypatch.setattr(
        click, "echo", lambda text, **_: (ctx := click.get_current_context(True)) and ctx.obj.append(text)
    )
    logging = structlog.get_config()

    async def verify(*arguments, as_json=True):
        printed = []
        line = ["verify", "--outbox", idle_rig.settings.outbox, *arguments, *["--json"] * as_json]
        status = await asyncio.to_thread(main, list(map(str, line)), standalone_mode=False, obj=printed)
        return {**(json.loads(printed[0]) if as_json else {"text": printed[0]}), "exit": status}

    yield verify
    structlog.configure(**logging)
