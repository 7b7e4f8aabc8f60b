"""A session's own profiles.

Over HTTP, `select_profiles` sets one list of tools for every client of the daemon. So the bridge never
relays it. It keeps the selection, and names it on each request whose answer depends on it.
"""

import asyncio
import re
from collections.abc import Awaitable, Callable

from outbox.entry import Headers
from proxy.duckbrain import results, rpc
from proxy.duckbrain.profiles import HEADER, LIST, NONE, SELECT
from proxy.duckbrain.results import Json

# Sends a call with these headers added, and gives its response.
Ask = Callable[[rpc.Message, Headers], Awaitable[Json]]

_FITS_THE_HEADER = re.compile(r"(?! )[ -+\--~]+(?<! )")


def is_about_profiles(call: rpc.Message) -> bool:
    return call.method == "tools/list" or call.calls(LIST) or call.calls(SELECT)


class Profiles:
    def __init__(self) -> None:
        self._selected: list[str] = []
        # A selection holds for the calls that follow it.
        self._in_turn = asyncio.Lock()

    async def answer(self, call: rpc.Message, version: str, ask: Ask) -> Json:
        async with self._in_turn:
            if call.calls(SELECT):
                return results.answering(call, await self._select(call, ask), version)
            response = await ask(call, _naming(self._selected))
            if "activeSelection" not in (output := rpc.tool_output(response)):
                return response
            return rpc.with_output(response, output | {"activeSelection": self._selected})

    async def _select(self, call: rpc.Message, ask: Ask) -> Json:
        names = call.arguments.get("profiles")
        if not isinstance(names, list) or not all(isinstance(each, str) for each in names):
            return _refusal("`profiles` must be a list of names")
        if not all(map(_FITS_THE_HEADER.fullmatch, names)):
            return _refusal("a profile's name must be ASCII, without a comma or a space at either end")
        listing = await ask(rpc.beside(call, "tools/call", name=LIST, arguments={}), ())
        known = rpc.tool_output(listing)
        if known.get("success") is not True:
            # Either DuckBrain is down, which the listing tells, or it is August.
            return listing if known or "error" in listing else _refusal("this DuckBrain has no profiles")
        tools = await ask(rpc.beside(call, "tools/list"), _naming(names))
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
    return ((HEADER, ",".join(names) or NONE),)


def _refusal(cause: str) -> Json:
    return rpc.tool_result({"success": False, "error": f"Nothing is selected: {cause}."}, is_error=True)


def _items(value: object) -> list[object]:
    return value if isinstance(value, list) else []


def _names_in(objects: object) -> list[object]:
    return [rpc.as_object(each).get("name") for each in _items(objects)]
