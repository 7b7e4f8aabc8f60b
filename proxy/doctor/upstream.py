"""The checks that ask `--api`. They only read, and send the key only to what has answered as DuckBrain does.

No error text of DuckBrain's is repeated, since it can quote a record or a key.
"""

import asyncio
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from urllib.parse import quote

from outbox.entry import Headers
from proxy.delivery.holds import monotonic
from proxy.doctor.findings import Finding, fault, ok, skipped, warning
from proxy.duckbrain.client import Client, NoReply, TooLarge
from proxy.duckbrain.reads import Emptied, ReadFailed, Reads, Unreadable
from proxy.duckbrain.replies import Reply

CHECKS = ("server", "host", "key", "generation", "namespace", "rate-limit")
_LARGEST_REPLY = 16 * 2**20
_RIGHT_PORT = "Give --api DuckBrain's port (3000 by default) or the proxy's (8765); `ss -ltnp` lists them."
_RAISE_LIMIT = "Raise DuckBrain's --rate-limit, or slow the callers. The proxy delivers what it holds back."


class Served(Enum):
    """What DuckBrain shows of the namespace."""

    RECORDS = auto()
    NOTHING = auto()
    # Nothing, since callers have deleted every record through the proxy.
    EMPTIED = auto()
    MISSING = auto()
    UNREADABLE = auto()


@dataclass
class Seen:
    findings: dict[str, Finding] = field(default_factory=dict)
    # Each is None unless it was found out.
    is_proxy: bool | None = None
    is_november: bool | None = None
    served: Served | None = None
    # The ids of the records that were listed.
    ids: frozenset[str] = frozenset()
    # Which outbox the proxy serves.
    outbox_id: str | None = None
    # Whether asking about any other namespace would fail in the same way.
    has_failed: bool = False


class _Failed(Exception):
    """A fault that leaves the remaining checks without an answer."""

    def __init__(self, check: str, what: str, fix: str) -> None:
        self.finding = fault(check, what, fix)
        self.is_general = check not in ("key", "namespace")


async def check_upstream(
    client: Client, credential: Headers, namespace: str, *, patience: float, emptied: Emptied | None = None
) -> Seen:
    """Gives a finding for each of `CHECKS`. A request gets `patience` seconds, waits after a 429 included."""
    visit = _Visit(client, credential, namespace, patience, emptied)
    try:
        await visit.run()
    except _Failed as failed:
        visit.note(failed.finding)
        visit.seen.has_failed = failed.is_general
        for check in CHECKS:
            visit.seen.findings.setdefault(check, skipped(check, f"the {failed.finding.check} check failed"))
    return visit.seen


async def check_namespace(
    client: Client, credential: Headers, namespace: str, *, patience: float, like: Seen, emptied: Emptied
) -> Seen:
    """One more namespace of the DuckBrain that `like` has seen. Its only finding is that of `namespace`."""
    visit = _Visit(client, credential, namespace, patience, emptied)
    visit.seen = replace(like, findings={}, served=None, ids=frozenset())
    try:
        await visit.run_again()
    except _Failed as failed:
        # The key may be meant for other namespaces.
        level = warning if failed.finding.check == "key" else fault
        visit.note(level("namespace", f"it can't be checked: {failed.finding.what}", str(failed.finding.fix)))
        visit.seen.has_failed = failed.is_general or visit.last_status == 401
    return visit.seen


def reads_of(client: Client, credential: Headers, namespace: str, *, patience: float) -> Reads:
    """Only for a server that has answered as DuckBrain does, since they send the key."""
    visit = _Visit(client, credential, namespace, patience)

    async def get(target: str, _: int) -> Reply:
        try:
            return await visit.get(target)
        except _Failed as failed:
            raise ReadFailed(failed.finding.what) from None

    return Reads(get, namespace)


class _Visit:
    def __init__(
        self,
        client: Client,
        credential: Headers,
        namespace: str,
        patience: float,
        emptied: Emptied | None = None,
    ) -> None:
        self._emptied = emptied
        self.seen = Seen()
        self.last_status: int | None = None
        self._client = client
        self._credential = credential
        self._namespace = namespace
        self._patience = patience
        self._listing = f"/api/memories?namespace={quote(namespace, safe='')}&historical=true"
        self._check = "server"
        self._was_throttled = False

    def note(self, finding: Finding) -> None:
        self.seen.findings[finding.check] = finding

    async def run(self) -> None:
        reply = await self._identify()
        self._check = "key"
        reply = await self._authenticate(reply)
        self.note(_rate_limit(reply, was_throttled=self._was_throttled))
        self._check = "generation"
        await self._tell_generation(reply)
        self._check = "namespace"
        await self._read_namespace(reply)

    async def run_again(self) -> None:
        self._check = "namespace"
        reply = await self._get(f"{self._listing}&limit=1", self._credential)
        await self._read_namespace(await self._authenticate(reply) if reply.status in (401, 403) else reply)
        if reply.is_limit_half_used and (limit := reply.number("x-ratelimit-limit")):
            await asyncio.sleep(min(2 * 60 / limit, self._patience))

    def reads(self) -> Reads:
        return Reads(lambda target, _: self.get(target), self._namespace, emptied=self._emptied)

    async def get(self, target: str) -> Reply:
        return await self._get(target, self._credential)

    async def _get(self, target: str, credential: Headers = ()) -> Reply:
        give_up = monotonic() + self._patience
        while True:
            try:
                reply = await self._client.request("GET", target, credential, max_bytes=_LARGEST_REPLY)
            except NoReply as error:
                raise self._no_reply(error) from None
            except TooLarge:
                raise _Failed(self._check, "the reply is too large to be DuckBrain's", _RIGHT_PORT) from None
            self.last_status = reply.status
            if reply.status != 429:
                self._check_the_way(reply)
                return reply
            self._was_throttled, pause = True, max(reply.retry_after or 1, 0.1)
            if monotonic() + pause > give_up:
                raise _Failed("rate-limit", "the rate limit is used up: reads get 429", _RAISE_LIMIT)
            await asyncio.sleep(pause)

    def _no_reply(self, error: NoReply) -> _Failed:
        # It is not known yet that this is DuckBrain.
        what = str(error).replace("DuckBrain at", "the server at", 1)
        if "certificate" in what:
            fix = "Name DuckBrain's certificate authority in SSL_CERT_FILE."
        elif not error.sent:
            fix = f"Start DuckBrain or the proxy, if it is down. {_RIGHT_PORT}"
        elif self._check == "server":
            fix = f"If this is DuckBrain, restart it, or allow a longer --timeout. {_RIGHT_PORT}"
        else:
            fix = "See DuckBrain's log. A large namespace may need a longer --timeout."
        return _Failed(self._check, what, fix)

    def _check_the_way(self, reply: Reply) -> None:
        """Raises `_Failed` if the request did not get as far as DuckBrain's routes."""
        if reply.is_loop:
            what = "the proxy's upstream is the proxy itself"
            raise _Failed("server", what, "Point the proxy's --upstream at DuckBrain.")
        if self.seen.is_proxy and reply.text("code") == "UPSTREAM_UNAVAILABLE":
            what = f"the proxy answers, but {reply.text('error')[:300]}"
            raise _Failed("server", what, "Start DuckBrain, or correct the proxy's --upstream.")
        if reply.text("code") == "HOST_NOT_ALLOWED":
            fix = "Call it as localhost, or start it with --allowed-host for this name."
            raise _Failed("host", "the proxy does not accept this Host header", fix)
        if reply.refuses_host:
            who = "Start the proxy" if self.seen.is_proxy else "Run this command, and the proxy,"
            fix = f"{who} with --upstream-host localhost."
            raise _Failed("host", "DuckBrain does not accept the Host header", fix)

    async def _identify(self) -> Reply:
        """Gives the answer to a listing without a key."""
        own = await self._get("/_proxy/health")
        address = self._client.address
        who = f"the server at {address}"
        if own.text("service") == "duckbrain-proxy":
            self.seen.is_proxy, who = True, f"the upstream of the proxy at {address}"
            if own.status != 200:
                raise _Failed("server", f"the proxy at {address} has stopped delivering", "Restart it.")
            self.seen.outbox_id = (await self._get("/_proxy/outbox")).text("id") or None
        # Whether it calls itself healthy means nothing, and many servers have such a route.
        health = await self._get("/health")
        is_alike = health.text("status") in ("healthy", "degraded")
        reply = await self._get(f"{self._listing}&limit=1") if is_alike else health
        if not (is_alike and (_is_listing(reply) or _is_refusal(reply))):
            route = "/api/memories" if is_alike else "/health"
            fix = "Correct the proxy's --upstream." if self.seen.is_proxy else _RIGHT_PORT
            what = f"{who} is not DuckBrain: its answer to {route} ({reply.status}) is another server's"
            raise _Failed("server", what, fix)
        self.seen.is_proxy = bool(self.seen.is_proxy)
        self.note(ok("server", f"{who} is DuckBrain"))
        self.note(ok("host", "the Host header is accepted"))
        return reply

    async def _authenticate(self, reply: Reply) -> Reply:
        give = "in --api-key-file or DUCKBRAIN_API_KEY"
        if reply.status not in (401, 403):
            self.note(ok("key", "DuckBrain asks for no key"))
            return reply
        if not self._credential:
            raise _Failed("key", "DuckBrain asks for a key, and none was given", f"Give one {give}.")
        reply = await self._get(f"{self._listing}&limit=1", self._credential)
        if reply.status == 401:
            why = "it has expired" if reply.text("code") == "TOKEN_EXPIRED" else "it is wrong or was revoked"
            fix = f"Give a key from DuckBrain's auth.json {give}."
            raise _Failed("key", f"DuckBrain refuses the key (401): {why}", fix)
        if reply.status == 403:
            fix = "Let the key read this namespace's memories: the proxy confirms a write by reading it."
            raise _Failed("key", "DuckBrain knows the key, but does not let it read here (403)", fix)
        self.note(ok("key", "the key is accepted for reading"))
        return reply

    async def _tell_generation(self, reply: Reply) -> None:
        if _is_listing(reply):
            self.seen.is_november = reply.member("memories") is not None
        elif reply.lacks_namespace:
            self.seen.is_november = reply.status == 404
        else:  # both check the limit before they touch the namespace, and differ in how they refuse it
            refusal = await self._get(f"{self._listing}&limit=none", self._credential)
            self.seen.is_november = {400: True, 500: False}.get(refusal.status)
        if self.seen.is_november is None:
            self.note(skipped("generation", "no answer showed it"))
        else:
            self.note(ok("generation", "November" if self.seen.is_november else "August"))

    async def _read_namespace(self, reply: Reply) -> None:
        name, fix = (
            f"namespace {self._namespace!r}",
            "DuckBrain's store was not found; give --store to see the cause.",
        )
        if reply.lacks_namespace:
            fix = "Check its spelling. If it is new, the first write makes it."
            self.seen.served, finding = Served.MISSING, warning("namespace", f"{name} does not exist", fix)
        elif reply.status == 500:
            what = f"{name} is unreadable in DuckBrain: reads get 500, as with a corrupt manifest"
            self.seen.served, finding = Served.UNREADABLE, fault("namespace", what, fix)
        elif not _is_listing(reply):
            finding = fault(
                "namespace", f"a listing was answered with {reply.status}", "See DuckBrain's log."
            )
        elif isinstance(items := reply.member("items"), list) and items:
            self.seen.ids = frozenset(str(each.get("id")) for each in items if isinstance(each, dict))
            self.seen.served, finding = Served.RECORDS, ok("namespace", f"{name} is readable")
        else:
            try:
                reads = self.reads()
                await reads.check_readable()
                is_emptied = await reads.was_emptied(await reads.keys())
            except Unreadable as error:
                self.seen.served, finding = Served.UNREADABLE, fault("namespace", str(error), fix)
            except ReadFailed as error:
                finding = fault(
                    "namespace", f"a read was answered with {error.status}", "See DuckBrain's log."
                )
            else:
                what = f"{name} serves no record: it is empty, or has lost its manifest"
                self.seen.served = Served.NOTHING
                finding = warning(
                    "namespace",
                    what,
                    "If it should have records, give --store: DuckBrain's store was not found.",
                )
                if is_emptied:
                    self.seen.served, finding = Served.EMPTIED, ok("namespace", f"{name} has been emptied")
        self.note(finding)


def _is_listing(reply: Reply) -> bool:
    has_shape = isinstance(reply.member("items"), list) and isinstance(reply.member("hasMore"), bool)
    return reply.status == 200 and has_shape


def _is_refusal(reply: Reply) -> bool:
    return reply.lacks_namespace or (reply.status in (401, 403, 500) and bool(reply.text("error")))


def _rate_limit(reply: Reply, *, was_throttled: bool) -> Finding:
    limit, left = reply.number("x-ratelimit-limit"), reply.number("x-ratelimit-remaining")
    if was_throttled:
        return warning("rate-limit", "the rate limit binds: a read got 429 and had to wait", _RAISE_LIMIT)
    if limit is None or left is None:
        return ok("rate-limit", "DuckBrain announces none")
    what = f"{limit:,.0f} requests a minute, {left:,.0f} left; a lone write takes two"
    return warning("rate-limit", what, _RAISE_LIMIT) if left < limit / 10 else ok("rate-limit", what)
