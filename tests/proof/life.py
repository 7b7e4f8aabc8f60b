"""One life of a simulated proxy: the real outbox and engine, from their start to a power cut."""

import asyncio
import contextvars
from contextlib import contextmanager
from unittest.mock import patch

import async_solipsism

from outbox import clock
from outbox.entry import Operation, Request
from outbox.files import OutboxError
from proxy import answers
from proxy.answers import credential_in, recorded_of
from proxy.engine.engine import run_engine
from proxy.engine.interface import NotStarted, Refused, Unprotected, WriteOptions
from tests.proof.disk import Disk, Worker
from tests.proof.network import Client
from tests.proof.weather import OF_A_STEP

EPOCH = 1_786_000_000.0
_LIFE = contextvars.ContextVar("life", default=None)


class Loop(async_solipsism.EventLoop):
    """Its clock leaps to the next timer, and it knows which life each task belongs to."""

    # The proxy's wall clock less this loop's.
    offset = EPOCH

    def run_until_complete(self, future):
        with patch.multiple(clock, uptime=self.time, offset=lambda: self.offset, boot_id=lambda: "the host"):
            return super().run_until_complete(future)

    def call_at(self, when, *args, **options):
        # A real clock moves on during even the shortest wait.
        return super().call_at(max(when, self.time() + 2e-6), *args, **options)

    def create_task(self, coroutine, *, context=None, **options):
        task = super().create_task(coroutine, context=context, **options)
        if life := context.get(_LIFE) if context else _LIFE.get():
            life.adopt(task)
        return task


class Life:
    def __init__(self, world):
        self.engine = self.outbox = None
        self.is_over = False
        self.disk = Disk(world.path, world.weather)
        self._world = world
        self._clock = world.history.clock
        self._jobs, self._busy_until = 0, self._clock()
        self._over = asyncio.Event()
        self._tasks = {}
        self._context = contextvars.copy_context()
        self._context.run(_LIFE.set, self)

    async def live(self):
        """Serve until `end`. From then on nothing reaches the disk, the network or a caller."""
        self._spawn(self._serve())
        try:
            await self._over.wait()
        finally:
            self.end()
            while self._tasks:
                for task in self._tasks:
                    task.cancel()
                await asyncio.sleep(0)
            self.disk.cut_power()

    def end(self):
        self.is_over = True
        self._over.set()

    async def stop(self):
        """As on SIGTERM."""
        engine, self.engine = self.engine, None
        await asyncio.wait([self._spawn(engine.stop(grace=5))])
        await asyncio.sleep(0.25)
        self.end()

    @contextmanager
    def busy(self):
        """Around a request to DuckBrain, or a commit."""
        self._jobs += 1
        try:
            yield
        finally:
            self._jobs, self._busy_until = self._jobs - 1, self._clock()

    def idle_since(self):
        return self._clock() if self._jobs else self._busy_until

    def is_throttled(self, credential_id):
        """Waiting for the rate limit is not idling."""
        return self.engine and self.engine.upstream.limiter.throttle(credential_id)

    def survives_step(self):
        if not self.is_over and self._world.weather.draw(OF_A_STEP):
            self.end()
        return not self.is_over

    def step(self):
        self.survives_step()
        self.check()

    def check(self):
        if self.is_over:
            raise asyncio.CancelledError

    def take(self, call):
        """The task that handles a request, which a hang-up cancels. None if the port is shut."""
        return self._spawn(self._handle(self.engine, call)) if self.engine and not self.is_over else None

    def edit_from_within(self, change):
        """As the page does it: on the proxy's own connection, where only a published change is noticed."""
        self._context.copy().run(self.outbox.write, change).add_done_callback(asyncio.Future.exception)

    def adopt(self, task):
        def ended(_):
            del self._tasks[task]
            error = None if task.cancelled() else task.exception()
            if error and not isinstance(error, (OutboxError, NotStarted, Refused, Unprotected)):
                self._world.defects.append(f"a task raised {error!r}")

        self._tasks[task] = None
        task.add_done_callback(ended)

    def _spawn(self, coroutine):
        return asyncio.get_running_loop().create_task(coroutine, context=self._context.copy())

    async def _serve(self):
        world, weather = self._world, self._world.weather
        self.outbox = outbox = Worker(self.disk, self, weather, sync_time=world.sync_time).outbox
        client = Client(
            world.upstream, self, weather, world.history, timeout=world.policy.upstream_timeout, now=world.now
        )
        try:
            async with run_engine(outbox, client, world.policy, now=world.now, random=weather) as self.engine:
                await self._over.wait()
        finally:  # also if a commit fails at the start, which ends a real `serve` too
            self.end()

    async def _handle(self, engine, call):
        headers, write = call.headers, call.write
        request = Request(write.target, recorded_of(headers.items()), call.body)
        options = WriteOptions(
            operation=Operation(write.operation),
            credential=credential_in(headers.items()),
            idempotency_key=headers.get("Idempotency-Key"),
            if_absent="If-None-Match" in headers,
        )
        try:
            async with engine.submit(request, options) as outcome:
                self.step()
                response = answers.about_write(outcome)
                self._world.history.answer(call, response.status, dict(response.headers), response.body)
        except (OutboxError, NotStarted):
            pass
        except Refused as refused:
            self._world.defects.append(f"{call.tag} was refused by the proxy: {refused}")
        except Unprotected:  # the server would pass it through, for DuckBrain to say that it has no such id
            self.check()
            self._world.history.answer(call, 404, {}, b"")
