"""The families that keys fall into, wherever a number or a run id stands in them. No I/O."""

import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import islice

from proxy.reconcile.keys import Family, parse_template
from proxy.reconcile.runids import STAMP, stamp_of

# In a family's head or tail, what changes from key to key and is no tick. No template can spell it.
ANY = "*"

_LONGEST_KEY = 500
_MOST_NUMBERS = 6
# A date with any time, a UUID, or a hash.
_VARYING = re.compile(
    r"(?<!\d)(?:\d{4}-\d\d-\d\d(?:[-T_ ]\d\d(?:[-:]\d\d){1,2}(?:\.\d+)?Z?)?|20\d{6}T\d{4,6}Z?)(?!\d)"
    r"|\b[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}\b|\b(?=\d*[a-f])(?=[a-f]*\d)[0-9a-f]{7,40}\b",
    re.ASCII,
)
_NUMBER = re.compile(r"(?<![0-9])[0-9]{1,18}(?![0-9])")
_STAMP = re.compile(STAMP)


def masked(text: str) -> str:
    return _VARYING.sub(ANY, text)


def numbers_in(key: str) -> Iterator[tuple[Family, int]]:
    """Each way to read a key as one of a numbered family."""
    key = masked(key) if len(key) <= _LONGEST_KEY else ""
    for match in islice(_NUMBER.finditer(key), _MOST_NUMBERS):
        digits = match[0]
        width = len(digits) if digits[0] == "0" else 0
        if int(digits):
            yield Family(key[: match.start()], width, key[match.end() :]), int(digits)


def is_spellable(family: Family) -> bool:
    """Whether `--key-template` takes it."""
    with suppress(ValueError):
        return ANY not in str(family) and parse_template(str(family)).family("") == family
    return False


def stem(key: str) -> str:
    """Its start, up to the first part that changes from key to key."""
    return _VARYING.split(key[:_LONGEST_KEY], maxsplit=1)[0]


class Shapes:
    """Made once for a namespace's keys, and then asked about any ledger."""

    def __init__(self, keys: Iterable[str]) -> None:
        self._numbered: dict[Family, set[int]] = {}
        self._stamped: dict[str, list[str]] = {}
        for key in keys:
            for family, number in numbers_in(key):
                self._numbered.setdefault(family, set()).add(number)
            for stamp in _STAMP.findall(key, 0, _LONGEST_KEY):
                self._stamped.setdefault(stamp, []).append(key)
        self._join_padded()
        self._join_worded()
        # The digit of a name, as in h3, is the same in every key.
        self._numbered = {
            family: numbers
            for family, numbers in self._numbered.items()
            if len(numbers) > 1 or not family.head[-1:].isalpha() or family.head.lower().endswith("tick")
        }

    def _join_padded(self) -> None:
        """A number that fills its width shows no padding."""
        for family in [each for each in self._numbered if each.width]:
            plain = self._numbered.get(family._replace(width=0), set())
            if plain and min(plain) >= 10 ** (family.width - 1):
                self._numbered[family] |= self._numbered.pop(family._replace(width=0))

    def _join_worded(self) -> None:
        """Keys such as /log/31-fix-the-gate, which go on in words of their own, make one family."""
        by_head: dict[str, list[set[int]]] = {}
        for family, numbers in self._numbered.items():
            if family.tail:
                by_head.setdefault(family.head, []).append(numbers)
        for head, each in by_head.items():
            if len(joined := set[int]().union(*each)) > 2 * max(map(len, each)):
                self._numbered[Family(head, 0, ANY)] = joined

    def families(self, run_ids: Mapping[str, int]) -> dict[Family, set[int]]:
        """Each with the numbers that it has, or with the ticks of those of `run_ids` that it has."""
        found = dict(self._numbered)
        placed = set[str]()
        # The longest first, or a run's suffix would pass for the tail of a family.
        for run_id in sorted(run_ids, key=len, reverse=True):
            for key in self._stamped.get(stamp_of(run_id), ()):
                if key not in placed and (family := run_family(key, run_id)):
                    found.setdefault(family, set()).add(run_ids[run_id])
                    placed.add(key)
        return found


def run_family(key: str, run_id: str) -> Family | None:
    head, found, tail = key.partition(run_id)
    return Family(masked(head), 0, masked(tail), is_run=True) if found else None
