"""`doctor`: checks a set-up, and gives a fix for whatever is wrong with it.

It looks where the diagnosis can't: at what answers at `--api`, at DuckBrain's files, at the ledgers, and at
the place where the outbox lies (`disk.py`). What the outbox itself knows, it takes from the diagnosis.

What always holds:

- It changes nothing: it only reads from DuckBrain, and never makes or writes an outbox.
- It sends the API key only to a server that has answered as DuckBrain does.
- It repeats no error text of DuckBrain's, since that can quote a record or a key.
- A check that can't be made is skipped or is a fault, and never passes.
"""

import asyncio
import os
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import aclosing, suppress
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote

from outbox.entry import UNFINISHED, Code, Headers
from outbox.files import OutboxError, beside, has_leader, has_server, noted_damage
from outbox.queries import Queries
from outbox.reader import NoOutbox, read_only
from outbox.retention import Bounds, remembered
from proxy.duckbrain.address import Address, is_same_server, outbox_identity
from proxy.duckbrain.client import Client
from proxy.duckbrain.damage import Damage, Examined, Harm, examine
from proxy.duckbrain.files import namespaces_in, root_of
from proxy.duckbrain.inference import Misfit
from proxy.duckbrain.reads import ReadFailed, Reads, Unreadable
from proxy.duckbrain.replies import NoReply, Reply, TooLarge
from proxy.duckbrain.write import DEFAULT_NAMESPACE
from proxy.engine.api import Api
from proxy.health.diagnosis import diagnose
from proxy.health.disk import GIVE_STORE, NO_STORE, check_disk
from proxy.health.findings import Commands, FindingCode, Invocation, Protection, turned_off
from proxy.health.notify import Notification, Undelivered, targets_of
from proxy.health.report import CheckResult, CheckStatus, fault, ok, skipped, warning
from proxy.logs import as_library
from proxy.reconcile.ledger import LedgerError, read_ledger
from proxy.reconcile.project import Project
from proxy.recovery.evidence import Stores, holds
from proxy.tasks import RetryLater
from proxy.text import Counted, count_of, timestamp, well_formed


class SetUp(NamedTuple):
    api: Address
    upstream_host: str | None
    # Seconds for one request.
    timeout: float
    outbox: Path
    projects: Sequence[tuple[Project, Headers]]
    api_key_files: Iterable[Path]
    # The store and the key for every other namespace, if those are to be checked too.
    others: tuple[Project, Headers] | None = None


class Checkup(NamedTuple):
    # In the order in which they are shown.
    findings: list[CheckResult]
    generation: str | None
    through_proxy: bool | None


def run_checks(set_up: SetUp, progress: Callable[[str], None]) -> Checkup:
    with as_library():  # a failed read is a result here, and no line of a log
        server, visits = asyncio.run(_visit_all(set_up, progress))
    progress("checking the outbox")
    outbox = _check_outbox(set_up, server, [each.project.namespace for each in visits])
    own_commands = Commands(set_up.outbox, str(set_up.api), Invocation(upstream_host=set_up.upstream_host))

    results: list[CheckResult] = []
    for visit in visits:
        name, recover = visit.project.namespace, _recover_for(visit.project, outbox.commands or own_commands)
        store = _check_store(visit, recover, is_november=server.is_november, progress=progress)
        found = visit.results["namespace"]
        is_gone = visit.serves in (_Serves.MISSING, _Serves.NOTHING) and name in outbox.written_to
        if is_gone and found.status is not CheckStatus.FAULT:
            fix = f"Check that DuckBrain was started in its usual folder. If it was, run {recover()}."
            visit.note(fault("namespace", f"{found.what}, yet writes to it were confirmed", fix))
        progress("reading the ledger")
        if "server" in visit.results:
            own = [*(visit.results[check] for check in _OF_DUCKBRAIN), *store, *_check_ledger(visit.project)]
        else:  # one of perhaps hundreds
            own = [
                visit.results["namespace"],
                *(each for each in store if each.status is not CheckStatus.SKIPPED),
            ]
        results += (each._replace(namespace=name) for each in own)

    stores = (root_of(each.project.store) for each in visits if each.project.store)
    results += outbox.results
    results += check_disk(set_up.outbox, set_up.api_key_files, stores, may_grow_by=outbox.may_grow_by)
    return Checkup(
        results, {True: "november", False: "august", None: None}[server.is_november], server.is_proxy
    )


def check_targets(urls: Sequence[str]) -> list[CheckResult]:
    """Sends a trial message to each. Raises `ValueError` for a URL that nothing can be sent to."""
    summary, cause = "this is a trial message", "someone ran doctor --notify-test"
    trial = Notification("test", "test", summary, cause, "Nothing is wrong.", timestamp(time.time()))
    results = []
    for target in targets_of(urls):
        try:
            asyncio.run(target.send(trial))
            results.append(ok("notify", f"{target.name} took a trial message"))
        except Undelivered as error:
            fix = "Check the URL, and the service behind it."
            results.append(fault("notify", f"{target.name} took no message: {error}", fix))
    return results


def _recover_for(project: Project, commands: Commands) -> Callable[..., str]:
    """Spells `recover`, with any further flags, for the very DuckBrain and store that were checked."""
    served = commands.served._replace(store=str(project.store.absolute()) if project.store else None)
    name, spell = project.namespace, commands._replace(served=served)
    return lambda *flags: spell("recover", "-n", name, *flags, namespace=name)


# What answers at `--api`

_OF_DUCKBRAIN = ("server", "host", "key", "generation", "namespace", "rate-limit")
_LARGEST_REPLY = 16 * 2**20
_RIGHT_PORT = (
    "Check the port in --api: DuckBrain's is 3000 by default, and the proxy's 8765. "
    "`ss -ltnp` lists the ports in use."
)
_RAISE_LIMIT = (
    "Raise DuckBrain's --rate-limit, or have the callers write less often. "
    "The proxy delivers later the writes that the limit holds back."
)
_SEE_LOG = "DuckBrain's log has the cause."


class _Serves(Enum):
    """What DuckBrain shows of a namespace."""

    RECORDS = auto()
    NOTHING = auto()
    # Nothing, since callers have deleted every record through the proxy.
    EMPTIED = auto()
    MISSING = auto()
    UNREADABLE = auto()


class _Failed(Exception):
    """A fault that leaves a namespace's remaining checks without an answer."""

    def __init__(self, check: str, what: str, fix: str) -> None:
        self.check, self.what, self.fix = check, what, fix


@dataclass
class _Visit:
    """What DuckBrain has answered about one namespace."""

    project: Project
    # By check.
    results: dict[str, CheckResult] = field(default_factory=dict)
    serves: _Serves | None = None
    # The ids of the records that were listed.
    ids: set[str] = field(default_factory=set)
    failure: _Failed | None = None

    def note(self, result: CheckResult) -> None:
        self.results[result.check] = result

    @property
    def ends_the_round(self) -> bool:
        """Whether asking about any other namespace would fail in the same way."""
        return self.failure is not None and self.failure.check not in ("key", "namespace")


class _Server:
    """Whatever answers at `--api`. What has yet to be found out about it is None."""

    def __init__(self, client: Client, set_up: SetUp) -> None:
        self.is_proxy: bool | None = None
        self.is_november: bool | None = None
        # Which outbox the proxy serves.
        self.outbox_id: str | None = None
        self.last_reply = Reply(0, (), b"")
        self._client = client
        self._set_up = set_up
        self._api_for = cache(partial(Api, client, patience=set_up.timeout))
        # Set once it has answered as DuckBrain does.
        self._name: str | None = None
        self._asks_for_key = False
        # A server that is stuck would cost a whole time-out for each project.
        self._unreachable: _Failed | None = None

    async def visit(self, project: Project, credential: Headers) -> _Visit:
        """With a result for each of `_OF_DUCKBRAIN`."""
        visit = _Visit(project)
        try:
            await self._ask(visit, credential)
        except _Failed as failed:
            visit.failure = failed
            visit.note(fault(failed.check, failed.what, failed.fix))
            for check in _OF_DUCKBRAIN:
                visit.results.setdefault(check, skipped(check, f"the {failed.check} check failed"))
            if failed.check in ("server", "host"):
                self._unreachable = failed
        return visit

    async def visit_briefly(self, project: Project, credential: Headers) -> _Visit:
        """For a namespace that nobody has named. Its only result is that of `namespace`."""
        visit = await self.visit(project, credential)
        result, reply = visit.results["namespace"], self.last_reply
        if failed := visit.failure:
            # The key may be meant for other namespaces.
            level = warning if failed.check == "key" else fault
            result = level("namespace", f"it can't be checked: {failed.what}", failed.fix)
        elif reply.is_limit_half_used and (limit := reply.number("x-ratelimit-limit")):
            await asyncio.sleep(min(2 * 60 / limit, self._set_up.timeout))
        visit.results = {"namespace": result}
        return visit

    def reads(self, namespace: str, credential: Headers) -> Reads:
        """They send the key, so only once a visit has shown that this is DuckBrain."""
        return self._api_for(credential).reads(namespace)

    async def _ask(self, visit: _Visit, credential: Headers) -> None:
        if self._unreachable:
            raise self._unreachable
        listing = f"/api/memories?namespace={quote(visit.project.namespace, safe='')}&historical=true&limit="
        self._name = self._name or await self._identify(f"{listing}1")
        visit.note(ok("server", f"{self._name} is DuckBrain"))
        visit.note(ok("host", "the Host header is accepted"))
        reply = await self._get("namespace", f"{listing}1", credential)
        _check_key(reply, credential)
        key = "the key is accepted for reading" if self._asks_for_key else "DuckBrain asks for no key"
        visit.note(ok("key", key))
        was_throttled = any(self._api_for(each).was_throttled for each in ((), credential))
        visit.note(_check_rate_limit(reply, was_throttled=was_throttled))
        if _is_listing(reply):
            self.is_november = reply.member("memories") is not None
        elif reply.lacks_namespace:
            self.is_november = reply.status == 404
        elif self.is_november is None:
            # Both check the limit before they touch the namespace, and differ in how they refuse it.
            refusal = await self._get("generation", f"{listing}none", credential)
            self.is_november = {400: True, 500: False}.get(refusal.status)
        if self.is_november is None:
            visit.note(skipped("generation", "DuckBrain's answers don't show which version it is"))
        else:
            visit.note(ok("generation", "November" if self.is_november else "August"))
        visit.serves, result = await self._read_namespace(visit, reply, credential)
        visit.note(result)

    async def _identify(self, listing: str) -> str:
        """Asks without a key. Gives what to call it, if it is DuckBrain."""
        own = await self._get("server", "/_proxy/health")
        address = self._client.address
        name = f"the server at {address}"
        if own.text("service") == "duckbrain-proxy":
            self.is_proxy, name = True, f"the upstream of the proxy at {address}"
            if own.status != 200:
                raise _Failed("server", f"the proxy at {address} has stopped delivering", "Restart it.")
            self.outbox_id = (await self._get("server", "/_proxy/outbox")).text("id") or None
        # Whether it calls itself healthy means nothing, and many servers have such a route.
        health = await self._get("server", "/health")
        is_alike = health.text("status") in ("healthy", "degraded")
        reply = await self._get("server", listing) if is_alike else health
        is_refusal = reply.lacks_namespace or (reply.status in (401, 403, 500) and reply.text("error"))
        if not (is_alike and (_is_listing(reply) or is_refusal)):
            route = "/api/memories" if is_alike else "/health"
            fix = "Correct the proxy's upstream setting." if self.is_proxy else _RIGHT_PORT
            what = f"{name} is not DuckBrain: its answer to {route} ({reply.status}) is another server's"
            raise _Failed("server", what, fix)
        self.is_proxy, self._asks_for_key = bool(self.is_proxy), reply.status in (401, 403)
        return name

    async def _read_namespace(
        self, visit: _Visit, reply: Reply, credential: Headers
    ) -> tuple[_Serves | None, CheckResult]:
        namespace = visit.project.namespace
        name, for_the_cause = f"namespace {namespace!r}", f"To see the cause, {GIVE_STORE}."
        if reply.lacks_namespace:
            fix = "Check its spelling. If it is new, the first write makes it."
            return _Serves.MISSING, warning("namespace", f"{name} does not exist", fix)
        if reply.status == 500:
            what = f"{name} is unreadable in DuckBrain: reads get 500, as with a corrupt manifest"
            return _Serves.UNREADABLE, fault("namespace", what, for_the_cause)
        if not _is_listing(reply):
            return None, fault("namespace", f"DuckBrain answered a listing with {reply.status}", _SEE_LOG)
        if items := reply.member("items"):
            visit.ids = {str(each.get("id")) for each in items if isinstance(each, dict)}
            return _Serves.RECORDS, ok("namespace", f"{name} is readable")

        async def was_emptied(keys: list[str]) -> bool:
            with suppress(OutboxError), read_only(self._set_up.outbox) as queries:
                return queries.audit.saw_emptied(namespace, keys)
            return False

        reads = Reads(
            lambda target, _: self._get("namespace", target, credential), namespace, emptied=was_emptied
        )
        try:
            await reads.check_readable()
            if await reads.was_emptied(await reads.keys()):
                return _Serves.EMPTIED, ok("namespace", f"callers have emptied {name}")
        except Unreadable as error:
            return _Serves.UNREADABLE, fault("namespace", str(error), for_the_cause)
        except ReadFailed as error:
            return None, fault("namespace", f"DuckBrain answered a read with {error.status}", _SEE_LOG)
        what = f"{name} serves no record: it is empty, or has lost its manifest"
        return _Serves.NOTHING, warning("namespace", what, f"To see which, {GIVE_STORE}.")

    async def _get(self, check: str, target: str, credential: Headers = ()) -> Reply:
        """A read for `check`. Raises `_Failed` unless it got as far as the server's routes."""
        try:
            reply = self.last_reply = await self._api_for(credential).get(target, _LARGEST_REPLY)
        except RetryLater:
            raise _Failed("rate-limit", "the rate limit is used up: reads get 429", _RAISE_LIMIT) from None
        except TooLarge:
            raise _Failed(check, "the reply is too large to be DuckBrain's", _RIGHT_PORT) from None
        except NoReply as error:
            raise _no_reply(check, error) from None
        if reply.is_loop:
            what = "the proxy's upstream is the proxy itself"
            raise _Failed("server", what, "Give the proxy DuckBrain's address in its upstream setting.")
        if self.is_proxy and reply.text("code") == "UPSTREAM_UNAVAILABLE":
            what = f"the proxy answers, but {reply.text('error')[:300]}"
            raise _Failed("server", what, "Start DuckBrain, or correct the proxy's upstream setting.")
        if reply.text("code") == "HOST_NOT_ALLOWED":
            fix = "Reach the proxy as localhost, or start it with --allowed-host and the name that you use."
            raise _Failed("host", "the proxy does not accept this Host header", fix)
        if reply.refuses_host:
            who = "Start the proxy" if self.is_proxy else "Run this command, and the proxy,"
            fix = f"{who} with --upstream-host localhost."
            raise _Failed("host", "DuckBrain does not accept the Host header", fix)
        return reply


def _no_reply(check: str, error: NoReply) -> _Failed:
    # It may not be known yet that this is DuckBrain.
    what = str(error).replace("DuckBrain at", "the server at", 1)
    if error.code == Code.UNTRUSTED:
        fix = "Name DuckBrain's certificate authority in SSL_CERT_FILE."
    elif not error.sent:
        fix = f"Start DuckBrain or the proxy, if it is down. {_RIGHT_PORT}"
    elif check == "server":
        fix = f"If this is DuckBrain, restart it, or allow a longer --timeout. {_RIGHT_PORT}"
    else:
        fix = "See DuckBrain's log. A large namespace may need a longer --timeout."
    return _Failed(check, what, fix)


def _is_listing(reply: Reply) -> bool:
    has_shape = isinstance(reply.member("items"), list) and isinstance(reply.member("hasMore"), bool)
    return reply.status == 200 and has_shape


def _check_key(reply: Reply, credential: Headers) -> None:
    where = "in --api-key-file or DUCKBRAIN_API_KEY"
    if reply.status in (401, 403) and not credential:
        raise _Failed("key", "DuckBrain asks for an API key, and none was given", f"Give one {where}.")
    if reply.status == 401:
        why = "it has expired" if reply.text("code") == "TOKEN_EXPIRED" else "it is wrong or was revoked"
        fix = f"Take a key from DuckBrain's auth.json, and give it {where}."
        raise _Failed("key", f"DuckBrain refuses the key (401): {why}", fix)
    if reply.status == 403:
        fix = "Let the key read this namespace's memories: the proxy confirms a write by reading it."
        raise _Failed("key", "DuckBrain knows the key, but does not let it read here (403)", fix)


def _check_rate_limit(reply: Reply, *, was_throttled: bool) -> CheckResult:
    limit, left = reply.number("x-ratelimit-limit"), reply.number("x-ratelimit-remaining")
    if was_throttled:
        return warning("rate-limit", "a read got 429, and had to wait for the rate limit", _RAISE_LIMIT)
    if limit is None or left is None:
        return ok("rate-limit", "DuckBrain announces no limit")
    what = f"{limit:,.0f} requests a minute, {left:,.0f} left; a write and its read-back take two"
    return warning("rate-limit", what, _RAISE_LIMIT) if left < limit / 10 else ok("rate-limit", what)


async def _visit_all(set_up: SetUp, progress: Callable[[str], None]) -> tuple[_Server, list[_Visit]]:
    """Each visit's project has its store, if one was given or could be found."""
    projects, names = list(set_up.projects), _known_here(set_up)
    other, other_key = set_up.others or projects[0]
    if not projects:  # the checks of the server need some namespace to ask about
        projects.append((other._replace(namespace=min(names, default=DEFAULT_NAMESPACE)), other_key))
    named, (first, first_key) = {project.namespace for project, _ in projects}, projects[0]
    expected = names | named
    visits: list[_Visit] = []

    def tell() -> None:
        progress(Counted(len(visits), len(projects) + len(names - named), "namespaces"))

    async with aclosing(Client(set_up.api, timeout=set_up.timeout, host=set_up.upstream_host)) as client:
        server = _Server(client, set_up)
        for project, credential in projects:
            tell()
            visits.append(await server.visit(project, credential))

        def reads(name: str) -> Reads:
            return server.reads(name, first_key if name == first.namespace else other_key)

        is_over = visits[0].ends_the_round
        stores = Stores.beside(set_up.outbox, None if is_over else reads)
        is_given = other.store and all(project.store for project, _ in projects)
        roots = [] if is_given else await stores.found(first.namespace)
        if set_up.others:
            # DuckBrain's own list lacks the namespaces that a write has made.
            registered = await stores.registered()
            names.update(registered.listed if registered else (), *map(namespaces_in, roots))
        for name in sorted(names - named):
            tell()
            project = other._replace(namespace=name)
            if is_over:  # its files can still be read
                visits.append(_Visit(project, {"namespace": skipped("namespace", "an earlier check failed")}))
            else:
                visits.append(await server.visit_briefly(project, other_key))
                is_over = visits[-1].ends_the_round or server.last_reply.status == 401

    # A folder that lacks a record that DuckBrain has just served is a stale copy.
    served = [(each.project.namespace, each.ids) for each in visits if each.ids]
    root = next((each for each in roots if all(holds(each / name, ids) for name, ids in served)), None)
    expected.update(namespaces_in(root) if root else ())
    for visit in visits:
        visit.project = visit.project._replace(store=visit.project.store or root)
    # DuckBrain lists `default` before it exists.
    return server, [
        each for each in visits if each.project.namespace in expected or each.serves is not _Serves.MISSING
    ]


def _known_here(set_up: SetUp) -> set[str]:
    """The namespaces in which the outbox expects a record, and those in the store."""
    names: set[str] = set()
    if set_up.others:
        with suppress(OutboxError), read_only(set_up.outbox) as queries:
            records = queries.records
            names.update(filter(records.newest, records.namespaces()))
        if store := set_up.others[0].store:
            with suppress(OSError):  # its own check says so
                folders = root_of(store).iterdir()
                names.update(each.name for each in folders if each.is_dir() and not each.name.startswith("."))
    return {well_formed(name) for name in names}


# DuckBrain's files, and the ledgers

_LINES_SHOWN = 10
_MANIFEST_HARMS = {Harm.NO_MANIFEST, Harm.BAD_MANIFEST, Harm.UNLISTED}
_HARMLESS = {Harm.NO_NEWLINE, Harm.PARQUET}
_WRONG_STORE = "Give --store the folder that holds this DuckBrain's namespaces/."
_WRONG_FOLDER = "Start DuckBrain in the folder that holds its namespaces/, or correct --store."


def _check_store(
    visit: _Visit, recover: Callable[..., str], *, is_november: bool | None, progress: Callable[[str], None]
) -> list[CheckResult]:
    """It also corrects the visit's `namespace` result, in the light of the files."""
    project = visit.project
    if project.store is None:
        return [skipped("store", NO_STORE)]
    try:
        folder = root_of(project.store) / project.namespace
        if not folder.is_dir():
            if visit.serves is _Serves.MISSING and project.store.is_dir():
                return [skipped("store", "it does not have the namespace either")]
            return [fault("store", f"there is no folder {folder}", _WRONG_STORE)]
        # That August serves a record proves that every record fits its columns.
        has_columns = not is_november and visit.serves is not _Serves.RECORDS
        examined = examine(folder, has_columns=has_columns, progress=progress)
    except OSError as error:
        what = f"cannot read {error.filename or project.store}: {error.strerror}"
        return [fault("store", what, "Run this as the user that DuckBrain runs as.")]
    repair = f"{recover()} shows the repair. To make it, stop DuckBrain and run {recover('--apply')}."
    visit.note(_reconsidered(visit, examined, repair))
    return list(_about_damage(examined, repair, is_november=bool(is_november))) or [
        ok("store", f"no known damage in {folder} (files read: {examined.files:,})")
    ]


def _reconsidered(visit: _Visit, examined: Examined, repair: str) -> CheckResult:
    result, name = visit.results["namespace"], f"namespace {visit.project.namespace!r}"
    is_explained = bool(examined.totals.keys() - _HARMLESS)
    if visit.serves is _Serves.MISSING:
        return fault("namespace", f"{name} does not exist in DuckBrain, but is in the store", _WRONG_FOLDER)
    if visit.serves is _Serves.NOTHING:
        if not (is_explained or examined.live_records):
            return ok("namespace", f"{name} is empty")
        what = f"{name} is unreadable in DuckBrain: it serves nothing of what is in the store"
        return fault("namespace", what, repair if is_explained else _WRONG_FOLDER)
    if visit.serves is not _Serves.UNREADABLE:
        return result
    if is_explained:
        return result._replace(fix=repair)
    if examined.tombstones and not examined.live_records:
        fix = "Write any record to it. Until then the proxy can't tell that a write is missing, or resend it."
        return warning("namespace", f"every record of {name} was deleted, so it looks unreadable", fix)
    fix = (
        "The files show no known damage. Check --store, and look for 'DuckDB query error' in DuckBrain's log."
    )
    return result._replace(fix=fix)


def _about_damage(examined: Examined, repair: str, *, is_november: bool) -> Iterator[CheckResult]:
    last: dict[Harm | Misfit, Damage] = {damage.cause: damage for damage in examined.damage}
    for damage in examined.damage:
        cause, path = damage.cause, str(examined.folder / damage.file)
        what = f"{path}{f', line {damage.line}' if damage.line else ''} {damage.what}"
        is_skipped = is_november and cause not in _HARMLESS | _MANIFEST_HARMS
        if is_skipped:
            what += "; DuckBrain skips the line"
        unlisted = examined.totals[cause] - sum(each.cause is cause for each in examined.damage)
        if unlisted and damage is last[cause]:
            what += f" (and {unlisted:,} more like it)"
        status = CheckStatus.WARNING if is_skipped or cause in _HARMLESS else CheckStatus.FAULT
        fix = repair
        if cause is Harm.PARQUET:
            fix = "Restore that partition's JSONL files from the namespace's git history."
        yield CheckResult("store", status, what, fix, cause=cause, file=path, line=damage.line)


def _check_ledger(project: Project) -> list[CheckResult]:
    path = project.events
    if path is None:
        return [skipped("ledger", "no --events or --repo was given")]
    try:
        ledger = read_ledger(path)
    except LedgerError as error:
        fix = "Give --events the project's events.jsonl, or --repo its folder."
        return [fault("ledger", str(error), fix)]
    fix = "Restore it from the repository's history. Until then the project's ticks can't be verified."
    results = [
        fault("ledger", f"{path}, line {line} {cause}", fix)._replace(file=str(path), line=line)
        for line, cause in ledger.unreadable[:_LINES_SHOWN]
    ]
    if (more := len(ledger.unreadable) - _LINES_SHOWN) > 0:
        results[-1] = results[-1]._replace(what=f"{results[-1].what} (and {more:,} more lines)")
    if ledger.header and (named := ledger.header.namespace) and named != project.namespace:
        what = f"the board.jsonl beside {path} names the namespace {named[:80]!r}"
        results.append(warning("ledger", what, f"Make sure that this is the ledger of {project.namespace}."))
    span = "{} to {}".format(*ledger.bounds)
    return results or [ok("ledger", f"{path} has ticks {span}, {len(ledger.ticks):,} with rows")]


# What the outbox holds

_RESTORE = "If it is damaged: stop the proxy, move the outbox's files aside, and restore a backup."
# For each protection: what it means to run without it, and how to turn it on.
_WHEN_OFF: dict[str, tuple[str, str | None]] = {
    Protection.GUARD: (
        "the guard is off, so one write can make a namespace unreadable",
        "Start the proxy without --no-guard, or no_guard in its config file.",
    ),
    Protection.CHECKS: (
        "the checks are off, so a lost record goes unnoticed",
        "Start the proxy without --verify-interval 0, or verify_interval = 0 in its config file.",
    ),
    Protection.COPY: (
        "the copy is off, so only records that passed the proxy can be restored",
        "Start the proxy without --no-copy, or no_copy in its config file.",
    ),
    Protection.MESSAGES: (
        "messages are off, so nobody is told of a problem",
        "Give the proxy a webhook's URL in its notify setting.",
    ),
    Protection.HEARTBEAT: (
        "the heartbeat is off, so nobody notices if the proxy itself dies",
        "Give the proxy the URL of a service such as healthchecks.io in its heartbeat setting.",
    ),
    # No warnings: many set-ups have no ledger, and many operators want to see a plan before a restore.
    Protection.WATCH: ("the watch is off, since the config file has no [[project]]", None),
    Protection.RESTORE: (
        "the optional `restore` is off, so lost records wait for `duckbrain-proxy recover --apply`",
        None,
    ),
}


class _OutboxChecks(NamedTuple):
    results: list[CheckResult]
    may_grow_by: int = Bounds().max_size
    # Of the namespaces asked about, those in which this very DuckBrain should serve a record.
    written_to: Sequence[str] = ()
    # As `serve` would advise them, if its outbox belongs to this DuckBrain.
    commands: Commands | None = None


def _check_outbox(set_up: SetUp, server: _Server, namespaces: list[str]) -> _OutboxChecks:
    outbox = set_up.outbox
    if damage := noted_damage(outbox):  # a file that was removed in use leaves the others intact
        return _unusable(fault("integrity", str(damage), "Do as that says; the running proxy has found it."))
    try:
        with read_only(outbox) as queries:
            if queries.integrity_faults():
                return _unusable(fault("integrity", f"{outbox} fails SQLite's integrity check", _RESTORE))
            belongs = _check_binding(queries, set_up, server)
            results = [ok("integrity", f"{outbox} is intact"), belongs, *check_delivery(queries, outbox)]
            results += _check_protections(queries)
            may_grow_by = remembered(queries).max_size - queries.bytes_in_use()
            if belongs.status is not CheckStatus.OK or not queries.setting("upstream"):
                return _OutboxChecks(results, may_grow_by)
            written_to = list(filter(queries.records.newest, namespaces))
            return _OutboxChecks(results, may_grow_by, written_to, Commands.of(queries, outbox))
    except NoOutbox:
        fix = "`duckbrain-proxy serve` makes it. If the proxy has run before, give its --outbox."
        return _unusable(warning("integrity", f"there is no outbox at {outbox}", fix))
    except OutboxError as error:
        fix = f"Check --outbox, and the permissions check below. {_RESTORE}"
        return _unusable(fault("integrity", str(error), fix))


def _unusable(result: CheckResult) -> _OutboxChecks:
    why = "the integrity check failed" if result.status is CheckStatus.FAULT else "there is no outbox"
    return _OutboxChecks([result, *(skipped(each, why) for each in ("upstream", "delivery", "protection"))])


def _check_binding(queries: Queries, set_up: SetUp, server: _Server) -> CheckResult:
    """Whether the outbox belongs to what answers at `--api`."""
    bound, api = queries.setting("upstream"), set_up.api
    what = f"the outbox belongs to {bound}" if bound else "the outbox has no upstream yet"
    if server.outbox_id:
        if server.outbox_id == outbox_identity(queries) and has_leader(set_up.outbox):
            return ok("upstream", f"{what}, and the proxy serves it")
        fix = "Give that proxy's --outbox, or run this in its container."
        return fault("upstream", f"this outbox is not that of the proxy at {api}", fix)
    if server.is_proxy:
        return skipped("upstream", f"the proxy did not name its outbox; {what}")
    if not bound or is_same_server(bound, str(api)):
        return ok("upstream", what)
    if server.is_proxy is None:
        return skipped("upstream", f"it is not known what answers at {api}; {what}")
    fix = f"Correct --api or --outbox. If DuckBrain has moved, run `duckbrain-proxy serve --upstream {api}"
    if unfinished := queries.count(UNFINISHED):
        return fault(
            "upstream", f"{what}, and has {count_of(unfinished)} to deliver there", f"{fix} --rebind`."
        )
    return warning("upstream", f"{what}, not to {api}", f"{fix}`.")


def check_delivery(queries: Queries, outbox: Path) -> list[CheckResult]:
    """The diagnosis, with each problem as a fault."""
    with queries.snapshot():
        findings = diagnose(queries, outbox, running=has_server(outbox)).findings
    left_out = {FindingCode.DISK_FULL}  # the check of space has it
    if not has_leader(outbox):  # entries that wait for a proxy to start are no fault of the set-up
        left_out.add(FindingCode.ENTRIES_OVERDUE)
    results, status = [], Commands.of(queries, outbox)("status")
    for finding in (each for each in findings if each.code not in left_out):
        # A full outbox may drain by itself, but a set-up that refuses every write is not sound.
        level = fault if finding.is_problem or finding.id == FindingCode.OUTBOX_FULL else warning
        fix = f"{finding.advice} {status} shows the cause."
        results.append(level("delivery", finding.what, fix)._replace(cause=finding.code))
    key_file = beside(outbox, ".key")
    if queries.setting("secret_source") == "file" and not os.path.exists(key_file):  # noqa: PTH110
        what = (
            f"{key_file} is gone, so after a restart the proxy can't decrypt the API keys of waiting writes"
        )
        fix = f"Put the file back. Otherwise restart the proxy, and {status} says how to send them."
        results.append((fault if queries.count(UNFINISHED) else warning)("delivery", what, fix))
    return results or [ok("delivery", "not paused or full, and nothing is parked")]


def _check_protections(queries: Queries) -> list[CheckResult]:
    """It goes by the outbox, since `doctor` can't see the settings of `serve`."""
    if (off := turned_off(queries)) is None:
        why = "the proxy has never run on this outbox, so nothing checks DuckBrain or tells of problems yet"
        return [skipped("protection", why)]
    lacking = [words for name, words in _WHEN_OFF.items() if name in off]
    results = [
        warning("protection", what, fix) if fix else skipped("protection", what) for what, fix in lacking
    ]
    return results or [ok("protection", "all are on")]
