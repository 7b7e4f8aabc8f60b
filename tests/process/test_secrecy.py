"""No credential, a caller's or an operator's, shows anywhere outside the request that it belongs to."""

import asyncio
import base64
import json
import sys
from asyncio.subprocess import PIPE, STDOUT

from proxy.testing import Fault
from tests.harness import ROOT

OLD, NEW, TOKEN = "old-key-7f3a9c51", "new-key-d41e88b2", "token-0b5c6e27"


async def test_no_credential_is_in_a_file_a_log_an_export_or_the_metrics(served, brain, tmp_path):
    seen = []

    async def command(*arguments):
        process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-m", "proxy", *arguments, "--outbox", served.outbox),
            cwd=ROOT,
            stdout=PIPE,
            stderr=STDOUT,
        )
        printed, _ = await process.communicate()
        assert process.returncode == 0, printed
        seen.extend([printed, *(path.read_bytes() for path in served.outbox.parent.iterdir())])
        return printed

    headers = {"X-API-Key": OLD, "Authorization": f"Bearer {TOKEN}"}
    echo = {"error": f"neither {OLD} nor {TOKEN} is known"}
    (tmp_path / "api.key").write_text(NEW)
    await served.start("--verify-interval=0")  # or the echo would hand these keys to a check without any
    await served.post("/confirmed", headers=headers)
    await served.post("refused by the guard", headers=headers)
    brain.inject(Fault.reply(401, echo))
    await served.post("/rejected", headers=headers)
    brain.inject(Fault.reply(401, echo), on="read", times=None)
    await served.post("/parked", headers=headers)
    brain.clear_faults()

    await command("outbox", "pause")
    await served.post("/pending", headers=headers)
    await command("outbox", "retry", "3", "4", "--api-key-file", tmp_path / "api.key")
    await command("outbox", "backup", served.outbox.with_name("copy.db"))
    exported = [json.loads(line) for line in (await command("outbox", "export")).splitlines()]
    seen.append((await served.request("GET", "/_proxy/metrics")).body)
    await command("outbox", "resume")
    for _ in range(4):
        await served.logged("write.confirmed")
    await served.stop()
    seen += [json.dumps(served.log).encode(), *(base64.b64decode(each["body_base64"]) for each in exported)]
    await command("outbox", "list", "--json")

    assert [each["state"] for each in exported] == ["confirmed", "rejected", "pending", "posted", "pending"]
    assert all(each["history"] and "a narration" in each["body"] for each in exported)
    assert {post.headers["X-API-Key"] for post in brain.posts} == {OLD, NEW}
    assert [secret for secret in (OLD, NEW, TOKEN) if any(secret.encode() in each for each in seen)] == []
