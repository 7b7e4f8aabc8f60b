"""Retry, discard, acknowledge and pause from the console, through `engine/actions.py` as the commands do.

Blocking code. A preview rehearses the action, so it has the command's own refusals. Its form names each entry
with the version that was shown, and an entry that has changed since is left alone.
"""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import NamedTuple, Self

from outbox.edits import Edits
from outbox.entry import Entry, Headers, State
from outbox.queries import Queries
from outbox.rows import Filter
from outbox.store import Database
from proxy import inputs
from proxy.engine import actions
from proxy.engine.actions import NEEDS_FORCE, NEEDS_KEY, Declined
from proxy.engine.interface import Policy
from proxy.page.jobs import BadInput
from proxy.page.views import number
from proxy.text import count_of

VERBS = ("retry", "force", "discard", "ack")
# That one preview shows, and so that one action takes.
MOST = 500
_ANY_KEY = (("X-API-Key", "only for a preview"),)
_WITHOUT_FLAGS = {
    NEEDS_KEY: "its credential was erased when it was rejected, so it needs another key",
    NEEDS_FORCE: "a later write to its key has replaced it",
}


class Notice(NamedTuple):
    """What an action came to, for the banner of the next page."""

    text: str
    # The banner's colour: good, busy or warn.
    tone: str
    # Further sentences.
    notes: Sequence[str] = ()
    # Entry ids, each with the reason why it was left.
    left: Sequence[tuple[int, str]] = ()
    # The entries that it has put on their way, and whether it has paused or resumed delivery.
    sent: Sequence[int] = ()
    paused: bool | None = None
    # The preview of the matches that come after those acted on.
    more: str | None = None

    def as_of_now(self, queries: Queries) -> Self:
        """A banner tells the result, and not the request. So it follows what has happened since."""
        if self.paused not in (None, queries.is_paused()):
            since = "resumed" if self.paused else "paused again"
            return self._replace(
                text=f"Delivery has been {since} since", tone="good" if self.paused else "warn"
            )
        if not (entries := list(queries.among(sorted(self.sent), Filter()))):
            return self
        fates = Counter("not confirmed yet" if each.is_open else each.state.value for each in entries)
        failed = [each for each in entries if not each.is_open and each.state is not State.CONFIRMED]
        is_waiting = any(each.is_open for each in entries)
        return self._replace(
            text=f"{self.text}: {', '.join(f'{count} {fate}' for fate, count in sorted(fates.items()))}",
            tone="warn" if failed or self.left else "busy" if is_waiting else "good",
            left=[*self.left, *((each.id, str(each.cause)) for each in failed)],
        )


class Offer(NamedTuple):
    entry: Entry
    needs_key: bool
    # Whether its caller's credential is one that DuckBrain has never accepted.
    is_strangers: bool

    @property
    def as_shown(self) -> str:
        """For the form. An open entry changes by itself, so it need only stay open."""
        return f"{self.entry.id}:{'' if self.entry.is_open else self.entry.version}"


class Preview(NamedTuple):
    verb: str
    offers: list[Offer]
    # By the reason why.
    left: dict[str, list[int]]
    # The left ones that only `force` would send.
    replaced: list[int]
    # The last id that it covers, if more entries match.
    last: int | None = None


class EntryActions:
    def __init__(self, outbox: Path, policy: Policy, secret: bytes | None) -> None:
        self._outbox = outbox
        self._policy = policy
        self._secret = secret

    def plan(self, verb: str, picked: Sequence[int], wanted: Filter, *, after: int) -> Preview:
        """For the `picked` entries, or else for the first matches of `wanted` past the id `after`."""
        with self._editing() as database:
            if picked:
                return self._plan(database, verb, picked[:MOST], None)
            # As with a key, since the form has a field for one: that makes a retry take rejected entries too.
            wanted = self._action(database, verb, credential=_ANY_KEY).narrow(wanted)
            ids = database.edits.oldest_ids(wanted, MOST + 1, after=after)
            plan = self._plan(database, verb, ids[:MOST], wanted)
            return plan._replace(last=ids[MOST - 1] if ids[MOST:] else None)

    def plans_for(self, entry_id: int) -> dict[str, Preview]:
        with self._editing() as database:
            return {verb: self._plan(database, verb, [entry_id], None) for verb in VERBS}

    def carry_out(self, verb: str, shown: Sequence[str], *, reason: str, key: str) -> Notice:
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
        return Notice(
            f"{action.past.capitalize()} {count_of(len(done.changed))}",
            "warn" if done.left else "good",
            left=[(entry_id, _WITHOUT_FLAGS.get(why, why)) for entry_id, why in done.left],
            sent=[each.id for each in done.changed if each.is_open],
        )

    def set_paused(self, paused: bool) -> Notice:
        with self._editing() as database:
            return Notice(
                actions.set_paused(database, paused).sentence.removesuffix("."), "good", paused=paused
            )

    def _editing(self) -> AbstractContextManager[Database]:
        """As a command does, so the leader learns of a change in the one way that it knows."""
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

    def _plan(self, database: Database, verb: str, ids: Sequence[int], wanted: Filter | None) -> Preview:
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

        accepted = {each: edits.is_accepted(each) for each in {e.credential_id for e in entries.values()}}
        offers = [
            Offer(each, each.id in keyless, each.origin == "caller" and not accepted[each.credential_id])
            for each in entries.values()
            if each.id not in left
        ]
        by_reason: dict[str, list[int]] = {}
        for entry_id, why in sorted(left.items()):
            by_reason.setdefault(_WITHOUT_FLAGS.get(why, why), []).append(entry_id)
        return Preview(verb, offers, by_reason, by_reason.get(_WITHOUT_FLAGS[NEEDS_FORCE], []))


def _versions(shown: Sequence[str]) -> Iterator[tuple[int, int | None]]:
    for each in shown[:MOST]:
        entry_id, _, version = each.partition(":")
        yield number(entry_id, "an entry's id"), number(version, "a version") if version else None


def _only_as_shown(action: actions.Action, versions: Mapping[int, int | None]) -> actions.Action:
    """An operator decides about the entry that they saw, and not about what it has become since."""

    def decide(edits: Edits, entry: Entry, **how: object) -> Entry:
        if not (entry.is_open if versions[entry.id] is None else entry.version == versions[entry.id]):
            raise Declined(f"it has changed since it was shown, and is {entry.state}")
        return action.decide(edits, entry, **how)

    return action._replace(decide=decide)
