"""Write to DuckBrain through an outbox: success means that the memory was read back.

    record = duckbrain_proxy.write(namespace="h3", key="/tick/1", content="...")

The outbox, DuckBrain's address and the key are the ones that the commands use. `open_proxy` is for
asynchronous programs, and can inspect and mend the outbox too.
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
from duckbrain_proxy._proxy import Proxy, open_proxy, write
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
    "write",
]
