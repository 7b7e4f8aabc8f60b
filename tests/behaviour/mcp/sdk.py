"""The official SDK's client, on a real bridge. Import it inside a test: the SDK takes a second to load."""

import json
import sys

from mcp import Client, StdioServerParameters

from tests.harness import ROOT


def over_stdio(api, outbox, *, under=(), **environment):
    """`under` is a command that runs the bridge."""
    command = [*under, sys.executable, "-W", "error", "-m", "proxy", "mcp", "--api", api, "--outbox", outbox]
    program, *arguments = map(str, command)
    return Client(StdioServerParameters(command=program, args=arguments, env=environment, cwd=ROOT))


def over_http(api, _outbox=None):
    return Client(f"{api}/mcp")


def memory(key="/k", text="a memory", **more):
    return {"key": key, "domain": "event", "attributes": {}, "embedding_text": text, **more}


def said(result):
    return json.loads(result.content[0].text)
