import asyncio
import json

import pytest
from click.testing import CliRunner
from structlog.testing import capture_logs

from proxy.cli import main
from proxy.health import disk


class Report:
    def __init__(self, result):
        self.exit_code, self.text = result.exit_code, result.stdout
        self.json = json.loads(result.stdout)
        assert self.exit_code == (0 if self.json["ok"] else 1)
        for finding in self.json["findings"]:
            assert bool(finding["fix"]) == (finding["status"] in ("warning", "fault"))

    def all(self, check):
        return [finding for finding in self.json["findings"] if finding["check"] == check]

    def __getitem__(self, check):
        [finding] = self.all(check)
        return finding

    def statuses(self, *checks):
        return [self[check]["status"] for check in checks]

    def says(self, check, status, words):
        finding = self[check]
        return finding["status"] == status and words in f"{finding['what']} {finding['fix']}"


@pytest.fixture(autouse=True)
def mounts(monkeypatch, tmp_path):
    """A machine with one local disk and an empty home folder, whatever the tests run on."""
    for name in ("DUCKBRAIN_API", "DUCKBRAIN_API_KEY", "DUCKBRAIN_STORE", "H3_EVENTS"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(disk, "MOUNTS", tmp_path / "mountinfo")
    disk.MOUNTS.write_text("21 1 8:1 / / rw shared:1 - ext4 /dev/sda1 rw\n")
    return disk.MOUNTS


@pytest.fixture
def path(tmp_path):
    return tmp_path / "state" / "outbox.db"


@pytest.fixture
def command(brain, path):
    """Runs `doctor` on a thread, so that this loop goes on serving."""

    async def command(*arguments, api=None, key=None):
        given = ["doctor", "--api", api or brain.url, "--outbox", path, *arguments]
        return await asyncio.to_thread(
            CliRunner().invoke,
            main,
            list(map(str, given)),
            env={"DUCKBRAIN_API_KEY": key},
            catch_exceptions=False,
        )

    with capture_logs():  # a proxy in this process would log into the command's output
        yield command


@pytest.fixture
def doctor(command):
    async def doctor(*arguments, **options):
        return Report(await command("-n", "h3", "--json", *arguments, **options))

    return doctor
