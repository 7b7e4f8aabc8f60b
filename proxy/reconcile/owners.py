"""Whose a key is, in a namespace that several projects share. No I/O."""

import re
from dataclasses import dataclass
from functools import cached_property

from proxy.reconcile.keys import Family, project_named


class KeysShared(ValueError):
    """Two projects count the same keys, so each would take the other's narrations for its own."""

    def __init__(self, first: str, second: str, keys: str) -> None:
        super().__init__(
            f"the projects {first!r} and {second!r} share a namespace and both count {keys}; "
            "give each a `key_template` or `key_prefix` of its own"
        )
        self.projects = first, second


@dataclass(frozen=True)
class Owners:
    """Raises `KeysShared`. A family is its project's for all ticks, future ones too."""

    # Each with the name of its project.
    families: tuple[tuple[str, Family], ...]
    prefixes: tuple[tuple[str, str], ...]
    namespace: str

    def __post_init__(self) -> None:
        # Run ids differ between projects, so these can share a family. Its keys with numbers are nobody's.
        of_runs = {(name, each.head, each.tail) for name, each in self.families if each.is_run}
        claims = [
            (name, str(each._replace(width=0)))
            for name, each in self.families
            if (name, each.head, each.tail) not in of_runs
        ]
        first_claims: dict[str, str] = {}
        for name, keys in (*claims, *self.prefixes):
            if (first := first_claims.setdefault(keys, name)) != name:
                raise KeysShared(first, name, keys)

    def is_foreign(self, project: str, key: str) -> bool:
        owners = self.of(key)
        return owners is not None and project not in owners

    def of(self, key: str) -> set[str] | None:
        """None if no project claims the key, and empty if several dispute it. A family outranks a prefix."""
        starts = [key[:length] for length in self._lengths]
        claims = [
            (name, family.is_run)
            for start in starts
            for name, family, pattern in self._by_head.get(start, ())
            if pattern.fullmatch(key)
        ]
        if names := {name for name, _ in claims}:
            return names if len(names) == 1 or all(is_run for _, is_run in claims) else set()
        return next(({self._by_prefix[start]} for start in starts if start in self._by_prefix), None)

    @cached_property
    def _by_head(self) -> dict[str, list[tuple[str, Family, re.Pattern[str]]]]:
        by_head: dict[str, list[tuple[str, Family, re.Pattern[str]]]] = {}
        for name, family in self.families:
            by_head.setdefault(family.head, []).append((name, family, re.compile(family.pattern)))
        return by_head

    @cached_property
    def _by_prefix(self) -> dict[str, str]:
        """A project that alone has its keys under /project/NAME/ has the other keys there too."""
        homes: dict[str, set[str]] = {}
        for name, start in (*((name, each.head) for name, each in self.families), *self.prefixes):
            if (home := project_named(start)) not in (None, self.namespace):
                homes.setdefault(f"{start[: start.index('/', 1)]}/{home}/", set()).add(name)
        alone = {home: names.pop() for home, names in homes.items() if len(names) == 1}
        return alone | {prefix: name for name, prefix in self.prefixes}

    @cached_property
    def _lengths(self) -> list[int]:
        """The longest first. There are few, so a look-up costs the same however many projects there are."""
        return sorted(set(map(len, (*self._by_head, *self._by_prefix))), reverse=True)
