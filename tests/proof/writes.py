"""What a caller wants done, and how its requests and their answers are spelt in REST and in MCP."""

import json
from dataclasses import dataclass, field, replace


@dataclass(eq=False)
class Write:
    """One thing that a caller wants done, however many requests that takes."""

    key: str
    # None for a removal.
    content: str | None
    namespace: str | None = "h3"
    domain: str = "event"
    headers: dict = field(default_factory=dict)
    # The record to replace or remove.
    old_id: str | None = None
    by_mcp: bool = False

    @property
    def method(self):
        if self.by_mcp or not self.old_id:
            return "POST"
        return "PUT" if self.content else "DELETE"

    @property
    def operation(self):
        return ("replace" if self.content else "remove") if self.old_id else "create"

    @property
    def name(self):
        return ("forget" if self.old_id else "remember") if self.by_mcp else self.method

    @property
    def target(self):
        if self.by_mcp:
            return "/mcp"
        path = "/api/memories" + (f"/{self.old_id}" if self.old_id else "")
        return path + (f"?namespace={self.namespace}" if self.namespace else "")

    def body(self, request_id=""):
        """A retry over MCP has another request id."""
        named = {"key": self.key, "domain": self.domain}
        if not self.by_mcp:
            fields = ({} if self.old_id else named) | {"content": self.content}
            return json.dumps(fields).encode() if self.content else b""
        arguments = (
            {"id": self.old_id} if self.old_id else named | {"embedding_text": self.content, "attributes": {}}
        )
        arguments |= {"namespace": self.namespace} if self.namespace else {}
        params = {"name": "forget" if self.old_id else "remember", "arguments": arguments}
        return json.dumps(
            {"jsonrpc": "2.0", "id": request_id, "method": "tools/call", "params": params}
        ).encode()

    def read_answer(self, status, body):
        """Whether a caller takes this answer for a success, and the id of the new record that it names."""
        if status >= 300:
            return False, None
        fields = json.loads(body or b"{}")
        if self.by_mcp:
            result = fields.get("result", {"isError": True})
            if result.get("isError"):
                return False, None
            fields = json.loads(result["content"][0]["text"])
        return True, fields.get("id") if self.content else None

    @property
    def place(self):
        return (self.namespace or "default", self.key)

    @property
    def value(self):
        return (*self.place, self.content)

    @property
    def request(self):
        """Equal for two writes that the proxy cannot tell apart."""
        return (self.method, self.target, self.body(), *self.headers.items())

    def may_repeat(self, earlier):
        """Without an `Idempotency-Key`, it may also join a write that had one."""
        unkeyed = {name: value for name, value in earlier.headers.items() if name != "Idempotency-Key"}
        return self.request in (earlier.request, replace(earlier, headers=unkeyed).request)

    @property
    def is_known_again(self):
        """Whether the proxy can be sure that a repeat is the same write."""
        return "Idempotency-Key" in self.headers or bool(self.old_id)
