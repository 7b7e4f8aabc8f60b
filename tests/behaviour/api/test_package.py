"""The declared surface, its manual, and how it treats the program that imports it."""

import ast
import asyncio
import inspect
import logging
import re
import sys
import tomllib

import duckbrain_proxy
from tests.harness import ROOT

MANUAL = (ROOT / "docs" / "python.md").read_text()
HOST = """
import asyncio, gc, logging, signal, sys
import prometheus_client.metrics, structlog

def state():
    return (
        list(logging.root.handlers), logging.root.level, structlog.is_configured(), gc.get_threshold(),
        [signal.getsignal(each) for each in (signal.SIGTERM, signal.SIGHUP, signal.SIGPIPE)],
        prometheus_client.metrics._use_created, [each.name for each in prometheus_client.REGISTRY.collect()],
    )

async def main():
    before, interrupt = state(), signal.getsignal(signal.SIGINT)
    import duckbrain_proxy
    async with duckbrain_proxy.open_proxy(upstream=sys.argv[1], outbox=sys.argv[2]) as proxy:
        await proxy.write(namespace="h3", key="/tick/1", content="a narration")
        try:
            await proxy.write(namespace="h3", key="refused", content="and logged as a warning")
        except duckbrain_proxy.WriteRefused:
            await proxy.status()
            await proxy.check(namespace="h3", events=sys.argv[3])
        assert (state(), signal.getsignal(signal.SIGINT)) == (before, interrupt)

asyncio.run(main())

# One that is never closed must let the program end, and where its loop ends, quietly.
import duckbrain_proxy

async def forget():
    proxy = await duckbrain_proxy.open_proxy(outbox=sys.argv[2]).__aenter__()
    gc.collect()
    await proxy.write(namespace="h3", key="/again", content="the same words")

asyncio.run(forget())
asyncio.run(forget())  # the first has been heard, so this is no retry of it
forgotten = duckbrain_proxy.open_proxy(outbox=sys.argv[2])
asyncio.new_event_loop().run_until_complete(forgotten.__aenter__())
sys.stderr = None  # Python warns of the loop that was left open
"""
LATE = """
import sys, threading, duckbrain_proxy

def late():
    threading.main_thread().join()
    duckbrain_proxy.write(namespace="h3", key="/late", content="x", upstream=sys.argv[1], outbox=sys.argv[2])

threading.Thread(target=late).start()
"""
FORKING = """
import asyncio, multiprocessing, sys, warnings, duckbrain_proxy

warnings.filterwarnings("ignore", ".*multi-threaded")
where = {"upstream": sys.argv[1], "outbox": sys.argv[2]}
memory = {"namespace": "h3", "key": "/k", "content": "x"}
Pool = multiprocessing.get_context("fork").Pool

def write():
    duckbrain_proxy.write(**memory, **where)

def write_through_the_parents():
    asyncio.run(proxy.write(**memory))

async def main():
    global proxy
    async with duckbrain_proxy.open_proxy(**where) as proxy:
        with Pool(1) as pool:
            for work in (write, write_through_the_parents):
                try:
                    sys.exit(f"not refused: {pool.apply(work)}")
                except duckbrain_proxy.OutboxUnavailable as error:
                    assert "forked" in str(error)

asyncio.run(main())
with Pool(1) as pool:
    pool.apply(write)
"""


async def run_quietly(program, *arguments):
    pipe = asyncio.subprocess.PIPE
    host = await asyncio.create_subprocess_exec(
        sys.executable, "-W", "error", "-c", program, *arguments, stdout=pipe, stderr=pipe, cwd=ROOT
    )
    assert (await host.communicate(), host.returncode) == ((b"", b""), 0)


async def test_the_host_program_is_left_alone(brain, path, ledger):
    await run_quietly(HOST, brain.url, path, ledger)
    assert len(brain.records("h3")) == 3


async def test_a_thread_writes_after_the_main_one_has_ended(brain, path):
    await run_quietly(LATE, brain.url, path)
    assert len(brain.records("h3")) == 1


async def test_a_process_that_was_forked_while_the_outbox_was_open_is_refused(brain, path):
    await run_quietly(FORKING, brain.url, path)
    assert len(brain.records("h3")) == 1


async def test_the_log_goes_to_the_standard_librarys_logger(brain, path, caplog):
    with caplog.at_level(logging.INFO, "duckbrain_proxy"):
        async with duckbrain_proxy.open_proxy(upstream=brain.url, outbox=path) as proxy:
            await proxy.write(namespace="h3", key="/tick/1", content="a narration")
    [line] = [each.message for each in caplog.records if each.name == "duckbrain_proxy"]
    assert line.startswith("event='write.confirmed' entry=1 ")


async def test_the_manuals_examples_print_what_they_say(brain, ledger, monkeypatch, capsys):
    monkeypatch.chdir(ledger.parent)
    monkeypatch.setenv("DUCKBRAIN_PROXY_UPSTREAM", brain.url)
    script, program, *snippets = re.findall(r"```python\n(.*?)```", MANUAL, re.DOTALL)
    for each in (script, program):
        await asyncio.to_thread(exec, each, {})
    async with duckbrain_proxy.open_proxy() as proxy:
        for snippet in snippets:
            code = compile(snippet, "python.md", "exec", flags=ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
            await eval(code, {"duckbrain_proxy": duckbrain_proxy, "proxy": proxy})
    assert capsys.readouterr().out.splitlines() == re.findall(r"print\(.*\)  # (.*)", MANUAL)


def test_the_surface_is_declared_documented_and_keyword_only():
    assert [name for name in dir(duckbrain_proxy) if name[0] != "_"] == sorted(duckbrain_proxy.__all__)
    methods = {name: each for name, each in vars(duckbrain_proxy.Proxy).items() if name[0] != "_"}
    assert set(methods) == {"write", "status", "entries", "retry", "discard", "check"}
    assert [name for name in (*duckbrain_proxy.__all__, *methods) if f"`{name}`" not in MANUAL] == []
    for function in (duckbrain_proxy.open_proxy, *methods.values()):
        signature = inspect.signature(function)
        assert not re.search(r"aiohttp|\b(proxy|outbox)\.", str(signature))
        for name, each in signature.parameters.items():
            assert name == "self" or (
                each.kind is each.KEYWORD_ONLY and re.search(rf"[`( ]{name}[`=]", MANUAL)
            )


def test_every_package_is_typed_and_in_the_wheel_and_the_image():
    wheel = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["hatch"]["build"]["targets"]["wheel"]
    assert sorted(each.parent.name for each in ROOT.glob("*/py.typed")) == wheel["packages"]
    for package in wheel["packages"]:
        assert f"COPY {package} {package}\n" in (ROOT / "docker" / "Dockerfile").read_text()
        assert f"!{package}\n" in (ROOT / ".dockerignore").read_text()
