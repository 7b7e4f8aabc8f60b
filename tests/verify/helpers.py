"""What the tests of `verify` share."""

from tests.harness import Caller


async def write(rig, *keys, content=None, **options):
    """Gives the ids of the records."""
    return [(await rig.post(key, content or f"about {key}", **options)).json["id"] for key in keys]


def lose(brain, *ids):
    """Take the records' lines off the disk, as a power cut does."""
    for path in brain.root.rglob("*.jsonl"):
        lines = path.read_text().splitlines(keepends=True)
        path.write_text("".join(line for line in lines if not any(each in line for each in ids)))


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
