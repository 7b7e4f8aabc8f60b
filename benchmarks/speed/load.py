"""Callers. They speak bare HTTP, so that they leave the processor to what is measured."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import closing
from itertools import count
from typing import NamedTuple
from urllib.parse import urlsplit

import orjson


class Unexpected(RuntimeError):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


class Connection(NamedTuple):
    reader: asyncio.StreamReader
    writer: asyncio.StreamWriter

    async def ask(self, method: str, target: str, body: bytes = b"", *, expect: int = 200) -> bytes:
        """A failure ends the benchmark: a rate that counted one would mean nothing."""
        framing = f"Content-Type: application/json\r\nContent-Length: {len(body)}\r\n" if body else ""
        self.writer.write(f"{method} {target} HTTP/1.1\r\nHost: localhost\r\n{framing}\r\n".encode() + body)
        head = await self.reader.readuntil(b"\r\n\r\n")
        length = int(head.lower().partition(b"content-length:")[2].partition(b"\r")[0])
        answer = await self.reader.readexactly(length)
        if (status := int(head.split()[1])) != expect:
            raise Unexpected(status, f"{method} {target} gave {status}: {answer[:300]!r}")
        return answer


Answer = Awaitable[bytes]
Job = Callable[[Connection, int], Answer]


class Load(NamedTuple):
    per_second: float
    # Of each job, in seconds.
    latencies: list[float]


def body_of(key: str, size: int) -> bytes:
    return orjson.dumps({"key": key, "domain": "event", "content": f"{key} all gates pass".ljust(size, ".")})


def write(namespace: str, *, size: int, prefix: str = "/tick/") -> Job:
    """One POST. Its key is new, and beside those that the namespace already has."""
    return lambda connection, number: connection.ask(
        "POST",
        f"/api/memories?namespace={namespace}",
        body_of(f"{prefix}{500_000 + number}", size),
        expect=201,
    )


def write_until_confirmed(namespace: str, *, size: int, prefixes: Sequence[str]) -> tuple[Job, list[int]]:
    """The prefixes take turns. A caller that gets 503 asks again, and its job's number goes into the list."""
    posts, unconfirmed = [write(namespace, size=size, prefix=prefix) for prefix in prefixes], []

    async def job(connection: Connection, number: int) -> bytes:
        while True:
            try:
                return await posts[number % len(posts)](connection, number)
            except Unexpected as answer:
                if answer.status != 503:
                    raise
                unconfirmed.append(number)

    return job, unconfirmed


def write_and_check(namespace: str, *, size: int) -> Job:
    """What a careful caller does without the proxy."""
    post = write(namespace, size=size)

    async def job(connection: Connection, number: int) -> bytes:
        created = orjson.loads(await post(connection, number))
        listing = await connection.ask("GET", f"/api/memories?namespace={namespace}&prefix={created['key']}")
        if created["id"] not in [item["id"] for item in orjson.loads(listing)["items"]]:
            raise RuntimeError(f"{created['key']} was not read back")
        return listing

    return job


def numbered_from(first: int, job: Job) -> Job:
    return lambda connection, number: job(connection, first + number)


def run(url: str, job: Job, *, callers: int, jobs: int) -> Load:
    """Have `callers` share `jobs`, each starting its next when its last is done."""
    address, numbers, latencies = urlsplit(url), count(), []

    async def caller() -> None:
        connection = Connection(*await asyncio.open_connection(address.hostname, address.port))
        with closing(connection.writer):
            while (number := next(numbers)) < jobs:
                started = time.perf_counter()
                await job(connection, number)
                latencies.append(time.perf_counter() - started)

    async def all_callers() -> float:
        started = time.perf_counter()
        async with asyncio.timeout(900):
            await asyncio.gather(*(caller() for _ in range(callers)))
        return time.perf_counter() - started

    return Load(jobs / asyncio.run(all_callers()), latencies)
