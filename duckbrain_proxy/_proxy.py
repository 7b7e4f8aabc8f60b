"""The API's operations. Each checks its arguments, calls what the command calls, and types the result."""

import asyncio
import json
import os
import secrets
import shlex
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import AbstractAsyncContextManager, contextmanager, suppress
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Literal

from duckbrain_proxy._errors import (
    EntryUnchanged,
    NoSuchEntry,
    OutboxUnavailable,
    WriteRefused,
    WriteUnconfirmed,
)
from duckbrain_proxy._results import Check, Entry, Finding, Record, State, Status, T, made_from
from duckbrain_proxy._thread import EngineThread, Threads, using_outbox
from outbox import entry as stored
from outbox.entry import Code, states_named
from outbox.files import OutboxError, has_server, stopped_holder, ways_out
from outbox.reader import read_only
from outbox.rows import Filter
from outbox.store import Database
from proxy import inputs
from proxy.duckbrain.address import Address, WrongUpstream
from proxy.duckbrain.rpc import as_body
from proxy.duckbrain.write import JSON_TYPE, MAX_NESTING, write_target
from proxy.engine import actions
from proxy.engine.engine import Engine, open_engine
from proxy.engine.interface import Outcome, Refused, WriteOptions, served_with
from proxy.health.report import describe, read_status
from proxy.logs import as_library
from proxy.reconcile.misfiled import vet_alone
from proxy.reconcile.project import Filling
from proxy.reconcile.report import make_report
from proxy.session import reconcile_fleet
from proxy.settings import Access, Config, load, outbox_secret
from proxy.tasks import monotonic
from proxy.text import printable

AnyPath = str | os.PathLike[str]


def open_proxy(
    *,
    outbox: AnyPath | None = None,
    upstream: str | None = None,
    api_key: str | None = None,
    upstream_host: str | None = None,
) -> AbstractAsyncContextManager["Proxy"]:
    """Open the outbox, or make it. Until the block ends, deliver its entries whenever no `serve` does.

    What is not given is as the commands have it: from the variables, the config file or the outbox.
    `upstream` is DuckBrain's URL. Raises `OutboxUnavailable`.
    """
    return _Opening(outbox, upstream, api_key, upstream_host)


@dataclass(repr=False)
class _Opening:
    """No generator, since Python would close one that the program has dropped, and the `Proxy` with it."""

    outbox: AnyPath | None
    upstream: str | None
    api_key: str | None
    upstream_host: str | None

    async def __aenter__(self) -> "Proxy":
        given = {
            "outbox": None if self.outbox is None else _path("outbox", self.outbox),
            "upstream": _optional(inputs.ADDRESS, "upstream", self.upstream),
            "upstream_host": _optional(inputs.HOST, "upstream_host", self.upstream_host),
        }
        with _translated():
            config = load({name: value for name, value in given.items() if value}, "outbox")
            key = None if self.api_key is None else _credential(self.api_key)
            path, credential = config["outbox"].absolute(), key or config.credential()
            options = WriteOptions(credential=credential, vet=vet_alone(config.watches(with_keys=False)))
            upstream = config.fixed_upstream(config.served())
            self._engine = EngineThread(
                open_engine(path, upstream, upstream_host=config["upstream_host"], secret=outbox_secret())
            )
            try:
                await self._engine.wait_until_open()
            except BaseException:
                await self._engine.close()
                raise
        return Proxy(self._engine, path, config, options, has_own_key=bool(key))

    async def __aexit__(self, *_: object) -> None:
        with _translated():
            await self._engine.close()


def write(
    *,
    namespace: str,
    key: str,
    content: str,
    domain: str = "event",
    attributes: Mapping[str, Any] | None = None,
    idempotency_key: str | None = None,
    if_absent: bool = False,
    wait: float | None = None,
    outbox: AnyPath | None = None,
    upstream: str | None = None,
    api_key: str | None = None,
    upstream_host: str | None = None,
) -> Record:
    """Write a memory, and block until it has been read back. It raises what `Proxy.write` does.

    The last four arguments are those of `open_proxy`. Any thread may call it, also one that runs an event
    loop. Nothing is left open or running afterwards.
    """
    has_left: Future[None] = Future()

    async def run() -> Record:
        async with open_proxy(
            outbox=outbox, upstream=upstream, api_key=api_key, upstream_host=upstream_host
        ) as proxy:
            writing = asyncio.create_task(
                proxy.write(
                    namespace=namespace,
                    key=key,
                    content=content,
                    domain=domain,
                    attributes=attributes,
                    idempotency_key=idempotency_key,
                    if_absent=if_absent,
                    wait=wait,
                )
            )
            asyncio.wrap_future(has_left).add_done_callback(lambda _: writing.cancel())
            return await writing

    # On a thread of its own, as this one may have a running loop already.
    with Threads(1, "duckbrain_proxy") as thread:
        try:
            return thread.submit(lambda: asyncio.run(run())).result()
        finally:
            has_left.cancel()  # or Ctrl-C would have to wait for the deadline


class Proxy:
    """Made by `open_proxy`. Its methods can run side by side, and each can raise `OutboxUnavailable`."""

    def __init__(
        self, engine: EngineThread, path: Path, config: Config, options: WriteOptions, *, has_own_key: bool
    ) -> None:
        self._engine = engine
        self._path = path
        self._config = config
        self._options = options
        self._credential = options.credential
        self._has_own_key = has_own_key

    async def write(
        self,
        *,
        namespace: str,
        key: str,
        content: str,
        domain: str = "event",
        attributes: Mapping[str, Any] | None = None,
        idempotency_key: str | None = None,
        if_absent: bool = False,
        wait: float | None = None,
    ) -> Record:
        """Record a memory, have it sent, and read it back. Raises `WriteRefused` or `WriteUnconfirmed`.

        `wait` is in seconds, and by default the proxy's deadline. Once recorded, the write stays in the
        outbox until it is delivered, even if this call is cancelled.
        """
        target = write_target(_text(inputs.NAMESPACE, "namespace", namespace))
        members: dict[str, object] = {"key": key, "domain": domain, "content": content}
        if attributes is not None:
            members["attributes"] = dict(_of_type(Mapping, "attributes", attributes))
        try:
            body = as_body(members)
        except RecursionError:
            raise ValueError(f"attributes: they are nested over {MAX_NESTING} levels deep") from None
        if wait is not None and not 0 < wait < 1e10:
            raise ValueError("wait: give a number of seconds, more than zero and less than 300 years")
        call_id = secrets.token_hex(16)
        options = replace(
            self._options,
            call_id=call_id,
            idempotency_key=_optional(inputs.TOKEN, "idempotency_key", idempotency_key),
            if_absent=_of_type(bool, "if_absent", if_absent),
            is_patient=wait is not None,
        )

        async def submit(engine: Engine) -> Record:
            request, deadline = stored.Request(target, (JSON_TYPE,), body), wait and monotonic() + float(wait)
            async with engine.submit(request, options, deadline) as outcome:
                return await self._record(outcome, engine)

        with _translated():
            try:
                record = await self._engine.call(submit)
            except Refused as refusal:
                if refusal.entry is None:
                    message = f"the proxy refused the write, and has not kept it: {printable(str(refusal))}"
                    raise WriteRefused(message, status=refusal.status) from None
                entry = _entry(refusal.entry)
                raise WriteRefused(_standing(entry), entry=entry, status=refusal.status) from None
            self._engine.heard(call_id)
        return record

    async def _record(self, outcome: Outcome, engine: Engine) -> Record:
        written, entry = outcome.entry, _entry(outcome.entry)
        if entry.state == "confirmed" and written.memory_id:
            return Record(
                id=written.memory_id,
                namespace=written.namespace,
                key=written.key,
                entry=entry,
                warning=outcome.warning,
            )
        if entry.state == "rejected":
            unanswered = 412 if entry.cause_code == Code.KEY_TAKEN else None
            status = outcome.answer.status if outcome.answer else unanswered
            raise WriteRefused(_standing(entry), entry=entry, status=status)
        outlook = await asyncio.to_thread(
            self._what_delivers, entry, engine.client.address if engine.client else None
        )
        raise WriteUnconfirmed(printable(f"{_standing(entry)}. {outlook}"), entry=entry)

    def _what_delivers(self, entry: Entry, upstream: Address | None) -> str:
        """A script usually ends after this error, so only a `serve` that is at work counts."""
        is_running, is_paused, stopped = False, False, None
        with suppress(OutboxError), read_only(self._path) as queries:
            is_paused, stopped = queries.is_paused(), stopped_holder(self._path)
            is_running = has_server(self._path)
        if entry.state == "discarded":
            return "It will not be delivered."
        if entry.cause_code == Code.OUTBOX_FAILED:
            return f"Its delivery needs the outbox; {self._command('status')} says what is wrong with that."
        if stopped:
            return f"Nothing is delivered while process {stopped} is stopped; {ways_out(stopped)}."
        steps = [self._command("outbox", "retry", str(entry.id))] * (entry.state == "parked")
        steps += [self._command("outbox", "resume")] * is_paused
        usual = None if self._config.left_out else replace(self._config, flags={})["upstream"]
        elsewhere = ["--upstream", str(upstream)] if upstream and upstream != usual else []
        steps += [self._command("serve", last=elsewhere)] * (not is_running)
        if not steps:
            return "`serve` is running, so its delivery goes on."
        meanwhile = (
            "" if is_running else "No `serve` is running, so nothing sends it once this program ends. "
        )
        return f"{meanwhile}It waits in the outbox until you run {' and '.join(steps)}."

    def _command(self, *words: str, last: Sequence[str] = ()) -> str:
        return f"`{shlex.join(['duckbrain-proxy', *words, *self._config.flags_to_repeat('outbox'), *last])}`"

    async def status(self) -> Status:
        """Whether all is well, as `duckbrain-proxy status` judges it."""

        def read() -> Mapping[str, Any]:
            with read_only(self._path) as queries:
                config = self._config.path
                return _plain(
                    read_status(queries, self._path, config)[1] | {"config": config and str(config)}
                )

        with _translated():
            report = await asyncio.to_thread(read)
        return made_from(
            Status, report, findings=tuple(made_from(Finding, each) for each in report["findings"])
        )

    async def entries(
        self,
        *,
        state: State | Literal["open"] | Sequence[State | Literal["open"]] = (),
        namespace: str | None = None,
        key_prefix: str | None = None,
        limit: int | None = None,
    ) -> list[Entry]:
        """The entries that match, oldest first. With `limit`, only the newest so many."""
        wanted = Filter(
            states_named([state] if isinstance(state, str) else state),
            _optional(inputs.TEXT, "namespace", namespace),
            _optional(inputs.TEXT, "key_prefix", key_prefix),
        )
        most = None if limit is None else _parsed(inputs.COUNT, "limit", limit)

        def read() -> list[Entry]:
            with read_only(self._path) as queries:
                if most is None:
                    return list(map(_entry, queries.matching(wanted)))
                return list(map(_entry, queries.among(queries.newest_ids(wanted, most), wanted)))

        with _translated():
            return await asyncio.to_thread(read)

    async def retry(self, *, entry_id: int, force: bool = False, api_key: str | None = None) -> Entry:
        """Put an entry back on its way, without waiting for it. Raises `NoSuchEntry` or `EntryUnchanged`.

        `force` sends without proof of absence, or over a later write. `api_key` replaces the entry's key.
        """
        _of_type(bool, "force", force)

        def action(database: Database, entry: stored.Entry) -> actions.Action:
            credential = () if api_key is None else _credential(api_key)
            # A rejected entry's credential is erased. Ours must not take the place of another caller's.
            is_erased = entry.state == "rejected" and not credential
            if is_erased and entry.credential_id == database.sealer.identify(self._credential):
                credential = self._credential
            policy = served_with(database.edits).policy
            return actions.retry(
                database, force=force, credential=credential, max_body=policy.max_body, guard=policy.guard
            )

        return await self._apply(entry_id, action)

    async def discard(self, *, entry_id: int, reason: str) -> Entry:
        """Give up an open or parked entry. Its body is kept. Raises `NoSuchEntry` or `EntryUnchanged`."""
        action = actions.discard(_text(inputs.TEXT, "reason", reason))
        return await self._apply(entry_id, lambda *_: action)

    async def _apply(
        self, entry_id: int, action_for: Callable[[Database, stored.Entry], actions.Action]
    ) -> Entry:
        entry_id = _parsed(inputs.ENTRY_ID, "entry_id", entry_id)

        def apply() -> Entry:
            with actions.editing(self._path, secret=outbox_secret()) as database:
                if entry := database.edits.entry(entry_id):
                    action = action_for(database, entry)
                    changed, left = actions.apply(database, action, ids=[entry_id])
                    if changed:
                        return _entry(changed[0])
                    why = left[0][1].replace("--api-key-file", "api_key").replace("--force", "force=True")
                    raise EntryUnchanged(
                        f"entry {entry_id} was not {action.past}: {printable(why)}",
                        entry=_entry(database.edits.entry(entry_id) or entry),
                    )
            raise NoSuchEntry(f"the outbox {self._path} has no entry {entry_id}", entry_id=entry_id)

        with _translated():
            return await asyncio.to_thread(apply)

    async def check(
        self,
        *,
        namespace: str,
        events: AnyPath | None = None,
        store: AnyPath | None = None,
        key_template: str | None = None,
        accept: Sequence[str] = (),
        ignore_prefix: Sequence[str] = (),
        key_prefix: str | None = None,
        timezone: str | None = None,
        from_tick: int | None = None,
        ticks: str | None = None,
        strict: bool = False,
    ) -> Check:
        """Whether every tick of the ledger `events` has its narration, as `duckbrain-proxy check` judges it.

        The arguments are that command's flags, and `key_prefix` stands for `--match time` too. What is not
        given comes from the namespace's project in the config file.
        """
        _of_type(bool, "strict", strict)
        templates = [accept] if isinstance(accept, str) else accept
        ignored = [ignore_prefix] if isinstance(ignore_prefix, str) else ignore_prefix
        settings = {
            "namespace": _text(inputs.NAMESPACE, "namespace", namespace),
            "events": None if events is None else _path("events", events),
            "store": None if store is None else _path("store", store),
            "key_template": _optional(inputs.TEMPLATE, "key_template", key_template),
            "accept": tuple(_text(inputs.ACCEPTED, "accept", each) for each in templates),
            "ignore_prefix": tuple(_text(inputs.PREFIX, "ignore_prefix", each) for each in ignored),
            "match": None if key_prefix is None else "time",
            "key_prefix": _optional(inputs.PREFIX, "key_prefix", key_prefix),
            "timezone": _optional(inputs.ZONE, "timezone", timezone),
            "from_tick": None if from_tick is None else _parsed(inputs.COUNT, "from_tick", from_tick),
            "ticks": _optional(inputs.TICKS, "ticks", ticks),
        }
        given = {name: value for name, value in settings.items() if value}
        config = replace(self._config, flags={**self._config.flags, **given})
        (project, credential), *others = config.chosen_projects(with_keys=not self._has_own_key)
        if others:
            raise ValueError("several projects share that namespace; choose one by its `events`")

        async def reach(engine: Engine) -> Access:
            await engine.refresh()
            served, client = await engine.outbox.read(served_with), engine.client
            assert client
            host = config["upstream_host"] or served.upstream_host
            return Access(client.address, self._path, served.policy, host)

        with _translated():
            access, key = await self._engine.call(reach), credential or self._credential
            filling = Filling(max_body=access.policy.max_body)
            [run] = await reconcile_fleet([(project, key)], access, filling, apply=False)
        report = make_report(run, flags=("--outbox", str(self._path)), strict=strict or config["strict"])
        return made_from(Check, _plain(report))


@contextmanager
def _translated() -> Iterator[None]:
    """Around all that calls the proxy's own code: its log and its errors become a library's."""
    try:
        with using_outbox(), as_library():
            yield
    except WrongUpstream as error:
        raise OutboxUnavailable(str(error).rpartition("; ")[0]) from None  # its advice is for a command
    except OutboxError as error:
        raise OutboxUnavailable(str(error)) from error


def _parsed(kind: inputs.Kind, name: str, value: object) -> Any:
    try:
        return kind.parse(str(value))
    except ValueError as error:
        raise ValueError(f"{name}: {error}") from None


def _of_type(kind: type, name: str, value: T) -> T:
    """Or None would be taken for the word, and "no" for true."""
    if not isinstance(value, kind):
        raise TypeError(f"{name} must be a {kind.__name__}, not {type(value).__name__}")
    return value


def _text(kind: inputs.Kind, name: str, value: object) -> Any:
    return _parsed(kind, name, _of_type(str, name, value))


def _optional(kind: inputs.Kind, name: str, value: object) -> Any:
    return None if value is None else _text(kind, name, value)


def _credential(api_key: str) -> stored.Headers:
    return inputs.credential(_of_type(str, "api_key", api_key), "api_key")


def _path(name: str, value: AnyPath) -> Path:
    """Absolute, since the program may change its folder, and `-` must not read its standard input."""
    return Path(_text(inputs.PATH, name, os.fspath(value))).absolute()


def _plain(report: Mapping[str, object]) -> Mapping[str, Any]:
    """Without the proxy's own enums and tuples."""
    return dict(json.loads(json.dumps(report)))


def _entry(entry: stored.Entry) -> Entry:
    return made_from(
        Entry,
        _plain(describe(entry)),
        created_at=datetime.fromtimestamp(entry.created_at, UTC),
        updated_at=datetime.fromtimestamp(entry.updated_at, UTC),
    )


def _standing(entry: Entry) -> str:
    how = "recorded but not confirmed" if entry.is_open else entry.state
    return printable(f"entry {entry.id} is {how}: {entry.cause}")
