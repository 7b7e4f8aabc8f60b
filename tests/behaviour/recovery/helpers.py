"""What the tests of recovery share."""

import shutil
import tempfile

from tests.harness import Caller


async def write(rig, *keys, content=None, **options):
    """Gives the ids of the records."""
    return [(await rig.post(key, content or f"about {key}", **options)).json["id"] for key in keys]


def lose(brain, *ids):
    """Take the records' lines off the disk, as a power cut does."""
    for path in brain.root.rglob("*.jsonl"):
        lines = path.read_text().splitlines(keepends=True)
        path.write_text("".join(line for line in lines if not any(each in line for each in ids)))


def back_up(brain):
    """Gives a function that takes DuckBrain's disk back to this moment."""
    backup = shutil.copytree(brain.root, tempfile.mkdtemp(dir=brain.root.parent), dirs_exist_ok=True)

    def put_back():
        shutil.rmtree(brain.root, ignore_errors=True)
        shutil.copytree(backup, brain.root, copy_function=shutil.copyfile)

    return put_back


async def listing(rig, namespace="h3"):
    """All that DuckBrain serves of a namespace: its records by id, and its keys."""
    query = f"?namespace={namespace}&limit=1000&historical=true"
    items = (await rig.request("GET", f"/api/memories{query}")).json["items"]
    return {each["id"]: each for each in items}, (await rig.request("GET", f"/api/keys/flat{query}")).json[
        "keys"
    ]


async def lose_one(rig, brain, **options):
    """Leaves entry 1 served under /kept, and entry 2 lost under /lost. Gives the latter's id."""
    _, lost = await write(rig, "/kept", "/lost", **options)
    lose(brain, lost)
    return lost


async def delete(caller, memory_id, **options):
    return await caller.request("DELETE", f"/api/memories/{memory_id}?namespace=h3", **options)


def behind(rig, brain):
    """A caller that goes around the proxy."""
    return Caller(rig.session, brain.url)


def keys(report, section):
    return [each["key"] for each in report[section]]


def call(name, /, **arguments):
    return {
        "jsonrpc": "2.0",
        "id": 1,
        "method": "tools/call",
        "params": {"name": name, "arguments": arguments},
    }


def is_mcp(seen):
    return seen.path == "/mcp"


def is_delete(seen):
    return seen.method == "DELETE"
