"""Write to DuckBrain through an outbox: success means that the memory was read back.

    async with duckbrain_proxy.open_proxy(upstream=URL, outbox=PATH) as proxy:
        record = await proxy.write(namespace="h3", key="/tick/1", content="...")

The names in `__all__`, and `proxy.testing`, are the Python API.
"""

from duckbrain_proxy._errors import (
    EntryUnchanged,
    Error,
    NoSuchEntry,
    OutboxUnavailable,
    WriteRefused,
    WriteUnconfirmed,
)
from duckbrain_proxy._proxy import Proxy, open_proxy
from duckbrain_proxy._results import Check, Entry, Finding, Record, State, Status

__all__ = [
    "Check",
    "Entry",
    "EntryUnchanged",
    "Error",
    "Finding",
    "NoSuchEntry",
    "OutboxUnavailable",
    "Proxy",
    "Record",
    "State",
    "Status",
    "WriteRefused",
    "WriteUnconfirmed",
    "open_proxy",
]
