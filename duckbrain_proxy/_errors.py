"""What the API raises, apart from `ValueError` and `TypeError` for a bad argument."""

from duckbrain_proxy._results import Entry


class Error(Exception):
    """`entry` is the entry that it is about, if there is one. The message names it too."""

    def __init__(self, message: str, *, entry: Entry | None = None) -> None:
        super().__init__(message)
        self.entry = entry


class WriteRefused(Error):
    """The guard or DuckBrain refused the write. It is not stored, and the proxy will not send it again.

    `status` is the refusal's HTTP status, if known. A rejected entry keeps a body of up to 1 MiB.
    """

    def __init__(self, message: str, *, entry: Entry | None = None, status: int | None = None) -> None:
        super().__init__(message, entry=entry)
        self.status = status


class WriteUnconfirmed(Error):
    """The write is recorded, but has not been read back. The message says what will deliver it."""

    entry: Entry


class EntryUnchanged(Error):
    """The entry cannot be retried or discarded as it stands."""

    entry: Entry


class NoSuchEntry(Error):
    """The outbox has no entry with `entry_id`."""

    def __init__(self, message: str, *, entry_id: int = 0) -> None:
        super().__init__(message)
        self.entry_id = entry_id


class OutboxUnavailable(Error):
    """The outbox cannot be used, is full, or belongs to another DuckBrain."""
