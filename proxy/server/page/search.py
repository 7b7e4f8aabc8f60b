"""The filters of `/_proxy/entries`, as they stand in its URL."""

import re
from collections.abc import Mapping
from datetime import UTC, datetime
from typing import NamedTuple, Self
from urllib.parse import urlencode

from multidict import MultiMapping

from outbox.causes import Code
from outbox.listing import Filter
from outbox.states import State, states_named
from proxy.duckbrain.write import well_formed
from proxy.operating import inputs

_STATES = ("open", *State)


class BadInput(Exception):
    """A URL or a form asks for what cannot be. The message says why."""


class Search(NamedTuple):
    """Each member is a parameter of the URL, as it was typed. Several states are parted by commas."""

    state: str = ""
    namespace: str = ""
    key: str = ""
    id: str = ""
    cause: str = ""
    since: str = ""
    until: str = ""
    finding: str = ""

    @classmethod
    def of(cls, query: MultiMapping[str]) -> Self:
        typed = {name: well_formed(query.get(name, "")).strip() for name in cls._fields}
        states = ",".join(filter(None, query.getall("state", [])))
        return cls(**typed | {"state": well_formed(states).lower()})

    @property
    def given(self) -> dict[str, str]:
        return {name: value for name, value in self._asdict().items() if value}

    def as_filter(self, *, now: float) -> Filter:
        """Raises `BadInput`."""
        names = [name.strip() for name in self.state.split(",") if name.strip()]
        if unknown := [name for name in names if name not in _STATES]:
            raise BadInput(f"“{unknown[0]}” is no state. The states are {', '.join(_STATES)}.")
        if self.cause and self.cause.lower() not in list(Code):
            raise BadInput(f"“{self.cause}” is no cause's code. Choose one from the list.")
        try:
            finding = inputs.finding(self.finding) if self.finding else None
        except ValueError:
            raise BadInput(
                f"“{self.finding}” is no finding. The overview links each to its entries."
            ) from None
        return Filter(
            tuple(dict.fromkeys(states_named(names))),
            self.namespace or None,
            self.key or None,
            created_before=_moment(self.until, now),
            created_after=_moment(self.since, now),
            finding=finding,
            cause_code=self.cause.lower() or None,
            name=self.id.removeprefix("#").lower() or None,
        )


def query_string(values: Mapping[str, object]) -> str:
    """With its `?`, and without what is empty."""
    given = {name: value for name, value in values.items() if value not in (None, "")}
    return f"?{urlencode(given, doseq=True, safe='/:,')}" if given else ""


def number(text: str, what: str) -> int:
    if not re.fullmatch(r"[0-9]{1,18}", text):
        raise BadInput(f"“{text[:60]}” is not {what}, which is a whole number.")
    return int(text)


def cursor(query: MultiMapping[str], name: str) -> int | None:
    return number(query[name], "a place in the list") if query.get(name) else None


def _moment(text: str, now: float) -> float | None:
    if not text:
        return None
    try:
        if text[-1] in "smhdSMHD":  # a bare number could as well be a year or a date
            return now - inputs.duration(text)
        # As the page shows times, too.
        moment = datetime.fromisoformat(text.upper().removesuffix("UTC").strip())
        return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
    except (ValueError, OverflowError):
        raise BadInput(
            f"“{text}” is no time. Give an age such as 15m or 2d, or a time in UTC such as 2026-10-01 09:30."
        ) from None
