import json

import pytest
from click.testing import CliRunner

from proxy.cli import main


class Operator:
    """Runs commands on a rig's outbox. The loop stands still meanwhile, so a race goes as a test sets it."""

    def __init__(self, rig, folder):
        self._rig = rig
        self._folder = folder

    def run(self, command, *more, exits=0, env=None):
        arguments = [*command.split(), *more, "--outbox", self._rig.settings.outbox]
        result = CliRunner().invoke(main, list(map(str, arguments)), env=env, catch_exceptions=False)
        assert result.exit_code == exits, result.output
        return result

    def json(self, command, *more, **options):
        return json.loads(self.run(command, *more, "--json", **options).stdout)

    def states(self):
        return [entry["state"] for entry in self.json("outbox list")]

    def key_file(self, key):
        path = self._folder / "api.key"
        path.write_text(key + "\n")
        return f"--api-key-file={path}"


@pytest.fixture
def operator(idle_rig, tmp_path):
    return Operator(idle_rig, tmp_path)
