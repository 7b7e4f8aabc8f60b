"""The pages of a watched project and of its ticks, and the console's census and backfills.

A project's page shows the watch's tally, which costs nothing. A tick's page needs a census of its own, so it
is a job: it shows the ledger's side while that is slow, and is taken again only on news of that tick.
"""

import asyncio
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial
from itertools import islice

from multidict import MultiMapping

from outbox.entry import Entry
from outbox.queries import Queries
from outbox.store import Outbox
from outbox.watched import Gap
from proxy.duckbrain.failures import NoVerdict
from proxy.duckbrain.parsed import as_texts, readable
from proxy.page.actions import Notice
from proxy.page.jobs import BadInput, Job, Jobs, NotFound
from proxy.page.views import Search, View, cursor, number
from proxy.reconcile.child import Inspection
from proxy.reconcile.tally import TickNote
from proxy.reconcile.watch import Watcher, Watchers
from proxy.tasks import cancel
from proxy.text import counted, well_formed

_TICKS = 200
_GAPS = 200
_ENTRIES = 10
# That one preview shows, and so that one action writes.
_BACKFILLS = 50
_LOOKS = 16
_SLOW = 1.0

Query = MultiMapping[str]


class Ticks:
    def __init__(self, outbox: Outbox, watchers: Watchers) -> None:
        self.looks = Jobs[list[Inspection]](_LOOKS)
        self._outbox = outbox
        self._watchers = watchers

    def notes(self) -> dict[str, dict[int, TickNote]]:
        """By project. Until this process has taken its census, a project has none."""
        return {name: each.tally.notes for name, each in self._watchers.by_name.items() if each.tally}

    async def missed_by(self, entry: Entry) -> View | None:
        """The tick that an entry seems to narrate, if its key does not count for that tick."""
        for watcher in self._watchers.of_namespace(entry.namespace):
            notes = watcher.tally.notes if watcher.tally else {}
            gaps = ((each.tick, each.key) for each in notes.values() if entry.key in each.other_keys)
            if found := await watcher.keys.misfiled(entry.key) or next(gaps, None):
                return {"project": watcher.watched, "tick": found[0], "key": found[1]}
        return None

    async def project(self, query: Query) -> View:
        watcher, first, skipped = self._watcher(query), cursor(query, "from"), cursor(query, "skip") or 0
        tally, project = watcher.tally, watcher.watched
        view: View = {"project": project, "is_range": False, "earlier": None, "later": None}
        if tally and first is not None and (cells := tally.strip.stretch(first, _TICKS)):
            earlier, later = (
                tally.strip.beside(cells[0].first, -_TICKS),
                tally.strip.beside(cells[-1].last, 1),
            )
            view |= {"is_range": True, "cells": cells, "earlier": earlier, "later": later}
        else:
            view["cells"] = await self._outbox.read(lambda queries: queries.strip(project.name))
        notes, others = tally.notes if tally else {}, dict[str, list[int]]()
        for tick, note in notes.items():
            others.setdefault(note.status, []).append(tick)
        skipped = min(skipped, max(project.gaps - 1, 0) // _GAPS * _GAPS)  # gaps may have closed since
        return view | {
            "notes": notes,
            "doubt": tally and tally.doubt,
            "others": others,
            "gaps": list(islice(_gaps(watcher), skipped, skipped + _GAPS)),
            "skipped": skipped,
            "step": _GAPS,
        }

    async def tick(self, query: Query, *, is_refresh: bool, with_content: bool) -> View:
        watcher, wanted = self._watcher(query), number(query.get("number", "").strip(), "a tick's number")
        project, look = watcher.watched, self.looks.get((watcher, wanted))
        if look and is_refresh and not look.is_running:
            entries, _ = await self._entries(watcher, look.value[0])
            if max([project.round_at or 0, *(each.updated_at for each in entries)]) > look.began_at:
                # What was shown stays until there is something newer.
                look = self.looks.start((watcher, wanted), look.value, partial(_look_at_one, watcher))
        elif not (look and look.is_running):
            look = self.looks.start((watcher, wanted), [Inspection(wanted)], partial(_look_at_one, watcher))
        if not is_refresh:
            await look.awaited()
        if look.error:
            raise look.error
        [tick], strip = look.value, watcher.tally.strip if watcher.tally else None
        if not (look.is_running or tick.status or tick.no_verdict):
            raise NotFound("tick", f"The census of {project.name} has no tick {wanted}.")
        if strip and (look.is_running or tick.no_verdict):
            tick = tick._replace(status=strip[wanted] or tick.status)
        entries, conditions = await self._entries(watcher, tick)
        return {
            "project": project,
            "tick": tick,
            "look": look,
            "neighbours": {
                "Previous tick": strip and strip.beside(wanted, -1),
                "Next tick": strip and strip.beside(wanted, 1),
                "Next gap": next((gap.tick for gap in _gaps(watcher) if gap.tick > wanted), None),
            },
            "entries": entries,
            "conditions": conditions,
            "records": [(each, with_content and readable(each.fields)) for each in tick.records],
            "backfill": tick.backfill and readable(tick.backfill._asdict()),
            "events": list(map(as_texts, tick.events)),
        }

    async def preview(self, query: Query, *, is_refresh: bool) -> View:
        """Of the backfills of the picked ticks, or else of the first gaps."""
        watcher = self._watcher(query)
        picked = sorted({number(each, "a tick's number") for each in query.getall("pick", [])})
        key = watcher, tuple(picked)
        if not (look := self.looks.get(key)) or not (is_refresh or look.is_running):
            ticks = picked[:_BACKFILLS] or [gap.tick for gap in islice(_gaps(watcher), _BACKFILLS)]
            look = self.looks.start(key, list(map(Inspection, ticks)), partial(_look, watcher))
        if error := (await look.awaited()).error:
            raise error
        return {
            "project": watcher.watched,
            "look": look,
            "wanted": len(picked) or watcher.watched.gaps,
            "refreshes": look.is_running,
        }

    async def backfill(self, form: Query) -> Notice:
        """Each `tick` of the form is a number and the digest of the backfill that was shown for it."""
        shown = (each.partition(":") for each in form.getall("tick", [])[:_BACKFILLS])
        digests = {number(tick, "a tick's number"): digest for tick, _, digest in shown}
        if not digests:
            raise BadInput("No tick was chosen, so nothing was written.")
        try:
            done = await self._watcher(form).backfill(digests)
        except NoVerdict as error:
            return Notice(f"Nothing was written: {error}", "warn")
        written = [each.tick for each in done if each.memory_id]
        notes = [
            f"Tick {each.tick}: {each.error or 'another writer got there first'}."
            for each in done
            if each.error or not each.memory_id
        ]
        if len(done) == 1 and not notes:
            return Notice(f"The backfill of tick {written[0]} was written and read back", "good")
        of_all = f"{len(written)} of {counted(len(done), 'backfill')}"
        return Notice(f"Written and read back: {of_all}", "warn" if notes else "good", notes)

    async def census(self, form: Query) -> Notice:
        watched = await self._watcher(form).round()
        if watched.no_verdict:
            return Notice(f"No verdict: {watched.no_verdict}", "warn")
        if watched.verdict == "UNVERIFIED":
            return Notice(f"The census is not sure: {watched.reason}", "warn")
        return Notice(f"The census found {watched.reason}", "warn" if watched.gaps else "good")

    def _watcher(self, query: Query) -> Watcher:
        if watcher := self._watchers.by_name.get(Search.of(query).namespace):
            return watcher
        raise NotFound("project", "It is not watched.")

    async def _entries(self, watcher: Watcher, tick: Inspection) -> tuple[list[Entry], dict[int, str]]:
        """The latest that concern the tick, and what has befallen their records."""
        project, note = watcher.watch.project, watcher.tally and watcher.tally.notes.get(tick.number)
        names = {
            *(tick.own_keys or project.key_policy().keys(tick.number)),
            *tick.other_keys,
            *(note.other_keys if note else ()),
            *(each.id for each in tick.records),
            *([str(tick.kept)] if tick.kept else []),
        }
        return await self._outbox.read(partial(_named, names=names, namespace=project.namespace))


async def _look_at_one(watcher: Watcher, look: Job[list[Inspection]]) -> None:
    """Reading the ledger apart costs a second process, so that is only for a census that is slow or fails."""
    census = asyncio.create_task(_look(watcher, look))
    try:
        await asyncio.wait([census], timeout=_SLOW)
        with suppress(NoVerdict):  # the census meets that too, and reports it
            if look.value[0].event_count is None:
                events = await watcher.read_events(look.value[0].number)
                if look.value[0].event_count is None:
                    look.value = [events._replace(no_verdict=look.value[0].no_verdict)]
        await census
    finally:
        await cancel(census)


async def _look(watcher: Watcher, look: Job[list[Inspection]]) -> None:
    try:
        look.value = await watcher.inspect([each.number for each in look.value])
    except NoVerdict as error:  # the ledger's side still holds
        look.value = [
            Inspection(each.number, each.events, each.event_count, each.run_id, well_formed(str(error)))
            for each in look.value
        ]


def _gaps(watcher: Watcher) -> Iterator[Gap]:
    """Until this process has taken a census, only the numbers of most are known."""
    if watcher.tally:
        yield from watcher.tally.gaps.values()
        return
    known = {gap.tick: gap for gap in watcher.watched.first_gaps}
    for first, last, since, is_overdue in watcher.lasting:
        yield from (
            known.get(tick) or Gap(tick, "", "", since, is_overdue) for tick in range(first, last + 1)
        )


def _named(queries: Queries, names: Iterable[str], namespace: str) -> tuple[list[Entry], dict[int, str]]:
    found = {
        each.id: each for name in names for each in queries.named(name, namespace=namespace, limit=_ENTRIES)
    }
    latest = [found[entry_id] for entry_id in sorted(found, reverse=True)[:_ENTRIES]]
    return latest, queries.records.conditions(latest)
