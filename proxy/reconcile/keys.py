"""Which keys count as a tick's narration, and which one a backfill gets. No I/O.

A *family* is a set of keys that differ only in their tick, such as `/tick/{tick}`. A project's `KeyPolicy`
accepts one or more families, each for all ticks or for some. It sorts every key that belongs to a tick into
one of three kinds. With `/tick/{tick}` accepted in the namespace h3:

    /tick/7               accepted   the narration of tick 7
    /project/h3/tick/7    misfiled   its narration under a key that does not count; a backfill copies it
    /tick/7/summary       wrong      something else about tick 7; it never counts and is never copied

What always holds:

- The key that a backfill gets counts for that tick, so the next census finds no gap there.
- Where projects share a namespace, a key that `Owners` gives to one is never counted or written by another.
"""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from enum import Enum, auto
from functools import cached_property
from itertools import groupby
from typing import NamedTuple

_DEFAULT_TEMPLATES = ("{prefix}{tick}/chain", "{prefix}{tick}", "/tick/{tick}")

_ALL_TICKS = range(1, 2**63 - 1)
_TICK = re.compile(r"\{(?:tick(?::0([1-9])d?)?|(run))\}")
_SPAN = re.compile(r"(\d{1,18})?(-)?(\d{1,18})?", re.ASCII)
_MOST_SPANS = 12
_NUMBER = "([0-9]{1,18})"
_PROJECT = re.compile(r"/projects?/([^/]+)/")

# Run ids, which newer ledgers have beside tick numbers or in their place: `garden-2026-10-01-09-30-00`.
# The stamp says when the run began. The seconds may be left out.
STAMP = r"2[0-9]{3}(?:-[0-9]{2}){4,5}"
_NAME = r"(?:[\w.-]{1,200}?-)?"
# What a scheduler adds when it starts a run again, such as `-nudge1`.
_SUFFIX = r"(?:(?![0-9])[\w.+~-]{1,100})?"
RUN_ID = f"{_NAME}{STAMP}{_SUFFIX}"

_RUN_ID = re.compile(f"{_NAME}({STAMP}){_SUFFIX}")


def is_run_id(text: str) -> bool:
    return _RUN_ID.fullmatch(text) is not None


def run_number(run_id: str) -> int:
    """The number of a tick that has none: the digits of its run id's time, such as 20261001093000.

    They sort runs by time, and unlike a place in the ledger they outlast its rewriting.
    """
    return int(stamp_of(run_id).replace("-", "").ljust(14, "0"))


def stamp_of(run_id: str) -> str:
    return _parsed(run_id)[1]


def without_suffix(run_id: str) -> str:
    return run_id[: _parsed(run_id).end(1)]


def identity(run_id: str) -> tuple[int, str]:
    """Equal for the ids of one run, whose rows may differ in the name before the time."""
    return run_number(run_id), run_id[_parsed(run_id).end(1) :]


def _parsed(run_id: str) -> re.Match[str]:
    match = _RUN_ID.fullmatch(run_id)
    assert match is not None
    return match


def run_time(run_id: str) -> datetime | None:
    with suppress(ValueError):
        return datetime.strptime(str(run_number(run_id)), "%Y%m%d%H%M%S")
    return None


class Template(NamedTuple):
    """A family of keys as it is written, for any namespace."""

    head: str
    width: int
    tail: str
    ticks: range = _ALL_TICKS
    is_run: bool = False

    def family(self, namespace: str) -> "Family":
        return Family(_expand(self.head, namespace), self.width, _expand(self.tail, namespace), self.is_run)


class Family(NamedTuple):
    """The keys that differ only in their tick."""

    head: str
    width: int
    tail: str
    # Whether the keys have the tick's run id, and not its number.
    is_run: bool = False

    def key(self, tick: int | str) -> str:
        return f"{self.head}{str(tick).zfill(self.width)}{self.tail}"

    @property
    def pattern(self) -> str:
        """With one group. Only the spelling that `key` gives: `/tick/007` is not the key of tick 7."""
        width = self.width
        tick = f"[0-9]{{{width}}}|[1-9][0-9]{{{width},17}}" if width else "[1-9][0-9]{0,17}"
        return f"{re.escape(self.head)}({RUN_ID if self.is_run else tick}){re.escape(self.tail)}"

    def __str__(self) -> str:
        place = "run" if self.is_run else f"tick:0{self.width}d" if self.width else "tick"
        return f"{self.head}{{{place}}}{self.tail}"


class Fit(Enum):
    ACCEPTED = auto()
    MISFILED = auto()
    WRONG = auto()


# Looking it up on the enum is slow, for a million keys.
_ACCEPTED = Fit.ACCEPTED


class Filing(NamedTuple):
    """The tick that a key belongs to, and how well."""

    tick: int
    family: Family
    fit: Fit


def parse_template(text: str) -> Template:
    """Raises `ValueError`."""
    parts = _TICK.split(text)
    if len(parts) != 4:
        raise ValueError(f"{text!r} must have {{tick}} or {{run}} once, as in /tick/{{tick}}")
    head, width, run, tail = parts
    if re.search("[{}]", _expand(head + tail, "")):
        raise ValueError(f"{text!r} has braces other than {{ns}}, {{prefix}}, {{tick}} and {{run}}")
    if not _expand(head, "").startswith("/") or not text.isprintable() or text != text.strip():
        raise ValueError(f"{text!r} is no key: it must start with / or {{prefix}}, and end without a space")
    return Template(head, int(width or 0), tail, is_run=bool(run))


def parse_accepted(text: str) -> Template:
    """`TEMPLATE`, or `TEMPLATE@FROM-TO` with either end left open. Raises `ValueError`."""
    template, at, span = text.rpartition("@")
    if not at or "}" in span or "/" in span:
        return parse_template(text)
    return parse_template(template)._replace(ticks=_span(span))


def parse_ticks(text: str) -> tuple[range, ...]:
    """A list such as `400,405-409`. Raises `ValueError`."""
    return tuple(_span(part.replace(" ", "")) for part in text.split(","))


def spans(numbers: Iterable[int]) -> str:
    """Rising numbers as `1, 4-6`, cut short if that is long."""
    runs = [
        [number for _, number in run]
        for _, run in groupby(enumerate(numbers), lambda pair: pair[1] - pair[0])
    ]
    shown = ", ".join(f"{run[0]}-{run[-1]}" if run[1:] else str(run[0]) for run in runs[:_MOST_SPANS])
    more = sum(map(len, runs[_MOST_SPANS:]))
    return f"{shown} and {more:,} more" if more else shown


def parse_prefix(text: str) -> str:
    """Raises `ValueError`."""
    if not text.startswith("/") or not text.isprintable() or text != text.strip() or re.search("[{}]", text):
        raise ValueError(f"{text!r} is not the start of a key, such as /project/helix/status")
    return text


def _span(text: str) -> range:
    text = str(run_number(text)) if is_run_id(text) else text
    match = _SPAN.fullmatch(text)
    if match and (match[1] or match[3]) and (match[2] or not match[3]):
        first = int(match[1] or 1)
        last = int(match[3] or (_ALL_TICKS[-1] if match[2] else first))
        if 0 <= first <= last and last:
            return range(first, last + 1)
    raise ValueError(f"{text!r} is not a tick or a range of ticks, such as 400 or 405-409")


def _expand(text: str, namespace: str) -> str:
    return text.replace("{prefix}", "/project/{ns}/tick/").replace("{ns}", namespace)


def project_named(key: str) -> str | None:
    """The project that a key, or the start of one, has in its path."""
    return match[1] if (match := _PROJECT.match(key)) else None


def accepted_families(
    namespace: str, template: Template | None, accept: Sequence[Template], *, with_defaults: bool = True
) -> dict[Family, list[range]]:
    """Each with the ticks that it counts for."""
    defaults = map(parse_template, _DEFAULT_TEMPLATES if with_defaults else ())
    accepted: dict[Family, list[range]] = {}
    for each in (*([template] if template else defaults), *accept):
        accepted.setdefault(each.family(namespace), []).append(each.ticks)
    if template and all(family.is_run for family in accepted):
        # In a ledger that has both kinds, a tick without a run id has its number in that place.
        accepted[template.family(namespace)._replace(is_run=False)] = [_ALL_TICKS]
    return accepted


class KeyPolicy:
    def __init__(
        self,
        namespace: str,
        template: Template | None = None,
        accept: Sequence[Template] = (),
        *,
        with_defaults: bool = True,
        run_ids: Mapping[str, int] | None = None,
        is_foreign: Callable[[str], bool] | None = None,
    ) -> None:
        """`run_ids` has the tick of each run id; without it, any id is taken for a tick of this project.

        `is_foreign` knows the keys of the other projects in the namespace, if there are any.
        """
        self.namespace = namespace
        # The family that is written, unless that is left to the records.
        self.fixed = template.family(namespace) if template else None
        self.accepted = accepted_families(namespace, template, accept, with_defaults=with_defaults)
        self._run_ids = run_ids
        self._ids_of: dict[int, list[str]] = {}
        for run_id, tick in (run_ids or {}).items():
            self._ids_of.setdefault(tick, []).append(run_id)
        self._is_foreign = is_foreign

        # The default keys are named after the namespace. To a guest in it they are its host's, not misfiles.
        defaults = list(accepted_families(namespace, None, ()))
        home = self.fixed and project_named(self.fixed.head)
        home = None if home == namespace else home
        # Whether it narrates under another name than that of its namespace.
        self.is_away = home is not None
        is_guest = home or (is_foreign and self.accepted.keys().isdisjoint(defaults))
        is_host = bool(self.accepted) and not is_guest
        self._families = list(dict.fromkeys([*self.accepted, *(defaults if is_host else ())]))
        self._counts_always = [
            not each.is_run and _ALL_TICKS in self.accepted.get(each, ()) for each in self._families
        ]
        self._patterns = {each: re.compile(each.pattern) for each in self._families}
        self._known = re.compile("|".join(each.pattern for each in self._families))
        self._drift = f"/project/{owner}/" if (owner := namespace if is_host else home) else None
        heads = [re.escape(each.head) for each in self._families if not each.is_run]
        heads += [f"{re.escape(self._drift)}(?:.*?/)?tick/"] if self._drift else []
        self._below = re.compile(f"({'|'.join(dict.fromkeys(heads)) or '(?!)'}){_NUMBER}(/.*)?", re.DOTALL)

    def accepts(self, family: Family, tick: int) -> bool:
        return any(tick in span for span in self.accepted.get(family, ()))

    def keys(self, tick: int) -> list[str]:
        """The accepted keys of a tick, apart from those that a ledger names."""
        return [key for family in self.accepted for key in self._keys_in(family, tick)]

    def _keys_in(self, family: Family, tick: int) -> list[str]:
        if not self.accepts(family, tick):
            return []
        if family.is_run:
            return [family.key(run_id) for run_id in self._ids_of.get(tick, ())]
        is_its_run_number = any(run_number(run_id) == tick for run_id in self._ids_of.get(tick, ()))
        return [] if is_its_run_number else [family.key(tick)]

    def is_foreign(self, key: str) -> bool:
        return bool(self._is_foreign and self._is_foreign(key))

    def locate(self, key: str) -> Filing | None:
        """The tick that a key belongs to and how well, or None if it is no tick's key of this project."""
        if self._is_foreign and self._is_foreign(key):
            return None
        if (match := self._known.fullmatch(key)) and (group := match.lastindex):
            family = self._families[group - 1]
            if self._counts_always[group - 1]:  # nearly every key, so it is kept short
                return Filing(int(match[group]), family, _ACCEPTED)
            tick = self._tick_of(match[group])
            # Families can share a key, as {tick} and {tick:03d} do from 100 on.
            for other, pattern in self._patterns.items():
                again = (found := pattern.fullmatch(key)) and self._tick_of(found[1])
                if again and self.accepts(other, again):
                    return Filing(again, other, Fit.ACCEPTED)
            return None if tick is None else Filing(tick, family, Fit.MISFILED)
        if match := self._below.fullmatch(key):
            head, number, tail = match.groups("")
            has_drifted = (
                self._drift and head.startswith(self._drift) and head.endswith("/tick/") and not tail
            )
            family = Family(head, len(number) if number[0] == "0" else 0, tail)
            return Filing(int(number), family, Fit.MISFILED if has_drifted else Fit.WRONG)
        return None

    def _tick_of(self, text: str) -> int | None:
        if not is_run_id(text):
            return int(text)
        return run_number(text) if self._run_ids is None else self._run_ids.get(text)

    def key_to_write(self, tick: int, highest: Mapping[Family, int]) -> str:
        """`highest` has the highest narrated tick of each accepted family. Empty if none fits the tick."""
        fitting = {family: keys[0] for family in self.accepted if (keys := self._keys_in(family, tick))}
        best = max(fitting, key=lambda family: (family == self.fixed, highest.get(family, 0)), default=None)
        return fitting[best] if best else ""


def highest_narrated(filings: Iterable[Filing], *, up_to: int) -> dict[Family, int]:
    """`up_to` keeps a date or the like, in a tick's place, from deciding the family."""
    highest: dict[Family, int] = {}
    for tick, family, fit in filings:
        if fit is _ACCEPTED and highest.get(family, 0) < tick <= up_to:
            highest[family] = tick
    return highest


class KeysShared(ValueError):
    """Two projects count the same keys, so each would take the other's narrations for its own."""

    def __init__(self, first: str, second: str, keys: str) -> None:
        super().__init__(
            f"the projects {first!r} and {second!r} are in one namespace, and both use the keys {keys}; "
            "give each a `key_template` or `key_prefix` of its own"
        )
        self.projects = first, second


@dataclass(frozen=True)
class Owners:
    """Whose each key is, in a namespace that several projects share. Raises `KeysShared`.

    A family is its project's for all ticks, future ones too.
    """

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
