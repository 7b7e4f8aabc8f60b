"""The console's side of the operator's actions: what to offer, and what a form asks for. Blocking code."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import NamedTuple

from outbox.database import Database
from outbox.edits import Edits
from outbox.entry import Entry, Headers
from outbox.listing import Filter
from outbox.states import State
from proxy.delivery.mending import NEEDS_FORCE, NEEDS_KEY, Declined
from proxy.delivery.policy import Policy
from proxy.health.words import count_of
from proxy.operating import actions, inputs
from proxy.server.page.search import BadInput, number
from proxy.server.page.sessions import Outcome

VERBS = ("retry", "force", "discard", "ack")
# That one preview shows, and so that one action takes.
MOST = 500
_ANY_KEY = (("X-API-Key", "only for a preview"),)
_WITHOUT_FLAGS = {
    NEEDS_KEY: "its credential was erased when it was rejected, so it needs another key",
    NEEDS_FORCE: "a later write to its key has replaced it",
}


class Offer(NamedTuple):
    entry: Entry
    needs_key: bool
    # Whether its caller's credential is one that DuckBrain has never accepted.
    is_strangers: bool

    @property
    def as_shown(self) -> str:
        """For the form. An open entry changes by itself, so it need only stay open."""
        return f"{self.entry.id}:{'' if self.entry.is_open else self.entry.version}"


class Plan(NamedTuple):
    verb: str
    offers: list[Offer]
    # By the reason why.
    left: dict[str, list[int]]
    # The left ones that only `force` would send.
    replaced: list[int]
    # The last id that it covers, if more entries match.
    last: int | None = None


class Mender:
    def __init__(self, outbox: Path, policy: Policy, secret: bytes | None) -> None:
        self._outbox = outbox
        self._policy = policy
        self._secret = secret

    def plan(self, verb: str, picked: Sequence[int], wanted: Filter, *, after: int) -> Plan:
        """For the `picked` entries, or else for the first matches of `wanted` past the id `after`."""
        with self._editing() as database:
            if picked:
                return self._plan(database, verb, picked[:MOST], None)
            narrowed = self._action(database, verb).narrow(wanted)
            ids = database.edits.oldest_ids(narrowed, MOST + 1, after=after)
            plan = self._plan(database, verb, ids[:MOST], wanted)
            return plan._replace(last=ids[MOST - 1] if ids[MOST:] else None)

    def plans_for(self, entry_id: int) -> dict[str, Plan]:
        with self._editing() as database:
            return {verb: self._plan(database, verb, [entry_id], None) for verb in VERBS}

    def carry_out(self, verb: str, shown: Sequence[str], *, reason: str, key: str) -> Outcome:
        """`shown` has the `as_shown` of the offers that were taken up. Raises `BadInput`."""
        versions = dict(_versions(shown))
        if verb == "force" and None in versions.values():
            raise BadInput("An open entry is not sent anyway, since a POST of its own may be in flight.")
        if not versions:
            raise BadInput("No entry was ticked, so nothing was done.")
        try:
            credential = inputs.credential(key, "The field") if key else ()
        except ValueError as error:
            raise BadInput(f"{error}. Nothing was done.") from None
        if not reason.strip() and verb == "discard":
            raise BadInput("Say why, for whoever reads the history. Nothing was done.")
        with self._editing() as database:
            action = self._action(database, verb, reason, credential)
            done = actions.apply(database, _only_as_shown(action, versions), ids=list(versions))
        text = f"{action.past.capitalize()} {count_of(len(done.changed))}."
        left = tuple((entry_id, _WITHOUT_FLAGS.get(why, why)) for entry_id, why in done.left)
        return Outcome(text, not left, left)

    def set_paused(self, paused: bool) -> Outcome:
        with self._editing() as database:
            return Outcome(actions.set_paused(database, paused).sentence)

    def _editing(self) -> AbstractContextManager[Database]:
        """As a command does, so the driver learns of a change in the one way that it knows."""
        return actions.editing(self._outbox, secret=self._secret)

    def _action(
        self, database: Database, verb: str, reason: str = "a preview", credential: Headers = ()
    ) -> actions.Action:
        if verb not in VERBS:
            raise BadInput(f"“{verb[:60]}” is no action. The actions are {', '.join(VERBS)}.")
        if verb in ("discard", "ack"):
            return actions.acknowledge() if verb == "ack" else actions.discard(reason.strip())
        force, policy = verb == "force", self._policy
        return actions.retry(
            database, force=force, credential=credential, max_body=policy.max_body, guard=policy.guard
        )

    def _plan(self, database: Database, verb: str, ids: Sequence[int], wanted: Filter | None) -> Plan:
        edits = database.edits
        # Read first: should one change from here on, the form names a version that is over.
        entries = {each.id: each for each in edits.among(sorted(ids), Filter())}
        left = dict(actions.preview(database, self._action(database, verb), ids=ids, wanted=wanted).left)
        if keyless := {entry_id for entry_id, why in left.items() if why == NEEDS_KEY}:
            with_key = self._action(database, verb, credential=_ANY_KEY)
            left = {entry_id: why for entry_id, why in left.items() if entry_id not in keyless}
            left |= actions.preview(database, with_key, ids=list(keyless), wanted=wanted).left
        if verb == "force":
            left |= {each.id: "it is still open" for each in entries.values() if each.is_open}

        if verb == "ack":  # that would write its record off, which has a preview and a warning of its own
            why = "its record is amiss; restore it or write it off, from its page or its finding"
            left |= {
                each.id: why
                for each in entries.values()
                if each.state is State.CONFIRMED and each.id not in left
            }

        accepted = {each: edits.room_for(each)[2] for each in {e.credential_id for e in entries.values()}}
        offers = [
            Offer(each, each.id in keyless, each.origin == "caller" and not accepted[each.credential_id])
            for each in entries.values()
            if each.id not in left
        ]
        by_reason: dict[str, list[int]] = {}
        for entry_id, why in sorted(left.items()):
            by_reason.setdefault(_WITHOUT_FLAGS.get(why, why), []).append(entry_id)
        return Plan(verb, offers, by_reason, by_reason.get(_WITHOUT_FLAGS[NEEDS_FORCE], []))


def can_be_mended(entry: Entry) -> bool:
    return entry.state not in (State.CONFIRMED, State.DISCARDED)


def _versions(shown: Sequence[str]) -> Iterator[tuple[int, int | None]]:
    for each in shown[:MOST]:
        entry_id, _, version = each.partition(":")
        yield number(entry_id, "an entry's id"), number(version, "a version") if version else None


def _only_as_shown(action: actions.Action, versions: Mapping[int, int | None]) -> actions.Action:
    """This also makes a form that is sent twice harmless."""

    def decide(edits: Edits, entry: Entry, **how: object) -> Entry:
        if not (entry.is_open if versions[entry.id] is None else entry.version == versions[entry.id]):
            raise Declined(f"it has changed since it was shown, and is {entry.state}")
        return action.decide(edits, entry, **how)

    return action._replace(decide=decide)
