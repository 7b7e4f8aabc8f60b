"""A session's own namespace. DuckBrain has one active namespace for everybody, which this leaves alone."""

from collections.abc import Awaitable, Callable

from proxy.duckbrain import remember, results, rpc
from proxy.duckbrain.replies import Reply
from proxy.duckbrain.results import Json

SWITCH = "switch_namespace"


def may_switch(call: rpc.Message) -> bool:
    return call.calls(SWITCH) or (call.calls("create_namespace") and call.arguments.get("setDefault") is True)


class Namespace:
    def __init__(self, name: str) -> None:
        self.name = self._first = name
        # The tools whose schema has no place for one.
        self._without = {"server_status", "server_http_start", "list_namespaces", SWITCH}
        self._without |= {"create_namespace", "delete_namespace"}
        # Those that take `allNamespaces`, and refuse a namespace beside it. August has none.
        self._spanning = {"recall", "search"}

    def filled_in(self, call: rpc.Message) -> rpc.Message:
        tool, arguments = call.params.get("name"), call.params.get("arguments", {})
        if may_switch(call) and not call.calls(SWITCH):  # `seen` makes it this session's default alone
            return _with_params(call, call.params | {"arguments": call.arguments | {"setDefault": False}})
        if call.method != "tools/call" or not isinstance(tool, str) or tool in self._without:
            return call
        if not isinstance(arguments, dict) or arguments.get("namespace") not in (None, ""):
            return call
        if tool in self._spanning and arguments.get("allNamespaces") is True:
            return call
        fields = remember.in_namespace(call.text, self.name)
        return rpc.Message(call.fields | {"params": fields["params"]}, rpc.as_body(fields).decode())

    async def switch(self, call: rpc.Message, version: str, listing: Callable[[], Awaitable[Reply]]) -> Json:
        """As DuckBrain does it, to a namespace that exists. `listing` raises `Failed`."""
        name = call.arguments.get("name")
        # August lists no namespace that a write has made, as the session's first may be.
        if name not in (self.name, self._first):
            listed = _objects((await listing()).member("namespaces"))
            if name not in [each.get("name") for each in listed] or not isinstance(name, str):
                missing = f"Namespace '{name}' not found. Use list_namespaces to see available namespaces."
                refusal = rpc.tool_result({"success": False, "error": missing}, is_error=True)
                return results.answering(call, refusal, version)
        output = {"success": True, "previous": self.name, "current": name}
        self.name = str(name)
        return results.answering(call, rpc.tool_result(output), version)

    def seen(self, call: rpc.Message, response: Json) -> Json:
        """Learn from a response, and have it show this namespace as the current one."""
        if call.method == "tools/list":
            for tool in _objects(rpc.as_object(response.get("result")).get("tools")):
                self._learn(str(tool.get("name")), rpc.as_object(tool.get("inputSchema")).get("properties"))
        elif may_switch(call) and rpc.tool_output(response).get("success") is True:
            self.name = str(call.arguments.get("name"))
        elif call.calls("list_namespaces") and "currentNamespace" in (output := rpc.tool_output(response)):
            return rpc.with_output(response, output | {"currentNamespace": self.name})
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
    return [rpc.as_object(each) for each in items] if isinstance(items, list) else []


def _with_params(call: rpc.Message, params: Json) -> rpc.Message:
    fields = call.fields | {"params": params}
    return rpc.Message(fields, rpc.as_body(fields | {"id": call.id}).decode())
