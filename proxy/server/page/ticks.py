"""The views of a watched project and of one of its ticks, and the backfill of that tick."""

from collections.abc import Iterable, Iterator
from functools import partial
from itertools import islice

from multidict import MultiMapping

from outbox.entry import Entry
from outbox.queries import Queries
from outbox.records import Records
from outbox.store import Outbox
from outbox.watched import Gap, Lasting
from proxy.delivery.failures import NoVerdict
from proxy.operating.content import as_texts, readable
from proxy.server.page import views
from proxy.server.page.search import Search, cursor, number
from proxy.server.page.sessions import Outcome
from proxy.server.page.views import NotFound, View
from proxy.watch.inspection import Inspection
from proxy.watch.watcher import Watcher, Watchers

_TICKS = 200
_GAPS = 200
_ENTRIES = 10
_NOT_WATCHED = "It is not watched."


class Ticks:
    def __init__(self, outbox: Outbox, watchers: Watchers) -> None:
        self._outbox = outbox
        self._watchers = watchers

    async def project(self, query: MultiMapping[str]) -> View:
        watcher, view = self._watcher(query), await self._last_census(query)
        tally, first, gaps_from = watcher.tally, cursor(query, "from"), cursor(query, "gaps_from") or 0
        view |= {"is_range": False, "earlier": None, "later": None}
        if tally and first is not None and (cells := tally.cells(first, _TICKS)):
            earlier, later = tally.beside(cells[0].first, -_TICKS), tally.beside(cells[-1].last, 1)
            view |= {"is_range": True, "cells": cells, "earlier": earlier, "later": later}
        # Until this process has taken a census, only the numbers of most gaps are known.
        every = tally.gaps() if tally else _numbered(watcher.lasting, view["project"].first_gaps)
        gaps = list(islice((gap for gap in every if gap.tick >= gaps_from), _GAPS + 1))
        return view | {"gaps": gaps[:_GAPS], "next_gap": gaps[_GAPS].tick if gaps[_GAPS:] else None}

    async def tick(self, query: MultiMapping[str], *, with_content: bool) -> View:
        watcher, wanted = self._watcher(query), number(query.get("number", "").strip(), "a tick's number")
        tick, tally = await watcher.inspect(wanted), watcher.tally
        if not (tick.status or tick.no_verdict):
            raise NotFound("tick", f"The census of {watcher.watch.project.name} has no tick {wanted}.")
        if tick.no_verdict and tally:
            known = (cell.status for cell in tally.cells(wanted, 1) if cell.first == wanted)
            tick = tick._replace(status=next(known, None))
        namespace, backfill = watcher.watch.project.namespace, tick.backfill
        entries = await self._outbox.read(partial(_entries_of, tick=tick, namespace=namespace))
        return await self._last_census(query) | {
            "tick": tick,
            "neighbours": {
                "Previous tick": tally and tally.beside(wanted, -1),
                "Next tick": tally and tally.beside(wanted, 1),
                "Next gap": tally and next((gap.tick for gap in tally.gaps() if gap.tick > wanted), None),
            },
            "entries": entries,
            "conditions": await self._outbox.read(lambda queries: Records(queries).conditions(entries)),
            "records": [(each, with_content and readable(each.fields)) for each in tick.records],
            "backfill": backfill
            and readable({"content": backfill.content, "attributes": backfill.attributes}),
            "events": list(map(as_texts, tick.events)),
            # Each look reads the ledger and lists the namespace.
            "refreshes": False,
        }

    async def backfill(self, form: MultiMapping[str]) -> Outcome:
        watcher, tick = self._watcher(form), number(form.get("number", ""), "a tick's number")
        try:
            result = await watcher.backfill(tick, form.get("digest", ""))
        except NoVerdict as error:
            return Outcome(f"Nothing was written for tick {tick}: {error}.", is_whole=False)
        if result.error:
            return Outcome(f"The backfill of tick {tick} is not confirmed: {result.error}.", is_whole=False)
        if not result.memory_id:
            return Outcome(
                f"Nothing was written for tick {tick}: another writer got there first.", is_whole=False
            )
        return Outcome(f"The backfill of tick {tick} was written and read back.")

    async def census(self, form: MultiMapping[str]) -> Outcome:
        watched = await self._watcher(form).round()
        if watched.no_verdict:
            return Outcome(f"No verdict: {watched.no_verdict}.", is_whole=False)
        return Outcome(f"The census found {watched.reason}.", is_whole=not watched.gaps)

    def _watcher(self, query: MultiMapping[str]) -> Watcher:
        if watcher := self._watchers.by_name.get(Search.of(query).namespace):
            return watcher
        raise NotFound("project", _NOT_WATCHED)

    async def _last_census(self, query: MultiMapping[str]) -> View:
        if view := await self._outbox.read(partial(views.project, namespace=Search.of(query).namespace)):
            return view
        raise NotFound("project", _NOT_WATCHED)


def _numbered(lasting: list[Lasting], known: Iterable[Gap]) -> Iterator[Gap]:
    by_tick = {gap.tick: gap for gap in known}
    for first, last, since, is_overdue in lasting:
        yield from (
            by_tick.get(tick) or Gap(tick, "", "", since, is_overdue) for tick in range(first, last + 1)
        )


def _entries_of(queries: Queries, tick: Inspection, namespace: str) -> list[Entry]:
    names = [*tick.own_keys, *(each.id for each in tick.records), *([str(tick.kept)] if tick.kept else [])]
    found = {
        each.id: each for name in names for each in queries.named(name, namespace=namespace, limit=_ENTRIES)
    }
    return [found[entry_id] for entry_id in sorted(found, reverse=True)[:_ENTRIES]]
