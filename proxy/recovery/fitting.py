"""Chooses and orders lines so that August can read them together. No I/O."""

from collections.abc import Callable, Sequence

from proxy.duckbrain.inference import BATCH_ROWS, Found


def examples(lines: Sequence[int], shapes: Sequence[int], owners: Sequence[int]) -> set[int]:
    """The owner of the first line of each shape. A record and its tombstone have one owner."""
    return {owners[line] for line in {shapes[line]: line for line in reversed(lines)}.values()}


def examples_first(lines: Sequence[int], shapes: Sequence[int], owners: Sequence[int]) -> Sequence[int]:
    """The order for one file. August samples only the start of a long file, so each shape must be there."""
    if len(lines) <= BATCH_ROWS:
        return lines
    first = examples(lines, shapes, owners)
    return [line for line in lines if owners[line] in first] + [
        line for line in lines if owners[line] not in first
    ]


def left_out(
    groups: list[int], trial: Callable[[set[int]], list[tuple[Found, int | None]]]
) -> dict[int, Found]:
    """Which groups of lines must stay out for the rest to be readable, and why. Earlier ones have priority.

    `trial` gives what is wrong when just those groups are in, each fault with the group that is to blame if
    that is certain. A clash has two sides, so it is found by halving.
    """
    taken: set[int] = set()
    while True:
        out: dict[int, Found] = {}
        batches, before = [groups], len(taken)
        while batches:
            batch = batches.pop()
            faults = trial(taken.union(batch))
            blamed = {group: found for found, group in faults if group is not None and group not in taken}
            if not faults:
                taken.update(batch)
            elif blamed:
                out |= blamed
                if rest := [group for group in batch if group not in blamed]:
                    batches.append(rest)
            elif len(batch) > 1:
                batches += batch[len(batch) // 2 :], batch[: len(batch) // 2]
            else:
                out |= dict.fromkeys(batch, faults[0][0])
        # A line can make room for an earlier one: text in a column lets it take a huge integer.
        if not out or len(taken) == before:
            return out
        groups = [group for group in groups if group in out]
