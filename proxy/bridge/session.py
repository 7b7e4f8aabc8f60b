"""One client's session: which lines are calls, what each call waits for, and which get an answer."""

import asyncio
import json
import re
import secrets
from collections.abc import AsyncIterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

from outbox.entry import Headers
from proxy.bridge.first import first_answer
from proxy.bridge.namespace import SWITCH, Namespace, may_switch
from proxy.bridge.profiles import Profiles, is_about_profiles
from proxy.bridge.relay import Down, Failed, Relay
from proxy.bridge.stdio import Oversized, Send, ends_of
from proxy.duckbrain import remember, results, rpc
from proxy.duckbrain.body import JSON_TYPE, Refusal
from proxy.duckbrain.profiles import SELECT
from proxy.duckbrain.results import Json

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


@dataclass(eq=False)
class _Call:
    message: rpc.Message
    # Makes every sending of it one write.
    call_id: str = field(default_factory=lambda: secrets.token_hex(16))
    is_cancelled: bool = False
    # Set once no other call holds it up.
    has_turn: asyncio.Event = field(default_factory=asyncio.Event)
    # It has gone ahead without the answer to an earlier write.
    is_hurried: bool = False
    task: "asyncio.Task[Json]" = field(init=False)
    # Ends when the line that it came in has been answered.
    answering: "asyncio.Task[None]" = field(init=False)

    @property
    def subject(self) -> str | None:
        """What a write is about: a key, or a record's id."""
        named = self.message.arguments.get("key" if self.message.calls(remember.TOOL) else "id")
        return named if results.is_write(self.message) and isinstance(named, str) else None

    @property
    def response(self) -> Json | None:
        """Once its task is done. None if the client wants none."""
        is_wanted = self.message.has_id and not (self.is_cancelled or self.task.cancelled())
        return self.task.result() if is_wanted else None

    @property
    def must_finish(self) -> bool:
        return results.is_write(self.message) or may_switch(self.message)


class Session:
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
                if isinstance(part, _Call) and part.subject and response and results.is_success(response):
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
            return results.error(results.INVALID_REQUEST, rule) | {"id": message.id}
        # None is relayed. DuckBrain keeps no session, so the id in a cancellation could be anybody's.
        if message.is_notification:
            if message.method == "notifications/cancelled":
                self._cancel(message.params.get("requestId"))
            return None

        call = _Call(message)
        # A switch holds for the calls that follow it and for no other, and writes to a key keep their order.
        switch = self._last_switch if message.method == "tools/call" else None
        writes = []
        if may_switch(message):
            writes = [each for each in self._calls if results.is_write(each.message)]
            self._last_switch = call
        elif call.subject:
            writes = [self._last_write[call.subject]] if call.subject in self._last_write else []
            self._last_write[call.subject] = call
        call.task = asyncio.create_task(self._carry_out(call, switch, writes))
        call.task.add_done_callback(lambda _: call.has_turn.set())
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
        version = results.version_of(call.message) or self._version
        try:
            return await self._respond(call, writes, version)
        except Failed as failed:
            return results.failure(call.message, failed.fields, version)
        except Exception as error:  # its text could hold a key
            fault = Failed(results.OUTCOME_UNKNOWN, f"the bridge met a {type(error).__name__}")
            return results.failure(call.message, fault.fields, version)

    async def _respond(self, call: _Call, writes: list[_Call], version: str) -> Json:
        namespace = self._namespace
        message = namespace.filled_in(call.message) if namespace else call.message
        for write in writes:
            if may_switch(message) and not (namespace or write.message.arguments.get("namespace")):
                await asyncio.wait([write.task])  # it goes to the namespace that is active when it is sent
            else:
                await self._follow(call, write)
        if namespace and message.calls(SWITCH):
            return await namespace.switch(message, version, self._relay.namespaces)
        async with self._room[results.is_write(message)]:
            call.has_turn.set()
            ask = partial(self._ask, version, call.call_id)
            if is_about_profiles(message):
                response = await self._profiles.answer(message, version, ask)
            else:
                response = await ask(message)
        if message.calls(SELECT) and results.is_success(response):
            await self._send(_TOOLS_CHANGED)
        if message.method == "initialize":
            self._version = results.as_version(rpc.as_object(response.get("result")).get("protocolVersion"))
        return namespace.seen(call.message, response) if namespace else response

    async def _follow(self, call: _Call, write: _Call) -> None:
        """Wait until an earlier write is answered or, if that takes long, recorded."""
        # Until its success is heard, the same words again would count as its retry.
        answered = write.task if write.answering is call.answering else write.answering
        await write.has_turn.wait()
        while not await _ends(answered, within=_ASK_IF_RECORDED_EVERY):
            if write.task.done() or await self._relay.is_waiting(write.call_id):
                patience = 0 if call.is_hurried or write.is_hurried else _PATIENCE
                call.is_hurried |= not await _ends(answered, within=patience)
                return

    async def _ask(self, version: str, call_id: str, message: rpc.Message, added: Headers = ()) -> Json:
        try:
            return await self._relay.ask(message, version, call_id, added)
        except Down:
            if not results.is_handshake(message):
                raise
        response = first_answer(message, version)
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
        return _unread(results.INVALID_REQUEST, "the line is too long, so nothing of it is stored", *line)
    try:
        line.decode()  # DuckBrain would store a replacement character
        envelope = rpc.open_envelope([JSON_TYPE], line.strip(), limit=len(line))
    except UnicodeDecodeError:
        return _unread(results.PARSE_ERROR, "the line is not UTF-8", *ends_of(line))
    except Refusal as refusal:
        return _unread(results.INVALID_REQUEST, str(refusal), *ends_of(line))
    if envelope.messages:
        return envelope
    if envelope.is_batch:
        return results.error(results.INVALID_REQUEST, "the batch is empty")
    return results.error(results.PARSE_ERROR, "the line is not valid JSON")


def _unread(code: int, message: str, head: bytes, tail: bytes) -> Json:
    """Without its id, a client would wait for the call's answer for ever."""
    found = _ID_FIRST.search(head) or _ID_LAST.search(tail)
    return results.error(code, message) | {"id": found and json.loads(found[1])}
