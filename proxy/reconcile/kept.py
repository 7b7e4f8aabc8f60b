"""How an operator sends a narration that the outbox has and DuckBrain lacks. Nothing here sends one."""

import shlex
from pathlib import Path

from outbox.causes import Code
from outbox.entry import Entry
from outbox.states import State

_KEY = ("--api-key-file", "FILE")


def arguments_for(entries: list[Entry]) -> tuple[str, ...]:
    """Of the command that sends the first of these entries, and those like it. They leave out `--outbox`."""
    if entries[0].state is State.CONFIRMED:
        return ("recover", "--apply", "-n", entries[0].namespace)
    alike = [entry for entry in entries if entry.state is not State.CONFIRMED]
    key = _KEY if any(map(_needs_a_key, alike)) else ()
    return ("outbox", "retry", *(str(each.id) for each in alike), *key)


def command_for(entry: Entry, outbox: Path | None) -> str:
    key = _KEY if entry.state is State.CONFIRMED and entry.credential_id else ()
    place = ("--outbox", str(outbox)) if outbox else ()
    return shlex.join(["duckbrain-proxy", *arguments_for([entry]), *key, *place])


def _needs_a_key(entry: Entry) -> bool:
    """A rejected entry's credential is erased."""
    is_refused = entry.cause_code in (Code.CREDENTIAL_REFUSED, Code.READ_DENIED, Code.SECRET_LOST)
    return is_refused or (entry.state is State.REJECTED and bool(entry.credential_id))
