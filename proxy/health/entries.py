"""The findings that name entries: those that are parked, or were refused."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from outbox.causes import Code
from outbox.entry import Entry
from outbox.listing import Filter
from outbox.troubles import Group, Troubles
from proxy.health import records
from proxy.health.findings import MOST_ALIKE, Finding, FindingCode, finding_id
from proxy.health.serving import Commands
from proxy.health.words import count_of, counted, is_or_are

# For so long a refusal that is no problem stays a warning.
# A command for more entries than this names their finding instead.
_MOST_IDS = 20
_STRANGERS = "strangers"
_BEFORE_A_RETRY: dict[Code | None, str] = {
    Code.STILL_SERVED: "Write any record to its domain, so that DuckBrain sees its own tombstone,",
    Code.REMOVED: "Make sure that the record is wanted although a caller removed it,",
    Code.NOWHERE: "Do what the cause says,",
}


def about_entries(troubles: Troubles, commands: Commands, *, refused_since: float) -> Iterator[Finding]:
    groups = troubles.groups(refused_since=refused_since)
    for code in (each for each in FindingCode if each not in records.CODES):
        alike = [group for group in groups if group.code == code]
        for group in alike[:MOST_ALIKE]:
            ids = troubles.members(group, _MOST_IDS, refused_since=refused_since)
            first = troubles.entry(ids[0])
            assert first
            yield _Wording(troubles, commands, group, ids, first).finding()
        if rest := alike[MOST_ALIKE:]:
            yield _the_rest(code, rest, commands)


def _the_rest(code: FindingCode, rest: list[Group], commands: Commands) -> Finding:
    what = (
        f"{count_of(sum(each.entries for each in rest))} more, in {counted(len(rest), 'finding')} like those"
    )
    advice = f"{commands('outbox', 'list', '--named-by', code)} lists the entries of them all."
    return Finding(what, f"only the {MOST_ALIKE} largest of {code} are named", advice, code)


def _whose(label: str) -> str:
    names = {"none": "callers without a key", _STRANGERS: "credentials that DuckBrain has never accepted"}
    return names.get(label, f"credential {label}")


@dataclass
class _Wording:
    troubles: Troubles
    commands: Commands
    group: Group
    ids: list[int]
    first: Entry

    def finding(self) -> Finding:
        code, subject, _ = self.group
        first, (what, advice) = self.first, self._about_writes()
        cause = f"entry {first.id}"
        if first.key and code != FindingCode.ENTRIES_PARKED:
            cause += f" ({first.key[:120]}{f' in {first.namespace[:80]}' if first.namespace else ''})"
        cause += f": {first.cause}"
        if first.parked_from and subject == "overtaken" and first.cause_code is not Code.OVERTAKEN:
            cause += "; since then, a later write to its key has replaced it"
        return Finding(what, cause, advice, code, subject)

    def _outbox(self, verb: str, *flags: str, by_finding: bool = False) -> str:
        """A command for these entries and no others."""
        group = self.group
        if by_finding or group.entries > len(self.ids):
            recent = ("--since", "1d") if group.code == FindingCode.WRITES_REFUSED else ()
            return self.commands("outbox", verb, "--named-by", finding_id(*group[:2]), *recent, *flags)
        return self.commands("outbox", verb, *self.ids, *flags)

    def _retry_with_key(self, *flags: str) -> str:
        key_file = self.commands.key_file(self.first.namespace)
        return self._outbox("retry", *flags, "--api-key-file", key_file)

    def _of_first_caller(self) -> "_Wording":
        """For advice that lends the operator's key, where a finding can have the writes of any callers."""
        entries = self.troubles.among(self.ids, Filter())
        ids = [each.id for each in entries if each.credential_id == self.first.credential_id]
        return replace(self, group=self.group._replace(entries=len(ids)), ids=ids)

    def _about_writes(self) -> tuple[str, str]:
        code, subject, count = self.group
        if code in (FindingCode.ENTRIES_PARKED, FindingCode.STRANGERS_PARKED):
            return self._about_parked()
        writes, ack = counted(count, "write"), self._outbox("ack")
        was = "was" if count == 1 else "were"
        retry = self._retry_with_key() if self.first.credential_id else self._outbox("retry")
        if code == FindingCode.CREDENTIAL_REFUSED:
            but = ", but for PUTs and DELETEs, which their caller must repeat" if self.first.removes else ""
            return (
                f"DuckBrain has refused {writes} of {_whose(subject)}, which it once accepted",
                "Give the caller a key that DuckBrain accepts. With such a key in the file, "
                f"{self._retry_with_key()} sends what was refused{but}. To give it up instead, run {ack}.",
            )
        if code == FindingCode.WRITES_REFUSED:
            whose = f" of {_whose(subject)}" if subject == _STRANGERS else ""
            return (
                f"{writes}{whose} {was} refused in the last day",
                f"{self._outbox('list', by_finding=True)} lists the entries, and {ack} ends this warning.",
            )
        what = f"{writes} of {_whose(subject)} {was} refused, five or more in a row"
        if code == FindingCode.NARRATION_REFUSED:
            what = f"{counted(count, 'narration')} of {subject} {was} refused"
        show = self.commands("outbox", "show", self.first.id)
        advice = f"Mend the caller and have it write again; {show} shows what it sent."
        if self.first.cause_code is Code.REFUSED and not self.first.removes:
            advice += f" If DuckBrain was at fault, run {retry}."
        return what, f"{advice} To give the writes up, run {ack}."

    def _about_parked(self) -> tuple[str, str]:
        _, subject, count = self.group
        what, discard = f"{is_or_are(count)} parked", self._outbox("discard", "--reason", "given up")
        if subject == "overtaken":
            force = self._outbox("retry", "--force")
            if self.first.cause_code in (Code.CREDENTIAL_REFUSED, Code.SECRET_LOST):
                force = self._of_first_caller()._retry_with_key("--force")
            return what, f"To keep the later value, run {discard}. To replace it, run {force}."
        if subject == "other" and self.first.cause_code is Code.FROM_BACKUP:
            return what, self._for_backup()
        if subject == "other":
            when = _BEFORE_A_RETRY.get(self.first.cause_code, "Mend the cause")
            alike = self._like_first()
            discard = alike._outbox("discard", "--reason", "given up")
            return what, f"{when} and run {alike._outbox('retry')}, or give up with {discard}."
        if subject == _STRANGERS:
            return f"{what}, of {_whose(subject)}", self._for_strangers()
        retry = self._retry_with_key("--state", "parked")
        advice = f"Put a key that can write and read in the file, and run {retry}."
        return f"{what}, of {_whose(subject)}", advice

    def _like_first(self) -> "_Wording":
        """The finding can have entries that parked for other causes, which the same advice must not send."""
        first, entries = self.first, self.troubles.among(self.ids, Filter())
        ids = [
            each.id
            for each in entries
            if (each.cause_code, each.removes) == (first.cause_code, first.removes)
        ]
        is_whole = len(ids) == len(self.ids) and first.cause_code not in (
            Code.FROM_BACKUP,
            Code.NOWHERE,
            Code.REMOVED,
        )
        return self if is_whole else replace(self, group=self.group._replace(entries=len(ids)), ids=ids)

    def _for_backup(self) -> str:
        first, alike = self.first, self._like_first()
        retry = f"To write all the same, run {alike._outbox('retry', '--force')}."
        if first.removes:
            retry = f"To look again once the namespace serves a record, run {alike._outbox('retry')}."
        return (
            f"Compare {self.commands('outbox', 'show', first.id)} with what DuckBrain has under its key. "
            f"To leave DuckBrain as it is, run {alike._outbox('discard', '--reason', 'given up')}. {retry}"
        )

    def _for_strangers(self) -> str:
        caller = self._of_first_caller()
        retry = caller._retry_with_key("--state", "parked")
        advice = (
            f"Read {self.commands('outbox', 'show', self.first.id)}. If that caller is yours, put a key that "
            f"can write and read in the file and run {retry}. "
            f"If not, run {caller._outbox('discard', '--reason', 'given up')}."
        )
        if rest := self.group.entries - len(caller.ids):
            listing = self._outbox("list", by_finding=True)
            advice += f" That leaves {count_of(rest)}, perhaps of other callers; see {listing}."
        return advice
