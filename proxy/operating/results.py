"""What the actions give. Apart from them, so that a command which only looks need not import delivery."""

from typing import NamedTuple

from outbox.entry import Entry
from proxy.health.words import count_of


class Done(NamedTuple):
    changed: list[Entry]
    # Entry ids, each with the reason why it was left.
    left: list[tuple[int, str]]


class Paused(NamedTuple):
    paused: bool
    # False if it was so already.
    changed: bool
    # How many entries are yet to be delivered.
    open: int

    @property
    def sentence(self) -> str:
        if self.paused:
            return f"{'Paused' if self.changed else 'Already paused'}, with {count_of(self.open)} open."
        return f"{'Resumed' if self.changed else 'It was not paused'}, with {count_of(self.open)} to deliver."
