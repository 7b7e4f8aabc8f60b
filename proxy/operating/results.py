"""What the actions give. Apart from them, so that a command which only looks need not import delivery."""

from typing import NamedTuple

from outbox.entry import Entry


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
