"""One error for all the ways in which the evidence about DuckBrain can be incomplete."""

from collections.abc import Iterator
from contextlib import contextmanager

from outbox.files import OutboxError
from proxy.duckbrain.files import StoreError
from proxy.duckbrain.reads import ReadFailed
from proxy.duckbrain.replies import NoReply, TooLarge
from proxy.tasks import RetryLater


class NoVerdict(Exception):
    """The evidence is incomplete, so nothing may be concluded or written. The message names the cause."""

    @property
    def status(self) -> int | None:
        """Of the read that failed."""
        return self.__cause__.status if isinstance(self.__cause__, ReadFailed) else None

    @property
    def is_denied(self) -> bool:
        return isinstance(self.__cause__, ReadFailed) and self.__cause__.denied


@contextmanager
def or_no_verdict() -> Iterator[None]:
    """Turns every failure to get at the evidence into `NoVerdict`."""
    try:
        yield
    except ReadFailed as error:
        advice = "; give a key that may read the namespace, in DUCKBRAIN_API_KEY or --api-key-file"
        raise NoVerdict(f"{error}{advice if error.denied else ''}") from error
    except TooLarge as error:
        raise NoVerdict("a reply from DuckBrain is too large to read") from error
    except (RetryLater, NoReply, StoreError, OutboxError) as error:
        raise NoVerdict(str(error)) from error
