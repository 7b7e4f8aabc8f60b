"""Puts a proxy together, reloads it, and takes it apart in the order that loses nothing.

A reload (SIGHUP) takes up the projects, key files and notification targets anew. If anything is wrong with
them, the proxy runs on as it was.
"""

import asyncio
import errno
import os
import signal
from collections.abc import AsyncIterator, Iterable, Iterator, Sequence
from contextlib import AsyncExitStack, aclosing, asynccontextmanager
from functools import partial
from typing import Any, NamedTuple

from aiohttp import web

from outbox.edits import Edits
from outbox.entry import OPEN, State
from outbox.files import OutboxError
from outbox.queries import Queries
from outbox.store import Outbox, open_outbox
from proxy.duckbrain.address import is_loopback
from proxy.duckbrain.client import LONGEST_HEAD, Client
from proxy.engine.engine import Engine, run_engine
from proxy.engine.interface import PAUSED, keep_served
from proxy.health.findings import Finding, FindingCode, keep_turned_off
from proxy.health.monitor import Monitor
from proxy.health.scrubber import scrubbing
from proxy.inputs import PATH, Endpoint
from proxy.logs import log
from proxy.page.console import Console
from proxy.page.links import published
from proxy.page.rendering import ConfigKey
from proxy.page.routes import Page, Urls
from proxy.reconcile.watch import Watchers, make_watchers
from proxy.recovery.periodic import Rounds
from proxy.server.app import Routes
from proxy.server.connections import Listener, follow_answer, raise_file_limit
from proxy.server.passthrough import drop_added_headers
from proxy.settings import SETTINGS, BadSettings, Settings
from proxy.tasks import cancel

# A path is as often the whole proxy's as one project's.
CONFIG_KEYS = tuple(
    ConfigKey(name, each.is_list, each.per_project and each.kind is not PATH)
    for name, each in SETTINGS.items()
    if name != "config"
)

_RELOADED = ("watches", "notify", "checking", "invocation")
_EXPOSED = (
    "listening beyond loopback: whoever can reach this port can reach DuckBrain, which is open to them "
    "unless it has authentication of its own; in a container, publish the port on 127.0.0.1 only"
)


class Reloader:
    def __init__(
        self, settings: Settings, outbox: Outbox, watchers: Watchers, monitor: Monitor, rounds: Rounds
    ) -> None:
        self._settings = settings
        self._outbox = outbox
        self._watchers = watchers
        self._monitor = monitor
        self._rounds = rounds
        self._keys = settings.source.keys

    async def run(self, asked: asyncio.Event) -> None:
        """Runs for ever. Signals that come during a reload make one more."""
        while True:
            await asked.wait()
            asked.clear()
            await self.reload()

    async def reload(self) -> None:
        try:
            # All is read and checked before anything is changed.
            read = self._settings.source.read
            await self._take(await asyncio.to_thread(read) if read else self._settings)
        except (BadSettings, OutboxError) as error:
            self._refuse(str(error))
        except Exception as error:
            log.exception("reload.failed")
            self._refuse(f"a defect in the proxy ({type(error).__name__}); see its log")

    def _check_whole(self, read: Settings) -> None:
        """A file that is being written, or that a full disk has cut short, can still be valid TOML."""
        old, keys, file = self._settings, read.source.keys, f"the config file {read.invocation.config}"
        if self._keys and not keys:
            raise BadSettings(f"{file} is empty; if that is meant, restart the proxy")
        for key, what, had, has in (
            ("project", "project", old.watches, read.watches),
            ("notify", "--notify URL", old.notify.urls, read.notify.urls),
        ):
            if had and not has and key not in keys:
                raise BadSettings(f"{file} has no {what} left; if that is meant, write `{key} = []` in it")

    async def _take(self, read: Settings) -> None:
        self._check_whole(read)
        old = self._settings
        new = old._replace(**{name: getattr(read, name) for name in _RELOADED})
        await self._outbox.write(partial(keep_for_diagnosis, settings=new))
        await self._watchers.replace(new.watches)
        self._monitor.configure(new.notify)
        if (new.checking, new.watches) != (old.checking, old.watches):  # it would start its round over
            await self._rounds.configure(new.checking, new.checking_of_projects())
        self._settings, self._keys = new, read.source.keys
        self._monitor.withdraw(FindingCode.RELOAD_REFUSED)
        self._monitor.withdraw(FindingCode.RESTART_NEEDED)
        if ignored := ", ".join(_differences(new, read)):
            what, cause = f"a reload cannot change {ignored}", "these settings are read only at the start"
            self._monitor.report(Finding(what, cause, "Restart the proxy.", FindingCode.RESTART_NEEDED))
        log.info("reload.done", watched=len(new.watches), needs_restart=ignored or None)

    def _refuse(self, cause: str) -> None:
        log.error("reload.refused", cause=cause)
        advice = f"Mend the cause, and run `kill -HUP {os.getpid()}`."
        what = "a reload was refused, so the proxy runs on with its earlier settings"
        self._monitor.report(Finding(what, cause, advice, FindingCode.RELOAD_REFUSED))


def _differences(ours: Settings, theirs: Settings) -> Iterator[str]:
    one, other = (each._asdict() | each.policy._asdict() | each.bounds._asdict() for each in (ours, theirs))
    return (name for name in one if one[name] != other[name] and name not in ("policy", "bounds"))


def keep_for_diagnosis(edits: Edits, settings: Settings) -> None:
    """What it must know of the settings, also in another process."""
    invocation = settings.invocation._replace(
        upstream_host=settings.upstream_host, listen=str(settings.listen)
    )
    edits.keep_setting("invocation", invocation.to_json())
    keep_turned_off(edits, settings.turned_off())
    projects = [each.project for each in settings.watches]
    edits.troubles.keep_families(
        [(each.namespace, one.head, one.tail) for each in projects for one in each.key_policy().accepted]
        + [(each.namespace, each.key_prefix, "") for each in projects if each.key_prefix]
    )


class CannotServe(Exception):
    """The proxy cannot start or go on. The message names the cause."""


class RunningProxy(NamedTuple):
    url: str
    outbox: Outbox
    engine: Engine
    # Whether it listens beyond loopback.
    exposed: bool
    watchers: Watchers
    monitor: Monitor
    rounds: Rounds
    reloader: Reloader
    console_url: str


@asynccontextmanager
async def running(settings: Settings, *, secret: bytes | None = None) -> AsyncIterator[RunningProxy]:
    """A proxy that serves until the block ends. Raises `CannotServe` or `OutboxError`."""
    async with AsyncExitStack() as stack:
        outbox = await stack.enter_async_context(open_outbox(settings.outbox, secret=secret, lead=True))
        timeout, host = settings.policy.upstream_timeout, settings.upstream_host
        writes = Client(settings.upstream, timeout=timeout, host=host)
        stack.push_async_callback(writes.aclose)
        streams = Client(settings.upstream, timeout=timeout, host=host, via=writes.via)
        stack.push_async_callback(streams.aclose)
        engine = await stack.enter_async_context(
            run_engine(outbox, writes, settings.policy, rebind=settings.rebind, bounds=settings.bounds)
        )
        await stack.enter_async_context(scrubbing(outbox, engine.supervisor))
        await outbox.write(partial(keep_served, upstream_host=host, policy=settings.policy))
        rounds = Rounds(engine)
        watchers = await make_watchers(settings.watches, engine, rounds.has_loss)

        await outbox.write(partial(keep_for_diagnosis, settings=settings))
        monitor = Monitor(engine)

        page = Page(engine, monitor, watchers, settings.admin_token, CONFIG_KEYS)
        console_url = await _serve_console(stack, Console(page, engine, rounds, secret), settings)

        app = Routes(settings, engine, streams, watchers, rounds, monitor, page).make_app()
        # First, as what a stop leaves undone is no news.
        app.on_shutdown.extend([lambda _: monitor.stop(), lambda _: rounds.stop()])
        app.on_shutdown.append(lambda _: watchers.stop())
        # This runs once the port is closed and before handlers are ended, so waiting callers get an answer.
        app.on_shutdown.append(lambda _: engine.stop(grace=settings.stop_grace))
        runner = web.AppRunner(
            app,
            access_log=None,
            auto_decompress=False,
            # A caller that has gone must not count as waiting. Its write goes on in tasks of its own.
            handler_cancellation=True,
            max_line_size=LONGEST_HEAD,
            max_field_size=LONGEST_HEAD,
            max_headers=LONGEST_HEAD // 4,
            # Only event streams are left by then, and they never end by themselves.
            shutdown_timeout=0.25,
        )
        stack.push_async_callback(rounds.stop)
        await rounds.configure(settings.checking, settings.checking_of_projects())
        listener = await _listen(stack, runner, settings.listen, "--listen")
        exposed = is_exposed(listener.addresses)
        url = _url(listener, settings.listen)
        page.urls = Urls(url, console_url)
        watchers.start()
        await monitor.start(settings.notify)
        reloader = Reloader(settings, outbox, watchers, monitor, rounds)
        yield RunningProxy(url, outbox, engine, exposed, watchers, monitor, rounds, reloader, console_url)


def is_exposed(addresses: Iterable[Sequence[Any]]) -> bool:
    """Judged by the bound sockets, since a name in --listen can stand for any address."""
    return not all(is_loopback(address[0]) for address in addresses)


async def _serve_console(stack: AsyncExitStack, console: Console, settings: Settings) -> str:
    app = console.make_app()
    app.on_response_prepare.extend([drop_added_headers, follow_answer])
    # A preview of ticked entries has them all in its URL.
    runner = web.AppRunner(
        app,
        access_log=None,
        auto_decompress=False,
        max_line_size=LONGEST_HEAD,
        shutdown_timeout=0.25,
    )
    url = _url(
        await _listen(stack, runner, settings.console_listen, "--console-listen"), settings.console_listen
    )
    local = url.replace("//0.0.0.0:", "//127.0.0.1:").replace("//[::]:", "//[::1]:")
    try:
        stack.enter_context(published(console.signer._replace(url=local), settings.outbox))
    except OSError as error:  # a full disk, on which the proxy still delivers what it has
        log.warning("console.no_links", cause=error.strerror)
    return url


def _url(listener: Listener, endpoint: Endpoint) -> str:
    return f"http://{endpoint._replace(port=listener.addresses[0][1])}"


async def _listen(stack: AsyncExitStack, runner: web.AppRunner, endpoint: Endpoint, flag: str) -> Listener:
    await runner.setup()
    stack.push_async_callback(runner.cleanup)
    assert runner.server
    listener = await stack.enter_async_context(aclosing(Listener(runner.server)))
    try:
        await listener.listen(endpoint.host, endpoint.port)
    except (OSError, UnicodeError) as error:
        number = getattr(error, "errno", None) or 0
        if number == errno.EADDRINUSE:
            why = f"the port is already in use; stop what holds it, or give {flag} another"
        else:
            why = os.strerror(number).lower() if number > 0 else "it is not an address of this machine"
        raise CannotServe(f"cannot listen on {endpoint}: {why}") from None
    return listener


async def serve(settings: Settings, *, secret: bytes | None = None) -> None:
    """Serve until SIGTERM or SIGINT, and reload at SIGHUP. Raises `CannotServe` or `OutboxError`."""
    raise_file_limit()
    stop, reload = asyncio.Event(), asyncio.Event()
    for number, event in ((signal.SIGTERM, stop), (signal.SIGINT, stop), (signal.SIGHUP, reload)):
        asyncio.get_running_loop().add_signal_handler(number, event.set)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGHUP])
    async with running(settings, secret=secret) as proxy:
        counts = await proxy.outbox.read(Queries.counts)
        await proxy.rounds.begin_first_round()
        log.info(
            "proxy.listening",
            url=proxy.url,
            upstream=str(settings.upstream),
            outbox=str(settings.outbox),
            open=sum(counts[state] for state in OPEN),
            parked=counts[State.PARKED],
            watched=len(settings.watches),
            console=proxy.console_url,
        )
        if proxy.exposed:
            log.warning("proxy.exposed", advice=_EXPOSED)
        if await proxy.outbox.read(Queries.is_paused):
            log.warning("proxy.paused", advice=PAUSED)
        death = asyncio.create_task(proxy.engine.supervisor.failure())
        asked = asyncio.create_task(stop.wait())
        reloading = proxy.engine.supervisor.start(proxy.reloader.run(reload))
        await asyncio.wait([death, asked], return_when=asyncio.FIRST_COMPLETED)
        await cancel(asked, reloading)
        if not death.cancel():
            # It would take writes and never resume them, or never tell of a problem. So let it be restarted.
            log.critical("sweeper.died", exc_info=death.result())
            raise CannotServe(
                "a background task has died, so the proxy stops; open entries resume at the next start"
            )
        log.info("proxy.stopping")
    log.info("proxy.stopped")
