"""Runs every check, in the order in which the findings are shown."""

import asyncio
import os
import re
import shlex
import shutil
import stat
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import aclosing, suppress
from dataclasses import dataclass, field, replace
from enum import Enum, StrEnum, auto
from functools import partial
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote

from outbox.entry import UNFINISHED, Headers, State
from outbox.errors import OutboxError, has_room
from outbox.locks import beside, has_driver, has_server
from outbox.queries import Queries
from outbox.reader import NoOutbox, noted_damage, read_only
from outbox.records import Audit, Records
from outbox.retention import Bounds, is_nearly_full, is_nearly_full_for_strangers, remembered
from proxy.duckbrain.address import Address, is_same_server
from proxy.duckbrain.binding import outbox_identity
from proxy.duckbrain.client import Client
from proxy.duckbrain.damage import Damage, Examined, Harm, examine, namespaces_in, root_of
from proxy.duckbrain.inference import Misfit
from proxy.duckbrain.reads import Emptied, ReadFailed, Reads, Unreadable
from proxy.duckbrain.replies import NoReply, Reply, TooLarge
from proxy.duckbrain.write import DEFAULT_NAMESPACE, well_formed
from proxy.health.diagnosis import diagnose
from proxy.health.findings import FindingCode, Protection, turned_off
from proxy.health.notify import Target, Undelivered, send_trial, targets_of
from proxy.reconcile.ledger import LedgerError, read_ledger
from proxy.reconcile.project import Project
from proxy.recovery.evidence import Stores, holds
from proxy.tasks import monotonic
from proxy.text import Counted

# What a check can find.


class Status(StrEnum):
    OK = "ok"
    WARNING = "warning"
    FAULT = "fault"
    SKIPPED = "skipped"


class Finding(NamedTuple):
    check: str
    status: Status
    what: str
    # Every warning and fault has one.
    fix: str | None = None
    namespace: str | None = None
    # For damage in the store or the ledger.
    cause: str | None = None
    file: str | None = None
    line: int | None = None


def ok(check: str, what: str) -> Finding:
    return Finding(check, Status.OK, what)


def warning(check: str, what: str, fix: str) -> Finding:
    return Finding(check, Status.WARNING, what, fix)


def fault(check: str, what: str, fix: str) -> Finding:
    return Finding(check, Status.FAULT, what, fix)


def skipped(check: str, why: str) -> Finding:
    return Finding(check, Status.SKIPPED, why)


# The checks of where the outbox lies, or will: permissions, space, file system and disk. Blocking code.

MOUNTS = Path("/proc/self/mountinfo")
DEVICES = Path("/sys/dev/block")
_IN_MEMORY = {"tmpfs", "ramfs", "devtmpfs"}
_ON_THE_NETWORK = {
    *("nfs", "nfs4", "cifs", "smb3", "smbfs", "9p", "afs", "ceph", "lustre", "vboxsf", "davfs"),
    *("glusterfs", "sshfs", "s3fs", "rclone", "gcsfuse", "ceph-fuse", "juicefs"),
}
_PRIVATE = ("", "-wal", "-shm", ".key")
_LOCKS = (".lock", ".driver")
NOT_FOUND = "DuckBrain's store was not found; --store names it"
_MOVE = "Stop the proxy, move the outbox's whole folder to a local disk, and set --outbox."


def nearest_folder(outbox: Path) -> Path:
    """The outbox's folder or, if that is yet to be made, the one that it will be made in."""
    return next(folder for folder in beside(outbox, "").parents if os.path.exists(folder))  # noqa: PTH110


def check_permissions(outbox: Path, api_key_files: Iterable[Path]) -> list[Finding]:
    findings = list(_outbox_permissions(outbox))
    for path in api_key_files:
        if (mode := _file_mode(path)) and mode & 0o077:
            what = f"the API key file {path} is open to other users (mode {mode:03o})"
            findings.append(warning("permissions", what, _chmod("600", path)))
    return findings or [ok("permissions", "this user can write the outbox, and no other can read it")]


def _outbox_permissions(outbox: Path) -> Iterator[Finding]:
    folder = nearest_folder(outbox)
    fix = "Run this as the proxy's user. If you do, give that user the file (chown), on a writable mount."
    if not os.path.isdir(folder):  # noqa: PTH112
        yield fault("permissions", f"{folder} is not a folder", "Give --outbox another path.")
    elif not os.access(folder, os.W_OK | os.X_OK):
        yield fault("permissions", f"this user cannot write to {folder}", fix)
    elif folder.stat().st_mode & (stat.S_IWOTH | stat.S_ISVTX) == stat.S_IWOTH:
        yield warning("permissions", f"any user can replace the files in {folder}", _chmod("o-w", folder))
    for suffix in (*_PRIVATE, *_LOCKS):
        path = beside(outbox, suffix)
        if (mode := _file_mode(path)) is None:
            continue
        if not os.access(path, os.R_OK if suffix == ".key" else os.R_OK | os.W_OK):
            yield fault("permissions", f"this user cannot use {path}", fix)
        elif mode & 0o077 and suffix in _PRIVATE:
            what = f"{path} is open to other users (mode {mode:03o})"
            yield fault("permissions", what, _chmod("600", path))


def _file_mode(path: Path) -> int | None:
    try:
        mode = path.stat().st_mode
    except OSError:  # it is not there, or its folder has a finding of its own
        return None
    return stat.S_IMODE(mode) if stat.S_ISREG(mode) else None


def _chmod(mode: str, path: Path) -> str:
    return f"Run `chmod {mode} {shlex.quote(str(path))}`."


def check_space(outbox: Path, *, may_grow_by: int) -> Finding:
    folder = nearest_folder(outbox)
    try:
        disk = shutil.disk_usage(folder)
    except OSError as error:
        return skipped("space", f"{folder}: {error.strerror}")
    free = f"{disk.free / 2**20:,.0f} MiB are free"
    if not disk.total:
        return skipped("space", "the file system does not tell its size")
    if not has_room(folder / outbox.name):
        fix = "Free some space, but delete none of the outbox's files. The proxy then carries on."
        return fault("space", f"the disk of {folder} is full, so new writes are refused", fix)
    if disk.free < may_grow_by:
        what = f"{free}, and the outbox may grow by {may_grow_by / 2**20:,.0f} MiB"
        return warning("space", what, "Free some space, or lower --max-size.")
    return ok("space", free)


def check_file_system(outbox: Path) -> Finding:
    try:
        kind = _file_system(nearest_folder(outbox), os.fsdecode(MOUNTS.read_bytes()))
    except OSError:
        kind = None
    if kind is None:
        return skipped("file-system", f"{MOUNTS} does not tell")
    if kind in _IN_MEMORY:
        return fault("file-system", f"{kind} is in memory, so a reboot loses every undelivered write", _MOVE)
    if kind.removeprefix("fuse.") in _ON_THE_NETWORK:
        return fault("file-system", f"{kind} is a network file system, where SQLite's WAL is unsafe", _MOVE)
    if kind == "overlay":
        what = "overlay is a container's own layer, which is removed with the container"
        return warning("file-system", what, "Keep the outbox on a volume.")
    if kind.startswith("fuse") or kind == "virtiofs":
        return warning("file-system", f"{kind} may not honour syncs and locks", _MOVE)
    return ok("file-system", kind)


def check_apart(outbox: Path, stores: Iterable[Path]) -> Finding:
    """The outbox and the store are each other's copy, which one disk's failure must not take together."""
    found = sorted({store for store in stores if os.path.isdir(store)})  # noqa: PTH112
    if not found:
        return skipped("disk", NOT_FOUND)
    own = _disks(nearest_folder(outbox).stat().st_dev)
    for store in found:
        if own & _disks(store.stat().st_dev):
            what = f"the outbox and DuckBrain's store {store} are on one disk, so its failure loses both"
            return warning("disk", what, _MOVE.replace("a local disk", "another local disk"))
    return ok("disk", "the outbox and DuckBrain's store are on different devices")


def _disks(device: int) -> set[Path]:
    return _beneath(DEVICES / f"{os.major(device)}:{os.minor(device)}")


def _beneath(device: Path) -> set[Path]:
    """The whole disks under a partition, logical volume or array. Any other device stands for itself."""
    device = device.resolve()
    if os.path.exists(device / "partition"):  # noqa: PTH110
        device = device.parent
    return {disk for part in device.glob("slaves/*") for disk in _beneath(part)} or {device}


def _file_system(folder: Path, mounts: str) -> str | None:
    """The last mount that covers `folder` wins, unless an earlier one lies deeper."""
    deepest, kind = 0, None
    for line in mounts.split("\n"):
        if mount := re.match(r"(?:\S+ ){4}(\S+) .*? - (\S+)", line, re.ASCII):
            point = Path(re.sub(r"\\([0-7]{3})", lambda escape: chr(int(escape[1], 8)), mount[1]))
            if folder.is_relative_to(point) and len(point.parts) >= deepest:
                deepest, kind = len(point.parts), mount[2]
    return kind


# The checks that ask `--api`. They only read, and send the key only to what has answered as DuckBrain does.
#
# No error text of DuckBrain's is repeated, since it can quote a record or a key.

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


# The check of what `serve` runs without. It goes by the outbox, since `doctor` can't see `serve`'s flags.

_CHECK = "protection"
_WHEN_OFF: dict[str, Finding] = {
    Protection.GUARD: warning(
        _CHECK, "the guard is off, so one write can make a namespace unreadable", "Drop --no-guard."
    ),
    Protection.CHECKS: warning(
        _CHECK, "the checks are off, so a lost record goes unnoticed", "Drop --verify-interval 0."
    ),
    Protection.COPY: warning(
        _CHECK, "the copy is off, so only records that passed the proxy can be restored", "Drop --no-copy."
    ),
    Protection.MESSAGES: warning(
        _CHECK, "messages are off, so a problem is told to nobody", "Give `serve` a --notify URL."
    ),
    Protection.HEARTBEAT: warning(
        _CHECK, "the heartbeat is off, so a dead proxy goes unnoticed", "Give `serve` a --heartbeat URL."
    ),
    # Many set-ups have no ledger, and many operators want to see a plan before a restore.
    Protection.WATCH: skipped(_CHECK, "the watch is off, since the config file has no [[project]]"),
    Protection.RESTORE: skipped(_CHECK, "--restore is off, so lost records wait for `recover --apply`"),
}


def check_protections(queries: Queries) -> list[Finding]:
    if (off := turned_off(queries)) is None:
        return [skipped(_CHECK, "`serve` has yet to run on this outbox, and only it checks and tells")]
    return [finding for name, finding in _WHEN_OFF.items() if name in off] or [ok(_CHECK, "all are on")]


# The checks of what the outbox holds. Blocking code; it opens the outbox read-only, and never makes one.

_RESTORE = "If it is damaged: stop the proxy, move the outbox's files aside, and restore a backup."
_SEE_STATUS = "`duckbrain-proxy status` says what to do."
_LEFT_TO_OTHER_CHECKS = {FindingCode.ENTRIES_PARKED, FindingCode.DISK_FULL}


@dataclass
class Contents:
    findings: list[Finding]
    may_grow_by: int = Bounds().max_size
    # Of the namespaces asked about, those in which this very DuckBrain should serve a record.
    written_to: set[str] = field(default_factory=set)


def check_contents(outbox: Path, api: Address, namespaces: Iterable[str], seen: Seen) -> Contents:
    if damage := noted_damage(outbox):  # a file that was removed in use leaves the others intact
        return _unusable(fault("integrity", str(damage), "Do as that says; the running proxy has found it."))
    try:
        with read_only(outbox) as queries:
            if queries.integrity_faults():
                return _unusable(fault("integrity", f"{outbox} fails SQLite's integrity check", _RESTORE))
            belongs = _upstream(queries, outbox, api, seen)
            return Contents(
                [
                    ok("integrity", f"{outbox} is intact"),
                    belongs,
                    *_delivery(queries, outbox),
                    *check_protections(queries),
                ],
                remembered(queries).max_size - queries.bytes_in_use(),
                {name for name in namespaces if belongs.status is Status.OK and _was_written(queries, name)},
            )
    except NoOutbox:
        fix = "`duckbrain-proxy serve` makes it. If the proxy has run before, give its --outbox."
        return _unusable(warning("integrity", f"there is no outbox at {outbox}", fix))
    except OutboxError as error:
        return _unusable(fault("integrity", str(error), f"Check --outbox and `permissions`. {_RESTORE}"))


def _unusable(finding: Finding) -> Contents:
    why = "the integrity check failed" if finding.status is Status.FAULT else "there is no outbox"
    return Contents([finding, skipped("upstream", why), skipped("delivery", why), skipped("protection", why)])


def _was_written(queries: Queries, namespace: str) -> bool:
    return Records(queries).newest(namespace) is not None


def _upstream(queries: Queries, outbox: Path, api: Address, seen: Seen) -> Finding:
    bound = queries.setting("upstream")
    what = f"the outbox belongs to {bound}" if bound else "the outbox has no upstream yet"
    if seen.outbox_id:
        if seen.outbox_id == outbox_identity(queries) and has_driver(outbox):
            return ok("upstream", f"{what}, and the proxy serves it")
        fix = "Give that proxy's --outbox, or run this in its container."
        return fault("upstream", f"this outbox is not that of the proxy at {api}", fix)
    if seen.is_proxy:
        return skipped("upstream", f"the proxy did not name its outbox; {what}")
    if not bound or is_same_server(bound, str(api)):
        return ok("upstream", what)
    if seen.is_proxy is None:
        return skipped("upstream", f"it is not known what answers at {api}; {what}")
    fix = f"Correct --api or --outbox. If DuckBrain has moved, run `serve --upstream {api}"
    if unfinished := queries.count(UNFINISHED):
        return fault("upstream", f"{what}, and has unfinished entries ({unfinished})", f"{fix} --rebind`.")
    return warning("upstream", f"{what}, not to {api}", f"{fix}`.")


def _delivery(queries: Queries, outbox: Path) -> list[Finding]:
    return list(_hindrances(queries, outbox)) or [ok("delivery", "not paused or full, and nothing is parked")]


def _hindrances(queries: Queries, outbox: Path) -> Iterator[Finding]:
    if is_nearly_full(queries):
        what = "open and parked entries fill --max-size, so new writes are refused"
        yield fault("delivery", what, "Let them drain, discard some, or raise --max-size.")
    elif is_nearly_full_for_strangers(queries):
        what = "credentials that DuckBrain has never accepted fill their tenth of --max-size"
        yield warning("delivery", what, "Let their entries drain, discard some, or raise --max-size.")
    key_file = beside(outbox, ".key")
    if queries.setting("secret_source") == "file" and not os.path.exists(key_file):  # noqa: PTH110
        what = f"the key file {key_file} is gone, so the next start parks the entries that have a credential"
        level = fault if queries.count(UNFINISHED) else warning
        fix = "Restore it, or after that start run the commands that `status` gives for the parked entries."
        yield level("delivery", what, fix)
    if queries.is_paused():
        yield warning("delivery", "it is paused, so callers get 503", "Run `duckbrain-proxy outbox resume`.")
    with queries.snapshot():
        problems = diagnose(queries, outbox, running=has_server(outbox)).problems
    # Entries that wait for a proxy to start are no fault of the set-up.
    left = _LEFT_TO_OTHER_CHECKS | (set() if has_driver(outbox) else {FindingCode.ENTRIES_OVERDUE})
    if codes := sorted({each.code for each in problems} - left):
        yield fault("delivery", f"there are problems: {', '.join(codes)}", _SEE_STATUS)
    if parked := queries.counts()[State.PARKED]:
        level = fault if any(each.code == FindingCode.ENTRIES_PARKED for each in problems) else warning
        yield level("delivery", f"entries are parked ({parked})", _SEE_STATUS)


# The checks of a project's files: DuckBrain's store, and the ledger. Blocking code.

_LINES_SHOWN = 10
_MEND = "Run `duckbrain-proxy recover` to see the repair. Then stop DuckBrain, and run it with --apply."
_PARQUET = "Restore that partition's JSONL files from the namespace's git history."
_MANIFEST_HARMS = {Harm.NO_MANIFEST, Harm.BAD_MANIFEST, Harm.UNLISTED}
_HARMLESS = {Harm.NO_NEWLINE, Harm.PARQUET}
_WRONG_STORE = "Give --store the folder that holds this DuckBrain's namespaces/."
_WRONG_FOLDER = "Start DuckBrain in the folder that holds its namespaces/, or correct --store."


def check_store(
    project: Project, seen: Seen, progress: Callable[[str], None]
) -> tuple[Finding, list[Finding]]:
    """The namespace's finding in the light of its files, and the findings about those."""
    namespace = seen.findings["namespace"]
    if project.store is None:
        return namespace, [skipped("store", NOT_FOUND)]
    try:
        folder = root_of(project.store) / project.namespace
        if not folder.is_dir():
            if seen.served is Served.MISSING and project.store.is_dir():
                return namespace, [skipped("store", "it does not have the namespace either")]
            return namespace, [fault("store", f"there is no folder {folder}", _WRONG_STORE)]
        # That August serves a record proves that every record fits its columns.
        has_columns = not seen.is_november and seen.served is not Served.RECORDS
        examined = examine(folder, has_columns=has_columns, progress=progress)
    except OSError as error:
        what = f"cannot read {error.filename or project.store}: {error.strerror}"
        return namespace, [fault("store", what, "Run this as the user that DuckBrain runs as.")]
    findings = list(_about_damage(examined, seen))
    findings = findings or [ok("store", f"no known damage in {folder} (files read: {examined.files:,})")]
    return _reconsidered(namespace, f"namespace {project.namespace!r}", seen.served, examined), findings


def _reconsidered(finding: Finding, name: str, served: Served | None, examined: Examined) -> Finding:
    is_explained = bool(examined.totals.keys() - _HARMLESS)
    if served is Served.MISSING:
        return fault("namespace", f"{name} does not exist in DuckBrain, but is in the store", _WRONG_FOLDER)
    if served is Served.NOTHING:
        if not (is_explained or examined.live_records):
            return ok("namespace", f"{name} is empty")
        what = f"{name} is unreadable in DuckBrain: it serves nothing of what is in the store"
        return fault("namespace", what, _MEND if is_explained else _WRONG_FOLDER)
    if served is not Served.UNREADABLE:
        return finding
    if is_explained:
        return finding._replace(fix=_MEND)
    if examined.tombstones and not examined.live_records:
        fix = "Write any record to it. Until then the proxy can prove no write absent, and resends none."
        return warning("namespace", f"every record of {name} was deleted, so it looks unreadable", fix)
    return finding._replace(fix=f"See 'DuckDB query error' in DuckBrain's log. {_WRONG_STORE}")


def _about_damage(examined: Examined, seen: Seen) -> Iterator[Finding]:
    last: dict[Harm | Misfit, Damage] = {damage.cause: damage for damage in examined.damage}
    for damage in examined.damage:
        cause, path = damage.cause, str(examined.folder / damage.file)
        what = f"{path}{f', line {damage.line}' if damage.line else ''} {damage.what}"
        is_skipped = seen.is_november and cause not in _HARMLESS | _MANIFEST_HARMS
        if is_skipped:
            what += "; DuckBrain skips the line"
        if damage is last[cause] and (
            more := examined.totals[cause] - sum(each.cause is cause for each in examined.damage)
        ):
            what += f" (and {more:,} more like it)"
        status = Status.WARNING if is_skipped or cause in _HARMLESS else Status.FAULT
        fix = _PARQUET if cause is Harm.PARQUET else _MEND
        yield Finding("store", status, what, fix, cause=cause, file=path, line=damage.line)


def check_ledger(project: Project) -> list[Finding]:
    path = project.events
    if path is None:
        return [skipped("ledger", "no --events or --repo was given")]
    try:
        ledger = read_ledger(path)
    except LedgerError as error:
        return [
            fault("ledger", str(error), "Give --events the project's events.jsonl, or --repo its folder.")
        ]
    fix = "Restore it from the repository's history. Until then `check` cannot say VERIFIED."
    findings = [
        fault("ledger", f"{path}, line {line} {cause}", fix)._replace(file=str(path), line=line)
        for line, cause in ledger.unreadable[:_LINES_SHOWN]
    ]
    if (more := len(ledger.unreadable) - _LINES_SHOWN) > 0:
        findings[-1] = findings[-1]._replace(what=f"{findings[-1].what} (and {more:,} more lines)")
    if ledger.header and (named := ledger.header.namespace) and named != project.namespace:
        what = f"the board.jsonl beside {path} names the namespace {named[:80]!r}"
        findings.append(warning("ledger", what, "Make sure that this is the ledger of the project in -n."))
    span = f"{ledger.runs[0][0]} to {ledger.runs[-1][-1]}"
    return findings or [ok("ledger", f"{path} has ticks {span}, {len(ledger.ticks):,} with rows")]


# Runs every check, in the order in which the findings are shown.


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


class Diagnosis(NamedTuple):
    findings: list[Finding]
    generation: str | None
    through_proxy: bool | None


def run_checks(set_up: SetUp, progress: Callable[[str], None]) -> Diagnosis:
    projects, visits = zip(*asyncio.run(_visit(set_up, progress)), strict=True)
    is_november = next((seen.is_november for seen in visits if seen.is_november is not None), None)

    progress("checking the outbox")
    contents = check_contents(set_up.outbox, set_up.api, (each.namespace for each in projects), visits[0])

    findings: list[Finding] = []
    for project, seen in zip(projects, visits, strict=True):
        namespace, store = check_store(project, seen, progress)
        is_gone = seen.served in (Served.MISSING, Served.NOTHING) and project.namespace in contents.written_to
        if is_gone and namespace.status is not Status.FAULT:
            fix = "Check the folder that DuckBrain was started in; then `duckbrain-proxy recover`."
            namespace = fault("namespace", f"{namespace.what}, yet writes to it were confirmed", fix)
        progress("reading the ledger")
        asked = seen.findings | {"namespace": namespace}
        if "server" in asked:
            own = [*(asked[check] for check in CHECKS), *store, *check_ledger(project)]
        else:  # one of perhaps hundreds
            own = [namespace, *(each for each in store if each.status is not Status.SKIPPED)]
        findings += (finding._replace(namespace=project.namespace) for finding in own)

    findings += contents.findings
    findings += check_permissions(set_up.outbox, set_up.api_key_files)
    findings.append(check_space(set_up.outbox, may_grow_by=contents.may_grow_by))
    findings.append(check_file_system(set_up.outbox))
    stores = (root_of(each.store) for each in projects if each.store)
    findings.append(check_apart(set_up.outbox, stores))
    return Diagnosis(
        findings, {True: "november", False: "august", None: None}[is_november], visits[0].is_proxy
    )


async def _visit(set_up: SetUp, progress: Callable[[str], None]) -> list[tuple[Project, Seen]]:
    projects, patience, names = list(set_up.projects), set_up.timeout, _known_here(set_up)
    if set_up.others and not projects:  # the checks of the server need some namespace to ask about
        some = min(names, default=DEFAULT_NAMESPACE)
        projects.append((set_up.others[0]._replace(namespace=some), set_up.others[1]))
    names -= {project.namespace for project, _ in projects}
    visits: list[tuple[Project, Seen]] = []

    def tell() -> None:
        progress(Counted(len(visits), len(projects) + len(names), "namespaces"))

    async with aclosing(Client(set_up.api, timeout=patience, host=set_up.upstream_host)) as client:
        for project, credential in projects:
            tell()
            # A server that is stuck would cost a whole time-out for each project.
            if visits and visits[-1][1].findings["server"].status is Status.FAULT:
                visits.append((project, visits[-1][1]))
            else:
                seen = await check_upstream(
                    client,
                    credential,
                    project.namespace,
                    patience=patience,
                    emptied=partial(_was_emptied, set_up.outbox, project.namespace),
                )
                visits.append((project, seen))
        (first, own), seen = projects[0], visits[0][1]
        other, credential = set_up.others or (first, own)

        def reads(name: str) -> Reads:
            return reads_of(client, own if name == first.namespace else credential, name, patience=patience)

        stores = Stores.beside(set_up.outbox, None if seen.has_failed else reads)
        is_given = other.store and all(project.store for project, _ in projects)
        found = [] if is_given else await stores.found(first.namespace)
        expected = {*names, *(project.namespace for project, _ in projects)}
        if set_up.others:
            # DuckBrain's own list lacks the namespaces that a write has made.
            registered = await stores.registered()
            names.update(registered.listed if registered else (), *map(namespaces_in, found))
            names -= {project.namespace for project, _ in projects}
        for name in sorted(names):
            tell()
            if seen.has_failed:  # the store can still be read
                seen = Seen({"namespace": skipped("namespace", "an earlier check failed")}, has_failed=True)
            else:
                seen = await check_namespace(
                    client,
                    credential,
                    name,
                    patience=patience,
                    like=seen,
                    emptied=partial(_was_emptied, set_up.outbox, name),
                )
            visits.append((other._replace(namespace=name), seen))
    root = next((each for each in found if not _is_stale(each, visits)), None)
    expected.update(namespaces_in(root) if root else ())
    return [
        (project._replace(store=project.store or root), seen)
        for project, seen in visits
        # DuckBrain lists `default` before it exists.
        if project.namespace in expected or seen.served is not Served.MISSING
    ]


def _is_stale(root: Path, visits: Iterable[tuple[Project, Seen]]) -> bool:
    return any(seen.ids and not holds(root / project.namespace, set(seen.ids)) for project, seen in visits)


async def _was_emptied(outbox: Path, namespace: str, keys: Iterable[str]) -> bool:
    with suppress(OutboxError), read_only(outbox) as queries:
        return Audit(queries).saw_emptied(namespace, keys)
    return False


def _known_here(set_up: SetUp) -> set[str]:
    """The namespaces in which the outbox expects a record, and those in the store."""
    names: set[str] = set()
    if set_up.others:
        with suppress(OutboxError), read_only(set_up.outbox) as queries:
            records = Records(queries)
            names.update(filter(records.newest, records.namespaces()))
        other = set_up.others[0]
        if other.store:
            with suppress(OSError):  # its own check says so
                folders = root_of(other.store).iterdir()
                names.update(each.name for each in folders if each.is_dir() and not each.name.startswith("."))
    return {well_formed(name) for name in names}


# The check of the `--notify` URLs: a trial message to each.


def check_targets(urls: Sequence[str]) -> list[Finding]:
    """Raises `ValueError` for a URL that nothing can be sent to."""
    return [asyncio.run(_check(target)) for target in targets_of(urls)]


async def _check(target: Target) -> Finding:
    try:
        await send_trial(target)
    except Undelivered as error:
        return fault("notify", f"{target.name} took no message: {error}", "Mend the receiver or the URL.")
    return ok("notify", f"{target.name} took a trial message")
