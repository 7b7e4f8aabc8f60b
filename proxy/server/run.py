"""Puts a proxy together, and takes it apart in the order that loses nothing."""

import asyncio
import errno
import os
import signal
from collections.abc import AsyncIterator, Iterable, Sequence
from contextlib import AsyncExitStack, aclosing, asynccontextmanager
from functools import partial
from typing import Any, NamedTuple

import structlog
from aiohttp import web

from outbox.queries import Queries
from outbox.states import OPEN, State
from outbox.store import Outbox, open_outbox
from proxy.delivery.binding import keep_served
from proxy.delivery.driver import Driver, drive
from proxy.delivery.holds import PAUSED
from proxy.duckbrain.client import LONGEST_HEAD, Client
from proxy.notify.monitor import Monitor
from proxy.recovery.periodic import Rounds
from proxy.server.app import make_app
from proxy.server.headers import is_loopback
from proxy.server.listener import Listener, raise_file_limit
from proxy.server.page.console import Console
from proxy.server.page.gate import Gate
from proxy.server.page.links import published
from proxy.server.page.mending import Mender
from proxy.server.page.outages import marking_outages
from proxy.server.page.recovering import Recoverer
from proxy.server.page.routes import Page, Urls
from proxy.server.reloading import Reloader, keep_for_diagnosis
from proxy.server.scrubber import scrubbing
from proxy.server.settings import Endpoint, Settings
from proxy.watch.watcher import Watchers, make_watchers

log = structlog.get_logger()

_EXPOSED = (
    "listening beyond loopback: whoever can reach this port can reach DuckBrain, which is open to them "
    "unless it has authentication of its own; in a container, publish the port on 127.0.0.1 only"
)


class CannotServe(Exception):
    """The proxy cannot start or go on. The message names the cause."""


class Proxy(NamedTuple):
    url: str
    outbox: Outbox
    driver: Driver
    # Whether it listens beyond loopback.
    exposed: bool
    watchers: Watchers
    # `running` always gives these.
    monitor: Monitor | None = None
    rounds: Rounds | None = None
    reloader: Reloader | None = None
    console_url: str | None = None


@asynccontextmanager
async def running(settings: Settings, *, secret: bytes | None = None) -> AsyncIterator[Proxy]:
    """A proxy that serves until the block ends. Raises `CannotServe` or `OutboxError`."""
    async with AsyncExitStack() as stack:
        outbox = await stack.enter_async_context(open_outbox(settings.outbox, secret=secret, drive=True))
        await stack.enter_async_context(scrubbing(outbox))
        timeout, host = settings.policy.upstream_timeout, settings.upstream_host
        writes = await stack.enter_async_context(
            aclosing(Client(settings.upstream, timeout=timeout, host=host))
        )
        streams = await stack.enter_async_context(
            aclosing(Client(settings.upstream, timeout=timeout, host=host, via=writes.via))
        )
        driver = await stack.enter_async_context(
            drive(outbox, writes, settings.policy, rebind=settings.rebind, bounds=settings.bounds)
        )
        await outbox.write(partial(keep_served, upstream_host=host, policy=settings.policy))
        rounds = Rounds(outbox, driver.courier, settings.policy)
        watchers = await make_watchers(
            settings.watches, outbox, driver.courier, settings.policy, rounds.has_loss
        )

        await outbox.write(partial(keep_for_diagnosis, settings=settings))
        monitor = Monitor(outbox, driver.courier.link)

        gate = Gate(settings.admin_token, driver.courier.link.is_keyless)
        page = Page(outbox, gate, monitor, watchers, driver.courier.link)
        recoverer = Recoverer(outbox, rounds, secret)
        stack.push_async_callback(recoverer.stop)
        console = Console(page, Mender(settings.outbox, settings.policy, secret), recoverer)
        console_url = await _serve_console(stack, console, settings)
        await stack.enter_async_context(marking_outages(outbox, driver.courier.link))

        app = make_app(settings, outbox, driver, streams, watchers, rounds, monitor, page)
        # First, as what a stop leaves undone is no news.
        app.on_shutdown.extend([lambda _: monitor.stop(), lambda _: rounds.stop()])
        app.on_shutdown.append(lambda _: watchers.stop())
        # This runs once the port is closed and before handlers are ended, so waiting callers get an answer.
        app.on_shutdown.append(lambda _: driver.stop(grace=settings.stop_grace))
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
        yield Proxy(url, outbox, driver, exposed, watchers, monitor, rounds, reloader, console_url)


def is_exposed(addresses: Iterable[Sequence[Any]]) -> bool:
    """Judged by the bound sockets, since a name in --listen can stand for any address."""
    return not all(is_loopback(address[0]) for address in addresses)


async def _serve_console(stack: AsyncExitStack, console: Console, settings: Settings) -> str:
    # A preview of ticked entries has them all in its URL.
    runner = web.AppRunner(
        console.make_app(),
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
        assert proxy.rounds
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
        death = asyncio.create_task(proxy.driver.died())
        asked = asyncio.create_task(stop.wait())
        assert proxy.reloader
        reloading = asyncio.create_task(proxy.reloader.run(reload))
        await asyncio.wait([death, asked], return_when=asyncio.FIRST_COMPLETED)
        asked.cancel()
        reloading.cancel()
        await asyncio.wait([reloading])
        if not death.cancel():
            # Without its sweeper the proxy would take writes and never resume them, so let it be restarted.
            log.critical("sweeper.died", exc_info=death.result())
            raise CannotServe(
                "the sweeper has died, so the proxy stops; open entries resume at the next start"
            )
        log.info("proxy.stopping")
    log.info("proxy.stopped")
