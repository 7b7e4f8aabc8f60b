"""`demo` passes, and can fail."""

import asyncio
import json
import tempfile

import pytest

from proxy.cli import scenes
from proxy.recovery.run import Recovery

pytestmark = pytest.mark.usefixtures("virtual_clock")


def test_the_demo_ends_each_scene_as_one_record_and_leaves_nothing_behind(run, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    result = run("demo")

    assert result.exit_code == 0, result.output
    assert result.stdout.count("records: 1  ok") == 6
    for step in ("adopt", "miss", "503 WRITE_UNCONFIRMED, then 201", "VERIFIED with /tick/5 backfilled"):
        assert step in result.stdout
    assert "had 0 records, then recover brought back 6 of 6" in result.stdout
    assert list(tmp_path.iterdir()) == []


def test_the_last_scene_fails_if_nothing_comes_back(run, monkeypatch):
    async def nothing(*_, **__):
        pass

    monkeypatch.setattr(Recovery, "run", nothing)
    monkeypatch.setattr(scenes, "SCENES", scenes.SCENES[-1:])
    result = run("demo")

    assert (result.exit_code, "recover brought back 0 of 1" in result.stdout) == (1, True)


async def none(stage):
    pass


async def twice(stage):
    await stage.post(expect=201)
    await stage.post(expect=201)


async def another_answer(stage):
    await stage.post(expect=503)


async def no_answer(stage):
    await stage.post(expect=201)
    await asyncio.wait_for(asyncio.Event().wait(), 0)


@pytest.mark.parametrize(
    ("scene", "fault"),
    [
        (none, "0 records, not one"),
        (twice, "2 records, not one"),
        (another_answer, "the caller got 201, not 503"),
        (no_answer, "the caller got no proper answer in time"),
    ],
)
def test_the_demo_fails_when_a_scene_goes_wrong(run, monkeypatch, scene, fault):
    monkeypatch.setattr(scenes, "SCENES", [scenes.SCENES[0], ("Wrong", scene)])
    result = run("demo", "--json")
    report = json.loads(result.stdout)

    assert (result.exit_code, report["ok"]) == (1, False)
    assert [each["fault"] for each in report["scenes"]] == [None, fault]
    assert "1 of 2 scenes" in result.stderr
