"""Takes a census in a process of its own.

On a thread, parsing a large ledger or listing would hold Python's lock, and live writes would wait for it.
A process also gives its memory back, and can be ended at any moment. It talks to nobody but the proxy,
which makes its reads for it, so that they keep to the rate limit.
"""

import asyncio
import os
import pickle
import stat
import sys
import traceback
from asyncio.subprocess import DEVNULL, PIPE
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple, TypeVar

from proxy.delivery.failures import NoVerdict, or_no_verdict
from proxy.duckbrain.reads import Get, Reads
from proxy.duckbrain.replies import Reply
from proxy.duckbrain.write import well_formed
from proxy.reconcile.census import Census, take_census
from proxy.reconcile.evidence import LocalOutbox, gather, ledger_for
from proxy.reconcile.ledger import STANDARD_INPUT
from proxy.reconcile.moments import Moment
from proxy.reconcile.project import Project
from proxy.watch.findings import Findings, Order, find
from proxy.watch.inspection import Inspection, from_census, from_ledger

T = TypeVar("T")
# Equal for a file that has not been touched in between. None for one that is not there.
Stamp = tuple[int, ...] | None

_HEAD = 8
_LONGEST_SILENCE = 300.0


class Job(NamedTuple):
    project: Project
    outbox: Path
    order: Order
    # What no message may repeat.
    hide: list[str]
    # The folders that may be the store, if the project is given none.
    found: Sequence[Path] = ()


class Taken(NamedTuple):
    findings: Findings
    # The ledger's, from before it was read.
    stamp: Stamp


class Inquiry(NamedTuple):
    """A job about one tick."""

    job: Job
    tick: int
    # Why there is no census, if only the ledger is to be read.
    no_verdict: str | None = None


class _Read(NamedTuple):
    target: str
    max_bytes: int


def stamp_of(path: Path) -> Stamp:
    with suppress(OSError):
        file = path.stat()
        return (file.st_mode, file.st_ino, file.st_size, file.st_mtime_ns, file.st_ctime_ns)
    return None


def _framed(message: object) -> bytes:
    data = pickle.dumps(message)
    return len(data).to_bytes(_HEAD) + data


# In the proxy


def _environment() -> dict[str, str]:
    """The proxy's own code, wherever it was started from, and none of its settings, since some are secret."""
    kept = {name: value for name, value in os.environ.items() if not name.startswith("DUCKBRAIN_")}
    return kept | {"PYTHONPATH": os.pathsep.join(sys.path)}


async def take(job: Job, get: Get) -> Taken:
    """Raises `NoVerdict`."""
    return await _in_child(job, get, Taken)


async def inspect(inquiry: Inquiry, get: Get) -> Inspection:
    """Without a verdict it has what the ledger says, if that can be read."""
    try:
        return await _in_child(inquiry, get, Inspection)
    except NoVerdict as error:
        cause = well_formed(str(error))
    with suppress(NoVerdict):
        return await _in_child(inquiry._replace(no_verdict=cause), get, Inspection)
    return Inspection(inquiry.tick, no_verdict=cause)


async def _in_child(job: Job | Inquiry, get: Get, result: type[T]) -> T:
    try:
        child = await asyncio.create_subprocess_exec(
            *(sys.executable, "-P", "-c", f"from {__name__} import main; main()"),
            env=_environment(),
            stdin=PIPE,
            stdout=PIPE,
            stderr=DEVNULL,
            process_group=0,  # Ctrl-C is for the proxy, which then ends this
        )
    except OSError as error:
        raise NoVerdict(f"the process that takes the census cannot be started: {error.strerror}") from None
    assert child.stdin is not None
    assert child.stdout is not None
    try:
        message: object = job
        while True:
            async with asyncio.timeout(_LONGEST_SILENCE):
                child.stdin.write(_framed(message))
                size = int.from_bytes(await child.stdout.readexactly(_HEAD))
                answer = pickle.loads(await child.stdout.readexactly(size))
            if isinstance(answer, str):
                raise NoVerdict(answer)
            if isinstance(answer, result):
                return answer
            with or_no_verdict():
                reply = await get(*answer)
            message = Reply(reply.status, reply.headers, reply.body, reply.at)
    except asyncio.IncompleteReadError:
        raise NoVerdict("the process that takes the census has died; it may be out of memory") from None
    except TimeoutError:
        raise NoVerdict("the census is stuck; check the disks of the ledger and the store") from None
    finally:
        with suppress(ProcessLookupError):
            child.kill()
        child.stdin.close()
        await child.communicate()


# In the child


def _send(message: object) -> None:
    sys.stdout.buffer.write(_framed(message))
    sys.stdout.buffer.flush()


def _receive() -> object:
    return pickle.loads(sys.stdin.buffer.read(int.from_bytes(sys.stdin.buffer.read(_HEAD))))


async def _get(target: str, max_bytes: int) -> Reply:
    _send(_Read(target, max_bytes))
    reply = _receive()
    assert isinstance(reply, Reply)
    return reply


async def take_here(job: Job, get: Get) -> Taken:
    stamp = _ledger_stamp(job.project)
    census = await _census(job, get)
    return Taken(find(census, job.order, census.kept, now=Moment.now()), stamp)


async def _inspect_here(inquiry: Inquiry, get: Get) -> Inspection:
    job, tick, no_verdict = inquiry
    _ledger_stamp(job.project)
    if not no_verdict:
        return from_census(await _census(job, get), tick, job.order.filling)
    with or_no_verdict():
        return from_ledger(ledger_for(job.project), tick)._replace(no_verdict=no_verdict)


def _ledger_stamp(project: Project) -> Stamp:
    """Raises `NoVerdict` for a ledger that cannot be read again and again."""
    if project.events is None:
        raise NoVerdict("its [[project]] has no `events`, the path of its ledger")
    stamp = stamp_of(project.events)
    if project.events == STANDARD_INPUT or (stamp and not stat.S_ISREG(stamp[0])):
        raise NoVerdict(f"the ledger {project.events} is not a plain file, so it cannot be watched")
    return stamp


async def _census(job: Job, get: Get) -> Census:
    project, outbox = job.project, LocalOutbox(job.outbox)
    reads = Reads(get, project.namespace, hide=job.hide, emptied=outbox.emptied(project.namespace))
    unfinished = partial(outbox.unfinished, project.namespace)
    return take_census(project, await gather(project, reads, unfinished, outbox=outbox, found=job.found))


def main() -> None:
    with suppress(OSError):
        os.nice(10)  # on a busy machine, live writes get the processor first
    job = _receive()
    assert isinstance(job, Job | Inquiry)
    try:
        _send(asyncio.run(take_here(job, _get) if isinstance(job, Job) else _inspect_here(job, _get)))
    except NoVerdict as error:
        _send(str(error))
    except Exception as error:  # its type and place only, since its message can quote a record
        place = traceback.extract_tb(error.__traceback__)[-1]
        _send(f"the census failed with {type(error).__name__} at {place.filename}:{place.lineno}")
    sys.stdin.buffer.read()  # the proxy ends this process, and so never signals one that has gone
