"""A plain client for DuckBrain. The proxy's own would carry its assumptions into these tests."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from urllib.parse import quote, urlencode

import aiohttp
from yarl import URL

JSON = {"Content-Type": "application/json"}


@dataclass
class Reply:
    status: int
    headers: Mapping[str, str]
    body: bytes

    @property
    def json(self):
        return json.loads(self.body)

    @property
    def outcome(self):
        return self.status, self.json.get("code")


def memory(key="/k", content="text", **fields):
    return {"key": key, "domain": "event", "content": content, **fields}


class Client:
    """Talks to one namespace, unless a call names another."""

    def __init__(self, url, namespace="demo", *, api_key=None, connector=None):
        self.url = url.rstrip("/")
        self.namespace = namespace
        self.api_key = api_key
        self.generation = None
        self.session = aiohttp.ClientSession(connector=connector, skip_auto_headers=["Content-Type"])

    async def __aenter__(self):
        return self

    async def __aexit__(self, *_):
        await self.session.close()

    @property
    def november(self):
        return self.generation == "november"

    def open(self, method, target, body=None, headers=None):
        credentials = {"X-API-Key": self.api_key} if self.api_key else {}
        headers = {
            name: value for name, value in (credentials | (headers or {})).items() if value is not None
        }
        return self.session.request(method, URL(self.url + target, encoded=True), data=body, headers=headers)

    async def send(self, method, target, body=None, headers=None):
        async with self.open(method, target, body, headers) as response:
            return Reply(response.status, response.headers, await response.read())

    async def call(self, method, path, body=None, *, headers=None, **query):
        if body is not None:
            headers = JSON | (headers or {})
            body = body if isinstance(body, bytes) else json.dumps(body).encode()
        query = {
            name: value
            for name, value in ({"namespace": self.namespace} | query).items()
            if value is not None
        }
        return await self.send(method, f"{path}?{urlencode(query, quote_via=quote)}", body, headers)

    async def post(self, body, **options):
        return await self.call("POST", "/api/memories", body, **options)

    async def write(self, key="/k", content="text", **fields):
        """Store a record and return its id."""
        reply = await self.post(memory(key, content, **fields))
        assert reply.status == 201, reply.body
        return reply.json["id"]

    async def by_id(self, record_id, **options):
        return await self.call("GET", f"/api/memories/{record_id}", **options)

    async def listing(self, **options):
        return await self.call("GET", "/api/memories", **options)

    async def items(self, **options):
        reply = await self.listing(**options)
        assert reply.status == 200, reply.body
        return reply.json["items"]

    async def ids(self, **options):
        return {item["id"] for item in await self.items(**options)}

    async def keys(self, **options):
        return await self.call("GET", "/api/keys/flat", **options)
