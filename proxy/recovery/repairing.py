"""What a repair of the files needs: DuckBrain must be stopped, and the proxy must hold still."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, closing
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import partial
from pathlib import Path

from outbox.causes import Cause, Code
from outbox.checks import Checks
from outbox.database import Database
from outbox.edits import Edits
from outbox.listing import Filter
from outbox.locks import beside
from outbox.records import Records
from outbox.states import Move, State
from outbox.store import Outbox
from proxy.delivery import mending
from proxy.delivery.failures import NoVerdict, or_no_verdict
from proxy.duckbrain import locate
from proxy.recovery.repair import Repairs, plan_repairs, repair
from proxy.recovery.survey import Survey

IS_RUNNING = "DuckBrain is running, and existing files are changed only while it is stopped"
# The setting that tells a pause which a repair began from an operator's, even after a crash.
_OWN_PAUSE = "paused_for_repair"


@dataclass
class Repairer:
    outbox: Outbox
    # Whether nothing listens at DuckBrain's address.
    is_silent: Callable[[], Awaitable[bool]]
    progress: Callable[[str], None] = lambda _: None

    async def look(self, survey: Survey, *, apply: bool) -> bool:
        """Adds the namespace's repairs to the survey, and with `apply` makes them. Gives whether it did."""
        if apply:
            await self.outbox.write(_end_pause)
        folder = survey.folder
        if folder is None or not await asyncio.to_thread(folder.is_dir):
            return False
        try:
            with or_no_verdict():
                planning = partial(
                    plan_repairs, folder, has_columns=survey.has_columns, progress=self.progress
                )
                survey.repairs = await asyncio.to_thread(planning)
                if not survey.repairs.repairs:
                    return False
                if not await self.is_silent() or await asyncio.to_thread(_is_in_use, folder.parent):
                    survey.not_repaired = IS_RUNNING
                elif apply:
                    await self._repair(survey, folder)
        except NoVerdict as error:
            survey.not_repaired = str(error)
        return survey.kept_in is not None

    async def _repair(self, survey: Survey, folder: Path) -> None:
        moment = datetime.now(UTC).strftime("%Y%m%dT%H%M%S.%fZ")
        keep_in = beside(self.outbox.path, ".repairs") / moment / survey.namespace

        def before_change(repairs: Repairs) -> None:
            with closing(Database(self.outbox.path)) as database:
                database.commit_one(partial(_note_set_aside, survey.namespace, repairs, keep_in))

        async with self._paused():
            survey.repairs = await asyncio.to_thread(
                repair,
                folder,
                has_columns=survey.has_columns,
                keep_in=keep_in,
                before_change=before_change,
                progress=self.progress,
            )
        survey.kept_in = keep_in
        # Whether DuckBrain reads it now is for the next check to say.
        await self.outbox.write(lambda edits: Checks(edits).update(survey.namespace, stamp=None))

    @asynccontextmanager
    async def _paused(self) -> AsyncIterator[None]:
        """Should DuckBrain be started meanwhile, half-moved files must not prove a write absent."""

        def begin(edits: Edits) -> None:
            if mending.set_paused(edits, True):
                edits.keep_setting(_OWN_PAUSE, True)

        await self.outbox.write(begin)
        try:
            yield
        finally:
            await self.outbox.write(_end_pause)


def _end_pause(edits: Edits) -> None:
    if edits.setting(_OWN_PAUSE):
        edits.keep_setting(_OWN_PAUSE, False)
        mending.set_paused(edits, False)


def _is_in_use(root: Path) -> bool:
    """`duckbrain stdio` writes the files too, and listens on no port."""
    return any(used.resolve() == root.resolve() for _, used in locate.running())


def _note_set_aside(namespace: str, repairs: Repairs, kept_in: Path, edits: Edits) -> None:
    """Restoring such a record, or sending its entry again, would make the namespace unreadable again."""
    records, at = Records(edits), time.time()
    cause = f"a repair has set it aside in {kept_in}, since DuckBrain could not read the namespace with it"
    for aside in (each for each in repairs.set_aside if each.memory_id and not each.is_deleted):
        record = records.with_memory_id(namespace, aside.memory_id)
        if record and record.is_standing:
            records.write_off(record, cause)
        for entry in list(edits.matching(Filter((State.POSTED, State.UNKNOWN), namespace, aside.key))):
            if entry.key == aside.key and entry.memory_id in (None, aside.memory_id) and not entry.removes:
                edits.move(entry, Move.PARK, at=at, cause=Cause(Code.GUARD, cause))
