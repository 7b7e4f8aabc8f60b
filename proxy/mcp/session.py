"""One client's session with the bridge: which lines are calls, what each waits for, and which get an answer.

What always holds:

- Calls run side by side. But writes to one key keep their order, and a switch of namespace holds for the
  calls that follow it and for no other.
- A write is carried out even if its client cancels it or closes the input.
- DuckBrain has one active namespace and one selection of profiles for all of its HTTP clients. A session
  keeps its own, and leaves DuckBrain's alone.
"""

import asyncio
import json
import re
import secrets
from collections.abc import AsyncIterable, Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

from outbox.entry import Headers
from proxy import answers
from proxy.duckbrain import rpc
from proxy.duckbrain.parsed import REMEMBER, in_namespace
from proxy.duckbrain.replies import Reply
from proxy.duckbrain.write import DOMAINS, JSON_TYPE, Refusal
from proxy.mcp import messages
from proxy.mcp.messages import Json
from proxy.mcp.relay import Down, Failed, Relay
from proxy.streams import Oversized, Send, ends_of

# Sends a call with these headers added, and gives its response.
Ask = Callable[[rpc.Message, Headers], Awaitable[Json]]

_SWITCH, _LIST_PROFILES, _SELECT_PROFILES = "switch_namespace", "list_profiles", "select_profiles"
_FITS_THE_HEADER = re.compile(r"(?! )[ -+\--~]+(?<! )")
# Once the input has ended, a call that changes nothing is waited for this long.
_LAST_WAIT = 5.0
_ASK_FOR_TOOLS_EVERY = 5.0
_MOST_AT_ONCE = 64
# A client kills its server a few seconds after closing the input, and with it any write still unrecorded.
_PATIENCE = 1.0
_ASK_IF_RECORDED_EVERY = 0.02
_TOOLS_CHANGED = rpc.as_body({"jsonrpc": "2.0", "method": "notifications/tools/list_changed"})
_ID = rb'"id"\s*:\s*(-?(?:0|[1-9]\d{0,14})|"[ !#-\[\]-~]*")\s*'
_VERSION = rb'\s*"jsonrpc"\s*:\s*"2.0"\s*'
_ID_FIRST = re.compile(rb"^\s*\{(?:%b,)?(?:\s*\"method\"\s*:\s*\"[\w/]*\"\s*,)?\s*%b," % (_VERSION, _ID))
_ID_LAST = re.compile(rb",\s*%b(?:,%b)?\}\s*$" % (_ID, _VERSION))

# What a session begins with if DuckBrain is down and has never answered its credential.
_REMEMBER = {
    "name": REMEMBER,
    "description": "Store a memory. While DuckBrain is down it is queued, and delivered later.",
    "inputSchema": {
        "type": "object",
        "properties": {
            "key": {"type": "string", "description": "A path that begins with a slash, such as /notes/1"},
            "domain": {"type": "string", "enum": list(DOMAINS)},
            "attributes": {"type": "object", "description": "Facts about the memory; may be empty"},
            "embedding_text": {"type": "string", "description": "The memory's text"},
            "namespace": {"type": "string"},
        },
        "required": ["key", "domain", "attributes", "embedding_text"],
    },
}
_SERVER = {
    "protocolVersion": messages.HANDSHAKE_VERSIONS[-1],
    "capabilities": {"tools": {"listChanged": True}},
    "serverInfo": {"name": "duckbrain", "version": "unknown"},
}


def _first_answer(call: rpc.Message, version: str) -> Json:
    """For a request of the handshake."""
    if refusal := messages.refusal_of(call, version or None):
        return refusal
    known: dict[str, Json] = {"initialize": _SERVER, "tools/list": {"tools": [_REMEMBER]}}
    response = messages.from_earlier(call, known.get(call.method)) or {}
    return messages.answering(call, response, version)


def _may_switch(call: rpc.Message) -> bool:
    return call.calls(_SWITCH) or (
        call.calls("create_namespace") and call.arguments.get("setDefault") is True
    )


class Namespace:
    """The session's own, which is named in each call that names none."""

    def __init__(self, name: str) -> None:
        self.name = self._first = name
        # The tools whose schema has no place for one.
        self._without = {"server_status", "server_http_start", "list_namespaces", _SWITCH}
        self._without |= {"create_namespace", "delete_namespace"}
        # Those that take `allNamespaces`, and refuse a namespace beside it. August has none.
        self._spanning = {"recall", "search"}

    def filled_in(self, call: rpc.Message) -> rpc.Message:
        tool, arguments = call.params.get("name"), call.params.get("arguments", {})
        if _may_switch(call) and not call.calls(_SWITCH):  # `seen` makes it this session's default alone
            return _with_params(call, call.params | {"arguments": call.arguments | {"setDefault": False}})
        if call.method != "tools/call" or not isinstance(tool, str) or tool in self._without:
            return call
        if not isinstance(arguments, dict) or arguments.get("namespace") not in (None, ""):
            return call
        if tool in self._spanning and arguments.get("allNamespaces") is True:
            return call
        fields = in_namespace(call.text, self.name)
        return rpc.Message(call.fields | {"params": fields["params"]}, rpc.as_body(fields).decode())

    async def switch(self, call: rpc.Message, version: str, listing: Callable[[], Awaitable[Reply]]) -> Json:
        """As DuckBrain does it, to a namespace that exists. `listing` raises `Failed`."""
        name = call.arguments.get("name")
        # August lists no namespace that a write has made, as the session's first may be.
        if name not in (self.name, self._first):
            listed = _names_in((await listing()).member("namespaces"))
            if name not in listed or not isinstance(name, str):
                missing = f"Namespace '{name}' not found. Use list_namespaces to see available namespaces."
                refusal = rpc.tool_result({"success": False, "error": missing}, is_error=True)
                return messages.answering(call, refusal, version)
        output = {"success": True, "previous": self.name, "current": name}
        self.name = str(name)
        return messages.answering(call, rpc.tool_result(output), version)

    def seen(self, call: rpc.Message, response: Json) -> Json:
        """Learn from a response, and have it show this namespace as the current one."""
        if call.method == "tools/list":
            for tool in _objects(rpc.as_object(response.get("result")).get("tools")):
                self._learn(str(tool.get("name")), rpc.as_object(tool.get("inputSchema")).get("properties"))
        elif _may_switch(call) and rpc.tool_output(response).get("success") is True:
            self.name = str(call.arguments.get("name"))
        elif call.calls("list_namespaces") and "currentNamespace" in (output := rpc.tool_output(response)):
            return messages.with_output(response, output | {"currentNamespace": self.name})
        return response

    def _learn(self, tool: str, properties: object) -> None:
        if not isinstance(properties, dict):
            return
        if "namespace" not in properties:
            self._without.add(tool)
        if "allNamespaces" in properties:
            self._spanning.add(tool)
        else:
            self._spanning.discard(tool)


def _objects(items: object) -> list[Json]:
    return list(map(rpc.as_object, _items(items)))


def _with_params(call: rpc.Message, params: Json) -> rpc.Message:
    fields = call.fields | {"params": params}
    return rpc.Message(fields, rpc.as_body(fields | {"id": call.id}).decode())


def _is_about_profiles(call: rpc.Message) -> bool:
    return call.method == "tools/list" or call.calls(_LIST_PROFILES) or call.calls(_SELECT_PROFILES)


class Profiles:
    """`select_profiles` is never relayed. The selection is named on each request that depends on it."""

    def __init__(self) -> None:
        self._selected: list[str] = []
        # A selection holds for the calls that follow it.
        self._in_turn = asyncio.Lock()

    async def answer(self, call: rpc.Message, version: str, ask: Ask) -> Json:
        async with self._in_turn:
            if call.calls(_SELECT_PROFILES):
                return messages.answering(call, await self._select(call, ask), version)
            response = await ask(call, _naming(self._selected))
            if "activeSelection" not in (output := rpc.tool_output(response)):
                return response
            return messages.with_output(response, output | {"activeSelection": self._selected})

    async def _select(self, call: rpc.Message, ask: Ask) -> Json:
        names = call.arguments.get("profiles")
        if not isinstance(names, list) or not all(isinstance(each, str) for each in names):
            return _refusal("`profiles` must be a list of names")
        if not all(map(_FITS_THE_HEADER.fullmatch, names)):
            return _refusal("a profile's name must be ASCII, without a comma or a space at either end")
        listing = await ask(messages.beside(call, "tools/call", name=_LIST_PROFILES, arguments={}), ())
        known = rpc.tool_output(listing)
        if known.get("success") is not True:
            # Either DuckBrain is down, which the listing tells, or it is August.
            return listing if known or "error" in listing else _refusal("this DuckBrain has no profiles")
        tools = await ask(messages.beside(call, "tools/list"), _naming(names))
        if "result" not in tools:
            return tools
        visible = _names_in(rpc.as_object(tools["result"]).get("tools"))
        every = [*_items(known.get("builtInTools")), *_items(known.get("registeredCustomTools"))]
        preview = {
            "visibleTools": visible,
            "hiddenTools": [each for each in every if each not in visible],
            "unknownProfiles": [each for each in names if each not in _names_in(known.get("profiles"))],
        }
        self._selected = names
        output = {"success": True, "selected": names, "scope": "connection", "preview": preview}
        return rpc.tool_result(output | {"note": known.get("note")})


def _naming(names: list[str]) -> Headers:
    return ((messages.PROFILES_HEADER, ",".join(names) or messages.NO_PROFILE),)


def _refusal(cause: str) -> Json:
    return rpc.tool_result({"success": False, "error": f"Nothing is selected: {cause}."}, is_error=True)


def _items(value: object) -> list[object]:
    return value if isinstance(value, list) else []


def _names_in(objects: object) -> list[object]:
    return [each.get("name") for each in _objects(objects)]


@dataclass(eq=False)
class _Call:
    message: rpc.Message
    # Makes every sending of it one write.
    call_id: str = field(default_factory=lambda: secrets.token_hex(16))
    is_cancelled: bool = False
    # Set once no other call holds it up.
    has_permit: asyncio.Event = field(default_factory=asyncio.Event)
    # It has gone ahead without the answer to an earlier write.
    is_hurried: bool = False
    task: "asyncio.Task[Json]" = field(init=False)
    # Ends when the line that it came in has been answered.
    answering: "asyncio.Task[None]" = field(init=False)

    @property
    def subject(self) -> str | None:
        """What a write is about: a key, or a record's id."""
        named = self.message.arguments.get("key" if self.message.calls(REMEMBER) else "id")
        return named if messages.is_write(self.message) and isinstance(named, str) else None

    @property
    def response(self) -> Json | None:
        """Once its task is done. None if the client wants none."""
        is_wanted = self.message.has_id and not (self.is_cancelled or self.task.cancelled())
        return self.task.result() if is_wanted else None

    @property
    def must_finish(self) -> bool:
        return messages.is_write(self.message) or _may_switch(self.message)


class McpSession:
    def __init__(self, relay: Relay, send: Send, namespace: str | None) -> None:
        self._relay = relay
        self._send = send
        self._namespace = Namespace(namespace) if namespace else None
        self._profiles = Profiles()
        self._version = ""
        self._calls: set[_Call] = set()
        self._answering: set[asyncio.Task[None]] = set()
        self._room = {is_write: asyncio.Semaphore(_MOST_AT_ONCE) for is_write in (False, True)}
        self._last_switch: _Call | None = None
        self._last_write: dict[str, _Call] = {}
        self._waiting_for_tools: asyncio.Task[None] | None = None

    async def run(self, lines: AsyncIterable[bytes | Oversized]) -> None:
        """Until `lines` end, and every write among them has its answer."""
        async for line in lines:
            if isinstance(line, Oversized) or line.strip():
                self._receive(line)
        if self._answering:
            await asyncio.wait(self._answering, timeout=_LAST_WAIT)
        for call in self._calls:
            if not call.must_finish:
                call.task.cancel()
        await asyncio.gather(*self._answering)
        if self._waiting_for_tools:
            self._waiting_for_tools.cancel()
            await asyncio.wait([self._waiting_for_tools])

    def _receive(self, line: bytes | Oversized) -> None:
        opened = _open(line)
        is_batch = isinstance(opened, rpc.Envelope) and opened.is_batch
        parts = list(map(self._begin, opened.messages)) if isinstance(opened, rpc.Envelope) else [opened]
        answering = asyncio.create_task(self._answer(parts, is_batch))
        self._answering.add(answering)
        answering.add_done_callback(self._answering.discard)
        for part in parts:
            if isinstance(part, _Call):
                part.answering = answering

    async def _answer(self, parts: Sequence[_Call | Json | None], is_batch: bool) -> None:
        calls = [part for part in parts if isinstance(part, _Call)]
        if calls:
            await asyncio.wait([call.task for call in calls])
        given = [(part, part.response if isinstance(part, _Call) else part) for part in parts]
        responses = [response for _, response in given if response]
        if responses and await self._send(rpc.as_body(responses if is_batch else responses[0])):
            for part, response in given:
                if isinstance(part, _Call) and part.subject and response and messages.is_success(response):
                    await self._relay.hear(part.call_id)
        for call in calls:
            self._calls.remove(call)
            if call.subject and self._last_write.get(call.subject) is call:
                del self._last_write[call.subject]

    def _begin(self, message: rpc.Message) -> _Call | Json | None:
        """A call that is under way, or the answer to a message that is none."""
        fields = message.fields
        if "method" not in fields and ("result" in fields or "error" in fields):
            return None
        has_bad_id = message.has_id and not isinstance(message.id, str | int)
        if fields.get("jsonrpc") != "2.0" or not message.method or has_bad_id:
            rule = 'a request needs "jsonrpc": "2.0", a method, and an id that is a string or an integer'
            return messages.error(messages.INVALID_REQUEST, rule) | {"id": message.id}
        # None is relayed. DuckBrain keeps no session, so the id in a cancellation could be anybody's.
        if message.is_notification:
            if message.method == "notifications/cancelled":
                self._cancel(message.params.get("requestId"))
            return None

        call = _Call(message)
        # A switch holds for the calls that follow it and for no other, and writes to a key keep their order.
        switch = self._last_switch if message.method == "tools/call" else None
        writes = []
        if _may_switch(message):
            writes = [each for each in self._calls if messages.is_write(each.message)]
            self._last_switch = call
        elif call.subject:
            writes = [self._last_write[call.subject]] if call.subject in self._last_write else []
            self._last_write[call.subject] = call
        call.task = asyncio.create_task(self._carry_out(call, switch, writes))
        call.task.add_done_callback(lambda _: call.has_permit.set())
        self._calls.add(call)
        return call

    def _cancel(self, request_id: object) -> None:
        for call in self._calls:
            if call.message.has_id and call.message.id == request_id:
                call.is_cancelled = True
                if not call.must_finish:
                    call.task.cancel()

    async def _carry_out(self, call: _Call, switch: _Call | None, writes: list[_Call]) -> Json:
        if switch and not switch.task.done():
            await asyncio.wait([switch.task])
        version = messages.version_of(call.message) or self._version
        try:
            return await self._respond(call, writes, version)
        except Failed as failed:
            return messages.failure(call.message, failed.fields, version)
        except Exception as error:  # its text could hold a key
            fault = Failed(answers.OUTCOME_UNKNOWN, f"the bridge met a {type(error).__name__}")
            return messages.failure(call.message, fault.fields, version)

    async def _respond(self, call: _Call, writes: list[_Call], version: str) -> Json:
        namespace = self._namespace
        message = namespace.filled_in(call.message) if namespace else call.message
        for write in writes:
            if _may_switch(message) and not (namespace or write.message.arguments.get("namespace")):
                await asyncio.wait([write.task])  # it goes to the namespace that is active when it is sent
            else:
                await self._follow(call, write)
        if namespace and message.calls(_SWITCH):
            return await namespace.switch(message, version, self._relay.namespaces)
        async with self._room[messages.is_write(message)]:
            call.has_permit.set()
            ask = partial(self._ask, version, call.call_id)
            if _is_about_profiles(message):
                response = await self._profiles.answer(message, version, ask)
            else:
                response = await ask(message)
        if message.calls(_SELECT_PROFILES) and messages.is_success(response):
            await self._send(_TOOLS_CHANGED)
        if message.method == "initialize":
            self._version = messages.as_version(rpc.as_object(response.get("result")).get("protocolVersion"))
        return namespace.seen(call.message, response) if namespace else response

    async def _follow(self, call: _Call, write: _Call) -> None:
        """Wait until an earlier write is answered or, if that takes long, recorded."""
        # Until its success is heard, the same words again would count as its retry.
        answered = write.task if write.answering is call.answering else write.answering
        await write.has_permit.wait()
        while not await _ends(answered, within=_ASK_IF_RECORDED_EVERY):
            if write.task.done() or await self._relay.is_waiting(write.call_id):
                patience = 0 if call.is_hurried or write.is_hurried else _PATIENCE
                call.is_hurried |= not await _ends(answered, within=patience)
                return

    async def _ask(self, version: str, call_id: str, message: rpc.Message, added: Headers = ()) -> Json:
        try:
            return await self._relay.ask(message, version, call_id, added)
        except Down:
            if not messages.is_handshake(message):
                raise
        response = _first_answer(message, version)
        if message.method == "tools/list" and "result" in response and not self._waiting_for_tools:
            self._waiting_for_tools = asyncio.create_task(self._wait_for_tools(message, version))
        return response

    async def _wait_for_tools(self, listing: rpc.Message, version: str) -> None:
        """The client has only `remember`. Tell it when there is more."""
        while self._waiting_for_tools:
            await asyncio.sleep(_ASK_FOR_TOOLS_EVERY)
            with suppress(Failed):
                await self._relay.ask(listing, version)
                await self._send(_TOOLS_CHANGED)
                self._waiting_for_tools = None


async def _ends(task: "asyncio.Task[object]", *, within: float) -> bool:
    await asyncio.wait([task], timeout=within)
    return task.done()


def _open(line: bytes | Oversized) -> rpc.Envelope | Json:
    """Its messages, or the error that answers it."""
    if isinstance(line, Oversized):
        return _unread(messages.INVALID_REQUEST, "the line is too long, so nothing of it is stored", *line)
    try:
        line.decode()  # DuckBrain would store a replacement character
        envelope = rpc.open_envelope([JSON_TYPE], line.strip(), limit=len(line))
    except UnicodeDecodeError:
        return _unread(messages.PARSE_ERROR, "the line is not UTF-8", *ends_of(line))
    except Refusal as refusal:
        return _unread(messages.INVALID_REQUEST, str(refusal), *ends_of(line))
    if envelope.messages:
        return envelope
    if envelope.is_batch:
        return messages.error(messages.INVALID_REQUEST, "the batch is empty")
    return messages.error(messages.PARSE_ERROR, "the line is not valid JSON")


def _unread(code: int, message: str, head: bytes, tail: bytes) -> Json:
    """Without its id, a client would wait for the call's answer for ever."""
    found = _ID_FIRST.search(head) or _ID_LAST.search(tail)
    return messages.error(code, message) | {"id": found and json.loads(found[1])}
