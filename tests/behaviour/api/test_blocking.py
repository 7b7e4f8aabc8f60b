"""`duckbrain_proxy.write`, and what its error says will deliver a write."""

import asyncio
import threading
from concurrent.futures import Future

import pytest

from duckbrain_proxy import WriteRefused, WriteUnconfirmed, write
from proxy.settings import default_config

TICK = {"namespace": "h3", "key": "/tick/1", "content": "a narration"}


@pytest.fixture(autouse=True)
def config(brain, path):
    default_config().parent.mkdir(parents=True)
    default_config().write_text(f'upstream = "{brain.url}"\noutbox = "{path}"')


async def unconfirmed(**more):
    with pytest.raises(WriteUnconfirmed) as raised:
        await asyncio.to_thread(write, **TICK, wait=0.05, **more)
    return str(raised.value)


async def test_threads_with_running_loops_write_side_by_side(brain):
    async def notebook(key):
        return write(**TICK | {"key": key})

    records = await asyncio.gather(*(asyncio.to_thread(asyncio.run, notebook(f"/{n}")) for n in range(4)))

    assert sorted(each.id for each in records) == sorted(each["id"] for each in brain.records("h3"))
    assert not [each for each in threading.enumerate() if each.name.startswith("duckbrain_proxy")]


def test_it_raises_the_same_errors():
    with pytest.raises(WriteRefused, match="entry 1 is rejected"):
        write(**TICK | {"key": "no slash"})
    with pytest.raises(ValueError, match="namespace: "):
        write(**TICK | {"namespace": "a/b"})


async def test_ctrl_c_does_not_wait_for_the_deadline(brain, monkeypatch):
    await brain.stop()
    result, main = Future.result, threading.current_thread()

    def interrupted(future, *arguments):
        if threading.current_thread() is main:
            raise KeyboardInterrupt
        return result(future, *arguments)

    monkeypatch.setattr(Future, "result", interrupted)
    with pytest.raises(KeyboardInterrupt):
        write(**TICK, wait=3600)


async def test_only_a_serve_at_work_is_said_to_go_on_delivering(brain, idle_rig, tmp_path):
    await brain.stop()
    assert (await unconfirmed()).endswith(
        "once this program ends. It waits in the outbox until you run `duckbrain-proxy serve`."
    )
    other = {"outbox": tmp_path / "other.db", "upstream": f"{brain.url}/other"}
    assert f"serve --outbox {other['outbox']} --upstream {other['upstream']}`" in await unconfirmed(**other)

    await idle_rig.start()
    assert (await unconfirmed()).endswith("`serve` is running, so its delivery goes on.")
    assert "goes on" not in await unconfirmed(**other)

    await idle_rig.outbox.write(lambda edits: edits.keep_setting("paused", 1))
    assert (await unconfirmed()).endswith("until you run `duckbrain-proxy outbox resume`.")
