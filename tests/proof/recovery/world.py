"""A simulated proxy whose DuckBrain loses records, while callers write and recovery runs."""

import asyncio
import contextvars
import json
import re
import sqlite3
import time
from contextlib import ExitStack, asynccontextmanager, contextmanager, suppress
from functools import partial
from itertools import count
from types import SimpleNamespace
from unittest.mock import patch

from outbox import reader
from outbox.entry import OPEN
from proxy.duckbrain import files, index
from proxy.engine import engine as engines
from proxy.engine import sweeper
from proxy.engine.interface import Policy, Unprotected
from proxy.health.diagnosis import CODES, diagnose
from proxy.health.findings import FindingCode, Live
from proxy.recovery import periodic, restore
from proxy.recovery.check import Checker, NamespaceAccess
from proxy.recovery.evidence import Pace
from proxy.recovery.report import make_report
from proxy.recovery.restore import Rewriter
from proxy.recovery.run import Recovery
from proxy.recovery.settings import Checking
from proxy.recovery.survey import Scope
from proxy.testing import Request
from tests.proof.history import TAG, Call, History, Send
from tests.proof.life import Life
from tests.proof.network import API_KEYS, NAMESPACES, Client, Upstream
from tests.proof.recovery.disasters import Disasters
from tests.proof.recovery.truth import NAMESPACE_GONE, Truth
from tests.proof.weather import OF_A_CALL, OF_A_READ, Weather
from tests.proof.writes import Write

_EPOCH = 1_786_000_000.0
_CALM = 3600
_NOT_OK = {*CODES, FindingCode.CANNOT_CHECK, FindingCode.NAMESPACE_UNREADABLE}
NONE, READ_ONLY, WRITABLE = STORES = ("no store", "read-only store", "writable store")
# With the share of the runs that have each. A write never lands late: the second copy would be delivery's.
FAULTS = {
    **dict.fromkeys(("lost lines", "rollback", "backup put in place", "direct deletion"), 0.6),
    **dict.fromkeys(("direct write", "PUT", "DELETE", "two recoveries at once", *STORES), 0.5),
    **dict.fromkeys(("named records", "--force", "emptied store", "power cut", "slow thread"), 0.3),
    **dict.fromkeys(("checks in serve", "power cut in a commit", "refused", "MCP", "clock skew"), 0.2),
    **dict.fromkeys(("reset before storing", "reset after storing", "201 that stored nothing"), 0.15),
    **dict.fromkeys((*OF_A_READ, "caller hangs up", "half a PUT", "failing commit", "blind namespace"), 0.15),
}
# The check that a task belongs to, and how it gets at the store.
_CHECK = contextvars.ContextVar("check", default=(None, NONE))


class _Rewrite(Write):
    pass


class _History(History):
    def send(self, request):
        """Recovery's writes stem from no caller, and so have no tag."""
        if request.header(TAG):
            return super().send(request)
        fields = json.loads(request.body)
        write = _Rewrite(fields["key"], fields["content"], request.param("namespace"))
        self.sends.append(Send(self.begin(write).tag, "POST", request.target, request.body, self.clock()))
        return self.sends[-1]


class _Upstream(Upstream):
    truth: Truth

    def write(self, request, send, **flags):
        response = super().write(request, send, **flags)
        if send and isinstance(write := self._history.calls[send.tag].write, _Rewrite):
            looks = (at for at in self._history.looks[write.place] if at <= send.sent)
            self.truth.rewritten(looked_at=max(looks, default=send.sent), sent_at=send.sent)
        else:
            self.truth.written(is_direct=not send)
        return response


class _Reader(sqlite3.Connection):
    """It stays open for a whole life, since parsing the schema anew would be a quarter of a run's cost."""

    def close(self):
        self.rollback()


class _Life(Life):
    def __init__(self, world):
        super().__init__(world)
        self.reader = sqlite3.connect(f"{world.path.as_uri()}?mode=ro", uri=True, factory=_Reader)

        cut_power = self.disk.cut_power
        self.disk.cut_power = lambda: (sqlite3.Connection.close(self.reader), cut_power())

    def run(self, coroutine):
        """As part of this life, which a power cut ends."""
        return self._spawn(coroutine)

    async def _handle(self, engine, call):
        @asynccontextmanager
        async def submit(*arguments, **options):
            try:
                async with engine.submit(*arguments, **options) as outcome:
                    yield outcome
            except (
                Unprotected
            ) as change:  # the server passes it on, and tells the engine of DuckBrain's answer
                await change.answered(404)
                raise

        await super()._handle(SimpleNamespace(submit=submit), call)


class _Rounds(periodic.Rounds):
    def __init__(self, world, store):
        super().__init__(world.life.engine)
        self._world, self._store = world, store

    async def round(self):
        world = self._world
        with world.checking("a round", self._store) as check:
            await super().round()
            checks = world.life.disk.edits.checks.all()
            failed = {each.namespace for each in checks if each.code}
            world.truth.finish(check, read=set(NAMESPACES) - failed)
            world.ask_status()


async def _nothing(_):
    pass


def _stamp(folder, _=None):
    """The files' times are real ones, and would decide whether a round sees a change."""
    return str([each.read_bytes() for each in sorted(folder.rglob("*.jsonl"))]).encode()


class World:
    def __init__(self, seed, folder, *, only=()):
        self.weather = weather = Weather(seed)
        weather.faults = set(only) or {fault for fault, share in FAULTS.items() if weather.random() < share}
        self.path = folder / "outbox.db"
        self.policy = Policy(deadline=weather.choice([1, 3, 8]), upstream_timeout=120, settle=4)
        self.sync_time = weather.choice([0.0005, 0.005, 0.05])
        self.defects, self.life = [], None
        self._loop = asyncio.get_running_loop()
        self._time = self._loop.time
        self.history = _History(self._time, settle=self.policy.settle)
        self.upstream = _Upstream(
            folder / "namespaces",
            weather,
            self.history,
            generation=("august", "november")[seed % 2],
            clock=self.now,
        )
        self._brain = self.upstream.brain
        self._notes = []
        self.truth = self.upstream.truth = Truth(self._brain.root, self._time, self._note)
        self._disasters = Disasters(self._brain, weather)
        self._stores = [each for each in STORES if each in weather.faults] or [weather.choice(STORES)]
        self._credential = {"X-API-Key": API_KEYS[0]} if self._brain.api_keys else {}
        # Seconds within which things happen that happen together. A request or a commit takes some of that.
        self._spread = (self.upstream._latency + self.sync_time + 0.02) * weather.choice([3, 10, 20])
        self._numbers = count(1)
        self._rounds = None
        self._notes_every_404 = weather.faults.isdisjoint({"failing commit", "named records"})

    def now(self):
        return _EPOCH + self._time()

    async def run(self):
        is_writable = restore.is_writable
        replaced = (
            (self._loop, "run_in_executor", self._on_a_thread),
            (time, "time", self.now),
            (time, "thread_time", float),
            (periodic, "Checker", partial(Checker, now=self.now)),
            (periodic, "stamp_of", _stamp),
            (index, "stamp_of", _stamp),
            (files, "candidates", lambda *_: []),
            (restore, "is_writable", lambda folder: _CHECK.get()[1] == WRITABLE and is_writable(folder)),
            (restore, "add", partial(self._add_to_store, restore.add)),
            # These runs have no config of DuckBrain's and no empty namespace to restore, and make no repair.
            (Recovery, "copy_namespaces", _nothing),
            (Recovery, "prune_repairs", _nothing),
            # Polls would be most of a run's cost.
            (sweeper, "_POLL", 5),
            (engines, "_POLL", 0.3),
        )
        with ExitStack() as stack:
            for each in replaced:
                stack.enter_context(patch.object(*each))
            self._loop.set_exception_handler(lambda _, context: self._unhandled(context))
            lives = asyncio.create_task(self._supervise())
            try:
                await self._live_through_faults()
                await self._end()
            finally:
                lives.cancel()
                with suppress(asyncio.CancelledError):
                    await lives

    def _unhandled(self, context):
        # A life that is cut short leaves futures behind that nobody asks.
        if "never retrieved" not in context["message"]:
            self.defects.append(f"{context['message']}: {context.get('exception')!r}")

    async def _supervise(self):
        while True:
            self.life, self._rounds = _Life(self), None
            if "checks in serve" in self.weather.faults:
                self.life.run(self._start_rounds())
            await self.life.live()
            self._note("the proxy is gone")
            await asyncio.sleep(self.weather.choice([0.05, 1]))

    async def _until_up(self):
        while self.life.is_over or not self.life.engine:  # noqa: ASYNC110
            await asyncio.sleep(0.1)

    def _on_a_thread(self, _, work):
        """The work is done in one instant, some time after it was handed over and before it is back."""
        weather, life, done = self.weather, self.life, self._loop.create_future()

        def delay():
            is_slow = weather.random() < 0.1 and weather.strikes("slow thread")
            return weather.expovariate(1.5 if is_slow else 200)

        def finish(result):
            if not done.done():
                (done.set_exception if isinstance(result, Exception) else done.set_result)(result)

        def begin():
            if life.is_over:
                return
            try:
                with patch.object(reader, "_open", lambda _: life.reader):
                    result = work()
            except asyncio.CancelledError:
                result = None
            except Exception as error:
                result = error
            if life.survives_step():
                self._loop.call_later(delay(), finish, result)

        self._loop.call_later(delay(), begin)
        return done

    def _add_to_store(self, add, *arguments, **options):
        try:
            return add(*arguments, **options)
        finally:
            self.truth.worked(_CHECK.get()[0])

    # The faults

    async def _live_through_faults(self):
        weather = self.weather
        if weather.strikes("clock skew"):
            self._brain.clock_skew = weather.choice([-1, 1]) * weather.choice([1.5, 30, 3600])
        await asyncio.sleep(0.2)
        await asyncio.gather(*(self._post() for _ in range(3)))
        self._note(self._disasters.back_up())
        disasters = {
            "lost lines": self._disasters.lose_lines,
            "rollback": self._disasters.roll_back,
            "emptied store": self._disasters.empty,
            "backup put in place": self._disasters.put_backup_in_place,
        }
        strikes = [partial(self._strike, each) for fault, each in disasters.items() if weather.strikes(fault)]
        strikes = strikes or [partial(self._strike, self._disasters.lose_lines)]
        # Each with the most times that it happens.
        acts = {
            "PUT": (2, partial(self._change, "PUT")),
            "DELETE": (3, partial(self._change, "DELETE")),
            "direct write": (3, self._write_directly),
            "direct deletion": (3, self._delete_directly),
            "refused": (1, self._outage),
            "blind namespace": (1, self._blindness),
        }
        due = [self._post] * weather.randint(1, 4) + weather.choices(strikes, k=weather.randint(0, 2))
        for fault, (most, act) in acts.items():
            due += [act] * weather.randint(1, most) if weather.strikes(fault) else ()
        # One loss after another, each with its recovery. The rest happens before or during one of them.
        incidents = [[] for _ in range(weather.randint(2, 4))]
        for act in due:
            weather.choice(incidents).append(act)
        for acts in incidents:
            weather.shuffle(acts)
            before = weather.randint(0, len(acts))
            await asyncio.gather(*map(self._soon, (*acts[:before], self._back_up)))
            await weather.choice(strikes)()
            await asyncio.gather(*map(self._soon, (*acts[before:], self._recover_now)))

    async def _soon(self, act):
        await asyncio.sleep(self.weather.uniform(0, self._spread))
        await act()
        self.ask_status()

    async def _strike(self, disaster):
        self._note(disaster())
        self.truth.disturbed()

    async def _back_up(self):
        self._note(self._disasters.back_up())

    async def _outage(self):
        self._note("DuckBrain is down")
        with self.upstream.outage():
            await asyncio.sleep(self.weather.uniform(0.1, 3))
        self._note("DuckBrain is up")

    async def _blindness(self):
        self.upstream.blind.add(namespace := self.weather.choice(NAMESPACES))
        self._note(f"{namespace} is blind")
        await asyncio.sleep(self.weather.uniform(0.1, 3))
        self.upstream.blind.clear()
        self._note("no namespace is blind")

    # The callers

    def _new_write(self):
        weather, number = self.weather, next(self._numbers)
        key = weather.choice(["/status", "/status", "/plan", f"/tick/{number}", f"/tick/{number}"])
        return Write(key, f"v{number}", weather.choice(NAMESPACES), headers=dict(self._credential))

    def _change_of(self, memory_id, content):
        namespace, key = self.truth.value_of(memory_id).place
        self.truth.asked_to_delete(memory_id)
        return Write(key, content, namespace, headers=dict(self._credential), old_id=memory_id)

    async def _call(self, write):
        weather = self.weather
        write.by_mcp = write.method != "PUT" and weather.random() < 0.5 and weather.strikes("MCP")
        call = self.history.begin(write)
        if handler := self.life.take(call):
            hangs_up = weather.draw(OF_A_CALL) == "caller hangs up"
            await asyncio.wait([handler], timeout=weather.random() / 10 if hangs_up else None)
            handler.cancel()
        if call.succeeded:
            self.truth.confirmed(call.memory_id, write.old_id)
        # The 404 stands even if the outbox can't note it, and an operator who names the record overrules it.
        elif call.status == 404 and not write.content and self._notes_every_404:
            self.truth.not_found(write.old_id, asked_at=call.began)

    async def _post(self):
        await self._call(self._new_write())

    async def _change(self, method):
        """Mostly of a record that is served. But a caller may also remember one that is lost."""
        ids = sorted(self.truth.live if self.weather.random() < 0.7 else self.truth.rows)
        if ids:
            content = f"v{next(self._numbers)}" if method == "PUT" else None
            await self._call(self._change_of(self.weather.choice(ids), content))

    def _bypass(self, write):
        call = Call("outsider", write, self._time(), is_retry=False)
        request = Request(write.method, write.target, {"Host": "localhost", **call.headers}, call.body)
        self.upstream.write(request, None)

    async def _write_directly(self):
        self._bypass(self._new_write())

    async def _delete_directly(self):
        if self.truth.live:
            self._bypass(self._change_of(self.weather.choice(sorted(self.truth.live)), None))

    # Recovery

    @contextmanager
    def checking(self, name, store):
        self.weather.struck[store] += 1
        name = f"{name} ({next(self._numbers)}, {store})"
        self._note(f"{name} begins")
        # Whether or not its caller has waited for that.
        confirmed = (
            "SELECT iif(operation = 'remove', NULL, memory_id), target_id FROM entries WHERE state = ?"
        )
        for ids in self.life.disk.connection.execute(confirmed, ["confirmed"]).fetchall():
            self.truth.confirmed(*ids)
        in_doubt = """SELECT body FROM entries JOIN requests ON entry_id = id
            WHERE state IN ('unknown', 'posted', 'pending') AND operation = 'create' AND origin != 'verify'"""
        for (body,) in self.life.disk.connection.execute(in_doubt).fetchall():
            self.truth.reopened(re.search(rb'"(v\d+)"', body)[1].decode())
        check = self.truth.begin(name, has_store=store != NONE)
        _CHECK.set((check, store))
        try:
            yield check
        finally:
            self.truth.abandon(check)
            self._note(f"{name} ends")

    def ask_status(self):
        if self.truth.noticed() and not self.life.is_over:
            problems = diagnose(self.life.disk.edits, self.path, running=True, live=Live()).problems
            self.truth.events["status during a loss"] += 1
            if _NOT_OK.isdisjoint(each.code for each in problems):
                self.truth.said_ok()

    def _given(self, store):
        return None if store == NONE else self._brain.root

    async def _start_rounds(self):
        await self._until_up()
        weather, store = self.weather, self.weather.choice(self._stores)
        weather.struck["checks in serve"] += 1
        settings = Checking(
            interval=self._spread * 3,
            restore=weather.random() < 0.7,
            store=self._given(store),
            credential=tuple(self._credential.items()),
        )
        self._rounds = _Rounds(self, store)
        await self._rounds.configure(settings)

    async def _recover_now(self):
        weather = self.weather
        await self._until_up()
        life, runs = self.life, []
        for _ in range(1 + (weather.random() < 0.6 and weather.strikes("two recoveries at once"))):
            if life.is_over:
                break
            apply = weather.random() < 0.75
            scope = Scope(
                named=self._truly_lost() if weather.random() < 0.5 else frozenset(),
                force=weather.random() < 0.5 and weather.strikes("--force"),
                copy=apply,
            )
            runs.append(life.run(self._recover(weather.choice(self._stores), scope, apply=apply)))
            await asyncio.sleep(weather.expovariate(10))
        await asyncio.wait(runs)

    def _truly_lost(self):
        """The unclear records that an operator would be right to name."""
        unclear = self.life.disk.connection.execute(
            "SELECT id, memory_id FROM records WHERE verdict = 'unclear'"
        )
        named = frozenset(row for row, each in unclear if not self.truth.value_of(each).is_unwanted)
        return named if named and self.weather.strikes("named records") else frozenset()

    async def _recover(self, store, scope, *, apply):
        """As the command does it, but on the proxy's own connection to the outbox."""
        life, credential = self.life, tuple(self._credential.items())
        client = Client(self.upstream, life, self.weather, self.history, timeout=120, now=self.now)

        async def get(target, max_bytes):
            return await client.request("GET", target, credential, max_bytes=max_bytes)

        source = NamespaceAccess(get, credential, self._given(store))
        pace = Pace(batch=self.weather.choice([2, 5000]))
        checker = Checker(life.outbox, lambda _: source, pace, lambda _: life.step(), self.now)
        engine = life.engine
        recovery = Recovery(checker, lambda _: Rewriter(engine.opened, 3, 20, credential))
        flags = {"--apply": apply, "--force": scope.force, "-n": scope.namespaces, "NAMES": scope.named}
        name = " ".join(["recover", *(flag for flag, is_given in flags.items() if is_given)])
        with self.checking(name, store) as check:
            report = make_report(await recovery.run(scope, apply=apply))
            life.check()
            self._note_report(check, report)
            self.truth.finish(
                check,
                read=set(NAMESPACES) - {each["namespace"] for each in report["unverified"]},
                is_verified=report["verdict"] == "VERIFIED",
                covers_all=store != NONE and scope.copy and report["covered"] == report["records"],
            )
            self.ask_status()
        return check, report

    async def _end(self):
        self.weather.clear()
        self._note("the faults stop")
        await self._until_up()
        await asyncio.sleep(0.2)
        if self._rounds:
            await self._rounds.stop()
        await self._drain()
        last = partial(self._recover, WRITABLE, apply=True)
        check, report = await self.life.run(last(Scope(copy=True)))
        if any(each["namespace"] in self.truth.were_gone for each in report["lost"]):
            self.truth.excused[NAMESPACE_GONE] += 1
            check, report = await self.life.run(last(Scope(tuple(sorted(set(NAMESPACES))), copy=True)))
        self.truth.at_the_end(check, report)
        self.truth.events[f"{report['verdict']} at the end"] += 1

    async def _drain(self):
        for second in range(_CALM):
            counts = self.life.disk.edits.counts()
            if not (self.upstream.unhandled or any(counts[state] for state in OPEN)):
                return
            # A namespace whose last record was deleted directly looks unreadable until its next write.
            for folder in sorted(self._brain.root.iterdir()) if second == 10 else ():
                if not self._brain.records(folder.name):
                    self._bypass(
                        Write("/next", f"next in {folder.name}", folder.name, headers=self._credential)
                    )
            await asyncio.sleep(1)
        self.defects.append("an entry stays open")

    # For a reader of a replay

    def _note(self, text):
        self._notes.append((self._time(), text))

    def _note_report(self, check, report):
        self._note(f"{check.name} says {report['verdict']}")
        for section in ("lost", "came_back", "unclear", "restored", "written_off", "unverified"):
            for each in report[section]:
                self._note(f"  {section}: {each.get('memory_id', each['namespace'])}, {each['cause']}")

    def story(self):
        history, lines = self.history, []
        for call in history.calls.values():
            write = call.write
            who = "recovery" if isinstance(write, _Rewrite) else "a caller"
            what = " ".join(filter(None, (write.name, *write.place, write.old_id, write.content)))
            lines.append((call.began, f"{call.tag}: {who} sends {what}"))
            if call.status:
                lines.append((call.ended, f"{call.tag} gets {call.status}, entry {call.entry_id}"))
        for line in history.lines:
            what = f"writes {line.content} under {' '.join(line.place)} as" if line.content else "removes"
            lines.append((line.at, f"{line.send.tag if line.send else 'an outsider'} {what} {line.id}"))
        lines += [(at, f"a look for {place}") for place, times in history.looks.items() for at in times]
        told = sorted(lines + self._notes, key=lambda line: line[0])
        return [self._brain.generation, *(f"{at:11.6f} {text}" for at, text in told)]
