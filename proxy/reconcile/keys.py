"""Which keys count as a tick's narration, and which one a backfill gets. No I/O."""

import re
from collections.abc import Iterable, Mapping, Sequence
from enum import Enum, auto
from typing import NamedTuple

DEFAULT_TEMPLATES = ("{prefix}{tick}/chain", "{prefix}{tick}", "/tick/{tick}")

_ALL_TICKS = range(1, 2**63 - 1)
_TICK = re.compile(r"\{tick(?::0([1-9])d?)?\}")
_SPAN = re.compile(r"(\d{1,18})?(-)?(\d{1,18})?", re.ASCII)
_NUMBER = "([0-9]{1,18})"


class Template(NamedTuple):
    """A family of keys as it is written, for any namespace."""

    head: str
    width: int
    tail: str
    ticks: range = _ALL_TICKS


class Family(NamedTuple):
    """The keys that differ only in their tick."""

    head: str
    width: int
    tail: str

    def key(self, tick: int) -> str:
        return f"{self.head}{str(tick).zfill(self.width)}{self.tail}"

    def __str__(self) -> str:
        return f"{self.head}{{tick{f':0{self.width}d' if self.width else ''}}}{self.tail}"


class Fit(Enum):
    ACCEPTED = auto()
    # The tick's narration, under a key that is not accepted.
    MISFILED = auto()
    # Something else below the tick. It never counts and is never copied.
    WRONG = auto()


class Filing(NamedTuple):
    tick: int
    family: Family
    fit: Fit


def parse_template(text: str) -> Template:
    """Raises `ValueError`."""
    parts = _TICK.split(text)
    if len(parts) != 3:
        raise ValueError(f"{text!r} must have {{tick}} once, as in /tick/{{tick}}")
    head, width, tail = parts
    if re.search("[{}]", _expand(head + tail, "")):
        raise ValueError(f"{text!r} has braces other than {{ns}}, {{prefix}} and {{tick}}")
    if not _expand(head, "").startswith("/") or not text.isprintable() or text != text.strip():
        raise ValueError(f"{text!r} is no key: it must start with / or {{prefix}}, and end without a space")
    return Template(head, int(width or 0), tail)


def parse_accepted(text: str) -> Template:
    """`TEMPLATE`, or `TEMPLATE@FROM-TO` with either end left open. Raises `ValueError`."""
    template, at, span = text.rpartition("@")
    if not at or "}" in span or "/" in span:
        return parse_template(text)
    return parse_template(template)._replace(ticks=_span(span))


def parse_ticks(text: str) -> tuple[range, ...]:
    """A list such as `400,405-409`. Raises `ValueError`."""
    return tuple(_span(part.replace(" ", "")) for part in text.split(","))


def _span(text: str) -> range:
    match = _SPAN.fullmatch(text)
    if match and (match[1] or match[3]) and (match[2] or not match[3]):
        first = int(match[1] or 1)
        last = int(match[3] or (_ALL_TICKS[-1] if match[2] else first))
        if 0 <= first <= last and last:
            return range(first, last + 1)
    raise ValueError(f"{text!r} is not a tick or a range of ticks, such as 400 or 405-409")


def _expand(text: str, namespace: str) -> str:
    return text.replace("{prefix}", "/project/{ns}/tick/").replace("{ns}", namespace)


class KeyPolicy:
    def __init__(
        self, namespace: str, template: Template | None = None, accept: Sequence[Template] = ()
    ) -> None:
        def family(each: Template) -> Family:
            return Family(_expand(each.head, namespace), each.width, _expand(each.tail, namespace))

        defaults = [parse_template(text) for text in DEFAULT_TEMPLATES]
        self.namespace = namespace
        # The family that is written, unless that is left to the records.
        self.fixed = family(template) if template else None
        self.accepted: dict[Family, list[range]] = {}
        for each in (*([template] if template else defaults), *accept):
            self.accepted.setdefault(family(each), []).append(each.ticks)

        self._families = list(dict.fromkeys([*self.accepted, *map(family, defaults)]))
        self._patterns = {
            each: re.compile(f"{re.escape(each.head)}{_pattern(each)}{re.escape(each.tail)}")
            for each in self._families
        }
        self._known = re.compile("|".join(each.pattern for each in self._patterns.values()))
        self._drift = f"/project/{namespace}/"
        heads = "|".join(dict.fromkeys(re.escape(each.head) for each in self._families))
        self._below = re.compile(
            f"({heads}|{re.escape(self._drift)}(?:.*?/)?tick/){_NUMBER}(/.*)?", re.DOTALL
        )

    def accepts(self, family: Family, tick: int) -> bool:
        for span in self.accepted.get(family, ()):  # noqa: SIM110 - twice as fast, and runs for every key
            if tick in span:
                return True
        return False

    def keys(self, tick: int) -> list[str]:
        """The accepted keys of a tick, apart from those that a ledger names."""
        return [family.key(tick) for family in self.accepted if self.accepts(family, tick)]

    def locate(self, key: str) -> Filing | None:
        """The tick that a key belongs to and how well, or None if it is no tick's key of this project."""
        if (match := self._known.fullmatch(key)) and (group := match.lastindex):
            family, tick = self._families[group - 1], int(match[group])
            if self.accepts(family, tick):
                return Filing(tick, family, Fit.ACCEPTED)
            # Families can share a key, as {tick} and {tick:03d} do from 100 on.
            for other, pattern in self._patterns.items():
                if (again := pattern.fullmatch(key)) and self.accepts(other, int(again[1])):
                    return Filing(int(again[1]), other, Fit.ACCEPTED)
            return Filing(tick, family, Fit.MISFILED)
        if match := self._below.fullmatch(key):
            head, number, tail = match.groups("")
            has_drifted = head.startswith(self._drift) and head.endswith("/tick/") and not tail
            return Filing(int(number), Family(head, 0, tail), Fit.MISFILED if has_drifted else Fit.WRONG)
        return None

    def key_to_write(self, tick: int, highest: Mapping[Family, int]) -> str:
        """`highest` has the highest narrated tick of each accepted family."""
        fitting = (family for family in self.accepted if self.accepts(family, tick))
        return (self.fixed or max(fitting, key=lambda family: highest.get(family, 0))).key(tick)


def _pattern(family: Family) -> str:
    """Only the spelling that `Family.key` gives: `/tick/007` is not the key of tick 7."""
    if family.width:
        return f"([0-9]{{{family.width}}}|[1-9][0-9]{{{family.width},17}})"
    return "([1-9][0-9]{0,17})"


def highest_narrated(filings: Iterable[Filing], *, up_to: int) -> dict[Family, int]:
    """`up_to` keeps a date or the like, in a tick's place, from deciding the family."""
    highest: dict[Family, int] = {}
    accepted = Fit.ACCEPTED
    for tick, family, fit in filings:
        if fit is accepted and highest.get(family, 0) < tick <= up_to:
            highest[family] = tick
    return highest
